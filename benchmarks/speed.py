"""Samples a second, time to a fixed quality and memory, for seven ways to train three workloads.

  single    one process that uses all cores, or one GPU
  ddp       DDP with `gradient_as_bucket_view`, and the learning rate scaled to its larger batch
  bare      a hand-written Hogwild loop without Lightning (CPU only)
  plain     that loop inside `with Hogwild(model, optimizer)`, with default options (CPU only)
  default   HogwildStrategy()
  aliased   HogwildStrategy(local_copy=False) (CPU only)
  copies    HogwildStrategy(local_copy=True)

`--baseline` adds the last three again, from another version of the package.

Every run has the same samples, loader, optimizer, schedule and allocator settings, and pauses after the same numbers of
samples. The clock starts after a short warm-up, and stops for evaluation.

A pause makes asynchronous workers wait for each other, as a synchronous step does; `--evaluations 1` shows what that
costs them. The contenders take turns from pause to pause. Memory comes from a short run of each contender alone.
"""

import argparse
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks import workloads
from benchmarks.contenders import Contender, hogwild
from benchmarks.measure import CURVE_SAMPLES, measure, measure_in_turns
from benchmarks.plot import plot_curves
from benchmarks.report import Parser, Report, ratios_by_run, rotated, spread, table
from benchmarks.workloads import Workload
from examples import wordnet
from lightning_hogwild.compare.plan import WARM_UP_BATCHES
from lightning_hogwild.compare.results import time_to

TARGETS = {"convnet": 82.0, "mlp": 84.0, "embeddings": 55.0}
MEASURES = {"convnet": "accuracy", "mlp": "accuracy", "embeddings": "hits at 10"}
CONTENDERS = ("single", "ddp", "bare", "plain", "default", "aliased", "copies")
CPU_ONLY = ("bare", "plain", "aliased")
BASELINE = " before"
MEMORY_BATCHES = 200


