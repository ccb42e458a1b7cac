"""Reading `.ckpt` files: walk the records' headers, and leave their contents where they are.

`docs/foreign-formats.md` describes the two fields that files of ours have besides the records.
"""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from endospore.errors import CorruptCheckpointError, UnknownFormatError
from endospore.formats.checked import CheckedSource, ChecksummingReader, ExpectedChecksum
from endospore.formats.framed import crc_of_blocks
from endospore.formats.mindspore.detect import OUR_FIELD, OUR_MAGIC
from endospore.formats.mindspore.protobuf import ProtoMessage, ProtoReader, payload
from endospore.formats.mindspore.types import FROM_CKPT, MAP_PARTS
from endospore.formats.packed import PackedSource, block_count
from endospore.formats.readers import SplicedReader
from endospore.formats.seal import check_version
from endospore.formats.untrusted import MAX_DOCUMENT_BYTES, parsing
from endospore.storage.location import FileReader
from endospore.tensors.assembly import Assembly, Part
from endospore.tensors.region import Region, Shape
from endospore.tensors.tensor_source import (
    MAX_DIMENSIONS,
    Contents,
    TensorInfo,
    TensorRef,
    TensorSource,
    is_valid_shape,
    whole_tensor,
)

FORMAT = "mindspore"
TRAILER_MAGIC, TRAILER_BYTES = b"crc_num", 17
#: What follows the magic in our first field: the version, and the length of the file.
OPENING = struct.Struct("<BQ")


@dataclass
class _CkptTensor:
    """A tensor whose bytes may be spread over adjacent records."""

    name: str
    type: str
    dims: Shape
    stretches: list[range]

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.stretches))


@dataclass
class _CkptIndex:
    """Where everything in a `.ckpt` is, as one pass over the records' headers finds it."""

    #: In the order of the file, with those that a later record has replaced.
    stored: list[_CkptTensor] = field(default_factory=list)
    #: For each name: the index of a tensor, or for a map parameter the three indices of each record.
    entries: dict[str, int | list[range]] = field(default_factory=dict)
    #: Records that MindSpore leaves out of its checksum when it writes them.
    unsummed: list[range] = field(default_factory=list)
    ours: list[range] = field(default_factory=list)
    end: int = 0
    crc: int | None = None


def read_ckpt(reader: FileReader, *, verify: bool) -> tuple[Contents, bytes | None]:
    """Open a `.ckpt`. Returns its records as a flat dict, and the encoded state tree if we wrote one.

    Closing the result closes the reader.
    """
    with parsing("checkpoint", reader.origin):
        proto = ProtoReader(reader, fields_per_message=2 * MAX_DIMENSIONS)
        walk = _walk(proto)
        tree = _check_opening(proto, walk)
        return _contents(proto, walk, verify), tree


def _walk(proto: ProtoReader) -> _CkptIndex:
    walk, size, previous = _CkptIndex(), proto.reader.size, None
    while walk.end < size:
        start = walk.end
        if size - start == TRAILER_BYTES:
            trailer = proto.data(range(start, size), TRAILER_BYTES)
            if trailer.startswith(TRAILER_MAGIC):
                walk.crc = int.from_bytes(trailer[len(TRAILER_MAGIC) :])
                break
        number, value, walk.end = proto.field(start, size)
        if number == OUR_FIELD:
            walk.ours.append(payload(value))
            continue
        if number != 1:
            raise ValueError(f"byte {start} does not begin a record")
        record = proto.message(value)
        name = record.text(1)
        _add(walk, name, record, continues=name == previous)
        if 3 in record or walk.stored[-1].type == "random_op":
            walk.unsummed.append(range(start, walk.end))
        previous = name
    return walk


