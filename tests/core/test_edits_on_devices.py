"""An edit counts once on a device too, and never makes the host wait for it."""

import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_hogwild import Hogwild
from tests.core.test_devices import devices, on_device
from tests.core.test_edits import Clamped, ReLoRA
from tests.core.test_edits_count_once import Shifted, assert_counted_once
from tests.editing import train
from tests.processes import FORK, run_ranks
from tests.simulated_streams import Streams


@devices("inline", "cuda")
@pytest.mark.parametrize("tensor", ["trained", "frozen"])
def test_an_edit_on_a_device_counts_once_however_late_a_worker_comes_to_it(kind, tensor):
    class Uneven(Shifted):
        def after_batch(self):
            if (self.rank, self.step) == (0, 10):
                ahead.set()
            assert self.rank == 0 or ahead.wait(60)

    def run(settings, options):
        return train(module, "trainer", 12, settings=settings, max_lead=math.inf, **options)

    ahead, module = FORK.Event(), Uneven(tensor)
    results = on_device(kind, run)
    assert_counted_once(module, results, 12)
    assert [(result.notes, result.warnings) for result in results] == [([1] * 5 + [102] * 7, [])] * 2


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
def test_an_asynchronous_step_reads_nothing_from_the_device(clamps):
    def work(rank):
        Streams("early", "early")
        model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)).to("sim:0")
        optimizer, counts = torch.optim.SGD(model.parameters(), lr=0.01), []
        with Hogwild(model, optimizer, max_lead=2) as run:
            for _ in range(30):
                with Reads() as reads:
                    model(torch.randn(4, 64).to("sim:0")).sum().backward()
                    optimizer.step()
                    if clamps:
                        model[0].weight.data.clamp_(min=0)
                    run.step()
                counts.append(reads.count)
            with Reads() as reads:
                model[0].bias.sum().item()
        return sum(counts), reads.count

    assert run_ranks(work) == [(0, 1)] * 2
