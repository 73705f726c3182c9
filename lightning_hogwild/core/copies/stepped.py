"""Local copies whose changes are an optimizer's steps, and so go through the merge rule.

The span's ``base`` holds the tensors' values as the last exchange left them, so their change is what differs from it.
The part of it that is known to be small edits is left out of the rule, and averaged over the workers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from lightning_hogwild.core.copies.local_copy import Fragment, LocalCopy
from lightning_hogwild.core.copies.spans import Span
from lightning_hogwild.core.merge import rule

_EXCHANGES_PER_SURVEY = 8  # What changes slowly, and takes a pass over the weights, is found out only this often.
_EXCHANGES_PER_RESET = 16


class Merging(NamedTuple):
    weight: float | None  # The rule's fixed one, or None for `auto`.
    workers: int
    is_trained: bool  # A fixed rule also serves parameters that no optimizer steps.


class SteppedCopy(LocalCopy):
    def __init__(self, span: Span, fragments: Sequence[Fragment], merging: Merging, *, is_frozen: bool) -> None:
        super().__init__(span, fragments, is_frozen=is_frozen)
        self._weight, self._workers, self.is_trained = merging
        self._exchanges = 0  # Since the last pull.
        self._lengths: Tensor | None = None  # Of the last steps' change.
        self._is_edited: Tensor | None = None  # For each block, in the exchange that is under way.
        self.edits: dict[int, Tensor] = {}
        """By the index of a tensor, the blocks in which someone adds up its edits. An exchange clears them."""

    def longest_step(self, index: int) -> Tensor:
        """The most that the steps of one exchange have lately changed a block of this tensor."""
        lengths = self._lengths
        return self.span.base.blocks.new_zeros(()) if lengths is None else lengths[self.span.rows(index)].max()

    @override
    def pull(self) -> None:
        super().pull()
        self._exchanges = 0

    @property
    def _is_survey(self) -> bool:
        return self._exchanges < _EXCHANGES_PER_SURVEY or self._exchanges % _EXCHANGES_PER_SURVEY == 0

    def _with_edited(self, contested: Tensor, rows: slice) -> Tensor:
        return contested if self._is_edited is None else contested.masked_fill_(self._is_edited[rows], 1)

    def _measure(self, change: Tensor, sign: int, values: Tensor, steps: rule.Steps, calm: Tensor | None) -> Tensor:
        """Counts an exchange, and works out the rule's factors for each block. Returns the amount of the change.

        It scales the edits within ``change``, which holds the change times ``sign``, so that their mean arrives.
        For that, all elements of an edited block count as contested.
        """
        self._exchanges += 1
        edits = [(self.span.rows(i), blocks if calm is None else blocks.mul_(calm)) for i, blocks in self.edits.items()]
        for rows, blocks in edits:
            change[rows].sub_(blocks, alpha=sign)
        length = rule.lengths(self._without_infinity(change, values))
        if steps.own:  # A jump's length is no step's.
            last = 0 if self._lengths is None else self._lengths
            self._lengths = length if calm is None else torch.where(calm > 0, length, last)
        if self._weight is None:
            if self._is_survey:
                self._longest = rule.longest_steps(values)
            self._factors = rule.factors(length, self._longest, steps.own, steps.effective_workers)
        self._is_edited = is_edited = torch.zeros_like(length, dtype=torch.bool) if edits else None
        for rows, blocks in edits:
            assert is_edited is not None
            torch.gt(rule.lengths(blocks), 0, out=is_edited[rows])
            share = 1 - self._factors.held_back[rows] if self._weight is None else self._weight
            change[rows].add_(blocks.div_(share * self._workers), alpha=sign)
            blocks.zero_()
        return length.sum()


class PromptCopy(SteppedCopy):
    """Without overlap: the tensors stand still during an exchange, and ``local`` holds their change meanwhile.

    An element is contested if the shared model differs from ``base``. It also does where this worker went ahead, even
    if the others have left that element alone since. So now and then the worker doesn't go ahead, which clears those.
    """

    @override
    def begin(self, steps: rule.Steps, calm: Tensor | None = None) -> Tensor:
        base = self.span.base.blocks
        amount = self._measure(self._take_snapshot().sub_(base), 1, base, steps, calm)
        goes_ahead = self._weight is None and not steps.final and self._exchanges % _EXCHANGES_PER_RESET
        self._ahead = self._factors.ahead(late=False) if goes_ahead else None
        return amount

    @override
    def prepare(self, fragment: Fragment, shared: Tensor) -> None:
        if self._weight is None:  # `work` gets the contested part of the change.
            span, rows = self.span, fragment.rows
            contested = torch.ne(shared, span.base.blocks[rows], out=fragment.work)
            self._with_edited(contested, rows).mul_(span.local.blocks[rows])

    @override
    def merge(self, fragment: Fragment, shared: Tensor) -> Tensor:
        change = self.span.local.blocks[fragment.rows]
        if self._weight is not None:
            return shared.add_(change, alpha=self._weight)
        return shared.add_(change.addcmul_(fragment.work, self._factors.held_back[fragment.rows], value=-1))

    @override
    def receive(self, fragment: Fragment, merged: Tensor) -> None:
        base = self.span.base.blocks[fragment.rows]
        if self._ahead is not None:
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

    Two arrays are enough, because they swap their roles::

        begin:   change = tensors - base                              # in base's array, which becomes local
                 tensors = base = last shared values + stretch * change
        merge:   contested = shared + stretch * change != base
                 shared = local = shared + shares * change            # waits there for the next begin

    ``local`` holds the change negated, since torch can subtract a list of tensors from a flat array only in place.
    ``stretch`` is 1 plus the way that the worker goes ahead. It is one number for a block, to spare the device a mask.
    """

    def __init__(self, span: Span, fragments: Sequence[Fragment], merging: Merging, *, is_frozen: bool) -> None:
        super().__init__(span, fragments, merging, is_frozen=is_frozen)
        blocks = span.base.blocks
        self._stretch = blocks.new_ones(len(blocks), 1, dtype=rule.working_dtype(blocks.dtype))
        # Whether any of this worker's change to a block was contested. If not, the worker doesn't go ahead in it.
        self._is_contested = fragments[0].marks.new_zeros(len(blocks), 1)

    @override
    def begin(self, steps: rule.Steps, calm: Tensor | None = None) -> Tensor:
        span = self.span
        span.locate()
        span.subtract_from(span.base)
        span.local, span.base = span.base, span.local
        negated, values = span.local.blocks, span.base.blocks
        amount, self._final = self._measure(negated, -1, values, steps, calm), steps.final
        if self._weight is None:
            ahead = self._factors.ahead(late=True).mul_(0 if steps.final else self._is_contested)
            self._stretch = (ahead if calm is None else ahead.mul_(calm)).add_(1)
        values.addcmul_(negated, self._stretch, value=-1)
        span.write(span.base)
        return amount

    @override
    def prepare(self, fragment: Fragment, shared: Tensor) -> None:
        if self._weight is None:
            marks = self._mark_contested(fragment, shared)
            if self._is_survey:
                torch.logical_and(marks, self.span.local.blocks[fragment.rows], out=marks)
                torch.amax(marks, 1, keepdim=True, out=self._is_contested[fragment.rows])

    @override
    def merge(self, fragment: Fragment, shared: Tensor) -> Tensor:
        negated, marks = self.span.local.blocks[fragment.rows], fragment.marks
        if self._weight is not None:
            return torch.sub(shared, negated, alpha=self._weight, out=negated)
        # On a device the shares are in half precision, which halves the bytes to write and read for them.
        room = marks if marks.is_cpu else fragment.work.view(torch.float16)[:, : rule.BLOCK]
        shares = rule.shares(self._with_edited(marks, fragment.rows), self._factors.held_back[fragment.rows], out=room)
        return torch.addcmul(shared, negated, shares, value=-1, out=negated)

    @override
    def receive(self, fragment: Fragment, merged: Tensor) -> None:
        """:meth:`merge` has left the new values in ``local``."""

    @override
    def skip_busy(self, fragment: Fragment) -> None:
        negated, base = self.span.local.blocks[fragment.rows], self.span.base.blocks[fragment.rows]
        # Going back from `base` rounds, which would make an element look contested. So read those that aren't.
        shared = fragment.shared.to(base.device)
        contested = self._mark_contested(fragment, shared).bool()
        last_shared = torch.addcmul(base, negated, self._stretch[fragment.rows], out=fragment.work)
        base.add_(negated)
        torch.where(contested, last_shared, shared, out=negated)

    @override
    def correct(self) -> None:
        if self._final:
            self.span.base.blocks.copy_(self.span.local.blocks)
            self.span.write(self.span.base)

    @override
    def rebase(self, index: int) -> None:
        super().rebase(index)
        self.span.local.views[index].copy_(self.base_of(index))

    def _mark_contested(self, fragment: Fragment, shared: Tensor) -> Tensor:
        """This is the very sum that made ``base``, so the two are equal to the bit where ``shared`` is what it was."""
        rows, work = fragment.rows, fragment.work
        torch.addcmul(shared, self.span.local.blocks[rows], self._stretch[rows], value=-1, out=work)
        return torch.ne(work, self.span.base.blocks[rows], out=fragment.marks)