def _add(walk: _CkptIndex, name: str, record: ProtoMessage, *, continues: bool) -> None:
    tensors = record.message(3).messages(1) if 3 in record else [record.message(2)]
    found = [_CkptTensor(name, t.text(2), t.integers(1), [t.stretch(3)]) for t in tensors]
    earlier, index = walk.entries[name] if continues else None, len(walk.stored)
    if 3 in record:
        if len(found) != len(MAP_PARTS) or isinstance(earlier, int):
            raise ValueError(f"the map parameter {name!r} is not made of keys, values and status")
        rows = earlier or []
        rows.append(range(index, index + len(found)))
        walk.entries[name] = rows
        walk.stored += found
    elif earlier is None:
        walk.entries[name] = index
        walk.stored += found
    elif earlier == index - 1 and (walk.stored[-1].type, walk.stored[-1].dims) == (
        found[0].type,
        found[0].dims,
    ):
        walk.stored[-1].stretches += found[0].stretches
    else:
        raise ValueError(f"the records of {name!r} differ in type or shape")


def _check_opening(proto: ProtoReader, walk: _CkptIndex) -> bytes | None:
    """If the file is ours, check its length and return its state tree."""
    opening = proto.data(walk.ours[0], MAX_DOCUMENT_BYTES) if walk.ours else b""
    if not opening.startswith(OUR_MAGIC) or len(opening) < len(OUR_MAGIC) + OPENING.size:
        walk.ours.clear()
        return None
    version, length = OPENING.unpack_from(opening, len(OUR_MAGIC))
    if length > proto.reader.size:
        raise proto.reader.cut_short(length)
    if length < proto.reader.size:
        raise ValueError(f"{proto.reader.size - length} stray bytes follow its end")
    if walk.crc is not None and not _sum_holds(proto, walk):
        raise ValueError("its names, shapes or plain values do not match its checksum")
    check_version(version, path=proto.reader.origin)
    return opening[len(OUR_MAGIC) + OPENING.size :] or None


def _has_blocks(stored: _CkptTensor) -> bool:
    return stored.type in FROM_CKPT


def _block_table(proto: ProtoReader, walk: _CkptIndex) -> list[int]:
    blocks = sum(
        block_count(len(s)) for stored in walk.stored if _has_blocks(stored) for s in stored.stretches
    )
    table = proto.data(walk.ours[-1], MAX_DOCUMENT_BYTES)
    if len(walk.ours) != 2 or len(table) != 4 * blocks:
        raise ValueError(f"it lacks the checksums of its {blocks} blocks")
    checksums: list[int] = np.frombuffer(table, "<u4").tolist()
    return checksums


def _sum_holds(proto: ProtoReader, walk: _CkptIndex) -> bool:
    """Whether the CRC trailer of a file of ours matches its headers and its table of block checksums.

    No tensor is read but the scalars, which may be copies of plain values that nothing else will read.
    """
    table = _block_table(proto, walk)
    crc = at = block = 0
    for stored in filter(_has_blocks, walk.stored):
        for stretch in stored.stretches:
            checksums = table[block : block + block_count(len(stretch))]
            block += len(checksums)
            if stored.dims:
                crc = crc32(proto.data(range(at, stretch.start), 2 * MAX_DOCUMENT_BYTES), crc)
                crc, at = crc_of_blocks(crc, checksums, len(stretch)), stretch.stop
    return crc32(proto.data(range(at, walk.end), 2 * MAX_DOCUMENT_BYTES), crc) == walk.crc


def _info(stored: _CkptTensor, path: str) -> TensorInfo:
    if stored.type not in FROM_CKPT:
        raise UnknownFormatError(f"{stored.name!r} has the unknown type {stored.type!r:.40}", path=path)
    dtype = FROM_CKPT[stored.type]
    shape = () if stored.dims == (0,) and stored.nbytes == dtype.itemsize else stored.dims
    if not is_valid_shape(shape):
        raise ValueError(f"{stored.name!r} has an impossible shape")
    if (needed := math.prod(shape) * dtype.itemsize) != stored.nbytes:
        message = f"{stored.name!r} has {stored.nbytes} bytes, where {dtype} of shape {shape} needs {needed}"
        raise CorruptCheckpointError(message, path=path, tensors=[stored.name])
    return whole_tensor(dtype, shape)


def _plain(proto: ProtoReader, stored: _CkptTensor) -> str | bytes:
    if stored.nbytes > MAX_DOCUMENT_BYTES:
        raise ValueError(f"{stored.name!r} has {stored.nbytes} bytes; the limit is {MAX_DOCUMENT_BYTES}")
    data = b"".join(proto.data(stretch, MAX_DOCUMENT_BYTES) for stretch in stored.stretches)
    return data.decode("utf-32-le", "surrogatepass").rstrip("\0") if stored.type == "str" else data


