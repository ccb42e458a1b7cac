"""The record files that TensorBoard and MindSpore both keep their events in.

A record is its length in 8 bytes, a check of those, its payload, and a check of that.
"""

from __future__ import annotations

import logging
import struct
from collections.abc import Iterator

from endospore.errors import CorruptCheckpointError, UsageError
from endospore.storage.location import FileReader

try:
    import google_crc32c
except ModuleNotFoundError as error:
    raise UsageError("summaries need google-crc32c: pip install 'endospore[tensorboard]'") from error

MAX_RECORD_BYTES = 1 << 30

_log = logging.getLogger("endospore")


def _check(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def framed(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return b"".join((length, _check(length), payload, _check(payload)))


def begins_with_record(head: bytes) -> bool:
    return head[8:12] == _check(head[:8])


def records(reader: FileReader) -> Iterator[range]:
    """Yield the byte range of each record's payload, once its checksums have been checked.

    A last record that is cut short, as a killed writer leaves it, is skipped with a warning.
    """
    at = 0
    while at + 12 <= reader.size:
        head = bytes(reader.read(at, 12))
        length = int.from_bytes(head[:8], "little")
        if not begins_with_record(head) or length > MAX_RECORD_BYTES:
            raise CorruptCheckpointError(f"the record at byte {at} has a damaged length", path=reader.origin)
        if at + 16 + length > reader.size:
            break
        body = bytes(reader.read(at + 12, length + 4))
        if body[-4:] != _check(body[:-4]):
            raise CorruptCheckpointError(f"the record at byte {at} is damaged", path=reader.origin)
        yield range(at + 12, at + 12 + length)
        at += 16 + length
    if at < reader.size:
        _log.warning("endospore: %s is cut short, and is read up to byte %d.", reader.origin, at)
