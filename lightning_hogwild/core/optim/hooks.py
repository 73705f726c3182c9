"""Finds the moment at which an optimizer's update begins."""

from collections.abc import Callable
from typing import Any


def after_gradients(function: Callable[[], None], args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """For an optimizer's pre-hook. Under Lightning the gradients are computed inside ``step``, by its closure."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        function()
        return None

    def closure_then_function(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        function()
        return loss

    if len(args) > 1:
        return (args[0], closure_then_function, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure_then_function}
