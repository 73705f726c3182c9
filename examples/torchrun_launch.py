"""Train the demo's convnet on digits, in workers that torchrun starts.

    torchrun --nproc-per-node 2 -m examples.torchrun_launch

Lightning sees torchrun's environment and starts no process of its own. All that the script has to do is give the
Trainer the same numbers of devices and nodes.
"""

import argparse
import os
from collections.abc import Sequence

import lightning as L
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from torch.utils.data import DataLoader

import lightning_hogwild  # noqa: F401  Registers the strategy's names.
from examples import datasets
from examples.demo import BATCH_SIZE, EVALUATION_BATCH_SIZE, ConvNet, quieten_lightning

COMMAND = "torchrun --nproc-per-node 2 -m examples.torchrun_launch"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog=COMMAND, description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--accelerator", default="cpu", help="cpu (default) or gpu")
    parser.add_argument("--epochs", type=int, default=10, help="default: %(default)s")
    args = parser.parse_args(argv)
    if not torch.distributed.is_torchelastic_launched():
        raise SystemExit(f"error: this example needs torchrun's environment. Start it with `{COMMAND}`.")
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    quieten_lightning()
    L.seed_everything(0, verbose=False)
    train_set, test_set = datasets.load("digits")

    trainer = L.Trainer(
        strategy="hogwild",
        accelerator=args.accelerator,
        devices=devices,
        num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
        max_epochs=args.epochs,
        callbacks=[TQDMProgressBar(refresh_rate=10)],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    trainer.fit(
        ConvNet(image_size=test_set.tensors[0].shape[-1]),
        DataLoader(train_set, BATCH_SIZE, shuffle=True),
        DataLoader(test_set, EVALUATION_BATCH_SIZE),
    )
    if trainer.is_global_zero:
        print(f"held-out accuracy with {trainer.world_size} workers: {trainer.callback_metrics['val_accuracy']:.1%}")


if __name__ == "__main__":
    main()
