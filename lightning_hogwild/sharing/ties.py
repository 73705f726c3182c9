"""The ways in which a worker's tensor is tied to its twin in the shared model."""

from abc import ABC, abstractmethod
from typing import NoReturn

from torch import Tensor
from typing_extensions import override

from lightning_hogwild.sharing.arena import Arena
from lightning_hogwild.sharing.inventory import Place
from lightning_hogwild.sharing.merge import Caution, Merger, Rule, mix_buffer
from lightning_hogwild.sharing.transfer import Transfer


class Alias:
    """The parameter lies in the shared model, and the optimizer writes there."""

    def __init__(self, place: Place, arena: Arena) -> None:
        self.place = place
        self.tensor = place.tensor
        self._form = arena.forms[place.name]
        self._window = window = arena.window(place.name)
        place.point_at(window)
        self.address = window.data_ptr()

    def retie(self) -> bool:
        """Takes in a frozen parameter's new values, as from an average's ``p.data = ...``, and says whether it could.

        Not a trained one's: writing its values back would erase the updates that the others have made meanwhile.
        """
        tensor = self.tensor
        if tensor.requires_grad or self.place.store.get(self.place.key) is not tensor or not self._form.fits(tensor):
            return False
        self.place.point_at(self._window.copy_(tensor.detach()))
        return True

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
        self.caution = Caution()
        self._shared = arena.shared(place.name)
        self._transfer = transfer
        self._on_host = self.tensor.device.type == "cpu"
        if self._on_host:
            self._move_to_private_memory()

    def find(self) -> bool:
        """Follows a buffer that was rebound, and says whether it still fits. A parameter must stay the one it was."""
        tensor = self.place.store.get(self.place.key)
        fits = self.form.fits(tensor)
        if self.place.is_parameter and not (fits and tensor is self.tensor):
            raise_untied(self.place, self.tensor)
        if fits:
            self.tensor = self.place.tensor
        return fits

    def download(self) -> None:  # noqa: B027
        """Starts to bring the tensor to the host."""

    @abstractmethod
    def merge(self) -> None: ...

    @abstractmethod
    def pull(self) -> None:
        """Takes the shared model's values, dropping any change since the last exchange."""

    def release(self) -> None:  # noqa: B027
        """Undoes whatever ties the tensor."""

    def _move_to_private_memory(self) -> None:
        """Memory that torch doesn't own outright may be another worker's too, as after ``share_memory()``."""
        tensor = self.tensor
        if tensor.stride() != self.form.stride or tensor.is_shared() or not tensor.untyped_storage().resizable():
            self.place.point_at(self.form.empty().copy_(tensor.data))


class _WholeCopy(Copy):
    """All of the tensor moves in every exchange: through a buffer on the host, unless it lies there anyway."""

    def __init__(self, place: Place, arena: Arena, transfer: Transfer) -> None:
        super().__init__(place, arena, transfer)
        self._host = self.tensor.data if self._on_host else transfer.buffer(self.form)

    @override
    def download(self) -> None:
        if not self._on_host:
            self._transfer.copy(self._host, self.tensor.data)
        elif self.tensor.data_ptr() != self._host.data_ptr():  # User code has moved it.
            if self.tensor.stride() != self.form.stride:
                self._move_to_private_memory()
            self._rebind(self.tensor.data)

    def _upload(self) -> None:
        if not self._on_host:
            self._transfer.copy(self.tensor.data, self._host)

    def _rebind(self, host: Tensor) -> None:
        self._host = host


class LocalCopy(_WholeCopy):
    """A parameter, whose change is merged by the rule."""

    def __init__(self, place: Place, arena: Arena, transfer: Transfer, rule: Rule) -> None:
        super().__init__(place, arena, transfer)
        self._merger = Merger(rule, self._host, self._shared)

    @override
    def merge(self) -> None:
        self._merger.merge(self.caution)
        self._upload()

    @override
    def pull(self) -> None:
        self._merger.pull()
        self._upload()

    @override
    def _rebind(self, host: Tensor) -> None:
        super()._rebind(host)
        self._merger.bind(host)


class OverlappedCopy(LocalCopy):
    """A local copy on a device, whose exchange can run beside the next step.

    A snapshot goes to the host, and a correction comes back in its place. Adding that keeps the step in between.
    """

    def __init__(self, place: Place, arena: Arena, transfer: Transfer, rule: Rule) -> None:
        super().__init__(place, arena, transfer, rule)
        self._snapshot = self.form.empty(self.tensor.device)

    def take_snapshot(self) -> None:
        self._snapshot.copy_(self.tensor.data)

    def download_snapshot(self) -> None:
        self._transfer.copy(self._host, self._snapshot)

    def merge_snapshot(self) -> None:
        self._merger.merge(self.caution, as_correction=True)
        self._transfer.copy(self._snapshot, self._host)

    def correct(self) -> None:
        self.tensor.data.add_(self._snapshot)


class BufferCopy(_WholeCopy):
    """A buffer, or an integer parameter, whose values are mixed. Modules rebind buffers, so none is aliased."""

    def __init__(self, place: Place, arena: Arena, transfer: Transfer) -> None:
        super().__init__(place, arena, transfer)
        self._base = self.form.empty()

    @override
    def merge(self) -> None:
        mix_buffer(self._host, self._base, self._shared)
        self._upload()

    @override
    def pull(self) -> None:
        self._host.copy_(self._base.copy_(self._shared))
        self._upload()


def raise_untied(place: Place, tied: Tensor) -> NoReturn:
    remedy = "Change it in place (`p.data.copy_(new)`), or in a hook between epochs."
    if place.store.get(place.key) is tied:
        remedy += " If its shape and type stay the same, `HogwildStrategy(local_copy=True)` works too."
    raise RuntimeError(
        f"The parameter '{place.name}' was moved or replaced inside a training step, by `.to()`, `p.data = ...` or "
        f"the like, so its updates no longer reach the shared model. {remedy}"
    )
