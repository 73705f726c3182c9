"""What the team does next, as a pure function of what the workers report at a roll call.

A worker's position counts the batches of this epoch that it has trained or passed. To pass a batch is to count it, in
the schedulers too, without training on anything.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple


class Report(NamedTuple):
    position: int
    exhausted: bool = False  # It has no batch left in this epoch.
    at_step_limit: bool = False
    due_by_count: bool = False
    """This position is a meeting point for every worker, such as a validation after so many batches."""
    due_by_clock: bool = False  # Its clock asks for a meeting point. The others may be anywhere.
    wants_stop: bool = False
    meet_at: int | None = None  # From the last decision.
    progress: tuple[Any, ...] = ()  # Orders the workers that are at one position.
    state: Any = None  # What the others take over if this worker is the furthest.
    wants_pause: bool = False  # It has a checkpoint to save, which can't wait for a slow worker.
    owes: bool = False  # It has batches from earlier positions to train, before it can meet.
    due_to_sync: bool = False  # The workers are to synchronise at this position.
    can_save_alone: bool = True  # Not if it has passed batches since they last did, or if the module makes edits.

    @property
    def is_idle(self) -> bool:
        return self.exhausted or self.at_step_limit

    @property
    def must_wait(self) -> bool:
        """Whether it can't go on before the workers have met."""
        return not self.owes and (self.exhausted or self.due_to_sync or self.needs_meeting)

    @property
    def needs_meeting(self) -> bool:
        return self.at_step_limit or self.due_by_count or self.position == self.meet_at

    @property
    def must_call(self) -> bool:
        """Whether it has news that the others can't know, and so calls them to a roll call."""
        by_clock = self.due_by_clock and self.meet_at is None and not self.exhausted
        return self.wants_stop or self.wants_pause or by_clock


class Action(Enum):
    TRAIN = auto()  # Some workers have batches to train before the team can meet.
    MEET = auto()
    SYNC = auto()  # Give all workers the same module, and go on without a meeting point.
    STOP = auto()  # Meet at once, though some workers still have batches to train.
    END_EPOCH = auto()
    PAUSE = auto()  # Stand still for a checkpoint of rank 0's module, each at its own position.


class Decision(NamedTuple):
    action: Action
    furthest_rank: int
    furthest: Report
    passing: frozenset[int] = frozenset()  # The ranks that pass batches up to the furthest position, and then meet.
    waiting: frozenset[int] = frozenset()  # The ranks that go straight to the next roll call while the others train.
    meet_at: int | None = None  # The position that the others train up to, when a clock has asked for a meeting point.


def decide(by_rank: Mapping[int, Report]) -> Decision:
    """Every living worker gets the same reports, in rank order, and so comes to the same decision."""
    ranked, reports = by_rank.items(), by_rank.values()
    furthest_rank, furthest = max(ranked, key=lambda entry: (entry[1].position, entry[1].progress))
    behind = frozenset(rank for rank, report in ranked if report.position < furthest.position)
    catching_up = {rank for rank, report in ranked if report.owes or (rank in behind and not report.is_idle)}
    wants_pause = any(report.wants_pause for report in reports)
    by_clock = wants_pause or any(report.due_by_clock for report in reports)
    if wants_pause and by_rank[0].can_save_alone:
        return Decision(Action.PAUSE, furthest_rank, furthest, meet_at=furthest.meet_at)
    if all(report.exhausted for report in reports):
        return Decision(Action.END_EPOCH, furthest_rank, furthest, passing=behind)
    if any(report.wants_stop for report in reports):
        return Decision(Action.STOP, furthest_rank, furthest, passing=behind)
    if not catching_up:
        only_syncs = furthest.due_to_sync and not (by_clock or any(report.needs_meeting for report in reports))
        return Decision(Action.SYNC if only_syncs else Action.MEET, furthest_rank, furthest, passing=behind)
    meet_at = furthest.position if by_clock else furthest.meet_at
    waiting = {rank for rank, report in ranked if report._replace(meet_at=meet_at).must_wait}
    return Decision(Action.TRAIN, furthest_rank, furthest, waiting=frozenset(waiting - catching_up), meet_at=meet_at)
