"""How the workers send each other objects and tensors."""

from abc import ABC, abstractmethod
from functools import reduce
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_hogwild.core.workers.gathering import gather_objects, run_collective

T = TypeVar("T")


class Transport(ABC):
    """All living workers make the same calls in the same order. One that can only gather gets the rest from here."""

    @property
    @abstractmethod
    def living(self) -> list[int]:
        """The ranks in the last gather. All workers agree on them."""

    @abstractmethod
    def gather_by_rank(self, item: T) -> dict[int, T]: ...

    def gather(self, item: T) -> list[T]:
        """Every worker's ``item``, in rank order."""
        return list(self.gather_by_rank(item).values())

    def add_up(self, tensor: Tensor) -> None:
        """Overwrites a tensor on the host with the sum of all workers'."""
        tensor.copy_(reduce(torch.add, self.gather(tensor)))

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Overwrites a tensor of any type and device with the ``source`` rank's, or rank 0's if that one is dead."""
        is_sender = dist.get_rank() in (0, source)
        sent = self.gather_by_rank(tensor.detach().to("cpu", copy=True) if is_sender else None)
        tensor.detach().copy_(sent.get(source, sent[0]))  # type: ignore[arg-type]


class Gloo(Transport):
    def __init__(self, group: Any) -> None:
        self._group = group

    @property
    @override
    def living(self) -> list[int]:
        return list(range(dist.get_world_size()))

    @override
    def gather_by_rank(self, item: T) -> dict[int, T]:
        return dict(enumerate(gather_objects(item, self._group)))

    @override
    def add_up(self, tensor: Tensor) -> None:
        run_collective(dist.all_reduce, tensor, group=self._group)

    @override
    def broadcast(self, tensor: Tensor, source: int) -> None:
        values = tensor.detach().cpu().contiguous()
        run_collective(dist.broadcast, values.view(-1).view(torch.uint8), source, group=self._group)
        tensor.detach().copy_(values)
