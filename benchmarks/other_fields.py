"""Two tasks on which the merge rule was not tuned: a diffusion model with Muon, and a recurrent forecaster."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks.workloads import Workload
from examples import datasets

_PIXELS, _WIDTH, _WAVES = 14 * 14, 96, 8
_PAST, _HORIZON = 12, 16


class _Denoiser(nn.Module):
    """A residual MLP that predicts the velocity from noise to image. It has no biases, which Muon can't train."""

    def __init__(self) -> None:
        super().__init__()
        self.enter = nn.Linear(_PIXELS + _WAVES, _WIDTH, bias=False)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(_WIDTH, _WIDTH, bias=False), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH, bias=False))
            for _ in range(2)
        )
        self.leave = nn.Linear(_WIDTH, _PIXELS, bias=False)

    def forward(self, images: Tensor, noise: Tensor, times: Tensor) -> Tensor:
        waves = torch.cos(torch.pi * times * torch.arange(_WAVES, device=times.device))
        hidden = self.enter(torch.cat([noise.lerp(images, times), waves], 1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return nn.functional.mse_loss(self.leave(hidden), images - noise)


def diffusion_workload(fashion_mnist: Path | None) -> Workload:
    """Flow matching on Fashion-MNIST at half its resolution."""
    generator, parts = torch.Generator().manual_seed(0), []
    for part in datasets.load("fashion-mnist", fashion_mnist):
        images = 4 * nn.functional.avg_pool2d(part.tensors[0], 2).flatten(1) - 1
        noise, times = torch.randn(images.shape, generator=generator), torch.rand(len(images), 1, generator=generator)
        parts.append(TensorDataset(images, noise, times))
    return Workload(_Denoiser, *parts, 64, "muon", 0.02)


class _Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(1, 48, batch_first=True), nn.Linear(48, 2)

    def forward(self, past: Tensor, future: Tensor) -> Tensor:
        """The negative log-likelihood of the future under a normal distribution."""
        mean, log_deviation = self.head(self.gru(past.unsqueeze(2))[1][0]).unbind(1)
        return (log_deviation + 0.5 * ((future - mean) / log_deviation.exp()).square()).mean()


def forecasting_workload() -> Workload:
    """One coordinate of Lorenz's chaotic system, measured with noise. Each sample is a trajectory of its own."""
    generator, series = torch.Generator().manual_seed(0), []
    x, y, z = torch.randn(3, 44_000, generator=generator) * 8 + torch.tensor([[0], [0], [25]])
    for step in range(300 + 4 * (_PAST + _HORIZON)):
        x, y, z = x + 0.1 * (y - x), y + 0.01 * (x * (28 - z) - y), z + 0.01 * (x * y - 8 / 3 * z)
        if step >= 300 and step % 4 == 0:
            series.append(x / 8 + 0.05 * torch.randn(x.shape, generator=generator))
    data = TensorDataset(torch.stack(series[:_PAST], 1), series[-1])
    train, test = TensorDataset(*data[:40_000]), TensorDataset(*data[40_000:])
    return Workload(_Forecaster, train, test, 32, "rmsprop", 0.015, gradient_norm=1.0)
