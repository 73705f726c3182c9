"""Changes to live objects that undo themselves, so that the Trainer is as it was after a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of one object, module or class for a while."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    _put(owner, name, {name: value})
    try:
        yield
    finally:
        _put(owner, name, before)


def _put(owner: object, name: str, entry: dict[str, object]) -> None:
    if isinstance(owner, type):
        setattr(owner, name, entry[name]) if entry else delattr(owner, name)
    elif entry:
        vars(owner).update(entry)
    else:
        vars(owner).pop(name, None)


@contextmanager
def subclassed(instance: Any, mixin: type, **attributes: object) -> Iterator[None]:
    """Puts ``mixin`` in front of one object's class for a while. The name stays, since profilers report it."""
    stock = type(instance)
    instance.__class__ = type(stock.__name__, (mixin, stock), attributes)
    try:
        yield
    finally:
        instance.__class__ = stock
