"""Whole tensors as a stream of C-order bytes, in bounded memory. Every writer is fed from here."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import msgspec
import numpy as np

from endospore.tensors.dtypes import Array
from endospore.tensors.region import Region, regions_of_span
from endospore.tensors.tensor_source import Read, TensorInfo, TensorSource, plan_reads

BATCH_BYTES = 4 << 20
_BATCH_TENSORS = 1000


class Batch(msgspec.Struct, frozen=True):
    """A range of the byte stream: several small tensors, or a part of one large tensor."""

    #: Its position in the stream.
    offset: int
    nbytes: int
    names: list[str]
    #: For a part of a tensor, the byte of it at which the part begins: a multiple of `BATCH_BYTES`.
    skip: int | None = None


def batches(source: TensorSource, names: Iterable[str]) -> Iterator[Batch]:
    """Cut the named tensors, laid end to end, into batches of at most `BATCH_BYTES`."""
    group: list[str] = []
    offset = size = 0
    for name in names:
        nbytes = source.tensors[name].nbytes
        if group and (size + nbytes > BATCH_BYTES or len(group) == _BATCH_TENSORS):
            yield Batch(offset, size, group)
            group, offset, size = [], offset + size, 0
        if nbytes <= BATCH_BYTES:
            group.append(name)
            size += nbytes
            continue
        for skip in range(0, nbytes, BATCH_BYTES):
            yield Batch(offset + skip, min(BATCH_BYTES, nbytes - skip), [name], skip)
        offset += nbytes
    if group:
        yield Batch(offset, size, group)


def fetch(source: TensorSource, batch: Batch) -> list[Array]:
    """One contiguous array for each name of a batch: the source's own memory where possible."""
    if batch.skip is not None:
        return [_fetch_part(source, batch.names[0], batch.skip, batch.nbytes)]
    arrays: list[Array] = []
    reads: list[Read] = []
    for name in batch.names:
        info = source.tensors[name]
        array = source.view(name, 0) if info.is_whole else None
        if array is None or not array.flags.c_contiguous:
            array = np.empty(info.shape, info.dtype.carrier)
            reads += plan_reads(source, name, array)
        arrays.append(array)
    if reads:
        source.read(reads)
    return arrays


def _fetch_part(source: TensorSource, name: str, skip: int, nbytes: int) -> Array:
    info = source.tensors[name]
    first, count = skip // info.dtype.itemsize, nbytes // info.dtype.itemsize
    array = source.view(name, 0) if info.is_whole else None
    if array is not None and array.flags.c_contiguous:
        return array.reshape(-1)[first : first + count]
    out = np.empty(count, info.dtype.carrier)
    reads: list[Read] = []
    filled = 0
    for region in regions_of_span(info.shape, first, first + count):
        reads += plan_reads(source, name, out[filled : filled + region.size].reshape(region.shape), region)
        filled += region.size
    source.read(reads)
    return out


def as_bytes(array: Array) -> memoryview:
    """The memory of a contiguous array."""
    return array.reshape(-1).view(np.uint8).data


def stream(source: TensorSource, name: str) -> Iterator[memoryview]:
    """The bytes of one whole tensor, a batch at a time."""
    for batch in batches(source, [name]):
        yield as_bytes(fetch(source, batch)[0])


def shard_batches(tensors: Mapping[str, TensorInfo]) -> list[list[tuple[str, int, Region]]]:
    """Cut every shard into (tensor name, shard number, region), in batches of about `BATCH_BYTES`."""
    found: list[list[tuple[str, int, Region]]] = [[]]
    size = 0
    for name, info in tensors.items():
        step = BATCH_BYTES // info.dtype.itemsize
        for index, shard in enumerate(info.shards):
            for first in range(0, shard.size, step):
                if size >= BATCH_BYTES or len(found[-1]) >= _BATCH_TENSORS:
                    found.append([])
                    size = 0
                stop = min(first + step, shard.size)
                found[-1] += [(name, index, region) for region in regions_of_span(shard.shape, first, stop)]
                size += (stop - first) * info.dtype.itemsize
    return found
