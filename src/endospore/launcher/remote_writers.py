"""Has the node that holds a rank's snapshot write its shards, so that no tensor crosses to another node."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import msgspec

from endospore.checkpoint.shard_writer import RequestHandler
from endospore.errors import RecoveryError
from endospore.recovery.hostmem.mirror import RemoteSlotStore
from endospore.recovery.hostmem.placement import NodeSlot, Placement
from endospore.recovery.hostmem.slot_server import Fragment, Handover
from endospore.recovery.hostmem.slots import MemorySlots
from endospore.recovery.rpc.channel import MAX_MESSAGE_BYTES, Channel
from endospore.recovery.state.snapshots import WriteRequest, lead_writers, open_writer

_FRAGMENT_BYTES = MAX_MESSAGE_BYTES // 2
_MOST_AT_ONCE = 512
_ORDER_TIMEOUT_S = 3600.0  # For one order, on a node that still answers.


class _Reply(msgspec.Struct, array_like=True):
    """A writer's answer. With neither field, the node lacks the snapshot."""

    report: bytes | None = None
    error: str | None = None


def save_on_nodes(
    placement: Placement, token: bytes, folder: str, *, after: int, up_to: float, timeout_s: float
) -> int | None:
    """Save the newest snapshot with writers on the nodes, as `lead_writers` does. No tensor comes here."""
    stores = [
        RemoteSlotStore(r, lambda: placement, token, timeout_s=timeout_s) for r in range(placement.size)
    ]
    with contextlib.ExitStack() as stack:
        writers, at_once = _RemoteWriters(stack, placement, token, timeout_s), min(len(stores), _MOST_AT_ONCE)
        return lead_writers(
            stores[0], stores, writers.open, folder, after=after, up_to=up_to, at_once=at_once
        )


class _RemoteWriters:
    """Opens writers on the nodes of a placement. `stack` closes their connections."""

    def __init__(
        self, stack: contextlib.ExitStack, placement: Placement, token: bytes, timeout_s: float
    ) -> None:
        self._stack, self._placement, self._token, self._timeout_s = stack, placement, token, timeout_s

    def open(self, request: WriteRequest) -> RequestHandler | None:
        """A writer on the rank's own node, or else on its buddy. None if neither has the snapshot whole."""
        for node in (self._placement.home(request.rank), self._placement.buddy(request.rank)):
            with contextlib.suppress(OSError, RecoveryError):
                if node.node and (writer := self._open_on(node, request)):
                    return writer
        return None

    def _open_on(self, node: NodeSlot, request: WriteRequest) -> RequestHandler | None:
        channel = Channel.dial(node.address, self._token, Fragment, timeout_s=self._timeout_s)
        self._stack.callback(channel.socket.close)

        def ask(data: bytes) -> bytes | None:
            try:
                _send(channel, data)
                reply = msgspec.msgpack.decode(_receive(channel), type=_Reply)
            except OSError as error:
                reply = _Reply(error=str(error))
            if reply.error is not None:
                raise RecoveryError(f"{node.address[0]} could not save rank {request.rank}: {reply.error}")
            return reply.report

        channel.send(Handover(request.rank))
        return None if ask(msgspec.msgpack.encode(request)) is None else lambda order: ask(order) or b""


def serve_writer(channel: Channel[Any], slots: Mapping[int, MemorySlots], silence_s: float) -> None:
    """Answer a `WriteRequest` and then its orders, from one node's slots, until the peer hangs up."""
    writer: RequestHandler | None = None

    def answer(data: bytes) -> _Reply:
        nonlocal writer
        try:
            if writer:
                return _Reply(writer(data))
            writer = open_writer(slots, msgspec.msgpack.decode(data, type=WriteRequest))
            return _Reply(b"" if writer else None)
        except Exception as error:  # The peer raises it.
            return _Reply(error=str(error).encode(errors="backslashreplace").decode())

    channel.socket.settimeout(2 * _ORDER_TIMEOUT_S)  # The next order waits for the slowest node.
    with ThreadPoolExecutor(1, "endospore-shard-writer") as pool:
        while True:
            reply = pool.submit(answer, _receive(channel, 2 * _ORDER_TIMEOUT_S))
            while not wait([reply], silence_s / 4).done:
                channel.send(Fragment(b"", is_last=False))
            _send(channel, msgspec.msgpack.encode(reply.result()))


def _send(channel: Channel[Any], data: bytes) -> None:
    for start in range(0, len(data) + 1, _FRAGMENT_BYTES):
        stop = start + _FRAGMENT_BYTES
        channel.send(Fragment(data[start:stop], is_last=stop > len(data)))


def _receive(channel: Channel[Any], timeout_s: float = _ORDER_TIMEOUT_S) -> bytes:
    """Read a message from its fragments. An empty one shows that its sender is still at work."""
    data, deadline = bytearray(), time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        if not isinstance(fragment := channel.take(), Fragment):
            raise ConnectionError("refused")
        data += fragment.data
        if fragment.is_last:
            return bytes(data)
    raise TimeoutError(f"it was still at work after {timeout_s:g} s")
