"""A local copy of a sparse table, of which an exchange moves only the rows that changed."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam

from lightning_hogwild.core.copies.inventory import TensorRef, raise_moved
from lightning_hogwild.core.copies.layout import MergeSettings
from lightning_hogwild.core.copies.local_copy import NotFiniteError
from lightning_hogwild.core.memory.arena import Arena, TensorSpec
from lightning_hogwild.core.memory.locks import ShouldRetry
from lightning_hogwild.core.merge import rule

Rows = npt.NDArray[np.intp]
Array = npt.NDArray[Any]

_CHUNK = 1 << 18  # Elements merged at a time.


def changes_rows_alone(ref: TensorRef, optimizer: Optimizer | None, *, optimizers_exist: bool) -> bool:
    """Whether an update leaves all rows alone that its gradient doesn't name. Momentum, for one, doesn't."""
    tensor = ref.tensor
    if not (ref.sparse and tensor.dim() == 2 and tensor.is_contiguous() and tensor.requires_grad):
        return False
    if ref.views or tensor.is_complex():
        return False
    if not optimizers_exist:  # Assume the usual. The arrays of a dense exchange might not fit beside a large table.
        return True
    if optimizer is None or type(optimizer) not in (SGD, Adagrad, SparseAdam):
        return False
    return not any(group.get("momentum") for group in optimizer.param_groups)


class DirtyRows:
    """A count for each worker and row of a table: how often others have written the row since it looked, up to 255."""

    def __init__(self, shared: Tensor, reader: int | None = None) -> None:
        counts = list(shared.numpy())
        self._own = np.zeros(0, dtype=np.uint8) if reader is None else counts.pop(reader)
        self._others = counts

    @staticmethod
    def spec(table: TensorSpec, workers: int) -> TensorSpec:
        return TensorSpec((workers, table.shape[0]), (table.shape[0], 1), torch.uint8)

    def mark_for_others(self, rows: Rows) -> None:
        """Call it after writing the rows."""
        for counts in self._others:
            counts[rows] = np.minimum(counts[rows], 254) + 1

    def mark_for_all(self) -> None:
        """Call it after writing the whole table."""
        for counts in (self._own, *self._others):
            np.maximum(counts, 1, out=counts)

    def put_back(self, rows: Rows, writes: Array) -> None:
        """Marks these rows again, after a merge that found the lock busy."""
        self._own[rows] = np.maximum(writes, 1)

    def take_among(self, rows: Rows) -> Array:
        """Returns these rows' counts, and clears them. Call it before reading the rows."""
        writes: Array = self._own[rows]
        self._own[rows[writes > 0]] = 0
        return writes

    def take(self) -> Rows:
        """Call it before reading the rows, so that a write in between marks them again."""
        (rows,) = (self._own > 0).nonzero()
        self._own[rows] = 0
        return rows


class _HostRows:
    """Moves rows of a matrix on the host, each as one item. torch would go element by element."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix
        self.items = matrix.view(torch.uint8).numpy().view(f"V{matrix.shape[1] * matrix.itemsize}")[:, 0]

    def read(self, rows: Rows, chunk: "_HostRows") -> None:
        self.items.take(rows, out=chunk.items[: len(rows)], mode="clip")

    def write(self, rows: Rows, chunk: "_HostRows") -> None:
        self.items[rows] = chunk.items[: len(rows)]

    def words(self, count: int) -> Array:
        """The first rows' bits, which compare faster than floats, and equal if both are NaN."""
        return self.items[:count].view(np.uint8 if self.items.itemsize % 8 else np.int64).reshape(count, -1)


class _DeviceRows:
    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix

    def read(self, rows: Rows, chunk: _HostRows) -> None:
        chunk.matrix[: len(rows)].copy_(self.matrix[torch.from_numpy(rows).to(self.matrix.device)])

    def write(self, rows: Rows, chunk: _HostRows) -> None:
        device = self.matrix.device
        self.matrix.index_copy_(0, torch.from_numpy(rows).to(device), chunk.matrix[: len(rows)].to(device))


