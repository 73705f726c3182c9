"""Finds NaN in aliased parameters, where no exchange stands between an update and the shared model."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lightning_hogwild.sharing.arena import Arena
from lightning_hogwild.sharing.ties import Alias

NAN_REMEDY = "Check the data and the loss, lower the learning rate, or clip gradients."

_SAMPLES = 16


class Probe:
    """A check cheap enough for every step: a few elements of each dense tensor, and the sparse gradients.

    A NaN from a backward pass fills whole rows and all earlier layers, so the sample nearly always holds one. Any
    other spreads within a step or two, or is found by the full scan at the next meeting point.
    """

    def __init__(self, arena: Arena, aliases: Sequence[Alias]) -> None:
        indices = defaultdict(list)
        for alias in aliases:
            if alias.place.sparse:
                continue
            size = alias.tensor.numel()
            spread = torch.linspace(0, size - 1, min(size, _SAMPLES), dtype=torch.float64, device="cpu").long()
            indices[alias.tensor.dtype].append(arena.start(alias.place.name) + spread)
        self._samples = [(arena.flat(dtype), torch.cat(parts)) for dtype, parts in indices.items()]
        self._sparse = [alias.tensor for alias in aliases if alias.place.sparse]

    def suspects_nan(self) -> bool:
        values = [flat.index_select(0, index) for flat, index in self._samples]
        gradients = [table.grad for table in self._sparse if table.grad is not None]
        values += [gradient._values() if gradient.is_sparse else gradient for gradient in gradients]
        return any(map(_may_hold_nan, values))


def first_with_nan(aliases: Iterable[Alias]) -> Alias | None:
    for alias in aliases:
        values = alias.tensor.detach()
        if _may_hold_nan(values) and values.isnan().any():
            return alias
    return None


def _may_hold_nan(values: Tensor) -> bool:
    total = values.sum().item()
    return total != total
