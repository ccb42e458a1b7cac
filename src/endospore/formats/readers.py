"""Readers made from other things: bytes in memory, stretches of another file, a file that stays closed."""

from __future__ import annotations

import contextlib
import io
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from endospore.errors import CorruptCheckpointError
from endospore.storage.local import LocalLocation
from endospore.storage.location import Buffer, FileReader, Location, byte_view

HEAD_BYTES = 4096
#: How many files of one checkpoint stay open. macOS allows a process 256, and `diff` opens two checkpoints.
OPEN_FILES = 64


def head_of(reader: FileReader) -> bytes:
    """The start of a file, from which its format can be told."""
    return bytes(reader.read(0, min(reader.size, HEAD_BYTES)))


@contextlib.contextmanager
def closing_on_error() -> Iterator[contextlib.ExitStack]:
    """An `ExitStack` that closes what was added to it only if the block raises."""
    with contextlib.ExitStack() as stack:
        yield stack
        stack.pop_all()


class BytesReader(FileReader):
    def __init__(self, data: bytes, origin: str) -> None:
        self.origin, self.size = origin, len(data)
        self._data = memoryview(data)

    def read_into(self, offset: int, buffers: Sequence[Buffer]) -> None:
        for out in map(byte_view, buffers):
            out[:] = self._data[offset : offset + len(out)]
            offset += len(out)

    def close(self) -> None:
        pass


class ReaderWrapper(FileReader):
    """The base of a reader that reads through `inner`, and closes it when it is closed."""

    def __init__(self, inner: FileReader) -> None:
        self.origin, self.size, self.request_bytes = inner.origin, inner.size, inner.request_bytes
        self.inner = inner

    @property
    def threads(self) -> int:
        return self.inner.threads

    def close(self) -> None:
        self.inner.close()


def cut_at(
    starts: Sequence[int], offset: int, buffers: Sequence[Buffer]
) -> Iterator[tuple[int, int, memoryview]]:
    """Cut a read wherever a new part of the file starts; the last of `starts` is the file's end.

    Yields the index of a part, an offset in it, and the memory to fill from there.
    """
    for out in map(byte_view, buffers):
        while out:
            index = bisect_right(starts, offset) - 1
            count = min(len(out), starts[index + 1] - offset)
            yield index, offset - starts[index], out[:count]
            out, offset = out[count:], offset + count


class SplicedReader(ReaderWrapper):
    """Presents some byte ranges of a file, joined end to end, as one file."""

    def __init__(self, inner: FileReader, stretches: Sequence[range]) -> None:
        super().__init__(inner)
        self._stretches = stretches
        self._starts = list(accumulate(map(len, stretches), initial=0))
        self.size = self._starts[-1]

    def read_into(self, offset: int, buffers: Sequence[Buffer]) -> None:
        for index, skip, out in cut_at(self._starts, offset, buffers):
            self.inner.read_into(self._stretches[index].start + skip, [out])


def open_one_of(location: Location, count: int) -> FileReader:
    """Open one of `count` files. If they would take too many descriptors, each read opens its file anew."""
    too_many = count > OPEN_FILES and isinstance(location, LocalLocation)
    return _ReopeningReader(location) if too_many else location.open()


class _ReopeningReader(FileReader):
    def __init__(self, location: Location) -> None:
        self._location = location
        with location.open() as reader:
            self.origin, self.size, self.request_bytes = reader.origin, reader.size, reader.request_bytes

    def read_into(self, offset: int, buffers: Sequence[Buffer]) -> None:
        with self._location.open() as reader:
            if reader.size != self.size:
                raise CorruptCheckpointError("the file changed while it was being read", path=self.origin)
            reader.read_into(offset, buffers)

    def close(self) -> None:
        pass


class _RawFile(io.RawIOBase):
    def __init__(self, reader: FileReader) -> None:
        self._reader, self._at = reader, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        at = offset + (0, self._at, self._reader.size)[whence]
        if at < 0:
            raise OSError("an offset lies before the start of the file")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer)[: max(0, self._reader.size - self._at)]
        if out:
            self._reader.read_into(self._at, [out])
        self._at += len(out)
        return len(out)


def as_file(reader: FileReader) -> io.BufferedReader[_RawFile]:
    """A reader as a file object, for the standard library's parsers. Closing it leaves the reader open."""
    return io.BufferedReader(_RawFile(reader))
