"""A frozen parameter on a device costs nothing until it changes, and no change to it is lost."""

import copy

import lightning as L
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

from lightning_hogwild import Hogwild
from lightning_hogwild.core.frozen.checksums import Checksums, digest
from lightning_hogwild.core.frozen.first_change import Change, join, may_be_lost
from lightning_hogwild.core.memory.arena import TensorSpec
from tests import simulated_device
from tests.core.test_devices import devices, on_device
from tests.core.test_gpu_hosts import Broken, simulated
from tests.core.test_jumps import Reads
from tests.core.test_nodes import fit_on_nodes
from tests.editing import Editing, train
from tests.processes import FORK, run_ranks
from tests.simulated_streams import Metered, Streams
from tests.support import Counting, assert_level, error_of_fit, fit, hogwild, indices

WIDTH, LAYERS = 1024, 8
BASE_BYTES = 2 * LAYERS * WIDTH**2


class Adapted(L.LightningModule):
    """A bf16 base whose first layer is tied to its last, and adapters of 0.25% of its size."""

    def __init__(self):
        super().__init__()
        self.base = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS + 1)).bfloat16()
        self.base[-1].weight = self.base[0].weight
        self.base.requires_grad_(False)
        self.down, self.up = (nn.Parameter(0.01 * torch.randn(size).bfloat16()) for size in ((WIDTH, 10), (10, WIDTH)))
        self.notes = []

    def training_step(self, batch):
        values = torch.ones(1, WIDTH, dtype=torch.bfloat16, device=self.device) @ self.down @ self.up
        return (self.base[-1](values) - 1).square().mean()

    def validation_step(self, batch):
        self.training_step(batch)

    def on_train_epoch_start(self):
        self.notes.append(simulated_device.executor.over_the_bus)

    def on_train_end(self):
        meter = simulated_device.executor
        self.notes += [meter.over_the_bus, sum(map(len, meter.pinned)), meter.peak]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.simulated
def test_a_frozen_base_takes_no_memory_and_crosses_the_bus_only_to_get_there():
    def run(settings):
        Metered()
        loaders, module = (indices(4), indices(2)), Adapted()
        (alone,) = fit(module, *loaders, strategy=SingleDeviceStrategy("sim:0"), devices=1, **settings)
        return alone.notes[-1], fit(module, *loaders, max_epochs=2, **settings)

    one_device, outcomes = simulated(run)
    assert_level(outcomes)
    for first, _, last, pinned, peak in (outcome.notes for outcome in outcomes):
        assert BASE_BYTES < one_device < peak < 1.05 * one_device
        assert first < 1.02 * BASE_BYTES
        assert last - first < 0.06 * BASE_BYTES  # The adapters cross about twenty times.
        assert pinned < 0.003 * BASE_BYTES


@pytest.mark.simulated
def test_all_workers_get_rank_0s_frozen_values_and_only_those_that_differ_are_sent():
    def work(rank):
        meter = Metered()
        model = nn.ParameterList(torch.zeros(size) for size in (4, 100_000, 1_000_000)).to("sim:0")
        model[1].requires_grad_(False).data[7] = 1 + rank
        model[2].requires_grad_(False).grad = torch.zeros_like(model[2])  # Left over from earlier training.
        before = meter.over_the_bus
        with Hogwild(model, torch.optim.SGD([model[0]], lr=1)) as run:
            traffic, first = meter.over_the_bus - before, model[1].sum().item()
            with run.meeting():
                model[2].data[rank] = 5
            return traffic < 1_000_000, first, model[2][:2].tolist(), run._loop._session.model.arena.dormant

    assert run_ranks(work) == [(True, 1, [5, 0], {"1", "2"})] * 2


class Based(Editing):
    """A step adds 1 to the worker's own row of `weight`."""

    def __init__(self, shape=(300, 100), dtype=torch.float32):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2, 256))
        self.base = nn.Parameter(torch.ones(shape, dtype=dtype), requires_grad=False)

    def loss(self):
        return -self.weight[self.rank].sum()


