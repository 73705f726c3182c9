"""The methods of one Trainer's loops that are overridden for the length of a run."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Protocol

from lightning_hogwild.core import Session, Team
from lightning_hogwild.trainer.collectives import gather_when_done
from lightning_hogwild.trainer.data.loaders import for_evaluation
from lightning_hogwild.trainer.data.other_shards import EvaluationShares, OtherShards, obstacle_to_loading
from lightning_hogwild.trainer.private.callbacks import deciding_callbacks
from lightning_hogwild.trainer.private.epoch import EpochLoop
from lightning_hogwild.launch.patching import preceded, replaced, subclassed
from lightning_hogwild.trainer.private.results import sync_epoch_values
from lightning_hogwild.trainer.private.samplers import InjectedSamplers
from lightning_hogwild.trainer.private.stages import Stages
from lightning_hogwild.trainer.progress import Stage

if TYPE_CHECKING:
    from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
    from lightning.pytorch.loops.fit_loop import _FitLoop
    from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
else:
    _EvaluationLoop = _FitLoop = _TrainingEpochLoop = object


class Driver(Protocol):
    loop: EpochLoop
    stages: Stages

    def begin_fit(self) -> None: ...

    def begin_epoch(self, fetcher: Any, start_loader: Callable[[], None]) -> None: ...

    def run_to_meeting(self) -> bool: ...

    def after_fetch(self) -> None: ...


@contextmanager
def overridden_loops(trainer: Any, session: Session, driver: Driver, samplers: InjectedSamplers) -> Iterator[None]:
    epoch_loop, team = trainer.fit_loop.epoch_loop, session.team

    def sync_logged() -> None:
        sync_epoch_values(trainer, trainer._results, team)

    for_fit = {"team": team, "driver": driver, "sync_logged": staticmethod(sync_logged)}
    with ExitStack() as stack:
        stack.enter_context(subclassed(trainer.fit_loop, _Fit, **for_fit))
        stack.enter_context(subclassed(epoch_loop, _Epoch, session=session, driver=driver))
        for loop in (epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
            stack.enter_context(
                subclassed(loop, _Evaluation, team=team, samplers=samplers, undo=ExitStack(), shares=[])
            )
        stack.enter_context(preceded(trainer._logger_connector, "on_epoch_end", sync_logged))
        yield


def is_loading_training_data(trainer: Any) -> bool:
    return bool(trainer.fit_loop.loading)


def _agree_on_stopping(trainer: Any, team: Team) -> None:
    trainer.should_stop = any(gather_when_done(team, trainer.should_stop))


def _empty_loaders_allowed(trainer: Any) -> AbstractContextManager[None]:
    return replaced(trainer.lightning_module, "allow_zero_length_dataloader_with_multiple_devices", True)


class _Fit(_FitLoop):
    """Agrees on the epoch's length, and on a wish to stop wherever the loop is about to act on one."""

    team: Team
    driver: Driver
    sync_logged: Callable[[], None]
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
        if self.driver.stages.resumes_in_epoch and self.trainer.global_step == self.max_steps:
            return self.trainer.should_stop or self.trainer.current_epoch == self.max_epochs
        return super().done

    def setup_data(self) -> None:
        with replaced(self, "loading", True), _empty_loaders_allowed(self.trainer):
            super().setup_data()

    def run(self) -> None:
        self.driver.begin_fit()
        _agree_on_stopping(self.trainer, self.team)
        super().run()

    def on_run_start(self) -> None:
        super().on_run_start()
        _agree_on_stopping(self.trainer, self.team)

    def on_advance_start(self) -> None:
        self.driver.stages.begin_epoch()
        super().on_advance_start()
        _agree_on_stopping(self.trainer, self.team)

    def on_advance_end(self) -> None:
        stages = self.driver.stages

        def before_deciding() -> None:
            stages.enter(Stage.DECIDING)
            self.sync_logged()  # Once more, for what the epoch's last hooks have logged.

        self.sync_logged()
        with stages.ending_epoch(), ExitStack() as stack:
            for first in deciding_callbacks(self.trainer)[:1]:
                stack.enter_context(preceded(first, "on_train_epoch_end", before_deciding))
            super().on_advance_end()
        if stages.stage is not Stage.STARTING:
            stages.stage = Stage.ENDING
        _agree_on_stopping(self.trainer, self.team)


