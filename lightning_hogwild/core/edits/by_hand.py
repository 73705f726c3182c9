"""Notices weights that are trained without any optimizer's ``step``, as by ``p -= rate * p.grad``."""

import torch
from torch import Tensor

from lightning_hogwild.core.copies.model import SharedModel
from lightning_hogwild.core.copies.samples import Samples

_MOST_LOOKS = 16


class HandUpdates:
    """Those updates can't be told from edits, so every change counts as a step until an optimizer has taken one.

    A batch may also lack a step because it accumulates, or because a gradient scaler has skipped it. So the weights
    must change in two batches. A look waits for the device, so only the run's first batches get one.
    """

    def __init__(self, model: SharedModel) -> None:
        self._model, self._looks_left, self._changes = model, _MOST_LOOKS, 0
        self._last: list[Tensor] = []

    @property
    def are_found(self) -> bool:
        return self._changes >= 2

    @property
    def are_suspected(self) -> bool:
        return self._changes == 1 and self._looks_left > 0

    def rule_out(self) -> None:
        self._looks_left = self._changes = 0

    def before_batch(self) -> None:
        if self._looks_left and not self.are_found:
            self._last = self._look()

    def after_batch_without_step(self) -> None:
        if self._looks_left and not self.are_found:
            self._looks_left -= 1
            self._changes += not all(map(torch.equal, self._last, self._look()))

    def _look(self) -> list[Tensor]:
        model, aliased = self._model, self._model.aliased_names
        trained = [ref for ref in model.refs.values() if ref.is_trainable and ref.name not in aliased]
        devices = dict.fromkeys(ref.tensor.device for ref in trained)
        return [Samples([r for r in trained if r.tensor.device == device], model.arena).take() for device in devices]
