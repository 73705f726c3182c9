"""A small problem that every worker count solves, for tests that ask whether training still works."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

INPUTS = torch.randn(128, 4, generator=torch.Generator().manual_seed(0))
TARGETS = INPUTS @ torch.tensor([[1.0], [-1.0], [0.5], [0.0]])


def samples(batch_size=8, **options):
    return DataLoader(TensorDataset(INPUTS, TARGETS), batch_size, **options)


class Regression(L.LightningModule):
    """The error starts above 1, and two epochs on two workers take it below 0.01."""

    def __init__(self, lr: float = 0.05):
        super().__init__()
        self.lr = lr
        self.notes = []
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 1)

    def forward(self, inputs):
        return self.head(self.body(inputs))

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("error", self.loss(batch), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def error_of(weights):
    """The error of a `Regression` with these weights, on all the data."""
    module = Regression()
    module.load_state_dict({name: weights[name] for name in module.state_dict()})
    return module.loss((INPUTS, TARGETS)).item()


def assert_learnt(outcomes):
    for outcome in outcomes:
        assert error_of(outcome.weights) < 0.1
        torch.testing.assert_close(outcome.weights, outcomes[0].weights, rtol=0, atol=0)
