"""Takes one worker through an epoch, from each meeting point to the next."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_hogwild.core import Action, Decision, LeadLimit, Options, Report, Session
from lightning_hogwild.trainer.data import replay
from lightning_hogwild.trainer.epoch.batches import BatchSource, OwnShard, PooledShards
from lightning_hogwild.trainer.saving.checkpoints import Checkpoints
from lightning_hogwild.trainer.private.callbacks import sync_callbacks
from lightning_hogwild.trainer.private.epoch import EpochLoop
from lightning_hogwild.trainer.private.results import sync_step_values
from lightning_hogwild.trainer.private.samplers import InjectedSamplers
from lightning_hogwild.trainer.private.stages import Stages
from lightning_hogwild.trainer.progress import Progress, Shard, Stage, warn_of_batches
from lightning_hogwild.trainer.survival import refuse_collectives_in_steps
from lightning_hogwild.trainer.epoch.takeover import Takeover


class EpochDriver:
    """Reports where this worker stands, and does what the team decides.

    The epoch's end, ``max_steps``, and validation and checkpoints by count fall on the same position for all, so a
    worker that gets there waits. A stop, or anything by the clock, starts with a call, which the others answer after
    their batch.
    """

    def __init__(self, trainer: Any, session: Session, options: Options, samplers: InjectedSamplers) -> None:
        self._trainer, self._session, self._team = trainer, session, session.team
        self._options, self._samplers = options, samplers
        self.loop = EpochLoop(trainer)
        self.stages = Stages(self.loop, self._team)
        self.source: BatchSource | None = None
        self.checkpoints = Checkpoints(self, session)
        self.loaded: Progress | None = None  # From the checkpoint that this run was given.
        self._epoch_undo = ExitStack()
        self._meet_at: int | None = None
        self._has_communicated = False

    @property
    def in_lock_step(self) -> bool:
        """Whether the module has called a collective in its steps since the last meeting point."""
        return self._has_communicated or (self._session.training and self._team.user_has_communicated())

    @property
    def _source(self) -> BatchSource:
        assert self.source is not None, "No epoch has begun."
        return self.source

    def begin_fit(self) -> None:
        if self.loaded and not self.loop.finds_learning_rate:
            progress, self.loaded = self.loaded, None
            if progress.counts == self.stages.counts:
                self.stages.resume(progress)

    def begin_epoch(self, fetcher: Any, start_loader: Callable[[], None]) -> None:
        loop, resumed, is_first = self.loop, self.stages.resumed, self.source is None
        self.close()
        loop.begin_epoch(fetcher)
        if loop.finds_learning_rate:
            start_loader()
            return
        if resumed is None and loop.position:
            self.stages.enter(None)
        shards = self._shards_so_far(resumed)
        orders = resumed.orders if resumed else []
        in_same_order = self._epoch_undo.enter_context(replay.same_order(loop.loaders, orders)) or resumed is None
        own = (PooledShards if self._options.balance else OwnShard)(loop, self._session, shards)
        adopts = self._team.may_lose_workers or (isinstance(own, OwnShard) and any(shard.gaps for shard in shards))
        self.source = source = (
            Takeover(own, loop, self._session, shards, in_same_order=in_same_order) if adopts else own
        )
        self._epoch_undo.callback(source.close)
        loop.on_update = source.mark
        start_loader()
        # Even at an epoch's start: Lightning starts a resumed run's loader before it tells the samplers the epoch.
        if resumed or (is_first and (loop.position or self._trainer.current_epoch)):
            source.wind_forward(in_same_order=in_same_order)

    def run_to_meeting(self) -> bool:
        """Trains from one meeting point to the next. Returns whether a batch is open, for Lightning to end."""
        loop, source, team = self.loop, self._source, self._team
        team.set_position(self._trained_up_to())
        limit, resumed = self._lead_limit(), self.stages.resumed
        self._session.start(self._trainer.optimizers, own_rng=source.has_shuffled, position=loop.position)
        self.stages.enter(Stage.TRAINING)
        self.stages.resumed, self._has_communicated = None, False
        loop.leave_meeting()
        if resumed is None:
            loop.batch_is_open = False
        elif resumed.step_is_saved or not loop.batch_is_open:
            self.checkpoints.savers.saved_at = self._trainer.global_step
        else:
            loop.notify_callbacks()
        may_advance = resumed is None  # A resumed run may be at a meeting point.
        while True:
            if not source.exhausted and (may_advance or source.owed_from is not None):
                source.advance()
            report = self._report()
            team.set_position(self._trained_up_to() if report.owes else report.position)
            must_answer = report.must_wait or report.must_call or team.called
            while must_answer or (limit is not None and not self._session.keep_within(limit)):
                if (decision := self._answer_roll_calls()) is not None:
                    return self._meet(decision)
                must_answer = False
            may_advance = source.owed_from is None
            if may_advance and loop.batch_is_open:
                loop.end_batch()

    def after_fetch(self) -> None:
        """A sampler shuffles at the epoch's first fetch. Only then may the workers' random streams differ."""
        if self._session.training and not self._source.has_shuffled:
            self._source.has_shuffled = True
            self._session.rng.use_own()

    def pause_in_batch(self) -> bool:
        """Returns False if there was no pause, because another worker waits for this one in a collective."""
        self.remember_collectives()
        self._session.flush(before_meeting=True)
        report = Report(self.loop.position, meet_at=self._meet_at, wants_pause=True)
        if self._session.roll_call(lambda: report, self._team.stuck_in_collective) is None:
            return False
        self._pause()
        return True

    def remember_collectives(self) -> None:
        """The team forgets the module's collectives when it next gathers."""
        self._has_communicated = self.in_lock_step

    def close(self) -> None:
        self._epoch_undo.close()

    def _shards_so_far(self, resumed: Progress | None) -> list[Shard]:
        """Without a record that fits these workers, each has trained up to the loop's position."""
        loop, trainer, is_first = self.loop, self._trainer, self._team.rank == 0
        if resumed and resumed.fits(trainer, replay.batch_sizes(loop.loaders)):
            if is_first:
                warn_of_batches(resumed.repeated, "repeated", "the workers can't each go on from where they were")
                warn_of_batches(resumed.skipped, "skipped", "the loaders' own states count them as done")
            return resumed.shards
        if resumed:
            if is_first and not resumed.all_finished:
                resumed.warn_of_other_shards(trainer)
            loop.fit_to_epoch(was_finished=resumed.all_finished)
        return [Shard(loop.position, finished=bool(resumed and resumed.all_finished))] * self._team.size

    def _trained_up_to(self) -> int:
        owed_from = self._source.owed_from
        return self.loop.position if owed_from is None else owed_from

    def _lead_limit(self) -> LeadLimit | None:
        """By default there is none where every shard is a fair sample of the same data."""
        loop, max_lead = self.loop, self._options.max_lead
        if max_lead == math.inf or (max_lead is None and self._options.balance):
            return None
        is_shuffled_by_lightning = all(getattr(self._samplers.of(loader), "shuffle", False) for loader in loop.loaders)
        shards = self._team.wait_and_gather((is_shuffled_by_lightning, loop.own_batches))
        if max_lead is None and set(shards.values()) == {(True, loop.own_batches)}:
            return None
        meeting = loop.next_meeting
        lengths = [shards[rank][1] if rank in shards else 0 for rank in range(self._team.size)]
        ends = [min(length, meeting) for length in lengths]
        if loop.validates_by_clock or self._options.balance or math.inf in lengths:
            ends = [math.inf] * len(ends)
        return LeadLimit(max_lead, self._trainer.accumulate_grad_batches, loop.position, ends)

    def _report(self) -> Report:
        loop, source, checkpoints = self.loop, self._source, self.checkpoints
        wants_stop, wants_pause = loop.wants_stop, checkpoints.wants_pause
        if source.owed_from is not None:
            return Report(
                loop.position, wants_stop=wants_stop, meet_at=self._meet_at, wants_pause=wants_pause, owes=True
            )
        has_clock, due = loop.validates_by_clock, loop.validation_due
        by_count = (due and not (has_clock or wants_stop)) or bool(checkpoints.savers.by_step)
        flags = source.exhausted or loop.at_end, loop.at_max_steps, by_count, due and has_clock, wants_stop
        return Report(loop.position, *flags, self._meet_at, wants_pause=wants_pause)

    def _full_report(self) -> Report:
        loop = self.loop
        progress = loop.batch_is_open, self._trainer.global_step, loop.deferred
        return self._report()._replace(progress=progress, state=loop.counters)

    def _answer_roll_calls(self) -> Decision | None:
        """Returns the decision to meet, or None if this worker is to train on."""
        refuse_collectives_in_steps(self._team)
        self.remember_collectives()
        self._session.flush(before_meeting=True)
        while True:
            with self._waiting():
                decision = self._session.roll_call(self._full_report, self._should_leave_roll_call)
            if decision is None:
                return None
            self._meet_at, furthest = decision.meet_at, decision.furthest
            # Lightning would take a meeting point without an open batch for the epoch's end.
            is_idle_call = decision.action is Action.MEET and not (furthest.is_idle or furthest.progress[0])
            has_new_batches = decision.action is not Action.PAUSE and self._source.answer_deaths()
            if has_new_batches or decision.action is Action.PAUSE or is_idle_call:
                if not has_new_batches:
                    self._pause()
                if not ((report := self._report()).must_wait or report.must_call):
                    return None
            elif decision.action is not Action.TRAIN:
                return decision
            elif self._team.rank not in decision.waiting:
                return None

    def _pause(self) -> None:
        with self._waiting():
            self._session.enter_meeting()
        self.checkpoints.save_due(at_one_step=False)
        self._session.start(self._trainer.optimizers, own_rng=self._source.has_shuffled, position=None)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._team.stats.waiting += time.perf_counter() - start

    def _should_leave_roll_call(self) -> bool:
        """Polled during a roll call. True if another worker's collective needs one more batch from this one."""
        team = self._team
        if self._source.exhausted:  # Keeps checkpoints and the progress bar going. The last step may be a meeting's.
            self.loop.pass_to(team.furthest_position() - 1)
        if self.checkpoints.wants_pause:
            team.call()
        stuck = team.stuck_in_collective()
        must_wait = bool(stuck) and self._report().must_wait
        if must_wait and stuck[0] in team.absent():
            raise RuntimeError(
                f"Rank {stuck[0]} waits in a collective inside a training step, but rank {team.rank} has no "
                "batch in which to answer it. Give all workers equally many batches and the same calls of "
                "`all_gather` or `torch.distributed`, or move those calls to the end of the epoch."
            )
        return bool(stuck) and not must_wait

    def _meet(self, decision: Decision) -> bool:
        """Brings this worker to the furthest worker's step, and then gives all workers the same weights and state."""
        trainer, team, loop, furthest = self._trainer, self._team, self.loop, decision.furthest
        batch_is_open, _, deferred = furthest.progress
        manual = not trainer.lightning_module.automatic_optimization
        with self._waiting():
            loop.pass_to(furthest.position)
            loop.counters, loop.batch_is_open = furthest.state, batch_is_open
            if manual and team.rank in decision.passing:
                loop.notify_callbacks()  # Only now is its global step known.
            if decision.action is Action.END_EPOCH:
                self._source.close()
                if not (loop.at_end or furthest.state.is_last_batch) and (batch_is_open or deferred.epoch_schedulers):
                    loop.end_epoch_early(deferred)
            trainer.should_stop = any(team.gather(trainer.should_stop))
            self._session.enter_meeting()
            if manual and decision.passing:  # The module steps its schedulers, so they stood still meanwhile.
                schedules = team.gather_by_rank(loop.schedules)
                stand_in = min(schedules.keys() - decision.passing, default=0)  # The furthest may just have died.
                loop.schedules = schedules.get(decision.furthest_rank, schedules[stand_in])
            sync_callbacks(trainer, team)
            sync_step_values(trainer, team)
            loop.validates = any(team.gather(loop.validation_due))
        self.checkpoints.save_due(at_one_step=True)
        return bool(batch_is_open)
