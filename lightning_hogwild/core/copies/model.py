"""Ties each tensor of a worker's module to the shared model."""

import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, SparseAdam

from lightning_hogwild.core.copies.aliases import Aliases, FrozenParameters
from lightning_hogwild.core.copies.exchanger import Exchanger
from lightning_hogwild.core.copies.inventory import TensorRef, find_tensors, fingerprint
from lightning_hogwild.core.copies.layout import arena_order
from lightning_hogwild.core.copies.non_finite import NonFiniteCheck
from lightning_hogwild.core.memory.arena import LARGE, Arena, TensorSpec
from lightning_hogwild.core.memory.locks import ShouldRetry
from lightning_hogwild.core.options import Options
from lightning_hogwild.core.workers.control import Field
from lightning_hogwild.core.workers.team import Team


class SharedModel:
    """An update reaches the other workers in one of two ways.

    An alias lies in the shared model, so the optimizer writes there, and the others read it at once. Every
    other tensor is a local copy, whose changes the :attr:`exchanger` merges. A frozen parameter on the CPU gets its
    local copy only when it is first written.
    """

    arena: Arena
    """The shared model's memory. It is made anew when the module's tensors change in number, shape or type."""
    non_finite: NonFiniteCheck
    _aliases: Aliases
    _frozen: FrozenParameters

    def __init__(
        self, module: nn.Module, team: Team, options: Options, device: torch.device, to_nodes: Callable[[Arena], None]
    ) -> None:
        self.module, self._team, self._options, self.device = module, team, options, device
        self._to_nodes = to_nodes
        self.exchanger = Exchanger(team, options, device)
        self.refs: dict[str, TensorRef] = {}
        self._specs: dict[str, TensorSpec] | None = None
        self._needs_copy: set[str] = set()  # Aliases and frozen parameters that some worker has had to copy.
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

    def locked(self, should_retry: ShouldRetry | None = None) -> AbstractContextManager[bool]:
        """Keeps all other workers' exchanges out, and says whether it does. By default it waits until it can."""
        locks, whole = self.arena.locks, self.arena.shared_bytes()
        return locks.attempt_in_pieces(locks.range_of(whole), should_retry or self._team.keep_waiting_for_lock)

    def stepped_names(self) -> set[str]:
        tensors = {name: ref.tensor for name, ref in self.refs.items()}
        return {name for name, tensor in tensors.items() if tensor.requires_grad and self.exchanger.is_stepped(tensor)}

    def broadcast(self, *, with_unsaved_buffers: bool = False) -> None:
        """Gives all workers rank 0's values, within a meeting point. All workers call it."""
        self._publish(find_tensors(self.module))
        self.arena.make_private()
        self._tied_to = []  # Makes `start` tie the tensors again, and check for lazy parameters.
        if with_unsaved_buffers:
            self._broadcast_unsaved_buffers()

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
        size = sum(spec.numel * spec.dtype.itemsize for spec in self.arena.specs.values())
        unit, factor = next((one for one in (("GB", 1e9), ("MB", 1e6)) if size >= one[1]), ("kB", 1e3))
        return f"{how or 'buffers'}, period {self.exchanger.period}, shared model of {size / factor:.1f} {unit}"

    def after_batch(self, *, optimized: bool) -> None:
        """No exchange looks at an alias, so nothing else would notice one that has gone wrong."""
        if moved := self._aliases.write_back(may_train_moved=self._options.local_copy is None):
            self._give_up(moved)
            warnings.warn(
                f"The sparse table '{moved[0].name}' was given other memory, as by `p.data = ...`. That has erased the "
                "other workers' updates to it during this one batch, and it goes on as a local copy. Change it in "
                "place, or pass `local_copy=True`.",
                stacklevel=1,
            )
        if optimized:
            self.non_finite.after_step()

    def copy_written(self, *, thorough: bool = False) -> set[str]:
        """Makes local copies of the frozen parameters that this worker has written or unfrozen. Returns the written."""
        frozen = self._frozen
        suspects = (frozen.refs if thorough else frozen.suspects()) if frozen.refs else []
        if not (suspects := [ref for ref in suspects if frozen.is_written(ref) or ref.tensor.requires_grad]):
            return set()
        with self.locked():  # Another worker's write that is under way would look like this one's.
            written = {ref.name: ref.tensor.data.clone() for ref in suspects if frozen.is_written(ref)}
            self.copy_frozen([ref.name for ref in suspects if ref.name in written or ref.tensor.requires_grad])
        for name, values in written.items():
            self.refs[name].tensor.data.copy_(values)
        return set(written)

    def copy_frozen(self, names: Collection[str]) -> None:
        """Goes on with local copies of those among the names that have none, starting from the shared values."""
        if refs := [ref for ref in self._frozen.refs if ref.name in names]:
            self._frozen = FrozenParameters([ref for ref in self._frozen.refs if ref.name not in names], self.arena)
            self._copy_from_now_on(refs)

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
        self._needs_copy = set().union(*self._team.gather(self._needs_copy))
        if self._needs_copy & (self.refs.keys() - self._copied.keys()):
            self._tied_to = []  # All workers go on with local copies of them, so that a table can be exchanged by rows.

    def enter_meeting(self) -> None:
        """Gives the module the shared values, in private memory. All workers call it, after :meth:`end_training`."""
        self.arena.make_private()
        self.exchanger.pull()
        self.non_finite.scan(own_part=True)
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
        values = {}
        for name, ref in find_tensors(self.module).items():
            if name in self.arena.specs:
                values[id(ref.tensor)] = shared = self.arena.shared(name).clone()
                values.update({id(view): shared.as_strided(view.shape, view.stride()) for view in ref.views})
        return values

    def release(self) -> None:
        """Makes the module an ordinary one again, with the values that it has now."""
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
            self._copy_from_now_on(aliases)

    def _copy_from_now_on(self, refs: list[TensorRef]) -> None:
        self._needs_copy.update(ref.name for ref in refs)
        self.exchanger.add(refs)

    def _needs_new_arena(self, refs: dict[str, TensorRef] | None) -> bool:
        return refs is not None and _specs_of(refs) != self._specs

    def _publish(self, refs: dict[str, TensorRef] | None) -> None:
        """Writes rank 0's tensors to the shared model, and ties every worker's to it. None keeps the last ties."""
        team = self._team
        # This also waits for all workers before the first write, which their private windows would show.
        if any(team.wait_and_gather(self._needs_new_arena(refs)).values()):
            refs = self._adopt_rank_zero_layout(find_tensors(self.module))
            in_order = dict(sorted(refs.items(), key=lambda item: arena_order(item[1])))
            arena = Arena(team.gather(_specs_of(in_order))[0], team.node.rank, team.node.gather)
            self.exchanger.move_to(arena)
            team.barrier()
        else:
            arena = self.arena
        if team.rank == 0:
            values = {name: ref.tensor.data for name, ref in (self.refs if refs is None else refs).items()}
            for name, value in values.items() if refs else ():
                # After `a.data, b.data = b.data, a.data`, writing `a` would change what `b` is read from.
                if arena.is_in_window(value) and value.data_ptr() not in arena.addresses(name):
                    values[name] = value.clone()
            for name, value in values.items():
                arena.shared(name).copy_(value)
        self._to_nodes(arena)
        team.barrier()
        arena.make_shared()
        if refs is not None:
            self._map(refs, arena)
        self.exchanger.tie(self._copied, self._owners, self._distrusted)
        self.exchanger.pull()
        if refs is not None:
            self._tied_to = fingerprint(self.module)

    def _map(self, refs: dict[str, TensorRef], arena: Arena) -> None:
        for ref in refs.values():
            ref.sparse |= isinstance(self._owners.get(id(ref.tensor)), SparseAdam)
        aliased = {name: ref for name, ref in refs.items() if self._is_alias(ref, self._distrusted)}
        is_default = self._options.local_copy is None
        frozen = [ref for ref in refs.values() if is_default and ref.is_frozen and ref.tensor.is_cpu]
        self._unmap(torch.clone, kept={id(ref.tensor) for ref in (*aliased.values(), *frozen)})
        self.arena, self.refs, self._specs = arena, refs, arena.specs
        for ref in frozen:  # One with a local copy stays there too, so that the user's views of it stay good.
            ref.point_at(arena.window(ref.name, copy_on_write=True))
        unwritten = {ref.name: ref for ref in frozen if ref.name not in self._needs_copy}
        self._copied = {name: ref for name, ref in refs.items() if name not in aliased and name not in unwritten}
        self._aliases, self._frozen = (
            Aliases([*aliased.values()], arena),
            FrozenParameters([*unwritten.values()], arena),
        )
        self.non_finite = NonFiniteCheck(self._aliases.refs, arena, self._team)

    def _is_alias(self, ref: TensorRef, distrusted: Collection[int]) -> bool:
        tensor = ref.tensor
        if self._options.local_copy is not None:
            return not self._options.local_copy and ref.is_trainable and tensor.is_cpu
        # Copying a large table is costly, so it stays an alias until its optimizer is seen to overwrite it.
        needs_copy = ref.name in self._needs_copy or (id(tensor) in distrusted and tensor.nbytes < LARGE)
        return ref.sparse and tensor.requires_grad and tensor.is_cpu and not needs_copy

    def _broadcast_unsaved_buffers(self) -> None:
        """Non-persistent buffers aren't shared. As under DDP they start as rank 0's, since some are random."""
        skipped = {*self.refs, *getattr(self.module, "_ddp_params_and_buffers_to_ignore", ())}
        buffers = {
            name: buffer.detach()
            for name, buffer in self.module.named_buffers()
            if name not in skipped and not nn.parameter.is_lazy(buffer) and buffer.layout == torch.strided
        }
        for name in self._team.gather(list(buffers))[0]:
            first = self._team.gather(buffers[name].to("cpu", copy=True) if self._team.rank == 0 else None)[0]
            mine = buffers.get(name)
            if first is not None and mine is not None and _fits_but_differs(mine, first):
                mine.copy_(first)

    def _adopt_rank_zero_layout(self, refs: dict[str, TensorRef]) -> dict[str, TensorRef]:
        """Resizes buffers to rank 0's, and refuses parameters that differ."""
        own = {name: (TensorSpec.of(ref.tensor), ref.is_parameter) for name, ref in refs.items()}
        layouts = self._team.gather_by_rank(own)
        for rank, layout in layouts.items():
            for name in sorted(layout.keys() | layouts[0].keys()):
                here, there = layout.get(name), layouts[0].get(name)
                if here != there and any(entry[1] for entry in (here, there) if entry):
                    raise ValueError(
                        f"The parameter '{name}' differs between workers: {there and there[0]} on rank 0, "
                        f"{here and here[0]} on rank {rank}. Build the same model in every worker."
                    )
        for name, (spec, _) in layouts[0].items():
            if name not in refs or not spec.fits(refs[name].tensor):
                path, _, key = name.rpartition(".")
                self.module.get_submodule(path).register_buffer(key, spec.empty(self.device))
        refs = find_tensors(self.module)
        return {name: refs[name] for name in layouts[0]}


def _owners_in(optimizers: Sequence[Optimizer]) -> dict[int, Optimizer]:
    return {id(p): optimizer for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}


def _specs_of(refs: dict[str, TensorRef]) -> dict[str, TensorSpec]:
    return {name: TensorSpec.of(ref.tensor) for name, ref in refs.items()}


def _fits_but_differs(tensor: Tensor, values: Tensor) -> bool:
    return TensorSpec.of(values).fits(tensor) and not tensor.cpu().equal(values)