def on_simulated(module, steps, **options):
    """With streams. Both workers have the same weights at the end."""
    return on_device("late", lambda settings, _: train(module, "trainer", steps, settings=settings, **options))


@pytest.mark.simulated
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.complex64], ids=str)
def test_a_first_change_that_all_workers_make_counts_once(dtype):
    class Folding(Based):
        def before_batch(self):
            self.notes.append(self.base[1, 1].item())
            if self.step == 3:
                self.base.data.add_(2)

    for result in on_simulated(Folding(dtype=dtype), 12):
        assert (result.weights["base"] == 3).all()
        assert (result.notes, result.warnings) == ([1] * 4 + [3] * 8, [])


PLACES = {
    "rows": lambda rank: (slice(rank, None, 2),),
    "columns": lambda rank: (slice(None), rank),
    "two elements of a row": lambda rank: (7, 1 + rank),
}


@pytest.mark.simulated
@pytest.mark.parametrize("place", PLACES)
def test_first_changes_of_different_elements_are_all_kept(place):
    class Patching(Based):
        def before_batch(self):
            if self.step == 2:
                self.base.data[PLACES[place](self.rank)] = 5 + self.rank

    expected = torch.ones(300, 100)
    expected[PLACES[place](0)], expected[PLACES[place](1)] = 5, 6
    first, second = on_simulated(Patching(), 6)
    assert torch.equal(first.weights["base"], expected)
    assert first.warnings == second.warnings == []


@pytest.mark.simulated
@pytest.mark.parametrize("local_copy", [None, True])
def test_first_changes_that_cannot_be_told_apart_get_a_warning_whose_remedy_works(local_copy):
    class Crossing(Based):
        def before_batch(self):
            if self.step == 2:
                self.base.data[1, 1 + self.rank] = self.base.data[2, 2 - self.rank] = 5

    first, second = on_simulated(Crossing(), 6, local_copy=local_copy)
    if local_copy:
        assert (first.weights["base"][1:3, 1:3] == 5).all()
    else:
        (warning,) = first.warnings + second.warnings
        assert "'base'" in warning and "local_copy=True" in warning


