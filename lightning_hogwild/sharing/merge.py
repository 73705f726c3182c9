"""Merges a worker's tensors into their twins in the shared model."""

import math
from itertools import zip_longest

import torch
from torch import Tensor

from lightning_hogwild.sharing.arena import Form
from lightning_hogwild.sharing.blocks import BLOCK, Block, Scratch
from lightning_hogwild.sharing.rules import Planner, Rule, Stepping


class Merger:
    """Merges a host matrix into its shared twin, in place and block by block."""

    def __init__(self, rule: Rule, scratch: Scratch, local: Tensor, shared: Tensor, *, can_correct: bool) -> None:
        self._rule, self._local, self._shared = rule, local, shared
        self._base = base = Form.of(shared).large()
        count = min(len(local), math.ceil(local.numel() / BLOCK))
        parts = zip(*(matrix.tensor_split(count) for matrix in (local, base, shared)), strict=True)
        self._blocks = [Block(part[0], part[1], part[2], scratch, keep_local=can_correct) for part in parts]
        self._planner = Planner(rule, local, base, shared)
        self._trained = self._equipped = False

    def follow(self, stepping: Stepping | None) -> None:
        """None means no optimizer. Call it only after a final exchange."""
        self._planner.follow(stepping or Stepping())
        self._trained, self._equipped = stepping is not None, not self._rule.adapts

    def pull(self) -> None:
        self._local.copy_(self._base.copy_(self._shared))

    def merge(self, *, corrects: bool = False) -> bool:
        """Leaves the shared values in the local matrix, or with ``corrects`` what must be added to reach them.

        Says whether this worker had changed anything.
        """
        if not self._equipped:
            self._equip()
        rule, changed = self._rule, False
        plan = self._planner.plan() if rule.adapts and self._trained else rule.plan
        for block in self._blocks:
            changed |= block.add(plan, rule)
            block.base.copy_(block.shared)
            if corrects:
                torch.sub(block.base, block.local, out=block.local).nan_to_num_(0)
            else:
                block.local.copy_(block.base)
        return changed

    def _equip(self) -> None:
        """Gives the blocks a drift or an advance, but never both, and only once they are known to need it."""
        drifts, leads = not self._trained, self._trained and self._planner.longest_lead > 0
        first, self._equipped = self._blocks[0], True
        if (drifts, leads) != (first.drift is not None, first.advance is not None):
            form = Form.of(self._shared)._replace(dtype=first.change.dtype)
            parts = form.large().zero_().tensor_split(len(self._blocks)) if drifts or leads else ()
            for block, part in zip_longest(self._blocks, parts):
                block.drift, block.advance = part if drifts else None, part if leads else None


def mix_buffer(local: Tensor, base: Tensor, shared: Tensor) -> bool:
    """Brings a buffer's changed elements to the shared model, pulls, and says whether anything had changed.

    Adding up changes could make a variance negative. So an element takes this worker's value, or, if it is a float
    that another worker has changed as well, the mean of the two.
    """
    if not torch.equal(local, base):
        theirs = shared.clone()
        mine = local
        if local.is_floating_point() or local.is_complex():
            mine = torch.where(theirs != base, local / 2 + theirs / 2, local)
        changed = local != base
        if changed.all():
            shared.copy_(mine)
        else:
            shared[changed] = mine[changed]
    elif torch.equal(shared, base):
        return False
    local.copy_(base.copy_(shared))
    return True


def as_rows(tensor: Tensor) -> Tensor:
    """A matrix view with a row for each slice along dimension 0. A vector or a scalar is one row."""
    height = tensor.shape[0] if tensor.dim() > 1 else 1
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    strides = tensor.stride()
    in_memory_order = sorted(range(tensor.dim()), key=lambda dim: -strides[dim])
    if height == 1:
        return tensor.permute(in_memory_order).view(1, -1)
    try:
        return tensor.permute([0, *(dim for dim in in_memory_order if dim)]).view(height, -1)
    except RuntimeError:  # Dimension 0 lies between others in memory: take the outermost one instead.
        return tensor.permute(in_memory_order).view(tensor.shape[in_memory_order[0]], -1)
