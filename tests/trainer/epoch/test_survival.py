"""With `min_workers`, the others go on when a worker dies."""

import json
import math
import os
import runpy
import signal
import sys
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, SubsetRandomSampler

from lightning_hogwild import HogwildStrategy, WorkerMonitor, recalibrate_batchnorm
from lightning_hogwild.core.memory.locks import Locks
from tests.breaking import Fault, broken_fit, saving
from tests.dying import Logging, Mortal, assert_lost_at_most, noted
from tests.processes import FORK, free_port, run_forked
from tests.scripts import ROOT, python
from tests.support import NotingWarnings, Stream, assert_level, fit, hogwild, indices, trainer

SAMPLES, VALIDATION = 48, 21
PATIENCE = timedelta(seconds=3)
KILL = Fault("training_step", 2, 16, "SIGKILL")  # In the second epoch.


def survive(module, *loaders, options=(), callbacks=(), **settings):
    strategy = hogwild(**{"min_workers": 2, "merge": "sum", **dict(options)})
    loaders = loaders or (indices(SAMPLES, shuffle=True), indices(VALIDATION, 2))
    settings = {"devices": 4, "max_epochs": 3, "callbacks": [NotingWarnings(), *callbacks], **settings}
    outcomes = fit(module, *loaders, strategy=strategy, **settings)
    assert_level(outcomes)
    return outcomes


@pytest.mark.oldest
@pytest.mark.parametrize("balance", [False, True])
@pytest.mark.parametrize("local_copy", [False, True])
def test_the_living_finish_the_work_of_a_whole_run(balance, local_copy, tmp_path):
    module = Mortal(SAMPLES, [Fault("training_step", 2, 1, "SIGKILL")], from_epoch=1, seconds=0.003)
    saver = ModelCheckpoint(tmp_path, save_top_k=-1)
    options = {"balance": balance, "local_copy": local_copy}
    outcomes = survive(module, options=options, callbacks=[saver], enable_checkpointing=True)
    first = outcomes[0]
    assert (len(outcomes), first.global_step, first.scheduler_steps[:2]) == (3, 36, [36, 3])
    assert_lost_at_most(first, [0, 3, 0])
    assert noted(first, "score") == [(VALIDATION - 1) / 2] * 3
    assert {path.name for path in tmp_path.iterdir()} == {f"epoch={e}-step={12 * e + 12}.ckpt" for e in range(3)}


def test_one_message_gives_the_cause_and_the_loss_and_the_summary_repeats_it(tmp_path):
    log = Logging(tmp_path / "log")
    outcomes = survive(Mortal(SAMPLES, [Fault("training_step", 2, 16)]), callbacks=[log])
    assert_lost_at_most(outcomes[0], [0, 1, 0])
    death = "Hogwild worker rank 2 raised ValueError: broken on purpose. Up to 1 of its training batches are lost."
    message, summary = log.path.read_text().split("Hogwild has finished with 3 of its 4 workers.\n")
    assert message.startswith(f"{death} The run goes on with 3 of 4 workers.\nTraceback")
    assert "in strike" in message
    assert summary == f"{death}\n"


@pytest.mark.parametrize("how", ["hang", "SIGSTOP", "SIGSEGV", "SIGTERM"])
def test_a_worker_that_hangs_crashes_or_is_terminated_is_gone_before_the_run_ends(how, tmp_path):
    class Checking(Mortal):
        def on_train_end(self):
            self.notes.append(self.is_running(1))

    module, log = Checking(SAMPLES, [Fault("training_step", 1, 16, how)]), Logging(tmp_path / "log")
    options = {"timeout": PATIENCE} if how in ("hang", "SIGSTOP") else {}
    outcomes = survive(module, options=options, callbacks=[log], devices=3, max_epochs=2)
    assert_lost_at_most(outcomes[0], [0, 1])
    assert outcomes[0].notes[-1] is False
    cause = {"SIGSEGV": "died without a word", "SIGTERM": "received SIGTERM"}.get(how, "made no progress for 3 s")
    assert f"rank 1 {cause}" in log.path.read_text()


