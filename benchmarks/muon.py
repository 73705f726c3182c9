"""Muon (Jordan et al. 2024) in float32. torch's own computes in bfloat16, which is far too slow on most CPUs."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor


class Muon(torch.optim.SGD):
    """For matrices only. It has Nesterov momentum, and no weight decay."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, lr, momentum=0.95)

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        loss = closure() if closure else None
        for group in self.param_groups:
            for matrix in group["params"]:
                average = self.state[matrix].setdefault("momentum_buffer", torch.zeros_like(matrix))
                update = matrix.grad.lerp(average.lerp_(matrix.grad, 1 - group["momentum"]), group["momentum"])
                scale = max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
                matrix.data.sub_(_orthogonalize(update), alpha=group["lr"] * scale)
        return loss


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz iterations, which bring all singular values near 1."""
    matrix = matrix / matrix.norm().clamp_min(1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix
