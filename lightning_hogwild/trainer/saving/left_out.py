"""The frozen weights that a rescue checkpoint lacks, because they lay only on a device that had failed."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lightning_hogwild.core import digest

KEY = "lightning_hogwild_left_out"


def note(checkpoint: dict[str, Any], own: Mapping[str, Any], digests: Mapping[int, int]) -> None:
    """``own`` is the module's state dict, and ``digests`` is by the id of a tensor. Not every tensor has one."""
    missing = {name: value for name, value in own.items() if name not in checkpoint["state_dict"]}
    if left_out := {name: value for name, value in missing.items() if isinstance(value, Tensor)}:
        checkpoint[KEY] = {name: (tensor.dtype, digests.get(id(tensor))) for name, tensor in left_out.items()}


def fill_in(checkpoint: dict[str, Any], module: nn.Module) -> None:
    """Takes them from the module that is about to load the checkpoint, if that has the same ones."""
    own = module.state_dict() if KEY in checkpoint else {}
    for name, (dtype, expected) in checkpoint.get(KEY, {}).items():
        if name not in own:
            continue
        if expected is not None and int(digest(own[name].to(dtype))) != expected:
            raise ValueError(
                f"This rescue checkpoint lacks the frozen parameter '{name}', which was lost with its device, and the "
                "module's has other values than the run had. Build the module with the same frozen weights, or resume "
                "from an earlier checkpoint."
            )
        checkpoint["state_dict"][name] = own[name]
