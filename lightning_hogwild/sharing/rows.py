"""A local copy of a sparse table, of which an exchange moves only the rows that changed."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam
from typing_extensions import override

from lightning_hogwild.sharing.arena import Arena, Form
from lightning_hogwild.sharing.blocks import BLOCK, Block, Scratch
from lightning_hogwild.sharing.inventory import Place
from lightning_hogwild.sharing.rules import Array, Rule, working_dtype
from lightning_hogwild.sharing.ties import Copy, raise_untied
from lightning_hogwild.sharing.transfer import Transfer

Rows = npt.NDArray[np.intp]


def changes_rows_alone(place: Place, optimizer: Optimizer | None) -> bool:
    """Whether an update leaves all rows alone that its gradient doesn't name. Momentum, for one, doesn't."""
    tensor = place.tensor
    if not (place.sparse and tensor.dim() == 2 and tensor.is_contiguous() and tensor.requires_grad) or place.twins:
        return False
    if optimizer is None or type(optimizer) not in (SGD, Adagrad, SparseAdam) or tensor.is_complex():
        return False
    return not any(group.get("momentum") for group in optimizer.param_groups)


class Notices:
    """A flag for each worker and row of a table, which says that another has written the row since it looked."""

    def __init__(self, shared: Tensor, reader: int | None = None) -> None:
        flags = list(shared.numpy())
        self._own = np.zeros(0, dtype=bool) if reader is None else flags.pop(reader)
        self._others = flags

    @staticmethod
    def form(table: Form, workers: int) -> Form:
        return Form((workers, table.shape[0]), (table.shape[0], 1), torch.bool)

    def post(self, rows: Rows) -> None:
        """Call it after writing the rows."""
        for flags in self._others:
            flags[rows] = True

    def take(self) -> Rows:
        """Call it before reading the rows, so that a write in between is noticed again."""
        (rows,) = self._own.nonzero()
        self._own[rows] = False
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


class RowCopy(Copy):
    """Learns its own rows from the gradients, and the others' from their notices."""

    def __init__(
        self, place: Place, arena: Arena, transfer: Transfer, rule: Rule, scratch: Scratch, notices: Notices
    ) -> None:
        super().__init__([place], transfer)
        self._rule, self._notices, self._table, self._form = rule, notices, place.tensor, arena.forms[place.name]
        self._scratch = scratch
        if self._on_host:
            place.point_at(self._form.large().copy_(self._table.detach()))
        self._find()
        self._shared, self._base = _HostRows(arena.shared(place.name)), _HostRows(self._form.large())
        drift = self._form._replace(dtype=working_dtype(self._table))
        self._drift = drift.large().zero_().numpy() if rule.adapts else None
        self._touched: list[Tensor] = []
        self._is_own = np.zeros(len(self._table), dtype=bool)
        self._check_all = False
        self._hook = self._table.register_post_accumulate_grad_hook(self._note_rows)
        width = self._form.width
        self._height = max(1, BLOCK // width)
        chunk = Form((self._height, width), (width, 1), self._form.dtype)
        self._local_chunk = _HostRows(chunk.empty() if self._on_host else transfer.buffer(chunk))
        self._base_chunk, self._shared_chunk = _HostRows(chunk.empty()), _HostRows(chunk.empty())

    def check_all_rows(self) -> None:
        """Has the next exchange look for changes that no gradient announced."""
        self._check_all = True

    @override
    def download(self) -> None:
        (place,), table = self.places, self._table
        if place.store.get(place.key) is not table or not self._form.fits(table) or not table.is_contiguous():
            raise_untied(place, table)
        if not self._on_host or table.data_ptr() != self._address:
            self._find()

    @override
    def merge(self) -> None:
        is_own, news = self._is_own, self._notices.take()
        self._mark_own_rows()
        shared_with_me = is_own[news]
        contested = news[shared_with_me]
        is_own[contested] = False
        (alone,) = is_own.nonzero()
        is_own[alone] = False
        for rows in self._in_chunks(alone):
            self._add(rows) if self._rule.plan.weight == 1 else self._merge(rows)
        for rows in self._in_chunks(contested):
            self._merge(rows)
        for rows in self._in_chunks(news[~shared_with_me]):
            if self._differences(rows).any():  # Changed without a gradient, as by `max_norm`.
                self._merge(rows)
            else:
                self._pull(rows)

    @override
    def pull(self) -> None:
        self._notices.take()
        self._table.data.copy_(self._base.matrix.copy_(self._shared.matrix))

    @override
    def release(self) -> None:
        self._hook.remove()
        if self._on_host and self._table.data_ptr() == self._address:
            self._table.data = self._table.data.clone()

    def _find(self) -> None:
        self._local = (_HostRows if self._on_host else _DeviceRows)(self._table.data)
        self._address = self._table.data_ptr()

    def _note_rows(self, table: Tensor) -> None:
        if table.grad is not None and table.grad.is_sparse:
            self._touched.append(table.grad._indices()[0].clone())
        else:
            self._check_all = True

    def _mark_own_rows(self) -> None:
        if self._check_all:
            for rows in self._in_chunks(np.arange(len(self._is_own))):
                self._is_own[rows] = self._differences(rows).any(1)
        else:
            for touched in self._touched:
                self._is_own[touched.numpy(force=True)] = True
        self._touched, self._check_all = [], False

    def _in_chunks(self, rows: Rows) -> Iterator[Rows]:
        return (rows[start : start + self._height] for start in range(0, len(rows), self._height))

    def _read(self, rows: Rows) -> None:
        self._local.read(rows, self._local_chunk)
        self._base.read(rows, self._base_chunk)

    def _differences(self, rows: Rows) -> Array:
        self._read(rows)
        differs: Array = self._local_chunk.words(len(rows)) != self._base_chunk.words(len(rows))
        return differs

    def _add(self, rows: Rows) -> None:
        """Rows that nobody else has changed arrive whole, and then need no pull."""
        self._read(rows)
        self._base.write(rows, self._local_chunk)
        block = self._block(rows)
        self._write(rows, block.change, block.find_change())

    def _merge(self, rows: Rows) -> None:
        self._read(rows)
        self._shared.read(rows, self._shared_chunk)
        rule, block = self._rule, self._block(rows)
        if self._drift is not None:
            block.drift = torch.from_numpy(drift := self._drift[rows])
        change, weights, size = block.weigh(rule.plan, rule)
        if self._drift is not None:
            self._drift[rows] = drift
        self._write(rows, change.mul_(weights), size)
        self._pull(rows)

    def _block(self, rows: Rows) -> Block:
        chunks = self._local_chunk, self._base_chunk, self._shared_chunk
        local, base, shared = (chunk.matrix[: len(rows)] for chunk in chunks)
        return Block(local, base, shared, self._scratch)

    def _write(self, rows: Rows, change: Tensor, size: Array) -> None:
        if not size.all():  # Adding zero to a row would race with a worker that has changed it.
            rows, change = rows[size > 0], change[torch.from_numpy(size > 0)]
        self._shared.matrix.index_add_(0, torch.from_numpy(rows), change.to(self._form.dtype))
        self._notices.post(rows)

    def _pull(self, rows: Rows) -> None:
        self._shared.read(rows, self._local_chunk)
        self._base.write(rows, self._local_chunk)
        self._local.write(rows, self._local_chunk)
