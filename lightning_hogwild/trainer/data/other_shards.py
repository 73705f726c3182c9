"""Loads batches of another worker's shard. A distributed sampler can tell any rank's indices."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, tee
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lightning_hogwild.core import Team
from lightning_hogwild.trainer.data.loaders import (
    DealtBatches,
    Drawn,
    IndexSource,
    index_source_of,
    remove_padding,
    with_index_source,
)

Place = tuple[int, int]  # A batch, by the rank of its shard and its position there.


def obstacle_to_loading(loaders: Sequence[Any], team: Team) -> str | None:
    """Why this worker can't load the others' batches."""
    for loader in loaders:
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return "each worker reads an iterable of its own"
        if hasattr(loader, "state_dict") or not loader.in_order:
            return "the loader keeps a state of its own or has `in_order=False`"
        if isinstance(index_source_of(loader), DealtBatches):
            continue
        sampler, batcher = _samplers_of(loader)
        is_known = type(sampler) is DistributedSampler or type(sampler).__name__ == "DistributedSamplerWrapper"
        if not is_known or (sampler.rank, sampler.num_replicas) != (team.rank, team.size):
            return "the loader has neither Lightning's sampler nor a plain `DistributedSampler`"
        if batcher is not None and type(batcher) is not BatchSampler:
            return "the loader has a batch sampler of your own"
    return None


def warn_of_left_out(team: Team, ranks: Iterable[int], data: str, obstacle: str) -> None:
    for rank in ranks if team.rank == 0 else ():
        warnings.warn(
            f"Rank {rank} is dead, and its share of the {data} data is left out from now on, because {obstacle}. "
            "The others can take over a map-style dataset that Lightning's sampler divides.",
            stacklevel=1,
        )


def index_batches(loader: Any, rank: int) -> list[Any]:
    """What this loader's sampler gives on another rank in this epoch. Call it once the own one has drawn its order."""
    if isinstance(source := index_source_of(loader), DealtBatches):
        return list(source.of_rank(rank))
    own, batcher = _samplers_of(loader)
    sampler = copy.copy(own)
    sampler.rank = rank
    if type(own) is not DistributedSampler:
        sampler.dataset = Drawn(own.dataset)
    if own.total_size == len(own.dataset):
        remove_padding(sampler)
    return list(sampler if batcher is None else BatchSampler(sampler, batcher.batch_size, batcher.drop_last))


def with_feed(loader: Any) -> Any:
    """A copy of the loader that loads the indices which it is fed, and its own shard until then."""
    loader = with_index_source(loader, _Feed(index_source_of(loader)))
    loader.generator = None  # A draw from the user's would change this worker's next order alone.
    return loader


class OtherShards:
    """Loads any rank's batches of a ``CombinedLoader``. ``indices`` are each rank's, if they are known already."""

    def __init__(self, loaders: Sequence[Any], combined: Any, mode: str, indices: list[Any] | None = None) -> None:
        self._loaders, self._combined, self._mode = loaders, combined, mode
        self._indices = cache(lambda n: [indices[n]] if indices else [index_batches(loader, n) for loader in loaders])

    def length(self, rank: int) -> int:
        return (min if self._mode == "min_size" else max)(map(len, self._indices(rank)))

    def load(self, places: Iterable[Place]) -> Iterator[Any]:
        """The batches, as a step gets them. It reads ``places`` only as far ahead as the loaders prefetch."""
        columns = [self._load_one(number, same) for number, same in enumerate(tee(places, len(self._loaders)))]
        return map(self._combine, zip(*columns, strict=True))

    def close(self) -> None:
        """A loader with a feed gives its own shard again."""
        for source in (index_source_of(loader) for loader in self._loaders if isinstance(loader, DataLoader)):
            if isinstance(source, _Feed):
                source.fed = None

    def _load_one(self, number: int, places: Iterable[Place]) -> Iterator[Any]:
        def find(place: Place) -> list[Any]:
            """Empty if this loader has ended before the others."""
            own: list[Any] = self._indices(place[0])[number]
            at = place[1] % len(own) if self._mode == "max_size_cycle" and own else place[1]
            return own[at : at + 1]

        loader, (wanted, to_feed) = self._loaders[number], tee(map(find, places))
        loader = loader if isinstance(index_source_of(loader), _Feed) else with_feed(loader)
        index_source_of(loader).fed = chain.from_iterable(to_feed)
        batches = iter(loader)
        return (next(batches) if some else None for some in wanted)

    def _combine(self, parts: tuple[Any, ...]) -> Any:
        if self._mode == "sequential":
            return parts[0]
        combined = copy.copy(self._combined)
        combined.flattened = list(parts)  # It puts them into the user's dict or list.
        return combined.iterables


class EvaluationShares:
    """Deals the dead workers' batches of one evaluation to the living. A worker's results die with it, so all do."""

    def __init__(self, team: Team, shards: OtherShards, limit: float, obstacle: str | None) -> None:
        self._team, self._shards, self._limit, self._obstacle = team, shards, limit, obstacle
        self._adopted: dict[int, list[Place]] = {rank: [] for rank in range(team.size)}

    @property
    def are_dealt(self) -> bool:
        return list(self._adopted) == self._team.living

    def deal(self) -> Iterator[tuple[int, Any]]:
        """This worker's new batches, each with its index. All workers call it after the same gather."""
        team, places = self._team, []
        dead = [rank for rank in self._adopted if rank not in team.living]
        for rank in dead:
            places += self._adopted.pop(rank)
            length = 0 if self._obstacle else int(min(self._shards.length(rank), self._limit))
            places += [(rank, at) for at in range(length)]
        if self._obstacle:
            warn_of_left_out(team, dead, "evaluation", self._obstacle)
            return iter(())
        shares = {rank: places[turn :: len(team.living)] for turn, rank in enumerate(team.living)}
        for rank, share in shares.items():
            self._adopted[rank] += share
        return zip((at for _, at in shares[team.rank]), self._shards.load(shares[team.rank]), strict=True)


class _Feed(IndexSource):
    fed: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.own) if self.fed is None else self.fed


def _samplers_of(loader: Any) -> tuple[Any, Any]:
    """The sampler, and the batch sampler around it or None, without what stands in for them."""
    source = index_source_of(loader)
    while isinstance(source, IndexSource):
        source = source.own
    return (source, None) if loader.batch_sampler is None else (getattr(source, "sampler", None), source)
