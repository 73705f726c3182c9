"""The ways in which a worker's tensor is tied to its twin in the shared model."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor
from typing_extensions import override

from lightning_hogwild.sharing.arena import Arena, Form
from lightning_hogwild.sharing.blocks import BLOCK, Scratch
from lightning_hogwild.sharing.inventory import Place
from lightning_hogwild.sharing.merge import Merger, as_rows, mix_buffer
from lightning_hogwild.sharing.rules import Rule, Stepping
from lightning_hogwild.sharing.transfer import Transfer

_LONGEST_REST = 63  # Exchanges.


class Watch:
    """Tells whether parameters are all still where they were tied. A Python loop would show in a deep model's step."""

    def __init__(self, places: Sequence[Place], addresses: Sequence[int]) -> None:
        self._getters, self._keys = [place.store.get for place in places], [place.key for place in places]
        self._tensors, self._addresses = [place.tensor for place in places], list(addresses)

    def sees_no_move(self) -> bool:
        found = map(operator.call, self._getters, self._keys)
        in_place = all(map(operator.is_, found, self._tensors))
        return in_place and list(map(Tensor.data_ptr, self._tensors)) == self._addresses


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
    """Tensors that the worker has to itself, on any device, and exchanges with the shared model as one.

    An exchange is :meth:`download` for all copies, one wait for the transfer, then :meth:`merge` for all.
    """

    def __init__(self, places: Sequence[Place], transfer: Transfer) -> None:
        self.places = places
        self.tensors = [place.tensor for place in places]
        self._transfer = transfer
        self._on_host = self.tensors[0].is_cpu

    def follow(self, stepping: Stepping | None) -> None:  # noqa: B027
        """Learns how the tensors' optimizer steps, or with None that they have none."""

    def is_due(self) -> bool:
        """Whether to take part in this exchange. A flush doesn't ask."""
        return True

    @abstractmethod
    def download(self) -> None:
        """Finds the tensors, which user code may have moved, and starts to bring them to the host."""

    @abstractmethod
    def merge(self) -> None: ...

    @abstractmethod
    def pull(self) -> None:
        """Takes the shared model's values, dropping any change since the last exchange."""

    def release(self) -> None:  # noqa: B027
        """Undoes whatever ties the tensors."""

    def name_of_spoilt(self) -> str:
        """The tensor to blame when a merge has found NaN or infinity."""
        return next((place for place in self.places if not place.tensor.isfinite().all()), self.places[0]).name


class _Span(Copy):
    """Neighbours in the arena, with one host buffer that is laid out like them."""

    def __init__(self, places: Sequence[Place], arena: Arena, transfer: Transfer) -> None:
        super().__init__(places, transfer)
        self._shared = arena.span(places[0].name, places[-1].name)
        self._forms = [arena.forms[place.name] for place in places]
        self._starts = [arena.start(place.name) - arena.start(places[0].name) for place in places]
        whole = Form.of(self._shared)
        self._host = (whole.large() if self._on_host else transfer.buffer(whole)).zero_()
        self._views = self._split(self._host)
        self._rest = self._turns_to_skip = 0

    @override
    def is_due(self) -> bool:
        self._turns_to_skip -= 1
        return self._turns_to_skip < 0 or any(tensor.requires_grad for tensor in self.tensors)

    def _plan_next(self, changed: bool) -> None:
        """A frozen backbone or a constant table would cost most of each exchange, so it is checked ever less often."""
        idle = not changed and self._host.numel() >= BLOCK
        self._rest = self._turns_to_skip = min(2 * self._rest + 1, _LONGEST_REST) if idle else 0

    def _split(self, flat: Tensor) -> list[Tensor]:
        return [form.within(flat, start) for form, start in zip(self._forms, self._starts, strict=True)]


