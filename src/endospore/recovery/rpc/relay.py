"""A node's one connection to the coordinator, which its workers share. It runs in their launcher."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterable
from typing import Any

from endospore.recovery.protocol import messages as m
from endospore.recovery.protocol import node_messages as n
from endospore.recovery.protocol.gathering import Gatherer
from endospore.recovery.protocol.watchdog import BEAT_INTERVAL_S
from endospore.recovery.rpc.channel import Channel
from endospore.recovery.rpc.event_loop import EventLoop
from endospore.recovery.rpc.listener import Listener

HOST = "127.0.0.1"


class Relay:
    """Stands in for the coordinator to a node's `size` workers, at `HOST` and `port`. Thread-safe.

    It makes up no heartbeat, so they notice the coordinator's silence, and it closes when that does.
    """

    def __init__(self, address: tuple[str, int], token: bytes, size: int, *, silence_s: float) -> None:
        self._address, self._token, self._silence_s = address, token, silence_s
        self._lock = threading.RLock()
        self._loop = EventLoop(BEAT_INTERVAL_S, self._lock)
        self._gatherer = Gatherer(size)
        self._coordinator: Channel[n.ToRelay] | None = None
        self._ranks: dict[Channel[Any], int] = {}
        self._newest: dict[int, tuple[int, Channel[Any]]] = {}  # Each rank's incarnation, and its channel.
        self._admitted: dict[int, Channel[Any]] = {}
        self._next_tick = 0.0
        self._listener = Listener(
            self._loop, HOST, token, m.FromWorker, on_message=self._hear_worker, on_close=self._forget
        )
        self.port = self._listener.port
        threading.Thread(target=self._serve, name="endospore-relay", daemon=True).start()

    def flush(self) -> None:
        """Pass on all that workers have sent. Call this before reporting the end of one."""
        with self._lock:
            if self._coordinator:
                self._loop.handle_readable()
                self._pass_on(self._gatherer.flush(time.monotonic()))

    def close(self) -> None:
        with self._lock:
            self._loop.finish(0)
            self._listener.close()

    def _serve(self) -> None:
        with contextlib.suppress(OSError), contextlib.closing(self._loop), contextlib.closing(self):
            # The workers give up on a silent coordinator first, which also frees them from its store.
            channel = Channel.dial(self._address, self._token, n.ToRelay, timeout_s=3 * self._silence_s)
            with channel.socket:
                channel.send(n.Relaying(self._silence_s / 3))
                with self._lock:
                    self._coordinator = channel
                    self._loop.watch(channel.socket, self._hear_coordinator)
                self._loop.run(self._tick)

    def _tick(self) -> None:
        if (now := time.monotonic()) >= self._next_tick:
            self._next_tick = now + BEAT_INTERVAL_S
            self._pass_on(self._gatherer.tick(now))
        self._loop.poll_s = self._next_tick - now

    def _hear_worker(self, channel: Channel[Any], message: m.FromWorker) -> None:
        """Pass a message on, unless it is from a worker whose replacement has said hello."""
        if isinstance(message, m.Hello) and message.incarnation >= self._newest.get(message.rank, (0,))[0]:
            self._ranks[channel], self._newest[message.rank] = message.rank, (message.incarnation, channel)
            self._admitted.pop(message.rank, None)
        if (rank := self._ranks.get(channel)) is not None and self._newest[rank][1] is channel:
            self._pass_on(self._gatherer.add(rank, message, time.monotonic()))

    def _forget(self, channel: Channel[Any]) -> None:
        self._ranks.pop(channel, None)

    def _pass_on(self, messages: Iterable[n.Gathered]) -> None:
        assert self._coordinator is not None
        with contextlib.suppress(OSError):  # Its last messages may still be unread.
            for message in messages:
                self._coordinator.send(message)

    def _hear_coordinator(self) -> None:
        assert self._coordinator is not None
        try:
            orders = self._coordinator.receive()
        except OSError:
            self._loop.finish(1)
            return
        for order in orders:
            match order:
                case n.Admitted(rank, incarnation) if self._newest[rank][0] == incarnation:
                    self._admitted[rank] = self._newest[rank][1]
                case n.Deliver(message, ranks, alert):
                    self._gatherer.alert = alert
                    for rank in self._admitted if ranks is None else self._admitted.keys() & ranks:
                        with contextlib.suppress(OSError):  # Its death is reported by other means.
                            self._admitted[rank].send(message)
