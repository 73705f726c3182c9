"""Cuts a device's dense tensors into spans and fragments, and gives them their memory."""

import math
from collections.abc import Collection, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hogwild.core.copies.inventory import TensorRef
from lightning_hogwild.core.copies.local_copy import Fragment, LocalCopy
from lightning_hogwild.core.copies.mixed import MixedCopy
from lightning_hogwild.core.copies.spans import BufferSpan, InPlaceSpan, Span, as_blocks
from lightning_hogwild.core.copies.stepped import LateCopy, Merging, PromptCopy
from lightning_hogwild.core.copies.streams import SIDES
from lightning_hogwild.core.copies.transfers import like
from lightning_hogwild.core.memory.arena import Arena, padded
from lightning_hogwild.core.merge.rule import BLOCK, fixed_weight, working_dtype

# Sizes of a fragment in bytes, in the precision of the arithmetic. On the CPU it should stay in the caches. On a device
# each fragment costs seven kernels and copies, and the work memory is three and a quarter fragments.
_ON_HOST = 1 << 20
_SMALLEST, _LARGEST, _FRAGMENTS = 1 << 20, 32 << 20, 16
_BYTES_PER_BLOCK = 32  # For the rule's columns.


class Kind(Enum):
    TRAINED = auto()
    AVERAGED = auto()
    """Trained as a moving average of the real steps, which can't overshoot. So ``auto`` just adds up its changes."""
    UNTRAINED = auto()
    FROZEN = auto()  # Untrained, with neither gradients nor an optimizer.
    STATISTIC = auto()
    """A normalisation layer's running mean or variance. An overflow in half precision must not reach the others'."""
    BUFFER = auto()

    @classmethod
    def of(cls, ref: TensorRef, in_optimizer: bool) -> "Kind":
        if ref.is_trainable and ref.tensor.itemsize > 1:  # torch has no arithmetic in float8.
            # A frozen target network is often listed in the optimizer all the same.
            return (cls.FROZEN, cls.UNTRAINED, cls.TRAINED)[in_optimizer + ref.tensor.requires_grad]
        return cls.STATISTIC if ref.is_statistic else cls.BUFFER


class MergeSettings(NamedTuple):
    rule: str
    workers: int
    period: int

    @property
    def weight(self) -> float | None:
        return fixed_weight(self.rule, self.workers)


class _Group(NamedTuple):
    kind: Kind
    refs: list[TensorRef]
    shared: Tensor


