"""Threads that wait for operations which offer no future."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

_Calls = queue.SimpleQueue[Callable[[], object] | None]


class Waiters:
    """Runs each call at once, on a thread that is kept for later calls.

    The threads are daemons and their number has no limit, since a wait that was cut may never end.
    """

    def __init__(self) -> None:
        self._idle: list[tuple[threading.Thread, _Calls]] = []
        self._is_closed = False
        self._lock = threading.Lock()

    def run(self, call: Callable[[], object]) -> threading.Thread:
        with self._lock:
            idle = self._idle.pop() if self._idle else None
        if idle:
            thread, calls = idle
        else:
            calls = queue.SimpleQueue()
            thread = threading.Thread(target=self._serve, args=(calls,), name="endospore-wait", daemon=True)
            thread.start()
        calls.put(call)
        return thread

    def close(self) -> None:
        """End the idle threads now, and the others when their calls return."""
        with self._lock:
            idle, self._idle, self._is_closed = self._idle, [], True
        for _, calls in idle:
            calls.put(None)

    def _serve(self, calls: _Calls) -> None:
        while call := calls.get():
            call()
            del call  # It holds the operation's tensors.
            with self._lock:
                if self._is_closed:
                    return
                self._idle.append((threading.current_thread(), calls))
