"""Two nodes of two workers each, on loopback."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_hogwild.core.nodes import mirror
from lightning_hogwild.core.nodes.rounds import ParameterRounds
from tests.breaking import saving
from tests.like_ddp.support import Counter, updates
from tests.processes import FORK, free_port, run_forked
from tests.support import (
    NotingWarnings,
    Recorder,
    Stream,
    Tallying,
    Validating,
    assert_level,
    fit,
    hogwild,
    indices,
    trainer,
    wait_for,
)

ROOT = Path(__file__).parents[2]


def as_slurm_task(rank, port):
    os.environ.update(SLURM_NTASKS="4", SLURM_NTASKS_PER_NODE="2", SLURM_JOB_NAME="test", SLURM_NODELIST="127.0.0.1")
    os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank % 2), SLURM_NODEID=str(rank // 2))
    os.environ.update(MASTER_PORT=str(port))


def fit_on_nodes(module, *loaders, options=None, **settings):
    port = free_port()

    def task(rank):
        as_slurm_task(rank, port)
        strategy = hogwild(start_method="popen", **options or {})
        callbacks = [*settings.pop("callbacks", []), recorder]
        trainer(strategy, num_nodes=2, callbacks=callbacks, default_root_dir=folder, **settings).fit(module, *loaders)

    with tempfile.TemporaryDirectory() as folder:
        recorder = Recorder(folder)
        run_forked(*(lambda rank=rank: task(rank) for rank in range(4)))
        outcomes = recorder.outcomes()
    assert len(outcomes) == 4
    assert_level(outcomes)
    return outcomes


class SlowNode(Validating):
    def before_step(self, batch, batch_idx):
        self.notes += batch.tolist()
        time.sleep(0.05 * self.trainer.node_rank)


@pytest.mark.oldest
@pytest.mark.parametrize("local_copy", [False, True])
def test_nodes_settle_on_one_model_for_validation_and_checkpoints(local_copy, tmp_path):
    class Normalising(SlowNode):
        def before_step(self, batch, batch_idx):
            super().before_step(batch, batch_idx)
            self.norm(torch.tensor([[1.0], [2.0]]) + self.trainer.node_rank)

    module = Normalising()
    module.norm = torch.nn.BatchNorm1d(1)
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=8, save_top_k=-1, filename="{step}")
    settings = {"val_check_interval": 8, "enable_checkpointing": True, "callbacks": [saver]}
    first, *_ = fit_on_nodes(module, indices(64), indices(3), options={"local_copy": local_copy}, **settings)
    assert first.counts == [1] * 64
    assert first.metrics["total"] == 64
    assert 1 < first.weights["norm.running_mean"] < 2.5
    assert [torch.load(tmp_path / f"step={n}.ckpt")["state_dict"]["table.weight"].sum() for n in (8, 16)] == [32, 64]


@pytest.mark.parametrize("local_copy", [False, True])
def test_changes_cross_nodes_while_a_worker_there_stands_still(local_copy):
    class Watching(Tallying):
        def training_step(self, batch, batch_idx):
            if self.global_rank == 3:
                assert seen.wait(30)
            elif self.global_rank == 2 and batch_idx == 1:
                session = self.trainer.strategy._session
                wait_for(lambda: session.step() or self.counts.sum() == 2 * 8 + 1)
                seen.set()
            return super().training_step(batch, batch_idx)

    seen = FORK.Event()
    assert fit_on_nodes(Watching(32), indices(32), options={"local_copy": local_copy})[0].counts == [1] * 32


def test_a_stop_on_one_node_stops_the_other():
    class Stopping(SlowNode):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trainer.should_stop = self.global_rank == 1 and batch_idx == 5

    first, *_ = fit_on_nodes(Stopping(400), indices(400), indices(2), max_epochs=3)
    assert 6 <= first.global_step <= 100
    assert sum(first.counts) < 400


def test_balance_moves_work_from_a_slow_node():
    outcomes = fit_on_nodes(SlowNode(200), indices(200), options={"balance": True})
    assert outcomes[0].counts == [1] * 200
    assert len(outcomes[2].notes + outcomes[3].notes) < 80


def test_a_node_without_data_takes_the_others_model():
    class Sharded(Validating):
        def train_dataloader(self):
            return torch.utils.data.DataLoader(Stream([[], [], range(5), range(5, 14)][self.global_rank]))

    first, *_ = fit_on_nodes(Sharded(14), max_epochs=2)
    assert (first.counts, first.global_step) == ([2] * 14, 18)


@pytest.mark.parametrize(
    ("fault", "message"),
    [(signal.SIGKILL, "node 1"), (signal.SIGSTOP, "node 1"), ("error", "rank 3 raised ValueError: a bad sample")],
    ids=["killed", "cut off", "error"],
)
def test_a_fault_on_one_node_ends_the_other_and_is_named(fault, message, monkeypatch, tmp_path):
    class Endless(Tallying):
        def before_step(self, batch, batch_idx):
            training[self.global_rank] = self.global_step > 8
            if self.global_rank == 3 and go.is_set():
                raise ValueError("a bad sample" + "é" * 6000)
            time.sleep(0.01)

    def task(rank):
        as_slurm_task(rank, port)
        try:
            fitter = trainer(hogwild(start_method="popen"), num_nodes=2, max_epochs=-1, **saving(tmp_path))
            fitter.fit(Endless(4000), indices(4000))
        except Exception as error:
            (tmp_path / str(rank)).write_text(str(error))

    monkeypatch.setattr(mirror, "SILENCE", 3.0)
    port, training, go = free_port(), FORK.Array("b", 4), FORK.Event()
    tasks = [FORK.Process(target=task, args=(rank,)) for rank in range(4)]
    try:
        for process in tasks:
            process.start()
        wait_for(lambda: all(training), 90)
        for process in tasks[2:]:
            go.set() if fault == "error" else os.kill(process.pid, fault)
        wait_for(lambda: not any(process.is_alive() for process in tasks[:2]), 30)
    finally:
        for process in tasks:
            process.kill()
    assert all(message in (tmp_path / str(rank)).read_text() for rank in range(2))
    assert len(list(tmp_path.glob("rescue*"))) == 1


@pytest.mark.extra  # The other tests start the same nodes as SLURM does.
def test_two_torchrun_agents_end_level_with_a_checkpoint_that_resumes_on_one_node(tmp_path):
    script = f"""
