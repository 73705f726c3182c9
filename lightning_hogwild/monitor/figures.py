"""What is known about one worker."""

from dataclasses import astuple, dataclass

ACTIVITIES = ("computing", "loading", "exchanging", "waiting")


@dataclass
class Figures:
    """Totals over an epoch or a run. The activities are in seconds."""

    batches: int = 0
    samples: int = 0
    computing: float = 0.0
    loading: float = 0.0
    exchanging: float = 0.0
    waiting: float = 0.0
    updates: int = 0
    missed: int = 0

    def __add__(self, other: "Figures") -> "Figures":
        return Figures(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))

    @property
    def working(self) -> float:
        return self.computing + self.loading + self.exchanging

    @property
    def seconds(self) -> float:
        return self.working + self.waiting


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def summarise(workers: list[Figures], *, staleness: bool) -> list[dict[str, float]]:
    """For each worker, what the table and the loggers show."""
    samples = sum(worker.samples for worker in workers)
    return [
        {
            "samples_per_second": ratio(worker.samples, worker.seconds),
            "share": ratio(worker.samples, samples),
            **{activity: ratio(getattr(worker, activity), worker.seconds) for activity in ACTIVITIES},
            **({"staleness": ratio(worker.missed, worker.updates)} if staleness else {}),
        }
        for worker in workers
    ]
