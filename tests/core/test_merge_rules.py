"""The merge rules, with workers that take turns in one process so that every run repeats."""

from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_hogwild.core.copies import layout
from lightning_hogwild.core.copies.local_copy import NotFiniteError
from lightning_hogwild.core.merge import rule
from lightning_hogwild.core.merge.mixing import mix
from tests.support import Tallying, fit, hogwild, indices
from tests.turns import Turns

pytestmark = pytest.mark.oldest
OVERLAP = pytest.mark.parametrize("overlap", [False, True], ids=["at once", "late"])


@pytest.mark.parametrize(
    ("length", "steps", "workers", "k"),
    [
        (0.001, 1, 4, 4),
        (0.1, 1, 4, 3.2),
        (0.1, 4, 4, 1.6),
        (0.1, 1, 13, 3.2),
        (5, 1, 4, 1),
        (0, 1, 4, 4),
        (0.1, 1, 1, 1),
    ],
)
def test_a_step_is_lengthened_to_a_fiftieth_of_the_weights_and_at_most_by_the_workers(length, steps, workers, k):
    factors = rule.factors(torch.tensor([[length]]), rule.longest_steps(torch.full((1, 256), 0.99)), steps, workers)
    assert (factors.extra.item(), factors.held_back.item()) == pytest.approx((k - 1, 1 - k / workers), abs=1e-6)


@OVERLAP
def test_the_shared_model_and_the_copy_follow_the_equation(overlap):
    """Steps of 0.008 on weights of about 1 have k = 2.5."""
    turns = Turns(torch.full((256,), 0.99), 4, overlap=overlap)
    for worker in [0, 1, 2, 3] * 2:  # Makes every element contested.
        turns.locals[worker].add_(1e-6)
        turns.exchange(worker)
    turns.locals[0].add_(0.008)
    turns.exchange(0)
    assert (turns.shared - 0.99).mean().item() == pytest.approx(2.5 / 4 * 0.008, rel=0.02)
    ahead = 1 + 1.5 * 1.5 if overlap else 2.5 / 4 + 1.5 / 2
    assert (turns.locals[0] - 0.99).mean().item() == pytest.approx(ahead * 0.008, rel=0.02)
    turns.exchange(0, final=True)
    assert torch.equal(turns.locals[0], turns.shared)


@OVERLAP
@pytest.mark.parametrize(("merge", "moved"), [("sum", 12), ("mean", 4)])
def test_sum_and_mean_have_a_fixed_weight(merge, moved, overlap):
    result = Turns(torch.zeros(300), 3, merge, overlap=overlap).train(4, lambda worker, local: local.add_(1))
    torch.testing.assert_close(result, torch.full((300,), float(moved)))


@pytest.mark.parametrize(
    ("local", "base", "shared", "mixed", "finite_only"),
    [
        (1.0, 1.0, 5.0, 5.0, 5.0),
        (3.0, 1.0, 1.0, 3.0, 3.0),
        (3.0, 1.0, 5.0, 4.0, 4.0),
        (3, 1, 5, 3, 3),
        (False, False, True, True, True),
        (3.0, torch.inf, torch.inf, 3.0, 3.0),
        (torch.nan, torch.nan, 5.0, 5.0, 5.0),
        (torch.inf, 1.0, 5.0, torch.inf, 5.0),
        (torch.nan, 1.0, 1.0, torch.nan, 1.0),
    ],
)
def test_a_buffers_element_takes_the_new_value_or_the_mean_of_two(local, base, shared, mixed, finite_only):
    values = [torch.tensor([value]) for value in (local, base, shared)]
    found = mix(*values).item(), mix(*values, finite_only=True).item()
    assert found == pytest.approx((mixed, finite_only), nan_ok=True)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    owners=st.lists(st.integers(0, 3), min_size=1, max_size=9),
    width=st.integers(1, 400),
    overlap=st.booleans(),
    trained=st.booleans(),
    size=st.sampled_from([1, 1e-4]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    transposed=st.booleans(),
)
def test_rows_that_one_worker_changes_arrive_whole_and_others_stay(
    owners, width, overlap, trained, size, dtype, transposed
):
    torch.manual_seed(0)
    owners = torch.tensor(owners)
    start = torch.randn(width, len(owners), dtype=dtype)
    start = start.T if transposed else start.T.contiguous()
    expected = start.clone()

    def step(worker, local):
        change = size * (1 + torch.randn_like(local)) * (owners == worker)[:, None]
        local += change
        expected.add_(change)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "_ON_HOST", 4096)
        result = Turns(start.clone(), 3, trained=trained, overlap=overlap).train(6, step)
    torch.testing.assert_close(result, expected, atol=1e-4 * size**0.4, rtol=0)
    assert torch.equal(result[owners == 3], start[owners == 3])


