"""Every private name of Lightning that this package uses or overrides, and the check that they are all there.

An override of a method that Lightning has renamed would never run, and nothing would say so. Members of a private class
count as private. ``tests/trainer/test_private_names.py`` derives this list from the code, and compares the two.
"""

import logging
import sys
from collections.abc import Iterator
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
from lightning_utilities.core import rank_zero

from lightning_hogwild.launch.settings import TESTED

NAMES = {
    "trainer": "_results _val_check_time_interval",
    "trainer.strategy": "_layer_sync",
    "trainer.fit_loop": """_can_stop_early _combined_loader _combined_loader_states_to_load _restarting epoch_loop
        max_batches on_advance_end on_advance_start on_run_start run setup_data""",
    "trainer.fit_loop.epoch_progress": "current.completed total",
    "trainer.fit_loop.epoch_loop": """_batches_that_stepped _broadcast_sigterm_tensor _build_kwargs _on_after_fetch
        _results _should_check_val_epoch _should_check_val_fx advance manual_optimization.optim_step_progress
        on_advance_end on_run_start reset restarting scheduler_progress update_lr_schedulers""",
    "trainer.fit_loop.epoch_loop.batch_progress": "current.ready increment_processed is_last_batch total",
    "trainer.fit_loop.epoch_loop.automatic_optimization": """output_result_cls.from_training_step_output
        optim_progress.optimizer.step optim_progress.optimizer.zero_grad""",
    "trainer.fit_loop.epoch_loop.val_loop": """_combined_loader _evaluation_step _has_run _logged_outputs _max_batches
        _on_evaluation_end _store_dataloader_outputs max_batches on_run_end on_run_start setup_data""",
    "trainer.fit_loop.epoch_loop.val_loop._results": "_forked_name dataloader_idx valid_items",
    "trainer._data_connector": "_prepare_dataloader _resolve_sampler",
    "trainer._logger_connector": "_callback_metrics on_epoch_end",
    "trainer._signal_connector": "_sigterm_notifier_fn _slurm_sigusr_handler_fn received_sigterm",
    "pytorch.loops._FitLoop": "done",
    "pytorch.loops._TrainingEpochLoop": "done",
    "pytorch.strategies.DDPStrategy": "_configure_launcher",
    "pytorch.strategies.ddp": "_sync_module_states",
    "pytorch.trainer.call": "_call_callback_hooks _call_lightning_module_hook _call_strategy_hook",
    "pytorch.trainer.connectors.data_connector": "_InfiniteBarrier",
    "pytorch.tuner.lr_finder": "_LRCallback",
    "pytorch.utilities.exceptions": "_TunerExitException",
    "loaders": "_mode",
    "module": "_current_fx_name",
    "fetcher": "batches done fetched iterator length",
    "logged": "_computed _forward_cache cumulated_batch_size has_reset is_tensor value",
    "logged.meta": "metric_attribute on_epoch",
    "logged.meta.sync": "fn group op rank_zero_only should",
    "ModelCheckpoint": """_every_n_train_steps _find_last_checkpoints _last_global_step_saved _last_time_checked
        _monitor_candidates _save_last_checkpoint _save_topk_checkpoint _train_time_interval""",
    "WeightAveraging": "_average_model",
    "observer": "_child_processes",
}
"""By the path of their owner, from one of the objects of :func:`examples`."""

_SINCE_2_6 = ("_broadcast_sigterm_tensor", "_val_check_time_interval", "_average_model")


def namespace_of(trainer: Any) -> tuple[Any, str]:
    """The Trainer's tree of classes, ``lightning.pytorch`` or ``pytorch_lightning``, and its version."""
    name = type(trainer.predict_loop).__module__.partition(".loops.")[0]
    return sys.modules[name], sys.modules[name.partition(".")[0]].__version__


def keep_first_logger() -> None:
    """The namespace imported last takes over the messages of both, and the user's log level would stop working."""
    first = next(name for name in sys.modules if name in ("lightning.pytorch", "pytorch_lightning"))
    rank_zero.log = logging.getLogger(f"{first}.utilities.rank_zero")


def require_private_names(trainer: Any) -> None:
    pytorch, version = namespace_of(trainer)
    package, where = pytorch.__name__.partition(".")[0].replace("_", "-"), "a private class"
    try:
        roots = examples(trainer, pytorch)
        for where in paths(version):
            attrgetter(where)(roots)
    except (AttributeError, ImportError, TypeError) as error:
        raise RuntimeError(
            f"lightning_hogwild needs {where}, which {package} {version} lacks or has changed ({error}). It is tested "
            f"with {' and '.join(TESTED)}. Upgrade lightning_hogwild, or run: pip install '{package}=={TESTED[-1]}.*'"
        ) from None


def paths(version: str) -> Iterator[str]:
    for owner, names in NAMES.items():
        yield from (f"{owner}.{n}" for n in names.split() if n not in _SINCE_2_6 or not version.startswith("2.5."))


def examples(trainer: Any, pytorch: Any) -> SimpleNamespace:
    """An object of each kind whose names we use. Most of those exist only on instances."""
    results = type(trainer.fit_loop.epoch_loop._results)(training=True)
    results.log("training_step", "loss", torch.zeros(()), on_step=False, batch_size=1)
    launcher = pytorch.strategies.launchers.subprocess_script._launch_process_observer.__globals__
    return SimpleNamespace(
        trainer=trainer,
        pytorch=pytorch,
        loaders=pytorch.utilities.CombinedLoader([]),
        module=pytorch.LightningModule(),
        fetcher=pytorch.loops.fetchers._PrefetchDataFetcher(),
        logged=next(iter(results.values())),
        ModelCheckpoint=pytorch.callbacks.ModelCheckpoint(),
        WeightAveraging=getattr(pytorch.callbacks, "WeightAveraging", object)(),
        observer=launcher["_ChildProcessObserver"](main_pid=0, child_processes=[]),
    )
