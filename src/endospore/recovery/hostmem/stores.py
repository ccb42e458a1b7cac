"""Where a worker keeps its records and snapshots: its launcher's memory, or its own and torch's store."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from endospore.recovery.hostmem.mirror import MirroredSlots, RemoteSlotStore
from endospore.recovery.hostmem.placement import SharedPlacement
from endospore.recovery.hostmem.slots import MemorySlots, ReadableSlots, SlotStore, StoreSlots, new_memory
from endospore.recovery.rpc.environment import Environment

if TYPE_CHECKING:
    from torch.distributed import Store


@dataclass(frozen=True)
class RankStores:
    """This rank's stores, and those of others that it can read.

    Attributes:
        records: None for a lone rank with no launcher, whose records nobody would read.
        by_rank: Every rank's records.
        on_host: The snapshots of the ranks on this host. They stay readable when their worker dies.
    """

    records: SlotStore | None
    snapshots: MemorySlots
    by_rank: Sequence[ReadableSlots]
    on_host: Mapping[int, MemorySlots]


def open_stores(
    stack: contextlib.ExitStack, environment: Environment, ordinal: int, store: Store
) -> RankStores:
    """Open this rank's stores. Every rank calls this. The launcher's memory serves only a first job."""
    launch, rank, ranks = environment.launch, environment.rank, range(environment.size)
    first = rank - environment.local_rank
    if launch is None or ordinal:
        stack.callback(os.close, memory := new_memory())
        stack.callback((own := MemorySlots(memory)).unmap)
        if launch is None and environment.size == 1:
            return RankStores(None, own, [own], {0: own})
        stored = [StoreSlots(store, f"records/{other}") for other in ranks]
        store.set(
            f"memory/{rank}", msgspec.json.encode([os.getpid(), memory, os.fstat(memory).st_ino]).decode()
        )
        on_host = range(first, min(len(ranks), first + int(os.environ.get("LOCAL_WORLD_SIZE", 0))))
        return RankStores(stored[rank], own, stored, _open_peers(stack, store, on_host) | {rank: own})
    local = {first + index: MemorySlots(descriptor) for index, descriptor in enumerate(launch.slot_files)}
    if launch.placement_file is None:
        return RankStores(local[rank], local[rank], list(local.values()), local)
    placement, token, timeout_s = SharedPlacement(launch.placement_file), launch.token, launch.silence_s
    mirrored = MirroredSlots(
        launch.slot_files[environment.local_rank], rank, placement, token, timeout_s=timeout_s
    )
    stack.callback(mirrored.close)
    remote = [RemoteSlotStore(other, placement.read, token, timeout_s=timeout_s) for other in ranks]
    return RankStores(mirrored, mirrored, remote, local)


def _open_peers(stack: contextlib.ExitStack, store: Store, ranks: range) -> dict[int, MemorySlots]:
    """Hold the memory of this host's other workers open. Returns none of it unless all can be reached."""
    found = {}
    for rank in ranks:
        pid, number, inode = msgspec.json.decode(store.get(f"memory/{rank}"), type=tuple[int, int, int])
        try:
            descriptor = os.open(f"/proc/{pid}/fd/{number}", os.O_RDWR | os.O_NONBLOCK)
        except OSError:
            return {}
        stack.callback(os.close, descriptor)
        if os.fstat(descriptor).st_ino != inode:
            return {}
        found[rank] = MemorySlots(descriptor)
    return found
