"""The callback's hooks, written once for both of Lightning's namespaces."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any, TypeVar

from lightning_hogwild.helpers.recalibration import gather_from_ranks
from lightning_hogwild.monitor.advice import advise, can_judge
from lightning_hogwild.monitor.batches import count_samples
from lightning_hogwild.monitor.figures import Figures, summarise
from lightning_hogwild.monitor.lockstep import separate_waiting
from lightning_hogwild.monitor.shards import InputSampler, largest_difference
from lightning_hogwild.monitor.situation import Situation, ddp_wrapper, hogwild_team
from lightning_hogwild.monitor.stopwatch import Stopwatch, extrapolate, synchroniser
from lightning_hogwild.monitor.table import format_report

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from torch import Tensor
else:
    Callback = object

T = TypeVar("T")


class WorkerMonitorMixin(Callback):
    """Shows where each worker's time goes, under Hogwild and DDP alike.

    It measures each worker's samples a second, its share of the work, its time spent computing, loading, exchanging
    and waiting, and under Hogwild the staleness of its updates. The Trainer's loggers get these after each epoch, as
    ``workers/<rank>/<figure>``. At the end of ``fit`` it prints a table, with advice where a figure calls for it.

    It adds no collective to a step. Under DDP the waiting is estimated, and on a GPU so is the division of the time.
    List it last, or the work of later callbacks after a batch counts as loading.

    Example:
        >>> trainer = Trainer(strategy="hogwild", devices=4, callbacks=[WorkerMonitor()])  # doctest: +SKIP
    """

    def __init__(self) -> None:
        super().__init__()
        self._run: _Run | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop()
        self._run = _Run(trainer, pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._run:
            self._run.start_batch()

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._run and self._run.ddp:
            self._run.stopwatch.start_backward(loss)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run and self._run.ddp:
            self._run.stopwatch.end_backward()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._run:
            self._run.end_batch(batch)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.stopwatch.interrupt()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._run:
            self._run.stopwatch.interrupt()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run and (metrics := self._run.end_epoch()) and trainer.is_global_zero:
            for logger in trainer.loggers:
                logger.log_metrics({**metrics, "epoch": trainer.current_epoch}, step=trainer.global_step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        report = self._run.report() if self._run else None
        self._stop()
        if report and trainer.is_global_zero:
            print(f"\n{report}", flush=True)  # Not through the progress bar, which may be closed and then drops it.

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._run:
            self._run.input_sampler.end_batch()
        self._run = None


class _Run:
    """One worker's measurements in one ``fit``. All workers call :meth:`end_epoch` and :meth:`report` together."""

    def __init__(self, trainer: Trainer, module: LightningModule) -> None:
        self._trainer = trainer
        self._team = hogwild_team(trainer)
        self._stats = self._team.stats if self._team else None
        self._synchronise = synchroniser(trainer.strategy.root_device)
        self._totals: list[Figures] = []
        self._batches = self._step_before = 0
        self.ddp = ddp_wrapper(trainer)
        self.stopwatch = Stopwatch(self._stats, self._synchronise)
        self.input_sampler = InputSampler(module if trainer.world_size > 1 else None)

    def start_batch(self) -> None:
        self._batches += 1
        # Only batches that met the same weights can be compared: by their number under DDP, else by their time.
        self.input_sampler.start_batch(time.time() if self._stats else self._batches)
        self._step_before = self._trainer.global_step
        self.stopwatch.start_batch(awaits_buffers=self.ddp is not None and self.ddp.will_sync_module_buffers())

    def end_batch(self, batch: Any) -> None:
        self.input_sampler.end_batch()
        self.stopwatch.end_batch(count_samples(batch), reduced=self._trainer.global_step != self._step_before)

    def end_epoch(self) -> dict[str, float]:
        """The epoch's figures, by the names under which they are logged."""
        self.input_sampler.end_batch()
        reading, self.stopwatch = self.stopwatch.stop(), Stopwatch(self._stats, self._synchronise)
        absent = reading._replace(figures=Figures(), laps=[], untimed_seconds=0.0)
        readings = self._gather(reading if self.ddp else reading._replace(laps=[]), for_the_dead=absent)
        workers = [
            extrapolate(timed, reading.untimed_seconds, with_waiting=self.ddp is not None)
            for timed, reading in zip(separate_waiting(readings), readings, strict=True)
        ]
        if not any(worker.batches for worker in workers):
            return {}
        self._totals = [a + b for a, b in zip(self._totals, workers, strict=True)] if self._totals else workers
        summaries = summarise(workers, staleness=self._stats is not None)
        if self._team and self._team.health.may_lose_workers:
            dead = self._dead()
            summaries = [
                {"alive": 0.0} if rank in dead else {**row, "alive": 1.0} for rank, row in enumerate(summaries)
            ]
        return {f"workers/{rank}/{key}": value for rank, row in enumerate(summaries) for key, value in row.items()}

    def report(self) -> str | None:
        if not self._totals:
            return None
        difference = largest_difference(self._gather(self.input_sampler.samples(), for_the_dead=None))
        notes = advise(self._totals, Situation.of(self._trainer), difference)
        if not can_judge(self._totals):
            notes = ["This run was too short to judge."]
        if dead := self._dead():
            deaths = map(str, self._team.deaths.survived if self._team else ())
            notes = [*deaths, "A dead worker's figures lack the epoch in which it died.", *notes]
        return format_report(self._totals, notes, staleness=self._stats is not None, dead=dead)

    def _dead(self) -> set[int]:
        return set(range(self._trainer.world_size)) - set(self._team.living) if self._team else set()

    def _gather(self, item: T, *, for_the_dead: T) -> list[T]:
        if self._team:  # Hogwild's own traffic uses gloo.
            items = self._team.gather_by_rank(item)
            return [items.get(rank, for_the_dead) for rank in range(self._trainer.world_size)]
        return gather_from_ranks(item) if self._trainer.world_size > 1 else [item]
