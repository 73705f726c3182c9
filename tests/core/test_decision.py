"""What the team does next, without any process."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_hogwild.core import Action, Report
from lightning_hogwild.core.workers import decision as deciding

SEEDED = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def decide(reports):
    """None stands for a dead worker."""
    return deciding.decide({rank: report for rank, report in enumerate(reports) if report})


def done(position, **more):
    return Report(position, exhausted=True, **more)


TABLE = {
    "equal shards end": ([done(8), done(8)], (Action.END_EPOCH, 0, set(), set(), None)),
    "a short shard passes to the end": ([done(3), done(8), done(0)], (Action.END_EPOCH, 1, {0, 2}, set(), None)),
    "a stop in the last batch": ([done(8, wants_stop=True), done(7)], (Action.END_EPOCH, 0, {1}, set(), None)),
    "validation by count": ([Report(4, due_by_count=True)] * 2, (Action.MEET, 0, set(), set(), None)),
    "validation beyond a short shard": ([done(2), Report(4, due_by_count=True)], (Action.MEET, 1, {0}, set(), None)),
    "the dead don't count": ([done(3), None, done(8)], (Action.END_EPOCH, 2, {0}, set(), None)),
    "a worker that owes batches holds the meeting up": (
        [Report(4, due_by_count=True), Report(4, owes=True)],
        (Action.TRAIN, 0, set(), {0}, None),
    ),
    "a checkpoint waits for nobody": (
        [done(8), Report(2, owes=True, wants_pause=True)],
        (Action.PAUSE, 0, set(), set(), None),
    ),
    "a checkpoint needs a meeting point if rank 0 has passed batches": (
        [done(8, can_save_alone=False), Report(9, wants_pause=True), Report(5)],
        (Action.TRAIN, 1, set(), {0, 1}, 9),
    ),
    "a synchronous step": ([done(2), Report(61, due_to_sync=True)], (Action.SYNC, 1, {0}, set(), None)),
    "a synchronous step waits": ([Report(61, due_to_sync=True), Report(55)], (Action.TRAIN, 0, set(), {0}, None)),
    "validation at a synchronous step": (
        [Report(61, due_to_sync=True, due_by_count=True)] * 2,
        (Action.MEET, 0, set(), set(), None),
    ),
    "max_steps": ([Report(5, at_step_limit=True)] * 2, (Action.MEET, 0, set(), set(), None)),
    "max_steps at two positions": (
        [Report(3, at_step_limit=True), Report(5, at_step_limit=True)],
        (Action.MEET, 1, {0}, set(), None),
    ),
    "the slow worker stops": ([Report(9), Report(2, wants_stop=True)], (Action.STOP, 0, {1}, set(), None)),
    "the fast worker stops": ([Report(9, wants_stop=True), Report(2)], (Action.STOP, 0, {1}, set(), None)),
    "a stop comes before the clock": (
        [Report(9, due_by_clock=True), Report(2, wants_stop=True)],
        (Action.STOP, 0, {1}, set(), None),
    ),
    "the clock": ([Report(2, due_by_clock=True), Report(9), done(1)], (Action.TRAIN, 1, set(), {1, 2}, 9)),
    "the clock at one position": ([Report(2, due_by_clock=True), Report(2)], (Action.MEET, 0, set(), set(), None)),
    "on the way to the clock's position": (
        [Report(5, meet_at=9), Report(9, meet_at=9)],
        (Action.TRAIN, 1, set(), {1}, 9),
    ),
    "at the clock's position": ([Report(9, meet_at=9)] * 2, (Action.MEET, 0, set(), set(), None)),
    "a call for a checkpoint": ([Report(2), Report(9)], (Action.TRAIN, 1, set(), set(), None)),
    "the same, and one has finished": ([Report(2), done(9)], (Action.TRAIN, 1, set(), {1}, None)),
    "progress breaks a tie": (
        [done(4, progress=(False, 2)), done(4, progress=(True, 2)), done(3, progress=(True, 9))],
        (Action.END_EPOCH, 1, {2}, set(), None),
    ),
}


@pytest.mark.parametrize("case", TABLE)
def test_the_decision(case):
    reports, expected = TABLE[case]
    action, leader, furthest, passing, waiting, meet_at = decide(reports)
    assert (action, leader, passing, waiting, meet_at) == expected
    assert furthest is reports[leader]


@pytest.mark.parametrize(
    ("report", "waits", "calls"),
    [
        (Report(3), False, False),
        (done(3), True, False),
        (Report(3, at_step_limit=True), True, False),
        (Report(3, due_by_count=True), True, False),
        (Report(3, wants_stop=True), False, True),
        (Report(3, due_by_clock=True), False, True),
        (Report(3, due_by_clock=True, meet_at=5), False, False),
        (Report(5, due_by_clock=True, meet_at=5), True, False),
        (done(3, due_by_clock=True), True, False),
    ],
)
def test_when_a_worker_goes_to_a_roll_call(report, waits, calls):
    assert (report.must_wait, report.must_call) == (waits, calls)


REPORTS = st.lists(
    st.tuples(st.integers(0, 3), *[st.sampled_from([False, False, True])] * 5, st.none() | st.integers(0, 3)).map(
        lambda fields: Report(*fields)
    ),
    min_size=1,
    max_size=4,
)


@SEEDED
@given(REPORTS)
def test_any_reports_lead_to_progress_and_only_a_stop_drops_batches(reports):
    decision = decide(reports)
    assert decision.furthest.position == max(report.position for report in reports)
    if decision.action is Action.TRAIN:
        training = [report for rank, report in enumerate(reports) if rank not in decision.waiting]
        assert training and not any(report.is_idle for report in training)
        assert not decision.passing and not any(report.wants_stop for report in reports)
    else:
        assert decision.passing == {rank for rank, r in enumerate(reports) if r.position < decision.furthest.position}
        assert decision.action is Action.STOP or all(reports[rank].is_idle for rank in decision.passing)
        assert not decision.waiting and decision.meet_at is None


@SEEDED
@given(
    shards=st.lists(st.integers(0, 9), min_size=1, max_size=4),
    interval=st.integers(1, 10),
    random=st.randoms(use_true_random=False),
)
def test_workers_that_obey_train_every_batch_and_meet_at_one_position_in_any_order(shards, interval, random):
    """Clocks strike at random, and the worker that moves next is random too."""
    ranks = range(len(shards))
    positions, trained, struck = ([0] * len(shards) for _ in range(3))
    arrived, called, meet_at, meetings = set(), False, None, [0]

    def report(rank):
        position = positions[rank]
        by_count = position % interval == 0 and position > meetings[-1]
        return Report(position, position >= shards[rank], False, by_count, bool(struck[rank]), meet_at=meet_at)

    for _ in range(500):
        if moving := [rank for rank in ranks if rank not in arrived]:
            rank = random.choice(moving)
            if not report(rank).exhausted:
                positions[rank] += 1
                trained[rank] += 1
            struck[rank] |= random.random() < 0.1
            called |= report(rank).must_call
            if called or report(rank).must_wait:
                arrived.add(rank)
            continue
        decision = decide([report(rank) for rank in ranks])
        arrived, called, meet_at = set(decision.waiting), False, decision.meet_at
        if decision.action is not Action.TRAIN:
            meetings.append(decision.furthest.position)
            positions, struck = [meetings[-1]] * len(shards), [0] * len(shards)
        if decision.action is Action.END_EPOCH:
            break
    assert decision.action is Action.END_EPOCH
    assert trained == shards
    assert {*range(0, max(shards), interval), max(shards)} <= set(meetings)
