"""WorkerMonitor in real runs. Sleeps stand for work, so that other load on the machine moves the shares little."""

import csv
import gc
import os
import pickle
import threading
import time

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader, Dataset, IterableDataset

import lightning_hogwild
from lightning_hogwild import SyncBatchNormPlugin, WorkerMonitor
from lightning_hogwild.core.copies.transfers import Transfer
from tests.processes import FORK, free_port, run_forked
from tests.support import QUIET, fit, hogwild, trainer, wait_for

BATCH = 16
BATCHES = 45  # For each worker: just enough to be judged.
both_strategies = pytest.mark.parametrize("name", ["hogwild", "ddp"])


def strategy(name):
    return hogwild() if name == "hogwild" else "ddp_fork"


def pause(seconds):
    time.sleep(seconds[dist.get_rank()] if dist.is_initialized() else seconds[0])


class Noise(Dataset):
    """Each pair holds the value for rank 0 and for rank 1."""

    def __init__(self, batches=2 * BATCHES, loading=(0, 0), means=(0, 0)):
        self.values = torch.randn(batches * BATCH, 4, generator=torch.Generator().manual_seed(0))
        self.loading, self.means = loading, means

    def __len__(self):
        return len(self.values)

    def __getitems__(self, indices):
        pause(self.loading)
        return list(self.values[indices] + self.means[dist.get_rank() if dist.is_initialized() else 0])


def loader(*args, **options):
    return DataLoader(Noise(*args, **options), BATCH)


