"""The checkpoint that is written from dead workers' snapshots, by a launcher or by its fork server."""

from __future__ import annotations

import contextlib
import math
import pkgutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from endospore.api.checkpoint_series import Checkpoints
from endospore.events import kinds
from endospore.events.log import EventLog
from endospore.launcher.fork_protocol import LastBreathOrder
from endospore.launcher.succession import holding_back
from endospore.recovery.hostmem.slots import MemorySlots
from endospore.recovery.runtime.run_folder import last_breath_lock
from endospore.recovery.state import snapshots
from endospore.storage.locate import locate

_LOCK_WAIT_S = 2.0  # The workers are dead, so whoever keeps the lock for longer is another run.


class SnapshotSaver(Protocol):
    """Saves the newest whole snapshot of a step between two bounds. Returns that step, if there is one."""

    def __call__(self, folder: str, *, after: int, up_to: float) -> int | None: ...


class NewestCheckpoint(NamedTuple):
    """`step` is 0 if the folder has none. `written` says that it was not there before."""

    step: int
    written: bool


def saver_of(slot_files: Sequence[int]) -> SnapshotSaver:
    """The saver for a job whose ranks are all on this host."""
    own = [MemorySlots(descriptor) for descriptor in slot_files]
    return partial(snapshots.write_checkpoint, dict(enumerate(own)), own)


def write_last_breath(
    save: SnapshotSaver, folder: str, *, wait_s: float = 0.0, up_to: float = math.inf
) -> NewestCheckpoint:
    """Save the newest snapshot of all ranks, if it is newer than every checkpoint and not past `up_to`.

    Call this with no worker alive on this host. Raises `LockedError` if another process still holds the
    folder's lock after `wait_s`, and `EndosporeError` if the write fails.
    """
    with Checkpoints(folder, keep=None) as series:
        series.lock(wait_s=wait_s)
        saved = newest_step(folder)
        step = save(folder, after=saved, up_to=up_to)
    return NewestCheckpoint(step or saved, bool(step))


def write_for_lost_launcher(order: LastBreathOrder, await_workers: Callable[[], object]) -> int:
    """End the run as its launcher would have, while a new run in the folder waits. Returns the saved step.

    The workers have been killed. Until `await_workers` returns, rank 0 may still hold the folder's lock.
    """
    if (folder := locate(order.folder)).kind() is None and Path(order.folder).is_absolute():
        return 0  # It has been deleted, and is not to come back.
    with holding_back(order.program), last_breath_lock(folder, wait_s=_LOCK_WAIT_S):
        await_workers()
        last = write_last_breath(saver_of(order.slot_files), order.folder, wait_s=_LOCK_WAIT_S)
        if last.written and Path(order.folder).is_absolute():
            with contextlib.suppress(OSError), contextlib.closing(EventLog(Path(order.folder))) as log:
                log.append(kinds.make_event("last-breath", step=last.step))
        if order.exporter:
            pkgutil.resolve_name(order.exporter)(order.folder)
    return last.step


def newest_step(folder: str) -> int:
    """The step of the folder's newest checkpoint, or 0."""
    return max(Checkpoints(folder, keep=None).steps(), default=0)
