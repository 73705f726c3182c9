"""Tensors whose elements aren't their values, such as quantised weights."""

from collections.abc import Iterator
from types import ModuleType

from torch import Tensor, nn

_DEEPEST = 3  # bitsandbytes keeps the scales of its scales in `weight.quant_state.state2.absmax`.


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is a subclass without memory of its own, as torchao's are."""
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return False
    return hasattr(tensor, "__tensor_flatten__") or not tensor.data_ptr()


def is_opaque(tensor: Tensor) -> bool:
    """Whether its elements can't be merged: a wrapper, or a frozen subclass that holds packed bits or their scales."""
    if type(tensor) in (Tensor, nn.Parameter) or nn.parameter.is_lazy(tensor):
        return False
    if is_wrapper(tensor):
        return True
    is_packed = not (tensor.is_floating_point() or tensor.is_complex()) or bool([*_held_by(tensor, _DEEPEST)])
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad and is_packed


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """The ordinary tensors that hold its values."""
    if not is_opaque(tensor):
        return [tensor.data]
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    else:
        inner = [held for held in _held_by(tensor, _DEEPEST) if held is not tensor]
    own = [] if is_wrapper(tensor) else [tensor.data]
    return own + [part for one in inner for part in plain_parts(one)]


def has_lent_its_scales(tensor: Tensor) -> bool:
    """In its first forward pass, an 8-bit layer of bitsandbytes takes them from the weight."""
    return getattr(tensor, "SCB", False) is None and not tensor.is_floating_point()


def _held_by(owner: object, depth: int) -> Iterator[Tensor]:
    for _, value in sorted(getattr(owner, "__dict__", {}).items()) if depth else ():
        if isinstance(value, Tensor):
            yield value
        elif not (callable(value) or isinstance(value, ModuleType)):  # A weight may point back at its layer.
            yield from _held_by(value, depth - 1)
