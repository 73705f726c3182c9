"""Notices weights that are trained without any optimizer's ``step``, as by ``p -= rate * p.grad``."""

from lightning_hogwild.core.copies.model import SharedModel
from lightning_hogwild.core.copies.samples import Samples, Taken

_MOST_LOOKS = 16


class HandUpdates:
    """Those updates can't be told from edits, so every change counts as a step until an optimizer has taken one.

    A batch may also lack a step because it accumulates, or because a gradient scaler has skipped it. So the weights
    must change in two batches. A look waits for the device, so only the run's first batches get one.
    """

    def __init__(self, model: SharedModel) -> None:
        self._model, self._looks_left, self._changes = model, _MOST_LOOKS, 0
        self._last: list[tuple[Samples, Taken]] = []

    @property
    def are_found(self) -> bool:
        return self._changes >= 2

    @property
    def are_suspected(self) -> bool:
        return self._changes == 1 and self._looks_left > 0

    def rule_out(self) -> None:
        self._looks_left, self._changes, self._last = 0, 0, []

    def before_batch(self) -> None:
        if self._looks_left and not self.are_found:
            self._last = [(samples, samples.take()) for samples in self._by_device()]

    def after_batch_without_step(self) -> None:
        if self._looks_left and not self.are_found:
            self._looks_left -= 1
            changes = (samples.change(before, samples.take()) for samples, before in self._last)
            self._changes += any(change is not None and bool(change.any()) for change in changes)

    def _by_device(self) -> list[Samples]:
        model, aliased = self._model, self._model.aliased_names
        trained = [ref for ref in model.refs.values() if ref.is_trainable and ref.name not in aliased]
        devices = dict.fromkeys(ref.tensor.device for ref in trained)
        return [Samples([r for r in trained if r.tensor.device == device], model.arena) for device in devices]
