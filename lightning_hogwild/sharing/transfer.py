"""Copies between a worker's device and the host."""

import torch
from torch import Tensor

from lightning_hogwild.sharing.arena import Form


class Transfer:
    """Blocking copies, which suit any device.

    A subclass may run its copies later, in order, beside the device's own work. So callers say what depends on what:
    :meth:`after_compute` before a copy that touches what the device has just used, :meth:`before_compute` before the
    device uses what a copy has touched, and :meth:`wait` before the host does.
    """

    overlaps = False
    """Whether copies run while the device computes."""

    def buffer(self, form: Form) -> Tensor:
        """A host buffer, to be kept and reused."""
        return form.empty()

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def after_compute(self) -> None:
        """Later copies start only when the device's work so far is done."""

    def before_compute(self) -> None:
        """The device's later work starts only when the copies so far are done."""

    def wait(self) -> None:
        """Returns when every copy so far has finished."""


class CudaTransfer(Transfer):
    """Queues copies on a side stream, through pinned buffers."""

    overlaps = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def buffer(self, form: Form) -> Tensor:
        return form.empty(pinned=True)

    def copy(self, target: Tensor, source: Tensor) -> None:
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)

    def after_compute(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def before_compute(self) -> None:
        torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def wait(self) -> None:
        self._stream.synchronize()


def transfer_for(device: torch.device) -> Transfer:
    return CudaTransfer(device) if device.type == "cuda" else Transfer()
