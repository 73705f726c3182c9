"""What one worker does: it builds the user's job, and trains it as a contender, or for two batches as a probe."""

import importlib
import inspect
import logging
import math
import tempfile
import time
import warnings
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from lightning_hogwild.compare.job import Job, UsageError, build_job
from lightning_hogwild.compare.plan import WARM_UP_BATCHES, Contender, Facts, Plan, Request
from lightning_hogwild.compare.recording import Callback, Record, Recorder
from lightning_hogwild.compare.workers import Link
from lightning_hogwild.monitor.batches import count_samples
from lightning_hogwild.trainer.data.balance import obstacle_to_balance

_LEFT_OUT = {
    *("Checkpoint", "OnExceptionCheckpoint", "SpikeDetection", "ProgressBar", "ModelSummary", "WorkerMonitor"),
    *("EarlyStopping", "Timer", "LearningRateScaler", "LearningRateFinder", "BatchSizeFinder"),
}
"""Callbacks that write or print, and those that would change a run's length or rate."""

_IGNORED_ARGUMENTS = """strategy num_nodes max_steps min_steps min_epochs max_time check_val_every_n_epoch
    overfit_batches fast_dev_run profiler barebones"""


def probe(request: Request, folder: Path, link: Link) -> Facts:
    """It raises for the mistakes that can be found within seconds."""
    _catch_warnings([])
    job, look = build_job(request.target, request.seed), _FirstBatches()
    if request.accelerator == "gpu" and (cards := torch.cuda.device_count()) < (
        1 if request.simulate else request.devices
    ):
        remedy = "`--simulate`" + " and `--accelerator cpu`" * (not cards)
        raise UsageError(
            f"This machine has {cards} GPUs. To see the quality that {request.devices} give, pass {remedy}."
        )
    if not job.pytorch.utilities.model_helpers.is_overridden("validation_step", job.module):
        raise UsageError(f"The module has no `validation_step`. Add one that logs {request.monitor!r}.")
    recorder = Recorder(request.monitor, 0, lambda _: None)
    limits = {"limit_train_batches": 2, "limit_val_batches": 2, "val_check_interval": 1.0}
    limits |= {"max_epochs": request.batches, "max_steps": request.batches}  # A schedule may divide by a share of that.
    if job.arguments.get("num_sanity_val_steps") == 0:  # Perhaps because its validation needs all batches.
        limits["limit_val_batches"] = job.arguments.get("limit_val_batches") or 1.0
    strategy = _strategy(job, request, Contender("One device", 1), {})
    trainer = _fit(job, request, folder, strategy, [recorder, look], limits)
    if not (len(recorder.record.readings) > 1 and look.batch_size):
        raise UsageError("The training or the validation loader is missing or empty. Return both, with data.")
    loader, limit = trainer.train_dataloader, job.arguments.get("limit_train_batches")
    batches = _whole_batches(loader, job.pytorch)
    if limit is not None and (isinstance(limit, Integral) or batches < math.inf):
        batches = min(int(limit), batches) if isinstance(limit, Integral) else int(limit * batches)
    is_sparse = any(getattr(layer, "sparse", False) is True for layer in job.module.modules())
    has_plateau = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
    obstacle = obstacle_to_balance(loader, job.module)
    return Facts(
        batches,
        look.batch_size,
        int(trainer.accumulate_grad_batches),
        is_sparse,
        has_plateau,
        obstacle,
        job.pytorch.__name__,
    )


