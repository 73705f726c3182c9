"""Lets a GradScaler on a device unscale a gradient on the host.

The scaler sends its scale to the host without waiting for the copy, and uses it at once. So a host table's gradient
gets a subclass, which waits for the device before it is unscaled, and otherwise acts as any tensor.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from typing_extensions import override

_hooked: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def make_unscaling_wait(table: Tensor, device: torch.device) -> None:
    """Installs the hook that changes the class of the table's gradient, unless it is there already."""
    if id(table) not in _hooked:
        _hooked[id(table)] = table
        table.register_post_accumulate_grad_hook(partial(_mark_gradient, device))


def _mark_gradient(device: torch.device, table: Tensor) -> None:
    if (gradient := table.grad) is not None and gradient.is_cpu:
        gradient.__class__ = _SparseGradient if gradient.is_sparse else _Waiting
        cast(_Waiting, gradient).awaited = device


class _SparseGradient(Tensor):
    """The scaler unscales what ``_values()`` returns."""

    awaited: torch.device
    __torch_function__ = nn.Parameter.__torch_function__  # Results are ordinary tensors.

    @override
    def _values(self) -> Tensor:
        values = super()._values().as_subclass(_Waiting)
        values.awaited = self.awaited
        return values


class _Waiting(Tensor):
    awaited: torch.device

    @classmethod
    @override
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "unscale" in getattr(func, "__name__", ""):
            for device in {one.awaited for one in args[0] if isinstance(one, cls)}:
                torch.get_device_module(device).synchronize(device)
        args, kwargs = tree_map_only(cls, lambda values: values.as_subclass(Tensor), (args, kwargs or {}))
        return func(*args, **kwargs)
