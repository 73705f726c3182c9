"""A worker's exchanges of all the tensors that it has to itself."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import torch
from torch.optim import Optimizer

from lightning_hogwild.sharing.arena import Arena
from lightning_hogwild.sharing.control import Field
from lightning_hogwild.sharing.health import NAN_REMEDY
from lightning_hogwild.sharing.inventory import Place
from lightning_hogwild.sharing.merge import NotFiniteError, Rule
from lightning_hogwild.sharing.options import Options
from lightning_hogwild.sharing.rows import RowCopy, Stamps, changes_rows_alone
from lightning_hogwild.sharing.tally import Tally
from lightning_hogwild.sharing.team import Team
from lightning_hogwild.sharing.ties import BufferCopy, Copy, LocalCopy, OverlappedCopy
from lightning_hogwild.sharing.transfer import transfer_for

C = TypeVar("C", bound=Copy)


class Exchanger:
    """Holds the local copies and buffers. No method but :meth:`tie` waits for another worker."""

    def __init__(self, team: Team, options: Options, device: torch.device, tally: Tally) -> None:
        self._team, self._tally = team, tally
        self.period = options.period(team.node.size)
        self._rule = Rule(options.merge, team.node.size, self.period)
        self._transfer = transfer_for(device)
        self.copies: dict[str, Copy] = {}
        self.stamps: Arena | None = None
        self.steps = 0
        """The optimizer steps that this worker has taken."""
        self._arena: Arena | None = None
        self._overlapped: list[OverlappedCopy] = []
        self._in_flight: int | None = None  # The steps in a snapshot that is on its way to the host.
        self._steps_merged = self._others_steps_seen = 0

    def tie(self, places: Mapping[str, Place], owners: Mapping[int, Optimizer], arena: Arena) -> None:
        """Makes copies of these tensors, keeping those that still hold. All workers call it."""
        node = self._team.node
        kinds = {name: self._kind(place, owners.get(id(place.tensor))) for name, place in places.items()}
        forms = {name: Stamps.form(arena.forms[name]) for name, kind in kinds.items() if kind is RowCopy}
        known = dict(self.copies) if arena is self._arena else {}
        if forms != (self.stamps.forms if self.stamps else {}):
            self.stamps, known = Arena(forms, node.rank, node.gather) if forms else None, {}
        copies: dict[str, Copy] = {}
        # Parameters go first, so that a bad update stops the exchange before its statistics enter a buffer.
        for name, place in sorted(places.items(), key=lambda item: not item[1].is_parameter):
            copy, kind = known.get(name), kinds[name]
            if copy is None or (type(copy), id(copy.tensor), id(copy.place.store)) != _identity(kind, place):
                copy = self._make(kind, place, arena)
            copy.caution.optimized = id(place.tensor) in owners
            copies[name] = copy
        for name, copy in self.copies.items():
            if copies.get(name) is not copy:
                copy.release()
        self.copies, self._arena = copies, arena
        self._overlapped = [copy for copy in copies.values() if isinstance(copy, OverlappedCopy)]
        self._tally.has_local_copies = any(kind is not BufferCopy for kind in kinds.values())

    @property
    def in_flight(self) -> bool:
        return self._in_flight is not None

    def start(self) -> bool:
        """Exchanges, and says whether that is done. If not, :meth:`finish` must follow the next batch."""
        if not self._overlapped:
            self._exchange(self.copies.values(), self.steps)
            return True
        for copy in self._overlapped:
            copy.find()
            copy.take_snapshot()
        self._transfer.after_compute()
        for copy in self._overlapped:
            copy.download_snapshot()
        self._in_flight = self.steps
        return False

    def finish(self) -> None:
        """Merges the snapshots, while the device is still busy with the batch that has just been queued."""
        if self._in_flight is None:
            return
        steps, self._in_flight = self._in_flight, None
        self._transfer.wait()
        self._begin(steps)
        self._merge_each(self._overlapped, OverlappedCopy.merge_snapshot)
        self._transfer.before_compute()
        for copy in self._overlapped:
            copy.correct()
        self._merge([copy for copy in self.copies.values() if not isinstance(copy, OverlappedCopy)])
        self._team.control.set(Field.MERGED, steps)

    def flush(self) -> None:
        """Brings every change so far to the shared model, and takes the others'."""
        self.finish()
        for copy in self.copies.values():
            if isinstance(copy, RowCopy):
                copy.check_all_rows()
        self._exchange(self.copies.values(), self.steps)

    def pull(self) -> None:
        """Takes the shared model's values into the copies."""
        self._in_flight = None
        for copy in self._download(self.copies.values()):
            copy.pull()
        self._transfer.before_compute()
        self._count_others_steps()

    def release(self) -> None:
        self._transfer.wait()
        for copy in self.copies.values():
            copy.release()
        self.copies, self._overlapped, self.stamps, self._arena = {}, [], None, None

    def _kind(self, place: Place, owner: Optimizer | None) -> type[Copy]:
        if not place.is_trainable:
            return BufferCopy
        if changes_rows_alone(place, owner):
            return RowCopy
        # With a period of 1 the next step needs the result. In half precision a correction would round too much.
        overlaps = self._transfer.overlaps and self.period > 1 and not place.tensor.is_cpu
        return OverlappedCopy if overlaps and place.tensor.dtype.itemsize >= 4 else LocalCopy

    def _make(self, kind: type[Copy], place: Place, arena: Arena) -> Copy:
        if issubclass(kind, LocalCopy):
            return kind(place, arena, self._transfer, self._rule)
        if kind is RowCopy and self.stamps:
            node = self._team.node
            stamps = Stamps(self.stamps.shared(place.name), node.rank, node.size + 1)  # The last is the nodes' link.
            return RowCopy(place, arena, self._transfer, self._rule, stamps)
        return BufferCopy(place, arena, self._transfer)

    def _exchange(self, copies: Iterable[Copy], steps: int) -> None:
        self._begin(steps)
        self._merge(copies)
        self._team.control.set(Field.MERGED, steps)

    def _begin(self, steps: int) -> None:
        own, others, tally = steps - self._steps_merged, self._count_others_steps(), self._tally
        self._rule.begin(own, others)
        self._steps_merged = steps
        tally.updates += own
        tally.missed += others * (own if tally.has_local_copies else min(own, 1))

    def _merge(self, copies: Iterable[Copy]) -> None:
        if copies:
            self._merge_each(self._download(copies), lambda copy: copy.merge())
            self._transfer.before_compute()

    def _merge_each(self, copies: Iterable[C], merge: Callable[[C], None]) -> None:
        for copy in copies:
            try:
                merge(copy)
            except NotFiniteError:
                raise FloatingPointError(
                    f"Rank {self._team.rank}'s update made the parameter '{copy.place.name}' NaN or infinite. "
                    f"Those values were kept out of the shared model. {NAN_REMEDY}"
                ) from None

    def _download(self, copies: Iterable[Copy]) -> list[Copy]:
        """The copies that can be exchanged, ready on the host. A resized buffer stays private until they meet."""
        ready = [copy for copy in copies if copy.find()]
        self._transfer.after_compute()
        for copy in ready:
            copy.download()
        self._transfer.wait()
        return ready

    def _count_others_steps(self) -> int:
        """The steps that the other workers have merged since the last count."""
        merged = self._team.control.column(Field.MERGED)
        before, self._others_steps_seen = self._others_steps_seen, sum(merged) - merged[self._team.rank]
        return self._others_steps_seen - before


def _identity(kind: type[Copy], place: Place) -> tuple[type[Copy], int, int]:
    return kind, id(place.tensor), id(place.store)
