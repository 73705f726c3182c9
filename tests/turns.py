"""Workers that take turns in one process, without a Trainer, so that every run repeats."""

from types import SimpleNamespace

import torch

from lightning_hogwild.core.copies.dense import DenseCopies
from lightning_hogwild.core.copies.inventory import TensorRef
from lightning_hogwild.core.copies.layout import Layout, MergeSettings
from lightning_hogwild.core.memory.arena import Arena, TensorSpec
from lightning_hogwild.core.merge.rule import Steps


class Worker:
    """A local copy of every tensor in the arena. Unless `trained`, it has no optimizer. It is its own `Team`."""

    node = SimpleNamespace(rank=0, size=1)
    health = SimpleNamespace(keep_waiting_for_lock=lambda seconds: True)

    def __init__(self, arena, team, merge="auto", trained=True, overlap=None, device="cpu", pinned=False, workers=2):
        self.store = {name: arena.shared(name).to(device, copy=True).requires_grad_() for name in arena.specs}
        self.taken, self._team, self._workers, self._counted = 0, team, workers, None
        places = [TensorRef(name, self.store, name, is_parameter=True) for name in arena.specs]
        stepping = {id(place.tensor) for place in places if trained}
        layout = Layout(places, stepping, arena, MergeSettings(merge, workers, 1))
        self.copies = DenseCopies(layout, arena.locks, self, overlap, pinned=pinned)
        self.copies.pull()
        team.append(self)

    def merged(self, is_whole):
        pass

    def exchange(self, final=False):
        self.taken += not final
        self.copies.finish()
        counts = self.taken, sum(other.taken for other in self._team if other is not self)
        before = self._counted or (0, counts[1] - (self._workers - 1))
        self._counted = counts
        self.copies.start(Steps(counts[0] - before[0], counts[1] - before[1], final), self.merged)
        if final or not self.copies.overlaps:
            self.copies.finish()


def arena_of(**tensors):
    arena = Arena({name: TensorSpec.of(tensor) for name, tensor in tensors.items()}, 0, lambda item: [item])
    for name, tensor in tensors.items():
        arena.shared(name).copy_(tensor)
    return arena


class Turns:
    """One shared tensor."""

    def __init__(self, start, workers, merge="auto", trained=True, overlap=None, **options):
        self.arena, self.workers = arena_of(weight=start), []
        self.shared = self.arena.shared("weight")
        for _ in range(workers):
            Worker(self.arena, self.workers, merge, trained, overlap, workers=workers, **options)
        self.locals = [worker.store["weight"].data for worker in self.workers]

    def exchange(self, worker, final=False):
        """Waits for a device's helper thread too, which could otherwise find the next worker holding the lock."""
        self.workers[worker].exchange(final)
        if job := self.workers[worker].copies._job:
            job.result()

    @torch.no_grad()
    def train(self, rounds, step):
        for _ in range(rounds):
            for worker, local in enumerate(self.locals):
                step(worker, local)
                self.exchange(worker)
        for worker in range(len(self.locals)):
            self.exchange(worker, final=True)
        return self.shared