class RowCopy:
    """Learns its own rows from the gradients, and the others' from `DirtyRows`.

    The host merges those rows, since only it can pick them from the shared model. It waits for a device to send them.
    """

    def __init__(self, ref: TensorRef, arena: Arena, settings: MergeSettings, dirty_rows: DirtyRows) -> None:
        self.ref, self._dirty, self._table, self._spec = ref, dirty_rows, ref.tensor, arena.specs[ref.name]
        self._on_host = self._table.is_cpu
        if self._on_host:
            ref.point_at(self._spec.large().copy_(self._table.detach()))
        self._bind()
        self._shared, self._base = _HostRows(arena.shared(ref.name)), _HostRows(self._spec.large())
        self._locks, self._lock = arena.locks, arena.locks.range_of(self._shared.matrix)
        self._weight = settings.weight
        self._touched: list[Tensor] = []
        self._last_mention = np.zeros(len(self._table), dtype=np.int32)
        self._check_all = False
        self.is_held = False  # Whether it stays out of the exchanges for now.
        self._hook = self._table.register_post_accumulate_grad_hook(self._note_rows)
        self._height = max(1, _CHUNK // self._spec.shape[1])
        chunk = self._spec._replace(shape=(self._height, self._spec.shape[1]))
        self._local_chunk, self._base_chunk, self._shared_chunk = (_HostRows(chunk.empty()) for _ in range(3))
        self._work = chunk._replace(dtype=rule.working_dtype(chunk.dtype)).empty()

    def exchange(self, steps: rule.Steps, should_retry: ShouldRetry) -> bool:
        """Returns whether the whole change has arrived.

        A final exchange also looks for changes that no gradient announced, and waits for the table's lock.
        """
        self._check_table()
        if self.is_held:
            return False
        self._steps, self._should_retry = steps, should_retry if steps.final else lambda seconds: False
        self._check_all |= steps.final
        own = self._own_rows()
        writes, others = self._dirty.take_among(own), self._dirty.take()
        if self._weight in (None, 1):  # Only "mean" weighs the rows that nobody else has written.
            contested = writes > 0
            own, writes = np.concatenate([own[contested], own[~contested]]), writes[contested]
        for start in range(0, len(own), self._height):
            self._merge(own[start : start + self._height], writes[start : start + self._height])
        for rows in self._in_chunks(others):
            if self._differences(rows).any():  # Changed without a gradient, as by `max_norm`.
                self._merge(rows, np.ones(len(rows), dtype=np.uint8))
            else:
                self._pull(rows)
        return not self._touched

    def pull(self) -> None:
        """Takes the shared model's values, dropping any change since the last exchange."""
        self._check_table()
        self._dirty.take()
        self._table.data.copy_(self._base.matrix.copy_(self._shared.matrix))

    def base_of(self, index: int) -> Tensor:
        return self._base.matrix

    def rebase(self, index: int) -> None:
        """Counts the table's change from its values now."""
        self._base.matrix.copy_(self._table.data)

    def mark_all_rows(self) -> None:
        self._dirty.mark_for_all()

    def release(self) -> None:
        self._hook.remove()
        if self._on_host and self._table.data_ptr() == self._address:
            self._table.data = self._table.data.clone()

    def _check_table(self) -> None:
        ref, table = self.ref, self._table
        if not ref.holds(table) or not self._spec.fits(table) or not table.is_contiguous():
            raise_moved(ref, table)
        if not self._on_host or table.data_ptr() != self._address:
            self._bind()

    def _bind(self) -> None:
        self._local = (_HostRows if self._on_host else _DeviceRows)(self._table.data)
        self._address = self._table.data_ptr()

    def _note_rows(self, table: Tensor) -> None:
        if table.grad is not None and table.grad.is_sparse:
            self._touched.append(table.grad._indices()[0].clone())
        else:
            self._check_all = True

    def _own_rows(self) -> Rows:
        """The rows that this worker has changed, each once."""
        touched, check_all, self._touched, self._check_all = self._touched, self._check_all, [], False
        if check_all:
            chunks = self._in_chunks(np.arange(len(self._table)))
            return np.concatenate([rows[self._differences(rows).any(1)] for rows in chunks])
        rows = np.concatenate([np.zeros(0, dtype=np.intp), *(indices.numpy(force=True) for indices in touched)])
        self._last_mention[rows] = mentions = np.arange(len(rows), dtype=np.int32)  # Quicker than sorting.
        distinct: Rows = rows[self._last_mention[rows] == mentions]
        return distinct

    def _in_chunks(self, rows: Rows) -> Iterator[Rows]:
        return (rows[start : start + self._height] for start in range(0, len(rows), self._height))

    def _read(self, rows: Rows) -> None:
        self._local.read(rows, self._local_chunk)
        self._base.read(rows, self._base_chunk)

    def _differences(self, rows: Rows) -> Array:
        self._read(rows)
        differs: Array = self._local_chunk.words(len(rows)) != self._base_chunk.words(len(rows))
        return differs

    def _merge(self, rows: Rows, writes: Array) -> None:
        """``writes`` has the counts of the first rows. Nobody else has changed the rest, which arrive whole."""
        self._read(rows)
        change, weighed = self._change(rows), len(writes)
        first = rows[:weighed]
        if weighed:
            self._weigh(first, change[:weighed], writes)
        if not self._write(rows, change):
            self._dirty.put_back(first, writes)
            return
        self._base.write(rows, self._local_chunk)
        if weighed:
            self._base.write(first, self._shared_chunk)
            self._local.write(first, self._shared_chunk)

    def _weigh(self, rows: Rows, change: Tensor, writes: Array) -> None:
        """A row's workers are those that wrote it, which are seldom all."""
        if self._weight is not None:
            change.mul_(self._weight)
            return
        self._shared.read(rows, self._shared_chunk)
        base, workers = self._base_chunk.matrix[: len(rows)], torch.from_numpy(writes[:, None] + np.float32(1))
        factors = rule.factors(rule.lengths(change), rule.longest_steps(base), self._steps.own, workers)
        change.mul_(rule.shares(self._shared_chunk.matrix[: len(rows)] != base, factors.held_back))

    def _change(self, rows: Rows) -> Tensor:
        base = self._base_chunk.matrix[: len(rows)]
        difference = self._work[: len(rows)].copy_(self._local_chunk.matrix[: len(rows)]).sub_(base)
        if math.isfinite(difference.sum().item()):
            return difference
        # Either a bad update, or an infinity that the table has always held.
        if not difference.masked_fill_(base.isinf(), 0).isfinite().all():
            raise NotFiniteError(self.ref.name)
        return difference

    def _write(self, rows: Rows, change: Tensor) -> bool:
        """Leaves the sums in the shared chunk too. Returns False if the lock is busy, and keeps the rows for later."""
        with self._locks.attempt(self._lock, self._should_retry) as locked:
            if not locked:
                self._touched.append(torch.from_numpy(rows))
                return False
            self._shared.read(rows, self._shared_chunk)
            self._shared_chunk.matrix[: len(rows)].add_(change)
            self._shared.write(rows, self._shared_chunk)
        self._dirty.mark_for_others(rows)
        return True

    def _pull(self, rows: Rows) -> None:
        self._shared.read(rows, self._local_chunk)
        self._base.write(rows, self._local_chunk)
        self._local.write(rows, self._local_chunk)
