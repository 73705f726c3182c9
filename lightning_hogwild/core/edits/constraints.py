"""Keeps the module's constraints at a meeting point, where no step follows that would apply them again.

The shared model is a sum of steps and may lie just outside a constraint. So for the constrained tensors, all workers
take the values that one of them was left with after its own code ran. Those lack only the others' last few steps.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_hogwild.core.copies.model import SharedModel
from lightning_hogwild.core.edits.handler import Edits
from lightning_hogwild.core.workers.team import Team

_MOST_EXCHANGES_MISSING = 8  # For each worker.


def is_fresh(steps_in_view: int, steps: int, model: SharedModel, team: Team) -> bool:
    """Whether weights that include so many of all workers' ``steps`` may stand for the shared model."""
    return steps - steps_in_view <= _MOST_EXCHANGES_MISSING * team.size * model.exchanger.period


@contextmanager
def keeping_constraints(model: SharedModel, edits: Edits, team: Team, steps_in_view: int) -> Iterator[None]:
    """All workers enter it, and take the shared model's values inside."""
    reports = team.gather_by_rank((edits.to_keep, edits.writes_seen, steps_in_view, edits.missed_edits()))
    most = max(steps for _, _, steps, _ in reports.values())
    source = max(reports, key=lambda rank: (is_fresh(reports[rank][2], most, model, team), *reports[rank][1:3]))
    names = set().union(*(names for names, *_ in reports.values())) - reports[source][3]
    own = {name: model.refs[name].tensor.data.clone() for name in sorted(names) if name in model.refs}
    yield
    for name, values in own.items():
        team.broadcast(values, source)
        model.refs[name].tensor.data.copy_(values)
