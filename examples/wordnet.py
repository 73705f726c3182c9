"""Learn a vector for each of WordNet's 117,659 concepts, so that linked concepts lie close together.

    python -m examples.wordnet
    python -m examples.wordnet --workers 4 --epochs 10

A step changes about one row of the table in a hundred, so workers rarely collide, and all train the same table.

The data is WordNet 3.0, copyright 2006 by Princeton University: George A. Miller, "WordNet: A Lexical Database for
English", 1995. Debian's `wordnet-base` installs it.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_hogwild  # noqa: F401  Registers the strategy's names.
from examples.datasets import DatasetError
from examples.demo import quieten_lightning

DEBIAN_WORDNET = Path("/usr/share/wordnet")
DIMENSIONS = 64
BATCH_SIZE = 256
NEGATIVES = 4
LEARNING_RATE = 0.4
EPOCHS = 4
CANDIDATES = 100
HELD_OUT_SHARE = 0.03

_FILES = {"n": "data.noun", "v": "data.verb", "a": "data.adj", "r": "data.adv"}
_RADIUS = 1.0  # The squared distance at which a link is as likely as none.


class Graph(NamedTuple):
    concepts: int
    train: TensorDataset
    """The two ends of each link, once in each direction."""
    test: TensorDataset
    """One end of each held-out link, and candidates for the other end, of which the first is right."""


def load(folder: Path = DEBIAN_WORDNET) -> Graph:
    """Read the links between concepts, whatever their kind and direction, and hold some out."""
    concepts, links = _read_links(folder)
    generator = np.random.default_rng(0)
    links = generator.permutation(links)
    held_out = _choose_held_out(links)
    train, test = np.delete(links, held_out, axis=0), links[held_out]
    candidates = generator.integers(concepts, size=(len(test), CANDIDATES))
    candidates[:, 0] = test[:, 1]
    both_ways = np.concatenate([train, train[:, ::-1]])
    return Graph(concepts, _to_dataset(both_ways[:, 0], both_ways[:, 1]), _to_dataset(test[:, 0], candidates))


def _read_links(folder: Path) -> tuple[int, np.ndarray]:
    """WordNet lists most links from both ends. Each is returned once, or a held-out link would be trained on."""
    try:
        targets = dict(concept for part in _FILES for concept in _read_concepts(folder, part))
        rows = {key: row for row, key in enumerate(targets)}
        links = np.array([(rows[key], rows[other]) for key in rows for other in targets[key] if other != key])
        return len(rows), np.unique(np.sort(links, axis=1), axis=0)
    except (OSError, LookupError, ValueError) as error:
        raise DatasetError(
            f"Could not read WordNet from {folder}: {error!r}. Install Debian's wordnet-base, "
            f"or name a folder that holds {', '.join(_FILES.values())}."
        ) from error


def _read_concepts(folder: Path, part: str) -> Iterator[tuple[str, list[str]]]:
    """A line holds an offset, two codes, a counted list of words, and a counted list of pointers of four fields."""
    for line in (folder / _FILES[part]).read_text(encoding="latin-1").splitlines():
        if line.startswith(" "):  # The licence.
            continue
        fields = line.partition("|")[0].split()
        count_at = 4 + 2 * int(fields[3], 16)
        pointers = range(count_at + 1, count_at + 1 + 4 * int(fields[count_at]), 4)
        # Satellite adjectives, "s", are in the adjectives' file.
        yield part + fields[0], [fields[at + 2].replace("s", "a") + fields[at + 1] for at in pointers]


def _choose_held_out(links: np.ndarray) -> list[int]:
    """Takes only links whose ends both keep another one, since nothing can be learnt about a lone concept."""
    degrees = np.bincount(links.ravel())
    chosen: list[int] = []
    for index, link in enumerate(links):
        if len(chosen) >= HELD_OUT_SHARE * len(links):
            break
        if degrees[link].min() > 1:
            degrees[link] -= 1
            chosen.append(index)
    return chosen


def _to_dataset(*arrays: np.ndarray) -> TensorDataset:
    return TensorDataset(*(torch.from_numpy(np.ascontiguousarray(array)) for array in arrays))


class _IndexedByBatch(TensorDataset):
    def __getitems__(self, indices: list[int]) -> list[Tensor]:
        index = torch.from_numpy(np.array(indices))
        return [tensor.index_select(0, index) for tensor in self.tensors]


def batched_loader(dataset: TensorDataset, batch_size: int, **options: Any) -> DataLoader:
    """A loader that indexes each tensor once for a whole batch. Stacking single samples takes longer than a step."""
    return DataLoader(_IndexedByBatch(*dataset.tensors), batch_size, collate_fn=list, **options)


class Embeddings(nn.Module):
    """A table with sparse gradients, trained to tell a concept's neighbour from random concepts by distance."""

    def __init__(self, concepts: int) -> None:
        super().__init__()
        self.table = nn.Embedding.from_pretrained(
            torch.empty(concepts, DIMENSIONS).uniform_(-0.03, 0.03), freeze=False, sparse=True
        )

    def distances(self, heads: Tensor, candidates: Tensor) -> Tensor:
        vectors = self.table(torch.cat([heads.unsqueeze(1), candidates], dim=1))
        head, others = vectors.split([1, candidates.shape[1]], dim=1)
        return (others - head).square().sum(2)

    def forward(self, heads: Tensor, tails: Tensor) -> Tensor:
        """The loss. It is a sum, so that a row's update doesn't depend on the batch size."""
        negatives = torch.randint(self.table.num_embeddings, (len(heads), NEGATIVES), device=heads.device)
        distances = self.distances(heads, torch.cat([tails.unsqueeze(1), negatives], dim=1))
        linked = torch.zeros_like(distances)
        linked[:, 0] = 1
        return nn.functional.binary_cross_entropy_with_logits(_RADIUS - distances, linked, reduction="sum")

    def correct(self, heads: Tensor, candidates: Tensor) -> Tensor:
        """For each link, whether its true end is among the ten nearest candidates."""
        distances = self.distances(heads, candidates)
        return (distances[:, 1:] > distances[:, :1]).sum(1) >= candidates.shape[1] - 10


