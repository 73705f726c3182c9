"""The private names of Fabric that its strategy uses. It has no Trainer to check them on, so they are checked here."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning_hogwild.launch.settings import TESTED

if TYPE_CHECKING:
    from lightning.fabric.strategies.ddp import DDPStrategy
else:
    DDPStrategy = object

NAMES = ("_configure_launcher", "_backward_sync_control")


class FabricHooks(DDPStrategy):
    """Calls two hooks of the strategy from ``DDPStrategy``'s private extension point."""

    _check_settings: Callable[[], None]
    _launch: Callable[..., Any]

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        for name in NAMES:
            if name not in vars(self) and not hasattr(super(), name):
                raise RuntimeError(
                    f"lightning_hogwild needs Fabric's DDPStrategy.{name}, which this release lacks. It is tested with "
                    f"{' and '.join(TESTED)}. Upgrade lightning_hogwild, or install one of those."
                )
        self._backward_sync_control = _NothingToSync()  # type: ignore[assignment]

    def _configure_launcher(self) -> None:
        self._check_settings()
        if self.world_size > 1:
            super()._configure_launcher()
            launcher: Any = self.launcher  # Fabric tests its class, and spawning pickles it: so no subclass.
            launcher.launch = partial(self._launch, partial(type(launcher).launch, launcher))


class _NothingToSync:
    def no_backward_sync(self, module: object, enabled: bool) -> AbstractContextManager[None]:
        return nullcontext()
