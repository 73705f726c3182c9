"""Shared optimizer state without a Trainer.

Gradients are given, not computed, and each worker has weights of its own. So workers that take turns must end with the
state of one stock optimizer that saw all gradients, and their changes to the weights must add up to its change.
"""

import copy
import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.testing import assert_close

from lightning_hogwild.core.copies.inventory import find_parameters
from lightning_hogwild.core.optim.state import SharedOptimizerState
from lightning_hogwild.core.workers.team import Team
from tests import simulated_device
from tests.processes import run_ranks

DENSE = {
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.3),
    "Nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    "Adam": partial(optim.Adam, lr=0.1),
    "AdamW": partial(optim.AdamW, lr=0.1, weight_decay=0, foreach=True),
    "fused Adam": partial(optim.Adam, lr=0.1, fused=True),
    "Adagrad": partial(optim.Adagrad, lr=0.1, lr_decay=0.1, initial_accumulator_value=0.5),
    "RMSprop": partial(optim.RMSprop, lr=0.01, momentum=0.5),
}
SPARSE = {
    "sparse Adagrad": partial(optim.Adagrad, lr=0.1, lr_decay=0.1, maximize=True),
    "SparseAdam": partial(optim.SparseAdam, lr=0.1),
}
ALL = DENSE | SPARSE

# The first optimizer of a process imports torch._dynamo, which forked workers would each spend seconds on.
optim.SGD([nn.Parameter(torch.zeros(1))])


class Worker:
    """A table of zeros with an optimizer. Without a team it is the stock optimizer to compare with."""

    def __init__(self, name, team=None, share=True, aliased=True, device="cpu", rows=6, dtype=None, make=None):
        self.name, self.team, self.sparse = name, team, name in SPARSE
        self.module = nn.Embedding(rows, 3, sparse=self.sparse, _weight=torch.zeros(rows, 3, dtype=dtype)).to(device)
        self.weight = self.module.weight
        self.optimizer = (make or ALL[name])(self.module.parameters())
        self.aliased = {"weight"} if aliased else set()
        if team:
            self.shared = SharedOptimizerState(team, share)
            self.start()

    @property
    def state(self):
        return self.optimizer.state_dict()["state"].get(0, {})

    def start(self):
        self.shared.start([self.optimizer], find_parameters(self.module), self.aliased)

    def meet(self):
        self.shared.exchange()
        dist.barrier()
        self.shared.enter_meeting()

    def step(self, seed, scale=1.0):
        def closure():
            random = torch.Generator().manual_seed(seed)
            gradient = scale * torch.randn(6, 3, generator=random, dtype=self.weight.dtype)
            if self.sparse:
                rows = torch.randint(4, (1, 6), generator=random)
                gradient = torch.sparse_coo_tensor(rows, gradient, self.weight.shape, check_invariants=True)
            self.weight.grad = gradient.to(self.weight.device)
            return seed

        if seed % 3 == 2:
            closure()
            self.optimizer.step()
        else:
            assert (self.optimizer.step(closure) if seed % 3 else self.optimizer.step(closure=closure)) == seed
        assert self.weight.grad is not None

    def take_turns(self, seeds, turn=1):
        for index, seed in enumerate(seeds):
            if self.team is None or index // turn % self.team.size == self.team.rank:
                self.step(seed)
                if self.team and (index + 1) % turn == 0:
                    self.shared.exchange()
            if self.team:
                dist.barrier()
        return self

    def assert_like(self, stock):
        change = self.weight.detach().cpu().clone()
        dist.all_reduce(change)
        assert_close(change, stock.weight.detach(), msg=lambda text: f"{self.name}: {text}")
        assert_close(self.state, stock.state, check_device=False, msg=lambda text: f"{self.name}: {text}")
        assert type(self.state.get("step")) is type(stock.state.get("step"))


def in_team(function, ranks=2):
    return run_ranks(lambda rank: function(Team()), ranks)


