"""Sends Python objects between workers, and runs the package's collectives."""

import io
import pickle
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

T = TypeVar("T")

_SLOT, _HEADER = 2048, 8  # Bytes.
_SMALL = 1 << 16  # Bytes.
_finished: WeakKeyDictionary[Any, list[deque[object]]] = WeakKeyDictionary()
"""Each group's last large and small collectives. Many small ones can pass while a thread of gloo's gets no core."""


def run_collective(function: Callable[..., Any], *arguments: Any, group: Any) -> None:
    """Waits for the result, and keeps the collective alive for a while, so that this thread frees its tensors.

    Otherwise one of gloo's threads may, which enters Python for that. A loader's worker that is forked at that
    moment hangs, in Python 3.10 and 3.11 without the fix for CPython's issue 112275.
    """
    work = function(*arguments, group=group, async_op=True)
    work.wait()
    large, small = _finished.setdefault(group or dist.group.WORLD, [deque(maxlen=3), deque(maxlen=256)])
    (small if getattr(arguments[0], "nbytes", _SMALL) < _SMALL else large).append(work)


def gather_objects(item: T, group: Any = None) -> list[T]:
    """Small items take one direct exchange. ``all_gather_object`` goes round a ring twice, which a slow link shows."""
    size, message = dist.get_world_size(group), dumps(item)
    slot = bytearray(len(message).to_bytes(_HEADER, "little") + message[:_SLOT].ljust(_SLOT, b"\0"))
    received = torch.empty(size, len(slot), dtype=torch.uint8, device="cpu")
    run_collective(dist.all_to_all_single, received, _as_tensor(slot * size).view(size, -1), group=group)
    rows = received[:, _HEADER:]
    if (longest := int(received[:, :_HEADER].view(torch.int64).max())) > _SLOT:
        rows = torch.empty(size, longest, dtype=torch.uint8, device="cpu")
        run_collective(dist.all_gather, list(rows), _as_tensor(bytearray(message).ljust(longest)), group=group)
    return [pickle.loads(row) for row in rows.numpy()]  # A pickle ignores what follows its end.


def dumps(item: object) -> bytes:
    """A pickle whose device tensors load onto the reader's own device. torch's would open the sender's card."""
    file = io.BytesIO()
    _Pickler(file).dump(item)
    return file.getvalue()


def _as_tensor(memory: bytearray) -> Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)


class _Pickler(pickle.Pickler):
    @override
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Tensor and not obj.is_cpu and not obj.is_meta:
            return _on_own_device, (obj.detach().cpu(), obj.device.type, obj.requires_grad)
        return NotImplemented


def _on_own_device(values: Tensor, device_type: str, requires_grad: bool) -> Tensor:
    own = torch.device(device_type, torch.get_device_module(device_type).current_device())
    return values.to(own).requires_grad_(requires_grad)
