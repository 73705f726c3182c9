"""How an optimizer's steps enter the shared model. These functions keep no state, and read nothing from a device.

Tensors here are matrices with a row for each block: 256 neighbouring elements of a dense tensor, or a row of a table.
Take a block with weights ``x``, which a worker has changed by ``d`` in ``p`` steps, while all workers together took
``n * p``. ``sum`` adds ``d`` to the shared model, and ``mean`` adds ``d / workers``. ``auto`` does this::

    k = clamp(0.02 * (|x| + 0.01 * sqrt(elements)) / (sqrt(p) * |d|), 1, n)
    shared += k / n * d
    local = shared + (k - 1) / 2 * d

So the workers are averaged, and each lengthens its step ``k`` times. Small steps get ``k = n`` and add up, which is one
device's progress. Large steps would overshoot if they did, so they are lengthened only to 2% of the weights. The last
line puts the worker ahead, by the half round of the others' steps that is always under way. With overlap it sees the
shared model a round later, when it has made a new change ``d``, so ``local = shared + d + 3 / 2 * (k - 1) * d``.

All this is for **contested** elements, which others have changed too. The rest arrive whole, and nobody goes ahead.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor

RULES = ("auto", "mean", "sum")
BLOCK = 256

_LONGEST_STEP = 0.02  # As a share of the weights.
_SMALLEST_WEIGHT = 0.01  # Without it, a tensor that starts at zero would be slow to leave it.


class Steps(NamedTuple):
    """The optimizer steps that one exchange covers."""

    own: int
    others: float
    weight: float | None = None  # A fixed share for this exchange, in place of ``auto``.

    def after(self, unsent: "Steps") -> "Steps":
        """With the steps of an earlier exchange that found a lock busy."""
        return Steps(self.own + unsent.own, self.others + unsent.others, self.weight)

    @property
    def effective_workers(self) -> float:
        """``n``. It is above the number of workers for a slow worker, and 1 for one that trains alone."""
        return 1 + self.others / max(self.own, 1)


class Factors(NamedTuple):
    """Columns, with a number for each block."""

    held_back: Tensor  # `1 - k / n`
    extra: Tensor  # `k - 1`

    def ahead(self, *, late: bool) -> Tensor:
        """How many times its change a worker adds to its copy, for the others' steps that it can't see yet."""
        return self.extra * (1.5 if late else 0.5)


def fixed_weight(rule: str, workers: int) -> float | None:
    """The share of every change that the rule takes, or None if that is for :func:`factors` to say."""
    return {"auto": None, "mean": 1 / workers, "sum": 1.0}[rule]


def longest_steps(weights: Tensor) -> Tensor:
    """A column for :func:`factors`. It changes slowly, so it can serve for several exchanges."""
    size = lengths(weights).nan_to_num_(0, 0, 0)  # A mask may hold infinities.
    return size.add_(_SMALLEST_WEIGHT * weights.shape[1] ** 0.5).mul_(_LONGEST_STEP)


def factors(length: Tensor, longest: Tensor, steps: float, workers: Tensor | float) -> Factors:
    """``length`` is ``|d|`` for each block, ``steps`` is ``p``, and ``workers`` is ``n``."""
    k = torch.div(longest, length).div_(max(steps, 1) ** 0.5).clamp_min_(1).clamp_max_(workers)
    return Factors(1 - k / workers, k.sub_(1))


def shares(contested: Tensor, held_back: Tensor, out: Tensor | None = None) -> Tensor:
    """The share of each element's change that the shared model takes. ``contested`` is 1 where others changed it."""
    ones = held_back.new_ones(contested.shape[1])  # With a scalar beside the column, the CPU is nine times slower.
    return torch.addcmul(ones, contested, held_back, value=-1, out=out)


def lengths(blocks: Tensor) -> Tensor:
    return cast(Tensor, torch.linalg.vector_norm(blocks, dim=1, keepdim=True, dtype=working_dtype(blocks.dtype)))


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32