def test_a_death_with_a_lock_in_hand_holds_nobody_up():
    class Locking(Mortal):
        def on_train_epoch_start(self):
            if (self.global_rank, self.current_epoch) == (2, 1):
                Locks.unlock = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

    outcomes = survive(Locking(SAMPLES, sparse=False), options={"local_copy": True})
    assert len(outcomes) == 3
    assert_lost_at_most(outcomes[0], [0, 1, 0])


@pytest.mark.parametrize("hook", ["setup", "on_train_epoch_start", "validation_step", "on_save_checkpoint"])
def test_a_death_outside_training_loses_nothing(hook, tmp_path):
    module = Mortal(SAMPLES, [Fault(hook, 3, int(hook != "setup"), "SIGKILL")])
    saver = ModelCheckpoint(tmp_path, monitor="score", save_top_k=-1)
    outcomes = survive(module, callbacks=[saver], enable_checkpointing=True)
    assert (len(outcomes), len(list(tmp_path.iterdir()))) == (3, 3)
    assert_lost_at_most(outcomes[0], [0, 0, 0])
    assert noted(outcomes[0], "score") == [(VALIDATION - 1) / 2] * 3


def test_evaluation_outlives_a_worker_that_had_taken_over_and_combines_the_living():
    class Gathering(Mortal):
        def setup(self, stage):
            self.metric, self.seen = torchmetrics.SumMetric(), []

        def validation_step(self, batch, batch_idx, dataloader_idx):
            if self.global_rank == 1 and dataloader_idx == 1 and (batch % 4 != 1).any():
                os.kill(os.getpid(), signal.SIGKILL)
            if dataloader_idx == 1:
                self.seen.append(batch)
                self.metric.update(batch)
                self.log("sum", self.metric, batch_size=1, add_dataloader_idx=False)

        def on_validation_epoch_end(self):
            strategy, rank = self.trainer.strategy, torch.tensor(self.global_rank)
            self.notes += [sorted(self.all_gather(torch.cat(self.seen)).flatten().tolist())]
            self.notes += [self.all_gather(rank).tolist(), strategy.reduce(rank).item(), strategy.broadcast(int(rank))]
            self.notes += [strategy.reduce_boolean_decision(True), strategy.reduce_boolean_decision(bool(rank))]

    module = Gathering(SAMPLES, [Fault("on_validation_start", 2, 0, "SIGKILL")])
    for outcome in survive(module, indices(SAMPLES), [indices(9), indices(VALIDATION, 2)], max_epochs=1):
        assert outcome.notes[:6] == [list(range(VALIDATION)), [0, 3], 1.5, 0, True, False]
        assert outcome.metrics["sum"] == sum(range(VALIDATION))


@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size", "min_size"])
def test_combined_loaders_are_taken_over(mode):
    class Pairing(Mortal):
        def training_step(self, batch):
            return sum(self.table(part).neg().sum() for part in batch.values() if part is not None)

        def validation_step(self, batch):
            total = sum(part.sum() for part in batch.values() if part is not None)
            self.log("score", total.double(), reduce_fx="sum", sync_dist=True, batch_size=1)

    def run(faults):
        loaders = (CombinedLoader({"a": indices(24), "b": DataLoader(range(24, 36))}, mode) for _ in range(2))
        return survive(Pairing(SAMPLES, faults), *loaders, max_epochs=1, devices=3)[0]

    whole, broken = run([]), run([Fault("on_train_epoch_start", 1, 0, "SIGKILL")])
    assert sum(whole.counts) == {"max_size_cycle": 48, "max_size": 36, "min_size": 24}[mode]
    assert (broken.counts, noted(broken, "score"), broken.global_step) == (
        whole.counts,
        noted(whole, "score"),
        whole.global_step,
    )


