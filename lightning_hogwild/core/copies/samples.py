"""Looks at a few elements of many tensors in one call, which is enough to see most changes."""

import math
from collections.abc import Sequence
from itertools import accumulate, compress, groupby

import numpy as np
import torch
from torch import Tensor

from lightning_hogwild.core.copies.inventory import MoveDetector, TensorRef
from lightning_hogwild.core.memory.arena import Arena, TensorSpec
from lightning_hogwild.core.merge.mixing import as_bits

MOST_SAMPLES = 1024  # For each tensor. A smaller one is sampled whole.

Taken = Tensor | list[bytes]


class Samples:
    """The bits of evenly spaced elements of some tensors on one device. They stay on that device."""

    def __init__(self, refs: Sequence[TensorRef], arena: Arena) -> None:
        self._refs, self._specs = refs, [arena.specs[ref.name] for ref in refs]
        self._device = refs[0].tensor.device if refs else torch.device("cpu")
        self._strides = list(map(sampling_stride, self._specs))
        # `torch.cat` is quick only for tensors of one type, so the samples are in the order of their width.
        self._order = sorted(range(len(refs)), key=lambda index: _width(self._specs[index]))
        self.sizes = [-(-_length(spec) // stride) for spec, stride in zip(self._specs, self._strides, strict=True)]
        ends = dict(zip(self._order, accumulate(self.sizes[index] for index in self._order), strict=True))
        bounds = [(ends[index] - size, ends[index]) for index, size in enumerate(self.sizes)]
        self._starts, self._ends = torch.tensor(bounds, dtype=torch.int64, device=self._device).view(-1, 2).t().clone()
        self._detector: MoveDetector | None = None

    def take(self) -> Taken:
        """On the host they are bytes, since one call of torch with cold caches would cost more than all the copying."""
        self._locate()
        if self._arrays is not None:
            return [array.tobytes() for array in self._arrays]
        parts = [torch.cat(views) for views in self._views]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def change(self, before: Taken, now: Taken) -> Tensor | None:
        """Integers that are 0 where a sample is the same. On the host it returns None if all are the same."""
        if isinstance(before, Tensor) and isinstance(now, Tensor):
            return now - before
        return None if now == before else self._decode(now) - self._decode(before)

    def changed(self, before: Taken, now: Taken) -> list[TensorRef]:
        """Unlike the other methods, this one reads from the device."""
        if (change := self.change(before, now)) is None:
            return []
        return list(compress(self._refs, self.count(change != 0).tolist()))

    def count(self, marked: Tensor) -> Tensor:
        """How many of each tensor's samples are marked."""
        totals = torch.nn.functional.pad(marked.cumsum(0), (1, 0))
        return totals.index_select(0, self._ends) - totals.index_select(0, self._starts)

    def checksum(self, index: int) -> Tensor:
        """Of all the tensor's bits. It takes a pass over them."""
        self._locate()
        bits = self._bits[index]
        return bits.sum(dtype=bits.dtype).long()

    def _locate(self) -> None:
        """Follows the tensors, which user code may have moved."""
        if self._detector and self._detector.nothing_moved():
            return
        self._bits = [self._flatten(ref, spec) for ref, spec in zip(self._refs, self._specs, strict=True)]
        views = [self._bits[index][:: self._strides[index]] for index in self._order]
        self._views = [list(group) for _, group in groupby(views, lambda view: view.dtype)]
        self._arrays = [view.numpy() for view in views] if self._device.type == "cpu" else None
        found = [ref.store.get(ref.key) for ref in self._refs]
        are_views = all(t is not None and t.data_ptr() == b.data_ptr() for t, b in zip(found, self._bits, strict=True))
        self._detector = MoveDetector(self._refs) if are_views else None

    def _decode(self, taken: Taken) -> Tensor:
        pairs = zip(taken, self._arrays or (), strict=True)
        return torch.from_numpy(np.concatenate([np.frombuffer(part, array.dtype) for part, array in pairs]))

    def _flatten(self, ref: TensorRef, spec: TensorSpec) -> Tensor:
        """In the shared model's order. A buffer that has been resized or removed reads as zeros."""
        tensor = ref.store.get(ref.key)
        if tensor is None or not spec.fits(tensor) or tensor.device != self._device:
            tensor = torch.zeros(spec.shape, dtype=spec.dtype, device=self._device)
        return as_bits(tensor.data.permute(spec.memory_order)).reshape(-1)


def _width(spec: TensorSpec) -> int:
    return spec.dtype.itemsize // (1 + spec.dtype.is_complex)


def _length(spec: TensorSpec) -> int:
    return spec.numel * (1 + spec.dtype.is_complex)


def sampling_stride(spec: TensorSpec) -> int:
    """A stride that shares no factor with the shape, so that the samples don't all lie in a few columns."""
    length = _length(spec)
    stride = -(-length // MOST_SAMPLES)
    while math.gcd(stride, length) > 1:
        stride += 1
    return stride
