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

    Workers that are early wait for the others. So the last one to make a jump writes it, and has the newest weights.
    """

    def __init__(self, moments: range, deadline: int, fetched: int) -> None:
        """After the step ``deadline`` this worker waits no longer. It had ``fetched`` so many jumps before this one."""
        self.moments, self.deadline, self._fetched = moments, deadline, fetched
        self._before: dict[Tracked, Tensor] = {}

    def add(self, tensor: Tracked) -> None:
        if tensor not in self._before:
            self._before[tensor] = tensor.base.to("cpu", copy=True)
        tensor.rebase()
        tensor.copy.is_held = True

    def write(self, arena: Arena, ledger: Ledger) -> bool:
        """Call it under the arena's lock. Returns False if another worker has written any of the tensors before.

        That worker's edit counts as the same one if it is from the same step, or if this worker made its own without
        having seen it. Only elements that the other left alone are written then.
        """
        parts = {t: (before, t.base.cpu(), arena.shared(t.ref.name)) for t, before in self._before.items()}
        found = {tensor: ledger.find(tensor.ref.name, self.moments, after=self._fetched) for tensor in parts}
        written = {tensor: write for tensor, write in found.items() if write}
        whole, partial = [tensor for tensor in parts if tensor not in written], list(written)
        if any(not tensor.is_optimized and _overlaps(*parts[tensor]) for tensor in written):
            # Half of this worker's mask must not be written, nor the weights as that mask has pruned them.
            whole, partial = [tensor for tensor in whole if not (tensor.is_trained and tensor.jumps > 1)], []
        recorded = [*whole, *(tensor for tensor in partial if not tensor.is_optimized)]
        if recorded:
            ledger.begin_write()  # First, so that a worker which sees part of the jump fetches the rest.
        for tensor in (*whole, *partial):
            before, after, shared = parts[tensor]
            if tensor.is_optimized and tensor not in written:
                shared.copy_(_stepped(before, after, shared))
            else:
                changed = (
                    differs(after, before) & ~differs(shared, before) if tensor in written else differs(after, before)
                )
                as_bits(shared).copy_(torch.where(changed, as_bits(after), as_bits(shared)))
        is_outdated = any(
            t.is_optimized and _is_another_start(*parts[t][:2], write.outline) for t, write in written.items()
        )
        for tensor in recorded:
            ledger.record(tensor.ref.name, self.moments, outline(parts[tensor][1]))
        for tensor in parts:
            tensor.copy.is_held = False
            if isinstance(tensor.copy, RowCopy):
                tensor.copy.mark_all_rows()
            if is_outdated and tensor.is_optimized:  # The steps since were made for weights that nobody has.
                tensor.undo_change()
        return not written


def _is_another_start(before: Tensor, after: Tensor, theirs: Tensor) -> bool:
    """Whether the other worker's edit gave quite other values, as a random initialisation does."""
    own = outline(after)
    return bool((theirs - own).norm() > max(own.norm(), (own - outline(before)).norm()) / 2)


def _stepped(before: Tensor, after: Tensor, shared: Tensor) -> Tensor:
    """The other workers' steps that this one hadn't seen are kept, but not in an element that was set to zero."""
    is_exact = (shared == before) | ((after == 0) & (before != 0))
    return torch.where(is_exact, after, shared + (after - before).nan_to_num_(0))


def _overlaps(before: Tensor, after: Tensor, shared: Tensor) -> bool:
    return bool((differs(after, before) & differs(shared, before)).any())


def outline(values: Tensor) -> Tensor:
    """A few of the elements, as floats on the host."""
    indices = torch.arange(OUTLINE, device="cpu") * (values.numel() - 1) // (OUTLINE - 1)
    picked = as_bits(values).reshape(values.numel(), -1)[indices].cpu().view(values.dtype.to_real())
    return picked[:, 0].float().nan_to_num_(0, 0, 0)
