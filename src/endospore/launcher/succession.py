"""Keeps a command that is run again from starting while the last breath of its killed launcher is written.

A script may look for its newest checkpoint before it opens a job, as those of stock trainers do. Until then
no folder is known, so the writer listens at a name made from the command. That goes with the process.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
import struct
from collections.abc import Iterator

from endospore.launcher.launch_config import Program
from endospore.launcher.output import remark

_PEER = struct.Struct("3i")


@contextlib.contextmanager
def holding_back(program: Program) -> Iterator[None]:
    """Have `await_writer` wait, for this program in this folder."""
    with socket.socket(socket.AF_UNIX) as listener:
        with contextlib.suppress(OSError):  # The lock in the run's folder still keeps a job waiting.
            listener.bind(_name(program))
            listener.listen()
        yield


def await_writer(program: Program, timeout_s: float) -> None:
    with contextlib.suppress(OSError, OverflowError), socket.socket(socket.AF_UNIX) as writer:
        writer.settimeout(timeout_s)
        writer.connect(_name(program))
        if (
            _PEER.unpack(writer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))[1]
            == os.geteuid()
        ):
            remark("waiting for the last-breath checkpoint of this command's last run")
            writer.recv(1)


def _name(program: Program) -> str:
    command = ascii((os.geteuid(), os.path.realpath("."), program.target, program.arguments))
    return f"\0endospore-last-breath-{hashlib.sha256(command.encode()).hexdigest()[:32]}"
