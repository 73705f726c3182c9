"""Runs one module, which edits its weights, under a Trainer, in a plain loop or under Fabric."""

import pickle
import warnings
from pathlib import Path
from typing import NamedTuple

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric

from lightning_hogwild import Hogwild, fabric
from tests.processes import run_forked, run_ranks
from tests.support import fit, hogwild, indices

LOOPS = pytest.mark.parametrize("loop", ["plain", "fabric", "trainer"])
OPTIONS = pytest.mark.parametrize("options", [{}, {"overlap": True}], ids=["default", "overlap"])


class Editing(L.LightningModule):
    """Subclasses override `loss`, and any of the hooks below it. `step` counts this worker's batches."""

    def __init__(self):
        super().__init__()
        self.step, self.notes, self.warnings = 0, [], []

    @property
    def rank(self):
        return dist.get_rank()

    def loss(self):
        raise NotImplementedError

    def at_top(self):
        """In a plain loop, the first line of the block."""

    def before_batch(self):
        pass

    def after_update(self):
        pass

    def after_batch(self):
        pass

    def at_meeting(self):
        pass

    def make_optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=1)

    def forward(self):
        return self.loss()

    def configure_optimizers(self):
        def note(message, category, filename, *_):
            if "lightning_hogwild" in Path(filename).parts:
                self.warnings.append(str(message))

        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = note
        self.optimizer = self.make_optimizer()
        return self.optimizer

    def on_train_batch_start(self, *_):
        if not self.step:
            self.at_top()
        self.before_batch()

    def training_step(self, batch):
        return self()

    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)
        self.after_update()

    def on_train_batch_end(self, *_):
        self.after_batch()
        self.step += 1

    def on_train_epoch_end(self):
        self.at_meeting()

    def on_train_end(self):
        self.notes = [self.notes, self.warnings]

    def take_steps(self, steps, optimizer, tell=lambda: None):
        for _ in range(steps):
            self.on_train_batch_start()
            optimizer.zero_grad()
            self().backward()
            optimizer.step()
            self.after_update()
            tell()
            self.on_train_batch_end()

    def result(self):
        return Result(
            {name: value.to("cpu", copy=True) for name, value in self.state_dict().items()}, self.notes, self.warnings
        )


class Result(NamedTuple):
    weights: dict
    notes: list
    warnings: list


def train(module, loop, steps, *, epochs=1, workers=2, settings=None, **options):
    """Each worker takes `steps` in each epoch, which ends at a meeting point. Returns every worker's `Result`."""

    def plain(rank):
        with Hogwild(module, optimizer := module.configure_optimizers(), **options) as run:
            for _ in range(epochs):
                module.take_steps(steps, optimizer, run.step)
                with run.meeting():
                    module.at_meeting()
        return module.result()

    def under_fabric(fabric):
        _, optimizer = fabric.setup(module, module.configure_optimizers())
        for _ in range(epochs):
            module.take_steps(steps, optimizer)
            fabric.barrier()
            module.at_meeting()
        dist.all_gather_object(results := [None] * workers, module.result())
        return pickle.dumps(results)  # The launcher would leave tensors in the memory of a process that ends.

    if loop == "plain":
        results = run_ranks(plain, workers)
    elif loop == "fabric":
        strategy = fabric.HogwildStrategy(start_method="fork", **options)
        launcher = Fabric(accelerator="cpu", strategy=strategy, devices=workers)
        results = pickle.loads(run_forked(lambda: launcher.launch(under_fabric))[0])
    else:
        strategy = "ddp_fork" if loop == "ddp" else hogwild(**options)
        settings = {"devices": workers, "max_epochs": epochs, **(settings or {})}
        outcomes = fit(module, indices(steps * workers), strategy=strategy, **settings)
        results = [Result(outcome.weights, *outcome.notes) for outcome in outcomes]
    for result in results[1:] if loop != "ddp" else ():
        torch.testing.assert_close(result.weights, results[0].weights, rtol=0, atol=0)
    return results
