"""Edits count once, whatever else the tensor holds and whenever they come."""

import math

import pytest
import torch
from torch import nn

from tests.like_ddp.support import BOTH, STEP, Counter, run
from tests.support import error_of_fit, indices


class Edited(Counter):
    """Only the first element has a gradient."""

    def __init__(self, values, edit):
        super().__init__()
        self.weight, self.edit = nn.Parameter(torch.tensor(values)), edit

    def training_step(self, batch, batch_idx):
        return self.push(self.weight[0])

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.edit(self.weight.data, batch_idx)


@BOTH
@pytest.mark.parametrize("mask", [-1e4, -1e9, -math.inf])
def test_a_masks_large_value_hides_no_edit_beside_it(under, mask):
    module = Edited([0, 1, mask], lambda weight, _: weight[1].mul_(1 - 5e-5))
    ended = run(under, module, 20)[0].weights["weight"]
    torch.testing.assert_close(ended, torch.tensor([40 * STEP, (1 - 5e-5) ** 20, mask]))


def mask_in_batch_5(weight, batch_idx):
    if batch_idx == 5:
        weight[1] = -math.inf


@BOTH
def test_an_infinity_that_is_set_in_the_last_batch_stays(under):
    for outcome in run(under, Edited([0.0, 0.0], mask_in_batch_5), 6):
        assert outcome.weights["weight"].tolist() == [12 * STEP, -math.inf]


def test_an_infinity_that_is_set_between_updates_is_an_error_with_the_remedy():
    assert "before training or between epochs" in error_of_fit(Edited([0.0, 0.0], mask_in_batch_5), indices(40))


@BOTH
@pytest.mark.parametrize(("edit_at", "first_step_at", "epoch"), [(0, 40, 50), (36, 40, 50), (39, 40, 50), (0, 5, 4)])
def test_an_edit_long_before_the_first_update_counts_once(under, edit_at, first_step_at, epoch):
    class WarmingUp(Counter):
        automatic_optimization, batches = False, -1

        def training_step(self, batch, batch_idx):
            self.batches += 1
            self.weight.data += 4 * (self.batches == edit_at)
            if self.batches >= first_step_at:
                self.manual_backward(self.push(0 * self.weight))
                self.optimizers().step()

    assert run(under, WarmingUp(), epoch, max_epochs=2)[0].weights["weight"].tolist() == [4]
