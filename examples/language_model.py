"""Train a small language model with four workers, and print its loss on held-out text.

    python -m examples.language_model
    python -m examples.language_model --workers 1 --strategy auto
    python -m examples.language_model --strategy ddp --learning-rate 0.012

A two-layer transformer predicts the next character of the definitions in Princeton's WordNet, which Debian's
`wordnet-base` installs. Hogwild keeps the learning rate that suits one device.
"""

import argparse
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import lightning_hogwild  # noqa: F401  Registers the strategy's names.
from examples.datasets import DatasetError
from examples.demo import quieten_lightning
from examples.wordnet import DEBIAN_WORDNET, batched_loader

CHARACTERS, CONTEXT, WIDTH, HEADS = 128, 32, 64, 4
BATCHES, BATCH_SIZE, HELD_OUT = 2400, 16, 2000
LEARNING_RATE, GRADIENT_NORM = 0.006, 1.0
ADAMW = partial(torch.optim.AdamW, betas=(0.9, 0.95), weight_decay=0.1)


def load(folder: Path = DEBIAN_WORDNET) -> tuple[TensorDataset, TensorDataset]:
    """Rows of text for training, and held-out ones. Each has one more character than the context."""
    try:
        lines = (folder / "data.noun").read_text(encoding="latin-1").splitlines()
    except OSError as error:
        raise DatasetError(
            f"Could not read WordNet: {error}. Install Debian's wordnet-base, or name a folder that holds data.noun."
        ) from error
    definitions = [line.partition("| ")[2].strip() for line in lines if not line.startswith(" ")]
    np.random.default_rng(0).shuffle(definitions)
    text = np.frombuffer("\n".join(definitions).encode("ascii", "ignore"), dtype=np.uint8)
    rows = text[: len(text) - len(text) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1).astype(np.int64)
    held_out = min(HELD_OUT, len(rows) // 10)
    train = np.random.default_rng(0).permutation(rows[held_out:])[: BATCHES * BATCH_SIZE]
    return TensorDataset(torch.from_numpy(train)), TensorDataset(torch.from_numpy(rows[:held_out]))


def warm_up_and_cosine(progress: float) -> float:
    return min(1, (progress + 1e-3) / 0.05) * 0.5 * (1 + math.cos(math.pi * progress))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.combine = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.project(tokens).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        tokens = tokens + self.combine(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(0.02 * torch.randn(CHARACTERS, WIDTH), freeze=False)
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.layers = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CHARACTERS))

    def forward(self, rows: Tensor) -> Tensor:
        """The mean loss for a character."""
        logits = self.layers(self.embed(rows[:, :-1]) + self.positions)
        return nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


class LanguageModel(L.LightningModule):
    def __init__(self, learning_rate: float = LEARNING_RATE) -> None:
        super().__init__()
        self.decoder, self.learning_rate = Decoder(), learning_rate

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        loss = self.decoder(*batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Sequence[Tensor]) -> None:
        self.log("val_loss", self.decoder(*batch), sync_dist=True, batch_size=len(batch[0]))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer, steps = ADAMW(self.parameters(), self.learning_rate), self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: warm_up_and_cosine(step / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m examples.language_model", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data-dir", type=Path, default=DEBIAN_WORDNET, help="default: %(default)s")
    parser.add_argument("--strategy", default="hogwild", help="hogwild (default), hogwild_fork, ddp, auto, ...")
    parser.add_argument("--accelerator", default="cpu", help="cpu (default) or gpu")
    parser.add_argument("--workers", type=int, default=4, help="the Trainer's devices (default: 4)")
    parser.add_argument("--learning-rate", type=float, default=LEARNING_RATE, help="default: %(default)s")
    args = parser.parse_args(argv)
    quieten_lightning()
    L.seed_everything(0, verbose=False)
    try:
        train, held_out = load(args.data_dir)
    except DatasetError as error:
        raise SystemExit(f"error: {error}") from None

    trainer = L.Trainer(
        strategy=args.strategy,
        accelerator=args.accelerator,
        devices=args.workers,
        max_epochs=1,
        gradient_clip_val=GRADIENT_NORM,
        callbacks=[TQDMProgressBar(refresh_rate=20)],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    loaders = batched_loader(train, BATCH_SIZE, shuffle=True), batched_loader(held_out, 250)
    trainer.fit(LanguageModel(args.learning_rate), *loaders)
    if trainer.is_global_zero:
        print(f"held-out loss: {trainer.callback_metrics['val_loss']:.3f}")


if __name__ == "__main__":
    main()
