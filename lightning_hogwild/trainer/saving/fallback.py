"""What a rescue goes back to when a failure has left the module in a state that no step would end in."""

import copy
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_hogwild.core import Session, Snapshot
from lightning_hogwild.trainer.private.callbacks import averaged_tensors, callbacks_named
from lightning_hogwild.trainer.private.epoch import LoopState
from lightning_hogwild.trainer.progress import Progress


def snapshot_of(trainer: Any, session: Session) -> Snapshot:
    """The module, and the weight average that a callback may swap with it."""
    own_state = session.own_state
    return own_state.snapshot(averaged_tensors(trainer))


def callback_states(trainer: Any) -> list[tuple[Any, Any]]:
    """All workers call it, since one may communicate. Saved files and spent time can't be taken back."""
    lasting = callbacks_named(trainer, "Checkpoint", "Timer")
    return [(one, state) for one in trainer.callbacks if one not in lasting and (state := one.state_dict())]


class Fallback:
    """Rank 0's copy on the host of the last synchronous step."""

    state: LoopState
    progress: Progress

    def __init__(self, trainer: Any, session: Session, callbacks: list[tuple[Any, Any]]) -> None:
        self._strategy, self._own_state = trainer.strategy, session.own_state
        self.snapshot = snapshot_of(trainer, session)
        self._callbacks = [(callback, copy.deepcopy(_on_host(state))) for callback, state in callbacks]
        self._optimizers, self._schedulers = list(trainer.optimizers), list(trainer.lr_scheduler_configs)
        # Another library's optimizer may keep its state anywhere. Its copies of the weights follow those.
        stock = (one for one in self._optimizers if type(one).__module__.startswith("torch.optim."))
        self._states = [
            (one, [{**group, "params": list(group["params"])} for group in one.param_groups], _on_host(dict(one.state)))
            for one in stock
        ]

    def restore(self, *, has_device: bool) -> None:
        self._strategy.optimizers, self._strategy.lr_scheduler_configs = self._optimizers, self._schedulers
        if has_device:
            self._own_state.restore(self.snapshot, for_good=True)
        for optimizer, groups, state in self._states:
            optimizer.param_groups[:] = groups
            optimizer.state.clear()
            optimizer.state.update(state)
        for callback, state in self._callbacks:
            callback.load_state_dict(state)


def _on_host(state: Any) -> Any:
    return apply_to_collection(state, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), allow_frozen=True)
