"""The stock optimizers whose state can be shared, and what sharing has to know about each.

All their state tensors follow ``state = decay * state + contribution``, so workers can add their contributions in any
order. And each stays bounded when a race loses a contribution, given a private copy to update and :meth:`Kind.repair`.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, optim
from typing_extensions import override

Group = Mapping[str, Any]
"""One of an optimizer's ``param_groups``."""


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class Rows:
    """The part of a table that a coalesced sparse gradient touches, on the host."""

    def __init__(self, gradient: Tensor) -> None:
        self.gradient = gradient._values().cpu()
        self._indices = gradient._indices().cpu()
        self._index = self._indices.unbind()

    def read(self, table: Tensor) -> Tensor:
        return table.index_select(0, self._index[0]) if len(self._index) == 1 else table[self._index]

    def write(self, table: Tensor, values: Tensor) -> None:
        if len(self._index) == 1:
            table.index_copy_(0, self._index[0], values)
        else:
            table[self._index] = values

    def add(self, table: Tensor, values: Tensor, factor: float = 1.0) -> None:
        indices, values = self._indices.to(table.device), values.to(table.device)
        change = torch.sparse_coo_tensor(
            indices, values, table.shape, device=table.device, check_invariants=False, is_coalesced=True
        )
        table.add_(change, alpha=factor)


class Kind:
    """One class of optimizer."""

    squares: str | None = None
    """The key of the state tensor that holds squared gradients."""

    def decays(self, group: Group) -> dict[str, float]:
        """The key of each state tensor, and what one update keeps of it."""
        raise NotImplementedError

    def objection(self, group: Group, sparse: bool) -> str | None:
        """The setting that rules sharing out, if there is one, and why."""
        return "`differentiable=True`, whose state belongs to a graph" if group.get("differentiable") else None

    def initial_value(self, optimizer: optim.Optimizer) -> float:
        return 0.0

    def step_entry(self, steps: int, group: Group, device: torch.device) -> Tensor | int | None:
        """``state["step"]`` as the optimizer would make it, or None if it has none."""
        fused = group.get("fused")
        dtype = torch.float64 if torch.get_default_dtype() == torch.float64 and not fused else torch.float32
        return torch.full((), steps, dtype=dtype, device=device if fused or group.get("capturable") else "cpu")

    def repair(self, state: Mapping[str, Tensor], group: Group) -> None:
        """Turns values that only a race can produce into ones that the optimizer could have reached."""

    def updates_rows(self, group: Group) -> bool:
        """Whether :meth:`update_rows` can stand in for the optimizer."""
        return False

    def update_rows(self, table: Tensor, state: Mapping[str, Tensor], rows: Rows, group: Group, step: int) -> None:
        """Makes the optimizer's sparse update. Each state row is read once, so other workers can't upset it."""
        raise NotImplementedError


class _SGD(Kind):
    @override
    def decays(self, group: Group) -> dict[str, float]:
        return {"momentum_buffer": float(group["momentum"])} if group["momentum"] else {}

    @override
    def objection(self, group: Group, sparse: bool) -> str | None:
        if sparse:
            return "momentum on a sparse table, which would touch every row at every step"
        return super().objection(group, sparse)

    @override
    def step_entry(self, steps: int, group: Group, device: torch.device) -> None:
        return None


class _RMSprop(Kind):
    squares = "square_avg"

    @override
    def decays(self, group: Group) -> dict[str, float]:
        momentum = {"momentum_buffer": float(group["momentum"])} if group["momentum"] else {}
        return {"square_avg": float(group["alpha"]), **momentum}

    @override
    def objection(self, group: Group, sparse: bool) -> str | None:
        if group["centered"]:
            return "`centered=True`, whose variance a race can make negative"
        return super().objection(group, sparse)


class _Adagrad(Kind):
    squares = "sum"

    @override
    def decays(self, group: Group) -> dict[str, float]:
        return {"sum": 1.0}

    @override
    def initial_value(self, optimizer: optim.Optimizer) -> float:
        return float(optimizer.defaults["initial_accumulator_value"])

    @override
    def updates_rows(self, group: Group) -> bool:
        return not (group["weight_decay"] or group["fused"])  # With these, Adagrad itself refuses a sparse gradient.

    @override
    def update_rows(self, table: Tensor, state: Mapping[str, Tensor], rows: Rows, group: Group, step: int) -> None:
        squared = rows.gradient.square()
        total = rows.read(state["sum"]).add_(squared)
        rows.add(state["sum"], squared)
        rate = float(group["lr"]) / (1 + (step - 1) * group["lr_decay"])
        direction = torch.div(rows.gradient, total.sqrt_().add_(group["eps"]), out=total)
        rows.add(table, direction, rate if group["maximize"] else -rate)


class _Adam(Kind):
    squares = "exp_avg_sq"

    @override
    def decays(self, group: Group) -> dict[str, float]:
        return {"exp_avg": float(group["betas"][0]), "exp_avg_sq": float(group["betas"][1])}

    @override
    def objection(self, group: Group, sparse: bool) -> str | None:
        if group.get("amsgrad"):
            return "`amsgrad=True`, whose running maximum is no sum of contributions"
        if _largest_ratio(group) == math.inf:
            return f"`betas={tuple(group['betas'])}`, which bound no step unless beta1 squared is below beta2"
        return super().objection(group, sparse)

    @override
    def repair(self, state: Mapping[str, Tensor], group: Group) -> None:
        """A gradient that reached the first moment but not the second would be divided by nearly nothing."""
        floor = as_real(state["exp_avg"]).mul(1 / _largest_ratio(group)).square_()
        as_real(state["exp_avg_sq"]).clamp_min_(floor)


class _SparseAdam(_Adam):
    @override
    def step_entry(self, steps: int, group: Group, device: torch.device) -> int:
        return steps

    @override
    def updates_rows(self, group: Group) -> bool:
        return True

    @override
    def update_rows(self, table: Tensor, state: Mapping[str, Tensor], rows: Rows, group: Group, step: int) -> None:
        beta1, beta2 = map(float, group["betas"])
        gradient = -rows.gradient if group["maximize"] else rows.gradient
        # Rows are overwritten: decay that many workers computed from the same old value would overshoot if added up.
        mean = rows.read(state["exp_avg"]).lerp_(gradient, 1 - beta1)
        rows.write(state["exp_avg"], mean)
        square = rows.read(state["exp_avg_sq"]).mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        rows.write(state["exp_avg_sq"], square)
        # For rows that go at once, clamping the ratio does the work of `repair` in fewer passes.
        limit = _largest_ratio(group)
        direction = mean.div_(square.sqrt_().add_(group["eps"])).clamp_(-limit, limit)
        rows.add(table, direction, -float(group["lr"]) * math.sqrt(1 - beta2**step) / (1 - beta1**step))


def _largest_ratio(group: Group) -> float:
    """The most that ``|exp_avg| / sqrt(exp_avg_sq)`` can be for any gradients, by the Cauchy-Schwarz inequality."""
    beta1, beta2 = map(float, group["betas"])
    if beta1 and beta1**2 >= beta2:
        return math.inf
    return (1 - beta1) / math.sqrt((1 - beta2) * (1 - (beta1**2 / beta2 if beta1 else 0)))


KINDS: dict[type[optim.Optimizer], Kind] = {
    optim.SGD: _SGD(),
    optim.Adam: _Adam(),
    optim.AdamW: _Adam(),
    optim.Adagrad: _Adagrad(),
    optim.RMSprop: _RMSprop(),
    optim.SparseAdam: _SparseAdam(),
}
"""By exact type: a subclass may compute anything."""
