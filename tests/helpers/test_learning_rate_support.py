"""A module that measures the rates really used, for the learning-rate tests."""

import functools

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from tests.processes import run_forked

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_model_summary": False}


def forked(test):
    """Runs a test in a child, which takes torch's threads and global hooks with it."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        run_forked(lambda: test(*args, **kwargs))

    return run


class Probe(L.LightningModule):
    """Both weights always have a gradient of 1, so the distance that plain SGD or Adam moves one is its rate."""

    def __init__(self, configure=None):
        super().__init__()
        self.a = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.b = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.configure = configure or (lambda module: module.sgd())
        self.moves = []

    def sgd(self):
        return torch.optim.SGD([{"params": [self.a]}, {"params": [self.b], "lr": 0.01}], lr=0.1)

    def configure_optimizers(self):
        return self.configure(self)

    def training_step(self, batch, batch_idx):
        self.log("flat", 1.0, batch_size=1)
        return self.a + self.b

    def on_train_batch_start(self, batch, batch_idx):
        self.before = self.global_step, self.a.item(), self.b.item()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        step, a, b = self.before
        if self.global_step > step:
            self.moves.append((a - self.a.item(), b - self.b.item()))

    @property
    def rates(self):
        return torch.tensor(self.moves, dtype=torch.float64)


def loader(batch_size=32, batches=4):
    return DataLoader(range(batch_size * batches), batch_size)


DEFAULT_LOADER = loader()


def fit(module, *callbacks, data=DEFAULT_LOADER, ckpt_path=None, **options):
    options = {**QUIET, "enable_progress_bar": False, "max_epochs": 1, "devices": 1, **options}
    trainer = L.Trainer(callbacks=list(callbacks), **options)
    trainer.fit(module, data, ckpt_path=ckpt_path)
    return trainer


def assert_factors(module, factors):
    """Checks each update against the default optimizer's two rates."""
    expected = [[0.1 * factor, 0.01 * factor] for factor in factors]
    torch.testing.assert_close(module.rates, torch.tensor(expected, dtype=torch.float64))


@forked
def test_the_probe_measures_the_rates_of_an_unscaled_run():
    fit(module := Probe())
    assert module.moves == [pytest.approx((0.1, 0.01))] * 4