@OVERLAP
def test_rows_of_one_block_arrive_whole_in_every_order_of_turns(overlap):
    """A rounding error in the other worker's row would make that row look contested."""
    for turns_of_first in combinations(range(8), 4):
        turns, speeds = Turns(torch.zeros(2, 5), 2, overlap=overlap), [0.0, 0.0]
        for worker in (int(turn not in turns_of_first) for turn in range(8)):
            speeds[worker] = 0.9 * speeds[worker] + 1
            turns.locals[worker][worker] += speeds[worker]
            turns.exchange(worker)
            if turns.workers[worker].taken == 4:
                turns.exchange(worker, final=True)
        torch.testing.assert_close(turns.shared, torch.full((2, 5), 9.049))


def descend(merge, workers, rate, overlap=False):
    """The loss left of a noisy quadratic, whose curvature spans two orders of magnitude."""
    torch.manual_seed(0)
    curvature, rounds = torch.logspace(-2, 0, 32), 1600 // workers
    speeds, taken = torch.zeros(workers, 16, 32), [0] * workers

    def step(worker, local):
        speeds[worker] = 0.9 * speeds[worker] + curvature * local + 0.02 * torch.randn_like(local)
        local -= rate * (1 - taken[worker] / rounds) * speeds[worker]
        taken[worker] += 1

    try:
        result = Turns(torch.randn(16, 32), workers, merge, overlap=overlap).train(rounds, step)
    except NotFiniteError:
        return torch.inf
    return (curvature * result**2).mean().item()


@OVERLAP
def test_auto_survives_a_rate_at_which_sum_diverges(overlap):
    assert descend("sum", 16, 0.2, overlap) > 1
    assert descend("auto", 16, 0.2, overlap) < 1e-3  # It starts at 0.2.


def test_auto_keeps_the_progress_that_mean_throws_away():
    alone = descend("sum", 1, 0.0003)
    assert descend("mean", 8, 0.0003) > 4 * alone
    assert descend("auto", 8, 0.0003) < 1.3 * alone


@OVERLAP
def test_a_small_steady_step_adds_up_among_blocks_that_are_noisy(overlap):
    torch.manual_seed(0)

    def step(worker, local):
        local[0] += 1e-3
        local[1:] += torch.randn(15, 256) - 0.5 * local[1:]

    total = Turns(torch.ones(16, 256), 8, overlap=overlap).train(100, step)[0]
    torch.testing.assert_close(total, torch.full((256,), 1.8), atol=1e-3, rtol=0)


