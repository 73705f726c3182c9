"""What ``balance=True`` needs of a loader: that any worker can load any batch."""

from collections.abc import Sequence
from inspect import signature
from typing import Any, NoReturn

from torch.utils.data import DataLoader, IterableDataset

from lightning_hogwild.core import Team
from lightning_hogwild.trainer.data.loaders import distributed_sampler_of, index_source_of
from lightning_hogwild.trainer.data.other_shards import index_batches, obstacle_to_loading, warn_of_left_out, with_feed


def obstacle_to_balance(loader: Any, module: Any) -> str | None:
    if not module.automatic_optimization:
        return "manual optimisation, where a batch's number of steps is not known in advance"
    if "dataloader_iter" in signature(module.training_step).parameters:
        return "a `training_step` that takes `dataloader_iter` and fetches batches itself"
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return "an iterable dataset or a plain iterable, whose batches only one worker can read"
    if hasattr(loader, "state_dict") or not loader.in_order:
        return "a loader that keeps a state of its own or has `in_order=False`"
    if not hasattr(index_source_of(loader), "__len__"):
        return "a sampler that has no length"
    return None


def for_balance(loader: Any, module: Any) -> Any:
    """A copy of the training loader that can be fed any indices. Its persistent workers serve all epochs."""
    if obstacle := obstacle_to_balance(loader, module):
        _refuse(obstacle)
    return with_feed(loader)


def gather_indices(loaders: Sequence[Any], team: Team, limit: int) -> list[list[Any]]:
    """Each rank's batches of indices for this epoch. All workers call it."""
    if len(loaders) > 1:
        _refuse("several training loaders")
    (loader,) = loaders
    own = [batch for batch, _ in zip(index_source_of(loader).own, range(limit), strict=False)]
    answers = team.gather_by_rank((len(loader.dataset), own))
    sizes, known = {size for size, _ in answers.values()}, {rank: shard for rank, (_, shard) in answers.items()}
    if len(sizes) > 1 or (distributed_sampler_of(loader) is None and _overlap(list(known.values()))):
        _refuse("workers that have datasets of their own, or samplers that don't divide one dataset among them")
    dead = [rank for rank in range(team.size) if rank not in known]
    if obstacle := obstacle_to_loading(loaders, team):
        warn_of_left_out(team, dead, "training", obstacle)
    known |= {rank: [] if obstacle else index_batches(loader, rank)[:limit] for rank in dead}
    return [known[rank] for rank in range(team.size)]


def _overlap(shards: list[list[Any]]) -> bool:
    """Whether the shards have more indices in common than padding explains."""
    sets = [{str(i) for batch in shard for i in (batch if isinstance(batch, list) else [batch])} for shard in shards]
    return len(set().union(*sets)) < 0.75 * sum(map(len, sets))


def _refuse(what: str) -> NoReturn:
    raise ValueError(
        f"`HogwildStrategy(balance=True)` can't hand out batches with {what}. "
        "Leave `balance=False`, where each worker keeps its shard and shards may differ in length."
    )
