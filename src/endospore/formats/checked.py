"""Checks CRC-32s that cover a whole file or a whole storage, without reading it twice.

A `ChecksummingReader` notes the checksum of each read. After the first read that a checksum covers, the notes
are combined, and only the bytes that nobody asked for are read. So a load reads the file once, and a slice is
never returned unchecked.
"""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from endospore.errors import CorruptCheckpointError
from endospore.formats.readers import ReaderWrapper
from endospore.storage.location import Buffer, FileReader, byte_view
from endospore.tensors.tensor_source import Read, TensorSource
from endospore.tensors.threads import for_each

#: Something that goes into a checksum: a stretch of the file, given bytes, or so many zero bytes.
ChecksumInput: TypeAlias = range | bytes | int

_MASK = 0xFFFFFFFF
_TASK_BYTES = 8 << 20


def extend(crc: int, data: bytes | int) -> int:
    """Continue a CRC-32 over some bytes, or over a number of zero bytes, which takes constant time."""
    if isinstance(data, bytes):
        return crc32(data, crc)
    return crc32_combine(crc ^ _MASK, 0, data % _MASK) ^ _MASK


class ChecksummingReader(ReaderWrapper):
    """A reader that, while `noting` is set, remembers the CRC-32 of each range that is read."""

    def __init__(self, inner: FileReader) -> None:
        super().__init__(inner)
        self.noting = False
        self._notes: dict[int, tuple[int, int]] = {}

    def read_into(self, offset: int, buffers: Sequence[Buffer]) -> None:
        if not self.noting:
            self.inner.read_into(offset, buffers)
            return
        step = self.request_bytes  # small enough to be still in cache
        for out in filter(len, map(byte_view, buffers)):
            crc = 0
            for at in range(0, len(out), step):
                self.inner.read_into(offset + at, [out[at : at + step]])
                crc = crc32(out[at : at + step], crc)
            self._notes[offset] = len(out), crc
            offset += len(out)

    def checksums(self, alternatives: Sequence[Sequence[ChecksumInput]]) -> list[int]:
        """The CRC-32 of each list of inputs. Only the ranges that have not been noted are read."""
        notes = dict(self._notes)
        starts = sorted(notes)
        stretches = {part for inputs in alternatives for part in inputs if isinstance(part, range)}
        pieces = {stretch: list(_pieces(stretch, notes, starts)) for stretch in stretches}
        known = {piece: crc for cut in pieces.values() for piece, crc in cut if crc is not None}

        def take(piece: range) -> None:
            scratch, crc = np.empty(min(len(piece), self.request_bytes), np.uint8), 0
            for at in piece[:: len(scratch)]:
                self.inner.read_into(at, [part := scratch[: piece.stop - at]])
                crc = crc32(part, crc)
            known[piece] = crc

        unread = [piece for cut in pieces.values() for piece, crc in cut if crc is None]
        for_each(take, sorted(unread, key=lambda piece: piece.start), threads=self.threads)

        def total(inputs: Sequence[ChecksumInput]) -> int:
            crc = 0
            for part in inputs:
                if isinstance(part, range):
                    for piece, _ in pieces[part]:
                        crc = crc32_combine(crc, known[piece], len(piece))
                else:
                    crc = extend(crc, part)
            return crc

        return list(map(total, alternatives))


def _pieces(
    stretch: range, notes: Mapping[int, tuple[int, int]], starts: Sequence[int]
) -> Iterator[tuple[range, int | None]]:
    """Cut a stretch into what has been noted, with its checksum, and what has yet to be read."""
    at = stretch.start
    while at < stretch.stop:
        length, crc = notes.get(at, (0, None))
        if crc is None or at + length > stretch.stop:
            following = bisect_left(starts, at + 1)
            stop = min(stretch.stop, at + _TASK_BYTES, *starts[following : following + 1])
            length, crc = stop - at, None
        yield range(at, at + length), crc
        at += length


@dataclass(eq=False)
class ExpectedChecksum:
    """A CRC-32 that a file claims for some of its bytes."""

    expected: int
    #: The lists of inputs that it may be the checksum of, as writers differ in what they include.
    alternatives: Sequence[Sequence[ChecksumInput]]
    #: The tensors that it covers.
    tensors: Sequence[str]
    #: What to say if it does not match.
    problem: str
    #: None until it has been computed.
    found: int | None = None


class CheckedSource(TensorSource):
    """Wraps a source that reads through `summing`, and checks each checksum when its tensors are first read.

    A mismatch raises `CorruptCheckpointError`, at that read and at every later one.
    """

    def __init__(
        self, source: TensorSource, summing: ChecksummingReader, checksums: Sequence[ExpectedChecksum]
    ) -> None:
        self.tensors, self.origin = source.tensors, source.origin
        self._source, self._tally = source, summing
        self._covering = {name: checksum for checksum in checksums for name in checksum.tensors}
        self._unchecked = len(checksums)
        self._lock = threading.Lock()
        summing.noting = bool(checksums)
        self._check([checksum for checksum in checksums if not checksum.tensors])

    def read(self, reads: Sequence[Read]) -> None:
        self._source.read(reads)
        self._check(list({self._covering[read.name] for read in reads if read.name in self._covering}))

    def _check(self, checksums: list[ExpectedChecksum]) -> None:
        if any(checksum.found is None for checksum in checksums):
            with self._lock:
                due = [checksum for checksum in checksums if checksum.found is None]
                sums = iter(self._tally.checksums([r for checksum in due for r in checksum.alternatives]))
                for checksum in due:
                    found = [next(sums) for _ in checksum.alternatives]
                    checksum.found = checksum.expected if checksum.expected in found else found[0]
                self._unchecked -= len(due)
                self._tally.noting = self._unchecked > 0
        for checksum in checksums:
            if checksum.found != checksum.expected:
                message = f"CRC-32 {checksum.found:08x}, expected {checksum.expected:08x}: {checksum.problem}"
                raise CorruptCheckpointError(message, path=self.origin, tensors=checksum.tensors)

    def close(self) -> None:
        self._source.close()