@OVERLAP
@pytest.mark.parametrize("width", [16, 256])
def test_a_worker_does_not_go_ahead_in_rows_of_its_own(width, overlap):
    turns, seen = Turns(torch.ones(2, width), 2, overlap=overlap), []

    def step(worker, local):
        seen.append(local[worker].max().item())
        local[worker] += 2**-10

    turns.train(20, step)
    assert seen == [1 + turn // 2 * 2**-10 for turn in range(40)]


@OVERLAP
def test_an_element_that_another_worker_touched_once_soon_arrives_whole_again(overlap):
    turns = Turns(torch.ones(256), 4, overlap=overlap)
    turns.locals[1].add_(1e-4)
    shared = []
    for _ in range(30):
        turns.locals[0].add_(0.01)
        for worker in range(4):
            turns.exchange(worker)
        shared.append(turns.shared[0].item())
    assert shared[-1] - shared[-11] == pytest.approx(0.1, abs=1e-5)


@OVERLAP
def test_a_change_that_met_a_busy_lock_arrives_whole_though_it_dwarfs_the_weights(overlap):
    turns = Turns(torch.full((256,), 1e-3), 4, overlap=overlap)
    turns.locals[0].add_(0.1)
    with turns.arena.locks.holding(turns.shared):
        turns.exchange(0)
    turns.locals[0].sub_(0.09)
    torch.testing.assert_close(turns.train(1, lambda *_: None), torch.full((256,), 0.011))


@OVERLAP
def test_a_moving_average_of_a_held_infinity_does_not_make_the_shared_one_nan(overlap):
    start = torch.tensor([0, -torch.inf])
    result = Turns(start, 2, trained=False, overlap=overlap).train(2, lambda _, local: local.lerp_(start + 1, 0.1))
    assert result[0] > 0
    assert result[1] == -torch.inf


@OVERLAP
def test_an_average_that_all_workers_update_moves_about_as_fast_as_under_ddp(overlap):
    average = Turns(torch.zeros(5), 4, trained=False, overlap=overlap).train(100, lambda _, x: x.add_(0.01 * (1 - x)))
    assert average.tolist() == pytest.approx([1 - 0.99**100] * 5, abs=0.25)


@OVERLAP
@pytest.mark.parametrize("quiet_rounds", [0, 20])
def test_a_jump_that_all_workers_write_into_an_untrained_tensor_counts_once(quiet_rounds, overlap):
    turns, seen = Turns(torch.zeros(3, 200), 4, trained=False, overlap=overlap), []

    def step(worker, local):
        seen.append(local.max().item())
        if len(seen) == 4 * quiet_rounds + [1, 6, 3, 8][worker]:  # Two of them jump while a correction is on its way.
            local.fill_(5)

    assert (turns.train(quiet_rounds + 4, step) - 5).abs().max() < 0.1
    assert max(seen) < 5.1


@OVERLAP
@pytest.mark.parametrize(("trained", "result"), [(False, 1), (True, 1.5)])
def test_a_change_that_met_a_busy_lock_is_still_weighed_against_what_it_missed(trained, result, overlap):
    turns = Turns(torch.zeros(300), 2, trained=trained, overlap=overlap)
    for local in turns.locals:
        local.fill_(1)
    turns.exchange(0)
    with turns.arena.locks.holding(turns.shared):
        turns.exchange(1)
    turns.exchange(1, final=True)
    torch.testing.assert_close(turns.shared, torch.full((300,), float(result)))


@OVERLAP
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("trained", [False, True])
def test_a_held_infinity_stays_and_a_new_one_is_refused(trained, dtype, overlap):
    turns = Turns(torch.tensor([[0, -torch.inf]] * 2, dtype=dtype), 2, trained=trained, overlap=overlap)
    assert turns.train(4, lambda worker, local: local[worker].add_(1)).tolist() == [[4, -torch.inf]] * 2
    turns.locals[0][0, 0] = torch.inf
    with pytest.raises(NotFiniteError):
        turns.exchange(0)
    assert turns.shared.tolist() == [[4, -torch.inf]] * 2


@OVERLAP
@pytest.mark.parametrize("period", [1, 3])
def test_a_workers_own_steps_with_momentum_are_whole_at_every_meeting_point(period, overlap):
    class OwnRow(Tallying):
        def training_step(self, batch, batch_idx):
            return -self.dense[self.global_rank].sum()

        def on_train_epoch_end(self):
            self.notes.append(self.dense.detach().clone())

        def configure_optimizers(self):
            return torch.optim.SGD([self.dense], lr=1, momentum=0.9)

    module = OwnRow(1)
    module.dense = nn.Parameter(torch.zeros(2, 5))
    first, _ = fit(
        module, indices(10), strategy=hogwild(local_copy=True, sync_every=period, overlap=overlap), max_epochs=2
    )
    travelled = torch.cumsum(10 * (1 - 0.9 ** torch.arange(1, 11)), 0)
    torch.testing.assert_close(first.notes, [travelled[steps - 1].expand(2, 5) for steps in (5, 10)])
