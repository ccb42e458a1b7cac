"""MindSpore's safetensors: a standard file whose metadata marks int4 tensors and holds one CRC-32."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from itertools import accumulate

import msgspec
from zlib_ng.zlib_ng import crc32, crc32_combine

from endospore.errors import UsageError
from endospore.formats.checked import (
    CheckedSource,
    ChecksumInput,
    ChecksummingReader,
    ExpectedChecksum,
    extend,
)
from endospore.formats.framed import FramedFile
from endospore.formats.mindspore.types import SAFETENSORS_CODES, spell
from endospore.formats.options import Options
from endospore.formats.safetensors import MAX_HEADER_BYTES, METADATA, read_safetensors
from endospore.formats.untrusted import parsing
from endospore.storage.location import FileReader, Location
from endospore.tensors.assembly import Assembly, Part
from endospore.tensors.dtypes import DTYPES
from endospore.tensors.stream import Batch, batches, fetch
from endospore.tensors.tensor_source import Contents, TensorInfo, TensorSource, whole_tensor
from endospore.tensors.threads import for_each

FORMAT = "mindspore-safetensors"
DEDUPLICATED = "remove_redundancy"
_CRC, _INT4 = "crc_num", "Int4"


def _counts_as_zeros(info: TensorInfo) -> bool:
    """Whether a tensor is an integer scalar. MindSpore checksums one of value n as n zero bytes."""
    return not info.shape and info.dtype.carrier.kind in "iu" and info.dtype.kind != "float"


def _scalar(info: TensorInfo, data: bytes) -> bytes | int:
    value = int.from_bytes(data, "little", signed=info.dtype.carrier.kind == "i")
    return value if value >= 0 else data  # MindSpore cannot sum a negative one at all


def read_dialect(reader: FileReader, *, verify: bool, trust_crc: bool = True) -> Contents:
    """Open any safetensors file as MindSpore would. Closing the result closes the reader.

    Without `trust_crc`, MindSpore's `crc_num` is ignored.
    """
    summing = ChecksummingReader(reader)
    file = read_safetensors(summing, verify=verify)
    source: TensorSource = file.source
    metadata, stored = file.metadata, source.tensors
    crc = metadata.pop(_CRC, None) if file.seal is None else None
    crc = crc if trust_crc else None
    if verify and crc is not None:
        with parsing("checksum", reader.origin):
            source = CheckedSource(source, summing, [_checksum(reader, stored, int(crc))])
    packed = {name for name in stored if metadata.get(name) == _INT4 and stored[name].dtype.name == "int8"}
    if packed:
        tensors = {
            n: whole_tensor(DTYPES["qint4x2"], i.shape) if n in packed else i for n, i in stored.items()
        }
        parts = {name: [Part(source, name)] for name in stored}
        source = Assembly(tensors, parts, owns=[source], origin=source.origin)
    dropped = {"format", _CRC, *packed}
    metadata = {k: v for k, v in metadata.items() if k not in dropped and not k.startswith("endospore.")}
    checksummed = crc is not None or file.seal is not None
    return Contents.flat(source, format=FORMAT, metadata=metadata, checksummed=checksummed)


def _checksum(reader: FileReader, tensors: Mapping[str, TensorInfo], expected: int) -> ExpectedChecksum:
    sizes = [info.nbytes for info in tensors.values()]  # which are in the file's order, and end with it
    starts = dict(zip(tensors, accumulate(sizes, initial=reader.size - sum(sizes)), strict=False))
    inputs: list[ChecksumInput] = []
    for name in sorted(tensors):
        info, start = tensors[name], starts[name]
        inputs.append(name.encode())
        if _counts_as_zeros(info):
            inputs.append(_scalar(info, bytes(reader.read(start, info.nbytes))))
        else:
            inputs.append(range(start, start + info.nbytes))
    problem = (
        "the file is damaged, and as one checksum covers all of it, any tensor may be affected. "
        "(A part from MindSpore's `unified_safetensors` has a stale checksum: open its folder instead.)"
    )
    return ExpectedChecksum(expected, [inputs], list(tensors), problem)


def write_dialect(contents: Contents, location: Location, options: Options) -> None:
    """Write every tensor of the source.

    Nothing of our own goes into the metadata, since MindSpore's tools copy it into files that they make.
    """
    source = contents.source
    names = sorted(source.tensors, key=lambda name: -source.tensors[name].dtype.itemsize)
    metadata = {"format": "ms", **{k: v for k, v in contents.metadata.items() if k not in ("format", _CRC)}}
    if options.deduplicate:
        metadata[DEDUPLICATED] = "True"
    needed = {METADATA, *[_CRC] * options.checksum, *[DEDUPLICATED] * (DEDUPLICATED in metadata)}
    if reserved := sorted(needed & source.tensors.keys()):
        raise UsageError(f"this format reserves the name {reserved[0]!r}. Rename that tensor.")
    # MindSpore takes a key that is also a tensor's name for the mark of a type.
    metadata = {key: value for key, value in metadata.items() if key not in source.tensors}
    header: dict[str, object] = {METADATA: metadata}
    end = 0
    for name in names:
        info = source.tensors[name]
        code, start, end = spell(info.dtype, SAFETENSORS_CODES, name), end, end + info.nbytes
        header[name] = {"dtype": code, "shape": info.shape, "data_offsets": (start, end)}
        if info.dtype.name == "qint4x2":
            metadata[name] = _INT4
    if options.checksum:
        metadata[_CRC] = str(_running_crc(source))
    document = msgspec.json.encode(header)
    document += b" " * (-(8 + len(document)) % 64)
    if len(document) > MAX_HEADER_BYTES:
        raise UsageError(f"the names need a header of {len(document)} bytes; the limit is {MAX_HEADER_BYTES}")
    with location.create() as writer:
        FramedFile(writer, source, {}, names=names).begin(struct.pack("<Q", len(document)) + document)


def _running_crc(source: TensorSource) -> int:
    names = sorted(source.tensors)
    #: For each piece of each tensor: its checksum and length, or what a scalar counts as.
    pieces: dict[str, dict[int, tuple[int, int] | bytes | int]] = {name: {} for name in names}

    def take(batch: Batch) -> None:
        for name, array in zip(batch.names, fetch(source, batch), strict=True):
            info = source.tensors[name]
            pieces[name][batch.skip or 0] = (
                _scalar(info, array.tobytes()) if _counts_as_zeros(info) else (crc32(array), array.nbytes)
            )

    for_each(take, batches(source, names))
    crc = 0
    for name in names:
        crc = extend(crc, name.encode())
        for piece in map(pieces[name].__getitem__, sorted(pieces[name])):
            crc = crc32_combine(crc, *piece) if isinstance(piece, tuple) else extend(crc, piece)
    return crc
