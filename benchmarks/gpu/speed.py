"""Timings in mixed precision. Each public function but the last runs in every worker of a group."""

import time
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.utils.data import DataLoader

from benchmarks.gpu.machine import Machine, Row
from benchmarks.gpu.models import MODELS, Timed
from lightning_hogwild import HogwildStrategy
from lightning_hogwild.compare.workers import Link
from lightning_hogwild.core import Options, Session

_WARM_UP = 5
_DDP = {"gradient_as_bucket_view": True, "static_graph": True, "broadcast_buffers": False}
_DDP_SETTINGS = {
    "25 MB buckets": {},
    "100 MB buckets": {"bucket_cap_mb": 100},
    "fp16 compression": {"ddp_comm_hook": fp16_compress_hook},
}

Speeds = Mapping[str, Mapping[str, float]]
"""One worker's samples a second, by model and setting."""


def on_one_card(machine: Machine, link: Link) -> list[Row]:
    """One worker exchanges with a shared model of its own, which costs it what it would among others."""
    dist.init_process_group("gloo")
    rows = [_bus(machine)]
    for name, build in MODELS.items():
        rows += _steps(machine, name, build(machine).to(machine.first_device))
        machine.free_memory()
    return rows


def with_hogwild(machine: Machine, link: Link) -> Speeds:
    """Exactly one of the timed steps is synchronous, which is their share in a long epoch."""
    overlap, steps = None if machine.has_gpu else True, int(Options().sync_interval(1))
    return {name: {"default": _fit(machine, name, HogwildStrategy(overlap=overlap), steps)} for name in MODELS}


def with_ddp(machine: Machine, link: Link) -> Speeds:
    return {
        name: {setting: _fit(machine, name, DDPStrategy(**_DDP, **more)) for setting, more in _DDP_SETTINGS.items()}
        for name in MODELS
    }


def compare(model: str, ours: Sequence[Speeds], ddp: Sequence[Speeds] | None) -> Row:
    """All workers have equally many batches, so the slowest sets the speed."""

    def total(workers: Sequence[Speeds], setting: str) -> float:
        return len(workers) * min(speeds[model][setting] for speeds in workers)

    speed = total(ours, "default")
    result = f"Hogwild {speed:,.0f}"
    if ddp:
        best, setting = max((total(ddp, setting), setting) for setting in _DDP_SETTINGS)
        result += f", {speed / best:.2f} times DDP's best: {best:,.0f} with {setting}"
    return Row(f"{model}, samples a second on {len(ours)} cards", result)


def _bus(machine: Machine) -> Row:
    host = torch.zeros(1 << (20 if machine.toy else 28), dtype=torch.uint8, pin_memory=machine.has_gpu)
    device = host.to(machine.first_device, copy=True)
    there = machine.seconds(lambda: device.copy_(host, non_blocking=True), 5)
    back = machine.seconds(lambda: host.copy_(device, non_blocking=True), 5)
    return Row("Bus", f"{len(host) / there / 1e9:.1f} GB/s to the card, {len(host) / back / 1e9:.1f} GB/s back")


def _precision(machine: Machine) -> str:
    """Cards before Ampere only emulate bfloat16."""
    old = machine.has_gpu and any(torch.cuda.get_device_capability(n) < (8, 0) for n in range(machine.cards))
    return "16-mixed" if old else "bf16-mixed"


def _steps(machine: Machine, name: str, module: Timed) -> Iterator[Row]:
    device, optimizer = machine.first_device, module.configure_optimizers()
    dtype = torch.float16 if _precision(machine) == "16-mixed" else torch.bfloat16
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    floats = sum(parameter.numel() for parameter in module.parameters())

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype):
            loss = module.training_step()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    machine.seconds(step, _WARM_UP)
    slow = machine.seconds(step, 1) > 0.4
    turns, steps = (1, 2) if machine.toy else (1, 5) if slow else (3, 10)
    plain_peak = machine.peak_memory(step)
    for overlap in (True, False):
        session = Session(Options(sync_every=1, local_copy=True, overlap=overlap), device)
        session.share(module)
        session.start([optimizer])

        def exchanging_step(session: Session = session) -> None:
            step()
            session.step()

        peak, times = machine.peak_memory(exchanging_step), []
        for _ in range(turns):  # The two take turns, since a card slows down as it heats up.
            with session.meeting():
                alone = machine.seconds(step, steps)
            times.append((alone, machine.seconds(exchanging_step, steps)))
        plain, exchanging = (1000 * median(column) for column in zip(*times, strict=True))
        result = f"{exchanging:.1f} ms, {exchanging / plain - 1:+.1%} on {plain:.1f} ms without the exchange"
        if overlap:
            model = f"{floats / 1e6:.1f} M parameters, batch {module.batch_size}, {_precision(machine)}"
            yield Row(name, model + (", pinned in place" if session.model.trained._unpin else ", not pinned in place"))
        yield Row(f"{name}, an asynchronous step with overlap={overlap}", result)
        if overlap and machine.has_gpu:
            more = f"{(peak - plain_peak) / (4 * floats):.2f} copies of the parameters more than without"
            yield Row(f"{name}, peak device memory", f"{peak / 1e9:.2f} GB, {more}")
        session.finish()
        session.close()


class _Clock(L.Callback):
    """Runs from the end of the warm-up, on all workers at once, to the end of this worker's last batch but one.

    The last is always synchronous, which in so short an epoch would count for too much.
    """

    def __init__(self, machine: Machine) -> None:
        self._machine, self.start, self.end = machine, 0.0, 0.0

    def on_train_batch_start(self, trainer: L.Trainer, module: L.LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx == _WARM_UP:
            self._machine.synchronize()
            dist.barrier()
            self.start = time.perf_counter()

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        if trainer.global_step == trainer.num_training_batches - 1:
            self._machine.synchronize()
            self.end = time.perf_counter()


def _fit(machine: Machine, name: str, strategy: Any, steps: int = 20) -> float:
    machine.free_memory()
    module, clock, steps = MODELS[name](machine), _Clock(machine), 2 if machine.toy else steps
    settings = {"strategy": strategy, "devices": machine.cards, "max_epochs": 1, "callbacks": [clock]}
    # Without shuffling, the workers' lead would be tightened as the epoch's end nears.
    loader = DataLoader(range(machine.cards * (_WARM_UP + steps + 1)), shuffle=True)
    machine.trainer(_precision(machine), **settings).fit(module, loader)
    return steps * module.batch_size / (clock.end - clock.start)
