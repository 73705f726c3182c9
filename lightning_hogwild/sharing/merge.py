"""The rules by which a local copy's change enters the shared model.

With ``d = local - base``, the change since this worker last pulled, every rule does ``shared += w * d`` and then
pulls. ``sum`` has ``w = 1`` and ``mean`` has ``w = 1 / workers``. ``auto`` chooses ``w`` for each row::

    u = shared - base - n * drift       # the others' n steps since then, less their steady part
    w = clamp(1 - overlap * <d, u> / <d, d>, -1, 3)

So it holds back what the others have just done too, and lets steady progress add up.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

RULES = ("auto", "mean", "sum")

_BLOCK = 1 << 15  # Elements merged at a time: the blocks of all arrays fit a core's cache together.
_MEMORY = 0.97  # What the drift keeps of its past at each of this worker's steps.
_OVERLAP = 0.7


class NotFiniteError(ArithmeticError):
    """A change holds NaN or infinity. None of those values was written."""


class Rule:
    """A worker's merge rule, with what all its tensors have in common in one exchange."""

    def __init__(self, name: str, workers: int, period: int) -> None:
        self.adaptive = name == "auto"
        self.weight = 1 / workers if name == "mean" else 1.0
        self.others_steps = 0
        self.gain = 0.0
        self._mass = float((workers - 1) * period)
        self._scratch: dict[torch.dtype, Tensor] = {}

    def begin(self, own_steps: int, others_steps: int) -> None:
        """Starts an exchange, given the steps that each side took since the last pull.

        The drift is a moving average for one step of the others, so that it holds when workers run at uneven speeds.
        """
        self.others_steps = others_steps
        self._mass = self._mass * _MEMORY**own_steps + others_steps
        self.gain = 1 / max(self._mass, 1.0)

    def scratch(self, shape: torch.Size, dtype: torch.dtype) -> list[Tensor]:
        """Three work arrays of this shape, in memory that all blocks reuse."""
        size = shape.numel()
        if dtype not in self._scratch or self._scratch[dtype].shape[1] < size:
            self._scratch[dtype] = torch.empty(3, max(size, _BLOCK), dtype=dtype)
        return [array[:size].view(shape) for array in self._scratch[dtype]]


class _Block(NamedTuple):
    local: Tensor
    base: Tensor
    shared: Tensor
    drift: Tensor | None
    change: Tensor
    others: Tensor
    product: Tensor


class Merger:
    """Merges one host tensor into its shared twin, in place and block by block. Both have the same dense layout."""

    def __init__(self, rule: Rule, local: Tensor, shared: Tensor) -> None:
        self.optimized = True
        """False for a tensor that no optimizer owns. A target network that all workers overwrite with the same
        values must move once, so the others' overlap with it counts in full."""
        self._rule = rule
        self._shared = _as_rows(shared)
        self._base = torch.empty_like(self._shared)
        self._dtype = torch.promote_types(self._base.dtype, torch.float32)
        self._drift = torch.zeros_like(self._base, dtype=self._dtype) if rule.adaptive else None
        self.bind(local)

    def bind(self, local: Tensor) -> None:
        """Follows the local copy to other memory."""
        self._local = _as_rows(local)
        self._blocks = list(self._split())

    def pull(self) -> None:
        self._base.copy_(self._shared)
        self._local.copy_(self._base)

    def merge(self) -> None:
        rule = self._rule
        overlap = _OVERLAP if self.optimized else 1.0
        for local, base, shared, drift, change, others, product in self._blocks:
            _subtract(local, base, change)
            size = torch.mul(change, change, out=product).sum(1, keepdim=True)
            smallest, largest = map(float, torch.aminmax(size))
            odd = not largest < torch.inf
            if odd:  # Either a bad update, or an infinity that the parameter has always held.
                change.masked_fill_(local == base, 0)
                size = change.square().sum(1, keepdim=True)
                if not size.isfinite().all():
                    raise NotFiniteError
            if drift is None:
                weight = size.fill_(rule.weight)
            else:
                _subtract(shared, base, others).sub_(drift, alpha=rule.others_steps)
                if odd:
                    others.nan_to_num_(0, 0, 0)
                drift.add_(others, alpha=rule.gain)
                along = torch.mul(change, others, out=product).sum(1, keepdim=True)
                weight = torch.addcdiv(_ONE, along, size.clamp_min_(_TINY), value=-overlap).clamp_(-1, 3)
            if smallest > 0:
                shared.addcmul_(change, weight)
            else:  # Adding zero to a row would race with a worker that really changes it.
                rows = change.any(1).nonzero().squeeze(1)
                shared.index_add_(0, rows, change.mul_(weight)[rows].to(shared.dtype))
            local.copy_(base.copy_(shared))

    def _split(self) -> Iterator[_Block]:
        height = max(1, _BLOCK // self._local.shape[1])
        for start in range(0, len(self._local), height):
            rows = slice(start, start + height)
            drift = None if self._drift is None else self._drift[rows]
            scratch = self._rule.scratch(self._local[rows].shape, self._dtype)
            yield _Block(self._local[rows], self._base[rows], self._shared[rows], drift, *scratch)


_ONE = torch.ones((), dtype=torch.float32)
_TINY = torch.finfo(torch.float32).tiny


def mix_buffer(local: Tensor, base: Tensor, shared: Tensor) -> None:
    """Brings a buffer's changed elements to the shared model, and pulls.

    Adding up changes could make a variance negative. So an element takes this worker's value, or, if it is a float
    that another worker has changed as well, the mean of the two.
    """
    if not torch.equal(local, base):
        theirs = shared.clone()
        mine = local
        if local.is_floating_point() or local.is_complex():
            mine = torch.where(theirs != base, local / 2 + theirs / 2, local)
        changed = local != base
        if changed.all():
            shared.copy_(mine)
        else:
            shared[changed] = mine[changed]
    if not (torch.equal(shared, base) and torch.equal(local, base)):
        local.copy_(base.copy_(shared))


def _subtract(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    if left.dtype == out.dtype:
        return torch.sub(left, right, out=out)
    return out.copy_(left).sub_(right)


def _as_rows(tensor: Tensor) -> Tensor:
    """A matrix view with a row for each slice along dimension 0. A vector or a scalar is one row."""
    height = tensor.shape[0] if tensor.dim() > 1 else 1
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    strides = tensor.stride()
    in_memory_order = sorted(range(tensor.dim()), key=lambda dim: -strides[dim])
    if height == 1:
        return tensor.permute(in_memory_order).view(1, -1)
    try:
        return tensor.permute([0, *(dim for dim in in_memory_order if dim)]).view(height, -1)
    except RuntimeError:  # Dimension 0 lies between others in memory: take the outermost one instead.
        return tensor.permute(in_memory_order).view(tensor.shape[in_memory_order[0]], -1)
