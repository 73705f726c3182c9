"""How far a worker may run ahead of the others.

A worker that is far ahead ends its shard early, and leaves a slow one to train alone on its own. If the shards differ
in kind, the model forgets the first one.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# With the labels split between a fast and a slow worker, these reach DDP's accuracy.
_SHARE_OF_THE_REST, _SHARE_BEFORE_SYNC, _STEPS_IF_END_UNKNOWN = 1 / 8, 1 / 4, 4


@dataclass
class LeadLimit:
    """The limit from one meeting point to the next. Positions count batches."""

    steps: float
    batches_per_step: int = 1
    end: float | None = None
    """The position of the meeting point, if the limit is to tighten as that nears. Infinite if unknown."""
    sync_at: float = math.inf
    """The position of the next synchronous step. With an ``end``, the limit tightens before that too."""

    def holding_back(self, rank: int, positions: Sequence[int], training: Iterable[int]) -> list[int]:
        """Those of ``training`` that must move before ``rank`` begins a batch. The furthest behind never waits."""
        allowed = self._steps_allowed(positions[rank]) * self.batches_per_step
        return [other for other in training if positions[rank] - positions[other] >= allowed]

    def _steps_allowed(self, position: int) -> float:
        if self.end is None:
            return self.steps
        left = (self.end - position) / self.batches_per_step
        before_end = _STEPS_IF_END_UNKNOWN if left == math.inf else left * _SHARE_OF_THE_REST
        before_sync = (self.sync_at - position) / self.batches_per_step * _SHARE_BEFORE_SYNC
        return max(1, int(min(self.steps, before_end, before_sync)))
