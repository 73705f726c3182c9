"""The ways in which a worker's tensor is tied to its twin in the shared model."""

from abc import ABC, abstractmethod

from torch import Tensor
from typing_extensions import override

from lightning_hogwild.sharing.arena import Arena
from lightning_hogwild.sharing.inventory import Place
from lightning_hogwild.sharing.merge import Merger, Rule, mix_buffer
from lightning_hogwild.sharing.transfer import Transfer


class Alias:
    """The parameter lies in the shared model, and the optimizer writes there."""

    def __init__(self, place: Place, arena: Arena) -> None:
        self.place = place
        self.tensor = place.tensor
        window = arena.window(place.name)
        place.point_at(window)
        self.address = window.data_ptr()

    def release(self) -> None:
        """Gives the parameter memory of its own again."""
        if self.place.store.get(self.place.key) is self.tensor and self.tensor.data_ptr() == self.address:
            self.place.point_at(self.tensor.detach().clone())


class Copy(ABC):
    """The worker has the tensor to itself, on any device, and exchanges it with the shared model.

    An exchange is :meth:`download` for all tensors, one wait for the transfer, then :meth:`merge` for all.
    """

    def __init__(self, place: Place, arena: Arena, transfer: Transfer) -> None:
        self.place = place
        self.tensor = place.tensor
        self.form = arena.forms[place.name]
        self._shared = arena.shared(place.name)
        self._transfer = transfer
        self._on_host = self.tensor.device.type == "cpu"
        if self._on_host:
            self._move_to_private_memory()
        self._host = self.tensor.data if self._on_host else transfer.buffer(self.form)

    def download(self) -> None:
        """Finds the tensor, which user code may have moved, and starts to bring it to the host."""
        self.tensor = self.place.tensor
        if not self._on_host:
            self._transfer.copy(self._host, self.tensor.data)
        elif self.tensor.data_ptr() != self._host.data_ptr():
            if self.tensor.stride() != self.form.stride:
                self._move_to_private_memory()
            self._rebind(self.tensor.data)

    def merge(self) -> None:
        self._merge_on_host()
        self._upload()

    def pull(self) -> None:
        """Takes the shared model's values, dropping any change since the last exchange."""
        self._pull_on_host()
        self._upload()

    def _upload(self) -> None:
        if not self._on_host:
            self._transfer.copy(self.tensor.data, self._host)

    def _move_to_private_memory(self) -> None:
        """Memory that torch doesn't own outright may be another worker's too, as after ``share_memory()``."""
        tensor = self.tensor
        if tensor.stride() != self.form.stride or tensor.is_shared() or not tensor.untyped_storage().resizable():
            self.place.point_at(self.form.empty().copy_(tensor.data))

    def _rebind(self, host: Tensor) -> None:
        self._host = host

    @abstractmethod
    def _merge_on_host(self) -> None: ...

    @abstractmethod
    def _pull_on_host(self) -> None: ...


class LocalCopy(Copy):
    """A parameter, whose change is merged by the rule."""

    def __init__(self, place: Place, arena: Arena, transfer: Transfer, rule: Rule) -> None:
        super().__init__(place, arena, transfer)
        self.merger = Merger(rule, self._host, self._shared)

    @override
    def _rebind(self, host: Tensor) -> None:
        super()._rebind(host)
        self.merger.bind(host)

    @override
    def _merge_on_host(self) -> None:
        self.merger.merge()

    @override
    def _pull_on_host(self) -> None:
        self.merger.pull()


class BufferCopy(Copy):
    """A buffer, or an integer parameter, whose values are mixed. Modules rebind buffers, so none is aliased."""

    def __init__(self, place: Place, arena: Arena, transfer: Transfer) -> None:
        super().__init__(place, arena, transfer)
        self._base = self.form.empty()

    @override
    def _merge_on_host(self) -> None:
        mix_buffer(self._host, self._base, self._shared)

    @override
    def _pull_on_host(self) -> None:
        self._host.copy_(self._base.copy_(self._shared))
