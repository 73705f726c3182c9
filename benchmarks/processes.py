"""The workers of a benchmark: those of the package's comparison, on several hosts and with a gauge of memory."""

import contextlib
import os
import signal
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from benchmarks.network import Host
from examples.demo import quieten_lightning
from lightning_hogwild.compare import workers
from lightning_hogwild.compare.workers import Link
from lightning_hogwild.core import return_free_memory

_SAMPLING_SECONDS = 0.05


def memory() -> int:
    """Bytes of PSS over this process and its descendants. Where the system has no PSS, shared pages are left out."""
    import psutil  # Only here, so that the GPU benchmark runs without it.

    return_free_memory()  # What this process has freed must not be charged to a run.
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            info = process.memory_full_info()
            total += getattr(info, "pss", info.uss)
    return total


class Workers(workers.Workers):
    def __init__(
        self, function: Callable[[Link], Any], count: int, hosts: tuple[Host, ...] = (), start_method: str = "fork"
    ) -> None:
        super().__init__(partial(_on_host, function, count, hosts or (Host(),)), count, start_method)
        self.peak_memory = 0

    def collect_watching_memory(self) -> list[Any]:
        """Sets `peak_memory`, and spoils any timing."""
        self.peak_memory = 0
        return self.collect(on_progress=self._measure, pause=_SAMPLING_SECONDS)

    def _measure(self, _: object) -> None:
        """A page that changes hands while PSS is added up would count more than once, so the workers are stopped."""
        try:
            for process in self._processes:
                os.kill(process.pid, signal.SIGSTOP)
            self.peak_memory = max(self.peak_memory, memory())
        finally:
            for process in self._processes:
                os.kill(process.pid, signal.SIGCONT)


def in_turns(functions: Mapping[str, Callable[[Link], Any]], count: int) -> dict[str, list[Any]]:
    """Runs each function in workers of its own, and returns their results. One group runs at a time.

    A group passes the turn on when all its workers report None. The speed of a shared machine drifts within seconds,
    and this way all groups meet nearly the same machine.
    """
    with contextlib.ExitStack() as stack:
        groups, reports = {}, {}
        for name, function in functions.items():
            groups[name] = stack.enter_context(Workers(function, count))
            reports[name] = groups[name].collect()
        while running := [name for name in groups if reports[name][0] is None]:
            for name in running:
                groups[name].answer()
                reports[name] = groups[name].collect()
    return reports


def _on_host(function: Callable[[Link], Any], count: int, hosts: tuple[Host, ...], link: Link) -> Any:
    node, local_rank = divmod(link.rank, count // len(hosts))
    hosts[node].enter()
    os.environ.update(MASTER_ADDR=hosts[0].address, GLOO_SOCKET_IFNAME=hosts[node].interface)
    os.environ.update(NODE_RANK=str(node), LOCAL_RANK=str(local_rank))
    quieten_lightning()
    warnings.filterwarnings("ignore", message=".*but have no `val_dataloader`")
    return function(link)
