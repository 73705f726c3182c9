"""Moves a worker's tensors into one flat array that is laid out like the shared model, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor
from typing_extensions import override

from lightning_hogwild.core.copies.inventory import MoveDetector, TensorRef, raise_moved
from lightning_hogwild.core.memory.arena import Arena, TensorSpec, padded
from lightning_hogwild.core.merge.mixing import as_bits
from lightning_hogwild.core.merge.rule import BLOCK


class Flat:
    """A vector with room for some tensors. It is seen as blocks, and as those tensors."""

    def __init__(self, vector: Tensor, specs: Sequence[TensorSpec], starts: Sequence[int]) -> None:
        self.blocks = as_blocks(vector)
        self.views = [spec.within(vector, start) for spec, start in zip(specs, starts, strict=True)]


class Span:
    """Parameters that are neighbours in the shared model. They keep their own memory, and ``local`` is a snapshot."""

    def __init__(self, refs: Sequence[TensorRef], arena: Arena) -> None:
        self.refs, self.tensors = refs, [ref.tensor for ref in refs]
        self._specs = [arena.specs[ref.name] for ref in refs]
        self._starts = [arena.start(ref.name) - arena.start(refs[0].name) for ref in refs]
        self._vector = arena.span(refs[0].name, refs[-1].name)
        self.shared = as_blocks(self._vector)
        self.local, self.base = self.over(self._zeros()), self.over(self._zeros())
        self._detector: MoveDetector | None = None
        self._found: Sequence[int] = ()  # The tensors that are copied, and their memory.
        self._values: list[Tensor] = []

    def over(self, memory: Tensor) -> Flat:
        """Lays these tensors out over some other memory."""
        return Flat(memory.view(self._vector.dtype)[: len(self._vector)], self._specs, self._starts)

    def rows(self, index: int) -> slice:
        """One tensor's blocks."""
        start, spec = self._starts[index], self._specs[index]
        per_block = BLOCK // (1 + spec.dtype.is_complex)
        return slice(start // per_block, (start + padded(spec.numel)) // per_block)

    def locate(self) -> None:
        """Follows the tensors, which user code may have moved. Call it before each of the methods below."""
        if not (self._detector and self._detector.nothing_moved()):
            self._look_up()

    def read(self, into: Flat) -> None:
        if self._found:
            torch._foreach_copy_([into.views[index] for index in self._found], self._values)

    def write(self, source: Flat) -> None:
        if self._found:
            torch._foreach_copy_(self._values, [source.views[index] for index in self._found])

    def subtract_from(self, flat: Flat) -> None:
        torch._foreach_sub_(flat.views, self._values)

    def release(self) -> None:
        """Undoes whatever ties the tensors."""

    def _look_up(self) -> None:
        for ref, tensor, spec in zip(self.refs, self.tensors, self._specs, strict=True):
            if not ref.holds(tensor) or not spec.fits(tensor) or tensor.device != self.base.blocks.device:
                raise_moved(ref, tensor)
        self._found, self._values = range(len(self.refs)), [tensor.data for tensor in self.tensors]
        self._detector = MoveDetector(self.refs)

    def _zeros(self) -> Tensor:
        device = self.tensors[0].device
        if device.type == "cpu":
            return TensorSpec.of(self._vector).large().zero_()
        return torch.zeros(len(self._vector), dtype=self._vector.dtype, device=device)


class InPlaceSpan(Span):
    """Parameters on the CPU that are moved into ``local`` itself, which saves two copies in each exchange."""

    @override
    def release(self) -> None:
        for ref, tensor, view in zip(self.refs, self.tensors, self.local.views, strict=True):
            if ref.holds(tensor) and tensor.data_ptr() == view.data_ptr():
                ref.point_at(tensor.detach().clone())

    @override
    def _look_up(self) -> None:
        super()._look_up()
        pairs = zip(self.refs, self.local.views, strict=True)
        moved = [(ref, view) for ref, view in pairs if ref.tensor.data_ptr() != view.data_ptr()]
        for ref, _ in moved:
            if 0 <= ref.tensor.data_ptr() - self.local.blocks.data_ptr() < self.local.blocks.nbytes:
                ref.point_at(ref.tensor.data.clone())  # Swapped with a neighbour, which is about to be written there.
        for ref, view in moved:
            ref.point_at(_with_own_storage(view.copy_(ref.tensor.data)))
        self._found, self._values, self._detector = (), [], MoveDetector(self.refs)


class BufferSpan(Span):
    """Buffers and integer parameters. Modules rebind those, and a resized one stays private until the workers meet."""

    @override
    def over(self, memory: Tensor) -> Flat:
        flat = super().over(memory)
        flat.views = list(map(_copyable, flat.views))
        return flat

    @override
    def read(self, into: Flat) -> None:
        if len(self._found) < len(self.refs) and into is self.local:
            into.blocks.copy_(self.base.blocks)  # The missing ones count as unchanged.
        super().read(into)

    @override
    def _look_up(self) -> None:
        self._found = [i for i, ref in enumerate(self.refs) if self._specs[i].fits(ref.store.get(ref.key))]
        self._values = [_copyable(self.refs[index].tensor.data) for index in self._found]
        self._detector = MoveDetector(self.refs) if len(self._found) == len(self.refs) else None


def as_blocks(vector: Tensor) -> Tensor:
    return (torch.view_as_real(vector) if vector.is_complex() else vector).view(-1, BLOCK)


def _copyable(tensor: Tensor) -> Tensor:
    """CUDA's ``_foreach_copy_`` lacks kernels for some types, such as ``uint16``."""
    return tensor if tensor.is_complex() else as_bits(tensor)


def _with_own_storage(view: Tensor) -> Tensor:
    """The same memory. With a common storage, saving one parameter would write all its neighbours."""
    memory = view.as_strided((view.numel(),), (1,)).view(torch.uint8).numpy()
    return torch.frombuffer(memory, dtype=view.dtype).as_strided(view.shape, view.stride())
