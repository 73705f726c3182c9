"""Changes to live objects that undo themselves, so that the Trainer is as it was after a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of one object for a while."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)


@contextmanager
def subclassed(instance: Any, mixin: type, **attributes: object) -> Iterator[None]:
    """Puts ``mixin`` in front of one object's class for a while. The name stays, since profilers report it."""
    stock = type(instance)
    instance.__class__ = type(stock.__name__, (mixin, stock), attributes)
    try:
        yield
    finally:
        instance.__class__ = stock
