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
# A word takes 8 bytes of work memory, so a tensor is read in chunks. Their work memory is this share of the bytes to
# be read, within these limits in words.
_WORK_SHARE, _SMALLEST_CHUNK, _LARGEST_CHUNK = 1 / 64, 1 << 14, 1 << 22
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Summary(NamedTuple):
    """The shape, type and digest of each plain tensor in which a parameter or buffer keeps its values."""

    layout: list[tuple[tuple[int, ...], torch.dtype]]
    digests: list[int]


def summarise(tensors: Mapping[str, Tensor]) -> dict[str, Summary]:
    parts = {name: plain_parts(tensor) for name, tensor in tensors.items()}
    chunk = _chunk_for(sum(part.nbytes for own in parts.values() for part in own))
    # All are queued before one is read.
    digests = {name: [digest(part, chunk) for part in own] for name, own in parts.items()}
    layouts = {name: [(tuple(part.shape), part.dtype) for part in own] for name, own in parts.items()}
    return {name: Summary(layouts[name], list(map(int, digests[name]))) for name in parts}


def digest(tensor: Tensor, chunk: int | None = None) -> Tensor:
    """One number for all of a tensor's bits, on its device. It doesn't depend on ``chunk``."""
    if tensor.is_quantized:
        raise ValueError(f"Hogwild can't share a tensor of type {tensor.dtype}. Keep its `int_repr()` and its scales.")
    spec, chunk = TensorSpec.of(tensor), chunk or _chunk_for(tensor.nbytes)
    flat = tensor.data.permute(spec.memory_order).contiguous().as_strided((spec.numel,), (1,))
    sums = _sum_rows(flat.view(_WORDS[min(tensor.itemsize, 4)]), _width(spec) * max(tensor.itemsize // 4, 1), chunk)
    while len(sums) > 1:
        sums = _sum_rows(sums, min(len(sums), _ROW), chunk)
    return sums.sum()


def _chunk_for(size: int) -> int:
    return min(max(int(size * _WORK_SHARE) // 8, _SMALLEST_CHUNK), _LARGEST_CHUNK)


def _sum_rows(words: Tensor, width: int, chunk: int) -> Tensor:
    whole, rest = divmod(len(words), width)
    parts = list(words[: whole * width].view(whole, width).split(max(chunk // width, 1)))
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
