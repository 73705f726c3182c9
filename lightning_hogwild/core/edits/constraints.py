"""Keeps the module's constraints at a meeting point, where no step follows that would apply them again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hogwild.core.edits.handler import Edits
from lightning_hogwild.core.model import SharedModel
from lightning_hogwild.core.workers.team import Team

_MOST_EXCHANGES_MISSING = 8  # For each worker.


class _Report(NamedTuple):
    constrained: set[str]
    jumps_seen: int
    steps_seen: int
    outdated: set[str]


class Constraints:
    """The shared model is a sum of steps, and may lie just outside a constraint.

    So all workers take the constrained tensors from one of them, as its own code left them. Those lack the others' last
    steps, which are set aside and come back when training goes on.
    """

    def __init__(self, model: SharedModel, edits: Edits, team: Team) -> None:
        self._model, self._edits, self._team = model, edits, team
        self._set_aside: dict[str, tuple[Tensor, Tensor]] = {}  # The values that all took, and the shared model's.

    def is_fresh(self, steps_seen: int, steps: int) -> bool:
        """Whether weights that include so many of all workers' ``steps`` may stand for the shared model."""
        return steps - steps_seen <= _MOST_EXCHANGES_MISSING * self._team.size * self._model.exchanger.period

    @contextmanager
    def keeping(self, steps_seen: int) -> Iterator[None]:
        """All workers enter it, and take the shared model's values inside."""
        model, edits, team = self._model, self._edits, self._team
        reports = team.gather_by_rank(_Report(edits.to_keep, edits.jumps_seen, steps_seen, edits.outdated()))
        most = max(report.steps_seen for report in reports.values())
        ranking = {rank: (self.is_fresh(r.steps_seen, most), r.jumps_seen, r.steps_seen) for rank, r in reports.items()}
        source = max(ranking, key=ranking.__getitem__)
        names = set().union(*(report.constrained for report in reports.values())) - reports[source].outdated
        own = {name: model.refs[name].tensor.data.clone() for name in sorted(names) if name in model.refs}
        yield
        for name, values in own.items():
            team.broadcast(values, source)
            model.refs[name].tensor.data.copy_(values)
            if team.node.rank == 0:
                self._set_aside[name] = values.cpu(), model.arena.shared(name).clone()
        if own:
            edits.fetch_soon()

    def put_back(self) -> None:
        """Call it when every worker has the meeting point's weights. An element that a hook has changed stays so."""
        arena = self._model.arena
        while self._set_aside:
            name, (taken, merged) = self._set_aside.popitem()
            if name in arena.specs and arena.specs[name].fits(taken):
                shared = arena.shared(name)
                shared.copy_(torch.where(shared == taken, merged, shared))
