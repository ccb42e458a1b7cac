"""The checkpoint that a launcher writes from dead workers' snapshots."""

from __future__ import annotations

import math
from typing import NamedTuple

from endospore.api.checkpoint_series import Checkpoints
from endospore.launcher.launch_config import LaunchConfig
from endospore.launcher.node import Node
from endospore.launcher.remote_writers import save_on_nodes
from endospore.recovery.hostmem.placement import Placement
from endospore.recovery.hostmem.slots import MemorySlots
from endospore.recovery.state import snapshots


class NewestCheckpoint(NamedTuple):
    """`step` is 0 if the folder has none. `written` says that it was not there before."""

    step: int
    written: bool


def write_last_breath(
    config: LaunchConfig,
    node: Node,
    placement: Placement,
    folder: str,
    *,
    wait_s: float = 0.0,
    up_to: float = math.inf,
) -> NewestCheckpoint:
    """Save the newest snapshot of all ranks, if it is newer than every checkpoint and not past `up_to`.

    Call this with no worker alive on `node`. Raises `LockedError` if another process still holds the
    folder's lock after `wait_s`, and `EndosporeError` if the write fails.
    """
    with Checkpoints(folder, keep=None) as series:
        series.lock(wait_s=wait_s)
        saved = max(series.steps(), default=0)
        if [slot.node for slot in placement.nodes] == [node.name]:
            own = [MemorySlots(descriptor) for descriptor in node.slot_files]
            step = snapshots.write_checkpoint(dict(enumerate(own)), own, folder, after=saved, up_to=up_to)
        else:
            timeout_s = config.rendezvous.silence_s
            step = save_on_nodes(
                placement, config.token, folder, after=saved, up_to=up_to, timeout_s=timeout_s
            )
    return NewestCheckpoint(step or saved, bool(step))
