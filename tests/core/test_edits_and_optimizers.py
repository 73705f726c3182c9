"""What an optimizer does is an update, however it goes about it. An edit beside it still counts once."""

import pytest
import torch
from torch import nn

from lightning_hogwild import Hogwild
from tests.core.test_edits_count_once import Shifted
from tests.editing import train
from tests.processes import run_ranks


def test_an_edit_before_one_optimizers_step_leaves_the_others_clamped_weights_alone():
    def work(rank):
        critic, generator, lowest = Shifted(), Shifted(), 0
        optimizers = [module.make_optimizer() for module in (critic, generator)]
        with Hogwild(nn.ModuleList([critic, generator]), optimizers, max_lead=2) as run:
            for step in range(40):
                critic.weight.sum().backward()
                optimizers[0].step()
                critic.weight.data.clamp_(min=0)
                generator.edited.data.add_(step % 8 == 0)
                optimizers[1].step()
                run.step()
                lowest = min(lowest, critic.weight.min().item())
        return lowest, generator.edited.unique().tolist()

    assert run_ranks(work) == [(0, [6])] * 2


class Sam(torch.optim.Optimizer):
    """Moves the weights before its closure, and back afterwards."""

    def __init__(self, parameters):
        self.inner = torch.optim.SGD(parameters, lr=1)
        super().__init__(self.inner.param_groups, {})

    def move(self, amount):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(amount)

    def second_step(self):
        self.move(-64)
        self.inner.step()

    def step(self, closure):
        self.move(64)
        closure()
        self.second_step()


@pytest.mark.oldest
@pytest.mark.parametrize("way", ["closure", "two methods", "by hand"])
def test_an_optimizers_own_moves_are_no_edits(way):
    def work(rank):
        module = Shifted()
        optimizer = Sam(module.parameters())
        with Hogwild(module, optimizer, merge="sum") as run:
            for module.step in range(12):
                if way != "by hand":  # There, an edit can't be told from a step.
                    module.before_batch()
                optimizer.zero_grad()
                if way == "closure":
                    optimizer.step(lambda: module().backward())
                elif way == "two methods":
                    optimizer.move(64)
                    module().backward()
                    optimizer.second_step()
                else:
                    module().backward()
                    module.weight.data.sub_(module.weight.grad)
                run.step()
        return module.weight.unique().tolist(), module.edited.unique().tolist()

    assert run_ranks(work) == [([12], [1 if way == "by hand" else 102])] * 2


class Mastered(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.detach().clone())
            parameter.data.copy_(master if parameter.grad is None else master.sub_(parameter.grad))


def test_edits_that_master_weights_take_back_stay_without_effect():
    class Clamping(Shifted):
        def after_update(self):
            if self.step > 8:
                self.weight.data.clamp_(max=9)

        def make_optimizer(self):
            return Mastered(self.parameters())

        def at_meeting(self):
            self.notes = [self.optimizer.state[self.weight]["master"][self.rank, 0].item()]

    for result in train(Clamping(), "plain", 30, merge="sum", max_lead=2):
        assert (result.weights["edited"] == 1).all()
        assert result.weights["weight"].max() == 9
        assert result.notes[0] < 2 * 30


def test_edits_before_steps_that_a_gradient_scaler_skips_count_once():
    def work(rank):
        module = Shifted()
        optimizer = module.make_optimizer()
        with Hogwild(module, optimizer, merge="sum") as run:
            module.edited.data.add_(100)
            for step in range(6):
                if step == 1:  # A second batch without a step, and with another edit.
                    module.weight.data.add_(100)
                if step > 1 + 2 * rank:
                    optimizer.step()
                run.step()
        return module.edited.unique().tolist(), module.weight.unique().tolist()

    assert run_ranks(work) == [([101], [100])] * 2
