"""Which node runs which ranks, and which node keeps a copy of their slots."""

from __future__ import annotations

from bisect import bisect_right

import msgspec

from endospore.recovery.hostmem.slots import MemorySlots


class NodeSlot(msgspec.Struct, frozen=True):
    """A node's place in the job. `node` names the launcher that fills it, and is None once that is lost.

    `address` is that of its `SlotServer`.
    """

    node: str | None
    address: tuple[str, int]
    first_rank: int
    workers: int

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.workers)


class Placement(msgspec.Struct, frozen=True):
    """The nodes in a ring: each is mirrored by the next, its buddy. A new `version` reassigns the ranks."""

    version: int = 0
    nodes: tuple[NodeSlot, ...] = ()
    serial: int = 0  # Differs each time that a head announces it, as when a node has come back.

    @property
    def size(self) -> int:
        return self.nodes[-1].ranks.stop if self.nodes else 0

    def index_of(self, rank: int) -> int:
        return bisect_right(self.nodes, rank, key=lambda node: node.first_rank) - 1

    def home(self, rank: int) -> NodeSlot:
        return self.nodes[self.index_of(rank)]

    def buddy(self, rank: int) -> NodeSlot:
        return self.nodes[(self.index_of(rank) + 1) % len(self.nodes)]


class SharedPlacement:
    """The placement in shared memory, where a launcher's workers can read it even with the head gone."""

    def __init__(self, descriptor: int) -> None:
        self._slots = MemorySlots(descriptor)
        self._header, self._placement = (0, 0), Placement()

    def post(self, placement: Placement) -> None:
        self._slots.put(0, msgspec.msgpack.encode(placement))

    def read(self) -> Placement:
        if (header := self._slots.header_of(0)) != self._header and (data := self._slots.get(0)):
            # In this order, for another thread that reads meanwhile.
            self._placement, self._header = msgspec.msgpack.decode(data, type=Placement), header
        return self._placement
