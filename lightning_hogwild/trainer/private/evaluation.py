"""The methods of Lightning's evaluation loops that are overridden for the length of a run."""

import copy
import warnings
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any

from lightning_hogwild.core import Team
from lightning_hogwild.launch.patching import replaced
from lightning_hogwild.trainer.collectives import gather_when_done
from lightning_hogwild.trainer.data.loaders import for_evaluation
from lightning_hogwild.trainer.data.other_shards import EvaluationShares, OtherShards, obstacle_to_loading
from lightning_hogwild.trainer.private.epoch import EpochLoop
from lightning_hogwild.trainer.private.fetching import InjectedSamplers, takes_iterator
from lightning_hogwild.trainer.private.results import sync_epoch_values

if TYPE_CHECKING:
    from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
else:
    _EvaluationLoop = object


def empty_loaders_allowed(trainer: Any) -> AbstractContextManager[None]:
    return replaced(trainer.lightning_module, "allow_zero_length_dataloader_with_multiple_devices", True)


class Evaluation(_EvaluationLoop):
    """Ends each loader together, however many batches of it a worker had."""

    team: Team
    loop: EpochLoop
    samplers: InjectedSamplers
    undo: ExitStack
    shares: list[EvaluationShares]  # For each loader so far.

    @property
    def _combined_loader(self) -> Any:
        return vars(self)["_combined_loader"]

    @_combined_loader.setter
    def _combined_loader(self, combined: Any) -> None:
        """Lightning sets it when it has put in its samplers, and before it counts the batches."""
        if combined is not None:
            injected = [self.samplers.of(loader) for loader in combined.flattened]
            # The user's object gets its loaders back, or a second set-up would deal the dealt ones.
            self.undo.callback(setattr, combined, "flattened", list(map(self.samplers.original, combined.flattened)))
            combined.flattened = for_evaluation(combined.flattened, injected, combined._mode)
            combined = copy.copy(combined)
        vars(self)["_combined_loader"] = combined

    @property
    def groups(self) -> list[list[Any]]:
        """The loaders that are read side by side."""
        combined = self._combined_loader
        return [[loader] for loader in combined.flattened] if combined._mode == "sequential" else [combined.flattened]

    def setup_data(self) -> None:
        with self.undo, empty_loaders_allowed(self.loop.trainer):
            super().setup_data()
        lengths = gather_when_done(self.team, self._max_batches)
        self._max_batches = [max(of_loader) for of_loader in zip(*lengths, strict=True)]

    def on_run_start(self) -> None:
        super().on_run_start()
        gather_when_done(self.team, None)

    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        if self.team.health.may_lose_workers:
            self.team.health.check()
        self.end_loaders(dataloader_idx)
        super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)

    def _store_dataloader_outputs(self) -> None:
        """Lightning would miss the end of a loader that is empty on this worker."""

    def on_run_end(self) -> Any:
        self.end_loaders(len(self.groups))
        self._has_run |= not self.loop.trainer.sanity_checking
        living, results = self.team.living, super().on_run_end()
        if self.team.rank == 0 and (dead := set(living) - set(self.team.living)):
            warnings.warn(
                f"Rank {min(dead)} died after this evaluation's last batch. What the steps logged is whole, but values "
                "that were computed in the hooks at its end may lack that worker's samples.",
                stacklevel=1,
            )
        return results

    def _on_evaluation_end(self) -> None:
        with self.loop.judging():
            super()._on_evaluation_end()

    def end_loaders(self, count: int) -> None:
        while (index := len(self._logged_outputs)) < count:
            (self.evaluate_for_the_dead if self.team.health.may_lose_workers else self.sync_loader)(index)
            super()._store_dataloader_outputs()

    def evaluate_for_the_dead(self, index: int) -> None:
        """Goes on until the values have been combined with no further death. Earlier loaders' results die too."""
        team, combined, loaders, trainer = self.team, self._combined_loader, self.groups[index], self.loop.trainer
        limit = max(self.max_batches[index : index + len(loaders)])
        obstacle = obstacle_to_loading(loaders, team)
        if takes_iterator(getattr(trainer.lightning_module, "test_step" if trainer.testing else "validation_step")):
            obstacle = "the step takes `dataloader_iter`"
        self.shares[index:] = [EvaluationShares(team, OtherShards(loaders, combined, combined._mode), limit, obstacle)]
        gather_when_done(team, None)
        self.finish_loader(index)
        while behind := [number for number, shares in enumerate(self.shares) if not shares.are_dealt]:
            for number in (*behind, index):
                self.finish_loader(number)

    def finish_loader(self, index: int) -> None:
        while not self.shares[index].are_dealt:
            for batch_idx, batch in self.shares[index].deal():
                self.team.health.check()
                super()._evaluation_step(batch, batch_idx, index, None)
            gather_when_done(self.team, None)
        self.sync_loader(index)

    def sync_loader(self, index: int) -> None:
        self._results.dataloader_idx = index if len(self.groups) > 1 else None
        sync_epoch_values(self.loop.trainer, self._results, self.team)
