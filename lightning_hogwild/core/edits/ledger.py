"""What one machine's workers know of each other's jumps."""

import sys

import numpy as np
import torch

from lightning_hogwild.core.memory.arena import Arena, TensorSpec
from lightning_hogwild.core.workers.node import Node

_KEPT = 16  # Writes of each tensor.
_FIRST, _LAST, _NUMBER = range(3)


class Ledger:
    """A **moment** is a number above 0 that rises as a worker trains, and is equal for all workers at the same step.

    Two jumps of a tensor are the same edit if their ranges of moments overlap. Hold the model's lock to use those.
    """

    def __init__(self, model: Arena, node: Node) -> None:
        shapes = {"writes": (len(model.specs), _KEPT, 3), "checked": (node.size,), "count": (1,)}
        specs = {name: TensorSpec.of(torch.empty(shape, dtype=torch.int64)) for name, shape in shapes.items()}
        arena, self._rank = Arena(specs, node.rank, node.gather), node.rank
        self._writes, self._checked, self._count = (arena.shared(name).numpy() for name in shapes)
        self._rows = dict(zip(model.specs, self._writes, strict=True))

    @property
    def count(self) -> int:
        """The jumps that have been written to the shared model."""
        return int(self._count[0])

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
        self._count += 1

    def record(self, name: str, moments: range) -> None:
        row = self._rows[name]
        row[1:], row[0] = row[:-1].copy(), (moments[0], moments[-1], self.count)

    def find(self, name: str, moments: range) -> int:
        """The number of the write that was this same edit, or 0. An edit from before all that are kept has had one."""
        row = self._rows[name]
        same = row[(row[:, _FIRST] <= moments[-1]) & (row[:, _LAST] >= moments[0])]
        return int(same[-1, _NUMBER] if len(same) else row[-1, _NUMBER] * (moments[-1] < row[:, _FIRST].min()))

    def written_after(self, number: int) -> set[str]:
        names = list(self._rows)
        return {names[index] for index in np.flatnonzero(self._writes[:, 0, _NUMBER] > number)}
