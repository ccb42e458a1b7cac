"""The part of a checkpoint that is the job's own: each rank's record."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from endospore.checkpoint import step_folders
from endospore.checkpoint.commit import Destination
from endospore.checkpoint.merge import WriterRole
from endospore.errors import CorruptCheckpointError, UnknownFormatError
from endospore.formats.native.manifest import StepInfo
from endospore.formats.options import Options
from endospore.recovery.protocol.messages import Point
from endospore.recovery.state import records
from endospore.recovery.state.records import Entries, Position, Record
from endospore.storage.locate import locate
from endospore.tensors.assembly import Assembly, Part
from endospore.tensors.dtypes import DTYPES
from endospore.tensors.memory import MemorySource
from endospore.tensors.tensor_source import Contents, TensorRef, whole_tensor

JOB_KEY = "endospore"

VERSION = 2
INHERITANCE_WAIT_S = 120.0
"""How long survivors wait for a dead host's lock on the folder. NFS frees one after 90 s."""


@dataclass(frozen=True)
class JobState:
    """What a checkpoint holds for one rank.

    Attributes:
        record: Its own, or rank 0's if the job that saved had another size.
        stale: The entries that were recorded before the end of the step, and were equal on all ranks.
        cursors: Every rank's place in the data, if the job that saved had another size.
    """

    record: Record
    world_size: int
    stale: frozenset[str] | None = None
    cursors: tuple[bytes, ...] = ()


class _RecordV1(msgspec.Struct):
    point: tuple[int, int, int]  # Step, phase and turn. From phase 4 on, that step's update is made.
    entries: Entries
    cursor: bytes


class _CursorV1(msgspec.Struct):
    loop: int = 0
    first_epoch: int = 0


def role(record: Record, by_rank: Mapping[int, Record], size: int) -> WriterRole:
    """Return a writer's role: it stands for every rank whose record goes with the same bulk state."""
    key = record.bulk_key
    ranks = tuple(rank for rank, other in by_rank.items() if other.bulk_key == key)
    return WriterRole(ranks, size, key, by_rank=(JOB_KEY, "ranks"))


def with_job_state(contents: Contents, by_rank: Mapping[int, Record], size: int) -> Contents:
    """Add records to a rank's state."""
    source = contents.source
    arrays = {f"{JOB_KEY}.ranks.{r}": np.frombuffer(records.encode(by_rank[r]), np.uint8) for r in by_rank}
    added = MemorySource({n: whole_tensor(DTYPES["uint8"], a.shape) for n, a in arrays.items()}, arrays)
    ranks = {rank: TensorRef(name, "array") for rank, name in zip(by_rank, arrays, strict=True)}
    step = next(iter(by_rank.values())).point.step
    job = {"version": VERSION, "step": step, "world_size": size, "ranks": ranks}
    tree = {**contents.tree, JOB_KEY: job}
    parts = {
        name: [Part(holder, name, shard) for shard in range(len(info.shards))]
        for holder in (source, added)
        for name, info in holder.tensors.items()
    }
    return replace(contents, tree=tree, source=Assembly({**source.tensors, **added.tensors}, parts))


def own_names(rank: int) -> list[str]:
    """What `read` needs of a job's state past version 1. Other ranks' records are in as many files."""
    return [f"{JOB_KEY}.{name}" for name in ("version", "world_size", "ranks.0", f"ranks.{rank}")]


def read(state: Any, rank: int, size: int, origin: str) -> JobState:
    """Parse the value under `JOB_KEY`, of any version, for one of `size` ranks."""
    try:
        if state["version"] > VERSION:
            raise UnknownFormatError(
                f"a newer release saved this job (version {state['version']}).", path=origin
            )
        saved_size = int(state["world_size"])
        data = state["ranks"][rank if size == saved_size else 0].tobytes()
        if state["version"] == 1:
            old = _from_version_1(data, [array.tobytes() for array in state["ranks"].values()], saved_size)
            return replace(old, cursors=(old.record.cursor,) * saved_size)
        others = range(saved_size) if size != saved_size else ()
        cursors = tuple(records.decode(state["ranks"][other].tobytes()).cursor for other in others)
        return JobState(records.decode(data), saved_size, cursors=cursors)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise CorruptCheckpointError(
            f"{JOB_KEY!r} is not the state of a job: {error!r}", path=origin
        ) from error


def _from_version_1(data: bytes, everyones: list[bytes], size: int) -> JobState:
    """Convert a record. One from within a step becomes that of the boundary after the step."""
    old = msgspec.msgpack.decode(data, type=_RecordV1)
    cursor, (step, phase, _) = msgspec.msgpack.decode(old.cursor, type=_CursorV1), old.point
    position = Position(cursor.loop, first_epoch=cursor.first_epoch)
    if phase < 4:
        return JobState(Record(Point(step - 1), position, old.cursor, old.entries), size)
    others = [msgspec.msgpack.decode(other, type=_RecordV1).entries for other in everyones]
    stale = frozenset(
        name for name, entry in old.entries.items() if all(o.get(name) == entry for o in others)
    )
    return JobState(Record(Point(step), position, old.cursor, old.entries), size, stale=stale)


def last_breath_destination(folder: str, step: int) -> Destination:
    """Return where a last breath goes. The caller holds the lock, and nothing is pruned."""
    location = step_folders.step_folder(locate(folder), step)
    revive = (location / step_folders.ABANDONED_NAME).delete
    return Destination(location=location, options=Options(), stamp=StepInfo(step, {}), after=revive)
