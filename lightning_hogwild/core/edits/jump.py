"""A large edit on its way to the shared model."""

import torch
from torch import Tensor

from lightning_hogwild.core.copies.rows import RowCopy
from lightning_hogwild.core.edits.ledger import Ledger
from lightning_hogwild.core.edits.tracked import Tracked
from lightning_hogwild.core.memory.arena import Arena
from lightning_hogwild.core.merge.mixing import as_bits, differs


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
        """Call it under the arena's lock. Returns whether the shared model has taken every tensor's jump."""
        is_whole, has_begun, is_outdated = True, False, False
        for tensor, before in self._before.items():
            name, tensor.copy.is_held = tensor.ref.name, False
            after, shared, is_stepped = tensor.base.cpu(), arena.shared(name), tensor.is_trained or tensor.is_table
            if ledger.find(name, self.moments):
                is_whole = False
                is_outdated |= is_stepped and _is_another_start(before, after, shared)
                values = _after_another(before, after, shared, is_stepped=is_stepped)
            else:
                values = (
                    _stepped(before, after, shared) if is_stepped else _where(differs(after, before), after, shared)
                )
            if values is not None:
                if not has_begun:
                    ledger.begin_write()  # First, so that a worker which sees part of the jump fetches the rest.
                has_begun = True
                ledger.record(name, self.moments)
                as_bits(shared).copy_(as_bits(values))
            if isinstance(tensor.copy, RowCopy):
                tensor.copy.mark_all_rows()
        for tensor in self._before if is_outdated else ():  # The steps since were made for weights that nobody has.
            if tensor.is_trained or tensor.is_table:
                tensor.undo_change()
        return is_whole


def _stepped(before: Tensor, after: Tensor, shared: Tensor) -> Tensor:
    """The other workers' steps that this one hadn't seen are kept, but not in an element that was set to zero."""
    is_exact = (shared == before) | ((after == 0) & (before != 0))
    return torch.where(is_exact, after, shared + (after - before).nan_to_num_(0))


def _after_another(before: Tensor, after: Tensor, shared: Tensor, *, is_stepped: bool) -> Tensor | None:
    """What a second worker may still write: elements that the first left alone. A mask stays whole, or stays out."""
    changed, taken = differs(after, before), differs(shared, before)
    free = changed & ~taken
    return _where(free, after, shared) if free.any() and (is_stepped or not (changed & taken).any()) else None


def _is_another_start(before: Tensor, after: Tensor, shared: Tensor) -> bool:
    """Whether the first worker's edit gave quite other values, as a random initialisation does."""
    size, jump, apart = (
        float(x.abs().float().nan_to_num(0, 0, 0).norm()) for x in (after, after - before, shared - after)
    )
    return size > 0 and apart > max(size, jump) / 2


def _where(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(condition, as_bits(chosen), as_bits(other))
