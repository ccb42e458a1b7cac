"""The process that all workers are forked from, having imported torch once and started no thread.

It also cleans up. When its socket to the launcher closes, however the launcher ended, it
kills every descendant and removes the scratch folder. If the launcher has left an order
for a last breath, as one that is killed does, it then writes that.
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

from endospore.errors import EndosporeError
from endospore.launcher import linux
from endospore.launcher.fork_protocol import MAX_PACKET_BYTES, ChildStatus, ForkRequest, LastBreathOrder
from endospore.launcher.output import remark
from endospore.launcher.preloading import import_and_freeze, prepare_decoders

_KILL_TIMEOUT_S = 30.0
_LONGEST_TIMER_S = 1e8  # The kernel takes no infinite one.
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
    "endospore.launcher.last_breath",
    "endospore.launcher.worker_main",
)


def main() -> None:
    launcher, order_file, scratch = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), sys.argv[3]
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
            _clean_up(order_file, scratch)
    if forked is None:
        os._exit(0)

    from endospore.launcher import worker_main

    launcher.close()
    os.close(order_file)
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


def _clean_up(order_file: int, scratch: str) -> None:
    from endospore.launcher.last_breath import write_for_lost_launcher
    from endospore.recovery.hostmem.slots import MemorySlots

    def await_workers() -> None:
        deadline = time.monotonic() + _KILL_TIMEOUT_S
        while _kill_children() and time.monotonic() < deadline:
            time.sleep(0.005)
        shutil.rmtree(scratch, ignore_errors=True)

    _kill_children()
    posted, outcome = MemorySlots(order_file).get(0), ""
    if posted and (order := msgspec.msgpack.decode(posted, type=LastBreathOrder | None)):
        # This ends the process, and so frees its locks, even within a write to storage that hangs.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, min(order.timeout_s, _LONGEST_TIMER_S))
        try:
            if step := write_for_lost_launcher(order, await_workers):
                outcome = f"Step {step} is saved; start the run again to resume."
        except EndosporeError as error:
            outcome = f"No last-breath checkpoint: {error}"
    await_workers()
    if outcome:
        remark(f"the launcher has died. {outcome}")


def _kill_children() -> bool:
    """Returns whether there were any. Their own children become ours as they die."""
    for pid in (children := linux.children(os.getpid())):
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, os.WNOHANG)
    return bool(children)


if __name__ == "__main__":
    main()
