"""Every kind of parameter and buffer reaches the shared model, or the run says why not."""

import gc
import math
import random
import sys
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, random_split

from tests.processes import FORK, run_forked
from tests.support import Tallying, assert_level, error_of_fit, fit, hogwild, indices, trainer, turns

MODES = pytest.mark.parametrize("local_copy", [False, True], ids=["aliased", "local copies"])


class Pushing(L.LightningModule):
    """Each step adds 1 to every element of every parameter. Workers take turns, so that no write is lost."""

    def __init__(self, **layers):
        super().__init__()
        self.notes = []
        self.turn = turns()
        for name, layer in layers.items():
            setattr(self, name, layer)

    def on_train_start(self):
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.zero_()

    def on_train_batch_start(self, batch, batch_idx):
        self.turn.acquire()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.turn.release()

    def training_step(self, batch, batch_idx):
        return -sum(parameter.sum().float() for parameter in self.parameters())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def summing(local_copy):
    """Local copies exchange once, at the end, and the second worker does so after the first."""
    return hogwild(local_copy=local_copy, merge="sum", sync_every=1000, max_lead=math.inf)


class InOrder(L.Callback):
    """Holds rank 1's last batch until rank 0 waits at the meeting point."""

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.global_rank == 1 and trainer.is_last_batch:
            module.turn.release()
            trainer.strategy._run.team.roll_calls.wait_for_others()
            module.turn.acquire()


def push(module, local_copy, epochs=1):
    outcomes = fit(module, indices(8), strategy=summing(local_copy), callbacks=[InOrder()], max_epochs=epochs)
    assert_level(outcomes)
    for name, value in outcomes[0].weights.items():
        assert (value == 8 * epochs).all(), f"{name} is {value}"
    return outcomes


@pytest.mark.parametrize("merge", ["auto", "sum"])
def test_a_period_that_does_not_divide_the_epoch_loses_no_update(merge):
    class OwnRow(Tallying):
        def training_step(self, batch, batch_idx):
            return -self.dense[self.global_rank].sum()

    module = OwnRow(1)
    module.dense = nn.Parameter(torch.zeros(3, 5))
    strategy = hogwild(local_copy=True, sync_every=4, merge=merge)
    outcomes = fit(module, indices(33), strategy=strategy, devices=3, max_epochs=2)
    assert (outcomes[0].weights["dense"] == 22).all()


def test_a_steady_update_that_all_workers_make_adds_up():
    class Decaying(Tallying):
        def training_step(self, batch, batch_idx):
            return -1e-3 * self.dense.sum()

    module = Decaying(1)
    module.dense = nn.Parameter(torch.ones(1, 8))
    (first, *_) = fit(module, indices(2000), strategy=hogwild(local_copy=True), devices=4)
    assert 1 + 0.9 * 2 < first.weights["dense"].min() <= first.weights["dense"].max() < 1 + 1.1 * 2


@pytest.mark.parametrize("move", [lambda m: m.double().float(), lambda m: setattr(m.weight, "data", m.weight.data + 0)])
class TestAHookThatMovesAParameter:
    @MODES
    def test_between_epochs_it_is_tied_again(self, move, local_copy):
        class Moving(Pushing):
            def on_train_epoch_start(self):
                if self.current_epoch:  # The first epoch makes the ties anyway.
                    move(self.layer)

        push(Moving(layer=nn.Linear(2, 2)), local_copy, epochs=2)

    def test_inside_a_step_a_local_copy_follows_and_an_alias_is_named(self, move):
        class Moving(Pushing):
            def on_train_batch_start(self, batch, batch_idx):
                super().on_train_batch_start(batch, batch_idx)
                move(self.layer)

        push(Moving(layer=nn.Linear(2, 2)), local_copy=True)
        assert "'layer.weight' was moved" in error_of_fit(
            Moving(layer=nn.Linear(2, 2)), indices(8), strategy=hogwild(local_copy=False)
        )


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_batch_end"])
def test_moving_a_parameter_to_torchs_shared_memory_unties_nothing(hook):
    module = type("Sharing", (Tallying,), {hook: lambda self, *_: self.table.weight.share_memory_()})(8)
    outcomes = fit(module, indices(8), strategy=hogwild(local_copy=hook == "on_train_batch_end"), max_epochs=3)
    assert [outcome.counts for outcome in outcomes] == [[3] * 8] * 2


@pytest.mark.parametrize(("local_copy", "hook"), [(False, "on_train_epoch_end"), (True, "on_train_batch_end")])
def test_two_parameters_may_swap_their_data(local_copy, hook):
    def swap(self, *arguments):
        if (self.global_rank, self.global_step) == (0, 2):
            self.a.data, self.b.data = self.b.data, self.a.data

    module = type("Swapping", (Tallying,), {hook: swap})(4)
    module.a, module.b = (nn.Parameter(torch.tensor(value), requires_grad=False) for value in (1.0, 2.0))
    weights = fit(module, indices(4), strategy=hogwild(local_copy=local_copy), max_epochs=2)[0].weights
    assert (weights["a"], weights["b"]) == (2, 1)


