"""Shortens Lightning's own work around a step. The same hooks run, in the same order and with the same arguments.

These restate a few of Lightning's small functions, so they are taken only in the releases that they were compared with.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import Tensor

from lightning_hogwild.glue.internals.patching import replaced

_COMPARED_RELEASES = ("2.5.", "2.6.")
_HOOK_NAME = "_current_fx_name"


@contextmanager
def shortcuts(trainer: Any) -> Iterator[None]:
    namespace = type(trainer.fit_loop).__module__.partition(".loops.")[0]
    compared = import_module(namespace.partition(".")[0]).__version__.startswith(_COMPARED_RELEASES)
    with ExitStack() as stack:
        for change in _changes(trainer, namespace) if compared else ():
            stack.enter_context(change)
        yield


def _changes(trainer: Any, namespace: str) -> Iterator[Any]:
    def part(name: str) -> ModuleType:
        return import_module(f"{namespace}.{name}")

    if not part("trainer.call").log.isEnabledFor(logging.DEBUG):
        yield from _direct_hooks(part("trainer.call"), part("profilers").PassThroughProfiler)
    yield _remembered_signature(part("loops.training_epoch_loop"))
    yield _stages_by_identity(part("trainer.states").RunningStage)
    yield _quick_check_without_clipping(part("core.module"))
    yield _no_moving_in_place(part("core.hooks"))
    module, overridden = trainer.lightning_module, part("utilities.model_helpers").is_overridden
    watchers = [owner for owner in (module, *trainer.callbacks) if overridden("on_before_backward", owner)]
    if not watchers and not overridden("backward", module):  # These hooks may change their copy of the loss in place.
        yield _undivided_loss(trainer.fit_loop.epoch_loop.automatic_optimization)


def _direct_hooks(call: ModuleType, no_profiler: type) -> list[Any]:
    """Some thirty hooks a step each get a debug message and a profiler's section, though nobody reads either."""
    stock_module, stock_strategy = call._call_lightning_module_hook, call._call_strategy_hook
    stock_callbacks = call._call_callback_hooks

    def module_hook(trainer: Any, hook_name: str, *args: Any, pl_module: Any = None, **kwargs: Any) -> Any:
        module = trainer.strategy.lightning_module
        if module is None or pl_module is not None or type(trainer.profiler) is not no_profiler:
            return stock_module(trainer, hook_name, *args, pl_module=pl_module, **kwargs)
        return _run(module, hook_name, getattr(module, hook_name), args, kwargs)

    def strategy_hook(trainer: Any, hook_name: str, *args: Any, **kwargs: Any) -> Any:
        strategy = trainer.strategy
        if type(trainer.profiler) is not no_profiler:
            return stock_strategy(trainer, hook_name, *args, **kwargs)
        return _run(strategy.lightning_module, hook_name, getattr(strategy, hook_name), args, kwargs)

    def callback_hooks(trainer: Any, hook_name: str, *args: Any, **kwargs: Any) -> None:
        module = trainer.strategy.lightning_module
        if module is None or kwargs or type(trainer.profiler) is not no_profiler:
            stock_callbacks(trainer, hook_name, *args, **kwargs)
            return
        args = (trainer, module, *args)
        for callback in trainer.callbacks:
            _run(module, hook_name, getattr(callback, hook_name), args, kwargs)

    return [
        replaced(call, "_call_lightning_module_hook", module_hook),
        replaced(call, "_call_strategy_hook", strategy_hook),
        replaced(call, "_call_callback_hooks", callback_hooks),
    ]


def _run(module: Any, name: str, hook: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not callable(hook):
        return None
    attributes = module.__dict__  # For `self.log`. `nn.Module` would check each time whether the name is a parameter.
    outer, attributes[_HOOK_NAME] = attributes[_HOOK_NAME], name
    result = hook(*args, **kwargs)
    attributes[_HOOK_NAME] = outer
    return result


def _remembered_signature(epoch_loop: ModuleType) -> Any:
    """Lightning inspects `training_step` anew for every batch."""
    stock = epoch_loop.is_param_in_hook_signature
    last: list[Any] = [None, False]

    def has_parameter(*args: Any, **kwargs: Any) -> Any:
        if last[0] != (args, kwargs):
            last[:] = (args, kwargs), stock(*args, **kwargs)
        return last[1]

    return replaced(epoch_loop, "is_param_in_hook_signature", has_parameter)


def _stages_by_identity(stages: Any) -> Any:
    """`trainer.training` compares two lower-cased strings, a dozen times a step."""
    stock = stages.__eq__
    return replaced(stages, "__eq__", lambda self, other: self is other or stock(self, other))


def _undivided_loss(optimization: Any) -> Any:
    """Without accumulation, the division by 1 only adds a node to the backward pass."""
    stock = optimization.output_result_cls

    class Result(stock):  # type: ignore[misc, valid-type]
        @classmethod
        def from_training_step_output(cls, output: Any, normalize: int = 1) -> Any:
            if normalize == 1 and type(output) is Tensor and output.grad_fn is not None:
                return stock(output)
            return stock.from_training_step_output(output, normalize)

    return replaced(optimization, "output_result_cls", Result)


def _quick_check_without_clipping(modules: ModuleType) -> Any:
    """Lightning validates the clipping settings in every step, even where there are none."""
    stock, by_norm = modules.LightningModule.clip_gradients, modules.GradClipAlgorithmType.NORM

    def clip_gradients(
        self: Any, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        trainer = self._trainer
        unset = gradient_clip_val is gradient_clip_algorithm is None
        if unset and trainer is not None and trainer.gradient_clip_val is trainer.gradient_clip_algorithm is None:
            trainer.precision_plugin.clip_gradients(optimizer, 0.0, by_norm)
        else:
            stock(self, optimizer, gradient_clip_val, gradient_clip_algorithm)

    return replaced(modules.LightningModule, "clip_gradients", clip_gradients)


def _no_moving_in_place(hooks: ModuleType) -> Any:
    """The usual batch on CPU is a list of tensors that are there already."""
    stock = hooks.move_data_to_device

    def move(batch: Any, device: Any) -> Any:
        usual = type(batch) is list and getattr(device, "type", None) == "cpu"
        if usual and all(type(part) is Tensor and part.is_cpu for part in batch):
            return batch.copy()
        return stock(batch, device)

    return replaced(hooks, "move_data_to_device", move)
