"""The rules by which a local copy's change enters the shared model.

With ``d = local - base``, the change since this worker last pulled, every rule does ``shared += w * d`` and then
pulls. ``sum`` has ``w = 1`` and ``mean`` has ``w = 1 / workers``. ``auto`` chooses ``w`` for each row::

    u = shared - base - n * drift       # the others' n steps since then, less their steady part
    caution = max(0, 1 - (p / 0.85) ** 2)
    w = clamp(1 - caution * <d, u> / <d, d>, -1, 3)

So it holds back what the others have just done too, and lets steady progress add up. ``p`` is the recent cosine
between the others' change and the drift, for the whole tensor. It is near 1 at a low learning rate, where nothing
overshoots and holding back would only cost progress. A row that no other worker has changed arrives whole.
"""

import math
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

RULES = ("auto", "mean", "sum")
MEMORY = 0.98
"""What the drift keeps of its past at each of this worker's steps."""
BLOCK = 1 << 17
"""Elements merged at a time: enough to hide Python's overhead, and few enough to stay in the caches."""

Array = npt.NDArray[Any]

_STEADY_COSINE = 0.85
_COSINE_MEMORY = 0.9
_MOSTLY = 0.75
_TINY = torch.finfo(torch.float32).tiny


class NotFiniteError(ArithmeticError):
    """A change holds NaN or infinity. None of those values was written."""


class Caution:
    """The share of a tensor's overlap with the others' change that is held back."""

    def __init__(self) -> None:
        self.optimized = True
        """False where no optimizer owns the tensor. A target network that all workers overwrite must move once."""
        self._along = self._others = self._drift = 0.0

    @property
    def value(self) -> float:
        lengths = self._others * self._drift
        if not (self.optimized and 0 < lengths < math.inf):
            return 1.0
        return max(0.0, 1 - (max(self._along, 0) / _STEADY_COSINE) ** 2 / lengths)

    def observe(self, others: Array, drift: Array, others_steps: int, own_steps: int) -> None:
        kept = _COSINE_MEMORY**own_steps
        self._along = kept * self._along + others_steps * float(np.vecdot(others, drift).sum())
        self._others = kept * self._others + float(np.vecdot(others, others).sum())
        self._drift = kept * self._drift + others_steps**2 * float(np.vecdot(drift, drift).sum())


class Block:
    """Some rows of a tensor. Without scratch, the rule works in the local and base rows, which a pull overwrites."""

    def __init__(
        self, local: Tensor, base: Tensor, shared: Tensor, drift: Tensor | None, scratch: Tensor | None
    ) -> None:
        self.local, self.base, self.shared, self.drift = local, base, shared, drift
        self.change, self.others = (local, base) if scratch is None else (scratch[0], scratch[1])
        # NumPy has a fused dot product of rows, and less overhead on the small arrays that follow from it.
        self.change_array, self.others_array = self.change.numpy(), self.others.numpy()


