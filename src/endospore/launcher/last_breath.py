"""The checkpoint that a launcher writes from its dead workers' snapshots."""

from __future__ import annotations

import math
from typing import NamedTuple

from endospore.api.checkpoint_series import Checkpoints
from endospore.launcher.node import Node
from endospore.recovery.hostmem.placement import Placement


class LastBreath(NamedTuple):
    """`step` is the folder's newest checkpoint, or 0. `written` says that it was not there before."""

    step: int
    written: bool


def write_last_breath(
    node: Node, placement: Placement, folder: str, *, wait_s: float = 0.0, up_to: float = math.inf
) -> LastBreath:
    """Save the newest snapshot of all ranks, if it is newer than every checkpoint and not past `up_to`.

    Call this with no worker alive on `node`. Raises `LockedError` if another process still holds the
    folder's lock after `wait_s`, and `EndosporeError` if the write fails.
    """
    with Checkpoints(folder, keep=None) as series:
        series.lock(wait_s=wait_s)
        saved = max(series.steps(), default=0)
        step = node.save_snapshots(placement, folder, after=saved, up_to=up_to)
    return LastBreath(step or saved, bool(step))
