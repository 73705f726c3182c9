"""An edit counts once, whatever the tensor, the optimizer, the device and the distance between the workers."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_hogwild import Hogwild
from tests.core.test_devices import devices, on_device
from tests.core.test_edits import Clamped, ReLoRA
from tests.editing import OPTIONS, Editing, train
from tests.processes import FORK, run_ranks
from tests.simulated_streams import Streams
from tests.support import wait_for


class Shifted(Editing):
    """A step adds 1 to the worker's own row of `weight`. Before step 5, every worker doubles `edited` and adds 100."""

    def __init__(self, kind="trained", size=4, dtype=torch.float32):
        super().__init__()
        self.weight, values = nn.Parameter(torch.zeros(2, 256)), torch.ones(size, 2, dtype=dtype)
        if kind == "buffer":
            self.register_buffer("edited", values)
        elif kind == "table":
            self.table = nn.Embedding(size, 2, sparse=True, _weight=values)
        else:
            self.edited = nn.Parameter(values, requires_grad=kind == "trained")
        self.name = "table.weight" if kind == "table" else "edited"

    @property
    def target(self):
        return self.table.weight if self.name != "edited" else self.edited

    def before_batch(self):
        if self.step == 5:
            self.target.data.mul_(2).add_(100)

    def loss(self):
        self.notes.append(self.target[1, 1].item())
        return -self.weight[self.rank].sum()


def assert_counted_once(module, results, steps):
    for result in results:
        assert (result.weights[module.name] == 102).all()
        assert (result.weights["weight"] == steps).all()


@pytest.mark.oldest
@OPTIONS
@pytest.mark.parametrize(
    ("kind", "size", "dtype"),
    [
        ("trained", 4, torch.bfloat16),
        ("trained", 4, torch.complex64),
        ("trained", 5000, torch.float64),
        ("frozen", 5000, torch.float32),
        ("buffer", 4, torch.int16),
        ("table", 5000, torch.float32),
    ],
    ids=str,
)
def test_the_early_worker_is_not_pulled_back_nor_the_late_one_forward(kind, size, dtype, options):
    class Uneven(Shifted):
        def after_batch(self):
            if (self.rank, self.step) == (0, 20):
                ahead.set()
            assert self.rank == 0 or ahead.wait(30)

    ahead, module = FORK.Event(), Uneven(kind, size, dtype)
    results = train(module, "plain", 30, local_copy=kind == "table" or None, **options)
    assert_counted_once(module, results, 30)
    assert [(result.notes, result.warnings) for result in results] == [([1] * 5 + [102] * 25, [])] * 2


@pytest.mark.parametrize("kind", ["trained", "frozen"])
def test_a_worker_that_is_too_late_to_wait_for_undoes_its_own_jump(kind):
    class Uneven(Shifted):
        def after_batch(self):
            if (self.rank, self.step) == (0, 45):
                ahead.set()
            assert self.rank == 0 or ahead.wait(30)

    ahead, module = FORK.Event(), Uneven(kind)
    first, second = train(module, "plain", 50)
    assert_counted_once(module, [first, second], 50)
    assert second.notes[6:] == [102] * 44
    assert "'edited'" in second.warnings[0]


@devices("inline", "cuda")
@pytest.mark.parametrize("tensor", ["trained", "frozen"])
def test_a_worker_on_a_device_that_is_too_late_undoes_its_own_jump(kind, tensor):
    class Uneven(Shifted):
        def after_batch(self):
            if (self.rank, self.step) == (0, 45):
                ahead.set()
            assert self.rank == 0 or ahead.wait(60)

    ahead, module = FORK.Event(), Uneven(tensor)
    results = on_device(kind, lambda settings, options: train(module, "trainer", 47, settings=settings, **options))
    assert_counted_once(module, results, 47)


def test_a_jump_counts_once_across_a_pause_for_a_checkpoint(tmp_path):
    class Pausing(Shifted):
        def after_batch(self):
            if (self.rank, self.step) == (0, 8):
                self.trainer.save_checkpoint(tmp_path / "paused.ckpt")
            if (self.rank, self.step) == (1, 0):
                wait_for(lambda: self.trainer.strategy._run.team.roll_calls.called)

    assert_counted_once(module := Pausing(), train(module, "trainer", 12), 12)


@pytest.mark.parametrize("kind", ["trained", "buffer"])
def test_edits_of_different_elements_in_the_same_step_are_all_kept(kind):
    class OwnRow(Shifted):
        def before_batch(self):
            if self.step == 5:
                self.edited.data[self.rank] = 7

    assert train(OwnRow(kind), "plain", 12)[0].weights["edited"][:, 0].tolist() == [7, 7, 1, 1]


def test_a_change_to_one_element_of_a_large_tensor_shows_in_its_version_counter():
    class Sparse(Shifted):
        @torch.no_grad()
        def before_batch(self):
            if self.step == 5:
                self.edited[0, 1] += 100

    assert train(Sparse(size=50_000), "plain", 12, merge="sum")[0].weights["edited"].sum() == 100_100