class Rule:
    """A worker's merge rule, with what all its tensors have in common in one exchange."""

    def __init__(self, name: str, workers: int, period: int) -> None:
        self._adaptive = name == "auto"
        self._weight = 1 / workers if name == "mean" else 1.0
        self._own_steps = self._others_steps = 0
        self._gain = 0.0
        self._mass = float((workers - 1) * period)
        self._scratch: dict[torch.dtype, Tensor] = {}

    def begin(self, own_steps: int, others_steps: int) -> None:
        """Starts an exchange, given the steps that each side took since the last pull.

        The drift is a moving average for one step of the others, so that it holds when workers run at uneven speeds.
        """
        self._own_steps, self._others_steps = own_steps, others_steps
        self._mass = self._mass * MEMORY**own_steps + others_steps
        self._gain = 1 / max(self._mass, 1.0)

    def new_drift(self, base: Tensor) -> Tensor | None:
        return torch.zeros_like(base, dtype=working_dtype(base)) if self._adaptive else None

    def block(
        self, local: Tensor, base: Tensor, shared: Tensor, drift: Tensor | None, keep_local: bool = False
    ) -> Block:
        """Adds work arrays where they are needed, in memory that all blocks reuse."""
        size, dtype = base.numel(), working_dtype(base)
        if dtype == base.dtype and not keep_local:
            return Block(local, base, shared, drift, None)
        if dtype not in self._scratch or self._scratch[dtype].shape[1] < size:
            self._scratch[dtype] = torch.empty(2, max(size, BLOCK), dtype=dtype, device="cpu")
        return Block(local, base, shared, drift, self._scratch[dtype][:, :size].view(2, *base.shape))

    def weigh(self, block: Block, caution: Caution, *, first: bool) -> tuple[Tensor, npt.NDArray[np.bool_]]:
        """Fills in ``block.change`` and moves the drift. Returns each row's weight, and whether it has changed.

        A tensor's ``first`` block stands for all of it in its caution.
        """
        change, others, drift = block.change_array, block.others_array, block.drift
        _subtract(block.local, block.base, block.change)
        size = np.vecdot(change, change)
        odd = not size.max() < np.inf
        if odd:  # Either a bad update, or an infinity that the parameter has always held.
            block.change.masked_fill_(block.base.isinf(), 0)
            if not np.isfinite(size := np.vecdot(change, change)).all():
                raise NotFiniteError
        changed = size > 0
        if drift is None:
            return torch.from_numpy(np.full_like(size, self._weight)[:, None]), changed
        _subtract(block.shared, block.base, block.others)
        if odd:
            block.others.nan_to_num_(0, 0, 0)
        if first:
            caution.observe(others, drift.numpy(), self._others_steps, self._own_steps)
        if not others[:, others.shape[1] // 2].all():  # One column nearly always shows that all rows are contested.
            size[np.vecdot(others, others) == 0] = np.inf
        drift.add_(block.others.sub_(drift, alpha=self._others_steps), alpha=self._gain)
        weight = 1 - caution.value * np.vecdot(change, others) / np.maximum(size, _TINY)
        return torch.from_numpy(np.minimum(np.maximum(weight, -1), 3)[:, None]), changed


class Merger:
    """Merges a host matrix into its shared twin, in place and block by block."""

    def __init__(self, rule: Rule, local: Tensor, shared: Tensor, *, can_correct: bool) -> None:
        self._rule, self._local, self._shared = rule, local, shared
        self._base = torch.empty_like(shared)
        drift, height = rule.new_drift(self._base), max(1, BLOCK // local.shape[1])
        parts = (slice(start, start + height) for start in range(0, len(local), height))
        self._blocks = [
            rule.block(local[rows], self._base[rows], shared[rows], None if drift is None else drift[rows], can_correct)
            for rows in parts
        ]

    def pull(self) -> None:
        self._local.copy_(self._base.copy_(self._shared))

    def merge(self, caution: Caution, *, corrects: bool = False) -> bool:
        """Leaves the shared values in the local matrix, or with ``corrects`` what must be added to reach them.

        Says whether this worker had changed anything.
        """
        rows_changed = 0
        for index, block in enumerate(self._blocks):
            weight, changed = self._rule.weigh(block, caution, first=index == 0)
            rows_changed += (count := int(np.count_nonzero(changed)))
            if count > _MOSTLY * len(changed):
                block.shared.addcmul_(block.change, weight)
            else:  # Adding zero to a row would race with a worker whose own row it is.
                rows = torch.from_numpy(np.flatnonzero(changed))
                block.shared.index_add_(0, rows, block.change.mul_(weight)[rows].to(block.shared.dtype))
            block.base.copy_(block.shared)
            if corrects:
                torch.sub(block.base, block.local, out=block.local).nan_to_num_(0)
            else:
                block.local.copy_(block.base)
        return rows_changed > 0


def mix_buffer(local: Tensor, base: Tensor, shared: Tensor) -> bool:
    """Brings a buffer's changed elements to the shared model, pulls, and says whether anything had changed.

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
    elif torch.equal(shared, base):
        return False
    local.copy_(base.copy_(shared))
    return True


def working_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def as_rows(tensor: Tensor) -> Tensor:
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


def _subtract(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    if left.dtype == out.dtype:
        return torch.sub(left, right, out=out)
    return out.copy_(left).sub_(right)
