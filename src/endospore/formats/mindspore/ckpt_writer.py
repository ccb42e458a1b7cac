"""Writing `.ckpt` files that MindSpore loads, and that can still be checked a block at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from endospore.errors import UsageError
from endospore.formats.framed import FramedFile
from endospore.formats.mindspore import encryption
from endospore.formats.mindspore.ckpt import OPENING, TRAILER_BYTES, TRAILER_MAGIC
from endospore.formats.mindspore.detect import OUR_FIELD, OUR_MAGIC
from endospore.formats.mindspore.protobuf import MAX_TEXT_BYTES, delimited, numbers
from endospore.formats.mindspore.types import CKPT_NAMES, MAP_PARTS, spell
from endospore.formats.options import Options
from endospore.formats.packed import block_count
from endospore.formats.seal import VERSION
from endospore.formats.untrusted import MAX_DOCUMENT_BYTES
from endospore.storage.location import Location
from endospore.tensors.region import Region, Shape
from endospore.tensors.tensor_source import Contents, TensorRef, TensorSource
from endospore.tensors.window import Windows

#: MindSpore starts a new record after this many bytes of a tensor.
RECORD_BYTES = 512 << 20


def write_ckpt(contents: Contents, location: Location, options: Options, *, tree: bytes = b"") -> None:
    """Write a flat dict of tensors, strings and map parameters. MindSpore skips the field of `tree`."""
    records = _Records(contents.source)
    for name, value in contents.tree.items():
        records.add(name, value)
    if len(tree) + len(records.strings) > MAX_DOCUMENT_BYTES - 64:
        raise UsageError(
            f"the plain values take over {MAX_DOCUMENT_BYTES} bytes. Store bulky ones as arrays."
        )
    source = Windows(contents.source, records.windows)
    sizes = [info.nbytes for info in source.tensors.values()]
    table_bytes = 4 * sum(map(block_count, sizes))
    ending_bytes = len(delimited(OUR_FIELD, bytes(table_bytes))) + TRAILER_BYTES if options.checksum else 0

    def opening(length: int) -> bytes:
        return delimited(OUR_FIELD, OUR_MAGIC + OPENING.pack(VERSION, length) + tree) + records.strings

    length = len(opening(0)) + sum(map(len, records.frames.values())) + sum(sizes) + ending_bytes
    sealer = encryption.BlockEncryptor(options.cipher or encryption.GCM, options.key) if options.key else None
    with location.create() as writer:
        file = FramedFile(writer, source, records.frames, envelope=sealer, checksum=options.checksum)
        file.begin(opening(length), ending_bytes=ending_bytes)
        if options.checksum:
            table = delimited(OUR_FIELD, np.array(file.blocks, "<u4").tobytes())
            crc = crc32(table, file.crc).to_bytes(TRAILER_BYTES - len(TRAILER_MAGIC))
            file.append(table + TRAILER_MAGIC + crc)


def _tensor_header(number: int, dims: Shape, kind: str, nbytes: int) -> bytes:
    """A Tensor message, up to where its content begins."""
    body = numbers(1, dims) + delimited(2, kind.encode()) + delimited(3, b"", more=nbytes)
    return delimited(number, body, more=nbytes)


def _record(name: str, body: bytes, more: int) -> bytes:
    if len(encoded := name.encode()) > MAX_TEXT_BYTES:
        raise UsageError(f"the name {name!r:.80} is over {MAX_TEXT_BYTES} bytes long")
    return delimited(1, delimited(1, encoded) + body, more=more)


class _Records:
    """The headers of a file, and the regions of the tensors that go between them."""

    def __init__(self, source: TensorSource) -> None:
        self.strings = bytearray()
        self.frames: dict[tuple[str, int], bytes] = {}
        self.windows: dict[str, tuple[str, list[Region]]] = {}
        self._tensors = source.tensors

    def add(self, name: str, value: Any) -> None:
        if isinstance(value, str):
            text = (value or "\0").encode("utf-32-le", "surrogatepass")
            self.strings += _record(name, _tensor_header(2, (0,), "str", len(text)), len(text)) + text
        elif isinstance(value, TensorRef):
            info = self._tensors[value.name]
            kind, key = spell(info.dtype, CKPT_NAMES, name), self._window(value, info.region)
            for at in range(0, max(info.nbytes, 1), RECORD_BYTES):
                nbytes = min(RECORD_BYTES, info.nbytes - at)
                self.frames[key, at] = _record(name, _tensor_header(2, info.shape, kind, nbytes), nbytes)
        else:
            self._map(name, [value[part] for part in MAP_PARTS])

    def _window(self, ref: TensorRef, region: Region) -> str:
        key = str(len(self.windows))
        self.windows[key] = ref.name, [region]
        return key

    def _map(self, name: str, refs: list[TensorRef]) -> None:
        infos = [self._tensors[ref.name] for ref in refs]
        count = max(1, -(-sum(info.nbytes for info in infos) // RECORD_BYTES))
        for index in range(count):
            headers: dict[str, bytes] = {}
            total = 0
            for ref, info in zip(refs, infos, strict=True):
                spell(info.dtype, CKPT_NAMES, ref.name)
                rows = info.region.narrow(0, *(info.shape[0] * at // count for at in (index, index + 1)))
                nbytes = rows.size * info.dtype.itemsize
                header = headers[self._window(ref, rows)] = _tensor_header(
                    1, rows.shape, info.dtype.name, nbytes
                )
                total += len(header) + nbytes
            opening = _record(name, delimited(3, b"", more=total), total)
            for key, header in headers.items():
                self.frames[key, 0], opening = opening + header, b""
