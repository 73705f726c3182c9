"""The device's side of an exchange: its order, what it costs, and what it does when a lock is busy."""

import itertools
import mmap
import threading

import pytest
import torch
from torch import nn

from benchmarks.costs.device import MODELS, count_exchange
from lightning_hogwild.core.copies import layout
from lightning_hogwild.core.copies.local_copy import NotFiniteError
from lightning_hogwild.core.copies.streams import DeviceStreams
from lightning_hogwild.core.memory import pinning
from tests import simulated_device
from tests.processes import run_forked
from tests.simulated_streams import Streams
from tests.turns import Turns, Worker, arena_of

pytestmark = pytest.mark.simulated
SCHEDULES = list(itertools.product(["early", "late"], ["early", "late"], ["in place", "buffers"]))
STEPS, ELEMENTS = 4, 3000


def lone_worker(arena, merge="sum", **options):
    pinned = pinning.pin(arena.shared_bytes(), torch.device("sim:0")) is not None
    return Worker(arena, [], merge, device="sim:0", pinned=pinned, **options)


def counts_beside_a_rival(*schedule, ignored=None):
    """Every step adds 1. So does a rival GPU, which fetches a fragment as soon as its lock is free."""
    layout._SMALLEST = 4096
    streams, arena, fetched = Streams(*schedule, ignored=ignored), arena_of(weight=torch.zeros(ELEMENTS)), []
    worker, unlock = lone_worker(arena), arena.locks.unlock

    def unlock_and_fetch(part):
        unlock(part)
        fragment = arena.shared_bytes()[part.start : part.stop].view(torch.float32)
        fetched.append((fragment, fragment + 1))

    def write_back(is_whole):
        while fetched:
            torch.Tensor.copy_(*fetched.pop())

    arena.locks.unlock, worker.merged = unlock_and_fetch, write_back
    for _ in range(STEPS):
        worker.store["weight"].data.add_(1)
        worker.exchange()
    worker.exchange(final=True)
    found = set(arena.shared("weight").tolist()), set(worker.store["weight"].tolist())
    return found == ({2 * STEPS + 1}, {2 * STEPS}), streams.waits


@pytest.mark.parametrize("schedule", [*SCHEDULES, ("late", "late", None)], ids=str)
def test_the_result_is_the_same_however_early_or_late_the_streams_run(schedule):
    ((right, _),) = run_forked(lambda: counts_beside_a_rival(*schedule))
    assert right


@pytest.mark.parametrize("pins", ["in place", "buffers"])
def test_without_any_one_wait_the_result_is_wrong(pins):
    def is_right(wait):
        try:
            return counts_beside_a_rival("late", "late", pins, ignored=wait)[0]
        except NotFiniteError:
            return False

    ((_, waits),) = run_forked(lambda: counts_beside_a_rival("late", "late", pins))
    assert len(waits) == 2
    assert run_forked(*(lambda wait=wait: is_right(wait) for wait in waits)) == [False] * 2


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("trained", [False, True])
def test_a_device_gives_the_result_of_the_cpu(trained, overlap):
    def result(streams, **options):
        def step(worker, local):
            local.add_(0.01 * torch.randn(5, 900).to(local.device))  # Some steps are lengthened, but not in full.

        streams and Streams(*streams)
        torch.manual_seed(0)
        layout._SMALLEST = 4096
        turns = Turns(torch.ones(5, 900), 3, trained=trained, overlap=overlap, **options)
        turns.train(5, step)
        return turns.shared.clone()

    on_cpu, on_device = run_forked(lambda: result(()), lambda: result(("late", "late", "buffers"), device="sim:0"))
    # The device rounds its weights to fp16, and so may see an element as uncontested that the CPU doesn't.
    assert (on_device - on_cpu).abs().quantile(0.999) < 1e-4


@pytest.mark.parametrize("pins", ["in place", "buffers"])
def test_the_training_thread_never_waits_for_the_device(pins):
    def run():
        streams = Streams("late", "late", pins)
        worker, waiters = lone_worker(arena_of(weight=torch.zeros(ELEMENTS)), "auto"), set()
        run_until = type(streams.training).run_until
        type(streams.training).run_until = lambda *args: (
            waiters.add(threading.current_thread().name) or run_until(*args)
        )
        for _ in range(STEPS):
            worker.store["weight"].data.add_(1)
            assert worker.copies.is_ready()  # The device has work queued, so the exchange gets its time.
            worker.exchange()
        return waiters

    assert run_forked(run) == [{"hogwild-exchange_0"}]


def test_a_device_that_has_run_out_of_work_does_not_wait_for_a_slow_exchange():
    def run():
        Streams("early", "late")
        worker, go = lone_worker(arena_of(weight=torch.zeros(ELEMENTS))), threading.Event()
        worker.merged = lambda is_whole: go.wait(30)
        worker.exchange()
        ready = worker.copies.is_ready()
        go.set()
        return ready

    assert run_forked(run) == [False]


@pytest.mark.parametrize("streams", [False, True], ids=["inline", "streams"])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_busy_fragment_keeps_its_change_while_the_others_go_on(streams, overlap):
    def run():
        layout._SMALLEST = 4096
        Streams() if streams else simulated_device.install()
        arena = arena_of(weight=torch.zeros(ELEMENTS))
        worker, shared = lone_worker(arena, "auto", overlap=overlap), arena.shared("weight")
        with arena.locks.holding(shared[:1]):
            for _ in range(STEPS):
                worker.store["weight"].data.add_(1)
                worker.exchange()
            worker.copies.finish()
            assert (shared[0], shared[-1]) == (0, STEPS)
        worker.exchange(final=True)
        return set(shared.tolist() + worker.store["weight"].tolist())

    assert run_forked(run) == [{STEPS}]


