"""Train a conditional GAN to draw handwritten digits, with two optimizers and manual optimisation.

    python -m examples.gan
    python -m examples.gan --workers 4

The module is plain Lightning: only the Trainer's `strategy` knows about Hogwild.
"""

import argparse
from collections.abc import Sequence

import lightning as L
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from torch import Tensor, nn
from torch.nn.functional import one_hot, softplus
from torch.utils.data import DataLoader, TensorDataset

import lightning_hogwild  # noqa: F401  Registers the strategy's names.
from examples import datasets
from examples.demo import quieten_lightning

CLASSES = 10
SIDE = 8
NOISE = 16
BATCH_SIZE = 64
LEARNING_RATE = 0.001
SHADES = " .:+#"


def _network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs + CLASSES, 128),
        nn.LeakyReLU(0.2),
        nn.Linear(128, 128),
        nn.LeakyReLU(0.2),
        nn.Linear(128, outputs),
    )


def _with_labels(vectors: Tensor, labels: Tensor) -> Tensor:
    return torch.cat([vectors.flatten(1), 4.0 * one_hot(labels, CLASSES)], dim=1)


class GAN(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.discriminator = _network(NOISE, SIDE * SIDE), _network(SIDE * SIDE, 1)

    def on_train_start(self) -> None:
        torch.manual_seed(torch.initial_seed() + self.global_rank)  # Each worker draws its own noise.

    def forward(self, labels: Tensor) -> Tensor:
        """Draws one image for each label."""
        noise = torch.randn(len(labels), NOISE, device=self.device)
        return self.generator(_with_labels(noise, labels)).sigmoid().view(-1, 1, SIDE, SIDE)

    def realness(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.discriminator(_with_labels(2 * images - 1, labels))

    def training_step(self, batch: Sequence[Tensor]) -> None:
        images, labels = batch
        generator_optimizer, discriminator_optimizer = self.optimizers()

        self.toggle_optimizer(generator_optimizer)
        drawings = self(labels)
        generator_loss = softplus(-self.realness(drawings, labels)).mean()
        self._descend(generator_optimizer, generator_loss)
        self.untoggle_optimizer(generator_optimizer)

        self.toggle_optimizer(discriminator_optimizer)
        real, fake = self.realness(images, labels), self.realness(drawings.detach(), labels)
        discriminator_loss = (softplus(-real) + softplus(fake)).mean()
        self._descend(discriminator_optimizer, discriminator_loss)
        self.untoggle_optimizer(discriminator_optimizer)

        self.log_dict({"generator": generator_loss, "discriminator": discriminator_loss}, prog_bar=True)

    def _descend(self, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        networks = self.generator, self.discriminator
        return [torch.optim.Adam(network.parameters(), LEARNING_RATE, betas=(0.5, 0.999)) for network in networks]


@torch.no_grad()
def legibility(gan: GAN, real: TensorDataset) -> float:
    """The share of 1,000 drawings whose nearest real image shows the digit that was asked for. Chance is 10%."""
    images, labels = real.tensors
    wanted = torch.arange(CLASSES).repeat(100)
    nearest = torch.cdist(gan(wanted).flatten(1), images.flatten(1)).argmin(1)
    return float((labels[nearest] == wanted).float().mean())


def as_text(images: Tensor) -> str:
    """The images side by side."""
    shades = (images.squeeze(1) * (len(SHADES) - 1)).round().long().transpose(0, 1).tolist()
    return "\n".join(" ".join("".join(SHADES[shade] for shade in row) for row in line) for line in shades)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m examples.gan", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--strategy", default="hogwild", help="hogwild (default), hogwild_fork, auto, ...")
    add("--accelerator", default="cpu", help="cpu (default) or gpu")
    add("--workers", type=int, default=2, help="the Trainer's devices (default: %(default)s)")
    add("--epochs", type=int, default=60, help="default: %(default)s")
    args = parser.parse_args(argv)
    quieten_lightning()
    L.seed_everything(0, verbose=False)
    train_set, test_set = datasets.load("digits")

    gan = GAN()
    trainer = L.Trainer(
        strategy=args.strategy,
        accelerator=args.accelerator,
        devices=args.workers,
        max_epochs=args.epochs,
        callbacks=[TQDMProgressBar(refresh_rate=20)],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(gan, DataLoader(train_set, BATCH_SIZE, shuffle=True))
    if trainer.is_global_zero:
        print(as_text(gan(torch.arange(CLASSES))))
        print(f"drawings nearest to a held-out image of the right digit: {legibility(gan, test_set):.1%}")


if __name__ == "__main__":
    main()
