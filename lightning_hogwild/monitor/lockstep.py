"""Finds the waiting in DDP's steps, by comparing when the ranks arrived where they meet."""

from lightning_hogwild.monitor.figures import Figures
from lightning_hogwild.monitor.stopwatch import Lap, Reading


def separate_waiting(readings: list[Reading]) -> list[Figures]:
    """Each rank's figures, with its waiting taken out of the activities in which it hid.

    Ranks meet in up to three places in a step, and the last to arrive waits for nobody:

    - between batches, in Lightning's SIGTERM broadcast, which looks like loading;
    - before the forward pass, in the broadcast of buffers, which looks like computing;
    - after the backward pass, in the all-reduce, which looks like exchanging.
    """
    counts = {(reading.timed, len(reading.laps)) for reading in readings}
    if len(counts) > 1 or not readings[0].laps:  # Then the laps don't belong to the same steps.
        return [reading.figures for reading in readings]
    hidden = [Figures() for _ in readings]
    for laps in zip(*(reading.laps for reading in readings), strict=True):
        _add_waits(hidden, laps)
    scale = readings[0].timed / len(readings[0].laps)
    return [_move(reading.figures, waits, scale) for reading, waits in zip(readings, hidden, strict=True)]


def _add_waits(hidden: list[Figures], laps: tuple[Lap, ...]) -> None:
    last_end = max(lap.previous_end for lap in laps)
    last_start = max(lap.start for lap in laps)
    all_reduce = min(lap.reducing for lap in laps)
    for waits, lap in zip(hidden, laps, strict=True):
        waits.loading += min(last_end - lap.previous_end, lap.gap)
        waits.exchanging += lap.reducing - all_reduce
        if lap.awaits_buffers:
            waits.computing += min(last_start - lap.start, lap.computing)


def _move(figures: Figures, hidden: Figures, scale: float) -> Figures:
    computing = min(scale * hidden.computing, figures.computing)
    loading = min(scale * hidden.loading, figures.loading)
    exchanging = min(scale * hidden.exchanging, figures.exchanging)
    waiting = computing + loading + exchanging
    return figures + Figures(computing=-computing, loading=-loading, exchanging=-exchanging, waiting=waiting)
