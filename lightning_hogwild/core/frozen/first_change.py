"""Joins the workers' first changes to a frozen parameter, whose earlier values nobody has kept."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hogwild.core.frozen.checksums import SMALL
from lightning_hogwild.core.merge.mixing import as_bits, differs


class Change(NamedTuple):
    values: Tensor
    mask: Tensor
    """The elements that may have changed. In a large tensor it can hold more than did."""
    sampled: Tensor
    """For each of some sampled elements, whether it did change."""


def join(winner: Change, loser: Change) -> Tensor:
    """The values with both changes, and the ``winner``'s where both masks hold an element.

    If both are versions of one edit, the winner's stays whole: a mix of two masks or random restarts is neither.
    """
    is_one_edit = _contested(winner, loser).any() and not may_be_lost(winner, loser)
    return winner.values if is_one_edit else _where(winner.mask, winner.values, loser.values)


def may_be_lost(one: Change, other: Change) -> bool:
    """Whether the masks overlap though the samples don't show one edit, so that either's value may be the old one."""
    if one.mask.numel() <= SMALL or not _contested(one, other).any():
        return False
    both, fewer = int((one.sampled & other.sampled).sum()), int(min(one.sampled.sum(), other.sampled.sum()))
    return 2 * both <= fewer or 2 * int((one.mask & other.mask).sum()) <= int((one.mask | other.mask).sum())


def average(changes: Sequence[Change]) -> Tensor:
    """An element becomes the mean of those who changed it, or if it is no float the first one's value."""
    values, count = changes[0].values, changes[0].mask.int()
    for other, mask, _ in changes[1:]:
        count = count + mask
        if values.is_floating_point() and values.itemsize > 1:
            mean = torch.lerp(values.double(), other.double(), 1 / count.double()).to(values.dtype)
            values = torch.where(mask & differs(values, other) & mean.isfinite(), mean, values)
        values = _where(mask & (count == 1), other, values)
    return values


def _contested(one: Change, other: Change) -> Tensor:
    differ = differs(one.values, other.values)
    return one.mask & other.mask & (differ.any(-1) if one.values.is_complex() else differ)


def _where(mask: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if left.is_complex():
        return torch.where(mask, left, right)
    return torch.where(mask, as_bits(left), as_bits(right)).view(left.dtype)
