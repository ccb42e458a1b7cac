"""The dumps of PyTorch's flight recorder, pickled or as JSON. No code in a pickle is ever run."""

from __future__ import annotations

import io
import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from endospore.diagnostics.order.trace import (
    PAIRWISE,
    Operation,
    Trace,
    format_shapes,
    kind_of,
    shared_side,
)
from endospore.diagnostics.sources import is_library
from endospore.formats.torch.pickles import DICT, PickleCall, read_pickle
from endospore.host.cpulists import format_cpus, parse_cpus

_MOST_VALUES = 20_000_000  # A few bytes of pickle can describe a vast tree, by sharing its branches.


class _Frame(Struct):
    filename: str
    line: int
    name: str = ""


class _FlightEntry(Struct):
    record_id: int
    process_group: tuple[str, str]
    profiling_name: str
    collective_seq_id: int
    p2p_seq_id: int = 0
    input_sizes: list[list[int]] = []
    output_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    output_dtypes: list[str] = []
    frames: list[_Frame] = []


class _Group(Struct):
    ranks: str | list[int] = ""


class FlightDump(Struct):
    version: str
    pg_config: dict[str, _Group] = {}
    entries: list[_FlightEntry] = []


def looks_like_dump(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(4096)
    return head[:1] in (b"\x80", b"{") and any(word in head for word in (b"pg_config", b"entries"))


def read_dump(path: Path) -> FlightDump:
    """Read one rank's dump. Raises `ValueError` if it is malformed or too large."""
    data = path.read_bytes()
    tree = (
        json.loads(data) if data.startswith(b"{") else _plain(read_pickle(io.BytesIO(data)), [_MOST_VALUES])
    )
    return msgspec.convert(tree, FlightDump)


def _plain(value: Any, budget: list[int]) -> Any:
    budget[0] -= 1
    if budget[0] < 0:
        raise ValueError(f"it holds more than {_MOST_VALUES} values, which is the limit")
    if isinstance(value, PickleCall) and value.function == DICT:
        return {key: _plain(item, budget) for key, item in value.pairs if isinstance(key, str)}
    return [_plain(item, budget) for item in value] if isinstance(value, list | tuple) else value


def traces_of(dumps: Mapping[int, FlightDump]) -> dict[int, Trace]:
    """Convert the dumps to traces. gloo lists no group members, so they are the ranks that used the group."""
    groups: dict[str, list[int]] = {}
    for rank in sorted(dumps):
        for name, description in dict.fromkeys(entry.process_group for entry in dumps[rank].entries):
            groups.setdefault(name, []).append(rank)
            if description == "default_pg":
                groups[name] = list(range(max(dumps) + 1))
    for name, text in {
        (n, str(group.ranks)) for dump in dumps.values() for n, group in dump.pg_config.items()
    }:
        if ranks := parse_cpus(text.strip("[]")):
            groups[name] = list(ranks)
    return {rank: _trace(rank, dump.entries, groups) for rank, dump in dumps.items()}


def _trace(rank: int, entries: list[_FlightEntry], groups: Mapping[str, list[int]]) -> Trace:
    """One rank's trace. If older entries were dropped, sequence numbers tell how many."""
    entries = sorted(entries, key=lambda entry: entry.record_id)
    operations: list[Operation] = []
    trace = Trace(operations=operations, forgetful=bool(entries and entries[0].record_id))
    members = {name: format_cpus(groups[name]) for name in {entry.process_group[0] for entry in entries}}
    batches = Counter(
        (e.process_group, e.p2p_seq_id) for e in entries if kind_of(e.profiling_name) in PAIRWISE
    )
    latest: dict[str, int] = {}
    for entry in entries:
        name, kind = entry.process_group[0], kind_of(entry.profiling_name)
        if kind is None or (kind not in PAIRWISE and latest.get(name) == entry.collective_seq_id):
            continue  # The end of a coalesced batch, or a further part of one.
        side, peer = shared_side(kind), None
        if kind in PAIRWISE:
            match = re.search(r"(?:->|<-)([0-9]{1,9})$", entry.profiling_name)
            peer = groups[name][int(match[1])] if match and int(match[1]) < len(groups[name]) else None
        dtypes = (entry.input_dtypes, entry.output_dtypes)[side or 0]
        frame = next((frame for frame in entry.frames if not is_library(frame.filename)), None)
        operation = Operation(
            kind=kind,
            group=name,
            members=members[name],
            shape=None if side is None else format_shapes((entry.input_sizes, entry.output_sizes)[side]),
            dtype=dtypes[0] if dtypes else None,
            peer=peer,
            blocking=kind not in PAIRWISE or _blocks(entry, kind, batches),
            source=f"{frame.filename}:{frame.line}" if frame else "",
        )
        operations.append(operation)
        if kind not in PAIRWISE:
            latest[name] = entry.collective_seq_id
            if trace.forgetful:
                trace.before.setdefault(operation.channel(rank), entry.collective_seq_id - 1)
    return trace


def _blocks(entry: _FlightEntry, kind: str, batches: Counter[Any]) -> bool:
    """Whether a send or receive blocks: under NCCL unless batched, under gloo unless `isend` or `irecv`."""
    if entry.profiling_name.startswith("gloo:"):
        return any(frame.name == kind and is_library(frame.filename) for frame in entry.frames)
    return batches[entry.process_group, entry.p2p_seq_id] == 1
