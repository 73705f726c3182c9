"""Every optimizer of torch.optim, schedulefree and pytorch-optimizer, with the strategy's defaults against one worker.

Each trains a small MLP on 30,000 Fashion-MNIST images, at the rate that does best on one device. That is
searched by powers of ten in a short run, and then by factors of three in whole runs.
The exit code is 1 if any ends more than 2.5 points below one worker without a warning or a refusal.
"""

import inspect
import statistics
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any, NamedTuple

import lightning as L
import pytorch_optimizer
import schedulefree
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import TensorDataset

from benchmarks import workloads
from benchmarks.processes import Workers
from benchmarks.report import Parser, Report, table
from examples.wordnet import batched_loader
from lightning_hogwild import HogwildStrategy
from lightning_hogwild.compare.workers import Link, RunError

Factory = Callable[[nn.Module, float], Any]

RATES = (1e-3, 1e-2, 1e-1, 1.0)
TOLERANCE = 2.5
WORKS = 75.0  # The accuracy on one device from which an optimizer counts as working.
SEEDS_IF_BELOW = 3  # One run's noise is about a point.
_SECONDS = 40.0  # For one run.


def factories() -> dict[str, Factory]:
    def plain(kind: Any) -> Factory:
        return lambda network, rate: kind(network.parameters(), lr=rate)

    def wrapped(wrapper: Any, inner: Any) -> Factory:
        return lambda network, rate: wrapper(inner(network.parameters(), rate))

    found = {
        f"{package.__name__}.{name}": plain(kind)
        for package in (torch.optim, schedulefree)
        for name, kind in inspect.getmembers(package, inspect.isclass)
        if issubclass(kind, Optimizer) and kind is not Optimizer
    }
    if "torch.optim.Muon" in found:  # It takes only matrices.
        found["torch.optim.Muon"] = lambda net, rate: torch.optim.Muon(
            [p for p in net.parameters() if p.dim() == 2], rate
        )
    for name, kind in pytorch_optimizer.optimizer.OPTIMIZERS.items():
        if kind.__module__.startswith("pytorch_optimizer"):
            found[f"pytorch_optimizer.{kind.__name__}"] = partial(_create, name)
    for wrapper in (schedulefree.ScheduleFreeWrapper, schedulefree.ScheduleFreeWrapperReference):
        found[f"schedulefree.{wrapper.__name__}"] = wrapped(wrapper, torch.optim.SGD)
    for name in ("Lookahead", "OrthoGrad", "ScheduleFreeWrapper", "TRAC"):
        found[f"pytorch_optimizer.{name}"] = wrapped(getattr(pytorch_optimizer, name), torch.optim.RMSprop)
    found["pytorch_optimizer.SAM"] = lambda net, rate: pytorch_optimizer.SAM(
        net.parameters(), torch.optim.Adam, lr=rate
    )
    return dict(sorted(found.items()))


def _create(name: str, network: nn.Module, rate: float) -> Any:
    return pytorch_optimizer.create_optimizer(
        network, name, rate, **{"num_iterations": 1000} if name == "ranger21" else {}
    )


def _network() -> workloads.Classifier:
    layers = nn.Linear(196, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    return workloads.Classifier(*layers)


def _halved(dataset: TensorDataset) -> TensorDataset:
    """Standardised images of 14 by 14 pixels, so that the second-order optimizers end in reasonable time."""
    images, labels = dataset.tensors
    return TensorDataset((nn.functional.avg_pool2d(images, 2).flatten(1) - 0.286) / 0.353, labels)


class _Steps:
    """One optimizer's training, as its library asks for it. The rate decays unless it is schedule-free."""

    def __init__(self, factory: Factory, rate: float, seed: int) -> None:
        torch.manual_seed(seed)
        self.network, self._factory, self._rate = _network(), factory, rate

    def begin(self, steps: int) -> Any:
        self.optimizer, self._steps = self._factory(self.network, self._rate), steps
        self._name = type(self.optimizer).__name__
        self._is_free = hasattr(self.optimizer, "eval")
        self._rates = [group.get("lr") for group in self.optimizer.param_groups]
        if self._is_free:
            self.optimizer.train()
        return self.optimizer

    def step(self, batch: Sequence[Tensor], index: int) -> None:
        def closure() -> Tensor:
            self.network.zero_grad()
            loss = self.network(*batch)
            loss.backward(create_graph=self._name in ("AdaHessian", "SophiaH"))
            return loss.detach()

        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            if rate and not self._is_free:
                group["lr"] = rate * (1 - index / self._steps)
        if self._name in ("SAM", "BSAM"):
            closure()
        self.optimizer.step(closure)

    def end(self, test: TensorDataset) -> float:
        if self._is_free:
            self.optimizer.eval()
        with torch.no_grad():
            return 100 * self.network.correct(*test.tensors).float().mean().item()


class _Task(L.LightningModule):
    automatic_optimization = False

    def __init__(self, steps: _Steps) -> None:
        super().__init__()
        self.network, self._steps = steps.network, steps

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._steps.step(batch, batch_idx)

    def configure_optimizers(self) -> Any:
        return self._steps.begin(int(self.trainer.estimated_stepping_batches))


class Outcome(NamedTuple):
    accuracy: float
    said: str = ""  # "warns", "refused" or "fails".


def _best_rate(factory: Factory, rates: Sequence[float], train: TensorDataset, test: TensorDataset) -> float:
    parts = _in_workers(partial(_try_rates, factory, rates, train, test), 2, {rates[0]: 0.0})
    return max((score, -rate, rate) for part in parts for rate, score in part.items())[2]


def _try_rates(
    factory: Factory, rates: Sequence[float], train: TensorDataset, test: TensorDataset, link: Link
) -> dict[float, float]:
    warnings.simplefilter("ignore")
    sys.stdout = sys.stderr  # Some optimizers print.
    loader, scores = list(zip(*(tensor.split(32) for tensor in train.tensors), strict=True)), {}
    for rate in rates[link.rank :: 2]:
        try:
            steps = _Steps(factory, rate, seed=0)
            steps.begin(len(loader))
            for index, batch in enumerate(loader):
                steps.step(batch, index)
            scores[rate] = steps.end(test)
        except Exception:  # Such as a rate that it rejects, or dense gradients.
            scores[rate] = 0.0
    return scores


def _fit(steps: _Steps, train: TensorDataset, test: TensorDataset, workers: int, link: Link) -> Outcome:
    torch.set_num_threads(1)  # More only slow so small a network down.
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with warnings.catch_warnings(record=True) as caught, redirect_stdout(None):
        warnings.simplefilter("always")
        strategy = HogwildStrategy() if workers > 1 else "auto"
        trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=workers, max_epochs=1, **quiet)
        try:
            trainer.fit(_Task(steps), batched_loader(train, 32, shuffle=True))
        except Exception as error:
            print(f"{type(steps.optimizer).__name__}: {error!r}", file=sys.stderr)
            return Outcome(0.0, "refused" if type(steps.optimizer).__name__ in str(error) else "fails")
        accuracy = steps.end(test)
    return Outcome(accuracy, "warns" if any("lightning_hogwild" in w.filename for w in caught) else "")


