"""The arithmetic of the merge rules on some rows of a tensor, in place."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_hogwild.sharing.rules import Array, Plan, Rule, working_dtype

BLOCK = 1 << 18
"""Elements merged at a time: enough to hide Python's overhead, and few enough to stay in the caches."""

_PARALLEL, _SAME_SIZE, _EXCHANGES_PER_CHECK = 0.99, 0.05, 8
_MOSTLY = 0.75
_TINY = torch.finfo(torch.float32).tiny


class NotFiniteError(ArithmeticError):
    """A change holds NaN or infinity. None of those values was written."""


class Update(NamedTuple):
    """``weights * values`` is to be added to the shared model, in the rows whose ``size`` isn't zero."""

    values: Tensor
    weights: Tensor
    size: Array


class Scratch:
    """Work memory that all of a worker's blocks reuse."""

    def __init__(self) -> None:
        self._memory: dict[torch.dtype, Tensor] = {}

    def two_like(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        size, dtype = matrix.numel(), working_dtype(matrix)
        if dtype not in self._memory or self._memory[dtype].shape[1] < size:
            self._memory[dtype] = torch.empty(2, max(size, BLOCK), dtype=dtype, device="cpu")
        both = self._memory[dtype][:, :size].view(2, *matrix.shape)
        return both[0], both[1]


class Block:
    """Unless told to keep them, it works in the local and base rows themselves, which a pull then overwrites."""

    def __init__(
        self, local: Tensor, base: Tensor, shared: Tensor, scratch: Scratch, *, keep_local: bool = False
    ) -> None:
        self.local, self.base, self.shared = local, base, shared
        in_place = working_dtype(base) == base.dtype and not keep_local
        self.change, self._others = (local, base) if in_place else scratch.two_like(base)
        # NumPy has a fused dot product of rows, and less overhead on the small arrays that follow from it.
        self._change_array, self._others_array = self.change.numpy(), self._others.numpy()
        self._has_infinity = False
        self.drift: Tensor | None = None
        self.advance: Tensor | None = None
        """What the last exchange's lead brought forward."""
        self._steady_rows: Array = np.zeros(0, dtype=np.intp)
        self._last_size: Array | float = 0.0

    def find_change(self) -> Array:
        """Fills in ``change``, and returns the squared length of each of its rows."""
        _subtract(self.local, self.base, self.change)
        return self._measure(self._change_array)

    def weigh(self, plan: Plan, rule: Rule) -> Update:
        return self._weigh(self._find_values(plan), plan, rule)

    def add(self, plan: Plan, rule: Rule) -> bool:
        """Adds the weighted change to the shared rows, and says whether there was any."""
        values, changed = self._find_values(plan), True
        if not plan.caution and self._is_plain(values):
            self.shared.add_(values, alpha=plan.scale)
        else:
            _, weights, size = self._weigh(values, plan, rule)
            if _mostly(size):
                self.shared.addcmul_(values, weights)
            elif changed := bool(size.any()):  # Adding zero to a row would race with a worker whose own row it is.
                rows = torch.from_numpy(np.flatnonzero(size))
                self.shared.index_add_(0, rows, values[rows].mul_(weights[rows]).to(self.shared.dtype))
        if self.advance is not None:
            torch.mul(self.change, plan.lead, out=self.advance)
        return changed

    def _find_values(self, plan: Plan) -> Tensor:
        """The rule's ``f`` over the plan's scale, which saves a pass."""
        _subtract(self.local, self.base, self.change)
        if self.advance is None:
            return self.change
        return torch.add(self.change, self.advance, alpha=-1 / plan.scale, out=self.advance)

    def _is_plain(self, values: Tensor) -> bool:
        """Whether all is finite and most rows have changed. One column nearly always shows the latter."""
        return math.isfinite(values.sum()) and _mostly(self._array(values)[:, values.shape[1] // 2])

    def _array(self, values: Tensor) -> Array:
        return self._change_array if values is self.change else values.numpy()

    def _weigh(self, values: Tensor, plan: Plan, rule: Rule) -> Update:
        size, scale = self._measure(array := self._array(values)), plan.scale
        if plan.caution:
            weights = self._overlap(array, size, rule)
            weights *= -plan.caution / (size + _TINY)
            weights.clip(-2 * scale, 2 * scale, out=weights)
            weights += scale
        else:
            weights = np.full_like(size, scale)
        return Update(values, torch.from_numpy(weights[:, None]), size)

    def _measure(self, array: Array) -> Array:
        size: Array = np.vecdot(array, array)
        self._has_infinity = not size.max() < np.inf
        if self._has_infinity:  # Either a bad update, or an infinity that the parameter has always held.
            held = self.base.isinf().numpy()
            array[held] = self._change_array[held] = 0
            if not np.isfinite(size := np.vecdot(array, array)).all():
                raise NotFiniteError
        return size

    def _overlap(self, own: Array, size: Array, rule: Rule) -> Array:
        """Each row's product with the others' change, less what is steady."""
        others = self._others_array
        _subtract(self.shared, self.base, self._others)
        if self._has_infinity:
            self._others.nan_to_num_(0, 0, 0)
        if self.drift is not None:
            return self._overlap_less_drift(own, size, self.drift, rule)
        overlap: Array = np.vecdot(own, others)
        if not rule.final:
            if rule.exchanges % _EXCHANGES_PER_CHECK == 2:
                self._find_steady_rows(size, overlap)
            self._last_size = size
        if len(self._steady_rows):
            overlap[self._steady_rows] = 0
        return overlap

    def _overlap_less_drift(self, own: Array, size: Array, drift: Tensor, rule: Rule) -> Array:
        """A row that keeps to its drift counts as wholly steady. Holding it back would slow the drift in turn."""
        drifting = drift.numpy()
        overlap, along = np.vecdot(own, self._others_array), np.vecdot(own, drifting)
        rest = overlap - rule.others_steps * along
        steady = (along > _PARALLEL * np.sqrt(size) * np.sqrt(np.vecdot(drifting, drifting))) & (2 * rest < overlap)
        drift.add_(self._others.sub_(drift, alpha=rule.others_steps), alpha=rule.drift_gain)
        return np.where(steady | (overlap == 0), 0, rest)

    def _find_steady_rows(self, size: Array, overlap: Array) -> None:
        """Rows that all workers move one way at one pace, as weight decay moves an unused row of a busy matrix."""
        theirs = np.vecdot(self._others_array, self._others_array)
        parallel = overlap > _PARALLEL * np.sqrt(size) * np.sqrt(theirs)
        parallel[self._steady_rows] |= theirs[self._steady_rows] == 0
        self._steady_rows = np.flatnonzero(parallel & (abs(size - self._last_size) < _SAME_SIZE * size))


def _mostly(rows: Array) -> bool:
    return bool(np.count_nonzero(rows) > _MOSTLY * len(rows))


def _subtract(left: Tensor, right: Tensor, out: Tensor) -> None:
    if left.dtype == out.dtype:
        torch.sub(left, right, out=out)
    else:
        out.copy_(left).sub_(right)
