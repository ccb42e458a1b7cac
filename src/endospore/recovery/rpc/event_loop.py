"""The event loop of launchers and of the coordinator's server."""

from __future__ import annotations

import contextlib
import queue
import selectors
import socket
import time
from collections.abc import Callable
from functools import partial

from endospore.recovery.rpc.channel import ACCEPT_RETRY_S

Task = Callable[[], object]


class EventLoop:
    """Runs handlers, timers and tasks one at a time, on the thread that calls `run`.

    It holds `lock` while they run. Another thread may call `soon`, and any method if it holds that lock.
    """

    def __init__(self, poll_s: float, lock: contextlib.AbstractContextManager[object] | None = None) -> None:
        self._poll_s, self._lock = poll_s, lock or contextlib.nullcontext()
        self._selector = selectors.DefaultSelector()
        self._keys: dict[int, selectors.SelectorKey] = {}  # The selector's own map is slow.
        self._tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self._timers: list[tuple[float, Task]] = []
        self._woken, self._wake = socket.socketpair()
        self._status: int | None = None
        self._is_read_aside = False  # By `handle_readable`, so what was readable may be no longer.
        self.watch(self._woken, partial(self._woken.recv, 4096))

    def watch(self, source: int | socket.socket, on_readable: Task) -> None:
        key = self._selector.register(source, selectors.EVENT_READ, on_readable)
        self._keys[key.fd] = key

    def accept(self, listener: socket.socket, on_connection: Callable[[socket.socket], object]) -> None:
        """Watch a listener until it is closed, and pass on each connection. An `OSError` ends only that."""

        def on_readable() -> None:
            try:
                connection = listener.accept()[0]
            except OSError:
                self.ignore(listener)
                self.after(ACCEPT_RETRY_S, partial(self.accept, listener, on_connection))
            else:
                with contextlib.suppress(OSError):
                    on_connection(connection)

        if listener.fileno() >= 0:
            self.watch(listener, on_readable)

    def ignore(self, source: int | socket.socket) -> None:
        with contextlib.suppress(KeyError, ValueError):
            del self._keys[self._selector.unregister(source).fd]

    def soon(self, task: Callable[..., object], *arguments: object) -> None:
        """Run a task in the loop. Any thread, and a signal handler, may call this."""
        self._tasks.put(partial(task, *arguments))
        with contextlib.suppress(OSError):
            self._wake.send(b"!", socket.MSG_DONTWAIT)

    def after(self, delay_s: float, task: Task) -> None:
        self._timers.append((time.monotonic() + delay_s, task))

    def finish(self, status: int) -> None:
        if self._status is None:
            self._status = status

    def handle_readable(self) -> None:
        """Run the handler of each source that has input now. Not to be called from a handler."""
        self._is_read_aside = True
        if self._status is None:
            self._handle(self._selector.select(0))

    def _handle(self, ready: list[tuple[selectors.SelectorKey, int]]) -> None:
        for key, _ in ready if self._status is None else ():
            if self._keys.get(key.fd) is key:
                key.data()

    def run(self, each_turn: Task) -> int:
        """Call `each_turn` at least every `poll_s` until `finish` is called. Returns the status it got."""
        while self._status is None:
            ready = self._selector.select(self._poll_s)
            with self._lock:
                if self._is_read_aside:
                    ready, self._is_read_aside = self._selector.select(0), False
                self._handle(ready)
                now = time.monotonic()
                for timer in [timer for timer in self._timers if timer[0] <= now]:
                    self._timers.remove(timer)
                    self._tasks.put(timer[1])
                while self._status is None and not self._tasks.empty():
                    self._tasks.get()()
                if self._status is None:
                    each_turn()
        return self._status

    def close(self) -> None:
        for resource in (self._selector, self._woken, self._wake):
            resource.close()
