"""Gathers one Python object from each worker."""

import pickle
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

_SLOT = 2048


def gather_objects(item: T, group: Any = None) -> list[T]:
    """Small items take one direct exchange. ``all_gather_object`` goes round a ring twice, which a slow link shows."""
    size = dist.get_world_size(group)
    if dist.get_backend(group) == "gloo":
        message = pickle.dumps(item)
        slot = bytearray(message if len(message) <= _SLOT else b"").ljust(_SLOT, b"\0")
        received = torch.empty(size, _SLOT, dtype=torch.uint8, device="cpu")
        dist.all_to_all_single(received, torch.frombuffer(slot * size, dtype=torch.uint8).view(size, -1), group=group)
        if received[:, 0].all():  # No pickle starts with a zero.
            return [pickle.loads(row.tobytes()) for row in received.numpy()]
    items: list[Any] = [None] * size
    dist.all_gather_object(items, item, group)
    return items
