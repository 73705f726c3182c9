"""Gives a frozen parameter a local copy once it needs one."""

from collections.abc import Collection

import torch
from torch import Tensor

from lightning_hogwild.core.copies.exchanger import Exchanger
from lightning_hogwild.core.copies.inventory import TensorRef
from lightning_hogwild.core.frozen.dormant import DormantParameters
from lightning_hogwild.core.frozen.mapped import MappedParameters
from lightning_hogwild.core.memory.arena import Arena
from lightning_hogwild.core.workers.team import Team


class FrozenParameters:
    """Those of one arena that have no local copy: the mapped ones on the CPU, and the dormant ones on devices.

    A **moment** is as in the ledger of edits. All workers build this together.
    """

    def __init__(self, arena: Arena, exchanger: Exchanger, team: Team) -> None:
        self._arena, self._exchanger, self._team = arena, exchanger, team
        self._mapped, self.dormant = MappedParameters([], arena), DormantParameters(arena, team)
        self._moment = 0

    @property
    def is_calm(self) -> dict[torch.device, Tensor]:
        """For each device, whether :meth:`look` has found no change there."""
        return {lookout.device: lookout.is_calm for lookout in self.dormant.lookouts}

    def map(self, refs: list[TensorRef]) -> None:
        self._mapped = MappedParameters(refs, self._arena)

    def watch(self, moment: int) -> None:
        self._moment = moment
        self.dormant.watch(moment)

    def look(self, moment: int) -> None:
        """Call it before each update. What it finds stays on the devices until :meth:`copy_changed_on_devices`."""
        self._moment = moment
        for lookout in self.dormant.lookouts:
            lookout.look(moment)

    def unfrozen_on_devices(self) -> set[str]:
        return self.dormant.unfrozen(self._exchanger.is_stepped)

    def copy_written_on_host(self, *, thorough: bool = False) -> set[str]:
        """Copies those that this worker has written or unfrozen, and returns the written."""
        mapped = self._mapped
        suspects = (mapped.refs if thorough else mapped.suspects()) if mapped.refs else []
        if not (suspects := [ref for ref in suspects if mapped.is_written(ref) or ref.tensor.requires_grad]):
            return set()
        # Another worker's write that is under way would look like this one's.
        with self._arena.locked(self._team.keep_waiting_for_lock):
            written = {ref.name: (ref, ref.tensor.data.clone()) for ref in suspects if mapped.is_written(ref)}
            self._copy_mapped([ref.name for ref in suspects if ref.name in written or ref.tensor.requires_grad])
        for ref, values in written.values():
            ref.tensor.data.copy_(values)
        return set(written)

    def copy_changed_on_devices(self, published: Collection[str], *, thorough: bool) -> tuple[set[str], int]:
        """Copies those that this worker has changed or unfrozen. Returns the changed, and the last moment before that.

        ``published`` holds the tensors whose edits are in the shared model. It waits for the devices.
        """
        dormant = self.dormant
        alarms = [int(lookout.calm_until) for lookout in dormant.lookouts if not lookout.is_calm]
        names = self.unfrozen_on_devices() | (dormant.changed() if alarms or thorough else set())
        changed = self._wake(names, published)
        if alarms and not names:
            dormant.watch(self._moment)
        return changed, min(alarms, default=self._moment)

    def copy_what_others_changed(self, published: Collection[str]) -> None:
        """Goes on with local copies of those that another worker has edited or unfrozen, from the shared values."""
        self._copy_mapped(published)
        self._wake({*published, *self.dormant.unfrozen_by_others()}, published)

    def end_training(self) -> None:
        """Wakes all that any worker has woken. All workers call it, when all changes are in the shared model."""
        if self._arena.dormant:
            if self._team.node.count > 1:
                self.dormant.average_over_nodes()
            self._wake(filled := self.dormant.filled(), filled)

    def _copy_mapped(self, names: Collection[str]) -> None:
        if refs := [ref for ref in self._mapped.refs if ref.name in names]:
            self.map([ref for ref in self._mapped.refs if ref.name not in names])
            self._exchanger.add(refs)

    def _wake(self, names: Collection[str], published: Collection[str]) -> set[str]:
        if not (names := self.dormant.among(names)):
            return set()
        # The local copy must start from the same shared values that this worker's change was joined with.
        with self._arena.locked(self._team.keep_waiting_for_lock):
            woken = self.dormant.wake(names, published)
            self._exchanger.add([ref for ref, _, _ in woken])
        for ref, _, values in woken:
            if values is not None:
                ref.tensor.data.copy_(values)
        self.dormant.watch(self._moment)
        return {ref.name for ref, has_changed, _ in woken if has_changed}
