"""Eight times the batch at the same learning rate loses accuracy, and LearningRateScaler wins it back.

    python -m examples.large_batch

Trains one small network three times, for an epoch each, and prints the test accuracies.
"""

import argparse
import logging
import warnings
from collections.abc import Sequence

import lightning as L
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from examples import datasets
from lightning_hogwild import LearningRateScaler

BASE_BATCH_SIZE = 32
LARGE_BATCH_SIZE = 256
RANKS = 2


class Classifier(L.LightningModule):
    """Its rate is for batches of 32, and it knows nothing of scaling."""

    def __init__(self, pixels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(pixels, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)
        steps = int(self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def accuracy(
    data: tuple[TensorDataset, TensorDataset], seed: int, ranks: int, batch_size: int, callbacks: list[L.Callback]
) -> float:
    """Train with `batch_size` samples in an update, and return the test accuracy in percent."""
    train, test = data
    L.seed_everything(seed, verbose=False)
    model = Classifier(pixels=train[0][0].numel())
    trainer = L.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp_fork" if ranks > 1 else "auto",
        callbacks=callbacks,
        max_epochs=1,
        barebones=True,
    )
    trainer.fit(model, DataLoader(train, batch_size // ranks, shuffle=True))
    images, labels = test.tensors
    with torch.no_grad():
        return 100 * (model.layers(images).argmax(1) == labels).float().mean().item()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", help="a folder with Fashion-MNIST's IDX files, or to download them into")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    torch.set_num_threads(1)  # Ranks are forked after the first run, and OpenMP's threads don't survive that.
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec).*")
    try:
        data = datasets.load("fashion-mnist", args.data_dir)
    except datasets.DatasetError as error:
        parser.exit(1, f"{error}\n")

    runs = {
        f"one device, batch {BASE_BATCH_SIZE}": (1, BASE_BATCH_SIZE, []),
        f"{RANKS} ranks, batch {LARGE_BATCH_SIZE}": (RANKS, LARGE_BATCH_SIZE, []),
        "the same with LearningRateScaler": (
            RANKS,
            LARGE_BATCH_SIZE,
            [LearningRateScaler(BASE_BATCH_SIZE, warmup_steps=20)],
        ),
    }
    for name, run in runs.items():
        print(f"{name}: {accuracy(data, args.seed, *run):.1f}%", flush=True)


if __name__ == "__main__":
    main()
