"""Shared optimizer state under races, bad gradients and optimizers that don't fit."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import optim
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_hogwild.core.optim.formulas import SQUARES
from tests.core.test_optimizer_state import DENSE, SPARSE, Worker, in_team


def test_step_counts_every_update_of_racing_workers_and_steps_stay_bounded():
    def work(team):
        for name in ("Adam", "Adagrad", "RMSprop", *SPARSE):
            worker = Worker(name, team)
            for seed in range(100):
                before = worker.weight.detach().clone()
                worker.step(seed + 100 * team.rank, scale=10.0 ** (seed % 7 - 4))
                assert (worker.weight - before).abs().max() < 0.1 * 7.3, name
            worker.meet()
            assert worker.state["step"] == 300, name

    in_team(work, ranks=3)


@pytest.mark.parametrize("aliased", [True, False], ids=["aliased", "local copies"])
def test_a_step_stays_bounded_when_the_accumulator_loses_a_write(aliased):
    def work(team):
        for name in ("Adam", "Adagrad", "RMSprop", *SPARSE):
            worker = Worker(name, team, aliased=aliased)
            (slot,) = worker.shared._slots.values()
            if team.rank == 0:
                worker.step(0, scale=100)
                worker.shared.exchange()
                (squares,) = slot._shared.keys() & SQUARES
                slot._shared[squares].zero_()  # As if another worker had written back what it read before.
            dist.barrier()
            if team.rank == 1:
                worker.step(0, scale=1e-6)
                assert 0 < worker.weight.abs().max() < 0.25, name  # Unrepaired, Adam's would be 1e6.
            worker.meet()
            resumed = Worker(name)
            resumed.optimizer.load_state_dict(copy.deepcopy(worker.optimizer.state_dict()))
            resumed.step(0, scale=1e-6)
            assert resumed.weight.abs().max() < 0.25, name

    in_team(work)


def test_what_is_not_safe_is_refused_by_name():
    refused = [
        ("Adam", partial(optim.Adam, amsgrad=True), "Adam for 'weight'.*amsgrad"),
        ("Adam", partial(optim.Adam, betas=(0.9, 0.5)), "Adam for 'weight'.*betas"),
        ("Adam", partial(optim.RMSprop, centered=True), "RMSprop for 'weight'.*centered"),
        ("Adam", optim.LBFGS, "LBFGS for 'weight'.*SparseAdam"),
        ("Adam", type("SharedAdam", (optim.Adam,), {}), "SharedAdam for 'weight'"),
        ("SparseAdam", DENSE["SGD"], "SGD for 'weight'.*sparse table"),
    ]

    def work(team):
        for name, make, cause in refused:
            with pytest.raises(ValueError, match=f"{cause}.*leave `share_optimizer_state` out"):
                Worker(name, team, make=make)
        with pytest.raises(ValueError, match="Rank 0 and rank 1 have different optimizers"):
            Worker(("Adam", "Adagrad")[team.rank], team)

    in_team(work)


def test_a_sparse_step_makes_nothing_of_the_size_of_the_table():
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            in_place_on_rows = operator.overloadpacket is torch.ops.aten.index_copy_ or (
                operator is torch.ops.aten.add_.Tensor and getattr(args[1], "is_sparse", False)
            )
            for leaf in () if in_place_on_rows else tree_leaves(result):
                if isinstance(leaf, torch.Tensor) and not leaf.is_sparse:
                    self.largest = max(self.largest, leaf.numel())
            return result

    def work(team):
        for name in SPARSE:
            worker = Worker(name, team, share=None, rows=10_000)
            with Sizes() as sizes:
                worker.take_turns(range(4))
            assert 0 < sizes.largest <= 18

    in_team(work)


def test_nan_beside_a_local_copy_stays_out_of_the_shared_rows():
    def work(team):
        for name in SPARSE:
            worker = Worker(name, team, aliased=False)
            worker.step(0, scale=float("nan") if team.rank else 1.0)
            assert worker.weight.isnan().any() == bool(team.rank)
            worker.meet()
            assert_close(worker.state, Worker(name).take_turns([0]).state)

    in_team(work)


def test_a_step_that_the_gradient_scaler_skips_is_not_counted():
    def work(team):
        worker, scaler = Worker("fused Adam", team).take_turns(range(2)), torch.amp.GradScaler("cpu")
        scaler.scale(worker.weight.sum() * torch.inf).backward()
        scaler.step(worker.optimizer)
        worker.meet()
        worker.assert_like(Worker("fused Adam").take_turns(range(2)))

    in_team(work)