@pytest.mark.oldest
@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from([(10_000,), (1000, 32), (1000, 7), (300, 100), (40, 40)]),
    st.sampled_from(["halves", "alternate rows", "scattered"]),
    st.sampled_from([1e-3, 5]),
    st.integers(0, 9),
)
def test_first_changes_of_different_elements_are_joined_exactly_or_known_to_be_at_risk(shape, way, size, seed):
    first = torch.randn(shape, generator=(generator := torch.Generator().manual_seed(seed)))
    rows = torch.arange(shape[0]).view(-1, *[1] * (len(shape) - 1)).expand(shape)
    owners = {"halves": 2 * rows // shape[0], "alternate rows": rows % 2}.get(way)
    owners = torch.randint(2 + 4 * seed, shape, generator=generator) if owners is None else owners
    checksums = Checksums(first, TensorSpec.of(first), 1000)
    values = [first + size * (owners == rank) for rank in (0, 1)]
    changes = [Change(one, checksums.changed_elements(one), checksums.changed_samples(one)) for one in values]
    is_right = join(*changes) == first + size * (owners < 2)
    assert is_right.all() or may_be_lost(*changes)
    if way == "halves" or (shape in [(1000, 32), (300, 100)] and way == "alternate rows"):
        assert is_right.float().mean() > 0.9


@pytest.mark.simulated
def test_an_edit_counts_once_though_a_late_worker_unfreezes_the_parameter_before_it():
    class Late(Based):
        def before_batch(self):
            if (self.rank, self.step) == (0, 10):
                ahead.set()
            if (self.rank, self.step) == (1, 1):
                assert ahead.wait(30)
                self.base.requires_grad_()
            if self.step == 4:
                self.base.data.add_(2)

    ahead = FORK.Event()
    assert (on_simulated(Late(), 14)[0].weights["base"] == 3).all()


@devices("cpu with overlap", "late")
@pytest.mark.parametrize("ranks", [(0, 1), (1,)], ids=str)
def test_a_frozen_parameter_may_be_cast_inside_a_step(kind, ranks):
    class Casting(Based):
        def before_batch(self):
            if self.rank in ranks:
                self.base.data = self.base.data.bfloat16()
            if self.step == 0:
                self.other.data.add_(1)

    def run(settings, options):
        module = Casting()
        module.other = nn.Parameter(torch.zeros(8), requires_grad=False)
        return train(module, "trainer", 4, epochs=2, settings=settings, **options)

    for result in on_device(kind, run):
        assert [result.weights[name].unique().tolist() for name in ("base", "other", "weight")] == [[1], [1], [8]]
        assert result.warnings == []


@devices("late", "cuda")
@pytest.mark.parametrize("way", ["most of it", "one element in place"])
def test_one_workers_change_reaches_the_other_within_the_epoch(kind, way):
    class Changing(Based):
        def before_batch(self):
            if (self.rank, self.step) == (1, 1):
                with torch.no_grad():
                    (self.base.data if way == "most of it" else self.base[0, 1]).fill_(9)
            self.notes.append(self.base[0, 1].item())

    def run(settings, options):
        return train(Changing(), "trainer", 24, settings=settings, max_lead=2, **options)

    assert on_device(kind, run)[0].notes[-1] == 9


@devices("late", "cuda")
def test_a_teacher_follows_at_ddps_pace(kind):
    class Teaching(Based):
        def after_batch(self):
            self.base.data.lerp_(torch.full_like(self.base, 2), 0.02)

    def run(settings, options):
        return train(Teaching(), "trainer", 15, epochs=2, settings=settings, max_lead=2, **options)

    first, second = on_device(kind, run)
    assert first.weights["base"].mean() == pytest.approx(2 - 0.98**30, abs=0.08)
    assert first.warnings == second.warnings == []


class Thawing(Counting):
    """The table is frozen until the step `thaws_at`."""

    def __init__(self, thaws_at, ranks=(0, 1, 2, 3)):
        super().__init__(16)
        self.thaws_at, self.ranks, self.other = thaws_at, ranks, nn.Parameter(torch.zeros(()))
        self.table.requires_grad_(False)

    def on_train_epoch_start(self):
        self.thaw()

    def thaw(self):
        self.table.requires_grad_(self.global_step >= self.thaws_at and self.global_rank in self.ranks)

    def training_step(self, batch, batch_idx):
        self.thaw()
        self.notes += batch.tolist() * self.table.weight.requires_grad
        return super().training_step(batch, batch_idx) + 0 * self.other


@devices("late", "cuda")
@pytest.mark.parametrize(("thaws_at", "ranks"), [(3, (0, 1)), (8, (0, 1)), (3, (1,))], ids=str)
def test_a_layer_that_is_unfrozen_later_loses_no_update(kind, thaws_at, ranks):
    def run(settings, options):
        return fit(Thawing(thaws_at, ranks), indices(16), strategy=hogwild(**options), max_epochs=2, **settings)

    first, second = outcomes = on_device(kind, run)
    assert_level(outcomes)
    assert first.counts == [(first.notes + second.notes).count(row) for row in range(16)]


@pytest.mark.simulated
def test_a_checkpoint_inside_the_epoch_has_a_layer_that_only_another_worker_has_unfrozen(tmp_path):
    class Saving(Thawing):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if (self.global_rank, batch_idx) == (0, 2):
                self.trainer.strategy._run.team.roll_calls.wait_for_others()
                self.trainer.save_checkpoint(tmp_path / "paused.ckpt")

    simulated(lambda settings: fit(Saving(1, ranks=[1]), indices(16), **settings))
    assert torch.load(tmp_path / "paused.ckpt", map_location="cpu")["state_dict"]["table.weight"].sum() == 7


@pytest.mark.simulated
def test_a_layer_that_is_unfrozen_inside_an_epoch_keeps_the_updates_of_all_machines():
    outcomes = simulated(lambda settings: fit_on_nodes(Thawing(1), indices(16), **settings))
    trained = [row for outcome in outcomes for row in outcome.notes]
    assert_level(outcomes)
    assert outcomes[0].counts == [trained.count(row) for row in range(16)]


@pytest.mark.simulated
def test_nan_in_a_frozen_parameter_is_an_error_only_if_a_worker_puts_it_there():
    class Spoiling(Counting):
        def before_step(self, batch, batch_idx):
            if (self.current_epoch, self.global_rank) == (1, 1):
                self.base.data.fill_(torch.nan)

    module = Spoiling(4)
    module.base = nn.Parameter(torch.tensor([torch.nan, 0]), requires_grad=False)
    message = simulated(lambda settings: error_of_fit(module, indices(4), max_epochs=2, **settings))
    assert "made the frozen parameter 'base' NaN" in message


@pytest.mark.simulated
def test_looking_at_frozen_parameters_reads_nothing_from_the_device():
    def work(rank):
        Streams("early", "early")
        model = nn.Sequential(nn.Linear(64, 128).requires_grad_(False), nn.Linear(128, 4)).to("sim:0")
        with Hogwild(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.01)) as run, Reads() as reads:
            for _ in range(10):
                with torch.no_grad():
                    model[0].weight.mul_(1)
                model(torch.randn(4, 64).to("sim:0")).sum().backward()
                optimizer.step()
                run.step()
        return reads.count

    assert run_ranks(work) == [0, 0]


