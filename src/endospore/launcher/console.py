"""The launcher's standard output and errors. Writing to them never blocks, whatever their reader does."""

from __future__ import annotations

import contextlib
import io
import math
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from endospore.launcher.launch_config import STDERR, STDOUT

BUFFER_BYTES = 4 << 20
STALL_TIMEOUT_S = 300.0
_HURRIED_STALL_S = 1.0
_WRITE_BYTES = 1 << 14  # Small, so that a slow reader is seen to make progress.


class Outlet:
    """Queues lines for a descriptor, and writes them on a thread that calls `on_room` as it catches up.

    Callers should hold their lines back while it `is_full`. Lines far past that are dropped, and counted.
    """

    def __init__(self, descriptor: int, on_room: Callable[[], object]) -> None:
        self._descriptor, self._on_room = descriptor, on_room
        self._changed = threading.Condition()
        self._queue: deque[bytes] = deque()
        self._queued_bytes = self._dropped_lines = 0
        self._progress = time.monotonic()
        threading.Thread(target=self._serve, name="endospore-output", daemon=True).start()

    @property
    def stalled_s(self) -> float:
        """How long the reader has taken nothing of what is queued."""
        return time.monotonic() - self._progress if self._queued_bytes else 0.0

    @property
    def is_full(self) -> bool:
        """Whether writers should wait. They never do for a reader that has stalled for `STALL_TIMEOUT_S`."""
        return self._queued_bytes > BUFFER_BYTES and self.stalled_s < STALL_TIMEOUT_S

    def write(self, lines: bytes, *, urgent: bool = False) -> None:
        with self._changed:
            if self._queued_bytes > (3 if urgent else 2) * BUFFER_BYTES:
                self._dropped_lines += lines.count(b"\n")
                return
            if not self._queued_bytes:
                self._progress = time.monotonic()
            if dropped := self._dropped_lines:
                lines = b"[endospore] %d lines were dropped, as nothing read them\n%b" % (dropped, lines)
            self._dropped_lines = 0
            self._queue.append(lines)
            self._queued_bytes += len(lines)
            self._changed.notify_all()

    def wait_written(self, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._queued_bytes, timeout_s)

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                rest = memoryview(self._queue.popleft())
            while rest:
                count = self._write_some(rest[:_WRITE_BYTES])
                rest = rest[count:]
                with self._changed:
                    before = self._queued_bytes
                    self._queued_bytes, self._progress = before - count, time.monotonic()
                    if before > BUFFER_BYTES >= self._queued_bytes:
                        self._on_room()
                    self._changed.notify_all()

    def _write_some(self, data: memoryview) -> int:
        try:
            return os.write(self._descriptor, data)
        except BlockingIOError:  # Another process has made the descriptor non-blocking.
            select.select([], [self._descriptor], [], 1.0)
            return 0
        except OSError:  # A closed pager is no reason to end a run.
            return len(data)


class Console:
    """Two outlets, which are one where both streams go to one place, so that their lines keep their order."""

    def __init__(self, grace_s: float, on_room: Callable[[], object]) -> None:
        self.errors = Outlet(STDERR, on_room)
        self.output = self.errors if os.path.sameopenfile(STDOUT, STDERR) else Outlet(STDOUT, on_room)
        self._grace_s, self._deadline = grace_s, math.inf

    @property
    def is_hurried(self) -> bool:
        return self._deadline < math.inf

    def hurry(self) -> None:
        """The run is to stop, so wait for no stalled reader. A signal handler may call this."""
        self._deadline = min(self._deadline, time.monotonic() + self._grace_s)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Stand in for `sys.stdout` and `sys.stderr`. On leaving, wait for the reader to take the rest."""
        try:
            with (
                _as_text(self.output) as output,
                _as_text(self.errors) as errors,
                contextlib.redirect_stdout(output),
                contextlib.redirect_stderr(errors),
            ):
                yield
        finally:
            for outlet in (self.errors, self.output):
                while not outlet.wait_written(0.1) and self._is_worth_waiting_for(outlet):
                    pass

    def _is_worth_waiting_for(self, outlet: Outlet) -> bool:
        patience_s = _HURRIED_STALL_S if self.is_hurried else STALL_TIMEOUT_S
        return outlet.stalled_s < patience_s and time.monotonic() < self._deadline


class _OutletFile(io.RawIOBase):
    name = "<console>"

    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._outlet.write(bytes(data), urgent=True)
        return len(data)


@contextlib.contextmanager
def _as_text(outlet: Outlet) -> Iterator[io.TextIOWrapper[Any]]:
    """Wrap an outlet as a text stream. That is left open, since a logging handler may have kept it."""
    text = io.TextIOWrapper(_OutletFile(outlet), errors="backslashreplace", line_buffering=True)
    try:
        yield text
    finally:
        text.flush()
