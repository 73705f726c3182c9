"""Fashion-MNIST accuracy as workers are added, with one device's hyper-parameters: one epoch, batch 32, decayed rate.

  defaults  an MLP with four optimizer settings: the strategy's defaults and local copies against one device
  grid      three networks at a tuned and a low rate: workers against merge rule and period, beside DDP
  minilm    the same modes on a pretrained transformer's fine-tuning. It runs only if it is named

Workers that outnumber the cores take turns, so their updates are less stale than on a core each. With
`--all-stale` they go in strict rotation instead, and every step misses one step of each other worker.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import fine_tuning, workloads
from benchmarks.contenders import Contender, hogwild
from benchmarks.measure import final_quality
from benchmarks.report import Parser, Report, accuracy_against, table
from benchmarks.workloads import Workload
from examples.wordnet import DEBIAN_WORDNET

NETWORKS = {
    "mlp": (workloads.small_mlp, "momentum", {"tuned": 0.03, "low": 0.002}),
    "batchnorm": (workloads.batchnorm_convnet, "momentum", {"tuned": 0.03, "low": 0.002}),
    "transformer": (workloads.transformer, "adam", {"tuned": 0.004, "low": 0.0002}),
}
RULES = ("auto", "mean", "sum")
MODES = ("default", "copies", "overlap", "aliased", "rules", "ddp", "ddp-scaled")
DEFAULTS = {
    "defaults": {"workers": [2, 8], "seeds": 3, "modes": ["default", "copies"]},
    "grid": {"workers": [2, 8, 16], "seeds": 1, "modes": ["default", "aliased", "rules", "ddp", "ddp-scaled"]},
    "minilm": {"workers": [2, 4], "seeds": 1, "modes": ["rules"]},
}


def _contenders(workload: Workload, workers: int, args: argparse.Namespace) -> dict[str, Contender]:
    modes = {
        "default": {"default": hogwild(workers)},
        "copies": {"local copies": hogwild(workers, local_copy=True)},
        "overlap": {"overlap": hogwild(workers, overlap=True)},
        "aliased": {"aliased": hogwild(workers, local_copy=False)},
        "rules": {
            f"{rule}, period {period}": hogwild(workers, local_copy=True, merge=rule, sync_every=period)
            for rule in args.rules
            for period in args.periods
        },
        "ddp": {"DDP, same rate": Contender("ddp", workers)},
        "ddp-scaled": {"DDP, scaled rate": Contender("ddp", workers, rate_factor=workload.scaled_rate_factor(workers))},
    }
    return {name: contender for mode in args.modes for name, contender in modes[mode].items()}


def _workloads(suite: str, args: argparse.Namespace) -> dict[str, Workload]:
    if suite == "minilm":
        return {"minilm, adam": fine_tuning.minilm_workload(args.wordnet)}
    if suite == "defaults":
        settings = workloads.small_mlp_workloads(args.fashion_mnist)
        return {f"mlp, {name}": settings[name] for name in args.settings}
    return {
        f"{network}, {optimizer} {rates[rate]} ({rate})": workloads.on_fashion_mnist(
            args.fashion_mnist, build, optimizer, rates[rate]
        )
        for network, (build, optimizer, rates) in NETWORKS.items()
        if network in args.networks
        for rate in args.rates
    }


def _compare(report: Report, suite: str, name: str, workload: Workload, args: argparse.Namespace) -> None:
    labels = {"suite": suite, "workload": name}
    runs = [("one device", Contender("single"))]
    runs += [run for workers in args.workers for run in _contenders(workload, workers, args).items()]
    for seed in range(args.seeds):
        for mode, contender in runs:
            run = {"mode": mode, "workers": contender.workers, "seed": seed}
            report.add(labels | run, accuracy=final_quality(workload, contender, seed, args.all_stale))
    accuracies = partial(report.values, "accuracy", **labels)
    reference = accuracies(mode="one device")
    table(
        f"{name}: accuracy in %, and points from one device's {accuracy_against(reference)}",
        [f"{len(workload.train):,} samples, mean of {args.seeds}", *(f"{workers} workers" for workers in args.workers)],
        (
            [mode, *(accuracy_against(accuracies(mode=mode, workers=count), reference) for count in args.workers)]
            for mode in _contenders(workload, 1, args)
        ),
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("accuracy", __doc__)
    parser.add_subset("--suites", DEFAULTS)
    parser.add_subset("--settings", workloads.SMALL_MLP_SETTINGS)
    parser.add_subset("--networks", NETWORKS)
    parser.add_subset("--rates", ("tuned", "low"))
    parser.add_subset("--modes", MODES)
    parser.add_subset("--rules", RULES)
    parser.add_count("--periods", [1, 4], "values of sync_every for each rule", many=True)
    parser.add_count("--workers", None, "default: 2 8 for defaults, and 2 8 16 for the grid", many=True)
    parser.add_count("--seeds", None, "default: 3 for defaults, and 1 for the grid")
    parser.add_count("--samples", None, "shortens the epoch")
    parser.add_count("--accumulation", 1, "batches in a step, on one device too")
    parser.add_argument("--wordnet", type=Path, default=DEBIAN_WORDNET, metavar="FOLDER", help="for minilm")
    parser.add_argument("--all-stale", action="store_true", help="Hogwild's workers step in strict rotation")
    parser.add_fashion_mnist()
    parser.set_defaults(modes=None, suites=["defaults", "grid"])
    args = parser.parse(argv, workers=[2], seeds=1, samples=256, periods=[2], rules=["auto"], rates=["tuned"])
    report = Report(args)
    for suite in args.suites:
        unset = {name: value for name, value in DEFAULTS[suite].items() if getattr(args, name) is None}
        suite_args = argparse.Namespace(**vars(args) | unset)
        for name, workload in _workloads(suite, suite_args).items():
            accumulating = replace(workload.cut(args.samples), accumulation=args.accumulation)
            _compare(report, suite, name, accumulating, suite_args)


if __name__ == "__main__":
    main()
