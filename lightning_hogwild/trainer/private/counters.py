"""Reads and sets what Lightning counts as it trains: batches, steps and schedulers."""

from itertools import zip_longest
from typing import Any, NamedTuple

from lightning_hogwild.core import dumps

BATCHES, STEPS = slice(0, 2), slice(2, 4)  # Among the trackers.


class Counters(NamedTuple):
    trackers: list[dict[str, int]]  # In pairs: the count in all, and in this epoch.
    logger_step: int
    is_last_batch: bool

    @property
    def position(self) -> int:
        return self.trackers[1]["ready"]

    def at(self, position: int, *, unfinished: int = 0) -> "Counters":
        """With another number of batches in this epoch, of which so many are ``unfinished``. The steps stay."""
        total = self.trackers[0]["ready"] + position - self.position
        batches = [
            {"ready": count, "started": count, "processed": count, "completed": count - unfinished}
            for count in (total, position)
        ]
        return self._replace(trackers=[*batches, *self.trackers[2:]])

    def moved_in_epoch(self, batches: int) -> "Counters":
        """With so many more batches in this epoch, and as many in all."""
        current = {stage: count + batches for stage, count in self.trackers[1].items()}
        return self._replace(trackers=[self.trackers[0], current, *self.trackers[2:]])

    def for_next_epoch(self) -> "Counters":
        totals = self.at(self.position).trackers[::2]
        return Counters([t for total in totals for t in (total, dict.fromkeys(total, 0))], self.logger_step, False)


class LoopCounters:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._loop = loop = trainer.fit_loop.epoch_loop
        self._progress = loop.batch_progress
        optimizer = loop.automatic_optimization.optim_progress.optimizer
        manual = loop.manual_optimization.optim_step_progress
        counted = self._progress, optimizer.step, optimizer.zero_grad, loop.scheduler_progress, manual
        self._trackers = [vars(tracker) for progress in counted for tracker in (progress.total, progress.current)]

    @property
    def position(self) -> int:
        """The batches of this epoch that this worker has trained or passed."""
        return int(self._progress.current.ready)

    @property
    def total_batches(self) -> int:
        return int(self._trackers[0]["ready"])

    @property
    def counters(self) -> Counters:
        trackers = [tracker.copy() for tracker in self._trackers]
        return Counters(trackers, self._loop._batches_that_stepped, self._progress.is_last_batch)

    @counters.setter
    def counters(self, counters: Counters) -> None:
        for tracker, values in zip(self._trackers, counters.trackers, strict=True):
            tracker.update(values)
        self._loop._batches_that_stepped, self._progress.is_last_batch = counters.logger_step, counters.is_last_batch

    @property
    def schedules(self) -> list[Any]:
        return [config.scheduler.state_dict() for config in self.trainer.strategy.lr_scheduler_configs]

    @schedules.setter
    def schedules(self, states: list[Any]) -> None:
        for config, state in zip(self.trainer.strategy.lr_scheduler_configs, states, strict=False):
            config.scheduler.load_state_dict(dict(state))

    def _add(self, pair: slice, count: int) -> None:
        for tracker in self._trackers[pair]:
            for stage in tracker:
                tracker[stage] += count


def sendable(state: Any) -> Any:
    """The schedulers' states with ``...`` for what can't be pickled, such as a lambda or a shared value."""
    try:
        dumps(state)
    except Exception:  # Each type refuses with an error of its own.
        if type(state) is dict:
            return {key: sendable(value) for key, value in state.items()}
        return list(map(sendable, state)) if type(state) is list else ...
    return state


def filled_in(state: Any, own: Any) -> Any:
    """Undoes :func:`sendable`, with this worker's own values."""
    if type(state) is dict and type(own) is dict:
        return {key: filled_in(value, own.get(key)) for key, value in state.items()}
    if type(state) is list and type(own) is list:
        return [filled_in(value, mine) for value, mine in zip_longest(state, own[: len(state)])]
    return own if state is ... else state
