"""Gives a frozen parameter a local copy once it needs one."""

import warnings
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hogwild.core.copies.exchanger import Exchanger
from lightning_hogwild.core.copies.inventory import TensorRef
from lightning_hogwild.core.frozen.dormant import DormantParameters, Woken
from lightning_hogwild.core.frozen.mapped import MappedParameters
from lightning_hogwild.core.frozen.summaries import summarise
from lightning_hogwild.core.memory.arena import Arena
from lightning_hogwild.core.workers.team import Team


class Findings(NamedTuple):
    changed: list[str]
    unchanged_until: int
    """The last moment at which no change was seen."""
    taken_early: dict[str, range]
    """Those that came with another worker's unpublished edit, and the moments of that edit."""


class FrozenParameters:
    """The frozen parameters that have no local copy: mapped ones on the CPU, and dormant ones on devices.

    To **wake** one is to give it a local copy. An edit is **published** once the ledger of edits has it, and a
    **moment** is as in that ledger. All workers build this together, once for each arena.
    """

    def __init__(self, arena: Arena, exchanger: Exchanger, team: Team) -> None:
        self._arena, self._exchanger, self._team = arena, exchanger, team
        self._mapped, self.dormant = MappedParameters([], arena), DormantParameters(arena, team)
        self._moment = 0
        self._cast: dict[str, Tensor] = {}
        self.woken_on_host: set[str] = set()

    @property
    def is_calm(self) -> dict[torch.device, Tensor]:
        """For each device, whether :meth:`look` has found no change there."""
        return {lookout.device: lookout.is_calm for lookout in self.dormant.lookouts}

    def map(self, refs: list[TensorRef]) -> None:
        self._mapped = MappedParameters(refs, self._arena)

    def watch(self, moment: int) -> None:
        self._moment = moment
        self.dormant.renew_lookouts(moment)

    def look(self, moment: int) -> None:
        """Call it before each update and flush. The devices keep its findings for :meth:`wake_changed_on_devices`."""
        self._moment = moment
        self._set_cast_aside()
        for lookout in self.dormant.lookouts:
            lookout.look(moment)

    def unfrozen_on_devices(self) -> set[str]:
        return self.dormant.unfrozen(self._exchanger.is_stepped)

    def wake_written_on_host(self, *, thorough: bool = False) -> set[str]:
        """Wakes the parameters that this worker has written or unfrozen, and returns the written."""
        mapped = self._mapped
        suspects = (mapped.refs if thorough else mapped.suspects()) if mapped.refs else []
        if not (suspects := [ref for ref in suspects if mapped.is_written(ref) or ref.tensor.requires_grad]):
            return set()
        # Another worker's write that is under way would look like this one's.
        with self._arena.locked(self._team.health.keep_waiting_for_lock):
            written = {ref.name: (ref, ref.tensor.data.clone()) for ref in suspects if mapped.is_written(ref)}
            self._wake_mapped([ref.name for ref in suspects if ref.name in written or ref.tensor.requires_grad])
        for ref, values in written.values():
            ref.tensor.data.copy_(values)
        return set(written)

    def wake_changed_on_devices(self, published: Collection[str], *, thorough: bool) -> Findings:
        """Wakes the parameters that this worker has changed or unfrozen. It waits for the devices."""
        dormant = self.dormant
        alarms = [int(lookout.calm_until) for lookout in dormant.lookouts if not lookout.is_calm]
        names = self.unfrozen_on_devices() | (dormant.changed() if alarms or thorough else set())
        until = min(alarms, default=self._moment)
        woken = self._wake_dormant(names, published, range(min(until + 1, self._moment), self._moment + 1))
        if alarms and not names:
            dormant.renew_lookouts(self._moment)
        early = {one.ref.name: one.others_edit for one in woken if one.others_edit}
        return Findings([one.ref.name for one in woken if one.has_changed], until, early)

    def wake_changed_by_others(self, published: Collection[str]) -> None:
        """Wakes the parameters that another worker has edited or unfrozen, with the shared values."""
        self._wake_mapped(published)
        self._wake_dormant({*published, *self.dormant.unfrozen_by_others()}, published)

    def end_training(self, cast_anywhere: Collection[str]) -> None:
        """Wakes all that any worker has woken. All workers call it, when all changes are in the shared model."""
        if self._arena.dormant:
            if self._team.node.count > 1:
                self.dormant.average_over_nodes()
            self._wake_dormant(filled := self.dormant.filled(), filled)
        if cast_anywhere:
            self._warn_of_changed_casts()

    @property
    def cast_names(self) -> set[str]:
        return set(self._cast)

    def _set_cast_aside(self) -> None:
        """bitsandbytes casts a frozen bias in its first forward pass. It then stays private until the workers meet."""
        specs, refs = self._arena.specs, (*self._mapped.refs, *self.dormant.refs.values())
        cast = {
            ref.name: tensor
            for ref in refs
            if (tensor := ref.store.get(ref.key)) is not None and tensor.dtype != specs[ref.name].dtype
            if tensor.shape == specs[ref.name].shape
        }
        if cast:
            self._cast |= cast
            self.map([ref for ref in self._mapped.refs if ref.name not in cast])
            self.dormant.set_aside(cast)

    def _warn_of_changed_casts(self) -> None:
        first, *others = self._team.gather(summarise(self._cast))
        self._cast = {}
        for name, summary in first.items() if self._team.rank == 0 else ():
            if any(own[name].layout == summary.layout and own[name] != summary for own in others if name in own):
                warnings.warn(
                    f"The frozen parameter '{name}' was cast inside a training step, and then changed in different "
                    "ways. All workers go on with rank 0's. Cast it before training starts, and changes are merged.",
                    stacklevel=1,
                )

    def _wake_mapped(self, names: Collection[str]) -> None:
        if refs := [ref for ref in self._mapped.refs if ref.name in names]:
            self.map([ref for ref in self._mapped.refs if ref.name not in names])
            self.woken_on_host.update(ref.name for ref in refs)
            self._exchanger.add(refs)

    def _wake_dormant(self, names: Collection[str], published: Collection[str], edit: range = range(0)) -> list[Woken]:
        """``edit`` holds the moments of this worker's change, if that is about to be held as a jump."""
        if not (names := [name for name in self.dormant.refs if name in names]):
            return []
        # The local copy must start from the same shared values that this worker's change was joined with.
        with self._arena.locked(self._team.health.keep_waiting_for_lock):
            woken = [self.dormant.wake(name, edit, is_published=name in published) for name in names]
            self._exchanger.add([one.ref for one in woken])
        for one in woken:
            if one.values is not None:
                one.ref.tensor.data.copy_(one.values)
        self.dormant.renew_lookouts(self._moment)
        return woken
