"""Frozen parameters on the CPU."""

import torch

from lightning_hogwild.core.copies.inventory import TensorRef, raise_moved
from lightning_hogwild.core.copies.samples import Samples
from lightning_hogwild.core.memory.arena import Arena
from lightning_hogwild.core.merge.mixing import as_bits


class MappedParameters:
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
        tensor, shared = self._tensors[ref.name], self._arena.shared(ref.name)
        if not (ref.holds(tensor) and tensor.is_cpu and self._arena.specs[ref.name].fits(tensor)):
            raise_moved(ref, tensor)
        return not torch.equal(as_bits(tensor.data), as_bits(shared))
