"""Takes one worker's edits from the watches to the shared model.

An **edit** is any change to a local copy outside an optimizer's update. Small ones that recur, such as a clamp, are
averaged over the workers by the exchange. A **jump** is a large or rare one, such as loaded weights or a new mask. It
is written to the shared model once, however many workers make it in the same step.
"""

import math
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import groupby

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hogwild.core.edits.followers import find_followers
from lightning_hogwild.core.edits.jump import LONGEST_HOLD, Jump, outline
from lightning_hogwild.core.edits.ledger import Ledger
from lightning_hogwild.core.edits.notices import Notices
from lightning_hogwild.core.edits.tracked import Tracked
from lightning_hogwild.core.edits.watch import Watch
from lightning_hogwild.core.memory.arena import Arena
from lightning_hogwild.core.model import SharedModel
from lightning_hogwild.core.workers.team import Team

MOMENTS_PER_BATCH = 512
_LOCK_PATIENCE = 0.05  # Seconds, before a jump is left for the next step.
_STEPS_UNREAD = 6  # Beyond the period, the most steps before an exchange has told the host of a jump on a device.


class Edits:
    """Call :meth:`open` when the user's code gets the weights, :meth:`close` when an optimizer does, and :meth:`judge`
    before it updates them. Exchanges run only while this is closed.
    """

    def __init__(self, model: SharedModel, team: Team) -> None:
        self._model, self._exchanger, self._team = model, model.exchanger, team
        self._arena: Arena | None = None
        self._tensors: dict[str, Tracked] = {}
        self._watches: list[Watch] = []
        self._constrained: set[str] = set()
        self._overwritten: set[int] = set()
        self._jump: Jump | None = None
        self._is_open = self._must_fetch = False
        self._is_near_meeting = True  # From a flush until the next update.
        self._steps = self._layouts = 0
        self._moments = deque([0], maxlen=model.exchanger.period + _STEPS_UNREAD)  # Of the last calls of `judge`.
        self.jumps_seen = 0
        """The written jumps that the weights included when the user's code last ran on them."""
        self._jumps_fetched = 0  # Those that an exchange has brought, or is about to. That may have been a flush.
        self.to_keep: set[str] = set()
        """The constrained tensors. It is known from a flush until the next step."""
        self._plan: list[tuple[Tracked, bool]] = []  # What the watches were made for.
        self._notices = Notices(team.rank)
        model.exchanger.on_release = self._forget_copies

    @property
    def calm(self) -> dict[torch.device, Tensor]:
        """For each device, a number that is 0 if a jump has happened there which the host doesn't know of yet."""
        calm = {watch.device: watch.calm for watch in self._watches if not watch.is_on_host}
        for device, is_calm in self._model.frozen.is_calm.items():
            calm[device] = calm[device] * is_calm if device in calm else is_calm.float()
        return calm

    @property
    def measures(self) -> bool:
        """Whether any trained tensor has been edited."""
        return any(is_measured for _, is_measured in self._plan)

    def has_news(self, stepped: Collection[Optimizer]) -> bool:
        """Whether :meth:`after_exchange` has anything to do."""
        is_new = self._must_fetch or self._ledger.count != self._jumps_fetched
        return is_new or self._exchanger.has_met_jump or bool(self._exchanger.outdated_lanes(stepped))

    def fetch_soon(self) -> None:
        """The next step ends with the shared model's values, whatever the period and the overlap."""
        self._must_fetch = True

    def start(self, position: int | None) -> None:
        """All workers call it, and then wait for each other. ``position`` is None after a pause within an epoch."""
        if self._arena is not self._model.arena:
            self._arena, self._ledger = self._model.arena, Ledger(self._model.arena, self._team.node)
        if position is not None:
            self._ledger.clear()
            self._moments.clear()
            self._moments.append(position * MOMENTS_PER_BATCH + 1)
        self._ledger.set_checked(self._moments[-1])
        self.jumps_seen = self._jumps_fetched = self._ledger.count
        self._follow_copies()
        self._model.frozen.watch(self._moments[-1])
        for watch in self._watches:
            watch.forget()
            if not watch.is_on_host:
                watch.take_jumps(self._moments[-1])

    def open(self) -> None:
        if not self._is_open:
            if self._layouts != self._exchanger.layouts:
                self._handle_jumps(self._moments[-1])
            self._is_open = True
            for watch in self._watches:
                watch.open()

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            for watch in self._watches:
                watch.close()

    def stop_watching(self) -> None:
        """Until the next :meth:`open`. The changes since the last update count as steps."""
        if self._is_open:
            self.close()
            for watch in self._watches:
                watch.forget()

    def leave_to_optimizers(self, parameters: set[int]) -> None:
        """Edits of these parameters count as steps, since an optimizer keeps a copy of them.

        Each worker's next step takes the edit back. If the edit counted once, it would be taken back too often.
        """
        if parameters or self._overwritten:
            self._overwritten = parameters
            for tensor in self._tensors.values():
                tensor.is_overwritten = id(tensor.ref.store.get(tensor.ref.key)) in parameters

    def judge(self, moment: int) -> None:
        self._steps += 1
        self.to_keep.clear()
        self._exchanger.check_for_collectives()
        # The host merges a table's rows, and waits for its device anyway.
        may_wait = [w for w in self._watches if w.judge(moment) and (w.is_on_host or self._exchanger.has_tables)]
        frozen = self._model.frozen
        frozen.look(moment)
        written = frozen.wake_written_on_host()
        if written or frozen.unfrozen_on_devices() or not all(watch.calm for watch in may_wait):
            self._handle_jumps(moment, written)
        self._moments.append(moment)
        self._is_near_meeting = False
        self._write_jump()
        self._notices.warn_of_undone(self._steps)
        is_known = self._jump or (all(watch.is_on_host for watch in self._watches) and not frozen.dormant.lookouts)
        self._ledger.set_checked(moment if is_known else self._moments[0])

    def after_exchange(self, stepped: Collection[Optimizer]) -> None:
        """Takes care of a jump that an exchange has met on a device, and fetches any that has been written.

        The parameters of an optimizer that hasn't just ``stepped`` wait for its own step, which its constraints follow.
        """
        exchanger = self._exchanger
        self._must_fetch |= self._ledger.count != self._jumps_fetched
        if not (exchanger.has_met_jump or self._steps == 1) and self.calm:  # The last exchange may have brought it.
            self._jumps_fetched = self._ledger.count
        self._handle_jumps(self._moments[-1])
        self._write_jump()
        if self._must_fetch:
            self._copy_what_others_wrote()
            exchanger.mark_outdated()
        if lanes := exchanger.outdated_lanes(stepped):
            exchanger.flush(lanes)
            if not exchanger.outdated_lanes(()):
                self.jumps_seen = self._jumps_fetched

    @contextmanager
    def flushing(self, *, may_hold: bool, keeps_constrained: bool = True) -> Iterator[None]:
        """For an exchange outside an update, which the user's code doesn't follow with its constraints.

        So the constrained tensors keep this worker's own values. With ``may_hold``, a jump goes on waiting.
        """
        was_open, moment = self._is_open, self._moments[-1] + 1
        self._is_near_meeting = True
        self.close()
        self._exchanger.check_for_collectives()
        for watch in self._watches:
            watch.judge(moment)
        names = {tensor.ref.name for watch in self._watches for tensor in watch.constrained(or_just_edited=True)}
        self._constrained = self._constrained_now()
        self.to_keep |= names | self._constrained
        frozen = self._model.frozen
        frozen.look(moment)
        written = frozen.wake_written_on_host()
        frozen.wake_changed_by_others(self._ledger.written_after(0))
        self._handle_jumps(moment, written | frozen.wake_written_on_host(thorough=True), thorough=True)
        self._moments.append(moment)
        self._write_jump(now=not may_hold)
        self._ledger.set_checked()
        self._notices.warn_of_undone(math.inf)
        self._copy_what_others_wrote()
        tensors = (self._tensors[name] for name in self.to_keep & self._tensors.keys() if keeps_constrained)
        own = [(tensor, tensor.values.clone()) for tensor in tensors if not tensor.copy.is_held]
        yield
        for tensor, values in own:
            tensor.base.copy_(tensor.values.copy_(values))
        if was_open:
            self.open()

    @property
    def holds_jump(self) -> bool:
        return self._jump is not None

    def outdated(self) -> set[str]:
        """The tensors whose own values lack another worker's jump, but for those that are edited again and again."""
        recurring = {name for name, tensor in self._tensors.items() if tensor.jumps > 1}
        return self._ledger.written_after(self.jumps_seen) - recurring - self._constrained

    def _constrained_now(self) -> set[str]:
        return self._constrained | {tensor.ref.name for watch in self._watches for tensor in watch.constrained()}

    def _copy_what_others_wrote(self) -> None:
        """A frozen parameter's pages stop showing the shared model once this worker has written them, even in vain."""
        self._must_fetch, self._jumps_fetched = False, self._ledger.count
        self._model.frozen.wake_changed_by_others(self._ledger.written_after(0))

    def _handle_jumps(self, moment: int, written: Collection[str] = (), *, thorough: bool = False) -> None:
        """Reads the devices' findings. ``written`` are the frozen ones on the host that just got a local copy."""
        last, names = self._moments[-1], list(written)
        if self._model.frozen.dormant.lookouts:
            found = self._model.frozen.wake_changed_on_devices(self._ledger.written_after(0), thorough=thorough)
            names += found.changed
            last = min(last, found.unchanged_until) if found.changed else last
            self._publish_for_others(found.taken_early)
        for watch in self._watches:
            jumped, calm_until = watch.take_jumps(moment)
            names += [tensor.ref.name for tensor in jumped]
            last = min(last, calm_until) if jumped and not watch.is_on_host else last
        if names:
            self._exchanger.finish()
            names += [tensor.ref.name for watch in self._watches for tensor in watch.newly_edited()]
        self._exchanger.forget_met_jump()
        self._follow_copies()
        tensors = [self._tensors[name] for name in dict.fromkeys(names) if name in self._tensors]
        # The exchange reports a value that isn't finite.
        if tensors := [tensor for tensor in tensors if tensor.fits and tensor.is_finite()]:
            self._hold(tensors, range(min(last + 1, moment), moment + 1), written)
            self._follow_copies()

    def _publish_for_others(self, edits: dict[str, range]) -> None:
        """These are in this worker's weights already, so it must undo the same edit if it comes to make it."""
        arena = self._model.arena
        for name, moments in edits.items():
            with arena.locked(self._team.health.keep_waiting_for_lock):
                self._ledger.begin_write()
                self._ledger.record(name, moments, outline(arena.shared(name)))

    def _hold(self, tensors: list[Tracked], moments: range, written: Collection[str]) -> None:
        earlier = self._jump
        for tensor in find_followers((t for t in tensors if t.jumps < 2), self._tensors.values()):
            tensor.is_follower = True
        for tensor in tensors:
            tensor.count_jump(self._steps)
            if tensor.jumps == 1 and tensor.is_trained and not tensor.stands_out():
                self._constrained.add(tensor.ref.name)
            write = self._ledger.find(tensor.ref.name, moments)
            if tensor.repeats or tensor.is_follower:
                continue
            if tensor.is_overwritten:
                if not self._is_near_meeting and tensor.stands_out():  # Schedule-free's `eval()` is no fault.
                    self._notices.warn_of_optimizers_copy(tensor)
            elif write and (write.number <= self._jumps_fetched or tensor.ref.name in written):
                if tensor.stands_out():  # An edit of a step's size does no harm twice, and may be a constraint.
                    self._notices.note_undone(tensor, self._steps)
                    tensor.undo_change()
            else:
                self._jump = self._jump or Jump(moments, self._steps + LONGEST_HOLD, self._jumps_fetched)
                self._jump.add(tensor)
                if earlier:  # A worker that holds one jump after another would never exchange.
                    earlier.moments, earlier.deadline = range(min(earlier.moments[0], moments[0]), moments.stop), 0
            if self._team.node.count > 1 and tensor.is_optimized:
                self._notices.warn_of_machines(tensor)

    def _write_jump(self, *, now: bool = False) -> None:
        if (jump := self._jump) is None:
            return
        # A worker that is further behind wouldn't be here before the deadline.
        first, reach = jump.moments[0], LONGEST_HOLD * max(len(jump.moments), MOMENTS_PER_BATCH)
        if now or self._steps >= jump.deadline or not self._ledger.is_anyone_within(range(first - reach, first)):
            should_retry = self._team.health.keep_waiting_for_lock if now else lambda seconds: seconds < _LOCK_PATIENCE
            with self._model.arena.locked(should_retry) as locked:
                if not locked:
                    return
                has_seen_all = self.jumps_seen == self._ledger.count
                if jump.write(self._model.arena, self._ledger) and has_seen_all:
                    self.jumps_seen = self._ledger.count
            self._jump, self._must_fetch = None, True

    def _forget_copies(self) -> None:
        self._tensors, self._watches, self._plan, self._jump = {}, [], [], None

    def _follow_copies(self) -> None:
        """Makes new watches if the local copies have changed, or the way to watch one. The findings must be read."""
        model, known, self._layouts = self._model, self._tensors, self._exchanger.layouts
        self._tensors = {
            ref.name: known[ref.name]
            if ref.name in known and known[ref.name].copy is copy
            else Tracked(ref, model.arena.specs[ref.name], copy, index)
            for ref, copy, index in self._exchanger.editable()
        }
        tensors = sorted((t for t in self._tensors.values() if t.is_watched), key=_device)
        plan = [(tensor, tensor.is_measured) for tensor in tensors]
        if plan != self._plan:
            self._constrained = self._constrained_now()
            groups = groupby(tensors, _device)
            self._plan, self._watches = plan, [Watch([*own], model.arena, self._moments[-1]) for _, own in groups]


def _device(tensor: Tracked) -> str:
    return str((tensor.values if tensor.is_table else tensor.base).device)
