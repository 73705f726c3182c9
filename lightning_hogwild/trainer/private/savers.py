"""Holds back the checkpoints that ``ModelCheckpoint`` wants in a step, until all workers stand still."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning_hogwild.core import Session, Team
from lightning_hogwild.launch.patching import replaced
from lightning_hogwild.trainer.private.callbacks import callbacks_named
from lightning_hogwild.trainer.private.epoch import EpochLoop

RESCUE = "rescue"
_SAVING = ("_save_topk_checkpoint", "_save_last_checkpoint")


class DueSavers:
    """Each worker's callbacks still decide when a checkpoint is due, and only note it here."""

    def __init__(self, loop: EpochLoop, session: Session, team: Team) -> None:
        self._loop, self._session, self._team = loop, session, team
        self._savers: list[Any] = []
        self.by_step: set[int] = set()  # Indices into the savers, which are the same on all workers.
        self.by_clock: set[int] = set()
        self.saved_at = -1  # The last step at which all that was due by steps has been saved.

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        """A subclass with its own ``on_train_batch_end`` may expect the file at once, so it saves by itself."""
        savers = callbacks_named(self._loop.trainer, "ModelCheckpoint")
        self._savers = [s for s in savers if type(s).on_train_batch_end.__qualname__.startswith("ModelCheckpoint.")]
        with ExitStack() as stack:
            for index, saver in enumerate(self._savers):
                for name in _SAVING:
                    stack.enter_context(replaced(saver, name, partial(self._save_or_note, index, getattr(saver, name))))
            yield

    def are_due_at(self, step: int) -> bool:
        return any(saver._every_n_train_steps and not step % saver._every_n_train_steps for saver in self._savers)

    def save(self, indices: set[int]) -> None:
        """All workers call it with the same indices, and with the same counters in their loops."""
        trainer = self._loop.trainer
        for index in sorted(indices):
            saver = self._savers[index]
            step_saved, candidates = saver._last_global_step_saved, saver._monitor_candidates(trainer)
            candidates = self._team.gather(candidates)[0]  # With different names, some would try "-v1".
            if saver.save_top_k == -1 and saver.monitor is None:
                saver.best_model_path = ""  # Or a second timed checkpoint at one step would replace the first.
            for name in _SAVING:
                getattr(saver, name)(trainer, candidates)
            if saver._train_time_interval is not None:  # A slow worker may have more to add at this step.
                saver._last_global_step_saved, saver._last_time_checked = step_saved, time.monotonic()
        self.by_step -= indices
        self.by_clock -= indices

    def _save_or_note(self, index: int, stock: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        if self._session.is_paused or not self._session.training:
            stock(trainer, *args, **kwargs)
        elif self._savers[index]._train_time_interval is not None:
            self.by_clock.add(index)
        elif trainer.global_step != self.saved_at and not self._loop.is_out_of_turn:
            self.by_step.add(index)


@contextmanager
def rescue_counts_as_last(trainer: Any) -> Iterator[None]:
    """For ``fit(ckpt_path="last")``, Lightning takes the newest of the files that these callbacks find."""

    def find(saver: Any, stock: Callable[[Any], set[str]], trainer: Any) -> set[str]:
        with replaced(saver, "CHECKPOINT_NAME_LAST", f"{RESCUE}-epoch="), replaced(saver, "FILE_EXTENSION", ".ckpt"):
            rescued = stock(trainer)
        return stock(trainer) | rescued

    with ExitStack() as stack:
        for saver in callbacks_named(trainer, "ModelCheckpoint") if trainer.state.fn == "fit" else ():
            finder = partial(find, saver, saver._find_last_checkpoints)
            stack.enter_context(replaced(saver, "_find_last_checkpoints", finder))
        yield
