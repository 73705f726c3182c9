"""SyncBatchNormPlugin in a real Trainer."""

import copy
import importlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lightning_hogwild import SyncBatchNormPlugin, convert_sync_batchnorm
from lightning_hogwild.helpers.batchnorm import synchronised_forward
from tests.helpers.test_batchnorm import CallsParent
from tests.helpers.test_learning_rate_support import QUIET, forked


def fit(plugin, ranks, *, strategy="ddp_fork", lightning="lightning.pytorch"):
    """Three updates of 8 samples, of which each rank has its own half. Returns the final state."""
    pl = importlib.import_module(lightning)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 3), CallsParent(3), nn.BatchNorm1d(3).eval(), nn.Linear(3, 1))
            self.data = (torch.randn(3, 8, 4) + torch.arange(8).view(8, 1)).double()

        def train_dataloader(self):
            return DataLoader(self.data.chunk(ranks, 1)[self.global_rank], batch_size=None)

        def training_step(self, batch):
            return (self.layers(batch) - batch[:, :1]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

        def on_fit_end(self):
            assert [layer.training for layer in self.layers[1:3]] == [True, False]
            assert not any(synchronised_forward(layer) for layer in self.layers)

    torch.manual_seed(0)
    module = Module().double()
    options = {"strategy": strategy, "devices": ranks} if ranks > 1 else {"devices": 1}
    pl.Trainer(plugins=plugin, use_distributed_sampler=False, max_epochs=1, **options, **QUIET).fit(module)
    return copy.deepcopy(module.state_dict())


@pytest.mark.parametrize(
    ("lightning", "package"),
    [("lightning.pytorch", "lightning_hogwild"), ("pytorch_lightning", "lightning_hogwild.pytorch_lightning")],
)
@forked
def test_two_ranks_train_as_one_device_does(lightning, package):
    plugin = importlib.import_module(package).SyncBatchNormPlugin
    assert_close(fit(plugin(), 2, lightning=lightning), fit(plugin(), 1, lightning=lightning))


@forked
def test_a_function_can_make_the_process_group():
    alone = fit(SyncBatchNormPlugin(process_group=lambda: dist.new_subgroups(1)[0]), 2)
    assert_close(alone, fit(None, 2))
    assert not torch.allclose(alone["layers.0.weight"], fit(None, 1)["layers.0.weight"], atol=1e-3)


def test_a_list_of_ranks_is_no_process_group():
    with pytest.raises(TypeError, match="new_group"):
        SyncBatchNormPlugin(process_group=[0, 1])


def test_layers_converted_by_the_user_stay_converted():
    model, plugin = nn.Sequential(convert_sync_batchnorm(nn.BatchNorm1d(3)), nn.BatchNorm1d(3)), SyncBatchNormPlugin()
    assert [bool(synchronised_forward(layer)) for layer in plugin.apply(model)] == [True, True]
    assert [bool(synchronised_forward(layer)) for layer in plugin.revert(model)] == [True, False]


@forked
def test_hogwild_refuses_the_plugin_and_points_to_recalibration():
    with pytest.raises(Exception, match="recalibrate_batchnorm"):
        fit(SyncBatchNormPlugin(), 2, strategy="hogwild_fork")
