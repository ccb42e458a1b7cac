"""Snapshots: all state at one boundary, in host memory that outlives its worker.

A rank has two slots. Replicas on one host split the copying, and read each other's shares to restore.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol

import msgspec
from zlib_ng.zlib_ng import crc32

from endospore.checkpoint.commit import commit_for_ranks
from endospore.checkpoint.merge import WriterRole
from endospore.checkpoint.shard_writer import RequestHandler, ShardWriter
from endospore.errors import RecoveryError
from endospore.formats.native.codec import describe, read_description
from endospore.recovery.hostmem.slots import ReadableSlots
from endospore.recovery.hostmem.stores import RankStores
from endospore.recovery.protocol.messages import Point
from endospore.recovery.state import job_state, records
from endospore.recovery.state.rank_state import STATE
from endospore.recovery.state.records import FIRST_FREE_SLOT, Record
from endospore.tensors.assembly import Assembly, Part, renamed
from endospore.tensors.memory import lay_out, snapshot, snapshot_bytes
from endospore.tensors.tensor_source import Contents, TensorInfo

_SLOTS = (FIRST_FREE_SLOT, FIRST_FREE_SLOT + 1)  # Each one's record is two slots further on.
_HEADER_BYTES = 4 << 10
_ALIGNMENT = 1 << 16  # Coarse, so that a description that grows a little needs no new mapping.

Use = Literal["resume", "save", "close"]
"""What a snapshot is good for: anything; only saving; or only saving once the script has ended well."""


class PeekableSlots(ReadableSlots, Protocol):
    def peek(self, slot: int, nbytes: int) -> bytes: ...


class SnapshotSlots(PeekableSlots, Protocol):
    def view(self, slot: int) -> memoryview | None: ...


class _Header(msgspec.Struct, frozen=True, array_like=True):
    """Describes one rank's share. All shares of a snapshot have the same `split`."""

    point: Point
    sharers: tuple[int, ...]
    split: str
    use: Use
    index_bytes: int


class _Index(msgspec.Struct, array_like=True):
    description: bytes
    owners: dict[str, int]  # Of the tensors that are split. A rank copies all others itself.
    volatile: set[str]


@dataclass(frozen=True)
class Snapshot:
    """A boundary's record and state. `volatile` names the tensors that may differ between replicas."""

    record: Record
    contents: Contents
    volatile: set[str]

    @property
    def in_record(self) -> set[str]:
        """The `volatile` tensors that the record restores. The others belong to large objects."""
        large = tuple(
            f"{name}." for name in self.record.bulk or () if STATE + name not in self.record.entries
        )
        return {name for name in self.volatile if not f"{name}.".startswith(large)}


class Snapshots:
    def __init__(self, stores: RankStores, rank: int) -> None:
        self._stores, self._rank = stores, rank

    def held(self) -> list[Point]:
        """The boundaries that this rank can return to: its own share and its replicas' are all there."""
        on_host = self._stores.on_host
        headers = _headers(self._stores.snapshots).values()
        return [h.point for h in headers if h.use == "resume" and _shares(on_host, h) is not None]

    def write(
        self,
        taken: Snapshot,
        sharers: tuple[int, ...],
        *,
        keep: Point | None,
        unchanged: Callable[[], bool],
        use: Use = "resume",
        pin: Callable[[int, memoryview], object] = lambda slot, buffer: None,
    ) -> Callable[[], float] | None:
        """Copy this rank's share over the snapshot that is not `keep`, once `pin` has seen the memory.

        Returns None if the state did not stay `unchanged`. Otherwise the state may now change, and the share
        is whole once the returned function has sealed it. That gives the seconds that all this takes again.
        """
        began, slots, record = time.perf_counter(), self._stores.snapshots, taken.record
        source, held = taken.contents.source, _headers(slots)
        slot = max(_SLOTS, key=lambda s: s not in held or held[s].point != keep)
        slot = next((s for s in held if held[s].point == record.point and use == "resume"), slot)
        owners = _deal(source.tensors, taken.volatile, sharers)
        index = msgspec.msgpack.encode(
            _Index(describe(taken.contents.tree, source.tensors), owners, taken.volatile)
        )
        split = f"{record.bulk_key}-{crc32(msgspec.msgpack.encode(owners))}"
        header = msgspec.json.encode(_Header(record.point, sharers, split, use, len(index)))
        mine = renamed(source, {name: name for name in _share(source.tensors, owners, self._rank)})
        start, before_reserving = _tensors_start(len(index)), time.perf_counter()
        buffer = slots.reserve(slot, start + snapshot_bytes(mine.tensors))
        pin(slot, buffer)
        began += time.perf_counter() - before_reserving  # Only the first takes long.
        buffer[: _HEADER_BYTES + len(index)] = header.ljust(_HEADER_BYTES) + index
        snapshot(mine, buffer[start:])
        if not unchanged():
            return None

        def seal() -> float:
            (self._stores.records or slots).put(slot + len(_SLOTS), records.encode(record))
            slots.seal(slot, buffer)
            return time.perf_counter() - began

        return seal

    def record(self, point: Point) -> Record | None:
        return _record(self._stores.records or self._stores.snapshots, point)

    def read(self, point: Point) -> Snapshot | None:
        """Return the snapshot of `point`, or None if a share is missing or damaged."""
        record = self.record(point)
        return None if record is None else _read(self._stores.on_host, self._rank, record)

    def drop(self, condition: Callable[[Point], bool]) -> None:
        for slot, header in _headers(self._stores.snapshots).items():
            if condition(header.point):
                self._stores.snapshots.clear(slot)


