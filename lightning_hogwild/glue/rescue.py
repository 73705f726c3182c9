"""Saves what was trained so far, when a run fails."""

import logging
import os
import time
from itertools import count
from typing import Any

from fsspec.core import url_to_fs  # type: ignore[import-untyped]
from torch import Tensor

from lightning_hogwild.sharing.model import SharedModel
from lightning_hogwild.sharing.team import Team

log = logging.getLogger(__name__)

_WAIT_FOR_OTHERS = 3.0


def rescue(trainer: Any, team: Team, model: SharedModel, *, apart: bool) -> None:
    """Called on rank 0. The file appears under its name only when it is whole, and replaces no other."""
    folder = getattr(trainer.checkpoint_callback, "dirpath", None)
    if folder is None or trainer.fast_dev_run or not model.has_trained:
        return
    if apart:
        deadline = time.monotonic() + _WAIT_FOR_OTHERS
        while team.control.others_present() and time.monotonic() < deadline:
            time.sleep(0.02)
        model.pull()
    if model.is_spoilt():
        log.error("Hogwild saved no rescue checkpoint, because the shared model holds NaN.")
        return
    for optimizer in trainer.optimizers:  # The update that failed may have left NaN here, though not in the weights.
        for value in (value for state in optimizer.state.values() for value in state.values()):
            if isinstance(value, Tensor) and not value.is_sparse and not value.isfinite().all():
                value.nan_to_num_(0, 0, 0)
    files, _ = url_to_fs(str(folder))
    stem = os.path.join(folder, f"rescue-epoch={trainer.current_epoch}-step={trainer.global_step}")
    names = (f"{stem}-v{version}.ckpt" if version else f"{stem}.ckpt" for version in count())
    path = next(name for name in names if not files.exists(name))
    trainer.save_checkpoint(f"{path}.part", weights_only=False)
    trainer.strategy.checkpoint_io.teardown()  # Waits for a plugin that writes in the background.
    files.mv(f"{path}.part", path)
    log.error(f"Hogwild saved what was trained so far. Resume with `ckpt_path={path!r}`.")
