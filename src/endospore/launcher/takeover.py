"""A new head's start: waiting for the nodes to come back, and rebuilding the store and the coordinator."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec

from endospore.errors import CheckpointError
from endospore.launcher.head_search import Claim
from endospore.launcher.last_breath import newest_step
from endospore.launcher.launch_config import LaunchConfig
from endospore.launcher.node import Node
from endospore.launcher.store import Store
from endospore.recovery.hostmem.mirror import RemoteSlotStore
from endospore.recovery.hostmem.placement import Placement
from endospore.recovery.hostmem.slots import KEYS_SLOT
from endospore.recovery.protocol.joining import Inheritance
from endospore.recovery.protocol.messages import Point
from endospore.recovery.rpc.server import Server
from endospore.recovery.state import records

_MOST_AT_ONCE = 64
_REJOIN_S = 5.0  # Beyond the time that a node may take to notice the loss.


class Takeover:
    """All comes from the ranks' slots, on their own nodes or on the buddy of a lost one.

    Attributes:
        survivors: By node that has come back, the incarnation of each rank whose worker can go on.
    """

    def __init__(self, config: LaunchConfig, node: Node, claim: Claim) -> None:
        self.survivors: dict[str, dict[int, int]] = {}
        self._config, self._info, self._record = config, node.info, claim.record
        self._awaited = {join.node for join in claim.record.placed} - {claim.lost}
        self._lost_at, self._silent_s = node.lost_at or time.monotonic(), node.silent_s
        self._deadline = time.monotonic() + config.rendezvous.silence_s + _REJOIN_S

    def is_due(self) -> bool:
        return self._awaited <= self.survivors.keys() or time.monotonic() > self._deadline

    def rebuild(self, placement: Placement, store: Store, server: Server) -> set[int]:
        """Returns the ranks whose workers go on. Call this before a lost node's ranks are given away."""
        info, token, timeout_s = self._info, self._config.token, self._config.rendezvous.silence_s
        assert info.folder is not None
        slots = [
            RemoteSlotStore(rank, lambda: placement, token, timeout_s=timeout_s)
            for rank in range(placement.size)
        ]
        with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
            held = list(pool.map(records.read, slots))
            for keys in filter(None, pool.map(lambda own: own.get(KEYS_SLOT), slots)):
                store.update(msgspec.msgpack.decode(keys, type=dict[str, bytes]))
        saved = 0
        with contextlib.suppress(CheckpointError):  # At worst, a step is saved twice.
            saved = newest_step(info.folder)
        known = Inheritance(
            term=self._record.term,
            folder=info.folder,
            step=max((point.step for own in held for point in own), default=0),
            saved=saved,
            bulk_keys=_bulk_keys(held),
            restarts=info.restarts,
            paused=info.paused,
            headless_s=time.monotonic() - self._lost_at,
            silent_s=self._silent_s,
        )
        survivors = {rank: number for own in self.survivors.values() for rank, number in own.items()}
        server.take_over(known, survivors)
        for lost in (slot for slot in placement.nodes if slot.node is None):
            server.log(
                "node-lost", host=lost.address[0], ranks=list(lost.ranks), detail="it has not come back"
            )
        server.log("new-head", host=self._record.endpoint[0], port=self._record.endpoint[1])
        return set(survivors)


def _bulk_keys(held: Sequence[Mapping[Point, records.Record]]) -> list[str]:
    """With no boundary in common, the ranks go back to a snapshot or a checkpoint, and are compared there."""
    if common := set[Point].intersection(*map(set, held)):
        return [own[max(common)].bulk_key for own in held]
    return [str(own[max(own)].replica if own else 0) for own in held]
