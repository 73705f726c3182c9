"""Changes to live objects that undo themselves, so that the Trainer is as it was after a run."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of one object or module for a while."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)


def preceded(owner: object, name: str, first: Callable[[], None]) -> AbstractContextManager[None]:
    """Runs ``first`` before each call of one object's method, for a while."""
    method = getattr(owner, name)

    def both(*args: Any, **kwargs: Any) -> Any:
        first()
        return method(*args, **kwargs)

    return replaced(owner, name, both)


def followed(owner: object, name: str, last: Callable[[], None]) -> AbstractContextManager[None]:
    """Runs ``last`` after each call of one object's method that doesn't raise, for a while."""
    method = getattr(owner, name)

    def both(*args: Any, **kwargs: Any) -> None:
        method(*args, **kwargs)
        last()

    return replaced(owner, name, both)


@contextmanager
def subclassed(instance: Any, *mixins: type, **attributes: object) -> Iterator[None]:
    """Puts ``mixins`` in front of one object's class for a while. The name stays, since profilers report it."""
    stock = type(instance)
    instance.__class__ = type(stock.__name__, (*mixins, stock), attributes)
    try:
        yield
    finally:
        instance.__class__ = stock
