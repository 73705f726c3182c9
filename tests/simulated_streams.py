"""Streams, events and pinned memory for the simulated device.

A stream is early or late. An early one runs work as soon as it is queued. A late one runs it only when something waits
for it. So if a wait is missing between the two kinds, or between a late stream and the host, the result is wrong.
"""

import contextlib
import sys
import threading
from collections import deque

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_hogwild.core.memory import pinning
from tests import simulated_device

_guard = threading.RLock()


class Stream:
    def __init__(self, late):
        self.late, self._queue, self.queued, self.ran = late, deque(), 0, 0

    def launch(self, work):
        with _guard:
            self._queue.append(work)
            self.queued += 1
            if not self.late:
                self.run_until(self.queued)

    def wait_event(self, event):
        self.launch(event.make_pass)

    def run_until(self, position):
        with _guard, torch.inference_mode():
            while self.ran < position:
                self._queue.popleft()()
                self.ran += 1


class Streams(simulated_device.Executor):
    """Creating one gives them to this process's device.

    `pins` is "in place", "buffers" or None. `waits` collects the places in the package that wait for an event, and the
    one named by `ignored` doesn't. `stalls` counts the times that the host had to wait for the training stream itself.
    """

    def __init__(self, training="early", side="late", pins="in place", ignored=None):
        simulated_device.install()
        self.waits, self.ignored, self.stalls, self.pinned = set(), ignored, 0, []
        self.training, self._pins, self._current = Stream(training == "late"), pins, threading.local()
        simulated_device.executor = self
        module = torch.sim
        module.Stream = lambda device, priority: Stream(side == "late")
        module.Event = lambda: _Event(self)
        module.stream, module.current_stream = self._switch, lambda device: self.current
        pinning._register, pinning.pinned_bytes = self._register, self._pinned_bytes

    @property
    def current(self):
        return getattr(self._current, "stream", self.training)

    def kernel(self, op, args, kwargs):
        if self.current.late:
            # A call that gives a number, or a size that depends on values, has to wait as on a GPU.
            with contextlib.suppress(RuntimeError, NotImplementedError):
                return self._defer(op, args, kwargs)
        if op.overloadpacket in (torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero) or self.current.late:
            self._drain()
        with _guard:
            return op(*args, **kwargs)

    def copy(self, target, source, host, non_blocking):
        if host is None or (non_blocking and any(host.data_ptr() in pinned for pinned in self.pinned)):
            self.current.launch(lambda: target.copy_(source))
        else:
            self._drain()
            target.copy_(source)

    def _defer(self, op, args, kwargs):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_sparse or not tensor.numel() for tensor in tensors):
            raise NotImplementedError
        metas = {id(tensor): _like(tensor, "meta") for tensor in tensors}
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda tensor: metas[id(tensor)], (args, kwargs))
        shapes = op(*meta_args, **meta_kwargs | ({"device": torch.device("meta")} if "device" in kwargs else {}))
        given = {id(metas[id(tensor)]): tensor for tensor in tensors}
        results = tree_map_only(torch.Tensor, lambda meta: given.get(id(meta), _like(meta, "cpu")), shapes)

        def work():
            for result, value in zip(tree_leaves(results), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(result, torch.Tensor) and result is not value:
                    result.copy_(value)

        if op.overloadpacket not in (torch.ops.aten.empty, torch.ops.aten.empty_strided):
            self.current.launch(work)
        return results

    def _drain(self):
        self.stalls += 1
        self.current.run_until(self.current.queued)

    @contextlib.contextmanager
    def _switch(self, stream):
        before, self._current.stream = self.current, stream
        try:
            yield
        finally:
            self._current.stream = before

    def _register(self, memory, device):
        return self._pin(memory) if self._pins == "in place" else None

    def _pinned_bytes(self, size):
        if not self._pins:
            return None
        buffer = torch.full((size,), 255, dtype=torch.uint8)
        self._pin(buffer)
        return buffer

    def _pin(self, memory):
        pinned = range(memory.data_ptr(), memory.data_ptr() + memory.nbytes)
        self.pinned.append(pinned)
        return lambda: self.pinned.remove(pinned)


class Metered(Streams):
    """Counts the bytes that cross the bus in any thread, and the most that the device has held at once."""

    def __init__(self):
        super().__init__("early", "early")
        self.over_the_bus = self.peak = 0
        self._held = {}

    def kernel(self, op, args, kwargs):
        result = super().kernel(op, args, kwargs)
        self._hold(tree_leaves(result))
        return result

    def copy(self, target, source, host, non_blocking):
        super().copy(target, source, host, non_blocking)
        with _guard:
            self.over_the_bus += 0 if host is None else target.nbytes
        self._hold([] if host is target else [target])

    def _hold(self, values):
        storages = (one.untyped_storage() for one in values if isinstance(one, torch.Tensor) and not one.is_sparse)
        with _guard:
            self._held = {key: entry for key, entry in self._held.items() if not entry[0].expired()}
            # The host's view of a device's tensor can't be resized, and is no new memory.
            self._held |= {one.data_ptr(): (StorageWeakRef(one), one.nbytes()) for one in storages if one.resizable()}
            self.peak = max(self.peak, sum(size for _, size in self._held.values()))


class _Event:
    def __init__(self, streams):
        self._streams = streams

    def record(self, stream):
        self._stream, self._position = stream, stream.queued

    def query(self):
        return self._stream.ran >= self._position

    def synchronize(self):
        caller = sys._getframe(1)
        place = f"{caller.f_code.co_name}:{caller.f_lineno}"
        self._streams.waits.add(place)
        if place != self._streams.ignored:
            self.make_pass()

    def make_pass(self):
        self._stream.run_until(self._position)


def _like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
