"""Speeds up the note that Lightning leaves on the module around every hook."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def fast_hook_names(module: Any) -> Iterator[None]:
    """Lightning sets one attribute some forty times a step, and ``nn.Module`` checks each time if it is a parameter."""
    base: Any = next(kind for kind in reversed(type(module).__mro__) if kind.__name__ == "LightningModule")
    if "__setattr__" in vars(base):
        yield
        return

    def set_attribute(self: Any, name: str, value: Any) -> None:
        if name == "_current_fx_name":
            self.__dict__[name] = value
        else:
            super(base, self).__setattr__(name, value)

    base.__setattr__ = set_attribute
    try:
        yield
    finally:
        del base.__setattr__
