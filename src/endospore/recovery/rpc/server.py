"""The coordinator's input and output: its sockets, its clock and the run's event log.

It runs on a thread of the launcher, or of rank 0 when there is no launcher.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Final

import msgspec

from endospore.events import Event, kinds
from endospore.events.log import EventWriter
from endospore.events.wording import describe, printable
from endospore.recovery.protocol import messages as m
from endospore.recovery.protocol import node_messages as n
from endospore.recovery.protocol.actions import Action, EndRun, Log, ProcessAction, RestartAll, Send
from endospore.recovery.protocol.coordinator import Coordinator
from endospore.recovery.protocol.joining import Inheritance
from endospore.recovery.protocol.policy import Supervision
from endospore.recovery.rpc.channel import Channel
from endospore.recovery.rpc.control import ControlSocket, Request, Status
from endospore.recovery.rpc.event_loop import EventLoop
from endospore.recovery.rpc.listener import Listener

_TICK_S = 0.1
_ALERT_TICK_S_PER_RANK = 25e-6  # Looking for hangs reads every rank's evidence, and must leave time for more.
_HEARTBEAT_S = 0.5
_PAUSE_S_PER_RANK = 1e-6  # About what it takes to read a rank's share of a relay's message.
_LEAST_PAUSE_S = 1e-4

_ALIKE: Final = n.AlikeVotes, n.AlikeReports
_Incoming = m.FromWorker | n.Relaying | n.Gathered

_log = logging.getLogger("endospore")


def _warn_of(event: Event) -> None:
    """With no launcher to tell of it, a skipped batch or a resumed run would go unnoticed."""
    if not (isinstance(event, kinds.RecoveredEvent) and event.exact is not False) and (
        text := describe(event)
    ):
        _log.warning("endospore: %s", printable(text))


@dataclass(eq=False, slots=True)
class _Peer:
    """A worker, or a relay. `ranks` are those that it speaks for at present."""

    send: Callable[[Any], object]
    ranks: set[int] = field(default_factory=set)
    is_relay: bool = False
    checked: tuple[int, int] | None = None  # The bounds of a run of ranks that was found among them.


def _tell(peers: Iterable[_Peer], message: object) -> None:
    for peer in peers:
        try:
            if peer.ranks:
                peer.send(message)
        except OSError:  # Its death is reported by other means.
            continue


class Server:
    """Feeds the coordinator and carries out what it decides. Any thread may call its methods.

    `on_action` gets what needs a launcher, and `on_event` each event as it is logged.
    """

    def __init__(
        self,
        size: int,
        token: bytes,
        *,
        host: str | None,
        supervision: Supervision | None = None,
        on_action: Callable[[ProcessAction], None] = lambda action: None,
        on_event: Callable[[Event], None] = _warn_of,
    ) -> None:
        self.coordinator = Coordinator(size, supervision, time.monotonic())
        self.folder: str | None = None
        self._supervised = supervision is not None
        self._on_action, self._on_event = on_action, on_event
        self._lock = threading.RLock()
        self._peers: dict[int, _Peer] = {}
        self._incarnations: dict[int, int] = {}
        self._workers: dict[Channel[Any], _Peer] = {}
        self._relays: dict[Channel[Any], _Peer] = {}
        self._events = EventWriter()
        self._backlog: list[Event] | None = []  # Events from before rank 0 named the folder.
        self._control: ControlSocket | None = None
        self._loop = EventLoop(_TICK_S, self._lock)
        self._next_tick = 0.0
        self._workers_told = self._relays_told = time.monotonic()  # When all were last sent something.
        self._keepalive_s = math.inf  # The shortest that a relay has asked for.
        self._excused = False
        self._alert = True  # Every relay knows that heartbeats are wanted.
        self._listener: Listener | None = None
        if host is not None:
            self._listener = Listener(
                self._loop, host, token, _Incoming, on_message=self._hear, on_close=self._forget
            )
        self.port = self._listener.port if self._listener else 0
        threading.Thread(target=self._serve, name="endospore-coordinator", daemon=True).start()

    def attach(self, deliver: Callable[[m.FromCoordinator], object]) -> Callable[[m.FromWorker], None]:
        """Connect a worker in this process with no socket. Returns the function that it sends with."""
        peer = _Peer(deliver)

        def send(message: m.FromWorker) -> None:
            with self._lock:
                self._receive(peer, 0, message)

        return send

    def admit(self, rank: int, incarnation: int) -> None:
        """Accept a rank's `Hello` from this incarnation only: a dead worker's may still be unread."""
        with self._lock:
            self._incarnations[rank] = incarnation

    def died(self, ranks: Sequence[int], cause: str, *, alone: bool = True, silent_s: float = 0.0) -> None:
        with self._lock:
            if self._supervised:  # A launcher's news can overtake the worker's last messages.
                self._loop.handle_readable()
            for rank in ranks:
                self._unbind(rank)
                self._incarnations.pop(rank, None)
            self.coordinator.history.note_fault(time.monotonic(), silent_s)
            self._carry_out(self.coordinator.died(ranks, cause, time.monotonic(), alone=alone))

    def take_over(self, known: Inheritance, survivors: Mapping[int, int]) -> None:
        """Go on from a lost coordinator. `survivors` has the incarnation of each rank that will come back."""
        with self._lock:
            self.coordinator.take_over(known, time.monotonic())
            self._incarnations.update(survivors)
            self._enter_folder(known.folder)

    def regroup(self, without: Sequence[int]) -> None:
        with self._lock:
            self._carry_out(self.coordinator.regroup(without, time.monotonic()))

    def resize(self, size: int) -> None:
        with self._lock:
            self.coordinator.resize(size)

    def left(self, rank: int) -> None:
        with self._lock:
            self._carry_out(self.coordinator.left(rank, time.monotonic()))

    def excuse_ranks(self, *, excused: bool) -> None:
        """Count no time towards a hang while a launcher itself keeps workers waiting."""
        with self._lock:
            if self._excused:
                self.coordinator.overslept(time.monotonic())
            self._excused = excused

    def answer(self, request: Request) -> Status:
        with self._lock:
            coordinator = self.coordinator
            if request != "status":
                self._carry_out(coordinator.command(request, time.monotonic()))
            return {
                "state": coordinator.state,
                "step": coordinator.schedule.committed,
                "saved_step": coordinator.schedule.saved,
                "world_size": coordinator.size,
                "restarts": coordinator.restarts,
                "pids": [coordinator.workers.pids.get(rank) for rank in range(coordinator.size)],
            }

    def log(self, name: str, **fields: Any) -> None:
        """Log an event. `events/kinds.py` must define its name and its fields."""
        with self._lock:
            event = kinds.make_event(name, **fields)
            if self._backlog is not None:
                self._backlog.append(event)
            self._events.append(event)
        self._on_event(event)

    def flush_log(self) -> None:
        """Wait until what has been logged is in the file."""
        with self._lock:  # A decision is sent before it is logged.
            events = self._events
        events.flush()

    def close(self) -> None:
        with self._lock:
            self._loop.finish(0)
            self._leave_folder()
        self._events.close()  # Workers that find us gone may take over the folder.
        with self._lock:
            if self._listener:
                self._listener.close()

    def _serve(self) -> None:
        with contextlib.closing(self._loop), contextlib.closing(self):  # Workers see a failure here at once.
            try:
                self._loop.run(self._end_turn)
            except Exception as error:  # On many nodes, they would wait for another head.
                self._on_action(EndRun(f"the coordinator failed with {error!r:.300}"))
                raise

    def _end_turn(self) -> None:
        now = time.monotonic()
        # After a stall of our own, such as Ctrl-Z, the workers get time to be heard again.
        if self._excused or now > self._next_tick + 10 * _TICK_S:
            self.coordinator.overslept(now)
        if now >= self._next_tick:
            self._tick(now)
        # Waking costs more than reading, and nothing follows from a round until its last message is read.
        pause_s = _PAUSE_S_PER_RANK * self.coordinator.awaited
        self._loop.pause_s = pause_s if pause_s >= _LEAST_PAUSE_S else 0.0
        self._loop.poll_s = self._next_tick - now

    def _tick(self, now: float) -> None:
        """Look for hangs if a step is late, and send the heartbeats that cannot wait for the next tick."""
        coordinator = self.coordinator
        self._carry_out(coordinator.tick(now))
        calm_s, beat = coordinator.alert_from - now, m.Heartbeat(coordinator.generation)
        wait_s = min(calm_s, _HEARTBEAT_S) if calm_s > 0 else _ALERT_TICK_S_PER_RANK * coordinator.size
        self._next_tick = now + max(_TICK_S, wait_s)
        if self._next_tick > self._workers_told + _HEARTBEAT_S:
            self._workers_told = now
            _tell(self._workers.values(), beat)
        if self._next_tick > self._relays_told + self._keepalive_s or (calm_s <= 0 and not self._alert):
            self._tell_relays(beat, now)

    def _send(self, ranks: Sequence[int], message: m.FromCoordinator) -> None:
        now, first = time.monotonic(), self._peers.get(0)
        if len(ranks) == self.coordinator.size:
            if self._relays:
                self._tell_relays(message, now)
            others = [peer for peer in self._workers.values() if peer is not first]
            _tell([*others, first] if first and not first.is_relay else others, message)
            return
        shares, alert = defaultdict[_Peer, list[int]](list), self.coordinator.is_alert(now)
        self._alert &= alert
        for rank in sorted(self._peers.keys() & ranks, reverse=True):
            shares[self._peers[rank]].append(rank)
        for peer, share in shares.items():
            _tell([peer], n.Deliver(message, share, alert) if peer.is_relay else message)

    def _tell_relays(self, message: m.FromCoordinator | m.Heartbeat, now: float) -> None:
        self._relays_told, self._alert = now, self.coordinator.is_alert(now)
        encoded = msgspec.Raw(msgspec.msgpack.encode(n.Deliver(message, None, self._alert)))  # Once for all.
        _tell(self._relays.values(), encoded)

    def _hear(self, channel: Channel[Any], message: _Incoming) -> None:
        peer = self._relays.get(channel) or self._workers.get(channel)
        if peer is None:
            peer = _Peer(channel.send, is_relay=isinstance(message, n.Relaying))
            (self._relays if peer.is_relay else self._workers)[channel] = peer
        if isinstance(message, _ALIKE):
            bounds = message.first, message.end
            if bounds == peer.checked or peer.ranks.issuperset(range(*bounds)):
                peer.checked = bounds
                if actions := self.coordinator.receive_alike(message, time.monotonic()):
                    self._carry_out(actions)
            else:
                for rank in range(*bounds):
                    self._receive(peer, rank, message.of_rank(rank))
        elif isinstance(message, n.Heartbeats):
            for heard in message.heard:
                if heard.rank in peer.ranks:
                    self._carry_out(self.coordinator.receive_heard(heard, time.monotonic()))
        elif isinstance(message, n.Relayed):
            self._receive(peer, message.rank, message.message)
        elif isinstance(message, n.Relaying):
            self._keepalive_s = min(self._keepalive_s, message.keepalive_s)
        else:
            self._receive(peer, next(iter(peer.ranks), -1), message)

    def _forget(self, channel: Channel[Any]) -> None:
        peer = self._relays.pop(channel, None) or self._workers.pop(channel, None)
        for rank in sorted(peer.ranks if peer else ()):
            self._unbind(rank)
            if not self._supervised and rank in self.coordinator.workers.pids:  # A launcher knows better.
                self.died([rank], "its connection closed")

    def _unbind(self, rank: int) -> None:
        if peer := self._peers.pop(rank, None):
            peer.ranks.discard(rank)
            peer.checked = None

    def _receive(self, peer: _Peer, rank: int, message: m.FromWorker) -> None:
        if isinstance(message, m.Hello):
            if not self._is_current(message):
                return
            self._unbind(rank := message.rank)
            self._peers[rank] = peer
            peer.ranks.add(rank)
            if peer.is_relay:
                with contextlib.suppress(OSError):
                    peer.send(n.Admitted(rank, message.incarnation))
        if rank in peer.ranks:
            if isinstance(message, m.Opened):
                self._enter_folder(message.folder)
            self._carry_out(self.coordinator.receive(rank, message, time.monotonic()))

    def _is_current(self, hello: m.Hello) -> bool:
        if self._supervised:
            return self._incarnations.get(hello.rank) == hello.incarnation
        return 0 <= hello.rank < self.coordinator.size

    def _carry_out(self, actions: list[Action]) -> None:
        for action in actions:  # Every rank waits for its message, and nobody for the rest.
            if isinstance(action, Send):
                self._send(action.ranks, action.message)
        for action in actions:
            if isinstance(action, Log):
                self.log(action.event, **action.fields)
            elif not isinstance(action, Send):
                if isinstance(action, RestartAll):
                    for rank in list(self._peers):
                        self._unbind(rank)
                    self._incarnations.clear()
                self._on_action(action)

    def _enter_folder(self, folder: str | None) -> None:
        """Start the event log and the control socket in a folder that rank 0 or the head has locked."""
        if folder == self.folder and self._backlog is None:
            return
        self._leave_folder()
        self.folder, backlog, self._backlog = folder, self._backlog or [], None
        if folder is None or not Path(folder).is_absolute():  # An object store has no place for either.
            return
        self._events.use_folder(Path(folder))
        for event in backlog:
            self._events.append(event)
        try:
            control = self._control = ControlSocket(Path(folder))
            self._loop.accept(control.socket, partial(control.serve, self.answer))
        except OSError as error:
            _log.warning("endospore: `endospore status` cannot reach the run in %s: %s", folder, error)

    def _leave_folder(self) -> None:
        if self._control:
            self._loop.ignore(self._control.socket)
            self._control.close()
        self._control = None
        self._events.use_folder(None)
