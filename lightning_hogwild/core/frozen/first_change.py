"""Joins the workers' first changes to a frozen parameter, whose earlier values nobody has kept."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hogwild.core.frozen.checksums import SMALL
from lightning_hogwild.core.merge.mixing import as_bits, differs

_CLOSE = 0.1  # Of an element's usual size.


class Change(NamedTuple):
    values: Tensor
    mask: Tensor
    """The elements that may have changed."""


def join(standing: Change, other: Change) -> tuple[Tensor, bool]:
    """Returns the values with both changes, and whether part of the ``other`` had to be dropped without good cause.

    If both have changed an element, ``standing`` stays whole, as one of two jumps does: mixing two masks or two random
    restarts would give neither. But a large tensor's masks are coarse, and may overlap where the changes don't.
    """
    contested = standing.mask & other.mask & _differ(standing.values, other.values)
    is_coarse = contested.numel() > SMALL
    is_local = 2 * int(standing.mask.sum()) < contested.numel()
    if not contested.any() or (is_coarse and is_local):
        return _where(standing.mask, standing.values, other.values), bool(contested.any())
    return standing.values, is_coarse and not _are_one_edit(standing.values, other.values, contested)


def average(changes: Sequence[Change]) -> Tensor:
    """An element becomes the mean of those who changed it, or if it is no float the first one's value."""
    values, count = changes[0].values, changes[0].mask.int()
    for other, mask in changes[1:]:
        count = count + mask
        if values.is_floating_point() and values.itemsize > 1:
            mean = torch.lerp(values.double(), other.double(), 1 / count.double()).to(values.dtype)
            values = torch.where(mask & _differ(values, other) & mean.isfinite(), mean, values)
        values = _where(mask & (count == 1), other, values)
    return values


def _are_one_edit(left: Tensor, right: Tensor, contested: Tensor) -> bool:
    """Two workers' results of the same edit differ nearly everywhere, or only by a rounding."""
    if 2 * int(contested.sum()) >= contested.numel():
        return True
    left, right = (values if values.is_complex() else values.float() for values in (left, right))
    return bool((left - right)[contested].abs().max() <= _CLOSE * left.abs().mean())


def _differ(left: Tensor, right: Tensor) -> Tensor:
    return differs(left, right).any(-1) if left.is_complex() else differs(left, right)


def _where(mask: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if left.is_complex():
        return torch.where(mask, left, right)
    return torch.where(mask, as_bits(left), as_bits(right)).view(left.dtype)
