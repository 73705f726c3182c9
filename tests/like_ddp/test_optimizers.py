"""Every optimizer's updates count from its first step."""

import pytest
import torch
from torch import nn

from lightning_hogwild.compare.recording import InRotation
from tests.editing import Editing, train
from tests.like_ddp.support import BOTH, STEP, Counter, run, updates, warnings_of
from tests.support import error_of_fit, indices


@BOTH
@pytest.mark.oldest
def test_an_optimizer_that_is_set_up_in_a_step_trains_at_full_pace(under):
    class Renewing(Counter):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 5:
                self.trainer.strategy.setup_optimizers(self.trainer)

    assert [updates(outcome) for outcome in run(under, Renewing(), 50, workers=4)] == [200] * 4


@pytest.mark.parametrize("loop", ["plain", "fabric"])
def test_an_optimizer_that_hogwild_was_never_given_trains_at_full_pace(loop):
    class Second(Editing):
        def __init__(self):
            super().__init__()
            self.weight, self.late = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))

        def make_optimizer(self):
            return torch.optim.SGD([self.weight], lr=STEP)

        def loss(self):
            self.late.grad = None
            return -(self.weight + self.late).sum()

        def after_update(self):
            if self.step >= 5:
                torch.optim.SGD([self.late], lr=STEP).step()

    first, _ = train(Second(), loop, 20)
    assert (updates(first), updates(first, "late")) == (40, 30)


@pytest.mark.parametrize("options", [{}, {"local_copy": True}, {"overlap": True}])
def test_a_layer_that_is_unfrozen_and_added_in_a_step_gets_all_its_updates(options):
    """DDP would never average this layer's gradients."""

    class Unfreezing(Counter):
        def __init__(self):
            super().__init__()
            self.layer = nn.Parameter(torch.zeros(1), requires_grad=False)

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 10:
                self.optimizers().add_param_group({"params": [self.layer.requires_grad_()]})

        def training_step(self, batch, batch_idx):
            return self.push(self.weight, self.layer)

    outcomes = run("hogwild", Unfreezing(), 40, options=options)
    assert [(updates(outcome), updates(outcome, "layer")) for outcome in outcomes] == [(80, 60)] * 2
    assert not warnings_of(outcomes)


class Gan(Counter):
    """It sets `requires_grad` by hand, and ends each step with the discriminator frozen."""

    def __init__(self):
        super().__init__()
        self.discriminator, self.automatic_optimization = nn.Parameter(torch.zeros(1)), False

    def training_step(self, batch, batch_idx):
        for optimizer, trained in zip(self.optimizers(), (self.discriminator, self.weight), strict=True):
            for parameter in self.parameters():
                parameter.requires_grad_(parameter is trained)
            optimizer.zero_grad()
            self.manual_backward(self.push(trained))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD([parameter], lr=STEP) for parameter in (self.discriminator, self.weight)]


@BOTH
def test_a_discriminator_that_is_frozen_between_steps_gets_all_its_updates(under):
    outcome, *_ = run(under, Gan(), 10, workers=4, max_epochs=6)
    assert (updates(outcome), updates(outcome, "discriminator")) == (240, 240)


def test_a_parameter_on_a_manifold_is_refused_by_name_before_the_first_update():
    class Lorentz:
        """geoopt's parameters have such an attribute."""

    module = Counter()
    module.weight.manifold = Lorentz()
    assert "'weight', which lies on a manifold" in error_of_fit(module, indices(4))


def test_half_precision_weights_make_the_progress_of_float32():
    class Ones(Counter):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(256))

        def training_step(self, batch, batch_idx):
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD([self.weight], lr=1 / 128)

    def progress(precision):
        callbacks = [InRotation(8)]  # The order of the updates changes the progress too.
        outcomes = run("hogwild", Ones(), 12, workers=8, precision=precision, callbacks=callbacks)
        return 1 - outcomes[0].weights["weight"].float().mean().item()

    assert progress("bf16-true") == pytest.approx(progress("32-true"), rel=0.15)