def test_jobs_that_were_claimed_ahead_are_trained_by_the_living():
    module = Mortal(SAMPLES, [Fault("training_step", 1, 0, "SIGKILL")], seconds=0.01)
    loader = indices(SAMPLES, num_workers=1, prefetch_factor=4)
    outcomes = survive(module, loader, options={"balance": True}, devices=3, max_epochs=1, limit_val_batches=0)
    assert len(outcomes) == 2
    assert_lost_at_most(outcomes[0], [1])


@pytest.mark.parametrize("stream", [False, True])
def test_shards_that_only_the_dead_could_read_are_left_out_with_a_warning(stream):
    class Own(Mortal):
        def train_dataloader(self):
            own = range(12 * self.global_rank, 12 * self.global_rank + (12 if self.global_rank == 2 else 10))
            return DataLoader(Stream(own) if stream else own)

        def val_dataloader(self):
            return self.train_dataloader()

    first = survive(Own(SAMPLES, [KILL]), None, use_distributed_sampler=False)[0]
    assert first.counts[:10] + first.counts[36:46] == [3] * 20
    assert first.counts[24:36] == [2] * 4 + [1] * 8
    assert first.global_step == (32 if stream else 36)  # Nobody knows how long a stream would have been.
    for data in ("training", "evaluation"):
        assert any(f"Rank 2 is dead, and its share of the {data} data is left out" in note for note in first.notes)


@pytest.mark.parametrize("balance", [False, True])
def test_every_checkpoint_from_after_a_death_resumes_with_all_workers(balance, tmp_path):
    module = Mortal(SAMPLES, [Fault("training_step", 2, 1, "SIGKILL")], slow_rank=1)
    saver = ModelCheckpoint(tmp_path, train_time_interval=timedelta(milliseconds=20), save_top_k=-1)
    options = {"options": {"balance": balance}, "max_epochs": 1}
    broken = survive(module, callbacks=[saver], enable_checkpointing=True, **options)[0]
    paths = sorted(tmp_path.iterdir(), key=os.path.getmtime)
    for path in paths[len(paths) // 2 :: len(paths) // 4 + 1]:
        outcomes = survive(Mortal(SAMPLES), ckpt_path=path, **options)
        assert (len(outcomes), outcomes[0].global_step) == (4, 12)
        assert all(lost <= resumed <= 1 for lost, resumed in zip(broken.counts, outcomes[0].counts, strict=True))


def test_a_death_below_the_minimum_ends_the_job_with_a_rescue_file_and_both_causes(tmp_path):
    module = Mortal(SAMPLES, [Fault("training_step", 1, 3), Fault("validation_step", 2, 1, "SIGKILL")])
    loaders, settings = (indices(SAMPLES), indices(VALIDATION)), {"devices": 4, "max_epochs": 2}
    error = broken_fit(module, *loaders, strategy=hogwild(min_workers=3), **settings, **saving(tmp_path))
    assert "rank 2 died without a word" in error
    assert "That leaves 2 workers, and `min_workers` is 3. Before that, rank 1 raised ValueError: broken on" in error
    (path,) = tmp_path.glob("rescue*")
    resumed = fit(Mortal(SAMPLES), *loaders, ckpt_path=path, **settings)[0]
    assert (resumed.global_step, sorted(resumed.counts)) == (24, [1] + [2] * (SAMPLES - 1))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (Fault("training_step", 0, 3), "broken on purpose"),
        (Fault("training_step", 0, 3, "SIGKILL"), "process 0 terminated with signal SIGKILL"),
        (Fault("training_step", 0, 3, "SIGTERM"), "process 0 terminated with exit code 143"),
        (Fault("training_step", 0, 3, "hang"), "rank 0 made no progress for 3 s"),
    ],
)
def test_rank_0s_death_ends_the_job_with_a_rescue_file(fault, words, tmp_path):
    strategy = hogwild(min_workers=1, **({"timeout": PATIENCE} if fault.how == "hang" else {}))
    settings = {"devices": 3, "limit_val_batches": 0}
    error = broken_fit(Mortal(SAMPLES, [fault]), indices(SAMPLES), strategy=strategy, **settings, **saving(tmp_path))
    assert words in error
    (path,) = tmp_path.glob("rescue*")
    assert fit(Mortal(SAMPLES), indices(SAMPLES), ckpt_path=path, **settings)[0].counts == [1] * SAMPLES