def train(
    request: Request, facts: Facts, plan: Plan, contender: Contender, folder: Path, extras: list[Any], link: Link
) -> Record:
    """``extras`` are more callbacks."""
    workers, told_at = contender.workers, time.monotonic()

    def tell(batches: int) -> None:
        nonlocal told_at
        if time.monotonic() - told_at > 0.5:
            told_at = time.monotonic()
            link.tell(batches * workers / plan.batches)

    recorder = Recorder(request.monitor, WARM_UP_BATCHES * request.devices // workers, tell)
    _catch_warnings(recorder.record.warnings)
    job = build_job(request.target, request.seed)
    if contender.rule:
        extras = [*extras, _ours(job).LearningRateScaler(**contender.scaler_arguments(facts))]
    limits: dict[str, Any] = {
        "max_epochs": plan.epochs,
        "limit_train_batches": plan.epoch_batches // workers,
        "val_check_interval": plan.batches_between_evaluations // workers,
    }
    if isinstance(evaluated := job.arguments.get("limit_val_batches"), Integral):  # Each worker runs so many.
        limits["limit_val_batches"] = int(evaluated) * request.devices // workers or None
    if job.module.automatic_optimization:  # For schedules that read it. Otherwise a batch may have several steps.
        limits["max_steps"] = plan.batches // workers // facts.accumulation
    arguments = contender.strategy_arguments(facts, on_gpu=request.accelerator == "gpu")
    _fit(job, request, folder, _strategy(job, request, contender, arguments), [*extras, recorder], limits)
    return recorder.record


class _FirstBatches(Callback):
    """Notes the batch size, and stops after two batches."""

    batch_size = 0

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self.batch_size = self.batch_size or getattr(trainer.train_dataloader, "batch_size", 0) or count_samples(batch)
        trainer.should_stop = batch_idx > 0 or trainer.current_epoch > 0


def _whole_batches(loader: Any, pytorch: Any) -> float:
    """Of one epoch. Several workers would divide a short last batch, and pad it."""
    if isinstance(loader, DataLoader) and loader.batch_size and hasattr(loader.sampler, "__len__"):
        return int(len(loader.sampler) // loader.batch_size)  # type: ignore[arg-type]
    try:
        return len(iter(pytorch.utilities.CombinedLoader(loader, "max_size_cycle")))
    except (TypeError, NotImplementedError):
        return math.inf


def _ours(job: Job) -> Any:
    is_old = job.pytorch.__name__ == "pytorch_lightning"
    return importlib.import_module("lightning_hogwild" + ".pytorch_lightning" * is_old)


def _strategy(job: Job, request: Request, contender: Contender, arguments: dict[str, Any]) -> Any:
    cards = [f"cuda:{0 if request.simulate else rank}" for rank in range(contender.workers)]
    devices = [torch.device(card if request.accelerator == "gpu" else "cpu") for card in cards]
    arguments = {**arguments, "parallel_devices": devices}
    if contender.kind == "Hogwild":
        return _ours(job).HogwildStrategy(**arguments, start_method="popen", overlap=request.simulate or None)
    if request.simulate:  # NCCL can't serve several ranks on one card.
        arguments["process_group_backend"] = "gloo"
    if arguments.get("process_group_backend") == "gloo":  # Lightning would give it a `device_id`, which is for NCCL.
        torch.distributed.init_process_group("gloo")
    if contender.kind == "DDP":
        return job.pytorch.strategies.DDPStrategy(**arguments)
    # One device gets the same sampler as the others, and with it their samples, but no wrapper around its module.
    return type("OneDevice", (job.pytorch.strategies.DDPStrategy,), {"configure_ddp": lambda _: None})(**arguments)


def _fit(job: Job, request: Request, folder: Path, strategy: Any, callbacks: list[Any], limits: dict[str, Any]) -> Any:
    """Nothing that Lightning writes goes anywhere but to ``folder``."""
    tempfile.tempdir = str(folder)  # A worker that is killed leaves its loaders' folders behind.
    pytorch, module, own = job.pytorch, job.module, job.arguments
    logger = type(
        "Logger", (pytorch.loggers.logger.DummyLogger,), dict.fromkeys(("save_dir", "log_dir"), str(folder))
    )()
    plugins = [plugin for plugin in _listed(own.get("plugins")) if not _is_one_of(plugin, {"ClusterEnvironment"})]
    environments = importlib.import_module(f"{pytorch.__name__}.plugins.environments")
    configure_callbacks = module.configure_callbacks
    module.configure_callbacks = lambda: _kept(configure_callbacks())
    arguments = {key: value for key, value in own.items() if key not in _IGNORED_ARGUMENTS.split()} | limits
    arguments |= {
        "strategy": strategy,
        "accelerator": "cuda" if request.accelerator == "gpu" else "cpu",
        "devices": "auto",
        "plugins": [*plugins, environments.LightningEnvironment()],
        "callbacks": [*_kept(own.get("callbacks")), *callbacks],
        "num_sanity_val_steps": 0
        if own.get("num_sanity_val_steps") == 0
        else -1,  # It gives the value before training.
        "default_root_dir": folder,
        "logger": logger,
        **dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False),
    }
    trainer = pytorch.Trainer(**arguments)
    trainer.fit(module, **job.data)
    return trainer


def _listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items] * (items is not None)


def _kept(callbacks: Any) -> list[Any]:
    return [callback for callback in _listed(callbacks) if not _is_one_of(callback, _LEFT_OUT)]


def _is_one_of(item: object, names: set[str]) -> bool:
    return any(base.__name__ in names and "lightning" in base.__module__ for base in inspect.getmro(type(item)))


def _catch_warnings(kept: list[str]) -> None:
    """Keeps this package's, and drops the rest and the logs, which every worker of every run would repeat."""

    def keep(message: object, category: object, filename: str, *_: object) -> None:
        if Path(__file__).parents[1] in Path(filename).parents and str(message) not in kept:
            kept.append(str(message))

    warnings.showwarning = keep  # type: ignore[assignment]
    logging.disable(logging.CRITICAL)
