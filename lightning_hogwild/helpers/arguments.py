"""Checks of arguments that several helpers share."""

from numbers import Integral


def check_count(name: str, value: object, *, minimum: int = 1) -> int:
    """Return ``value`` as a plain ``int``, or raise an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"`{name}` must be an integer of at least {minimum}, but is {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, but is {value}.")
    return int(value)
