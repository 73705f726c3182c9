"""The tie between one parameter's entry in ``optimizer.state`` and its counterpart in the shared state."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hogwild.core.memory.arena import Arena, TensorSpec
from lightning_hogwild.core.optim import formulas
from lightning_hogwild.core.optim.formulas import Group, Rows, as_real

_EXISTS, _ORIGIN, _WORKERS = range(3)  # The counters. The step is the origin plus each worker's own count.
_BLOCK = 1 << 20  # Elements repaired at a time, so that no temporary has the size of a table.


class Slot:
    """Runs around each update of one parameter.

    No update computes on shared memory, where another worker could take back what it has just added.

    For a dense gradient the optimizer updates a working copy, and then ``shared = decay * shared + contribution``:
    at once beside an aliased parameter, and at the next exchange beside a local copy. For a sparse gradient the slot
    updates the touched rows itself, and hides the gradient from the optimizer.
    """

    def __init__(
        self,
        name: str,
        optimizer: Optimizer,
        parameter: Tensor,
        group: Group,
        aliased: bool,
        *,
        is_repaired_late: bool = False,
    ) -> None:
        """``is_repaired_late``: a meeting point leaves :meth:`repair_shared` to whoever takes the state away."""
        self.is_repaired_late = is_repaired_late
        self.optimizer, self.parameter = optimizer, parameter
        self._name, self._group, self._aliased = name, group, aliased
        self._keys = tuple(formulas.decays(optimizer, group))
        self._spec = TensorSpec.of(parameter)
        self._initial = float(optimizer.defaults.get("initial_accumulator_value", 0))
        self._window: dict[str, Tensor] = {}
        self._working: dict[str, Tensor] = {}
        self._base: dict[str, Tensor] = {}  # What the working copy started from, on the host.
        self._decays: dict[str, float] = {}  # What the updates since then have kept of it.
        self._pending = 0  # The number of those updates.
        self._hidden_gradient: Tensor | None = None
        self._versions: list[tuple[str, Any, int | None]] = []  # To tell the user's edits from ours.

    def specs(self, workers: int) -> dict[str, TensorSpec]:
        counters = TensorSpec((_WORKERS + workers,), (1,), torch.int64)
        return {self._name: counters} | {f"{self._name}: {key}": self._spec for key in self._keys}

    def attach(self, arena: Arena, rank: int) -> None:
        self._arena = arena
        self._counters, self._own = arena.shared(self._name).numpy(), _WORKERS + rank
        self._shared = {key: arena.shared(f"{self._name}: {key}") for key in self._keys}
        self._window = {key: arena.window(f"{self._name}: {key}") for key in self._keys}

    def publish(self, with_step: bool = True) -> None:
        """Overwrites the shared state with the optimizer's."""
        state = self._state()
        for key, shared in self._shared.items():
            if (value := state.get(key)) is None:
                as_real(shared).fill_(self._initial)
            elif value.shape == shared.shape:
                self._arena.write(f"{self._name}: {key}", value.detach().to_dense())
            else:
                raise ValueError(
                    f"The state '{key}' of {self._name} has the shape {tuple(value.shape)}, not {self._spec.shape}. "
                    "Load a state that was saved for this model, or clear it after resizing the parameter."
                )
        self._counters[_EXISTS] = any(state.get(key) is not None for key in self._keys)
        if with_step:
            self._counters[_ORIGIN] = int(state.get("step", 0)) - self._counters[_WORKERS:].sum()

    def load_window(self) -> None:
        """Lets the optimizer see the shared state, at no cost in memory."""
        self._load(self._window, self._steps())

    def load_snapshot(self, *, at_meeting: bool) -> None:
        """Gives the optimizer state that no other worker changes: the private window, or while training a copy."""
        if at_meeting:
            self._working, self._base = {}, {}
        else:
            self.publish_edits()
        self._pending, steps = 0, self._steps()
        tensors = self._shared if self._exists(steps) else {}
        if not at_meeting:
            tensors = {key: shared.clone() for key, shared in tensors.items()}
        if not (at_meeting and self.is_repaired_late):
            self._repair(tensors)
        source = self._window if at_meeting else tensors
        self._load({key: source[key].to(self.parameter.device) for key in tensors}, steps)

    @torch.no_grad()
    def repair_shared(self, *_: object) -> None:
        """For a meeting point, where all workers write the same values. It takes a pass over the state."""
        self._repair(self._shared)

    def release(self, detach: Callable[[Tensor], Tensor]) -> None:
        """Replaces the entries that lie in the window with what ``detach`` makes of them."""
        state = self._state()
        for key, window in self._window.items():
            value = state.get(key)
            if value is not None and value.is_cpu and not value.is_sparse and value.data_ptr() == window.data_ptr():
                state[key] = detach(value).to(self.parameter.device)

    def before_update(self, group: Group, gradient: Tensor) -> None:
        self._group, self._hidden_gradient = group, None
        self.publish_edits()
        if gradient.is_sparse and formulas.can_update_rows(self.optimizer, group):
            self.contribute()
            self._update_rows(Rows(gradient.coalesce()))
            self._hidden_gradient, self.parameter.grad = gradient, None
        elif not self._pending:
            self._read()
        self._versions = []  # If the optimizer raises halfway, its writes are no edit of the user's.

    def after_update(self, skipped: bool) -> None:
        self._note_versions()
        if self._hidden_gradient is not None:
            self.parameter.grad, self._hidden_gradient = self._hidden_gradient, None
        elif not skipped:
            decays = formulas.decays(self.optimizer, self._group)  # Schedulers change them.
            self._decays = {key: kept * decays.get(key, 1.0) for key, kept in self._decays.items()}
            self._pending += 1
            if self._aliased:
                self.contribute()

    def contribute(self) -> None:
        """Adds the pending updates to the shared state. The next update reads it anew."""
        if not self._pending:
            return
        state = self._state()
        for key, decay in self._decays.items():
            if (value := state.get(key)) is not None:
                base, shared = self._base[key], self._shared[key]
                contribution = torch.sub(value.to_dense().cpu(), base, alpha=decay, out=base)
                if not (self._aliased or contribution.sum().isfinite()):
                    continue  # An overlapped exchange will find the bad update only after the next step.
                if key in formulas.SQUARES:
                    as_real(contribution).clamp_min_(0)  # Against rounding.
                torch.add(contribution, shared, alpha=decay, out=shared)  # One pass: the least room for a race.
        self._count_pending()

    def publish_edits(self) -> None:
        """State that user code loaded, cleared or changed inside a step becomes the shared state."""
        state = self._state()
        edited = [key for key, old, version in self._versions if state.get(key) is not old or _version(old) != version]
        if edited:
            self._count_pending()
            self.publish(with_step="step" in edited or not state)
            self._note_versions()

    def _repair(self, tensors: Mapping[str, Tensor]) -> None:
        flat = (tensor.as_strided((tensor.numel(),), (1,)).split(_BLOCK) for tensor in tensors.values())
        for blocks in zip(*flat, strict=True):
            formulas.repair(dict(zip(tensors, blocks, strict=True)), self._group)

    def _read(self) -> None:
        if not self._working:
            self._base = {key: self._spec.empty() for key in self._keys}
            self._working = {key: self._spec.empty(self.parameter.device) for key in self._keys}
        steps = self._steps()  # First, or the bias correction could count an update that the moments lack.
        for key, base in self._base.items():
            if self._exists(steps):
                base.copy_(self._shared[key])
            else:  # The optimizer starts afresh, even if another worker is writing its first update just now.
                as_real(base).fill_(self._initial)
        formulas.repair(self._base, self._group)
        for key, working in self._working.items():
            working.copy_(self._base[key])
        self._decays = dict.fromkeys(self._keys, 1.0)
        self._load(self._working, steps)

    def _update_rows(self, rows: Rows) -> None:
        if not self._aliased and not rows.gradient.isfinite().all():
            rows.add(self.parameter, rows.gradient)  # Only the local copy gets the NaN, and its exchange raises.
            return
        step = self._steps() + 1
        formulas.update_rows(self.parameter, self._shared, rows, self._group, step)
        self._counters[self._own] += 1
        self._load(self._window, step)

    def _load(self, tensors: Mapping[str, Tensor], steps: int) -> None:
        """Puts ``tensors`` in the optimizer's state. Where no worker has made state yet, that is left to it."""
        if self._exists(steps):
            step = formulas.step_entry(self.optimizer, self._group, steps, self.parameter.device)
            self.optimizer.state[self.parameter].update(step, **tensors)
        else:
            self.optimizer.state.pop(self.parameter, None)
        self._note_versions()

    def _note_versions(self) -> None:
        state = self._state()
        self._versions = [(key, state.get(key), _version(state.get(key))) for key in ("step", *self._keys)]

    def _count_pending(self) -> None:
        self._counters[self._own] += self._pending
        self._pending = 0

    def _state(self) -> dict[str, Any]:
        return cast(dict[str, Any], self.optimizer.state.get(self.parameter, {}))

    def _steps(self) -> int:
        return int(sum(self._counters.tolist()[_ORIGIN:]))

    def _exists(self, steps: int) -> bool:
        return steps > 0 or bool(self._counters[_EXISTS])


def _version(value: object) -> int | None:
    return getattr(value, "_version", None)
