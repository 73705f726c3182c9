"""Quantised weights, and other tensors that can't be merged. Each worker has its own, outside the shared model."""

import warnings

from torch import Tensor, nn

from lightning_hogwild.core.copies.inventory import find_opaque
from lightning_hogwild.core.frozen.summaries import Summary, have_one_layout, send, summarise
from lightning_hogwild.core.workers.team import Team


class OpaqueTensors:
    """All workers compare them at meeting points, and send one whole if it differs."""

    def __init__(self, module: nn.Module, team: Team) -> None:
        self._module, self._team = module, team
        self._tensors: dict[str, Tensor] = {}
        self._last: dict[str, Summary] = {}

    def require_frozen(self) -> None:
        for name, tensor in self._tensors.items():
            if tensor.requires_grad:
                raise RuntimeError(
                    f"The parameter '{name}', a {type(tensor).__name__}, was unfrozen inside a training step, and "
                    "Hogwild can't merge it from there. Unfreeze it between epochs, or pass `strategy='ddp'`."
                )

    def sync_with_rank_zero(self) -> None:
        self._sync(keeps_changes=False)

    def take_changes(self) -> None:
        """Each tensor becomes that of the first worker which has changed it since the last meeting point."""
        self._sync(keeps_changes=True)

    def _sync(self, *, keeps_changes: bool) -> None:
        self._tensors = find_opaque(self._module)
        summaries = self._team.gather_by_rank(summarise(self._tensors))
        for name in sorted(set().union(*summaries.values())):
            maybe = {rank: own.get(name) for rank, own in summaries.items()}
            if not have_one_layout(name, maybe, is_new=name not in self._last):
                continue
            found = {rank: own[name] for rank, own in summaries.items()}
            changers = [rank for rank, one in found.items() if keeps_changes and one != self._last.get(name)]
            source = min(changers, default=0)
            if any(one != found[source] for one in found.values()):
                send(name, self._tensors[name], source, self._team)
            if self._team.rank == 0 and any(found[rank] != found[source] for rank in changers):
                warnings.warn(
                    f"The workers changed '{name}' in different ways while they trained, and a "
                    f"{type(self._tensors[name]).__name__} can't be merged. All go on with rank {source}'s. Change it "
                    "between epochs, where all workers have the same weights.",
                    stacklevel=1,
                )
            self._last[name] = found[source]
