"""Compares tensors between workers by their digests, so that only those which differ need to be sent."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hogwild.core.copies.subclasses import has_lent_its_scales, plain_parts
from lightning_hogwild.core.frozen.checksums import digest
from lightning_hogwild.core.workers.team import Team


class Summary(NamedTuple):
    """The shape, type and digest of each plain tensor in which a parameter or buffer keeps its values."""

    layout: list[tuple[tuple[int, ...], torch.dtype]]
    digests: list[int]


def summarise(tensors: Mapping[str, Tensor]) -> dict[str, Summary]:
    parts = {name: plain_parts(tensor) for name, tensor in tensors.items()}
    digests = {name: list(map(digest, own)) for name, own in parts.items()}  # All are queued before one is read.
    layouts = {name: [(tuple(part.shape), part.dtype) for part in own] for name, own in parts.items()}
    return {name: Summary(layouts[name], list(map(int, digests[name]))) for name in parts}


def have_one_layout(name: str, found: Mapping[int, Summary | None], *, is_new: bool) -> bool:
    """A library may repack a weight, or move its scales, on its first use. Any other difference is an error."""
    first = found[0]
    for rank, own in found.items():
        if (
            own is None
            or first is None
            or (is_new and own.layout != first.layout and own.digests[0] != first.digests[0])
        ):
            raise ValueError(
                f"'{name}' differs between workers: {first and first.layout} on rank 0, {own and own.layout} on rank "
                f"{rank}. Build the same model in every worker."
            )
    return all(own and first and own.layout == first.layout for own in found.values())


def send(name: str, tensor: Tensor, source: int, team: Team) -> None:
    if has_lent_its_scales(tensor):
        raise ValueError(
            f"'{name}' differs between workers, and Hogwild can't send its scales after a forward pass. Load the same "
            "weights in every worker."
        )
    for part in plain_parts(tensor):
        team.broadcast(part, source)
