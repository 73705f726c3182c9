"""The plan and the recommendation, without any process."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_hogwild.compare.plan import Facts, Plan, Request, first_contenders
from lightning_hogwild.compare.recording import Reading, Record
from lightning_hogwild.compare.results import Result, time_to
from lightning_hogwild.compare.verdict import Verdict

FACTS = Facts(100, 32, 1, False, False, None)
GOOD, POOR, NAN = [4, 2, 1], [4, 3, 2], [4, math.nan, math.nan]


def request(devices=4, batches=1000, simulate=False):
    return Request("train.py:build", "gpu", devices, batches, "val_loss", False, simulate, 0)


def verdict(*runs, simulate=False):
    """One device, Hogwild, and DDP at three rates: each as its seconds between evaluations and its losses."""

    def result(contender, seconds, losses):
        readings = [Reading(seconds * bool(index), 100 * index, loss) for index, loss in enumerate(losses)]
        return Result(contender, [Record(readings)])

    results = [result(contender, *run) for contender, run in zip(first_contenders(4), runs, strict=False)]
    return Verdict(request(simulate=simulate), FACTS, results)


@pytest.mark.parametrize(
    ("runs", "words", "code"),
    [
        ([(40, GOOD), (10, GOOD), (20, GOOD)], "Use Hogwild. It is 2.00 times as fast as DDP", '"hogwild"'),
        ([(40, GOOD), (10, GOOD), (10.5, GOOD)], "Too close to call between DDP and Hogwild. Use DDP", "DDPStrategy"),
        ([(10, GOOD), (20, GOOD), (30, GOOD)], "Use one device", "devices=1"),
        ([(40, GOOD), (10, POOR), (12, POOR), (12, GOOD), (12, NAN)], "Use DDP.", 'rule="sqrt"'),
        ([(40, GOOD), (1, POOR), (10, GOOD)], "If samples count more than time, DDP gets further", '"hogwild"'),
        ([(40, GOOD), (1, [4, 3.99, 3.98]), (10, GOOD)], "Use DDP.", "DDPStrategy"),
        ([(40, [math.nan, 2, 1]), (1, [math.nan, 3.99, 3.98]), (10, [math.nan, 2, 1])], "Use DDP.", "DDPStrategy"),
        ([(40, GOOD), (10, GOOD), (30, GOOD), (30, GOOD), (1, [4, 1, 99])], "Use Hogwild", '"hogwild"'),
        ([(40, GOOD), (1, NAN), (10, GOOD)], "Use DDP.", "DDPStrategy"),
    ],
    ids=[
        "Hogwild",
        "close",
        "one device",
        "a scaled rate",
        "fast but poor",
        "hardly learns",
        "no first value",
        "diverges late",
        "diverges",
    ],
)
def test_the_recommendation(runs, words, code):
    reason, *_, line = verdict(*runs).recommendation()
    assert words in reason and code in line, (reason, line)


def test_a_poor_rate_of_ddp_does_not_lower_the_target():
    assert verdict((40, GOOD), (10, GOOD), (12, POOR), (12, GOOD), (12, NAN)).target == 1


def test_a_lucky_evaluation_of_runs_that_end_worse_recommends_nothing():
    assert "No run improved" in verdict((9, [4, 3.9, 4.1]), (1, [4, 3.8, 4.2])).recommendation()[0]


def test_a_wrong_mode_is_suspected_if_nothing_improves():
    assert "`--mode`" in verdict((1, [1, 2, 3]), (1, [1, 2, 3])).recommendation()[0]


@pytest.mark.parametrize(
    ("ours", "words"), [([4, 2, 0.5], "Use Hogwild"), (POOR, "Use DDP"), ([4, 2, 0.99], "Too close to call")]
)
def test_a_simulation_goes_by_quality_alone(ours, words):
    assert words in verdict((1, [4, 1, 0.1]), (99, ours), (9, GOOD), simulate=True).recommendation()[0]


@pytest.mark.parametrize(("target", "seconds"), [(5, 0), (30, 0.5), (50, 1), (60, 2.5), (81, None)])
def test_the_time_to_a_value_is_interpolated(target, seconds):
    assert time_to(target, [(0, 10), (1, 50), (2, 40), (3, 80)]) == seconds


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(2, 8), st.integers(1, 4), st.integers(160, 10**6), st.integers(32, 10**5) | st.just(math.inf))
def test_a_plan_has_whole_steps_for_all_and_ends_with_an_evaluation(devices, accumulation, batches, epoch):
    plan = Plan.of(request(devices, batches), Facts(epoch, 32, accumulation, False, False, None))
    assert plan.batches_between_evaluations % (devices * accumulation) == 0 < plan.batches_between_evaluations
    assert plan.epoch_batches % plan.batches_between_evaluations == 0 and plan.epoch_batches <= epoch
    assert batches / 2 <= plan.batches <= batches
