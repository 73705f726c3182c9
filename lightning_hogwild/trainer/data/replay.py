"""Makes a resumed epoch's loaders go on at the sample where they were."""

import zlib
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import is_dataclass
from itertools import islice
from numbers import Integral, Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_hogwild.launch.patching import replaced
from lightning_hogwild.trainer.data.loaders import (
    Drawn,
    IndexSource,
    distributed_sampler_of,
    index_source_of,
    with_index_source,
)

Order = dict[str, Any] | None


def order_of(loader: object, *, is_drawn: bool = True) -> Order:
    """What decides the order of a distributed sampler, beside the epoch. None for any other loader."""
    sampler: Any = distributed_sampler_of(loader)
    if type(sampler) is DistributedSampler:
        return {"seed": int(sampler.seed)}
    if is_drawn and (indices := _wrapped_indices(sampler)) is not None:
        return {"seed": int(sampler.seed), "indices": indices}
    return None


@contextmanager
def same_order(loaders: Sequence[Any], orders: Sequence[Order]) -> Iterator[bool]:
    """Gives the samplers their saved order for a while, and says whether all have taken it."""
    with ExitStack() as stack:
        taken = [_take(order, loader, stack) for loader, order in zip(loaders, orders, strict=False)]
        yield len(loaders) == len(orders) and all(taken)


def batch_sizes(loaders: Sequence[Any]) -> list[int]:
    sizes = (getattr(getattr(loader, "batch_sampler", None), "batch_size", 0) for loader in loaders)
    return [int(size) if isinstance(size, Integral) else 0 for size in sizes]


def can_skip(loader: object) -> bool:
    """Whether its batches come from a distributed sampler, in order, and it keeps no state of its own."""
    if not isinstance(loader, DataLoader) or hasattr(loader, "state_dict") or not loader.in_order:
        return False
    return type(loader.batch_sampler) in (BatchSampler, type(None)) and distributed_sampler_of(loader) is not None


def skipping(loader: Any, batches: int, *, cycles: bool) -> Any:
    """A copy of the loader that leaves out its first batches, without loading them."""
    source = index_source_of(loader)
    return with_index_source(loader, _Skipping(source, batches % max(len(source), 1) if cycles else batches))


def checksum(batch: object) -> int:
    """Tells whether a loader has started with the same batch as before. It is 0 if there is nothing to go by."""
    parts = list(map(repr, _some_values(batch, 256)))
    return zlib.crc32(repr(parts).encode()) + 1 if parts else 0


def add_to_checksum(so_far: int, batch: object) -> int:
    """For every batch of a stream, so it reads few values, and none from a device."""
    return zlib.crc32(repr(list(islice(_some_values(batch, 8, on_device=False), 8))).encode(), so_far)


def _some_values(value: Any, count: int, *, on_device: bool = True) -> Iterator[object]:
    """Reads only, since rebuilding a user's container can fail."""
    if type(value) is np.ndarray or (type(value) is Tensor and _is_dense(value) and (on_device or value.is_cpu)):
        flat = value.reshape(-1)
        yield flat[:: len(flat) // count | 1].tolist()
    elif isinstance(value, Number | str | bytes):
        yield value
    elif isinstance(value, Mapping | list | tuple) or is_dataclass(value):
        items = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", {})
        for item in items.values() if isinstance(items, Mapping) else items:
            yield from _some_values(item, count, on_device=on_device)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def _wrapped_indices(sampler: Any) -> Tensor | None:
    """Lightning deals the list that the user's own sampler has drawn for this epoch."""
    if type(sampler).__name__ != "DistributedSamplerWrapper":
        return None
    with suppress(TypeError, OverflowError):  # Its indices needn't be integers.
        return torch.from_numpy(np.array(array("q", sampler.dataset[:])))
    return None


def _take(order: Order, loader: object, stack: ExitStack) -> bool:
    sampler: Any = distributed_sampler_of(loader)
    now = order_of(loader)
    if order is None or now is None or order.keys() != now.keys():
        return False
    if "indices" in order:
        if len(order["indices"]) != len(now["indices"]):  # As with a sampler that resumes by itself.
            return False
        stack.enter_context(replaced(sampler, "dataset", Drawn(sampler.dataset, order["indices"].tolist())))
    stack.enter_context(replaced(sampler, "seed", order["seed"]))
    return True


class _Skipping(IndexSource):
    def __init__(self, own: Any, batches: int) -> None:
        super().__init__(own)
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        """Only the first pass skips. As a generator, this doesn't count one that a loader makes and never reads."""
        batches, self._batches = self._batches, 0
        yield from islice(self.own, batches, None)
