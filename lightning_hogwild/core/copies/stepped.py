"""Local copies whose changes are an optimizer's steps, and so go through the merge rule.

The span's ``base`` holds the tensors' values as the last exchange left them, so their change is what differs from it.
During an exchange ``local`` holds that change.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from typing_extensions import override

from lightning_hogwild.core.copies.local_copy import Fragment, LocalCopy
from lightning_hogwild.core.copies.spans import Span
from lightning_hogwild.core.merge import rule

_EXCHANGES_PER_MEASURING = 8  # Of the weights' size, which takes a pass over them.


class SteppedCopy(LocalCopy):
    def __init__(self, span: Span, fragments: Sequence[Fragment], weight: float | None, *, is_frozen: bool) -> None:
        """``weight`` is the rule's fixed one, or None for ``auto``."""
        super().__init__(span, fragments, is_frozen=is_frozen)
        self._weight, self._exchanges = weight, 0

    @override
    def pull(self) -> None:
        super().pull()
        self._exchanges = 0

    def _weigh(self, change: Tensor, values: Tensor, steps: rule.Steps, *, late: bool) -> Tensor:
        """Works out the rule's factors for each block, and returns the amount of the change."""
        self._final, length = steps.final, rule.lengths(self._without_infinity(change, values))
        if self._weight is None:
            if self._exchanges % _EXCHANGES_PER_MEASURING == 0:
                self._longest = rule.longest_steps(values)
            self._exchanges += 1
            factors = rule.factors(length, self._longest, steps.own, steps.workers)
            self._held_back, self._ahead = factors.held_back, factors.ahead(late=late)
            if steps.final:
                self._ahead.zero_()
        return length.sum()


class PromptCopy(SteppedCopy):
    """Without overlap: the tensors stand still until the exchange has ended.

    ``base`` includes the way that the worker is ahead. So an element that others have changed goes on counting as
    contested for as long as this worker is ahead in it.
    """

    @override
    def begin(self, steps: rule.Steps) -> Tensor:
        change, base, _ = self.arrays()
        return self._weigh(change.sub_(base), base, steps, late=False)

    @override
    def prepare(self, fragment: Fragment, shared: Tensor) -> None:
        if self._weight is None:  # `work` gets the contested part of the change.
            span, rows = self.span, fragment.rows
            torch.ne(shared, span.base.blocks[rows], out=fragment.work).mul_(span.local.blocks[rows])

    @override
    def merge(self, fragment: Fragment, shared: Tensor) -> Tensor:
        change = self.span.local.blocks[fragment.rows]
        if self._weight is not None:
            return shared.add_(change, alpha=self._weight)
        return shared.add_(change.addcmul_(fragment.work, self._held_back[fragment.rows], value=-1))

    @override
    def receive(self, fragment: Fragment, merged: Tensor) -> None:
        base = self.span.base.blocks[fragment.rows]
        if self._weight is None:
            torch.addcmul(merged, fragment.work, self._ahead[fragment.rows], out=base)
        else:
            base.copy_(merged)
        self.span.local.blocks[fragment.rows].copy_(base)

    @override
    def skip_busy(self, fragment: Fragment) -> None:
        self.span.local.blocks[fragment.rows].add_(self.span.base.blocks[fragment.rows])

    @override
    def correct(self) -> None:
        self.span.write(self.span.local)


class LateCopy(SteppedCopy):
    """With overlap: the tensors train on, and get each exchange's result when the next one begins.

    The merge overwrites the change in ``local`` with the new shared values, which wait there. So two arrays do::

        begin:   change = tensors - base;  tensors = base = last shared values + stretch * change
        merge:   contested = shared + stretch * change != base;  shared += weights * change

    ``local`` holds the change negated, since torch can subtract a list of tensors from a flat array only in place.
    """

    def __init__(self, span: Span, fragments: Sequence[Fragment], weight: float | None, *, is_frozen: bool) -> None:
        super().__init__(span, fragments, weight, is_frozen=is_frozen)
        blocks = span.base.blocks
        self._stretch = blocks.new_ones(len(blocks), 1, dtype=rule.working_dtype(blocks.dtype))
        # Whether others changed any of a block's elements last time. If not, the worker doesn't go ahead in it.
        self._is_contested = fragments[0].marks.new_zeros(len(blocks), 1)

    @override
    def begin(self, steps: rule.Steps) -> Tensor:
        span = self.span
        span.locate()
        span.subtract_from(span.base)
        span.local, span.base = span.base, span.local
        negated, values = span.local.blocks, span.base.blocks
        amount = self._weigh(negated, values, steps, late=True)
        if self._weight is None:
            self._stretch = self._ahead.mul_(self._is_contested).add_(1)
        values.addcmul_(negated, self._stretch, value=-1)
        span.write(span.base)
        return amount

    @override
    def prepare(self, fragment: Fragment, shared: Tensor) -> None:
        if self._weight is None:
            rows, work = fragment.rows, fragment.work
            # The very sum that made `base`, so the two are equal to the bit where `shared` is what it was.
            torch.addcmul(shared, self.span.local.blocks[rows], self._stretch[rows], value=-1, out=work)
            torch.ne(work, self.span.base.blocks[rows], out=fragment.marks)
            torch.amax(fragment.marks, 1, keepdim=True, out=self._is_contested[rows])

    @override
    def merge(self, fragment: Fragment, shared: Tensor) -> Tensor:
        negated, marks = self.span.local.blocks[fragment.rows], fragment.marks
        if self._weight is not None:
            return torch.sub(shared, negated, alpha=self._weight, out=negated)
        # Half precision spares a device one pass.
        room = marks if marks.is_cpu else fragment.work.view(torch.float16)[:, : rule.BLOCK]
        weights = rule.weights(marks, self._held_back[fragment.rows], out=room)
        return torch.addcmul(shared, negated, weights, value=-1, out=negated)

    @override
    def receive(self, fragment: Fragment, merged: Tensor) -> None:
        """They are in ``local`` already."""

    @override
    def skip_busy(self, fragment: Fragment) -> None:
        negated, base = self.span.local.blocks[fragment.rows], self.span.base.blocks[fragment.rows]
        last_shared = torch.addcmul(base, negated, self._stretch[fragment.rows], out=fragment.work)
        base.add_(negated)
        negated.copy_(last_shared)

    @override
    def correct(self) -> None:
        if self._final:
            self.span.base.blocks.copy_(self.span.local.blocks)
            self.span.write(self.span.base)
