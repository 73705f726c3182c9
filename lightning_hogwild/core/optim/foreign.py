"""Watches the optimizers that aren't torch's own, or that hold tensors from outside the module."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hogwild.core.copies.subclasses import is_opaque
from lightning_hogwild.core.model import SharedModel
from lightning_hogwild.core.optim.formulas import KNOWN
from lightning_hogwild.core.optim.guards import UndoDetector, warn_if_poor
from lightning_hogwild.core.optim.search import Family
from lightning_hogwild.core.optim.state import cannot_share
from lightning_hogwild.core.optim.weight_copies import WeightCopies
from lightning_hogwild.core.workers.team import Team

_STEPS_BEFORE_JUDGING = 2  # After one step from zero weights, a momentum buffer may equal the weights too.
_STEPS_JUDGED_AGAIN = 16


def is_foreign(optimizer: Any, parameters: Sequence[Tensor]) -> bool:
    """torch's optimizers only add to the parameters that they were given, and never communicate."""
    return not is_stock(optimizer) or not _ids(optimizer) <= set(map(id, parameters))


def has_masters(optimizers: Sequence[Any], module: nn.Module) -> bool:
    """Whether torch's optimizers train master weights of the user's own, which are copied to the module afterwards."""
    parameters, stepped = list(module.parameters()), set().union(*map(_ids, optimizers))
    holds_others = any(is_stock(one) and is_foreign(one, parameters) for one in optimizers)
    return holds_others and any(p.requires_grad and id(p) not in stepped for p in parameters)


def shows_updates(optimizers: Sequence[Any], module: nn.Module) -> bool:
    """Whether the module's weights change inside ``step``."""
    return any(map(_ids, optimizers)) and not has_masters(optimizers, module)


def may_overwrite(optimizers: Sequence[Any], module: nn.Module) -> set[int]:
    """The ids of the parameters that an optimizer might overwrite."""
    parameters = list(module.parameters())
    return {id(p) for one in optimizers if is_foreign(one, parameters) for p in may_write(one, parameters)}


class ForeignOptimizers:
    """All of a session's. ``must_share`` is the user's ``share_optimizer_state=True``."""

    def __init__(self, team: Team, *, must_share: bool) -> None:
        self._team, self._must_share = team, must_share
        self._watched: dict[tuple[int, ...], _Foreign] = {}  # By the ids of the optimizer and the module's parameters.

    @property
    def overwritten(self) -> set[int]:
        """The ids of the parameters that an optimizer overwrites with its own copy in each step."""
        return set().union(*(foreign.overwritten for foreign in self._watched.values() if foreign.steps))

    def start(self, optimizers: Sequence[Any], module: nn.Module) -> None:
        """Ends a meeting point. All workers call it."""
        known, self._watched = self._watched, {}
        for key, optimizer, parameters in _foreign_among(optimizers, module):
            self._watched[key] = known.get(key) or self._build(optimizer, parameters)
            self._watched[key].copies.join_pools()
        self.leave_meeting()

    def add(self, optimizers: Sequence[Any], module: nn.Module) -> None:
        """While training. Until the next meeting point, each worker keeps their running copies to itself."""
        for key, optimizer, parameters in _foreign_among(optimizers, module):
            if not any(foreign.owns(optimizer) for foreign in self._watched.values()):
                self._watched[key] = self._build(optimizer, parameters)

    def leave_meeting(self) -> None:
        for foreign in self._watched.values():
            foreign.leave_meeting()

    def with_shareable_state(self, optimizers: Sequence[Any]) -> list[Any]:
        """Leaves out the foreign classes. Asking to share their state is answered after their first steps."""
        watched = {key[0] for key in self._watched}
        return [optimizer for optimizer in optimizers if id(optimizer) not in watched or type(optimizer) in KNOWN]

    def after_step(self, optimizer: Any) -> None:
        """With None, all count as stepped."""
        for foreign in self._watched.values():
            if optimizer is None or foreign.owns(optimizer):
                foreign.after_step()

    def before_checkpoint(self) -> None:
        """Call it right after a :meth:`following`. The next :meth:`after_step` undoes it."""
        for foreign in self._watched.values():
            foreign.before_checkpoint()

    def can_judge(self) -> bool:
        """Whether the copies of the weights can be told by now. Exchanges in a step wait for that."""
        return all(not 0 < foreign.steps < _STEPS_BEFORE_JUDGING for foreign in self._watched.values())

    def following(self, model: SharedModel) -> AbstractContextManager[object]:
        """A context for all that brings the other workers' updates into the parameters."""
        if not self._watched:
            return nullcontext()
        with ExitStack() as stack:
            for foreign in self._watched.values():
                stack.enter_context(foreign.following(model))
            return stack.pop_all()

    def enter_meeting(self) -> None:
        """All workers call it, right after a last :meth:`following`."""
        for foreign in self._watched.values():
            foreign.enter_meeting()

    def release(self) -> None:
        self._watched = {}

    def _build(self, optimizer: Any, parameters: Sequence[Tensor]) -> "_Foreign":
        return _Foreign(optimizer, parameters, self._team, must_share=self._must_share and type(optimizer) not in KNOWN)


