"""Gives a worker the rates that hooks have set in batches which it passed, and so never ran the hooks for."""

from numbers import Real
from typing import Any, NamedTuple

from lightning_hogwild.core import Team

Values = dict[tuple[int, str], Any]  # By the number of a parameter group among all optimizers', and its key.
Notice = tuple[int, Values]  # A batch, counted from 1 over all epochs, and what hooks have set up to it.

_KEYS = ("lr", "momentum", "betas", "weight_decay")


class Rates(NamedTuple):
    set_at: int  # The last batch in which a hook changed one, or 0.
    groups: list[list[Any]]  # Each parameter group's values for the keys, or None.

    def plain(self) -> Values:
        """A rate that is a tensor stays each worker's own."""
        items = ((n, key, value) for n, row in enumerate(self.groups) for key, value in zip(_KEYS, row, strict=True))
        return {(n, key): plain for n, key, value in items if (plain := _plain(value)) is not None}


class HookRates:
    """A worker whose hooks change a rate posts it for the others. Schedulers need none of this: every worker steps its
    own for every batch."""

    def __init__(self, strategy: Any, team: Team) -> None:
        self._strategy, self._team, self._control = strategy, team, team.control
        self._known = Rates(0, [])
        self._hooks_keys: set[tuple[int, str]] = set()
        self._own_change = 0  # The last batch in which this worker's own hooks made one.
        self.has_passed = False  # Whether it has missed any hooks since the last meeting point, as in a resumed run.

    @property
    def state(self) -> Rates:
        return Rates(self._known.set_at, self._read())

    @state.setter
    def state(self, rates: Rates) -> None:
        for group, row in zip(self._groups(), rates.groups, strict=False):
            group.update({key: value for key, value in zip(_KEYS, row, strict=True) if value is not None})
        self._known = Rates(rates.set_at, self._read())

    @property
    def latest(self) -> Notice:
        return self._control.read_post()

    def resume(self, set_at: int, latest: Notice) -> None:
        self._known, self.has_passed = Rates(set_at, []), True
        self._control.post(*latest)

    def accept(self) -> None:
        """For changes that every worker makes, such as a scheduler's."""
        self._known = self.state

    def post_changes(self, batch: int) -> None:
        """Call it when hooks have run in this batch."""
        if (groups := self._read()) == self._known.groups:
            return
        known, now = self._known.plain(), Rates(batch, groups).plain()
        if changed := [key for key, value in now.items() if value != known.get(key, value)]:
            self._hooks_keys.update(changed)
            self._own_change = batch
            self._control.post(batch, {key: value for key, value in now.items() if key in self._hooks_keys})
        self._known = Rates(batch if changed else self._known.set_at, groups)

    def follow(self, batches: int) -> None:
        """Takes the latest rates, if they were set within so many batches and later than this worker's."""
        if self.has_passed and self._known.set_at < self._control.posted <= batches:
            batch, values = self.latest
            if batch <= batches:
                self._hooks_keys.update(values)
                self._take(batch, values)

    def agree(self, batches: int) -> None:
        """At a meeting point, those that have passed batches take the rates of the worker that made the last change."""
        self.follow(batches)
        answers = self._team.gather((self._known.set_at, self._own_change, self.state.plain()))
        set_at, _, values = max(answers, key=lambda answer: answer[:2])
        self._take(set_at, values if self.has_passed and set_at else {})
        self.has_passed = False

    def _take(self, set_at: int, values: Values) -> None:
        groups = self._groups()
        for (number, key), value in values.items():
            if number < len(groups):
                groups[number][key] = value
        self._known = Rates(set_at, self._read())

    def _read(self) -> list[list[Any]]:
        return [[*map(group.get, _KEYS)] for optimizer in self._strategy.optimizers for group in optimizer.param_groups]

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._strategy.optimizers for group in optimizer.param_groups]


def _plain(value: Any) -> Any:
    """In Python's own types, which a checkpoint may hold. None if it has no such form."""
    if isinstance(value, tuple | list):
        return tuple(map(float, value)) if all(isinstance(one, Real) for one in value) else None
    return float(value) if isinstance(value, Real) else None
