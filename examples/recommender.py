"""Train a recommender whose tables stay in host memory, and print its held-out loss beside DDP's and one device's.

    python -m examples.recommender
    python -m examples.recommender --accelerator gpu --workers 4 --spare-rows 100000000 --hogwild-only

The clicks are made up: users and items have hidden tastes, an item's tags hint at its own, and some items are far more
popular than others. Under Hogwild the tables are built on the meta device, so that they only ever exist once.
"""

from collections.abc import Sequence

import lightning as L
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from examples.comparison import compare, parser_for
from examples.wordnet import batched_loader

USERS, ITEMS, TASTES, WIDTH = 5000, 5000, 4, 16
TAGS = 2 * TASTES
BATCHES, BATCH_SIZE, HELD_OUT = 2000, 256, 20_000
LEARNING_RATE = 0.1


def make_clicks(batches: int) -> tuple[TensorDataset, TensorDataset]:
    """A user, an item, its two tags, and whether the user clicked on it. For training, and held out."""
    generator, count = torch.Generator().manual_seed(0), HELD_OUT + batches * BATCH_SIZE
    user_tastes, item_tastes = (torch.randn(rows, TASTES, generator=generator) for rows in (USERS, ITEMS))
    tags = torch.cat([item_tastes, -item_tastes], dim=1).topk(2).indices
    users = torch.randint(USERS, (count,), generator=generator)
    items = torch.multinomial(1 / torch.arange(10.0, ITEMS + 10), count, replacement=True, generator=generator)
    clicks = torch.bernoulli((user_tastes[users] * item_tastes[items]).sum(1).sigmoid(), generator=generator)
    columns = users, items, tags[items], clicks
    return TensorDataset(*(c[HELD_OUT:] for c in columns)), TensorDataset(*(c[:HELD_OUT] for c in columns))


class Table(nn.EmbeddingBag):
    def __init__(self, rows: int, on_host: bool) -> None:
        """The other runs get dense gradients, which NCCL needs. Adagrad takes the same steps with either."""
        super().__init__(rows, WIDTH, sparse=on_host, device="meta" if on_host else "cpu")

    def reset_parameters(self) -> None:
        """Hogwild calls this once, to fill a table that was built on the meta device."""
        nn.init.normal_(self.weight, std=0.05)


class Recommender(L.LightningModule):
    def __init__(self, learning_rate: float, spare_rows: int, on_host: bool) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.head = nn.Sequential(nn.Linear(WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))
        self.users, self.items, self.tags = (Table(rows, on_host) for rows in (USERS + spare_rows, ITEMS, TAGS))

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        users, items, tags, clicks = batch
        match = self.users(users.unsqueeze(1)) * (self.items(items.unsqueeze(1)) + self.tags(tags))
        return nn.functional.binary_cross_entropy_with_logits(match.sum(1) + self.head(match).squeeze(1), clicks)

    def validation_step(self, batch: Sequence[Tensor]) -> None:
        self.log("val_loss", self.training_step(batch), sync_dist=True, batch_size=len(batch[0]))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return torch.optim.Adagrad(self.parameters(), self.learning_rate)


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for("recommender", __doc__, LEARNING_RATE)
    parser.add_argument("--batches", type=int, default=BATCHES, help="of all workers (default: %(default)s)")
    parser.add_argument("--spare-rows", type=int, default=0, help="users who never come, at 128 bytes each")
    args = parser.parse_args(argv)
    train, held_out = make_clicks(args.batches)
    loaders = batched_loader(train, BATCH_SIZE, shuffle=True), batched_loader(held_out, 1000)
    compare(lambda rate, on_host: Recommender(rate, args.spare_rows, on_host), loaders, args, host_tables=True)


if __name__ == "__main__":
    main()
