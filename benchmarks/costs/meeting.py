"""What a meeting point costs, where there is nothing else to an epoch but one step."""

import argparse
import time
from dataclasses import replace
from functools import partial
from statistics import median

import lightning as L

from benchmarks.contenders import Contender, fit, hogwild
from benchmarks.costs import synthetic
from benchmarks.processes import in_turns
from benchmarks.report import Report, ratio, spread, table
from benchmarks.workloads import Workload
from lightning_hogwild.compare.workers import Link

_WORKERS = 2
_WARM_UP = 3


class _EpochClock(L.Callback):
    """Times each epoch from its start to the next one's. It pauses there, so that contenders can take turns."""

    def __init__(self, link: Link) -> None:
        self._link, self._start = link, time.perf_counter()
        self.milliseconds: list[float] = []

    def on_train_epoch_start(self, trainer: L.Trainer, task: L.LightningModule) -> None:
        self.milliseconds.append(1000 * (time.perf_counter() - self._start))
        self._link.report()
        self._start = time.perf_counter()


def _time_epochs(workload: Workload, contender: Contender, link: Link) -> list[float]:
    clock = _EpochClock(link)
    fit(workload, contender, link.rank, [clock])
    return clock.milliseconds[_WARM_UP:]


def one_step_epochs(report: Report, args: argparse.Namespace) -> None:
    workload = replace(synthetic.vectors(args.tensors, _WORKERS), epochs=_WARM_UP + args.epochs)
    contenders = {
        "DDP": Contender("ddp", _WORKERS),
        "aliased": hogwild(_WORKERS, local_copy=False),
        "local copies": hogwild(_WORKERS, local_copy=True),
    }
    runs = {name: partial(_time_epochs, workload, contender) for name, contender in contenders.items()}
    times = {name: workers[0] for name, workers in in_turns(runs, _WORKERS).items()}
    for name, epochs in times.items():
        report.add({"suite": "meeting", "mode": name}, epoch_ms=median(epochs))
    table(
        f"An epoch of one step, with {_WORKERS} workers and {args.tensors:,} small tensors: median (range)",
        ["", "epoch, ms", "/ DDP"],
        ([name, spread(epochs), ratio(median(epochs), median(times["DDP"]))] for name, epochs in times.items()),
    )
