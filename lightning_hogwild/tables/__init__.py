"""Sparse tables that stay in host memory while the rest of the model is on a device."""

from lightning_hogwild.tables.meta import (
    UntouchedState,
    give_memory,
    give_memory_to_state,
    initialise,
    loading_into_meta,
)
from lightning_hogwild.tables.placement import (
    left_in_place,
    move_state_to_parameters,
    moving_to_device,
    naming_host_tables,
    release_tables,
    sparse_tables,
    state_kept_on_host,
)

__all__ = [
    "UntouchedState",
    "give_memory",
    "give_memory_to_state",
    "initialise",
    "left_in_place",
    "loading_into_meta",
    "move_state_to_parameters",
    "moving_to_device",
    "naming_host_tables",
    "release_tables",
    "sparse_tables",
    "state_kept_on_host",
]