@pytest.mark.simulated
def test_a_rescue_file_from_a_failed_device_resumes_with_the_same_frozen_weights_only(tmp_path):
    class Breaking(Counting):
        def before_step(self, batch, batch_idx):
            if breaks and (self.global_rank, self.global_step) == (0, 3):
                simulated_device.executor = Broken()

    breaks, module = True, Breaking(16)
    module.base = nn.Parameter(torch.randn(100, 100), requires_grad=False)
    saving = {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(tmp_path)]}
    simulated(lambda settings: error_of_fit(module, indices(16), **saving, **settings))
    (path,), breaks, other = tmp_path.glob("rescue*.ckpt"), False, copy.deepcopy(module)
    first, _ = fit(module, indices(16), ckpt_path=path)
    assert torch.equal(first.weights["base"], module.base)
    assert min(first.counts) >= 1
    other.base.data[3, 3] += 1
    assert "lacks the frozen parameter 'base'" in error_of_fit(other, indices(16), None, None, path)


@pytest.mark.oldest
@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from([(1,), (7, 9), (5001,), (70, 100), (3, 50, 40), (900, 7), (2, 40_000)]),
    st.sampled_from([torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.float64, torch.complex64]),
    st.booleans(),
    st.data(),
)
def test_checksums_find_every_changed_element(shape, dtype, transposed, data):
    tensor = torch.zeros(shape, dtype=dtype)
    tensor = tensor.transpose(0, -1) if transposed else tensor
    checksums, first = Checksums(tensor, TensorSpec.of(tensor), 1000), digest(tensor)
    assert checksums.still_match(tensor) and not checksums.changed_elements(tensor).any()
    places = data.draw(st.sets(st.tuples(*(st.integers(0, size - 1) for size in tensor.shape)), min_size=1, max_size=2))
    for place in places:
        tensor[place] = -0.0 if dtype.is_floating_point else 1  # Two flipped signs would cancel in a plain sum.
    changed = checksums.changed_elements(tensor)
    assert not checksums.still_match(tensor) and digest(tensor) != first
    assert all(changed[place] for place in places) and changed.sum() <= len(places) ** 2
