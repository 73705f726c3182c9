"""The module's own collectives are real, inside a training step too."""

import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.processes import FORK
from tests.support import Tallying, Validating, assert_level, fit, indices


def by_lightning(module, tensor):
    return module.all_gather(tensor).sum()


def by_torch(module, tensor):
    total = tensor.clone()
    dist.all_reduce(total)
    return total.sum()


CALLS = pytest.mark.parametrize("add_up", [by_lightning, by_torch])


@pytest.mark.oldest
def test_all_gather_in_a_step_is_real_and_warns_once():
    class Gathering(Tallying):
        def before_step(self, batch, batch_idx):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("ignore")
                warnings.simplefilter("always", UserWarning)
                gathered = self.all_gather({"rank": self.global_rank, "step": torch.tensor(batch_idx)})
            assert (gathered["rank"].tolist(), gathered["step"].tolist()) == ([0, 1], [batch_idx] * 2)
            self.notes += [str(warning.message) for warning in caught]

    first, second = fit(Gathering(), indices(8), max_epochs=2)
    [message] = first.notes + second.notes
    assert "wait for each other" in message


@pytest.mark.oldest
def test_all_gather_in_a_step_carries_gradients_back():
    class Contrastive(Tallying):
        def training_step(self, batch, batch_idx):
            return (self.all_gather(self.table(batch), sync_grads=True) * -(self.global_rank + 1)).sum()

    assert fit(Contrastive(8), indices(8))[0].counts == [1 + 2] * 8


@pytest.mark.oldest
def test_all_gather_in_validation_and_epoch_hooks_is_real_and_silent():
    class Gathering(Tallying):
        def validation_step(self, batch):
            self.notes.append(self.all_gather(batch).flatten().tolist())

        def on_train_epoch_end(self):
            with warnings.catch_warnings():
                warnings.simplefilter("error", UserWarning)
                self.notes.append(self.all_gather(self.global_rank).tolist())
            self.notes.append(self.trainer.strategy.broadcast(self.global_rank, src=1))

    for outcome in fit(Gathering(), indices(8), indices(4)):
        assert outcome.notes == [[0, 1], [2, 3], [0, 1], 1]


@CALLS
def test_collectives_in_steps_go_with_validation_and_checkpoints(add_up):
    class Adding(Validating):
        def before_step(self, batch, batch_idx):
            assert add_up(self, torch.tensor([batch_idx])) == 2 * batch_idx

    outcomes = fit(Adding(16), indices(16), indices(3), max_epochs=2, val_check_interval=3, enable_checkpointing=True)
    assert outcomes[0].counts == [2] * 16
    assert_level(outcomes)


@CALLS
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
def test_one_workers_stop_ends_training_that_has_collectives_in_its_steps(add_up, rank, hook):
    class Stopping(Validating):
        def before_step(self, batch, batch_idx):
            assert add_up(self, torch.tensor([batch_idx])) == 2 * batch_idx

    def stop(self, *arguments):
        self.trainer.should_stop |= (self.global_rank, arguments[-1]) == (rank, 3)

    setattr(Stopping, hook, stop)
    outcomes = fit(Stopping(), indices(64), indices(2), max_epochs=2, enable_checkpointing=True)
    assert 4 <= outcomes[0].global_step < 32
    assert sum(outcomes[0].counts) == 2 * outcomes[0].global_step
    assert_level(outcomes)


@pytest.mark.parametrize("hook", ["before_step", "on_train_batch_end"])
def test_occasional_collectives_go_with_scored_checkpoints_and_a_stop(hook, tmp_path):
    class Stopping(Validating):
        def on_train_batch_start(self, batch, batch_idx):
            self.log("score", -float(self.global_step))
            self.trainer.should_stop |= (self.global_rank, self.global_step) == (0, 13)

    def add_up(self, *arguments):
        if (batch_idx := arguments[-1]) % 3 == 0:
            assert by_torch(self, torch.tensor([batch_idx])) == 2 * batch_idx

    setattr(Stopping, hook, add_up)
    saver = ModelCheckpoint(tmp_path, monitor="score", every_n_train_steps=2)
    outcomes = fit(Stopping(), indices(20), indices(3), max_epochs=3, enable_checkpointing=True, callbacks=[saver])
    assert 14 <= outcomes[0].global_step <= 20
    assert_level(outcomes)


@CALLS
def test_max_time_ends_training_that_has_collectives_in_its_steps(add_up):
    class Adding(Validating):
        def before_step(self, batch, batch_idx):
            assert add_up(self, torch.tensor([self.global_step])) == 2 * self.global_step

    settings = {"max_epochs": -1, "max_time": timedelta(seconds=0.3)}
    assert_level(fit(Adding(), indices(64), indices(2), **settings))


def test_a_raw_collective_in_validation_sees_every_worker():
    class Adding(Tallying):
        def validation_step(self, batch):
            self.notes.append(by_torch(self, batch).item())

        def on_validation_epoch_end(self):
            dist.barrier()

    for outcome in fit(Adding(), indices(8), indices(4), val_check_interval=2):
        assert outcome.notes == [1, 5] * 2


def test_a_stop_ends_training_that_has_collectives_on_another_group_in_its_steps():
    ahead = FORK.Event()

    class Grouped(Tallying):
        def on_train_start(self):
            self.group = dist.new_group([0, 1])

        def before_step(self, batch, batch_idx):
            if batch_idx == 4:
                ahead.set()
            dist.all_reduce(torch.ones(1), group=self.group)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if (self.global_rank, batch_idx) == (0, 3):
                self.trainer.should_stop = ahead.wait(30)

    assert_level(fit(Grouped(), indices(64), timeout=20))