def _workload(name: str, args: argparse.Namespace) -> Workload:
    if name == "embeddings":
        workload = workloads.embeddings_workload(wordnet.load(args.wordnet))
    else:
        workload = (workloads.convnet_workload if name == "convnet" else workloads.wide_mlp_workload)(
            args.fashion_mnist
        )
    workload = workload.cut(args.batches and args.batches * workload.batch_size)
    # Lightning would pad unequal shards, and give several workers more samples than one.
    train = workloads.first(workload.train, len(workload.train) // args.devices * args.devices)
    return replace(workload, train=train, epochs=args.epochs or workload.epochs)


def _contender(name: str, workload: Workload, args: argparse.Namespace) -> Contender:
    rate_factor = args.ddp_rate_factor or workload.scaled_rate_factor(args.devices)
    contenders = {
        "single": Contender("single"),
        "ddp": Contender("ddp", args.devices, rate_factor=rate_factor),
        "bare": Contender("bare", args.devices),
        "plain": Contender("plain", args.devices),
        "default": hogwild(args.devices),
        "aliased": hogwild(args.devices, local_copy=False),
        "copies": hogwild(args.devices, local_copy=True),
    }
    checkout = args.baseline if name.endswith(BASELINE) else None
    return replace(contenders[name.removesuffix(BASELINE)], accelerator=args.accelerator, checkout=checkout)


def _pauses(workload: Workload, devices: int, evaluations: int) -> list[int]:
    """The end of the warm-up, then evenly spaced. Each is a whole number of steps for every contender."""
    steps = workload.epochs * len(workload.train) // (workload.batch_size * devices)
    later = {steps * index // evaluations for index in range(1, evaluations)}
    return [devices * step for step in (WARM_UP_BATCHES, *sorted(step for step in later if step > WARM_UP_BATCHES))]


def _memory(workload: Workload, contender: Contender, devices: int) -> dict[str, int]:
    short = replace(workload.cut(MEMORY_BATCHES * workload.batch_size), epochs=min(2, workload.epochs))
    result = measure(short, contender, pauses=_pauses(short, devices, evaluations=2), trace=True)
    peak, idle = result.peak_memory, result.idle_memory
    return {"peak_memory": peak, "idle_memory": idle, "added_memory": peak - idle}


def _show(report: Report, name: str, args: argparse.Namespace) -> None:
    def values(figure: str, contender: str) -> list[float]:
        found = report.values(figure, workload=name, contender=contender)
        return [math.inf if value is None else value for value in found]

    def against(figure: str, contender: str, references: Sequence[str]) -> list[str]:
        return [ratios_by_run(values(figure, contender), values(figure, other)) for other in references]

    references = [
        other
        for other in ("ddp", "single", "bare", *(name + BASELINE for name in ("default", "aliased", "copies")))
        if other in args.contenders
    ]
    ratios = [f"/ {other}" for other in references]
    table(
        f"{name}, {args.devices} workers on {args.accelerator}: median (range) of {args.repeats}",
        ["", "samples/s", *ratios, f"{MEASURES[name]}, %", f"s to {TARGETS[name]:g}%", *ratios, "PSS, MB", "added, MB"],
        (
            [
                contender,
                spread(values("speed", contender), ",.0f"),
                *against("speed", contender, references),
                spread(values("quality", contender), ".1f"),
                spread(values("seconds_to_target", contender)),
                *against("seconds_to_target", contender, references),
                *(f"{values(size, contender)[0] / 1e6:,.0f}" for size in ("peak_memory", "added_memory")),
            ]
            for contender in args.contenders
        ),
    )


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser("speed", __doc__)
    parser.add_subset("--workloads", TARGETS)
    parser.add_subset("--contenders", CONTENDERS)
    parser.add_argument("--accelerator", choices=("cpu", "gpu"), default="cpu", help="default: %(default)s")
    parser.add_count("--devices", 2, "workers")
    parser.add_count("--repeats", 3, "runs of each contender, each with a seed of its own")
    parser.add_count("--evaluations", 12, f"points of the quality curve, each on {CURVE_SAMPLES} test samples")
    parser.add_count("--epochs", None, f"default: 1, and {wordnet.EPOCHS} for the embeddings")
    parser.add_count("--batches", None, "shortens an epoch to this many batches, over all workers")
    parser.add_argument("--ddp-rate-factor", type=float, metavar="X", help="default: the number of workers")
    parser.add_argument("--baseline", type=Path, metavar="FOLDER", help="a checkout of another version")
    parser.add_fashion_mnist()
    parser.add_argument("--wordnet", type=Path, default=wordnet.DEBIAN_WORDNET, metavar="FOLDER", help="its data files")
    args = parser.parse(argv, repeats=1, evaluations=2, epochs=1, batches=16)
    if args.accelerator != "cpu":
        args.contenders = [name for name in args.contenders if name not in CPU_ONLY]
    if not args.contenders:
        parser.error(f"{', '.join(CPU_ONLY)} need --accelerator cpu")
    if args.baseline:
        if not (args.baseline / "lightning_hogwild").is_dir():
            parser.error(f"{args.baseline} has no folder lightning_hogwild")
        args.contenders += [name + BASELINE for name in args.contenders if name in ("default", "aliased", "copies")]
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = _parse(argv)
    report = Report(args)
    chosen = {name: _workload(name, args) for name in args.workloads}
    memories = {}
    for repeat in range(args.repeats):
        for name, workload in chosen.items():
            contenders = {other: _contender(other, workload, args) for other in rotated(args.contenders, repeat)}
            pauses = _pauses(workload, args.devices, args.evaluations)
            for contender, result in measure_in_turns(workload, contenders, repeat, pauses, trace=True).items():
                if repeat == 0:
                    memories[name, contender] = _memory(workload, contenders[contender], args.devices)
                report.add(
                    {"workload": name, "contender": contender, "repeat": repeat},
                    speed=result.speed,
                    seconds_to_target=time_to(TARGETS[name], result.curve),
                    **asdict(result) | memories[name, contender],
                )
    for name in chosen:
        _show(report, name, args)
    curves = {
        name: {contender: report.values("curve", workload=name, contender=contender) for contender in args.contenders}
        for name in chosen
    }
    plot_curves(report.path.with_suffix(".png"), curves, MEASURES, TARGETS)
    print(f"\nQuality against time: {report.path.with_suffix('.png')}")


if __name__ == "__main__":
    main()
