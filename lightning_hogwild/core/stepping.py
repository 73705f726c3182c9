"""Runs a worker's exchanges inside its optimizers' steps.

The user's code then comes after each exchange, so a constraint that it applies holds in the next forward pass. And
whatever changes the weights outside a step is known to be an edit.
"""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_hogwild.core.edits.by_hand import HandUpdates
from lightning_hogwild.core.edits.constraints import Constraints
from lightning_hogwild.core.edits.handler import MOMENTS_PER_BATCH, Edits
from lightning_hogwild.core.model import SharedModel
from lightning_hogwild.core.optim.foreign import ForeignOptimizers, is_foreign, shows_updates
from lightning_hogwild.core.optim.guards import refusing_collectives
from lightning_hogwild.core.optim.hooks import Call, after_gradients, register_first_post_hook, wrapping_step
from lightning_hogwild.core.optim.state import SharedOptimizerState
from lightning_hogwild.core.workers.journal import Marks
from lightning_hogwild.core.workers.team import Team

_BATCHES_BEFORE_IDLE = 32  # Without a step. Fewer may be accumulating gradients.


class Stepper:
    def __init__(self, model: SharedModel, team: Team, foreign: ForeignOptimizers, state: SharedOptimizerState) -> None:
        self._model, self._exchanger, self._team = model, model.exchanger, team
        self._foreign, self._state = foreign, state
        self._edits, self._by_hand = Edits(model, team), HandUpdates(model)
        self._constraints = Constraints(model, self._edits, team)
        self.position = 0
        """The batches before the current one. It tells which of the workers' edits are from the same step."""
        self.on_update: Callable[[], None] = lambda: None
        self.closure_is_batch = False
        """Whether an optimizer's closure holds the user's whole step, and so any edits that it makes."""
        self._optimizers: Sequence[Optimizer] = ()
        self._have_stepped: set[Optimizer] = set()
        self._hooks, self._wrappers = ExitStack(), ExitStack()
        self._is_wrapped = False
        self._is_training = self._watches = self._is_in_wrapper = self._is_judged = False
        self._updates_in_batch = self._batches_without_step = self._steps_seen = 0
        self._has_flushed = True

    def start(self, optimizers: Sequence[Optimizer], position: int | None) -> None:
        """All workers call it, and then wait for each other."""
        self.release()
        self._optimizers, self._is_training, self._has_flushed = optimizers, True, False
        self._watches = self._model.has_copies and shows_updates(optimizers, self._model.module)
        self._constraints.put_back()
        self._edits.start(position)
        if position is not None:
            self.position, self._updates_in_batch, self._is_judged = position, 0, False
        self._wrap()
        self._hook()
        if self._watches and not self._by_hand.are_found:
            self._by_hand.before_batch()
            self._edits.open()

    def after_batch(self, *, optimized: bool, stepped: Collection[Optimizer]) -> None:
        self._model.after_batch(optimized=optimized)
        if optimized and not self._updates_in_batch:
            self._after_batch_without_step(stepped)
        self.position, self._updates_in_batch = self.position + 1, 0
        if self._is_training and not self._is_wrapped:
            self._wrap()

    def mark(self, marks: Marks) -> None:
        self._exchanger.mark(marks, is_counted=self._updates_in_batch > 0)

    def flush(self, *, may_hold: bool) -> None:
        """With ``may_hold``, a jump may wait for the other workers until :meth:`stop`."""
        self._model.after_batch(optimized=False)
        if not self._has_flushed:
            self._has_flushed, self._steps_seen = True, self._exchanger.steps_in_view
        if self._by_hand.are_suspected:
            self._edits.stop_watching()
        with self._timed(), self._foreign.following(self._model), self._edits.flushing(may_hold=may_hold):
            self._exchanger.flush()
        self._state.exchange()

    def pull(self) -> None:
        """Takes the shared model's values for a checkpoint. Call it after a flush."""
        if self._edits.holds_jump:
            self.flush(may_hold=False)
        self._unwrap()  # Some optimizers save all their attributes.
        steps = self._exchanger.steps + self._team.journal.others_steps()
        keeps = not self._exchanger.is_interrupted and self._constraints.is_fresh(self._steps_seen, steps)
        with self._foreign.following(self._model), self._edits.flushing(may_hold=False, keeps_constrained=keeps):
            self._exchanger.pull(training=True)

    def stop(self) -> None:
        """Call it when all workers have flushed."""
        self.release()
        if self._edits.holds_jump:
            self.flush(may_hold=False)
        self._edits.stop_watching()  # What a meeting point changes is no edit.

    def keeping_constraints(self) -> AbstractContextManager[None]:
        return self._constraints.keeping(self._steps_seen)

    def release(self) -> None:
        self._is_training = False
        self._hooks.close()
        self._unwrap()

    @property
    def _moment(self) -> int:
        """An even number. A flush takes the odd one after it."""
        return self.position * MOMENTS_PER_BATCH + min(2 + 2 * self._updates_in_batch, MOMENTS_PER_BATCH - 2)

    def _hook(self) -> None:
        parameters, owners = list(self._model.module.parameters()), {}
        for optimizer in self._optimizers if self._watches else ():
            # SAM has other methods than `step`, which end in that of the optimizer that it wraps.
            inner = vars(optimizer).values() if is_foreign(optimizer, parameters) else [optimizer]
            owners.update(
                {one: optimizer for one in inner if isinstance(one, Optimizer) and not is_foreign(one, parameters)}
            )
        for one, owner in owners.items():
            self._hooks.enter_context(one.register_step_pre_hook(self._pre_hook))
            self._hooks.enter_context(register_first_post_hook(one, partial(self._post_hook, owner)))

    def _wrap(self) -> None:
        """Optimizers that aren't torch's own may have no hooks, or run them twice."""
        self._is_wrapped, parameters = True, list(self._model.module.parameters())
        for optimizer in (one for one in self._optimizers if is_foreign(one, parameters)):
            self._wrappers.enter_context(refusing_collectives(optimizer, self._team))
            if self._watches:
                run_step = partial(self._run_step, optimizer)
                self._wrappers.enter_context(wrapping_step(optimizer, run_step, self._run_closure))

    def _unwrap(self) -> None:
        self._is_wrapped = False
        self._wrappers.close()

    def _pre_hook(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        return None if self._is_in_wrapper else after_gradients(self._before_update, args, kwargs)

    def _post_hook(self, owner: Optimizer, *_: Any) -> None:
        if not self._is_in_wrapper:
            self._after_update(owner)

    # A compiled `optimizer.step` would trace the next four.

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def _run_step(self, optimizer: Optimizer, step: Call, has_closure: bool) -> Any:
        """Such an optimizer may move the weights before it calls the closure, as SAM does, and that is no edit."""
        if self._is_in_wrapper or not self._is_training:
            return step()
        self._edits.close()
        if not (has_closure and self.closure_is_batch):
            self._before_update()
        self._is_in_wrapper = True
        try:
            result = step()
        finally:
            self._is_in_wrapper = False
        self._after_update(optimizer)
        return result

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def _run_closure(self, closure: Call) -> Any:
        if self._is_training and not self._is_judged:
            self._edits.open()
        loss = closure()
        self._before_update()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_update(self) -> None:
        if self._is_training and not self._is_judged:
            start, self._is_judged = time.perf_counter(), True
            self._edits.close()
            self._edits.judge(self._moment)
            self._count_watching(start)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_update(self, optimizer: Optimizer) -> None:
        if not self._is_training:
            return
        if not self._is_judged:  # The closure was never called.
            self._before_update()
        self._is_judged = False
        self._have_stepped.add(optimizer)
        self._by_hand.rule_out()
        self._batches_without_step = 0
        self.on_update()
        self._updates_in_batch += 1
        # The parameters of an optimizer that is never stepped go along, in case they are trained by hand.
        idle = set(self._optimizers) - self._have_stepped if self._exchanger.steps > _BATCHES_BEFORE_IDLE else ()
        self._exchange({optimizer, *idle})
        start = time.perf_counter()
        self._edits.open()
        self._count_watching(start)

    def _after_batch_without_step(self, stepped: Collection[Optimizer]) -> None:
        """The worker may be updating its weights by hand, or only using them, as an actor does."""
        edits, by_hand = self._edits, self._by_hand
        self._batches_without_step += 1
        if self._watches:
            by_hand.after_batch_without_step()
        if by_hand.are_found or not self._watches:
            edits.stop_watching()
            if self._model.has_copies:
                edits.judge(self._moment)
            self._exchange(stepped)
            return
        if by_hand.are_suspected or (edits.measures and self._batches_without_step < _BATCHES_BEFORE_IDLE):
            self._exchanger.count_step(stepped)  # The user's constraints wouldn't follow an exchange here.
        else:
            edits.close()
            edits.judge(self._moment)
            self._exchange(stepped)
            edits.open()
        by_hand.before_batch()

    def _exchange(self, stepped: Collection[Optimizer]) -> None:
        self._has_flushed = False
        self._foreign.after_step(stepped)
        lanes, edits = self._exchanger.count_step(stepped), self._edits
        if (lanes or edits.has_news(stepped)) and self._foreign.can_judge(self._model):
            with self._timed():
                with self._foreign.following(self._model):
                    has_ended = self._exchanger.advance(lanes, edits.calm)
                    if edits.has_news(stepped):
                        edits.after_exchange(stepped)
                if has_ended:
                    self._state.exchange()
        edits.leave_to_optimizers(self._foreign.copied_parameters())

    def _count_watching(self, start: float) -> None:
        stats, seconds = self._team.stats, time.perf_counter() - start
        stats.exchanging += seconds
        stats.watching += seconds

    @contextmanager
    def _timed(self) -> Iterator[None]:
        """Under manual optimisation, a step runs inside the module's autocast."""
        start, device = time.perf_counter(), self._model.device.type
        is_casting = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if is_casting else nullcontext():
            yield
        self._team.stats.exchanging += time.perf_counter() - start
