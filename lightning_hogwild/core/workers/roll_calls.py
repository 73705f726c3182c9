"""How the workers wait for each other."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from lightning_hogwild.core.workers.control import ControlBlock, Field
from lightning_hogwild.core.workers.gathering import dumps
from lightning_hogwild.core.workers.health import Health, WorkerError
from lightning_hogwild.core.workers.user_collectives import UserCollectives

T = TypeVar("T")
GiveUp = Callable[[], object]


class RollCalls:
    """A roll call ends when every worker has come to it.

    Workers wait for it on the control block, not in a collective: a slow worker may take longer than the process
    group's time-out, and that is no fault.
    """

    def __init__(
        self,
        control: ControlBlock,
        health: Health,
        collectives: UserCollectives,
        gather: Callable[[Any], dict[int, Any]],
        *,
        by_notes: bool,
    ) -> None:
        """``by_notes`` sends short reports through the control block. On busy cores gloo takes milliseconds."""
        self._control, self._health, self._collectives, self._gather = control, health, collectives, gather
        self._number, self._by_notes = 1, by_notes
        self._collectives_before: dict[int, int] = gather(collectives.count_common())
        self.deaths_answered = 0  # While more workers have been dropped, all count as called.

    def call(self) -> None:
        """Asks the others to come to the next roll call when their batch ends."""
        self._control.call(self._number)

    @property
    def called(self) -> bool:
        if self._health.may_lose_workers and sum(self._control.column(Field.DROPPED)) > self.deaths_answered:
            return True
        return self._control.called == self._number

    def absent(self) -> list[int]:
        """The other workers that haven't come to the next roll call."""
        return [rank for rank in self._control.below(Field.ARRIVED, self._number) if rank != self._control.rank]

    def stuck_in_collective(self) -> list[int]:
        """The workers that have entered a collective which this one hasn't."""
        mine = self._collectives.count_common() - self._collectives_before[self._control.rank]
        now = self._control.column(Field.COLLECTIVES)
        return [rank for rank, before in self._collectives_before.items() if now[rank] - before > mine]

    def wait_for_others(self, give_up: GiveUp = lambda: False) -> bool:
        """Waits until all other workers are at the next roll call, or until ``give_up()``, and says which it was."""
        return self._health.wait_while(self.absent, give_up)

    def wait_for_all(self, give_up: GiveUp = lambda: False) -> bool:
        """Comes to the next roll call and waits, or withdraws at ``give_up()``, and says which it was.

        Withdrawing is safe only while some worker can't come without this one, as with :meth:`stuck_in_collective`.
        """
        self._control.set(Field.ARRIVED, self._number)
        if not self.wait_for_others(give_up):
            self._control.set(Field.ARRIVED, self._number - 1)
            return False
        self._number += 1
        return True

    def report(self, report: Callable[[], T], give_up: GiveUp = lambda: False) -> dict[int, T]:
        """Waits for all workers and returns their reports by rank. There are none if this one gave up and withdrew."""
        if not self.wait_for_all(give_up):
            return {}
        entries = self._send((report(), self._collectives.count_common()))
        self._collectives_before = {rank: count for rank, (_, count) in entries.items()}
        return {rank: item for rank, (item, _) in entries.items()}

    def gather(self, item: T) -> dict[int, T]:
        return self.report(lambda: item)

    def barrier(self) -> None:
        self.gather(None)

    def _send(self, item: T) -> dict[int, T]:
        """Call it right after a roll call. All have read the last notes by then, so they can be overwritten."""
        control, number = self._control, self._number
        if self._by_notes:
            control.leave_note(number, dumps(item))
            try:
                self._health.wait_while(lambda: control.below(Field.GATHER, number))
            except WorkerError:  # If all notes are there, that worker has failed after this roll call.
                if control.below(Field.GATHER, number):
                    raise
            if all(notes := control.notes()):  # None was too long.
                self._collectives.forget()
                return dict(enumerate(map(pickle.loads, notes)))
        return self._gather(item)
