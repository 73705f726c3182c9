"""Sparse tables are aliases on the CPU, and an edit to one must still count once."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from tests.like_ddp.support import BOTH, Counter
from tests.support import error_of_fit, fit, hogwild, indices


class Table(Counter):
    """Each sample moves its own row from (1, 0) towards (0, 1)."""

    def __init__(self, rows, edit, from_step=0):
        super().__init__()
        del self.weight
        self.table = nn.Embedding(rows, 2, sparse=True, _weight=torch.tensor([1.0, 0]).repeat(rows, 1))
        self.edit, self.from_step = edit, from_step

    def training_step(self, batch, batch_idx):
        return self.push(self.table(batch)[:, 1])

    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx >= self.from_step:
            self.edit(self.table.weight)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def table_after(under, module, samples, **options):
    strategy = DDPStrategy(start_method="fork") if under == "ddp" else hogwild(**options)
    return fit(module, indices(samples), strategy=strategy, devices=4)[0].weights["table.weight"]


@BOTH
@pytest.mark.oldest
def test_a_decay_after_each_step_counts_once(under):
    table = table_after(under, Table(200, lambda weight: weight.mul_(0.99)), 100)
    torch.testing.assert_close(table[:, 0], torch.full((200,), 0.99**25))


@BOTH
def test_overwriting_the_table_with_a_renormalised_copy_loses_no_row(under):
    table = table_after(under, Table(50_000, lambda weight: weight.copy_(F.normalize(weight))), 160)
    assert (table[:, 1] > 0.4).sum() == 160
    torch.testing.assert_close(table.norm(dim=1), torch.ones(50_000))


@pytest.mark.parametrize(
    "edit", [lambda weight: weight.mul_(0.5), lambda weight: weight.data.mul_(0.5)], ids=["", "data"]
)
def test_a_first_edit_late_in_the_run_is_an_error_whose_remedy_works(edit):
    error = error_of_fit(Table(2000, edit, from_step=20), indices(50))
    assert "'table.weight'" in error and "`local_copy=True`" in error
    assert table_after("hogwild", Table(2000, edit, from_step=20), 100, local_copy=True)[-1, 0] == 0.5**5