def _joined(name: str, infos: list[TensorInfo]) -> TensorInfo:
    """The `TensorInfo` of a map parameter's keys, values or status, with a shard for each record."""
    if not all(info.shape for info in infos) or len({(i.dtype, i.shape[1:]) for i in infos}) > 1:
        raise ValueError(f"the records of {name!r} differ in type or shape")
    *starts, rows = accumulate((info.shape[0] for info in infos), initial=0)
    rest = infos[0].shape[1:]
    if not is_valid_shape((rows, *rest)):
        raise ValueError(f"{name!r} has an impossible shape")
    shards = [Region.at((start, *[0] * len(rest)), i.shape) for start, i in zip(starts, infos, strict=True)]
    return TensorInfo(infos[0].dtype, (rows, *rest), tuple(shards))


def _contents(proto: ProtoReader, walk: _CkptIndex, verify: bool) -> Contents:
    path = proto.reader.origin
    tree: dict[str, Any] = {}
    tensors: dict[str, TensorInfo] = {}
    #: What each shard is called in the packed source, and the index of its stored tensor.
    shards: dict[str, dict[str, int]] = {}
    for name, entry in walk.entries.items():
        if isinstance(entry, list):
            tree[name] = {part: TensorRef(f"{name}.{part}") for part in MAP_PARTS}
            for ref, indices in zip(tree[name].values(), zip(*entry, strict=True), strict=True):
                if ref.name in walk.entries:
                    raise ValueError(f"{ref.name!r} is both a tensor and part of a map parameter")
                tensors[ref.name] = _joined(name, [_info(walk.stored[i], path) for i in indices])
                shards[ref.name] = {
                    ref.name + "\0" * (n > 0) + str(n or ""): i for n, i in enumerate(indices)
                }
        elif walk.stored[entry].type in ("str", "random_op"):
            tree[name] = _plain(proto, walk.stored[entry])
        else:
            tree[name], tensors[name] = TensorRef(name), _info(walk.stored[entry], path)
            shards[name] = {name: entry}
    held = {key: index for keys in shards.values() for key, index in keys.items()}
    if len(held) != sum(map(len, shards.values())):
        raise ValueError("a tensor is named like a record of a map parameter")
    source = _source(proto, walk, held, verify)
    if len(held) != len(tensors):
        parts = {name: [Part(source, key) for key in keys] for name, keys in shards.items()}
        source = Assembly(tensors, parts, owns=[source], origin=path)
    return Contents(tree, source, FORMAT, checksummed=walk.crc is not None)


def _source(proto: ProtoReader, walk: _CkptIndex, held: dict[str, int], verify: bool) -> TensorSource:
    summing = ChecksummingReader(proto.reader)
    spliced = SplicedReader(summing, [stretch for stored in walk.stored for stretch in stored.stretches])
    starts = list(accumulate((stored.nbytes for stored in walk.stored), initial=0))
    tensors = {key: _info(walk.stored[index], summing.origin) for key, index in held.items()}
    offsets = {key: starts[index] for key, index in held.items()}
    if not verify or walk.crc is None:
        return PackedSource(spliced, tensors, offsets)
    if walk.ours:
        first = list(accumulate((block_count(s.nbytes) * _has_blocks(s) for s in walk.stored), initial=0))
        first_block = {key: first[index] for key, index in held.items()}
        return PackedSource(spliced, tensors, offsets, _block_table(proto, walk), first_block)
    alternatives = [[range(walk.end)]]
    if walk.unsummed:
        edges = [0, *(edge for record in walk.unsummed for edge in (record.start, record.stop)), walk.end]
        alternatives.append(list(map(range, edges[::2], edges[1::2])))
    problem = "the file is damaged, and as one checksum covers all of it, any tensor may be affected"
    checksum = ExpectedChecksum(walk.crc, alternatives, list(tensors), problem)
    return CheckedSource(PackedSource(spliced, tensors, offsets), summing, [checksum])
