"""What the size of a table costs with `host_tables=True`: memory at start-up, a step, and an epoch's end."""

import argparse
import time
from dataclasses import replace
from functools import partial
from statistics import median

import lightning as L
from torch import nn

from benchmarks.contenders import fit, hogwild
from benchmarks.costs import synthetic
from benchmarks.costs.memory import watch
from benchmarks.processes import in_turns
from benchmarks.report import Report, ratio, table
from benchmarks.workloads import Workload
from examples.wordnet import DIMENSIONS, Embeddings
from lightning_hogwild.compare.workers import Link

_STEPS, _WARM_UP = 100, 2  # Steps in an epoch, and epochs.


def _on_meta(rows: int) -> nn.Module:
    network = Embeddings(1)
    network.table = nn.Embedding(rows, DIMENSIONS, sparse=True, device="meta")
    return network


def _workload(megabytes: int, batches: int) -> Workload:
    rows = megabytes * 10**6 // (4 * DIMENSIONS)
    return replace(synthetic.random_links(rows, batches), build=partial(_on_meta, rows), rate=0.01)


class _Clock(L.Callback):
    """An epoch's end runs from this worker's last batch to its next, less the pause in which the tables take turns."""

    def __init__(self, link: Link) -> None:
        self._link, self._last, self._paused = link, time.perf_counter(), 0.0
        self.steps: list[float] = []
        self.ends: list[float] = []

    def on_train_epoch_start(self, trainer: L.Trainer, task: L.LightningModule) -> None:
        start = time.perf_counter()
        self._link.report()
        self._paused = time.perf_counter() - start

    def on_train_batch_start(self, trainer: L.Trainer, task: L.LightningModule, batch: object, index: int) -> None:
        last, self._last = self._last, time.perf_counter()
        if index == 0:
            self.ends.append(self._last - last - self._paused)
            self._first = self._last

    def on_train_batch_end(self, trainer: L.Trainer, *_: object) -> None:
        self._last = time.perf_counter()
        if trainer.is_last_batch:
            self.steps.append((self._last - self._first) / _STEPS)


def _time(workload: Workload, link: Link) -> tuple[list[float], list[float]]:
    fit(workload, hogwild(2, host_tables=True), link.rank, [clock := _Clock(link)])
    return clock.steps[_WARM_UP:], clock.ends[_WARM_UP:]


def table_sizes(report: Report, args: argparse.Namespace) -> None:
    sizes = {f"{size:,} MB": size for size in (args.table_mb // 10, args.table_mb)}
    workloads = {
        name: replace(_workload(size, 2 * _STEPS), epochs=_WARM_UP + args.epochs) for name, size in sizes.items()
    }
    times = {}
    for name, workers in in_turns({name: partial(_time, one) for name, one in workloads.items()}, 2).items():
        (steps, ends), (_, others) = workers
        # The worker that ends its epoch last waits for nobody.
        times[name] = {"step_ms": 1000 * median(steps), "end_ms": 1000 * median(map(min, ends, others))}
        report.add({"suite": "host-tables", "table": name}, **times[name])
    small, large = times.values()
    table(
        "Two workers with a host table, medians in ms",
        ["", *sizes, "ratio"],
        (
            [what, f"{small[key]:.2f}", f"{large[key]:.2f}", ratio(large[key], small[key])]
            for what, key in (("a step", "step_ms"), ("an epoch's end", "end_ms"))
        ),
    )


def start_up(report: Report, args: argparse.Namespace) -> None:
    peaks = [
        watch(
            report, {"suite": "meta-memory", "table": f"{size} MB"}, _workload(size, 24), hogwild(4, host_tables=True)
        )
        for size in (1, args.table_mb)
    ]
    table(
        f"Peak PSS in MB of 4 workers with a {args.table_mb:,} MB table from the meta device",
        ["", "tiny table", "large table", "difference"],
        (
            [phase, *(f"{n:,.0f}" for n in (tiny, peaks[1][phase], peaks[1][phase] - tiny))]
            for phase, tiny in peaks[0].items()
        ),
    )
