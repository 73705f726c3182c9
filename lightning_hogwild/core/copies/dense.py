"""The exchange of all dense tensors on one device.

The training thread takes a snapshot after a step. A transfer then merges it into the shared model, fragment by
fragment, which on a GPU runs in the background. The result corrects the tensors: at once, or with overlap when the
next exchange begins.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager

import torch
from torch import Tensor

from lightning_hogwild.core.copies.layout import Layout
from lightning_hogwild.core.copies.local_copy import LocalCopy
from lightning_hogwild.core.copies.mixed import MixedCopy
from lightning_hogwild.core.copies.streams import done
from lightning_hogwild.core.copies.transfers import DeviceTransfer, HostTransfer, Task, Transfer
from lightning_hogwild.core.memory.locks import Locks
from lightning_hogwild.core.merge.rule import Steps
from lightning_hogwild.core.workers.team import Team

_NO_STEPS = Steps(0, 0)


class DenseCopies:
    """:meth:`start` an exchange, and :meth:`finish` it: at once, or if it :attr:`overlaps`, after the next step."""

    def __init__(self, layout: Layout, locks: Locks, team: Team, overlap: bool | None, *, pinned: bool) -> None:
        self._layout, self._team, self.device = layout, team, layout.device
        with self._explaining_lack_of_memory():
            self._transfer: Transfer = HostTransfer(locks)
            if layout.device.type != "cpu":
                self._transfer = DeviceTransfer(
                    locks, layout.device, layout.spans, layout.fragment_bytes, pinned=pinned
                )
            self.overlaps = self._transfer.streams.in_background if overlap is None else overlap
            self._copies = layout.build(late=self.overlaps)
        self._job: Future[list[LocalCopy]] | None = None
        self._unsent = _NO_STEPS  # Those of the last exchanges, if a busy lock kept part of their change back.
        self.has_met_jump = False

    def keep_until_meeting(self) -> None:
        self._copies = list(map(MixedCopy.keep_private, self._copies))

    @property
    def exchanged(self) -> list[LocalCopy]:
        """Those that take part in the exchanges between meeting points."""
        return [copy for copy in self._copies if not copy.is_kept]

    def start(
        self, steps: Steps, merged: Callable[[bool], None], *, kept: bool = False, calm: Tensor | None = None
    ) -> None:
        """Exchanges the change of these ``steps``. It then tells ``merged`` whether all of it has arrived.

        If ``calm`` turns out to be 0, the change holds a jump. Nothing is merged then, and :attr:`has_met_jump` is set.
        """
        steps = Steps(steps.own + self._unsent.own, steps.others + self._unsent.others, steps.final)
        late, transfer, streams = self.overlaps and not steps.final, self._transfer, self._transfer.streams
        free = [copy for copy in self._copies if copy.is_kept == kept and not copy.is_held]
        holds_steps = any(copy.is_held and not (copy.is_buffer or copy.is_frozen) for copy in self._copies)
        copies = [copy for copy in free if steps.final or copy.is_due()]
        measured = {copy: amount for copy in copies if (amount := copy.begin(steps, calm)) is not None}
        numbers = transfer.send_to_host([*measured.values(), *([] if calm is None else [calm])])
        snapshot_taken = streams.mark()
        team = self._team
        should_retry = team.health.keep_waiting_for_lock if steps.final else lambda waited: waited < transfer.patience

        def merge() -> list[LocalCopy]:
            snapshot_taken.synchronize()  # The host waits, not a side stream, so that no lock is held during a step.
            for copy, amount in zip(measured, numbers, strict=False):
                copy.check(amount.item())  # Before any write, so that a bad update keeps the buffers out too.
            tasks, is_calm = self._in_order(copies), calm is None or numbers[-1].item()
            busy = transfer.run(tasks, should_retry) if is_calm else transfer.skip(tasks)
            self.has_met_jump |= not is_calm
            is_whole = not holds_steps and all(copy.is_buffer for copy, _ in busy)
            self._unsent = _NO_STEPS if is_whole else steps
            merged(is_whole)
            return copies

        self._job = streams.submit(merge) if late else done(merge())

    def is_ready(self, *, may_wait: bool = True) -> bool:
        """Whether :meth:`finish` would return at once."""
        if self._job and may_wait and not self._job.done():
            self._transfer.streams.wait_while_busy(self._job)
        return self._job is None or self._job.done()

    def finish(self) -> None:
        """Waits for the exchange, and ends it. Raises if the snapshot held NaN or infinity."""
        if self._job:
            copies, self._job = self._job.result(), None
            for copy in copies:
                copy.correct()

    def pull(self, *, with_kept: bool = True) -> None:
        """Takes the shared model's values, dropping any change since the last exchange."""
        self._abandon()
        self._unsent = _NO_STEPS
        for copy in self._copies:
            if with_kept or not copy.is_kept:
                copy.pull()

    def release(self) -> None:
        self._abandon()
        self._transfer.streams.close()
        for copy in self._copies:
            copy.span.release()

    def _in_order(self, copies: list[LocalCopy]) -> list[Task]:
        """Each worker starts at another fragment."""
        tasks = [(copy, fragment) for copy in copies for fragment in copy.fragments]
        first = self._team.node.rank * len(tasks) // self._team.node.size
        return tasks[first:] + tasks[:first]

    def _abandon(self) -> None:
        if self._job:
            wait([self._job])
        self._job = None

    @contextmanager
    def _explaining_lack_of_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(
                f"Hogwild needs up to {self._layout.most_bytes():,} bytes on {self._layout.device} beside the model, "
                "for the arrays with which it merges there, and they don't fit. Frozen parameters need none until "
                "they change, so call `requires_grad_(False)` on those that you don't train, before training starts. "
                "Otherwise free some memory, run fewer workers on the device, or pass `strategy='ddp'`."
            ) from error
