"""Frozen parameters on a device."""

import warnings
from collections.abc import Callable, Collection, Iterable
from itertools import groupby

import torch
from torch import Tensor

from lightning_hogwild.core.copies.inventory import TensorRef, raise_moved
from lightning_hogwild.core.frozen.checksums import LARGEST_CHUNK, SMALL, Checksums
from lightning_hogwild.core.frozen.first_change import Change, average, join
from lightning_hogwild.core.frozen.lookout import Lookout
from lightning_hogwild.core.memory.arena import Arena, TensorSpec
from lightning_hogwild.core.workers.team import Team

_EMPTY, _UNFROZEN, _EDITED = range(3)  # Why a worker has filled a parameter's place in the shared model.
_CHUNKS = 256  # Checksums are computed in so many parts, so that their work memory is small beside the model.


def may_be_dormant(ref: TensorRef) -> bool:
    """Small integer parameters are left to be treated as buffers, which a module may resize."""
    tensor = ref.tensor
    is_frozen = not any(one.requires_grad for one in (tensor, *ref.views))
    return ref.is_parameter and is_frozen and not tensor.is_cpu and (ref.is_trainable or tensor.numel() > SMALL)


class DormantParameters:
    """A **dormant** parameter has no copy, and its place in the shared model is empty and takes no memory.

    When a worker changes or unfreezes one, it **wakes** it: the first to do so fills the place with its own values, and
    the parameter goes on as a local copy. All workers build this together, once for each arena.
    """

    def __init__(self, arena: Arena, team: Team) -> None:
        self._arena, self._team = arena, team
        self._index = {name: index for index, name in enumerate(sorted(arena.dormant))}
        if self._index:
            spec = TensorSpec((len(self._index),), (1,), torch.uint8)
            self._states = Arena({"states": spec}, team.node.rank, team.node.gather).shared("states").numpy()
        elements = sum(arena.specs[name].numel for name in self._index)
        self._chunk = min(max(elements // _CHUNKS, 4 * SMALL), LARGEST_CHUNK)
        self._refs: dict[str, TensorRef] = {}  # Those that this worker hasn't woken.
        self._tensors: dict[str, Tensor] = {}
        self._checksums: dict[str, Checksums] = {}
        self.digests: dict[str, int] = {}
        """Of the values at the last meeting point."""
        self.lookouts: list[Lookout] = []

    def take_rank_zeros(self, refs: dict[str, TensorRef]) -> None:
        """Ends a meeting point, and sends the parameters that differ between workers. All workers call it."""
        if not self._index:
            return
        known = {name for name, tensor in self._tensors.items() if tensor.device == refs[name].tensor.device}
        self._refs = {name: refs[name] for name in self._index}
        self._tensors = {name: ref.tensor for name, ref in self._refs.items()}
        self._record(self._changed(known) | (self._refs.keys() - known))
        digests = self._team.gather(self.digests)
        differing = [name for name in self._index if any(own[name] != digests[0][name] for own in digests)]
        for name in differing:
            self._team.broadcast(self._tensors[name], 0)
        self._record(differing)

    def watch(self, moment: int) -> None:
        """Forgets what the lookouts have found."""
        groups = groupby(sorted(self._refs.values(), key=_device), _device)
        self.lookouts = [Lookout([*refs], self._checksums, self._arena, moment) for _, refs in groups]

    def among(self, names: Collection[str]) -> list[str]:
        return [name for name in self._refs if name in names]

    def unfrozen(self, is_stepped: Callable[[Tensor], bool]) -> set[str]:
        """An optimizer steps any parameter that has a gradient, such as one that was unfrozen for the backward pass."""
        tensors = ((name, self._tensors[name]) for name in self._refs)
        return {name for name, one in tensors if one.requires_grad or (one.grad is not None and is_stepped(one))}

    def unfrozen_by_others(self) -> set[str]:
        return {name for name in self._refs if self._states[self._index[name]] == _UNFROZEN}

    def changed(self) -> set[str]:
        """It takes a pass over all of them, and waits for the device."""
        for name in self._refs:
            self._require_fit(name)
        return self._changed(self._refs)

    def filled(self) -> set[str]:
        return {name for name, index in self._index.items() if self._states[index] != _EMPTY}

    def wake(self, names: Collection[str], written: Collection[str]) -> list[tuple[TensorRef, bool, Tensor | None]]:
        """Returns each with whether this worker has changed it, and its values if they aren't the shared model's.

        ``written`` holds those whose edit another worker has published. Call it under the arena's lock.
        """
        woken = []
        for name in names:
            self._require_fit(name)
            has_changed = bool(self._changed([name]))
            values = self._fill(name, has_changed=has_changed, gives_way=name in written)
            woken.append((self._refs.pop(name), has_changed, values))
        return woken

    def average_over_nodes(self) -> None:
        """The link between machines leaves dormant parameters out. All workers call it, when all have flushed."""
        team, arena = self._team, self._arena
        for name in sorted(set().union(*team.gather(filled := self.filled()))):
            own = self._change_in(name, arena.shared(name).clone()) if team.node.rank == 0 and name in filled else None
            changes = [change for change in team.gather(own) if change]
            if team.node.rank == 0:
                self._write(name, average(changes), _EDITED)
        team.barrier()

    def _fill(self, name: str, *, has_changed: bool, gives_way: bool) -> Tensor | None:
        tensor, is_empty = self._tensors[name].data, self._states[self._index[name]] == _EMPTY
        own = self._change_in(name, tensor) if has_changed else None
        if own and tensor.is_floating_point() and (own.values.isnan() & own.mask).any():
            raise FloatingPointError(
                f"Rank {self._team.rank}'s change made the frozen parameter '{name}' NaN. Those values were kept out "
                "of the shared model. Check the code that changes it."
            )
        if is_empty:
            self._write(name, own.values if own else tensor, _EDITED if own else _UNFROZEN)
        if is_empty or own is None:
            return None
        theirs = self._change_in(name, self._arena.shared(name).clone())
        values, has_lost = join(theirs, own) if gives_way else join(own, theirs)
        if has_lost:
            warnings.warn(
                f"Two workers made their first changes to the frozen parameter '{name}' at the same time, and in the "
                "same rows and columns. Hogwild keeps no copy of a frozen parameter to tell those apart, so part of "
                "one change is lost. Later ones are merged. Pass `local_copy=True` to keep a copy from the start.",
                stacklevel=1,
            )
        return values

    def _write(self, name: str, values: Tensor, state: int) -> None:
        self._arena.reserve(name)
        self._arena.shared(name).copy_(values)
        self._states[self._index[name]] = state

    def _change_in(self, name: str, values: Tensor) -> Change:
        return Change(values.cpu(), self._checksums[name].changed_elements(values))

    def _changed(self, names: Iterable[str]) -> set[str]:
        matches = {name: self._checksums[name].still_match(self._tensors[name]) for name in names}
        return {name for name, match in matches.items() if not match}

    def _record(self, names: Collection[str]) -> None:
        for name in names:
            self._checksums[name] = Checksums(self._tensors[name], self._arena.specs[name], self._chunk)
        self.digests |= {name: int(self._checksums[name].digest) for name in names}

    def _require_fit(self, name: str) -> None:
        ref, tensor = self._refs[name], self._tensors[name]
        is_there = tensor.device == self._checksums[name].digest.device
        if not (ref.holds(tensor) and is_there and self._arena.specs[name].fits(tensor)):
            raise_moved(ref, tensor)


def _device(ref: TensorRef) -> str:
    return str(ref.tensor.device)
