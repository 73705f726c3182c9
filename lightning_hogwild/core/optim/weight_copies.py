"""Keeps an optimizer's own copies of the weights in step with the other workers' updates.

Master weights, Lookahead's slow weights and schedule-free's ``z`` are written over the parameter, or pull it their way.
Left alone they would undo every correction. So each is kept as ``parameter + gap``, and an exchange leaves the gap::

    copy += the parameter's correction

A **running** copy changes in every step and stays apart from the weights, as ``z`` and a moving average do. Each worker
adds only its own steps to the gap, so the gap that one device would have is the sum of all workers'. They keep equal
shares of it through a pool in shared memory, or each would pull the model its own way::

    every few steps:      gap = pool = (gap + pool) / 2
    at a meeting point:   gap = pool + the sum of all gaps        # for evaluation and checkpoints
    when training starts: gap /= workers;  pool = 0

A copy that never changes may be an **anchor** that the weights decay towards, as in L2-SP. That must stay where it is,
so it gets its first values back. Only its name tells it from the origin of dual averaging, which must follow.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_hogwild.core.copies.trained import is_schedule_free
from lightning_hogwild.core.memory.arena import Arena, TensorSpec
from lightning_hogwild.core.optim.search import Families, Family
from lightning_hogwild.core.workers.team import Team

# A copy's distance from the weights, as a share of their norm: for a new one, and for one that a checkpoint brought.
_NEAR, _NEAR_WHEN_LOADED = 0.3, 0.7
_SAME_NORM = 1e-3
_STEPS_FOR_AN_ANCHOR = 64
_NO_ANCHORS = ("x0", "p0", "trac", "slow", "lookahead")
_POOLS = ("first", "second")  # No known optimizer has more running copies. Any more are only added up at meetings.
_SAMPLES = 4096
_STEPS_WATCHED = _STEPS_BETWEEN_POOLING = 8


class WeightCopies:
    """Those of one optimizer."""

    def __init__(self, optimizer: Any, parameters: Sequence[Tensor], written: Collection[int], team: Team) -> None:
        """``written`` holds the ids of the parameters that the optimizer may write."""
        self._optimizer, self._parameters, self._team = optimizer, parameters, team
        self._search = Families(optimizer, parameters)
        self._searched: dict[str, Family] | None = None  # What `_chosen` was chosen from.
        self._chosen: dict[str, Family] = {}
        self._sizes = [parameter.numel() * (id(parameter) in written) for parameter in parameters]
        self._pools: list[Tensor] = []
        self._pooled_at = 0
        self._initial_norms = _norms(parameters)
        self._is_copy: dict[str, bool] = {}
        self._is_running: dict[str, bool] = {}
        self._last_seen: dict[str, Tensor] = {}  # Samples, during the first steps.
        self._steps_seen: dict[str, int] = defaultdict(int)  # Those in which the weights moved.
        self._maybe_anchors: dict[str, Family] = {}  # With their first values.
        self._undivided: set[str] = set()  # The copies whose gap is that of all workers.
        for path, family in self._families().items():
            if self._initial_norms[list(family)].any() and self._distance(family) < _NEAR_WHEN_LOADED:
                self._is_copy[path] = True
                self._undivided.add(path)

    def join_pools(self) -> None:
        """All workers call it."""
        if any(self._team.gather(not self._pools)):
            node, specs = self._team.node, dict.fromkeys(_POOLS, TensorSpec((sum(self._sizes),), (1,), torch.float32))
            self._arena = Arena(specs, node.rank, node.gather, lazy=specs)  # Few optimizers use them.
            self._pools = [self._arena.shared(name) for name in _POOLS]

    def find(self, *, judge: bool = False) -> dict[str, Family]:
        """Optimizers make and replace their tensors freely, so this checks anew. Each path is judged once."""
        families = self._families()
        for path in families.keys() - self._is_copy.keys() if judge else ():
            # At a high rate, schedule-free's copy is far from the weights after its first steps.
            is_z = path.endswith(".z") and is_schedule_free(self._optimizer)
            self._is_copy[path] = is_z or self._looks_like_weights(families[path])
        return {path: family for path, family in families.items() if self._is_copy.get(path)}

    def likely(self) -> list[Family]:
        """For the first steps, before any path is judged."""
        families = self._families().items()
        return [family for path, family in families if self._is_copy.get(path) or self._looks_like_weights(family)]

    def judge_again(self) -> None:
        """For aliases, which the others may have moved just before the first look. It asks for near equality."""
        for path, family in self._families().items():
            if self._is_copy.get(path) is False:
                self._is_copy[path] = self._distance(family) < _SAME_NORM

    def weights_have_changed(self) -> bool:
        """For a checkpoint within the first step, which isn't counted yet."""
        return not torch.equal(_norms(self._parameters), self._initial_norms)

    @contextmanager
    def following(self, copies: dict[str, Family], step: int) -> Iterator[None]:
        """Whatever changes the parameters inside this context changes the copies too."""
        for path in copies.keys() - self._steps_seen.keys():
            if not any(name in path for name in _NO_ANCHORS):
                self._maybe_anchors[path] = {index: copy.to("cpu", copy=True) for index, copy in copies[path].items()}
        self._divide(copies)
        if (running := self._running(copies)) and step >= self._pooled_at + _STEPS_BETWEEN_POOLING:
            self._pooled_at = step
            for path, pool in zip(running, self._pools, strict=False):
                self._even_out(copies[path], pool)
        pairs = [(copy, self._parameters[index]) for family in copies.values() for index, copy in family.items()]
        apart = [(copy, parameter) for copy, parameter in pairs if copy.data_ptr() != parameter.data_ptr()]
        same = [(copy, parameter) for copy, parameter in pairs if copy.data_ptr() == parameter.data_ptr()]
        _add(apart, -1)
        try:
            yield
        finally:
            _add(apart, 1)
            for copy, parameter in same:  # After `p.data = copy`, the exchange may have moved the parameter again.
                copy.copy_(parameter.data)
        for path, family in copies.items():
            if self._is_watched(path):
                self._last_seen[path] = self._sample(family)

    def after_step(self) -> None:
        """Learns from the first steps which copies run. Lookahead's never both changes in a step and stays apart."""
        copies = self.find() if self._last_seen or self._undivided.intersection(self._running(self._is_copy)) else {}
        self._divide(copies)
        for path, before in list(self._last_seen.items()):
            if path in copies:
                self._learn(path, copies[path], before)

    def before_checkpoint(self, copies: dict[str, Family]) -> None:
        """Inside a step the others' gaps are out of reach, and this worker's share stands for each of them."""
        for path in set(self._running(copies)) - self._undivided:
            self._undivided.add(path)
            for index, copy in copies[path].items():
                copy.add_(self._gap(index, copy), alpha=len(self._team.living) - 1)

    def enter_meeting(self, copies: dict[str, Family]) -> None:
        """All workers call it, when their parameters are equal."""
        team = self._team
        running = set().union(*team.gather(self._running(copies))) if self._pools else ()
        for number, path in enumerate(sorted(running)):
            gaps, family = torch.zeros_like(self._pools[0]), copies.get(path, {})
            parts = gaps.split(self._sizes)
            for index, copy in family.items():
                parts[index].copy_(self._gap(index, copy).flatten())
            if path in self._undivided:
                gaps /= len(team.living)
            for pool in self._pools[number : number + 1] if team.node.rank == 0 else ():
                gaps += pool
                pool.zero_()
            team.add_up(gaps)
            for index, copy in family.items():
                copy.copy_(parts[index].view(copy.shape)).add_(self._parameters[index].data.to(copy.device))
            self._is_running[path] = True
            self._undivided.add(path)

    def leave_meeting(self) -> None:
        self._last_seen.clear()  # A hook may have edited either side.
        if any(self._is_running.values()):
            self._divide(self.find())

    def _families(self) -> dict[str, Family]:
        """Families of single numbers are left out: a step count would pass for a copy of a scalar parameter."""
        if (found := self._search.find()) is not self._searched:
            self._searched, self._chosen, smallest = found, {}, min(2, max(self._sizes, default=1))
            for path, family in found.items():
                family = {index: tensor for index, tensor in family.items() if self._sizes[index]}
                if any(tensor.numel() >= smallest for tensor in family.values()) and not path.endswith(".step"):
                    self._chosen[path] = family
        return self._chosen

    def _is_watched(self, path: str) -> bool:
        return self._steps_seen[path] < _STEPS_WATCHED or path in self._maybe_anchors

    def _running(self, copies: Collection[str]) -> list[str]:
        return sorted(path for path in copies if self._is_running.get(path))

    def _divide(self, copies: dict[str, Family]) -> None:
        for path in self._undivided.intersection(self._running(copies)):
            self._undivided.remove(path)
            for index, copy in copies[path].items():
                copy.sub_(self._gap(index, copy), alpha=1 - 1 / len(self._team.living))

    def _even_out(self, family: Family, pool: Tensor) -> None:
        locks = self._arena.locks
        with locks.attempt(locks.range_of(pool)) as locked:
            parts = pool.split(self._sizes)
            for index, copy in family.items() if locked else ():
                part = parts[index].view(copy.shape)
                given = self._gap(index, copy).to(part).sub_(part).div_(2)
                if given.sum().isfinite():  # The exchange reports a bad update.
                    part.add_(given)
                    copy.sub_(given.to(copy.device))

    def _gap(self, index: int, copy: Tensor) -> Tensor:
        return copy - self._parameters[index].data.to(copy.device)

    def _looks_like_weights(self, family: Family) -> bool:
        """Whether these tensors lie near the weights, or are what the weights were when training began."""
        first = self._initial_norms[list(family)]
        is_first = (_norms(list(family.values())) - first).norm() <= _SAME_NORM * first.norm()
        return bool(is_first) or self._distance(family) < _NEAR

    def _distance(self, family: Family) -> float:
        gaps = torch.cat([_norms([self._gap(index, copy)]) for index, copy in family.items()])
        return float(gaps.norm() / _norms([self._parameters[index] for index in family]).norm())

    def _learn(self, path: str, family: Family, before: Tensor) -> None:
        now = self._last_seen[path] = self._sample(family)
        copy_step, own_step = (now - before).norm(dim=1).tolist() if now.shape == before.shape else (0, 0)
        pairs = [(copy, self._parameters[index]) for index, copy in family.items()]
        if copy_step > 0:
            self._maybe_anchors.pop(path, None)
            self._is_running[path] = self._is_running.get(path) or not all(torch.equal(c.to(p), p) for c, p in pairs)
        self._steps_seen[path] += own_step > 0
        if self._steps_seen[path] == _STEPS_FOR_AN_ANCHOR and path in self._maybe_anchors:
            self._is_copy[path] = False
            for index, values in self._maybe_anchors.pop(path).items():
                family.get(index, values).copy_(values)
        if not self._is_watched(path):
            del self._last_seen[path]

    def _sample(self, family: Family) -> Tensor:
        """A row of the copies' elements, and a row of the parameters'."""
        rows = family.values(), [self._parameters[index] for index in family]
        return torch.stack([torch.cat([sample(tensor).cpu() for tensor in row]) for row in rows])


def sample(tensor: Tensor) -> Tensor:
    flat = tensor.data.flatten()
    return flat[:: len(flat) // _SAMPLES | 1].to(torch.float32, copy=True)


def _add(pairs: Sequence[tuple[Tensor, Tensor]], sign: int) -> None:
    if pairs:
        torch._foreach_add_([copy for copy, _ in pairs], [p.data.to(copy.device) for copy, p in pairs], alpha=sign)


def _norms(tensors: Sequence[Tensor]) -> Tensor:
    norms = [torch.linalg.vector_norm(t.data, dtype=torch.promote_types(t.dtype, torch.float32)) for t in tensors]
    return torch.tensor([float(norm) for norm in norms], dtype=torch.float64, device="cpu")
