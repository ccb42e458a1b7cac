"""Simulated ranks that talk to a real server over loopback, as on nodes of 8. A benchmark uses them too."""

import random
import time
from collections import Counter

from endospore.recovery.config import RecoveryConfig
from endospore.recovery.protocol import messages as m
from endospore.recovery.protocol import node_messages as n
from endospore.recovery.protocol.gathering import Gatherer
from endospore.recovery.protocol.watchdog import BEAT_INTERVAL_S
from endospore.recovery.rpc.channel import Channel

PER_NODE, TOKEN = 8, b"token"


class Metered:
    """A socket that counts what passes through it."""

    def __init__(self, connection, counts):
        self._connection, self._counts = connection, counts
        self.close = connection.close

    def sendall(self, data):
        self._counts.update(messages_in=1, bytes_in=len(data))
        self._connection.sendall(data)

    def recv(self, nbytes):
        self._counts["bytes_out"] += len(data := self._connection.recv(nbytes))
        return data


class Connection:
    """One rank's own, or a node's with the gathering of its relay."""

    def __init__(self, port, ranks, counts):
        self.ranks, self.counts = ranks, counts
        self.gatherer = Gatherer(len(ranks)) if len(ranks) > 1 else None
        incoming = n.ToRelay if self.gatherer else m.FromCoordinator | m.Heartbeat
        self.channel = Channel.dial(("127.0.0.1", port), TOKEN, incoming, timeout_s=120)
        self.channel.socket = Metered(self.channel.socket, counts)
        if self.gatherer:
            self.channel.send(n.Relaying(5.0))

    def prepare(self, make):
        """What goes to the server when each rank sends `make(rank)`."""
        if not self.gatherer:
            return [make(self.ranks[0])]
        now = time.monotonic()
        return [out for rank in self.ranks for out in self.gatherer.add(rank, make(rank), now)]

    def expect(self, kind):
        waiting = len(self.ranks)
        while waiting > 0:
            message, receivers = self.channel.take(), self.ranks
            self.counts["messages_out"] += 1
            if isinstance(message, n.Deliver):
                self.gatherer.alert, receivers = message.alert, message.ranks or receivers
                message = message.message
            if isinstance(message, kind):
                waiting, found = waiting - len(receivers), message
            else:
                assert isinstance(message, m.Heartbeat | n.Admitted), message
        return found


class Crowd:
    """Sharded ranks, so that each has its own fingerprint.

    Attributes:
        counts: Messages and bytes, into the server and out of it.
    """

    def __init__(self, port, size, *, relayed=True):
        self.counts, self.number, self.random = Counter(), 0, random.Random(0)
        each = PER_NODE if relayed else 1
        shares = [range(first, first + each) for first in range(0, size, each)]
        self.connections = [Connection(port, ranks, self.counts) for ranks in shares]
        self.send(lambda rank: m.Hello(rank, 0, 1000 + rank, None, None, RecoveryConfig(), 1))
        self.expect(m.Welcome)
        self.send(lambda rank: m.Halt(1, fresh=True))
        self.expect(m.RankPlan)
        self.send(lambda rank: m.Vote(1, m.Point(0), "ready", fingerprint=rank, host=rank // PER_NODE))
        self.expect(m.Proceed)

    def send(self, make):
        """The nodes gather first and then all send, as they would on machines of their own."""
        self._send([connection.prepare(make) for connection in self.connections])

    def _send(self, batches):
        for connection, batch in zip(self.connections, batches, strict=True):
            for message in batch:
                connection.channel.send(message)

    def expect(self, kind):
        return [connection.expect(kind) for connection in self.connections][-1]

    def beat(self):
        beat = m.Heartbeat(1, m.Point(self.number), collectives=self.random.getrandbits(20))
        self.send(lambda rank: beat)
        self._send([c.gatherer.tick(time.monotonic()) if c.gatherer else [] for c in self.connections])

    def step(self, *, paced=False):
        """A step of one second, with its heartbeats. Unless it is `paced`, that time is not waited for."""
        began, dice = time.monotonic(), self.random.random
        for count in range(1, 1 + round(1 / BEAT_INTERVAL_S)):
            self.beat()
            time.sleep(max(0, began + count * BEAT_INTERVAL_S - time.monotonic()) if paced else 0)

        def vote(rank):
            fingerprint, costs = self.random.getrandbits(32), {"snapshot_s": dice(), "audit_s": dice()}
            point, metrics = m.Point(self.number), {"loss": float(rank)}
            return m.Vote(1, point, "gate", metrics, fingerprint, snapshot=m.Point(0), **costs)

        self.send(vote)
        self.expect(m.Proceed)
        self.number += 1
        self.send(lambda rank: m.Finished(1, self.number, {"loss": float(rank)}, 0.9 + dice() / 10))

    def close(self):
        for connection in self.connections:
            connection.channel.socket.close()