@pytest.mark.parametrize("streams", [False, True], ids=["inline", "streams"])
def test_a_device_without_overlap_tries_a_busy_fragment_again(streams):
    """Another device holds a lock for far longer than a CPU does. Giving up at once would skip many exchanges."""

    def run():
        Streams() if streams else simulated_device.install()
        arena = arena_of(weight=torch.zeros(10))
        worker, try_lock, tries = lone_worker(arena, overlap=False), arena.locks.try_lock, itertools.count()
        arena.locks.try_lock = lambda part: next(tries) > 0 and try_lock(part)
        worker.store["weight"].data.add_(1)
        worker.exchange()
        return arena.shared("weight").tolist()

    assert run_forked(run) == [[1] * 10]


@pytest.mark.parametrize("merge", ["auto", "sum"])
def test_a_device_keeps_nan_out_of_the_shared_model_and_says_so_a_step_later(merge):
    def run():
        Streams("late", "late")
        arena = arena_of(good=torch.zeros(10), bad=torch.zeros(10))
        worker = lone_worker(arena, merge)
        worker.store["bad"].data[3:].fill_(torch.nan)
        worker.exchange()
        worker.store["good"].data.fill_(torch.nan)  # As the next step would.
        with pytest.raises(NotFiniteError, match="bad"):
            worker.exchange()
        return arena.shared("bad").tolist()

    assert run_forked(run) == [[0] * 10]


def test_pinning_is_undone_if_the_device_does_not_see_the_same_bytes():
    class OtherPages(Streams):
        def copy(self, target, source, host, non_blocking):
            if not (host is target and any(host.data_ptr() in pinned for pinned in self.pinned)):
                super().copy(target, source, host, non_blocking)

    def run(kind):
        streams, memory = kind(), torch.full((3 * mmap.PAGESIZE,), 7, dtype=torch.uint8)
        worked = pinning.pin(memory, torch.device("sim:0")) is not None
        return worked, len(streams.pinned), memory.unique().tolist()

    assert run_forked(lambda: run(Streams), lambda: run(OtherPages)) == [(True, 1, [7]), (False, 0, [7])]


def test_pinned_buffers_do_not_grow_with_the_model():
    def run():
        layout._SMALLEST = layout._LARGEST = 8192
        streams = Streams(pins="buffers")
        lone_worker(arena_of(weight=torch.zeros(100_000)))
        return sorted(map(len, streams.pinned))

    ((report, *buffers),) = run_forked(run)
    assert report < 1000
    assert buffers == [8192, 8192]


def test_a_fragment_is_fetched_on_one_stream_before_the_last_is_written_back_on_another():
    class Noting(Streams):
        def copy(self, target, source, host, non_blocking):
            super().copy(target, source, host, non_blocking)
            if non_blocking and source.dim() == 2:
                self.current.launch(lambda: done.append("written" if host is target else "fetched"))
                queued.append((self.current, done.count("written")))

    def run():
        layout._SMALLEST = 4096
        Noting("late", "late")
        lone_worker(arena_of(weight=torch.zeros(ELEMENTS)), "auto").exchange(final=True)
        return [(stream is queued[0][0], written) for stream, written in queued[::2]]

    done, queued = [], []
    assert run_forked(run) == [[(True, 0), (False, 0), (True, 1)]]


def test_without_the_wait_between_the_side_streams_their_merges_are_unordered(monkeypatch):
    """They have the same work memory."""

    def merges_in_order():
        layout._SMALLEST = 4096
        streams, ran = Streams("late", "late"), []
        worker = lone_worker(arena_of(weight=torch.zeros(2048)), "auto")
        (copy,) = worker.copies.exchanged
        copy.receive = lambda fragment, _: streams.current.launch(lambda: ran.append(fragment.rows.start))
        queue = worker.copies._transfer._queue

        def run_the_second_first(copy, fragment, last_merged):
            flight = queue(copy, fragment, last_merged)
            last_merged and flight.written_back.make_pass()
            return flight

        worker.copies._transfer._queue = run_the_second_first
        worker.exchange(final=True)
        return ran == sorted(ran)

    assert run_forked(merges_in_order) == [True]
    monkeypatch.setattr(DeviceStreams, "wait_for", lambda *_: None)
    assert run_forked(merges_in_order) == [False]


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.extra] * ("BERT" in name)) for name in MODELS])
def test_what_an_exchange_of_a_real_models_shape_costs(name):
    (costs,) = run_forked(lambda: count_exchange(MODELS[name]), timeout=170)
    assert costs.kernels + costs.transfers <= 200
    assert costs.passes <= 20
    assert 2 <= costs.over_the_bus <= 2.02
    assert costs.reads == 0
    assert costs.largest_on_host < 10
    assert 2 < costs.copies <= 2.25  # Two, and the work memory.
    assert costs.announced_copies == pytest.approx(costs.copies, abs=0.05)


def test_the_kernels_of_an_exchange_do_not_grow_with_the_tensors():
    def kernels(tensors):
        model = nn.ParameterList(torch.ones(6_000_000 // tensors) for _ in range(tensors))
        return count_exchange(lambda: model).kernels

    few, many = run_forked(lambda: kernels(50), lambda: kernels(1000))
    assert few == pytest.approx(many, rel=0.1)
