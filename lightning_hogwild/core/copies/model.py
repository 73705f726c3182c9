"""Ties each tensor of a worker's module to the shared model."""

from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, SparseAdam

from lightning_hogwild.core.copies.aliases import Aliases, is_large_table
from lightning_hogwild.core.copies.exchanger import Exchanger
from lightning_hogwild.core.copies.inventory import TensorRef, find_tensors, fingerprint
from lightning_hogwild.core.copies.layout import arena_order
from lightning_hogwild.core.copies.non_finite import NonFiniteCheck
from lightning_hogwild.core.memory.arena import Arena, TensorSpec
from lightning_hogwild.core.options import Options
from lightning_hogwild.core.workers.control import Field
from lightning_hogwild.core.workers.team import Team


class SharedModel:
    """An update reaches the other workers in one of two ways.

    An alias lies in the shared model, so the optimizer writes there, and the others read it at once. Every
    other tensor is a local copy, whose changes the :attr:`exchanger` merges in between steps.
    """

    arena: Arena
    """The shared model's memory. It is made anew when the module's tensors change in number, shape or type."""
    refs: dict[str, TensorRef]
    non_finite: NonFiniteCheck

    def __init__(
        self, module: nn.Module, team: Team, options: Options, device: torch.device, to_nodes: Callable[[Arena], None]
    ) -> None:
        self.module, self._team, self._options, self._device = module, team, options, device
        self._to_nodes = to_nodes
        self.exchanger = Exchanger(team, options, device)
        self._specs: dict[str, TensorSpec] | None = None
        self._aliases = Aliases(team.user_has_communicated, cautious=options.local_copy is None)
        self._unsafe: set[str] = set()  # Parameters whose aliases some worker has given up.
        self._distrusted: Collection[int] = ()
        self._owners: dict[int, Optimizer] = {}  # By the id of a parameter.
        self._tied_to: list[object] = []  # The module's fingerprint when it was last tied.
        self.broadcast(with_unsaved_buffers=True)

    @property
    def has_trained(self) -> bool:
        return bool(self.exchanger.steps or any(self._team.control.column(Field.MERGED)))

    @property
    def aliased_names(self) -> set[str]:
        return self._aliases.names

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
        unchanged = owners == self._owners and fingerprint(self.module) == self._tied_to
        self._owners, self._distrusted = owners, distrusted
        self._publish(None if unchanged else find_tensors(self.module, refuse_lazy=True))
        self.non_finite.count_infinities()
        self._aliases.watch()

    def describe(self, optimizers: Sequence[Optimizer], distrusted: Collection[int]) -> str:
        """How the parameters will be shared once these optimizers train them."""
        owners, period = _owners_in(optimizers), self._options.period(self._team.size, self._device)
        kinds = {self._may_alias(ref, owners, distrusted) for ref in self.refs.values() if ref.is_trainable}
        how = " and ".join(name for kind, name in ((True, "aliases"), (False, "local copies")) if kind in kinds)
        size = sum(spec.numel * spec.dtype.itemsize for spec in self.arena.specs.values())
        unit, factor = next((one for one in (("GB", 1e9), ("MB", 1e6)) if size >= one[1]), ("kB", 1e3))
        return f"{how or 'buffers'}, period {period}, shared model of {size / factor:.1f} {unit}"

    def after_batch(self, *, optimized: bool) -> None:
        """No exchange looks at an alias, so nothing else would notice one that has gone wrong."""
        if given_up := self._aliases.after_batch(optimized=optimized):
            self._copy_from_now_on(given_up)
        if optimized:
            self.non_finite.after_step()

    def flush(self) -> None:
        self._copy_from_now_on(self._aliases.write_back())
        self.exchanger.flush()

    def give_up_aliases(self, parameters: Iterable[Tensor], reason: str) -> None:
        given_up = self._aliases.give_up(parameters, reason)
        self._copy_from_now_on(given_up)
        if given_up and self._options.local_copy is False:
            raise ValueError(
                f"`local_copy=False` can't train '{given_up[0].name}', because {reason}, and would erase the other "
                "workers' updates with it. Leave `local_copy` out, or pass `local_copy=True`."
            )

    def end_training(self) -> None:
        """Brings the last changes to the shared model. All workers call it, once all have flushed."""
        self._aliases.stop_watching()
        self.exchanger.flush_kept()
        unsafe = set().union(*self._team.gather(self._unsafe))
        if not unsafe.isdisjoint(self._aliased):
            self._tied_to = []  # All workers go on with local copies of them, so that a table can be exchanged by rows.
        self._unsafe = unsafe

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
        self._aliases.release()
        self.exchanger.release()

    def _copy_from_now_on(self, refs: list[TensorRef]) -> None:
        if refs:
            self._unsafe.update(ref.name for ref in refs)
            self.exchanger.may_move &= not self._aliases.must_not_move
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
                if arena.is_in_window(value) and value.data_ptr() != arena.window_address(name):
                    values[name] = value.clone()
            for name, value in values.items():
                arena.shared(name).copy_(value)
        self._to_nodes(arena)
        team.barrier()
        arena.make_shared()
        if refs is not None:
            self.arena, self.refs, self._specs = arena, refs, arena.specs
            self._tie_aliases()
        self.exchanger.tie(self._copied, self._owners, self._distrusted)
        self.exchanger.pull()
        if refs is not None:
            self._tied_to = fingerprint(self.module)

    def _tie_aliases(self) -> None:
        owners = self._owners
        for ref in self.refs.values():
            ref.sparse |= isinstance(owners.get(id(ref.tensor)), SparseAdam)
        self._aliased = {name: ref for name, ref in self.refs.items() if self._may_alias(ref, owners, self._distrusted)}
        self._copied = {name: ref for name, ref in self.refs.items() if name not in self._aliased}
        self._aliases.tie(
            self._aliased.values(), self.arena, [ref for ref in self.refs.values() if _is_frozen(ref, owners)]
        )
        self.non_finite = NonFiniteCheck(list(self._aliased.values()), self.arena, self._team)

    def _may_alias(self, ref: TensorRef, owners: Collection[int], distrusted: Collection[int]) -> bool:
        tensor = ref.tensor
        is_unsafe = ref.name in self._unsafe or (id(tensor) in distrusted and not is_large_table(ref))
        if not ref.is_trainable or (self._options.local_copy is None and is_unsafe):
            return False
        return self._options.aliases(tensor.device, self._team.size, ref.sparse or _is_frozen(ref, owners))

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
                self.module.get_submodule(path).register_buffer(key, spec.empty(self._device))
        refs = find_tensors(self.module)
        return {name: refs[name] for name in layouts[0]}


def _owners_in(optimizers: Sequence[Optimizer]) -> dict[int, Optimizer]:
    return {id(p): optimizer for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}


def _is_frozen(ref: TensorRef, owners: Collection[int]) -> bool:
    return ref.is_trainable and not ref.tensor.requires_grad and id(ref.tensor) not in owners


def _specs_of(refs: dict[str, TensorRef]) -> dict[str, TensorSpec]:
    return {name: TensorSpec.of(ref.tensor) for name, ref in refs.items()}


def _fits_but_differs(tensor: Tensor, values: Tensor) -> bool:
    return TensorSpec.of(values).fits(tensor) and not tensor.cpu().equal(values)
