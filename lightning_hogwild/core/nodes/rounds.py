"""The arithmetic of one round between nodes. Every node computes the same result from the same sums.

The merge rule sees the nodes as its workers, row by row. With ``S`` the sum of their changes since the last round and
``Q`` the sum of those changes' squared lengths, ``<S, S> / Q`` nodes have made the same change: 1 if they changed
different elements, and all if they agree. That is the rule's ``n``, and the common model moves by ``k / n * S``.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hogwild.core.copies.rows import DirtyRows
from lightning_hogwild.core.merge.rule import factors, fixed_weight, longest_steps, working_dtype

Lock = Callable[[Tensor], AbstractContextManager[object]]
"""Keeps the workers from writing a shared tensor. A GPU's write-back would erase what the round adds."""

_CHUNK = 1 << 18  # Elements merged at a time.


class _Rows(NamedTuple):
    name: str
    shared: Tensor
    base: Tensor
    own: Tensor
    total: Tensor
    squares: Tensor
    dirty_rows: DirtyRows | None
    first_row: int


class ParameterRounds:
    """Keeps the model that all nodes have in common, and the message that they sum in a round."""

    def __init__(
        self,
        shared: Mapping[str, Tensor],
        dirty_rows: Mapping[str, DirtyRows | None],
        rule: str,
        nodes: int,
        extra: int,
        lock: Lock = nullcontext,
    ) -> None:
        self._weight, self._nodes, self._lock = fixed_weight(rule, nodes), nodes, lock
        tables = {name: _as_rows(tensor) for name, tensor in shared.items()}
        dtype = reduce(torch.promote_types, (working_dtype(t.dtype) for t in tables.values()), torch.float32)
        self.message = torch.zeros(extra + sum(t.numel() + len(t) for t in tables.values()), dtype=dtype, device="cpu")
        self.extra = self.message[:extra]  # Room for the caller's own numbers.
        self._blocks = list(self._split(tables, dirty_rows, self.message[extra:]))

    def reset(self, bases: Mapping[str, Tensor] | None = None) -> None:
        """Starts from these values, or from the shared model's. They are the same on all nodes."""
        for block in self._blocks:
            rows = slice(block.first_row, block.first_row + len(block.shared))
            block.base.copy_(_as_rows(bases[block.name])[rows] if bases else block.shared)

    def write(self) -> None:
        for block in self._blocks:
            block.own.copy_(block.shared).sub_(block.base).nan_to_num_(0, 0, 0)  # A constant infinity is no change.
            block.total.copy_(block.own)
            torch.linalg.vecdot(block.own, block.own, out=block.squares)

    def apply(self, steps: int, workers: int) -> None:
        """Moves the shared model by the summed message. What the workers did since :meth:`write` stays."""
        for block in self._blocks:
            move = block.total.mul_(self._weight or self._weigh(block, steps / workers))
            block.base.add_(move)
            correction = move.sub_(block.own)
            with self._lock(block.shared):
                block.shared.add_(correction)
            if block.dirty_rows:
                block.dirty_rows.mark_for_others(correction.any(1).nonzero().squeeze(1) + block.first_row)

    def make_exact(self) -> None:
        """Removes rounding errors, once no worker trains and the last change has been applied."""
        for block in self._blocks:
            block.shared.copy_(block.base)

    def _weigh(self, block: _Rows, steps: float) -> Tensor:
        squares = block.squares.unsqueeze(1)
        agreeing = torch.linalg.vecdot(block.total, block.total).unsqueeze(1).div_(squares)
        agreeing.nan_to_num_(1).clamp_(1, self._nodes)
        longest = longest_steps(block.base)
        length = (squares / agreeing).sqrt_().clamp_min_(torch.finfo(squares.dtype).tiny)
        return 1 - factors(length, longest, steps, agreeing).held_back

    @staticmethod
    def _split(
        tables: Mapping[str, Tensor], dirty_rows: Mapping[str, DirtyRows | None], room: Tensor
    ) -> Iterator[_Rows]:
        for name, table in tables.items():
            height = max(1, _CHUNK // table.shape[1])
            for index, shared in enumerate(table.split(height)):
                total, squares, room = room.tensor_split([shared.numel(), shared.numel() + len(shared)])
                base, own = room.new_zeros(2, *shared.shape)
                yield _Rows(
                    name, shared, base, own, total.view(shared.shape), squares, dirty_rows.get(name), index * height
                )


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
