"""Finds the parameters of a module that belong in the shared model."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lightning_hogwild.core.copies.subclasses import is_opaque
from lightning_hogwild.core.memory.arena import TensorSpec

_TABLES = (nn.Embedding, nn.EmbeddingBag)


@dataclass(slots=True, eq=False)
class TensorRef:
    name: str
    tensor: Tensor
    sparse: bool = False  # Whether a layer that uses it gives it sparse gradients.
    has_max_norm: bool = False  # Whether such a layer writes to it in the forward pass.
    views: list[Tensor] = field(default_factory=list)
    """Other parameters over the same memory, such as a transposed view."""

    @property
    def is_frozen(self) -> bool:
        return not any(one.requires_grad for one in (self.tensor, *self.views))

    def point_at(self, memory: Tensor) -> None:
        """Moves the tensor to ``memory``, which has its dense layout. Whoever holds the tensor object follows."""
        self.tensor.data = memory
        for view in self.views:
            view.data = memory.as_strided(view.shape, view.stride())


def raise_moved(name: str, remedy: str = "") -> NoReturn:
    raise RuntimeError(
        f"The parameter '{name}' was moved or replaced inside a training step, by `.to()`, `p.data = ...` or the like, "
        "so its updates no longer reach the shared model. Change it in place (`p.data.copy_(new)`), or in a hook "
        f"between epochs. {remedy}".rstrip()
    )


def ignored_names(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def is_strided(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided


def find_parameters(module: nn.Module, *, refuse_lazy: bool = False) -> dict[str, TensorRef]:
    """Every parameter that could be trained, once, by its first name.

    Left out are those that DDP is told to ignore, and lazy, empty, integer and quantised ones.
    """
    ignored = ignored_names(module)
    refs: dict[int, TensorRef] = {}
    layer: Any
    for prefix, layer in module.named_modules():
        sparse = isinstance(layer, _TABLES) and layer.sparse
        for name, tensor in layer.named_parameters(prefix, recurse=False):
            if refuse_lazy and nn.parameter.is_lazy(tensor):
                raise ValueError(
                    f"Hogwild can't share the lazy parameter '{name}', which has no shape yet. "
                    "Run one forward pass on an example batch in the module's `setup` hook."
                )
            if name not in ignored and not nn.parameter.is_lazy(tensor) and _can_merge(name, tensor):
                ref = refs.setdefault(id(tensor), TensorRef(name, tensor))
                ref.sparse |= sparse
                ref.has_max_norm |= sparse and layer.max_norm is not None
    views = _attach_views(list(refs.values()))
    return {ref.name: ref for ref in refs.values() if ref.name not in views}


def fingerprint(module: nn.Module) -> list[object]:
    """All that :func:`find_parameters` and the ties depend on. It is much quicker to compare than they are to make."""
    found: list[object] = [
        ignored_names(module),
        [getattr(layer, "sparse", None) is True for layer in module.modules()],
    ]
    for name, t in module.named_parameters():
        place = (t.data_ptr(), t.shape, t.stride(), t.dtype) if is_strided(t) and not is_opaque(t) else ()
        found.append((name, id(t), t.requires_grad, place))
    return found


def _can_merge(name: str, tensor: Tensor) -> bool:
    """Raises for a parameter that would be trained wrongly."""
    if is_opaque(tensor):
        if tensor.requires_grad:
            raise ValueError(
                f"Hogwild can't train the parameter '{name}', a {type(tensor).__name__}, whose elements can't be "
                "merged. Freeze it with `requires_grad_(False)` and train an adapter beside it, or pass "
                "`strategy='ddp'`."
            )
        return False
    if tensor.layout != torch.strided:
        raise ValueError(
            f"Hogwild can't share the parameter '{name}', whose layout is {tensor.layout}. "
            "Make it dense; its gradients may stay sparse."
        )
    manifold = getattr(tensor, "manifold", None)  # As geoopt's parameters have.
    if tensor.requires_grad and manifold is not None and type(manifold).__name__ != "Euclidean":
        raise ValueError(
            f"Hogwild can't train the parameter '{name}', which lies on a manifold: a sum of the workers' steps would "
            "leave it. Train an unconstrained parameter and map it there in `forward`, or pass `strategy='ddp'`."
        )
    return tensor.numel() > 0 and (tensor.is_floating_point() or tensor.is_complex())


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
