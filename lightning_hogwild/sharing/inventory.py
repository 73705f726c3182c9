"""Finds the tensors of a module that belong in the shared model."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hogwild.sharing.arena import Form


@dataclass
class Place:
    """Where a module keeps a parameter or a buffer."""

    name: str
    store: dict[str, Any]
    key: str
    is_parameter: bool
    sparse: bool = False
    """Whether a layer that uses it gives it sparse gradients."""
    twins: list[Tensor] = field(default_factory=list)
    """Other parameters over the same memory, such as a transposed view."""

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = self.store[self.key]
        return tensor

    @property
    def is_trainable(self) -> bool:
        """Whether it could have gradients, whatever ``requires_grad`` says at this moment."""
        return self.is_parameter and (self.tensor.is_floating_point() or self.tensor.is_complex())

    def point_at(self, memory: Tensor) -> None:
        """Moves the tensor to ``memory``, which has its dense layout. Whoever holds the tensor object follows."""
        self.tensor.data = memory
        for twin in self.twins:
            twin.data = memory.as_strided(twin.shape, twin.stride())


def take_inventory(module: nn.Module) -> dict[str, Place]:
    """Every parameter and persistent buffer once, by its first name.

    Left out are those that DDP is told to ignore, lazy ones without a shape, empty parameters, and sparse buffers.
    """
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    places: dict[int, Place] = {}
    for prefix, layer in module.named_modules():
        for store in (layer._parameters, layer._buffers):
            is_parameter = store is layer._parameters
            for key, tensor in store.items():
                name = f"{prefix}.{key}" if prefix else key
                if tensor is None or nn.parameter.is_lazy(tensor) or name in ignored:
                    continue
                if is_parameter and tensor.layout != torch.strided:
                    raise ValueError(
                        f"Hogwild can't share the parameter '{name}', whose layout is {tensor.layout}. "
                        "Make it dense; its gradients may stay sparse."
                    )
                if is_parameter and tensor.numel() == 0:
                    continue
                if tensor.layout == torch.strided and key not in layer._non_persistent_buffers_set:
                    place = places.setdefault(id(tensor), Place(name, store, key, is_parameter))
                    place.sparse |= isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
    by_name = {place.name: place for place in places.values()}
    for twin in _join_twins([place for place in by_name.values() if place.is_parameter]):
        del by_name[twin]
    return by_name


def require_materialized(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(
                f"Hogwild can't share the lazy parameter '{name}', which has no shape yet. "
                "Run one forward pass on an example batch in the module's `setup` hook."
            )


def _join_twins(places: list[Place]) -> list[str]:
    """Attaches each parameter to the first one over the same memory, and returns the names of those attached."""
    dense = [place for place in places if Form.of(place.tensor).stride == place.tensor.stride()]
    firsts: dict[tuple[int, int, torch.dtype], Place] = {}
    twins = []
    for place in dense:
        tensor = place.tensor
        first = firsts.setdefault((tensor.data_ptr(), tensor.nbytes, tensor.dtype), place)
        if first is not place:
            first.twins.append(tensor)
            first.sparse |= place.sparse
            twins.append(place.name)
    for ((start, size, _), one), ((following, _, _), other) in pairwise(sorted(firsts.items(), key=lambda i: i[0][:2])):
        if following < start + size:
            raise ValueError(
                f"Hogwild can't share the parameters '{one.name}' and '{other.name}', which partly overlap in memory. "
                "Keep one parameter, and slice it in `forward`."
            )
    return twins