from lightning.pytorch.callbacks import ModelCheckpoint
from tests.support import *
callbacks = [ModelCheckpoint({str(tmp_path)!r}, filename="nodes"), Recorder({str(tmp_path)!r})]
trainer("hogwild", num_nodes=2, enable_checkpointing=True, callbacks=callbacks).fit(Tallying(), indices(64))
"""
    (tmp_path / "job.py").write_text(script)
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    agents = [subprocess.Popen([*command, f"--node-rank={n}", tmp_path / "job.py"], env=environment) for n in range(2)]
    try:
        assert [agent.wait(150) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                agent.wait(15)
    outcomes = Recorder(tmp_path).outcomes()
    assert len(outcomes) == 4
    assert_level(outcomes)
    resumed = fit(Tallying(), indices(64), ckpt_path=tmp_path / "nodes.ckpt", max_epochs=2)
    assert (resumed[0].counts, resumed[0].global_step) == ([2] * 64, 16 + 32)


class TestTheRuleBetweenNodes:
    def rounds(self, changes, count=1, meanwhile=0.0, start=0.0):
        models = [torch.full((2, 3), start) for _ in changes]
        nodes = [ParameterRounds({"w": model}, {}, "auto", len(models), extra=0) for model in models]
        for node in nodes:
            node.reset()
        for _ in range(count):
            for model, change, node in zip(models, changes, nodes, strict=True):
                model += change
                node.write()
            total = sum(node.message for node in nodes)
            models[0] += meanwhile
            for node in nodes:
                node.message.copy_(total)
                node.apply(steps=len(nodes), workers=len(nodes))
        return models

    def test_a_small_change_on_all_nodes_adds_up(self):
        assert (self.rounds([torch.ones(2, 3)] * 3, count=200, start=1000.0)[0] == 1600).all()

    def test_a_large_change_on_all_nodes_counts_once(self):
        assert (self.rounds([torch.ones(2, 3)] * 4)[0] == 1).all()

    def test_progress_during_a_round_is_kept(self):
        first, second = self.rounds([torch.eye(2)[:, :1], torch.eye(2)[:, 1:]], meanwhile=5.0)
        assert (first == 6).all()
        assert (second == 1).all()


def test_edits_buffers_and_a_layer_that_is_unfrozen_in_a_step_are_as_on_one_node():
    class Editing(Counter):
        def __init__(self):
            super().__init__()
            self.halved, self.late = nn.Parameter(torch.ones(1)), nn.Parameter(torch.zeros(1), requires_grad=False)
            self.register_buffer("count", torch.zeros(()))

        def training_step(self, batch, batch_idx):
            self.count += 1
            if batch_idx == 2:
                self.halved.data *= 0.5
                self.optimizers().add_param_group({"params": [self.late.requires_grad_()]})
            return self.push(self.weight, self.late)

    outcomes = fit_on_nodes(Editing(), indices(32), callbacks=[NotingWarnings()])
    steps, workers = 32 // len(outcomes), len(outcomes)
    for outcome in outcomes:
        assert (outcome.weights["halved"], outcome.weights["count"], outcome.notes) == (0.5, steps, [])
        assert (updates(outcome), updates(outcome, "late")) == (32, 32 - 2 * workers)
