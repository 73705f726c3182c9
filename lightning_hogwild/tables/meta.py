"""Tables that were built on the meta device, so that no worker ever holds one of its own."""

import mmap
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adagrad
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from lightning_hogwild.tables.placement import Table, sparse_tables


def give_memory(module: nn.Module) -> list[Table]:
    """Gives the meta tables memory that costs nothing until it is written. Returns them, for :func:`initialise`."""
    tables = {name: layer for name, layer in sparse_tables(module).items() if layer.weight.is_meta}
    for name, layer in tables.items():
        _require_own_initialisation(name, layer, sharers=sum(one.weight is layer.weight for one in tables.values()))
    for layer in tables.values():
        if layer.weight.is_meta:
            _replace_memory(layer.weight, _untouched_zeros(layer.weight))
    return list(tables.values())


def initialise(tables: list[Table]) -> None:
    with torch.random.fork_rng(devices=[]):  # Only rank 0 may be here, and all must go on drawing the same numbers.
        for layer in tables:
            layer.reset_parameters()


def give_memory_to_state(optimizer: Any) -> None:
    """For an optimizer that was built before :func:`give_memory`."""
    for state in optimizer.state.values() if isinstance(optimizer, Adagrad) else ():
        if state["sum"].is_meta:
            state["sum"] = _untouched_zeros(state["sum"])
            if first := optimizer.defaults["initial_accumulator_value"]:
                state["sum"].fill_(first)


@contextmanager
def loading_into_meta(module: nn.Module) -> Iterator[None]:
    """``load_state_dict`` would leave a meta table as it is. In here it takes the loaded tensor."""
    with ExitStack() as hooks:
        for layer in sparse_tables(module).values():
            if layer.weight.is_meta:
                hooks.enter_context(layer.register_load_state_dict_pre_hook(_adopt))  # type: ignore[no-untyped-call]
        yield


class UntouchedState(TorchFunctionMode):
    """In here, an optimizer's zeros for a table cost nothing. They are about to be replaced with the shared state."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._weights = {id(layer.weight) for layer in sparse_tables(module).values()}

    @override
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_zeros = func is torch.full_like and args[1:] == (0,) and set(kwargs or ()) <= {"memory_format"}
        return _untouched_zeros(args[0]) if is_zeros and id(args[0]) in self._weights else func(*args, **kwargs or {})


def _adopt(layer: Table, state_dict: Mapping[str, Tensor], prefix: str, *_: object) -> None:
    loaded = state_dict.get(f"{prefix}weight")
    if layer.weight.is_meta and loaded is not None and loaded.shape == layer.weight.shape:
        _replace_memory(layer.weight, loaded.to("cpu", layer.weight.dtype))


def _require_own_initialisation(name: str, layer: Table, sharers: int) -> None:
    """Every write raises a tensor's version counter, on the meta device too."""
    writes = layer.weight._version
    with torch.random.fork_rng(devices=[]):
        layer.reset_parameters()
    if sharers == 1 and writes > layer.weight._version - writes:
        raise ValueError(
            f"The table '{name}' was written while it was on the meta device, where values are lost. Hogwild fills it "
            "by calling `reset_parameters`, so override that method in a subclass, and set the values there."
        )


def _replace_memory(weight: Tensor, memory: Tensor) -> None:
    """Whoever holds the parameter object follows. ``weight.data = ...`` can't leave the meta device."""
    new = nn.Parameter(memory, weight.requires_grad)
    vars(new).update(vars(weight))
    torch.utils.swap_tensors(weight, new)


def _untouched_zeros(like: Tensor) -> Tensor:
    memory = mmap.mmap(-1, max(like.nbytes, like.itemsize), flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=like.dtype)[: like.numel()].view(like.shape)
