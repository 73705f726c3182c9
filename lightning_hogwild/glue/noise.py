"""Random streams that differ between workers while they train, and stay as they were everywhere else."""

import random
from typing import Any

import numpy as np
import torch


class Noise:
    """Swaps the global generators of torch, NumPy and ``random`` for this worker's own.

    Splits and samplers need the common streams, which ``seed_everything`` makes equal on all workers. Dropout and
    augmentation need different ones. A GPU's generator becomes the worker's own for good.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._common: Any = None
        self._own: Any = None

    def use_own(self) -> None:
        if self._common is not None:
            return
        if self._own is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
            self._common = _get_states()
            _seed(seed, self._rank)
        else:
            self._common = _get_states()
            _set_states(self._own)

    def use_common(self) -> None:
        if self._common is not None:
            self._own = _get_states()
            _set_states(self._common)
            self._common = None


def seed_loader_worker(rank: int, _worker_id: int) -> None:
    """A ``worker_init_fn``. Loader workers get their seed from the common stream, so it is the same on all ranks."""
    _seed(torch.initial_seed(), rank)


def _seed(seed: int, rank: int) -> None:
    for_torch, for_numpy, for_python = map(int, np.random.SeedSequence([seed, rank]).generate_state(3))
    torch.manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)


def _get_states() -> tuple[Any, Any, Any]:
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def _set_states(states: tuple[Any, Any, Any]) -> None:
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])
