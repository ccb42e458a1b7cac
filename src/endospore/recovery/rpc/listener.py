"""The accepting end of channels, on an event loop."""

from __future__ import annotations

import socket
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from endospore.recovery.rpc.channel import Channel, listen
from endospore.recovery.rpc.event_loop import EventLoop

_TIMEOUT = struct.pack("ll", 5, 0)


class Listener:
    """Calls `on_message` with each message and its channel, and `on_close` when a channel has ended."""

    def __init__(
        self,
        loop: EventLoop,
        host: str,
        token: bytes,
        incoming: Any,
        *,
        on_message: Callable[[Channel[Any], Any], object],
        on_close: Callable[[Channel[Any]], object],
    ) -> None:
        self._loop, self._token, self._incoming = loop, token, incoming
        self._on_message, self._on_close = on_message, on_close
        self._socket = listen(host, 0)
        self.port: int = self._socket.getsockname()[1]
        self.sockets = {self._socket}
        loop.accept(self._socket, self._admit)

    def close(self) -> None:
        while self.sockets:
            self._loop.ignore(connection := self.sockets.pop())
            connection.close()

    def _admit(self, connection: socket.socket) -> None:
        connection.settimeout(None)  # Python's own timeout costs a second system call each time.
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            connection.setsockopt(socket.SOL_SOCKET, option, _TIMEOUT)
        channel: Channel[Any] = Channel(connection, self._token, self._incoming, serving=True)
        self.sockets.add(connection)
        self._loop.watch(connection, partial(self._read, channel))

    def _read(self, channel: Channel[Any]) -> None:
        try:
            messages = channel.receive()
        except OSError:
            self._loop.ignore(channel.socket)
            self.sockets.discard(channel.socket)
            channel.socket.close()
            self._on_close(channel)
            return
        for message in messages:
            self._on_message(channel, message)
