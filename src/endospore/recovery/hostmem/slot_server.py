"""Serves a node's slots to other nodes: those of its own ranks, and the copies that it keeps."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from endospore.errors import RecoveryError
from endospore.recovery.hostmem.placement import Placement
from endospore.recovery.hostmem.slots import SLOT_BYTES, SLOTS, MemorySlots, SlotHeader, new_memory
from endospore.recovery.protocol.messages import Message
from endospore.recovery.rpc.channel import Channel, accept_until_closed, listen


class _List(Message, frozen=True):
    rank: int


class _Get(Message, frozen=True):
    """The answer is followed by the first `nbytes` of the slot, or all that it has."""

    rank: int
    slot: int
    nbytes: int


class _Put(Message, frozen=True):
    """The content follows. `node` is the sender's, and only a rank's own node may write."""

    node: str
    rank: int
    slot: int
    header: SlotHeader


class _Headers(Message, frozen=True):
    headers: Sequence[SlotHeader] = ()


class Handover(Message, frozen=True):
    """Gives the connection to the server's `on_handover`. Only fragments follow, in both directions."""

    rank: int


class Fragment(Message, frozen=True):
    data: bytes
    is_last: bool


_Request = _List | _Get | _Put | Handover | Fragment


class SlotServer:
    """Serves each connection on a thread of its own. `own` has the slot files of this node's workers.

    `on_handover` gets a connection, and the slots of all ranks on the node of the rank that it named.
    """

    def __init__(
        self,
        node: str,
        host: str,
        token: bytes,
        own: Sequence[int],
        *,
        timeout_s: float,
        on_handover: Callable[[Channel[Any], dict[int, MemorySlots]], None],
    ) -> None:
        self._on_handover = on_handover
        self._node, self._token, self._timeout_s = node, token, timeout_s
        self._own, self._copies = list(own), list[int]()
        self._placement = Placement()
        self._listener = listen(host, 0)
        self.port: int = self._listener.getsockname()[1]
        accept = partial(accept_until_closed, self._listener, self._admit)
        threading.Thread(target=accept, name="endospore-slot-server", daemon=True).start()

    def follow(self, placement: Placement, *, empty: bool = False) -> None:
        """Serve by this placement from now on. If it gives this node other ranks, `empty` every slot."""
        while len(self._copies) < max(node.workers for node in placement.nodes):
            self._copies.append(new_memory())
        if empty:
            for descriptor in (*self._own, *self._copies):
                os.ftruncate(descriptor, 0)
        self._placement = placement

    def close(self) -> None:
        with contextlib.suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)

    def _admit(self, connection: socket.socket) -> None:
        threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError, RecoveryError), connection:
            connection.settimeout(self._timeout_s)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            channel: Channel[_Request] = Channel(connection, self._token, _Request, serving=True)
            while True:
                self._answer(channel, channel.take())
                connection.settimeout(None)  # The peer has shown the token, and may be idle for long.

    def _answer(self, channel: Channel[_Request], request: _Request) -> None:
        if isinstance(request, Fragment):
            raise ConnectionError("refused")
        slots = self._slots_of(request.rank)
        match request:
            case Handover(rank):
                self._on_handover(channel, {r: self._slots_of(r) for r in self._placement.home(rank).ranks})
            case _List():
                channel.send(_Headers(slots.headers()))
            case _Get(slot=slot) if 0 <= slot < SLOTS:
                header, chunks = slots.read(slot, request.nbytes)
                channel.send(_Headers([header]))
                channel.send_bulk(chunks)
            case _Put(node, rank, slot, header) if (
                node == self._placement.home(rank).node and 0 <= slot < SLOTS and 0 <= header[0] < SLOT_BYTES
            ):
                slots.fill(slot, header, channel.take_bulk(header[0]))
                channel.send(_Headers())
            case _:
                raise ConnectionError("refused")

    def _slots_of(self, rank: int) -> MemorySlots:
        placement = self._placement
        if 0 <= rank < placement.size:
            home = placement.home(rank)
            for node, descriptors in ((home, self._own), (placement.buddy(rank), self._copies)):
                if node.node == self._node:
                    return MemorySlots(descriptors[rank - home.first_rank])
        raise ConnectionError(f"this node has no slots of rank {rank}")


class SlotClient:
    """A rank's slots on a `SlotServer`, over one connection. Every method raises `OSError` if that fails."""

    def __init__(
        self, address: tuple[str, int], token: bytes, rank: int, *, node: str = "", timeout_s: float
    ) -> None:
        self._channel: Channel[_Headers] = Channel.dial(address, token, _Headers, timeout_s=timeout_s)
        self._rank, self._node = rank, node

    def headers(self) -> Sequence[SlotHeader]:
        return self._ask(_List(self._rank))

    def read(self, slot: int, nbytes: int = SLOT_BYTES) -> tuple[SlotHeader, Iterator[bytes]]:
        """A slot's header, and its unchecked content, which must be used up before the next request."""
        (header,) = self._ask(_Get(self._rank, slot, nbytes))
        return header, self._channel.take_bulk(min(nbytes, header[0]))

    def fill(self, slot: int, header: SlotHeader, chunks: Iterable[bytes]) -> None:
        self._ask(_Put(self._node, self._rank, slot, header), chunks)

    def close(self) -> None:
        self._channel.socket.close()

    def _ask(self, request: _Request, chunks: Iterable[bytes] = ()) -> Sequence[SlotHeader]:
        self._channel.send(request)
        self._channel.send_bulk(chunks)
        return self._channel.take().headers
