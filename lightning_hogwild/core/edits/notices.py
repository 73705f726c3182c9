"""Warns of the edits that can't be given DDP's result. Each worker gives each warning once."""

import warnings

from lightning_hogwild.core.edits.jump import LONGEST_HOLD
from lightning_hogwild.core.edits.tracked import SOON, Tracked


class Notices:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._pending: dict[Tracked, int] = {}  # With the step.
        self._given: set[str] = set()

    def note_undone(self, tensor: Tracked, step: int) -> None:
        """The warning waits a few steps, since there is none for a tensor that turns out to change all the time."""
        self._pending[tensor] = step

    def warn_of_undone(self, step: float) -> None:
        if not self._pending:
            return
        for tensor in [tensor for tensor, undone_at in self._pending.items() if step > undone_at + SOON]:
            del self._pending[tensor]
            if not tensor.repeats:
                self._warn(
                    "undone",
                    f"Rank {self._rank} edited '{tensor.ref.name}' after another worker's edit from the same step had "
                    "reached it, so its own edit was undone, and the edit counts once. To have the workers make it "
                    f"together, pass `max_lead={LONGEST_HOLD // 2}`, or less than the steps between two edits. Or edit "
                    "at a meeting point.",
                )

    def warn_of_optimizers_copy(self, tensor: Tracked) -> None:
        self._warn(
            "copy",
            f"'{tensor.ref.name}' was edited inside a training step, and its optimizer keeps a copy of it. Such an "
            "edit is merged like a step, and may count more than once. Edit it at a meeting point, such as "
            "`on_train_epoch_start`.",
        )

    def warn_of_machines(self, tensor: Tracked) -> None:
        self._warn(
            "machines",
            f"'{tensor.ref.name}' was edited inside a training step. Such an edit counts once on each machine, and "
            "the machines' changes are then merged like steps. Edit it at a meeting point, such as "
            "`on_train_epoch_start`, or train on one machine.",
        )

    def _warn(self, topic: str, text: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            warnings.warn(text, stacklevel=1)
