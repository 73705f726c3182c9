"""One span's way through an exchange: snapshot, merge, correction."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hogwild.core.copies.spans import BufferSpan, Span
from lightning_hogwild.core.merge.rule import Steps

_SMALLEST_RESTING = 1 << 18  # Elements.
_LONGEST_REST = 63  # Exchanges.


class NotFiniteError(ArithmeticError):
    """A change to the parameter that this names holds NaN or infinity. None of those values was written."""


class Fragment(NamedTuple):
    """Some blocks of a span that are merged at one time, under one lock."""

    rows: slice
    shared: Tensor  # On the host, wherever the span is.
    lock: range
    work: Tensor  # A matrix of the same shape and type, whose memory all fragments reuse.
    marks: Tensor  # Another, for a 0 or 1 in each element.


class LocalCopy(ABC):
    """Tensors that are alike, and that the worker has to itself.

    The training thread starts an exchange with :meth:`begin`. For each fragment, a transfer then calls :meth:`prepare`,
    :meth:`merge` under the lock and :meth:`receive`, or finds the lock busy and calls :meth:`skip_busy`. Back in the
    training thread, :meth:`correct` ends it. ``shared`` is the fragment's part of the shared model, on this device.
    """

    def __init__(self, span: Span, fragments: Sequence[Fragment], *, is_frozen: bool) -> None:
        self.span, self.fragments, self.is_frozen = span, fragments, is_frozen
        self.is_buffer, self.is_kept = isinstance(span, BufferSpan), False
        self.is_held = False  # Whether it stays out of the exchanges for now.
        self._holds_infinity = False  # As an attention mask does. Those elements never change.
        self._may_rest = span.base.blocks.numel() >= _SMALLEST_RESTING
        self._rest = self._turns_to_skip = 0

    def is_due(self) -> bool:
        """Whether to take part in this exchange. A final one doesn't ask."""
        self._turns_to_skip -= 1
        return self._turns_to_skip < 0 or any(tensor.requires_grad for tensor in self.span.tensors)

    @abstractmethod
    def begin(self, steps: Steps, calm: Tensor | None = None) -> Tensor | None:
        """Takes the snapshot. Returns a number for :meth:`check`, unless there is nothing to check.

        If ``calm`` is 0, the change holds a jump, and every fragment will be skipped.
        """

    def check(self, amount: float) -> None:
        """``amount`` is 0 if nothing has changed, and not finite if the change isn't."""
        if not math.isfinite(amount):
            raise self._not_finite_error()
        # A frozen backbone or a constant table would cost most of each exchange, so it is checked ever less often.
        resting = self._may_rest and not amount
        self._rest = self._turns_to_skip = min(2 * self._rest + 1, _LONGEST_REST) if resting else 0

    @abstractmethod
    def prepare(self, fragment: Fragment, shared: Tensor) -> None:
        """Does what needs no lock. It may be called again."""

    @abstractmethod
    def merge(self, fragment: Fragment, shared: Tensor) -> Tensor:
        """Returns the new shared values, which may be ``shared`` itself."""

    @abstractmethod
    def receive(self, fragment: Fragment, merged: Tensor) -> None:
        """Takes the new shared values for the correction."""

    @abstractmethod
    def skip_busy(self, fragment: Fragment) -> None:
        """Leaves the fragment's change for the next exchange to find."""

    @abstractmethod
    def correct(self) -> None:
        """Brings the result into the tensors, or leaves that to the next :meth:`begin`."""

    def pull(self) -> None:
        """Takes the shared model's values, dropping any change since the last exchange."""
        span = self.span
        span.locate()
        span.local.blocks.copy_(span.base.blocks.copy_(span.shared))
        span.write(span.local)
        self._holds_infinity = not self.is_buffer and not span.base.blocks.sum(1).isfinite().all()

    def base_of(self, index: int) -> Tensor:
        return self.span.base.views[index]

    def rebase(self, index: int) -> None:
        """Counts one tensor's change from its values now. No exchange may be under way."""
        base, values = self.base_of(index), self.span.refs[index].tensor.data
        base.copy_(values.view(base.dtype))
        self._holds_infinity |= not self.is_buffer and bool(values.isinf().any())

    def _take_snapshot(self) -> Tensor:
        self.span.locate()
        self.span.read(self.span.local)
        return self.span.local.blocks

    def _without_infinity(self, change: Tensor, values: Tensor) -> Tensor:
        """``inf - inf`` is NaN, but no change."""
        return change.masked_fill_(values.isinf(), 0) if self._holds_infinity else change

    def _not_finite_error(self) -> NotFiniteError:
        """Looks at the snapshot first, since the next step spreads NaN. An infinity may have been there all along."""
        span = self.span
        for is_bad, tensors in product((torch.isnan, torch.isinf), (span.local.views, span.tensors)):
            for ref, tensor in zip(span.refs, tensors, strict=True):
                if is_bad(tensor).any():
                    return NotFiniteError(ref.name)
        return NotFiniteError(span.refs[0].name)
