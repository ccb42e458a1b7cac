"""Writes a folder in another program's format, which has no manifest, so that half of one is never read."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from endospore.errors import CheckpointError, StorageError, UsageError
from endospore.storage import syscalls
from endospore.storage.filelock import is_abandoned
from endospore.storage.local import LocalLocation
from endospore.storage.location import LOCK_NAME, REPLACING_NAME, Location

_STAGE_NAME = re.compile(r"\.endospore-[0-9a-f]{16}\.partial")


@contextlib.contextmanager
def staged(
    target: Location, *, last: str, stale: Callable[[str], object] = lambda name: False
) -> Iterator[Location]:
    """Yields a folder to fill. If the block succeeds, its files are then in `target`; if not, none is.

    A new local folder appears in one rename. In an existing one, the files move in once all are durable,
    the one named `last` at the end; older files whose relative paths are `stale` go, and all others stay.

    An object store cannot rename, so there the files are written in place, and `last` must be written last.
    """
    if target.kind() == "file":
        raise UsageError(f"{target} is a file, and this format is a folder. Choose another name.")
    if not isinstance(target, LocalLocation):
        with _in_place(target, last, stale):
            yield target
        return
    path = target.path.resolve()
    home = LocalLocation(path if path.is_dir() else path.parent)
    _remove_abandoned(home)
    work = home / f".endospore-{os.urandom(8).hex()}.partial"
    lock = work.lock(wait_s=0)
    try:
        yield work / "new"
        try:
            _move_in(work.path / "new", path, last, stale)
        except OSError as error:
            raise StorageError(f"cannot write it: {error.strerror or error}", path=target) from error
    finally:
        shutil.rmtree(work.path / "new", ignore_errors=True)
        lock.release()
        work.tidy()


def _remove_abandoned(home: LocalLocation) -> None:
    """Delete what killed writers left. A live one took its lock before it made the folder `new`."""
    for name in filter(_STAGE_NAME.fullmatch, home.list()):
        if (home / name / "new").kind() and is_abandoned(home.path / name / LOCK_NAME):
            shutil.rmtree(home.path / name, ignore_errors=True)


def _move_in(new: Path, target: Path, last: str, stale: Callable[[str], object]) -> None:
    with contextlib.suppress(OSError):  # a writer of another rank may get there first
        if not target.exists():
            new.rename(target)
            syscalls.sync_folder(target.parent)
            return
    files = sorted((p.relative_to(new) for p in new.rglob("*") if p.is_file()), key=lambda p: str(p) == last)
    folders = {target, *((target / file).parent for file in files)}
    present = [path.relative_to(target) for folder in folders if folder.is_dir() for path in folder.iterdir()]
    old = [target / path for path in present if stale(path.as_posix()) and not (new / path).exists()]
    marker = LocalLocation(target / REPLACING_NAME)
    replacing = old or any((target / file).exists() for file in files if str(file) != last)
    if replacing:
        marker.write_bytes(b"")
    for file in files:
        (target / file).parent.mkdir(parents=True, exist_ok=True)
        syscalls.replace(new / file, target / file)
    for path in old:
        path.unlink()
    for folder in folders:
        syscalls.sync_folder(folder)
    if replacing:
        marker.delete()
        syscalls.sync_folder(target)


@contextlib.contextmanager
def _in_place(target: Location, last: str, stale: Callable[[str], object]) -> Iterator[None]:
    before = set(target.list())
    if last in before or any(map(stale, before)):
        raise UsageError(
            f"{target} holds a checkpoint, which an object store cannot replace safely in this format"
        )
    try:
        yield
    except BaseException:
        with contextlib.suppress(CheckpointError):
            for name in set(target.list()) - before:
                for file in [target / name / child for child in (target / name).list()] or [target / name]:
                    file.delete()
        raise
