"""The socket at which other launchers reach this one."""

from __future__ import annotations

import contextlib
import socket
import threading
import weakref
from collections.abc import Callable
from functools import partial

from endospore.launcher import launcher_messages as m
from endospore.launcher.head import Head
from endospore.launcher.launch_config import LaunchConfig
from endospore.launcher.node import Node
from endospore.launcher.node_channel import NodeChannel
from endospore.launcher.output import remark
from endospore.launcher.secret import HOW_TO_SHARE
from endospore.recovery.protocol.messages import Heartbeat
from endospore.recovery.rpc.channel import Channel, accept_until_closed
from endospore.recovery.rpc.event_loop import EventLoop


class Acceptor:
    """Passes nodes' reports to `head`. While there is none, it tells them what it knows of the run.

    `on_summons` gets the `RunInfo` of a launcher that calls, and the address at which that reached this one.
    """

    def __init__(
        self,
        config: LaunchConfig,
        loop: EventLoop,
        node: Node,
        listener: socket.socket,
        on_summons: Callable[[m.RunInfo, str], object],
    ) -> None:
        self.head: Head | None = None
        self.address: tuple[str, int] = listener.getsockname()[:2]
        self._config, self._loop, self._node = config, loop, node
        self._listener, self._on_summons = listener, on_summons
        self._nodes: dict[NodeChannel, str] = {}
        self._authenticated: weakref.WeakSet[NodeChannel] = weakref.WeakSet()
        self._has_warned = False
        accept = partial(accept_until_closed, listener, self._admit)
        threading.Thread(target=accept, name="endospore-accept", daemon=True).start()

    def send_away(self) -> None:
        """This launcher no longer leads. Its nodes go to look for the one that does."""
        self.head = None
        while self._nodes:
            self._refer(self._nodes.popitem()[0])

    def close(self) -> None:
        with contextlib.suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
        for step in (NodeChannel.hang_up, NodeChannel.await_close):
            for channel in self._nodes:
                step(channel)

    def _admit(self, connection: socket.socket) -> None:
        NodeChannel(
            Channel(connection, self._config.token, m.Report | Heartbeat, serving=True),
            self._config.rendezvous.silence_s,
            opening=m.HeadHello(self._node.info.run),
            on_message=partial(self._loop.soon, self._hear, connection.getsockname()[0]),
            on_lost=partial(self._loop.soon, self._lose),
        )

    def _hear(self, own_address: str, channel: NodeChannel, report: m.Report) -> None:
        is_first = channel not in self._authenticated
        self._authenticated.add(channel)
        if self.head and channel in self._nodes:
            self.head.hear(self._nodes[channel], report)
        elif isinstance(report, m.RunInfo):
            self._on_summons(report, own_address)
        elif isinstance(report, m.Join) and is_first:
            for earlier in [other for other, node in self._nodes.items() if node == report.node]:
                self._lose(earlier, "it has connected anew")
            if self.head is None:
                self._refer(channel)
            elif self.head.admit(report, channel.send):
                self._nodes[channel] = report.node

    def _refer(self, channel: NodeChannel) -> None:
        channel.send(self._node.info)
        channel.hang_up()

    def _lose(self, channel: NodeChannel, cause: str, silent_s: float = 0.0) -> None:
        if self.head and channel in self._nodes:
            self.head.lose(self._nodes.pop(channel), cause, silent_s)
        elif channel not in self._authenticated and not self._has_warned and not self._node.info.folder:
            self._has_warned = True
            remark(f"something connected without this run's secret and --rdzv-id. {HOW_TO_SHARE}")
