"""Local copies that are exchanged at the same moments."""

from collections.abc import Collection
from dataclasses import dataclass, field

from torch.optim import Optimizer

from lightning_hogwild.core.copies.dense import DenseCopies
from lightning_hogwild.core.copies.rows import RowCopy
from lightning_hogwild.core.workers.journal import Marks


@dataclass(eq=False)
class Lane:
    """When a GAN's discriminator has stepped, the generator's backward pass may be still to come, and needs the weights
    of its forward pass. So each of several optimizers has a lane for its parameters, which is exchanged in its own
    steps. The common lane has no optimizers, holds the rest, and counts every step.
    """

    optimizers: frozenset[Optimizer] = frozenset()
    dense: list[DenseCopies] = field(default_factory=list)
    tables: list[RowCopy] = field(default_factory=list)
    steps: int = 0
    is_due: bool = False
    is_outdated: bool = False  # Whether it must take the shared values in its next step.
    is_in_flight: bool = False
    steps_merged: int = 0
    total_steps_seen: int = 0  # The common lane's steps, at this one's last exchange.
    others_steps_seen: int = 0
    # Its steps that are wholly in the shared model, and the journal's marks then.
    arrived: tuple[int, Marks] = (0, Marks())
    has_exchanged: bool = False  # Since it last pulled.

    def takes_part(self, stepped: Collection[Optimizer]) -> bool:
        """If ``stepped`` is empty, all optimizers count as stepped."""
        return not (stepped and self.optimizers and self.optimizers.isdisjoint(stepped))