@pytest.mark.parametrize("aliased", [True, False], ids=["aliased", "local copies"])
def test_workers_that_take_turns_equal_one_stock_optimizer(aliased):
    def work(team):
        for name in ALL:
            worker = Worker(name, team, aliased=aliased).take_turns(range(12), turn=2)
            worker.meet()
            worker.assert_like(Worker(name).take_turns(range(12)))

    in_team(work, ranks=3)


@pytest.mark.simulated
def test_state_on_a_device_is_shared_and_stays_on_it():
    def work(team):
        simulated_device.install()
        for name in ("SGD", "Adam", "Adagrad", "RMSprop", *SPARSE):
            worker = Worker(name, team, aliased=False, device=f"sim:{team.rank}").take_turns(range(4))
            for call in (worker.shared.pull, worker.meet, worker.start, worker.shared.release):
                call()
                devices = {value.device for key, value in worker.state.items() if key != "step"}
                assert call == worker.start or devices == {worker.weight.device}
            worker.assert_like(Worker(name).take_turns(range(4)))

    in_team(work)


def test_complex_and_double_parameters_equal_the_stock_optimizer():
    def work(team):
        for name in ("Adam", "Adagrad", "RMSprop"):
            for dtype in (torch.complex64, torch.float64):
                worker = Worker(name, team, dtype=dtype).take_turns(range(4))
                worker.meet()
                worker.assert_like(Worker(name, dtype=dtype).take_turns(range(4)))

    in_team(work)


def test_local_copies_that_step_at_once_lose_no_contribution():
    def work(team):
        for name in ("Adam", "Adagrad"):
            worker = Worker(name, team, aliased=False)
            for seed in range(3):
                worker.step(3 * team.rank + seed)
            assert worker.state["step"] == 3
            for rank in range(2):
                dist.barrier()
                if rank == team.rank:
                    worker.shared.exchange()
            worker.meet()
            assert_close(worker.state, Worker(name).take_turns(range(6)).state)

    in_team(work)


def test_state_is_still_shared_after_a_resume():
    def work(team):
        for name in ALL:
            stock = Worker(name).take_turns(range(3))
            worker = Worker(name, team)
            worker.meet()
            if team.rank == 0:
                worker.optimizer.load_state_dict(copy.deepcopy(stock.optimizer.state_dict()))
                worker.weight.data.copy_(stock.weight)
            worker.start()
            worker.take_turns(range(3, 7)).meet()
            worker.assert_like(stock.take_turns(range(3, 7)))

    in_team(work)


def test_state_made_by_one_rank_alone_is_in_every_ranks_checkpoint():
    def work(team):
        for name in ALL:
            worker, stock = Worker(name, team), Worker(name)
            worker.shared.pull()
            assert_close(worker.state, stock.state)  # Still none, except for Adagrad.
            dist.barrier()
            if team.rank == 1:
                worker.step(0)
            worker.meet()
            torch.save(worker.optimizer.state_dict(), file := io.BytesIO())
            saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            assert_close(saved["state"][0], stock.take_turns([0]).state)

    in_team(work)


def test_a_pulled_state_is_a_snapshot_and_sharing_goes_on():
    def work(team):
        for name in ALL:
            worker = Worker(name, team).take_turns(range(2))
            if team.rank == 0:
                worker.shared.pull()
            dist.barrier()
            if team.rank == 1:
                worker.step(2)
            dist.barrier()
            if team.rank == 0:
                assert_close(worker.state, Worker(name).take_turns(range(2)).state)
            worker.take_turns(range(3, 5)).meet()
            worker.assert_like(Worker(name).take_turns(range(5)))

    in_team(work)


def test_an_edit_at_a_meeting_point_is_applied_once():
    def work(team):
        for name in ("Adam", "SparseAdam"):
            worker, stock = Worker(name, team).take_turns(range(2)), Worker(name).take_turns(range(2))
            with torch.inference_mode():
                worker.meet()
            for each in (worker, stock):
                each.state["exp_avg"].mul_(0.5)
            worker.start()
            worker.take_turns(range(2, 4)).meet()
            worker.assert_like(stock.take_turns(range(2, 4)))

    in_team(work)


