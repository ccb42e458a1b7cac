"""Numbered slots of bytes that outlive the worker who fills them."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import struct
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from zlib_ng.zlib_ng import crc32

from endospore.checkpoint.keyvalue import KeyValueStore, set_in_parts
from endospore.errors import RecoveryError

SLOTS = 32
KEYS_SLOT = SLOTS - 2  # What the rank has set in the job's store.
SLOT_BYTES = 1 << 38  # Address space only: the file is sparse.
SlotHeader = tuple[int, int]
"""The length of a slot's content and its CRC-32. An empty slot has length 0."""

_HEADER = struct.Struct("<QI")
_CHUNK_BYTES = 1 << 20


class ReadableSlots(Protocol):
    """Reads slots. One that was being written when its worker died, or is damaged, reads as empty."""

    def get(self, slot: int) -> bytes | None: ...


class SlotStore(ReadableSlots, Protocol):
    """Writes slots. When `put` or `clear` returns, the change outlives this process."""

    def put(self, slot: int, data: bytes) -> None: ...
    def clear(self, slot: int) -> None: ...


def new_memory() -> int:
    """Open a file in memory that has no name, so it goes with its last holder and `/dev/shm` is no limit."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("endospore", 0)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class MemorySlots:
    """Slots in a file from `new_memory`, which the launcher keeps open."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._maps: dict[int, mmap.mmap] = {}

    def put(self, slot: int, data: bytes) -> None:
        self.fill(slot, (len(data), crc32(data)), [data])

    def get(self, slot: int) -> bytes | None:
        length, checksum = self.header_of(slot)
        data = os.pread(self._descriptor, length, _body(slot)) if length else None
        return data if data and crc32(data) == checksum else None

    def clear(self, slot: int) -> None:
        self.fill(slot, (0, 0), ())

    # Large content, in place.

    def reserve(self, slot: int, nbytes: int) -> memoryview:
        """Empty a slot and map it for writing. Its memory is claimed now, so that no write can fault."""
        with _explaining(nbytes):
            self._write_header(slot, (0, 0))
            if slot not in self._maps or len(self._maps[slot]) < nbytes:
                os.posix_fallocate(self._descriptor, _body(slot), nbytes)
                flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
                self._maps[slot] = mmap.mmap(self._descriptor, nbytes, flags, offset=_body(slot))
        return memoryview(self._maps[slot])[:nbytes]

    def seal(self, slot: int, content: memoryview) -> None:
        """Declare what was written into a reserved slot complete."""
        self._write_header(slot, (len(content), crc32(content)))
        self._changed(slot, large=True)

    def peek(self, slot: int, nbytes: int) -> bytes:
        """The unchecked start of a full slot, or nothing."""
        return b"".join(self.read(slot, nbytes)[1])

    def view(self, slot: int) -> memoryview | None:
        """A slot's checked content, with no copy."""
        length, checksum = self.header_of(slot)
        if not length:
            return None
        content = memoryview(mmap.mmap(self._descriptor, length, offset=_body(slot)))
        return content if crc32(content) == checksum else None

    def window(self, slot: int, nbytes: int) -> memoryview:
        """What another process has reserved and is still writing, with no copy and no check."""
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        return memoryview(mmap.mmap(self._descriptor, nbytes, flags, offset=_body(slot)))

    def release(self, slot: int) -> None:
        """Give back the memory of a slot that was reserved and not sealed."""
        if (mapping := self._maps.pop(slot, None)) and hasattr(mmap, "MADV_REMOVE"):
            with contextlib.suppress(OSError):
                mapping.madvise(mmap.MADV_REMOVE)

    def unmap(self) -> None:
        """Stop holding the memory that was reserved. It goes with the file's last descriptor."""
        self._maps.clear()

    # Copying between stores. The header travels with the content, and whoever uses that checks it.

    def headers(self) -> Sequence[SlotHeader]:
        return [self.header_of(slot) for slot in range(SLOTS)]

    def header_of(self, slot: int) -> SlotHeader:
        packed = os.pread(self._descriptor, _HEADER.size, slot * SLOT_BYTES)
        length, checksum = _HEADER.unpack(packed) if len(packed) == _HEADER.size else (0, 0)
        return (length, checksum) if _body(slot) + length <= os.fstat(self._descriptor).st_size else (0, 0)

    def read(self, slot: int, nbytes: int = SLOT_BYTES) -> tuple[SlotHeader, Iterator[bytes]]:
        header = self.header_of(slot)
        stop = _body(slot) + min(nbytes, header[0])
        places = range(_body(slot), stop, _CHUNK_BYTES)
        return header, (os.pread(self._descriptor, min(_CHUNK_BYTES, stop - at), at) for at in places)

    def fill(self, slot: int, header: SlotHeader, chunks: Iterable[bytes]) -> None:
        at = _body(slot)
        with _explaining(header[0]):
            self._write_header(slot, (0, 0))
        for chunk in chunks:
            with _explaining(header[0]):
                at += os.pwrite(self._descriptor, chunk, at)
        self._write_header(slot, header)
        self._changed(slot)

    def _write_header(self, slot: int, header: SlotHeader) -> None:
        os.pwrite(self._descriptor, _HEADER.pack(*header), slot * SLOT_BYTES)

    def _changed(self, slot: int, *, large: bool = False) -> None:
        """Called when a slot has been filled or cleared, or with `large`, sealed."""


class StoreSlots:
    """Slots in torch's store, which under torchrun is all that outlives a worker."""

    def __init__(self, store: KeyValueStore, prefix: str) -> None:
        self._store, self._prefix = store, prefix

    def put(self, slot: int, data: bytes) -> None:
        key = f"{self._prefix}/{slot}"
        set_in_parts(self._store, key, _HEADER.pack(len(data), crc32(data)) + data)
        self._store.check([key])  # Setting does not wait for the store to have it.

    def get(self, slot: int) -> bytes | None:
        key = f"{self._prefix}/{slot}"
        value = self._store.get(key) if self._store.check([key]) else b""
        data = value[_HEADER.size :]
        return data if value[: _HEADER.size] == _HEADER.pack(len(data), crc32(data)) else None

    def clear(self, slot: int) -> None:
        self._store.delete_key(f"{self._prefix}/{slot}")


def _body(slot: int) -> int:
    return slot * SLOT_BYTES + mmap.ALLOCATIONGRANULARITY


@contextlib.contextmanager
def _explaining(nbytes: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Lift `ulimit -f`." if error.errno == errno.EFBIG else "Free some, or raise the job's limit."
        raise RecoveryError(
            f"cannot keep {nbytes / 1e6:.1f} MB of state in host memory: {error.strerror}. {advice}"
        ) from error
