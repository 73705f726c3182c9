"""Fabric's launchers that start new interpreters."""

import json
import subprocess
import sys

import pytest

from tests.processes import run_forked
from tests.scripts import ROOT, environment, python

SCRIPT = ROOT / "tests/scripts/fabric_job.py"


@pytest.mark.extra  # The last test has the default launcher, and `test_fabric.py` the forking one.
@pytest.mark.parametrize("strategy", ["hogwild", "hogwild_spawn"])
def test_the_workers_end_with_the_same_weights(strategy, tmp_path):
    assert python(SCRIPT, strategy, folder=tmp_path) == [[3, 4]] * 2


@pytest.mark.extra  # The next test has an exit at that point.
def test_an_exception_after_rank_0_has_finished_still_fails_the_job(tmp_path):
    with pytest.raises(pytest.fail.Exception, match="rank 1 raised KeyError: 'late'"):
        python(SCRIPT, "hogwild", "fail", folder=tmp_path)


def test_one_ranks_exit_code_is_the_jobs_and_the_cause_is_named(tmp_path):
    command = [sys.executable, SCRIPT, "hogwild", "exit"]
    (ended,) = run_forked(
        lambda: subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    )
    assert (ended.returncode, "rank 1 exited with code 3" in ended.stderr) == (3, True), ended.stderr
    assert [json.loads(path.read_text()) for path in tmp_path.glob("rank-*.json")] == [[3, 4]] * 2
