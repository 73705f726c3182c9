"""Buffers come whole from one worker, as under DDP. Only the running statistics of norm layers are averaged."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from lightning_hogwild.core.copies.inventory import ignored_names, is_strided
from lightning_hogwild.core.copies.subclasses import is_opaque
from lightning_hogwild.core.workers.team import Team

_STATISTICS = ("running_mean", "running_var")


class Buffer(NamedTuple):
    tensor: Tensor
    is_persistent: bool
    is_of_norm: bool


class Buffers(NamedTuple):
    """What a worker tells the others."""

    layout: dict[str, tuple[tuple[int, ...], torch.dtype, bool]]  # Shape, type, and whether it is persistent.
    statistics: bytes  # In float64, side by side.


def find_buffers(module: nn.Module) -> dict[str, Buffer]:
    ignored, found = ignored_names(module), {}
    layer: Any
    for prefix, layer in module.named_modules():
        for key, tensor in layer._buffers.items():
            name = f"{prefix}.{key}" if prefix else key
            if tensor is not None and name not in ignored and is_strided(tensor) and not is_opaque(tensor):
                found[name] = Buffer(tensor, key not in layer._non_persistent_buffers_set, isinstance(layer, _NormBase))
    return {name: buffer for name, buffer in found.items() if not buffer.tensor.is_meta}


def describe(module: nn.Module) -> Buffers:
    buffers = find_buffers(module)
    layout = {name: (tuple(one.tensor.shape), one.tensor.dtype, one.is_persistent) for name, one in buffers.items()}
    statistics = [buffer.tensor.data.flatten().cpu().double() for buffer in _statistics(buffers).values()]
    return Buffers(layout, torch.cat(statistics).numpy().tobytes() if statistics else b"")


def level(
    module: nn.Module,
    found: Mapping[int, Buffers],
    source: int,
    team: Team,
    device: torch.device,
    averaged: Collection[int] = (),
) -> None:
    """Gives all workers the source's buffers, and the mean statistics of the ``averaged`` ranks. All call it."""
    own, names = found[team.rank].layout, []
    for name, layout in found[source].layout.items():
        shape, dtype, is_persistent = layout
        if is_persistent and own.get(name) != layout:  # The module has resized or added it.
            path, _, key = name.rpartition(".")
            module.get_submodule(path).register_buffer(key, torch.zeros(shape, dtype=dtype, device=device))
        if is_persistent or all(other.layout.get(name) == layout for other in found.values()):
            names.append(name)  # Not a cache whose size depends on what a worker has seen.
    if not names:
        return
    buffers = find_buffers(module)
    if team.rank == source:
        _average(_statistics(buffers), [found[rank].statistics for rank in averaged], len(found[source].statistics))
    tensors = [buffers[name].tensor.data for name in names]
    parts = [tensor.cpu().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8) for tensor in tensors]
    if len(message := torch.cat(parts)):
        team.broadcast(message, source)
    for tensor, before, now in zip(tensors, parts, message.split(list(map(len, parts))), strict=True):
        if not torch.equal(before, now):
            overwrite(tensor, now.clone().view(tensor.dtype).view(tensor.shape))


def overwrite(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):  # A validation step may have made it.
        tensor.data.copy_(values)


def _statistics(buffers: Mapping[str, Buffer]) -> dict[str, Buffer]:
    return {name: one for name, one in buffers.items() if one.is_of_norm and name.endswith(_STATISTICS)}


def _average(statistics: Mapping[str, Buffer], messages: list[bytes], size: int) -> None:
    """Leaves out NaN and infinity, which an overflow in half precision puts there."""
    if not (
        rows := [torch.frombuffer(bytearray(one), dtype=torch.float64) for one in messages if 0 < len(one) == size]
    ):
        return
    means = torch.stack(rows).nan_to_num_(torch.nan, torch.nan, torch.nan).nanmean(0)
    tensors = [buffer.tensor.data for buffer in statistics.values()]
    for tensor, mean in zip(tensors, means.split([tensor.numel() for tensor in tensors]), strict=True):
        mean = mean.view(tensor.shape).to(tensor.dtype).to(tensor.device)
        overwrite(tensor, torch.where(mean.isnan(), tensor, mean))
