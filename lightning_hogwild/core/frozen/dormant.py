"""Frozen parameters on a device."""

import warnings
from collections.abc import Callable, Collection, Iterable
from itertools import combinations, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hogwild.core.copies.inventory import TensorRef, raise_moved
from lightning_hogwild.core.frozen.checksums import LARGEST_CHUNK, SMALL, Checksums
from lightning_hogwild.core.frozen.first_change import Change, average, join, may_be_lost
from lightning_hogwild.core.frozen.lookout import Lookout
from lightning_hogwild.core.memory.arena import Arena, TensorSpec
from lightning_hogwild.core.workers.team import Team

_EMPTY, _UNFROZEN, _EDITED = range(3)  # Why a worker has filled a parameter's place in the shared model.
_CHUNKS = 256  # The checksums of all parameters take this many parts, so that their work memory is small.


class Woken(NamedTuple):
    ref: TensorRef
    has_changed: bool
    """Whether this worker has changed it."""
    values: Tensor | None
    """None if they are the shared model's."""
    others_edit: range | None
    """The moments of another worker's unpublished edit, if it is the only one in those values."""


def may_be_dormant(ref: TensorRef) -> bool:
    """A frozen parameter on a device, unless it is small and holds integers: a module may resize such a one."""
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
            spec = TensorSpec((len(self._index), 3), (3, 1), torch.int64)
            records = Arena({"records": spec}, team.node.rank, team.node.gather).shared("records").numpy()
            self._states, self._edits = records[:, 0], records[:, 1:]  # An edit is a range of moments.
        elements = sum(arena.specs[name].numel for name in self._index)
        self._chunk = min(max(elements // _CHUNKS, 4 * SMALL), LARGEST_CHUNK)
        self.refs: dict[str, TensorRef] = {}  # Those that this worker hasn't woken.
        self._tensors: dict[str, Tensor] = {}
        self._checksums: dict[str, Checksums] = {}
        self.digests: dict[str, int] = {}
        """The digest of each parameter at the last meeting point."""
        self.lookouts: list[Lookout] = []

    def sync_with_rank_zero(self, refs: dict[str, TensorRef]) -> None:
        """Ends a meeting point, and sends the parameters that differ between workers. All workers call it."""
        if not self._index:
            return
        have_sums = {name for name, sums in self._checksums.items() if sums.digest.device == refs[name].tensor.device}
        self.refs = {name: refs[name] for name in self._index}
        self._tensors = {name: ref.tensor for name, ref in self.refs.items()}
        self._record(self._changed(have_sums) | (self.refs.keys() - have_sums))
        digests = self._team.gather(self.digests)
        differing = [name for name in self._index if any(own[name] != digests[0][name] for own in digests)]
        for name in differing:
            self._team.broadcast(self._tensors[name], 0)
        self._record(differing)

    def renew_lookouts(self, moment: int) -> None:
        """The new ones have found nothing."""
        groups = groupby(sorted(self.refs.values(), key=_device), _device)
        self.lookouts = [Lookout([*refs], self._checksums, self._arena, moment) for _, refs in groups]

    def set_aside(self, names: Collection[str]) -> None:
        """Leaves these alone until the next meeting point."""
        if not self.refs.keys().isdisjoint(names):
            self.refs = {name: ref for name, ref in self.refs.items() if name not in names}
            until = min(int(lookout.calm_until) for lookout in self.lookouts)
            self.renew_lookouts(until)
            is_calm = not self.changed()  # Another parameter may have changed in the same step.
            for lookout in self.lookouts:
                lookout.is_calm.fill_(is_calm)

    def unfrozen(self, is_stepped: Callable[[Tensor], bool]) -> set[str]:
        """An optimizer steps any parameter that has a gradient, such as one that was unfrozen for the backward pass."""
        tensors = ((name, self._tensors[name]) for name in self.refs)
        return {name for name, one in tensors if one.requires_grad or (one.grad is not None and is_stepped(one))}

    def unfrozen_by_others(self) -> set[str]:
        return {name for name in self.refs if self._states[self._index[name]] == _UNFROZEN}

    def changed(self) -> set[str]:
        """It takes a pass over all of them, and waits for the device."""
        for name in self.refs:
            self._require_fit(name)
        return self._changed(self.refs)

    def filled(self) -> set[str]:
        return {name for name, index in self._index.items() if self._states[index] != _EMPTY}

    def wake(self, name: str, edit: range, *, is_published: bool) -> Woken:
        """Call it under the arena's lock. ``edit`` holds the moments of this worker's change, if there is one."""
        self._require_fit(name)
        ref, index = self.refs.pop(name), self._index[name]
        own = self._own_change(name, ref.tensor.data)
        if self._states[index] == _EMPTY:
            self._edits[index] = (edit.start, edit.stop) if own else 0
            self._write(name, own.values if own else ref.tensor.data, _EDITED if own else _UNFROZEN)
            return Woken(ref, own is not None, None, None)
        if own is None:
            return Woken(ref, False, None, None if is_published else range(*self._edits[index].tolist()))
        theirs = self._change_in(name, self._arena.shared(name).clone())
        if may_be_lost(own, theirs):
            _warn_of_loss(name)
        return Woken(ref, True, join(theirs, own) if is_published else join(own, theirs), None)

    def average_over_nodes(self) -> None:
        """The link between machines leaves dormant parameters out. All workers call it, when all have flushed."""
        team, arena = self._team, self._arena
        for name in sorted(set().union(*team.gather(filled := self.filled()))):
            own = self._change_in(name, arena.shared(name).clone()) if team.node.rank == 0 and name in filled else None
            changes = [change for change in team.gather(own) if change]
            if team.rank == 0 and any(may_be_lost(*pair) for pair in combinations(changes, 2)):
                _warn_of_loss(name)
            if team.node.rank == 0:
                self._write(name, average(changes), _EDITED)
        team.roll_calls.barrier()

    def _own_change(self, name: str, tensor: Tensor) -> Change | None:
        own = self._change_in(name, tensor) if self._changed([name]) else None
        if own and tensor.is_floating_point() and (own.values.isnan() & own.mask).any():
            raise FloatingPointError(
                f"Rank {self._team.rank}'s change made the frozen parameter '{name}' NaN. Those values were kept out "
                "of the shared model. Check the code that changes it."
            )
        return own

    def _write(self, name: str, values: Tensor, state: int) -> None:
        self._arena.reserve(name)
        self._arena.shared(name).copy_(values)
        self._states[self._index[name]] = state

    def _change_in(self, name: str, values: Tensor) -> Change:
        checksums = self._checksums[name]
        return Change(values.cpu(), checksums.changed_elements(values), checksums.changed_samples(values))

    def _changed(self, names: Iterable[str]) -> set[str]:
        matches = {name: self._checksums[name].still_match(self._tensors[name]) for name in names}
        return {name for name, match in matches.items() if not match}

    def _record(self, names: Collection[str]) -> None:
        for name in names:
            self._checksums[name] = Checksums(self._tensors[name], self._arena.specs[name], self._chunk)
        self.digests |= {name: int(self._checksums[name].digest) for name in names}

    def _require_fit(self, name: str) -> None:
        ref, tensor = self.refs[name], self._tensors[name]
        is_there = tensor.device == self._checksums[name].digest.device
        if not (ref.holds(tensor) and is_there and self._arena.specs[name].fits(tensor)):
            raise_moved(ref, tensor)


def _warn_of_loss(name: str) -> None:
    warnings.warn(
        f"Two workers made their first changes to the frozen parameter '{name}' at the same time, and in the same rows "
        "and columns. Hogwild keeps no copy of a frozen parameter to tell those apart, so part of a change may be "
        "lost. Later ones are merged. Pass `local_copy=True` to keep a copy from the start.",
        stacklevel=1,
    )


def _device(ref: TensorRef) -> str:
    return str(ref.tensor.device)
