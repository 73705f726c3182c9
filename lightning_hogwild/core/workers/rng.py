"""Random streams that differ between workers while they train, and stay as they were everywhere else."""

import random
from functools import partial
from typing import Any

import numpy as np
import torch


class WorkerRNG:
    """Swaps the global generators of torch, the worker's device, NumPy and ``random`` for this worker's own.

    Splits and samplers need the common streams, which ``seed_everything`` makes equal on all workers. Dropout and
    augmentation need different ones.
    """

    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self._device = rank, device
        self._uses_own = False
        self._unused: tuple[Any, ...] | None = None  # The states that are swapped out.
        self.worker_init_fn = partial(_seed_loader_worker, rank)
        """For a DataLoader, whose workers get their seed from the common stream, and so the same on all ranks."""

    def use_own(self) -> None:
        if self._unused is None:
            # From a copy, since a worker without batches never comes here, and its common stream must stay the same.
            common = torch.Generator().set_state(torch.get_rng_state())
            seed = int(torch.randint(2**62, (), generator=common, device="cpu"))
            self._unused, self._uses_own = _get_states(self._device), True
            _seed(seed, self._rank, on_devices=self._device.type != "cpu")
        elif not self._uses_own:
            self._swap()

    def use_common(self) -> None:
        if self._uses_own:
            self._swap()

    def _swap(self) -> None:
        assert self._unused is not None
        (cpu, on_device, numpy, python), self._unused = self._unused, _get_states(self._device)
        torch.set_rng_state(cpu)
        if on_device is not None:
            torch.get_device_module(self._device).set_rng_state(on_device, self._device)
        np.random.set_state(numpy)
        random.setstate(python)
        self._uses_own = not self._uses_own


def _seed_loader_worker(rank: int, _worker_id: int) -> None:
    _seed(torch.initial_seed(), rank)


def _seed(seed: int, rank: int, *, on_devices: bool = False) -> None:
    for_torch, for_numpy, for_python = map(int, np.random.SeedSequence([seed, rank]).generate_state(3))
    (torch if on_devices else torch.default_generator).manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)


def _get_states(device: torch.device) -> tuple[Any, ...]:
    on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return torch.get_rng_state(), on_device, np.random.get_state(), random.getstate()
