"""The rules by which a local copy's change enters the shared model, and how ``auto`` tunes itself.

With ``d = local - base``, the change since this worker last pulled, ``sum`` adds ``d`` and ``mean`` adds
``d / workers``. With ``u = shared - base``, the others' change, ``auto`` adds ``w * f`` to each row::

    f = d + lead * d - (the last exchange's lead * d)
    w = clamp(1 - caution * <f, u> / <f, f>, -1, 3)

The weight holds back what the others have just done too. A row that they haven't changed arrives whole. The caution
falls to 0 while their change is steady, as at a low learning rate, where holding back would only cost progress.

The lead is for momentum. That spreads a gradient over a worker's next ten steps or so, in which all the others step
too, and this delay makes many workers oscillate. The lead brings part of the gradient forward, and takes it back later.

Sparse tables and tensors without an optimizer have no lead, and full caution. Instead ``u`` is taken less its drift,
which is its moving average. So an average that all workers nudge adds up, and a target that all overwrite moves once.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.optim import Optimizer

RULES = ("auto", "mean", "sum")
MEMORY = 0.98
"""What a drift keeps of its past at each of this worker's steps."""

Array = npt.NDArray[Any]

# These come from 2 to 16 workers on an MLP, a BatchNorm convnet and a transformer, each at a tuned and a low rate.
_TREND_MEMORY, _COSINE_MEMORY = 0.95, 0.9
# The cosines between the others' change and its trend at which the caution starts to fall, and reaches 0. Adam
# evens out the elements of a step, which lowers the cosine, and bounds them, which makes overshooting milder.
_STEADY, _STEADY_WITH_ADAM = (0.2, 0.55), (0.1, 0.35)
_LONGEST_LEAD, _SHARE_LED = 2.0, 0.25
_SMOOTH = 0.3  # The cosine between a worker's successive changes below which the lead shrinks.
_SAMPLES = 1024


class Stepping(NamedTuple):
    """What the rule knows of a parameter's optimizer."""

    momentum: float = 0.0
    like_adam: bool = False


class Plan(NamedTuple):
    """How to weigh the rows of one tensor in one exchange."""

    weight: float = 1.0
    caution: float = 0.0
    lead: float = 0.0

    @property
    def scale(self) -> float:
        return self.weight * (1 + self.lead)


class Rule:
    """A worker's merge rule, with what all its tensors have in common in one exchange."""

    def __init__(self, name: str, workers: int, period: int) -> None:
        self.adapts, self.period = name == "auto", period
        self.plan = Plan(weight=1 / workers if name == "mean" else 1.0, caution=float(self.adapts))
        """For a tensor that has no :class:`Planner`."""
        self.exchanges = self.own_steps = self.others_steps = 0
        self.final = False
        self.drift_gain = self.trend_gain = 0.0
        self._drift_mass = self._trend_mass = float((workers - 1) * period)

    def begin(self, own_steps: int, others_steps: int, *, final: bool) -> None:
        """Starts an exchange, given the steps that each side took since the last pull. A ``final`` one has no lead.

        Drifts and trends are averages for one step of the others, so that they hold when workers run at uneven speeds.
        """
        self.own_steps, self.others_steps, self.final = own_steps, others_steps, final
        self.exchanges += not final
        self._drift_mass = self._drift_mass * MEMORY**own_steps + others_steps
        self._trend_mass = self._trend_mass * _TREND_MEMORY**own_steps + others_steps
        self.drift_gain, self.trend_gain = 1 / max(self._drift_mass, 1.0), 1 / max(self._trend_mass, 1.0)


class Planner:
    """Chooses the caution and the lead for a trained matrix, from a sample of its elements."""

    def __init__(self, rule: Rule, local: Tensor, base: Tensor, shared: Tensor) -> None:
        self._rule = rule
        self.longest_lead, self._steady = 0.0, _STEADY
        stride = local.numel() // _SAMPLES | 1
        while any(math.gcd(stride, size) > 1 for size in local.shape):  # Or the sample would miss columns.
            stride += 2
        count = -(-local.numel() // stride)
        self._samples = [matrix.as_strided((count,), (stride,)) for matrix in (local, base, shared)]
        self._read = torch.empty(3, count, dtype=working_dtype(local), device="cpu")
        self._values = self._read.numpy()
        self._last, self._trend = np.zeros_like(self._values[:2])
        self._smoothness, self._steadiness = _Cosine(), _Cosine()

    def follow(self, stepping: Stepping) -> None:
        self._steady = _STEADY_WITH_ADAM if stepping.like_adam else _STEADY
        coasting = stepping.momentum / (1 - stepping.momentum)  # How many times an update the momentum will yet add.
        self.longest_lead = min(_LONGEST_LEAD, _SHARE_LED * coasting) / math.sqrt(self._rule.period)

    def plan(self) -> Plan:
        rule, kept = self._rule, _COSINE_MEMORY**self._rule.own_steps
        torch.stack(self._samples, out=self._read)
        own, others = changes = self._values[::2] - self._values[1]
        changes[~np.isfinite(changes)] = 0

        steadiness = self._steadiness.observe(others, self._trend, rule.others_steps, kept) or 0.0
        self._trend += rule.trend_gain * (others - rule.others_steps * self._trend)
        low, high = self._steady
        caution = _within_one((high - steadiness) / (high - low))
        if rule.final or not self.longest_lead:
            return Plan(caution=caution)

        # Some optimizers' steps are rougher than their momentum suggests, and a lead would amplify that.
        smoothness = self._smoothness.observe(own, self._last, 1, kept)
        self._last[:] = own
        share = 1.0 if smoothness is None else _within_one(smoothness / _SMOOTH)
        return Plan(caution=caution, lead=share * self.longest_lead)


class _Cosine:
    """The cosine between two series of vectors, of which the past counts ever less."""

    def __init__(self) -> None:
        self._product = self._left = self._right = 0.0

    def observe(self, left: Array, right: Array, times_right: int, kept: float) -> float | None:
        """Returns None until both have moved."""
        self._product = kept * self._product + times_right * float(left.dot(right))
        self._left = kept * self._left + float(left.dot(left))
        self._right = kept * self._right + times_right**2 * float(right.dot(right))
        lengths = self._left * self._right
        return self._product / math.sqrt(lengths) if 0 < lengths < math.inf else None


def steppings(optimizers: Iterable[Optimizer]) -> dict[int, Stepping]:
    """For each of the optimizers' parameters, by its id."""
    found = {}
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        betas = group.get("betas")
        momentum = betas[0] if isinstance(betas, tuple | list) and betas else group.get("momentum")
        momentum = float(momentum) if isinstance(momentum, float | Tensor) and 0 < momentum < 1 else 0.0
        found.update(dict.fromkeys(map(id, group["params"]), Stepping(momentum, like_adam=betas is not None)))
    return found


def working_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _within_one(value: float) -> float:
    return min(max(value, 0.0), 1.0)
