"""Has workers train batches out of turn: those that a dead worker has left, and the gaps in a checkpoint's shards."""

import math
import warnings
from collections.abc import Iterator, Sequence
from inspect import signature
from typing import Any

from typing_extensions import override

from lightning_hogwild.core import Entry, Session
from lightning_hogwild.trainer.epoch.batches import BatchSource, Leftover, OwnShard, PooledShards
from lightning_hogwild.trainer.data.other_shards import OtherShards, obstacle_to_loading, warn_of_left_out
from lightning_hogwild.trainer.private.epoch import EpochLoop
from lightning_hogwild.trainer.progress import Shard, warn_of_batches
from lightning_hogwild.trainer.survival import refuse_collectives_in_steps


class Takeover(BatchSource):
    """Another source's batches, and between its optimizer steps the jobs that this worker has **adopted**.

    A worker owes an adopted job once it is past that job's position, and trains it without counting it. So steps and
    schedulers go as in an unbroken run. Every worker knows all workers' jobs, since they deal them at a roll call.

    A checkpoint lists the jobs that are left as gaps in their shards. A resumed worker adopts the gaps of its own.
    """

    def __init__(
        self,
        source: OwnShard | PooledShards,
        loop: EpochLoop,
        session: Session,
        shards: Sequence[Shard],
        *,
        in_same_order: bool,
    ) -> None:
        super().__init__(loop, session)
        self._source, self.has_shuffled, team = source, source.has_shuffled, session.team
        self._others = OtherShards(loop.loaders, loop.combined_loader, loop.loader_mode, source.index_batches)
        self._jobs: list[list[Leftover]] = [[] for _ in shards]  # For each worker: those that it has done come first.
        self._done = self._advances = 0
        self._fetcher: _Fetcher | None = None
        self._is_in_job = self._has_warned = False
        answers = team.gather_by_rank((self._find_obstacle(), loop.own_batches))
        self._lengths = {rank: length for rank, (_, length) in answers.items()}
        self._obstacle = next(filter(None, (obstacle for obstacle, _ in answers.values())), None)
        if isinstance(source, OwnShard):
            if len(set(self._lengths.values())) > 1:
                self._obstacle = self._obstacle or "the workers have datasets of their own"
            self._adopt_gaps(shards, self._obstacle or (None if in_same_order else "the sampler may have a new order"))
        # These stand in for the journal's entries of the dead. One that died before this epoch has an old one there.
        self._of_the_dead = {rank: source.entry_for(shard) for rank, shard in enumerate(shards) if rank not in answers}
        self._counted_on = list(range(team.size))
        self.answer_deaths()
        if team.may_lose_workers and team.rank == 0 and team.user_has_ever_communicated():
            warnings.warn(
                "The module or a callback calls `torch.distributed` itself. After a worker's death such a call ends "
                "the job, whatever `min_workers` is. Use `self.all_gather`, `self.log(sync_dist=True)` or the "
                "strategy's `reduce`, `broadcast` and `barrier`, which go on with the living.",
                stacklevel=1,
            )

    @property
    @override
    def exhausted(self) -> bool:
        return self._source.exhausted and self._due() is None and not self._must_pass_to_end()

    @property
    @override
    def owed_from(self) -> int | None:
        job = self._due()
        return self._source.owed_from if job is None else job.position

    @override
    def advance(self) -> None:
        if job := self._due():
            self._train_adopted(job)
        elif self._source.exhausted:
            self._loop.pass_batch()
        else:
            self._source.advance()
        self._advances += 1
        if not self._advances & (self._advances - 1):  # At powers of two. Each roll call looks as well.
            refuse_collectives_in_steps(self._session.team)

    @override
    def mark(self) -> None:
        if self._is_in_job:
            self._session.mark(self._journal.marks.own)
        else:
            self._source.mark()

    @override
    def shards(self, entries: Sequence[Entry]) -> list[Shard]:
        roster = self._session.team.roster
        dead = {rank: self._journal.entry(rank, with_begun=True) for rank in (roster.dropped if roster else ())}
        entries = [(dead | self._of_the_dead).get(rank, entry) for rank, entry in enumerate(entries)]
        shards = self._source.shards(entries)
        for jobs, entry in zip(self._jobs, entries, strict=True):
            for job in jobs[entry.adopted :]:
                shards[job.rank].gaps.append(job.position)
                shards[job.rank].finished = False
        for shard in shards:
            shard.gaps.sort()
            while shard.gaps and shard.gaps[-1] + self._accumulation >= shard.position:
                shard.position = shard.gaps.pop()
        return shards

    @override
    def answer_deaths(self) -> bool:
        team = self._session.team
        if self._counted_on == team.living:
            return False
        done = team.gather_by_rank(self._done)
        dead, left = [rank for rank in self._counted_on if rank not in done], []
        for rank in dead:
            # What it had begun may be in the shared model, and may be what killed it. So nobody trains that again.
            self._of_the_dead[rank] = entry = self._of_the_dead.get(rank) or self._journal.entry(rank, with_begun=True)
            done[rank] = entry.adopted
            if self._obstacle is None:
                jobs, self._of_the_dead[rank] = self._source.hand_over(rank, entry)
                left += jobs
        if self._obstacle:
            warn_of_left_out(team, dead, "training", self._obstacle)
        for rank, count in done.items():
            left += self._jobs[rank][count:]
            del self._jobs[rank][count:]
        for turn, job in enumerate(sorted(left)):
            self._jobs[team.living[turn % len(team.living)]].append(job)
        self._counted_on, self._fetcher, team.deaths_answered = team.living, None, team.size - len(team.living)
        return True

    @override
    def wind_forward(self, *, in_same_order: bool) -> None:
        self._source.wind_forward(in_same_order=in_same_order)

    @override
    def close(self) -> None:
        self._fetcher = None
        self._source.close()

    def _find_obstacle(self) -> str | None:
        if isinstance(self._source, PooledShards):  # It knows all shards' indices already.
            return None
        if "dataloader_iter" in signature(self._loop.trainer.lightning_module.training_step).parameters:
            return "`training_step` takes `dataloader_iter`"
        return obstacle_to_loading(self._loop.loaders, self._session.team)

    def _adopt_gaps(self, shards: Sequence[Shard], obstacle: str | None) -> None:
        if obstacle:
            warn_of_batches(len(shards[self._session.team.rank].gaps) * self._accumulation, "skipped", obstacle)
            return
        for rank, shard in enumerate(shards):
            self._jobs[rank] = [self._leftover(rank, at, shard.position) for at in sorted(shard.gaps)]

    def _due(self) -> Leftover | None:
        """Never while gradients are being accumulated, which the job would wipe out."""
        loop, source, jobs = self._loop, self._source, self._jobs[self._session.team.rank]
        if self._done == len(jobs) or jobs[self._done].position >= loop.position or source.owed_from is not None:
            return None
        if loop.accumulates_by_hand:
            self._warn_of_manual_accumulation()
            return None
        return jobs[self._done] if loop.position % self._accumulation == 0 or source.exhausted else None

    def _warn_of_manual_accumulation(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "A dead worker's share of the training data is left out. Some batches of this module end without a "
                "step of `self.optimizers()`, so another worker's batch could land among accumulated gradients. The "
                "others can take over if it uses `accumulate_grad_batches` instead.",
                stacklevel=1,
            )

    def _must_pass_to_end(self) -> bool:
        """If the longest shard is left out, rank 0 passes its batches, so that the epoch keeps its steps."""
        if self._session.team.rank > 0 or not self._of_the_dead:
            return False
        longest = max(self._lengths[rank] for rank in self._counted_on)
        end = self._loop.trainer.num_training_batches
        return bool(self._lengths[0] <= self._loop.position < end and longest < end < math.inf)

    def _train_adopted(self, job: Leftover) -> None:
        loop, end = self._loop, job.position + job.batches
        self._journal.begin_work(job.batches, adopted=self._done + 1)
        if self._fetcher is None:
            jobs = self._jobs[self._session.team.rank][self._done :]
            places = [(one.rank, one.position + offset) for one in jobs for offset in range(one.batches)]
            self._fetcher = _Fetcher(self._others.load(places))
        self._is_in_job = True
        for position in range(job.position, end):
            is_shards_last = end == loop.trainer.num_training_batches or end % self._accumulation > 0
            self._fetcher.done = position == end - 1 and is_shards_last
            with loop.rewound_to(position):
                if not self._train(self._fetcher):  # A hook has refused the batch, and the job's others go with it.
                    self._fetcher = None
                    break
        self.mark()
        self._done, self._is_in_job = self._done + 1, False


class _Fetcher:
    """For Lightning's step, which reads ``done`` to see whether gradients may wait."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches, self.done = batches, False

    def __next__(self) -> tuple[Any, int, int]:
        return next(self._batches), 0, 0
