"""The arithmetic of one round between nodes. Every node computes the same result from the same sums.

Node i has changed its shared model by ``d_i`` since the last round. With ``S`` the sum of those, ``Q`` the sum of
their squared lengths and ``D`` the steady part of ``S``, the common model moves by ``w * S``, row by row::

    c = (<S, S> - Q - (1 - 1 / nodes) * <S, D>) / Q     # from -1 to nodes - 1: how far the nodes did the same
    w = 1 / (1 + 0.7 * max(c, 0))

``sum`` has ``w = 1`` and ``mean`` has ``w = 1 / nodes``.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hogwild.sharing.merge import as_rows, mix_buffer
from lightning_hogwild.sharing.rows import Notices
from lightning_hogwild.sharing.rules import MEMORY, working_dtype

_CAUTION = 0.7
_BLOCK = 1 << 18


class _Rows(NamedTuple):
    shared: Tensor
    base: Tensor
    own: Tensor
    drift: Tensor
    total: Tensor
    squares: Tensor
    notices: Notices | None
    first_row: int


class ParameterRounds:
    """Keeps the model that all nodes have in common, and the message that they sum in a round."""

    def __init__(
        self, shared: Mapping[str, Tensor], notices: Mapping[str, Notices], rule: str, nodes: int, extra: int
    ) -> None:
        self._rule, self._nodes = rule, nodes
        tables = {name: as_rows(tensor) for name, tensor in shared.items()}
        dtype = reduce(torch.promote_types, map(working_dtype, tables.values()), torch.float32)
        self.message = torch.zeros(extra + sum(t.numel() + len(t) for t in tables.values()), dtype=dtype, device="cpu")
        self.extra = self.message[:extra]
        """Room for the caller's own numbers."""
        self._blocks = list(self._split(tables, notices, self.message[extra:]))
        self._mass = 0.0

    def reset(self) -> None:
        """Starts from the shared model, which is the same on all nodes now."""
        for block in self._blocks:
            block.base.copy_(block.shared)

    def write(self) -> None:
        for block in self._blocks:
            block.own.copy_(block.shared).sub_(block.base).nan_to_num_(0, 0, 0)  # A constant infinity is no change.
            block.total.copy_(block.own)
            torch.linalg.vecdot(block.own, block.own, out=block.squares)

    def apply(self, steps: int, workers: int) -> None:
        """Moves the shared model by the summed message. What the workers did since :meth:`write` stays."""
        self._mass = self._mass * MEMORY ** (steps / workers) + steps
        for block in self._blocks:
            move = block.total.mul_(self._weigh(block, steps))
            block.base.add_(move)
            correction = move.sub_(block.own)
            block.shared.add_(correction)
            if block.notices:
                block.notices.post(correction.any(1).nonzero().squeeze(1).numpy() + block.first_row)

    def settle(self) -> None:
        """Removes rounding errors, once no worker trains and the last change has been applied."""
        for block in self._blocks:
            block.shared.copy_(block.base)

    def _weigh(self, block: _Rows, steps: int) -> Tensor | float:
        if self._rule != "auto":
            return 1 / self._nodes if self._rule == "mean" else 1.0
        total, squares, drift = block.total, block.squares, block.drift
        steady = torch.linalg.vecdot(total, drift).clamp_min_(0).mul_(steps * (1 - 1 / self._nodes))
        common = torch.linalg.vecdot(total, total).sub_(squares).sub_(steady).div_(squares).nan_to_num_(0, 0, 0)
        gain = 1 / max(self._mass, 1.0)
        drift.mul_(1 - gain * steps).add_(total, alpha=gain)
        weight: Tensor = common.clamp_min_(0).mul_(_CAUTION).add_(1).reciprocal_()
        return weight.unsqueeze(1)

    @staticmethod
    def _split(tables: Mapping[str, Tensor], notices: Mapping[str, Notices], room: Tensor) -> Iterator[_Rows]:
        for name, table in tables.items():
            height = max(1, _BLOCK // table.shape[1])
            for index, shared in enumerate(table.split(height)):
                total, squares, room = room.tensor_split([shared.numel(), shared.numel() + len(shared)])
                base, own, drift = room.new_zeros(3, *shared.shape)
                yield _Rows(
                    shared, base, own, drift, total.view(shared.shape), squares, notices.get(name), index * height
                )


class BufferRounds:
    """A float element becomes the mean of the nodes that changed it, and any other takes the first one's value."""

    def __init__(self, shared: Mapping[str, Tensor]) -> None:
        self._shared = shared
        self._base = {name: tensor.clone() for name, tensor in shared.items()}

    def reset(self) -> None:
        for name, base in self._base.items():
            base.copy_(self._shared[name])

    def write(self) -> dict[str, Tensor]:
        return {name: now.clone() for name, now in self._shared.items() if not torch.equal(now, self._base[name])}

    def apply(self, messages: Sequence[Mapping[str, Tensor]], own: Mapping[str, Tensor]) -> None:
        for name in {name for message in messages for name in message}:
            base = self._base[name]
            values = torch.stack([message[name] for message in messages if name in message])
            changed = values != base
            if base.is_floating_point() or base.is_complex():
                mixed = torch.where(changed, values / changed.sum(0), 0).sum(0)
                mixed = torch.where(changed.any(0), mixed, base)
            else:
                mixed = values.gather(0, changed.byte().argmax(0, keepdim=True))[0]
            mix_buffer(mixed.clone(), own.get(name, base).clone(), self._shared[name])
            base.copy_(mixed)

    def settle(self) -> None:
        for name, base in self._base.items():
            self._shared[name].copy_(base)
