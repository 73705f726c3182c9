"""What the checks and the timings have in common."""

import gc
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision


class Row(NamedTuple):
    what: str
    result: str
    right: bool | None = None
    """None for a figure that is neither right nor wrong."""

    @property
    def verdict(self) -> str:
        return {None: "", True: "ok", False: "WRONG"}[self.right]


class Machine(NamedTuple):
    has_gpu: bool
    cards: int
    toy: bool

    @property
    def first_device(self) -> torch.device:
        return torch.device("cuda:0" if self.has_gpu else "cpu")

    def synchronize(self) -> None:
        if self.has_gpu:
            torch.cuda.synchronize()

    def seconds(self, work: Callable[[], object], times: int) -> float:
        self.synchronize()
        start = time.perf_counter()
        for _ in range(times):
            work()
        self.synchronize()
        return (time.perf_counter() - start) / times

    def peak_memory(self, work: Callable[[], object]) -> int:
        if self.has_gpu:
            torch.cuda.reset_peak_memory_stats()
        self.seconds(work, 3)
        return torch.cuda.max_memory_allocated() if self.has_gpu else 0

    def free_memory(self) -> None:
        gc.collect()
        if self.has_gpu:
            torch.cuda.empty_cache()

    def trainer(self, precision: str = "32-true", **settings: Any) -> L.Trainer:
        """A quiet Trainer on one device, unless told otherwise."""
        warnings.filterwarnings("ignore", message="Checkpoint directory|`broadcast_buffers` is deprecated")
        defaults: dict[str, Any] = {"accelerator": "cuda" if self.has_gpu else "cpu", "devices": 1}
        defaults |= {"logger": False, "enable_checkpointing": False, "num_sanity_val_steps": 0}
        defaults |= {"enable_progress_bar": False, "enable_model_summary": False}
        if precision == "16-mixed" and not self.has_gpu:  # Lightning would take bfloat16 instead.
            defaults["plugins"] = [MixedPrecision(precision, "cpu", torch.amp.GradScaler("cpu"))]
        else:
            defaults["precision"] = precision
        return L.Trainer(**defaults | settings)
