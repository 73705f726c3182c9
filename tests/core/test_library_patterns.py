"""Modules written after patterns in well-known libraries give what they give on one device, or under DDP."""

import copy

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint_sequential
from torch.utils.data import DataLoader, TensorDataset

from tests.like_ddp.support import strategy_for
from tests.support import assert_level, fit

RANDOM = np.random.default_rng(0)  # torch's arithmetic at import would start threads, which don't survive a fork.
POINTS, MATRIX = RANDOM.standard_normal((512, 8), np.float32), RANDOM.standard_normal((8, 2), np.float32)
INPUTS, TARGETS = torch.from_numpy(POINTS), torch.from_numpy(np.tanh(np.einsum("ij,jk", POINTS, MATRIX) / 3))
EPOCHS, BATCH = 6, 32
PATTERNS = []


class Pattern(L.LightningModule):
    """A small regression. `check` compares the trained module with the reference run's."""

    reference = "one device"

    def __init_subclass__(cls):
        PATTERNS.append(cls)

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
        self.notes = []
        self.prepare()

    def prepare(self):
        pass

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.02)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, int(self.trainer.estimated_stepping_batches))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def error(self, network=None):
        return nn.functional.mse_loss((network or self)(INPUTS), TARGETS).item() / TARGETS.var().item()

    def check(self, reference):
        pass


class QuantisationObservers(Pattern):
    """Their ranges start infinite, and the per-channel ones are resized in the first step."""

    def prepare(self):
        activations = quantization.FakeQuantize.with_args(observer=quantization.MinMaxObserver)
        self.net.qconfig = quantization.QConfig(activations, quantization.default_per_channel_weight_fake_quant)
        self.entry = activations()
        quantization.prepare_qat(self.net, inplace=True)

    def forward(self, inputs):
        return self.net(self.entry(inputs))

    def check(self, reference):
        observer = self.entry.activation_post_process
        assert [observer.min_val.item(), observer.max_val.item()] == pytest.approx([POINTS.min(), POINTS.max()], 0.02)
        assert self.net[0].weight_fake_quant.scale.shape == (32,)


class SpectralNorm(Pattern):
    def prepare(self):
        parametrizations.spectral_norm(self.net[0])

    def check(self, reference):
        assert torch.linalg.matrix_norm(self.net[0].weight, 2).item() == pytest.approx(1, abs=0.1)


class EmaTeacher(Pattern):
    """MoCo's and BYOL's way, which rebinds the frozen parameters."""

    def prepare(self):
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def on_train_batch_end(self, *arguments):
        for student, teacher in zip(self.net.parameters(), self.teacher.parameters(), strict=True):
            teacher.data = 0.9 * teacher.data + 0.1 * student.data

    def check(self, reference):
        assert self.error(self.teacher) == pytest.approx(reference.error(reference.teacher), abs=0.03)


class AveragedModel(Pattern):
    """torch's, whose parameters require gradients and have no optimizer."""

    def prepare(self):
        self.average = swa_utils.AveragedModel(self.net, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))

    def on_train_batch_end(self, *arguments):
        self.average.update_parameters(self.net)

    def check(self, reference):
        assert self.error(self.average) == pytest.approx(reference.error(reference.average), abs=0.03)


class MergingAdapter(Pattern):
    """As in loralib, evaluation adds the adapter to the frozen weight, and training takes it out again."""

    def prepare(self):
        self.frozen = self.net[0].requires_grad_(False).weight.clone()
        self.down, self.up = nn.Parameter(torch.randn(2, 8) / 3), nn.Parameter(torch.zeros(32, 2))

    def forward(self, inputs):
        return self.net[1:](self.net[0](inputs) + inputs @ (self.up @ self.down).T)

    def on_train_epoch_end(self):
        self.net[0].weight.data += (self.up @ self.down).detach()
        assert self.error(self.net) < 1
        self.net[0].weight.data -= (self.up @ self.down).detach()

    def check(self, reference):
        torch.testing.assert_close(self.net[0].weight, self.frozen)
        assert self.up.any()


