"""A folder's one-writer lock on an object store: a small object that its holder keeps rewriting."""

from __future__ import annotations

import contextlib
import os
import platform
import threading
import time
import weakref
from abc import abstractmethod
from pathlib import Path
from typing import Any

import msgspec

from endospore.errors import CheckpointError, LockedError
from endospore.storage.location import Location

#: A lock that nobody has renewed for this long, by the watcher's own clock, is free.
LEASE_S = 30.0
_RENEWALS = 10
_POLL_S = 0.25


class VersionedLocation(Location):
    """An object that can be replaced on condition that it is still the version that was read."""

    @abstractmethod
    def read_version(self) -> tuple[bytes, Any] | None:
        """Its bytes and their version, or None if there is no such object."""

    @abstractmethod
    def swap(self, data: bytes, version: Any) -> None:
        """Write it if it still has that version, or for None if it does not exist. Otherwise do nothing."""


class _LeaseOwner(msgspec.Struct):
    token: str = ""
    host: str = ""
    pid: int = 0
    #: Equal for processes that can see each other's ids.
    pid_space: str = ""
    renewals: int = 0


class Lease:
    """Takes the lock object at `location` and renews it on a thread, or raises `LockedError`."""

    def __init__(self, location: VersionedLocation, *, wait_s: float) -> None:
        self._location = location
        self._me = _LeaseOwner(os.urandom(16).hex(), platform.node(), os.getpid(), _pid_space())
        self._acquire(wait_s)
        stop = threading.Event()
        self._stop = weakref.finalize(self, stop.set)
        renewer = threading.Thread(target=_renew, args=(location, self._me, stop), daemon=True)
        with contextlib.suppress(RuntimeError):  # at exit no thread can start; `check` still protects us
            renewer.start()

    def _acquire(self, wait_s: float) -> None:
        """Take the lock once it is free or has expired.

        `LockedError` is raised only after its owner is seen to renew it, so this can take longer than
        `wait_s`.
        """
        start = changed = time.monotonic()
        seen, alive = None, False
        while True:
            found = self._location.read_version()
            holder, now = _parse(found[0]) if found else None, time.monotonic()
            if holder and holder.token == self._me.token:
                return
            if holder != seen:
                seen, changed, alive = holder, now, seen is not None
            if holder is None or _is_dead(holder) or now - changed > LEASE_S:
                if now - start > wait_s + 3 * LEASE_S:
                    raise LockedError("the store does not keep this folder's lock", path=self._location)
                self._location.swap(msgspec.json.encode(self._me), found[1] if found else None)
            elif alive and now - start >= wait_s:
                raise LockedError(
                    f"another writer is using this folder (process {holder.pid} on {holder.host!r}). "
                    "Stop it, or choose another folder.",
                    path=self._location.parent,
                )
            else:
                time.sleep(_POLL_S)

    def check(self) -> None:
        found = self._location.read_version()
        if not found or _parse(found[0]).token != self._me.token or self._me.pid != os.getpid():
            raise LockedError("this process no longer holds the folder's lock", path=self._location.parent)

    def release(self) -> None:
        self._stop()
        with contextlib.suppress(CheckpointError):  # it will expire
            self.check()
            self._location.delete()


def _renew(location: VersionedLocation, me: _LeaseOwner, stop: threading.Event) -> None:
    while not stop.wait(LEASE_S / _RENEWALS):
        with contextlib.suppress(CheckpointError):  # the next turn tries again
            found = location.read_version()
            if not found or _parse(found[0]).token != me.token:
                return
            me.renewals += 1
            location.swap(msgspec.json.encode(me), found[1])


def _parse(data: bytes) -> _LeaseOwner:
    try:
        return msgspec.json.decode(data, type=_LeaseOwner)
    except (ValueError, RecursionError):
        return _LeaseOwner()


def _pid_space() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return ""


def _is_dead(holder: _LeaseOwner) -> bool:
    """Whether the owner was a process of this host that has ended, so that its lease need not run out."""
    return (
        bool(holder.pid_space)
        and holder.pid_space == _pid_space()
        and not Path(f"/proc/{holder.pid}").exists()
    )
