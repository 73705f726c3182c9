"""The workers of one run."""

from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_hogwild.core.workers.control import ControlBlock
from lightning_hogwild.core.workers.deaths import Deaths
from lightning_hogwild.core.workers.health import Health
from lightning_hogwild.core.workers.journal import Journal
from lightning_hogwild.core.workers.node import Node
from lightning_hogwild.core.workers.roll_calls import RollCalls
from lightning_hogwild.core.workers.roster import Roster
from lightning_hogwild.core.workers.transport import Gloo, Transport
from lightning_hogwild.core.workers.user_collectives import UserCollectives

T = TypeVar("T")


@dataclass
class WorkerStats:
    """Running totals for one worker: seconds of exchanging and of waiting for others, and optimizer steps."""

    exchanging: float = 0.0
    waiting: float = 0.0
    updates: int = 0
    missed: int = 0  # Summed over the updates: the others' updates between reading the weights and writing the change.


class Team(Transport):
    """The ranks of the default process group. It sends their messages, and has a part for each other job.

    The messages go over gloo. With ``min_workers`` below their number they go over a :class:`Roster`, and "every
    worker" means every living one.
    """

    def __init__(
        self, node_rank: int | str = 0, timeout: timedelta | None = None, min_workers: int | None = None
    ) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        min_workers, roster = min_workers or self.size, Roster.current()
        if min_workers < self.size and roster is None:
            with closing(Node(node_rank, timeout)) as node:
                roster = Roster(node.gather)
        self.node = node = Node(node_rank, timeout, roster.gather if roster else None)
        self._transport = roster or Gloo(node.world)
        self.control = control = ControlBlock(self.rank, self.size, node.members, node.gather)
        self.stats, self.journal, self.collectives = WorkerStats(), Journal(control), UserCollectives(control)
        self.health = Health(control, node, roster, min_workers, timeout)
        self.deaths = Deaths(control, self.health, self.journal, timeout)
        by_notes = node.count == 1 and roster is None
        self.roll_calls = RollCalls(control, self.health, self.collectives, self.gather_by_rank, by_notes=by_notes)

    @property
    @override
    def living(self) -> list[int]:
        return self._transport.living

    @override
    def gather_by_rank(self, item: T) -> dict[int, T]:
        try:
            return self._transport.gather_by_rank(item)
        finally:
            self.collectives.forget()  # The gather may have been one on the default group.

    @override
    def add_up(self, tensor: Tensor) -> None:
        self._transport.add_up(tensor)

    @override
    def broadcast(self, tensor: Tensor, source: int) -> None:
        self._transport.broadcast(tensor, source)

    def close(self) -> None:
        self.health.close()
        self.node.close()
        self.control.close()
