"""DDP's own arguments and methods, for those who change only the name of the class."""

from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from difflib import get_close_matches
from inspect import signature
from typing import Any

from lightning_hogwild.launch.patching import replaced

# Hogwild follows the two for buffers. The others tune how DDP reduces gradients, and it is right without them.
_HARMLESS = """find_unused_parameters static_graph gradient_as_bucket_view bucket_cap_mb bucket_cap_mb_list
    broadcast_buffers forward_sync_buffers check_reduction init_sync skip_all_reduce_unused_params batched_grad_copy
    dim""".split()  # noqa: SIM905

_NO_GRADIENTS = (
    "Hogwild sends no gradients, so that would never run. Leave it out. For less traffic, raise `sync_every`"
)
_OWN_DEVICES = "Each worker has one device, and all ranks take part. Leave it out, and choose them with `devices`"
_REFUSED = {
    **dict.fromkeys(("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper"), _NO_GRADIENTS),
    **dict.fromkeys(("delay_all_reduce_named_params", "param_to_hook_all_reduce"), _NO_GRADIENTS),
    **dict.fromkeys(("device_ids", "output_device", "process_group", "device_mesh"), _OWN_DEVICES),
    "model_averaging_period": "Hogwild merges the workers' weights by itself. Pass that period as `sync_every`",
    "mixed_precision": "Pass `precision='bf16-mixed'` or '16-mixed' to the Trainer or to Fabric instead",
}


def check_ddp_arguments(arguments: Mapping[str, object], strategy: type) -> None:
    for name, value in arguments.items():
        if name in _REFUSED and value is not None:
            raise ValueError(f"`{name}` is an argument of DDP that HogwildStrategy can't follow. {_REFUSED[name]}.")
        if name not in _REFUSED and name not in _HARMLESS:
            close = get_close_matches(name, [*signature(strategy).parameters, *_HARMLESS], n=1)
            hint = f" Did you mean `{close[0]}`?" if close else ""
            raise TypeError(f"HogwildStrategy got an unexpected keyword argument {name!r}.{hint}")


def broadcasts_buffers(arguments: Mapping[str, Any]) -> Any:
    """``forward_sync_buffers`` is torch's newer name for it."""
    given = (arguments.get(name) for name in ("forward_sync_buffers", "broadcast_buffers"))
    return next((value for value in given if value is not None), True)


def accepting_no_sync(module: object) -> ExitStack:
    """Gives the module DDP's ``no_sync``, until the result is closed. There is no all-reduce to put off."""
    stack = ExitStack()
    if not hasattr(module, "no_sync"):
        stack.enter_context(replaced(module, "no_sync", nullcontext))
    return stack