def test_the_job_ends_when_rank_0_is_stopped(tmp_path):
    module, strategy = (
        Mortal(SAMPLES, [Fault("training_step", 0, 5, "SIGSTOP")]),
        hogwild(min_workers=1, timeout=PATIENCE),
    )
    settings = saving(tmp_path, log := Logging(tmp_path / "log"))
    assert broken_fit(module, indices(SAMPLES), strategy=strategy, limit_val_batches=0, **settings)
    assert "rank 0 made no progress" in log.path.read_text()
    assert len(list(tmp_path.glob("rescue*"))) == 1


def test_an_error_of_the_workers_own_is_survived_whatever_its_words():
    class Downloading(Mortal):
        def before_step(self, batch, batch_idx):
            if (self.global_rank, batch_idx) == (1, 3):
                raise RuntimeError("https://example.org/gloo: Connection reset by peer")

    (outcome,) = survive(Downloading(SAMPLES), options={"min_workers": 1}, devices=2, max_epochs=1)
    assert_lost_at_most(outcome, [1])


@pytest.mark.parametrize("local_copy", [False, True])
def test_nan_stays_fatal(local_copy):
    class Spoiling(Mortal):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (float("nan") if self.global_rank == 1 else 1)

    strategy = hogwild(min_workers=1, local_copy=local_copy)
    assert "NaN" in broken_fit(Spoiling(SAMPLES), indices(SAMPLES), strategy=strategy, limit_val_batches=0)


@pytest.mark.parametrize("call", ["all_gather", "all_reduce"])
def test_a_collective_in_a_step_is_refused(call):
    class Communicating(Mortal):
        def before_step(self, batch, batch_idx):
            (self.all_gather if call == "all_gather" else dist.all_reduce)(batch.clone())

    error = broken_fit(Communicating(SAMPLES), indices(SAMPLES), strategy=hogwild(min_workers=1), limit_val_batches=0)
    assert "Move them to the end of the epoch, or leave `min_workers` out" in error


def test_a_raw_collective_at_a_meeting_point_warns_and_after_a_death_is_explained():
    class Raw(Mortal):
        def on_train_epoch_start(self):
            dist.barrier()

    assert "calls `torch.distributed` itself" in survive(Raw(SAMPLES), max_epochs=1)[0].notes[0]
    settings = {"strategy": hogwild(min_workers=1), "devices": 3, "max_epochs": 3, "limit_val_batches": 0}
    error = broken_fit(Raw(SAMPLES, [KILL]), indices(SAMPLES), **settings)
    assert "needed rank 2, which has died. A `torch.distributed` call can't go on" in error


def test_a_death_in_predict_is_fatal():
    class Predicting(Mortal):
        def predict_step(self, batch):
            if self.global_rank == 1:
                raise ValueError("no prediction")

    def run():
        with pytest.raises(Exception, match=r"no prediction\. Its predictions are lost"):
            trainer(hogwild(min_workers=1)).predict(Predicting(SAMPLES), indices(8), return_predictions=False)

    run_forked(run)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"devices": 1}, "more than this run's 1 workers"),
        ({"num_nodes": 2}, "one machine only.*ckpt_path='last'"),
        ({"plugins": TorchElasticEnvironment}, "under torchrun.*ckpt_path='last'"),
        ({"plugins": SLURMEnvironment}, r"under SLURM.*plugins=LightningEnvironment\(\)"),
    ],
)
def test_min_workers_is_refused_where_it_cannot_work(settings, words, monkeypatch):
    if "plugins" in settings:
        for name in ("WORLD_SIZE", "SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"):
            monkeypatch.setenv(name, "4")
        for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"):
            monkeypatch.setenv(name, "0")
    settings = {key: value() if key == "plugins" else value for key, value in settings.items()}
    with pytest.raises(ValueError, match=words):
        trainer(HogwildStrategy(min_workers=np.int64(2)), **{"devices": 4, **settings})


