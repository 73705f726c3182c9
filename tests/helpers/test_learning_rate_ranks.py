"""LearningRateScaler across ranks and across checkpoints."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning_hogwild import LearningRateScaler
from tests.helpers.test_learning_rate import scheduled
from tests.helpers.test_learning_rate_support import Probe, assert_factors, fit, forked, loader


class Reports(Probe):
    """Leaves each rank's measurements in a folder, since a forked rank's attributes don't come back."""

    def __init__(self, folder, configure=None):
        super().__init__(configure)
        self.folder = folder

    def on_train_end(self):
        torch.save(self.moves, self.folder / f"{self.global_rank}.pt")
        self.trainer.strategy.barrier()

    def of_rank(self, rank):
        self.moves = torch.load(self.folder / f"{rank}.pt")
        return self


def saver(folder, **options):
    return {"enable_checkpointing": True}, ModelCheckpoint(folder, "{step}", save_top_k=-1, **options)


@forked
def test_two_ranks_and_accumulation_of_two_give_four_under_ddp(tmp_path):
    options = {"strategy": "ddp_fork", "devices": 2, "accumulate_grad_batches": 2}
    fit(module := Reports(tmp_path), LearningRateScaler(32), data=loader(32, batches=8), **options)
    for rank in range(2):
        assert_factors(module.of_rank(rank), [4, 4])


@forked
def test_two_workers_and_accumulation_of_two_give_two_under_hogwild(tmp_path):
    class OwnWeight(Reports):
        def training_step(self, batch, batch_idx):
            return 1 * (self.b if self.global_rank else self.a)

    options = {"strategy": "hogwild_fork", "devices": 2, "accumulate_grad_batches": 2}
    fit(module := OwnWeight(tmp_path), LearningRateScaler(32), data=loader(32, batches=8), **options)
    assert (module.a.item(), module.b.item()) == pytest.approx((-2 * 0.2, -2 * 0.02), rel=1e-4)


@forked
def test_ranks_with_different_batch_sizes_agree_on_the_factor(tmp_path):
    class Unequal(Reports):
        def train_dataloader(self):
            return loader(16 + 32 * self.global_rank)

    options = {"strategy": "ddp_fork", "devices": 2, "use_distributed_sampler": False}
    fit(module := Unequal(tmp_path), LearningRateScaler(32), data=None, **options)
    for rank in range(2):
        assert_factors(module.of_rank(rank), [2] * 4)


@forked
def test_a_sharded_optimizer_is_scaled_once(tmp_path):
    module = Reports(tmp_path, lambda m: ZeroRedundancyOptimizer(m.sgd().param_groups, torch.optim.SGD, lr=0.1))
    fit(module, LearningRateScaler(32), strategy="ddp_fork", devices=2)
    assert_factors(module.of_rank(1), [2, 2])


@forked
def test_resuming_on_four_ranks_doubles_the_factor_of_two(tmp_path):
    options, checkpoints = saver(tmp_path)
    fit(module := Reports(tmp_path), LearningRateScaler(32), checkpoints, strategy="ddp_fork", devices=2, **options)
    assert_factors(module.of_rank(0), [2, 2])
    resume = {"ckpt_path": tmp_path / "step=2.ckpt", "max_epochs": 3}
    fit(module := Reports(tmp_path), LearningRateScaler(32), strategy="ddp_fork", devices=4, **resume)
    assert_factors(module.of_rank(3), [4, 4])


@pytest.mark.parametrize("name", ["one cycle", "cosine with a floor"])
@pytest.mark.parametrize("step", [2, 4])
@forked
def test_a_resumed_run_continues_the_trace_and_the_warm_up(name, step, tmp_path):
    options, checkpoints = saver(tmp_path, every_n_train_steps=2)
    fit(whole := Probe(scheduled(name)), LearningRateScaler(8, warmup_steps=6), checkpoints, max_epochs=3, **options)
    resume = {"ckpt_path": tmp_path / f"step={step}.ckpt", "max_epochs": 3}
    fit(rest := Probe(scheduled(name)), LearningRateScaler(8, warmup_steps=6), **resume)
    torch.testing.assert_close(rest.rates, whole.rates[step:])


@forked
def test_a_checkpoint_holds_plain_state_and_unscaled_rates(tmp_path):
    options, checkpoints = saver(tmp_path)
    fit(Probe(), LearningRateScaler(8), checkpoints, **options)
    checkpoint = torch.load(tmp_path / "step=4.ckpt", weights_only=True)
    assert checkpoint["callbacks"]["LearningRateScaler"] == {"version": 1, "warmup_start": 0}
    assert [group["lr"] for group in checkpoint["optimizer_states"][0]["param_groups"]] == [0.1, 0.01]


@forked
def test_a_scaler_added_on_resuming_warms_up_from_there(tmp_path):
    options, checkpoints = saver(tmp_path)
    fit(Probe(), checkpoints, **options)
    fit(module := Probe(), LearningRateScaler(8, warmup_steps=3), ckpt_path=tmp_path / "step=4.ckpt", max_epochs=2)
    assert_factors(module, [1, 2, 3, 4])


def test_version_one_of_the_state_opens_and_a_later_one_is_refused():
    scaler = LearningRateScaler(8)
    scaler.load_state_dict({"version": 1, "warmup_start": 7})
    assert scaler.state_dict()["warmup_start"] == 7
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        scaler.load_state_dict({"version": 2})
