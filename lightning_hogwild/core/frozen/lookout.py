"""Notices in each step whether a device's frozen parameters have changed, and reads nothing from the device."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from lightning_hogwild.core.copies.inventory import TensorRef
from lightning_hogwild.core.copies.samples import Samples
from lightning_hogwild.core.frozen.checksums import Checksums
from lightning_hogwild.core.memory.arena import Arena


class Lookout:
    """It compares samples, and the checksums of a tensor whose version counter or address has changed."""

    def __init__(
        self, refs: Sequence[TensorRef], checksums: Mapping[str, Checksums], arena: Arena, moment: int
    ) -> None:
        self._refs, self._tensors = refs, [ref.tensor for ref in refs]
        self._checksums, self._specs, self.device = checksums, arena.specs, refs[0].tensor.device
        self._samples, self._versions = Samples(refs, arena), self._read_versions()
        self._first = self._take()
        self.is_calm = torch.ones((), dtype=torch.bool, device=self.device)
        self.calm_until = torch.full((), moment, device=self.device)
        """The last moment at which no change was seen."""

    def look(self, moment: int) -> None:
        self.is_calm = self.is_calm & (self._first == self._take()).all()
        if (versions := self._read_versions()) != self._versions:
            for ref, tensor, now, before in zip(self._refs, self._tensors, versions, self._versions, strict=True):
                if now != before and self._specs[ref.name].fits(tensor) and tensor.device == self.device:
                    self.is_calm &= self._checksums[ref.name].still_match(tensor)
            self._versions = versions
        self.calm_until.masked_fill_(self.is_calm, moment)

    def _take(self) -> Tensor:
        return cast(Tensor, self._samples.take())

    def _read_versions(self) -> list[tuple[int, int]]:
        """With each tensor's address, which `p.data = ...` changes."""
        return [(0 if tensor.is_inference() else tensor._version, tensor.data_ptr()) for tensor in self._tensors]
