"""Files on a local or mounted file system."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, TypeVar

from zlib_ng.zlib_ng import crc32

from endospore.errors import CheckpointError, CheckpointNotFoundError, StorageError
from endospore.storage import syscalls
from endospore.storage.direct import DirectFile
from endospore.storage.filelock import FileLock, create_locked, remove_if_abandoned
from endospore.storage.location import LOCK_NAME, Buffer, FileReader, Location, Lock, SeekableWriter
from endospore.storage.write_behind import WriteBehind

T = TypeVar("T")

_TEMPORARY = re.compile(r"\.endospore-[0-9a-f]{8}-[0-9a-f]{12}\.tmp")
_WRITEBACK_BYTES = 1 << 20
_CREATION_ATTEMPTS = 100
_DIRECT_BYTES = 128 << 20
_REFRESHED_FOLDERS = 3  # a checkpoint's, its series', and the one that holds the series


@contextlib.contextmanager
def _reporting(action: str, path: object) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise StorageError(f"cannot {action}: {error.strerror or error}", path=path) from error


class LocalLocation(Location):
    def __init__(self, path: str | Path) -> None:
        # Absolute, so that a background save is not moved by a later chdir.
        self.path = Path(path).absolute()

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> LocalLocation:
        return LocalLocation(self.path.parent)

    def __truediv__(self, name: str) -> LocalLocation:
        return LocalLocation(self.path / name)

    def __str__(self) -> str:
        return str(self.path)

    def kind(self) -> Literal["file", "folder"] | None:
        with _reporting("look it up", self), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return "folder" if stat.S_ISDIR(_look_up(os.stat, self.path).st_mode) else "file"
        return None

    def list(self) -> list[str]:
        with _reporting("list it", self), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return sorted(_look_up(os.listdir, self.path))
        return []

    def open(self) -> FileReader:
        with _reporting("read it", self):
            return _LocalReader(self.path)

    def create(self) -> SeekableWriter:
        with _reporting("write it", self):
            _make_folder(self.path.parent)
            # Writing through a link keeps the link, as a plain `open` would.
            return _LocalWriter(self.path.resolve() if self.path.is_symlink() else self.path)

    def create_once(self, data: bytes) -> bool:
        with _reporting("write it", self), contextlib.suppress(FileExistsError), self.path.open("xb") as file:
            file.write(data)
            return True
        syscalls.refresh(self.path.parent)  # so that the other's file shows
        return False

    def delete(self) -> None:
        with _reporting("delete it", self):
            self.path.unlink(missing_ok=True)

    def tidy(self) -> None:
        _remove_abandoned(self.path, prefix="")
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def lock(self, *, wait_s: float, name: str = LOCK_NAME) -> Lock:
        with _reporting("write to it", self):
            _make_folder(self.path)
            return FileLock(self.path / name, wait_s=wait_s)


def _look_up(call: Callable[[Path], T], path: Path) -> T:
    """Return `call(path)`. If the path seems absent, refresh NFS's cache of its parents and try once more."""
    try:
        return call(path)
    except FileNotFoundError:
        for folder in reversed(path.parents[:_REFRESHED_FOLDERS]):
            syscalls.refresh(folder)
    return call(path)


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        if path.is_file():
            raise StorageError("this is a file, where a folder is needed", path=path)
        with contextlib.suppress(FileExistsError):  # another rank's, which this machine may not see yet
            path.mkdir()
        syscalls.sync_folder(path.parent)


def _remove_abandoned(folder: Path, *, prefix: str) -> None:
    """Delete our temporary files whose writers are dead. A live writer holds its file's lock."""
    for name in LocalLocation(folder).list():
        if name.startswith(prefix) and _TEMPORARY.fullmatch(name):
            remove_if_abandoned(folder / name)


