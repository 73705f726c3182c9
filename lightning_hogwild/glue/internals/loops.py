"""What is put in front of Lightning's loops for the length of a run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from lightning_hogwild.glue.collectives import Collectives
from lightning_hogwild.glue.internals.callbacks import of_kind
from lightning_hogwild.glue.internals.patching import replaced, subclassed
from lightning_hogwild.glue.internals.results import level_epoch_values

if TYPE_CHECKING:
    from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
    from lightning.pytorch.loops.fit_loop import _FitLoop
    from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

    from lightning_hogwild.glue.pace import Pace
else:
    _EvaluationLoop = _FitLoop = _TrainingEpochLoop = object


@contextmanager
def paced_training(trainer: Any, pace: "Pace", collectives: Collectives) -> Iterator[None]:
    with (
        subclassed(trainer.fit_loop, _Fit, _pace=pace, _collectives=collectives),
        subclassed(trainer.fit_loop.epoch_loop, _Epoch, _pace=pace, _collectives=collectives),
    ):
        yield


@contextmanager
def uneven_evaluation(trainer: Any, collectives: Collectives) -> Iterator[None]:
    connector = trainer._logger_connector
    with ExitStack() as stack:
        for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            stack.enter_context(subclassed(loop, _Evaluation, _collectives=collectives))
        stack.enter_context(_after(connector, "on_epoch_end", lambda: _level(trainer, collectives)))
        yield


def training_loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)


def _level(trainer: Any, collectives: Collectives) -> None:
    level_epoch_values(trainer, trainer._results, collectives)


def _after(owner: object, name: str, first: Callable[[], None]) -> Any:
    """Has a method wait until ``first`` has run."""
    method = getattr(owner, name)

    def both(*args: Any, **kwargs: Any) -> Any:
        first()
        return method(*args, **kwargs)

    return replaced(owner, name, both)


def _zero_length_allowed(trainer: Any) -> Any:
    return replaced(trainer.lightning_module, "allow_zero_length_dataloader_with_multiple_devices", True)


class _Fit(_FitLoop):
    """Agrees on the epoch's length, and on a wish to stop wherever the loop is about to act on one."""

    _pace: "Pace"
    _collectives: Collectives

    @property
    def max_batches(self) -> int | float:
        batches: int | float = vars(self)["max_batches"]
        return batches

    @max_batches.setter
    def max_batches(self, batches: int | float) -> None:
        if self._pace.loading_training_data:
            batches = max(self._collectives.settle(batches))
        vars(self)["max_batches"] = batches

    def setup_data(self) -> None:
        with replaced(self._pace, "loading_training_data", True), _zero_length_allowed(self.trainer):
            super().setup_data()

    def run(self) -> None:
        self._pace.agree_on_stopping()
        super().run()

    def on_run_start(self) -> None:
        super().on_run_start()
        self._pace.agree_on_stopping()

    def on_advance_start(self) -> None:
        super().on_advance_start()
        self._pace.agree_on_stopping()

    def on_advance_end(self) -> None:
        trainer = self.trainer
        _level(trainer, self._collectives)
        with ExitStack() as stack:  # Once more for what the epoch's last hooks log, before anything decides by it.
            for first in of_kind(trainer, "Checkpoint", "EarlyStopping")[:1]:
                stack.enter_context(_after(first, "on_train_epoch_end", lambda: _level(trainer, self._collectives)))
            super().on_advance_end()
        self._pace.agree_on_stopping()


class _Epoch(_TrainingEpochLoop):
    """Hands each turn to the pace, and takes no decision alone while the workers are apart."""

    _pace: "Pace"
    _collectives: Collectives

    @property
    def done(self) -> bool:
        return not self._collectives.apart and super().done

    def on_run_start(self, data_fetcher: Any) -> None:
        with self._pace.starting_epoch(data_fetcher):
            super().on_run_start(data_fetcher)

    def advance(self, data_fetcher: Any) -> None:
        if self._pace.solo:
            super().advance(data_fetcher)
        else:
            self._pace.advance(data_fetcher)

    def on_advance_end(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        if not self._collectives.apart:
            self._pace.agree_on_stopping()

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        if self._pace.steps.lets_schedulers_run(interval):
            super().update_lr_schedulers(interval, update_plateau_schedulers)

    def _should_check_val_epoch(self) -> bool:
        """Lightning inspects the module for this, and the workers may change it only at a meeting point."""
        pace = self._pace
        if pace.epoch_validates is None or not self._collectives.apart:
            pace.epoch_validates = super()._should_check_val_epoch()
        return pace.epoch_validates

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        agreed = self._pace.validates
        return super()._should_check_val_fx(data_fetcher) if agreed is None else agreed

    def _on_after_fetch(self) -> None:
        super()._on_after_fetch()
        self._pace.fetched()

    def _broadcast_sigterm_tensor(self) -> None:
        """This would hold the workers in lock-step. The supervisor passes SIGTERM on instead."""


class _Evaluation(_EvaluationLoop):
    """Ends each loader together, however many batches of it a worker had."""

    _collectives: Collectives

    def setup_data(self) -> None:
        with _zero_length_allowed(self.trainer):
            super().setup_data()
        lengths = self._collectives.settle(self._max_batches)
        self._max_batches = [max(of_loader) for of_loader in zip(*lengths, strict=True)]

    def on_run_start(self) -> None:
        super().on_run_start()
        self._collectives.settle(None)

    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        self._end_loaders(dataloader_idx)
        super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)

    def _store_dataloader_outputs(self) -> None:
        """Lightning would miss the end of a loader that is empty on this worker."""

    def on_run_end(self) -> Any:
        self._end_loaders(self.num_dataloaders if self._is_sequential else 1)
        self._has_run |= not self.trainer.sanity_checking
        return super().on_run_end()

    def _end_loaders(self, count: int) -> None:
        while (index := len(self._logged_outputs)) < count:
            self._results.dataloader_idx = index if self._is_sequential and self.num_dataloaders > 1 else None
            level_epoch_values(self.trainer, self._results, self._collectives)
            super()._store_dataloader_outputs()
