"""No worker runs far ahead."""

import math
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_hogwild import HogwildStrategy
from lightning_hogwild.core import LeadLimit
from tests.processes import FORK
from tests.support import Stream, Validating, assert_level, fit, hogwild, indices, wait_for


class Sharded(Validating):
    """Rank 0 notes how many batches rank 1 has finished when it begins each of its own."""

    def __init__(self, lengths, iterable=False):
        super().__init__(sum(lengths))
        self.table.sparse = False
        self.lengths, self.iterable, self.finished = lengths, iterable, FORK.Array("i", len(lengths))

    def train_dataloader(self):
        start = sum(self.lengths[: self.global_rank])
        shard = range(start, start + self.lengths[self.global_rank])
        return DataLoader(Stream(shard) if self.iterable else shard)

    def before_step(self, batch, batch_idx):
        self.notes.append((batch_idx, self.finished[1]))
        if self.global_rank == 1:
            self.hold_up(batch_idx)
        self.finished[self.global_rank] = batch_idx + 1

    def hold_up(self, batch_idx):
        time.sleep(0.003)


def fit_shards(module, *, max_lead=None, **settings):
    settings = {"use_distributed_sampler": False, "limit_val_batches": 0, **settings}
    outcomes = fit(module, None, indices(2), strategy=hogwild(max_lead=max_lead), **settings)
    assert_level(outcomes)
    return outcomes


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("max_lead", "iterable", "accumulation", "batches"),
    [
        (None, False, 1, 8),
        (None, True, 1, 4),
        pytest.param(3, False, 1, 3, marks=pytest.mark.extra),
        (3, True, 2, 6),
        (math.inf, False, 1, 200),
    ],
)
def test_a_worker_gets_exactly_as_far_ahead_as_it_may(max_lead, iterable, accumulation, batches):
    class Stalling(Sharded):
        def hold_up(self, batch_idx):
            if batch_idx == 0:
                wait_for(lambda: self.finished[0] >= batches)
                time.sleep(0.1)

    module = Stalling([200, 200], iterable)
    first, _ = fit_shards(module, max_lead=max_lead, accumulate_grad_batches=accumulation)
    assert max(own + 1 - other for own, other in first.notes) == batches
    assert first.counts == [1] * 400


@pytest.mark.parametrize(
    "meeting", [{}, {"max_steps": 40}, {"val_check_interval": 40, "limit_val_batches": 1}], ids=["end", "stop", "val"]
)
def test_the_default_limit_tightens_to_one_step_before_a_meeting_point(meeting):
    first, _ = fit_shards(Sharded([100, 100] if meeting else [40, 40]), **meeting)
    assert all(own <= other for own, other in first.notes[33:40])


@pytest.mark.parametrize("lengths", [[20, 100], [100, 20]])
def test_shards_of_different_lengths_advance_side_by_side_until_one_ends(lengths):
    first, _ = fit_shards(Sharded(lengths))
    assert all(own - other < 8 or other == lengths[1] for own, other in first.notes)
    assert first.counts == [1] * 120


@pytest.mark.parametrize("iterable", [False, True])
@pytest.mark.parametrize("lengths", [[1, 6, 0], pytest.param([30, 1, 7], marks=pytest.mark.extra)])
def test_workers_that_have_finished_or_wait_for_a_checkpoint_hold_nobody_back(lengths, iterable, tmp_path):
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=1)
    settings = {"devices": 3, "max_epochs": 2, "enable_checkpointing": True, "callbacks": [saver]}
    assert fit_shards(Sharded(lengths, iterable), max_lead=1, **settings)[0].counts == [2] * sum(lengths)


def test_a_worker_at_its_limit_answers_a_stop():
    class Stopping(Sharded):
        def hold_up(self, batch_idx):
            wait_for(lambda: self.finished[0] == 3)
            self.trainer.should_stop = True

    assert fit_shards(Stopping([50, 50]), max_lead=3)[0].global_step in (3, 4)


def test_calls_for_scored_checkpoints_do_not_let_a_worker_creep_ahead(tmp_path):
    class Scoring(Sharded):
        def before_step(self, batch, batch_idx):
            self.log("score", -float(batch_idx))
            self.notes.append((batch_idx, self.finished[2]))
            time.sleep(0.01 * (self.global_rank == 2))
            self.finished[self.global_rank] = batch_idx + 1

    saver = ModelCheckpoint(tmp_path, monitor="score", every_n_train_steps=1)
    outcomes = fit_shards(Scoring([30] * 3), max_lead=2, devices=3, enable_checkpointing=True, callbacks=[saver])
    assert max(own + 1 - slowest for outcome in outcomes for own, slowest in outcome.notes) <= 2


@pytest.mark.parametrize(("max_lead", "batches"), [(None, 8), (5, 5), (math.inf, 100)])
def test_data_that_lightning_dealt_has_a_limit_too(max_lead, batches):
    class Dealt(Sharded):
        def train_dataloader(self):
            return indices(200)

        def hold_up(self, batch_idx):
            wait_for(lambda: self.finished[0] >= batches)

    first, _ = fit_shards(Dealt([100, 100]), max_lead=max_lead, use_distributed_sampler=True)
    assert max(own + 1 - other for own, other in first.notes) == batches


@settings(derandomize=True, database=None, deadline=None)
@given(st.data(), st.sampled_from([1, 3, 8]), st.integers(1, 3), st.integers(0, 5))
def test_some_worker_can_always_move(data, max_lead, accumulation, start):
    ends = data.draw(st.lists(st.integers(0, 60) | st.just(math.inf), min_size=2, max_size=5))
    positions = [data.draw(st.integers(start, int(max(start, min(end, 60))))) for end in ends]
    training = [rank for rank, end in enumerate(ends) if positions[rank] < end]
    limit = LeadLimit(max_lead, accumulation, data.draw(st.sampled_from([None, max(ends)])))
    assert not training or any(not limit.holding_back(rank, positions, training) for rank in training)


@pytest.mark.parametrize(("given", "kept"), [(np.int64(3), 3), (4.0, 4), (np.inf, math.inf), (None, None)])
def test_max_lead_takes_whole_numbers_and_infinity(given, kept):
    assert HogwildStrategy(max_lead=given)._options.max_lead == kept


@pytest.mark.parametrize("value", [0, -1, 1.5, math.nan, -math.inf, True, "inf"])
def test_any_other_max_lead_is_refused(value):
    with pytest.raises(ValueError, match=r"`max_lead=.*math\.inf"):
        HogwildStrategy(max_lead=value)


@pytest.mark.parametrize(("position", "lead"), [(20, 8), (45, 4), (58, 1)])
def test_on_shards_that_may_differ_the_slow_worker_is_not_left_alone_before_a_synchronous_step(position, lead):
    limit = LeadLimit(8, end=1000, sync_at=61)
    assert limit.holding_back(0, [position, position - lead], [1]) == [1]
    assert limit.holding_back(0, [position, position - lead + 1], [1]) == []
