"""Chooses the optimizer state to share, keeps it in an arena, and hooks into the stock optimizers' steps."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_hogwild.core.copies.inventory import TensorRef
from lightning_hogwild.core.memory.arena import Arena
from lightning_hogwild.core.optim import formulas
from lightning_hogwild.core.optim.hooks import after_gradients, register_first_post_hook
from lightning_hogwild.core.optim.slot import Slot
from lightning_hogwild.core.workers.team import Team


@contextmanager
def _ordinary_tensors() -> Iterator[None]:
    """A meeting point may start in inference mode, and an optimizer can't update tensors that were made there."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def cannot_share(optimizer: Optimizer, obstacle: str = formulas.UNKNOWN, where: str = "") -> ValueError:
    kind = type(optimizer)
    return ValueError(
        f"`share_optimizer_state=True` can't share the state of {kind.__module__}.{kind.__qualname__}{where}: it has "
        f"{obstacle}. Change the optimizer, or leave `share_optimizer_state` out, and each worker keeps its own state."
    )


class SharedOptimizerState:
    """``share`` is True for all state, False for none, and None for that of aliased sparse tables."""

    def __init__(self, team: Team, share: bool | None, *, host_tables: bool = False) -> None:
        self._team, self._share, self._host_tables = team, share, host_tables
        self._arena: Arena | None = None
        self._slots: dict[tuple[int, int], Slot] = {}  # By the ids of the optimizer and the parameter.
        self._updating: dict[Optimizer, list[Slot]] = {}
        self._hooks = ExitStack()

    @_ordinary_tensors()
    def start(self, optimizers: Sequence[Optimizer], refs: Mapping[str, TensorRef], aliased: Collection[str]) -> None:
        """Ends a meeting point, and a node's workers go on with its first one's state. All workers call it."""
        team = self._team
        slots = {(id(s.optimizer), id(s.parameter)): s for s in self._choose(optimizers, refs, aliased)}
        if self._share is False or team.size == 1:
            return
        self._hooks.close()
        for key in self._slots.keys() - slots.keys():
            self._slots[key].release(torch.clone)
        specs = {name: spec for slot in slots.values() for name, spec in slot.specs(team.node.size).items()}
        layouts = team.roll_calls.gather(specs)  # This also waits for all workers before the first write.
        for rank, layout in layouts.items():
            if differences := layout.items() ^ layouts[0].items():
                raise ValueError(
                    f"Rank 0 and rank {rank} have different optimizers, so they can't share {min(dict(differences))}. "
                    "Build the same optimizers in every worker, or pass `share_optimizer_state=False`."
                )
        self._slots = slots
        if not slots:
            self._arena = None
            return
        if self._arena is None or specs != self._arena.specs:
            self._arena = Arena(specs, team.node.rank, team.node.gather)
        for slot in slots.values():
            slot.attach(self._arena, team.node.rank)
            if team.node.rank == 0:
                slot.publish()
        team.roll_calls.barrier()
        self._arena.make_shared()
        for slot in slots.values():
            slot.load_window()
        for optimizer in {slot.optimizer for slot in slots.values()}:
            self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))
            # The user's hooks must find the gradients back, and the exchange must find the update whole.
            self._hooks.enter_context(register_first_post_hook(optimizer, self._after_step))

    def exchange(self) -> None:
        """Adds this worker's contributions. Call it after the parameters' exchange, which stops an update with NaN."""
        for slot in self._slots.values():
            slot.publish_edits()
            slot.contribute()

    @_ordinary_tensors()
    def enter_meeting(self) -> None:
        """Gives each optimizer the shared state to itself. All workers call it."""
        self._hooks.close()
        if self._arena is not None:
            self._arena.make_private()
            for slot in self._slots.values():
                slot.load_snapshot(at_meeting=True)
                if slot.is_repaired_late:
                    self._hooks.enter_context(slot.optimizer.register_state_dict_pre_hook(slot.repair_shared))

    @_ordinary_tensors()
    def pull(self) -> None:
        """Gives the optimizers a copy of the shared state, for a checkpoint. Within a meeting point they have one."""
        if self._arena is not None and not self._arena.is_private:
            for slot in self._slots.values():
                slot.load_snapshot(at_meeting=False)

    @_ordinary_tensors()
    def release(self) -> None:
        """Makes the optimizers ordinary ones again, with the state that they have now."""
        self._hooks.close()
        if self._arena is not None:
            for slot in self._slots.values():
                if slot.is_repaired_late and self._arena.is_private:
                    slot.repair_shared()
                slot.release(self._arena.hand_over)
        self._slots, self._arena = {}, None

    def _choose(
        self, optimizers: Sequence[Optimizer], refs: Mapping[str, TensorRef], aliased: Collection[str]
    ) -> Iterator[Slot]:
        """A slot for each parameter whose state is to be shared. One outside the shared model keeps its own."""
        candidates = [ref for ref in refs.values() if self._share or (self._share is None and ref.sparse)]
        by_tensor = {id(tensor): ref for ref in candidates for tensor in (ref.tensor, *ref.views)}
        for number, optimizer in enumerate(optimizers):
            kind = type(optimizer)
            members = [(parameter, group) for group in optimizer.param_groups for parameter in group["params"]]
            for index, (parameter, group) in enumerate(members):
                ref = by_tensor.get(id(parameter))
                if ref is None or (kind in formulas.KNOWN and not formulas.decays(optimizer, group)):
                    continue
                obstacle, is_alias = formulas.obstacle(optimizer, group, ref.sparse), ref.name in aliased
                if self._share and obstacle:
                    raise cannot_share(optimizer, obstacle, f" for '{ref.name}'")
                if self._share or (is_alias and not obstacle and formulas.can_update_rows(optimizer, group)):
                    name = f"{kind.__name__} {number}, parameter {index} ('{ref.name}')"
                    is_host_table = self._host_tables and is_alias and formulas.can_update_rows(optimizer, group)
                    yield Slot(name, optimizer, parameter, group, is_alias, is_repaired_late=is_host_table)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        return after_gradients(partial(self._before_update, optimizer), args, kwargs)

    # A compiled `optimizer.step` would trace these two, which read memory that other workers write.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _before_update(self, optimizer: Optimizer) -> None:
        updating = self._updating[optimizer] = []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (slot := self._slots.get((id(optimizer), id(parameter)))) and parameter.grad is not None:
                    slot.before_update(group, parameter.grad)
                    updating.append(slot)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        skipped = bool(getattr(optimizer, "found_inf", False))  # A gradient scaler calls a fused optimizer regardless.
        for slot in self._updating.pop(optimizer, ()):
            slot.after_update(skipped)
