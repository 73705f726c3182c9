"""Fine-tune distilgpt2 with LoRA, and print its held-out loss beside DDP's and one device's.

    pip install transformers peft
    python -m examples.lora
    python -m examples.lora --accelerator gpu --workers 4 --hogwild-only

The model learns to write the entries of Princeton's WordNet, which Debian's `wordnet-base` installs. Hogwild exchanges
only the adapters, and needs no option for that: the base is frozen.
"""

from collections.abc import Sequence
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.utils.data import TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.comparison import compare, parser_for
from examples.language_model import warm_up_and_cosine
from examples.wordnet import DEBIAN_WORDNET, batched_loader

MODEL = "distilbert/distilgpt2"
CONTEXT, BATCHES, BATCH_SIZE, HELD_OUT = 32, 256, 4, 128
LEARNING_RATE = 0.004


def load(folder: Path, batches: int) -> tuple[TensorDataset, TensorDataset]:
    """Rows of tokens from entries such as "dog: a member of the genus Canis", for training and held out."""
    lines = (folder / "data.noun").read_text(encoding="latin-1").splitlines()
    entries = [f"{line.split()[4]}: {line.partition('| ')[2].strip()}" for line in lines if not line.startswith(" ")]
    np.random.default_rng(0).shuffle(entries)
    count = HELD_OUT + batches * BATCH_SIZE
    pieces = AutoTokenizer.from_pretrained(MODEL)([entry + "\n" for entry in entries[: 4 * count]])["input_ids"]
    tokens = torch.tensor([token for piece in pieces for token in piece])
    rows = tokens[: len(tokens) // CONTEXT * CONTEXT].view(-1, CONTEXT)[:count]
    return TensorDataset(rows[HELD_OUT:]), TensorDataset(rows[:HELD_OUT])


class FineTuning(L.LightningModule):
    def __init__(self, learning_rate: float) -> None:
        super().__init__()
        config = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
        self.model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), config).train()
        self.learning_rate = learning_rate

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        return self.model(input_ids=batch[0], labels=batch[0]).loss

    def validation_step(self, batch: Sequence[Tensor]) -> None:
        self.log("val_loss", self.training_step(batch), sync_dist=True, batch_size=len(batch[0]))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], self.learning_rate)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: warm_up_and_cosine(step / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for("lora", __doc__, LEARNING_RATE)
    parser.add_argument("--data-dir", type=Path, default=DEBIAN_WORDNET, help="default: %(default)s")
    parser.add_argument("--batches", type=int, default=BATCHES, help="of all workers (default: %(default)s)")
    args = parser.parse_args(argv)
    try:
        train, held_out = load(args.data_dir, args.batches)
    except FileNotFoundError as error:
        raise SystemExit(f"error: {error}. Install Debian's wordnet-base, or pass --data-dir.") from None
    loaders = batched_loader(train, BATCH_SIZE, shuffle=True), batched_loader(held_out, 16)
    compare(lambda rate, _: FineTuning(rate), loaders, args)


if __name__ == "__main__":
    main()
