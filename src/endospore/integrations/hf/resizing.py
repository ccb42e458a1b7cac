"""Carrying a Hugging Face trainer's position over to another number of ranks, or another batch size."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from endospore.integrations.hf.progress import ResumePosition, read_position
from endospore.pytorch.data import loaders
from endospore.recovery.runtime.cursor import Cursor, for_another_world_size


def position_for(
    trainer: Any, checkpoint: Path, loader: Any, layout: list[int], rank: int
) -> ResumePosition | None:
    """This rank's position in a checkpoint, or None if the library has to find the place by itself.

    With other ranks or batch sizes, the library would take the step's number for one in epochs of the new
    length. The position that is returned then has no generators.
    """
    first = read_position(checkpoint, 0)
    if first is None or trainer.args.ignore_data_skip:
        return None
    if first.layout in (layout, []):
        return read_position(checkpoint, rank)
    if first.layout[2] != layout[2] or (first.layout[0] == layout[0] and not layout[1]):
        return None
    positions = [read_position(checkpoint, other) or first for other in range(first.layout[0])]
    cursor = Cursor.decode(
        joined := for_another_world_size([p.cursor for p in positions]) or Cursor().encode()
    )
    progress, (_, batches, samples, accumulate) = first.progress, layout
    if not batches:  # The data has no length, and the arguments give the number of steps.
        done = progress.done // first.layout[3] * accumulate
        return ResumePosition(layout, replace(progress, done=done), joined if done else b"", b"")
    if not progress.done:
        left = batches
    elif cursor.spent or progress.done >= first.layout[1]:
        left = 0
    else:
        taken = cursor.seen.inherited if cursor.seen else cursor.dealt or sum(cursor.streamed)
        left = _batches_left(trainer, loader, batches, samples, taken)
    steps, steps_left = math.ceil(batches / accumulate), math.ceil(left / accumulate)
    more = trainer.state.global_step + steps_left - (progress.epoch + 1) * steps
    done = (batches - left) // accumulate * accumulate if left else batches
    return ResumePosition(
        layout, replace(progress, done=done, more_steps=more), joined if progress.done else b"", b""
    )


def _batches_left(trainer: Any, loader: Any, batches: int, samples: int, taken: int) -> int:
    """Exact for batches of one size. For others it is all of them, so that no sample is left out."""
    size = trainer.get_total_train_batch_size(trainer.args) // trainer.args.gradient_accumulation_steps
    rounded = math.floor if trainer.args.dataloader_drop_last else math.ceil
    is_even = batches == rounded(samples / size) and loaders.plain_batching(loader)[0] is not None
    return max(0, rounded((samples - taken) / size)) if is_even else batches
