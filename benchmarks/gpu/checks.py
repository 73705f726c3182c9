"""Runs whose right result is known. Each public function but the last runs in every worker of a group."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.gpu.machine import Machine, Row
from examples import datasets
from examples.demo import ConvNet
from lightning_hogwild import HogwildStrategy
from lightning_hogwild.compare.workers import Link

PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
TOLERANCE = 3.0  # Points. There are 359 test images, and runs of one device differ by a point or two.
_LEAST_ACCURACY = 90.0
_BATCHES = 30  # For each worker.


class _Counting(L.LightningModule):
    """Every batch adds 1 to all of a dense tensor of many fragments, and to its own row of a sparse table.

    A buffer counts too, at another speed on each rank. Rank 0's must be the one that is kept.
    """

    def __init__(self, floats: int, batches: int) -> None:
        super().__init__()
        self.dense = nn.Parameter(torch.zeros(floats))
        self.table = nn.Embedding(batches, 1, sparse=True, _weight=torch.zeros(batches, 1))
        self.register_buffer("seen", torch.zeros(()))

    def training_step(self, batch: Tensor) -> Tensor:
        self.seen += 1 + self.global_rank
        # Negated before the sum, since torch 2.13 drops a sparse gradient whose one value is an expanded tensor.
        return (-self.table(batch)).sum() - self.dense.sum()

    def validation_step(self, batch: Tensor) -> None:
        self.log("updates", self.dense.min(), sync_dist=True, batch_size=1)
        self.trainer.strategy.broadcast(self.dense[:1].detach().clone())  # It must not open rank 0's card elsewhere.

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1)


def on_one_device(machine: Machine, link: Link) -> tuple[list[Row], dict[str, float]]:
    """Names the cards, and finds the accuracies to reach."""
    cards = [torch.cuda.get_device_properties(index) for index in range(machine.cards * machine.has_gpu)]
    rows = [Row(f"Card {n}", f"{card.name}, {card.total_memory / 1e9:.0f} GB") for n, card in enumerate(cards)]
    return rows, {precision: _learn_digits(machine, precision, "auto")[0] for precision in PRECISIONS}


def on_one_card(references: Mapping[str, float], folder: Path, machine: Machine, link: Link) -> list[Row]:
    rows = list(_count(machine, folder, "2 workers on one card", devices=1, workers_per_device=2))
    for precision, reference in references.items():
        accuracy, logged = _learn_digits(machine, precision, _hogwild(machine, workers_per_device=2))
        result = f"{accuracy:.1f}%, logged {logged:.1f}%; one device {reference:.1f}%"
        # The validation ran in the Trainer's precision, which can turn an image or two.
        right = accuracy >= max(reference - TOLERANCE, _LEAST_ACCURACY) and abs(logged - accuracy) < 1
        rows.append(Row(f"Handwritten digits, {precision}", result, right))
    return rows


def on_all_cards(folder: Path, machine: Machine, link: Link) -> list[Row]:
    rows = list(_count(machine, folder, f"{machine.cards} cards", devices=machine.cards, workers_per_device=1))
    if not machine.has_gpu:
        return [*rows, Row("No context on another card", "not checked: no GPU")]
    opened = [index for index in range(machine.cards) if torch._C._cuda_hasPrimaryContext(index)]
    return [*rows, Row("No context on another card", f"rank {link.rank} opened {opened}", opened == [link.rank])]


def agreed(rows_by_rank: Sequence[Sequence[Row]]) -> list[Row]:
    """Rank 0's rows, but for those that another rank found wrong."""
    return [next((row for row in rows if row.right is False), rows[0]) for rows in zip(*rows_by_rank, strict=True)]


def _hogwild(machine: Machine, **options: Any) -> HogwildStrategy:
    return HogwildStrategy(overlap=None if machine.has_gpu else True, **options)


def _count(machine: Machine, folder: Path, where: str, devices: int, workers_per_device: int) -> Iterator[Row]:
    workers = devices * workers_per_device
    batches = workers * _BATCHES

    def fit(epochs: int, resume: Path | None = None) -> tuple[dict[str, Tensor], L.Trainer]:
        module = _Counting(300_000 if machine.toy else 8_000_000, batches)
        trainer = machine.trainer(
            strategy=_hogwild(machine, merge="sum", sync_every=1, workers_per_device=workers_per_device),
            devices=devices,
            max_epochs=epochs,
            enable_checkpointing=True,
            callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        )
        trainer.fit(module, DataLoader(range(batches)), DataLoader(range(workers)), ckpt_path=resume)
        return module.state_dict(), trainer

    def row(what: str, weights: Mapping[str, Tensor], epochs: int) -> Row:
        dense, expected = weights["dense"], epochs * batches
        rows, seen = int((weights["table.weight"] == epochs).sum()), int(weights["seen"])
        result = f"{dense.min():g} to {dense.max():g} of {expected} updates, {rows} of {batches} rows, buffer {seen}"
        right = bool((dense == expected).all()) and (rows, seen) == (batches, epochs * _BATCHES)
        return Row(f"{what}, {where}", result, right)

    weights, trainer = fit(2)
    yield row("No update lost", weights, 2)
    logged = float(trainer.callback_metrics["updates"])
    yield Row(f"Validation, {where}", f"saw {logged:g} of {2 * batches} updates", logged == 2 * batches)
    path = folder / "epoch=1.ckpt"
    yield row("Checkpoint", torch.load(path, map_location="cpu", weights_only=True)["state_dict"], 2)
    yield row("Resume", fit(3, path)[0], 3)


def _learn_digits(machine: Machine, precision: str, strategy: Any) -> tuple[float, float]:
    """The percentage of test images that the final weights get right, and the one that the validation logged."""
    L.seed_everything(0, verbose=False)
    train, test = datasets.load("digits")
    module, epochs = ConvNet(8), 4 if machine.toy else 10
    trainer = machine.trainer(precision, strategy=strategy, max_epochs=epochs, check_val_every_n_epoch=epochs)
    trainer.fit(module, DataLoader(train, 32, shuffle=True), DataLoader(test, 64))
    images, labels = test.tensors
    with torch.no_grad():
        right = module.cpu().eval()(images).argmax(1) == labels
    return 100 * right.float().mean().item(), 100 * float(trainer.callback_metrics["val_accuracy"])