class Layout:
    """The plan for one device's tensors. Nothing is allocated until :meth:`build`."""

    def __init__(
        self,
        refs: Sequence[TensorRef],
        trained: Collection[int],
        arena: Arena,
        settings: MergeSettings,
        *,
        averaged: Collection[int] = (),
    ) -> None:
        """``refs`` are in the arena's order, and ``trained`` holds the ids of the tensors that have an optimizer.

        ``averaged`` holds the ids of those among them whose optimizer is schedule-free.
        """
        self.device, self._arena, self._settings = refs[0].tensor.device, arena, settings
        self._averaged = averaged
        total = sum(map(_working_bytes, refs))
        size = _ON_HOST if self.device.type == "cpu" else min(max(total // _FRAGMENTS, _SMALLEST), _LARGEST)
        self.fragment_bytes = -(-min(size, total) // (16 * BLOCK)) * 16 * BLOCK
        self._groups = [
            _Group(kind, run, as_blocks(arena.span(run[0].name, run[-1].name)))
            for kind, run in self._runs(refs, trained)
        ]
        self._groups.sort(key=lambda group: group.kind.value)

    @property
    def spans(self) -> int:
        return len(self._groups)

    def most_bytes(self) -> int:
        """What an exchange needs on a device, but for the short-lived tensors with which buffers are mixed."""
        arrays = sum(2 * shared.nbytes + _BYTES_PER_BLOCK * len(shared) for _, _, shared in self._groups)
        return arrays + int((SIDES + 1.25) * self.fragment_bytes) + self._spare_bytes()

    def build(self, *, late: bool) -> list[LocalCopy]:
        """``late``: the tensors train on during an exchange."""
        on_host = self.device.type == "cpu"
        sizes = self.fragment_bytes, self.fragment_bytes // (1 if on_host else 4), self._spare_bytes() * late
        work, marks, spare = (torch.empty(size, dtype=torch.uint8, device=self.device) for size in sizes)
        copies: list[LocalCopy] = []
        for kind, refs, shared in self._groups:
            is_buffer, is_frozen = kind in (Kind.STATISTIC, Kind.BUFFER), kind is Kind.FROZEN
            in_place = on_host and not late and not any(ref.is_frozen for ref in refs)
            span = (BufferSpan if is_buffer else InPlaceSpan if in_place else Span)(refs, self._arena)
            fragments = self._cut(shared, work, marks)
            if self._is_mixed(kind):
                own_spare, finite_only = span.over(spare[: shared.nbytes]) if late else None, kind is Kind.STATISTIC
                copies.append(MixedCopy(span, fragments, own_spare, is_frozen=is_frozen, finite_only=finite_only))
            else:
                weight = self._settings.weight or (1.0 if kind is Kind.AVERAGED else None)
                merging = Merging(weight, self._settings.workers, kind in (Kind.TRAINED, Kind.AVERAGED))
                copies.append((LateCopy if late else PromptCopy)(span, fragments, merging, is_frozen=is_frozen))
        return copies

    def _runs(self, refs: Sequence[TensorRef], trained: Collection[int]) -> Iterator[tuple[Kind, list[TensorRef]]]:
        """Neighbours that are alike. All but the trained ones make short runs, so that each run can rest by itself."""
        run: list[TensorRef] = []
        likeness, end, size = (Kind.BUFFER, torch.bool), 0, 0
        for ref in refs:
            tensor, start = ref.tensor, self._arena.start(ref.name)
            kind = Kind.of(ref, id(tensor) in trained)
            alike = Kind.AVERAGED if kind is Kind.TRAINED and id(tensor) in self._averaged else kind, tensor.dtype
            size += _working_bytes(ref)
            too_long = size > self.fragment_bytes and kind is not Kind.TRAINED
            if run and (alike != likeness or start != end or too_long):
                yield likeness[0], run
                run, size = [], _working_bytes(ref)
            run.append(ref)
            likeness, end = alike, start + padded(tensor.numel())
        yield likeness[0], run

    def _is_mixed(self, kind: Kind) -> bool:
        is_auto = self._settings.weight is None
        return kind in (Kind.STATISTIC, Kind.BUFFER) or (kind in (Kind.UNTRAINED, Kind.FROZEN) and is_auto)

    def _spare_bytes(self) -> int:
        return max((group.shared.nbytes for group in self._groups if self._is_mixed(group.kind)), default=0)

    def _cut(self, blocks: Tensor, work: Tensor, marks: Tensor) -> list[Fragment]:
        count = math.ceil(len(blocks) / (self.fragment_bytes // (BLOCK * max(blocks.itemsize, 4))))
        # The CPU's kernels are quick only if all their operands have one type.
        dtype = working_dtype(blocks.dtype) if marks.is_cpu else torch.bool
        fragments, start = [], 0
        for shared in blocks.tensor_split(count):
            rows, lock = slice(start, start + len(shared)), self._arena.locks.range_of(shared)
            fragments.append(Fragment(rows, shared, lock, like(shared, work), like(shared, marks, dtype)))
            start = rows.stop
        return fragments


def arena_order(ref: TensorRef) -> tuple[int, bool]:
    """Tensors with equal keys are likely to be exchanged in the same way, so they should lie side by side."""
    return Kind.of(ref, in_optimizer=True).value, ref.sparse


def _working_bytes(ref: TensorRef) -> int:
    return padded(ref.tensor.numel()) * max(ref.tensor.itemsize, 4)
