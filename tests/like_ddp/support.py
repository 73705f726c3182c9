"""Runs one module under DDP and under Hogwild."""

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from tests.support import NotingWarnings, fit, hogwild, indices

BOTH = pytest.mark.parametrize("under", ["ddp", "hogwild"])
STEP = 2.0**-20  # So small that the workers' steps add up, and exact in float32.


def strategy_for(under, **options):
    if under == "ddp":
        options = {name: value for name, value in options.items() if name in ("broadcast_buffers", "timeout")}
        return DDPStrategy(start_method="fork", find_unused_parameters=True, **options)
    return hogwild(**options)


def run(under, module, steps, *, workers=2, options=None, callbacks=(), **settings):
    """The package's warnings go to the module's notes."""
    strategy, callbacks = strategy_for(under, **(options or {})), [*callbacks, NotingWarnings()]
    return fit(module, indices(steps * workers), strategy=strategy, devices=workers, callbacks=callbacks, **settings)


def updates(outcome, name="weight"):
    return round(outcome.weights[name].flatten()[0].item() / STEP, 2)


def warnings_of(outcomes, words=""):
    return [note for outcome in outcomes for note in outcome.notes if isinstance(note, str) and words in note]


class Counter(L.LightningModule):
    """Each batch adds `STEP` to the weight. The loss makes up for DDP's mean over the ranks."""

    def __init__(self):
        super().__init__()
        self.weight, self.notes = nn.Parameter(torch.zeros(1)), []

    def push(self, *parameters):
        ranks = self.trainer.world_size if type(self.trainer.strategy) is DDPStrategy else 1
        return -ranks * self.trainer.accumulate_grad_batches * sum(parameter.sum() for parameter in parameters)

    def training_step(self, batch, batch_idx):
        return self.push(self.weight)

    def configure_optimizers(self):
        return torch.optim.SGD([self.weight], lr=STEP)