class WriteRequest(msgspec.Struct, frozen=True):
    """Asks a node to write the snapshot of `rank`, on behalf of its replicas in `by_rank`."""

    rank: int
    by_rank: dict[int, Record]
    size: int
    folder: str


def open_writer(stores: Mapping[int, SnapshotSlots], request: WriteRequest) -> RequestHandler | None:
    """Return a writer that streams a snapshot from a host's slots, or None if it is not whole there."""
    rank, by_rank = request.rank, request.by_rank
    if rank not in stores:
        return None
    point = by_rank[rank].point

    def held() -> object:
        return [(h, _shares(stores, h)) for h in _headers(stores[rank]).values() if h.point == point]

    before, taken = held(), _read(stores, rank, by_rank[rank])
    if taken is None:
        return None
    folder = job_state.last_breath_destination(request.folder, point.step).location
    writer = ShardWriter(
        *to_save(taken, by_rank, request.size, leads=0 in by_rank), rank=min(by_rank), folder=folder
    )

    def handle(message: bytes) -> bytes:
        report = writer.handle(message)
        if held() != before:  # A worker that is still alive empties a slot before it writes there.
            raise RecoveryError(f"rank {rank}'s snapshot was overwritten while it was being saved")
        return report

    return handle


def write_checkpoint(
    reachable: Mapping[int, SnapshotSlots],
    record_stores: Sequence[ReadableSlots],
    folder: str,
    *,
    after: int,
    up_to: float = math.inf,
) -> int | None:
    """Save the newest whole snapshot that this host's slots hold. See `lead_writers`."""
    one, open_here = next(iter(reachable.values())), partial(open_writer, reachable)
    return lead_writers(one, record_stores, open_here, folder, after=after, up_to=up_to)


def lead_writers(
    any_rank: PeekableSlots,
    record_stores: Sequence[ReadableSlots],
    open_one: Callable[[WriteRequest], RequestHandler | None],
    folder: str,
    *,
    after: int,
    up_to: float,
    at_once: int = 1,
) -> int | None:
    """Save the newest whole snapshot, with all ranks' records and one writer for each distinct bulk state.

    Returns its step, or None if there is none of a step between the two bounds.
    """

    def first_writer(by_rank: dict[int, Record]) -> RequestHandler | None:
        requests = (WriteRequest(rank, by_rank, len(record_stores), folder) for rank in by_rank)
        return next(filter(None, map(open_one, requests)), None)

    points = {
        h.point for h in _headers(any_rank).values() if h.use != "close" and after < h.point.step <= up_to
    }
    with ThreadPoolExecutor(at_once) as pool:
        each = pool.map if at_once > 1 else map
        for point in sorted(points, reverse=True):
            found = list(each(partial(_record, point=point), record_stores))
            replicas: dict[str, dict[int, Record]] = {}
            for rank, record in enumerate(found):
                if record:
                    replicas.setdefault(record.bulk_key, {})[rank] = record
            opened = each(first_writer, replicas.values()) if all(found) else ()
            writers = {
                min(ranks): writer for ranks, writer in zip(replicas.values(), opened, strict=False) if writer
            }
            if writers and len(writers) == len(replicas):
                commit_for_ranks(
                    writers, job_state.last_breath_destination(folder, point.step), at_once=at_once
                )
                return point.step
    return None


