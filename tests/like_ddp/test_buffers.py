"""Buffers and frozen parameters stay with the worker, and come whole from one rank."""

import time

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.editing import LOOPS, Editing, train
from tests.like_ddp.support import BOTH, STEP, Counter, run, strategy_for, warnings_of
from tests.support import fit, indices


class Adding(Editing):
    def __init__(self):
        super().__init__()
        self.weight, self.frozen = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1), requires_grad=False)
        self.register_buffer("count", torch.zeros(()))

    def loss(self):
        self.count += 1
        self.frozen += 1
        return -STEP * self.weight.sum()


@pytest.mark.oldest
@pytest.mark.parametrize("name", ["ddp", "plain", "fabric", "trainer"])
def test_a_float_buffer_and_a_frozen_parameter_count_each_step_once(name):
    for result in train(Adding(), name, 100):
        assert (result.weights["count"], result.weights["frozen"], result.warnings) == (100, 100, [])


@BOTH
def test_a_ring_buffer_of_unit_vectors_is_never_blended(under):
    class Queueing(Counter):
        def __init__(self):
            super().__init__()
            self.register_buffer("queue", torch.zeros(64, 8))
            self.register_buffer("head", torch.zeros((), dtype=torch.long))

        def training_step(self, batch, batch_idx):
            key = torch.randn(8, generator=torch.Generator().manual_seed(int(batch)))
            self.queue[self.head] = F.normalize(key, dim=0)
            self.head = (self.head + 1) % 64
            return super().training_step(batch, batch_idx)

    for outcome in run(under, Queueing(), 70, workers=4):
        torch.testing.assert_close(outcome.weights["queue"].norm(dim=1), torch.ones(64))
        assert outcome.weights["head"] == 6


class Contrastive(L.LightningModule):
    """Fits a normal distribution's deviation. Each rank moves its own Markov chains, with its own noise."""

    def __init__(self):
        super().__init__()
        self.log_deviation = nn.Parameter(torch.zeros(()))
        self.register_buffer("chains", torch.zeros(2000))

    def on_train_start(self):
        torch.manual_seed(self.global_rank)

    def training_step(self, batch):
        self.chains.mul_(0.8).add_(0.6 * self.log_deviation.detach().exp() * torch.randn(2000))
        data = 2 * torch.randn(2000)
        return (data.square().mean() - self.chains.square().mean()) / (2 * self.log_deviation).exp() / 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02)


@BOTH
def test_without_broadcast_buffers_each_rank_keeps_its_own_markov_chains(under):
    first, second = fit(Contrastive(), indices(400), strategy=strategy_for(under, broadcast_buffers=False))
    assert first.weights["log_deviation"].exp().item() == pytest.approx(2, abs=0.05)
    assert abs(torch.corrcoef(torch.stack([first.weights["chains"], second.weights["chains"]]))[0, 1]) < 0.2


@LOOPS
def test_without_broadcast_buffers_they_outlast_meeting_points(loop):
    class Own(Adding):
        def after_batch(self):
            self.count += self.rank

        def at_meeting(self):
            self.notes.append(self.count.item())

        def result(self):
            self.count.zero_()
            return super().result()

        def on_train_end(self):
            self.count.zero_()
            super().on_train_end()

    results = train(Own(), loop, 5, epochs=2, broadcast_buffers=False)
    assert [result.notes for result in results] == [[5, 10], [10, 20]]


@BOTH
def test_batchnorms_statistics_fit_weights_that_move_fast(under):
    """As in a molecular network with a peak rate of 0.01: the layer before the norm drifts, on similar inputs."""

    class Drifting(L.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.inputs = 3 + torch.randn(1280, 16)
            self.targets = self.inputs[:, :2].sum(1, keepdim=True) - 6
            self.net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.BatchNorm1d(64), nn.Linear(64, 1))

        def training_step(self, batch):
            return F.mse_loss(self.net(self.inputs[batch]), self.targets[batch])

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=96)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    module = Drifting()
    outcome, _ = fit(module, indices(1024, 32, shuffle=True), strategy=strategy_for(under), max_epochs=6)
    module.load_state_dict(outcome.weights)
    with torch.no_grad():
        saved = F.mse_loss(module.net.eval()(module.inputs[1024:]), module.targets[1024:])
        torch.optim.swa_utils.update_bn([module.inputs[:1024]], module.net)
        recalibrated = F.mse_loss(module.net.eval()(module.inputs[1024:]), module.targets[1024:])
    assert saved < 1.5 * recalibrated


class Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.overloadpacket.__name__.endswith(("lerp_", "max_"))
        return operator(*args, **kwargs or {})


class Averaging(Editing):
    """It notes the operators that run in a step, but for its own average's."""

    def __init__(self, tensors, averages=True):
        super().__init__()
        self.student = nn.ParameterList(torch.ones(4, 4) for _ in range(tensors))
        self.teacher = nn.ParameterList(torch.ones(4, 4) for _ in range(tensors)).requires_grad_(False)
        self.averages = averages

    def loss(self):
        return sum(map(torch.sum, self.student))

    @torch.no_grad()
    def after_batch(self):
        if self.averages:
            torch._foreach_lerp_(list(self.teacher), list(self.student), 0.1)
            torch._foreach_clamp_max_(list(self.student), -1)
        if self.step == 9:
            self.operators = Operators().__enter__()
        if self.step == 13:
            self.operators.__exit__(None, None, None)
            self.notes.append(self.operators.count)


def test_an_average_and_a_clamp_add_no_operator_of_ours_and_the_rest_grows_with_the_tensors():
    def operators(*arguments):
        return min(result.notes[0] for result in train(Averaging(*arguments), "plain", 15))

    assert operators(50) == pytest.approx(operators(50, False), abs=20)  # A lock may be busy.
    assert operators(500) <= 10 * operators(50)


@BOTH
@pytest.mark.parametrize("shuffle", [False, True])
def test_weight_averaging_follows_the_slow_worker_too(under, shuffle):
    callbacks = pytest.importorskip("lightning.pytorch.callbacks.weight_averaging")

    class Slow(Counter):
        def on_train_batch_start(self, *_):
            time.sleep(0.01 + 0.02 * self.global_rank)

    averaging = callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.5))
    outcome, _ = fit(Slow(), indices(100, shuffle=shuffle), strategy=strategy_for(under), callbacks=[averaging])
    assert 96 <= outcome.weights["weight"].item() / STEP <= 100


@pytest.mark.parametrize("frozen", [False, True])
def test_an_edit_on_one_rank_alone_gets_one_warning_that_names_the_tensor(frozen):
    class Lopsided(Counter):
        def __init__(self):
            super().__init__()
            self.other = nn.Parameter(torch.ones(4), requires_grad=not frozen)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if (self.global_rank, batch_idx) == (1, 2):
                self.other.data.mul_(0.5)

    (warning,) = warnings_of(run("hogwild", Lopsided(), 5, max_epochs=3))
    assert "'other' in different ways" in warning
