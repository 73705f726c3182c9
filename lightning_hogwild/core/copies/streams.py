"""A device's side streams, and the thread that feeds them."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

import torch
from typing_extensions import override

T = TypeVar("T")

SIDES = 2  # Streams beside the training stream.


class Event:
    """The part of torch's events that we use, as a no-op."""

    def synchronize(self) -> None:
        pass


class Streams:
    """Runs everything inline: for a device whose work is done when a call returns, or that can't copy meanwhile."""

    in_background = False

    def mark(self) -> Event:
        """An event that passes when the current stream has done all that is queued now."""
        return Event()

    def wait_for(self, event: Event) -> None:
        """Holds up the current stream, not the host, until the event has passed."""

    def on_side(self, side: int) -> AbstractContextManager[Any]:
        """Makes one of the side streams the current one."""
        return nullcontext()

    def submit(self, job: Callable[[], T]) -> "Future[T]":
        return done(job())

    def close(self) -> None:
        pass


class DeviceStreams(Streams):
    in_background = True

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        # They have priority, since a lock is held until their small kernels have run.
        self._sides = [self._module.Stream(device, priority=-1) for _ in range(SIDES)]
        # A new thread starts on the first card, and would make a context there.
        self._thread = ThreadPoolExecutor(1, "hogwild-exchange", self._module.set_device, (device,))

    @override
    def mark(self) -> Event:
        # Without `blocking`, a thread that waits for a CUDA event keeps a core busy.
        event = self._module.Event(blocking=True) if self._device.type == "cuda" else self._module.Event()
        event.record(self._module.current_stream(self._device))
        return cast(Event, event)

    @override
    def wait_for(self, event: Event) -> None:
        self._module.current_stream(self._device).wait_event(event)

    @override
    def on_side(self, side: int) -> AbstractContextManager[Any]:
        return cast(AbstractContextManager[Any], self._module.stream(self._sides[side]))

    @override
    def submit(self, job: Callable[[], T]) -> "Future[T]":
        return self._thread.submit(job)

    @override
    def close(self) -> None:
        self._thread.shutdown()


def done(result: T) -> "Future[T]":
    future: Future[T] = Future()
    future.set_result(result)
    return future