def test_an_ignored_buffer_may_be_of_any_kind():
    class Nested(Tallying):
        def setup(self, stage):
            self.register_buffer("rows", torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), persistent=False)
            self._ddp_params_and_buffers_to_ignore = ["rows"]

    assert fit(Nested(4), indices(4))[0].counts == [1] * 4


def test_shared_optimizer_state_may_be_rebound_between_epochs():
    class Halving(Tallying):
        def configure_optimizers(self):
            return torch.optim.Adagrad(self.parameters(), lr=1)

        def on_train_epoch_end(self):
            total = self.trainer.optimizers[0].state[self.table.weight]["sum"]
            self.notes.append(total.mean().item())
            if self.current_epoch == 0:
                total.data = total.data / 2

    assert fit(Halving(8), indices(8), max_epochs=4)[0].notes == [1, 1.5, 2.5, 3.5]


@MODES
def test_tied_weights_stay_one_tensor_and_change_once(local_copy):
    class Tied(Pushing):
        def on_fit_end(self):
            assert self.first.weight is self.second.weight

    module = Tied(first=nn.Linear(3, 3), second=nn.Linear(3, 3))
    module.second.weight = module.first.weight
    push(module, local_copy)


@MODES
def test_layers_built_in_setup_and_configure_model_are_shared(local_copy):
    class Late(Pushing):
        def setup(self, stage):
            self.early = nn.Linear(2, 2)

        def configure_model(self):
            self.late = nn.Linear(2, 2)

    assert len(push(Late(), local_copy)[0].weights) == 4


def test_a_lazy_layer_is_named_with_the_remedy():
    module = Tallying()
    module.head = nn.LazyLinear(2)
    message = error_of_fit(module, indices(8))
    assert "'head.weight'" in message
    assert "forward pass" in message


@MODES
def test_gradients_from_before_fit_stay_private(local_copy):
    class Marking(Tallying):
        def training_step(self, batch, batch_idx):
            return (1 + self.global_rank) * self.dense.sum()

        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=False)  # Keeps whatever memory the gradient has.

        def on_before_optimizer_step(self, optimizer):
            both_have_gradients.wait(30)
            self.notes.append(self.dense.grad.item())
            both_have_gradients.wait(30)

    both_have_gradients, module = FORK.Barrier(2), Marking()
    module.dense = nn.Parameter(torch.zeros(1))
    module.dense.sum().backward()
    assert module.share_memory().dense.grad.is_shared()
    first, second = fit(module, indices(8), strategy=hogwild(local_copy=local_copy))
    assert (first.notes, second.notes) == ([1] * 4, [2] * 4)


@pytest.mark.parametrize(("workers", "local_copy"), [(2, None), (3, None), (2, True)])
def test_sparse_tables_and_a_dense_head_leave_untouched_rows_alone(workers, local_copy):
    class Mixed(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.used, self.unused = nn.Embedding(50, 4, sparse=True), nn.Embedding(50, 4, sparse=True)
            self.head = nn.Linear(4, 1)

        def training_step(self, batch):
            return self.head(self.used(batch)).square().mean()

        def on_before_optimizer_step(self, optimizer):
            assert self.used.weight.grad.is_sparse

        def configure_optimizers(self):
            return torch.optim.Adagrad(self.parameters(), lr=0.1)

    module = Mixed()
    after = fit(module, indices(24, 2), strategy=hogwild(local_copy=local_copy), devices=workers)[0].weights
    assert (after["used.weight"] != module.used.weight).any(1).tolist() == [True] * 24 + [False] * 26
    assert torch.equal(after["unused.weight"], module.unused.weight)
    assert not torch.equal(after["head.weight"], module.head.weight)


class FlatteningLSTM(nn.LSTM):
    """Does on the CPU what cuDNN does on a GPU: it moves all weights into one new buffer."""

    @torch.no_grad()
    def flatten_parameters(self):
        weights = list(self.parameters())
        flat = torch.cat([weight.flatten() for weight in weights])
        for weight, part in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
            weight.set_(part.view_as(weight))


@pytest.mark.parametrize(
    ("local_copy", "in_steps"), [(False, False), (True, False), (True, True)], ids=["aliased", "once", "in every step"]
)
def test_an_lstm_that_flattens_its_parameters_is_updated(local_copy, in_steps):
    class Recurrent(Pushing):
        def training_step(self, batch, batch_idx):
            if in_steps:
                self.lstm.flatten_parameters()
            return super().training_step(batch, batch_idx) + 0 * self.lstm(torch.ones(2, 3))[0].sum()

    module = Recurrent(lstm=FlatteningLSTM(3, 3))
    assert len({weight.untyped_storage().data_ptr() for weight in module.parameters()}) == 1
    push(module, local_copy)


@MODES
def test_odd_parameters_keep_their_type_and_layout_and_train(local_copy):
    def describe(module):
        return [(p.dtype, p.shape, p.stride()) for p in module.parameters()]

    class Checking(Pushing):
        def training_step(self, batch, batch_idx):
            assert describe(self) == expected
            return super().training_step(batch, batch_idx)

        def on_fit_end(self):
            assert describe(self) == expected

    module = Checking(
        brain=nn.Linear(3, 2).bfloat16(),
        wide=nn.Linear(3, 2).double(),
        last=nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last),
        scalar=nn.Parameter(torch.tensor(0.0)),
        empty=nn.Parameter(torch.zeros(0, 3)),
    )
    expected = describe(module)
    push(module, local_copy)


