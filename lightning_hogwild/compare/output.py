"""What the command shows and writes: progress, the table, the curves as CSV and as a picture."""

import csv
import importlib.util
import math
import sys
import textwrap
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from lightning_hogwild.compare.plan import Request
from lightning_hogwild.compare.results import Result
from lightning_hogwild.compare.verdict import Verdict

_WIDTH, _LONGEST_CAUSE = 100, 300
_SECONDS_BETWEEN_LINES = 15.0  # Where the output isn't a terminal.


class Progress:
    """One line on standard error, with the time left if every run takes as long as the mean one so far."""

    def __init__(self) -> None:
        self._started, self._shown_at = time.monotonic(), -math.inf
        self._name, self._done, self._runs, self._share = "", 0, 1, 0.0

    def begin(self, name: str, done: int, runs: int) -> None:
        self._name, self._done, self._runs, self._share, self._shown_at = name, done, runs, 0.0, -math.inf
        self.show(None)

    def show(self, share: float | None) -> None:
        self._share, now, is_terminal = max(self._share, share or 0.0), time.monotonic(), sys.stderr.isatty()
        if now - self._shown_at < (0.5 if is_terminal else _SECONDS_BETWEEN_LINES):
            return
        line, self._shown_at = f"Run {self._done + 1} of {self._runs}: {self._name}, {self._share:.0%}", now
        if done := self._done + self._share:
            line += f". About {timedelta(seconds=round((now - self._started) * (self._runs / done - 1)))} left"
        print(f"\r{line}\033[K" if is_terminal else line, end="" if is_terminal else "\n", file=sys.stderr, flush=True)

    def end(self) -> None:
        print("\r\033[K" if sys.stderr.isatty() else "", end="", file=sys.stderr, flush=True)


def one_line(text: str) -> str:
    """A user's text, without what would move the cursor or break a table."""
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def report(request: Request, results: Sequence[Result], verdict: Verdict) -> str:
    monitor, target = one_line(request.monitor), verdict.target
    header = ["", "samples/s", "peak MB", monitor, "seconds" if target is None else f"seconds to {target:.4g}"]
    rows = [header, *(_row(result, verdict) for result in results)]
    columns = [0, 3] if request.simulate else range(len(header))
    widths = [max(len(row[column]) for row in rows if len(row) == len(header) or not column) for column in range(5)]
    lines = []
    for row in rows:
        cells = row[1:] if len(row) < len(header) else [row[column].rjust(widths[column]) for column in columns[1:]]
        lines.append("  ".join([row[0].ljust(widths[0]), *cells]))
    notes = [
        textwrap.fill(one_line(note), _WIDTH, initial_indent="- ", subsequent_indent="  ") for note in verdict.notes()
    ]
    return "\n".join([*lines, *([""] if notes else []), *notes])


def advice(verdict: Verdict) -> str:
    reason, *code = verdict.recommendation()
    return "\n".join([textwrap.fill(reason, _WIDTH), *([""] if code else []), *(f"    {line}" for line in code)])


def write_curves(folder: Path, request: Request, results: Sequence[Result], verdict: Verdict) -> list[Path]:
    """Returns the files. Under ``--simulate`` they have no times."""
    finished, paths = [result for result in results if result.failure is None], [folder / "curves.csv"]
    with paths[0].open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(
            file, ["run", "samples", *["seconds"] * (not request.simulate), "value"], extrasaction="ignore"
        )
        writer.writeheader()
        writer.writerows({"run": one.contender.name, **point._asdict()} for one in finished for point in one.curve)
    if finished and importlib.util.find_spec("matplotlib"):
        paths.append(folder / "curves.png")
        _draw(paths[1], request, finished, verdict.target)
    return paths


def _row(result: Result, verdict: Verdict) -> list[str]:
    if result.failure is not None:
        return [result.contender.name, textwrap.shorten(one_line(result.failure), _LONGEST_CAUSE)]
    seconds = verdict.seconds_to_target(result)
    figures = f"{result.speed:,.0f}", f"{result.peak_memory / 1e6:,.0f}", f"{result.curve[-1].value:.4g}"
    return [result.contender.name, *figures, "never" if seconds is None else f"{seconds:,.2f}"]


def _draw(path: Path, request: Request, results: Sequence[Result], target: float | None) -> None:
    from matplotlib.figure import Figure

    axes = ["samples"] if request.simulate else ["seconds", "samples"]
    figure = Figure(figsize=(5.5 * len(axes), 4), layout="constrained")
    for panel, axis in zip(figure.subplots(1, len(axes), squeeze=False, sharey=True)[0], axes, strict=True):
        for result in results:
            points = result.curve[1:]  # The untrained model's value would flatten the rest.
            panel.plot([getattr(p, axis) for p in points], [p.value for p in points], ".-", label=result.contender.name)
        if target is not None:
            panel.axhline(target, color="grey", linestyle=":", linewidth=1)
        panel.set_xlabel(f"{axis} of training")
    figure.axes[0].set_ylabel(one_line(request.monitor), parse_math=False)
    figure.axes[0].legend()
    figure.savefig(path, dpi=130)
