"""How values that a worker sets, and doesn't step, enter its machine's shared model."""

import torch
from torch import Tensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def mix(local: Tensor, base: Tensor, shared: Tensor, *, finite_only: bool = False) -> Tensor:
    """The new shared values. Adding up changes would count a common jump twice, or make a variance negative.

    An element that this worker has changed takes its value, or, if it is a float that another worker has changed as
    well, the mean of the two. With ``finite_only``, a change to NaN or infinity is dropped.
    """
    changed, own = differs(local, base), local
    if local.is_floating_point() and local.itemsize > 1:  # torch has no arithmetic in float8.
        mean = torch.add(local / 2, shared, alpha=0.5)
        own = torch.where(differs(shared, base) & _is_finite(mean), mean, local)
        if finite_only:
            changed &= _is_finite(local)
    return torch.where(changed, as_bits(own), as_bits(shared)).view(local.dtype)


def differs(left: Tensor, right: Tensor) -> Tensor:
    """Compares the bits, so that a NaN which stays is no change."""
    return as_bits(left) != as_bits(right)


def as_bits(values: Tensor) -> Tensor:
    """A view as signed integers, for which torch has all kernels. A complex number is two of them."""
    values = torch.view_as_real(values) if values.is_complex() else values
    return values.view(_INTEGERS[values.itemsize])


def _is_finite(values: Tensor) -> Tensor:
    return values.abs() < torch.inf  # Half the kernels of `isfinite`.