def _in_workers(function: Callable[[Link], Any], count: int, otherwise: Any) -> list[Any]:
    try:
        with Workers(function, count) as workers:
            return workers.results(_SECONDS)
    except RunError:
        return [otherwise]


def _measure(factory: Factory, train: TensorDataset, test: TensorDataset, counts: Sequence[int]) -> dict[str, Any]:
    def run(workers: int, seeds: range) -> list[Outcome]:
        jobs = (partial(_fit, _Steps(factory, rate, seed), train, test, workers) for seed in seeds)
        return [_in_workers(job, workers, Outcome(0.0, "fails"))[0] for job in jobs]

    def is_silently_below(runs: dict[int, list[Outcome]]) -> bool:
        return any(not runs[n][0].said and _median(runs[n]) < _median(runs[1]) - TOLERANCE for n in counts)

    rough = _best_rate(factory, RATES, workloads.first(train, len(train) // 8), test)
    rate = _best_rate(factory, [float(f"{rough * factor:.1g}") for factor in (0.1, 0.3, 1, 3)], train, test)
    runs = {1: run(1, range(1))}
    if _median(runs[1]) < WORKS * (len(train) >= 30_000) or runs[1][0].said:
        return {"rate": rate, "works": False, "accuracy": {1: _median(runs[1])}}
    runs |= {workers: run(workers, range(1)) for workers in counts}
    if is_silently_below(runs):
        runs = {workers: first + run(workers, range(1, SEEDS_IF_BELOW)) for workers, first in runs.items()}
    return {
        "rate": rate,
        "works": True,
        "accuracy": {workers: _median(outcomes) for workers, outcomes in runs.items()},
        "said": {workers: outcomes[0].said for workers, outcomes in runs.items()},
        "wrong": is_silently_below(runs) or any(outcomes[0].said == "fails" for outcomes in runs.values()),
    }


def _median(outcomes: Sequence[Outcome]) -> float:
    return statistics.median(outcome.accuracy for outcome in outcomes)


def _cell(record: dict[str, Any], workers: int) -> str:
    said, accuracy = record["said"][workers], record["accuracy"]
    return said if said in ("refused", "fails") else f"{accuracy[workers] - accuracy[1]:+.1f} {said}".strip()


def main(argv: Sequence[str] | None = None) -> int:
    parser, known = Parser("optimizers", __doc__), factories()
    parser.add_argument("--only", nargs="+", metavar="NAME", help="class names, such as AdamW, or whole names")
    parser.add_count("--workers", [2, 4], "to compare with one", many=True)
    parser.add_count("--samples", 30_000, "of the training set")
    parser.add_fashion_mnist()
    args = parser.parse(argv, workers=[2], samples=768, only=["AdamWScheduleFree"])
    report = Report(args)
    torch._dynamo.config.disable = True  # Some optimizers compile their step, which takes longer than the run.
    data = workloads.on_fashion_mnist(args.fashion_mnist, _network, "sgd", 0.0).cut(args.samples)
    train, test = _halved(data.train), _halved(data.test)
    for name, factory in known.items():
        if not args.only or {name, name.rpartition(".")[2]} & set(args.only):
            report.add({"optimizer": name}, **_measure(factory, train, test, args.workers))
    working = [record for record in report.records if record["works"]]
    table(
        "Accuracy in % on one worker, and points from it",
        ["", "Rate", "1 worker", *(f"{workers} workers" for workers in args.workers)],
        (
            [row["optimizer"], row["rate"], f"{row['accuracy'][1]:.1f}", *(_cell(row, n) for n in args.workers)]
            for row in working
        ),
    )
    print(f"\nBelow {WORKS:.0f}% on one device:", ", ".join(r["optimizer"] for r in report.records if not r["works"]))
    wrong = [record["optimizer"] for record in working if record["wrong"]]
    print("Failed, or silently worse:", ", ".join(wrong) or "none")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
