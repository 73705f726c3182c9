"""A local copy of a sparse table, of which an exchange moves only the rows that changed."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam

from lightning_hogwild.core.copies.inventory import TensorRef, raise_moved
from lightning_hogwild.core.copies.local_copy import NotFiniteError
from lightning_hogwild.core.memory.arena import Arena, TensorSpec
from lightning_hogwild.core.merge import rule
from lightning_hogwild.core.workers.team import Team


def changes_rows_alone(ref: TensorRef, optimizer: Optimizer | None) -> bool:
    """Whether an update leaves all rows alone that its gradient doesn't name. Momentum, for one, doesn't."""
    table = ref.tensor
    if not (ref.sparse and table.dim() == 2 and table.is_contiguous()) or ref.views or table.is_complex():
        return False
    if optimizer is None or type(optimizer) not in (SGD, Adagrad, SparseAdam):
        return False
    return not any(group.get("momentum") for group in optimizer.param_groups)


class DirtyRows:
    """A count for each worker and row of a table: how often others have written the row since it looked, up to 255."""

    def __init__(self, shared: Tensor, reader: int | None = None) -> None:
        self._counts, self._reader = shared.numpy(), reader

    @staticmethod
    def spec(table: TensorSpec, workers: int) -> TensorSpec:
        return TensorSpec((workers, table.shape[0]), (table.shape[0], 1), torch.uint8)

    def mark_for_others(self, rows: Tensor) -> None:
        """Call it after writing the rows."""
        for rank, counts in enumerate(self._counts):
            if rank != self._reader:
                counts[rows.numpy()] = counts[rows.numpy()].clip(max=254) + 1

    def writes(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(self._counts[self._reader][rows.numpy()])

    def mark_for_reader(self, rows: Tensor) -> None:
        self._counts[self._reader][rows.numpy()] = 1

    def take(self) -> Tensor:
        """The marked rows. Call it before reading them, so that a write in between marks them again."""
        counts = self._counts[self._reader]
        (rows,) = (counts > 0).nonzero()
        counts[rows] = 0
        return torch.from_numpy(rows)


class RowCopy:
    """Follows ``LocalCopy``'s equations. It learns its own rows from the gradients, and the others' from `DirtyRows`.

    The host merges those rows, since only it can pick them from the shared model. It waits for a device to send them.
    """

    overlaps = False

    def __init__(self, ref: TensorRef, arena: Arena, team: Team, weight: float | None, dirty_rows: DirtyRows) -> None:
        self.refs, self._dirty, self._weight, self._health = [ref], dirty_rows, weight, team.health
        self._shared, self._locks = arena.shared(ref.name), arena.locks
        self._seen = TensorSpec.of(ref.tensor).large()
        self.seen = [self._seen]
        self.reset()

    @property
    def has_change(self) -> bool:
        return bool(self._changes)

    def reset(self) -> None:
        self._changes: list[tuple[Tensor, Tensor]] = []  # Rows and their change, on the host.
        self._seen.copy_(self._table).nan_to_num_(0, 0, 0)
        self._longest = 0.0
        self._unsent = rule.Steps(0, 0)  # The steps whose change met a busy lock.

    def longest_step(self, ref: TensorRef) -> float:
        return self._longest

    def before_update(self) -> None:
        gradient, table = self.refs[0].tensor.grad, self._table
        if gradient is not None and gradient.is_sparse:
            self._rows = gradient._indices()[0].unique()
        else:
            self._rows = torch.arange(0 if gradient is None else len(table), device=table.device)
        self._before = table.index_select(0, self._rows)

    def after_update(self, *, with_edits: bool = False) -> None:
        if with_edits:
            self._changes, table = [], self._table.cpu()
            rows = (table != self._seen).any(1).nonzero().squeeze(1)
            before, after = self._seen[rows], table[rows]
        else:
            rows, before, after = self._rows.cpu(), self._before.cpu(), self._table.index_select(0, self._rows).cpu()
        change = after.to(rule.working_dtype(after.dtype)) - before
        if not math.isfinite(change.sum()) and not change.masked_fill_(after == before, 0).isfinite().all():
            raise NotFiniteError(self.refs[0].name)
        self._changes.append((rows, change))

    def start(self, steps: rule.Steps, merged: Callable[[bool], None], *, hands_in: bool = False) -> None:
        rows, change = self._sum_of_changes()
        steps, weight, self._unsent = steps.after(self._unsent), self._weight or steps.weight, rule.Steps(0, 0)
        self._longest, seen = max(self._longest, float(change.norm())), self._seen.index_select(0, rows)
        weighed = change * weight if weight else self._weigh(rows, change, seen, steps)
        should_retry = self._health.keep_waiting_for_lock if hands_in else lambda waited: False
        with self._locks.attempt(self._locks.range_of(self._shared), should_retry) as locked:
            if not locked:
                self._changes, self._unsent = [(rows, change)], steps
                merged(False)
                return
            self._shared.index_copy_(0, rows, self._shared.index_select(0, rows).add_(weighed))
        self._dirty.mark_for_others(rows)
        self._seen.index_copy_(0, rows, seen.add_(change))
        merged(True)
        if weight or seen.dtype != self._shared.dtype:  # Even a row that nobody else wrote differs then.
            self._dirty.mark_for_reader(rows)
        if not hands_in:
            self._pull()

    def finish(self, *, corrects: bool = True) -> None:
        """Nothing runs in the background."""

    def release(self) -> None:
        """It holds nothing but memory."""

    @property
    def _table(self) -> Tensor:
        if not TensorSpec.of(self._seen).fits(table := self.refs[0].tensor.data):
            raise_moved(self.refs[0].name)
        return table

    def _sum_of_changes(self) -> tuple[Tensor, Tensor]:
        changes, self._changes = self._changes, []
        if len(changes) == 1:
            return changes[0]
        named, parts = map(torch.cat, zip(*changes, strict=True))
        rows, places = named.unique(return_inverse=True)
        return rows, parts.new_zeros(len(rows), parts.shape[1]).index_add_(0, places, parts)

    def _pull(self) -> None:
        """Brings in the rows that others have written, and keeps this worker's edits."""
        table, rows = self._table, self._dirty.take()
        on_device = rows.to(table.device)
        edits = table.index_select(0, on_device).cpu().sub_(self._seen.index_select(0, rows))
        target = self._shared.index_select(0, rows).to(table.dtype).nan_to_num_(0, 0, 0)
        self._seen.index_copy_(0, rows, target)
        table.index_copy_(0, on_device, edits.add_(target).to(table.device))

    def _weigh(self, rows: Tensor, change: Tensor, seen: Tensor, steps: rule.Steps) -> Tensor:
        """What the shared model takes of the change. A row's workers are those that wrote it, which are seldom all."""
        writes = self._dirty.writes(rows)
        contested = writes.nonzero().squeeze(1)
        own, before, rows, writes = (one.index_select(0, contested) for one in (change, seen, rows, writes))
        factors = rule.factors(rule.lengths(own), rule.longest_steps(before), steps.own, writes.unsqueeze(1) + 1.0)
        marks = torch.ne(self._shared.index_select(0, rows).to(seen.dtype), before, out=torch.empty_like(own))
        return change.index_copy(0, contested, own.mul_(rule.shares(marks, factors.held_back)))
