"""Notices weights that are trained without any optimizer's ``step``, as by ``p -= rate * p.grad``."""

from lightning_hogwild.core.copies.samples import Samples, Taken
from lightning_hogwild.core.model import SharedModel

_MOST_LOOKS = 16


class HandUpdates:
    """Those updates can't be told from edits, so every change counts as a step until an optimizer has taken one.

    A batch may also lack a step because it accumulates, or because a gradient scaler has skipped it. So the same
    tensor must change in two batches. A look waits for the device, so only the run's first batches get one.
    """

    def __init__(self, model: SharedModel) -> None:
        self._model, self._looks_left = model, _MOST_LOOKS
        self._changed: set[str] = set()
        self.are_found = False
        self._last: list[tuple[Samples, Taken]] = []

    @property
    def are_suspected(self) -> bool:
        return bool(self._changed) and self._looks_left > 0 and not self.are_found

    def rule_out(self) -> None:
        self._looks_left, self.are_found, self._last = 0, False, []

    def before_batch(self) -> None:
        if self._looks_left and not self.are_found:
            self._last = [(samples, samples.take()) for samples in self._by_device()]

    def after_batch_without_step(self) -> None:
        if self._looks_left and not self.are_found:
            self._looks_left -= 1
            changed = {ref.name for samples, before in self._last for ref in samples.changed(before, samples.take())}
            self.are_found = not changed.isdisjoint(self._changed)
            self._changed |= changed

    def _by_device(self) -> list[Samples]:
        model, aliased = self._model, self._model.aliased_names
        trained = [ref for ref in model.refs.values() if ref.is_trainable and ref.name not in aliased]
        devices = dict.fromkeys(ref.tensor.device for ref in trained)
        return [Samples([r for r in trained if r.tensor.device == device], model.arena) for device in devices]
