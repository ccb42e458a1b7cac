"""Records: a rank's own small state at a boundary, kept where its replacement can read it."""

from __future__ import annotations

import msgspec
from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from endospore.recovery.hostmem.slots import ReadableSlots, SlotStore
from endospore.recovery.protocol.messages import Point

Entries = dict[str, bytes]

# Ranks are never more than one boundary apart, so the last two records serve while a third is written.
_RECORD_SLOTS, _BASE_SLOTS = range(3), range(3, 7)
FIRST_FREE_SLOT = _BASE_SLOTS.stop
_BASE_ENTRY_BYTES = 8 << 10


class Position(msgspec.Struct, frozen=True, omit_defaults=True):
    """Which loop of the script a boundary lies in."""

    #: How many outermost loops the script began before this one, and how many of those were `job.epochs`.
    loop: int = 0
    epoch_loops: int = 0
    #: Within `job.epochs`: the epoch, and which of its loops over `job.steps`. That is -1 at its head.
    epoch: int = -1
    inner: int = -1
    #: The epoch of the data with which a loop over `job.steps` began.
    first_epoch: int = 0
    #: The number of its first step, or 0 if that is not known.
    first_step: int = 0

    @property
    def order(self) -> tuple[int, int, int]:
        return self.loop, self.epoch, self.inner


class Record(msgspec.Struct, frozen=True):
    point: Point
    position: Position
    #: The place in the data.
    cursor: bytes
    entries: Entries
    #: The names of the bulk state that goes with it, and that state's fingerprint.
    bulk: tuple[str, ...] | None = None
    fingerprint: int = 0
    #: The lowest rank whose bulk state had always been the same.
    replica: int = 0

    @property
    def bulk_key(self) -> str:
        """A key that is equal for ranks whose records of one boundary go with the same bulk state."""
        return f"{self.replica}-{self.fingerprint}"


class _Stored(msgspec.Struct, array_like=True):
    """A record less the entries in `shared`, which are in the base with that slot and checksum."""

    record: Record
    shared: list[str]
    base_slot: int
    base_checksum: int


def encode(record: Record) -> bytes:
    return msgspec.msgpack.encode(record)


def decode(data: bytes) -> Record:
    return msgspec.msgpack.decode(data, type=Record)


def read(slots: ReadableSlots) -> dict[Point, Record]:
    """A rank's latest records. One that was being written when its worker died is left out."""
    found = {}
    for _, stored in _read_stored(slots):
        record = stored.record
        if stored.shared:
            if (data := slots.get(stored.base_slot)) is None or crc32(data) != stored.base_checksum:
                continue
            base = msgspec.msgpack.decode(data, type=Entries)
            record = replace(record, entries={name: base[name] for name in stored.shared} | record.entries)
        found[record.point] = record
    return found


class RecordWriter:
    """Writes records to a rank's slots. Large entries that do not change are written only once."""

    def __init__(self, slots: SlotStore) -> None:
        self._slots = slots
        self._in_use: dict[int, tuple[Point, int]] = {}  # By slot, oldest first: its point and its base.
        self._base: Entries = {}
        self._base_slot = self._base_checksum = 0
        self._last: Entries = {}

    def write(self, record: Record) -> None:
        large = {name: data for name, data in record.entries.items() if len(data) >= _BASE_ENTRY_BYTES}
        steady = {name: data for name, data in large.items() if self._last.get(name) is data}
        if any(self._base.get(name) is not data for name, data in steady.items()):
            self._write_base(steady)
        shared = [name for name, data in large.items() if self._base.get(name) is data]
        rest = {name: data for name, data in record.entries.items() if name not in shared}
        slot = next((slot for slot in _RECORD_SLOTS if slot not in self._in_use), None)
        slot = next(iter(self._in_use)) if slot is None else slot
        stored = _Stored(replace(record, entries=rest), shared, self._base_slot, self._base_checksum)
        self._slots.put(slot, msgspec.msgpack.encode(stored))
        self._in_use.pop(slot, None)
        self._in_use[slot], self._last = (record.point, self._base_slot), large

    def keep_only(self, point: Point) -> None:
        """Drop the records of other boundaries, a predecessor's included. The job is back at `point`."""
        self._in_use = {}
        for slot, stored in _read_stored(self._slots):
            if stored.record.point == point and not self._in_use:
                self._in_use[slot] = point, stored.base_slot
            else:
                self._slots.clear(slot)

    def _write_base(self, entries: Entries) -> None:
        used = {base for _, base in self._in_use.values()}
        slot, data = next(slot for slot in _BASE_SLOTS if slot not in used), msgspec.msgpack.encode(entries)
        self._slots.put(slot, data)
        self._base, self._base_slot, self._base_checksum = entries, slot, crc32(data)


def _read_stored(slots: ReadableSlots) -> list[tuple[int, _Stored]]:
    found = ((slot, slots.get(slot)) for slot in _RECORD_SLOTS)
    return [(slot, msgspec.msgpack.decode(data, type=_Stored)) for slot, data in found if data]
