"""What a launcher, its fork server and the workers say to each other on one host."""

from __future__ import annotations

import signal

import msgspec

from endospore.launcher.launch_config import Program

MAX_PACKET_BYTES = 1 << 20

DUMP_MAIN_SIGNAL, DUMP_ALL_SIGNAL = signal.SIGRTMIN + 4, signal.SIGRTMIN + 5
"""Make a worker print stacks. Reading those of threads that are running can crash it, so that comes last."""


class ForkRequest(msgspec.Struct):
    """Asks for a worker. It comes with the descriptors of the worker's channel, stdout and stderr."""

    number: int
    program: Program
    environment: dict[str, str]


class LastBreathOrder(msgspec.Struct):
    """What the fork server is to save if its launcher dies, within `timeout_s`. See also `LaunchConfig`.

    It is posted in shared memory, since a packet that is unread when its sender dies can be lost.
    """

    program: Program
    folder: str
    slot_files: list[int]
    timeout_s: float
    exporter: str | None


class ChildStatus(msgspec.Struct):
    """The worker of request `number` was forked, or has ended with `status` (negative for a signal)."""

    number: int
    pid: int
    status: int | None = None
