"""Each example runs briefly, as a user would run it, and has to learn something."""

import contextlib
import io
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from examples import actor_critic, fabric_loop, gan, language_model, plain_loop, recommender, torchrun_launch
from tests.processes import free_port, run_forked
from tests.scripts import on_each_worker


def output_of(example, *arguments):
    def run():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            example.main(arguments)
        return output.getvalue()

    return run_forked(run, timeout=150)[0]


def figure(pattern, output):
    (found,) = re.findall(pattern, output)
    return float(found)


@pytest.mark.extra  # `core/test_manual_updates.py` trains a smaller GAN.
def test_the_gan_draws_the_digits_that_it_is_asked_for():
    output = output_of(gan, "--strategy", "hogwild_fork", "--epochs", "30")
    assert figure(r"right digit: ([\d.]+)%", output) > 30  # Chance is 10.


@pytest.mark.extra  # The next test runs it briefly.
def test_the_agent_learns_to_balance_the_pole():
    output = output_of(actor_critic, "--start-method", "fork", "--updates", "200")
    assert figure(r"new games: (\d+) of 500", output) > 100  # Random moves score about 22.


def test_the_agent_plays():
    assert figure(r"new games: (\d+) of 500", output_of(actor_critic, "--start-method", "fork", "--updates", "5")) > 5


def test_the_fabric_loop_learns_the_digits(capfd):
    def run():
        fabric_loop.main(["--strategy", "hogwild_fork", "--workers", "2", "--epochs", "5"])

    run_forked(run)
    assert figure(r"epoch 4: test accuracy ([\d.]+)%", capfd.readouterr().out) > 85


@pytest.mark.extra  # `launch/test_launching.py` has torchrun, and the next test these examples.
@pytest.mark.parametrize(
    ("example", "result"), [("torchrun_launch", "accuracy with 2 workers:"), ("plain_loop", "epoch 2: test accuracy")]
)
def test_torchrun_starts_the_workers(example, result):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command += ["-m", f"examples.{example}", "--epochs", "3"]

    def run():
        with subprocess.Popen(
            command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as torchrun:
            try:
                output = torchrun.communicate(timeout=130)[0]
            finally:
                torchrun.terminate()  # Its workers have process groups of their own, so it has to end them.
        assert torchrun.returncode == 0, output
        return output

    assert figure(rf"{result} ([\d.]+)%", run_forked(run, timeout=170)[0]) > 70


@pytest.mark.parametrize("example", [torchrun_launch, plain_loop])
def test_the_examples_for_torchrun_learn_with_its_variables(example, capfd):
    def run():
        os.environ.update(RANK=os.environ["LOCAL_RANK"], WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", GROUP_RANK="0")
        os.environ["TORCHELASTIC_RUN_ID"] = "test"
        example.main(["--epochs", "3"])
        sys.stdout.flush()

    on_each_worker(run)
    assert float(re.findall(r"accuracy.* ([\d.]+)%", capfd.readouterr().out)[-1]) > 70


def test_the_torchrun_example_says_how_to_start_it():
    with pytest.raises(SystemExit, match="Start it with `torchrun --nproc-per-node 2"):
        torchrun_launch.main([])


@pytest.mark.extra  # Other examples learn under the same options.
def test_the_language_model_learns_with_four_workers(tmp_path, capfd):
    words = random.Random(0).choices(["north", "south", "east", "west"], k=30_000)
    (tmp_path / "data.noun").write_text("\n".join(f"0 | {' '.join(words[n : n + 10])}" for n in range(0, 30_000, 10)))
    run_forked(lambda: language_model.main(["--strategy", "hogwild_fork", "--data-dir", str(tmp_path)]), timeout=150)
    assert figure(r"held-out loss: ([\d.]+)", capfd.readouterr().out) < 0.5  # The choice of word leaves about 0.3.


@pytest.mark.extra  # The next test runs its Hogwild part.
def test_the_recommender_learns_about_as_well_as_under_ddp():
    output = output_of(recommender, "--start-method", "fork", "--batches", "400")
    assert figure(r"Hogwild, .* loss ([\d.]+)", output) < 0.68  # Guessing gives 0.693.
    assert output.count("DDP, rate") == 3 and "One device" in output and "meets the goal" in output


def test_the_recommender_trains_its_host_tables():
    output = output_of(recommender, "--start-method", "fork", "--batches", "40", "--hogwild-only")
    assert figure(r"Hogwild, .* loss ([\d.]+)", output) < 0.75
