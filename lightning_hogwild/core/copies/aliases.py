"""Parameters that take no memory of their own, because they lie in a mapping of the shared model."""

from lightning_hogwild.core.copies.inventory import MoveDetector, TensorRef, raise_moved
from lightning_hogwild.core.memory.arena import Arena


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
                fits = ref.holds(tensor) and tensor.is_cpu and arena.specs[ref.name].fits(tensor)
                if not fits or (tensor.requires_grad and not may_train_moved):
                    raise_moved(ref, tensor)
                moved.append((ref, tensor.data.clone()))  # It may have been swapped with one that is written first.
        for ref, values in moved:
            ref.point_at(arena.window(ref.name).copy_(values))
        self._detector = MoveDetector(self.refs)
        return [ref for ref, _ in moved if ref.tensor.requires_grad]