@pytest.mark.parametrize("value", [0, 1.5, "2", True])
def test_min_workers_takes_a_whole_number(value):
    with pytest.raises(ValueError, match="`min_workers` takes a whole number"):
        HogwildStrategy(min_workers=value)


def test_the_monitor_shows_the_death(tmp_path, capfd):
    logger = CSVLogger(tmp_path, version=0)
    survive(Mortal(SAMPLES, [KILL]), callbacks=[WorkerMonitor()], logger=logger)
    table = capfd.readouterr().out
    assert "2 (dead)" in table
    assert "- Hogwild worker rank 2 died without a word" in table
    rows = np.genfromtxt(f"{logger.log_dir}/metrics.csv", delimiter=",", names=True, deletechars="")
    assert [alive for alive in rows["workers/2/alive"] if not np.isnan(alive)] == [1, 0, 0]


@pytest.mark.parametrize("how", ["forked", *(pytest.param(how, marks=pytest.mark.extra) for how in ("popen", "spawn"))])
def test_a_script_goes_on_after_the_death_and_exits_with_0(how, tmp_path):
    """The forked workers each run the whole script, as the default launcher's do."""

    def work(rank):
        os.environ.update(LOCAL_RANK=str(rank), MASTER_PORT=str(port))
        os.chdir(tmp_path)
        sys.argv = [script, method]
        runpy.run_path(script, run_name="__main__")

    def doomed():
        (child := FORK.Process(target=work, args=(1,))).start()
        child.join()

    script, method, port = str(ROOT / "tests/scripts/surviving_job.py"), how.replace("forked", "popen"), free_port()
    if how == "forked":
        run_forked(lambda: work(0), doomed, lambda: work(2))
    else:
        python(script, method, folder=tmp_path)
    reports = [json.loads(path.read_text()) for path in tmp_path.glob("rank-*.json")]
    assert len(reports) == (2 if method == "popen" else 1)
    assert {(report["trained"], report["score"]) for report in reports} == {(35, 5.5)}
    if method == "popen":
        assert sorted(sample for report in reports for sample in report["predicted"]) == list(range(12))


class Manual(Mortal):
    automatic_optimization, window = False, 1

    def training_step(self, batch, batch_idx):
        if batch_idx % self.window == 0:
            self.optimizers().zero_grad()
        self.manual_backward(self.table(batch).neg().sum())
        if (batch_idx + 1) % self.window == 0:
            self.optimizers().step()
            self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([{"params": [self.table.weight]}, {"params": [self.unused]}], lr=1)
        steps = self.trainer.max_epochs * SAMPLES // self.trainer.world_size
        constant = {"div_factor": 1, "final_div_factor": 1, "cycle_momentum": False}
        return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, steps, **constant)]


def test_manual_optimisation_a_sampler_of_the_users_and_loader_processes_are_taken_over():
    generator = torch.Generator().manual_seed(0)
    sampler = SubsetRandomSampler(range(SAMPLES), generator)
    loader = indices(SAMPLES, sampler=sampler, generator=generator, num_workers=1)
    outcomes = survive(Manual(SAMPLES, [Fault("training_step", 2, 22, "SIGKILL")]), loader, limit_val_batches=0)
    assert (len(outcomes), outcomes[0].global_step, outcomes[0].scheduler_steps) == (3, 36, [36])
    assert_lost_at_most(outcomes[0], [0, 1, 0])


