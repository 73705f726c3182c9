"""Shortens Lightning's own work around a step. The same hooks run, in the same order and with the same arguments.

These restate a few of Lightning's small functions, so they are taken only in the releases that were tested.
"""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor

from lightning_hogwild.launch.patching import replaced, subclassed
from lightning_hogwild.launch.settings import TESTED
from lightning_hogwild.trainer.private.names import namespace_of

Patch = AbstractContextManager[None]


@contextmanager
def shortcuts(trainer: Any) -> Iterator[None]:
    pytorch, version = namespace_of(trainer)
    with ExitStack() as stack:
        for patch in _patches(trainer, pytorch) if ".".join(version.split(".")[:2]) in TESTED else ():
            stack.enter_context(patch)
        yield


def _patches(trainer: Any, pytorch: Any) -> Iterator[Patch]:
    loop, module = trainer.fit_loop.epoch_loop, trainer.lightning_module
    if type(trainer.profiler) is pytorch.profilers.PassThroughProfiler:
        if getattr(trainer.strategy.batch_to_device, "__func__", None) is pytorch.strategies.Strategy.batch_to_device:
            yield _no_transfer_on_cpu(trainer, pytorch.core.hooks.DataHooks)
        if not logging.getLogger(pytorch.trainer.call.__name__).isEnabledFor(logging.DEBUG):
            yield from _direct_hooks(trainer, pytorch.trainer.call)
    yield _stage_by_identity(trainer, pytorch.trainer.states.RunningStage.TRAINING)
    yield _remembered_signature(loop, module)
    overridden = pytorch.utilities.model_helpers.is_overridden
    watchers = [owner for owner in (module, *trainer.callbacks) if overridden("on_before_backward", owner)]
    if not watchers and not overridden("backward", module):  # These hooks may change their copy of the loss in place.
        yield _undivided_loss(loop.automatic_optimization)


def _direct_hooks(own: Any, call: Any) -> Iterator[Patch]:
    """Some thirty hooks a step each get a debug message and a profiler's section, though nobody reads either.

    Lightning calls these functions through their module, so there is no instance to patch.
    """
    stock_module, stock_strategy = call._call_lightning_module_hook, call._call_strategy_hook
    stock_callbacks, strategy, module = call._call_callback_hooks, own.strategy, own.lightning_module
    profiler = own.profiler  # A hook may turn profiling on.

    def module_hook(trainer: Any, hook_name: str, *args: Any, pl_module: Any = None, **kwargs: Any) -> Any:
        if trainer is not own or own.profiler is not profiler or pl_module is not None:
            return stock_module(trainer, hook_name, *args, pl_module=pl_module, **kwargs)
        return _run(module, hook_name, getattr(module, hook_name), args, kwargs)

    def strategy_hook(trainer: Any, hook_name: str, *args: Any, **kwargs: Any) -> Any:
        if trainer is not own or own.profiler is not profiler:
            return stock_strategy(trainer, hook_name, *args, **kwargs)
        return _run(module, hook_name, getattr(strategy, hook_name), args, kwargs)

    def callback_hooks(trainer: Any, hook_name: str, *args: Any, **kwargs: Any) -> Any:
        if trainer is not own or own.profiler is not profiler or kwargs:
            return stock_callbacks(trainer, hook_name, *args, **kwargs)
        for callback in trainer.callbacks:
            _run(module, hook_name, getattr(callback, hook_name), (trainer, module, *args), kwargs)

    yield replaced(call, "_call_lightning_module_hook", module_hook)
    yield replaced(call, "_call_strategy_hook", strategy_hook)
    yield replaced(call, "_call_callback_hooks", callback_hooks)


def _run(module: Any, name: str, hook: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not callable(hook):
        return None
    attributes = module.__dict__  # `self.log` reads the name. `nn.Module.__setattr__` takes longer than most hooks.
    outer, attributes["_current_fx_name"] = attributes["_current_fx_name"], name
    result = hook(*args, **kwargs)
    attributes["_current_fx_name"] = outer
    return result


def _no_transfer_on_cpu(trainer: Any, hooks: Any) -> Patch:
    """The usual batch on the CPU is a list of tensors that are there already."""
    strategy, stock, defaults = trainer.strategy, trainer.strategy.batch_to_device, vars(hooks)
    owners = [owner for owner in (trainer.lightning_module, trainer.datamodule) if owner is not None]
    methods = [(owner, name) for owner in owners for name in ("transfer_batch_to_device", "on_after_batch_transfer")]
    on_cpu = strategy.root_device.type == "cpu"

    def batch_to_device(batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        usual = on_cpu and device is None and type(batch) is list and all(type(t) is Tensor and t.is_cpu for t in batch)
        if usual and all(getattr(getattr(owner, name), "__func__", None) is defaults[name] for owner, name in methods):
            return batch.copy()
        return stock(batch, device, dataloader_idx)

    return replaced(strategy, "batch_to_device", batch_to_device)


def _stage_by_identity(trainer: Any, training: object) -> Patch:
    """`trainer.training` compares two lower-cased strings, a dozen times a step."""
    stock = type(trainer).training
    quick = stock.getter(lambda self: self.state.stage is training or stock.fget(self))
    return subclassed(trainer, training=quick)


def _remembered_signature(loop: Any, module: Any) -> Patch:
    """Lightning inspects `training_step` anew for every batch, to see whether it takes `batch_idx`."""
    stock, inspected, takes_index = loop._build_kwargs, None, False

    def build_kwargs(kwargs: dict[str, Any], batch: Any, batch_idx: int) -> Any:
        nonlocal inspected, takes_index
        if module.training_step != inspected:
            inspected, takes_index = module.training_step, "batch_idx" in stock({}, batch, batch_idx)
        kwargs.update({"batch": batch, "batch_idx": batch_idx} if takes_index else {"batch": batch})
        return kwargs

    return replaced(loop, "_build_kwargs", build_kwargs)


def _undivided_loss(optimization: Any) -> Patch:
    """Without accumulation, the division by 1 only adds a node to the backward pass."""
    stock = optimization.output_result_cls

    class Result(stock):  # type: ignore[misc, valid-type]
        @classmethod
        def from_training_step_output(cls, output: Any, normalize: int = 1) -> Any:
            if normalize == 1 and type(output) is Tensor and output.grad_fn is not None:
                return stock(output)
            return stock.from_training_step_output(output, normalize)

    return replaced(optimization, "output_result_cls", Result)
