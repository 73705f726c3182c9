"""One contender's run, put together from its workers' records."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from lightning_hogwild.compare.plan import Contender
from lightning_hogwild.compare.recording import Record

_UNEQUAL = 1.15  # The slowest worker's time for its shard, as a multiple of the fastest one's.


class Point(NamedTuple):
    seconds: float
    samples: int
    value: float


@dataclass
class Result:
    contender: Contender
    records: list[Record] = field(default_factory=list)
    failure: str | None = None

    @property
    def curve(self) -> list[Point]:
        """A value is the mean of the workers', which differ unless the module logs with ``sync_dist=True``."""
        evaluations = list(zip(*(record.readings for record in self.records), strict=True))
        times = accumulate(max(reading.seconds_since_last for reading in readings) for readings in evaluations)
        return [
            Point(seconds, sum(one.samples for one in readings), _mean([one.value for one in readings]))
            for seconds, readings in zip(times, evaluations, strict=True)
        ]

    @property
    def speed(self) -> float:
        """Samples a second."""
        return sum(record.timed_samples for record in self.records) / (self.curve[-1].seconds or math.nan)

    @property
    def peak_memory(self) -> int:
        return max(record.peak_memory for record in self.records)

    @property
    def has_unequal_workers(self) -> bool:
        busy = [
            sum(reading.seconds_since_last for reading in record.readings) - record.waiting for record in self.records
        ]
        return max(busy) > _UNEQUAL * min(busy)


def _mean(values: list[float | None]) -> float:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else math.nan


def time_to(target: float, curve: Sequence[tuple[float, float]]) -> float | None:
    """When the line through the evaluations first rises to the target, or None if it never does."""
    if curve[0][1] >= target:
        return curve[0][0]
    for (start, before), (end, after) in pairwise(curve):
        if after >= target:
            return start + (end - start) * (target - before) / (after - before)
    return None
