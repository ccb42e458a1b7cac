"""The launcher's handles on the fork server and its workers."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from endospore.errors import RecoveryError
from endospore.launcher import linux
from endospore.launcher.fork_protocol import (
    DUMP_ALL_SIGNAL,
    DUMP_MAIN_SIGNAL,
    MAX_PACKET_BYTES,
    ChildStatus,
    ForkRequest,
    LastBreathOrder,
)
from endospore.launcher.launch_config import Program
from endospore.launcher.launcher_messages import Outcome
from endospore.recovery.hostmem.slots import MemorySlots, new_memory

_EXIT_TIMEOUT_S = 35.0


@dataclass(eq=False)
class WorkerProcess:
    """A worker or a spare. `pid` and `status` are None until the fork server has reported them."""

    local_rank: int
    channel: socket.socket
    streams: tuple[int, int]
    pid: int | None = None
    status: int | None = None
    outcome: Outcome | None = None
    evicted: bool = False
    undelivered: list[int] = field(default_factory=list)  # Signals from before its pid was known.

    def activate(self, environment: Mapping[str, str]) -> None:
        with contextlib.suppress(OSError):  # Its death will be reported.
            self.channel.send(msgspec.msgpack.encode(environment))

    def read_outcome(self) -> bool:
        """Update `outcome` without blocking. Returns whether the worker may still send another."""
        try:
            while packet := self.channel.recv(MAX_PACKET_BYTES, socket.MSG_DONTWAIT):
                self.outcome = msgspec.msgpack.decode(packet, type=Outcome)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def signal(self, number: int) -> None:
        if self.pid is None:
            self.undelivered.append(number)
        elif self.status is None:
            send = linux.signal_main_thread if number in (DUMP_MAIN_SIGNAL, DUMP_ALL_SIGNAL) else os.kill
            with contextlib.suppress(ProcessLookupError):
                send(self.pid, number)


class ForkServer:
    """Starts the fork server, whose workers inherit `inherited`. Call `hear` when `socket` is readable."""

    def __init__(self, environment: Mapping[str, str], scratch: str, inherited: Sequence[int]) -> None:
        self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._order_file, self._order_s = new_memory(), 0.0
        with theirs:
            command = [sys.executable, "-P", "-u", "-m", "endospore.launcher.fork_server"]
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(self._order_file), scratch],
                env=environment,
                pass_fds=(theirs.fileno(), self._order_file, *inherited),
                start_new_session=True,  # A kill of the launcher's whole group must leave it to clean up.
            )
        self._numbers = itertools.count()
        self._workers: dict[int, WorkerProcess] = {}

    def fork(self, local_rank: int, program: Program, environment: dict[str, str]) -> WorkerProcess:
        """Ask for a worker, which warms up and then waits to be activated."""
        channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        (output, their_output), (errors, their_errors) = os.pipe(), os.pipe()
        number = next(self._numbers)
        worker = self._workers[number] = WorkerProcess(local_rank, channel, (output, errors))
        packet = msgspec.msgpack.encode(ForkRequest(number, program, environment))
        with theirs, contextlib.suppress(ConnectionError):  # `hear` will find the server gone.
            socket.send_fds(self.socket, [packet], [theirs.fileno(), their_output, their_errors])
        os.close(their_output)
        os.close(their_errors)
        return worker

    def hear(self) -> WorkerProcess:
        """Read one `ChildStatus`, and return its worker. Raises `RecoveryError` if the server has died."""
        packet = b""
        with contextlib.suppress(ConnectionError):
            packet = self.socket.recv(MAX_PACKET_BYTES)
        if not packet:
            for worker in self._workers.values():
                if worker.pid:
                    linux.signal_group(worker.pid, signal.SIGKILL)
            raise RecoveryError("the process that starts workers has died, and they with it.")
        child = msgspec.msgpack.decode(packet, type=ChildStatus)
        worker = self._workers[child.number] if child.status is None else self._workers.pop(child.number)
        worker.pid, worker.status = child.pid, child.status
        while worker.undelivered:
            worker.signal(worker.undelivered.pop(0))
        return worker

    def post(self, order: LastBreathOrder | None) -> None:
        """Say what the fork server is to save once this process has gone, or has called `close`."""
        MemorySlots(self._order_file).put(0, msgspec.msgpack.encode(order))
        self._order_s = order.timeout_s if order else 0.0

    def close(self) -> None:
        """Have every remaining process killed, and wait for that."""
        self.socket.close()
        os.close(self._order_file)
        try:
            self._process.wait(_EXIT_TIMEOUT_S + self._order_s)
        except subprocess.TimeoutExpired:
            self._process.kill()
