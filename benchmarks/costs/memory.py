"""The memory of an aliased table and of a local copy: PSS over all processes, in each phase of a run."""

import argparse
from dataclasses import replace
from functools import partial

import lightning as L
import torch

from benchmarks.contenders import Contender, fit, hogwild
from benchmarks.costs import synthetic
from benchmarks.processes import Workers, memory
from benchmarks.report import Report, table
from benchmarks.workloads import Workload
from examples.wordnet import DIMENSIONS
from lightning_hogwild.compare.workers import Link

_PHASES = ("start-up", "training", "validation", "tear-down")
_STEPS = 6


class _Phases(L.Callback):
    """Reports the end of each phase. A phase lasts until the next one's first batch, so no moment goes unwatched."""

    def __init__(self, link: Link) -> None:
        self._link, self._phase = link, "start-up"

    def begin(self, phase: str | None, task: L.LightningModule | None = None) -> None:
        if phase != self._phase:
            if task is not None:
                with torch.no_grad():  # PSS misses shared pages that no process has touched since they were mapped.
                    for parameter in task.parameters():
                        parameter.sum()
            self._link.report((self._phase, phase))
            self._phase = phase

    def on_train_batch_start(self, trainer: L.Trainer, task: L.LightningModule, *_: object) -> None:
        self.begin("training", task)

    def on_validation_batch_start(self, trainer: L.Trainer, task: L.LightningModule, *_: object) -> None:
        self.begin("validation", task)

    def on_train_end(self, trainer: L.Trainer, task: L.LightningModule) -> None:
        self.begin("tear-down", task)


def _train(workload: Workload, contender: Contender, link: Link) -> None:
    phases = _Phases(link)
    fit(workload, contender, link.rank, [phases], validate=True)
    phases.begin(None)


def watch(report: Report, labels: dict[str, str], workload: Workload, contender: Contender) -> dict[str, float]:
    """The peak of each phase in MB, above this process's own."""
    idle, peaks = memory(), {}
    with Workers(partial(_train, replace(workload, epochs=2), contender), contender.workers) as workers:
        following = _PHASES[0]
        while following is not None:
            phase, following = workers.collect_watching_memory()[0]
            peaks[phase] = max(peaks.get(phase, 0.0), (workers.peak_memory - idle) / 1e6)
            workers.answer()
        workers.results()
    report.add(labels, **peaks)
    return peaks


def aliased_table(report: Report, args: argparse.Namespace) -> None:
    workers, peaks = 4, {}
    for name, rows in (("tiny", 1000), ("large", args.table_mb * 10**6 // (4 * DIMENSIONS))):
        workload = synthetic.random_links(rows, workers * _STEPS)
        labels = {"suite": "table-memory", "table": name}
        peaks[name] = watch(report, labels, workload, hogwild(workers, local_copy=False))
    tiny, large = peaks.values()
    table(
        f"Peak PSS in MB of {workers} workers with an aliased table",
        ["", "tiny table", f"{args.table_mb:,} MB table", "difference", "in tables"],
        (
            [phase, *(f"{size:,.0f}" for size in (tiny[phase], large[phase], more)), f"{more / args.table_mb:.2f}"]
            for phase in _PHASES
            for more in [large[phase] - tiny[phase]]
        ),
    )


def local_copy(report: Report, args: argparse.Namespace) -> None:
    """Aliased workers have the shared model, gradients and momentum too, so the difference is the local copies."""
    workers, tensors, columns = 2, 4, 1000
    workload = synthetic.matrices(tensors, args.copy_mb * 10**6 // (4 * tensors * columns), columns, workers * _STEPS)
    workload = replace(workload, optimizer="momentum")
    aliased, copies = (
        watch(report, {"suite": "copy-memory", "mode": mode}, workload, hogwild(workers, local_copy=copy))
        for mode, copy in (("aliased", False), ("local copies", True))
    )
    rows = []
    for phase in _PHASES:
        models = (copies[phase] - aliased[phase]) / (workers * args.copy_mb)
        rows.append([phase, f"{aliased[phase]:,.0f}", f"{copies[phase]:,.0f}", f"{models:.2f}"])
    header = ["", "aliased", "local copies", "more copies for each worker, its own included"]
    table(f"Peak PSS in MB of {workers} workers with {args.copy_mb} MB of parameters", header, rows)
