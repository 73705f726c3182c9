"""Follows ``fit`` through the stages of an epoch, and takes a resumed one back to its stage.

Lightning guesses the stage from its counters, and then skips or repeats hooks, validation and schedulers.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor

from lightning_hogwild.core import Team
from lightning_hogwild.trainer.private.callbacks import callbacks_named, deciding_callbacks
from lightning_hogwild.trainer.private.epoch import EpochLoop, LoopState
from lightning_hogwild.trainer.private.fetching import load_own_states
from lightning_hogwild.trainer.private.namespaces import namespace_of
from lightning_hogwild.launch.patching import replaced
from lightning_hogwild.trainer.progress import Progress, Stage


class Stages:
    def __init__(self, loop: EpochLoop, team: Team) -> None:
        self._team, self._call = team, namespace_of(loop.trainer)[0].trainer.call
        self._loop, self._trainer, self._fit = loop, loop.trainer, loop.trainer.fit_loop
        self.stage: Stage | None = None  # None before training, and while Lightning resumes by itself.
        self.epoch = 0
        self.resumed: Progress | None = None
        """From the checkpoint, until the workers train again."""
        self._resumed_epoch: int | None = None
        self._ends_epoch = False  # Whether the epoch's last hooks are running.
        self._has_reached_module = False  # The module's `on_train_epoch_end` comes after most callbacks'.

    @property
    def resumes_in_epoch(self) -> bool:
        return self.resumed is not None and self.stage is Stage.TRAINING

    @property
    def counts(self) -> list[int]:
        """By these a resumed run tells whether a hook has edited Lightning's own part of the checkpoint."""
        epochs = self._fit.epoch_progress.current
        return [self._trainer.global_step, self._fit.epoch_loop.total_batch_idx, epochs.processed, epochs.completed]

    def enter(self, stage: Stage | None, *, next_epoch: bool = False) -> None:
        self.stage, self.epoch = stage, self._trainer.current_epoch + next_epoch

    def begin_save_in_hook(self) -> tuple[Stage | None, bool]:
        """Returns the stage to save, and whether validation is over.

        A hook that saves counts as done from here on, if it is the last of its stage.
        """
        if self.stage is Stage.DECIDING:
            self.stage = Stage.ENDING
        stage = Stage.DECIDING if self.stage is Stage.TRAINING and self._has_reached_module else self.stage
        return stage, self._loop.validated or self._trainer.lightning_module._current_fx_name == "on_validation_end"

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
        elif self.stage is Stage.TRAINING and counters.position and not self._ends_epoch:
            counters = counters.at(counters.position, unfinished=1)  # As in `on_train_batch_end`.
        self._loop.state = state._replace(counters=counters)

    def resume(self, progress: Progress) -> None:
        """Runs when Lightning has loaded the checkpoint. It also sets up the training data."""
        trainer, loop = self._trainer, self._loop
        metrics = {name: value.to(trainer.strategy.root_device) for name, value in progress.metrics.items()}
        trainer._logger_connector._callback_metrics.update(metrics)
        loop.counters = loop.counters.at(loop.position)
        self.stage, self.epoch, self.resumed = progress.stage, progress.epoch, progress
        if self.stage in (Stage.DECIDING, Stage.ENDING):
            self._end_epoch(progress)
        if in_epoch := self.stage is Stage.TRAINING:
            self._fit._restarting, self._resumed_epoch = True, self.epoch
            loop.batch_is_open, loop.validated = progress.batch_is_open, progress.validated
            loop.owes_validation = progress.validation_is_due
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
            self.enter(Stage.STARTING)
            return
        for scheduler in callbacks_named(self._trainer, "GradientAccumulationScheduler"):
            scheduler.on_train_epoch_start(self._trainer)

    @contextmanager
    def ending_epoch(self) -> Iterator[None]:
        """The values logged before a resume are gone, so a key may be missing at the end of that epoch."""
        self._ends_epoch, call = True, self._call
        with ExitStack() as stack:
            for name in ("_call_callback_hooks", "_call_lightning_module_hook"):
                stack.enter_context(replaced(call, name, partial(self._call_hooks, name, getattr(call, name))))
            if self._resumed_epoch == self._trainer.current_epoch:
                self._fit._restarting = False  # Or Lightning would skip the Plateau schedulers.
                stack.enter_context(self._allowing_missing_keys())
            yield
        self._ends_epoch, self._has_reached_module, self.resumed = False, False, None

    def _call_hooks(self, caller: str, stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """A hook that stacks its steps' outputs fails on a worker that has had no batch since the resume.

        That must not fail every restart, and Lightning itself skips the hooks in such a case.
        """
        if trainer is not self._trainer or args[0] != "on_train_epoch_end" or kwargs.get("monitoring_callbacks"):
            return stock(trainer, *args, **kwargs)
        self._has_reached_module |= caller == "_call_lightning_module_hook"
        try:
            return stock(trainer, *args, **kwargs)
        except Exception as error:
            had_no_batch = self._resumed_epoch == trainer.current_epoch and not self._loop.has_trained
            if not (had_no_batch and self._team.others_gather_next()):
                raise
            trainer.lightning_module._current_fx_name = None
            warnings.warn(
                f"`on_train_epoch_end` raised {error!r} on rank {self._team.rank}, which has had no batch since the "
                "resume. Training goes on without the rest of that hook.",
                stacklevel=1,
            )
            return None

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
            self.stage = Stage.TRAINING
        else:
            self.stage, self.epoch = Stage.STARTING, progress.epoch + 1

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
