"""Rank 0's buffers reach all workers, and a module that keeps its buffers equal by itself gets DDP's values."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.support import Validating, assert_level, fit, hogwild, indices


class Seeing(Validating):
    """Counts all workers' samples, and keeps a moving average of them, by its own collectives."""

    def __init__(self, every=1):
        super().__init__(800)
        self.every = every
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("average", torch.zeros(3))

    def before_step(self, batch, batch_idx):
        if (batch_idx + 1) % self.every == 0:
            dist.all_reduce(totals := torch.tensor([len(batch), batch.sum().item()], dtype=torch.float32))
            self.seen += totals[0]
            self.average = 0.9 * self.average + 0.1 * totals[1]
        self.notes.append((self.seen.item(), self.average.tolist()))


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("workers", "options", "every"),
    [(2, {}, 1), pytest.param(4, {}, 1, marks=pytest.mark.extra), (2, {"overlap": True}, 1), (2, {"sync_every": 3}, 5)],
)
def test_buffers_that_the_module_keeps_equal_have_ddps_values_at_every_step(workers, options, every, tmp_path):
    def run(strategy, folder):
        saver = ModelCheckpoint(folder, every_n_train_steps=7, save_top_k=-1, filename="{step}")
        settings = {"devices": workers, "val_check_interval": 6, "enable_checkpointing": True, "callbacks": [saver]}
        module = Seeing(every)
        module.table.sparse = False
        outcomes = fit(module, indices(400, 10), indices(4), strategy=strategy, **settings)
        return outcomes, {path.name: torch.load(path)["state_dict"]["seen"] for path in folder.iterdir()}

    (ddp, *_), saved_by_ddp = run("ddp_fork", tmp_path / "ddp")
    outcomes, saved = run(hogwild(**options), tmp_path / "hogwild")
    assert ddp.weights["seen"] == 400 / every
    assert saved == saved_by_ddp
    for outcome in outcomes:
        assert outcome.notes == ddp.notes
        assert all(torch.equal(outcome.weights[name], ddp.weights[name]) for name in ("seen", "average"))


@pytest.mark.parametrize("communicates", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
def test_any_value_that_rank_0_writes_arrives_whatever_was_there(communicates, overlap):
    special = torch.tensor([torch.inf, -torch.inf, torch.nan, 3e38, -3e38, 1e-45, 0.0, -0.0, 1.0, 1e-8])
    before, after = (part.flatten() for part in torch.meshgrid(special, special, indexing="ij"))
    written = {"floats": after, "halves": after.bfloat16(), "integers": torch.tensor([2**62 + 1]), "flags": after > 0}

    class Writing(Validating):
        def before_step(self, batch, batch_idx):
            if communicates:
                dist.barrier()
            if (self.global_rank, batch_idx) == (0, 2):
                for name, values in written.items():
                    getattr(self, name).copy_(values)

    module = Writing()
    first = {"floats": before, "halves": before.bfloat16(), "integers": torch.tensor([-(2**62)]), "flags": before > 0}
    for name, values in first.items():
        module.register_buffer(name, values.clone())
    for outcome in fit(module, indices(12), strategy=hogwild(overlap=overlap), limit_val_batches=0):
        buffers = {name: outcome.weights[name] for name in written}
        torch.testing.assert_close(buffers, written, rtol=0, atol=0, equal_nan=True)


def test_a_module_that_does_not_communicate_gets_rank_0s_buffers_within_the_epoch():
    class Flagging(Validating):
        def before_step(self, batch, batch_idx):
            if batch_idx == 0:
                self.flag.fill_(1 + self.global_rank)
            self.notes.append(self.flag.item())

    module = Flagging(126)
    module.register_buffer("flag", torch.zeros(()))
    outcomes = fit(module, indices(126), limit_val_batches=0)
    assert [outcome.notes for outcome in outcomes] == [[1] * 63, [2] * 61 + [1] * 2]
    assert_level(outcomes)
