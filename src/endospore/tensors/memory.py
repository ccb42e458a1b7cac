"""Tensors in host memory: a source over arrays, and arenas to copy them into."""

from __future__ import annotations

import contextlib
import math
import mmap
import sys
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from endospore.tensors.dtypes import Array
from endospore.tensors.tensor_source import Read, TensorInfo, TensorSource
from endospore.tensors.threads import for_each

_ALIGNMENT = 64
_COPY_BYTES = 16 << 20
_ARENA_BYTES = 64 << 20
_MADV_HUGEPAGE, _MADV_WIPEONFORK = 14, 18


class MemorySource(TensorSource):
    """A source over arrays: one for each tensor, in its carrier dtype, laid out as `TensorInfo.local`."""

    def __init__(self, tensors: Mapping[str, TensorInfo], arrays: Mapping[str, Array]) -> None:
        self.tensors = tensors
        self.arrays = arrays

    def view(self, name: str, shard: int) -> Array | None:
        return self._shard(name, shard)

    def read(self, reads: Sequence[Read]) -> None:
        pairs = [(read.out, self._shard(read.name, read.shard), read) for read in reads]
        copies = [(out, held if held.shape == out.shape else held[r.region.index]) for out, held, r in pairs]
        for_each(_copy, _batches(copies))

    def _shard(self, name: str, shard: int) -> Array:
        info, array = self.tensors[name], self.arrays[name]
        return array if len(info.shards) == 1 else array[info.local[1][shard].index]


def _batches(copies: list[tuple[Array, Array]]) -> Iterator[list[tuple[Array, Array]]]:
    """Similar amounts of work for each thread: small copies grouped, large ones cut by rows."""
    batch: list[tuple[Array, Array]] = []
    size = 0
    for out, held in copies:
        if out.nbytes > 2 * _COPY_BYTES:
            rows = max(1, len(out) * _COPY_BYTES // out.nbytes)
            yield from ([(out[i : i + rows], held[i : i + rows])] for i in range(0, len(out), rows))
            continue
        batch.append((out, held))
        size += out.nbytes
        if size >= _COPY_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _copy(batch: list[tuple[Array, Array]]) -> None:
    for out, held in batch:
        out[...] = held


def arena(nbytes: int) -> Array:
    """Allocate uninitialised bytes, aligned to 64. NumPy uses huge pages for a large allocation."""
    spare = np.empty(nbytes + _ALIGNMENT, np.uint8)
    skip = -spare.ctypes.data % _ALIGNMENT
    return spare[skip : skip + nbytes]


def own_pages(nbytes: int) -> Array:
    """Allocate page-aligned memory for direct I/O or GPU copies. On Linux, a forked child sees zeros in it.

    If children inherited it, each fork of a data loader would copy its pages, or move them during a transfer.
    """
    if sys.platform != "linux":
        return arena(nbytes)
    memory = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE)
    for advice in (_MADV_HUGEPAGE, _MADV_WIPEONFORK):
        with contextlib.suppress(OSError):
            memory.madvise(advice)
    return np.frombuffer(memory, np.uint8)


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def _local_bytes(info: TensorInfo) -> int:
    return _aligned(info.nbytes if info.is_whole else math.prod(info.local[0]) * info.dtype.itemsize)


def snapshot_bytes(tensors: Mapping[str, TensorInfo]) -> int:
    """The size of the buffer that `lay_out` and `snapshot` need."""
    return sum(map(_local_bytes, tensors.values()))


def lay_out(tensors: Mapping[str, TensorInfo], buffer: Array | memoryview) -> MemorySource:
    """A source whose tensors are views of `buffer`, one after the other. Nothing is copied."""
    arrays: dict[str, Array] = {}
    offset = 0
    for name, info in tensors.items():
        arrays[name] = np.ndarray(info.local[0], info.dtype.carrier, buffer, offset)
        offset += _local_bytes(info)
    return MemorySource(tensors, arrays)


def snapshot(source: TensorSource, buffer: Array | memoryview) -> MemorySource:
    """Copy what a live source holds into a buffer of at least `snapshot_bytes`."""
    copy = lay_out(source.tensors, buffer)
    source.read(
        [
            Read(name, shard, info.region.start, copy._shard(name, shard))
            for name, info in source.tensors.items()
            for shard in range(len(info.shards))
        ]
    )
    return copy


def allocate(tensors: Mapping[str, TensorInfo]) -> dict[str, Array]:
    """An uninitialised array for the whole of each tensor.

    Neighbours share an arena, which spares most page faults. Arenas stay small, as one array that is
    still in use keeps all of its arena.
    """
    arrays: dict[str, Array] = {}
    left = sum(_aligned(info.nbytes) for info in tensors.values())
    buffer, offset, room = arena(0), 0, 0
    for name, info in tensors.items():
        size = _aligned(info.nbytes)
        if offset + size > room:
            offset, room = 0, max(size, min(left, _ARENA_BYTES))
            buffer = arena(room)
        arrays[name] = np.ndarray(info.shape, info.dtype.carrier, buffer, offset)
        offset += size
        left -= size
    return arrays
