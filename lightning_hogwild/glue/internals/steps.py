"""Reads and moves the counters of Lightning's epoch loop."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from lightning_hogwild.glue.internals.callbacks import of_kind


class Counters(NamedTuple):
    trackers: list[dict[str, int]]
    logger_step: int
    is_last_batch: bool


class Withheld(NamedTuple):
    """What a worker's last batch would have set off, had it been known to be the epoch's last."""

    step: bool = False
    epoch_schedulers: bool = False


class Steps:
    """One worker's way through the positions of an epoch. Position n is reached after n batches, trained or passed."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._loop = loop = trainer.fit_loop.epoch_loop
        self._stock = type(loop)
        self._progress = loop.batch_progress
        self._optimizer = loop.automatic_optimization.optim_progress.optimizer
        self._training = self._repeating = False
        self._step_before = 0
        self.stepped = False
        """Whether the batch that was trained last ended in an optimizer step."""
        self.withheld = Withheld()

    @property
    def position(self) -> int:
        return int(self._progress.current.ready)

    @property
    def at_end(self) -> bool:
        return bool(self._progress.current.ready == self._trainer.num_training_batches)

    @property
    def at_max_steps(self) -> bool:
        return bool(0 <= self._loop.max_steps <= self._loop.global_step)

    @property
    def may_stop(self) -> bool:
        return bool(self._trainer.should_stop and self._trainer.fit_loop._can_stop_early)

    @property
    def validates_by_clock(self) -> bool:
        return getattr(self._trainer, "_val_check_time_interval", None) is not None

    @property
    def finding_learning_rate(self) -> bool:
        return bool(of_kind(self._trainer, "_LRCallback"))

    def validation_due(self, fetcher: Any) -> bool:
        return bool(self._stock._should_check_val_fx(self._loop, fetcher))

    def resumes_at_validation(self) -> bool:
        """Lets a resumed loop do what it does before its first batch, and says whether that takes the whole turn."""
        if self._loop.restarting:
            with suppress(StopIteration):
                self._stock.advance(self._loop, iter(()))
                return True
        return False

    def train(self, fetcher: Any, *, repeating: bool = False) -> None:
        """Runs Lightning's own step on the next batch. A repeat is followed by another turn at the same step."""
        self._training, self._repeating, self._step_before = True, repeating, self._loop.global_step
        try:
            self._stock.advance(self._loop, fetcher)
        finally:
            self._training = False
            if self._progress.is_last_batch and not self.at_end:
                self._progress.is_last_batch = False

    def lets_schedulers_run(self, interval: str) -> bool:
        """Called when the optimizer has had its turn. Takes back a step that must not count yet."""
        if not self._training:
            return True
        if interval == "epoch":
            if not self.at_end:
                self.withheld = self.withheld._replace(epoch_schedulers=True)
            return self.at_end and not self._repeating
        automatic = self._trainer.lightning_module.automatic_optimization
        counted = automatic and self._loop.global_step != self._step_before
        self.stepped = counted or not automatic  # A raw optimizer steps unseen.
        early = self._progress.is_last_batch and not self.at_end and not self._loop._accumulated_batches_reached()
        if not (early or self._repeating):
            return True
        if counted:
            self._optimizer.step.increment_by(-1)
            self.withheld = Withheld(step=True)
        return False

    def skip(self, *, unfinished: bool) -> None:
        """Passes one position. ``unfinished``: Lightning's loop has yet to finish its turn at the current one."""
        if unfinished and not self._loop._should_accumulate():
            self._loop._batches_that_stepped += 1
        self._progress.increment_by(1)
        self._progress.is_last_batch = self.at_end
        self._account(not self._loop._should_accumulate(), self.at_end)
        self.announce()

    def close_epoch(self, withheld: Withheld) -> None:
        """Makes the current position the epoch's last, now that no worker has gone further."""
        self._progress.is_last_batch = True
        self._account(*withheld)
        if withheld.step:
            self.announce()

    def announce(self) -> None:
        """Shows the position to the callbacks that follow the count of steps and need no batch."""
        trainer = self._trainer
        for callback in of_kind(trainer, "ProgressBar") + of_kind(trainer, "ModelCheckpoint"):
            callback.on_train_batch_end(trainer, trainer.lightning_module, None, None, self.position - 1)

    @property
    def counters(self) -> Counters:
        trackers = [dict(vars(tracker)) for tracker in self._trackers()]
        return Counters(trackers, self._loop._batches_that_stepped, self._progress.is_last_batch)

    @counters.setter
    def counters(self, counters: Counters) -> None:
        for tracker, values in zip(self._trackers(), counters.trackers, strict=True):
            vars(tracker).update(values)
        self._loop._batches_that_stepped, self._progress.is_last_batch = counters.logger_step, counters.is_last_batch

    def _trackers(self) -> Iterator[Any]:
        loop, optimizer = self._loop, self._optimizer
        manual = loop.manual_optimization.optim_step_progress
        for progress in (self._progress, loop.scheduler_progress, optimizer.step, optimizer.zero_grad, manual):
            yield progress.total
            yield progress.current

    def _account(self, step: bool, epoch_schedulers: bool) -> None:
        with _unstepped_optimizer_allowed():
            if step and self._trainer.lightning_module.automatic_optimization:
                self._optimizer.step.increment_by(1)
                self._stock.update_lr_schedulers(self._loop, "step", update_plateau_schedulers=False)
            if epoch_schedulers:
                self._stock.update_lr_schedulers(self._loop, "epoch", update_plateau_schedulers=False)


@contextmanager
def _unstepped_optimizer_allowed() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler\.step\(\)` before")
        yield
