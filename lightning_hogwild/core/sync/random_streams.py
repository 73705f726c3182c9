"""Keeps equal random streams equal, as they stay under DDP, when the workers train different numbers of batches.

A sampler that shuffles with a global generator needs that, or the workers' shards would overlap in the next epoch.
"""

import pickle
import random
import zlib
from typing import Any

import numpy as np
import torch

from lightning_hogwild.core.workers.team import Team

_GENERATORS: list[tuple[Any, Any]] = [
    (lambda: torch.get_rng_state().numpy(), lambda state: torch.set_rng_state(torch.from_numpy(state))),
    (np.random.get_state, np.random.set_state),
    (random.getstate, random.setstate),
]


def checksums() -> list[int]:
    return [zlib.crc32(pickle.dumps(get())) for get, _ in _GENERATORS]


def level(before: list[int], batches: object, source: int, team: Team) -> None:
    """All workers call it, with the :func:`checksums` from when they last met, and what they have trained since."""
    reports = team.gather((before, batches))
    if any(theirs != batches for _, theirs in reports):
        states = team.gather_by_rank([get() for get, _ in _GENERATORS])
        for index, (_, set_state) in enumerate(_GENERATORS):
            if all(theirs[index] == before[index] for theirs, _ in reports):
                set_state(states.get(source, states[0])[index])
