"""One worker's ties to the shared model, through a whole run."""

import time
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, SparseAdam

from lightning_hogwild.sharing.arena import Arena, Form
from lightning_hogwild.sharing.control import Field
from lightning_hogwild.sharing.health import Probe, first_with_nan
from lightning_hogwild.sharing.inventory import Place, require_materialized, take_inventory
from lightning_hogwild.sharing.merge import NotFiniteError, Rule
from lightning_hogwild.sharing.optimizer_state import SharedOptimizerState
from lightning_hogwild.sharing.options import Options
from lightning_hogwild.sharing.tally import Tally
from lightning_hogwild.sharing.team import Team
from lightning_hogwild.sharing.ties import Alias, BufferCopy, Copy, LocalCopy
from lightning_hogwild.sharing.transfer import transfer_for


class SharedModel:
    """Ties a module to the model that all workers train.

    Workers alternate between two states. After :meth:`part` each trains at its own pace and calls :meth:`end_batch`.
    After :meth:`exchange` and :meth:`join` all hold equal values in private memory: that is a meeting point. What
    rank 0's module holds when it ends, new layers included, is what all go on with.
    """

    def __init__(self, module: nn.Module, team: Team, options: Options, device: torch.device) -> None:
        self._module, self._team, self._options, self._device = module, team, options, device
        self._period = options.period(team.size)
        self._rule = Rule(options.merge, team.size, self._period)
        self._transfer = transfer_for(device)
        self._arena: Arena | None = None
        self._aliases: list[Alias] = []
        self._copies: dict[str, Copy] = {}
        self._optimizers: Sequence[Optimizer] = ()
        self._phase = team.rank * self._period // team.size  # Two that exchange at once miss each other's change.
        self._steps = self._steps_merged = self._others_steps_seen = 0
        self._optimizer_state = SharedOptimizerState(team, options.share_optimizer_state)
        self.tally = Tally()
        self.level()

    @property
    def has_trained(self) -> bool:
        return bool(self._steps or any(self._team.control.column(Field.MERGED)))

    def level(self) -> None:
        """Gives all workers rank 0's values, within a meeting point. All workers call it."""
        self._publish().make_private()

    def part(self, optimizers: Sequence[Optimizer]) -> None:
        """Ends a meeting point. All workers call it."""
        require_materialized(self._module)
        self._optimizers = optimizers
        self._probe = Probe(self._publish(), self._aliases)
        aliased = {alias.place.name: alias.place for alias in self._aliases}
        copied = {name: copy.place for name, copy in self._copies.items()}
        self._optimizer_state.part(optimizers, {**aliased, **copied}, aliased)
        self.tally.has_local_copies = any(isinstance(copy, LocalCopy) for copy in self._copies.values())
        self._team.meet(None)  # A fast worker must not train while another still pulls.

    def end_batch(self, stepped: bool) -> None:
        """Checks the ties, and exchanges if the optimizer has stepped often enough. Never waits."""
        for alias in self._aliases:
            place, tensor = alias.place, alias.tensor
            if tensor.data_ptr() != alias.address or place.store.get(place.key) is not tensor:
                _raise_untied(place, tensor)
        if not stepped:
            return
        self._steps += 1
        if self._probe.suspects_nan() and (spoilt := first_with_nan(self._aliases)):
            self._raise_spoilt(spoilt)
        if (self._steps + self._phase) % self._period == 0:
            self.exchange()

    def exchange(self) -> None:
        """Brings this worker's changes to the shared model, and takes the others'. Never waits for them."""
        start, tally = time.perf_counter(), self.tally
        copies = self._download()
        own, others = self._steps - self._steps_merged, self._count_others_steps()
        self._rule.begin(own, others)
        for copy in copies:
            try:
                copy.merge()
            except NotFiniteError:
                raise FloatingPointError(
                    f"Rank {self._team.rank}'s update made the parameter '{copy.place.name}' NaN or infinite. "
                    f"Those values were kept out of the shared model. {_NAN_REMEDY}"
                ) from None
        self._optimizer_state.exchange()
        self._steps_merged = self._steps
        self._team.control.set(Field.MERGED, self._steps)
        tally.updates += own
        tally.missed += others * (own if tally.has_local_copies else min(own, 1))
        tally.exchanging += time.perf_counter() - start

    def join(self) -> None:
        """Starts a meeting point. All workers call it, once all have made their last exchange."""
        assert self._arena is not None
        self._arena.make_private()
        self.pull()
        self._optimizer_state.join()
        if spoilt := first_with_nan(self._aliases[self._team.rank :: self._team.size]):
            raise FloatingPointError(
                f"Rank {self._team.rank} found NaN in the shared parameter '{spoilt.place.name}'. {_NAN_REMEDY} "
                "`HogwildStrategy(local_copy=True)` stops at the worker and the step that cause it."
            )
        places = take_inventory(self._module)
        for name, place in places.items():
            if place.is_parameter and name not in self._arena.forms:
                raise RuntimeError(
                    f"The parameter '{name}' was added inside a training step, so no other worker saw its updates. "
                    "Add it in `setup`, `configure_model` or `on_train_epoch_start`."
                )
        if any(self._team.gather(_forms(places) != self._arena.forms)):  # A buffer is new, or has another size.
            self.level()

    def pull(self) -> None:
        """Takes the shared model's values into the local copies."""
        for copy in self._download():
            copy.pull()
        self._count_others_steps()

    def pull_optimizer_state(self) -> None:
        """Lets this worker's optimizers show the shared state, for a checkpoint between meeting points."""
        self._optimizer_state.pull()

    def is_spoilt(self) -> bool:
        """Whether NaN has reached the shared model."""
        return first_with_nan(self._aliases) is not None

    def release(self) -> None:
        """Makes the module an ordinary one again, with the values that it has now."""
        self._transfer.wait()
        self._optimizer_state.release()
        for alias in self._aliases:
            alias.release()
        self._aliases, self._copies, self._arena = [], {}, None
        vars(self).pop("_probe", None)

    def _publish(self) -> Arena:
        """Writes rank 0's tensors to the shared model, and ties every worker's to it."""
        team = self._team
        places = take_inventory(self._module)
        forms = _forms(places)
        arena = self._arena
        # This waits for all workers before the first write: a private view is no snapshot.
        if any(team.meet(arena is None or forms != arena.forms)) or arena is None:
            places = self._adopt_rank_zero_layout(places)
            arena = Arena(team.gather(forms)[0], team.rank, team.gather)
            self._copies = {}
        self._transfer.wait()
        if team.rank == 0:
            for name, place in places.items():
                arena.shared(name).copy_(place.tensor.detach())
        team.meet(None)
        arena.make_shared()
        self._arena = arena
        self._tie(places, arena)
        self.pull()
        return arena

    def _adopt_rank_zero_layout(self, places: dict[str, Place]) -> dict[str, Place]:
        """Resizes buffers to rank 0's, and refuses parameters that differ."""
        mine = {name: (Form.of(place.tensor), place.is_parameter) for name, place in places.items()}
        layouts = self._team.gather(mine)
        for rank, layout in enumerate(layouts):
            for name in sorted(layout.keys() | layouts[0].keys()):
                here, there = layout.get(name), layouts[0].get(name)
                if here != there and any(entry[1] for entry in (here, there) if entry):
                    raise ValueError(
                        f"The parameter '{name}' differs between workers: {there and there[0]} on rank 0, "
                        f"{here and here[0]} on rank {rank}. Build the same model in every worker."
                    )
        for name, (form, _) in layouts[0].items():
            if name not in places or not form.fits(places[name].tensor):
                path, _, key = name.rpartition(".")
                self._module.get_submodule(path).register_buffer(key, form.empty(self._device))
        places = take_inventory(self._module)
        return {name: places[name] for name in layouts[0]}

    def _tie(self, places: dict[str, Place], arena: Arena) -> None:
        owners = {id(p): opt for opt in self._optimizers for group in opt.param_groups for p in group["params"]}
        known, self._copies, self._aliases = self._copies, {}, []
        for name, place in places.items():
            tensor = place.tensor
            owner = owners.get(id(tensor))
            place.sparse |= isinstance(owner, SparseAdam)
            trainable = place.is_parameter and (tensor.is_floating_point() or tensor.is_complex())
            frozen = owner is None and not tensor.requires_grad
            if trainable and self._options.aliases(tensor.device, self._team.size, place.sparse or frozen):
                self._aliases.append(Alias(place, arena))
                continue
            copy = known.get(name)
            if copy is None or copy.tensor is not tensor or copy.place.store is not place.store:
                args = (place, arena, self._transfer)
                copy = LocalCopy(*args, self._rule) if trainable else BufferCopy(*args)
            if isinstance(copy, LocalCopy):
                copy.merger.optimized = owner is not None
            self._copies[name] = copy
        # Parameters go first, so that a bad update stops the exchange before its statistics enter a buffer.
        self._copies = dict(sorted(self._copies.items(), key=lambda item: not item[1].place.is_parameter))

    def _download(self) -> list[Copy]:
        """The copies that can be exchanged, ready on the host. A resized buffer stays private until they meet."""
        ready = []
        for copy in self._copies.values():
            place = copy.place
            tensor = place.store.get(place.key)
            fits = copy.form.fits(tensor)
            if place.is_parameter and not (fits and tensor is copy.tensor):
                _raise_untied(place, copy.tensor)
            if fits:
                copy.download()
                ready.append(copy)
        self._transfer.wait()
        return ready

    def _count_others_steps(self) -> int:
        """The steps that the other workers have merged since the last count."""
        merged = self._team.control.column(Field.MERGED)
        before, self._others_steps_seen = self._others_steps_seen, sum(merged) - merged[self._team.rank]
        return self._others_steps_seen - before

    def _raise_spoilt(self, alias: Alias) -> NoReturn:
        gradient = alias.tensor.grad
        if gradient is None or (gradient._values() if gradient.is_sparse else gradient).isfinite().all():
            time.sleep(1)  # Probably another worker's doing: let that one say so first.
        self._team.check()
        raise FloatingPointError(
            f"The shared parameter '{alias.place.name}' is NaN after rank {self._team.rank}'s update. {_NAN_REMEDY} "
            "`HogwildStrategy(local_copy=True)` keeps such an update out of the shared model."
        )


_NAN_REMEDY = "Check the data and the loss, lower the learning rate, or clip gradients."


def _forms(places: dict[str, Place]) -> dict[str, Form]:
    return {name: Form.of(place.tensor) for name, place in places.items()}


def _raise_untied(place: Place, tied: Tensor) -> NoReturn:
    remedy = "Change it in place (`p.data.copy_(new)`), or in a hook between epochs."
    if place.store.get(place.key) is tied:
        remedy += " If its shape and type stay the same, `HogwildStrategy(local_copy=True)` works too."
    raise RuntimeError(
        f"The parameter '{place.name}' was moved or replaced inside a training step, by `.to()`, `p.data = ...` or "
        f"the like, so its updates no longer reach the shared model. {remedy}"
    )
