"""Finds the tensors that an optimizer keeps for each parameter, wherever it keeps them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Family = dict[int, Tensor]
"""Tensors that play one role, such as all of one state key. By their parameter's index, and in its shape."""

_DEEPEST = 8


class Families:
    """Those of one optimizer. It searches again only after the optimizer has added or replaced a tensor."""

    def __init__(self, optimizer: Any, parameters: Sequence[Tensor]) -> None:
        self._optimizer, self._parameters = optimizer, parameters
        self._found: dict[str, Family] = {}
        self._containers: list[Collection[Any]] = []
        self._contents: list[object] | None = None

    def find(self) -> dict[str, Family]:
        """By their path from the optimizer. The result is the same object for as long as nothing has changed.

        It looks in dictionaries by parameter, in lists with a tensor for each parameter, in flat vectors with room for
        all of them, and in the optimizers that this one wraps.
        """
        if self._contents != self._describe():
            search = _Search(self._optimizer, self._parameters)
            search.visit(vars(self._optimizer), "", None, _DEEPEST)
            self._found, self._containers = dict(search.families), search.containers
            self._contents = self._describe()
        return self._found

    def _describe(self) -> list[object]:
        """The families keep their tensors' memory alive, so a new tensor can't have an old one's address."""
        contents: list[object] = [parameter.requires_grad for parameter in self._parameters]
        for container in self._containers:
            contents += map(_identity, container.values() if isinstance(container, dict | Mapping) else container)
            contents.append(len(container))
        return contents


def _identity(value: object) -> object:
    """Numbers don't count: optimizers replace those in every step."""
    if isinstance(value, Tensor):
        return value.data_ptr() if value.layout == torch.strided else Tensor
    return id(value) if isinstance(value, dict | list | tuple | Mapping | torch.optim.Optimizer) else None


class _Search:
    def __init__(self, optimizer: Any, parameters: Sequence[Tensor]) -> None:
        self.families: dict[str, Family] = defaultdict(dict)
        self.containers: list[Collection[Any]] = []  # All that it has looked into.
        self._parameters = parameters
        self._index = {id(parameter): index for index, parameter in enumerate(parameters)}
        self._seen = set(self._index)
        groups = [[self._index[id(p)] for p in g["params"] if id(p) in self._index] for g in optimizer.param_groups]
        everything = [list(range(len(parameters))), [index for group in groups for index in group]]
        orders = [*everything, *groups]
        orders += [[index for index in order if parameters[index].requires_grad] for order in orders]
        self._orders = [([parameters[index].numel() for index in order], order) for order in orders if order]
        self._groups = {id(group): order for group, order in zip(optimizer.param_groups, groups, strict=True)}

    def visit(self, value: Any, path: str, owner: int | None, depth: int, order: Sequence[int] = ()) -> None:
        """``owner`` is the parameter that all of ``value`` belongs to. ``order`` is that of the enclosing group."""
        if id(value) in self._seen or not depth:
            return
        if isinstance(value, Tensor):
            self._visit_tensor(value, path, owner)
        elif isinstance(value, Mapping):
            self._seen.add(id(value))
            self.containers.append(value)
            for key, item in value.items():
                index = self._index.get(key if isinstance(key, int) else id(key))
                if index is not None:
                    self.visit(item, path, index, depth - 1)
                elif isinstance(key, str | int):
                    self.visit(item, f"{path}.{key}", owner, depth - 1, self._groups.get(id(value), ()))
        elif isinstance(value, list | tuple):
            self.containers.append(value)
            owners = self._owners_of(value, order) if owner is None else None
            for number, item in enumerate(value):
                if owners:
                    self.visit(item, path, owners[number], depth - 1)
                else:
                    self.visit(item, f"{path}.{number}", owner, depth - 1)
        elif isinstance(value, torch.optim.Optimizer):
            self.visit(vars(value), path, None, depth - 1)

    def _owners_of(self, items: Sequence[Any], likely: Sequence[int]) -> Sequence[int] | None:
        sizes = [item.numel() if isinstance(item, Tensor) else None for item in items]
        if sizes == [self._parameters[index].numel() for index in likely]:  # Two groups may have equal shapes.
            return likely
        return next((order for wanted, order in self._orders if wanted == sizes), None)

    def _visit_tensor(self, tensor: Tensor, path: str, owner: int | None) -> None:
        if not tensor.is_floating_point() or tensor.layout != torch.strided:
            return
        self._seen.add(id(tensor))
        if owner is not None and tensor.shape == self._parameters[owner].shape:
            self.families[path][owner] = tensor.data
            return
        for sizes, order in self._orders if owner is None else [([self._parameters[owner].numel()], [owner])]:
            if tensor.numel() == sum(sizes) and tensor.is_contiguous():
                for index, part in zip(order, tensor.data.view(-1).split(sizes), strict=True):
                    self.families[path][index] = part.view(self._parameters[index].shape)
                return
