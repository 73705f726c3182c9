"""The private names that this package needs, and the check that the installed Lightning has them."""

from importlib.metadata import version
from operator import attrgetter
from typing import Any

_OF_TRAINER = {
    "strategy": "_launcher _layer_sync _process_group_backend _timeout",
    "fit_loop": "_can_stop_early _combined_loader max_batches on_advance_end on_advance_start on_run_start setup_data",
    "fit_loop.epoch_loop": (
        "_accumulated_batches_reached _batches_that_stepped _on_after_fetch _results _should_accumulate "
        "_should_check_val_epoch _should_check_val_fx advance done "
        "automatic_optimization.optim_progress.optimizer.step.increment_by "
        "batch_progress.increment_by manual_optimization.optim_step_progress on_advance_end on_run_start restarting "
        "scheduler_progress update_lr_schedulers"
    ),
    "fit_loop.epoch_loop.val_loop": (
        "_evaluation_step _has_run _max_batches _results.dataloader_idx _store_dataloader_outputs on_run_end "
        "on_run_start setup_data"
    ),
    "_logger_connector": "_callback_metrics on_epoch_end",
    "_signal_connector": "_sigterm_notifier_fn received_sigterm",
}
_OF_CHECKPOINT_CALLBACK = "_last_checkpoint_saved _last_global_step_saved _last_time_checked"


def require_private_names(trainer: Any) -> None:
    paths = [f"{owner}.{name}" for owner, names in _OF_TRAINER.items() for name in names.split()]
    if hasattr(trainer.checkpoint_callback, "best_k_models"):
        paths += [f"checkpoint_callback.{name}" for name in _OF_CHECKPOINT_CALLBACK.split()]
    for path in paths:
        try:
            attrgetter(path)(trainer)
        except AttributeError:
            package = "lightning" if type(trainer.fit_loop).__module__.startswith("lightning.") else "pytorch-lightning"
            raise RuntimeError(
                f"lightning_hogwild needs `trainer.{path}`, which {package} {version(package)} lacks. "
                f"Upgrade lightning_hogwild, or install a tested release: pip install '{package}>=2.5,<2.7'."
            ) from None