class _Foreign:
    """Keeps its copies of the weights right."""

    def __init__(self, optimizer: Any, parameters: Sequence[Tensor], team: Team, *, must_share: bool) -> None:
        self.optimizer, self.parameters, self._must_share = optimizer, parameters, must_share
        self._name = type(optimizer).__name__
        warn_if_poor(optimizer, team)
        self.written = may_write(optimizer, parameters)
        self.copies = WeightCopies(optimizer, parameters, set(map(id, self.written)), team)
        self._found: dict[str, Family] = {}
        self.steps = 0
        self.overwritten = set(map(id, self.written))
        largest = max(self.written, key=lambda p: p.numel() * p.requires_grad, default=None)
        self._detector = None if largest is None else UndoDetector(largest, self._name)

    def after_step(self) -> None:
        self.steps += 1
        self.copies.after_step()
        if self.steps <= _STEPS_JUDGED_AGAIN and self.overwritten:
            pairs = [
                (self.parameters[index], copy) for family in self.copies.likely() for index, copy in family.items()
            ]
            self.overwritten &= {id(p) for p, copy in pairs if torch.equal(copy.to(p).view(p.shape), p)}

    def owns(self, optimizer: Any) -> bool:
        """SAM has other methods than ``step``, which end in that of the optimizer that it wraps."""
        return any(optimizer is one for one in (self.optimizer, *vars(self.optimizer).values()))

    def before_checkpoint(self) -> None:
        self.copies.before_checkpoint(self._found)

    def leave_meeting(self) -> None:
        self.copies.leave_meeting()
        if self._detector:
            self._detector.forget_last()

    def enter_meeting(self) -> None:
        self.copies.enter_meeting(self._found)

    @contextmanager
    def following(self, model: SharedModel) -> Iterator[None]:
        steps = self.steps
        if steps <= _STEPS_JUDGED_AGAIN and model.aliased_names:
            self.copies.judge_again()
        self._found = found = self.copies.find(judge=steps > 0 or self.copies.weights_have_changed())
        copied = [self.parameters[index] for family in found.values() for index in family]
        model.give_up_aliases(copied, f"{self._name} keeps a copy of the weights")
        if self._must_share and steps:
            self._must_share = False
            self._explain_sharing(has_copy=bool(found))
        with self.copies.following(found, steps), self._detector.watching() if self._detector else ExitStack():
            yield

    def _explain_sharing(self, *, has_copy: bool) -> None:
        if not has_copy:
            raise cannot_share(self.optimizer)
        warnings.warn(
            f"Of {self._name}'s state, `share_optimizer_state=True` shares only the copy of the weights, which follows "
            "all workers' updates without that option too. Each worker keeps its own moments.",
            stacklevel=1,
        )


def _foreign_among(optimizers: Sequence[Any], module: nn.Module) -> Iterator[tuple[tuple[int, ...], Any, list[Tensor]]]:
    everything = list(module.parameters()) if optimizers else []
    for optimizer in (optimizer for optimizer in optimizers if is_foreign(optimizer, everything)):
        parameters: list[Tensor] = [p for p in everything if _has_arithmetic(p)]
        yield (id(optimizer), *map(id, parameters), *map(id, may_write(optimizer, parameters))), optimizer, parameters


def may_write(optimizer: Any, parameters: Sequence[Tensor]) -> list[Tensor]:
    """With tensors from outside the module, such as master weights, that is any parameter that is being trained."""
    own = _ids(optimizer)
    has_others = not own <= set(map(id, parameters))
    return [p for p in parameters if id(p) in own or (has_others and p.requires_grad)]


def _has_arithmetic(parameter: Tensor) -> bool:
    is_plain = not (nn.parameter.is_lazy(parameter) or is_opaque(parameter))
    return is_plain and parameter.is_floating_point() and parameter.itemsize > 1


def is_stock(optimizer: Any) -> bool:
    return str(getattr(getattr(type(optimizer), "step", None), "__module__", "")).startswith("torch.optim.")


def _ids(optimizer: Any) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
