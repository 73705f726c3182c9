"""Saves what was trained so far, when a run fails."""

import logging
import os
import threading
from contextlib import ExitStack
from itertools import count
from typing import Any

import torch
from fsspec.core import url_to_fs  # type: ignore[import-untyped]
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_hogwild.core import Session, Team
from lightning_hogwild.launch.patching import replaced
from lightning_hogwild.trainer.private.savers import RESCUE
from lightning_hogwild.trainer.saving import left_out
from lightning_hogwild.trainer.saving.checkpoints import Checkpoints
from lightning_hogwild.trainer.saving.files import write_and_rename
from lightning_hogwild.trainer.saving.format import add_progress

log = logging.getLogger(__name__)

_PATIENCE_WITH_HOOKS = 60.0  # Seconds, after which a worker that only helps exits, and so frees the others.


def rescue(trainer: Any, session: Session, team: Team, checkpoints: Checkpoints, *, is_whole: bool) -> None:
    """Every worker that can still run calls it. The lowest rank that is alive writes the file.

    ``is_whole``: this worker has run all hooks of every step up to its position, and none of a later one.
    """
    folder = getattr(trainer.checkpoint_callback, "dirpath", None)
    if trainer.state.fn != "fit" or trainer.fast_dev_run or (folder is None and not checkpoints.has_requests):
        return

    def need_not_wait() -> bool:
        """The writer waits for updates that may still come. The others leave, which frees a worker in a collective."""
        awaits_updates = team.health.first_alive() == team.rank and session.training
        return not awaits_updates and bool(team.roll_calls.stuck_in_collective() or team.control.gone())

    together = team.health.wait_for_stops(need_not_wait)
    is_writer = team.health.first_alive() == team.rank
    if not (together or is_writer) or not (session.has_trained or checkpoints.has_requests):
        return
    try:
        _Rescue(trainer, session, team, checkpoints, is_whole).run(folder, together=together, is_writer=is_writer)
    except Exception as error:
        if is_writer:
            log.error(f"Hogwild could not save a rescue checkpoint, so nothing was saved: {error!r}")


class _Rescue:
    def __init__(self, trainer: Any, session: Session, team: Team, checkpoints: Checkpoints, is_whole: bool) -> None:
        self._own, self._is_whole, self._note = session.own_state, is_whole, ""
        self._had_edits = self._has_gone_back = False
        self._trainer, self._session, self._team, self._checkpoints = trainer, session, team, checkpoints
        self._has_device = _is_usable(trainer.strategy.root_device)

    def run(self, folder: str | None, *, together: bool, is_writer: bool) -> None:
        trainer, session, checkpoints = self._trainer, self._session, self._checkpoints
        if not self._own.is_finite():
            raise FloatingPointError("The shared model holds NaN or infinity")
        self._had_edits = session.training and self._own.has_edits(may_read=self._has_device)
        if self._has_device:
            if session.training:
                session.pull()
            elif checkpoints.before_validation and checkpoints.is_validating:
                checkpoints.before_validation.restore()
            _clean_optimizer_state(trainer)
        checkpoint, name, lost = self._dump_together(is_writer) if together else None, RESCUE, self._losses()
        if not is_writer:
            return
        if checkpoint is None:
            if checkpoints.progress is None:
                self._prepare(together=False)
            try:
                checkpoint = self._dump()
            except Exception as error:
                checkpoint, name = self._dump_without_hooks(), "incomplete"
                lost += f" It lacks what `on_save_checkpoint` adds, which raised {error!r}, so 'last' won't find it."
        if checkpoints.progress:
            add_progress(checkpoint, checkpoints.progress)

        def save(filepath: str, *_: Any, **__: Any) -> None:
            write_and_rename(trainer.strategy.checkpoint_io, checkpoint, filepath)

        if folder is not None:
            path = _free_path(os.path.join(folder, f"{name}-epoch={trainer.current_epoch}-step={trainer.global_step}"))
            save(path)
            log.error(f"Hogwild saved what was trained so far.{lost}{self._note} Resume with `ckpt_path={path!r}`.")
        if name == RESCUE:
            checkpoints.save_requested(save)

    def _prepare(self, *, together: bool) -> None:
        checkpoints = self._checkpoints
        checkpoints.prepare(together=together)
        if not (self._session.training and checkpoints.progress):
            return
        is_spoilt = self._is_spoilt()
        # No edit would follow the updates of a worker that is behind, and has to catch up after the resume.
        is_apart = self._had_edits and not checkpoints.progress.is_level
        fallback = checkpoints.fallback if is_spoilt or is_apart or checkpoints.progress.repeated else None
        if fallback and self._own.can_restore(fallback.snapshot, may_read=self._has_device):
            checkpoints.go_back(has_device=self._has_device)
            self._has_gone_back = True
            self._note = " The file goes back to the last step at which all workers held the same module."
        elif is_spoilt:
            self._note = " The failure cut a batch short, and the file holds what that had changed in the module."

    def _is_spoilt(self) -> bool:
        """Whether the module may lack a change that the user's code makes in a step, or hold half of one."""
        fallback = self._checkpoints.fallback
        if not self._has_device:
            return self._had_edits
        if self._is_whole and not self._own.is_interrupted:
            return False
        return self._had_edits or bool(fallback and fallback.snapshot.buffers_have_changed())

    def _losses(self) -> str:
        team, lost = self._team, ""
        if not self._has_device:
            device = self._trainer.strategy.root_device
            lost += f" {device} no longer answers, so the file lacks what lay there, such as the optimizers' state"
            lost += " and frozen weights."
        for rank in team.control.dead():
            lost += f" Only what rank {rank} had not yet exchanged is lost, and a resumed run trains that again."
        if team.node.count > 1:
            lost += " The other machines' last few updates may be missing."
        return lost

    def _dump_together(self, is_writer: bool) -> dict[str, Any] | None:
        """All workers run the hooks, which may then communicate. Returns None if that fails."""
        team, timer = self._team, threading.Timer(_PATIENCE_WITH_HOOKS, os._exit, [1])
        if not is_writer:
            timer.start()
        try:
            if not all(team.gather(self._has_device)):
                return None
            self._prepare(together=True)
            checkpoint = self._dump()
            team.gather(None)  # Nobody leaves while another still receives.
        except Exception:
            return None
        finally:
            timer.cancel()
            self._checkpoints.together = False
        return checkpoint

    def _dump_without_hooks(self) -> dict[str, Any]:
        with ExitStack() as stack:
            for owner in (self._trainer.lightning_module, *self._trainer.callbacks):
                stack.enter_context(replaced(owner, "on_save_checkpoint", lambda *_: None))
            return self._dump()

    def _dump(self) -> dict[str, Any]:
        if self._has_device:
            return _checkpoint_of(self._trainer)
        checkpoints = self._checkpoints
        snapshot = checkpoints.fallback.snapshot if checkpoints.fallback else checkpoints.before_validation
        kept, shared = snapshot.by_id() if snapshot else {}, self._own.shared_values()
        weights = shared | kept if self._has_gone_back else kept | shared
        return _checkpoint_from_host(self._trainer, weights, self._own.digests())


