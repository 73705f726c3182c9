"""A local copy of a sparse table, of which an exchange moves only the rows that changed."""

import itertools
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam
from typing_extensions import override

from lightning_hogwild.sharing.arena import Arena, Form
from lightning_hogwild.sharing.inventory import Place
from lightning_hogwild.sharing.merge import BLOCK, Array, Rule, working_dtype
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


class Stamps:
    """A shared number for each row of a table. Whoever writes rows gives them a new one afterwards."""

    def __init__(self, shared: Tensor, writer: int, writers: int) -> None:
        self._shared = shared.numpy()
        self._seen = self._shared.copy()
        self._numbers = itertools.count(writers + writer, writers)

    @staticmethod
    def form(table: Form) -> Form:
        return Form(table.shape[:1], (1,), torch.int32)

    def mark(self, rows: Rows) -> None:
        """The writer must read these rows afterwards, since this hides another's mark on them."""
        self._shared[rows] = self._seen[rows] = next(self._numbers) % 2**31

    def take_news(self) -> Rows:
        """The rows that others have written since the last call."""
        rows = np.flatnonzero(self._shared != self._seen)
        self._seen[rows] = self._shared[rows]
        return rows


class RowCopy(Copy):
    """Learns its own rows from the gradients, and the others' from the stamps."""

    def __init__(self, place: Place, arena: Arena, transfer: Transfer, rule: Rule, stamps: Stamps) -> None:
        super().__init__([place], transfer)
        self._rule, self._stamps, self._table, self._form = rule, stamps, place.tensor, arena.forms[place.name]
        if self._table.is_shared() or not self._table.untyped_storage().resizable():  # Another worker's too.
            place.point_at(self._table.detach().clone())
        self._shared, self._base = arena.shared(place.name), self._form.empty()
        self._drift = rule.new_drift(self._base)
        self._touched: list[Tensor] = []
        self._check_all, self._address = False, self._table.data_ptr()
        self._hook = self._table.register_post_accumulate_grad_hook(self._note_rows)
        width = self._form.width
        self._height = max(1, BLOCK // width)
        chunk = Form((self._height, width), (width, 1), self._form.dtype)
        self._chunks = chunk.empty() if self._on_host else transfer.buffer(chunk), chunk.empty(), chunk.empty()
        self._drift_chunk = chunk._replace(dtype=working_dtype(self._base)).empty()

    def check_all_rows(self) -> None:
        """Has the next exchange look for changes that no gradient announced."""
        self._check_all = True

    @override
    def download(self) -> None:
        (place,), table = self.places, self._table
        if place.store.get(place.key) is not table or not self._form.fits(table) or not table.is_contiguous():
            raise_untied(place, table)
        self._address = table.data_ptr()

    @override
    def merge(self) -> None:
        if self._check_all:
            own = np.ones(len(self._base), dtype=bool)
        else:
            own = np.zeros(len(self._base), dtype=bool)
            for rows in self._touched:
                own[rows.cpu().numpy()] = True
        self._touched, self._check_all = [], False
        news = self._stamps.take_news()
        for index, chunk in enumerate(self._in_chunks(np.flatnonzero(own))):
            self._merge_rows(chunk, first=index == 0)
        for chunk in self._in_chunks(news[~own[news]]):
            if np.array_equal(_bits(self._read(chunk)), _bits(_take(self._base, chunk, self._chunks[1]))):
                self._pull_rows(chunk)
            else:
                self._merge_rows(chunk)

    @override
    def pull(self) -> None:
        self._stamps.take_news()
        self._table.data.copy_(self._base.copy_(self._shared))

    @override
    def release(self) -> None:
        self._hook.remove()
        if self._on_host and self._table.data_ptr() == self._address:  # Lending it to NumPy has frozen its size.
            self._table.data = self._table.data.clone()

    def _note_rows(self, table: Tensor) -> None:
        if table.grad is not None and table.grad.is_sparse:
            self._touched.append(table.grad._indices()[0].clone())
        else:
            self._check_all = True

    def _in_chunks(self, rows: Rows) -> Iterator[Rows]:
        return (rows[start : start + self._height] for start in range(0, len(rows), self._height))

    def _merge_rows(self, rows: Rows, *, first: bool = False) -> None:
        drift = None if self._drift is None else _take(self._drift, rows, self._drift_chunk)
        base, shared = _take(self._base, rows, self._chunks[1]), _take(self._shared, rows, self._chunks[2])
        block = self._rule.block(self._read(rows), base, shared, drift)
        weight, changed = self._rule.weigh(block, self.caution, first=first)
        if self._drift is not None and drift is not None:
            _put(self._drift, rows, drift)
        change = block.change.mul_(weight).to(shared.dtype)
        written, change = (rows, change) if changed.all() else (rows[changed], change[torch.from_numpy(changed)])
        self._shared.scatter_add_(0, torch.from_numpy(written).unsqueeze(1).expand_as(change), change)
        self._stamps.mark(written)
        self._pull_rows(rows)

    def _read(self, rows: Rows) -> Tensor:
        table = self._table.data
        if self._on_host:
            return _take(table, rows, self._chunks[0])
        return self._chunks[0][: len(rows)].copy_(table[torch.from_numpy(rows).to(table.device)])

    def _pull_rows(self, rows: Rows) -> None:
        fresh, table = _take(self._shared, rows, self._chunks[0]), self._table.data
        _put(self._base, rows, fresh)
        if self._on_host:
            _put(table, rows, fresh)
        else:
            table.index_copy_(0, torch.from_numpy(rows).to(table.device), fresh.to(table.device))


def _take(table: Tensor, rows: Rows, chunk: Tensor) -> Tensor:
    return torch.index_select(table, 0, torch.from_numpy(rows), out=chunk[: len(rows)])


def _put(table: Tensor, rows: Rows, values: Tensor) -> None:
    """NumPy copies whole rows, where ``index_copy_`` goes element by element."""
    _bits(table)[rows] = _bits(values)


def _bits(matrix: Tensor) -> Array:
    """NumPy lacks bfloat16, and compares words faster than floats."""
    return matrix.view(torch.uint8 if matrix.shape[1] * matrix.itemsize % 8 else torch.int64).numpy()