class LinkPrediction(L.LightningModule):
    def __init__(self, concepts: int) -> None:
        super().__init__()
        self.embeddings = Embeddings(concepts)

    def on_train_start(self) -> None:
        torch.manual_seed(torch.initial_seed() + self.global_rank)  # Each worker draws its own negatives.

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        return self.embeddings(*batch)

    def validation_step(self, batch: Sequence[Tensor]) -> None:
        hits = self.embeddings.correct(*batch)
        self.log("hits_at_10", hits.float().mean(), prog_bar=True, sync_dist=True, batch_size=len(hits))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.SGD(self.parameters(), lr=LEARNING_RATE)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def build(folder: Path = DEBIAN_WORDNET) -> tuple[LinkPrediction, DataLoader, DataLoader]:
    """Also for `python -m lightning_hogwild.compare examples.wordnet:build --monitor hits_at_10 --mode max`."""
    graph = load(folder)
    loaders = batched_loader(graph.train, BATCH_SIZE, shuffle=True), batched_loader(graph.test, BATCH_SIZE)
    return LinkPrediction(graph.concepts), *loaders


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m examples.wordnet", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data-dir", type=Path, default=DEBIAN_WORDNET, help="folder of WordNet's data files (default: %(default)s)")
    add("--strategy", default="hogwild", help="hogwild (default), hogwild_fork, ddp, auto, ...")
    add("--accelerator", default="cpu", help="cpu (default) or gpu")
    add("--workers", type=int, default=2, help="the Trainer's devices (default: %(default)s)")
    add("--epochs", type=int, default=EPOCHS, help="default: %(default)s")
    args = parser.parse_args(argv)
    quieten_lightning()
    L.seed_everything(0, verbose=False)
    try:
        module, *loaders = build(args.data_dir)
    except DatasetError as error:
        raise SystemExit(f"error: {error}") from None

    trainer = L.Trainer(
        strategy=args.strategy,
        accelerator=args.accelerator,
        devices=args.workers,
        max_epochs=args.epochs,
        callbacks=[TQDMProgressBar(refresh_rate=50)],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    trainer.fit(module, *loaders)
    if trainer.is_global_zero:
        hits = trainer.callback_metrics["hits_at_10"]
        print(f"held-out links among the 10 nearest of {CANDIDATES} candidates: {hits:.1%}")


if __name__ == "__main__":
    main()
