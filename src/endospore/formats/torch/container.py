"""The zip archive around a torch file's pickles and storages."""

from __future__ import annotations

import struct
import threading
import zipfile
import zlib
from collections.abc import Sequence
from itertools import accumulate

from zlib_ng.zlib_ng import crc32

from endospore.errors import CorruptCheckpointError, UnknownFormatError
from endospore.formats.readers import ReaderWrapper, as_file, cut_at
from endospore.formats.torch.views import StorageBytes
from endospore.formats.untrusted import MAX_DOCUMENT_BYTES
from endospore.storage.location import Buffer, FileReader
from endospore.tensors.stream import BATCH_BYTES

MAGIC = b"PK\x03\x04"

_LOCAL_HEADER = struct.Struct("<4s22xHH")
#: The most that deflate can make of one byte.
_MAX_RATIO = 1032


class Container:
    """A torch zip archive's entries, named without its top folder. Raises `ValueError` if malformed."""

    def __init__(self, file: FileReader) -> None:
        try:
            with zipfile.ZipFile(as_file(file)) as archive:
                entries = [
                    entry for entry in archive.infolist() if not entry.filename.startswith("__MACOSX/")
                ]
        except (zipfile.BadZipFile, NotImplementedError, OSError, struct.error, OverflowError) as error:
            message = f"the zip archive is cut short or damaged: {error!s:.200}"
            raise CorruptCheckpointError(message, path=file.origin) from error
        self.entries = {entry.filename.partition("/")[2]: entry for entry in entries}
        if "data.pkl" not in self.entries:
            raise UnknownFormatError(
                "this is a zip archive, but not one that torch.save wrote", path=file.origin
            )
        self._file, self._budget = file, 2 * MAX_DOCUMENT_BYTES

    def content(self, name: str) -> bytes:
        entry = self.entries[name]
        self._budget -= entry.file_size
        if entry.file_size > MAX_DOCUMENT_BYTES or self._budget < 0:
            raise ValueError(
                f"its {name:.100} has {entry.file_size} bytes, and the limit is {MAX_DOCUMENT_BYTES}"
            )
        reader, stretch = self._file, self._stretch(entry)
        if entry.compress_type != zipfile.ZIP_STORED:
            reader, stretch = _Inflated(reader, [(entry, stretch)]), range(entry.file_size)
        data = bytes(reader.read(stretch.start, len(stretch)))
        if entry.CRC not in (0, crc32(data)):
            raise ValueError(f"its {name:.100} does not match its checksum")
        return data

    def storages(self, folder: str) -> tuple[FileReader, dict[str, StorageBytes]]:
        """The storages in a folder by their keys, and the reader that their stretches are of."""
        entries = {n.removeprefix(folder): e for n, e in self.entries.items() if n.startswith(folder)}
        reader, stretches = self._file, list(map(self._stretch, entries.values()))
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
            reader = inflated = _Inflated(reader, list(zip(entries.values(), stretches, strict=True)))
            stretches = list(map(range, inflated.starts, inflated.starts[1:]))
        pairs = zip(entries.items(), stretches, strict=True)
        return reader, {key: StorageBytes(stretch, entry.CRC) for (key, entry), stretch in pairs}

    def _stretch(self, entry: zipfile.ZipInfo) -> range:
        """The byte range of an entry's data in the file, still compressed if it is."""
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            message = (
                "this archive is compressed in a way that torch cannot read. Zip it again with `zip -0`."
            )
            raise UnknownFormatError(message, path=self._file.origin)
        if entry.header_offset < 0:
            raise ValueError(f"{entry.filename!r:.100} lies before the start of the file")
        magic, *lengths = _LOCAL_HEADER.unpack(self._file.read(entry.header_offset, _LOCAL_HEADER.size))
        start = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
        nbytes = entry.file_size if entry.compress_type == zipfile.ZIP_STORED else entry.compress_size
        if magic != MAGIC or start + nbytes > self._file.size or entry.file_size > _MAX_RATIO * nbytes:
            raise ValueError(f"{entry.filename!r:.100} is not where the archive says")
        return range(start, start + nbytes)


class _Inflated(ReaderWrapper):
    """Presents zip entries, decompressed and joined end to end, as one file. It caches the last one read."""

    def __init__(self, inner: FileReader, entries: Sequence[tuple[zipfile.ZipInfo, range]]) -> None:
        super().__init__(inner)
        if sum(len(stretch) for _, stretch in entries) > inner.size:
            raise ValueError("its entries overlap")
        self.starts = list(accumulate((entry.file_size for entry, _ in entries), initial=0))
        self.size = self.starts[-1]
        self._entries, self._lock = entries, threading.Lock()
        self._last: tuple[int, bytearray] = -1, bytearray()

    @property
    def threads(self) -> int:
        return 1

    def read_into(self, offset: int, buffers: Sequence[Buffer]) -> None:
        for index, skip, out in cut_at(self.starts, offset, buffers):
            entry, stretch = self._entries[index]
            if entry.compress_type == zipfile.ZIP_STORED:
                self.inner.read_into(stretch.start + skip, [out])
                continue
            with self._lock:
                if self._last[0] != index:
                    self._last = index, self._inflate(entry, stretch)
                out[:] = memoryview(self._last[1])[skip : skip + len(out)]

    def _inflate(self, entry: zipfile.ZipInfo, stretch: range) -> bytearray:
        data, inflater = bytearray(), zlib.decompressobj(-zlib.MAX_WBITS)
        damaged = CorruptCheckpointError(f"{entry.filename!r:.100} cannot be decompressed", path=self.origin)
        for at in stretch[::BATCH_BYTES]:
            piece = self.inner.read(at, min(BATCH_BYTES, stretch.stop - at))
            try:
                data += inflater.decompress(piece, entry.file_size + 1 - len(data))
            except zlib.error as error:
                raise damaged from error
            if len(data) > entry.file_size:
                break
        if len(data) != entry.file_size:
            raise damaged
        return data
