"""Local copies whose values are set and not stepped: buffers, and under ``auto`` parameters without an optimizer."""

from collections.abc import Sequence

import torch
from torch import Tensor
from typing_extensions import override

from lightning_hogwild.core.copies.local_copy import Fragment, LocalCopy
from lightning_hogwild.core.copies.spans import Flat, Span
from lightning_hogwild.core.merge.mixing import differs, mix
from lightning_hogwild.core.merge.rule import Steps, lengths


class MixedCopy(LocalCopy):
    """The span's ``local`` holds the snapshot, and its ``base`` the shared values as last seen.

    With overlap, the tensors may have changed again when the result comes, and are mixed with it in turn.
    """

    def __init__(
        self, span: Span, fragments: Sequence[Fragment], spare: Flat | None, *, is_frozen: bool, finite_only: bool
    ) -> None:
        """Only overlap needs the ``spare``. ``finite_only`` drops a change to NaN or infinity."""
        super().__init__(span, fragments, is_frozen=is_frozen)
        self._spare, self._finite_only = spare, finite_only
        self._received: list[Fragment] = []
        self._others_wrote = span.base.blocks.new_zeros((), dtype=torch.bool)

    @classmethod
    def keep_private(cls, copy: LocalCopy) -> LocalCopy:
        """Returns the copy to go on with. A buffer is then exchanged only at meeting points, where equal values stay
        exact. A frozen parameter becomes such a buffer, whatever the rule. Other copies stay as they are.
        """
        if copy.is_frozen:
            copy = cls(copy.span, copy.fragments, None, is_frozen=True, finite_only=False)
        copy.is_kept = copy.is_buffer = copy.is_buffer or copy.is_frozen
        return copy

    @override
    def begin(self, steps: Steps, calm: Tensor | None = None) -> Tensor | None:
        local, base = self._take_snapshot(), self.span.base.blocks
        self._is_late, self._has_changed, self._received = self._spare is not None and not steps.final, True, []
        if self._holds_infinity:  # A moving average makes NaN of an infinity.
            torch.where(base.isinf(), base, local, out=local)
        if self.is_buffer and not self._may_rest:
            return None
        amount = self._others_wrote.float()
        self._others_wrote.zero_()
        for rows, work in ((fragment.rows, fragment.work) for fragment in self.fragments):
            if self.is_buffer:
                amount += differs(local[rows], base[rows]).any()
            else:
                change = torch.sub(local[rows], base[rows], out=work)
                amount += lengths(self._without_infinity(change, base[rows])).sum()
        return amount

    @override
    def check(self, amount: float) -> None:
        super().check(amount)
        self._has_changed = amount > 0

    @override
    def prepare(self, fragment: Fragment, shared: Tensor) -> None:
        if self._may_rest:
            self._others_wrote |= differs(shared, self.span.base.blocks[fragment.rows]).any()

    @override
    def merge(self, fragment: Fragment, shared: Tensor) -> Tensor:
        local, base = self.span.local.blocks[fragment.rows], self.span.base.blocks[fragment.rows]
        return mix(local, base, shared, finite_only=self._finite_only) if self._has_changed else shared

    @override
    def receive(self, fragment: Fragment, merged: Tensor) -> None:
        self._received.append(fragment)
        base = self.span.base.blocks[fragment.rows].copy_(merged)
        if not self._is_late:
            self.span.local.blocks[fragment.rows].copy_(base)

    @override
    def skip_busy(self, fragment: Fragment) -> None:
        """The fragment's base stays."""

    @override
    def correct(self) -> None:
        span, spare = self.span, self._spare if self._is_late else None
        if spare is not None:
            span.locate()
            spare.blocks.copy_(span.local.blocks)  # For the padding, and for buffers that are missing.
            span.read(spare)
            for rows in (fragment.rows for fragment in self._received):
                now, snapshot, shared = spare.blocks[rows], span.local.blocks[rows], span.base.blocks[rows]
                now.copy_(mix(now, snapshot, shared, finite_only=self._finite_only))
        span.write(spare or span.local)
