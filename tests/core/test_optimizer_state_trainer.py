"""Shared optimizer state through a Trainer, as its checkpoints show it."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lightning_hogwild import HogwildStrategy
from tests.processes import FORK, run_forked

BATCHES = 12


class Tables(L.LightningModule):
    """Each sample has a row of `common` to itself, whose gradient is 1. Only rank 1 uses `rare`."""

    def __init__(self, optimizer, sparse):
        super().__init__()
        self.optimizer = optimizer
        self.common, self.rare = nn.Embedding(BATCHES, 2, sparse=sparse), nn.Embedding(BATCHES, 2, sparse=sparse)

    def training_step(self, rows):
        return self.common(rows).sum() + (self.rare(rows).sum() if self.global_rank == 1 else 0)

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


def fit(module, folder, epochs=1, workers=2, resume=None, checkpoint=None, **options):
    """Returns the path of the last checkpoint."""

    def run():
        callback = checkpoint or ModelCheckpoint(folder)
        trainer = L.Trainer(
            strategy=HogwildStrategy(start_method="fork", **options),
            accelerator="cpu",
            devices=workers,
            max_epochs=epochs,
            callbacks=[callback],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module, DataLoader(range(BATCHES)), ckpt_path=resume)
        return callback.best_model_path

    return run_forked(run)[0]


def states(path):
    return torch.load(path, weights_only=True)["optimizer_states"][0]["state"]


@pytest.mark.parametrize(
    ("optimizer", "sparse", "options"),
    [
        (optim.Adam, False, {"share_optimizer_state": True, "local_copy": False}),
        (optim.RMSprop, False, {"share_optimizer_state": True, "local_copy": True, "sync_every": 5}),
        (optim.Adagrad, True, {}),
        (optim.SparseAdam, True, {}),
        (optim.SparseAdam, True, {"share_optimizer_state": True, "local_copy": True}),
    ],
    ids=["aliased Adam", "RMSprop with copies", "default Adagrad", "default SparseAdam", "SparseAdam with copies"],
)
def test_a_checkpoint_counts_all_updates_and_a_resume_shares_again(tmp_path, optimizer, sparse, options):
    first = fit(Tables(optimizer, sparse), tmp_path, **options)
    common, rare = states(first)[0], states(first)[1]
    assert (common["step"], rare["step"]) == (BATCHES, BATCHES // 2)
    if sparse:  # No two workers touch one row, so nothing is lost to a race.
        key, value = ("sum", 1.0) if optimizer is optim.Adagrad else ("exp_avg", 0.1)
        assert_close(common[key], torch.full((BATCHES, 2), value))

    second = states(fit(Tables(optimizer, sparse), tmp_path, epochs=3, workers=3, resume=first, **options))
    assert (second[0]["step"], second[1]["step"]) == (3 * BATCHES, BATCHES // 2 + 2 * BATCHES // 3)


def test_dense_state_is_private_by_default(tmp_path):
    state = states(fit(Tables(optim.Adam, sparse=False), tmp_path))
    assert state.keys() == {0} and state[0]["step"] == BATCHES // 2


def test_a_mid_epoch_checkpoint_holds_the_other_workers_updates(tmp_path):
    ahead = FORK.Event()

    class RankOneFirst(Tables):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_rank == 1 and batch_idx == 1:
                ahead.set()
            assert self.global_rank == 1 or ahead.wait(60)

    checkpoint = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    fit(RankOneFirst(optim.Adam, sparse=False), tmp_path, checkpoint=checkpoint, share_optimizer_state=True)
    state = states(tmp_path / "step=2.ckpt")
    assert (state[0]["step"], state[1]["step"]) == (2 + 2, 2)


def test_an_unsafe_optimizer_is_refused_before_the_first_step(tmp_path):
    with pytest.raises(pytest.fail.Exception, match=r"can't share the state of .*Adadelta for 'common\.weight'"):
        fit(Tables(optim.Adadelta, sparse=False), tmp_path, share_optimizer_state=True)
    assert not list(tmp_path.iterdir())
