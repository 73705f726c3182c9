"""The user's collectives under ``min_workers``: they need every worker, and so can't outlive a death."""

import warnings

from lightning_hogwild.core import Team


def refuse_collectives_in_steps(team: Team, *, is_certain: bool = False) -> None:
    """Call it while training. It ends the whole job, where any other error would end this worker alone."""
    if team.health.may_lose_workers and (is_certain or team.collectives.are_recent):
        error = ValueError(
            "`min_workers` can't work with `self.all_gather`, the strategy's collectives or `torch.distributed` calls "
            "inside a training step, which need every worker. "
            "Move them to the end of the epoch, or leave `min_workers` out."
        )
        team.health.report_fault(f"raised ValueError: {error}".rstrip("."))
        raise error


def warn_of_collectives(team: Team) -> None:
    if team.health.may_lose_workers and team.rank == 0 and team.collectives.were_ever_called:
        warnings.warn(
            "The module or a callback calls `torch.distributed` itself. After a worker's death such a call ends "
            "the job, whatever `min_workers` is. Use `self.all_gather`, `self.log(sync_dist=True)` or the "
            "strategy's `reduce`, `broadcast` and `barrier`, which go on with the living.",
            stacklevel=1,
        )
