"""`python -m lightning_hogwild.compare`, with real workers."""

import contextlib
import csv
import io
import os
import re
import signal
import threading
from collections import Counter, defaultdict
from pathlib import Path

import psutil
import pytest
import torch

from examples.wordnet import DEBIAN_WORDNET
from lightning_hogwild.compare import workers
from lightning_hogwild.compare.command import main
from tests.processes import run_forked
from tests.support import wait_for

JOBS = Path(__file__).with_name("jobs.py")
ROWS = ["One device", "Hogwild", "DDP, rate x 1", "DDP, rate x 1.41", "DDP, rate x 2"]


def compare(folder, job, *flags, meanwhile=None):
    """The exit code, the output, and what went to standard error."""

    def run():
        workers.threads_for = lambda _: 1  # Threads that spin would starve the other tests.
        os.chdir(folder)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=meanwhile, daemon=True).start()
        target = job if ":" in job or "." in job else f"{JOBS}:{job}"
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as errors:
            code = main([target, "--accelerator", "cpu", "--batches", "40", *map(str, flags)])
        return code, out.getvalue(), errors.getvalue()

    return run_forked(run, timeout=170)[0]


def rows_of(text):
    lines = text.split("\n\n")[1].splitlines()[1:]
    return {name: cells for name, *cells in (re.split(r"  +", line) for line in lines)}


def curves_in(folder):
    curves = defaultdict(list)
    with (folder / "hogwild-compare/curves.csv").open() as file:
        for row in csv.DictReader(file):
            curves[row.pop("run")].append({key: float(value) for key, value in row.items()})
    return curves


@pytest.mark.oldest
def test_all_runs_have_the_same_samples_weights_and_schedule_and_write_nothing_of_the_users(tmp_path):
    code, text, progress = compare(tmp_path, "noting")
    assert code == 0 and set(rows_of(text)) >= set(ROWS), text
    assert "failed" not in text and "fixed in steps" not in text and "different weights" not in text
    assert re.search(r"Run 2 of \d: Hogwild.* left", progress)
    runs = defaultdict(Counter)
    notes = {path.name: torch.load(path) for path in tmp_path.glob("*.note")}
    for name, note in notes.items():
        runs[name.partition("-")[0]].update(note["seen"])
    _probe, first, *others = sorted(runs.values(), key=Counter.total)
    assert len(others) >= 4 and all(other == first for other in others) and first.total() == 2 * 40
    assert len({note["first"] for note in notes.values()}) == 1
    assert {note["rate"] for note in notes.values() if len(note["seen"]) > 4} == {0}
    assert {path.name for path in tmp_path.iterdir()} - set(notes) == {"hogwild-compare"}
    assert len({tuple(point["samples"] for point in curve) for curve in curves_in(tmp_path).values()}) == 1


def test_simulate_prints_no_speeds_and_a_schedule_that_is_fixed_in_steps_gets_a_warning(tmp_path):
    code, text, _ = compare(tmp_path, "fixed_schedule", "--simulate")
    assert (code, list(rows_of(text))) == (0, ROWS)
    assert all(len(cells) == 1 for cells in rows_of(text).values()) and "samples/s" not in text
    assert "fixed in steps" in text and "estimated_stepping_batches" in text
    assert set(curves_in(tmp_path)["Hogwild"][0]) == {"samples", "value"}
    assert (tmp_path / "hogwild-compare/curves.png").read_bytes().startswith(b"\x89PNG")


def test_nothing_hangs_on_streams_of_different_lengths(tmp_path):
    _, text, _ = compare(tmp_path, "uneven_streams", "--simulate")
    assert len(curves_in(tmp_path)["One device"]) > 3 and curves_in(tmp_path)["One device"][-1]["samples"] == 40
    assert "equally many batches" in rows_of(text)["DDP, rate x 1"][0]
    assert 0 < float(rows_of(text)["Hogwild"][0]) < 1
    assert "own share of an iterable dataset" in " ".join(text.split())


