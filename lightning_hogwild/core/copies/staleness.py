"""Limits how far out of date local copies get, and warns when that costs accuracy."""

import warnings

from lightning_hogwild.core.workers.team import Team

_MOST_STEPS_LATE = 4
_LATE_BEFORE_WARNING = 3  # Exchanges in a row. One alone may be a hiccup, such as the loading of a kernel.
_MOST_STEPS_MISSING = 6  # Workers times period. docs/performance.md#accuracy-beside-ddp has the measurements.


class Staleness:
    def __init__(self, team: Team, period: int) -> None:
        self._team, self._period = team, period
        self._has_warned = False
        self._late_in_a_row = self._overdue_before = 0
        self.overdue = 0  # The steps after which an exchange was due, but the last one was still running.

    def warn_of_long_period(self) -> None:
        workers, period = self._team.size, self._period
        if not (self._has_warned or self._team.rank) and period > 1 and workers * period > _MOST_STEPS_MISSING:
            self._has_warned = True
            warnings.warn(
                f"With {workers} workers and `sync_every={period}`, {workers * period} steps can be missing from a "
                "local copy. That costs several points of accuracy, most of all in fine-tuning. Pass "
                f"`sync_every={max(1, _MOST_STEPS_MISSING // workers)}`, or leave it out.",
                stacklevel=1,
            )

    @staticmethod
    def is_too_old(steps: int) -> bool:
        """Whether a worker must wait for an exchange that began this many steps ago, if the next is due."""
        return steps >= _MOST_STEPS_LATE

    def count_exchange(self, steps: int) -> None:
        """``steps`` have passed since the last one began."""
        was_late, self._overdue_before = self.overdue > self._overdue_before, self.overdue
        if self._late_in_a_row == _LATE_BEFORE_WARNING:
            return
        self._late_in_a_row = self._late_in_a_row + 1 if was_late else 0
        if self._late_in_a_row == _LATE_BEFORE_WARNING:
            warnings.warn(
                f"Rank {self._team.rank}'s exchanges take longer than its steps, so it exchanges only every {steps} "
                f"steps, which costs accuracy. After {max(_MOST_STEPS_LATE, self._period)} steps it stops and waits. "
                "Pass `overlap=False` to wait for each exchange, or use a larger batch and a rate to match.",
                stacklevel=1,
            )
