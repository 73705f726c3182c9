"""A job that trains until something ends it: `python -m tests.failing_job FOLDER START_METHOD [FAULT RANK]`."""

import os
import sys
import time
from pathlib import Path

import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.support import Validating, hogwild, indices, trainer


class Endless(Validating):
    """Each worker announces its process id once it has trained. The fault comes when the file `go` appears."""

    def __init__(self, folder, fault=None, rank=None):
        super().__init__()
        self.folder, self.fault, self.faulty_rank = Path(folder), fault, rank

    def before_step(self, batch, batch_idx):
        if self.global_step >= 3 and self.fault != "validation":
            self.announce()
            self.misbehave()

    def validation_step(self, batch):
        if self.fault == "validation":
            self.announce()
            while self.global_rank == self.faulty_rank:
                self.misbehave()
            dist.barrier()

    def announce(self):
        if not (path := self.folder / f"{self.global_rank}.pid").exists():
            path.with_suffix(".new").write_text(str(os.getpid()))
            path.with_suffix(".new").rename(path)

    def misbehave(self):
        time.sleep(0.01)
        if self.global_rank == self.faulty_rank and (self.folder / "go").exists():
            raise ValueError("a bad sample")
        if self.fault == "long step" and self.global_rank != self.faulty_rank:
            time.sleep(600)


def main(folder, start_method, fault=None, rank=None, **settings):
    saver = ModelCheckpoint(Path(folder, "checkpoints"), save_top_k=0, save_on_train_epoch_end=False)
    strategy = hogwild(start_method=start_method, local_copy=True, sync_every=1000)
    fitter = trainer(strategy, max_epochs=-1, enable_checkpointing=True, callbacks=[saver], **settings)
    fitter.fit(Endless(folder, fault, None if rank is None else int(rank)), indices(64), indices(2))


if __name__ == "__main__":
    main(*sys.argv[1:])
