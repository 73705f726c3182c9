"""Do workers need one optimizer state? Quality after one epoch, with each worker's own state and with a shared one.

  dense   an MLP on Fashion-MNIST: test accuracy
  sparse  WordNet embeddings: held-out links among the 10 nearest of 100 candidates

All runs have one device's hyper-parameters. Workers that outnumber the cores take turns, so their updates are less
stale, and race less, than on a core each.
"""

import argparse
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor, optim
from torch.optim.lr_scheduler import LambdaLR

from benchmarks import workloads
from benchmarks.contenders import Contender, hogwild
from benchmarks.measure import final_quality
from benchmarks.report import Parser, Report, accuracy_against, table
from benchmarks.workloads import Workload
from examples import wordnet

SETTINGS = {
    "adam": ("dense", optim.Adam, 0.002),
    "momentum": ("dense", partial(optim.SGD, momentum=0.9), 0.03),
    "adagrad": ("sparse", optim.Adagrad, 0.4),
    "sparse-adam": ("sparse", optim.SparseAdam, 0.03),
}
DENSE_SAMPLES = 30_000
STATES = {"private": False, "shared": True}


class _Workload(Workload):
    """A workload whose optimizer is one of `SETTINGS`."""

    def configure(
        self, parameters: Iterable[Tensor], steps: int, rate_factor: float
    ) -> tuple[optim.Optimizer, LambdaLR]:
        optimizer = SETTINGS[self.optimizer][1](parameters, lr=self.rate * rate_factor)
        return optimizer, LambdaLR(optimizer, lambda step: max(0.0, 1 - step / steps))


def _workload(setting: str, args: argparse.Namespace) -> Workload:
    model, _, rate = SETTINGS[setting]
    if model == "dense":
        base = workloads.on_fashion_mnist(args.fashion_mnist, partial(workloads.mlp, 128), setting, rate)
        base = base.cut(DENSE_SAMPLES)
    else:
        base = replace(
            workloads.embeddings_workload(wordnet.load(args.wordnet)), optimizer=setting, rate=rate, epochs=1
        )
    return _Workload(**vars(base)).cut(args.samples)


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("shared_optimizer", __doc__)
    parser.add_subset("--settings", SETTINGS)
    parser.add_count("--workers", [2, 8], "numbers of workers", many=True)
    parser.add_count("--seeds", 2, "runs of each kind")
    parser.add_count("--samples", None, "shortens the epoch")
    parser.add_fashion_mnist()
    parser.add_argument("--wordnet", type=Path, default=wordnet.DEBIAN_WORDNET, metavar="FOLDER", help="its data files")
    args = parser.parse(argv, workers=[2], seeds=1, samples=512)
    report = Report(args)
    runs = {"one device": Contender("single")} | {
        f"{workers} workers, {state}": hogwild(
            workers, share_optimizer_state=share, local_copy=False if workers == 2 else None
        )
        for workers in args.workers
        for state, share in STATES.items()
    }
    for setting in args.settings:
        workload = _workload(setting, args)
        for seed in range(args.seeds):
            for run, contender in runs.items():
                labels = {"setting": setting, "run": run, "seed": seed}
                report.add(labels, quality=final_quality(workload, contender, seed))
    table(
        f"Quality in %, mean of {args.seeds}",
        ["", *(f"{SETTINGS[setting][0]}, {setting} {SETTINGS[setting][2]}" for setting in args.settings)],
        (
            [run, *(accuracy_against(report.values("quality", setting=name, run=run)) for name in args.settings)]
            for run in runs
        ),
    )


if __name__ == "__main__":
    main()