def test_a_module_that_accumulates_by_hand_takes_nothing_over_and_says_so():
    module = Manual(SAMPLES, [Fault("on_train_epoch_start", 2, 0, "SIGKILL")])
    module.window = 2
    first = survive(module, max_epochs=1)[0]
    assert sorted(first.counts) == [0] * 12 + [1] * 36
    assert "share of the training data is left out" in first.notes[0]


@pytest.mark.parametrize("hook", ["validation_step", "on_validation_epoch_end"])
def test_a_metric_over_two_loaders_is_whole_or_there_is_a_warning(hook):
    class Summing(Mortal):
        def setup(self, stage):
            self.metric = torchmetrics.SumMetric()

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.metric.update(batch)

        def on_validation_epoch_end(self):
            self.log("score", self.metric.compute())

    module = Summing(SAMPLES, [Fault(hook, 2, 3 * (hook == "validation_step"), "SIGKILL")])
    first = survive(module, indices(SAMPLES), [indices(8), indices(8)], max_epochs=1)[0]
    warned = any("Rank 2 died after this evaluation's last batch" in note for note in first.notes)
    assert (noted(first, "score"), warned) == (([56], False) if hook == "validation_step" else ([40], True))


def test_the_sanity_check_keeps_its_length_and_batchnorm_is_recalibrated_by_the_living():
    class Checking(Mortal):
        def validation_step(self, batch):
            self.notes.append({"sane": self.trainer.sanity_checking})

        def on_train_end(self):
            layer = torch.nn.BatchNorm1d(1)
            recalibrate_batchnorm(layer, [torch.full((2, 1), float(self.global_rank))])
            self.notes.append({"mean": layer.running_mean.item()})

    outcomes = survive(Checking(SAMPLES, [Fault("setup", 2, 0, "SIGKILL")]), max_epochs=1, num_sanity_val_steps=1)
    assert sum(sum(noted(outcome, "sane")) for outcome in outcomes) == 4
    assert noted(outcomes[0], "mean") == pytest.approx([4 / 3])


def test_prepare_data_and_predict_may_take_longer_than_the_timeout():
    class Slow(Mortal):
        def prepare_data(self):
            time.sleep(4)

        def predict_step(self, batch):
            time.sleep(0.1)

    strategy = hogwild(min_workers=1, timeout=timedelta(seconds=3))
    run_forked(lambda: trainer(strategy).predict(Slow(SAMPLES), indices(80), return_predictions=False))


def test_a_worker_whose_hook_has_ended_its_epoch_still_trains_the_deads_earlier_batches():
    class Refusing(Mortal):
        def on_train_batch_start(self, batch, batch_idx):
            if (self.global_rank, batch_idx) == (1, 2):
                self.trainer.strategy._run.team.roll_calls.wait_for_others()
            return -1 if batch_idx >= 10 else None

    module = Refusing(SAMPLES, [Fault("training_step", 1, 2)])
    (outcome,) = survive(module, options={"min_workers": 1, "max_lead": math.inf}, devices=2, max_epochs=1)
    assert (sum(outcome.counts), outcome.global_step, outcome.scheduler_steps[1]) == (19, 10, 1)


def test_epochs_get_shorter_when_the_longest_stream_has_died():
    class Streaming(Mortal):
        def train_dataloader(self):
            return DataLoader(Stream(range(4, 24) if self.global_rank else range(4)))

        def on_train_epoch_end(self):
            super().on_train_epoch_end()
            self.notes.append({"step": self.global_step})

    module = Streaming(24, [Fault("training_step", 1, 15)])
    (outcome,) = survive(module, None, options={"min_workers": 1}, devices=2, limit_val_batches=0)
    assert np.diff(noted(outcome, "step")).tolist() == [4, 4]