class LocalCopy(_Span):
    """Parameters, whose change is merged by the rule. On CPU they lie in the host buffer itself."""

    _can_correct = False

    def __init__(self, places: Sequence[Place], arena: Arena, transfer: Transfer, rule: Rule, scratch: Scratch) -> None:
        super().__init__(places, arena, transfer)
        if len(places) == 1:
            local, shared = as_rows(self._views[0]), as_rows(arena.shared(places[0].name))
        else:
            local, shared = (as_rows(flat.view(-1, self._forms[0].width)) for flat in (self._host, self._shared))
        self._addresses = [view.data_ptr() for view in self._views]
        self._watch = Watch(places, self._addresses if self._on_host else [t.data_ptr() for t in self.tensors])
        if self._on_host:
            self._views = [_with_own_storage(view) for view in self._views]
            self._find()
        self._merger = Merger(rule, scratch, local, shared, can_correct=self._can_correct)

    @override
    def follow(self, stepping: Stepping | None) -> None:
        self._merger.follow(stepping)

    @override
    def download(self) -> None:
        self._find()
        if not self._on_host:
            for view, tensor in zip(self._views, self.tensors, strict=True):
                self._transfer.copy(view, tensor.data)

    @override
    def merge(self) -> None:
        self._plan_next(self._merger.merge())
        self._upload()

    @override
    def pull(self) -> None:
        self._merger.pull()
        self._upload()

    @override
    def release(self) -> None:
        for place, tensor, address in zip(self.places, self.tensors, self._addresses, strict=True):
            if place.store.get(place.key) is tensor and tensor.data_ptr() == address:
                place.point_at(tensor.detach().clone())

    def _find(self) -> None:
        if self._watch.sees_no_move():
            return
        for index, (place, tensor, address) in enumerate(zip(self.places, self.tensors, self._addresses, strict=True)):
            if place.store.get(place.key) is not tensor:
                raise_untied(place, tensor)
            if tensor.data_ptr() != address:
                if not self._forms[index].fits(tensor):
                    raise_untied(place, tensor)
                if self._on_host:
                    place.point_at(self._views[index].copy_(tensor.data))

    def _upload(self) -> None:
        if not self._on_host:
            for view, tensor in zip(self._views, self.tensors, strict=True):
                self._transfer.copy(tensor.data, view)


class OverlappedCopy(LocalCopy):
    """A local copy on a device, whose exchange can run beside the next step.

    A snapshot goes to the host, and a correction comes back in its place. Adding that keeps the step in between.
    """

    _can_correct = True

    def __init__(self, places: Sequence[Place], arena: Arena, transfer: Transfer, rule: Rule, scratch: Scratch) -> None:
        super().__init__(places, arena, transfer, rule, scratch)
        self._snapshot = torch.empty_like(self._host, device=self.tensors[0].device)
        self._snapshot_views = self._split(self._snapshot)

    def take_snapshot(self) -> None:
        self._find()
        torch._foreach_copy_(self._snapshot_views, [tensor.data for tensor in self.tensors])

    def download_snapshot(self) -> None:
        self._transfer.copy(self._host, self._snapshot)

    def merge_snapshot(self) -> None:
        self._merger.merge(corrects=True)
        self._transfer.copy(self._snapshot, self._host)

    def correct(self) -> None:
        torch._foreach_add_([tensor.data for tensor in self.tensors], self._snapshot_views)


class BufferCopy(_Span):
    """Buffers and integer parameters, whose values are mixed. Modules rebind buffers, so each is looked up anew."""

    def __init__(self, places: Sequence[Place], arena: Arena, transfer: Transfer) -> None:
        super().__init__(places, arena, transfer)
        self._base = torch.zeros_like(self._host, pin_memory=False)
        self._found: list[tuple[Tensor, Tensor]] = []

    @override
    def download(self) -> None:
        self._found = []
        for place, form, view in zip(self.places, self._forms, self._views, strict=True):
            if form.fits(place.store.get(place.key)):  # A resized buffer stays private until the workers meet.
                self._found.append((view, place.tensor.data))
        for view, tensor in self._found:
            self._transfer.copy(view, tensor)

    @override
    def merge(self) -> None:
        if changed := mix_buffer(self._host, self._base, self._shared):
            self._upload()
        self._plan_next(changed)

    @override
    def pull(self) -> None:
        self._host.copy_(self._base.copy_(self._shared))
        self._upload()

    def _upload(self) -> None:
        for view, tensor in self._found:
            self._transfer.copy(tensor, view)


def _with_own_storage(view: Tensor) -> Tensor:
    """The same memory. With a common storage, saving one parameter would write all its neighbours."""
    memory = view.as_strided((view.numel(),), (1,)).view(torch.uint8).numpy()
    return torch.frombuffer(memory, dtype=view.dtype).as_strided(view.shape, view.stride())


def raise_untied(place: Place, tied: Tensor) -> NoReturn:
    remedy = "Change it in place (`p.data.copy_(new)`), or in a hook between epochs."
    if place.store.get(place.key) is tied:
        remedy += " If its shape and type stay the same, `HogwildStrategy(local_copy=True)` works too."
    raise RuntimeError(
        f"The parameter '{place.name}' was moved or replaced inside a training step, by `.to()`, `p.data = ...` or "
        f"the like, so its updates no longer reach the shared model. {remedy}"
    )