class _Epoch(_TrainingEpochLoop):
    """One ``advance`` goes from a meeting point to the next, so that Lightning decides only where all workers agree."""

    session: Session
    driver: Driver

    @property
    def done(self) -> bool:
        return not self.driver.stages.resumes_in_epoch and super().done

    def reset(self) -> None:
        if not self.driver.stages.resumes_in_epoch:
            super().reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        stock, restarting = super().on_run_start, self.restarting or self.driver.stages.resumes_in_epoch
        with replaced(self, "_restarting", restarting):  # Lightning then keeps the iterator, and the loaders' states.
            self.driver.begin_epoch(data_fetcher, lambda: stock(data_fetcher))

    def advance(self, data_fetcher: Any) -> None:
        if self.driver.loop.finds_learning_rate:
            super().advance(data_fetcher)
        elif not self.driver.loop.resumes_at_validation() and not self.driver.run_to_meeting():
            raise StopIteration  # As Lightning's own does when the loader has no batch.

    def on_advance_end(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        _agree_on_stopping(self.trainer, self.session.team)

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        loop, stages = self.driver.loop, self.driver.stages
        ends_epoch = update_plateau_schedulers and interval == "epoch"
        if ends_epoch:
            stages.enter(Stage.ENDING)
        loop.validated |= update_plateau_schedulers
        if loop.account_for_step(interval):
            super().update_lr_schedulers(interval, update_plateau_schedulers)
        loop.after_schedulers(interval, plateau=update_plateau_schedulers)
        if ends_epoch:
            stages.enter(Stage.STARTING, next_epoch=True)

    def _should_check_val_epoch(self) -> bool:
        """Lightning inspects the module for this, which is slow. The answer can change only at a meeting point."""
        loop = self.driver.loop
        if loop.epoch_has_validation is None or not self.session.training:
            loop.epoch_has_validation = super()._should_check_val_epoch()
        return loop.epoch_has_validation

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        agreed = self.driver.loop.validates
        return super()._should_check_val_fx(data_fetcher) if agreed is None else agreed

    def _on_after_fetch(self) -> None:
        super()._on_after_fetch()
        self.driver.after_fetch()

    def _broadcast_sigterm_tensor(self) -> None:
        """This would hold the workers in lock-step. The session passes SIGTERM on instead."""


class _Evaluation(_EvaluationLoop):
    """Ends each loader together, however many batches of it a worker had."""

    team: Team
    samplers: InjectedSamplers
    undo: ExitStack
    shares: list[EvaluationShares]  # For each loader so far.

    @property
    def _combined_loader(self) -> Any:
        return vars(self)["_combined_loader"]

    @_combined_loader.setter
    def _combined_loader(self, combined: Any) -> None:
        """Lightning sets it when it has put in its samplers, and before it counts the batches."""
        if combined is not None:
            injected = [self.samplers.of(loader) for loader in combined.flattened]
            # The user's object gets its loaders back, or a second set-up would deal the dealt ones.
            self.undo.callback(setattr, combined, "flattened", list(map(self.samplers.original, combined.flattened)))
            combined.flattened = for_evaluation(combined.flattened, injected, combined._mode)
            combined = copy.copy(combined)
        vars(self)["_combined_loader"] = combined

    def setup_data(self) -> None:
        with self.undo, _empty_loaders_allowed(self.trainer):
            super().setup_data()
        lengths = gather_when_done(self.team, self._max_batches)
        self._max_batches = [max(of_loader) for of_loader in zip(*lengths, strict=True)]

    def on_run_start(self) -> None:
        super().on_run_start()
        gather_when_done(self.team, None)

    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        if self.team.may_lose_workers:
            self.team.check()
        self.end_loaders(dataloader_idx)
        super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)

    def _store_dataloader_outputs(self) -> None:
        """Lightning would miss the end of a loader that is empty on this worker."""

    def on_run_end(self) -> Any:
        self.end_loaders(self.num_dataloaders if self._is_sequential else 1)
        self._has_run |= not self.trainer.sanity_checking
        living, results = self.team.living, super().on_run_end()
        if self.team.rank == 0 and (dead := set(living) - set(self.team.living)):
            warnings.warn(
                f"Rank {min(dead)} died after this evaluation's last batch. What the steps logged is whole, but values "
                "that were computed in the hooks at its end may lack that worker's samples.",
                stacklevel=1,
            )
        return results

    def end_loaders(self, count: int) -> None:
        while (index := len(self._logged_outputs)) < count:
            (self.evaluate_for_the_dead if self.team.may_lose_workers else self.sync_loader)(index)
            super()._store_dataloader_outputs()

    def evaluate_for_the_dead(self, index: int) -> None:
        """Goes on until the values have been combined with no further death. Earlier loaders' results die too."""
        team, combined = self.team, self._combined_loader
        loaders = [combined.flattened[index]] if self._is_sequential else combined.flattened
        limit = self.max_batches[index] if self._is_sequential else max(self.max_batches)
        obstacle = obstacle_to_loading(loaders, team)
        if not hasattr(self._data_fetcher, "batches"):
            obstacle = "the step takes `dataloader_iter`"
        self.shares[index:] = [EvaluationShares(team, OtherShards(loaders, combined, combined._mode), limit, obstacle)]
        gather_when_done(team, None)
        self.finish_loader(index)
        while behind := [number for number, shares in enumerate(self.shares) if not shares.are_dealt]:
            for number in (*behind, index):
                self.finish_loader(number)

    def finish_loader(self, index: int) -> None:
        while not self.shares[index].are_dealt:
            for batch_idx, batch in self.shares[index].deal():
                self.team.check()
                super()._evaluation_step(batch, batch_idx, index, None)
            gather_when_done(self.team, None)
        self.sync_loader(index)

    def sync_loader(self, index: int) -> None:
        self._results.dataloader_idx = index if self._is_sequential and self.num_dataloaders > 1 else None
        sync_epoch_values(self.trainer, self._results, self.team)
