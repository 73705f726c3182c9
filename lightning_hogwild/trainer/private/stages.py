"""Follows ``fit`` through the stages of an epoch, and takes a resumed one back to its stage.

Lightning guesses the stage from its counters, and then skips or repeats hooks, validation and schedulers.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from torch import Tensor

from lightning_hogwild.launch.patching import preceded, replaced
from lightning_hogwild.trainer.private.callbacks import callbacks_named, deciding_callbacks
from lightning_hogwild.trainer.private.epoch import EpochLoop, LoopState
from lightning_hogwild.trainer.private.fetching import load_own_states
from lightning_hogwild.trainer.private.names import namespace_of
from lightning_hogwild.trainer.progress import Progress, Stage

log = logging.getLogger(__name__)


class Stages:
    """Owns the :class:`Stage`."""

    def __init__(self, loop: EpochLoop) -> None:
        self._loop, self._trainer, self._fit = loop, loop.trainer, loop.trainer.fit_loop
        self._stage: Stage | None = None
        self.epoch = 0
        self.resumed: Progress | None = None
        """From the checkpoint, until the workers train again."""
        self._resumed_epoch: int | None = None
        self.has_given_up_hook = False  # If so, a rescue file is worth saving though nothing was trained.

    @property
    def stage(self) -> Stage | None:
        """None before training, and while Lightning resumes by itself."""
        return self._stage

    @property
    def resumes_in_epoch(self) -> bool:
        return self.resumed is not None and self.stage is Stage.TRAINING

    @property
    def counts(self) -> list[int]:
        """By these a resumed run tells whether a hook has edited Lightning's own part of the checkpoint."""
        trainer, completed = self._trainer, self._fit.epoch_progress.current.completed
        return [trainer.global_step, self._loop.total_batches - 1, trainer.current_epoch, completed]

    def enter(self, stage: Stage | None) -> None:
        """Of the same epoch."""
        self._stage = stage

    def enter_next_epoch(self) -> None:
        self._stage, self.epoch = Stage.STARTING, self.epoch + 1

    def begin_training(self) -> Progress | None:
        """Returns the checkpoint's record, if this is where the run goes on from it."""
        self._stage, self.epoch = Stage.TRAINING, self._trainer.current_epoch
        resumed, self.resumed = self.resumed, None
        return resumed

    def begin_save_in_hook(self) -> Stage | None:
        """Returns the stage to save. A hook that saves counts as done from here on, if it is the last of its stage."""
        if self._stage is Stage.DECIDING:
            self._stage = Stage.ENDING
        return Stage.DECIDING if self._stage is Stage.MODULES_HOOK else self._stage

    def compute_own_metrics(self) -> None:
        """After a fault. What the epoch's last hooks have logged may be unreduced, and this worker's must do."""
        if self.stage is Stage.DECIDING:
            with suppress(Exception):  # Such as a metric that has had no update.
                _ = self._trainer.callback_metrics

    def metrics(self) -> dict[str, Tensor]:
        """What callbacks and Plateau schedulers decide by. There are none if the device is broken."""
        with suppress(RuntimeError):
            return {
                str.__str__(name): value.detach().to("cpu", copy=True)  # A name may be an Enum's member.
                for name, value in self._trainer._logger_connector._callback_metrics.items()
                if type(value) is Tensor and isinstance(name, str)
            }
        return {}

    def set_for_saving(self, state: LoopState) -> None:
        """Sets the loops as in Lightning's own checkpoints, so that other strategies resume rightly too."""
        counters = state.counters
        if self.stage is Stage.STARTING:
            self._set_epoch(self.epoch)
            counters = counters.for_next_epoch()
        elif self.stage is Stage.TRAINING and counters.position:
            counters = counters.at(counters.position, unfinished=1)  # As in `on_train_batch_end`.
            if counters.is_last_batch:  # Or Lightning would begin one device's next epoch at this position.
                counters = counters.moved_in_epoch(counters.position * (self._trainer.world_size - 1))
        self._loop.state = state._replace(counters=counters)

    def resume(self, progress: Progress) -> None:
        """Runs when Lightning has loaded the checkpoint. It also sets up the training data."""
        trainer, loop = self._trainer, self._loop
        metrics = {name: value.to(trainer.strategy.root_device) for name, value in progress.metrics.items()}
        trainer._logger_connector._callback_metrics.update(metrics)
        loop.counters = loop.counters.moved_in_epoch(progress.position - loop.position).at(progress.position)
        self._stage, self.epoch, self.resumed = progress.stage, progress.epoch, progress
        if self.stage in (Stage.DECIDING, Stage.ENDING):
            self._end_epoch(progress)
        if in_epoch := self.stage is Stage.TRAINING:
            self._fit._restarting, self._resumed_epoch = True, self.epoch
            loop.join(loop.counters, progress.batch)
        else:
            self.resumed = None
        if len(progress.shards) == trainer.world_size and (own := progress.shards[trainer.global_rank].loaders):
            load_own_states(trainer, own)
        self._set_epoch(self.epoch, begun=in_epoch)
        self._fit.setup_data()
        self._fit._restarting, self._fit.epoch_loop.restarting = in_epoch, False

    def begin_epoch(self) -> None:
        """In mid-epoch Lightning calls no ``on_train_epoch_start``, which is where the accumulation is scheduled."""
        if not self.resumes_in_epoch:
            self._stage, self.epoch = Stage.STARTING, self._trainer.current_epoch
            return
        for scheduler in callbacks_named(self._trainer, "GradientAccumulationScheduler"):
            scheduler.on_train_epoch_start(self._trainer)

    @contextmanager
    def ending_epoch(self, before_deciding: Callable[[], None]) -> Iterator[None]:
        """Around the epoch's last hooks: most callbacks', then the module's, then the deciding callbacks'."""
        trainer, self._stage = self._trainer, Stage.CALLBACKS_HOOKS
        kind = namespace_of(trainer)[0].callbacks.LambdaCallback
        trainer.callbacks.append(last := kind(on_train_epoch_end=lambda *_: self.enter(Stage.MODULES_HOOK)))
        with ExitStack() as stack:
            stack.callback(lambda: last in trainer.callbacks and trainer.callbacks.remove(last))
            for first in deciding_callbacks(trainer)[:1]:
                stack.enter_context(preceded(first, "on_train_epoch_end", before_deciding))
            if self._resumed_epoch == trainer.current_epoch:
                self._fit._restarting = False  # Or Lightning would skip the Plateau schedulers.
                stack.enter_context(self._allowing_missing_keys())  # The values logged before the resume are gone.
                stack.enter_context(self._giving_up_a_hook_without_batches())
            yield
        self.resumed = None
        if self._stage is not Stage.STARTING:
            self._stage = Stage.ENDING

    @contextmanager
    def _giving_up_a_hook_without_batches(self) -> Iterator[None]:
        """A hook that stacks its steps' outputs fails if there were none. That must not fail every restart."""
        try:
            yield
        except Exception:
            if self._stage in (Stage.CALLBACKS_HOOKS, Stage.MODULES_HOOK) and not self._loop.has_trained:
                self._stage, self.has_given_up_hook = Stage.DECIDING, True
                log.error(
                    f"`on_train_epoch_end` failed on rank {self._trainer.global_rank}, which has had no batch since "
                    "the resume. If it needs the outputs of steps, have it return when there are none. Or resume from "
                    "the rescue checkpoint, which goes on after that hook."
                )
            raise

    def _end_epoch(self, progress: Progress) -> None:
        """As in Lightning, an epoch that a stop has cut short goes on only if there is a ``max_steps``."""
        trainer, reached_end = self._trainer, self._loop.counters.is_last_batch
        self._set_epoch(self.epoch, begun=True, processed=True)
        with self._allowing_missing_keys():
            for callback in deciding_callbacks(trainer) if self.stage is Stage.DECIDING else ():
                callback.on_train_epoch_end(trainer, trainer.lightning_module)
            if reached_end:
                self._fit.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        if not (reached_end or progress.all_finished) and trainer.global_step < trainer.max_steps:
            self._stage = Stage.TRAINING
        else:
            self._stage, self.epoch = Stage.STARTING, progress.epoch + 1

    @contextmanager
    def _allowing_missing_keys(self) -> Iterator[None]:
        with ExitStack() as stack:
            for owner in (*self._trainer.lr_scheduler_configs, *callbacks_named(self._trainer, "EarlyStopping")):
                stack.enter_context(replaced(owner, "strict", False))
            stack.enter_context(replaced(self._fit.epoch_loop.val_loop, "_has_run", False))  # For ModelCheckpoint.
            yield

    def _set_epoch(self, epoch: int, *, begun: bool = False, processed: bool = False) -> None:
        progress = self._fit.epoch_progress
        for tracker in (progress.total, progress.current):
            vars(tracker).update(ready=epoch + begun, started=epoch + begun)
            vars(tracker).update(processed=epoch + processed, completed=epoch)