def to_save(
    taken: Snapshot, by_rank: Mapping[int, Record], size: int, *, leads: bool
) -> tuple[Contents, set[str], WriterRole]:
    """A writer's contents, with the records in `by_rank` added, its volatile names and its role.

    Every rank's small objects are in its record. Only the writer that `leads` stores them by name as well.
    """
    contents = taken.contents
    if not leads:
        names = {name.partition(".")[0] for name in taken.record.bulk or ()}
        contents = Contents({k: v for k, v in contents.tree.items() if k in names}, contents.source)
    role = job_state.role(taken.record, by_rank, size)
    return job_state.with_job_state(contents, by_rank, size), taken.in_record, role


def _headers(slots: PeekableSlots) -> dict[int, _Header]:
    found = ((slot, slots.peek(slot, _HEADER_BYTES)) for slot in _SLOTS)
    return {slot: msgspec.json.decode(data, type=_Header) for slot, data in found if data}


def _record(store: ReadableSlots, point: Point) -> Record | None:
    found = (records.decode(data) for slot in _SLOTS if (data := store.get(slot + len(_SLOTS))))
    return next((record for record in found if record.point == point), None)


def _shares(stores: Mapping[int, SnapshotSlots], header: _Header) -> dict[int, tuple[int, _Header]] | None:
    """The slot and header of each share of a snapshot, if all are there."""
    found = {
        rank: (slot, other)
        for rank in header.sharers
        for slot, other in (_headers(stores[rank]) if rank in stores else {}).items()
        if (other.point, other.split, other.use) == (header.point, header.split, header.use)
    }
    return found if len(found) == len(header.sharers) else None


def _read(stores: Mapping[int, SnapshotSlots], rank: int, record: Record) -> Snapshot | None:
    headers = _headers(stores[rank]).values()
    header = next(
        (h for h in headers if h.point == record.point and h.split.startswith(record.bulk_key)), None
    )
    if header is None or (shares := _shares(stores, header)) is None:
        return None
    sources = {}
    for owner, (slot, its) in sorted(shares.items(), key=lambda item: item[0] == rank):  # This rank's last.
        if (content := stores[owner].view(slot)) is None:
            return None
        index = msgspec.msgpack.decode(content[_HEADER_BYTES : _HEADER_BYTES + its.index_bytes], type=_Index)
        tree, tensors = read_description(index.description)
        share = _share(tensors, index.owners, owner)
        sources[owner] = lay_out(share, content[_tensors_start(its.index_bytes) :])
    parts = {
        name: [Part(sources[index.owners.get(name, rank)], name, shard) for shard in range(len(info.shards))]
        for name, info in tensors.items()
    }
    return Snapshot(record, Contents(tree, Assembly(tensors, parts)), index.volatile)


def _deal(tensors: Mapping[str, TensorInfo], own: Collection[str], ranks: Sequence[int]) -> dict[str, int]:
    """Give each tensor, largest first, to the rank that has least to copy."""
    if len(ranks) == 1:
        return {}
    load, owners = dict.fromkeys(ranks, 0), {}
    for name in sorted((name for name in tensors if name not in own), key=lambda name: -tensors[name].nbytes):
        owner = owners[name] = min(load, key=load.__getitem__)
        load[owner] += tensors[name].nbytes
    return owners


def _share(tensors: Mapping[str, TensorInfo], owners: Mapping[str, int], rank: int) -> dict[str, TensorInfo]:
    return {name: info for name, info in tensors.items() if owners.get(name, rank) == rank}


def _tensors_start(index_bytes: int) -> int:
    return -(-(_HEADER_BYTES + index_bytes) // _ALIGNMENT) * _ALIGNMENT
