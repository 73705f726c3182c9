"""With balance=True fast workers take more of the batches, and nothing else changes."""

import time

import pytest
import torch
from lightning.pytorch import seed_everything
from torch.utils.data import BatchSampler, DataLoader, Sampler, SequentialSampler, SubsetRandomSampler

from tests.processes import run_forked
from tests.support import Stream, Tallying, assert_level, error_of_fit, fit, hogwild, indices, wait_for


class Noting(Tallying):
    def before_step(self, batch, batch_idx):
        self.notes += batch.tolist()


class HeldBack(Noting):
    """Rank 1 gets through its first batch only when the others have nothing left to do."""

    def before_step(self, batch, batch_idx):
        if self.global_rank == 1:
            self.trainer.strategy._run.team.roll_calls.wait_for_others()
        super().before_step(batch, batch_idx)


def balanced(module, *loaders, **settings):
    outcomes = fit(module, *loaders, strategy=hogwild(balance=True), **settings)
    assert_level(outcomes)
    return outcomes


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("loading", "held"),
    [({}, 2), ({"num_workers": 2}, 6), ({"num_workers": 2, "persistent_workers": True}, 6)],
    ids=["plain", "loader workers", "persistent"],
)
def test_the_others_take_a_stalled_workers_share(loading, held):
    outcomes = balanced(HeldBack(), indices(61, **loading), devices=3, max_epochs=2)
    assert outcomes[0].counts == [2] * 61 + [0] * 3
    assert outcomes[0].global_step == 42
    assert len(outcomes[1].notes) <= 2 * held


def test_shares_follow_the_workers_speeds():
    class Paced(Noting):
        def before_step(self, batch, batch_idx):
            time.sleep(0.12 if self.global_rank == 3 else 0.03)
            super().before_step(batch, batch_idx)

    shares = [len(outcome.notes) / 260 for outcome in balanced(Paced(260), indices(260), devices=4)]
    assert 0.04 < shares[3] < 0.15  # Ideally 1/13, and 1/4 with equal shards.


@pytest.mark.oldest
@pytest.mark.parametrize("accumulation", [1, 3])
def test_each_batch_is_trained_at_the_rate_of_its_step_without_balance(accumulation):
    class Scheduled(Tallying):
        def before_step(self, batch, batch_idx):
            if self.global_rank == 1 and self.trainer.strategy._options.balance:
                self.trainer.strategy._run.team.roll_calls.wait_for_others()

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            steps = self.trainer.estimated_stepping_batches
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, steps, cycle_momentum=False)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    settings = {"max_epochs": 2, "accumulate_grad_batches": accumulation}
    plain, claimed = fit(Scheduled(), indices(40), **settings)[0], balanced(Scheduled(), indices(40), **settings)[0]
    assert claimed.counts == pytest.approx(plain.counts)
    assert claimed.global_step == plain.global_step


class Growing(BatchSampler):
    """Batches of 1, 2, 3, 1, 2, 3, ... samples."""

    def __iter__(self):
        samples, size = list(self.sampler), 0
        while samples:
            size = size % 3 + 1
            batch, samples = samples[:size], samples[size:]
            yield batch

    def __len__(self):
        return sum(1 for _ in self)


class OwnShards(Sampler):
    def __init__(self, rank):
        self.batches = [[index] for index in range(30) if (index < 20) == (rank == 0)]

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return len(self.batches)


@pytest.mark.parametrize("kind", ["sampler", "batch sampler", "own shards", "unbatched"])
def test_custom_samplers_give_each_sample_once(kind):
    class Custom(HeldBack):
        def train_dataloader(self):
            if kind == "sampler":
                return DataLoader(range(40), 4, sampler=SubsetRandomSampler(range(30)))
            if kind == "batch sampler":
                return DataLoader(range(30), batch_sampler=Growing(SequentialSampler(range(30)), 3, False))
            if kind == "own shards":
                return DataLoader(range(30), batch_sampler=OwnShards(self.global_rank))
            return DataLoader(torch.arange(30).view(30, 1), batch_size=None)

    def run():
        seed_everything(0)
        return balanced(Custom(30), max_epochs=2, use_distributed_sampler=kind != "own shards")

    assert run_forked(run)[0][0].counts == [2] * 30


def test_limit_train_batches_counts_steps():
    first, _ = balanced(HeldBack(), indices(64), limit_train_batches=5)
    assert (first.global_step, sum(first.counts)) == (5, 10)


class Manual(Tallying):
    automatic_optimization = False


class OwnData(Tallying):
    def train_dataloader(self):
        return DataLoader(range(8 * self.global_rank, 8 * self.global_rank + 8))


class Gathering(Tallying):
    def before_step(self, batch, batch_idx):
        self.all_gather(batch)
        wait_for(lambda: False)


@pytest.mark.parametrize(
    ("module", "loader", "settings", "reason"),
    [
        (Tallying, DataLoader(Stream(range(8))), {}, "an iterable dataset"),
        (Tallying, [indices(8), indices(8)], {}, "several training loaders"),
        (Manual, indices(8), {}, "manual optimisation"),
        (OwnData, None, {"use_distributed_sampler": False}, "datasets of their own"),
        (Gathering, indices(8), {}, "`self.all_gather` inside a training step"),
    ],
)
def test_what_cannot_be_balanced_is_refused_with_the_reason(module, loader, settings, reason):
    message = error_of_fit(module(), loader, strategy=hogwild(balance=True), **settings)
    assert reason in message
    assert "`balance=False`" in message
