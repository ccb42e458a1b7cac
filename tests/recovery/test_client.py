"""A worker's connection to the coordinator, when one of its background threads fails."""

import contextlib
import os
import queue
import select

import pytest
import torch.distributed as dist

from endospore import RecoveryConfig
from endospore.events import kinds
from endospore.recovery.protocol import messages as m
from endospore.recovery.protocol.policy import Supervision
from endospore.recovery.rpc.client import CoordinatorClient
from endospore.recovery.rpc.environment import Environment, Launch
from endospore.recovery.rpc.server import Server
from tests.recovery.runs import wait_for


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(dist, "rendezvous", lambda *_, **__: iter([(dist.HashStore(), 0, 1)]))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    with contextlib.closing(Server(1, b"token", host="127.0.0.1")) as server:
        monkeypatch.setenv("MASTER_PORT", str(server.port))
        yield server


@contextlib.contextmanager
def joined(server, *, beat=lambda: m.Heartbeat(1), on_interrupt=lambda _: None):
    launch = server and Launch(server.port, b"token", 0, [], None, None, 15.0)
    client = CoordinatorClient(
        Environment(0, 1, 0, launch), 0, timeout_s=60, beat=beat, on_interrupt=on_interrupt
    )
    with contextlib.closing(client):
        assert isinstance(client.open(m.Hello(0, 0, os.getpid(), None, None, RecoveryConfig())), m.Welcome)
        yield client


@pytest.mark.parametrize(
    ("remote", "kind"), [(True, ValueError), (True, TimeoutError), (True, SystemExit), (False, ValueError)]
)
def test_a_failing_heartbeat_is_logged_and_ends_the_workers_waits(server, caplog, remote, kind):
    armed, interrupts = [], queue.SimpleQueue()

    def faulty_beat():
        if armed:
            raise kind("planned")
        return m.Heartbeat(1)

    with joined(server if remote else None, beat=faulty_beat, on_interrupt=interrupts.put) as client:
        armed.append(True)
        assert client.next() == m.Dismiss(f"the heartbeat failed with {kind.__name__}('planned').")
        assert client.lost and interrupts.get(timeout=30) is None
    assert "Traceback" in caplog.text and "in faulty_beat" in caplog.text


def test_a_failure_in_handling_a_message_loses_the_client_too(server, caplog):
    def faulty_handler(interrupt):
        if interrupt:
            raise OSError("planned")

    with joined(server, on_interrupt=faulty_handler) as client:
        server._send([0], m.Interrupt(1))
        assert "OSError('planned')" in client.next().reason
    assert client.lost and "in faulty_handler" in caplog.text


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_failure_of_the_coordinators_thread_ends_the_workers_waits(server, caplog):
    with joined(server) as client:
        server.coordinator.tick = None
        assert "the coordinator" in client.next().reason
    assert client.lost and "heartbeat" not in caplog.text


def test_what_a_worker_sent_before_its_death_counts_although_the_launcher_tells_first(server):
    events = []
    supervised = Server(
        1, b"token", host="127.0.0.1", supervision=Supervision(max_restarts=1), on_event=events.append
    )
    supervised.admit(0, 0)
    with contextlib.closing(supervised), joined(supervised) as client, supervised._lock:
        client.send(m.SaveDone(m.Point(3), 0.0))
        wait_for(lambda: select.select(supervised._listener.sockets, [], [], 0)[0])
        supervised.died([0], "killed")
        assert [type(event) for event in events[:2]] == [kinds.SavedEvent, kinds.FaultEvent]
