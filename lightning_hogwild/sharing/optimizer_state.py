"""One optimizer state for all workers, kept in an arena and tied to stock optimizers by their step hooks."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch.optim import Optimizer

from lightning_hogwild.sharing.arena import Arena, Form
from lightning_hogwild.sharing.inventory import Place
from lightning_hogwild.sharing.optimizer_kinds import KINDS
from lightning_hogwild.sharing.optimizer_slot import Slot
from lightning_hogwild.sharing.team import Team

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _not_compiled(function: _Function) -> _Function:
    """A compiled ``optimizer.step`` would trace its hooks, which read memory that other workers write."""
    return cast(_Function, torch.compiler.disable(function))


@contextmanager
def _ordinary_tensors() -> Iterator[None]:
    """A meeting point may start in inference mode, and an optimizer can't update tensors that were made there."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class SharedOptimizerState:
    """Ties a worker's optimizers to the state that all workers update. Its methods go with ``SharedModel``'s.

    ``share`` is True for all state, False for none, and None for that of aliased sparse tables where it can be shared.
    """

    def __init__(self, team: Team, share: bool | None) -> None:
        self._team, self._share = team, share
        self._arena: Arena | None = None
        self._slots: list[Slot] = []
        self._hooks: list[_Hooks] = []

    @_ordinary_tensors()
    def part(self, optimizers: Sequence[Optimizer], places: Mapping[str, Place], aliased: Collection[str]) -> None:
        """Ends a meeting point, and a node's workers go on with its first one's state. All workers call it."""
        team = self._team
        slots = list(self._choose(optimizers, places, aliased))
        if self._share is False or team.size == 1:
            return
        self._unhook()
        kept = {(id(slot.optimizer), id(slot.parameter)) for slot in slots}
        for slot in self._slots:
            if (id(slot.optimizer), id(slot.parameter)) not in kept:
                slot.release()
        forms = {name: form for slot in slots for name, form in slot.forms(team.node.size).items()}
        _require_equal(team.meet(forms))  # This waits for all workers before the first write.
        self._slots = slots
        if not slots:
            self._arena = None
            return
        if self._arena is None or forms != self._arena.forms:
            self._arena = Arena(forms, team.node.rank, team.node.gather)
        for slot in slots:
            slot.attach(self._arena, team.node.rank)
            if team.node.rank == 0:
                slot.publish()
        team.meet(None)
        self._arena.make_shared()
        for slot in slots:
            slot.show_window()
        for optimizer in optimizers:
            if own := [slot for slot in slots if slot.optimizer is optimizer]:
                self._hooks.append(_Hooks(optimizer, own))

    def exchange(self) -> None:
        """Brings this worker's contributions to the shared state. Never waits.

        Call it after the parameters' exchange, which stops an update that holds NaN.
        """
        if self._hooks:
            for slot in self._slots:
                slot.adopt_edits()
                slot.contribute()

    @_ordinary_tensors()
    def join(self) -> None:
        """Starts a meeting point, in which each optimizer has the state to itself. All workers call it."""
        self._unhook()
        if self._arena is not None:
            self._arena.make_private()
            for slot in self._slots:
                slot.settle()

    @_ordinary_tensors()
    def pull(self) -> None:
        """Gives the optimizers a copy of the shared state, for a checkpoint. Within a meeting point they have one."""
        if self._hooks:
            for slot in self._slots:
                slot.show_copy()

    @_ordinary_tensors()
    def release(self) -> None:
        """Makes the optimizers ordinary ones again, with the state that they have now."""
        self._unhook()
        for slot in self._slots:
            slot.release()
        self._slots, self._arena = [], None

    def _choose(
        self, optimizers: Sequence[Optimizer], places: Mapping[str, Place], aliased: Collection[str]
    ) -> Iterator[Slot]:
        """A slot for each parameter whose state is to be shared. One outside the shared model keeps its own."""
        owners = {id(tensor): place for place in places.values() for tensor in (place.tensor, *place.twins)}
        for number, optimizer in enumerate(optimizers):
            kind = KINDS.get(type(optimizer))
            members = [(parameter, group) for group in optimizer.param_groups for parameter in group["params"]]
            for index, (parameter, group) in enumerate(members):
                place = owners.get(id(parameter))
                if place is None or (kind and not kind.decays(group)):
                    continue
                objection = kind.objection(group, place.sparse) if kind else _UNKNOWN
                if self._share and objection:
                    raise ValueError(
                        f"`share_optimizer_state=True` can't share the state of {_class_name(optimizer)} for "
                        f"'{place.name}': it has {objection}. Change the optimizer, or leave `share_optimizer_state` "
                        "out, and each worker keeps its own state."
                    )
                is_alias = place.name in aliased
                by_default = is_alias and place.sparse and kind and kind.updates_rows(group) and not objection
                if by_default if self._share is None else self._share:
                    name = f"{type(optimizer).__name__} {number}, parameter {index} ('{place.name}')"
                    yield Slot(name, optimizer, parameter, group, is_alias)

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


_UNKNOWN = f"an update that isn't known to be safe under races, unlike {', '.join(c.__name__ for c in KINDS)}"


def _class_name(optimizer: Optimizer) -> str:
    return f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"


def _require_equal(layouts: list[dict[str, Form]]) -> None:
    for rank, layout in enumerate(layouts):
        if layout != layouts[0]:
            name = min(name for name, _ in layout.items() ^ layouts[0].items())
            raise ValueError(
                f"Rank 0 and rank {rank} have different optimizers, so they can't share {name}. Build the same "
                "optimizers in every worker, or pass `share_optimizer_state=False`."
            )


class _Hooks:
    """Runs an optimizer's slots around its update."""

    def __init__(self, optimizer: Optimizer, slots: Sequence[Slot]) -> None:
        self._slots = {id(slot.parameter): slot for slot in slots}
        self._begun: list[Slot] = []
        before, after = optimizer.register_step_pre_hook(self._before), optimizer.register_step_post_hook(self._after)
        post_hooks: Any = after.hooks_dict_ref()
        post_hooks.move_to_end(after.id, last=False)  # The user's hooks must find the gradients back in place.
        self._handles = before, after

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._begin(optimizer)
            return None

        def closure_then_begin() -> Any:  # Under Lightning, the gradients are computed inside `step`.
            loss = closure()
            self._begin(optimizer)
            return loss

        return args[:1], {**kwargs, "closure": closure_then_begin}

    @_not_compiled
    @torch.no_grad()
    def _begin(self, optimizer: Optimizer) -> None:
        self._begun = []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (slot := self._slots.get(id(parameter))) and parameter.grad is not None:
                    slot.begin(group, parameter.grad)
                    self._begun.append(slot)

    @_not_compiled
    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        skipped = bool(getattr(optimizer, "found_inf", False))  # A gradient scaler calls a fused optimizer regardless.
        while self._begun:
            self._begun.pop().end(skipped)