def test_ddp_is_recommended_with_its_rate_where_hogwild_loses(tmp_path):
    _, text, _ = compare(tmp_path, "too_low_a_rate")
    assert "Use DDP." in text and "from lightning_hogwild import LearningRateScaler" in text
    scaler = 'callbacks=[LearningRateScaler(base_batch_size=2, rule="linear", loader_batch_size=2)]'
    assert (
        f'Trainer(strategy=DDPStrategy(gradient_as_bucket_view=True), accelerator="cpu", devices=2, {scaler})' in text
    )


def test_workers_of_different_speeds_get_a_run_with_balance(tmp_path):
    _, text, _ = compare(tmp_path, "slow_worker", "--batches", 20)
    assert list(rows_of(text)) == [*ROWS[:2], "Hogwild, balance=True", *ROWS[2:]]
    curves = curves_in(tmp_path)
    assert curves["Hogwild, balance=True"][-1]["samples"] == curves["Hogwild"][-1]["samples"]


@pytest.mark.extra  # The other tests run smaller jobs.
@pytest.mark.skipif(not DEBIAN_WORDNET.exists(), reason="needs Debian's wordnet-base")
def test_the_wordnet_embeddings_learn_under_every_contender(tmp_path):
    flags = "--monitor", "hits_at_10", "--mode", "max", "--batches", 1400
    _, text, _ = compare(tmp_path, f"{JOBS.parents[2]}/examples/wordnet.py:build", *flags)
    assert all(float(cells[2]) > 0.11 for cells in rows_of(text).values()), text


def test_a_contender_that_fails_gets_a_row_and_the_others_still_run(tmp_path):
    code, text, _ = compare(tmp_path, "failing")
    rows = rows_of(text)
    assert (code, list(rows)) == (0, ROWS)
    assert rows["Hogwild"] == ["out of memory: OutOfMemoryError: CUDA out of memory. [2JTried to allocate"]
    assert "died without a message" in rows["DDP, rate x 2"][0] and len(rows["DDP, rate x 1"]) == 4
    assert "Trainer(" in text and 'hogwild"' not in text
    assert "in before_step" in (tmp_path / "hogwild-compare/errors.txt").read_text()


def test_ctrl_c_leaves_no_process_and_prints_what_has_finished(tmp_path):
    def interrupt():
        wait_for(lambda: len(list(tmp_path.glob("*.pids"))) == 2, 60)
        os.kill(os.getpid(), signal.SIGINT)

    def is_running(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE

    code, text, _ = compare(tmp_path, "stalling", meanwhile=interrupt)
    assert (code, list(rows_of(text)), list(curves_in(tmp_path))) == (130, ["One device"], ["One device"])
    assert "Interrupted" in text
    wait_for(lambda: not any(is_running(pid) for path in tmp_path.glob("*.pids") for pid in path.stem.split("-")), 5)


@pytest.mark.parametrize(
    ("job", "flags", "words"),
    [
        ("missing.py:build", [], "There is no file 'missing.py'"),
        ("train.py", [], "as in train.py:build"),
        ("no_such.module:build", [], "There is no module"),
        ("lin", [], "has no function 'lin'. Its functions are: loaders, line,"),
        ("with_a_parameter", [], "Give all its parameters defaults"),
        ("only_a_module", [], "returned Module. Return `module, datamodule`"),
        ("no_validation_loader", [], "returned Module, DataLoader, dict. Return"),
        ("misspelt_argument", [], "'precison', which the Trainer doesn't have"),
        ("fitting", [], 'under `if __name__ == "__main__":`'),
        ("raising", [], "KeyError: 'data_dir'"),
        ("line", ["--monitor", "loss"], "doesn't log 'loss'. It logs 'val_loss'"),
        ("line", ["--monitor", "f1"], "pass `--mode max`"),
        ("line", ["--devices", 1], "must be from 2"),
        ("line", ["--batches", 4], "Pass `--batches 10` or more"),
        ("line", ["--devices", 40, "--batches", 400], "An epoch has 32 whole batches"),
        ("line", ["--accelerator", "gpu", "--devices", 64], "pass `--simulate`"),
        ("line", ["--output", JOBS], "Pass another `--output`"),
    ],
)
def test_a_mistake_gets_its_remedy_before_any_run(job, flags, words, tmp_path):
    code, text, errors = compare(tmp_path, job, *flags)
    assert (code, text, words in errors, "Run 1" in errors) == (2, "", True, False), errors
    assert not list(tmp_path.iterdir())
