"""A worker's exchanges of all the tensors that it has to itself."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hogwild.sharing.arena import ALIGNMENT, Arena
from lightning_hogwild.sharing.blocks import BLOCK, NotFiniteError, Scratch
from lightning_hogwild.sharing.control import Field
from lightning_hogwild.sharing.health import NAN_REMEDY
from lightning_hogwild.sharing.inventory import Place
from lightning_hogwild.sharing.options import Options
from lightning_hogwild.sharing.rows import Notices, RowCopy, changes_rows_alone
from lightning_hogwild.sharing.rules import Rule, Stepping, steppings
from lightning_hogwild.sharing.tally import Tally
from lightning_hogwild.sharing.team import Team
from lightning_hogwild.sharing.ties import BufferCopy, Copy, LocalCopy, OverlappedCopy
from lightning_hogwild.sharing.transfer import transfer_for

C = TypeVar("C", bound=Copy)


class Exchanger:
    """Holds the local copies and buffers. No method but :meth:`tie` waits for another worker."""

    def __init__(self, team: Team, options: Options, device: torch.device, tally: Tally) -> None:
        self._team, self._tally = team, tally
        self.period = options.period(team.size)
        self._rule = Rule(options.merge, team.node.size, self.period)
        self._scratch = Scratch()
        self._transfer = transfer_for(device)
        self._copies: list[Copy] = []
        self.notices: Arena | None = None
        self.steps = 0
        """The optimizer steps that this worker has taken."""
        self._arena: Arena | None = None
        self._overlapped: list[OverlappedCopy] = []
        self._in_flight: int | None = None  # The steps in a snapshot that is on its way to the host.
        self._steps_merged = self._others_steps_seen = 0
        self._merging = False

    def tie(self, places: Mapping[str, Place], owners: Mapping[int, Optimizer], arena: Arena) -> None:
        """Makes copies of these tensors, keeping those that still hold. All workers call it."""
        node = self._team.node
        kinds = {name: self._kind(place, owners.get(id(place.tensor))) for name, place in places.items()}
        forms = {name: Notices.form(arena.forms[name], node.size) for name in kinds if kinds[name] is RowCopy}
        known = {_identity(type(c), c.places, c.tensors): c for c in self._copies} if arena is self._arena else {}
        if forms != (self.notices.forms if self.notices else {}):
            self.notices, known = Arena(forms, node.rank, node.gather) if forms else None, {}
        copies, stepping = [], steppings(set(owners.values()))
        for run in _runs(places, kinds, stepping, arena):
            kind, tensors = kinds[run[0].name], [place.tensor for place in run]
            copy = known.get(_identity(kind, run, tensors)) or self._make(kind, run, arena)
            copy.follow(stepping.get(id(tensors[0])))
            copies.append(copy)
        for copy in set(self._copies) - set(copies):
            copy.release()
        # Parameters go first, so that a bad update stops the exchange before its statistics enter a buffer.
        self._copies, self._arena = sorted(copies, key=lambda copy: isinstance(copy, BufferCopy)), arena
        self._overlapped = [copy for copy in copies if isinstance(copy, OverlappedCopy)]
        self._tally.has_local_copies = any(kind is not BufferCopy for kind in kinds.values())

    @property
    def in_flight(self) -> bool:
        return self._in_flight is not None

    def start(self) -> bool:
        """Exchanges, and says whether that is done. If not, :meth:`finish` must follow the next batch."""
        if not self._overlapped:
            self._exchange([copy for copy in self._copies if copy.is_due()], final=False)
            return True
        for copy in self._overlapped:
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
        self._begin(steps, final=False)
        self._merge_each(self._overlapped, OverlappedCopy.merge_snapshot)
        self._transfer.before_compute()
        for copy in self._overlapped:
            copy.correct()
        self._merge([copy for copy in self._copies if not isinstance(copy, OverlappedCopy) and copy.is_due()])
        self._team.control.set(Field.MERGED, steps)

    def flush(self) -> None:
        """Brings every change so far to the shared model, and takes the others'."""
        if self._merging:  # An error broke off the last exchange, and left work values in the copies.
            return
        self.finish()
        for copy in self._copies:
            if isinstance(copy, RowCopy):
                copy.check_all_rows()
        self._exchange(self._copies, final=True)

    def pull(self) -> None:
        """Takes the shared model's values into the copies."""
        self._in_flight = None
        self._download(self._copies)
        for copy in self._copies:
            copy.pull()
        self._transfer.before_compute()
        self._count_others_steps()

    def release(self) -> None:
        if self._merging:
            self.pull()
        self._transfer.wait()
        for copy in self._copies:
            copy.release()
        self._copies, self._overlapped, self.notices, self._arena = [], [], None, None

    def _kind(self, place: Place, owner: Optimizer | None) -> type[Copy]:
        if not place.is_trainable:
            return BufferCopy
        if changes_rows_alone(place, owner):
            return RowCopy
        # With a period of 1 the next step needs the result. In half precision a correction would round too much.
        tensor = place.tensor
        overlaps = self._transfer.overlaps and self.period > 1 and not tensor.is_cpu and tensor.dtype.itemsize >= 4
        return OverlappedCopy if overlaps and tensor.requires_grad else LocalCopy

    def _make(self, kind: type[Copy], run: list[Place], arena: Arena) -> Copy:
        if issubclass(kind, LocalCopy):
            return kind(run, arena, self._transfer, self._rule, self._scratch)
        if kind is RowCopy and self.notices:
            notices = Notices(self.notices.shared(run[0].name), self._team.node.rank)
            return RowCopy(run[0], arena, self._transfer, self._rule, self._scratch, notices)
        return BufferCopy(run, arena, self._transfer)

    def _exchange(self, copies: list[Copy], *, final: bool) -> None:
        self._begin(self.steps, final=final)
        self._merge(copies)
        self._team.control.set(Field.MERGED, self.steps)

    def _begin(self, steps: int, *, final: bool) -> None:
        own, others, tally = steps - self._steps_merged, self._count_others_steps(), self._tally
        self._rule.begin(own, others, final=final)
        self._steps_merged = steps
        tally.updates += own
        tally.missed += others * (own if tally.has_local_copies else min(own, 1))

    def _merge(self, copies: list[Copy]) -> None:
        if copies:
            self._download(copies)
            self._merge_each(copies, lambda copy: copy.merge())
            self._transfer.before_compute()

    def _merge_each(self, copies: Iterable[C], merge: Callable[[C], None]) -> None:
        self._merging = True
        for copy in copies:
            try:
                with np.errstate(all="ignore"):
                    merge(copy)
            except NotFiniteError:
                raise FloatingPointError(
                    f"Rank {self._team.rank}'s update made the parameter '{copy.name_of_spoilt()}' NaN or infinite. "
                    f"Those values were kept out of the shared model. {NAN_REMEDY}"
                ) from None
        self._merging = False

    def _download(self, copies: Iterable[Copy]) -> None:
        self._transfer.after_compute()
        for copy in copies:
            copy.download()
        self._transfer.wait()

    def _count_others_steps(self) -> int:
        """The steps that the other workers have merged since the last count."""
        merged = self._team.control.column(Field.MERGED)
        before, self._others_steps_seen = self._others_steps_seen, sum(merged) - merged[self._team.rank]
        return self._others_steps_seen - before


