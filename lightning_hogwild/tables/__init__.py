"""Sparse tables that stay in host memory while the rest of the model is on a device."""

from lightning_hogwild.tables.meta import (
    LazyZeroState,
    loading_into_meta,
    materialise,
    materialise_privately,
    materialise_state,
    require_no_lost_values,
)
from lightning_hogwild.tables.placement import (
    explaining_lack_of_memory,
    left_in_place,
    move_state_to_parameters,
    moving_to_device,
    release_tables,
    sparse_tables,
    state_kept_on_host,
)

__all__ = [
    "LazyZeroState",
    "explaining_lack_of_memory",
    "left_in_place",
    "loading_into_meta",
    "materialise",
    "materialise_privately",
    "materialise_state",
    "move_state_to_parameters",
    "moving_to_device",
    "release_tables",
    "require_no_lost_values",
    "sparse_tables",
    "state_kept_on_host",
]
