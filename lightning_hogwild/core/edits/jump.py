"""A large edit on its way to the shared model."""

import torch
from torch import Tensor

from lightning_hogwild.core.copies.rows import RowCopy
from lightning_hogwild.core.edits.ledger import OUTLINE, Ledger
from lightning_hogwild.core.edits.tracked import Tracked
from lightning_hogwild.core.memory.arena import Arena
from lightning_hogwild.core.merge.mixing import as_bits, differs

LONGEST_HOLD = 32  # Steps for which a jump waits for the other workers.


class Jump:
    """Its tensors stay out of the exchange until it is written, so that nothing pulls this worker back.

    The first worker to write a jump is the last to make it, if the others could wait, and so has the newest weights.
    """

    def __init__(self, moments: range, deadline: int) -> None:
        """``deadline`` is the step after which this worker waits no longer."""
        self.moments, self.deadline = moments, deadline
        self._before: dict[Tracked, Tensor] = {}

    def add(self, tensor: Tracked) -> None:
        if tensor not in self._before:
            self._before[tensor] = tensor.base.to("cpu", copy=True)
        tensor.take_change()
        tensor.copy.is_held = True

    def write(self, arena: Arena, ledger: Ledger) -> bool:
        """Call it under the arena's lock. Returns whether this worker was the first to write each of the tensors."""
        first = [tensor for tensor in self._before if not ledger.find(tensor.ref.name, self.moments)]
        second = [tensor for tensor in self._before if tensor not in first]
        parts = {t: (before, t.base.cpu(), arena.shared(t.ref.name)) for t, before in self._before.items()}
        # A second worker may still write the elements that the first left alone, but a mask stays whole or stays out.
        clashes = any(not tensor.is_stepped and _clashes(*parts[tensor]) for tensor in second)
        if clashes:  # So do the weights that this worker's mask has pruned, and that the other's will prune.
            first = [tensor for tensor in first if not (tensor.is_trained and tensor.jumps > 1)]
        additions = [] if clashes else [tensor for tensor in second if not tensor.is_stepped]
        if first or additions:
            ledger.begin_write()  # First, so that a worker which sees part of the jump fetches the rest.
        for tensor in (*first, *(() if clashes else second)):
            before, after, shared = parts[tensor]
            if tensor in first and tensor.is_stepped:
                shared.copy_(_stepped(before, after, shared))
            else:
                changed = (
                    differs(after, before) if tensor in first else differs(after, before) & ~differs(shared, before)
                )
                as_bits(shared).copy_(torch.where(changed, as_bits(after), as_bits(shared)))
            if tensor in first or tensor in additions:
                ledger.record(tensor.ref.name, self.moments, _outline(after))
        is_outdated = any(t.is_stepped and self._is_another_start(t, *parts[t][:2], ledger) for t in second)
        for tensor in self._before:
            tensor.copy.is_held = False
            if isinstance(tensor.copy, RowCopy):
                tensor.copy.mark_all_rows()
            if is_outdated and tensor.is_stepped:  # The steps since were made for weights that nobody has.
                tensor.undo_change()
        return not second

    def _is_another_start(self, tensor: Tracked, before: Tensor, after: Tensor, ledger: Ledger) -> bool:
        """Whether the first worker's edit gave quite other values, as a random initialisation does."""
        own, theirs = _outline(after), ledger.outline(tensor.ref.name, self.moments)
        return bool((theirs - own).norm() > max(own.norm(), (own - _outline(before)).norm()) / 2)


def _stepped(before: Tensor, after: Tensor, shared: Tensor) -> Tensor:
    """The other workers' steps that this one hadn't seen are kept, but not in an element that was set to zero."""
    is_exact = (shared == before) | ((after == 0) & (before != 0))
    return torch.where(is_exact, after, shared + (after - before).nan_to_num_(0))


def _clashes(before: Tensor, after: Tensor, shared: Tensor) -> bool:
    return bool((differs(after, before) & differs(shared, before)).any())


def _outline(values: Tensor) -> Tensor:
    """A few of the elements."""
    indices = torch.arange(OUTLINE, device="cpu") * (values.numel() - 1) // (OUTLINE - 1)
    picked = as_bits(values).reshape(values.numel(), -1)[indices].view(values.dtype.to_real())
    return picked[:, 0].float().nan_to_num_(0, 0, 0)
