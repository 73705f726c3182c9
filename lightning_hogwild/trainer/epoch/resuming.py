"""Fits a checkpoint's record to this run's workers, and takes a worker's loader to where it was."""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import islice
from typing import Any

from lightning_hogwild.trainer.data import replay
from lightning_hogwild.trainer.private.epoch import EpochLoop
from lightning_hogwild.trainer.private.fetching import TrainingData, training_loaders
from lightning_hogwild.trainer.progress import Progress, Shard, warn_of_batches

log = logging.getLogger(__name__)

_STATEFUL = "For an exact resume, give the loader `state_dict` and `load_state_dict`, which are saved for each worker."


def shards_so_far(loop: EpochLoop, resumed: Progress | None) -> list[Shard]:
    """Without a record that fits these workers, each has trained up to the loop's position."""
    trainer = loop.trainer
    if resumed is None:
        return [Shard(loop.position)] * int(trainer.world_size)
    sizes = replay.batch_sizes(training_loaders(trainer))
    now = trainer.world_size, trainer.num_training_batches, sizes, trainer.accumulate_grad_batches
    if now == (len(resumed.shards), resumed.epoch_batches, resumed.batch_sizes, resumed.accumulation):
        if trainer.is_global_zero:
            warn_of_batches(resumed.repeated, "repeated", "the workers can't each go on from where they were")
            warn_of_batches(resumed.skipped, "skipped", "the loaders' own states count them as done")
        return list(resumed.shards)
    if trainer.is_global_zero and not resumed.all_finished:
        warn_of_other_shards(trainer, resumed)
    loop.fit_to_epoch(was_finished=resumed.all_finished)
    return [Shard(loop.position, finished=resumed.all_finished)] * int(trainer.world_size)


def warn_of_other_shards(trainer: Any, resumed: Progress) -> None:
    """For a run in which all workers go on from the loop's position."""
    batches, before, now = trainer.num_training_batches, resumed.batch_sizes, training_loaders(trainer)
    trained = sum(shard.position - resumed.accumulation * len(shard.gaps) for shard in resumed.shards)
    position = min(resumed.position, batches) if resumed.position < resumed.epoch_batches else batches
    counted, unit = trainer.world_size * position, "batches"
    if (sizes := replay.batch_sizes(now)) != before:
        trained, counted, unit = trained * sum(before), counted * sum(sizes), "samples"
    fate = "Some of its samples may be skipped or repeated."
    if (surplus := counted - trained) and batches < math.inf and (sizes == before or all([*sizes, *before])):
        fate = f"About {abs(surplus)} {unit} of that epoch will be {'skipped' if surplus > 0 else 'repeated'}."
    warnings.warn(
        f"This checkpoint is from the middle of an epoch of {len(resumed.shards)} workers, whose shards, batch size or "
        f"accumulation differ from this run's. {fate} To avoid that, resume with the same workers and loaders, or from "
        "an epoch's end.",
        stacklevel=1,
    )


def wind_forward(data: TrainingData, shards: Sequence[Shard], rank: int, *, in_same_order: bool) -> Shard:
    """Takes the loader from its start to this worker's next batch, and returns its shard as it then is."""
    shard = shards[rank]
    taken, checksum = shard.position, shard.all_batches
    if in_same_order and all(map(replay.can_skip, data.loaders)) and not (data.steps_fetch and taken):
        cycles = data.mode == "max_size_cycle"
        data.restart_with([replay.skipping(loader, taken, cycles=cycles) for loader in data.loaders])
        data.count(taken)
    elif not taken or shard.finished or any(hasattr(loader, "state_dict") for loader in data.loaders):
        data.count(taken)
    elif shard.first_batch and shard.first_batch == replay.checksum(data.peek()):
        log.info(f"Hogwild worker rank {rank} reads past the {taken} batches that it has trained already.")
        items = islice(iter(data.fetcher.__next__, None), taken)
        checksum = reduce(replay.add_to_checksum, (item[0] for item in items), 0)
        if shard.all_batches not in (0, checksum):
            warnings.warn(
                f"{taken} batches of the resumed epoch were read past on rank {rank}, and they differ from those that "
                "it had trained. If the loader draws their order at random, as a shuffle buffer does, some samples "
                f"will be repeated and as many skipped. {_STATEFUL}",
                stacklevel=1,
            )
    else:
        data.count(taken)
        warnings.warn(
            f"{taken} batches of the resumed epoch were trained on rank {rank}, whose loader can't be wound forward. "
            "If it starts anew, it draws as many again. If it goes on from a position that your code saved, that was "
            f"rank 0's, after {shards[0].position} batches, and a worker that was elsewhere skips or repeats the "
            f"difference. {_STATEFUL}",
            stacklevel=1,
        )
    return replace(shard, finished=shard.finished or data.is_done, all_batches=checksum)
