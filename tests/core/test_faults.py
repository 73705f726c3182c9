"""A fault in one worker ends the whole job soon, names the cause, saves what it can and leaves nothing behind."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_hogwild.core.workers import health
from tests import failing_job
from tests.processes import FORK, free_port
from tests.support import Tallying, error_of_fit, fit, hogwild, indices, wait_for

LIMIT = 10


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Job:
    """A running `failing_job` of two workers. "external" forks each as a cluster's launcher would start it."""

    def __init__(self, folder, launcher, *fault):
        self.folder, self.log = folder, folder / "output"
        if launcher == "popen":
            command = [sys.executable, "-m", "tests.failing_job", folder, launcher, *map(str, fault)]
            with self.log.open("w") as log:
                self.roots = [
                    subprocess.Popen(command, stderr=log, cwd=Path(__file__).parents[2], start_new_session=True)
                ]
        else:
            ranks, port = ([0, 1] if launcher == "external" else [None]), free_port()
            self.roots = [FORK.Process(target=self._run, args=(rank, port, fault)) for rank in ranks]
            for root in self.roots:
                root.start()

    def _run(self, rank, port, fault):
        os.setpgid(0, 0)
        sys.stderr = self.log.open("a", buffering=1)
        logging.getLogger().handlers = [logging.StreamHandler(sys.stderr)]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if rank is not None:
            os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT=str(port))
        failing_job.main(self.folder, "fork" if rank is None else "popen", *fault)

    def __enter__(self):
        paths = [self.folder / f"{rank}.pid" for rank in range(2)]
        try:
            wait_for(lambda: all(path.exists() for path in paths), 120)
        except BaseException:
            self.__exit__()
            raise
        self.pids = [int(path.read_text()) for path in paths]
        return self

    def __exit__(self, *_):
        for root in self.roots:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(root.pid, signal.SIGKILL)

    def ends_with(self, message):
        wait_for(lambda: not any(map(is_running, [*self.pids, *(root.pid for root in self.roots)])), LIMIT)
        for root in self.roots:
            assert (root.wait() if hasattr(root, "wait") else root.join() or root.exitcode) != 0
        assert message in self.log.read_text()

    def rescued(self):
        (path,) = (self.folder / "checkpoints").iterdir()
        assert f"ckpt_path='{path}'" in self.log.read_text()
        return path


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("launcher", "fault", "rank"),
    [
        pytest.param("popen", "step", 1, marks=pytest.mark.extra),
        ("external", "step", 0),
        ("external", "long step", 1),
        ("external", "validation", 1),
        ("fork", "step", 1),
        ("fork", "validation", 0),
    ],
)
def test_an_error_ends_the_job_and_rank_0_saves_the_shared_model(launcher, fault, rank, tmp_path):
    with Job(tmp_path, launcher, fault, rank) as job:
        (tmp_path / "go").touch()
        job.ends_with(f"rank {rank} raised ValueError: a bad sample")
    path = job.rescued()
    checkpoint = torch.load(path, weights_only=True)
    saved = checkpoint["state_dict"]["table.weight"].sum()
    assert saved >= 6  # Neither worker had reached its first exchange.
    resumed = fit(Tallying(), indices(64), ckpt_path=path, max_epochs=checkpoint["epoch"] + 2)
    assert sum(resumed[0].counts) >= saved + 64


@pytest.mark.parametrize(
    ("launcher", "number", "rank", "message"),
    [
        pytest.param("popen", signal.SIGKILL, 1, "rank 1 died", marks=pytest.mark.extra),
        ("popen", signal.SIGKILL, 0, "rank 0 died"),
        ("external", signal.SIGTERM, 0, "rank 0 received SIGTERM"),
        ("external", signal.SIGTERM, 1, "rank 1 received SIGTERM"),
        ("external", signal.SIGINT, 0, "rank 0 was interrupted"),
        ("fork", signal.SIGINT, 1, "rank 1 was interrupted"),
        ("fork", signal.SIGKILL, 1, "process 1 terminated with signal SIGKILL"),
    ],
)
def test_a_signal_to_one_worker_ends_the_job(launcher, number, rank, message, tmp_path):
    with Job(tmp_path, launcher) as job:
        os.kill(job.pids[rank], number)
        job.ends_with(message)
    if (number, rank) != (signal.SIGKILL, 0):
        assert job.rescued()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_parent_of_forked_workers_ends_them(number, tmp_path):
    with Job(tmp_path, "fork") as job:
        os.kill(job.roots[0].pid, number)
        job.ends_with("All workers stop")


class Spoiling(Tallying):
    def __init__(self):
        super().__init__()
        self.dense = torch.nn.Linear(2, 2)

    def training_step(self, batch, batch_idx):
        factor = float("nan") if (self.global_rank, batch_idx) == (1, 5) else 1e-3
        return super().training_step(batch, batch_idx) + factor * self.dense(torch.ones(2)).sum()


def test_nan_in_a_local_copy_is_named_and_kept_out_of_the_shared_model(tmp_path):
    settings = {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(tmp_path)]}
    message = error_of_fit(Spoiling(), indices(64), strategy=hogwild(local_copy=True), **settings)
    assert "Rank 1's update made the parameter 'dense.weight' NaN" in message
    (path,) = tmp_path.glob("rescue*")
    assert all(tensor.isfinite().all() for tensor in torch.load(path)["state_dict"].values())


def test_nan_in_an_aliased_parameter_is_named_and_not_saved(tmp_path):
    settings = {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(tmp_path)]}
    message = error_of_fit(Spoiling(), indices(64), strategy=hogwild(local_copy=False), **settings)
    assert "'dense.weight' is NaN after rank 1's update" in message
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_that_is_due_in_the_step_of_a_nan_does_not_replace_the_last_good_one(tmp_path):
    class Diverging(Spoiling):
        def training_step(self, batch, batch_idx):
            return self.dense.weight.sum() * (float("nan") if (self.global_rank, batch_idx) == (0, 3) else 1)

    settings = {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(tmp_path, every_n_train_steps=2)]}
    assert "NaN" in error_of_fit(Diverging(), indices(64), strategy=hogwild(local_copy=False), **settings)
    (path,) = tmp_path.iterdir()
    assert torch.load(path)["state_dict"]["dense.weight"].isfinite().all()


def test_a_worker_that_waits_long_says_for_whom(monkeypatch, tmp_path):
    class Late(Tallying):
        def setup(self, stage):
            logging.getLogger("lightning_hogwild").addHandler(logging.FileHandler(tmp_path / "log"))

        def before_step(self, batch, batch_idx):
            if self.global_rank == 2 and batch_idx == 0:
                start = len((tmp_path / "log").read_text())
                wait_for(lambda: "in a synchronous step for rank 2." in (tmp_path / "log").read_text()[start:])
                self.notes.append(time.monotonic())

    monkeypatch.setattr(health, "PATIENCE", 0.3)
    assert fit(Late(), indices(6), devices=3)[2].notes
