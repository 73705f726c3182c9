"""Random streams are as the user seeded them, and the user's collectives are real."""

import random

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler

from tests.editing import Editing, train
from tests.like_ddp.support import BOTH, Counter, run, strategy_for, updates, warnings_of
from tests.processes import run_forked
from tests.support import NotingWarnings, Stream, error_of_fit, fit, hogwild, indices, trainer


class Seeing(Counter):
    def setup(self, stage):
        L.seed_everything(0, verbose=False)

    def training_step(self, batch, batch_idx):
        self.notes += batch.tolist()
        return super().training_step(batch, batch_idx)


class ShuffledFiles(IterableDataset):
    def __iter__(self):
        for start in range(0, 4096, 256):
            rows = list(range(start, start + 256))
            random.shuffle(rows)
            yield from rows[torch.distributed.get_rank() :: 2]


@BOTH
@pytest.mark.oldest
def test_a_stream_that_all_ranks_shuffle_alike_gives_every_sample(under):
    first, second = fit(Seeing(), DataLoader(ShuffledFiles(), 32), strategy=strategy_for(under))
    assert sorted(first.notes + second.notes) == list(range(4096))


def test_a_sampler_that_draws_from_the_global_stream_still_deals_every_sample_after_uneven_training():
    class Noisy(Seeing):
        def on_train_batch_start(self, batch, batch_idx):
            torch.rand(1)
            return -1 if (self.current_epoch, self.global_rank, batch_idx) == (0, 1, 2) else None

        def on_train_epoch_start(self):
            self.notes.clear()

    first, second = fit(Noisy(), DataLoader(range(32), sampler=SubsetRandomSampler(range(32))), max_epochs=2)
    assert sorted(first.notes + second.notes) == list(range(32))


@pytest.mark.parametrize("steps", [5, 70])
def test_the_same_batches_on_every_rank_get_one_warning_that_says_how_to_shard(steps):
    outcomes = fit(Counter(), DataLoader(Stream(range(steps))), max_epochs=2, callbacks=[NotingWarnings()])
    (warning,) = warnings_of(outcomes)
    assert "same training batches" in warning and "`trainer.global_rank`" in warning


class Tasks(Counter):
    def training_step(self, batch, batch_idx):
        strategy, rank = self.trainer.strategy, self.global_rank
        task = strategy.broadcast(7 * batch_idx if rank == 0 else None)
        total = strategy.reduce(torch.tensor(rank + 1.0), reduce_op="sum").item()
        strategy.barrier()
        self.notes.append((task, total, strategy.reduce_boolean_decision(rank == 0, all=False)))
        return super().training_step(batch, batch_idx)


@BOTH
@pytest.mark.oldest
def test_the_users_own_collectives_are_real_in_a_step(under):
    for outcome in run(under, Tasks(), 70):
        assert [note for note in outcome.notes if not isinstance(note, str)] == [(7 * n, 3, True) for n in range(70)]
        assert updates(outcome) == 140


@pytest.mark.parametrize(("option", "value"), [("balance", True), ("min_workers", 1)])
def test_they_are_refused_where_a_worker_may_lack_the_step(option, value):
    error = error_of_fit(Tasks(), indices(8), strategy=hogwild(**{option: value}))
    assert option in error and "inside a training step" in error


@BOTH
def test_manual_optimisation_accumulates_inside_no_sync(under):
    class Accumulating(Counter):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            with self.trainer.model.no_sync():
                self.manual_backward(self.push(self.weight))
            self.manual_backward(self.push(self.weight))
            self.optimizers().step()
            self.optimizers().zero_grad()

    assert [updates(outcome) for outcome in run(under, Accumulating(), 10)] == [40, 40]


@pytest.mark.parametrize("loop", ["plain", "fabric"])
def test_no_sync_works_without_a_trainer(loop):
    class Quiet(Editing):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def loss(self):
            with self.no_sync():
                return -(2.0**-20) * self.weight.sum()

    assert updates(train(Quiet(), loop, 5)[0]) == 10


def test_a_registered_name_has_ddp_in_it():
    def fit_by_name():
        module = Counter()
        trainer("ddp_hogwild_fork").fit(module, indices(8))
        return module.weight.item()

    assert run_forked(fit_by_name) == [8 * 2.0**-20]
    assert type(trainer("ddp_hogwild").strategy).__name__ == "HogwildStrategy"
    assert type(L.Fabric(accelerator="cpu", devices=2, strategy="ddp_hogwild").strategy).__name__ == "HogwildStrategy"
