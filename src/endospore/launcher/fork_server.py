"""The process that all workers are forked from, having imported torch once and started no thread.

It also cleans up. When its socket to the launcher closes, however the launcher ended, it
kills every descendant and removes the scratch folder.
"""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import socket
import sys
import time

import msgspec

from endospore.launcher import linux
from endospore.launcher.fork_protocol import MAX_PACKET_BYTES, ChildStatus, ForkRequest
from endospore.launcher.preloading import import_and_freeze, prepare_decoders

_KILL_TIMEOUT_S = 30.0
# Making an optimizer imports dynamo, which takes longer than a whole recovery may.
_PRELOADED = (
    "encodings.idna",
    "pdb",
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "endospore.recovery.job",
    "endospore.launcher.worker_main",
)


def main() -> None:
    launcher, scratch = socket.socket(fileno=int(sys.argv[1])), sys.argv[2]
    linux.adopt_orphans()
    # A scheduler signals every process. The launcher acts on it.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    import_and_freeze(*_PRELOADED)
    prepare_decoders()
    forked, server_pid = None, os.getpid()
    try:
        with contextlib.suppress(ConnectionError):
            forked = _serve(launcher)
    finally:
        signal.set_wakeup_fd(-1)
        if os.getpid() == server_pid:
            _kill_descendants()
            shutil.rmtree(scratch, ignore_errors=True)
    if forked is None:
        os._exit(0)

    from endospore.launcher import worker_main

    launcher.close()
    worker_main.run(*forked, parent=server_pid)


def _serve(launcher: socket.socket) -> tuple[ForkRequest, list[int]] | None:
    """Returns None in the fork server when the launcher is gone, and the request in each worker."""
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    numbers: dict[int, int] = {}
    poller = select.poll()
    poller.register(launcher, select.POLLIN)
    poller.register(woken, select.POLLIN)
    with woken, wake:
        while True:
            ready = dict(poller.poll())
            if woken.fileno() in ready:
                woken.recv(4096)
                _reap(launcher, numbers)
            if launcher.fileno() in ready:
                packet, descriptors, _, _ = socket.recv_fds(launcher, MAX_PACKET_BYTES, 3)
                if not packet:
                    return None
                request = msgspec.msgpack.decode(packet, type=ForkRequest)
                if (pid := os.fork()) == 0:
                    return request, descriptors
                with contextlib.suppress(OSError):
                    os.setpgid(pid, pid)
                numbers[pid] = request.number
                for descriptor in descriptors:
                    os.close(descriptor)
                launcher.send(msgspec.msgpack.encode(ChildStatus(request.number, pid)))


def _reap(launcher: socket.socket, numbers: dict[int, int]) -> None:
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            pid = ended.si_pid
            if pid in numbers:  # Kill its loader's processes while the id is still its own.
                linux.signal_group(pid, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            if pid in numbers:
                launcher.send(msgspec.msgpack.encode(ChildStatus(numbers.pop(pid), pid, status)))


def _kill_descendants() -> None:
    deadline = time.monotonic() + _KILL_TIMEOUT_S
    while (children := linux.children()) and time.monotonic() < deadline:
        for pid in children:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.005)


if __name__ == "__main__":
    main()
