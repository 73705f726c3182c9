"""Local copies that are exchanged at the same moments."""

from dataclasses import dataclass, field

from torch.optim import Optimizer

from lightning_hogwild.core.copies.dense import DenseCopies
from lightning_hogwild.core.copies.rows import RowCopy


@dataclass(eq=False)
class Lane:
    """Under a Trainer there is one, which is exchanged between batches.

    A hand-written loop has no such moment. When a GAN's discriminator has stepped, the generator's backward pass is
    still to come, and needs the weights of its forward pass. So each optimizer's parameters have a lane, which is
    exchanged after that optimizer's steps. The common lane has no optimizers, holds the rest, and counts every step.
    """

    optimizers: frozenset[Optimizer] = frozenset()
    dense: list[DenseCopies] = field(default_factory=list)
    tables: list[RowCopy] = field(default_factory=list)
    steps: int = 0
    is_due: bool = False
    is_in_flight: bool = False
    steps_merged: int = 0
    total_steps_seen: int = 0  # The common lane's steps, at this one's last exchange.
    others_steps_seen: int = 0
    has_exchanged: bool = False  # Since it last pulled.
