"""Appending to a file on several threads, for a producer that has only one."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from endospore.storage.location import Buffer
from endospore.tensors.threads import write_threads

_CHUNK_BYTES = 4 << 20


class WriteBehind:
    """Gathers appended bytes into chunks for `write_at`. A chunk's error is raised by a later call."""

    def __init__(self, write_at: Callable[[int, Sequence[Buffer]], None], offset: int) -> None:
        self._write_at, self._offset, self._count = write_at, offset, write_threads()
        self._pool = ThreadPoolExecutor(self._count, "endospore-io")
        self._pending: deque[Future[None]] = deque()
        self._gathered: list[Buffer] = []
        self._nbytes = 0

    def append(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            self._gathered.append(memoryview(buffer.tobytes()))
            self._nbytes += buffer.nbytes
            if self._nbytes >= _CHUNK_BYTES:
                self._send(most_pending=self._count)

    def finish(self) -> None:
        self._send(most_pending=0)

    def close(self) -> None:
        """Return once no thread writes."""
        self._pool.shutdown(cancel_futures=True)

    def _send(self, *, most_pending: int) -> None:
        try:
            self._pending.append(self._pool.submit(self._write_at, self._offset, self._gathered))
        except RuntimeError:  # The interpreter is shutting down, and waits for this save.
            self._write_at(self._offset, self._gathered)
        self._offset, self._gathered, self._nbytes = self._offset + self._nbytes, [], 0
        while len(self._pending) > most_pending:
            self._pending.popleft().result()
