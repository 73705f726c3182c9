"""Adjusts the loaders that Lightning has prepared for several ranks."""

import copy
from collections.abc import Iterator, Sequence, Sized
from itertools import chain, islice, repeat
from typing import Any

from torch.utils.data import DistributedSampler


class IndexSource:
    """Stands in for a loader's batch sampler, or its sampler if it has none. It passes on what it doesn't override."""

    def __init__(self, own: Any) -> None:
        self.own = own

    def __len__(self) -> int:
        return len(self.own)

    def __getattr__(self, name: str) -> Any:
        if name == "own":  # While it is being copied.
            raise AttributeError(name)
        return getattr(self.own, name)


class Drawn(list[Any]):
    """Stands in for Lightning's wrapper around a sampler of the user's, with an order that has been drawn already."""

    def __init__(self, wrapper: Any, order: Sequence[Any] | None = None) -> None:
        super().__init__(wrapper[:] if order is None else order)
        self.wrapper = wrapper

    def __getattr__(self, name: str) -> Any:
        """Lightning reaches the user's sampler through the wrapper, to tell it the epoch."""
        return getattr(vars(self).get("wrapper"), name)

    def reset(self) -> None:
        """Does nothing, so that the order stays. Lightning calls it to draw a new one."""


def index_source_of(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def with_index_source(loader: Any, source: IndexSource) -> Any:
    loader, name = copy.copy(loader), "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(loader).update({name: source, "_iterator": None})
    return loader


def distributed_sampler_of(loader: object) -> "DistributedSampler[Any] | None":
    samplers = (getattr(owner, "sampler", None) for owner in (loader, getattr(loader, "batch_sampler", None)))
    return next((sampler for sampler in samplers if isinstance(sampler, DistributedSampler)), None)


def remove_padding(sampler: Any) -> None:
    """Stops a ``DistributedSampler`` from repeating samples to make the shards equally long."""
    if not sampler.drop_last:
        sampler.total_size = len(sampler.dataset)
        sampler.num_samples = len(range(sampler.rank, sampler.total_size, sampler.num_replicas))


def for_evaluation(loaders: Sequence[Any], samplers: Sequence[Any], mode: str) -> list[Any]:
    """Loaders with which all workers together see what one device would.

    ``samplers`` has the one that Lightning put into each loader, or None. ``mode`` is the ``CombinedLoader``'s.
    """
    pairs = list(zip(loaders, samplers, strict=True))
    if mode == "sequential" or len(pairs) == 1:
        return [_alone(loader, sampler) for loader, sampler in pairs]
    if all(sampler is not None and _has_length(loader) for loader, sampler in pairs):
        return _dealt_by_batch(loaders, samplers, mode)
    for sampler in (sampler for sampler in samplers if sampler is not None):
        if mode == "max_size" or len(sampler.dataset) >= sampler.num_replicas:  # An empty shard would end the others.
            remove_padding(sampler)
    return list(loaders)


def _has_length(loader: Any) -> bool:
    return isinstance(index_source_of(loader), Sized)


def _alone(loader: Any, sampler: Any) -> Any:
    if sampler is None:
        return loader
    # Each worker would drop a last batch of its own.
    if getattr(loader.batch_sampler, "drop_last", False) and _has_length(loader):
        return _dealt_by_batch([loader], [sampler], "min_size")[0]
    remove_padding(sampler)
    return loader


def _dealt_by_batch(loaders: Sequence[Any], samplers: Sequence[Any], mode: str) -> list[Any]:
    """Step k of one device goes to worker k modulo their number, with the same batches side by side."""
    rank, workers = samplers[0].rank, samplers[0].num_replicas
    for sampler in samplers:
        sampler.rank, sampler.num_replicas = 0, 1
        remove_padding(sampler)
    sources = [index_source_of(loader) for loader in loaders]
    lengths = [len(source) for source in sources]
    steps = min(lengths) if mode == "min_size" or 0 in lengths else max(lengths)
    ends = lengths if mode == "max_size" else [steps] * len(lengths)
    dealt = (DealtBatches(source, range(rank, end, workers)) for source, end in zip(sources, ends, strict=True))
    return list(map(with_index_source, loaders, dealt))


class DealtBatches(IndexSource):
    """Some of one device's batches. It starts again when those run out."""

    def __init__(self, own: Any, steps: range) -> None:
        super().__init__(own)
        self._steps = steps

    def of_rank(self, rank: int) -> "DealtBatches":
        return DealtBatches(self.own, range(rank, self._steps.stop, self._steps.step))

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Any]:
        steps = self._steps
        return islice(chain.from_iterable(repeat(self.own, steps.stop)), steps.start, steps.stop, steps.step)
