"""Decides where each parameter lies: in the shared model itself, in a copy-on-write mapping of it, or apart."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from lightning_hogwild.core.copies.inventory import TensorRef
from lightning_hogwild.core.copies.layout import arena_order
from lightning_hogwild.core.memory.arena import LARGE, TensorSpec
from lightning_hogwild.core.options import Options
from lightning_hogwild.core.workers.team import Team

_HALF = (torch.float16, torch.bfloat16)


class Places(NamedTuple):
    """All workers have the same. It goes by the parameters' names."""

    specs: dict[str, TensorSpec]
    aliases: set[str]
    copies: set[str]
    mapped: set[str]  # Frozen ones on the host, which cost no memory until they are written.
    lazy: set[str]  # The other frozen ones. The shared model has room for them, in case they are unfrozen.
    on_host: set[str]


@dataclass
class Placement:
    options: Options
    team: Team
    thawed: set[str] = field(default_factory=set)  # Unfrozen in a step, so they count as trained from then on.
    copied: set[str] = field(default_factory=set)  # Aliases that have had to become local copies.

    def agree(self, refs: Mapping[str, TensorRef], distrusted: Collection[int]) -> Places:
        """All workers call it. ``distrusted`` holds the ids of the parameters that an optimizer might overwrite."""
        team = self.team
        self._adopt_rank_zeros_types(refs)
        own = {name for name, ref in refs.items() if not ref.is_frozen or name in self.thawed}
        trained = set().union(*team.gather(own))
        aliases = {name for name in trained if self.may_be_alias(refs[name], distrusted)}
        answers = team.gather((aliases, {name for name, ref in refs.items() if ref.tensor.is_cpu}))
        aliases, on_host = (set.intersection(*sets) for sets in zip(*answers, strict=True))
        mapped = {name for name in on_host - trained if not self.options.local_copy or self.is_host_table(refs[name])}
        specs = {}
        for name, ref in sorted(refs.items(), key=lambda item: arena_order(item[1], is_trained=item[0] in trained)):
            specs[name] = spec = TensorSpec.of(ref.tensor)
            if spec.dtype in _HALF and not (name in aliases or name in mapped or ref.sparse):
                specs[name] = spec._replace(dtype=torch.float32)  # Or a worker's share of a step would be rounded away.
        lazy = refs.keys() - trained - mapped
        return Places(team.gather(specs)[0], aliases, trained - aliases, mapped, lazy, on_host)

    def may_be_alias(self, ref: TensorRef, distrusted: Collection[int]) -> bool:
        tensor, local_copy = ref.tensor, self.options.local_copy
        if local_copy is not None and not (local_copy and self.is_host_table(ref)):
            return not local_copy and tensor.is_cpu
        # Copying a large table is costly, so it stays an alias until its optimizer is seen to overwrite it.
        needs_copy = ref.name in self.copied or (id(tensor) in distrusted and tensor.nbytes < LARGE)
        return ref.sparse and tensor.is_cpu and not needs_copy

    def is_host_table(self, ref: TensorRef) -> bool:
        return self.options.host_tables and ref.sparse

    def _adopt_rank_zeros_types(self, refs: Mapping[str, TensorRef]) -> None:
        """Casts frozen parameters, as a quantised layer may have on rank 0 alone. It refuses any other difference."""
        layouts = self.team.gather_by_rank({name: (TensorSpec.of(r.tensor), r.is_frozen) for name, r in refs.items()})
        for rank, layout in layouts.items():
            for name in sorted(layout.keys() | layouts[0].keys()):
                (here, is_frozen), (there, _) = (one.get(name, (None, False)) for one in (layout, layouts[0]))
                if there != (here._replace(dtype=there.dtype) if here and there and is_frozen else here):
                    raise ValueError(
                        f"The parameter '{name}' differs between workers: {there} on rank 0, {here} on rank {rank}. "
                        "Build the same model in every worker."
                    )
        for name, (spec, _) in layouts[0].items():
            if refs[name].tensor.dtype != spec.dtype:
                refs[name].point_at(refs[name].tensor.data.to(spec.dtype))
