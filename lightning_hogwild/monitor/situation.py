"""What the advice has to fit."""

from dataclasses import dataclass
from inspect import signature
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

from lightning_hogwild.glue.strategy import HogwildMixin


@dataclass(frozen=True)
class Situation:
    hogwild: bool = False
    balanced: bool = False
    sync_every: int = 1
    can_balance: bool = True
    """False where ``balance=True`` would be refused, or the slow worker may be on another machine."""
    loader_workers: int | None = None
    """None unless training has one DataLoader."""

    @classmethod
    def of(cls, trainer: Any) -> "Situation":
        strategy, module, loader = trainer.strategy, trainer.lightning_module, trainer.train_dataloader
        plain = isinstance(loader, DataLoader)
        can_balance = (
            plain
            and not isinstance(loader.dataset, IterableDataset)
            and not hasattr(loader, "state_dict")
            and loader.in_order
            and module.automatic_optimization
            and "dataloader_iter" not in signature(module.training_step).parameters
            and trainer.num_nodes == 1
        )
        hogwild = isinstance(strategy, HogwildMixin)
        return cls(
            hogwild=hogwild,
            balanced=hogwild and strategy._balance,
            sync_every=strategy._options.period(trainer.world_size) if hogwild else 1,
            can_balance=can_balance,
            loader_workers=loader.num_workers if plain else None,
        )


def ddp_wrapper(trainer: Any) -> DistributedDataParallel | None:
    """The wrapper that holds several ranks in lock-step, if there is one."""
    model = trainer.strategy.model
    return model if isinstance(model, DistributedDataParallel) and trainer.world_size > 1 else None