def test_an_edit_inside_a_step_reaches_the_other_workers():
    edits = [
        lambda worker: worker.optimizer.state.clear(),
        lambda worker: worker.state["exp_avg"].zero_(),
        lambda worker: worker.optimizer.load_state_dict(Worker(worker.name).take_turns([9]).optimizer.state_dict()),
    ]

    def work(team):
        for name in ("Adam", "SparseAdam"):
            for edit in edits:
                worker, stock = Worker(name, team).take_turns(range(2)), Worker(name).take_turns(range(2))
                edit(stock)
                if team.rank == 1:
                    edit(worker)
                    worker.shared.exchange()
                dist.barrier()
                worker.take_turns(range(2, 4)).meet()
                worker.assert_like(stock.take_turns(range(2, 4)))

    in_team(work)


def test_a_new_parameter_group_is_shared_from_the_next_meeting_point():
    def work(team):
        worker = Worker("Adam", team).take_turns(range(2))
        worker.meet()
        worker.module.extra = extra = nn.Parameter(torch.zeros(()))
        worker.optimizer.add_param_group({"params": [extra]})
        worker.start()
        extra.grad = torch.ones(())
        worker.take_turns(range(2, 4)).meet()
        worker.assert_like(Worker("Adam").take_turns(range(4)))
        assert worker.optimizer.state[extra]["step"] == 2

    in_team(work)


def test_released_optimizers_are_private_and_have_no_hooks():
    def work(team):
        for name in ALL:
            worker = Worker(name, team).take_turns(range(2))
            worker.meet()
            worker.start()
            worker.shared.release()
            assert not worker.optimizer._optimizer_step_pre_hooks and not worker.optimizer._optimizer_step_post_hooks
            dist.barrier()
            worker.step(2 + team.rank)
            dist.barrier()
            assert_close(worker.state, Worker(name).take_turns([0, 1, 2 + team.rank]).state)

    in_team(work)


def test_the_default_shares_only_aliased_sparse_tables():
    def steps(team, name, **options):
        worker = Worker(name, team, **options).take_turns(range(4))
        hooked = bool(worker.optimizer._optimizer_step_pre_hooks)
        worker.meet()
        return int(worker.state.get("step", 0)), hooked

    def work(team):
        for name in SPARSE:
            assert steps(team, name, share=None) == (4, True)
            assert steps(team, name, share=None, aliased=False) == (2, False)
            assert steps(team, name, share=False) == (2, False)
        assert steps(team, "Adam", share=None) == (2, False)
        assert steps(team, "SparseAdam", share=None, make=DENSE["SGD"]) == (0, False)
        assert steps(team, "SparseAdam", share=None, make=type("Mine", (optim.Adagrad,), {})) == (2, False)
        assert steps(team, "SparseAdam", share=True, make=optim.SGD) == (0, False)

    in_team(work)


@pytest.mark.extra  # `test_aliases.py` compiles a step too.
def test_a_compiled_step_is_shared_too():
    def work(team):
        worker = Worker("Adam", team)
        worker.optimizer.step = torch.compile(worker.optimizer.step, backend="eager")
        worker.take_turns(range(2, 14, 3)).meet()
        worker.assert_like(Worker("Adam").take_turns(range(2, 14, 3)))

    in_team(work)


def test_the_users_step_hooks_see_a_sparse_gradient():
    def work(team):
        seen = []

        def make(parameters):
            optimizer = optim.SparseAdam(parameters)
            optimizer.register_step_post_hook(lambda *_: seen.append(worker.weight.grad is not None))
            return optimizer

        worker = Worker("SparseAdam", team, make=make)
        worker.step(0)
        return seen

    assert in_team(work) == [[True], [True]]
