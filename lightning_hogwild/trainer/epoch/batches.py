"""Where a worker's batches come from in one epoch: its own shard, or the shards of all."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from typing_extensions import override

from lightning_hogwild.core import Entry, Session
from lightning_hogwild.trainer.data import replay
from lightning_hogwild.trainer.epoch.balance import Claims
from lightning_hogwild.trainer.data.other_shards import index_batches
from lightning_hogwild.trainer.private.epoch import EpochLoop
from lightning_hogwild.trainer.private.fetching import Fetching
from lightning_hogwild.launch.patching import replaced
from lightning_hogwild.trainer.progress import Shard, warn_of_batches

log = logging.getLogger(__name__)


class Leftover(NamedTuple):
    """One optimizer step's batches of a shard, for any worker to train."""

    position: int
    rank: int
    batches: int


class BatchSource(ABC):
    """All workers build theirs together, before Lightning starts the loader.

    ``shards`` say what has been trained already. After a resume, a worker may be ahead of the loop's position, and
    passes batches. Or it is behind, and **owes** some: it trains those first, without counting them.
    """

    has_shuffled = False
    """Whether the sampler has drawn this epoch's order, for which all workers need the same random numbers."""

    def __init__(self, loop: EpochLoop, session: Session) -> None:
        self._loop, self._session, self._journal = loop, session, session.team.journal
        self._accumulation: int = loop.trainer.accumulate_grad_batches
        self._is_automatic: bool = loop.trainer.lightning_module.automatic_optimization
        self._exhausted = False

    @property
    def exhausted(self) -> bool:
        """Whether this worker has no batch left."""
        return self._exhausted

    @property
    @abstractmethod
    def owed_from(self) -> int | None:
        """The position of the first batch that this worker owes."""

    @abstractmethod
    def advance(self) -> None:
        """Trains a batch that is owed, or takes the loop to its next position, unless there is no batch left."""

    @abstractmethod
    def mark(self) -> None:
        """Notes in the journal that the batches so far have had their update."""

    @abstractmethod
    def shards(self, entries: Sequence[Entry]) -> list[Shard]:
        """What is in the shared model, by every worker's entry in the journal."""

    def wind_forward(self, *, in_same_order: bool) -> None:  # noqa: B027
        """After a resume, takes the loader that Lightning has started to this worker's next batch."""

    def answer_deaths(self) -> bool:
        """All workers call it after a roll call. Returns whether the batches have been dealt anew."""
        return False

    def close(self) -> None:  # noqa: B027
        """Leaves the loader as it was."""

    def _leftover(self, rank: int, position: int, end: int) -> Leftover:
        return Leftover(position, rank, min(self._accumulation - position % self._accumulation, end - position))

    def _train(self, fetcher: Any) -> bool:
        """Says whether there was a batch."""
        self._session.begin_batch(self._loop.position, self._loop.after_optimizer_step, is_closure=self._is_automatic)
        if trained := self._loop.train(fetcher):
            self._session.step(optimized=self._loop.optimized)
        return trained


class OwnShard(BatchSource):
    """One batch at each position, for as long as the worker's loader has any.

    Its mark is twice the batches trained, and one more if those are all.
    """

    def __init__(self, loop: EpochLoop, session: Session, shards: Sequence[Shard]) -> None:
        super().__init__(loop, session)
        self._resumed = shards[session.team.rank]
        self._taken, self._has_ended = self._resumed.position, self._resumed.finished
        self._journal.begin(*self.entry_for(self._resumed)[:2])

    index_batches = staticmethod(index_batches)

    def entry_for(self, shard: Shard) -> Entry:
        """The journal's entry of a worker that has yet to go on from there."""
        return Entry(2 * shard.position + shard.finished, shard.first_batch, [])

    def hand_over(self, rank: int, entry: Entry) -> tuple[list[Leftover], Entry]:
        """What a dead worker has left, and its entry once others have adopted that."""
        (start, has_ended), end, step = (
            divmod(entry.mark, 2),
            self._loop.trainer.num_training_batches,
            self._accumulation,
        )
        if has_ended or start >= end:
            return [], entry
        starts = [start, *range(start - start % step + step, end, step)]
        return [self._leftover(rank, at, end) for at in starts], entry._replace(mark=2 * end + 1)

    @property
    @override
    def owed_from(self) -> int | None:
        return self._taken if self._taken < self._loop.position and not self.exhausted else None

    @override
    def advance(self) -> None:
        loop = self._loop
        position = loop.position
        if self._taken == position:
            self._take()
        elif self._taken < position:
            with loop.rewound_to(self._taken):
                self._take()
        else:
            loop.pass_batch()
        if self._has_ended:
            self._end()

    @override
    def mark(self) -> None:
        self._session.mark(2 * self._loop.position)

    @override
    def shards(self, entries: Sequence[Entry]) -> list[Shard]:
        end = self._loop.trainer.num_training_batches
        marks = [(*divmod(entry.mark, 2), entry.note) for entry in entries]
        return [Shard(position, bool(ended) or position == end, first_batch=note) for position, ended, note in marks]

    @override
    def wind_forward(self, *, in_same_order: bool) -> None:
        loop, saved, taken, rank = self._loop, self._resumed, self._taken, self._session.team.rank
        fetching = Fetching(loop.trainer, loop.fetcher, loop.position)
        if in_same_order and all(map(replay.can_skip, loop.loaders)) and (fetching.fetches_for_steps or not taken):
            fetching.restart_with([replay.skipping(loader, taken, cycles=fetching.cycles) for loader in loop.loaders])
            fetching.count(taken)
        elif not taken or saved.finished or any(hasattr(loader, "state_dict") for loader in loop.loaders):
            fetching.count(taken)
        elif saved.first_batch and saved.first_batch == replay.checksum(fetching.peek()):
            log.info(f"Hogwild worker rank {rank} reads past the {taken} batches that it has trained already.")
            fetching.discard(taken)
        else:
            fetching.count(taken)
            cause = f"rank {rank}'s loader can't be wound forward. Ignore this if your loader resumes by itself"
            warn_of_batches(taken, "drawn again", cause)
        self._has_ended |= loop.loader_is_done
        if self._has_ended:
            self._end()

    def _take(self) -> None:
        loop = self._loop
        if self._session.team.may_lose_workers:
            batches = self._leftover(0, self._taken, loop.trainer.num_training_batches).batches
            self._journal.begin_work(batches, own=2 * (self._taken + batches))
        if self._taken:
            trained = self._train(loop.fetcher)
        else:
            with replaced(plugin := loop.trainer.precision_plugin, "convert_input", self._noting(plugin.convert_input)):
                trained = self._train(loop.fetcher)
        self._taken, self._has_ended = self._taken + trained, not trained or loop.loader_is_done

    def _noting(self, convert: Any) -> Any:
        """The precision plugin is the first to see a batch."""

        def note_and_convert(batch: Any) -> Any:
            self._journal.note(replay.checksum(batch))
            return convert(batch)

        return note_and_convert

    def _end(self) -> None:
        self._session.mark(2 * self._taken + 1)
        self._exhausted = self._taken <= self._loop.position
        if self._taken == self._loop.position:
            self._loop.note_end_of_shard()


