"""Who trains, and for how long, so that all contenders see the same samples and are evaluated at the same ones."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from lightning_hogwild.compare.job import UsageError

EVALUATIONS = 10
WARM_UP_BATCHES = 3  # Of each worker, off the clock. DDP rebuilds its buckets in the second.


@dataclass(frozen=True)
class Request:
    target: str
    accelerator: str
    devices: int
    batches: int
    monitor: str
    higher_is_better: bool
    simulate: bool
    seed: int


@dataclass(frozen=True)
class Facts:
    """What two batches on one device have shown."""

    epoch_batches: float  # Those that the loader has. Infinite if unknown.
    batch_size: int
    accumulation: int
    is_sparse: bool
    has_plateau_scheduler: bool
    obstacle_to_balance: str | None
    namespace: str = "lightning.pytorch"


@dataclass(frozen=True)
class Plan:
    """Its batches are those of all workers together."""

    epochs: int
    epoch_batches: int
    batches_between_evaluations: int

    @property
    def batches(self) -> int:
        return self.epochs * self.epoch_batches

    @classmethod
    def of(cls, request: Request, facts: Facts) -> "Plan":
        """Each epoch is cut to whole optimizer steps of all workers. So no shard is padded, and no step is short."""
        step = request.devices * facts.accumulation
        least = step * (WARM_UP_BATCHES + 2)
        if request.batches < least:
            raise UsageError(f"{request.batches} batches are too few to compare. Pass `--batches {least}` or more.")
        if facts.epoch_batches < step:
            raise UsageError(
                f"An epoch has {facts.epoch_batches} whole batches, and one step of all workers takes {step}. Use more "
                "data, a smaller batch or fewer devices."
            )
        steps = request.batches // step
        epochs = math.ceil(steps / (facts.epoch_batches // step)) if facts.epoch_batches < math.inf else 1
        evaluations = min(math.ceil(EVALUATIONS / epochs), max(steps // epochs // (WARM_UP_BATCHES + 1), 1))
        between = steps // epochs // evaluations * step
        return cls(epochs, between * evaluations, between)


@dataclass(frozen=True)
class Contender:
    kind: Literal["One device", "DDP", "Hogwild"]
    workers: int
    rule: Literal["sqrt", "linear"] | None = None  # By which DDP's rate is scaled.
    balance: bool = False
    finds_unused: bool = False

    @property
    def name(self) -> str:
        factor = {None: 1, "sqrt": math.sqrt(self.workers), "linear": self.workers}[self.rule]
        return f"DDP, rate x {factor:.3g}" if self.kind == "DDP" else self.kind + ", balance=True" * self.balance

    def strategy_arguments(self, facts: Facts, *, on_gpu: bool) -> dict[str, object]:
        if self.kind != "DDP":
            return {"balance": True} if self.balance else {}
        arguments: dict[str, object] = {"gradient_as_bucket_view": True}
        if self.finds_unused:
            arguments["find_unused_parameters"] = True
        if facts.is_sparse and on_gpu:  # NCCL can't reduce sparse gradients.
            arguments["process_group_backend"] = "gloo"
        return arguments

    def scaler_arguments(self, facts: Facts) -> dict[str, object]:
        size = facts.batch_size
        return {"base_batch_size": size * facts.accumulation, "rule": self.rule, "loader_batch_size": size}


def first_contenders(workers: int) -> list[Contender]:
    ddp = Contender("DDP", workers)
    scaled = [replace(ddp, rule="sqrt"), replace(ddp, rule="linear")]
    return [Contender("One device", 1), Contender("Hogwild", workers), ddp, *scaled]
