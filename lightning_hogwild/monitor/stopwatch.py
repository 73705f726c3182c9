"""Measures one worker's epoch, without communicating."""

from collections import deque
from collections.abc import Callable
from copy import copy
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hogwild.core import WorkerStats
from lightning_hogwild.monitor.figures import Figures, ratio

_LAPS_KEPT = 1000
_BURST = 6  # On a GPU, so many batches in a row are synchronised ...
_CYCLE = 199  # ... out of so many. A prime doesn't keep pace with accumulation or `sync_every`.


class Lap(NamedTuple):
    """One batch under DDP. Times count from the end of the last all-reduce, which is the same moment on all ranks."""

    previous_end: float
    start: float
    gap: float  # Seconds between the previous batch and this one.
    computing: float
    reducing: float  # Seconds from this rank's last gradient to the end of the all-reduce.
    awaits_buffers: bool


class Reading(NamedTuple):
    """One worker's epoch, as far as that worker can tell alone."""

    figures: Figures  # For the batches that were timed in full, but with all of Hogwild's waiting.
    timed: int
    untimed_seconds: float
    laps: list[Lap]


class Stopwatch:
    """Divides the time from the end of one batch to the end of the next.

    Under Hogwild the stats say how much was exchanging and waiting. The rest is computing within a batch, and loading
    between two. Under DDP only a comparison of the ranks' laps shows the waiting, so the last ones are kept.

    Args:
        stats: Hogwild's totals, if there are any.
        synchronise: Waits for the device, if it runs behind the host. Only a few batches are timed in full then.
    """

    def __init__(self, stats: WorkerStats | None, synchronise: Callable[[], None] | None) -> None:
        self._stats, self._synchronise = stats or WorkerStats(), synchronise
        self._seen = copy(self._stats)
        self._laps: deque[Lap] = deque(maxlen=_LAPS_KEPT)
        self._figures = Figures()
        self._timed, self._untimed_seconds = 0, 0.0
        self._start: float | None = None
        self._end: float | None = None
        self._origin: float | None = None
        self._gradients_done: float | None = None
        self._backward_end: float | None = None
        self._reducing = self._exchanging_at_start = 0.0
        self._synchronising = self._awaits_buffers = False

    def start_batch(self, *, awaits_buffers: bool = False) -> None:
        self._synchronising = self._figures.batches % _CYCLE < _BURST
        self._awaits_buffers, self._reducing, self._backward_end = awaits_buffers, 0.0, None
        self._start, self._exchanging_at_start = self._now(), self._stats.exchanging

    def start_backward(self, loss: Tensor) -> None:
        """Under DDP, arranges to learn when this rank has its gradients, before it waits for the others'."""
        self._gradients_done = None
        if loss.grad_fn is not None:
            loss.register_hook(self._queue_ahead_of_ddp)

    def end_backward(self) -> None:
        if self._gradients_done is not None:
            self._backward_end = self._now()
            self._reducing += self._backward_end - self._gradients_done

    def end_batch(self, samples: int, *, reduced: bool) -> None:
        """``reduced``: whether the ranks have averaged their gradients in this batch."""
        if self._start is None:  # The loader gave None.
            return
        figures, start, end = self._figures, self._start, self._now()
        exchanging, waiting = self._read_stats()
        previous_end = start if self._end is None else self._end
        in_batch = self._stats.exchanging - self._exchanging_at_start
        gap = max(start - previous_end - (exchanging - in_batch) - waiting, 0.0)
        computing = end - start - in_batch - self._reducing
        # A burst's first batch follows work that the device had yet to do.
        if self._synchronise is None or 0 < figures.batches % _CYCLE < _BURST:
            self._timed += 1
            figures.computing += computing
            figures.loading += gap
            figures.exchanging += exchanging + self._reducing
            origin = start if self._origin is None else self._origin
            lap = Lap(previous_end - origin, start - origin, gap, computing, self._reducing, self._awaits_buffers)
            self._laps.append(lap)
        else:
            self._untimed_seconds += gap + exchanging + computing + self._reducing
        if reduced and self._backward_end is not None:
            self._origin = self._backward_end
        elif self._origin is None:
            self._origin = start
        figures.batches += 1
        figures.samples += samples
        self._start, self._end = None, end

    def interrupt(self) -> None:
        """Something other than loading fills the gap before the next batch, such as validation or a checkpoint."""
        self._end = None

    def stop(self) -> Reading:
        exchanging, _ = self._read_stats()
        if self._synchronise is None:
            self._figures.exchanging += exchanging
        else:
            self._untimed_seconds += exchanging
        return Reading(self._figures, self._timed, self._untimed_seconds, list(self._laps))

    def _now(self) -> float:
        if self._synchronising and self._synchronise is not None:
            self._synchronise()
        return perf_counter()

    def _queue_ahead_of_ddp(self, gradient: Tensor) -> None:
        # Autograd runs its final callbacks in order, and DDP waits in one that it queues later in the backward pass.
        torch.autograd.Variable._execution_engine.queue_callback(self._note_gradients_done)

    def _note_gradients_done(self) -> None:
        self._gradients_done = self._now()

    def _read_stats(self) -> tuple[float, float]:
        """The seconds of exchanging and of waiting since the last look. Adds all but the first to the figures."""
        stats, seen, figures = self._stats, self._seen, self._figures
        exchanging, waiting = stats.exchanging - seen.exchanging, stats.waiting - seen.waiting
        figures.waiting += waiting
        figures.updates += stats.updates - seen.updates
        figures.missed += stats.missed - seen.missed
        vars(seen).update(vars(stats))
        return exchanging, waiting


def synchroniser(device: torch.device) -> Callable[[], None] | None:
    """What waits for the work queued on ``device``. It leaves out other streams, and so DDP's all-reduce."""
    accelerator = None if device.type == "cpu" else torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type != device.type:
        return None
    return lambda: torch.accelerator.current_stream(device).synchronize()


def extrapolate(timed: Figures, untimed_seconds: float, *, with_waiting: bool) -> Figures:
    """Divides the seconds of the other batches as those of the timed ones were divided."""
    if not timed.working:
        return timed + Figures(computing=untimed_seconds)
    factor = ratio(untimed_seconds, timed.seconds if with_waiting else timed.working)
    return timed + Figures(
        computing=factor * timed.computing,
        loading=factor * timed.loading,
        exchanging=factor * timed.exchanging,
        waiting=factor * timed.waiting if with_waiting else 0.0,
    )
