"""Decides when a worker exchanges its local copies, and how: a sparse table by rows, and all else in flat spans."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hogwild.core.copies.dense import DenseCopies
from lightning_hogwild.core.copies.inventory import TensorRef
from lightning_hogwild.core.copies.lane import Lane
from lightning_hogwild.core.copies.layout import Layout, MergeSettings
from lightning_hogwild.core.copies.local_copy import LocalCopy, NotFiniteError
from lightning_hogwild.core.copies.non_finite import NAN_REMEDY
from lightning_hogwild.core.copies.rows import DirtyRows, RowCopy, changes_rows_alone
from lightning_hogwild.core.copies.staleness import Staleness
from lightning_hogwild.core.memory import pinning
from lightning_hogwild.core.memory.arena import Arena
from lightning_hogwild.core.merge.rule import Steps
from lightning_hogwild.core.options import Options, has_streams
from lightning_hogwild.core.workers.control import Field
from lightning_hogwild.core.workers.journal import Marks
from lightning_hogwild.core.workers.team import Team


class Exchanger:
    """Holds the local copies and buffers. :meth:`advance` never waits for another worker."""

    def __init__(self, team: Team, options: Options, device: torch.device) -> None:
        self._team, self._device, self._overlap = team, device, options.overlap
        self._settings = MergeSettings(options.merge, team.node.size, options.period(team.size, device))
        # Two workers that exchange at once miss each other's change.
        self._phase = team.node.rank * self._settings.period // team.node.size
        self.dirty_rows: Arena | None = None
        self._arena: Arena | None = None
        self._unpin: pinning.Unpin | None = None
        self._common = Lane()
        self._lanes = [self._common]
        self._lane_of: dict[int, Lane] = {}  # By the id of a parameter. The others are in the common lane.
        self._dense_key: list[object] = []
        self._tables: dict[tuple[object, ...], RowCopy] = {}
        self.is_interrupted = False  # Whether an error has left an exchange half done.
        self._copies_parameters = False
        self._trained: set[int] = set()  # The ids of the parameters that an optimizer steps.
        self._averaged: set[int] = set()  # Those whose optimizer is schedule-free.
        self._has_untrained = self._keeps_private = False
        self.period, self.staleness = self._settings.period, Staleness(team, self._settings.period)
        self.on_release: Callable[[], None] | None = None
        """It is called when the local copies are given up, so that nothing keeps their memory."""
        self.layouts = 0  # Rises when `editable` changes between two meeting points.
        self.added: set[str] = set()
        """The aliases and frozen parameters that have needed a local copy, and so keep one."""

    @property
    def steps(self) -> int:
        """The optimizer steps that this worker has taken."""
        return self._common.steps

    @property
    def steps_in_view(self) -> int:
        """All workers' steps that this one's copies include."""
        return self.steps + self._common.others_steps_seen

    @property
    def has_tables(self) -> bool:
        return bool(self._tables)

    @property
    def has_met_jump(self) -> bool:
        return any(copies.has_met_jump for lane in self._lanes for copies in lane.dense)

    def forget_met_jump(self) -> None:
        for copies in self._dense:
            copies.has_met_jump = False

    def editable(self) -> Iterator[tuple[TensorRef, LocalCopy | RowCopy, int]]:
        """Each tensor with its copy and its index there. Left out are counters and statistics, which always change."""
        for copy in (copy for copies in self._dense for copy in copies.exchanged):
            for index, (ref, base) in enumerate(zip(copy.span.refs, copy.span.base.views, strict=True)):
                if ref.is_parameter or not (ref.is_statistic or base.numel() == 1):
                    yield ref, copy, index
        yield from ((table.ref, table, 0) for table in self._tables.values())

    def is_stepped(self, parameter: Tensor) -> bool:
        """Before the optimizers exist, it assumes the usual ones, so that the arrays are seldom made twice."""
        return id(parameter) in self._trained if self._trained else parameter.requires_grad

    @property
    def _dense(self) -> list[DenseCopies]:
        return [copies for lane in self._lanes for copies in lane.dense]

    def separate(self, optimizers: Sequence[Optimizer]) -> None:
        """Gives each optimizer's parameters a lane. Call it at a meeting point, before :meth:`tie`."""
        users: dict[int, frozenset[Optimizer]] = defaultdict(frozenset)
        for optimizer in optimizers if len(optimizers) > 1 else ():
            for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
                users[id(parameter)] |= {optimizer}
        if users != {key: lane.optimizers for key, lane in self._lane_of.items()}:
            self._release_dense()
            lanes = {key: Lane(key) for key in users.values()}
            self._lanes, self._lane_of = [*lanes.values(), self._common], {i: lanes[key] for i, key in users.items()}

    def move_to(self, arena: Arena) -> None:
        """Leaves the last arena for a new one, which nobody may write until all workers have returned from here."""
        self.release()
        self._arena = arena
        if has_streams(self._device) and len(memory := arena.bytes_to_pin()):
            with arena.locks.holding(memory):  # One worker at a time.
                self._unpin = pinning.pin(memory, self._device)

    def tie(self, refs: Mapping[str, TensorRef], owners: Mapping[int, Optimizer], written: Collection[int]) -> None:
        """Makes local copies of these tensors, or keeps those it has. All workers call it.

        ``owners`` is by id. ``written`` holds the ids of any more that an optimizer steps, as through master weights.
        """
        arena = self._arena
        assert arena is not None
        used = [refs[name] for name in arena.specs if name in refs and refs[name].tensor.numel()]
        by_rows = partial(changes_rows_alone, optimizers_exist=bool(owners))
        tables = {ref.name: ref for ref in used if by_rows(ref, owners.get(id(ref.tensor)))}
        self._tie_tables(list(tables.values()), arena)
        dense = [ref for ref in used if ref.name not in tables]
        self._trained = {*owners, *written}
        self._averaged = {key for key, optimizer in owners.items() if is_schedule_free(optimizer)}
        self._tie_dense(dense, {id(ref.tensor) for ref in dense if self.is_stepped(ref.tensor)})
        self._copies_parameters = any(ref.is_trainable for ref in used)
        self._has_untrained = not all(ref.tensor.requires_grad for ref in used)
        self._warn_of_long_period(dense)

    def add(self, refs: Collection[TensorRef]) -> None:
        """Makes local copies of more parameters while training. A table counts as dense until the next `tie`."""
        assert self._arena is not None
        arena, self._dense_key = self._arena, [None]  # The next `tie` builds all anew.
        self._copies_parameters = self._has_untrained = True
        self.layouts += 1
        self.added.update(ref.name for ref in refs)
        in_order = sorted(refs, key=lambda ref: (str(ref.tensor.dtype), arena.start(ref.name)))
        for lane, copies in self._build(in_order, self._trained):
            lane.dense.insert(0, copies)
            copies.pull()
        self._warn_of_long_period(refs)

    def mark(self, marks: Marks, *, is_counted: bool) -> None:
        """With any local copy, the marks wait for the exchange of all steps so far, if those have been counted."""
        journal = self._team.journal
        journal.marks = marks
        if not self._copies_parameters or (is_counted and all(lane.arrived[0] == lane.steps for lane in self._lanes)):
            journal.publish(marks)

    def count_step(self, stepped: Collection[Optimizer] = ()) -> list[Lane]:
        """Returns the lanes that :meth:`advance` has work for. With ``stepped``, only those optimizers' count."""
        busy = []
        for lane in self._lanes:
            if lane.takes_part(stepped):
                lane.steps += 1
                lane.is_due |= (lane.steps + self._phase) % self.period == 0
                if lane.is_due or lane.is_in_flight:
                    busy.append(lane)
        return busy

    def advance(self, lanes: list[Lane], calm: Mapping[torch.device, Tensor]) -> bool:
        """Finishes each lane's last exchange if it is ready, and starts the next if it is due. Says if one ended."""
        ended = False
        for lane in lanes:
            if lane.is_in_flight:
                if not all(copies.is_ready() for copies in lane.dense):
                    self.staleness.overdue += lane.is_due
                    if not (lane.is_due and self.staleness.is_too_old(lane.steps - lane.steps_merged)):
                        continue
                self._finish([lane])
                ended = True
            if lane.is_due:
                self.staleness.count_exchange(lane.steps - lane.steps_merged)
                self._start(lane, calm, final=False)
                ended |= not lane.is_in_flight
        return ended

    def finish(self) -> None:
        """Waits for the exchanges that are under way."""
        if not self.is_interrupted:
            self._finish(self._lanes)

    def mark_outdated(self) -> None:
        for lane in self._lanes:
            lane.is_outdated = True

    def outdated_lanes(self, stepped: Collection[Optimizer]) -> list[Lane]:
        return [lane for lane in self._lanes if lane.is_outdated and lane.takes_part(stepped)]

    def flush(self, lanes: list[Lane] | None = None) -> None:
        """Brings every change so far to the shared model, and takes the others'. It leaves out the held copies."""
        if self.is_interrupted:
            return
        self._finish(lanes := lanes or self._lanes)
        for lane in lanes:
            self._start(lane, {}, final=True)
            lane.is_outdated = False

    def flush_kept(self) -> None:
        """Call it when all workers are at the same step, and so hold equal values if the module keeps them equal."""
        for lane in self._lanes if self._keeps_private else ():
            with self._exchanging():
                for copies in lane.dense:
                    copies.start(Steps(0, 0, final=True), lambda _: None, kept=True)
                    copies.finish()

    def pull(self, *, training: bool = False) -> None:
        """Takes the shared model's values into the copies."""
        for lane in self._lanes:
            lane.is_in_flight = lane.has_exchanged = False
            for copies in lane.dense:
                copies.pull(with_kept=not training)
            lane.total_steps_seen, lane.others_steps_seen = self.steps, self._team.journal.others_steps()
            lane.arrived = lane.steps, self._team.journal.marks
        for table in self._tables.values():
            table.pull()

    def release(self) -> None:
        try:
            if self.is_interrupted:
                self.is_interrupted = False
                self.pull()
        finally:
            self._release_dense()
            for table in self._tables.values():
                table.release()
            if self._unpin:
                self._unpin()
            for lane in self._lanes:
                lane.tables = []
            self._tables, self.dirty_rows, self._arena, self._unpin = {}, None, None, None

    def check_for_collectives(self) -> None:
        """A module that communicates in its steps may keep its buffers equal by itself, and mixing would break that."""
        if self._has_untrained and not self._keeps_private and self._team.collectives.are_recent:
            self.finish()
            self._keeps_private = True
            self.layouts += 1
            for copies in self._dense:
                copies.keep_until_meeting()

    def _tie_tables(self, refs: list[TensorRef], arena: Arena) -> None:
        node = self._team.node
        specs = {ref.name: DirtyRows.spec(arena.specs[ref.name], node.size) for ref in refs}
        known, self._tables = self._tables, {}
        if renewed := specs != (self.dirty_rows.specs if self.dirty_rows else {}):
            self.dirty_rows = Arena(specs, node.rank, node.gather) if specs else None
        for key in [key for key in known if renewed or key not in map(_identity, refs)]:
            known.pop(key).release()
        for ref in refs:
            assert self.dirty_rows is not None
            dirty_rows = DirtyRows(self.dirty_rows.shared(ref.name), node.rank)
            self._tables[_identity(ref)] = known.get(_identity(ref)) or RowCopy(ref, arena, self._settings, dirty_rows)
        for lane in self._lanes:
            lane.tables = [self._tables[_identity(ref)] for ref in refs if self._lane(ref) is lane]

    def _tie_dense(self, refs: list[TensorRef], trained: set[int]) -> None:
        key: list[object] = [[_identity(ref) for ref in refs], trained, self._averaged]
        if key == self._dense_key:
            return
        self._release_dense()
        for lane, copies in self._build(refs, trained):
            lane.dense.append(copies)
        self._dense_key = key

    def _lane(self, ref: TensorRef) -> Lane:
        return self._lane_of.get(id(ref.tensor), self._common)

    def _build(self, refs: list[TensorRef], trained: Collection[int]) -> Iterator[tuple[Lane, DenseCopies]]:
        assert self._arena is not None
        groups = defaultdict(list)
        for ref in refs:
            groups[self._lane(ref), ref.tensor.device].append(ref)
        for (lane, _), own in groups.items():
            layout = Layout(own, trained, self._arena, self._settings, averaged=self._averaged)
            pinned = bool(self._unpin) and all(self._arena.may_be_pinned(ref.name) for ref in own)
            copies = DenseCopies(layout, self._arena.locks, self._team, self._overlap, pinned=pinned)
            if self._keeps_private:
                copies.keep_until_meeting()
            yield lane, copies

    def _release_dense(self) -> None:
        self._dense_key = []
        if self.on_release:
            self.on_release()
        for lane in self._lanes:
            while lane.dense:
                lane.dense.pop().release()

    def _start(self, lane: Lane, calm: Mapping[torch.device, Tensor], *, final: bool) -> None:
        steps = self._count_steps(lane, final=final)
        team, own_steps, lane_steps, marks = self._team, self.steps, lane.steps, self._team.journal.marks
        parts = len(lane.tables) + max(len(lane.dense), 1)
        whole: list[bool] = []

        def merged(is_whole: bool) -> None:  # On a GPU, the helper thread calls it.
            if lane is self._common:
                team.control.set(Field.MERGED, own_steps)
            whole.append(is_whole)
            if len(whole) == parts and all(whole) and self._copies_parameters:
                lane.arrived = lane_steps, marks
                behind = [other.arrived[1] for other in self._lanes if other.arrived[0] < other.steps]
                team.journal.publish(min([marks, *behind]))

        later = [copies for copies in lane.dense if copies.overlaps and not final]
        with self._exchanging() if lane.tables or lane.dense else nullcontext():
            whole += [table.exchange(steps, team.health.keep_waiting_for_lock) for table in lane.tables]
            for copies in lane.dense:
                copies.start(steps, merged, calm=calm.get(copies.device))
                if copies not in later:
                    copies.finish()
        lane.is_due, lane.is_in_flight = False, bool(later)
        if not lane.dense:
            merged(True)

    def _finish(self, lanes: list[Lane]) -> None:
        with self._exchanging():
            for lane in lanes:
                for copies in lane.dense:
                    copies.finish()
                lane.is_in_flight = False

    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        self.is_interrupted = True
        try:
            yield
        except NotFiniteError as error:
            raise FloatingPointError(
                f"Rank {self._team.rank}'s update made the parameter '{error}' NaN or infinite. "
                f"Those values were kept out of the shared model. {NAN_REMEDY}"
            ) from None
        self.is_interrupted = False

    def _count_steps(self, lane: Lane, *, final: bool) -> Steps:
        team, own, seen = self._team, lane.steps - lane.steps_merged, self._team.journal.others_steps()
        # Other workers publish only their total steps, so scale by this lane's share.
        others = (seen - lane.others_steps_seen) * max(own, 1) / max(self.steps - lane.total_steps_seen, 1)
        if lane is self._common:
            team.stats.updates += own
            # With overlap, the steps miss the others' steps of the last period too.
            late = any(copies.overlaps for copies in lane.dense)
            team.stats.missed += round(others) * (own * (1 + late) if self._copies_parameters else min(own, 1))
        if not lane.has_exchanged:  # The others' first steps are under way, and none may have been counted yet.
            others = max(others, max(own, 1) * (team.size - 1))
        lane.steps_merged, lane.has_exchanged = lane.steps, True
        lane.total_steps_seen, lane.others_steps_seen = self.steps, seen
        # Leave out the other machines' share of those steps. The link weighs their changes.
        return Steps(own, others * (team.node.size - 1) / max(team.size - 1, 1), final)

    def _warn_of_long_period(self, refs: Iterable[TensorRef]) -> None:
        """Sparse tables are spared: workers seldom train the same rows."""
        if self._trained and any(ref.tensor.requires_grad and not ref.sparse for ref in refs):
            self.staleness.warn_of_long_period()


def is_schedule_free(optimizer: object) -> bool:
    return "ScheduleFree" in type(optimizer).__name__


def _identity(ref: TensorRef) -> tuple[object, ...]:
    """What must stay the same for a local copy to be kept. Buffers are rebound freely."""
    tensor = ref.tensor
    return ref.name, id(ref.store), ref.is_trainable and id(tensor), tensor.device, tensor.requires_grad
