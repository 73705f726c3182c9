"""One tensor of a local copy, and what its earlier edits say about the next one."""

import torch
from torch import Tensor

from lightning_hogwild.core.copies.inventory import TensorRef
from lightning_hogwild.core.copies.local_copy import LocalCopy
from lightning_hogwild.core.copies.rows import RowCopy
from lightning_hogwild.core.copies.stepped import SteppedCopy
from lightning_hogwild.core.memory.arena import TensorSpec, padded
from lightning_hogwild.core.merge.mixing import differs
from lightning_hogwild.core.merge.rule import BLOCK, lengths, working_dtype

_STANDS_OUT = 4  # Times the usual change.
_FADING = 0.7  # What is left of the usual change after a step.
SOON = 4  # Steps.


class Tracked:
    """A trained tensor's first edit is a jump. From then on its edits are **measured**: they are added up exactly, for
    the exchange to average, and only one that stands out from the usual change is a jump.

    Any change to an untrained tensor or a sparse table is a jump, unless it comes soon after the last one. After
    two such repeats in a row, the tensor is no longer watched.
    """

    def __init__(self, ref: TensorRef, spec: TensorSpec, copy: LocalCopy | RowCopy, index: int) -> None:
        self.ref, self.spec, self.copy, self._index = ref, spec, copy, index
        self._stepped = copy if isinstance(copy, SteppedCopy) and copy.is_trained else None
        self.is_trained, self.is_table = self._stepped is not None, isinstance(copy, RowCopy)
        self.is_optimized, self.is_measured = self.is_trained or self.is_table, False
        self.jumps = 0
        self.is_follower = False  # Whether it is a target network or an EMA.
        self.is_overwritten = False  # Whether its optimizer keeps a copy, from which it takes edits back.
        self.repeats = 0  # How many of its last changes in a row came soon after another.
        self._last_jump = -SOON - 1

    @property
    def values(self) -> Tensor:
        return self.ref.tensor.data

    @property
    def base(self) -> Tensor:
        """The values from which the exchange counts this worker's change. A table's are on the host."""
        return self.copy.base_of(self._index).view(self.spec.dtype)

    @property
    def fits(self) -> bool:
        return self.spec.fits(self.ref.store.get(self.ref.key))

    @property
    def is_watched(self) -> bool:
        return self.repeats < 2 and not self.is_follower

    def count_jump(self, step: int) -> None:
        self.jumps += 1
        if self._stepped is None:
            self.repeats = self.repeats + 1 if step - self._last_jump <= SOON else 0
            self._last_jump = step
        elif not self.is_measured:
            dtype = self.spec.dtype
            width, real = 1 + dtype.is_complex, working_dtype(dtype.to_real())
            vector = self.values.new_zeros(padded(self.spec.numel) * width, dtype=real)
            self._blocks = self._stepped.edits[self._index] = vector.view(-1, BLOCK)
            self._edits = self.spec.within(torch.view_as_complex(vector.view(-1, 2)) if width == 2 else vector, 0)
            self._usual, self._last_size = vector.new_zeros(()), _longest_block(self.values - self.base)
            self.is_measured = True

    def add_values(self, sign: int) -> None:
        """With -1 before the user's code and 1 after it, this adds up the edits."""
        if self.fits:
            self._edits.add_(self.values, alpha=sign)

    def weigh_edits(self) -> tuple[Tensor, Tensor]:
        """Whether there are any edits to exchange, and whether they stand out."""
        assert self._stepped is not None
        size = lengths(self._blocks.nan_to_num_(0, 0, 0)).max()  # inf - inf is NaN, but no edit.
        usual = torch.maximum(self._usual * _FADING, self._stepped.longest_step(self._index))
        usual = torch.maximum(usual, torch.minimum(size, self._last_size))  # It is usual if it comes twice in a row.
        stands_out = size > _STANDS_OUT * usual
        self._usual, self._last_size = torch.where(stands_out, usual, torch.maximum(usual, size)), size
        if self.is_overwritten:
            self.forget_edits()
        return size > 0, stands_out

    def stands_out(self) -> Tensor:
        """Whether the whole change since the last exchange is more than steps could make. It takes a pass."""
        if self._stepped is None:
            return differs(self.values.to(self.base.device), self.base).any()
        return _longest_block(self.values - self.base) > _STANDS_OUT * self._stepped.longest_step(self._index)

    def is_finite(self) -> bool:
        """A frozen parameter may be given infinities, and a buffer anything."""
        if not self.ref.is_trainable or self.spec.dtype.itemsize == 1:
            return True
        values = self.values.to(self.base.device)
        is_bad = ~values.isfinite() & self.base.isfinite() if self.ref.tensor.requires_grad else values.isnan()
        return not is_bad.any()

    def rebase(self) -> None:
        """The exchange counts the change from here on."""
        self.copy.rebase(self._index)
        self.forget_edits()

    def undo_change(self) -> None:
        self.values.copy_(self.base)
        self.forget_edits()

    def forget_last_edit(self) -> None:
        """After a meeting point all workers must judge the next edit alike, however often each has flushed."""
        if self.is_measured:
            self._last_size = torch.zeros_like(self._last_size)

    def forget_edits(self) -> None:
        if self.is_measured:
            self._blocks.zero_()


def _longest_block(change: Tensor) -> Tensor:
    flat = change.abs().nan_to_num_(0, 0, 0).reshape(-1)
    return lengths(torch.nn.functional.pad(flat, (0, -len(flat) % BLOCK)).view(-1, BLOCK)).max()
