"""What one machine's workers know of each other's jumps."""

import sys
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_hogwild.core.memory.arena import Arena, TensorSpec
from lightning_hogwild.core.workers.node import Node

_KEPT = 16  # Writes of each tensor.
OUTLINE = 32  # Elements of the values that each of them wrote.
_FIRST, _LAST, _NUMBER = range(3)


class Write(NamedTuple):
    number: int
    outline: Tensor


class Ledger:
    """A **moment** is a number above 0 that rises from one meeting point to the next. It is equal for all workers
    at the same step.

    Two jumps of a tensor are the same edit if their ranges of moments overlap.
    """

    def __init__(self, model: Arena, node: Node) -> None:
        shapes = {"writes": (len(model.specs), _KEPT, 3), "checked": (node.size,), "count": (1,)}
        specs = {name: TensorSpec.of(torch.empty(shape, dtype=torch.int64)) for name, shape in shapes.items()}
        specs["outlines"] = TensorSpec.of(torch.empty(len(model.specs), _KEPT, OUTLINE, dtype=torch.float32))
        arena, self._rank = Arena(specs, node.rank, node.gather), node.rank
        self._writes = arena.shared("writes").numpy()
        self._checked, self._count = (arena.shared(name).numpy().data for name in ("checked", "count"))
        self._outlines, self._index = arena.shared("outlines"), {name: i for i, name in enumerate(model.specs)}

    @property
    def count(self) -> int:
        """The jumps that have been written to the shared model."""
        return self._count[0]

    def clear(self) -> None:
        """For a meeting point from which all workers go on at the same step."""
        if self._rank == 0:
            self._writes.fill(0)

    def set_checked(self, moment: int = sys.maxsize) -> None:
        """This worker has found all its jumps up to that moment. Without one, nobody is to wait for it."""
        self._checked[self._rank] = moment

    def is_anyone_within(self, moments: range) -> bool:
        return any(moment in moments for rank, moment in enumerate(self._checked.tolist()) if rank != self._rank)

    def begin_write(self) -> None:
        self._count[0] += 1

    def record(self, name: str, moments: range, outline: Tensor) -> None:
        """Call it under the model's lock."""
        index = self._index[name]
        slot = self._writes[index, :, _NUMBER].argmin()
        self._outlines[index, slot], write = outline, self._writes[index, slot]
        write[_NUMBER] = 0  # For a reader, who holds no lock.
        write[_FIRST], write[_LAST], write[_NUMBER] = moments[0], moments[-1], self.count

    def find(self, name: str, moments: range, *, after: int = sys.maxsize) -> Write | None:
        """The write of this same edit, or else any whose number is above ``after``.

        If the edit is older than all the writes that are kept, the oldest stands in for it.
        """
        index = self._index[name]
        first, last, number = self._writes[index].T
        is_same = (first <= moments[-1]) & (last >= moments[0]) | (moments[-1] < first.min()) & (first == first.min())
        slots = [*np.flatnonzero(is_same & (number > 0)), *np.flatnonzero(number > after)]
        return Write(int(number[slots[0]]), self._outlines[index, slots[0]]) if slots else None

    def written_after(self, number: int) -> set[str]:
        names = list(self._index)
        return {names[index] for index in np.flatnonzero(self._writes[:, :, _NUMBER].max(1) > number)}
