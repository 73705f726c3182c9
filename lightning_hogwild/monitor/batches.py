"""Counts the samples in a batch."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any


def count_samples(batch: Any) -> int:
    """The length of the first tensor, array or list of plain values in the batch. 1 if there is none."""
    length = _first_length(batch, depth=8)
    return 1 if length is None else length


def _first_length(item: Any, depth: int) -> int | None:
    if (shape := getattr(item, "shape", None)) is not None and isinstance(shape, tuple):
        return int(shape[0]) if shape else None
    if isinstance(item, Mapping):
        parts = list(item.values())
    elif isinstance(item, list | tuple):
        if item and all(isinstance(part, str | bytes | int | float) for part in item):
            return len(item)
        parts = list(item)
    elif is_dataclass(item):
        parts = [getattr(item, field.name, None) for field in fields(item)]
    else:
        return None
    for part in parts if depth else ():
        if (length := _first_length(part, depth - 1)) is not None:
            return length
    return None