def _runs(
    places: Mapping[str, Place], kinds: Mapping[str, type[Copy]], stepping: Mapping[int, Stepping], arena: Arena
) -> Iterator[list[Place]]:
    """Bundles small tensors that are alike and neighbours in the arena. One by one, Python would take all the time."""
    run: list[Place] = []
    likeness, end = None, 0
    for name in filter(places.__contains__, arena.names_in_order):
        place, form, kind = places[name], arena.forms[name], kinds[name]
        if form.numel == 0:
            continue
        in_rows = len(form.shape) < 2 or form.stride[0] == form.width
        small = kind is not RowCopy and form.numel < BLOCK and (in_rows or kind is BufferCopy)
        tensor = place.tensor
        rows = None if kind is BufferCopy else (form.width, stepping.get(id(tensor)), tensor.requires_grad)
        alike = (kind, form.dtype, tensor.device, rows) if small else None
        # A gap of less than the alignment holds no other tensor. Buffers may span it, but a matrix of rows can't.
        gap = (arena.start(name) - end) * form.dtype.itemsize
        if run and (alike is None or alike != likeness or gap > (ALIGNMENT - 1 if kind is BufferCopy else 0)):
            yield run
            run = []
        run.append(place)
        likeness, end = alike, arena.start(name) + form.numel
    if run:
        yield run


def _identity(kind: type[Copy], places: Sequence[Place], tensors: Sequence[Tensor]) -> tuple[object, ...]:
    return kind, *((place.name, id(place.store), id(tensor)) for place, tensor in zip(places, tensors, strict=True))
