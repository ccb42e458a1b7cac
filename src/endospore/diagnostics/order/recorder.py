"""Recording this process's collectives as it issues them."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections import Counter, deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
import torch.distributed as dist

from endospore.api.live import current_save_group
from endospore.diagnostics.order.check import check_traces, pack, unpack
from endospore.diagnostics.order.collective_log import CollectiveLogWriter
from endospore.diagnostics.order.order_report import OrderReport
from endospore.diagnostics.order.trace import (
    PAIRWISE,
    Operation,
    Pairing,
    Trace,
    format_shapes,
    kind_of,
    shared_side,
)
from endospore.diagnostics.sources import library_calls
from endospore.errors import UsageError
from endospore.host.cpulists import format_cpus
from endospore.pytorch.comm import collectives
from endospore.pytorch.comm.collectives import Issued
from endospore.pytorch.comm.manager import CommManager

_KEPT = 100_000
_KEPT_FOR_HANGS = 32


def record_collectives(folder: str | os.PathLike[str] | None = None) -> Recording:
    """Record every collective, send and receive from now on. Every rank calls this at the same place.

    With a `folder`, each rank also writes a file that `endospore order` can read, even after a kill.
    The recording ends with `close()`, or as a context manager.
    """
    if not dist.is_initialized():
        raise UsageError("there is no process group to record. Open a Job or call init_process_group first.")
    return Recording(dist.get_rank(), collectives.job_manager(), None if folder is None else Path(folder))


class Recording:
    """One rank's latest operations. In a job they are those since the last fault."""

    def __init__(
        self, rank: int, manager: CommManager | None, folder: Path | None, keep: int = _KEPT
    ) -> None:
        self._rank, self._manager, self._folder, self._keep = rank, manager, folder, keep
        self._lock = threading.Lock()
        self._writer: CollectiveLogWriter | None = None
        self._begin()
        self._listening = contextlib.ExitStack()
        self._listening.enter_context(collectives.listen(self._hear, manager))

    def check(self, *, timeout_s: float = 600.0) -> OrderReport:
        """Compare the ranks' last 100,000 operations. Every rank calls this, and gets the same report.

        The ranks meet through the store, so it does not matter what state the groups are in.
        """
        save_group = current_save_group()

        def decide(packed: list[bytes]) -> bytes:
            traces = dict(zip(save_group.ranks, map(unpack, packed), strict=True))
            return msgspec.json.encode(check_traces(traces))

        answer = save_group.new_exchange("check the order of collectives", timeout_s=timeout_s).round(
            self._packed, decide
        )
        return msgspec.json.decode(answer, type=OrderReport)

    def close(self) -> None:
        self._listening.close()
        if self._writer:
            self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _packed(self) -> bytes:
        with self._lock:
            if self._is_stale:
                return pack(Trace(operations=()))
            return pack(Trace(operations=list(self._operations), before=dict(self._before)))

    @property
    def _is_stale(self) -> bool:
        return self._manager is not None and self._manager.generation != self._generation

    def _begin(self) -> None:
        self._generation = self._manager.generation if self._manager else 0
        self._operations: deque[Operation] = deque()
        self._before: Counter[Pairing] = Counter()
        if self._writer:
            self._writer.close()
        if self._folder:
            self._writer = CollectiveLogWriter(self._folder, self._rank, self._generation)

    def _hear(self, issued: Issued) -> None:
        operation = describe(issued)
        with self._lock:
            if self._is_stale:
                self._begin()
            self._operations.append(operation)
            if len(self._operations) > self._keep:
                self._before[self._operations.popleft().channel(self._rank)] += 1
            if self._writer:
                self._writer.write(operation)


class Tail(Recording):
    """The last few collectives of a rank, which a job always records so that it can explain a hang."""

    def __init__(self, manager: CommManager) -> None:
        super().__init__(manager.world.rank, manager, None, _KEPT_FOR_HANGS)
        self._progress: object = None
        self._quiet_beats = 0

    def at_beat(self, progress: object) -> bytes:
        """Call at each heartbeat. Returns the packed trace when `progress` first stalls, or else b""."""
        self._quiet_beats = self._quiet_beats + 1 if progress == self._progress else 0
        self._progress = progress
        return self._packed() if self._quiet_beats == 1 else b""


def describe(issued: Issued) -> Operation:
    kind = kind_of(issued.name) or issued.name
    side = shared_side(kind)
    tensors = issued.outputs if side else issued.inputs
    source, calls = library_calls()
    return _operation(
        kind,
        issued.group,
        issued.members if isinstance(issued.members, range) else tuple(issued.members),
        None if side is None else tuple([tensor.shape for tensor in tensors]),
        tensors[0].dtype if tensors else None,
        issued.reduction,
        issued.peer,
        issued.tag,
        kind not in PAIRWISE or any(code.co_name == kind for code in calls),  # As opposed to isend and irecv.
        source,
    )


@functools.lru_cache(maxsize=1024)
def _operation(
    kind: str,
    group: str,
    members: Sequence[int],
    shapes: Sequence[Sequence[int]] | None,
    dtype: object,
    *rest: Any,
) -> Operation:
    """Every step issues the same operations, so each is put into words once."""
    shape = None if shapes is None else format_shapes(shapes)
    name = None if dtype is None else str(dtype).removeprefix("torch.")
    return Operation(kind, group, _members(members), shape, name, *rest)


@functools.lru_cache(maxsize=256)
def _members(ranks: Sequence[int]) -> str:
    return format_cpus(ranks)
