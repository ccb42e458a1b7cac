"""Opening a run's folder: taking its lock, and proving that every node can use it."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import socket
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from endospore.errors import CheckpointError, LockedError, UsageError
from endospore.recovery.rpc.environment import Environment
from endospore.recovery.state.job_state import INHERITANCE_WAIT_S
from endospore.storage.filelock import is_held_elsewhere
from endospore.storage.local import LocalLocation
from endospore.storage.locate import locate
from endospore.storage.location import LOCK_NAME, Location

if TYPE_CHECKING:
    from torch.distributed import Store

_KEY = "run-folder-proof"
_VISIBLE_WITHIN_S = 5.0
LAST_BREATH_LOCK = ".endospore.last-breath"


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


@contextlib.contextmanager
def last_breath_lock(folder: Location, *, wait_s: float) -> Iterator[None]:
    """Held while the snapshots of a killed launcher's workers are saved, so that a new job waits."""
    lock = folder.lock(wait_s=wait_s, name=LAST_BREATH_LOCK)
    try:
        yield
    finally:
        lock.release()


def await_last_breath(folder: Location, *, wait_s: float) -> None:
    if (folder / LAST_BREATH_LOCK).kind():
        _log.warning("endospore: waiting for the last-breath checkpoint of the run before, in %s", folder)
        with last_breath_lock(folder, wait_s=wait_s):
            pass


def prove_shared(stack: contextlib.ExitStack, folder: str, environment: Environment, store: Store) -> None:
    """Raise `UsageError` on a node that does not see rank 0's folder, or cannot write to it.

    Every rank calls this. Rank 0 leaves a file there until the job closes, for nodes that join later.
    """
    if environment.local_rank or environment.size in (1, int(os.environ.get("LOCAL_WORLD_SIZE", 0))):
        return
    home, is_known = locate(folder), store.check([_KEY])
    if environment.rank == 0 and not is_known:
        for name in home.list():
            if name.startswith(".endospore.proof-"):  # Of a run that was killed.
                (home / name).delete()
        (home / (name := f".endospore.proof-{secrets.token_hex(8)}")).write_bytes(b"")
        store.set(_KEY, name)
    proof, host = home / store.get(_KEY).decode(), socket.gethostname()
    if environment.rank == 0:
        stack.callback(proof.delete)
        return
    deadline = time.monotonic() + _VISIBLE_WITHIN_S
    try:
        while proof.kind() is None:
            if time.monotonic() > deadline:
                raise UsageError(
                    f"{folder} on {host}, the node of rank {environment.rank}, is not the folder that rank 0 "
                    "has. All nodes must share it: use a network file system or an object store."
                )
            time.sleep(0.2)
            _touch(folder, environment.rank)  # NFS forgets what it knows of a folder that it changes.
        _touch(folder, environment.rank)
    except CheckpointError as error:
        raise UsageError(f"rank {environment.rank} on {host} cannot write to {folder}: {error}") from error


def _touch(folder: str, rank: int) -> None:
    (own := locate(folder) / f".endospore.proof-rank-{rank}").write_bytes(b"")
    own.delete()
