"""A node's spare processes: for each worker an idle one, and perhaps one that stands by within the script."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Mapping
from functools import partial

from endospore.launcher import output
from endospore.launcher.processes import WorkerProcess
from endospore.recovery.rpc.event_loop import EventLoop

_TAIL_BYTES = 2000


class Spares:
    """Keeps spares by local rank. An idle one has run the script's opening imports, and nothing else."""

    def __init__(self, loop: EventLoop, fork: Callable[[int], WorkerProcess]) -> None:
        self._loop, self._fork = loop, fork
        self._idle: dict[int, WorkerProcess] = {}
        self._standing_by: dict[int, WorkerProcess] = {}
        self._tails: dict[WorkerProcess, bytes] = {}

    def renew(self, local: int, standby: Mapping[str, str] | None) -> None:
        """Make up for used spares. With the variables for a `standby`, one begins to run the script."""
        if standby and local not in self._standing_by:
            spare = self._standing_by[local] = self._remove(self._idle, local) or self._fork(local)
            for descriptor in spare.streams:  # The set-up's output has been shown once.
                self._loop.watch(descriptor, partial(self._drain, spare, descriptor))
            spare.activate(standby)
        if local not in self._idle:
            self._idle[local] = self._fork(local)

    def take(self, local: int) -> WorkerProcess:
        """Remove and return the spare that is furthest on its way to be a worker, or else fork one."""
        return self._remove(self._standing_by, local) or self._remove(self._idle, local) or self._fork(local)

    def discard(self, *, idle_too: bool) -> None:
        for spares in (self._standing_by, *[self._idle] * idle_too):
            while spares:
                self._close(spares.popitem()[1])

    def note_end(self, process: WorkerProcess) -> None:
        """If this was a spare, say what it died of. It is renewed only after the next recovery."""
        for spares in (self._standing_by, self._idle):
            if spares.get(process.local_rank) is process:
                for descriptor in process.streams:
                    os.set_blocking(descriptor, False)
                    self._drain(process, descriptor)
                last = self._tails.get(process, b"").decode(errors="replace").strip().rpartition("\n")[2]
                cause = output.describe_end(process.status or 0)
                if -(process.status or 0) not in (
                    signal.SIGTERM,
                    signal.SIGUSR1,
                ):  # As a scheduler sends to all.
                    output.remark(f"a spare is lost ({cause}), so a recovery may take longer. {last}".strip())
                self._close(spares.pop(process.local_rank))

    def _remove(self, spares: dict[int, WorkerProcess], local: int) -> WorkerProcess | None:
        if spare := spares.pop(local, None):
            self._let_go(spare)
        return spare

    def _drain(self, spare: WorkerProcess, descriptor: int) -> None:
        with contextlib.suppress(BlockingIOError):
            if not (data := os.read(descriptor, 1 << 16)):
                self._loop.ignore(descriptor)
            elif descriptor == spare.streams[1]:
                self._tails[spare] = (self._tails.get(spare, b"") + data)[-_TAIL_BYTES:]

    def _let_go(self, spare: WorkerProcess) -> None:
        self._tails.pop(spare, None)
        for descriptor in spare.streams:
            self._loop.ignore(descriptor)

    def _close(self, spare: WorkerProcess) -> None:
        self._let_go(spare)
        spare.signal(signal.SIGKILL)
        spare.channel.close()
        for descriptor in spare.streams:
            os.close(descriptor)
