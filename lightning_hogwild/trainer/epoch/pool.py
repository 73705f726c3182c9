"""The jobs that any worker may train. A worker that is free draws a ticket, and so claims the next."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lightning_hogwild.core import Entry, Team, Tickets
from lightning_hogwild.trainer.data.other_shards import OtherShards, Place

_SLOW = 0.75  # Of the mean speed. At least one worker is always above it, and takes what is left.


class Job(NamedTuple):
    """One optimizer step's batches of one shard."""

    position: int
    rank: int
    batches: int


class Pool:
    """All workers hold the same plan. Tickets only rise during a run, so an old claim never names a new job."""

    def __init__(self, team: Team, tickets: Tickets, shards: OtherShards) -> None:
        self._team, self._tickets, self._shards = team, tickets, shards
        self._plan: dict[int, Job] = {}  # By ticket, in the order of the steps.
        self._held: deque[int] = deque()  # This worker's tickets. A loader claims ahead, to prefetch.
        self._begun = 0  # The batches that it has taken of the first of those jobs.
        self._to_load: deque[Place] = deque()
        self._batches: Iterator[Any] | None = None
        self._first_ticket = self._claimed = 0
        self._may_claim = False

    @property
    def ticket(self) -> int:
        return self._held[0]

    def next_job(self, *, before: float) -> Job | None:
        """What is left of the one that this worker trains next, if that lies before a position. It claims one."""
        if (
            before < math.inf
            and not self._held
            and self._plan.get(self._tickets.taken, Job(0, 0, 0)).position >= before
        ):
            return None
        if not (self._held or self._claim()):
            return None
        position, rank, batches = self._plan[self._held[0]]
        return Job(position + self._begun, rank, batches - self._begun) if position + self._begun < before else None

    def has_second_job_at(self, position: int) -> bool:
        return (len(self._held) > 1 or self._claim()) and self._plan[self._held[1]].position <= position

    def take_batch(self) -> Any:
        self._batches = self._batches or self._shards.load(self._places())
        batch, self._begun = next(self._batches), self._begun + 1
        if self._begun == self._plan[self._held[0]].batches:
            self._begun = 0
            self._held.popleft()
        return batch

    def take_back(self) -> list[Job]:
        """All workers call it. Returns the jobs that nobody has begun, and drops them from the plan."""
        team, held = self._team, list(self._held)
        kept, returned = (held[:1], held[1:]) if self._begun else ([], held)
        answers = team.gather_by_rank((self._tickets.taken, kept, returned))
        first = self._first_ticket = max(taken for taken, _, _ in answers.values())
        free = {ticket for _, _, tickets in answers.values() for ticket in tickets}
        for rank in set(range(team.size)) - set(answers):
            free.update(team.journal.entry(rank, with_begun=True).open_tickets)
        jobs = [job for ticket, job in self._plan.items() if ticket in free or ticket >= first]
        self._plan = {ticket: self._plan[ticket] for _, begun, _ in answers.values() for ticket in begun}
        self._held, self._batches = deque(kept), None
        self._to_load = deque(_places_of(self._plan[held[0]])[self._begun :] if self._begun else ())
        return jobs

    def fill(self, jobs: Sequence[Job]) -> None:
        """Call it after :meth:`take_back`."""
        self._plan.update(enumerate(sorted(jobs), self._first_ticket))
        self._claimed, self._may_claim = 0, bool(jobs)

    def left(self, entries: Sequence[Entry]) -> list[Job]:
        """The jobs that aren't in the shared model, by every worker's entry in the journal."""
        reached = max(entry.marks.pooled for entry in entries)
        unfinished = {ticket for entry in entries for ticket in entry.open_tickets}
        return [job for ticket, job in self._plan.items() if ticket >= reached or ticket in unfinished]

    def close(self) -> None:
        self._may_claim, self._batches = False, None
        self._shards.close()

    def _places(self) -> Iterator[Place]:
        while self._to_load or self._claim():
            yield self._to_load.popleft()

    def _claim(self) -> bool:
        if not self._may_claim or self._would_finish_last() or (ticket := self._tickets.take()) not in self._plan:
            self._may_claim = False
            return False
        self._team.journal.claim(ticket)
        self._held.append(ticket)
        self._to_load.extend(_places_of(self._plan[ticket]))
        self._claimed += 1
        return True

    def _would_finish_last(self) -> bool:
        """Whether a slow worker should leave the rest to the others, given the jobs that it holds for prefetching."""
        team, held = self._team, len(self._held)
        if not held or (team.health.may_lose_workers and team.rank == 0):  # Any other worker may die before it does.
            return False
        taken, workers = self._tickets.taken - self._first_ticket, len(team.living)
        if self._claimed >= _SLOW * taken / workers:
            return False
        share = max(self._claimed - held, 1) / max(taken - held * workers, 1)
        return (held + 1) / share > len(self._plan) - taken + held * workers


def _places_of(job: Job) -> list[Place]:
    return [(job.rank, job.position + offset) for offset in range(job.batches)]
