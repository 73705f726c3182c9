"""A frozen base with adapters, and a table in host memory. Each public function runs in every worker of a group."""

from collections.abc import Callable, Iterator
from functools import partial

import lightning as L
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.gpu.machine import Machine, Row
from lightning_hogwild import HogwildStrategy, tables
from lightning_hogwild.compare.workers import Link
from lightning_hogwild.core import Options, Session

_BATCHES = 24
_MOST_MEMORY, _SHARE_OF_TABLE = 1.05, 1 / 20


class _Counting(L.LightningModule):
    """Every batch adds 1 to its own row of the table. In its third step, every worker adds 1 to the frozen base."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(_BATCHES, 1, sparse=True, _weight=torch.zeros(_BATCHES, 1))
        self.dense, self.base = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(300, 100), requires_grad=False)

    def training_step(self, batch: Tensor) -> Tensor:
        self.base.data += self.global_step == 2
        return (-self.table(batch)).sum() - self.dense.sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1)


def check(machine: Machine, link: Link) -> list[Row]:
    """Two workers on one card, with a gradient scaler."""
    module = _Counting()
    strategy = HogwildStrategy(host_tables=True, workers_per_device=2, overlap=None if machine.has_gpu else True)
    machine.trainer("16-mixed", strategy=strategy, max_epochs=1).fit(module, DataLoader(range(_BATCHES)))
    rows, base = int((module.table.weight == 1).sum()), module.base
    return [
        Row("Host table, 16-mixed", f"{rows} of {_BATCHES} rows", rows == _BATCHES),
        Row("A change to a frozen base", f"counted {base.min():g} to {base.max():g} times", bool((base == 1).all())),
    ]


def time_both(machine: Machine, link: Link) -> list[Row]:
    """One worker has a shared model of its own."""
    dist.init_process_group("gloo")
    return [*_adapters(machine), *_host_table(machine)]


class _Adapted(nn.Linear):
    def __init__(self, width: int) -> None:
        super().__init__(width, width, bias=False, dtype=torch.bfloat16)
        self.requires_grad_(False)
        rank = max(width // 800, 1)  # 0.25% of the base.
        self.adapter = nn.Sequential(nn.Linear(width, rank, False), nn.Linear(rank, width, False)).bfloat16()

    def forward(self, features: Tensor) -> Tensor:
        return (super().forward(features) + self.adapter(features)).tanh()


def _adapters(machine: Machine) -> Iterator[Row]:
    width, depth, tokens = (128, 2, 4) if machine.toy else (4000, 32, 1024)
    with machine.first_device:
        model, features = nn.Sequential(*(_Adapted(width) for _ in range(depth))), torch.randn(tokens, width).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    step = partial(_step, lambda: model(features), optimizer)
    plain_peak, plain = machine.peak_memory(step), 1000 * machine.seconds(step, 10)
    peak, ours, meeting = _in_session(machine, model, optimizer, step, Options(sync_every=1))
    name = f"Adapters on a frozen base of {2 * depth * width**2 / 1e9:.2f} GB"
    yield Row(name, f"a step takes {ours:.1f} ms, and {plain:.1f} ms alone; an epoch's end {meeting:.0f} ms")
    if machine.has_gpu and not machine.toy:
        result = f"{peak / plain_peak:.3f} times one device's"
        yield Row("Adapters, peak device memory", result, peak <= _MOST_MEMORY * plain_peak)


def _host_table(machine: Machine) -> Iterator[Row]:
    device, most = machine.first_device, 10_000 if machine.toy else 8_000_000
    for rows in (most // 10, most):
        machine.free_memory()
        model = nn.Sequential(nn.EmbeddingBag(rows, 64, sparse=True, device="meta"), nn.Linear(64, 1))
        with tables.moving_to_device(model, device, host_tables=True):
            model.to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        step = partial(_step, partial(_look_up, model, rows), optimizer)
        peak, ours, meeting = _in_session(machine, model, optimizer, step, Options(sync_every=1, host_tables=True))
        size = model[0].weight.nbytes
        result = f"a step of 8,192 rows takes {ours:.1f} ms; an epoch's end {meeting:.0f} ms"
        yield Row(f"A host table of {size / 1e9:.2f} GB", result)
    if machine.has_gpu and not machine.toy:
        yield Row("Host table, peak device memory", f"{peak / size:.3f} of the table", peak < _SHARE_OF_TABLE * size)


def _look_up(model: nn.Module, rows: int) -> Tensor:
    return model(torch.randint(rows, (1024, 8)))


def _step(forward: Callable[[], Tensor], optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    forward().square().mean().backward()
    optimizer.step()


def _in_session(
    machine: Machine, model: nn.Module, optimizer: torch.optim.Optimizer, step: Callable[[], None], options: Options
) -> tuple[int, float, float]:
    """The device's peak memory, and the milliseconds of a step and of a meeting point."""

    def exchanging_step() -> None:
        step()
        session.step()

    def meet() -> None:
        with session.meeting():
            pass

    with Session(options, machine.first_device) as session:
        session.share(model)
        session.start([optimizer])
        peak = max(machine.peak_memory(exchanging_step), machine.peak_memory(meet))
        return peak, 1000 * machine.seconds(exchanging_step, 10), 1000 * machine.seconds(meet, 2)
