"""Divides the machine's cores among the workers."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_CGROUP = Path("/sys/fs/cgroup")
_THREADS_AT_IMPORT = torch.get_num_threads()
_OMP_PAUSE_HARD = 2


def usable_cores() -> int:
    """The cores that affinity and the container's quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # No such file, or "max" for no limit.
            quota, period = map(int, " ".join((_CGROUP / name).read_text() for name in names).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


@contextmanager
def divided_threads(workers: int, *, forking: bool) -> Iterator[None]:
    """Sets the thread count for this process and those that it starts. A count that the user has set stands."""
    before, variable = torch.get_num_threads(), os.environ.get("OMP_NUM_THREADS")
    threads = before if variable or _chosen_by_user(before) else min(before, max(1, usable_cores() // workers))
    if forking and not _end_openmp_threads():
        threads = 1
    os.environ["OMP_NUM_THREADS"] = variable or str(threads)
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        if variable is None:
            os.environ.pop("OMP_NUM_THREADS", None)


def _chosen_by_user(threads: int) -> bool:
    """torch starts with a thread for each logical or physical core, and doesn't record a change."""
    logical = [os.cpu_count() or 1, *([len(os.sched_getaffinity(0))] if hasattr(os, "sched_getaffinity") else [])]
    defaults = {*logical, *(cores // 2 for cores in logical)}
    return threads != _THREADS_AT_IMPORT or threads not in defaults or "MKL_NUM_THREADS" in os.environ


def _end_openmp_threads() -> bool:
    """A forked child hangs in its first parallel region if the parent's OpenMP threads were alive."""
    try:
        return bool(ctypes.CDLL(None).omp_pause_resource_all(_OMP_PAUSE_HARD) == 0)
    except AttributeError:
        return False
