"""Tells a function that runs at exit why the script has ended."""

import inspect
import sys
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from lightning_hogwild.launch.patching import replaced


class _Exit(SystemExit):
    """Python keeps the last error for such a function, unless it is a ``SystemExit``."""

    def __getattribute__(self, name: str) -> Any:
        frame = inspect.currentframe()
        if name == "code" and frame and frame.f_back is None:  # Python itself asks, so nobody has caught it.
            sys.last_value = self
        return super().__getattribute__(name)


def exits_noted() -> AbstractContextManager[None]:
    def exit(code: object = None) -> NoReturn:
        raise _Exit(code)

    return replaced(sys, "exit", exit)


def reason_for_exit() -> BaseException | None:
    """An interactive session outlives its errors."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
