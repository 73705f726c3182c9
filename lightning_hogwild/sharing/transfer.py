"""Copies between a worker's device and the host."""

import torch
from torch import Tensor

from lightning_hogwild.sharing.arena import Form


class Transfer:
    """Blocking copies, which suit any device.

    A subclass may return from :meth:`copy` early. So callers :meth:`wait` before the host reads a buffer that the
    device writes, and before it writes one that the device reads.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def buffer(self, form: Form) -> Tensor:
        """A host buffer, to be kept and reused."""
        return form.empty()

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def wait(self) -> None:
        """Returns when every copy so far has finished."""


class CudaTransfer(Transfer):
    """Queues the copies of all tensors through pinned buffers, and waits once."""

    def buffer(self, form: Form) -> Tensor:
        return form.empty(pinned=True)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)


def transfer_for(device: torch.device) -> Transfer:
    return CudaTransfer(device) if device.type == "cuda" else Transfer(device)
