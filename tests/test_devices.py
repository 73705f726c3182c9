"""The multi-GPU path: on the simulated device, with copies that finish late, and on CUDA where there is one."""

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from examples import datasets
from examples.demo import ConvNet
from lightning_hogwild.sharing import exchange
from lightning_hogwild.sharing.transfer import Transfer
from tests.processes import run_forked
from tests.simulated_device import SimulatedAccelerator
from tests.support import Tallying, assert_level, fit, hogwild, indices


class LateTransfer(Transfer):
    """Runs each copy as late as the caller's promises allow, and spoils its target until then."""

    overlaps = True

    def __init__(self, device):
        self.queue, self.ordered = [], False

    def copy(self, target, source):
        assert self.ordered or not target.is_cpu, "a download could start before the device has written its source"
        if target.is_floating_point():
            target.fill_(torch.nan)
        self.queue.append((target, source))

    def after_compute(self):
        self.ordered = True

    def before_compute(self):
        self.wait()

    def wait(self):
        self.ordered = False
        while self.queue:
            target, source = self.queue.pop(0)
            target.copy_(source)


def on_device(kind, function):
    """Calls `function(settings, options)` in a child that has the device."""

    def run():
        if kind == "cuda":
            return function({"accelerator": "cuda", "devices": 1}, {"workers_per_device": 2})
        if kind == "late":
            exchange.transfer_for = LateTransfer
        accelerator = "cpu" if kind == "cpu" else SimulatedAccelerator()
        return function({"accelerator": accelerator}, {"local_copy": True})

    return run_forked(run, timeout=170)[0]


DEVICES = pytest.mark.parametrize("kind", ["simulated", "late", pytest.param("cuda", marks=pytest.mark.cuda)])


class OwnRows(Tallying):
    """Counts in a sparse table, in a dense row of each worker's own, and in a buffer."""

    def __init__(self):
        super().__init__(22)
        self.dense = torch.nn.Parameter(torch.zeros(2, 3))
        self.register_buffer("seen", torch.zeros(22))

    def training_step(self, batch, batch_idx):
        self.notes.append((str(self.dense.device), self.dense[self.global_rank, 0].item()))
        self.seen[batch] = 1
        return super().training_step(batch, batch_idx) - self.dense[self.global_rank].sum()


@DEVICES
@pytest.mark.parametrize("sync_every", [1, 2, 3])
def test_every_update_on_a_device_reaches_the_shared_model(kind, sync_every):
    def run(settings, options):
        return fit(OwnRows(), indices(22), strategy=hogwild(sync_every=sync_every, **options), max_epochs=2, **settings)

    outcomes = on_device(kind, run)
    assert_level(outcomes)
    weights = outcomes[0].weights
    assert outcomes[0].counts == [2] * 22
    assert (weights["dense"] == 22).all()
    assert (weights["seen"] == 1).all()
    for rank, outcome in enumerate(outcomes):  # No exchange took back a step of the worker's own, even for a while.
        assert outcome.notes == [("cuda:0" if kind == "cuda" else f"sim:{rank}", step) for step in range(22)]


def test_an_overlapped_exchange_is_merged_only_after_the_next_step():
    class Watching(OwnRows):
        def on_train_batch_start(self, batch, batch_idx):
            shared = self.trainer.strategy._worker.model._arena.shared("dense")
            self.merged = [*getattr(self, "merged", []), shared[self.global_rank, 0].item()]

        def on_train_end(self):
            self.notes = self.merged

    def run(settings, options):
        return fit(Watching(), indices(16), strategy=hogwild(sync_every=2, **options), **settings)

    assert on_device("simulated", run)[0].notes == [0, 0, 2, 2, 4, 4, 6, 6]
    assert on_device("late", run)[0].notes == [0, 0, 0, 2, 2, 4, 4, 6]


def digits_accuracy(settings, options):
    L.seed_everything(0)
    train, test = datasets.load("digits")
    loaders = DataLoader(train, 32, shuffle=True), DataLoader(test, 180)
    settings |= {"max_epochs": 5, "check_val_every_n_epoch": 5, "timeout": 160}
    return fit(ConvNet(8), *loaders, strategy=hogwild(**options), **settings)[0].metrics["val_accuracy"]


@DEVICES
def test_the_demos_convnet_learns_on_a_device_as_on_cpu(kind):
    on_cpu = on_device("cpu", digits_accuracy)
    assert on_cpu > 0.94
    assert on_device(kind, digits_accuracy) == pytest.approx(on_cpu, abs=0.03)