class PruningMasks(Pattern):
    """torch's pruning renames the parameter and adds a mask, here once more in each of three epochs."""

    def on_train_epoch_end(self):
        if self.current_epoch < 3:
            prune.l1_unstructured(self.net[0], "weight", 32)

    def restore(self):
        prune.identity(self.net[0], "weight")

    def check(self, reference):
        assert self.net[0].weight_mask.sum() == reference.net[0].weight_mask.sum() == 256 - 96


class MaskedByRebinding(Pattern):
    """Sparse training as in RigL's ports: the mask is applied after every step."""

    def prepare(self):
        self.register_buffer("mask", torch.rand(32, 8) > 0.5)

    def on_train_batch_end(self, *arguments):
        self.net[0].weight.data = self.net[0].weight.data * self.mask

    def check(self, reference):
        assert self.net[0].weight[~self.mask].abs().max() < 1e-6  # A merge adds differences, which leaves rounding.


class AdversarialWeights(Pattern):
    """AWP and SAM by hand: a second pass at perturbed weights, which are then put back."""

    def on_after_backward(self):
        backup = [p.data.clone() for p in self.parameters()]
        for p in self.parameters():
            p.data.add_(p.grad.sign(), alpha=0.002)
        self.zero_grad()
        super().training_step(self.batch).backward()
        for p, clean in zip(self.parameters(), backup, strict=True):
            p.data = clean

    def on_train_batch_start(self, batch, batch_idx):
        self.batch = batch


class CheckpointedBlocks(Pattern):
    def forward(self, inputs):
        return checkpoint_sequential(self.net, 2, inputs, use_reentrant=False)


class QueueAndCentre(Pattern):
    """MoCo's queue and DINO's centre, which the module keeps equal on all ranks."""

    reference = "ddp"

    def prepare(self):
        self.register_buffer("queue", torch.zeros(12 * BATCH, 8))
        self.register_buffer("pointer", torch.zeros(1, dtype=torch.long))
        self.register_buffer("centre", torch.zeros(8))

    def on_train_batch_start(self, batch, batch_idx):
        keys = self.all_gather(batch[0]).flatten(0, 1)
        self.queue[int(self.pointer) : int(self.pointer) + len(keys)] = keys
        self.pointer[0] = (self.pointer + len(keys)) % len(self.queue)
        dist.all_reduce(total := batch[0].sum(0))
        self.centre = 0.9 * self.centre + 0.1 * total / len(keys)

    def check(self, reference):
        torch.testing.assert_close(dict(self.named_buffers()), dict(reference.named_buffers()), rtol=0, atol=0)


class FrozenCodebook(Pattern):
    """A vector quantiser's counts, kept in a frozen parameter and summed over the ranks."""

    reference = "ddp"

    def prepare(self):
        self.usage = nn.Parameter(torch.zeros(8), requires_grad=False)

    def on_train_batch_start(self, batch, batch_idx):
        dist.all_reduce(counts := batch[0].argmax(1).bincount(minlength=8).float())
        self.usage.data.mul_(0.9).add_(counts)

    def check(self, reference):
        assert torch.equal(self.usage, reference.usage)


def trained(pattern, **settings):
    L.seed_everything(0)
    module = pattern()
    outcomes = fit(module, DataLoader(TensorDataset(INPUTS, TARGETS), BATCH, True), max_epochs=EPOCHS, **settings)
    assert_level(outcomes[:1] if settings.get("strategy") else outcomes)
    getattr(module, "restore", lambda: None)()
    module.load_state_dict(outcomes[0].weights)
    return module.eval()


@pytest.mark.parametrize("workers", [2, pytest.param(4, marks=pytest.mark.extra)])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_trains_as_it_does_without_hogwild(pattern, workers):
    """Four workers have only 24 steps, in which DDP too stays behind one device."""
    strategy, devices = (strategy_for("ddp"), workers) if pattern.reference == "ddp" or workers > 2 else ("auto", 1)
    reference, ours = trained(pattern, strategy=strategy, devices=devices), trained(pattern, devices=workers)
    ours.check(reference)
    assert reference.error() < 0.05 * workers
    assert ours.error() < reference.error() + 0.03
