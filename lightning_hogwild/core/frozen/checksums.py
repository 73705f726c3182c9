"""Finds out whether a tensor has changed, and where, without a copy of it.

The tensor's bits are seen as a matrix. A row's checksum is the upper half of the sum of its words, each multiplied by a
64-bit weight of its own. So two different rows have the same one about once in 2**32.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from lightning_hogwild.core.copies.samples import sampling_stride
from lightning_hogwild.core.memory.arena import TensorSpec

SMALL = 4096  # Elements. Up to this size, each one is a row.
LARGEST_CHUNK = 1 << 22  # Words at a time. Each takes 8 bytes of work memory.
_WIDTHS, _USUAL_WIDTH = range(16, 1 << 15), 1024
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Checksums:
    """The checksums of a tensor's rows and columns, and some samples of it. They lie on its device."""

    def __init__(self, tensor: Tensor, spec: TensorSpec, chunk: int) -> None:
        self._spec, self._chunk = spec, chunk
        self._rows, self._columns = _sum_rows(tensor, spec, chunk), _sum_columns(tensor, spec, chunk)
        self._samples = _sample(tensor, spec).clone()
        self.digest = _fold(self._rows)

    def still_match(self, tensor: Tensor) -> Tensor:
        return (_sum_rows(tensor, self._spec, self._chunk) == self._rows).all()

    def changed_elements(self, tensor: Tensor) -> Tensor:
        """A mask on the host of each element whose row and column have both changed. It is exact for a small tensor."""
        spec, width = self._spec, _width(self._spec)
        rows = _sum_rows(tensor, spec, self._chunk).cpu() != self._rows.cpu()
        columns = (_sum_columns(tensor, spec, self._chunk).cpu() != self._columns.cpu()).view(width, -1).any(1)
        return spec.within((rows.unsqueeze(1) & columns).flatten(), 0)

    def changed_samples(self, tensor: Tensor) -> Tensor:
        return (_sample(tensor, self._spec).cpu() != self._samples.cpu()).any(1)


def digest(tensor: Tensor) -> Tensor:
    """One number for all of a tensor's bits, on its device."""
    if tensor.is_quantized:
        raise ValueError(f"Hogwild can't share a tensor of type {tensor.dtype}. Keep its `int_repr()` and its scales.")
    return _fold(_sum_rows(tensor, TensorSpec.of(tensor), LARGEST_CHUNK))


def _fold(sums: Tensor) -> Tensor:
    while len(sums) > 1:
        sums = _sum_rows(sums, TensorSpec.of(sums), LARGEST_CHUNK, min(len(sums), _USUAL_WIDTH))
    return sums.sum()


def _sum_rows(tensor: Tensor, spec: TensorSpec, chunk: int, width: int | None = None) -> Tensor:
    parts = _matrix(tensor, spec, chunk, width or _width(spec))
    return _upper_half(torch.cat([(part * _weights(part.shape[1], part.device)).sum(1) for part in parts]))


def _sum_columns(tensor: Tensor, spec: TensorSpec, chunk: int) -> Tensor:
    parts = _matrix(tensor, spec, chunk, _width(spec))
    weights = _make_weights(sum(map(len, parts)), tensor.device).unsqueeze(1).split(list(map(len, parts)))
    total = torch.zeros(parts[0].shape[1], dtype=torch.int64, device=tensor.device)
    for part, own_weights in zip(parts, weights, strict=True):
        total += (part * own_weights).sum(0)
    return _upper_half(total)


def _matrix(tensor: Tensor, spec: TensorSpec, chunk: int, width: int) -> list[Tensor]:
    """Its rows, a chunk at a time. Zeros fill up the last one."""
    by_element = _words(tensor, spec)
    words, width = by_element.view(-1), width * by_element.shape[1]
    whole, rest = divmod(len(words), width)
    parts = list(words[: whole * width].view(whole, width).split(max(chunk // width, 1)))
    return parts + ([torch.nn.functional.pad(words[-rest:], (0, width - rest)).unsqueeze(0)] if rest else [])


def _sample(tensor: Tensor, spec: TensorSpec) -> Tensor:
    return _words(tensor, spec)[:: sampling_stride(spec)]


def _words(tensor: Tensor, spec: TensorSpec) -> Tensor:
    """The bits as integers, with a row for each element in the order of the memory."""
    word = min(spec.dtype.itemsize, 4)
    flat = tensor.data.permute(spec.memory_order).contiguous().as_strided((spec.numel,), (1,))
    return flat.view(_WORDS[word]).view(spec.numel, spec.dtype.itemsize // word)


def _width(spec: TensorSpec) -> int:
    """The tensor's own rows if they are of a handy length, since an edit often changes whole ones."""
    sizes = [spec.shape[dimension] for dimension in spec.memory_order]
    lengths = [math.prod(sizes[-count:]) for count in range(1, len(sizes))]
    handy = [length for length in lengths if length in _WIDTHS]
    # Of a convolution's, the longer rows are its filters, and take far less memory.
    return 1 if spec.numel <= SMALL else next((n for n in handy if n >= 64), handy[-1] if handy else _USUAL_WIDTH)


def _upper_half(sums: Tensor) -> Tensor:
    return (sums >> 32).int()


def _make_weights(count: int, device: torch.device) -> Tensor:
    """They look random, and are the same on all devices. The constants are those of SplitMix64."""
    weights = torch.arange(1, count + 1, device=device) * -0x61C8864680B583EB
    for factor in (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15):
        weights = (weights ^ (weights >> 31)) * factor
    return weights


_weights = lru_cache(32)(_make_weights)
