"""Collectives that bear with workers which have less to say, or nothing."""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_hogwild.sharing.team import Team

T = TypeVar("T")

_REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "avg": torch.mean, "max": torch.amax, "min": torch.amin}


class _Settled(NamedTuple):
    item: Any


class Collectives:
    """Every call is a gather of one note from each worker, so any two kinds of call can meet.

    A worker that has run out of batches is in :meth:`settle`, where it answers the others' calls with nothing.
    """

    def __init__(self, team: Team) -> None:
        self._team = team
        self.apart = False
        """Whether each worker is on its own, as in training steps. Nothing may wait for another worker then."""

    def settle(self, item: T) -> list[T]:
        """Every worker's ``item``, once all have come."""
        while True:
            notes = self._team.gather(_Settled(item))
            if all(isinstance(note, _Settled) for note in notes):
                return [note.item for note in notes]

    def is_regular(self, tensor: Tensor) -> bool:
        """Whether every worker brings a tensor like this one, so that a plain collective can follow."""
        form = (tensor.shape, tensor.dtype)
        return all(note == form for note in self._team.gather(form))

    def collect(self, tensor: Tensor) -> list[Tensor]:
        """The tensors of the workers that bring one, in rank order. Empty ones count only if all are empty."""
        notes = self._team.gather(tensor.detach().to("cpu", copy=True))
        parts = [note.to(tensor.device) for note in notes if isinstance(note, Tensor)]
        return [part for part in parts if part.numel()] or parts


def combine(parts: list[Tensor], operation: object) -> Tensor:
    name = str(getattr(operation, "name", operation or "sum")).lower()
    if name not in _REDUCTIONS:
        raise ValueError(f"Only some workers reduce a tensor by {operation!r}. Use sum, mean, max or min for that.")
    reduction: Any = _REDUCTIONS[name]
    result: Tensor = reduction(torch.stack(parts), 0)
    return result


def stack_or_join(parts: list[Tensor]) -> Tensor:
    """One row for each part. Parts of different lengths become one row, which flattens to the same."""
    if all(part.shape == parts[0].shape for part in parts):
        return torch.stack(parts)
    return torch.cat(parts).unsqueeze(0)
