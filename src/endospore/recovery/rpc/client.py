"""A worker's connection to the coordinator, and to the store that its collectives meet through."""

from __future__ import annotations

import contextlib
import os
import queue
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import msgspec
import torch.distributed as dist

from endospore.errors import RankTimeoutError
from endospore.host.limits import raise_open_files_limit
from endospore.recovery.protocol import messages as m
from endospore.recovery.protocol.watchdog import BEAT_INTERVAL_S
from endospore.recovery.rpc import relay
from endospore.recovery.rpc.channel import Channel
from endospore.recovery.rpc.environment import Environment, Launch, await_activation
from endospore.recovery.rpc.heartbeat import receive_until_lost, report_failure
from endospore.recovery.rpc.job_store import JobStore
from endospore.recovery.rpc.server import Server

_LOOPBACK = "127.0.0.1"
_DIAL_TIMEOUT_S = 10.0
_Incoming = m.FromCoordinator | m.Heartbeat
_channels: weakref.WeakSet[Channel[_Incoming]] = weakref.WeakSet()


class _Address(msgspec.Struct):
    """Where rank 0 hosts the coordinator when there is no launcher."""

    host: str
    port: int
    token: bytes
    prefix: str


class CoordinatorClient:
    """Sends a worker's messages and heartbeats to the coordinator. Answers arrive in order through `next`.

    `beat` and `on_interrupt` are called on a background thread. `on_interrupt` gets each `Interrupt` as
    it arrives, and None when the job cannot go on. If either raises, that is logged and the client is lost.

    Attributes:
        store: A store that belongs to this job alone.
        job_store: That same store, if another head can take over.
        lost: The coordinator is gone or silent, or the heartbeat has failed.
    """

    def __init__(
        self,
        environment: Environment,
        ordinal: int,
        *,
        timeout_s: float,
        beat: Callable[[], m.Heartbeat],
        on_interrupt: Callable[[m.Interrupt | None], None],
    ) -> None:
        self.lost = self._is_cut_off = False
        self.job_store: JobStore | None = None
        self._reason = "the coordinator, which runs in the launcher or in rank 0, was lost."
        self._timeout_s, self._beat, self._on_interrupt = timeout_s, beat, on_interrupt
        self._inbox: queue.SimpleQueue[m.FromCoordinator] = queue.SimpleQueue()
        self._server: Server | None = None
        self._channel: Channel[_Incoming] | None = None
        self._closed = False
        launch = environment.launch
        if launch is None and environment.size == 1:
            self.store: dist.Store = dist.HashStore()
            self._server = Server(1, b"", host=None)
            self._send = self._server.attach(self._deliver)
            return
        raise_open_files_limit()
        self._store_timeout = timedelta(seconds=timeout_s)
        if launch:
            if launch.placement_file is not None:  # The launchers are to find a host silent first.
                self._timeout_s = 1.5 * launch.silence_s
            self._prefix = f"endospore/{ordinal}"
            self.store = self._dial_launcher(launch, timeout_s)
            if launch.placement_file is not None and not ordinal:
                self.store = self.job_store = JobStore(self.store, self._prefix)
        else:
            store = next(dist.rendezvous("env://", timeout=self._store_timeout))[0]
            channel, address = self._find_rank_zero(environment, store, f"endospore/coordinator/{ordinal}")
            self.store = dist.PrefixStore(address.prefix, store)
            self._use(channel, channel.socket.getpeername()[0])

    def await_new_head(self) -> Launch | None:
        """Once `lost`, wait for the launcher to name a new head, and connect. None if there can be none.

        The launcher keeps the deadline, and kills this worker when that has passed.
        """
        if self.job_store is None or not self._is_cut_off:
            return None
        while True:
            await_activation()
            launch = Environment.read().launch
            assert launch is not None
            with contextlib.suppress(OSError, dist.DistError):  # That head is lost too.
                self.job_store.current = self._dial_launcher(launch, self._timeout_s)
                self._inbox, self.lost, self._is_cut_off = queue.SimpleQueue(), False, False
                return launch

    def _dial_launcher(self, launch: Launch, timeout_s: float) -> dist.Store:
        head = os.environ["MASTER_ADDR"]
        place = relay.HOST if launch.relayed else head, launch.port
        channel = Channel.dial(place, launch.token, _Incoming, timeout_s=timeout_s)
        store = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout_s)))[0]
        store.set_timeout(self._store_timeout)
        self._use(channel, str(socket.getaddrinfo(head, None)[0][4][0]))
        return dist.PrefixStore(self._prefix, store)

    def _use(self, channel: Channel[_Incoming], store_host: str) -> None:
        self._channel, self._send = channel, channel.send
        self._store_address = store_host, int(os.environ["MASTER_PORT"])
        _channels.add(channel)

    def open(self, hello: m.Hello) -> m.FromCoordinator:
        """Greet the coordinator and return its answer."""
        self.send(hello)
        if self._channel:
            threading.Thread(
                target=self._listen, args=(self._channel,), name="endospore-heartbeat", daemon=True
            ).start()
        return self.next()

    def send(self, message: m.FromWorker) -> None:
        with contextlib.suppress(OSError):  # The listener finds the connection broken too.
            self._send(message)

    def next(self) -> m.FromCoordinator:
        """Wait for a message. The coordinator keeps the deadlines, and its silence ends in a `Dismiss`."""
        while True:
            try:
                return self._inbox.get(timeout=BEAT_INTERVAL_S)
            except queue.Empty:
                if self.lost:
                    return m.Dismiss(self._reason)
                try:
                    if self._channel is None:  # A coordinator in this process has no listening thread.
                        self.send(self._beat())
                except Exception as error:
                    self._lose(report_failure(error))

    def close(self) -> None:
        self._closed = True
        if self._server:
            self._server.close()
        if self._channel:
            with contextlib.suppress(OSError):
                self._channel.socket.shutdown(socket.SHUT_RDWR)

    def _deliver(self, message: _Incoming) -> None:
        if isinstance(message, m.Interrupt | m.Dismiss):
            self._on_interrupt(message if isinstance(message, m.Interrupt) else None)
        if not isinstance(message, m.Heartbeat):
            self._inbox.put(message)

    def _listen(self, channel: Channel[_Incoming]) -> None:
        with channel.socket:
            cause = receive_until_lost(channel, self._deliver, self._beat, silence_s=self._timeout_s)
        if isinstance(cause, TimeoutError) or (self.job_store and not self._closed):
            _hang_up_on(*self._store_address)
        self._lose(cause)

    def _lose(self, cause: Exception) -> None:
        if not isinstance(cause, OSError):
            self._reason = f"{cause}."
        try:
            if not self._closed:
                self._on_interrupt(None)
        finally:
            self._is_cut_off, self.lost = isinstance(cause, OSError), True

    def _find_rank_zero(
        self, environment: Environment, store: dist.Store, key: str
    ) -> tuple[Channel[_Incoming], _Address]:
        """Host the coordinator on rank 0, and connect to it.

        torchrun can keep its store over a restart, so an address there may be a dead attempt's.
        """
        if environment.rank == 0:
            one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(environment.size)
            host, token = (
                _LOOPBACK if one_host else _route_to(os.environ["MASTER_ADDR"]),
                secrets.token_bytes(32),
            )
            self._server = Server(environment.size, token, host=host)
            store.set(
                key,
                msgspec.json.encode(_Address(host, self._server.port, token, secrets.token_hex(8))).decode(),
            )
        deadline = time.monotonic() + self._timeout_s
        while time.monotonic() < deadline:
            if store.check([key]):
                address = msgspec.json.decode(store.get(key), type=_Address)
                with contextlib.suppress(OSError):
                    place = (address.host, address.port)
                    return Channel.dial(place, address.token, _Incoming, timeout_s=_DIAL_TIMEOUT_S), address
            time.sleep(0.02)
        raise RankTimeoutError(f"rank 0 did not open its Job within {self._timeout_s:g} s.", ranks=[0])


def _route_to(host: str) -> str:
    """This host's address on the way to another. A datagram socket finds it without sending anything."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        address: str = probe.getsockname()[0]
    return socket.getfqdn() if address.startswith("127.") else address


def _hang_up_on(host: str, port: int) -> None:
    """End this process's waits for a store whose host has gone silent. torch offers no way to."""
    for entry in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            if not str(entry.readlink()).startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(int(entry.name))) as connection:
                if connection.getpeername()[:2] in ((host, port), (f"::ffff:{host}", port)):
                    connection.shutdown(socket.SHUT_RDWR)


def _close_in_child() -> None:
    """Close the channels in a forked loader, which would keep a dead rank's connection open."""
    for channel in list(_channels):
        channel.socket.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
