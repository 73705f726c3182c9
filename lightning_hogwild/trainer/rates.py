"""Gives a worker the rates that hooks have set in batches which it passed, and so never ran the hooks for."""

from typing import Any, NamedTuple

from lightning_hogwild.core import Team

Values = dict[tuple[int, str], Any]  # By the number of a parameter group among all optimizers', and its key.
Notice = tuple[int, Values]  # A batch, counted from 1 over all epochs, and what hooks have set up to it.

_KEYS = ("lr", "momentum", "betas", "weight_decay")


class Rates(NamedTuple):
    set_at: int  # The last batch in which a hook changed one, or 0.
    values: Values


class HookRates:
    """A worker whose hooks change a rate posts it for the others. Schedulers need none of this: every worker steps its
    own for every batch."""

    def __init__(self, strategy: Any, team: Team) -> None:
        self._strategy, self._team, self._control = strategy, team, team.control
        self._known = Rates(0, {})
        self._hooks_keys: set[tuple[int, str]] = set()
        self._own_change = 0  # The last batch in which this worker's own hooks made one.
        self.has_passed = False  # Whether it has missed any hooks since the last meeting point.

    @property
    def state(self) -> Rates:
        groups = enumerate(self._groups())
        return Rates(self._known.set_at, {(n, key): group[key] for n, group in groups for key in _KEYS if key in group})

    @state.setter
    def state(self, rates: Rates) -> None:
        groups = self._groups()
        for (number, key), value in rates.values.items():
            if number < len(groups):
                groups[number][key] = value
        self._known = self.state._replace(set_at=rates.set_at)

    @property
    def latest(self) -> Notice:
        return self._control.read_post() if self._control.posted else (0, {})

    def resume(self, set_at: int, latest: Notice) -> None:
        self._known = Rates(set_at, {})
        self._control.post(latest[0], latest[1])
        self.has_passed = True

    def accept(self) -> None:
        """For changes that every worker makes, such as a scheduler's."""
        self._known = self.state

    def notice(self, batch: int) -> None:
        """Call it when hooks have run in this batch. A rate that is a tensor stays each worker's own."""
        now, known = self.state.values, self._known.values
        changed = [key for key, value in now.items() if value is not known.get(key, value) and _is_plain(value)]
        if changed := [key for key in changed if not _is_plain(known[key]) or now[key] != known[key]]:
            self._hooks_keys.update(changed)
            self._known, self._own_change = Rates(batch, now), batch
            self._control.post(batch, {key: now[key] for key in self._hooks_keys if _is_plain(now.get(key))})

    def follow(self, batches: int) -> None:
        """Takes the latest rates, if they were set within so many batches and later than this worker's."""
        if self.has_passed and self._known.set_at < self._control.posted <= batches:
            batch, values = self.latest
            if batch <= batches:
                self._hooks_keys.update(values)
                self.state = Rates(batch, values)

    def agree(self) -> None:
        """At a meeting point, those that have passed batches take the rates of the worker that made the last change."""
        answers = self._team.gather((self._known.set_at, self._own_change, self.state.values))
        set_at, _, values = max(answers, key=lambda answer: answer[:2])
        takes = self.has_passed and set_at
        self.state = Rates(set_at, {key: value for key, value in values.items() if takes and _is_plain(value)})
        self.has_passed = False

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._strategy.optimizers for group in optimizer.param_groups]


def _is_plain(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, tuple | list) and all(map(_is_plain, value)))
