"""How the time of a step depends on the size of a table, and on the number of workers."""

import argparse
import time
from functools import partial
from statistics import mean
from typing import Any

import lightning as L

from benchmarks.contenders import Contender, fit, hogwild
from benchmarks.costs import synthetic
from benchmarks.measure import measure
from benchmarks.processes import in_turns
from benchmarks.report import Report, ratio, spread, table
from benchmarks.workloads import Workload
from lightning_hogwild.compare.plan import WARM_UP_BATCHES
from lightning_hogwild.compare.workers import Link
from lightning_hogwild.core.optim.hooks import after_gradients

_TENSORS = 500
_STEPS_PER_TURN = 4


def table_size(report: Report, args: argparse.Namespace) -> None:
    workers, sizes = 2, (args.rows, 10 * args.rows)
    for repeat in range(args.repeats):
        for rows in sizes:
            workload = synthetic.random_links(rows, workers * (WARM_UP_BATCHES + args.table_steps))
            result = measure(workload, hogwild(workers, local_copy=False), repeat, [workers * WARM_UP_BATCHES])
            labels = {"suite": "table-size", "rows": rows, "repeat": repeat}
            report.add(labels, step_ms=1000 * result.seconds / args.table_steps)
    medians = {rows: report.median("step_ms", rows=rows) for rows in sizes}
    table(
        f"A step of {workers} workers on an aliased table: median (range) of {args.repeats}",
        ["rows", "step, ms", "ratio"],
        ([f"{n:,}", spread(report.values("step_ms", rows=n)), ratio(medians[n], medians[args.rows])] for n in sizes),
    )


class _CpuClock(L.Callback):
    """Notes this process's CPU time where each forward pass starts, and around each of the optimizer's own updates.

    It pauses as a forward pass starts, so that contenders can take turns.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self.starts: list[float] = []
        self.gradients: list[float] = []  # Where they are ready.
        self.updates: list[float] = []
        self.ends: list[float] = []

    def on_train_start(self, trainer: L.Trainer, task: L.LightningModule) -> None:
        task.network.register_forward_pre_hook(self._start)
        self._update = trainer.optimizers[0].register_step_pre_hook(self._wrap_closure)
        self._end = trainer.optimizers[0].register_step_post_hook(lambda *_: self.ends.append(time.process_time()))

    def on_before_optimizer_step(self, *_: object) -> None:
        self.gradients.append(time.process_time())

    def _wrap_closure(self, optimizer: object, args: Any, kwargs: Any) -> Any:
        return after_gradients(lambda: self.updates.append(time.process_time()), args, kwargs)

    def _start(self, *_: object) -> None:
        self._update.hooks_dict_ref().move_to_end(self._update.id)  # After the hook that copies the weights.
        self._end.hooks_dict_ref().move_to_end(self._end.id, last=False)  # Before the hook that exchanges.
        self.starts.append(time.process_time())
        if len(self.starts) % _STEPS_PER_TURN == 0:
            self._link.report()


def _time_steps(workload: Workload, contender: Contender, link: Link) -> tuple[float, float]:
    """Mean CPU ms of a whole step, and of its part from the gradients to the next forward pass, less the update."""
    clock = _CpuClock(link)
    fit(workload, contender, link.rank, [clock])
    first, *starts = clock.starts[WARM_UP_BATCHES:]
    marks = (times[WARM_UP_BATCHES:-1] for times in (clock.gradients, clock.updates, clock.ends))
    around = [update - ready + start - end for ready, update, end, start in zip(*marks, starts, strict=True)]
    return 1000 * (starts[-1] - first) / len(around), 1000 * mean(around)


def overhead(report: Report, args: argparse.Namespace) -> None:
    """CPU time, since workers may outnumber cores. The reference is as many unrelated single-device runs at once."""
    rows, steps = [], WARM_UP_BATCHES + args.steps + 1
    for count in args.workers:
        contenders = {
            "no strategy": Contender("single"),
            "default": hogwild(count),
            "aliased": hogwild(count, local_copy=False),
            "local copies": hogwild(count, local_copy=True),
        }
        runs = {
            name: partial(_time_steps, synthetic.deep(_TENSORS, contender.workers * steps), contender)
            for name, contender in contenders.items()
        }
        times = {name: tuple(map(mean, zip(*each, strict=True))) for name, each in in_turns(runs, count).items()}
        for name, (step, between) in times.items():
            report.add({"suite": "overhead", "workers": count, "mode": name}, step_ms=step, between_ms=between)
            plain_step, plain_between = times["no strategy"]
            own = between - plain_between
            rows.append([count, name, f"{step:.2f}", ratio(step, plain_step), f"{own:.2f}", f"{own / plain_step:.1%}"])
    header = ["workers", "", "step, ms", "/ no strategy", "added around the update, ms", "of a step with no strategy"]
    table(f"CPU time per step on a network of {_TENSORS} tensors: mean over workers and steps", header, rows)
