"""Parameters that take no memory of their own, because they lie in a mapping of the shared model."""

import torch
from torch import Tensor

from lightning_hogwild.core.copies.inventory import MoveDetector, TensorRef, raise_moved
from lightning_hogwild.core.copies.samples import Samples
from lightning_hogwild.core.memory.arena import Arena
from lightning_hogwild.core.merge.mixing import as_bits


class Aliases:
    """The optimizer writes these in the shared model itself, and the other workers read that at once."""

    def __init__(self, refs: list[TensorRef], arena: Arena) -> None:
        for ref in refs:
            ref.point_at(arena.window(ref.name))
        self._arena, self.refs, self._tensors = arena, refs, [ref.tensor for ref in refs]
        self._detector = MoveDetector(refs)

    def write_back(self, *, may_train_moved: bool) -> list[TensorRef]:
        """After ``p.data = ...``, writes the new values to the shared model. Returns those that are being trained."""
        if self._detector.nothing_moved():
            return []
        arena, moved = self._arena, []
        for ref, tensor in zip(self.refs, self._tensors, strict=True):
            if not ref.holds(tensor) or tensor.data_ptr() != arena.addresses(ref.name)[0]:
                _require_fit(ref, tensor, arena, is_allowed=may_train_moved or not tensor.requires_grad)
                moved.append((ref, tensor.data.clone()))  # It may have been swapped with one that is written first.
        for ref, values in moved:
            ref.point_at(arena.window(ref.name).copy_(values))
        self._detector = MoveDetector(self.refs)
        return [ref for ref, _ in moved if ref.tensor.requires_grad]


class FrozenParameters:
    """These are mapped copy-on-write, so they exist once for all workers, and a worker's write stays its own."""

    def __init__(self, refs: list[TensorRef], arena: Arena) -> None:
        self._arena, self.refs, self._samples = arena, refs, Samples(refs, arena)
        self._tensors, self._last = {ref.name: ref.tensor for ref in refs}, self._samples.take()

    def suspects(self) -> list[TensorRef]:
        """Those that have been unfrozen, or whose samples have changed since the last call."""
        last, self._last = self._last, self._samples.take()
        changed = {ref.name for ref in self._samples.changed(last, self._last)}
        return [ref for ref in self.refs if ref.name in changed or self._tensors[ref.name].requires_grad]

    def is_written(self, ref: TensorRef) -> bool:
        """A change that another worker has merged shows here too, and doesn't count."""
        _require_fit(ref, self._tensors[ref.name], self._arena)
        return not torch.equal(as_bits(ref.tensor.data), as_bits(self._arena.shared(ref.name)))


def _require_fit(ref: TensorRef, tensor: Tensor, arena: Arena, *, is_allowed: bool = True) -> None:
    if not (is_allowed and ref.holds(tensor) and tensor.is_cpu and arena.specs[ref.name].fits(tensor)):
        raise_moved(ref, tensor)
