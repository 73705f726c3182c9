"""A user's script: fit, test the best checkpoint, fit again. Arguments: the namespace, the strategy and the stages.

It stands alone, so that it also runs against an installed package. Each process writes what it saw to a JSON file.
"""

import importlib
import json
import os
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import lightning_hogwild

L = importlib.import_module(sys.argv[1])


class Counting(L.LightningModule):
    """Training on sample i adds 1 to row i."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(8, 1, sparse=True, _weight=torch.zeros(8, 1))

    def training_step(self, batch):
        assert self.trainer.world_size == 2
        return self.table(batch).neg().sum()

    def validation_step(self, batch):
        self.log("score", self.table(batch).mean(), sync_dist=True, batch_size=1)

    def test_step(self, batch):
        self.validation_step(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def surroundings(trainer):
    """What a run changes for its own length only."""
    epoch_loop = trainer.fit_loop.epoch_loop
    loops = (trainer.fit_loop, epoch_loop, epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)
    return [type(loop) for loop in loops], torch.get_num_threads(), os.environ.get("OMP_NUM_THREADS")


def main(strategy, stages):
    module, loader = Counting(), DataLoader(range(8))
    saver = L.callbacks.ModelCheckpoint("checkpoints", monitor="score", mode="min")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=0, callbacks=[saver], **quiet)
    before, seen = surroundings(trainer), []
    for stage in stages:
        if stage == "fit":
            trainer.fit_loop.max_epochs = trainer.current_epoch + 2
            trainer.fit(module, loader, loader)
            seen.append(module.table.weight.flatten().tolist())
        else:
            seen.append(trainer.test(module, loader, ckpt_path="best", verbose=False))
        assert surroundings(trainer) == before
        assert module.table.weight.untyped_storage().resizable()  # Memory of its own, not the shared model's.
    report = {"seen": seen, "package": lightning_hogwild.__file__}
    Path(f"rank-{trainer.global_rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[2], sys.argv[3:])
