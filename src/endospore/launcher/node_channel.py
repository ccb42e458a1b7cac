"""A connection between two launchers, which notices when the other falls silent."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from endospore.recovery.protocol.messages import Heartbeat
from endospore.recovery.rpc.channel import Channel
from endospore.recovery.rpc.heartbeat import receive_until_lost

_HEARTBEAT = Heartbeat(generation=0)
_CLOSE_TIMEOUT_S = 2.0
_BEATS_IN_A_SILENCE = 10


class NodeChannel:
    """Sends `opening`, and then passes each message to `on_message` until it calls `on_lost`.

    That gets the cause, and how long the peer had been silent.
    Both are called on a thread of its own, which goes on sending heartbeats while the main loop is busy.
    """

    def __init__(
        self,
        channel: Channel[Any],
        silence_s: float,
        *,
        opening: object,
        on_message: Callable[[NodeChannel, Any], object],
        on_lost: Callable[[NodeChannel, str, float], object],
    ) -> None:
        self._channel, self._silence_s = channel, silence_s
        self._on_message, self._on_lost = on_message, on_lost
        channel.socket.settimeout(silence_s)
        self._thread = threading.Thread(
            target=self._serve, args=(opening,), name="endospore-node-channel", daemon=True
        )
        self._thread.start()

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # The thread finds the connection broken too.
            self._channel.send(message)

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_WR)

    def await_close(self) -> None:
        """Wait briefly for the peer to close. An exit with unread input could lose our last message."""
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _serve(self, opening: object) -> None:
        with self._channel.socket:
            try:
                self._channel.greet()
                self._channel.send(opening)
                cause = receive_until_lost(
                    self._channel,
                    partial(self._on_message, self),
                    lambda: _HEARTBEAT,
                    silence_s=self._silence_s,
                    interval_s=self._silence_s / _BEATS_IN_A_SILENCE,
                )
            except OSError as error:
                cause = error
        silent_s = self._silence_s if isinstance(cause, TimeoutError) else 0.0
        self._on_lost(self, getattr(cause, "strerror", None) or str(cause), silent_s)
