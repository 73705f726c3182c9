"""BatchNorm fails when each rank has its own labels, and SyncBatchNormPlugin cures it.

    python -m examples.split_by_label

Trains one small network three times, for an epoch each, and prints the test accuracies. Every update has 128 samples.
On two ranks, one has the labels 0 to 4 and the other 5 to 9.
"""

import argparse
import logging
import warnings
from collections.abc import Sequence

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from examples import datasets
from lightning_hogwild import SyncBatchNormPlugin, recalibrate_batchnorm

BATCH_SIZE = 128
CLASSES = 10
RANKS = 2


class Classifier(L.LightningModule):
    def __init__(self, train: TensorDataset) -> None:
        super().__init__()
        self.train_set = train
        self.layers = nn.Sequential(
            nn.Flatten(),
            *(nn.Linear(train[0][0].numel(), 128), nn.BatchNorm1d(128), nn.ReLU()),
            *(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.ReLU()),
            nn.Linear(128, CLASSES),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self(images), labels)

    def train_dataloader(self) -> DataLoader:
        """Each rank gets its own labels. The classes are equally large, so the ranks' epochs are equally long."""
        ranks = self.trainer.world_size
        owners = self.train_set.tensors[1] * ranks // CLASSES
        own = (owners == self.global_rank).nonzero().flatten().tolist()
        return DataLoader(Subset(self.train_set, own), BATCH_SIZE // ranks, shuffle=True, drop_last=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def train_model(train: TensorDataset, seed: int, ranks: int, plugin: SyncBatchNormPlugin | None) -> Classifier:
    L.seed_everything(seed, verbose=False)
    model = Classifier(train)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp_fork" if ranks > 1 else "auto",
        plugins=plugin,
        use_distributed_sampler=False,
        max_epochs=1,
        barebones=True,
    )
    trainer.fit(model)
    return model


@torch.no_grad()
def accuracy(model: Classifier, test: TensorDataset) -> float:
    images, labels = test.tensors
    return 100 * (model.eval()(images).argmax(1) == labels).float().mean().item()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", help="a folder with Fashion-MNIST's IDX files, or to download them into")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--recalibrate", action="store_true", help="also test each model after recalibrate_batchnorm")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)  # Ranks are forked after the first run, and OpenMP's threads don't survive that.
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec).*")
    try:
        train, test = datasets.load("fashion-mnist", args.data_dir)
    except datasets.DatasetError as error:
        parser.exit(1, f"{error}\n")

    runs = {
        "one device": (1, None),
        f"{RANKS} ranks, split by label": (RANKS, None),
        "the same with SyncBatchNormPlugin": (RANKS, SyncBatchNormPlugin()),
    }
    for name, run in runs.items():
        model = train_model(train, args.seed, *run)
        print(f"{name}: {accuracy(model, test):.1f}%", flush=True)
        if args.recalibrate:
            recalibrate_batchnorm(model, DataLoader(train, BATCH_SIZE, shuffle=True))
            print(f"    recalibrated on all labels: {accuracy(model, test):.1f}%", flush=True)


if __name__ == "__main__":
    main()