class _LocalReader(FileReader):
    def __init__(self, path: Path) -> None:
        self.origin = str(path)
        # Without O_NONBLOCK, opening a named pipe would wait for ever.
        flags = os.O_RDONLY | syscalls.BINARY | getattr(os, "O_NONBLOCK", 0)
        try:
            self._fd = _look_up(lambda path: os.open(path, flags), path)
        except (FileNotFoundError, NotADirectoryError):
            raise CheckpointNotFoundError("no such file", path=path) from None
        self._close = weakref.finalize(self, os.close, self._fd)
        self._close.atexit = False
        status = os.fstat(self._fd)
        self.size = status.st_size
        if not stat.S_ISREG(status.st_mode):
            self.close()
            raise StorageError("not a regular file", path=path)

    def read_into(self, offset: int, buffers: Sequence[Buffer]) -> None:
        try:
            complete = syscalls.read_at(self._fd, offset, buffers)
        except OSError as error:
            raise StorageError(f"cannot read it: {error.strerror}", path=self.origin) from error
        if not complete:
            raise self.cut_short(offset + sum(buffer.nbytes for buffer in buffers))

    def close(self) -> None:
        self._fd = -1
        self._close()


class _LocalWriter(SeekableWriter):
    """Writes beside the target, then syncs the file, renames it and syncs the folder."""

    def __init__(self, path: Path) -> None:
        prefix = f".endospore-{crc32(os.fsencode(path.name)):08x}-"
        _remove_abandoned(path.parent, prefix=prefix)
        self._path = path
        for _ in range(_CREATION_ATTEMPTS):
            self._temporary = path.with_name(f"{prefix}{os.urandom(6).hex()}.tmp")
            if (fd := create_locked(self._temporary)) is not None:
                break
        else:
            raise StorageError("cannot write it: something keeps deleting its temporary file", path=path)
        self._fd = fd
        self._end = 0
        self._direct: DirectFile | None = None
        self._behind: WriteBehind | None = None
        with contextlib.suppress(OSError):  # a private file stays private when it is replaced
            self._temporary.chmod(stat.S_IMODE(path.stat().st_mode) | stat.S_IWUSR)

    def expect(self, nbytes: int) -> None:
        if nbytes >= _DIRECT_BYTES:
            with contextlib.suppress(StorageError):  # The file may come out smaller, and fit.
                self.reserve(nbytes)
            self._behind = WriteBehind(self.write_at, self._end)

    def reserve(self, nbytes: int) -> None:
        with _reporting("write it", self._path):
            if syscalls.reserve(self._fd, nbytes) and nbytes >= _DIRECT_BYTES and not self._direct:
                self._direct = DirectFile.beside(self._temporary, self._fd)

    def write(self, buffers: Sequence[Buffer]) -> None:
        self._behind.append(buffers) if self._behind else self.write_at(self._end, buffers)
        self._end += sum(buffer.nbytes for buffer in buffers)

    def write_at(self, offset: int, buffers: Sequence[Buffer]) -> None:
        with _reporting("write it", self._path):
            if self._direct:
                self._direct.write_at(offset, buffers)
                return
            syscalls.write_at(self._fd, offset, buffers)
        nbytes = sum([buffer.nbytes for buffer in buffers])
        if nbytes >= _WRITEBACK_BYTES:
            syscalls.start_writeback(self._fd, offset, nbytes)

    def commit(self) -> None:
        with _reporting("write it", self._path):
            if self._behind:
                self._behind.finish()
                os.ftruncate(self._fd, self._end)
            if self._direct:
                self._direct.finish()
            syscalls.sync_file(self._fd)
            if sys.platform == "win32":  # which cannot rename an open file
                self._close()
            syscalls.replace(self._temporary, self._path)
            self._close()
            syscalls.sync_folder(self._path.parent)

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._close()
        with contextlib.suppress(OSError):
            self._temporary.unlink()

    def _close(self) -> None:
        if self._behind:
            self._behind.close()
        fd, self._fd = self._fd, -1
        direct, self._direct = self._direct, None
        if direct:
            direct.close()
        if fd >= 0:
            os.close(fd)
