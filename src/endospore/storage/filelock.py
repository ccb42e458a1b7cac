"""A folder's one-writer lock on a file system. The kernel drops it when its holder dies."""

from __future__ import annotations

import contextlib
import os
import platform
import sys
import time
import weakref
from pathlib import Path

from endospore.errors import LockedError
from endospore.storage import syscalls

_POLL_S = 0.02
_held: weakref.WeakSet[FileLock] = weakref.WeakSet()


class FileLock:
    """An exclusive lock on a file. Making one waits up to `wait_s` for it, and then raises `LockedError`.

    On a file system that has no locks, it always succeeds.
    """

    def __init__(self, path: Path, *, wait_s: float) -> None:
        deadline = time.monotonic() + wait_s
        self._path = path
        while True:
            self._fd = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)
            self._close = weakref.finalize(self, os.close, self._fd)
            self._close.atexit = False  # a last save may still run at exit
            _held.add(self)
            # A holder deletes the file as it leaves, so the one just locked may no longer be the lock.
            locked = syscalls.try_lock(self._fd) != "busy"
            if locked and self._is_current():
                break
            self._close()
            if not locked and time.monotonic() >= deadline:
                raise LockedError(
                    f"another writer is using this folder{self._holder()}. "
                    "Stop it, or choose another folder.",
                    path=path.parent,
                )
            time.sleep(_POLL_S)
        with contextlib.suppress(OSError):  # only a courtesy, which a full disk must not prevent
            os.ftruncate(self._fd, 0)
            os.write(self._fd, f"process {os.getpid()} on {platform.node()}".encode())

    def check(self) -> None:
        if not self._close.alive or not self._is_current():
            raise LockedError("this process no longer holds the folder's lock", path=self._path.parent)

    def release(self) -> None:
        if self._close.alive and self._is_current():
            if sys.platform == "win32":  # which deletes no open file, and so none that a successor has locked
                self._close()
            with contextlib.suppress(OSError):
                self._path.unlink()
        self._close()

    def _is_current(self) -> bool:
        syscalls.refresh(self._path.parent)
        try:
            return os.path.samestat(os.fstat(self._fd), self._path.stat())
        except OSError:
            return False

    def _holder(self) -> str:
        with contextlib.suppress(OSError), self._path.open(errors="replace") as file:
            if (holder := file.read(200)) and holder.isprintable():
                return f" ({holder})"
        return ""


def is_held_elsewhere(path: Path) -> bool:
    """Whether a busy lock's holder may be on another host: True unless the file names this one."""
    with contextlib.suppress(OSError), path.open(errors="replace") as file:
        return not file.read(200).endswith(f" on {platform.node()}")
    return True


def is_abandoned(path: Path) -> bool:
    """Whether a file that its writer keeps locked is unlocked. False on a file system that has no locks."""
    try:
        with path.open("r+b") as file:
            return syscalls.try_lock(file.fileno()) == "taken"
    except OSError:
        return False


def remove_if_abandoned(path: Path) -> None:
    """Delete a temporary file unless its writer has it locked.

    It is deleted under its lock, so a writer that has made it but not yet locked it finds out in
    `create_locked`.
    """
    with contextlib.suppress(OSError), path.open("r+b") as file:
        if syscalls.try_lock(file.fileno()) == "taken":
            if sys.platform == "win32":  # which deletes no open file, and so none that has a writer
                file.close()
            path.unlink()


def create_locked(path: Path) -> int | None:
    """Create and lock a file, and return its descriptor. None if `remove_if_abandoned` got to it first."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | syscalls.BINARY, 0o666)
    if syscalls.try_lock(fd) != "busy" and path.exists():
        return fd
    os.close(fd)
    return None


def _disown() -> None:
    """Close a forked child's copies of the locks, which would otherwise outlive the parent."""
    for lock in list(_held):
        lock._close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