def test_batchnorm_statistics_are_averaged_and_never_summed():
    class Normalising(Tallying):
        def before_step(self, batch, batch_idx):
            self.norm(torch.tensor([[4.9], [5.1]]))

    module = Normalising()
    module.norm = nn.BatchNorm1d(1, momentum=0.9)
    outcomes = fit(module, indices(64), strategy=hogwild(sync_every=3), devices=4)
    assert_level(outcomes)
    weights = outcomes[0].weights
    assert weights["norm.running_mean"].item() == pytest.approx(5, abs=0.01)
    assert weights["norm.running_var"].item() == pytest.approx(0.02, abs=0.002)
    assert 1 <= weights["norm.num_batches_tracked"] <= 64


def test_a_table_is_one_piece_of_memory_for_all_workers():
    written = FORK.Event()

    class Peeking(Tallying):
        def before_step(self, batch, batch_idx):
            if self.global_rank and written.wait(30):
                self.notes.append(self.counts[0].item())  # With no exchange in between.

        def on_train_batch_end(self, outputs, batch, batch_idx):
            written.set()

    outcomes = fit(Peeking(), indices(4), strategy=hogwild(max_lead=math.inf), devices=4)
    assert [outcome.notes for outcome in outcomes] == [[], [1], [1], [1]]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return index, torch.rand(()).item()


@pytest.mark.oldest
@pytest.mark.parametrize(("custom_sampler", "loader_workers"), [(False, 0), (True, 0), (False, 1)])
def test_seeded_workers_draw_ddps_noise_and_agree_on_splits_and_shards(custom_sampler, loader_workers):
    class Drawing(Tallying):
        def setup(self, stage):
            self.part, _ = random_split(Noisy(), [32, 8])

        def train_dataloader(self):
            sampler = SubsetRandomSampler(range(32)) if custom_sampler else None
            return DataLoader(self.part, sampler=sampler, num_workers=loader_workers)

        def training_step(self, batch, batch_idx):
            self.notes += [torch.rand(()).item(), np.random.rand(), random.random(), *map(torch.Tensor.item, batch)]
            return super().training_step(batch[0], batch_idx)

    def run(strategy):
        L.seed_everything(3)
        return fit(Drawing(40), strategy=strategy, max_epochs=2)

    outcomes, under_ddp = run_forked(lambda: run(hogwild()), lambda: run("ddp_fork"))
    assert [outcome.notes for outcome in outcomes] == [outcome.notes for outcome in under_ddp]
    assert sorted(outcomes[0].counts) == [0] * 8 + [2] * 32


@MODES
def test_the_module_is_ordinary_after_fit(local_copy):
    class Checking(Tallying):
        def on_fit_end(self):
            self.table.weight.data.fill_(self.global_rank)
            self.trainer.strategy.barrier()
            assert (self.counts == self.global_rank).all()
            assert self.table.weight.untyped_storage().resizable()

    def run():
        module, fitter = Checking(), trainer(hogwild(local_copy=local_copy))
        fitter.fit(module, indices(8))
        return module.counts.sum().item()

    assert run_forked(run) == [0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_after_fit_a_large_table_and_its_state_are_private_without_being_copied():
    def mapping_of(tensor):
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            if start <= tensor.data_ptr() < end:
                return line.split()[1], "lightning_hogwild" in line

    class Checking(Tallying):
        def configure_optimizers(self):
            return torch.optim.Adagrad(self.parameters(), lr=1)

        def on_fit_end(self):
            gc.collect()
            for tensor in (self.table.weight.data, self.trainer.optimizers[0].state[self.table.weight]["sum"]):
                assert mapping_of(tensor) == ("rw-p", True)
                tensor[-1] = 1 + self.global_rank
                self.trainer.strategy.barrier()
                assert (tensor[:8].sum(), tensor[-1]) == (8, 1 + self.global_rank)

    def run():
        module = Checking(5_000_000)
        trainer().fit(module, indices(8))
        return module.counts.sum().item()

    assert run_forked(run) == [9]
