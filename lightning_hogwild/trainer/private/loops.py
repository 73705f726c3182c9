"""The methods of Lightning's training loops that are overridden for the length of a run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from lightning_hogwild.core import Team
from lightning_hogwild.launch.patching import preceded, replaced, subclassed
from lightning_hogwild.trainer.collectives import gather_when_done
from lightning_hogwild.trainer.private.epoch import EpochLoop
from lightning_hogwild.trainer.private.evaluation import Evaluation, empty_loaders_allowed
from lightning_hogwild.trainer.private.fetching import InjectedSamplers, TrainingData
from lightning_hogwild.trainer.private.results import sync_epoch_values
from lightning_hogwild.trainer.private.stages import Stages
from lightning_hogwild.trainer.progress import Batch, Stage

if TYPE_CHECKING:
    from lightning.pytorch.loops.fit_loop import _FitLoop
    from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
else:
    _FitLoop = _TrainingEpochLoop = object


class Driver(Protocol):
    loop: EpochLoop
    stages: Stages
    balance: bool

    def begin_fit(self) -> None: ...

    def begin_epoch(self, data: TrainingData) -> None: ...

    def run_to_meeting(self) -> bool: ...

    def after_fetch(self) -> None: ...


@contextmanager
def overridden_loops(trainer: Any, team: Team, driver: Driver, samplers: InjectedSamplers) -> Iterator[None]:
    epoch_loop = trainer.fit_loop.epoch_loop
    with ExitStack() as stack:
        stack.enter_context(driver.loop.counting())
        stack.enter_context(subclassed(trainer.fit_loop, _Fit, team=team, driver=driver))
        stack.enter_context(subclassed(epoch_loop, _Epoch, team=team, driver=driver))
        for loop in (epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            parts = {"team": team, "loop": driver.loop, "samplers": samplers, "undo": ExitStack(), "shares": []}
            stack.enter_context(subclassed(loop, Evaluation, **parts))
        stack.enter_context(preceded(trainer._logger_connector, "on_epoch_end", partial(_sync_logged, trainer, team)))
        yield


def is_loading_training_data(trainer: Any) -> bool:
    return bool(trainer.fit_loop.loading)


def _agree_on_stopping(trainer: Any, team: Team) -> None:
    trainer.should_stop = any(gather_when_done(team, trainer.should_stop))


def _sync_logged(trainer: Any, team: Team) -> None:
    sync_epoch_values(trainer, trainer._results, team)


class _Fit(_FitLoop):
    """Agrees on the epoch's length, and on a wish to stop wherever the loop is about to act on one."""

    team: Team
    driver: Driver
    loading = False

    @property
    def max_batches(self) -> int | float:
        batches: int | float = vars(self)["max_batches"]
        return batches

    @max_batches.setter
    def max_batches(self, batches: int | float) -> None:
        vars(self)["max_batches"] = max(gather_when_done(self.team, batches)) if self.loading else batches

    @property
    def done(self) -> bool:
        """After a resume at ``max_steps``, a worker that was behind still has batches to train."""
        trainer = self.driver.loop.trainer
        if self.driver.stages.resumes_in_epoch and trainer.global_step == trainer.max_steps:
            return bool(trainer.should_stop or trainer.current_epoch == trainer.max_epochs)
        return super().done

    def setup_data(self) -> None:
        with replaced(self, "loading", True), empty_loaders_allowed(self.driver.loop.trainer):
            super().setup_data()

    def run(self) -> None:
        self.driver.begin_fit()
        _agree_on_stopping(self.driver.loop.trainer, self.team)
        super().run()

    def on_run_start(self) -> None:
        super().on_run_start()
        _agree_on_stopping(self.driver.loop.trainer, self.team)

    def on_advance_start(self) -> None:
        self.driver.stages.begin_epoch()
        super().on_advance_start()
        _agree_on_stopping(self.driver.loop.trainer, self.team)

    def on_advance_end(self) -> None:
        stages, trainer = self.driver.stages, self.driver.loop.trainer

        def before_deciding() -> None:
            stages.enter(Stage.DECIDING)
            _sync_logged(trainer, self.team)  # Once more, for what the epoch's last hooks have logged.

        _sync_logged(trainer, self.team)
        with stages.ending_epoch(before_deciding):
            super().on_advance_end()
        _agree_on_stopping(trainer, self.team)


class _Epoch(_TrainingEpochLoop):
    """One ``advance`` goes from a meeting point to the next, so that Lightning decides only where all workers agree."""

    team: Team
    driver: Driver

    @property
    def done(self) -> bool:
        return not self.driver.stages.resumes_in_epoch and super().done

    def reset(self) -> None:
        if not self.driver.stages.resumes_in_epoch:
            super().reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        driver = self.driver
        if driver.loop.finds_learning_rate:
            return super().on_run_start(data_fetcher)
        # Lightning then keeps the iterator that it has, and with it the loaders' states.
        with subclassed(self, restarting=self.restarting or driver.stages.resumes_in_epoch or driver.balance):
            super().on_run_start(data_fetcher)
        return driver.begin_epoch(TrainingData(driver.loop.trainer, data_fetcher))

    def advance(self, data_fetcher: Any) -> None:
        if self.driver.loop.finds_learning_rate:
            return super().advance(data_fetcher)
        has_validation = self._should_check_val_epoch()  # It is slow, and can change only at a meeting point.
        with replaced(self, "_should_check_val_epoch", lambda: has_validation):
            if not self.driver.loop.resumes_at_validation() and not self.driver.run_to_meeting():
                raise StopIteration  # As Lightning's own does when the loader has no batch.
        return None

    def on_advance_end(self, data_fetcher: Any) -> None:
        loop, stock = self.driver.loop, partial(super().on_advance_end, data_fetcher)
        stock() if loop.finds_learning_rate else loop.end_batch(stock)
        _agree_on_stopping(loop.trainer, self.team)

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        """The driver's loop steps the schedulers itself, but for the Plateau schedulers at the epoch's end."""
        loop, stages = self.driver.loop, self.driver.stages
        if interval == "epoch" and update_plateau_schedulers:
            stages.enter(Stage.ENDING)
            super().update_lr_schedulers(interval, update_plateau_schedulers)
            stages.enter_next_epoch()
        elif not loop.is_in_batch and (interval == "epoch" or loop.finds_learning_rate):
            super().update_lr_schedulers(interval, update_plateau_schedulers)

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        if self.restarting or self.driver.loop.finds_learning_rate:
            return super()._should_check_val_fx(data_fetcher)
        return self.driver.loop.batch is Batch.DUE

    def _on_after_fetch(self) -> None:
        super()._on_after_fetch()
        self.driver.after_fetch()

    def _broadcast_sigterm_tensor(self) -> None:
        """This would hold the workers in lock-step. The session passes SIGTERM on instead."""
