"""Finds the tensors of a module that belong in the shared model, and notices when user code moves them."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lightning_hogwild.core.copies.subclasses import is_opaque
from lightning_hogwild.core.memory.arena import TensorSpec

_TABLES = (nn.Embedding, nn.EmbeddingBag)


@dataclass(slots=True)
class TensorRef:
    """Where a module keeps a parameter or a buffer."""

    name: str
    store: dict[str, Tensor]
    key: str
    is_parameter: bool
    sparse: bool = False  # Whether a layer that uses it gives it sparse gradients.
    views: list[Tensor] = field(default_factory=list)
    """Other parameters over the same memory, such as a transposed view."""

    @property
    def tensor(self) -> Tensor:
        return self.store[self.key]

    @property
    def is_trainable(self) -> bool:
        """Whether it could have gradients, whatever ``requires_grad`` says at this moment."""
        return self.is_parameter and (self.tensor.is_floating_point() or self.tensor.is_complex())

    @property
    def is_frozen(self) -> bool:
        return self.is_trainable and not self.tensor.requires_grad

    @property
    def is_statistic(self) -> bool:
        return self.key in ("running_mean", "running_var")

    def holds(self, tensor: Tensor) -> bool:
        return self.store.get(self.key) is tensor

    def point_at(self, memory: Tensor) -> None:
        """Moves the tensor to ``memory``, which has its dense layout. Whoever holds the tensor object follows."""
        self.tensor.data = memory
        for view in self.views:
            view.data = memory.as_strided(view.shape, view.stride())


class MoveDetector:
    """Tells whether tensors are all still where they are now. A Python loop would show in a deep model's step."""

    def __init__(self, refs: Sequence[TensorRef]) -> None:
        self._stores, self._keys = [ref.store for ref in refs], [ref.key for ref in refs]
        self._tensors = [ref.tensor for ref in refs]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def nothing_moved(self) -> bool:
        found = map(dict.get, self._stores, self._keys)
        same = all(map(operator.is_, found, self._tensors))
        return same and list(map(Tensor.data_ptr, self._tensors)) == self._addresses


def raise_moved(ref: TensorRef, tied: Tensor) -> NoReturn:
    remedy = "Change it in place (`p.data.copy_(new)`), or in a hook between epochs."
    if ref.holds(tied):
        remedy += " If its shape and type stay the same, it works with `local_copy=None` or `local_copy=True`."
    raise RuntimeError(
        f"The parameter '{ref.name}' was moved or replaced inside a training step, by `.to()`, `p.data = ...` or "
        f"the like, so its updates no longer reach the shared model. {remedy}"
    )


def ignored_names(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def find_tensors(module: nn.Module, *, refuse_lazy: bool = False) -> dict[str, TensorRef]:
    """Every parameter and persistent buffer once, by its first name.

    Left out are those that DDP is told to ignore, lazy ones without a shape, empty parameters, sparse buffers, and
    those of :func:`find_opaque`.
    """
    ignored = ignored_names(module)
    refs: dict[int, TensorRef] = {}
    layer: Any
    for prefix, layer in module.named_modules():
        sparse = isinstance(layer, _TABLES) and layer.sparse
        for store, is_parameter in ((layer._parameters, True), (layer._buffers, False)):
            for key, tensor in store.items():
                name, lazy = f"{prefix}.{key}" if prefix else key, nn.parameter.is_lazy(tensor)
                if lazy and is_parameter and refuse_lazy:
                    raise ValueError(
                        f"Hogwild can't share the lazy parameter '{name}', which has no shape yet. "
                        "Run one forward pass on an example batch in the module's `setup` hook."
                    )
                if tensor is None or lazy or name in ignored or key in layer._non_persistent_buffers_set:
                    continue
                if is_opaque(tensor):
                    _require_frozen(name, tensor)
                elif tensor.layout == torch.strided and (tensor.numel() or not is_parameter):
                    refs.setdefault(id(tensor), TensorRef(name, store, key, is_parameter)).sparse |= sparse
                elif tensor.layout != torch.strided and is_parameter:
                    raise ValueError(
                        f"Hogwild can't share the parameter '{name}', whose layout is {tensor.layout}. "
                        "Make it dense; its gradients may stay sparse."
                    )
    views = _attach_views([ref for ref in refs.values() if ref.is_parameter])
    return {ref.name: ref for ref in refs.values() if ref.name not in views}


def find_opaque(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that can't be merged, such as quantised weights."""
    ignored = ignored_names(module)
    tensors = (*module.named_parameters(), *module.named_buffers())
    return {name: tensor for name, tensor in tensors if name not in ignored and is_opaque(tensor)}


def fingerprint(module: nn.Module) -> list[object]:
    """All that :func:`find_tensors` and the ties depend on. It is much quicker to compare than they are to make."""
    ignored = ignored_names(module)
    found: list[object] = [ignored]
    for name, layer in module.named_modules():
        found.append((name, isinstance(layer, _TABLES) and layer.sparse))
        for store in (layer._parameters, layer._buffers):
            found += (
                (id(store), key, id(t), t.data_ptr(), t.shape, t.stride(), t.dtype, t.requires_grad)
                if t is not None and not (nn.parameter.is_lazy(t) or is_opaque(t)) and t.layout == torch.strided
                else (key, id(t), getattr(t, "requires_grad", None))
                for key, t in store.items()
                if key not in layer._non_persistent_buffers_set and f"{name}.{key}".lstrip(".") not in ignored
            )
    return found


def _require_frozen(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad:
        raise ValueError(
            f"Hogwild can't train the parameter '{name}', a {type(tensor).__name__}, whose elements can't be merged. "
            "Freeze it with `requires_grad_(False)` and train an adapter beside it, or pass `strategy='ddp'`."
        )


def _attach_views(refs: list[TensorRef]) -> set[str]:
    """Attaches each parameter to the first one over the same memory, and returns the names of those attached."""
    tensors = [ref.tensor for ref in refs]
    dense = [(t.data_ptr(), t.nbytes, i) for i, t in enumerate(tensors) if t.is_contiguous() or _is_dense(t)]
    views: set[str] = set()
    first, extent = 0, (0, 0)
    for start, size, index in sorted(dense):
        if start >= sum(extent):
            first, extent = index, (start, size)
        elif (start, size) == extent and tensors[index].dtype == tensors[first].dtype:
            refs[first].views.append(tensors[index])
            refs[first].sparse |= refs[index].sparse
            views.add(refs[index].name)
        else:
            raise ValueError(
                f"Hogwild can't share the parameters '{refs[first].name}' and '{refs[index].name}', which partly "
                "overlap in memory. Keep one parameter, and slice it in `forward`."
            )
    return views


def _is_dense(tensor: Tensor) -> bool:
    return TensorSpec.of(tensor).stride == tensor.stride()
