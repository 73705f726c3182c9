"""Makes every worker's module like rank 0's, where the shared model doesn't do that. All workers call each function."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_hogwild.core.copies.inventory import TensorRef, find_tensors, ignored_names
from lightning_hogwild.core.copies.subclasses import is_opaque
from lightning_hogwild.core.frozen.summaries import have_one_layout, send, summarise
from lightning_hogwild.core.memory.arena import TensorSpec
from lightning_hogwild.core.workers.team import Team


def sync_module(module: nn.Module, team: Team) -> None:
    """Sends the parameters and buffers that differ."""
    ignored = ignored_names(module)
    tensors = {
        name: tensor
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
        if name not in ignored and _is_dense(tensor)
    }
    summaries = team.gather_by_rank(summarise(tensors))
    for name in sorted(set().union(*summaries.values())):
        found = {rank: own.get(name) for rank, own in summaries.items()}
        if have_one_layout(name, found, is_new=True) and any(own != found[0] for own in found.values()):
            send(name, tensors[name], 0, team)


def sync_unsaved_buffers(module: nn.Module, shared: dict[str, TensorRef], team: Team) -> None:
    """Non-persistent buffers aren't shared. As under DDP they start as rank 0's, since some are random."""
    skipped = {*shared, *ignored_names(module)}
    buffers = {
        name: buffer.detach()
        for name, buffer in module.named_buffers()
        if name not in skipped and _is_dense(buffer) and not is_opaque(buffer)
    }
    for name in team.gather(list(buffers))[0]:
        first = team.gather(buffers[name].to("cpu", copy=True) if team.rank == 0 else None)[0]
        mine = buffers.get(name)
        if first is not None and mine is not None and TensorSpec.of(first).fits(mine) and not mine.cpu().equal(first):
            mine.copy_(first)


def adopt_layout(module: nn.Module, device: torch.device, team: Team) -> dict[str, TensorRef]:
    """Resizes buffers to rank 0's, casts frozen parameters to its types, and refuses other parameters that differ."""
    refs = find_tensors(module)
    layouts = team.gather_by_rank({name: _Layout.of(ref) for name, ref in refs.items()})
    for rank, layout in layouts.items():
        for name in sorted(layout.keys() | layouts[0].keys()):
            here, there = layout.get(name), layouts[0].get(name)
            if not _can_adopt(here, there):
                raise ValueError(
                    f"The parameter '{name}' differs between workers: {there and there.spec} on rank 0, "
                    f"{here and here.spec} on rank {rank}. Build the same model in every worker."
                )
    for name, first in layouts[0].items():
        if name in refs and first.spec.fits(refs[name].tensor):
            continue
        if first.is_parameter:
            refs[name].point_at(refs[name].tensor.data.to(first.spec.dtype))
        else:
            path, _, key = name.rpartition(".")
            module.get_submodule(path).register_buffer(key, first.spec.empty(device))
    refs = find_tensors(module)
    return {name: refs[name] for name in layouts[0]}


class _Layout(NamedTuple):
    spec: TensorSpec
    is_parameter: bool
    is_frozen: bool

    @classmethod
    def of(cls, ref: TensorRef) -> "_Layout":
        return cls(TensorSpec.of(ref.tensor), ref.is_parameter, ref.is_frozen)


def _can_adopt(here: _Layout | None, there: _Layout | None) -> bool:
    if not any(one and one.is_parameter for one in (here, there)):
        return True
    if here is None or there is None or here.is_parameter != there.is_parameter:
        return False
    may_cast = here.is_frozen and there.is_frozen
    return there.spec == (here.spec._replace(dtype=there.spec.dtype) if may_cast else here.spec)


def _is_dense(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