@OPTIONS
@pytest.mark.parametrize("merge", ["auto", "mean", "sum"])
def test_an_edit_in_every_step_counts_once_for_each_step_of_all_workers(merge, options):
    class Drifting(Shifted):
        def before_batch(self):
            self.edited.data.add_(1)

    (result, _) = train(Drifting(), "plain", 100, merge=merge, max_lead=2, **options)
    assert result.weights["edited"] == pytest.approx(torch.full((4, 2), 101.0), abs=4)


@OPTIONS
def test_small_edits_are_averaged_in_elements_that_only_one_worker_has_changed(options):
    class Nudging(Shifted):
        def before_batch(self):
            if self.step % 6 == 5:
                self.weight.data[0, 0] += 0.5

        def loss(self):
            return -self.weight[:, 1:].sum()

    assert train(Nudging(), "plain", 63, max_lead=2, **options)[0].weights["weight"][0, 0] == pytest.approx(5, abs=1)


@OPTIONS
def test_weights_that_the_workers_set_a_step_apart_are_not_added_up(options):
    class Apart(Shifted):
        def before_batch(self):
            if self.step == 5 + self.rank:
                self.edited.data.fill_(10)
                both.wait(30)

    both = FORK.Barrier(2)
    assert (train(Apart(), "plain", 12, **options)[0].weights["edited"] == 10).all()


@OPTIONS
def test_frequent_meeting_points_lose_no_step_of_a_constrained_tensor(options):
    class Clamping(Shifted):
        def loss(self):
            return super().loss() + self.weight[0, 0] * (1 + (self.rank == 0))

        def after_update(self):
            self.weight.data.clamp_(min=0)

    weight = train(Clamping(), "plain", 1, epochs=30, merge="sum", **options)[0].weights["weight"]
    assert weight[0, 0] >= 0
    assert weight[:, 1].tolist() == pytest.approx([30, 30], abs=1)


@OPTIONS
def test_weights_that_are_swapped_in_around_a_meeting_point_come_back_once(options):
    def work(rank):
        module = Shifted()
        with Hogwild(module, optimizer := module.make_optimizer(), **options) as run:
            for _ in range(3):
                for _ in range(4):
                    optimizer.step()
                    run.step()
                module.edited.data.fill_(5)
                with run.meeting():
                    pass
                module.edited.data.fill_(1)
        return module.edited.unique().tolist()

    assert run_ranks(work) == [[1]] * 2


def test_a_target_network_still_follows_when_only_the_slow_worker_is_left():
    class Following(Shifted):
        def __init__(self):
            super().__init__()
            self.copy = nn.Parameter(torch.zeros(2, 256), requires_grad=False)
            self.weight.data += torch.rand(2, 256)

        def after_batch(self):
            if self.step % 10 == 9:
                self.copy.data.copy_(self.weight)
            if (self.rank, self.step) == (0, 59):
                finished.set()

        def before_batch(self):
            assert self.rank == 0 or finished.wait(30)

    finished = FORK.Event()
    for result in train(Following(), "plain", 60):
        assert (result.weights["copy"] - result.weights["weight"]).abs().max() <= 2
        assert result.warnings == []


def test_a_jump_in_one_optimizers_step_leaves_the_others_clamped_weights_alone():
    def work(rank):
        critic, generator, lowest = Shifted(), Shifted(), 0
        optimizers = [module.make_optimizer() for module in (critic, generator)]
        with Hogwild(nn.ModuleList([critic, generator]), optimizers, max_lead=2) as run:
            for step in range(40):
                critic.weight.sum().backward()
                optimizers[0].step()
                critic.weight.data.clamp_(min=0)
                generator.edited.data.add_(step % 8 == 0)
                optimizers[1].step()
                run.step()
                lowest = min(lowest, critic.weight.min().item())
        return lowest, generator.edited.unique().tolist()

    assert run_ranks(work) == [(0, [6])] * 2


class Sam(torch.optim.Optimizer):
    """Moves the weights before its closure, and back afterwards."""

    def __init__(self, parameters):
        self.inner = torch.optim.SGD(parameters, lr=1)
        super().__init__(self.inner.param_groups, {})

    def move(self, amount):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(amount)

    def second_step(self):
        self.move(-64)
        self.inner.step()

    def step(self, closure):
        self.move(64)
        closure()
        self.second_step()


@pytest.mark.oldest
@pytest.mark.parametrize("way", ["closure", "two methods", "by hand"])
def test_an_optimizers_own_moves_are_no_edits(way):
    def work(rank):
        module = Shifted()
        optimizer = Sam(module.parameters())
        with Hogwild(module, optimizer, merge="sum") as run:
            for module.step in range(12):
                if way != "by hand":  # There, an edit can't be told from a step.
                    module.before_batch()
                optimizer.zero_grad()
                if way == "closure":
                    optimizer.step(lambda: module().backward())
                elif way == "two methods":
                    optimizer.move(64)
                    module().backward()
                    optimizer.second_step()
                else:
                    module().backward()
                    module.weight.data.sub_(module.weight.grad)
                run.step()
        return module.weight.unique().tolist(), module.edited.unique().tolist()

    assert run_ranks(work) == [([12], [1 if way == "by hand" else 102])] * 2


