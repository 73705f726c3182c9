"""Trains one example under Hogwild, under DDP at several rates and on one device, all on the same samples."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import lightning as L
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from examples.demo import quieten_lightning
from lightning_hogwild import HogwildStrategy

GOAL = 0.02  # The most loss by which Hogwild should end above DDP.

Build = Callable[[float, bool], L.LightningModule]
"""Is given the learning rate, and whether Hogwild will train the module."""


class _Quiet(L.Callback):
    def setup(self, *_: Any, **__: Any) -> None:
        quieten_lightning()  # A spawned worker starts with the default settings.


def parser_for(name: str, description: str | None, learning_rate: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m examples.{name}", description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--accelerator", default="cpu", help="cpu (default) or gpu")
    add("--workers", type=int, default=2, help="the Trainer's devices (default: %(default)s)")
    add("--learning-rate", type=float, default=learning_rate, help="one device's (default: %(default)s)")
    add("--start-method", default="spawn", choices=["spawn", "fork"], help="default: %(default)s")
    add("--hogwild-only", action="store_true", help="skip DDP and the single device")
    return parser


def compare(build: Build, loaders: Sequence[DataLoader], args: argparse.Namespace, **options: Any) -> None:
    """Prints each run's `val_loss`. The `options` are Hogwild's."""

    def train(name: str, strategy: Any, workers: int, rate: float) -> float:
        L.seed_everything(0, verbose=False)
        trainer = L.Trainer(
            strategy=strategy,
            accelerator=args.accelerator,
            devices=workers,
            max_epochs=1,
            callbacks=[_Quiet()],
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            num_sanity_val_steps=0,
        )
        trainer.fit(build(rate, isinstance(strategy, HogwildStrategy)), *loaders)
        loss = float(trainer.callback_metrics["val_loss"])
        print(f"{name}, rate {rate:.3g}: held-out loss {loss:.3f}", flush=True)
        return loss

    quieten_lightning()
    workers, rate, method = args.workers, args.learning_rate, args.start_method
    # Overlap is the default on GPUs. On the CPU it makes the workers as stale as they are there.
    ours = train("Hogwild", HogwildStrategy(start_method=method, overlap=True, **options), workers, rate)
    if args.hogwild_only:
        return
    best = min(
        train("DDP", DDPStrategy(start_method=method), workers, rate * factor) for factor in (1, workers**0.5, workers)
    )
    train("One device", "auto", 1, rate)
    verdict = "meets" if ours - best <= GOAL else "misses"
    print(f"Hogwild ends {ours - best:+.3f} from DDP's best with {workers} workers, and {verdict} the goal of +{GOAL}.")
