"""How much of each worker's work is in the shared model. It lies in shared memory, and so outlives the worker."""

from typing import NamedTuple

from lightning_hogwild.core.workers.control import ControlBlock, Field


class Marks(NamedTuple):
    """A point in one worker's work. A later one compares as greater."""

    own: int = 0  # The batches of its own shard.
    pooled: int = 0  # One above the last ticket whose job it has trained.
    batches: int = 0  # Of both kinds, in this run.
    has_ended: int = 0  # 1 if its shard has no more.
    first_batch: int = 0  # Checksums of its shard's first batch, and of all its batches so far.
    all_batches: int = 0


class Entry(NamedTuple):
    marks: Marks
    open_tickets: list[int]  # Those that the worker has drawn, and whose jobs the marks don't cover.


class Journal:
    def __init__(self, control: ControlBlock) -> None:
        self._control = control
        self.marks = Marks()  # At the last update, which may still be in a local copy.

    def begin(self, marks: Marks) -> None:
        """Starts anew, at a meeting point."""
        self.marks = marks
        self.expect(marks)
        self.publish(marks)

    def expect(self, marks: Marks) -> None:
        """Call it before the batches of an optimizer step, with the marks at their end."""
        self._control.set_many(Field.EXPECTED, marks)

    def publish(self, marks: Marks) -> None:
        """Call it when all updates up to ``marks`` are in the shared model."""
        self._control.set_many(Field.MARKS, marks)

    def claim(self, ticket: int) -> None:
        self._control.add_ticket(ticket)

    def entry(self, rank: int, *, with_begun: bool = False) -> Entry:
        """Of a worker on another node, the marks may be out of date, and the tickets are unknown.

        ``with_begun`` counts all work that may be in the shared model, and not only what surely is.
        """
        marks = self._read(Field.MARKS, rank)
        if with_begun:
            marks = max(marks, self._read(Field.EXPECTED, rank))
        return Entry(marks, [ticket for ticket in self._control.tickets(rank) if ticket >= marks.pooled])

    def batches_at_risk(self, rank: int) -> int:
        """Those that the worker has begun, and whose updates may be missing from the shared model."""
        return max(self._read(Field.EXPECTED, rank).batches - self._read(Field.MARKS, rank).batches, 0)

    def set_position(self, position: int) -> None:
        self._control.set(Field.POSITION, position)

    def positions(self) -> list[int]:
        return self._control.column(Field.POSITION)

    def others_steps(self) -> int:
        """The optimizer steps that the other workers have brought to the shared model."""
        merged = self._control.column(Field.MERGED)
        return sum(merged) - merged[self._control.rank]

    def _read(self, field: Field, rank: int) -> Marks:
        return Marks(*self._control.get_many(field, len(Marks._fields), rank))
