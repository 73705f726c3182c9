"""Where the strategy puts the module and the optimizers' state, with and without ``host_tables``."""

from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any

from typing_extensions import override

from lightning_hogwild import tables
from lightning_hogwild.core import Options
from lightning_hogwild.launch import settings

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy
else:
    DDPStrategy = object


class Placement(DDPStrategy):
    _options: Options

    @property
    def _module(self) -> Any:
        return self.lightning_module

    @override
    def setup(self, trainer: Any) -> None:
        with ExitStack() as self._until_set_up:
            super().setup(trainer)

    @override
    def model_to_device(self) -> None:
        module, host_tables = self._module, self._options.host_tables
        with tables.moving_to_device(module, self.root_device, host_tables=host_tables):
            super().model_to_device()
        if host_tables:
            settings.warn_of_no_tables(module)
            if self.world_size == 1 or module.trainer.state.fn != "fit":  # Otherwise they are filled when shared.
                tables.materialise_privately(module)

    @override
    def setup_optimizers(self, trainer: Any) -> None:
        module = self._module
        with tables.LazyZeroState(module) if self._options.host_tables else tables.explaining_lack_of_memory(module):
            super().setup_optimizers(trainer)

    @override
    def setup_precision_plugin(self) -> None:
        """The last hook before ``setup`` moves all optimizer state to the device."""
        super().setup_precision_plugin()
        if self._options.host_tables:
            self._until_set_up.enter_context(tables.state_kept_on_host(self.optimizers, self._module))

    @override
    def load_model_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with tables.loading_into_meta(self._module) if self._options.host_tables else nullcontext():
            super().load_model_state_dict(*args, **kwargs)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if not self._options.host_tables:
            super().load_optimizer_state_dict(checkpoint)
            return
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)
            tables.move_state_to_parameters(optimizer)

    @override
    def teardown(self) -> None:
        if self._module is None or not self._options.host_tables:
            super().teardown()
            return
        tables.release_tables(self._module)
        with tables.left_in_place(self._module):  # After an error, one may still be on the meta device.
            super().teardown()
