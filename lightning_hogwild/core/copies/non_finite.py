"""Finds NaN and infinity in the parameters that workers update in place, where no exchange would notice them."""

import cmath
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from lightning_hogwild.core.copies.inventory import TensorRef
from lightning_hogwild.core.memory.arena import Arena
from lightning_hogwild.core.workers.team import Team

NAN_REMEDY = "Check the data and the loss, lower the learning rate, or clip gradients."

_SAMPLES = 16  # Elements of each tensor.


class NonFiniteCheck:
    """An infinity that a parameter held when training began, as a mask does, is no fault. Nor is one in a frozen one.

    After a step it looks at a few elements of each dense parameter, and at the sparse gradients. A NaN from a backward
    pass fills whole rows and all earlier layers, so the sample nearly always holds one. Any other spreads within a
    step or two, or is found by the full scan at the next meeting point.

    Of the tables named in ``by_rows`` it looks at every updated row instead, so that a meeting point needs no scan.
    """

    def __init__(self, refs: Sequence[TensorRef], arena: Arena, team: Team, by_rows: Collection[str]) -> None:
        self._team, refs = team, [ref for ref in refs if ref.tensor.itemsize > 1]  # torch has no sums in float8.
        self._shared = {ref.name: arena.shared(ref.name) for ref in refs}
        scanners = 1 if team.health.may_lose_workers else team.size  # Only rank 0 is sure to be there.
        self._own_part = (
            [name for name in self._shared if name not in by_rows][team.rank :: scanners]
            if team.rank < scanners
            else []
        )
        self._by_rows = by_rows
        self._uncounted = sorted(by_rows) if team.rank == 0 else []  # These are scanned only once.
        self._parameters = {ref.name: ref.tensor for ref in refs}
        self._infinities: dict[str, int] = {}
        extents = defaultdict(list)
        for ref in refs:
            if not ref.sparse:
                extents[ref.tensor.dtype].append((arena.start(ref.name), ref.tensor.numel() - 1))
        self._samples = []
        for dtype, pairs in extents.items():
            start, last = torch.tensor(pairs, device="cpu").split(1, dim=1)
            indices = start + last * torch.arange(_SAMPLES, device="cpu") // (_SAMPLES - 1)
            self._samples.append((arena.flat(dtype), indices.unique()))
        self._sparse = [ref.tensor for ref in refs if ref.sparse and ref.name not in by_rows]
        self._updated: dict[str, Tensor] = {}  # The rows in each table's last gradient.
        self._hooks = ExitStack()
        for name in (name for name in by_rows if self._parameters[name].requires_grad):
            hook = partial(_note_rows, self._updated, name)
            self._hooks.enter_context(self._parameters[name].register_post_accumulate_grad_hook(hook))

    def close(self) -> None:
        self._hooks.close()

    def count_infinities(self) -> None:
        """All workers call it before they train."""
        names, self._uncounted = self._own_part + self._uncounted, []
        own = {name: int(self._shared[name].isinf().sum()) for name in self._suspects(names)}
        self._infinities = {name: count for name, count in self._infinities.items() if name in self._by_rows}
        self._infinities |= {name: count for part in self._team.gather(own) for name, count in part.items()}

    def after_step(self) -> None:
        while self._updated:
            name, rows = self._updated.popitem()
            updated = self._shared[name].index_select(0, rows)
            is_fine = (lambda rows: ~rows.isnan()) if name in self._infinities else torch.isfinite
            if not cmath.isfinite(updated.sum().item()) and not is_fine(updated).all():
                self._blame_own_step(name, "NaN or infinite")
        values = [flat.index_select(0, index) for flat, index in self._samples]
        values += [_values(table.grad) for table in self._sparse if table.grad is not None]
        is_bad = cmath.isnan if self._infinities else lambda total: not cmath.isfinite(total)
        if any(is_bad(part.sum().item()) for part in values) and (found := self.find()):
            self._blame_own_step(*found)

    def scan(self, *, own_part: bool = False) -> None:
        if found := self.find(own_part=own_part):
            raise FloatingPointError(
                f"Rank {self._team.rank} found that the shared parameter '{found[0]}' is {found[1]}. {NAN_REMEDY} "
                "`HogwildStrategy(local_copy=True)` stops at the worker and the step that cause it."
            )

    def find(self, *, own_part: bool = False) -> tuple[str, str] | None:
        """The first bad parameter's name, and what is wrong with it."""
        for name in self._suspects(self._own_part if own_part else list(self._shared)):
            values = self._shared[name]
            if values.isnan().any():
                return name, "NaN"
            if self._parameters[name].requires_grad and values.isinf().sum() > self._infinities.get(name, 0):
                return name, "NaN or infinite"
        return None

    def _suspects(self, names: list[str]) -> list[str]:
        return [name for name in names if not cmath.isfinite(self._shared[name].sum().item())]

    def _blame_own_step(self, name: str, fault: str) -> NoReturn:
        gradient = self._parameters[name].grad
        if gradient is None or _values(gradient).isfinite().all():
            time.sleep(1)  # Probably another worker's doing: let that one say so first.
        self._team.health.check()
        raise FloatingPointError(
            f"The shared parameter '{name}' is {fault} after rank {self._team.rank}'s update. {NAN_REMEDY} "
            "`HogwildStrategy(local_copy=True)` keeps such an update out of the shared model."
        )


def _note_rows(updated: dict[str, Tensor], name: str, table: Tensor) -> None:
    if (gradient := table.grad) is not None:
        updated[name] = gradient._indices()[0] if gradient.is_sparse else torch.arange(len(table), device="cpu")


def _values(gradient: Tensor) -> Tensor:
    return gradient._values() if gradient.is_sparse else gradient
