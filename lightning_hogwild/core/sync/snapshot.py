"""Copies on the host of what a worker's own code can change in the module, to go back to."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor
from typing_extensions import override

from lightning_hogwild.core.copies.subclasses import is_opaque
from lightning_hogwild.core.model import SharedModel
from lightning_hogwild.core.sync.buffers import find_buffers, overwrite


class Snapshot:
    """The buffers, and these trained and frozen parameters."""

    def __init__(self, model: SharedModel, trained: Collection[str], frozen: Collection[Tensor]) -> None:
        self._module = model.module
        parameters = [*(model.refs[name].tensor for name in trained), *(t for t in frozen if not is_opaque(t))]
        self._parameters = [(tensor, _on_host(tensor)) for tensor in parameters]
        self._buffers = {name: _on_host(buffer.tensor) for name, buffer in find_buffers(model.module).items()}

    def by_id(self) -> dict[int, Tensor]:
        """By the id of the module's tensor. It reads nothing from a device."""
        buffers = {id(one.tensor): self._buffers.get(name) for name, one in find_buffers(self._module).items()}
        values = {key: value for key, value in buffers.items() if value is not None}
        return values | {id(tensor): value for tensor, value in self._parameters}

    def holds(self, tensors: Iterable[Tensor]) -> bool:
        return set(map(id, tensors)) <= {id(tensor) for tensor, _ in self._parameters}

    def buffers_have_changed(self) -> bool:
        now = find_buffers(self._module)
        return any(name in now and not torch.equal(now[name].tensor.cpu(), own) for name, own in self._buffers.items())

    def restore(self) -> None:
        for tensor, saved in self._parameters:
            overwrite(tensor, saved)
        for name, buffer in find_buffers(self._module).items():
            if (values := self._buffers.get(name)) is None:
                continue
            if values.shape == buffer.tensor.shape:
                if not torch.equal(buffer.tensor.cpu(), values):
                    overwrite(buffer.tensor, values)
            elif buffer.is_persistent:
                path, _, key = name.rpartition(".")
                self._module.get_submodule(path).register_buffer(key, values.to(buffer.tensor.device))


class OwnChanges(Snapshot):
    """A worker's edits, buffers and frozen parameters. All steps must be handed in, now and at :meth:`restore`."""

    def __init__(self, model: SharedModel, frozen: Collection[Tensor]) -> None:
        self._trained, edited = model.trained, model.trained.edited()
        self._seen = {name: _on_host(values) for name, values in model.trained.seen().items() if name in edited}
        self._known = set(model.trained.group_of)
        super().__init__(model, edited, frozen)

    @override
    def restore(self) -> None:
        """The steps since then count as another worker's, which an edited parameter gets in its next exchange."""
        self._trained.take_shared()
        thawed = self._trained.group_of.keys() - self._known
        self._parameters = [(tensor, values) for tensor, values in self._parameters if id(tensor) not in thawed]
        super().restore()
        for name, values in self._trained.seen().items():
            if name in self._seen:
                values.copy_(self._seen[name])
                if dirty_rows := self._trained.dirty_rows(name):
                    dirty_rows.mark_for_others(torch.arange(len(values), device="cpu"))


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.data.to("cpu", copy=True)
