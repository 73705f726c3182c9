"""How workers claim batches under ``balance=True``. A job is one shard's batches for one optimizer step."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any, NoReturn

from torch.utils.data import DataLoader, IterableDataset

from lightning_hogwild.core import Session
from lightning_hogwild.trainer.data.loaders import IndexSource, distributed_sampler_of, index_source_of, with_index_source
from lightning_hogwild.trainer.data.other_shards import index_batches, obstacle_to_loading, warn_of_left_out
from lightning_hogwild.trainer.progress import Shard

_SLOW = 0.75  # Of the mean speed. At least one worker is always above it, and takes what is left.


@dataclass
class Job:
    """What is left of a job."""

    number: int
    position: int
    batches: int


class ClaimedIndices(IndexSource):
    """It yields the worker's own shard unless it has been given claims."""

    claims: "Claims | None" = None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.own) if self.claims is None else self.claims.indices()


def obstacle_to_balance(loader: Any, module: Any) -> str | None:
    if not module.automatic_optimization:
        return "manual optimisation, where a batch's number of steps is not known in advance"
    if "dataloader_iter" in signature(module.training_step).parameters:
        return "a `training_step` that takes `dataloader_iter` and fetches batches itself"
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return "an iterable dataset or a plain iterable, whose batches only one worker can read"
    if hasattr(loader, "state_dict") or not loader.in_order:
        return "a loader that keeps a state of its own or has `in_order=False`"
    if not hasattr(index_source_of(loader), "__len__"):
        return "a sampler that has no length"
    return None


def with_claimed_indices(loader: Any, module: Any) -> Any:
    """A copy of the training loader whose batches can be claimed."""
    if obstacle := obstacle_to_balance(loader, module):
        _refuse(obstacle)
    return with_index_source(loader, ClaimedIndices(index_source_of(loader)))


class Claims:
    """One epoch's jobs, in the order of their steps. A worker that is free draws a ticket, and so claims the next.

    It also serves as the data fetcher for Lightning's step, which reads ``done`` to see whether gradients may wait.
    """

    def __init__(
        self, loaders: list[Any], session: Session, done: Sequence[Shard], end: int, accumulation: int
    ) -> None:
        if len(loaders) > 1:
            _refuse("several training loaders")
        (loader,) = loaders
        self._tickets, self._end, self._accumulation = session.tickets, end, accumulation
        self._sampler: ClaimedIndices = index_source_of(loader)
        own = [batch for batch, _ in zip(self._sampler.own, range(end), strict=False)]
        self._first_ticket = session.tickets.taken
        team, answers = session.team, session.team.gather_by_rank((len(loader.dataset), own))
        sizes, known = {size for size, _ in answers.values()}, {rank: shard for rank, (_, shard) in answers.items()}
        if len(sizes) > 1 or (distributed_sampler_of(loader) is None and _overlap(list(known.values()))):
            _refuse("workers that have datasets of their own, or samplers that don't divide one dataset among them")
        dead = [rank for rank in range(team.size) if rank not in known]
        if obstacle := obstacle_to_loading(loaders, team):
            warn_of_left_out(team, dead, "training", obstacle)
        known |= {rank: [] if obstacle else index_batches(loader, rank)[:end] for rank in dead}
        self.index_batches = [known[rank] for rank in range(team.size)]
        self._takes_the_rest = team.may_lose_workers and team.rank == 0  # Any other worker may die before it does.
        self._done, self._journal = done, session.team.journal
        self.plan = sorted((at, rank) for rank, shard in enumerate(done) for at in self._starts(shard, rank))
        self.current = -1  # The job whose batch is being trained, by its place in the plan.
        self._jobs: deque[Job] = deque()
        self._to_load: deque[Any] = deque()
        self._claimed, self._open = 0, True
        self.batches: Any = None  # From the loader, whose sampler yields the claimed indices.
        self.is_loading = self.done = False
        self._sampler.claims = self

    def indices(self) -> Iterator[Any]:
        self.is_loading = True
        return self._indices()

    def next_job(self) -> Job | None:
        return self._jobs[0] if self._jobs or self._claim() else None

    def has_second_job_for_step(self) -> bool:
        return (len(self._jobs) > 1 or self._claim()) and self._jobs[1].position <= self._jobs[0].position

    def shards(self, reached: int, open_jobs: Collection[int]) -> list[Shard]:
        """What is done, if that is all jobs below ``reached`` but the open ones."""
        shards = [Shard(shard.position, gaps=list(shard.gaps)) for shard in self._done]
        for number, (at, rank) in enumerate(self.plan[:reached]):
            shard = shards[rank]
            if at >= shard.position:
                shard.position = min(at - at % self._accumulation + self._accumulation, len(self.index_batches[rank]))
                shard.gaps.append(at)
            if number not in open_jobs:
                shard.gaps.remove(at)
        for shard, batches in zip(shards, self.index_batches, strict=True):
            shard.finished = shard.position >= len(batches) and not shard.gaps
        return shards

    def close(self) -> None:
        self._sampler.claims = None

    def __next__(self) -> Any:
        job = self._jobs[0]
        self.current, job.position, job.batches = job.number, job.position + 1, job.batches - 1
        if not job.batches:
            self._jobs.popleft()
        self.done = not job.batches and (job.position == self._end or job.position % self._accumulation > 0)
        return next(self.batches)

    def _starts(self, done: Shard, rank: int) -> list[int]:
        """The positions of the jobs that are left in one shard."""
        start, length, step = done.position, len(self.index_batches[rank]), self._accumulation
        rest = [] if done.finished else [start, *range(start - start % step + step, length, step)]
        return [at for at in (*done.gaps, *rest) if at < length]

    def _indices(self) -> Iterator[Any]:
        while self._to_load or self._claim():
            yield self._to_load.popleft()

    def _claim(self) -> bool:
        self._open = self._open and (self._takes_the_rest or not self._would_finish_last())
        if not self._open or (ticket := self._tickets.take() - self._first_ticket) >= len(self.plan):
            self._open = False
            return False
        at, rank = self.plan[ticket]
        batches = self.index_batches[rank][at : at - at % self._accumulation + self._accumulation]
        self._journal.claim(ticket)
        self._jobs.append(Job(ticket, at, len(batches)))
        self._to_load.extend(batches)
        self._claimed += 1
        return True

    def _would_finish_last(self) -> bool:
        """Whether a slow worker should leave the rest to the others, given the jobs that it holds for prefetching."""
        taken, workers, held = self._tickets.taken - self._first_ticket, len(self.index_batches), len(self._jobs)
        if not held or self._claimed >= _SLOW * taken / workers:
            return False
        share = max(self._claimed - held, 1) / max(taken - held * workers, 1)
        return (held + 1) / share > len(self.plan) - taken + held * workers


def _overlap(shards: list[list[Any]]) -> bool:
    """Whether the shards have more indices in common than padding explains."""
    sets = [{str(i) for batch in shard for i in (batch if isinstance(batch, list) else [batch])} for shard in shards]
    return len(set().union(*sets)) < 0.75 * sum(map(len, sets))


def _refuse(what: str) -> NoReturn:
    raise ValueError(
        f"`HogwildStrategy(balance=True)` can't hand out batches with {what}. "
        "Leave `balance=False`, where each worker keeps its shard and shards may differ in length."
    )
