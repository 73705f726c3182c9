"""Collectives for ranks that logged different keys, or ran different numbers of batches.

Each is one gather of an object from every rank, so any two of them can meet. A rank that has run out of batches waits
in :func:`gather_when_done`, where it answers the others' calls with nothing.
"""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_hogwild.core import Transport

T = TypeVar("T")

_REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "avg": torch.mean, "max": torch.amax, "min": torch.amin}
_REDUCTIONS["product"] = torch.prod


class _Done(NamedTuple):
    item: Any


def gather_when_done(team: Transport, item: T) -> list[T]:
    """Every rank's ``item``, once all have come to this call."""
    while True:
        answers = team.gather(_Done(item))
        if all(isinstance(answer, _Done) for answer in answers):
            return [answer.item for answer in answers]


def all_ranks_match(team: Transport, tensor: Tensor) -> bool:
    """Whether every rank brings a tensor of this shape and type, so that a plain collective can follow."""
    own = (tensor.shape, tensor.dtype)
    return all(answer == own for answer in team.gather(own))


def gather_tensors(team: Transport, tensor: Tensor) -> list[Tensor]:
    """The tensors of the ranks that bring one, in rank order. Empty ones count only if all are empty."""
    answers = team.gather(tensor.detach().to("cpu", copy=True))
    parts = [answer.to(tensor.device) for answer in answers if isinstance(answer, Tensor)]
    return [part for part in parts if part.numel()] or parts


def combine(parts: list[Tensor], operation: object) -> Tensor:
    name = str(getattr(operation, "name", operation or "sum")).lower()
    if name not in _REDUCTIONS:
        raise ValueError(
            f"Only some workers may be there to reduce by {operation!r}. Use sum, mean, product, max or min."
        )
    reduction: Any = _REDUCTIONS[name]
    result: Tensor = reduction(torch.stack(parts), 0)
    return result


def stack_or_join(parts: list[Tensor]) -> Tensor:
    """One row for each part. Parts of different lengths become one row, which flattens to the same."""
    if all(part.shape == parts[0].shape for part in parts):
        return torch.stack(parts)
    return torch.cat(parts).unsqueeze(0)