class PooledShards(BatchSource):
    """``balance=True``: at each position, the batches that this worker has claimed. That may be none, or several.

    Its mark is one above the last job that it has finished.
    """

    has_shuffled = True

    def __init__(self, loop: EpochLoop, session: Session, shards: Sequence[Shard]) -> None:
        super().__init__(loop, session)
        trainer, self._end = loop.trainer, loop.trainer.num_training_batches
        self._journal.begin(0)
        self._claims = Claims(loop.loaders, session, shards, self._end, trainer.accumulate_grad_batches)
        self._may_owe, self._resumed = loop.position > 0, shards[session.team.rank]

    def index_batches(self, loader: Any, rank: int) -> list[Any]:
        return self._claims.index_batches[rank]

    def entry_for(self, shard: Shard) -> Entry:
        return Entry(0, 0, [])

    def hand_over(self, rank: int, entry: Entry) -> tuple[list[Leftover], Entry]:
        """A dead worker leaves only the jobs that it had claimed ahead. The others claim the rest as ever."""
        claims, mark = self._claims, max([entry.mark, *(job + 1 for job in entry.open_jobs)])
        places = [claims.plan[job] for job in entry.open_jobs]
        jobs = [self._leftover(shard, at, len(claims.index_batches[shard])) for at, shard in places]
        return jobs, entry._replace(mark=mark, open_jobs=[])

    @property
    @override
    def owed_from(self) -> int | None:
        if self._may_owe and not self.exhausted:
            if (job := self._claims.next_job()) and job.position < self._loop.position:
                return job.position
            self._may_owe = False
        return None

    @override
    def wind_forward(self, *, in_same_order: bool) -> None:
        if not (in_same_order or self._resumed.finished):
            warn_of_batches(self._resumed.position, "drawn again", "the sampler may have a new order")

    @override
    def close(self) -> None:
        self._claims.close()

    @override
    def advance(self) -> None:
        loop, claims = self._loop, self._claims
        if claims.batches is None:  # Lightning starts the first epoch's loader before anything can be claimed.
            claims.batches = loop.batches(restart=not claims.is_loading)
        if (position := self.owed_from) is not None:
            self._exhausted = not self._train_uncounted(position)
        else:
            self._exhausted = loop.position >= self._end or not self._run_jobs() or loop.at_end

    @override
    def mark(self) -> None:
        self._session.mark(self._claims.current + 1)

    @override
    def shards(self, entries: Sequence[Entry]) -> list[Shard]:
        reached = max(entry.mark for entry in entries)
        return self._claims.shards(reached, {job for entry in entries for job in entry.open_jobs})

    def _run_jobs(self) -> bool:
        """Says False if a hook has ended this worker's epoch. Only the last job of a step moves the counters."""
        loop, claims = self._loop, self._claims
        while (job := claims.next_job()) and job.position <= loop.position:
            if job.position == loop.position and not claims.has_second_job_for_step():
                return self._train_claimed()
            for _ in range(job.batches if job.position == loop.position else 1):
                if not self._train_uncounted(job.position):
                    return False
        loop.pass_batch()
        return True

    def _train_claimed(self) -> bool:
        if self._session.team.may_lose_workers and (job := self._claims.next_job()):
            self._journal.begin_work(job.batches, own=job.number + 1)
        return self._train(self._claims)

    def _train_uncounted(self, position: int) -> bool:
        with self._loop.rewound_to(position):
            return self._train_claimed()
