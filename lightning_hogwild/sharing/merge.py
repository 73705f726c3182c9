"""The rules by which a local copy's change enters the shared model.

With ``d = local - base``, the change since this worker last pulled, every rule does ``shared += w * d`` and then
pulls. ``sum`` has ``w = 1`` and ``mean`` has ``w = 1 / workers``. ``auto`` chooses ``w`` for each row::

    u = shared - base - n * drift       # the others' n steps since then, less their steady part
    w = clamp(1 - 0.85 * (1 - p ** 2) * <d, u> / <d, d>, -1, 3)

So it holds back what the others have just done too, and lets steady progress add up. ``p`` is the recent cosine
between the others' change and the drift, for the whole tensor. It is near 1 at a low learning rate, where nothing
overshoots and holding back would only cost progress. A row that no other worker has changed arrives whole.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

RULES = ("auto", "mean", "sum")
MEMORY = 0.98
"""What the drift keeps of its past at each of this worker's steps."""

_CAUTION = 0.85
_COSINE_MEMORY = 0.9
_BLOCK = 1 << 15  # Elements merged at a time: the blocks of all arrays fit a core's cache together.
_ONE = torch.ones((), dtype=torch.float32)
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
        if not self.optimized:
            return 1.0
        lengths = self._others * self._drift
        return _CAUTION * (1 - max(self._along, 0) ** 2 / lengths) if 0 < lengths < torch.inf else _CAUTION

    def observe(self, others: Tensor, drift: Tensor, others_steps: int, own_steps: int) -> None:
        others, drift, kept = others.view(-1), drift.view(-1), _COSINE_MEMORY**own_steps
        self._along = kept * self._along + others_steps * float(others.dot(drift))
        self._others = kept * self._others + float(others.dot(others))
        self._drift = kept * self._drift + others_steps**2 * float(drift.dot(drift))


class Block(NamedTuple):
    """Some rows of a tensor, and work arrays of that shape."""

    local: Tensor
    base: Tensor
    shared: Tensor
    drift: Tensor | None
    change: Tensor
    others: Tensor
    product: Tensor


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
        return base.new_zeros(base.shape, dtype=working_dtype(base)) if self._adaptive else None

    def block(self, local: Tensor, base: Tensor, shared: Tensor, drift: Tensor | None) -> Block:
        """Adds work arrays, in memory that all blocks reuse."""
        size, dtype = base.numel(), working_dtype(base)
        if dtype not in self._scratch or self._scratch[dtype].shape[1] < size:
            self._scratch[dtype] = torch.empty(3, max(size, _BLOCK), dtype=dtype, device="cpu")
        return Block(local, base, shared, drift, *self._scratch[dtype][:, :size].view(3, *base.shape))

    def weigh(self, block: Block, caution: Caution, *, first: bool, sparse: bool = False) -> tuple[Tensor, bool]:
        """Fills in ``block.change`` and moves the drift. Returns each row's weight, and whether all rows changed.

        A tensor's ``first`` block stands for all of it in its caution.
        """
        local, base, shared, drift, change, others, product = block
        _subtract(local, base, change)
        size = torch.mul(change, change, out=product).sum(1, keepdim=True)
        smallest, largest = map(float, torch.aminmax(size))
        odd = not largest < torch.inf
        if odd:  # Either a bad update, or an infinity that the parameter has always held.
            change.masked_fill_(local == base, 0)
            size = change.square().sum(1, keepdim=True)
            if not size.isfinite().all():
                raise NotFiniteError
        whole = smallest > 0
        if drift is None:
            return size.fill_(self._weight), whole
        _subtract(shared, base, others)
        if odd:
            others.nan_to_num_(0, 0, 0)
        if first:
            caution.observe(others, drift, self._others_steps, self._own_steps)
        # Workers can have rows to themselves only where each leaves some out, or a vector stands alone.
        dense = whole and len(size) > 1 and not sparse
        contested = None if dense else torch.abs(others, out=product).sum(1, keepdim=True).sign_()
        drift.add_(others.sub_(drift, alpha=self._others_steps), alpha=self._gain)
        along = torch.mul(change, others, out=product).sum(1, keepdim=True)
        if contested is not None:
            along.mul_(contested)
        return torch.addcdiv(_ONE, along, size.clamp_min_(_TINY), value=-caution.value).clamp_(-1, 3), whole


class Merger:
    """Merges one host tensor into its shared twin, in place and block by block. Both have the same dense layout."""

    def __init__(self, rule: Rule, local: Tensor, shared: Tensor) -> None:
        self._rule = rule
        self._shared = as_rows(shared)
        self._base = torch.empty_like(self._shared)
        self._drift = rule.new_drift(self._base)
        self.bind(local)

    def bind(self, local: Tensor) -> None:
        """Follows the local copy to other memory."""
        self._local = as_rows(local)
        self._blocks = list(self._split())

    def pull(self) -> None:
        self._base.copy_(self._shared)
        self._local.copy_(self._base)

    def merge(self, caution: Caution, *, as_correction: bool = False) -> None:
        """Leaves the shared values in the local tensor, or with ``as_correction`` what must be added to reach them."""
        for index, block in enumerate(self._blocks):
            weight, whole = self._rule.weigh(block, caution, first=index == 0)
            local, base, shared, _, change, _, _ = block
            if whole:
                shared.addcmul_(change, weight)
            else:  # Adding zero to a row would race with a worker that really changes it.
                rows = torch.abs(change, out=block.product).sum(1).nonzero().squeeze(1)
                shared.index_add_(0, rows, change.mul_(weight)[rows].to(shared.dtype))
            base.copy_(shared)
            if as_correction:
                torch.sub(base, local, out=local).nan_to_num_(0)
            else:
                local.copy_(base)

    def _split(self) -> Iterator[Block]:
        height = max(1, _BLOCK // self._local.shape[1])
        for start in range(0, len(self._local), height):
            rows = slice(start, start + height)
            drift = None if self._drift is None else self._drift[rows]
            yield self._rule.block(self._local[rows], self._base[rows], self._shared[rows], drift)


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
