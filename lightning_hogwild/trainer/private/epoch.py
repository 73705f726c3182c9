"""Runs Lightning's training epoch loop one batch at a time, and moves its counters past batches that others train."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from lightning_hogwild.trainer.private.callbacks import callbacks_named
from lightning_hogwild.trainer.private.counters import Counters, LoopCounters, Schedules
from lightning_hogwild.launch.patching import subclassed


class Deferred(NamedTuple):
    """What Lightning would count after a worker's last batch. It counts only if no other worker has a longer shard."""

    step: bool = False
    epoch_schedulers: bool = False


class LoopState(NamedTuple):
    counters: Counters
    schedules: Schedules | None
    batch_is_open: bool
    validated: bool


class EpochLoop(LoopCounters):
    """Lightning's loop has two halves for each batch: ``advance`` trains, and ``on_advance_end`` may validate.

    Here :meth:`train` or :meth:`pass_batch` is the first, and opens a batch. :meth:`end_batch` is the second. A batch
    that is open at a meeting point is ended by Lightning itself.
    """

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._stock = type(self._loop)
        self._step_before: int | None = None  # While a batch is being trained.
        self._before: LoopState | None = None  # While a batch is only half counted, or isn't to count at all.
        self.is_rewound = False
        self.on_update: Callable[[], None] = lambda: None  # Called when all batches so far have had their update.
        self.fetcher: Any = None
        self.batch_is_open, self.deferred = False, Deferred()
        self.optimized = False  # Whether the batch that was trained last ended in an optimizer step.
        self.validates: bool | None = None  # Whether the open batch ends in validation. None leaves that to Lightning.
        self.validated = False  # Whether the open batch has had its validation.
        self.owes_validation = False  # After a resume, whether a clock had asked for one.
        self.has_trained = False
        self.accumulates_by_hand = False  # Whether a batch of manual optimisation has ended without a counted step.
        self.epoch_has_validation: bool | None = None  # Lightning's last answer.

    @property
    def position(self) -> int:
        return int(self._progress.current.ready)

    @property
    def at_end(self) -> bool:
        return bool(self._progress.current.ready == self.trainer.num_training_batches)

    @property
    def at_max_steps(self) -> bool:
        return bool(0 <= self._loop.max_steps <= self._loop.global_step)

    @property
    def wants_stop(self) -> bool:
        return bool(self.trainer.should_stop and self.trainer.fit_loop._can_stop_early)

    @property
    def validates_by_clock(self) -> bool:
        return getattr(self.trainer, "_val_check_time_interval", None) is not None

    @property
    def validation_due(self) -> bool:
        if self.validated or not self.batch_is_open:
            return False
        return self.owes_validation or bool(self._stock._should_check_val_fx(self._loop, self.fetcher))

    @property
    def is_in_batch(self) -> bool:
        return self._step_before is not None

    @property
    def next_meeting(self) -> float:
        """The position of the next meeting point that all workers can foresee. It is infinite if there is none."""
        trainer, loop, position = self.trainer, self._loop, self.position
        ends = [trainer.num_training_batches]
        if loop.max_steps >= 0:
            ends.append(position + (loop.max_steps - loop.global_step) * trainer.accumulate_grad_batches)
        if loop._should_check_val_epoch() and (interval := trainer.val_check_batch) not in (None, math.inf):
            counted = loop.total_batch_idx + 1 if trainer.check_val_every_n_epoch is None else position
            ends.append(position + interval - counted % interval)
        return float(min(ends))

    @property
    def finds_learning_rate(self) -> bool:
        """Each worker then trains a private model in Lightning's own loop, which gives one device's curve."""
        return bool(callbacks_named(self.trainer, "_LRCallback"))

    @property
    def combined_loader(self) -> Any:
        return self.trainer.fit_loop._combined_loader

    @property
    def loader_mode(self) -> str:
        return str(self.combined_loader._mode)

    @property
    def loaders(self) -> list[Any]:
        return list(self.combined_loader.flattened)

    @property
    def own_batches(self) -> float:
        """The length of this worker's shard. Infinite if unknown: an iterable's ``len`` often counts all shards."""
        if any(isinstance(getattr(loader, "dataset", None), IterableDataset) for loader in self.loaders):
            return math.inf
        try:
            return len(self.combined_loader)
        except (TypeError, NotImplementedError):
            return math.inf

    @property
    def loader_is_done(self) -> bool:
        return bool(self.fetcher.done)

    @property
    def state(self) -> LoopState:
        return LoopState(self.counters, self.schedules, self.batch_is_open, self.validated)

    @state.setter
    def state(self, state: LoopState) -> None:
        self.counters, self.schedules, self.batch_is_open, self.validated = state

    @property
    def state_to_save(self) -> LoopState:
        """The state to save if training ends here. A batch counts wholly, with its schedulers, or not at all."""
        state = self._before or self.state
        counters = state.counters.at(state.counters.position)
        if self._before is None and self.is_in_batch:
            counters = counters._replace(is_last_batch=self.at_end)
        return state._replace(counters=counters)

    def begin_epoch(self, fetcher: Any) -> None:
        self.fetcher, self.validates = fetcher, None

    def batches(self, *, restart: bool) -> Any:
        """The loader's iterator, without the fetcher's look-ahead."""
        return (iter(self.fetcher) if restart else self.fetcher).iterator

    def resumes_at_validation(self) -> bool:
        """Lets a resumed loop do what it does before its first batch, and says whether validation comes first."""
        if self._loop.restarting:
            with suppress(StopIteration):
                self._stock.advance(self._loop, iter(()))
                return True
        return False

    def leave_meeting(self) -> None:
        self.validates, self.epoch_has_validation = False, None

    @contextmanager
    def rewound_to(self, position: int) -> Iterator[None]:
        """For a batch that is trained out of its turn. It leaves the counters and the schedulers as they were."""
        state, deferred = self.state, self.deferred
        self._before, self.is_rewound = state, True
        self.counters = state.counters.at(position)._replace(is_last_batch=False)
        is_manual = not self.trainer.lightning_module.automatic_optimization
        try:
            with ExitStack() as stack:  # The module steps its schedulers itself, and one step too many may raise.
                for config in self.trainer.lr_scheduler_configs if is_manual else ():
                    stack.enter_context(subclassed(config.scheduler, step=lambda *_, **__: None))
                yield
        finally:
            self.state, self.deferred = state, deferred
            self._before, self.is_rewound = None, False

    def train(self, fetcher: Any) -> bool:
        """Runs Lightning's own step. Says False if there was no batch, or a hook has ended this worker's epoch."""
        self._before, self._step_before = self._before or self.state, self._loop.global_step
        self.batch_is_open, self.validated, self.deferred = False, False, Deferred()
        try:
            self._stock.advance(self._loop, fetcher)
        except StopIteration:
            self.batch_is_open = False
            self._counted()
        finally:
            self._step_before = None
            if self._progress.is_last_batch and not self.at_end:  # Another worker may have more.
                self._progress.is_last_batch = False
        return self.batch_is_open

    def end_batch(self) -> None:
        self._stock.on_advance_end(self._loop, self.fetcher)
        self._loop.on_iteration_done()
        self.batch_is_open = False

    def after_optimizer_step(self) -> None:
        """A fault may come before the batch ends. Under manual optimisation, more steps may follow in this batch."""
        if self._step_before is not None and self.trainer.lightning_module.automatic_optimization:
            self.on_update()

    def account_for_step(self, interval: str) -> bool:
        """Returns whether the schedulers may run now. If not, it takes back the step that Lightning has counted."""
        step_before, counts = self._step_before, not self.is_rewound
        if step_before is None:
            return True
        if interval == "epoch":
            if not self.at_end:
                self.deferred = self.deferred._replace(epoch_schedulers=True)
            return self.at_end and counts
        automatic = self.trainer.lightning_module.automatic_optimization
        counted = automatic and self._loop.global_step != step_before
        # Lightning can't count an unwrapped optimizer's steps, so under manual optimisation assume one.
        self.optimized = counted or not automatic
        self.accumulates_by_hand |= not automatic and self._loop.global_step == step_before
        if self._has_updated(automatic=automatic):
            self.on_update()
        cut_short = self._progress.is_last_batch and not self.at_end and not self._loop._accumulated_batches_reached()
        if counts and not cut_short:
            return True
        if counted:
            self._optimizer.step.increment_by(-1)
            self.deferred = Deferred(step=True)
        return False

    def after_schedulers(self, interval: str, *, plateau: bool) -> None:
        """Lightning runs the Plateau schedulers last in a batch, and the others before ``on_train_batch_end``."""
        if plateau:
            self.batch_is_open = self.owes_validation = False
        elif self.is_in_batch and (interval == "epoch" or not self._loop._num_ready_batches_reached()):
            self.batch_is_open = self.has_trained = True
            self._counted()

    def pass_batch(self) -> None:
        """Counts a batch without training on one."""
        self._before, self.validated = self.state, False
        if self.batch_is_open and not self._loop._should_accumulate():
            self._loop._batches_that_stepped += 1
        self._progress.increment_by(1)
        self._progress.is_last_batch, self.batch_is_open, self.deferred = self.at_end, True, Deferred()
        self._count(step=not self._loop._should_accumulate(), epoch_schedulers=self.at_end)
        self.notify_callbacks()

    def pass_to(self, position: int) -> None:
        while self.position < position:
            self.pass_batch()

    def end_epoch_early(self, deferred: Deferred) -> None:
        """Makes the current position the epoch's last, now that no worker has gone further."""
        self._before = self.state
        self._progress.is_last_batch = True
        self._count(*deferred)
        if deferred.step:
            self.notify_callbacks()

    def fit_to_epoch(self, *, was_finished: bool) -> None:
        """After a resume with other shards, the epoch may be shorter or longer than the position says."""
        end, counters = self.trainer.num_training_batches, self.counters
        if end < math.inf and (counters.is_last_batch or was_finished or self.position >= end):
            self.counters = counters.at(end)._replace(is_last_batch=True)
            self._count(step=False, epoch_schedulers=not counters.is_last_batch)

    def note_end_of_shard(self) -> None:
        """For a worker whose last batch was counted without it: defers what training that batch would have."""
        if self.batch_is_open and not self._loop._num_ready_batches_reached():
            self.deferred = Deferred(step=not self._loop._accumulated_batches_reached(), epoch_schedulers=True)

    def notify_callbacks(self) -> None:
        """Runs the callbacks that follow the count of steps, and need no batch."""
        trainer = self.trainer
        for callback in callbacks_named(trainer, "ProgressBar") + callbacks_named(trainer, "ModelCheckpoint"):
            callback.on_train_batch_end(trainer, trainer.lightning_module, None, None, self.position - 1)

    def _has_updated(self, *, automatic: bool) -> bool:
        """A manual batch without a step may be accumulating. With unwrapped optimizers, no step is ever counted."""
        if automatic:
            return not self._loop._should_accumulate()
        return self._loop.global_step != self._step_before or not self._step_before

    def _counted(self) -> None:
        if not self.is_rewound:
            self._before = None

    def _count(self, step: bool, epoch_schedulers: bool) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler\.step\(\)` before")
            if step and self.trainer.lightning_module.automatic_optimization:
                self._optimizer.step.increment_by(1)
                self._stock.update_lr_schedulers(self._loop, "step", update_plateau_schedulers=False)
            if epoch_schedulers:
                self._stock.update_lr_schedulers(self._loop, "epoch", update_plateau_schedulers=False)
        self._counted()
