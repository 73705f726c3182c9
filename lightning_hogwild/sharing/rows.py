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
from lightning_hogwild.sharing.merge import Rule, working_dtype
from lightning_hogwild.sharing.ties import Copy
from lightning_hogwild.sharing.transfer import Transfer

_CHUNK = 1 << 16  # Elements moved at a time.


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

    def mark(self, rows: Tensor) -> None:
        """The writer must read these rows afterwards, since this hides another's mark on them."""
        self._shared[rows.numpy()] = self._seen[rows.numpy()] = next(self._numbers) % 2**31

    def take_news(self) -> npt.NDArray[np.intp]:
        """The rows that others have written since the last call."""
        rows = np.flatnonzero(self._shared != self._seen)
        self._seen[rows] = self._shared[rows]
        return rows


class RowCopy(Copy):
    """Learns its own rows from the gradients, and the others' from the stamps."""

    def __init__(self, place: Place, arena: Arena, transfer: Transfer, rule: Rule, stamps: Stamps) -> None:
        super().__init__(place, arena, transfer)
        self._rule, self._stamps = rule, stamps
        self._base = self.form.empty()
        self._drift = rule.new_drift(self._base)
        self._touched: list[Tensor] = []
        self._check_all = False
        self._hook = self.tensor.register_post_accumulate_grad_hook(self._note_rows)
        width = self.form.shape[1]
        self._height = max(1, _CHUNK // width)
        chunk = Form((self._height, width), (width, 1), self.form.dtype)
        self._chunks = transfer.buffer(chunk), chunk.empty(), chunk.empty()
        self._drift_chunk = chunk._replace(dtype=working_dtype(self._base)).empty()

    def check_all_rows(self) -> None:
        """Has the next exchange look for changes that no gradient announced."""
        self._check_all = True

    @override
    def merge(self) -> None:
        news = self._stamps.take_news()
        if self._check_all:
            own = np.arange(len(self._base))
        else:
            own = np.unique(torch.cat(self._touched).cpu().numpy()) if self._touched else news[:0]
        self._touched, self._check_all = [], False
        for index, rows in enumerate(self._in_chunks(own)):
            self._merge_rows(rows, first=index == 0)
        for rows in self._in_chunks(news[~np.isin(news, own, kind="table")]):
            if torch.equal(self._read(rows), _select(self._base, rows, self._chunks[1])):
                self._pull_rows(rows)
            else:
                self._merge_rows(rows)

    @override
    def pull(self) -> None:
        self._stamps.take_news()
        self.tensor.data.copy_(self._base.copy_(self._shared))

    @override
    def release(self) -> None:
        self._hook.remove()

    def _note_rows(self, table: Tensor) -> None:
        if table.grad is not None and table.grad.is_sparse:
            self._touched.append(table.grad._indices()[0].clone())
        else:
            self._check_all = True

    def _in_chunks(self, rows: npt.NDArray[np.intp]) -> Iterator[Tensor]:
        return (torch.from_numpy(rows[start : start + self._height]) for start in range(0, len(rows), self._height))

    def _merge_rows(self, rows: Tensor, *, first: bool = False) -> None:
        drift = None if self._drift is None else _select(self._drift, rows, self._drift_chunk)
        base, shared = _select(self._base, rows, self._chunks[1]), _select(self._shared, rows, self._chunks[2])
        block = self._rule.block(self._read(rows), base, shared, drift)
        weight, whole = self._rule.weigh(block, self.caution, first=first, sparse=True)
        if self._drift is not None and drift is not None:
            self._drift.index_copy_(0, rows, drift)
        changed = slice(None) if whole else block.change.any(1)
        self._shared.index_add_(0, rows[changed], block.change.mul_(weight)[changed].to(shared.dtype))
        self._stamps.mark(rows[changed])
        self._pull_rows(rows)

    def _read(self, rows: Tensor) -> Tensor:
        if self._on_host:
            return _select(self.tensor.data, rows, self._chunks[0])
        return self._chunks[0][: len(rows)].copy_(self.tensor.data[rows.to(self.tensor.device)])

    def _pull_rows(self, rows: Tensor) -> None:
        fresh, device = _select(self._shared, rows, self._chunks[0]), self.tensor.device
        self._base.index_copy_(0, rows, fresh)
        self.tensor.data.index_copy_(0, rows.to(device), fresh.to(device))


def _select(table: Tensor, rows: Tensor, chunk: Tensor) -> Tensor:
    return torch.index_select(table, 0, rows, out=chunk[: len(rows)])
