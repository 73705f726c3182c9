"""Lets a GradScaler on a device unscale a gradient on the host.

The scaler sends its scale to the host without waiting for the copy, and uses it at once. It gets a sparse gradient's
values from ``_values()``, so under fp16 that gives a tensor which waits for the device before each operation.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from typing_extensions import override

_hooked: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def await_scale(table: Tensor, device: torch.device) -> None:
    """Call it in the forward pass."""
    if id(table) not in _hooked and _casts_to_fp16(device):
        _hooked[id(table)] = table
        table.register_post_accumulate_grad_hook(_mark_gradient)


def _casts_to_fp16(device: torch.device) -> bool:
    is_casting = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return is_casting and torch.get_autocast_dtype(device.type) == torch.float16


def _mark_gradient(table: Tensor) -> None:
    if table.grad is not None and table.grad.is_sparse:
        table.grad.__class__ = _Gradient


class _Gradient(Tensor):
    __torch_function__ = nn.Parameter.__torch_function__  # Results are ordinary tensors.

    @override
    def _values(self) -> Tensor:
        return super()._values().as_subclass(_Values)


class _Values(Tensor):
    @classmethod
    @override
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "unscale" in getattr(func, "__name__", ""):
            torch.accelerator.synchronize()
        args, kwargs = tree_map_only(cls, lambda values: values.as_subclass(Tensor), (args, kwargs or {}))
        return func(*args, **kwargs)
