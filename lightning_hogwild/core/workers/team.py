"""How the workers wait for each other, and send each other objects."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from functools import reduce
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_hogwild.core.workers.control import ControlBlock, Fault, Field
from lightning_hogwild.core.workers.gathering import dumps, gather_objects, run_collective
from lightning_hogwild.core.workers.journal import Journal
from lightning_hogwild.core.workers.node import OUR_GROUPS, Node
from lightning_hogwild.core.workers.roster import Awaited, Roster

log = logging.getLogger(__name__)
T = TypeVar("T")

PATIENCE = 60.0
"""Seconds after which a waiting worker says whom it waits for. It says so again whenever the wait has doubled."""
_LOCK_WAIT_AFTER_FAULT = 2.0
_WAIT_FOR_STOPS = 3.0  # The supervisor interrupts a long step before that.


class WorkerError(RuntimeError):
    """Raised in the other workers when one fails."""

    def __init__(self, fault: Fault | str) -> None:
        super().__init__(fault if isinstance(fault, str) else f"Hogwild worker rank {fault.rank} {fault.cause}")


@dataclass
class WorkerStats:
    """Running totals for one worker: seconds of exchanging and of waiting for others, and optimizer steps."""

    exchanging: float = 0.0
    watching: float = 0.0  # The part of that which goes to telling edits from steps.
    waiting: float = 0.0
    updates: int = 0
    missed: int = 0  # Summed over the updates: the others' updates between reading the weights and writing the change.


class Team:
    """The workers of one run, which are the ranks of the default process group. Their own traffic uses gloo.

    A roll call ends when every worker has come to it. Workers wait for it on the control block, not in a collective:
    a slow worker may take longer than the process group's time-out, and that is no fault.

    With ``min_workers`` below their number, they use a :class:`Roster` instead of gloo, and "every worker" means
    every living one.
    """

    dumps = staticmethod(dumps)  # For objects that go through a collective of the caller's.

    def __init__(
        self, node_rank: int | str = 0, timeout: timedelta | None = None, min_workers: int | None = None
    ) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.min_workers, self.roster = min_workers or self.size, Roster.current()
        self.may_lose_workers = self.min_workers < self.size
        if self.may_lose_workers and self.roster is None:
            with closing(Node(node_rank, timeout)) as node:
                self.roster = Roster(node.gather)
        self.node = node = Node(node_rank, timeout, self.gather if self.roster else None)
        self.control = ControlBlock(self.rank, self.size, node.members, (self.roster or node).gather)
        self.stats, self.journal = WorkerStats(), Journal(self.control)
        self.is_terminated = False  # Whether SIGTERM has reached a worker that the others may go on without.
        self.deaths_answered = 0  # While more workers have been dropped, all count as called to a roll call.
        self._roll_call, self._gathers, self._beats, self._has_stopped = 1, 0, 0, False
        self._longest_lock_wait = math.inf if timeout is None else 2 * timeout.total_seconds()
        self._leave_out_the_dead()
        self._collectives_before = self.gather_by_rank(self._count_collectives())
        self._collectives_at_start = self._collectives_after_ours

    @property
    def living(self) -> list[int]:
        """The ranks in the last gather. All workers agree on them."""
        return self.roster.living if self.roster else list(range(self.size))

    def drop(self, rank: int) -> None:
        """Nobody waits for this worker from now on."""
        assert self.roster is not None
        self.roster.drop(rank)
        self.control.set(Field.DROPPED, 1, rank)

    def gather(self, item: T) -> list[T]:
        """Every worker's ``item``, in rank order."""
        return list(self.gather_by_rank(item).values())

    def gather_by_rank(self, item: T) -> dict[int, T]:
        self._gathers += 1
        self.control.set(Field.GATHER, self._gathers)
        try:
            if self.roster:
                return self.roster.gather_by_rank(item, None if self._has_stopped else self._wait_in_gather)
            return dict(enumerate(gather_objects(item, self.node.world)))
        finally:
            self._collectives_after_ours = self.count_user_collectives()

    def others_gather_next(self) -> bool:
        """For a worker that has skipped some code: waits to see that no other is in a collective of that code's."""

        def elsewhere() -> list[int]:
            return self._below(Field.GATHER, self._gathers + 1)

        self.control.set(Field.GATHER, self._gathers + 1)
        return self.wait_while(elsewhere, lambda: set(self.stuck_in_collective()) & set(elsewhere()), "in a hook")

    def add_up(self, tensor: Tensor) -> None:
        """Overwrites a tensor on the host with the sum of all workers'."""
        if self.roster:
            tensor.copy_(reduce(torch.add, self.gather(tensor)))
        else:
            run_collective(dist.all_reduce, tensor, group=self.node.world)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Overwrites a tensor of any type and device with the ``source`` rank's, or rank 0's if that one is dead."""
        values = tensor.detach().cpu().contiguous()
        if self.roster is None:
            run_collective(dist.broadcast, values.view(-1).view(torch.uint8), source, group=self.node.world)
        else:
            sent = self.gather_by_rank(values.clone() if self.rank in (0, source) else values.new_empty(0))
            values = sent.get(source, sent[0])
        tensor.detach().copy_(values)

    def check(self) -> None:
        """Raises if a worker has failed. It is the heartbeat too, so call it after every batch of any stage."""
        if self.control.has_fault and (fault := self.control.first_fault()):
            raise WorkerError(fault)
        if self.may_lose_workers:
            if self.is_terminated:
                raise SystemExit
            self.beat()

    def beat(self) -> None:
        """Shows the others that this worker doesn't hang."""
        self._beats += 1
        self.control.set(Field.BEAT, self._beats)

    def report_fault(self, cause: str) -> None:
        self.control.report(Fault(self.rank, cause))

    def set_position(self, position: int) -> None:
        self.control.set(Field.POSITION, position)

    def positions(self) -> list[int]:
        return self.control.column(Field.POSITION)

    def furthest_position(self) -> int:
        return max(self.positions())

    def others_steps(self) -> int:
        """The optimizer steps that the other workers have brought to the shared model."""
        merged = self.control.column(Field.MERGED)
        return sum(merged) - merged[self.rank]

    def keep_waiting_for_lock(self, seconds: float) -> bool:
        """True, but it raises if a worker has failed and the lock has been busy for a while."""
        if self.may_lose_workers and seconds > self._longest_lock_wait:
            self.report_fault(f"has waited {seconds:.0f} s for a lock, which a worker that can't be killed may hold")
        if seconds > _LOCK_WAIT_AFTER_FAULT or (self.may_lose_workers and not self.control.has_fault):
            self.check()
        return True

    def call(self) -> None:
        """Asks the others to come to the next roll call when their batch ends."""
        self.control.call(self._roll_call)

    @property
    def called(self) -> bool:
        if self.may_lose_workers and sum(self.control.column(Field.DROPPED)) > self.deaths_answered:
            return True
        return self.control.called == self._roll_call

    def wait_for_others(self, give_up: Callable[[], object] = lambda: False) -> bool:
        """Waits until all other workers are at the next roll call, or until ``give_up()``, and says which it was."""
        return self.wait_while(self.absent, give_up, "at a meeting point")

    def absent(self) -> list[int]:
        """The other workers that haven't come to the next roll call."""
        return [rank for rank in self._below(Field.ARRIVED, self._roll_call) if rank != self.rank]

    def wait_while(self, awaited: Callable[[], list[int]], give_up: Callable[[], object], where: str) -> bool:
        """Waits until ``awaited()`` names no rank, or until ``give_up()``, and returns True for the first."""
        start, patience, pause = time.monotonic(), PATIENCE, 5e-5
        while True:
            self.check()
            # Read in this order. Once the last worker has come, the others go on, and may leave or start a collective.
            giving_up, left = give_up(), self.control.column(Field.LEFT)
            if not (missing := awaited()):
                return True
            if giving_up:
                return False
            for rank in missing:
                if left[rank]:
                    self.check()
                    raise WorkerError(Fault(rank, f"has ended its run while others wait for it {where}"))
            if (waited := time.monotonic() - start) > patience:
                late = ", ".join(f"rank {rank}" for rank in missing)
                log.warning(f"Hogwild worker rank {self.rank} has waited {waited:.0f} s {where} for {late}.")
                patience *= 2
            time.sleep(pause)
            pause = min(pause * 1.3, 2e-3 if waited < 1 else 1e-2)

    def wait_for_all(self, give_up: Callable[[], object] = lambda: False) -> bool:
        """Comes to the next roll call and waits, or withdraws at ``give_up()``, and says which it was.

        Withdrawing is safe only while some worker can't come without this one, as with :meth:`stuck_in_collective`.
        """
        self.control.set(Field.ARRIVED, self._roll_call)
        if not self.wait_for_others(give_up):
            self.control.set(Field.ARRIVED, self._roll_call - 1)
            return False
        self._roll_call += 1
        return True

    def roll_call(self, report: Callable[[], T], give_up: Callable[[], object] = lambda: False) -> dict[int, T] | None:
        """Waits for all workers and returns their reports by rank, or None if this one gave up and withdrew."""
        if not self.wait_for_all(give_up):
            return None
        entries = self.gather_by_rank((report(), self._count_collectives()))
        self._collectives_before = {rank: count for rank, (_, count) in entries.items()}
        return {rank: item for rank, (item, _) in entries.items()}

    def wait_and_gather(self, item: T) -> dict[int, T]:
        """A roll call that nobody withdraws from."""
        items = self.roll_call(lambda: item)
        assert items is not None
        return items

    def barrier(self) -> None:
        self.wait_and_gather(None)

    def publish_collectives(self) -> None:
        """For the others' :meth:`stuck_in_collective`. A second thread calls it, since a stuck worker can't."""
        self.control.set(Field.COLLECTIVES, self._count_collectives())

    def stuck_in_collective(self) -> list[int]:
        """The workers that have entered a collective which this one hasn't."""
        mine = self._count_collectives() - self._collectives_before[self.rank]
        now = self.control.column(Field.COLLECTIVES)
        return [rank for rank, before in self._collectives_before.items() if now[rank] - before > mine]

    def stop(self) -> None:
        """After a fault, tells the others that this worker has flushed, and trains no more."""
        self._has_stopped = True
        if self.roster:
            self.roster.start_over()
        self.control.set(Field.STOPPED, 1)

    def wait_for_stops(self, give_up: Callable[[], object]) -> bool:
        """After a fault, waits briefly until this node's other workers have stopped or ended, or until ``give_up()``.

        Returns whether all workers are there and have stopped, so that they can still communicate.
        """
        control, deadline = self.control, time.monotonic() + _WAIT_FOR_STOPS
        while True:
            going, gone = self._below(Field.STOPPED, 1), control.gone()
            if all(rank not in going or rank in gone for rank in self.node.members):
                return self.node.count == 1 and not gone and not any(control.column(Field.LEFT))
            if give_up() or time.monotonic() > deadline:
                return False
            time.sleep(0.005)

    def first_alive(self) -> int:
        """The lowest rank that hasn't died, as far as this node can see."""
        return min(set(range(self.size)) - {*self.control.dead(), *self.control.flagged(Field.DROPPED)})

    def leave(self) -> None:
        """Tells the others that this worker's end is no death."""
        self.control.set(Field.LEFT, 1)

    def close(self) -> None:
        self.node.close()
        self.control.close()
        if self.roster and self._has_stopped:
            self.roster.close()

    def user_has_communicated(self) -> bool:
        """Whether this worker has entered a collective since the team last gathered."""
        return self.count_user_collectives() > self._collectives_after_ours

    def user_has_ever_communicated(self) -> bool:
        return self.count_user_collectives() > self._collectives_at_start

    def count_user_collectives(self, *, smallest_group: int = 2) -> int:
        """The collectives that this worker has entered on the default group, and on those that the user made."""
        groups: list[Any] = list(dist.distributed_c10d._world.pg_names)
        users = (group for group in groups if group.size() >= smallest_group and group.group_desc != OUR_GROUPS)
        # A group with a backend for each kind of device has no count of its own.
        backends = {group._get_backend(device) for group in users for device in group._device_types}
        return sum(backend._get_sequence_number_for_group() for backend in backends)

    def _count_collectives(self) -> int:
        """Those that need every worker, `new_group` among them. Other counts can't be compared between workers."""
        return self.count_user_collectives(smallest_group=self.size) + dist.get_pg_count()

    def _below(self, field: Field, value: int) -> list[int]:
        """The ranks whose field hasn't reached the value, without those that have been dropped."""
        words = zip(self.control.column(field), self.control.column(Field.DROPPED), strict=True)
        return [rank for rank, (word, dropped) in enumerate(words) if word < value and not dropped]

    def _wait_in_gather(self, awaited: Awaited) -> None:
        self.wait_while(awaited, lambda: False, "at a meeting point")

    def _leave_out_the_dead(self) -> None:
        """Those of an earlier run in this process."""
        dead = sorted(set(range(self.size)) - set(self.living))
        if len(self.living) < self.min_workers:
            raise RuntimeError(
                f"Hogwild worker rank {dead[0]} died earlier in this script, and this run needs {self.min_workers} "
                f"workers. Pass `HogwildStrategy(min_workers={len(self.living)})`, or start the script again."
            )
        for rank in dead:
            self.drop(rank)