class Mastered(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.detach().clone())
            parameter.data.copy_(master if parameter.grad is None else master.sub_(parameter.grad))


def test_edits_that_master_weights_take_back_stay_without_effect_and_a_jump_gets_a_warning():
    class Clamping(Shifted):
        def after_update(self):
            if self.step > 8:
                self.weight.data.clamp_(max=9)

        def make_optimizer(self):
            return Mastered(self.parameters())

        def at_meeting(self):
            self.notes = [self.optimizer.state[self.weight]["master"][self.rank, 0].item()]

    for result in train(Clamping(), "plain", 30, merge="sum", max_lead=2):
        assert (result.weights["edited"] == 1).all()
        assert result.weights["weight"].max() == 9
        assert result.notes[0] < 2 * 30
        assert "'edited' was edited" in result.warnings[0]


def test_jumps_before_steps_that_a_gradient_scaler_skips_count_once():
    def work(rank):
        module = Shifted()
        optimizer = module.make_optimizer()
        with Hogwild(module, optimizer, merge="sum") as run:
            module.edited.data.add_(100)
            for step in range(6):
                if step == 1:  # A second batch without a step, and with another edit.
                    module.weight.data.add_(100)
                if step > 1 + 2 * rank:
                    optimizer.step()
                run.step()
        return module.edited.unique().tolist(), module.weight.unique().tolist()

    assert run_ranks(work) == [([101], [100])] * 2


def test_an_edit_that_is_not_finite_stays_out_of_the_shared_model():
    class Spoiling(Shifted):
        def before_batch(self):
            if (self.rank, self.step) == (1, 5):
                self.edited.data[0] = torch.nan

    with pytest.raises(pytest.fail.Exception, match="'edited' NaN or infinite"):
        train(Spoiling(), "plain", 12)


def test_nothing_keeps_the_shared_model_or_a_local_copy_after_the_block():
    def work(rank):
        gc.disable()
        module = Shifted()
        with Hogwild(module, optimizer := module.make_optimizer()) as run:
            module.take_steps(8, optimizer, run.step)
            session = run._loop._session  # A Trainer's lives until the next garbage collection.
            kept = [
                weakref.ref(session.model.arena),
                *(weakref.ref(c) for _, c, _ in session.model.exchanger.editable()),
            ]
        return [reference() is None for reference in kept]

    assert run_ranks(work) == [[True] * 3] * 2


@devices("inline", "late", "staged", "cuda", extra=["late"])
def test_edits_on_a_device(kind):
    class OnDevice:
        def on_train_start(self):
            self.truth = self.truth.to(self.device)

    def run(settings, options):
        modules = [Shifted(), Shifted("frozen"), Shifted("table", 5000)]
        for module in modules:
            results = train(module, "trainer", 16, settings=settings, **options)
            assert [result.notes for result in results] == [[1] * 5 + [102] * 11] * 2
            assert_counted_once(module, results, 16)
        for result in train(type("Clamping", (OnDevice, Clamped), {})(), "trainer", 20, settings=settings, **options):
            assert min(result.notes) >= 0
        folding = type("Folding", (OnDevice, ReLoRA), {})()
        for result in train(folding, "trainer", 55, settings=settings, max_lead=4, **options):
            assert max(result.notes[38:]) < 1.15 * result.notes[37]

    on_device(kind, run)


class Reads(TorchDispatchMode):
    """Counts what makes the host wait for the device."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, tensors = op(*args, **kwargs or {}), [arg for arg in args if isinstance(arg, torch.Tensor)]
        is_copy = op in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default) and result.is_cpu
        blocks = is_copy and not (args[2:] and args[2]) and not (kwargs or {}).get("non_blocking")
        depends = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        self.count += bool((blocks or depends) and not all(tensor.is_cpu for tensor in tensors))
        return result


@pytest.mark.simulated
@pytest.mark.parametrize("clamps", [pytest.param(False, marks=pytest.mark.extra), True])
def test_telling_edits_from_steps_reads_nothing_from_the_device(clamps):
    def work(rank):
        Streams("early", "early")
        model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)).to("sim:0")
        optimizer, counts = torch.optim.SGD(model.parameters(), lr=0.01), []
        with Hogwild(model, optimizer, max_lead=2) as run:
            for _ in range(70):
                with Reads() as reads:
                    model(torch.randn(4, 64).to("sim:0")).sum().backward()
                    optimizer.step()
                    if clamps:
                        model[0].weight.data.clamp_(min=0)
                    run.step()
                counts.append(reads.count)
            with Reads() as reads:
                model[0].bias.sum().item()
        return sum(counts[20 * clamps :]), reads.count  # The first clamp is a jump.

    assert run_ranks(work) == [(0, 1)] * 2
