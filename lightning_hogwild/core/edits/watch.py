"""Finds out which of a device's tensors the user's code has changed between two updates."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_hogwild.core.copies.samples import MOST_SAMPLES, Samples
from lightning_hogwild.core.edits.tracked import Tracked
from lightning_hogwild.core.memory.arena import Arena

_UPDATES_PER_CHECKSUM = 64


class Watch:
    """It compares samples from before and after the user's code, so an edit that is undone in between is none.

    Samples can miss a few elements of a large tensor. So it also looks closely at one whose version counter or address
    has changed, and now and then compares a checksum, which finds a constraint that is applied through ``.data``.

    The findings stay on the device. Only the methods that return lists of tensors read them, and wait for it.
    """

    def __init__(self, tensors: Sequence[Tracked], arena: Arena, moment: int) -> None:
        self.tensors, self.device = tensors, tensors[0].ref.tensor.device
        self._samples = Samples([tensor.ref for tensor in tensors], arena)
        self._measured = [index for index, tensor in enumerate(tensors) if tensor.is_measured]
        is_sampled = [not (t.spec.numel <= MOST_SAMPLES or t.is_measured or t.is_table) for t in tensors]
        self._large = [index for index, sampled in enumerate(is_sampled) if sampled]
        self._places = [(tensors[index].ref.store, tensors[index].ref.key) for index in self._large]
        self._summed = [index for index in self._large if tensors[index].is_trained]
        self._summed_on_device = torch.tensor(self._summed, dtype=torch.int64, device=self.device)
        # A table's rows change without a step too, as by `max_norm`, and the exchange deals with those.
        sizes = zip(tensors, self._samples.sizes, strict=True)
        self._tolerated = torch.tensor([size // 2 * tensor.is_table for tensor, size in sizes], device=self.device)
        self._nothing = torch.zeros(len(tensors), dtype=torch.bool, device=self.device)
        self._edited = self._newly_edited = self._jumped = self._constrained = self._nothing
        self._calm_until = torch.full((), moment, device=self.device)
        self._change: Tensor | None = None  # Of the samples, since the last `judge`.
        self._change_of_sums: Tensor | None = None
        self._touched: set[int] = set()
        self._updates, self._was_open = 0, False
        self.is_on_host = self.device.type == "cpu"
        self.calm = torch.ones((), device=self.device)
        """1 until there has been a jump, and then 0."""

    def open(self) -> None:
        """The user's code runs from here."""
        self._before, self._sums, self._signs = self._samples.take(), self._checksums(), self._read_signs()
        for index in self._measured:
            self.tensors[index].add_values(-1)

    def close(self) -> None:
        """Integers wrap around, so a later stretch of the user's code can take an edit back exactly."""
        self._change = _add(self._change, self._samples.change(self._before, self._samples.take()))
        if self._sums is not None and (sums := self._checksums()) is not None:
            self._change_of_sums = _add(self._change_of_sums, sums - self._sums)
        self._was_open = True
        if (signs := self._read_signs()) != self._signs:
            self._touched.update(i for i, now, old in zip(self._large, signs, self._signs, strict=True) if now != old)
        for index in self._measured:
            self.tensors[index].add_values(1)

    def forget(self) -> None:
        """The changes since the last :meth:`judge` were steps."""
        self._take_changes()
        for tensor in self.tensors:
            tensor.forget_edits()
            tensor.forget_last_edit()

    def judge(self, moment: int) -> bool:
        """Sorts the changes since the last call into jumps and small edits. Says False if there surely are none."""
        was_open, change, sums, touched = self._take_changes()
        self._updates += was_open
        if not was_open or (change is None and sums is None and not (self._measured or touched)):
            self._edited = self._newly_edited = self._nothing
            return False
        edited = self._nothing.clone() if change is None else self._samples.count(change != 0) > self._tolerated
        if sums is not None:
            edited |= self._nothing.index_copy(0, self._summed_on_device, sums != 0)
        for index in touched.difference(() if sums is None else self._summed):
            if self.tensors[index].fits:
                edited[index] |= self.tensors[index].stands_out()
        stands_out = edited.clone() if self._measured else edited
        for index in self._measured:
            edited[index], stands_out[index] = self.tensors[index].weigh_edits()
        jumped = stands_out
        if self._measured:  # What is edited along with a jump belongs to it, unless it is edited all the time.
            self._newly_edited = edited & ~self._edited
            jumped = stands_out | (self._newly_edited & stands_out.any())
            self._constrained = self._constrained | (edited & ~jumped)
        self._edited, self._jumped = edited, self._jumped | jumped
        is_calm = ~self._jumped.any()
        self.calm = is_calm.float()
        self._calm_until.masked_fill_(is_calm, moment)
        return True

    def take_jumps(self, moment: int) -> tuple[list[Tracked], int]:
        """The tensors that have jumped, and the last moment before that."""
        jumps = self._chosen(self._jumped), int(self._calm_until)
        self._jumped, self.calm = self._nothing, torch.ones_like(self.calm)
        self._calm_until.fill_(moment)
        return jumps

    def newly_edited(self) -> list[Tracked]:
        return self._chosen(self._newly_edited)

    def constrained(self, *, or_just_edited: bool = False) -> list[Tracked]:
        """The trained tensors that have had small edits."""
        flags = self._constrained | self._edited if or_just_edited else self._constrained
        return [tensor for tensor in self._chosen(flags) if tensor.is_trained]

    def _chosen(self, flags: Tensor) -> list[Tracked]:
        return [tensor for tensor, flag in zip(self.tensors, flags.tolist(), strict=True) if flag]

    def _take_changes(self) -> tuple[bool, Tensor | None, Tensor | None, set[int]]:
        changes = self._was_open, self._change, self._change_of_sums, self._touched
        self._was_open, self._change, self._change_of_sums, self._touched = False, None, None, set()
        return changes

    def _checksums(self) -> Tensor | None:
        """They are due before the first update, after 1, 2, 4 and so on, and later at regular intervals."""
        updates = self._updates
        if not self._summed or (updates & (updates - 1) and updates % _UPDATES_PER_CHECKSUM):
            return None
        return torch.stack([self._samples.checksum(index) for index in self._summed])

    def _read_signs(self) -> list[object]:
        tensors = [store.get(key) for store, key in self._places]
        return [None if t is None or t.is_inference() else (t._version, t.data_ptr()) for t in tensors]


def _add(total: Tensor | None, change: Tensor | None) -> Tensor | None:
    return change if total is None else total if change is None else total + change
