"""Writing tensors with a format's own bytes between them, on several threads and in one pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Protocol

from zlib_ng.zlib_ng import crc32, crc32_combine

from endospore.formats.packed import BLOCK_BYTES, block_checksums
from endospore.storage.location import Buffer, FileWriter, SeekableWriter
from endospore.tensors.stream import BATCH_BYTES, Batch, batches, fetch
from endospore.tensors.tensor_source import TensorSource
from endospore.tensors.threads import for_each, write_threads


class PieceEncryptor(Protocol):
    """A cipher that encrypts each piece of a file separately, so that pieces can be written in any order."""

    def size(self, nbytes: int) -> int:
        """How many bytes a piece of `nbytes` takes once it is encrypted."""

    def seal(self, buffers: Sequence[Buffer]) -> Buffer:
        """Encrypt the buffers as one piece."""


def crc_of_blocks(crc: int, checksums: Sequence[int], nbytes: int) -> int:
    """Continue a checksum over `nbytes` of a tensor, given the checksums of its blocks."""
    for checksum, at in zip(checksums, range(0, nbytes, BLOCK_BYTES), strict=True):
        crc = crc32_combine(crc, checksum, min(BLOCK_BYTES, nbytes - at))
    return crc


class FramedFile:
    """Writes a header, all the tensors of a source with headers between them, and a trailer.

    Call `begin`, and then `append` for the trailer, which may depend on `crc` and `blocks`. `frames` has the
    bytes to insert, by tensor name and byte offset, which must be a multiple of `BATCH_BYTES`. `names` sets
    the tensors' order.
    """

    def __init__(
        self,
        writer: FileWriter,
        source: TensorSource,
        frames: Mapping[tuple[str, int], bytes],
        *,
        names: Sequence[str] | None = None,
        envelope: PieceEncryptor | None = None,
        checksum: bool = False,
    ) -> None:
        #: With `checksum`: the CRC-32 of all that is written so far, and that of each block of each tensor.
        self.crc = 0
        self.blocks: list[int] = []
        self._writer, self._source, self._frames = writer, source, frames
        self._envelope, self._checksum = envelope, checksum
        self._names = source.tensors if names is None else names
        self._end = 0

    def begin(self, opening: bytes, *, ending_bytes: int = 0) -> None:
        """Write `opening` and the tensors. `ending_bytes` is the size of the trailer that will follow."""
        work = list(batches(self._source, self._names))
        lengths = [batch.nbytes + sum(map(len, self._frames_of(batch))) for batch in work]
        offsets = list(accumulate(map(self._stored, lengths), initial=self._stored_in_pieces(len(opening))))
        self._writer.reserve(offsets[-1] + self._stored_in_pieces(ending_bytes))
        self.append(opening)
        sums: dict[int, tuple[int, list[int]]] = {}

        def write(index: int) -> None:
            buffers: list[Buffer] = []
            crc, blocks = 0, []
            for frame, array in zip(
                self._frames_of(work[index]), fetch(self._source, work[index]), strict=True
            ):
                buffers += [memoryview(frame), array]
                if self._checksum:
                    checksums = block_checksums([array])
                    crc = crc_of_blocks(crc32(frame, crc), checksums, array.nbytes)
                    blocks += checksums
            sums[index] = crc, blocks
            self._put(offsets[index], buffers)

        if isinstance(self._writer, SeekableWriter):
            for_each(write, range(len(work)), threads=write_threads())
        else:
            for index in range(len(work)):
                write(index)
        for index, length in enumerate(lengths):
            self.crc = crc32_combine(self.crc, sums[index][0], length)
            self.blocks += sums[index][1]
        self._end = offsets[-1]

    def append(self, data: bytes) -> None:
        self.crc = crc32(data, self.crc)
        for at in range(0, len(data), BATCH_BYTES):
            piece = memoryview(data)[at : at + BATCH_BYTES]
            self._put(self._end, [piece])
            self._end += self._stored(len(piece))

    def _frames_of(self, batch: Batch) -> list[bytes]:
        return [self._frames.get((name, batch.skip or 0), b"") for name in batch.names]

    def _stored(self, nbytes: int) -> int:
        return self._envelope.size(nbytes) if self._envelope else nbytes

    def _stored_in_pieces(self, nbytes: int) -> int:
        return sum(self._stored(min(BATCH_BYTES, nbytes - at)) for at in range(0, nbytes, BATCH_BYTES))

    def _put(self, offset: int, buffers: Sequence[Buffer]) -> None:
        buffers = [self._envelope.seal(buffers)] if self._envelope else buffers
        if isinstance(self._writer, SeekableWriter):
            self._writer.write_at(offset, buffers)
        else:
            self._writer.write(buffers)
