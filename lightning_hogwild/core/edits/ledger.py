"""What one machine's workers know of each other's jumps."""

import sys

import numpy as np
import torch
from torch import Tensor

from lightning_hogwild.core.memory.arena import Arena, TensorSpec
from lightning_hogwild.core.workers.node import Node

_KEPT = 16  # Writes of each tensor.
OUTLINE = 32  # Elements of the values that each of them wrote.
_FIRST, _LAST, _NUMBER = range(3)


class Ledger:
    """A **moment** is a number above 0 that rises as a worker trains, and is equal for all workers at the same step.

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

    def find(self, name: str, moments: range) -> int:
        """The number of the write that was this same edit, or 0."""
        slot = self._slot(name, moments)
        return 0 if slot is None else int(self._writes[self._index[name], slot, _NUMBER])

    def outline(self, name: str, moments: range) -> Tensor:
        """Of the write that :meth:`find` finds."""
        return self._outlines[self._index[name], self._slot(name, moments)]

    def written_after(self, number: int) -> set[str]:
        names = list(self._index)
        return {names[index] for index in np.flatnonzero(self._writes[:, :, _NUMBER].max(1) > number)}

    def _slot(self, name: str, moments: range) -> int | None:
        """An edit from before all the writes that are kept is taken to have had one."""
        first, last, _ = self._writes[self._index[name]].T
        if moments[-1] < first.min():
            return int(first.argmin())
        return next(iter(np.flatnonzero((first <= moments[-1]) & (last >= moments[0])).tolist()), None)
