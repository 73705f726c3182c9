"""Tells the samplers that Lightning puts in from the user's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from lightning_hogwild.launch.patching import replaced


class InjectedSamplers:
    def __init__(self) -> None:
        self._by_loader: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()

    def of(self, loader: object) -> Any:
        """The sampler that Lightning gave this loader, or None."""
        return self._find(loader)[0]

    def original(self, loader: object) -> Any:
        """The user's loader from which Lightning made this one, or else the loader itself."""
        return self._find(loader)[1]

    def _find(self, loader: object) -> tuple[Any, Any]:
        return next((entry for known, entry in self._by_loader.items() if known is loader), (None, loader))

    @contextmanager
    def recording(self, trainer: Any) -> Iterator[None]:
        connector = trainer._data_connector
        stock_prepare, stock_resolve = connector._prepare_dataloader, connector._resolve_sampler
        made: list[Any] = []

        def resolve(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
            if (sampler := stock_resolve(dataloader, *args, **kwargs)) is not dataloader.sampler:
                made.append(sampler)
            return sampler

        def prepare(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
            loader = stock_prepare(dataloader, *args, **kwargs)
            if made:
                self._by_loader[loader] = made.pop(), dataloader
            return loader

        with replaced(connector, "_resolve_sampler", resolve), replaced(connector, "_prepare_dataloader", prepare):
            yield
