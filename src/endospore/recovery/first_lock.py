"""Taking a lock at the start of a run, when the run before may have died with it."""

from __future__ import annotations

import logging
from typing import Protocol

from endospore.errors import LockedError
from endospore.recovery.state.job_state import INHERITANCE_WAIT_S
from endospore.storage.filelock import is_held_elsewhere
from endospore.storage.local import LocalLocation
from endospore.storage.location import LOCK_NAME, Location

_log = logging.getLogger("endospore")


class _Acquire(Protocol):
    def __call__(self, *, wait_s: float) -> object: ...


def take_first_lock(acquire: _Acquire, folder: Location, *, wait_s: float) -> None:
    """Wait `wait_s` for a holder on this host, and for one on another until NFS would have dropped it.

    An object store's lock tells a dead holder from a living one by itself.
    """
    try:
        acquire(wait_s=wait_s)
    except LockedError:
        if not (isinstance(folder, LocalLocation) and is_held_elsewhere(folder.path / LOCK_NAME)):
            raise
        _log.warning(
            "endospore: another host holds the lock of %s. Waiting up to %g s, in case that host is dead.",
            folder,
            INHERITANCE_WAIT_S,
        )
        acquire(wait_s=INHERITANCE_WAIT_S)
