"""Compares tensors between workers by a number for all their bits, so that only those which differ need to be sent.

The bits are cut into rows. A row's checksum is the upper half of the sum of its words, each multiplied by a 64-bit
weight of its own. So two different rows have the same one about once in 2**32. The checksums are cut up in turn.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hogwild.core.copies.subclasses import plain_parts
from lightning_hogwild.core.memory.arena import TensorSpec

_ROW = 1024  # Words.
_CHUNKS, _SMALLEST_CHUNK = 16, 16  # A word takes 8 bytes of work memory, so a tensor is read in chunks of rows.
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Summary(NamedTuple):
    """The shape, type and digest of each plain tensor in which a parameter or buffer keeps its values."""

    layout: list[tuple[tuple[int, ...], torch.dtype]]
    digests: list[int]


def summarise(tensors: Mapping[str, Tensor]) -> dict[str, Summary]:
    parts = {name: plain_parts(tensor) for name, tensor in tensors.items()}
    digests = {name: list(map(digest, own)) for name, own in parts.items()}  # All are queued before one is read.
    layouts = {name: [(tuple(part.shape), part.dtype) for part in own] for name, own in parts.items()}
    return {name: Summary(layouts[name], list(map(int, digests[name]))) for name in parts}


def digest(tensor: Tensor) -> Tensor:
    """One number for all of a tensor's bits, on its device."""
    if tensor.is_quantized:
        raise ValueError(f"Hogwild can't share a tensor of type {tensor.dtype}. Keep its `int_repr()` and its scales.")
    spec = TensorSpec.of(tensor)
    flat = tensor.data.permute(spec.memory_order).contiguous().as_strided((spec.numel,), (1,))
    sums = _sum_rows(flat.view(_WORDS[min(tensor.itemsize, 4)]), _width(spec) * max(tensor.itemsize // 4, 1))
    while len(sums) > 1:
        sums = _sum_rows(sums, min(len(sums), _ROW))
    return sums.sum()


def _sum_rows(words: Tensor, width: int) -> Tensor:
    whole, rest = divmod(len(words), width)
    rows = max(whole // _CHUNKS, _SMALLEST_CHUNK * _ROW // width)
    parts = list(words[: whole * width].view(whole, width).split(max(rows, 1)))
    parts += [torch.nn.functional.pad(words[-rest:], (0, width - rest)).unsqueeze(0)] if rest else []
    return (torch.cat([(part * _weights(width, part.device)).sum(1) for part in parts]) >> 32).int()


def _width(spec: TensorSpec) -> int:
    """Elements in a row. Rescue checkpoints hold digests, so this choice must stay as it is."""
    sizes = [spec.shape[dimension] for dimension in spec.memory_order]
    lengths = [torch.Size(sizes[-count:]).numel() for count in range(1, len(sizes))]
    handy = [length for length in lengths if 16 <= length < 1 << 15]
    return 1 if spec.numel <= 4096 else next((n for n in handy if n >= 64), handy[-1] if handy else _ROW)


@lru_cache(32)
def _weights(count: int, device: torch.device) -> Tensor:
    """They look random, and are the same on all devices. The constants are those of SplitMix64."""
    weights = torch.arange(1, count + 1, device=device) * -0x61C8864680B583EB
    for factor in (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15):
        weights = (weights ^ (weights >> 31)) * factor
    return weights
