"""Slots that outlive their node: they are copied to the next node, and read from whichever is left."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from zlib_ng.zlib_ng import crc32

from endospore.recovery.hostmem.placement import NodeSlot, Placement, SharedPlacement
from endospore.recovery.hostmem.slot_server import SlotClient
from endospore.recovery.hostmem.slots import MemorySlots, SlotHeader

T = TypeVar("T")

_RETRY_AFTER_TIMEOUTS = 10  # Each try may hold training up for one timeout.

_log = logging.getLogger("endospore")


class MirroredSlots(MemorySlots):
    """A worker's own slots. When a write returns, the buddy node has it too, unless it is unreachable.

    Large content has a connection of its own, so that a step's record never waits behind a snapshot.
    """

    def __init__(
        self, descriptor: int, rank: int, placement: SharedPlacement, token: bytes, *, timeout_s: float
    ) -> None:
        super().__init__(descriptor)
        self._rank, self._placement, self._token, self._timeout_s = rank, placement, token, timeout_s
        self._buddy: NodeSlot | None = None
        self._serial = 0
        self._copies: dict[bool, SlotClient] = {}  # By whether it is for large content, as are the locks.
        self._locks = {False: threading.Lock(), True: threading.Lock()}
        self._retry_at: float | None = 0.0  # None while the buddy has everything.

    def close(self) -> None:
        self._buddy = None
        while self._copies:
            self._copies.popitem()[1].close()

    def _changed(self, slot: int, *, large: bool = False) -> None:
        if self._should_connect():
            with self._locks[True], self._locks[False]:
                if self._should_connect():
                    self._connect()
                    return
        with self._locks[large], self._noting_failure():
            if self._retry_at is None:
                self._copies[large].fill(slot, *self.read(slot))

    def _should_connect(self) -> bool:
        retry_at, placement = self._retry_at, self._placement.read()
        has_changed = (placement.buddy(self._rank), placement.serial) != (self._buddy, self._serial)
        return has_changed or (retry_at is not None and time.monotonic() >= retry_at)

    def _connect(self) -> None:
        self.close()
        placement = self._placement.read()
        self._buddy, self._serial, self._retry_at = placement.buddy(self._rank), placement.serial, math.inf
        if self._buddy.node:
            with self._noting_failure():
                node = placement.home(self._rank).node or ""
                for large in self._locks:
                    self._copies[large] = SlotClient(
                        self._buddy.address, self._token, self._rank, node=node, timeout_s=self._timeout_s
                    )
                copy_differences(self, self._copies[True])
                self._retry_at = None

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            assert self._buddy is not None
            self._retry_at, host = (
                time.monotonic() + _RETRY_AFTER_TIMEOUTS * self._timeout_s,
                self._buddy.address[0],
            )
            _log.warning("endospore: this rank's state has no copy on %s: %s", host, error)


class RemoteSlotStore:
    """Reads any rank's slots. A slot that neither its node nor the buddy can give reads as empty."""

    def __init__(
        self, rank: int, placement: Callable[[], Placement], token: bytes, *, timeout_s: float
    ) -> None:
        self._rank, self._placement, self._token, self._timeout_s = rank, placement, token, timeout_s

    def peek(self, slot: int, nbytes: int) -> bytes:
        return self._ask(lambda client: b"".join(client.read(slot, nbytes)[1])) or b""

    def get(self, slot: int) -> bytes | None:
        return self._ask(lambda client: _checked(*client.read(slot)))

    def _ask(self, question: Callable[[SlotClient], T]) -> T | None:
        placement = self._placement()
        for node in (placement.home(self._rank), placement.buddy(self._rank)):
            if node.node:
                with contextlib.suppress(OSError):
                    client = SlotClient(node.address, self._token, self._rank, timeout_s=self._timeout_s)
                    with contextlib.closing(client):
                        return question(client)
        return None


def copy_differences(source: MemorySlots | SlotClient, target: MemorySlots | SlotClient) -> None:
    for slot, (wanted, held) in enumerate(zip(source.headers(), target.headers(), strict=True)):
        if wanted != held:
            target.fill(slot, *source.read(slot))


def _checked(header: SlotHeader, chunks: Iterator[bytes]) -> bytes | None:
    content = b"".join(chunks)
    return content if content and crc32(content) == header[1] else None