def _free_path(stem: str) -> str:
    files, _ = url_to_fs(stem)
    names = (f"{stem}-v{version}.ckpt" if version else f"{stem}.ckpt" for version in count())
    return next(name for name in names if not files.exists(name))


def _checkpoint_of(trainer: Any) -> dict[str, Any]:
    """What ``trainer.save_checkpoint`` would write."""
    checkpoints: list[dict[str, Any]] = []
    with replaced(trainer.strategy, "save_checkpoint", lambda checkpoint, *_, **__: checkpoints.append(checkpoint)):
        trainer.save_checkpoint("", weights_only=False)
    return checkpoints[0]


def _is_usable(device: torch.device) -> bool:
    """After an error in a CUDA kernel, the device can't be read for the rest of the process's life."""
    try:
        torch.ones(1, device=device).cpu()
    except RuntimeError as error:
        return isinstance(error, torch.OutOfMemoryError)
    return True


def _clean_optimizer_state(trainer: Any) -> None:
    """The update that failed may have left NaN here, though not in the weights."""

    def clean(value: Tensor) -> None:
        if not value.is_sparse and not value.isfinite().all():
            value.nan_to_num_(0, 0, 0)

    for optimizer in trainer.optimizers:
        apply_to_collection(list(optimizer.state.values()), Tensor, clean, allow_frozen=True)


def _checkpoint_from_host(trainer: Any, shared: dict[int, Tensor], digests: dict[int, int]) -> dict[str, Any]:
    """Takes the weights from the shared model, and leaves out every other part that has a tensor on the device."""
    strategy, own = trainer.strategy, trainer.lightning_module.state_dict(keep_vars=True)
    weights = _readable({name: shared.get(id(value), value) for name, value in own.items()})

    def optimizer_state(optimizer: Any) -> dict[str, Any]:
        groups = optimizer.state_dict()["param_groups"]
        return {"state": {}, "param_groups": list(map(_readable, groups))}

    with (
        replaced(strategy, "lightning_module_state_dict", lambda: weights),
        replaced(strategy, "optimizer_state", optimizer_state),
        replaced(trainer.precision_plugin, "state_dict", dict),  # A gradient scaler reads its scale from the device.
    ):
        checkpoint = _checkpoint_of(trainer)
    checkpoint["callbacks"] = _readable(checkpoint["callbacks"])
    checkpoint["lr_schedulers"] = list(map(_readable, checkpoint["lr_schedulers"]))
    if "state_dict" not in (kept := _readable(checkpoint)):  # WeightAveraging has put its average there.
        kept["state_dict"] = kept.pop("current_model_state", weights)
    left_out.note(kept, own, digests)
    return kept


def _readable(entries: dict[str, Any]) -> dict[str, Any]:
    def is_readable(value: object) -> bool:
        on_host: list[bool] = []
        apply_to_collection(value, Tensor, lambda tensor: on_host.append(tensor.is_cpu), allow_frozen=True)
        return all(on_host)

    return {key: value for key, value in entries.items() if is_readable(value)}
