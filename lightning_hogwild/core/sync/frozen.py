"""Parameters that no optimizer trains, quantised ones among them. Each worker has its own, as under DDP."""

from collections.abc import Callable, Collection, Iterable, Mapping

from torch import Tensor, nn

from lightning_hogwild.core.copies.inventory import ignored_names, is_strided
from lightning_hogwild.core.copies.subclasses import has_lent_its_scales, is_opaque, plain_parts
from lightning_hogwild.core.sync.digests import Summary, summarise
from lightning_hogwild.core.workers.team import Team

Summaries = dict[str, Summary]


class Frozen:
    """The workers compare digests, and send a tensor whole if it differs."""

    def __init__(self, module: nn.Module, team: Team, shows_shared: Callable[[Tensor], bool] = lambda _: False) -> None:
        """``shows_shared`` tells the tensors that are still the shared model's memory, and so need no digest."""
        self._module, self._team, self._shows_shared = module, team, shows_shared
        self.last: Summaries = {}  # When the workers last held the same.
        self.have_changed: set[str] = set()  # In this run.

    def tensors(self, but_for: Collection[int] = (), *, with_buffers: bool = False) -> dict[str, Tensor]:
        """``but_for`` holds ids. Quantised buffers are always among them."""
        module, ignored = self._module, ignored_names(self._module)
        buffers = (item for item in module.named_buffers() if with_buffers or is_opaque(item[1]))
        named = (*module.named_parameters(), *buffers)
        return {name: t for name, t in named if name not in ignored and id(t) not in but_for and is_strided(t)}

    def describe(self, tensors: Mapping[str, Tensor]) -> Summaries:
        """It takes a pass over them, and waits for the device."""
        shared = {name: t for name, t in tensors.items() if self._shows_shared(t)}
        own = summarise({name: t for name, t in tensors.items() if name not in shared})
        return own | {name: Summary([(tuple(t.shape), t.dtype)], []) for name, t in shared.items()}

    def level(self, tensors: Mapping[str, Tensor], found: Mapping[int, Summaries], source: int) -> set[str]:
        """Gives all workers the source's, by what each has ``found``. Returns those where that undoes an edit."""
        undone = set()
        for name in sorted(set().union(*found.values())):
            summaries = self._of_all_workers(name, found, source)
            wanted, last, tensor = summaries[source], self.last.get(name), tensors[name]
            if any(own != wanted for own in summaries.values()):
                if is_opaque(tensor) and any(own.layout != wanted.layout for own in summaries.values()):
                    continue  # A library may repack a weight, or move its scales, on its first use.
                undone |= {name} if _undoes_an_edit(tensor, summaries.values(), wanted, last) else set()
                self._send(name, tensor, wanted, source)
                wanted = self.describe({name: tensor})[name]
            self.have_changed |= {name} if last not in (None, wanted) else set()
            self.last[name] = wanted
        return undone

    def _of_all_workers(self, name: str, found: Mapping[int, Summaries], source: int) -> dict[int, Summary]:
        first = found[source].get(name)
        for rank, own in ((rank, summaries.get(name)) for rank, summaries in found.items()):
            is_foreign = own and first and own.layout != first.layout and own.digests[:1] != first.digests[:1]
            if own is None or first is None or (is_foreign and name not in self.last):
                raise ValueError(
                    f"'{name}' differs between workers: {first and first.layout} on rank {source}, "
                    f"{own and own.layout} on rank {rank}. Build the same model in every worker."
                )
        return {rank: summaries[name] for rank, summaries in found.items()}

    def _send(self, name: str, tensor: Tensor, wanted: Summary, source: int) -> None:
        if has_lent_its_scales(tensor):
            raise ValueError(
                f"'{name}' differs between workers, and Hogwild can't send its scales after a forward pass. Load the "
                "same weights in every worker."
            )
        if not is_opaque(tensor) and [(tuple(tensor.shape), tensor.dtype)] != wanted.layout:
            ((shape, dtype),) = wanted.layout  # bitsandbytes casts a frozen bias in its first forward pass.
            tensor.data = tensor.data.new_empty(shape, dtype=dtype)
        for part in plain_parts(tensor):
            self._team.broadcast(part, source)


def _undoes_an_edit(tensor: Tensor, summaries: Iterable[Summary], wanted: Summary, last: Summary | None) -> bool:
    """A cast is no edit. If the source has changed the tensor too, it may be a moving average, unless quantised."""
    is_changed = any(own != wanted and own != last and own.layout == wanted.layout for own in summaries)
    return is_changed and (wanted == last or is_opaque(tensor))


def level_with_rank_zero(module: nn.Module, team: Team) -> None:
    """Sends the parameters and buffers that differ. All workers call it."""
    frozen = Frozen(module, team)
    tensors = frozen.tensors(with_buffers=True)
    frozen.level(tensors, team.gather_by_rank(frozen.describe(tensors)), 0)
