"""Keeps sparse tables, and their optimizer state, out of a model's move to its device."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hogwild.tables.lookup import HostForward

Table = nn.Embedding | nn.EmbeddingBag


def sparse_tables(module: nn.Module) -> dict[str, Table]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, Table) and layer.sparse}


@contextmanager
def moving_to_device(module: nn.Module, device: torch.device | None, *, host_tables: bool) -> Iterator[None]:
    """A context for ``module.to(device)``."""
    if not host_tables:
        with explaining_lack_of_memory(module):
            yield
        return
    tables = sparse_tables(module)
    _refuse_tied_or_parametrized(module, tables)
    for weight in (layer.weight for layer in tables.values() if not layer.weight.is_meta):
        weight.data = weight.data.cpu()
    with left_in_place(module):
        yield
        neighbour = next(module.parameters(), None if device is None else torch.empty(0, device=device))
    for layer in tables.values():
        if not isinstance(layer.forward, HostForward):
            HostForward(layer, neighbour)


@contextmanager
def left_in_place(module: nn.Module) -> Iterator[None]:
    """Hides the tables from ``module.to``."""
    weights = {layer: layer.weight for layer in sparse_tables(module).values() if _weight_is_parameter(layer)}
    for layer in weights:
        layer.register_parameter("weight", None)
    try:
        yield
    finally:
        for layer, weight in weights.items():
            layer.weight = weight


def release_tables(module: nn.Module) -> None:
    """Makes the layers ordinary ones again."""
    for layer in module.modules():
        if isinstance(forward := vars(layer).get("forward"), HostForward):
            forward.remove()


@contextmanager
def state_kept_on_host(optimizers: Iterable[Any], module: nn.Module) -> Iterator[None]:
    """Hides the tables' optimizer state from code that moves all state to the device."""
    weights = [layer.weight for layer in sparse_tables(module).values()]
    hidden = [(one, weight, one.state.pop(weight)) for one in optimizers for weight in weights if weight in one.state]
    try:
        yield
    finally:
        for optimizer, weight, state in hidden:
            optimizer.state[weight] = state


def move_state_to_parameters(optimizer: Any) -> None:
    """Adagrad makes its state at once, on the device that a parameter had then."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items() if isinstance(state, dict) and isinstance(parameter, Tensor) else ():
            if isinstance(value, Tensor) and key != "step" and not value.is_meta:
                state[key] = value.to(parameter.device)


@contextmanager
def explaining_lack_of_memory(module: nn.Module) -> Iterator[None]:
    """Adds the remedy to a device's lack of memory, if most of the module is tables."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        sizes = {name: one.weight.nbytes for name, one in module.named_modules() if isinstance(one, Table)}
        if 2 * sum(sizes.values()) <= sum(parameter.numel() * parameter.itemsize for parameter in module.parameters()):
            raise
        name = max(sizes, key=sizes.__getitem__)
        also = "" if name in sparse_tables(module) else "Build it with `sparse=True`. "
        raise torch.OutOfMemoryError(
            f"The device has no room for the model with its table '{name}' of {sizes[name]:,} bytes. {also}Pass "
            "`host_tables=True` to Hogwild, which keeps sparse tables and their optimizer state in host memory."
        ) from error


def _weight_is_parameter(layer: Table) -> bool:
    return "weight" in dict(layer.named_parameters(recurse=False))


def _refuse_tied_or_parametrized(module: nn.Module, tables: dict[str, Table]) -> None:
    for name, layer in tables.items():
        if not _weight_is_parameter(layer):
            raise ValueError(
                f"`host_tables=True` can't keep '{name}' on the host, because its weight is computed from other "
                "tensors. Remove the parametrization, or build the layer with `sparse=False` to put it on the device."
            )
    owners = {id(layer.weight): name for name, layer in tables.items()}
    for name, layer in module.named_modules():
        for parameter in layer.parameters(recurse=False) if name not in tables else ():
            if id(parameter) in owners:
                raise ValueError(
                    f"`host_tables=True` can't keep '{owners[id(parameter)]}' on the host, because '{name}' uses all "
                    "of its weight on the device. Untie them, or build the table with `sparse=False`."
                )
