"""Ties each tensor of a worker's module to the shared model."""

import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, SparseAdam

from lightning_hogwild.core.copies.aliases import Aliases
from lightning_hogwild.core.copies.exchanger import Exchanger
from lightning_hogwild.core.copies.inventory import TensorRef, find_opaque, find_tensors, fingerprint
from lightning_hogwild.core.copies.layout import arena_order
from lightning_hogwild.core.copies.non_finite import NonFiniteCheck
from lightning_hogwild.core.frozen.dormant import may_be_dormant
from lightning_hogwild.core.frozen.handler import FrozenParameters
from lightning_hogwild.core.frozen.opaque import OpaqueTensors
from lightning_hogwild.core.memory.arena import LARGE, Arena, TensorSpec
from lightning_hogwild.core.options import Options
from lightning_hogwild.core.rank_zero import adopt_layout, sync_unsaved_buffers
from lightning_hogwild.core.workers.control import Field
from lightning_hogwild.core.workers.team import Team


class _Report(NamedTuple):
    needs_new_arena: bool
    may_be_dormant: set[str]
    has_opaque: bool


class SharedModel:
    """An update reaches the other workers in one of two ways.

    An alias lies in the shared model, so the optimizer writes there, and the others read it at once. Every
    other tensor is a local copy, whose changes the :attr:`exchanger` merges. A :attr:`frozen` parameter gets its
    local copy only when it is first changed.
    """

    arena: Arena
    """The shared model's memory. It is made anew when the module's tensors change in number, shape or type."""
    non_finite: NonFiniteCheck
    frozen: FrozenParameters
    _aliases: Aliases

    def __init__(
        self, module: nn.Module, team: Team, options: Options, device: torch.device, to_nodes: Callable[[Arena], None]
    ) -> None:
        self.module, self._team, self._options, self.device = module, team, options, device
        self._to_nodes = to_nodes
        self.exchanger = Exchanger(team, options, device)
        self.refs: dict[str, TensorRef] = {}
        self._specs: dict[str, TensorSpec] | None = None
        self._undo_check = ExitStack()
        self._opaque, self._has_opaque = OpaqueTensors(module, team), False
        self._distrusted: Collection[int] = ()
        self._owners: dict[int, Optimizer] = {}  # By the id of a parameter.
        self._tied_to: list[object] = []  # The module's fingerprint when it was last tied.
        self.broadcast(with_unsaved_buffers=True)

    @property
    def has_trained(self) -> bool:
        return bool(self.exchanger.steps or any(self._team.control.column(Field.MERGED)))

    @property
    def aliased_names(self) -> set[str]:
        return {ref.name for ref in self._aliases.refs}

    @property
    def has_copies(self) -> bool:
        """Whether any tensor is a local copy, or becomes one when it is written."""
        return len(self.refs) > len(self._aliases.refs)

    def stepped_names(self) -> set[str]:
        tensors = {name: ref.tensor for name, ref in self.refs.items()}
        return {name for name, tensor in tensors.items() if tensor.requires_grad and self.exchanger.is_stepped(tensor)}

    def broadcast(self, *, with_unsaved_buffers: bool = False) -> None:
        """Gives all workers rank 0's values, within a meeting point. All workers call it."""
        self._publish(find_tensors(self.module))
        self.arena.make_private()
        self._tied_to = []  # Makes `start` tie the tensors again, and check for lazy parameters.
        if with_unsaved_buffers:
            sync_unsaved_buffers(self.module, self.refs, self._team)

    def write_on_rank_zero(self, function: Callable[[], None]) -> None:
        """Lets the function write the aliases in the shared model itself, to copy no page. All workers call it."""
        self._team.roll_calls.barrier()
        if self._team.rank == 0:
            self.arena.make_shared()
            function()
        self.broadcast()

    def start(self, optimizers: Sequence[Optimizer], distrusted: Collection[int]) -> None:
        """Ends a meeting point. ``distrusted`` holds the ids of the parameters that an optimizer might overwrite."""
        owners = _owners_in(optimizers)
        self.exchanger.separate(optimizers)
        unchanged = owners == self._owners and fingerprint(self.module) == self._tied_to
        self._owners, self._distrusted = owners, distrusted
        self._publish(None if unchanged else find_tensors(self.module, refuse_lazy=True))
        self.non_finite.count_infinities()

    def describe(self, distrusted: Collection[int]) -> str:
        """How the parameters will be shared once the optimizers train them."""
        kinds = {self._is_alias(ref, distrusted) for ref in self.refs.values() if ref.tensor.requires_grad}
        how = " and ".join(name for kind, name in ((True, "aliases"), (False, "local copies")) if kind in kinds)
        specs = self.arena.specs
        size = sum(spec.numel * spec.dtype.itemsize for name, spec in specs.items() if name not in self.arena.dormant)
        unit, factor = next((one for one in (("GB", 1e9), ("MB", 1e6)) if size >= one[1]), ("kB", 1e3))
        return f"{how or 'buffers'}, period {self.exchanger.period}, shared model of {size / factor:.1f} {unit}"

    def after_batch(self, *, optimized: bool) -> None:
        """No exchange looks at an alias, so nothing else would notice one that has gone wrong."""
        if moved := self._aliases.write_back(may_train_moved=self._options.local_copy is not False):
            self._give_up(moved)
            warnings.warn(
                f"The sparse table '{moved[0].name}' was given other memory, as by `p.data = ...`. That has erased the "
                "other workers' updates to it during this one batch, and it goes on as a local copy. Change it in "
                "place, or pass `local_copy=True`.",
                stacklevel=1,
            )
        if optimized:
            self._opaque.require_frozen()
            self.non_finite.after_step()

    def give_up_aliases(self, parameters: Iterable[Tensor], reason: str) -> None:
        unsafe = set(map(id, parameters))
        self._give_up(refs := [ref for ref in self._aliases.refs if id(ref.tensor) in unsafe])
        if refs and self._options.local_copy is False:
            raise ValueError(
                f"`local_copy=False` can't train '{refs[0].name}', because {reason}, and would erase the other "
                "workers' updates with it. Leave `local_copy` out, or pass `local_copy=True`."
            )

    def end_training(self) -> None:
        """Brings the last changes to the shared model. All workers call it, once all have flushed."""
        self.exchanger.flush_kept()
        woken = (self.refs[name] for name in self.frozen.woken_on_host)
        # A host table that was unfrozen has needed its local copy only until now.
        thawed = {ref.name for ref in woken if self._is_host_table(ref) and ref.tensor.requires_grad}
        self.frozen.woken_on_host.clear()
        reports = self._team.gather((self.exchanger.added - thawed, self.frozen.cast_names))
        self.exchanger.added, cast = (set().union(*names) for names in zip(*reports, strict=True))
        self.frozen.end_training(cast)
        if self.exchanger.added & (self.refs.keys() - self._copied.keys()):
            self._tied_to = []  # All workers go on with local copies of them, so that a table can be exchanged by rows.

    def enter_meeting(self) -> None:
        """Gives the module the shared values, in private memory. All workers call it, after :meth:`end_training`."""
        self.arena.make_private()
        self.exchanger.pull()
        self.non_finite.scan(own_part=True)
        if self._has_opaque:
            self._opaque.take_changes()
        refs = None if fingerprint(self.module) == self._tied_to else find_tensors(self.module)
        for name, ref in (refs or {}).items():
            if ref.is_parameter and name not in self.arena.specs:
                raise RuntimeError(
                    f"The parameter '{name}' was added inside a training step, so no other worker saw its updates. "
                    "Add it in `setup`, `configure_model` or `on_train_epoch_start`."
                )
        if any(self._team.gather(self._needs_new_arena(refs))):  # A buffer is new, or has another size.
            self.broadcast()

    def on_host(self) -> dict[int, Tensor]:
        """The shared model's values, by the id of the module's tensor. It reads nothing from a device."""
        values, empty = {}, self.arena.dormant - self.frozen.dormant.filled()
        for name, ref in find_tensors(self.module).items():
            if name in self.arena.specs and name not in empty:
                values[id(ref.tensor)] = shared = self.arena.shared(name).clone()
                values.update({id(view): shared.as_strided(view.shape, view.stride()) for view in ref.views})
        return values

    def digests(self) -> dict[int, int]:
        """Those of the dormant parameters, by the id of the module's tensor. It reads nothing from a device."""
        return {id(self.refs[name].tensor): value for name, value in self.frozen.dormant.digests.items()}

    def release(self) -> None:
        """Makes the module an ordinary one again, with the values that it has now."""
        self._undo_check.close()
        self._unmap(self.arena.hand_over)
        self.exchanger.release()

    def _unmap(self, own_memory: Callable[[Tensor], Tensor], kept: Collection[int] = ()) -> None:
        for ref in self.refs.values():
            if (
                (tensor := ref.store.get(ref.key)) is not None
                and id(tensor) not in kept
                and self.arena.is_in_window(tensor)
            ):
                ref.point_at(own_memory(tensor.data))

    def _give_up(self, aliases: list[TensorRef]) -> None:
        if aliases:
            for ref in aliases:
                ref.point_at(ref.tensor.data.clone())
            self._aliases = Aliases(
                [ref for ref in self._aliases.refs if self.arena.is_in_window(ref.tensor)], self.arena
            )
            self.exchanger.add(aliases)

    def _needs_new_arena(self, refs: dict[str, TensorRef] | None) -> bool:
        return refs is not None and _specs_of(refs) != self._specs

    def _publish(self, refs: dict[str, TensorRef] | None) -> None:
        """Writes rank 0's tensors to the shared model, and ties every worker's to it. None keeps the last ties."""
        team = self._team
        has_opaque = self._has_opaque if refs is None else bool(find_opaque(self.module))
        own = _Report(
            self._needs_new_arena(refs), self._may_be_dormant(self.refs if refs is None else refs), has_opaque
        )
        # This also waits for all workers before the first write, which their private windows would show.
        reports = team.roll_calls.gather(own).values()
        dormant = set.intersection(*(report.may_be_dormant for report in reports))
        if any(report.needs_new_arena for report in reports) or dormant != self.arena.dormant:
            refs = adopt_layout(self.module, self.device, team)
            arena = self._new_arena(refs, dormant)
        else:
            arena = self.arena
        if team.rank == 0:
            tensors = (self.refs if refs is None else refs).items()
            values = {name: ref.tensor.data for name, ref in tensors if name not in arena.dormant}
            for name, value in values.items() if refs else ():
                # After `a.data, b.data = b.data, a.data`, writing `a` would change what `b` is read from.
                if arena.is_in_window(value) and value.data_ptr() not in arena.addresses(name):
                    values[name] = value.clone()
            for name, value in values.items():
                arena.write(name, value)
        self._to_nodes(arena)
        team.roll_calls.barrier()
        arena.make_shared()
        if refs is not None:
            self._map(refs, arena)
        self.exchanger.tie(self._copied, self._owners, self._distrusted)
        self.exchanger.pull()
        self.frozen.dormant.sync_with_rank_zero(self.refs)
        self._has_opaque = any(report.has_opaque for report in reports)
        if self._has_opaque:
            self._opaque.sync_with_rank_zero()
        if refs is not None:
            self._tied_to = fingerprint(self.module)

    def _may_be_dormant(self, refs: dict[str, TensorRef]) -> set[str]:
        names = {name for name, ref in refs.items() if may_be_dormant(ref)} - self.exchanger.added
        return set() if self._options.local_copy else names

    def _new_arena(self, refs: dict[str, TensorRef], dormant: set[str]) -> Arena:
        team, in_order = self._team, dict(sorted(refs.items(), key=lambda item: arena_order(item[1])))
        specs = team.gather(_specs_of(in_order))[0]
        unpinned = set.intersection(*team.gather({name for name, ref in refs.items() if ref.tensor.is_cpu}))
        arena = Arena(specs, team.node.rank, team.node.gather, unpinned=unpinned, dormant=dormant)
        self.exchanger.move_to(arena)
        self.frozen = FrozenParameters(arena, self.exchanger, team)
        team.roll_calls.barrier()
        return arena

    def _map(self, refs: dict[str, TensorRef], arena: Arena) -> None:
        for ref in refs.values():
            ref.sparse |= isinstance(self._owners.get(id(ref.tensor)), SparseAdam)
        aliased = {name: ref for name, ref in refs.items() if self._is_alias(ref, self._distrusted)}
        is_default = self._options.local_copy is None
        on_host = [ref for name, ref in refs.items() if ref.tensor.is_cpu and name not in aliased]
        frozen = [ref for ref in on_host if ref.is_frozen and (is_default or self._is_host_table(ref))]
        self._unmap(torch.clone, kept={id(ref.tensor) for ref in (*aliased.values(), *frozen)})
        self.arena, self.refs, self._specs = arena, refs, arena.specs
        for ref in frozen:  # One with a local copy stays there too, so that the user's views of it stay good.
            ref.point_at(arena.window(ref.name, copy_on_write=True))
        unwritten = {ref.name: ref for ref in frozen if ref.name not in self.exchanger.added}
        without_copy = {*aliased, *unwritten, *arena.dormant}
        self._copied = {name: ref for name, ref in refs.items() if name not in without_copy}
        self._aliases = Aliases([*aliased.values()], arena)
        self.frozen.map([*unwritten.values()])
        self._undo_check.close()
        by_rows = {name for name, ref in aliased.items() if self._is_host_table(ref)}
        self.non_finite = self._undo_check.enter_context(
            closing(NonFiniteCheck(self._aliases.refs, arena, self._team, by_rows))
        )

    def _is_host_table(self, ref: TensorRef) -> bool:
        return self._options.host_tables and ref.sparse

    def _is_alias(self, ref: TensorRef, distrusted: Collection[int]) -> bool:
        tensor, local_copy = ref.tensor, self._options.local_copy
        if local_copy is not None and not (local_copy and self._is_host_table(ref)):
            return not local_copy and ref.is_trainable and tensor.is_cpu
        # Copying a large table is costly, so it stays an alias until its optimizer is seen to overwrite it.
        needs_copy = ref.name in self.exchanger.added or (id(tensor) in distrusted and tensor.nbytes < LARGE)
        return ref.sparse and tensor.requires_grad and tensor.is_cpu and not needs_copy


def _owners_in(optimizers: Sequence[Optimizer]) -> dict[int, Optimizer]:
    return {id(p): optimizer for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}


def _specs_of(refs: dict[str, TensorRef]) -> dict[str, TensorSpec]:
    return {name: TensorSpec.of(ref.tensor) for name, ref in refs.items()}
