"""Sparse tables are aliases on the CPU, and an edit to one must still count once."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from lightning_hogwild import Hogwild
from tests.like_ddp.support import BOTH, Counter, run, updates
from tests.processes import FORK, run_ranks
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


@BOTH
def test_the_others_updates_are_no_edit_when_a_second_optimizer_steps(under):
    class TwoOptimizers(Counter):
        automatic_optimization = False

        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(20, 256, sparse=True)

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.push(self.weight, 1.0 * self.table(torch.arange(64) % 20)))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return torch.optim.SparseAdam(self.table.parameters()), super().configure_optimizers()

    assert updates(run(under, TwoOptimizers(), 200)[0]) == 400


def test_a_plain_loop_may_hold_a_lock_around_the_update():
    def work(rank):
        table = nn.Embedding(2, 1, sparse=True, _weight=torch.zeros(2, 1))
        optimizer = torch.optim.SGD(table.parameters(), lr=1)
        with Hogwild(table, optimizer) as loop:
            for _ in range(4):
                optimizer.zero_grad()
                table(torch.tensor([rank])).neg().backward()
                with lock:
                    optimizer.step()
                loop.step()
        return table.weight.flatten().tolist()

    lock = FORK.Lock()
    assert run_ranks(work) == [[4, 4]] * 2
