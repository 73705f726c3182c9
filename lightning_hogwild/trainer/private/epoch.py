"""Runs Lightning's training epoch loop one batch at a time, and moves its counters past batches that others train."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from lightning_hogwild.launch.patching import followed, replaced, subclassed
from lightning_hogwild.trainer.private.callbacks import callbacks_named
from lightning_hogwild.trainer.private.counters import BATCHES, STEPS, Counters, LoopCounters
from lightning_hogwild.trainer.progress import Batch
from lightning_hogwild.trainer.rates import HookRates, Rates


class LoopState(NamedTuple):
    counters: Counters
    schedules: list[Any]
    rates: Rates
    batch: Batch


class _Turn(NamedTuple):
    """A batch that is being trained."""

    step_before: int
    started_before: int
    steps_back: int | None  # How far the global step was put back for it, or None if it is trained in its turn.
    on_update: Callable[[], None]


class EpochLoop(LoopCounters):
    """Owns the batch's state. :meth:`train` or :meth:`pass_batch` opens a batch, and :meth:`end_batch` closes it.

    A worker **passes** a batch that others train: it counts it, in the schedulers too.
    """

    def __init__(self, trainer: Any, rates: HookRates) -> None:
        super().__init__(trainer)
        self._stock, self._rates = type(self._loop), rates
        self._batch = Batch.CLOSED
        self._turn: _Turn | None = None
        self._before: LoopState | None = None  # While a batch is only half counted, or isn't to count at all.
        self.fetcher: Any = None
        self.has_trained = False
        self.accumulates_by_hand = False  # Whether a batch of manual optimisation has ended without a counted step.

    @property
    def batch(self) -> Batch:
        return self._batch

    @property
    def is_in_batch(self) -> bool:
        return self._turn is not None

    @property
    def is_out_of_turn(self) -> bool:
        return self._turn is not None and self._turn.steps_back is not None

    @property
    def is_automatic(self) -> bool:
        return bool(self.trainer.lightning_module.automatic_optimization)

    @property
    def at_end(self) -> bool:
        return bool(self.position == self.trainer.num_training_batches)

    @property
    def at_max_steps(self) -> bool:
        return bool(0 <= self.trainer.max_steps <= self.trainer.global_step)

    @property
    def wants_stop(self) -> bool:
        return bool(self.trainer.should_stop and self.trainer.fit_loop._can_stop_early)

    @property
    def validates_by_clock(self) -> bool:
        return getattr(self.trainer, "_val_check_time_interval", None) is not None

    @property
    def validation_due(self) -> bool:
        if self._batch is Batch.OPEN:
            return bool(self._stock._should_check_val_fx(self._loop, self.fetcher))
        return self._batch is Batch.DUE

    @property
    def next_meeting(self) -> float:
        """The position of the next meeting point that all workers can foresee. It is infinite if there is none."""
        trainer, position = self.trainer, self.position
        ends = [trainer.num_training_batches]
        if trainer.max_steps >= 0:
            ends.append(position + (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)
        if self._loop._should_check_val_epoch() and (interval := trainer.val_check_batch) not in (None, math.inf):
            counted = self.total_batches if trainer.check_val_every_n_epoch is None else position
            ends.append(position + interval - counted % interval)
        return float(min(ends))

    @property
    def finds_learning_rate(self) -> bool:
        """Each worker then trains a private model in Lightning's own loop, which gives one device's curve."""
        return bool(callbacks_named(self.trainer, "_LRCallback"))

    @property
    def state(self) -> LoopState:
        return LoopState(self.counters, self.schedules, self._rates.state, self._batch)

    @state.setter
    def state(self, state: LoopState) -> None:
        self.counters, self.schedules, self._rates.state, self._batch = state

    @property
    def state_to_save(self) -> LoopState:
        """The state to save if training ends here. A batch counts wholly, with its schedulers, or not at all."""
        state = self._before or self.state
        counters = state.counters.at(state.counters.position)
        if state.batch is Batch.COUNTED:
            return state._replace(counters=counters._replace(is_last_batch=self.at_end), batch=Batch.OPEN)
        return state._replace(counters=counters)

    def counting(self) -> AbstractContextManager[None]:
        """For the length of a run. Lightning's own calls of the schedulers must then do nothing."""
        return followed(self._progress, "increment_processed", self._after_step)

    def resumes_at_validation(self) -> bool:
        """Lets a loop that Lightning has resumed do what it does first, and says whether that is a validation."""
        if self._loop.restarting:
            with suppress(StopIteration):
                self._stock.advance(self._loop, iter(()))
                return True
        self._loop.restarting = False
        return False

    def train(self, fetcher: Any, on_update: Callable[[], None], position: int | None = None) -> bool:
        """Runs Lightning's own step, and says whether there was a batch. ``on_update`` follows an optimizer step.

        A batch with a ``position`` is out of its turn. It sees that position and its step. It doesn't count, and
        a rate that its hooks set lasts only for it.
        """
        self._rates.follow(self.total_batches)
        self._before = self.state
        if position is None:
            return self._run_step(fetcher, on_update, None)
        with self._rewound_to(position) as steps_back:
            has_trained, is_refused = self._run_step(fetcher, on_update, steps_back), self._batch is Batch.REFUSED
        if is_refused and self._batch is Batch.CLOSED:
            self._batch = Batch.REFUSED
        return has_trained

    def after_optimizer_step(self) -> None:
        """A fault may come before the batch ends. Under manual optimisation, more steps may follow in this batch."""
        if self._turn and self.is_automatic:
            self._turn.on_update()

    def pass_batch(self) -> None:
        self._before, self._rates.has_passed = self.state, True
        if self._batch.is_open and self._ends_step:
            self._loop._batches_that_stepped += 1
        self._add(BATCHES, 1)
        self._progress.is_last_batch = self.at_end
        self._rates.follow(self.total_batches)
        self._count(step=self._ends_step, ends_epoch=self.at_end)
        self._batch, self._before = Batch.OPEN, None
        self.notify_callbacks()

    def pass_to(self, position: int) -> None:
        while self.position < position:
            self.pass_batch()

    def join(self, counters: Counters, batch: Batch) -> None:
        """Goes to where another worker is, or where a checkpoint was saved."""
        self.pass_to(counters.position)
        self.counters, self._batch = counters, batch

    def end_epoch(self) -> None:
        """Makes this position the epoch's last, now that no worker goes further. Its last step may be a short one."""
        if self._batch is not Batch.CLOSED and not (self.at_end or self._progress.is_last_batch):
            self._before, step = self.state, self._batch.is_open and not self._ends_step
            self._progress.is_last_batch = True
            self._count(step=step, ends_epoch=True)
            self._before = None
            if step:
                self.notify_callbacks()
        if self._batch is Batch.REFUSED:
            self._batch = Batch.CLOSED

    def fit_to_epoch(self, *, was_finished: bool) -> None:
        """After a resume with other shards, the epoch may be shorter or longer than the position says."""
        end, counters = self.trainer.num_training_batches, self.counters
        if end < math.inf and (counters.is_last_batch or was_finished or self.position >= end):
            self.counters = counters.at(end)._replace(is_last_batch=True)
            self._count(step=False, ends_epoch=not counters.is_last_batch)

    def agree_to_validate(self) -> None:
        self._batch = Batch.DUE

    @contextmanager
    def judging(self) -> Iterator[None]:
        """Around the hooks at the end of any evaluation."""
        if follows_a_batch := self._batch is Batch.DUE:
            self._batch = Batch.JUDGING
        yield
        if follows_a_batch:
            self._batch = Batch.VALIDATED

    def end_batch(self, validate: Callable[[], None] | None = None) -> None:
        """``validate`` is Lightning's own end of a batch, which runs only at a meeting point."""
        if validate:
            with replaced(self._loop, "_batches_that_stepped", self._loop._batches_that_stepped):
                validate()
        if self._ends_step:
            self._step_schedulers(step=True, plateau=True)
            self._loop._batches_that_stepped += 1
        self._batch = Batch.CLOSED

    def notify_callbacks(self) -> None:
        """Runs the callbacks that follow the count of steps, and need no batch."""
        trainer = self.trainer
        for callback in callbacks_named(trainer, "ProgressBar") + callbacks_named(trainer, "ModelCheckpoint"):
            callback.on_train_batch_end(trainer, trainer.lightning_module, None, None, self.position - 1)

    @property
    def _ends_step(self) -> bool:
        return not self.position % self.trainer.accumulate_grad_batches or self._progress.is_last_batch or self.at_end

    def _run_step(self, fetcher: Any, on_update: Callable[[], None], steps_back: int | None) -> bool:
        self._turn = _Turn(self.trainer.global_step, self._trackers[1]["started"], steps_back, on_update)
        self._batch = Batch.TRAINING
        try:
            self._stock.advance(self._loop, fetcher)
            if self._batch is Batch.TRAINING:  # The loader gave None.
                self._count_trained(self._turn, has_started=False)
        except StopIteration:
            self._batch, self._before = Batch.REFUSED if self.batch is Batch.COUNTED else Batch.CLOSED, None
            return False
        finally:
            self._turn = None
            self._progress.is_last_batch = self._progress.is_last_batch and self.at_end  # Another worker may have more.
        if steps_back is None:
            self._rates.post_changes(self.total_batches)
        self._batch, self.has_trained = Batch.OPEN, True
        return True

    @contextmanager
    def _rewound_to(self, position: int) -> Iterator[int]:
        state, accumulation = self.state, self.trainer.accumulate_grad_batches
        steps = -(-self.position // accumulation) if state.counters.is_last_batch else self.position // accumulation
        steps_back = steps - position // accumulation if self.is_automatic else 0
        self.counters = state.counters.at(position)._replace(is_last_batch=False)
        self._add(STEPS, -steps_back)
        try:
            with ExitStack() as stack:  # The module steps its schedulers itself, and one step too many may raise.
                for config in () if self.is_automatic else self.trainer.lr_scheduler_configs:
                    stack.enter_context(subclassed(config.scheduler, step=lambda *_, **__: None))
                yield steps_back
        finally:
            self.state, self._before = state, None

    def _after_step(self) -> None:
        """Runs before the hooks at a batch's end. Lightning 2.5.0 steps no scheduler if a hook has refused it."""
        if (turn := self._turn) is not None:
            has_started = self._trackers[1]["started"] > turn.started_before
            if has_started or self._progress.is_last_batch:
                self._count_trained(turn, has_started=has_started)

    def _count_trained(self, turn: _Turn, *, has_started: bool) -> None:
        steps, automatic, ends_step = self.trainer.global_step - turn.step_before, self.is_automatic, self._ends_step
        if has_started:
            self.accumulates_by_hand |= not (automatic or steps)
            # A manual batch without a step may be accumulating. With unwrapped optimizers, no step is ever counted.
            if ends_step if automatic else steps or not turn.step_before:
                turn.on_update()
        at_end = self.at_end
        is_short = ends_step and not at_end and self.position % self.trainer.accumulate_grad_batches
        if automatic and (is_short or turn.steps_back is not None):  # A short step counts if it ends the epoch.
            self._add(STEPS, (turn.steps_back or 0) - steps)
        if turn.steps_back is None:
            self._rates.post_changes(self.total_batches)
            self._step_schedulers(step=ends_step and not is_short, epoch=at_end)
            self._before = None
        self._batch = Batch.COUNTED

    def _count(self, *, step: bool, ends_epoch: bool) -> None:
        """For a batch that this worker hasn't just trained."""
        self._add(STEPS, step and self.is_automatic)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler\.step\(\)` before")
            self._step_schedulers(step=step, epoch=ends_epoch)

    def _step_schedulers(self, *, step: bool, epoch: bool = False, plateau: bool = False) -> None:
        if any(config.reduce_on_plateau == plateau for config in self.trainer.strategy.lr_scheduler_configs):
            for interval in ["step"] * step + ["epoch"] * epoch:
                self._stock.update_lr_schedulers(self._loop, interval, update_plateau_schedulers=plateau)
            self._rates.accept()
