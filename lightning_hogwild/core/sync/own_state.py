"""What a worker's module holds beside the shared model, for checkpoints and for going back."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from lightning_hogwild.core.copies.subclasses import is_opaque
from lightning_hogwild.core.memory.arena import LARGE
from lightning_hogwild.core.model import SharedModel
from lightning_hogwild.core.optim.foreign import ForeignOptimizers
from lightning_hogwild.core.sync.snapshot import OwnChanges, Snapshot
from lightning_hogwild.core.sync.synchroniser import Synchroniser


class OwnState:
    """While training, call each method after a flush."""

    def __init__(self, model: SharedModel, synchroniser: Synchroniser, foreign: ForeignOptimizers) -> None:
        self._model, self._synchroniser, self._foreign = model, synchroniser, foreign

    @property
    def is_interrupted(self) -> bool:
        """Whether an error has left an update or an exchange half done."""
        return self._model.exchanger.is_interrupted

    @property
    def has_large_aliases(self) -> bool:
        """Whether a copy of them would defeat their purpose. A snapshot then leaves them out."""
        return sum(ref.tensor.nbytes for ref in self._model.aliases.refs) >= LARGE

    def is_finite(self) -> bool:
        return not self._model.non_finite.find()

    def has_edits(self, *, may_read: bool = True) -> bool:
        """Whether the user's code has changed a parameter in a step of this run, as far as is known without a read."""
        if self._synchroniser.has_seen_edits or not may_read:
            return self._synchroniser.has_seen_edits
        return bool(self._model.trained.edited() or self._changed_frozen(may_read=True))

    def missing_updates(self, *, while_training: bool) -> dict[str, Tensor]:
        """Those that count as trained, and that this worker's edited parameters lack."""
        synchroniser, trained = self._synchroniser, self._model.trained
        missing = {name: lacking.clone() for name, (_, lacking) in synchroniser.held.items()}
        seen = trained.seen()
        for name in trained.edited() if while_training else ():
            missing[name] = synchroniser.lacking(name, seen[name]).add_(missing.get(name, 0))
        return {name: values for name, values in missing.items() if values.any()}

    def hold(self, missing: Mapping[str, Tensor]) -> None:
        """Takes a checkpoint's :meth:`missing_updates`, for the next step. One worker calls it."""
        refs, arena = self._model.refs, self._model.arena
        for name, values in missing.items():
            if name in refs and refs[name].tensor.shape == values.shape:
                like = arena.shared(name)
                self._synchroniser.held[name] = refs[name].tensor.data.to(like, copy=True), values.to(like, copy=True)

    def shared_values(self) -> dict[int, Tensor]:
        """By the id of the module's parameter. It reads nothing from a device."""
        model, values = self._model, {}
        for name, ref in model.refs.items():
            if name not in model.arena.lazy or name in model.trained.refs:
                values[id(ref.tensor)] = shared = model.arena.shared(name).to(ref.tensor.dtype, copy=True)
                values.update({id(view): shared.as_strided(view.shape, view.stride()) for view in ref.views})
        return values

    def digests(self) -> dict[int, int]:
        """The frozen parameters' at the last synchronisation, by their ids. It reads nothing from a device."""
        last, tensors = self._synchroniser.frozen.last, self._synchroniser.frozen_tensors()
        known = ((tensor, last[name].digests) for name, tensor in tensors.items() if name in last)
        return {id(tensor): digests[0] for tensor, digests in known if len(digests) == 1 and not is_opaque(tensor)}

    def snapshot(self, others: Sequence[Tensor]) -> Snapshot:
        """Of the module and these tensors. The workers have just synchronised."""
        model = self._model
        trained = model.trained.refs.keys() if self.has_large_aliases else model.trained_names()
        return Snapshot(model, trained, [*self._frozen_to_keep(may_read=False), *others])

    def own_changes(self) -> Snapshot:
        return OwnChanges(self._model, self._frozen_to_keep(may_read=True))

    def can_restore(self, snapshot: Snapshot, *, may_read: bool) -> bool:
        """Not if part of a large frozen base has since changed, or been unfrozen, for the first time."""
        trained = [ref.tensor for ref in self._model.trained.refs.values()]
        return snapshot.holds(self._changed_frozen(may_read=may_read) + trained)

    def restore(self, snapshot: Snapshot, *, for_good: bool = False) -> None:
        """``for_good``: no training follows, though another worker may still be writing the aliases."""
        if for_good:
            self._model.arena.make_private()
        with self._foreign.following(self._model):
            snapshot.restore()

    def _changed_frozen(self, *, may_read: bool) -> list[Tensor]:
        """In this run. Without a read, which takes a pass over all on a device, as of the last synchronisation."""
        frozen, tensors = self._synchroniser.frozen, self._synchroniser.frozen_tensors()
        found = frozen.describe(tensors) if may_read else {}
        changed = frozen.have_changed | {name for name, summary in found.items() if summary != frozen.last.get(name)}
        return [tensor for name, tensor in tensors.items() if name in changed]

    def _frozen_to_keep(self, *, may_read: bool) -> list[Tensor]:
        """All of them, or those that have changed if the rest is a large base."""
        tensors = list(self._synchroniser.frozen_tensors().values())
        trained = sum(ref.tensor.nbytes for ref in self._model.trained.refs.values())
        is_small = sum(tensor.numel() * tensor.itemsize for tensor in tensors) <= max(trained, LARGE)
        return tensors if is_small else self._changed_frozen(may_read=may_read)
