"""One epoch's work: what a worker trains next, and the record of what is done."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from lightning_hogwild.core import Entry, Marks, Session, Team
from lightning_hogwild.trainer.data import replay
from lightning_hogwild.trainer.data.balance import gather_indices
from lightning_hogwild.trainer.data.other_shards import OtherShards, obstacle_to_loading, warn_of_left_out
from lightning_hogwild.trainer.epoch.pool import Job, Pool
from lightning_hogwild.trainer.private.epoch import EpochLoop
from lightning_hogwild.trainer.private.fetching import TrainingData
from lightning_hogwild.trainer.progress import Batch, Shard, warn_of_batches


class WorkQueue:
    """Each batch that is left lies either ahead in its own worker's loader, or in the :class:`Pool`.

    The pool gets a checkpoint's gaps and the rest of a dead worker's shard, and with ``balance`` every shard. A worker
    **owes** a batch of either kind once the loop is past that batch's position. It trains it without counting it, so
    steps and schedulers go as in an unbroken run.

    All workers build theirs together. ``shards`` say what has been trained already.
    """

    def __init__(
        self,
        loop: EpochLoop,
        data: TrainingData,
        session: Session,
        team: Team,
        shards: Sequence[Shard],
        *,
        balance: bool,
        in_same_order: bool,
    ) -> None:
        self._loop, self.data, self._session, self._team = loop, data, session, team
        self._end, self._accumulation = loop.trainer.num_training_batches, loop.trainer.accumulate_grad_batches
        own = Shard(0, finished=True) if balance else shards[team.rank]
        self._marks = Marks(own.position, 0, 0, own.finished, own.first_batch, own.all_batches)
        """They include the batch that is being trained, and go to the journal at its update."""
        self._passes_to = self._end if balance else own.position  # It goes so far even without batches.
        self._checksums_all = not all(map(replay.can_skip, data.loaders))
        self._refused_at = math.inf  # The position at which a hook has ended this worker's epoch.
        self._has_warned = False
        self._orders: list[replay.Order] = []
        self.has_shuffled = balance
        """Whether the sampler has drawn this epoch's order, which a checkpoint then holds."""
        self.has_cut_batch = False  # Whether one has begun and not ended, as after an error in it.
        self._balance = balance
        team.journal.begin(self._marks)

        obstacle = "`training_step` takes `dataloader_iter`" if data.steps_fetch else None
        answers = team.roll_calls.gather((obstacle or obstacle_to_loading(data.loaders, team), data.own_batches))
        self._own_lengths = {rank: length for rank, (_, length) in answers.items()}
        obstacles = [obstacle for obstacle, _ in answers.values() if obstacle]
        if len(set(self._own_lengths.values())) > 1:
            obstacles.append("the workers have datasets of their own")
        self._obstacle = None if balance else next(iter(obstacles), None)  # Why nothing can be pooled.
        indices = gather_indices(data.loaders, team, self._end) if balance else None
        self._lengths = list(map(len, indices)) if indices else [self._end] * team.size
        self._pool = Pool(team, session.tickets, OtherShards(data.loaders, data.combined, data.mode, indices))
        self._handed_over: dict[int, Shard] = {}  # The shards that their own worker doesn't go on with.
        self._living_at_deal = list(range(team.size))

        gaps = [self._job(rank, at, shard.position) for rank, shard in enumerate(shards) for at in shard.gaps]
        if obstacle := self._obstacle or (None if in_same_order or balance else "the sampler may have a new order"):
            warn_of_batches(sum(job.batches for job in gaps if job.rank == team.rank), "skipped", obstacle)
            gaps = []
        if balance or gaps or team.health.may_lose_workers:
            self._deal(gaps, {rank: shard for rank, shard in enumerate(shards) if balance or rank not in answers})

    @property
    def exhausted(self) -> bool:
        """Whether this worker has nothing left to train or to pass. Like :attr:`owed_from`, it may claim a job."""
        is_through = self._marks.has_ended and self._loop.position >= self._passes_to
        return bool((is_through or self._refused_at < math.inf) and not self._next_job())

    @property
    def owed_from(self) -> int | None:
        """The position of the first batch that this worker owes."""
        marks, position = self._marks, self._loop.position
        if marks.own < position and not marks.has_ended:
            return marks.own
        is_accumulating = marks.own == position and position % self._accumulation and not marks.has_ended
        job = None if is_accumulating else self._next_job()  # The job would wipe out the gradients.
        return job.position if job and job.position < position else None

    @property
    def _has_job_beside_own_batch(self) -> bool:
        """The job goes first, so that the edits of this worker's own batch follow both updates."""
        marks, position = self._marks, self._loop.position
        if marks.own != position or marks.has_ended or position % self._accumulation:
            return False
        return (job := self._next_job()) is not None and job.position == position

    def advance(self) -> None:
        """Trains what is owed first, or else takes the loop to its next position."""
        marks, position = self._marks, self._loop.position
        if marks.own < position and not marks.has_ended:
            self._train_own(marks.own)
        elif self.owed_from is not None or self._has_job_beside_own_batch:
            self._train_job_out_of_turn()
        elif marks.own == position and not marks.has_ended:
            self._train_own()
        else:
            while (job := self._next_job()) and job.position <= position:
                if job.position == position and not self._pool.has_second_job_at(position):
                    self._train_pooled(job)  # Only the last job of a step moves the counters.
                    return
                self._train_job_out_of_turn()
            if self._refused_at == math.inf:
                self._loop.pass_batch()

    def after_fetch(self) -> None:
        """A sampler shuffles at the epoch's first fetch."""
        self.has_shuffled |= self._session.training

    def answer_deaths(self) -> bool:
        """All workers call it after a roll call. Returns whether the batches have been dealt anew."""
        if has_deaths := self._living_at_deal != self._team.living:
            self._deal([], {})
        return has_deaths

    def record(self, entries: Sequence[Entry]) -> list[Shard]:
        """What is in the shared model, by every worker's entry in the journal."""
        dropped, journal = self._team.health.dropped(), self._team.journal
        entries = [journal.entry(n, with_begun=True) if n in dropped else entry for n, entry in enumerate(entries)]
        shards = [replace(self._handed_over.get(n) or self._shard(entry), gaps=[]) for n, entry in enumerate(entries)]
        for job in sorted(self._pool.left(entries), reverse=True):
            shard = shards[job.rank]
            shard.finished = False
            if job.position + job.batches == shard.position and not shard.gaps:
                shard.position = job.position
            else:
                shard.gaps.append(job.position)
        return [replace(shard, gaps=shard.gaps[::-1]) for shard in shards]

    def orders(self) -> list[replay.Order]:
        """Those of the loaders. Copying a long one takes time, so it is kept once it has been drawn."""
        if not self.has_shuffled:
            return [replay.order_of(loader, is_drawn=False) for loader in self.data.loaders]
        self._orders = self._orders or list(map(replay.order_of, self.data.loaders))
        return self._orders

    def close(self) -> None:
        self._pool.close()

    def _deal(self, jobs: list[Job], shards: dict[int, Shard]) -> None:
        """Pools these jobs, and the rest of these shards and of the dead workers'."""
        team, step = self._team, self._accumulation
        jobs += self._pool.take_back()
        dead = [rank for rank in self._living_at_deal if rank not in team.living]
        for rank in set(dead) - {*shards, *self._handed_over}:
            # What it had begun may be in the shared model, and may be what killed it. So nobody trains that again.
            shards[rank] = self._shard(team.journal.entry(rank, with_begun=True))
        for rank, shard in shards.items():
            start, end = shard.position, self._lengths[rank]
            if not (self._obstacle or shard.finished):
                starts = [start, *range(start - start % step + step, end, step)] if start < end else []
                jobs += [self._job(rank, at, end) for at in starts]
                shard = replace(shard, position=end, finished=True)
            self._handed_over[rank] = shard
        if self._obstacle:
            warn_of_left_out(team, dead, "training", self._obstacle)
        if team.rank == 0 and max(self._own_lengths[rank] for rank in team.living) < self._end < math.inf:
            self._passes_to = self._end  # The longest shard is left out, and the epoch is to keep its steps.
        self._pool.fill([job for job in jobs if job.batches > 0])
        self._living_at_deal, team.roll_calls.deaths_answered = team.living, team.size - len(team.living)

    def _job(self, rank: int, position: int, end: int) -> Job:
        end = min(end, self._lengths[rank])
        return Job(position, rank, min(self._accumulation - position % self._accumulation, end - position))

    def _shard(self, entry: Entry) -> Shard:
        own, _, _, has_ended, first_batch, all_batches = entry.marks
        return Shard(own, bool(has_ended) or own == self._end, [], first_batch, all_batches)

    def _next_job(self) -> Job | None:
        job = self._pool.next_job(before=self._refused_at)
        if not (job and self._loop.accumulates_by_hand):
            return job
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "A dead worker's share of the training data is left out. Some batches of this module end without a "
                "step of `self.optimizers()`, so another worker's batch could land among accumulated gradients. The "
                "others can take over if it uses `accumulate_grad_batches` instead.",
                stacklevel=1,
            )
        return None

    def _train_own(self, position: int | None = None) -> None:
        data, before = self.data, self._marks
        self._marks = Marks(before.own + 1, before.pooled, before.batches + 1, *before[3:])
        if self._team.health.may_lose_workers:
            rest = self._job(self._team.rank, before.own, self._end).batches
            self._team.journal.expect(before._replace(own=before.own + rest, batches=before.batches + rest))
        needs_checksum = (self._checksums_all or not before.own) and not data.steps_fetch
        fetcher = _Fetcher(self._fetch_own, lambda: data.is_done) if needs_checksum else data.fetcher
        has_trained = self._train(fetcher, position)
        if self._loop.batch is Batch.REFUSED:
            self._refused_at = min(self._refused_at, before.own)
        if data.is_done or not has_trained:
            self._marks = (self._marks if has_trained else before)._replace(has_ended=True)
            self._mark()

    def _fetch_own(self) -> Any:
        batch, marks = next(self.data.fetcher)[0], self._marks
        first = replay.checksum(batch) if marks.own == 1 else marks.first_batch
        so_far = replay.add_to_checksum(marks.all_batches, batch) if self._checksums_all else 0
        self._marks = marks._replace(first_batch=first, all_batches=so_far)
        return batch

    def _train_job_out_of_turn(self) -> None:
        while job := self._next_job():
            self._train_pooled(job, job.position)
            if job.batches == 1:
                break

    def _train_pooled(self, job: Job, position: int | None = None) -> None:
        self.after_fetch()
        before, end = self._marks._replace(pooled=self._pool.ticket + 1), job.position + job.batches
        self._marks = before._replace(batches=before.batches + 1)
        if self._team.health.may_lose_workers:
            self._team.journal.expect(before._replace(batches=before.batches + job.batches))
        is_shards_last = job.batches == 1 and (end == self._end or end % self._accumulation > 0)
        if not self._train(_Fetcher(self._pool.take_batch, lambda: is_shards_last), position):
            self._refused_at = job.position

    def _train(self, fetcher: Any, position: int | None) -> bool:
        """Says whether there was a batch."""
        loop, session, is_automatic = self._loop, self._session, self._loop.is_automatic
        session.begin_batch(loop.position if position is None else position)
        self.has_cut_batch = True
        with nullcontext() if position is None or self._balance else session.standing_in():
            if has_trained := loop.train(fetcher, self._mark, position):
                # Lightning can't count an unwrapped optimizer's steps, so under manual optimisation assume one.
                optimized = self._team.journal.marks == self._marks or not is_automatic
                session.step(optimized=optimized, in_turn=position is None or self._balance)
        self.has_cut_batch = False
        self._team.health.check()
        return has_trained

    def _mark(self) -> None:
        self._session.mark(self._marks)


class _Fetcher:
    """For Lightning's step, which reads ``done`` to see whether gradients may wait."""

    def __init__(self, fetch: Callable[[], Any], is_done: Callable[[], bool]) -> None:
        self._fetch, self._is_done = fetch, is_done

    @property
    def done(self) -> bool:
        return self._is_done()

    def __next__(self) -> tuple[Any, int, int]:
        return self._fetch(), 0, 0
