"""The interface to storage: locations, and the readers and writers of their files."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, Protocol, Self, TypeAlias

from endospore.errors import CorruptCheckpointError
from endospore.tensors.dtypes import Array
from endospore.tensors.stream import as_bytes
from endospore.tensors.threads import cpu_threads

#: Contiguous memory: an array, or a view of bytes.
Buffer: TypeAlias = "Array | memoryview"
PathLike: TypeAlias = "str | os.PathLike[str]"

LOCK_NAME = ".endospore.lock"
#: Present only while files of an older checkpoint are being replaced, one after the other.
REPLACING_NAME = "endospore.replacing"


def byte_view(buffer: Buffer) -> memoryview:
    return buffer if isinstance(buffer, memoryview) else as_bytes(buffer)


class FileReader(ABC):
    """An open file. Several threads may read from it at once."""

    #: The path, for messages.
    origin: str
    size: int
    #: The size of read that suits it: a whole number of MiB. This much is still in cache afterwards.
    request_bytes = 1 << 20

    @property
    def threads(self) -> int:
        """How many reads are best kept in flight."""
        return cpu_threads()

    @abstractmethod
    def read_into(self, offset: int, buffers: Sequence[Buffer]) -> None:
        """Fill the buffers, one after the other, with the bytes from `offset` on."""

    @abstractmethod
    def close(self) -> None: ...

    def read(self, offset: int, nbytes: int) -> bytearray:
        if offset + nbytes > self.size:
            raise self.cut_short(offset + nbytes)
        data = bytearray(nbytes)
        self.read_into(offset, [memoryview(data)])
        return data

    def cut_short(self, needed: int) -> CorruptCheckpointError:
        return CorruptCheckpointError(
            f"the file is cut short: it ends before byte {needed}", path=self.origin
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class FileWriter(ABC):
    """A file being written. It appears, whole and durable, only when the `with` ends without an error."""

    def expect(self, nbytes: int) -> None:  # noqa: B027 (it is only a hint)
        """Announce roughly how large the file will be, where `reserve` cannot be told exactly."""

    @abstractmethod
    def reserve(self, nbytes: int) -> None:
        """Announce the exact final size, if it is known. A full disk then shows at once."""

    @abstractmethod
    def write(self, buffers: Sequence[Buffer]) -> None:
        """Append the buffers. They may be changed once this returns."""

    @abstractmethod
    def commit(self) -> None:
        """Make the file durable, and give it its name."""

    @abstractmethod
    def abort(self) -> None:
        """Discard what was written. Never raises."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        committed = False
        try:
            if error_type is None:
                self.commit()
                committed = True
        finally:
            if not committed:
                self.abort()


class SeekableWriter(FileWriter):
    """A writer that can be filled in any order, by several threads at once."""

    @abstractmethod
    def write_at(self, offset: int, buffers: Sequence[Buffer]) -> None: ...


class Lock(Protocol):
    def check(self) -> None:
        """Raise `LockedError` if the lock has passed to somebody else."""

    def release(self) -> None: ...


class Location(ABC):
    """The name of a file or a folder, which need not exist. Failures are raised as `CheckpointError`s."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> Location: ...

    @abstractmethod
    def __truediv__(self, name: str) -> Location: ...

    @abstractmethod
    def __str__(self) -> str:
        """The absolute path or the URL."""

    @abstractmethod
    def kind(self) -> Literal["file", "folder"] | None:
        """What is at this location, or None if nothing is."""

    @abstractmethod
    def list(self) -> list[str]:
        """The sorted names of the files and folders directly inside; none if there is no such folder."""

    @abstractmethod
    def open(self) -> FileReader:
        """Open this file for reading. Raises `CheckpointNotFoundError` if there is none."""

    @abstractmethod
    def create(self) -> FileWriter:
        """Begin a file that will replace this one atomically. Missing folders are made."""

    @abstractmethod
    def create_once(self, data: bytes) -> bool:
        """Write a small file unless it exists, and return whether this call wrote it.

        Concurrent callers must pass different data. A reader may see the file before it is complete.
        """

    @abstractmethod
    def delete(self) -> None:
        """Remove this file, if it exists."""

    @abstractmethod
    def tidy(self) -> None:
        """Remove what killed writers left in this folder, and the folder itself if it is then empty."""

    @abstractmethod
    def lock(self, *, wait_s: float, name: str = LOCK_NAME) -> Lock:
        """Become this folder's one writer, until `release` or the end of the process.

        Another `name` gives another lock.
        """

    def __fspath__(self) -> str:
        return str(self)

    def read_bytes(self) -> bytes:
        with self.open() as reader:
            return bytes(reader.read(0, reader.size))

    def write_bytes(self, data: bytes) -> None:
        with self.create() as writer:
            writer.write([memoryview(data)])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"
