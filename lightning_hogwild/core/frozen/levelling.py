"""Makes tensors equal on all workers, and sends only those that differ."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_hogwild.core.copies.subclasses import plain_parts
from lightning_hogwild.core.frozen.checksums import digest
from lightning_hogwild.core.workers.team import Team


class Summary(NamedTuple):
    """Of the plain tensors in which one parameter or buffer keeps its values."""

    layout: list[tuple[tuple[int, ...], torch.dtype]]
    digests: list[int]


def summarise(tensors: Mapping[str, Tensor]) -> dict[str, Summary]:
    parts = {name: plain_parts(tensor) for name, tensor in tensors.items()}
    digests = {name: list(map(digest, own)) for name, own in parts.items()}  # Queued before the first is read.
    return {
        name: Summary([(tuple(p.shape), p.dtype) for p in parts[name]], [*map(int, digests[name])]) for name in parts
    }


def send(tensor: Tensor, source: int, team: Team) -> None:
    for part in plain_parts(tensor):
        team.broadcast(part, source)


def require_same_layout(summaries: Mapping[int, Mapping[str, Summary]]) -> None:
    for rank, own in summaries.items():
        for name in sorted(own.keys() | summaries[0].keys()):
            here, there = (one[name].layout if name in one else None for one in (own, summaries[0]))
            if here != there:
                raise ValueError(
                    f"'{name}' differs between workers: {there} on rank 0, {here} on rank {rank}. Build the same "
                    "model in every worker."
                )


def level_module(module: nn.Module, team: Team) -> None:
    """Gives all workers rank 0's parameters and buffers. All workers call it."""
    ignored: Sequence[str] = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    tensors = {
        name: tensor
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
        if name not in ignored and not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
    }
    require_same_layout(summaries := team.gather_by_rank(summarise(tensors)))
    for name, first in summaries[0].items():
        if any(own[name] != first for own in summaries.values()):
            send(tensors[name], 0, team)
