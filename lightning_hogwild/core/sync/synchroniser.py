"""Gives all workers one module: the source's, with every worker's updates."""

import warnings
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hogwild.core.model import SharedModel
from lightning_hogwild.core.nodes.link import Link
from lightning_hogwild.core.options import Options
from lightning_hogwild.core.sync import buffers
from lightning_hogwild.core.sync.frozen import Frozen, Summaries
from lightning_hogwild.core.workers.team import Team

_STEPS_APART = 2  # For each worker. The same edit, made at another moment, differs by about so many steps.


class _Report(NamedTuple):
    batches: int
    steps_in_view: int
    trained: set[str]
    edited: set[str]
    frozen: Summaries
    buffers: buffers.Buffers | None


class Synchroniser:
    """The **source** is the lowest rank among those that have trained the most, as under DDP's ``Join``. If they have
    edits and lack different updates, the one with the newest weights comes first.

    After a synchronous step the source has all updates, and its edits followed them. Otherwise, adding the missing
    updates to a parameter that it has edited could break a constraint. So they are **held** until its next step.
    """

    def __init__(self, model: SharedModel, link: Link, team: Team, options: Options) -> None:
        self._model, self._link, self._team, self._options = model, link, team, options
        self.frozen = Frozen(model.module, team, model.shows_shared)
        self.held: dict[str, tuple[Tensor, Tensor]] = {}  # The values that all took, and what they lack.
        self.source, self.has_seen_edits, self._has_warned = 0, False, False

    def frozen_tensors(self) -> dict[str, Tensor]:
        model, trained = self._model, self._model.trained_names()
        return self.frozen.tensors({key for key, ref in model.by_id.items() if ref.name in trained})

    def take_rank_zeros(self) -> None:
        """For the end of a meeting point. The shared model has brought the parameters that it holds."""
        model, in_use = self._model, self._model.in_use
        tensors = self.frozen.tensors({key for key, ref in model.by_id.items() if ref.name in in_use})
        found = self._team.gather_by_rank((self.frozen.describe(tensors), self._describe_buffers()))
        self.frozen.level(tensors, {rank: own for rank, (own, _) in found.items()}, 0)
        self._level_buffers({rank: own for rank, (_, own) in found.items()}, 0)
        for name, (taken, missing) in list(self.held.items()):
            if name in in_use and model.refs[name].tensor.shape == taken.shape:
                missing.masked_fill_(model.arena.shared(name) != taken, 0)  # A hook has set those elements.
            else:
                del self.held[name]

    def synchronise(self, batches: int, *, prefers_newest: bool) -> None:
        """All workers call it, when all have handed in their steps. They must wait for each other afterwards.

        ``batches`` counts those that this worker has trained at their own step since the last call. With
        ``prefers_newest`` the source is the worker with the newest weights instead, if there are edits.
        """
        model, team, trained, tensors = self._model, self._team, self._model.trained, self.frozen_tensors()
        model.require_no_new_parameters()
        self._link.finish()
        own = set(trained.refs), trained.edited(), self.frozen.describe(tensors), self._describe_buffers()
        reports = team.roll_calls.gather(_Report(batches, model.exchanger.steps_in_view, *own))
        names = set().union(*(report.trained for report in reports.values()))
        edited = set().union(*(report.edited for report in reports.values()))
        differ = edited or any(report.frozen != reports[team.rank].frozen for report in reports.values())

        def merit(rank: int) -> tuple[int, int]:
            newness = reports[rank].steps_in_view if differ else 0
            return (newness, reports[rank].batches) if prefers_newest else (reports[rank].batches, newness)

        self.source = source = max(reports, key=merit)
        self.has_seen_edits |= bool(edited)
        for name in sorted(names - trained.refs.keys()):
            model.add([model.refs[name]])
        self._link.merge_added(model.arena, trained.first_values)
        seen = trained.seen()
        with model.exchanger.exchanging():
            differing = {name for name in sorted(edited) if self._write_edits(name, seen[name], reports[source])}
            if edited:
                team.roll_calls.wait_for_all()
            trained.take_shared()
        ids = {key for key, ref in model.by_id.items() if ref.name in names}
        left_out = {name for name, tensor in model.module.named_parameters() if id(tensor) in ids}
        found = {rank: {n: s for n, s in one.frozen.items() if n not in left_out} for rank, one in reports.items()}
        differing |= self.frozen.level(tensors, found, source)
        trainers = [rank for rank, report in reports.items() if report.batches]
        self._level_buffers({rank: report.buffers for rank, report in reports.items()}, source, trainers)
        if not self._has_warned and (edited or found[source]):
            # A worker that has run out of batches lacks the later edits, and that is no fault.
            self._warn(differing if batches == reports[source].batches or self._options.balance else set(), source)

    def release_held(self) -> bool:
        """Call it in an optimizer's step, which the user's constraints follow. Says if any worker may hold some."""
        model = self._model
        while self.held:
            name, (_, missing) = self.held.popitem()
            shared, locks = model.arena.shared(name), model.arena.locks
            with locks.attempt(locks.range_of(shared), self._team.health.keep_waiting_for_lock):
                shared.add_(missing)
            if dirty_rows := model.trained.dirty_rows(name):
                dirty_rows.mark_for_others(missing.any(1).nonzero().squeeze(1))
        return self.has_seen_edits

    def lacking(self, name: str, seen: Tensor) -> Tensor:
        """The updates that are in the shared model, and not yet in this worker's parameter."""
        shared = self._model.arena.shared(name)
        return shared.nan_to_num(0, 0, 0).to(seen.dtype).to(shared).sub_(seen.to(shared))

    def _write_edits(self, name: str, seen: Tensor, source: _Report) -> bool:
        """Puts the source's values into the shared model, and holds the updates that they lack.

        Returns whether this worker's edits are quite other ones.
        """
        team, trained, shared = self._team, self._model.trained, self._model.arena.shared(name)
        edits = trained.edits(name, seen).to(shared)
        message = torch.stack([trained.refs[name].tensor.data.to(shared) if name in source.edited else shared, edits])
        if team.rank == self.source and name in source.edited and (missing := self.lacking(name, seen)).any():
            self.held[name] = message[0].clone(), missing.add_(self.held[name][1] if name in self.held else 0)
        team.broadcast(message, self.source)
        if team.node.rank == 0:
            shared.copy_(message[0])
        apart, larger = float((edits - message[1]).norm()), float(max(edits.norm(), message[1].norm()))
        return apart > larger / 2 and apart > _STEPS_APART * team.size * trained.longest_step(name)

    def _describe_buffers(self) -> buffers.Buffers | None:
        return buffers.describe(self._model.module) if self._options.broadcast_buffers else None

    def _level_buffers(self, found: dict[int, buffers.Buffers | None], source: int, mean: Collection[int] = ()) -> None:
        if given := {rank: own for rank, own in found.items() if own is not None}:
            buffers.level(self._model.module, given, source, self._team, self._model.device, mean)

    def _warn(self, own: set[str], source: int) -> None:
        differing = {rank: names for rank, names in self._team.gather_by_rank(own).items() if names}
        self._has_warned = bool(differing)
        if differing and self._team.rank == 0:
            name = min(set().union(*differing.values()))
            warnings.warn(
                f"The workers have changed '{name}' in different ways outside `optimizer.step`, and all go on with "
                f"rank {source}'s values. Under DDP the ranks would drift apart. Make the same change on every rank, "
                "with the same random numbers, or make it between epochs. With `balance=True` a worker may have no "
                "batch in a step, or several, so a change that is tied to a step belongs between epochs.",
                stacklevel=1,
            )
