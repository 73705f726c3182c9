"""What a worker's death costs under `min_workers`, and what that option costs while nobody dies.

Workers train an MLP on Fashion-MNIST, and one is killed in the middle of the run. The stall is the longest time between
two batches of a living worker, from the kill until all of them have trained 20 more. That covers dealing the dead
worker's batches anew, which the figure "noticed" times.
"""

import argparse
import ctypes
import multiprocessing
import os
import signal
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import lightning as L
import torch

from benchmarks import workloads
from benchmarks.contenders import fit, hogwild
from benchmarks.measure import measure_in_turns
from benchmarks.report import Parser, Report, accuracy_against, ratios_by_run, spread, table
from benchmarks.workloads import Workload
from examples.demo import quieten_lightning
from lightning_hogwild.compare.plan import WARM_UP_BATCHES

BATCHES_WATCHED, TURNS = 20, 12


class _Killing(L.Callback):
    """Kills the last worker at one of its batches, and times the others from then on."""

    def __init__(self, batch: int | None, workers: int, scored: torch.nn.Module) -> None:
        self._batch, self._scored = batch, scored
        self._batches, self._watched, self._last = 0, 0, 0.0
        self._killed_at = multiprocessing.RawValue(ctypes.c_double)
        self.stalls, self.noticed = (multiprocessing.RawArray(ctypes.c_double, workers) for _ in range(2))

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        now, rank, killed_at = time.monotonic(), trainer.global_rank, self._killed_at.value
        self._batches += 1
        if self._batches == self._batch and rank == trainer.world_size - 1:
            self._killed_at.value = now
            os.kill(os.getpid(), signal.SIGKILL)
        if killed_at and self._watched < BATCHES_WATCHED:
            self.stalls[rank] = max(self.stalls[rank], now - max(self._last, killed_at))
            if trainer.strategy._run.team.roll_calls.deaths_answered:
                self.noticed[rank] = self.noticed[rank] or now - killed_at
                self._watched += 1
        self._last = now

    def on_train_end(self, trainer: L.Trainer, task: L.LightningModule) -> None:
        if trainer.is_global_zero:
            self._scored.load_state_dict(task.network.state_dict())


def _train(workload: Workload, workers: int, seed: int, *, balance: bool, kill: bool) -> dict[str, float]:
    middle = workload.epochs * len(workload.train) // (2 * workers * workload.batch_size)
    scored = workload.build().share_memory()
    killing = _Killing(middle if kill else None, workers, scored)
    fit(workload, hogwild(workers, min_workers=workers - 1, balance=balance, start_method="fork"), 0, [killing], seed)
    accuracy = workloads.quality(scored, workload.test)
    return {"accuracy": accuracy, "stall": max(killing.stalls), "noticed": max(killing.noticed)}


def _time_steps(report: Report, workload: Workload, seed: int) -> None:
    steps = workload.epochs * len(workload.train) // workload.batch_size
    pauses = [2 * WARM_UP_BATCHES, *(2 * (steps * turn // TURNS // 2) for turn in range(1, TURNS))]
    contenders = {"default": hogwild(2), "min_workers": hogwild(2, min_workers=1)}
    for name, result in measure_in_turns(workload, contenders, seed, pauses).items():
        report.add({"contender": name, "seed": seed}, speed=result.speed)


def _show(report: Report, args: argparse.Namespace) -> None:
    def row(balance: bool) -> list[str]:
        whole, broken = (report.values("accuracy", balance=balance, kill=kill) for kill in (False, True))
        times = (spread(report.values(name, balance=balance, kill=True)) for name in ("stall", "noticed"))
        return [f"balance={balance}", accuracy_against(whole), accuracy_against(broken, whole), *times]

    title = f"One of {args.workers} workers is killed halfway through {args.epochs} epochs: {args.seeds} seeds"
    table(title, ["", "unbroken, %", "with a death, %", "stall, s", "noticed, s"], map(row, (False, True)))
    speeds = (report.values("speed", contender=name) for name in ("min_workers", "default"))
    print(f"\nSpeed of two workers with `min_workers=1`, against the default: {ratios_by_run(*speeds)}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("survival", __doc__)
    parser.add_count("--workers", 4, "at the start")
    parser.add_count("--epochs", 3, "of each run")
    parser.add_count("--seeds", 3, "runs of each kind")
    parser.add_count("--samples", None, "shortens an epoch to this many")
    parser.add_fashion_mnist()
    args = parser.parse(argv, epochs=1, seeds=1, samples=4096)
    if args.workers < 2:
        parser.error("--workers must be at least 2")
    report = Report(args)
    quieten_lightning()
    warnings.filterwarnings("ignore", message=".*but have no `val_dataloader`")
    workload = workloads.small_mlp_workloads(args.fashion_mnist)["sgd-0.03"].cut(args.samples)
    workload = replace(workload, epochs=args.epochs)
    for seed in range(args.seeds):
        _time_steps(report, workload, seed)
        for balance in (False, True):
            for kill in (False, True):
                figures = _train(workload, args.workers, seed, balance=balance, kill=kill)
                report.add({"balance": balance, "kill": kill, "seed": seed}, **figures)
    _show(report, args)


if __name__ == "__main__":
    main()