class Sleeping:
    def __init__(self, forward=(0, 0), backward=(0, 0)):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
        self.forward_seconds, self.backward_seconds = forward, backward
        self.notes = []

    def training_step(self, batch):
        pause(self.forward_seconds)
        output = self.net(batch)
        output.register_hook(lambda _: pause(self.backward_seconds))
        return (output - batch[:, :1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Model(Sleeping, L.LightningModule):
    pass


class Report:
    """The printed table as one dict for each rank, and the notes under it."""

    def __init__(self, output):
        assert output.count("WorkerMonitor: ") == 1
        table, *notes = output.partition("WorkerMonitor: ")[2].split("\n- ")
        header, *rows = (line.split() for line in table.strip().splitlines()[1:])
        self.rows = [
            {key: float(cell.strip("%").replace(",", "")) for key, cell in zip(header, row, strict=True)}
            for row in rows
        ]
        self.notes = [" ".join(note.split()) for note in notes]

    def column(self, key):
        return [row[key] for row in self.rows]


@pytest.fixture(autouse=True)
def _short_garbage_collections():
    """A full collection in a forked worker copies the parent's heap, which stalls that worker for seconds."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def monitored(capfd):
    def run(module, *loaders, callbacks=(), **settings):
        fit(module, *loaders, callbacks=[*callbacks, WorkerMonitor()], **settings)
        return Report(capfd.readouterr().out)

    return run


@pytest.mark.parametrize("name", ["hogwild", pytest.param("ddp", marks=pytest.mark.extra)])
def test_a_healthy_run_gets_no_advice_however_long_validation_and_checkpoints_take(monitored, name, tmp_path):
    class Thorough(Model):
        def validation_step(self, batch):
            time.sleep(1)

        def on_save_checkpoint(self, checkpoint):
            time.sleep(1)

    report = monitored(
        Thorough(forward=(0.08, 0.08)),
        loader(),
        loader(2),
        strategy=strategy(name),
        val_check_interval=20,
        enable_checkpointing=True,
        callbacks=[ModelCheckpoint(tmp_path, every_n_train_steps=15)],
    )
    assert report.notes == []
    assert report.column("batches") == [BATCHES, BATCHES]
    assert report.column("share") == [50, 50]
    assert ("staleness" in report.rows[0]) == (name == "hogwild")


@both_strategies
def test_a_slow_loader_is_blamed_on_its_own_rank_only(monitored, name):
    report = monitored(Model(forward=(0.04, 0.04)), loader(loading=(0, 0.1)), strategy=strategy(name))
    (note,) = report.notes
    assert note.startswith("The loader is the bottleneck")
    assert "on rank 1." in note
    assert "`num_workers` (now 0)" in note
    assert report.rows[0]["waiting"] > report.rows[0]["loading"]


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("name", "slow_part", "accumulation"), [("hogwild", "forward", 1), ("ddp", "backward", 1), ("ddp", "forward", 3)]
)
def test_a_slow_worker_brings_advice_to_balance(monitored, name, slow_part, accumulation):
    model = Model(**{slow_part: (0.12, 0.03)})
    report = monitored(model, loader(), strategy=strategy(name), accumulate_grad_batches=accumulation)
    (note,) = [note for note in report.notes if note.startswith("A slow worker")]
    assert "on rank 0 as on rank 1" in note
    assert "HogwildStrategy(balance=True)" in note
    assert ("DDP" in note) == (name == "ddp")
    slow, fast = report.rows
    assert fast["waiting"] > max(slow["waiting"], fast["loading"], fast["exchanging"])


def test_a_slow_worker_on_a_stream_brings_no_advice_to_balance(monitored):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(torch.randn(BATCHES * BATCH, 4))

    report = monitored(Model(forward=(0.03, 0.12)), DataLoader(Stream(), BATCH))
    (note,) = report.notes
    assert note.startswith("A slow worker")
    assert "balance" not in note


def test_a_balanced_run_shows_unequal_shares_and_gets_no_advice_to_balance(monitored):
    report = monitored(Model(forward=(0.03, 0.15)), loader(), strategy=hogwild(balance=True))
    assert report.notes == []
    fast, slow = report.rows
    assert fast["batches"] + slow["batches"] == 2 * BATCHES
    assert fast["share"] > slow["share"]
    assert fast["staleness"] < slow["staleness"]


def test_costly_exchanges_bring_advice_to_raise_sync_every(monitored, monkeypatch):
    run = Transfer.run
    monkeypatch.setattr(Transfer, "run", lambda *args: time.sleep(0.06) or run(*args))
    report = monitored(Model(), loader(), strategy=hogwild(local_copy=True, sync_every=1))
    (note,) = report.notes
    assert note.startswith("Exchanges cost too much")
    assert "Raise `sync_every` from 1" in note


def test_a_costly_all_reduce_is_exchanging_and_not_waiting(monitored):
    def slow_network(group, bucket):  # The delay is in a thread, since `then` may run inside the backward pass.
        late = torch.futures.Future()
        allreduce_hook(group, bucket).then(lambda done: threading.Timer(0.08, late.set_result, [done.value()]).start())
        return late

    class Remote(Model):
        def on_train_start(self):
            self.trainer.strategy.model.register_comm_hook(None, slow_network)

    report = monitored(Remote(forward=(0.01, 0.01)), loader(), strategy="ddp_fork")
    (note,) = [note for note in report.notes if note.startswith("Exchanges cost too much")]
    assert "accumulate_grad_batches" in note
    assert "sync_every" not in note
    assert all(row["exchanging"] > row["waiting"] for row in report.rows)


@both_strategies
def test_shards_that_differ_are_found(monitored, name):
    report = monitored(Model(forward=(0.05, 0.05)), loader(120, means=(0, 2)), strategy=strategy(name))
    (note,) = [note for note in report.notes if note.startswith("The shards differ")]
    assert "'net.1'" in note
    assert ("recalibrate_batchnorm" if name == "hogwild" else "SyncBatchNormPlugin") in note


def test_synchronised_batchnorm_needs_no_advice_on_shards(monitored):
    model, data = Model(forward=(0.05, 0.05)), loader(means=(0, 2))
    report = monitored(model, data, strategy="ddp_fork", plugins=[SyncBatchNormPlugin()])
    assert not [note for note in report.notes if "shards" in note or "too short" in note]


def test_a_short_run_is_not_judged(monitored):
    report = monitored(Model(forward=(0, 0.2)), loader(8, loading=(0.2, 0.2), means=(0, 2)))
    assert report.notes == ["This run was too short to judge."]


def test_a_worker_without_batches_only_waits(monitored):
    class OnlyForRankOne(IterableDataset):
        def __iter__(self):
            return iter(torch.randn(3 * BATCH * dist.get_rank(), 4))

    report = monitored(Model(forward=(0.02, 0.02)), DataLoader(OnlyForRankOne(), BATCH), max_epochs=2)
    assert report.column("batches") == [0, 6]
    assert report.column("share") == [0, 100]
    assert report.rows[0]["waiting"] > report.rows[0]["computing"] + report.rows[0]["loading"]


def test_staleness_counts_the_updates_that_a_worker_missed(monitored):
    reading, finished = FORK.Event(), FORK.Event()

    class Ordered(Model):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_rank == 1:
                reading.set()
                wait_for(finished.is_set)
            else:
                wait_for(reading.is_set)
                if batch_idx == 3:  # Three of its updates are in the shared model, and the last may follow any time.
                    finished.set()

    report = monitored(Ordered(), loader(8), strategy=hogwild(local_copy=True, sync_every=1))
    assert 0.7 <= report.rows[1]["staleness"] <= 1  # Three or four missed, over four updates.


@both_strategies
def test_no_collective_is_added_to_a_step_and_the_weights_are_untouched(name):
    class Counting(Model):
        def on_train_batch_start(self, batch, batch_idx):
            self.notes.append(dist.group.WORLD._get_sequence_number_for_group())

    def run(*callbacks):
        torch.manual_seed(0)
        return fit(Counting(), loader(20), strategy=strategy(name), callbacks=list(callbacks))

    for plain, watched in zip(run(), run(WorkerMonitor()), strict=True):
        counts = [[number - outcome.notes[0] for number in outcome.notes] for outcome in (plain, watched)]
        assert counts[0] == counts[1]
        assert (counts[0][-1] > 0) == (name == "ddp")  # So the count does see collectives.
        if name == "ddp":
            torch.testing.assert_close(watched.weights, plain.weights, rtol=0, atol=0)


class Pickling(Model):
    def training_step(self, batch):
        hooked = bool(nn.modules.module._global_forward_pre_hooks)
        self.notes.append((hooked, b"lightning_hogwild" in pickle.dumps(self.net)))
        return super().training_step(batch)

    def on_fit_end(self):
        assert not nn.modules.module._global_forward_pre_hooks
        assert not any(part._forward_pre_hooks or part._forward_hooks for part in self.modules())


def test_nothing_of_the_monitor_is_on_the_module_even_while_it_looks():
    for outcome in fit(Pickling(), loader(12), callbacks=[WorkerMonitor()]):
        assert outcome.notes == [(False, False), (False, False), (True, False)] * 2


def test_an_error_in_a_step_leaves_no_hook(tmp_path):
    class Failing(Model):
        def training_step(self, batch):
            if self.global_rank == 0 and nn.modules.module._global_forward_pre_hooks:
                raise ValueError("in the step")
            return super().training_step(batch)

    class Failed(L.Callback):
        def on_exception(self, trainer, module, exception):
            (tmp_path / f"hooks{trainer.global_rank}").write_text(str(len(nn.modules.module._global_forward_pre_hooks)))

    def rank(index):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(index))
        with pytest.raises((ValueError, RuntimeError)):
            trainer("ddp", callbacks=[WorkerMonitor(), Failed()]).fit(Failing(), loader(12))

    port = free_port()
    run_forked(lambda: rank(0), lambda: rank(1))
    assert (tmp_path / "hooks0").read_text() == "0"


@pytest.mark.oldest
@both_strategies
def test_loggers_get_each_workers_figures_after_each_epoch(monitored, name, tmp_path):
    monitored(Model(), loader(6), strategy=strategy(name), max_epochs=2, logger=CSVLogger(tmp_path, version=0))
    with next(tmp_path.rglob("metrics.csv")).open() as file:
        rows = list(csv.DictReader(file))
    activities = ["computing", "loading", "exchanging", "waiting"]
    figures = ["samples_per_second", "share", *activities, *(["staleness"] if name == "hogwild" else [])]
    assert set(rows[0]) == {"epoch", "step"} | {f"workers/{rank}/{key}" for rank in (0, 1) for key in figures}
    assert [(row["epoch"], row["step"]) for row in rows] == [("0", "3"), ("1", "6")]
    for row in rows:
        for rank in (0, 1):
            assert float(row[f"workers/{rank}/share"]) == 0.5
            assert sum(float(row[f"workers/{rank}/{activity}"]) for activity in activities) == pytest.approx(1)


@both_strategies
def test_the_pytorch_lightning_namespace_has_a_monitor_too(name, capfd, tmp_path):
    class Other(Sleeping, pl.LightningModule):
        pass

    def run():
        monitor = lightning_hogwild.pytorch_lightning.WorkerMonitor()
        assert isinstance(monitor, pl.Callback)
        settings = {**QUIET, "enable_progress_bar": True, "default_root_dir": tmp_path, "callbacks": [monitor]}
        pl.Trainer(**settings, devices=2, max_epochs=1, strategy=f"{name}_fork").fit(Other(), loader(6))

    run_forked(run)
    assert Report(capfd.readouterr().out).column("batches") == [3, 3]


def test_one_device_is_measured_afresh_in_each_fit_and_after_a_resume(capfd, tmp_path):
    monitor = WorkerMonitor()
    first = L.Trainer(**QUIET, devices=1, max_steps=4, callbacks=[monitor])
    first.fit(Model(), loader(10))
    first.save_checkpoint(tmp_path / "middle.ckpt")
    assert Report(capfd.readouterr().out).column("batches") == [4]
    second = L.Trainer(**QUIET, devices=1, max_steps=7, callbacks=[pickle.loads(pickle.dumps(monitor))])
    second.fit(Model(), loader(10), ckpt_path=tmp_path / "middle.ckpt")
    (row,) = Report(capfd.readouterr().out).rows
    assert (row["batches"], row["exchanging"], row["waiting"]) == (3, 0, 0)
