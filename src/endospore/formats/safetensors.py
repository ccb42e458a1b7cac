"""safetensors files. Ours are ordinary ones, with checksums in their metadata."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

import msgspec
import numpy as np

from endospore.errors import CorruptCheckpointError, UnknownFormatError, UsageError
from endospore.formats.packed import PackedSource, block_checksums, block_count
from endospore.formats.seal import PLACEHOLDER, VERSION, check_seal, check_version, seal
from endospore.storage.location import FileReader, FileWriter, SeekableWriter
from endospore.tensors.dtypes import DTYPES
from endospore.tensors.stream import Batch, batches, fetch
from endospore.tensors.tensor_source import TensorInfo, TensorSource, is_valid_shape, whole_tensor
from endospore.tensors.threads import for_each, write_threads

MAX_HEADER_BYTES = 100_000_000  # the stock reader's limit
METADATA = "__metadata__"

_SEAL, _VERSION, _BLOCKS, _TYPES = (f"endospore.{key}" for key in ("crc32", "version", "blocks", "types"))
_OPENING = f'{{"{METADATA}":{{"{_SEAL}":"'.encode()

_CODES = {
    DTYPES[name]: code
    for code, name in {
        "BOOL": "bool",
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "BF16": "bfloat16",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2": "float8_e5m2",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "F8_E8M0": "float8_e8m0fnu",
        "C64": "complex64",
    }.items()
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


class _HeaderEntry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_parse_header = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_parse_entry = msgspec.json.Decoder(_HeaderEntry).decode


@dataclass(frozen=True)
class SafetensorsFile:
    source: PackedSource
    #: The `__metadata__`, less the entries that hold our checksums.
    metadata: dict[str, str]
    #: The checksum of the header, and so of the whole file. None if another program wrote it.
    seal: str | None


def is_safetensors(head: bytes) -> bool:
    """Whether a file begins like one: a plausible length and a brace, or else a marker of ours."""
    return (head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{")) or _OPENING[1:] in head[:64]


def read_safetensors(reader: FileReader, *, verify: bool = True) -> SafetensorsFile:
    """Parse and check a file's header. The reader is closed with the result's source, or on an error."""
    try:
        return _read(reader, verify)
    except (ValueError, RecursionError) as error:  # msgspec's errors and bad UTF-8 among them
        reader.close()
        raise CorruptCheckpointError(
            f"the header is damaged: {str(error)!r:.200}", path=reader.origin
        ) from error
    except BaseException:
        reader.close()
        raise


def _read(reader: FileReader, verify: bool) -> SafetensorsFile:
    (length,) = struct.unpack("<Q", reader.read(0, 8))
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"it claims {length} bytes, and the limit is {MAX_HEADER_BYTES}")
    document = reader.read(8, length)
    header = _parse_header(document)
    metadata = msgspec.json.decode(header.pop(METADATA, b"null"), type=dict[str, str] | None) or {}
    # Either marker makes the file ours, so no one flipped bit turns it into a foreign, unchecked file.
    ours = _SEAL in metadata or _VERSION in metadata
    types: dict[str, str] = {}
    if ours and not document.startswith(_OPENING) and metadata.keys() >= {_SEAL, _VERSION, _BLOCKS}:
        raise ValueError("another program has rewritten it, and kept endospore's old checksums")
    if ours:
        check_seal(document, _OPENING, what="header", path=reader.origin)
        check_version(metadata.pop(_VERSION, None), path=reader.origin)
        types = msgspec.json.decode(metadata.pop(_TYPES, "{}"), type=dict[str, str])

    tensors: dict[str, TensorInfo] = {}
    offsets: dict[str, int] = {}
    first_block: dict[str, int] = {}
    known: dict[object, TensorInfo] = {}
    end = data_start = 8 + length
    blocks = 0
    entries = zip(header, map(_parse_entry, header.values()), strict=True)
    for name, entry in entries if ours else sorted(entries, key=lambda item: item[1].data_offsets):
        kind = entry.dtype, entry.shape, types.get(name)
        info = known.get(kind) or known.setdefault(kind, _info(name, *kind, path=reader.origin))
        if entry.data_offsets != (end - data_start, end - data_start + info.nbytes):
            raise ValueError(f"the offsets of {name!r} do not fit its shape and its neighbours")
        tensors[name], offsets[name], first_block[name] = info, end, blocks
        end += info.nbytes
        blocks += block_count(info.nbytes)
    _check_size(reader, tensors, offsets, end)

    if not ours:
        return SafetensorsFile(PackedSource(reader, tensors, offsets), metadata, None)
    checksums = np.frombuffer(bytes.fromhex(metadata.pop(_BLOCKS, "")), ">u4").tolist()
    if len(checksums) != blocks:
        raise ValueError(f"it has {len(checksums)} checksums for {blocks} blocks")
    source = PackedSource(reader, tensors, offsets, checksums if verify else None, first_block)
    return SafetensorsFile(source, metadata, metadata.pop(_SEAL))


def _info(name: str, code: str, shape: tuple[int, ...], true_type: str | None, *, path: str) -> TensorInfo:
    dtype = _DTYPES.get(code) if true_type is None else DTYPES.get(true_type)
    if code == "F4" and shape and shape[-1] % 2 == 0:  # counted in nibbles there, and in bytes here
        dtype, shape = DTYPES["float4_e2m1fn_x2"], (*shape[:-1], shape[-1] // 2)
    if dtype is None:
        raise UnknownFormatError(f"{name!r} has the unknown type {true_type or code!r:.40}", path=path)
    if dtype.name == "complex128":
        shape = shape[:-1]
    if not is_valid_shape(shape):
        raise ValueError(f"{name!r} has an impossible shape")
    return whole_tensor(dtype, shape)


def _check_size(
    reader: FileReader, tensors: dict[str, TensorInfo], offsets: dict[str, int], end: int
) -> None:
    if end < reader.size:
        raise CorruptCheckpointError(
            f"{reader.size - end} stray bytes follow the tensors", path=reader.origin
        )
    if end > reader.size:
        lost = [name for name, info in tensors.items() if offsets[name] + info.nbytes > reader.size]
        message = f"the file is cut short in {lost[0]!r}: it has {reader.size} of {end} bytes"
        raise CorruptCheckpointError(message, path=reader.origin, tensors=lost)


def write_safetensors(writer: FileWriter, source: TensorSource, metadata: Mapping[str, str]) -> str:
    """Write every tensor of a source, whole, in bounded memory. Returns the checksum of the header."""
    # With the widest elements first, every tensor is aligned and there are no gaps.
    tensors = source.tensors
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    header = _SafetensorsHeader({name: tensors[name] for name in names}, metadata)
    work = list(batches(source, names))
    checksums: dict[int, list[int]] = {}
    seekable = writer if isinstance(writer, SeekableWriter) else None

    def process(batch: Batch) -> None:
        arrays = fetch(source, batch)
        if batch.nbytes:
            checksums[batch.offset] = block_checksums(arrays)
        if seekable:
            seekable.write_at(header.nbytes + batch.offset, arrays)

    writer.reserve(header.nbytes + sum(batch.nbytes for batch in work))
    for_each(process, work, threads=write_threads())
    document = header.sealed([checksum for at in sorted(checksums) for checksum in checksums[at]])
    writer.write([memoryview(struct.pack("<Q", len(document))), memoryview(document)])
    if not seekable:  # the header had to come first, so the pass above only took the checksums
        for batch in work:
            writer.write(fetch(source, batch))
    return document[len(_OPENING) :][: len(PLACEHOLDER)].decode()


class _SafetensorsHeader:
    """A header whose size is known before its checksums are."""

    def __init__(self, tensors: dict[str, TensorInfo], metadata: Mapping[str, str]) -> None:
        if METADATA in tensors:
            raise UsageError(f"safetensors reserves the name {METADATA!r}. Rename that tensor.")
        sizes = [info.nbytes for info in tensors.values()]
        entries = {
            name: _HeaderEntry(_CODES[info.dtype], info.shape, (end - info.nbytes, end))
            if info.dtype in _CODES
            else _stand_in(info, end)
            for (name, info), end in zip(tensors.items(), accumulate(sizes), strict=True)
        }
        types = {name: info.dtype.name for name, info in tensors.items() if info.dtype not in _CODES}
        ours = {_SEAL: PLACEHOLDER, _VERSION: str(VERSION), _BLOCKS: ""}
        if types:
            ours[_TYPES] = msgspec.json.encode(types).decode()
        others = {key: value for key, value in metadata.items() if key not in (*ours, _TYPES)}
        self._document = msgspec.json.encode({METADATA: ours | others, **entries})
        length = len(self._document) + 8 * sum(map(block_count, sizes))
        if length > MAX_HEADER_BYTES - 64:
            raise UsageError(
                f"the names and plain values need a header of {length} bytes, and the limit is "
                f"{MAX_HEADER_BYTES}. Store bulky values as arrays."
            )
        self._padding = b" " * (-(8 + length) % 64)
        self.nbytes = 8 + length + len(self._padding)

    def sealed(self, checksums: list[int]) -> bytes:
        field = f'"{_BLOCKS}":"'.encode()
        digits = np.array(checksums, ">u4").tobytes().hex().encode()
        return seal(self._document.replace(field, field + digits, 1) + self._padding, _OPENING)


def _stand_in(info: TensorInfo, end: int) -> _HeaderEntry:
    """The entry for a type that safetensors lacks: the same bytes, under a type that it has."""
    span = (end - info.nbytes, end)
    if info.dtype.name == "complex128":
        return _HeaderEntry("F64", (*info.shape, 2), span)
    return _HeaderEntry(_CODES[DTYPES[info.dtype.carrier.name]], info.shape, span)
