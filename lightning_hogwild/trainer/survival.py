"""Refuses ``min_workers`` where the workers can't outlive a death."""

from lightning_hogwild.core import Team


def refuse_collectives_in_steps(team: Team, *, is_certain: bool = False) -> None:
    """Call it while training. It ends the whole job, where any other error would end this worker alone."""
    if team.may_lose_workers and (is_certain or team.user_has_communicated()):
        error = ValueError(
            "`min_workers` can't work with `self.all_gather` or `torch.distributed` calls inside a training step, "
            "which need every worker. Move them to the end of the epoch, or leave `min_workers` out."
        )
        team.report_fault(f"raised ValueError: {error}".rstrip("."))
        raise error
