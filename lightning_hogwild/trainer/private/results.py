"""Brings together what the workers logged, though they ran different numbers of steps or logged different keys."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import torchmetrics.metric
from torch import Tensor

from lightning_hogwild.core import Team
from lightning_hogwild.launch.patching import replaced
from lightning_hogwild.trainer.collectives import combine, gather_when_done


class _Logged(NamedTuple):
    kind: type
    meta: Any
    computed: bool
    total: Tensor | None  # None for a torchmetrics metric.
    weight: Tensor | None


def metrics_gathered_by(gather: Callable[..., list[Tensor]]) -> AbstractContextManager[None]:
    """Patches torchmetrics' module, since an attribute of a metric would end up in the checkpoints that hold it."""
    return replaced(torchmetrics.metric, "gather_all_tensors", gather)


def sync_step_values(trainer: Any, team: Team) -> None:
    """Reduces the latest ``sync_dist`` values of training steps, and fills in keys that a worker lacks.

    Callbacks decide by these values at a meeting point, and must decide alike.
    """
    results, device = trainer.fit_loop.epoch_loop._results, trainer.strategy.root_device
    for metric in (*trainer.lightning_module.modules(), *results.values()):
        if isinstance(metric, torchmetrics.Metric):
            metric._computed = None  # It may be from this worker's data alone.
    known = trainer._logger_connector._callback_metrics
    items = {key: item for key, item in _shared_items(results) if item.is_tensor and item.meta.sync.should}
    latest = {
        key: (item._forward_cache.detach().cpu(), item.meta.sync.op)
        for key, item in items.items()
        if item._forward_cache is not None
    }
    names = {key: results._forked_name(items[key], on_step=True) for key in latest}
    values = {name: value.detach().cpu() for name, value in known.items() if isinstance(value, Tensor)}
    ranks = gather_when_done(team, (values, latest, names))
    for theirs, _, _ in ranks:
        known.update({name: value.to(device) for name, value in theirs.items() if name not in known})
    for key, both_names in {key: pair for _, _, names in ranks for key, pair in names.items()}.items():
        entries = [latest[key] for _, latest, _ in ranks if key in latest]
        value = combine([value for value, _ in entries], entries[0][1]).to(device)
        known.update(dict.fromkeys(both_names, value))
        if key in items:
            items[key]._forward_cache = value


def sync_epoch_values(trainer: Any, results: Any, team: Team) -> None:
    """Computes each epoch value from the workers that logged it, so that reading it later communicates nothing."""
    ranks = gather_when_done(team, {key: _describe(item) for key, item in _shared_items(results) if item.meta.on_epoch})
    for key in sorted(set().union(*ranks)):
        logged: list[_Logged] = [items[key] for items in ranks if key in items]
        first = logged[0]
        synced = first.total is None or first.meta.sync.should
        if len(logged) == len(ranks) and (not synced or all(entry.computed for entry in logged)):
            continue
        if key not in results:
            first.meta.sync.fn = trainer.strategy.reduce
            first.meta.sync.should = first.meta.sync.should  # The setter binds the function.
            results[key] = first.kind(first.meta, first.total is not None)
        elif not synced and not results[key].has_reset:
            continue
        item = results[key]
        item.has_reset = False
        if first.total is None:
            if "value" not in vars(item):
                item.value = trainer.lightning_module.get_submodule(first.meta.metric_attribute)
            item.value._computed = None
            item._computed = item.value.compute()
        else:
            item._computed = _reduce(logged if synced else [first]).to(trainer.strategy.root_device)


def _shared_items(results: Any) -> list[tuple[str, Any]]:
    """Values for rank 0 alone, or for a process group of the user's, stay Lightning's business."""
    items = results.valid_items()
    return [(key, item) for key, item in items if not item.meta.sync.rank_zero_only and item.meta.sync.group is None]


def _describe(item: Any) -> _Logged:
    meta = copy.copy(item.meta)
    meta.sync = replace(meta.sync, fn=None)  # Without its link to the strategy.
    total = item.value.detach().cpu() if item.is_tensor else None
    weight = item.cumulated_batch_size.cpu() if hasattr(item, "cumulated_batch_size") else None
    return _Logged(type(item), meta, item._computed is not None, total, weight)


def _reduce(logged: list[_Logged]) -> Tensor:
    totals = [entry.total for entry in logged if entry.total is not None]
    if weights := [entry.weight for entry in logged if entry.weight is not None]:
        return combine(totals, "sum") / combine(weights, "sum")
    return combine(totals, logged[0].meta.sync.op)
