"""Every listener outlasts a time in which the process has no descriptor left, and does not spin."""

import contextlib
import errno
import itertools
import resource
import socket
import time
from types import SimpleNamespace

import pytest

from endospore.launcher.acceptor import Acceptor
from endospore.launcher.launch_config import LaunchConfig, Program
from endospore.recovery.hostmem.slot_server import SlotServer
from endospore.recovery.rpc.channel import listen
from endospore.recovery.rpc.control import SOCKET_NAME
from endospore.recovery.rpc.server import Server
from tests.recovery.runs import wait_for

HOST = "127.0.0.1"


def launcher(_):
    node, loop = SimpleNamespace(info=SimpleNamespace(run="run")), SimpleNamespace(soon=lambda *_: None)
    acceptor = Acceptor(LaunchConfig(program=Program("module", "none")), loop, node, listen(HOST, 0), print)
    return acceptor, acceptor.address


def slots(_):
    server = SlotServer("node", HOST, b"token", [], timeout_s=5, on_handover=print)
    return server, (HOST, server.port)


def coordinator(_):
    server = Server(1, b"token", host=HOST)
    return server, (HOST, server.port)


def control(folder):
    server = Server(1, b"token", host=None)
    with server._lock:
        server._enter_folder(str(folder))
    server.flush_log()
    return server, SOCKET_NAME


@contextlib.contextmanager
def no_descriptor_left():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("start", [launcher, slots, coordinator, control])
def test_a_listener_waits_for_a_descriptor_and_then_answers(tmp_path, monkeypatch, start):
    monkeypatch.chdir(tmp_path)
    failures, accept = [], socket.socket.accept

    def noting_failures(listener):
        try:
            return accept(listener)
        except OSError as error:
            failures.extend([time.monotonic()] * (error.errno == errno.EMFILE))
            raise

    monkeypatch.setattr(socket.socket, "accept", noting_failures)
    server, address = start(tmp_path)
    family = socket.AF_UNIX if start is control else socket.AF_INET
    # A thread that already waits in `accept` has a descriptor set aside for the first.
    with contextlib.closing(server), socket.socket(family) as first, socket.socket(family) as second:
        with no_descriptor_left():
            for client in (first, second):
                client.connect(address)
                client.sendall(b'"status"' if start is control else bytes(16))
            wait_for(lambda: len(failures) > 2, timeout_s=10)
        second.settimeout(30)
        assert second.recv(1)
    assert all(later - earlier > 0.01 for earlier, later in itertools.pairwise(failures))
