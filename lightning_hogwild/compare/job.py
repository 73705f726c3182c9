"""Loads the user's function, and checks what it returns. Only workers do that, since it may use CUDA."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn
from unittest import mock

import lightning.pytorch
import pytorch_lightning

_NAMESPACES = (lightning.pytorch, pytorch_lightning)
_RETURN = (
    "Return `module, datamodule` or `module, train_loader, val_loader`, and after those a dict of Trainer arguments if "
    "you need any."
)


class UsageError(Exception):
    """A mistake of the user's. Its text gives the remedy."""


@dataclass
class Job:
    pytorch: Any  # The namespace of Lightning that the module is from.
    module: Any
    data: dict[str, Any]  # The arguments of `fit`.
    arguments: dict[str, Any]  # The Trainer's.


def split_target(target: str) -> tuple[str, str]:
    """The file or module, and the function's name."""
    source, _, name = target.rpartition(":")
    if not (source and name.isidentifier()):
        raise UsageError(f"Name a file and a function in it, as in train.py:build. {target!r} is not of that form.")
    if _is_path(source) and not Path(source).expanduser().is_file():
        raise UsageError(
            f"There is no file {source!r} in {str(Path.cwd())!r}. Give its path, as in src/train.py:{name}."
        )
    return source, name


def build_job(target: str, seed: int) -> Job:
    source, name = split_target(target)
    lightning.seed_everything(seed, verbose=False)  # The script may draw as it is imported.
    with ExitStack() as stack:
        for pytorch in _NAMESPACES:
            stack.enter_context(mock.patch.object(pytorch.Trainer, "fit", _refuse_to_fit))
        script = _import(source)
        if not callable(build := getattr(script, name, None)):
            own = [key for key, value in vars(script).items() if getattr(value, "__module__", "") == script.__name__]
            functions = ", ".join(key for key in own if inspect.isfunction(getattr(script, key))) or "none"
            raise UsageError(f"{source!r} has no function {name!r}. Its functions are: {functions}.")
        try:
            inspect.signature(build).bind()
        except TypeError:
            raise UsageError(f"`{name}` is called without arguments. Give all its parameters defaults.") from None
        return _job_of(build(), name)


def _is_path(source: str) -> bool:
    return not all(part.isidentifier() for part in source.split(".")) or source.endswith(".py")


def _import(source: str) -> ModuleType:
    sys.argv[:] = [source]  # The script may parse them as it is imported.
    if not _is_path(source):
        try:
            return importlib.import_module(source)
        except ModuleNotFoundError as error:
            if not f"{source}.".startswith(f"{error.name}."):
                raise
            raise UsageError(f"There is no module {source!r}. For a file, write {source}.py.") from None
    path = Path(source).expanduser().resolve()
    sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem not in sys.modules else "hogwild_compared_script"
    if (spec := importlib.util.spec_from_file_location(name, path)) is None or spec.loader is None:
        raise UsageError(f"{source!r} is not a Python file. Put the function into one that ends in .py.")
    sys.modules[name] = script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


def _refuse_to_fit(*_: Any, **__: Any) -> NoReturn:
    raise UsageError(
        "The script calls `trainer.fit` as it is imported, or in the function. Put that call under "
        '`if __name__ == "__main__":`.'
    )


def _job_of(returned: Any, name: str) -> Job:
    parts = list(returned) if isinstance(returned, tuple | list) else [returned]
    got = f"`{name}` returned {', '.join(type(part).__name__ for part in parts) or 'nothing'}."
    inner = getattr(parts[0], "_orig_mod", parts[0]) if parts else None  # It may be compiled.
    pytorch = next((one for one in _NAMESPACES if isinstance(inner, one.LightningModule)), None)
    if pytorch is None:
        raise UsageError(f"{got} The first must be a LightningModule. {_RETURN}")
    module, *rest = parts
    if rest and isinstance(rest[0], pytorch.LightningDataModule):
        data, rest = {"datamodule": rest[0]}, rest[1:]
    elif rest and any(isinstance(rest[0], one.LightningDataModule) for one in _NAMESPACES):
        raise UsageError(f"{got} Import both from the same one of `lightning.pytorch` and `pytorch_lightning`.")
    elif len(rest) > 1 and all(map(_is_loader, rest[:2])):
        data, rest = {"train_dataloaders": rest[0], "val_dataloaders": rest[1]}, rest[2:]
    else:
        raise UsageError(f"{got} {_RETURN}")
    if len(rest) > 1 or (rest and not isinstance(rest[0], Mapping | None)):
        raise UsageError(f"{got} {_RETURN}")
    arguments = dict(rest[0] or {}) if rest else {}
    if unknown := [key for key in arguments if key not in inspect.signature(pytorch.Trainer).parameters]:
        raise UsageError(f"`{name}` returned the argument {unknown[0]!r}, which the Trainer doesn't have. Remove it.")
    return Job(pytorch, module, data, arguments)


def _is_loader(value: object) -> bool:
    """Lightning also takes a dict of loaders, which the Trainer's arguments must not be mistaken for."""
    if isinstance(value, Mapping):
        return bool(value) and all(hasattr(one, "dataset") for one in value.values())
    return isinstance(value, Iterable) and not isinstance(value, str)
