"""A source over tensors that lie in C order in one file, with or without block checksums."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from zlib_ng.zlib_ng import crc32

from endospore.errors import CorruptCheckpointError
from endospore.storage.location import FileReader
from endospore.tensors.dtypes import Array
from endospore.tensors.region import Region
from endospore.tensors.stream import as_bytes
from endospore.tensors.tensor_source import Read, TensorInfo, TensorSource
from endospore.tensors.threads import for_each

BLOCK_BYTES = 256 << 10
_TASK_BYTES = 8 << 20
_SCRATCH_BYTES = 4 << 20


def block_count(nbytes: int) -> int:
    return -(-nbytes // BLOCK_BYTES)


def block_checksums(arrays: Sequence[Array]) -> list[int]:
    """The CRC-32 of each block of each array."""
    checksums = []
    for array in arrays:
        if array.nbytes > BLOCK_BYTES:
            data = as_bytes(array)
            checksums += [crc32(data[at : at + BLOCK_BYTES]) for at in range(0, len(data), BLOCK_BYTES)]
        elif array.nbytes:
            checksums.append(crc32(array))
    return checksums


class PackedSource(TensorSource):
    """Whole tensors at known `offsets` of a file, which the caller has checked against its size.

    `checksums` has an entry for each block of each tensor, and `first_block` says where a tensor's
    entries begin. Each block is checked as soon as it is read, while it is still in cache.
    """

    def __init__(
        self,
        reader: FileReader,
        tensors: Mapping[str, TensorInfo],
        offsets: Mapping[str, int],
        checksums: Sequence[int] | None = None,
        first_block: Mapping[str, int] | None = None,
    ) -> None:
        self.tensors = tensors
        self.origin = reader.origin
        self._reader = reader
        self._offsets = offsets
        self._checksums = checksums
        self._first_block = first_block or {}

    def read(self, reads: Sequence[Read]) -> None:
        for_each(lambda task: task(), self._tasks(reads), threads=self._reader.threads)

    def close(self) -> None:
        self._reader.close()

    def _tasks(self, reads: Sequence[Read]) -> Iterator[Callable[[], None]]:
        small = []
        for read in reads:
            nbytes = read.out.nbytes
            if not nbytes:
                continue
            if (
                nbytes <= BLOCK_BYTES
                and nbytes == self.tensors[read.name].nbytes
                and read.out.flags.c_contiguous
            ):
                small.append(read)
            else:
                yield from self._large_tasks(read)
        yield from self._small_tasks(small)

    def _small_tasks(self, reads: list[Read]) -> Iterator[Callable[[], None]]:
        """Small tensors that are neighbours in the file are read with one call."""
        offsets, limit = self._offsets, self._reader.request_bytes
        run: list[Read] = []
        start = end = 0
        for read in sorted(reads, key=lambda read: offsets[read.name]):
            offset = offsets[read.name]
            if offset != end or end - start >= limit:
                if run:
                    yield partial(self._read_run, start, run)
                run, start = [], offset
            run.append(read)
            end = offset + read.out.nbytes
        if run:
            yield partial(self._read_run, start, run)

    def _large_tasks(self, read: Read) -> Iterator[Callable[[], None]]:
        info, region = self.tensors[read.name], read.region
        first, stop = region.span(info.shape)
        if stop - first == region.size and read.out.flags.c_contiguous:
            out, start = as_bytes(read.out), first * info.dtype.itemsize
            while out:
                nbytes = _TASK_BYTES - start % _TASK_BYTES
                yield partial(self._read_range, read.name, start, out[:nbytes])
                out, start = out[nbytes:], start + nbytes
            return
        for piece in region.split(_SCRATCH_BYTES // info.dtype.itemsize, within=info.shape):
            yield partial(self._read_strided, read.name, piece, read.out[piece.relative_to(region).index])

    def _read_run(self, offset: int, run: list[Read]) -> None:
        self._reader.read_into(offset, [read.out for read in run])
        if self._checksums is not None:
            checksums, first_block = self._checksums, self._first_block
            for read in run:
                if (found := crc32(read.out)) != (expected := checksums[first_block[read.name]]):
                    raise self._damage(read.name, 0, found, expected)

    def _read_strided(self, name: str, region: Region, out: Array) -> None:
        shape = self.tensors[name].shape
        first, stop = region.span(shape)
        data = self._read_around(name, first * out.itemsize, stop * out.itemsize)
        strides = [math.prod(shape[dim + 1 :]) * out.itemsize for dim in range(len(shape))]
        out[...] = np.ndarray(out.shape, out.dtype, data, 0, strides)

    def _read_range(self, name: str, start: int, out: memoryview) -> None:
        """Fill `out` with a tensor's bytes from `start` on. Only partial blocks at its ends are copied."""
        stop = start + len(out)
        low = min(stop, start + -start % BLOCK_BYTES)
        high = stop if stop == self.tensors[name].nbytes else max(low, stop - stop % BLOCK_BYTES)
        if start < low:
            out[: low - start] = self._read_around(name, start, low)
        self._read_blocks(name, low, out[low - start : high - start])
        if high < stop:
            out[high - start :] = self._read_around(name, high, stop)

    def _read_around(self, name: str, start: int, stop: int) -> memoryview:
        """Read a byte range of a tensor, widened to whole blocks if those have checksums to be checked."""
        low, high = start, stop
        if self._checksums is not None:
            low, high = (
                start - start % BLOCK_BYTES,
                min(stop + -stop % BLOCK_BYTES, self.tensors[name].nbytes),
            )
        scratch = np.empty(high - low, np.uint8).data
        self._read_blocks(name, low, scratch)
        return scratch[start - low : stop - low]

    def _read_blocks(self, name: str, start: int, out: memoryview) -> None:
        offset, checksums = self._offsets[name] + start, self._checksums
        if checksums is None:
            self._reader.read_into(offset, [out])
            return
        first, step = self._first_block[name], self._reader.request_bytes
        index = start // BLOCK_BYTES
        for at in range(0, len(out), step):
            part = out[at : at + step]
            self._reader.read_into(offset + at, [part])
            for low in range(0, len(part), BLOCK_BYTES):
                if (found := crc32(part[low : low + BLOCK_BYTES])) != checksums[first + index]:
                    raise self._damage(name, index, found, checksums[first + index])
                index += 1

    def _damage(self, name: str, index: int, found: int, expected: int) -> CorruptCheckpointError:
        message = f"{name!r} is damaged: block {index} has CRC-32 {found:08x}, expected {expected:08x}"
        return CorruptCheckpointError(message, path=self.origin, tensors=[name])
