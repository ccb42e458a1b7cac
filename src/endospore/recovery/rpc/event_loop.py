"""The event loop of launchers and of the coordinator's server."""

from __future__ import annotations

import contextlib
import queue
import select
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from endospore.recovery.rpc.channel import ACCEPT_RETRY_S

Task = Callable[[], object]
_HAS_EPOLL = hasattr(select, "epoll")


class EventLoop:
    """Runs handlers, timers and tasks one at a time, on the thread that calls `run`.

    It holds `lock` while they run. Another thread may call `soon`, and any method if it holds that lock.

    Attributes:
        poll_s: The longest wait for input.
        pause_s: How long input is left to gather before each turn.
    """

    def __init__(self, poll_s: float, lock: contextlib.AbstractContextManager[object] | None = None) -> None:
        self.poll_s, self.pause_s, self._lock = poll_s, 0.0, lock or contextlib.nullcontext()
        # `selectors` would run Python for each source that is ready.
        self._poller: Any = select.epoll() if _HAS_EPOLL else select.poll()
        self._descriptors: dict[int | socket.socket, int] = {}  # A closed socket no longer knows its own.
        self._handlers: dict[int, Task] = {}
        self._unpolled: set[int] = set()  # Watched since the last poll, which may have meant another.
        self._tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self._timers: list[tuple[float, Task]] = []
        self._woken, self._wake = socket.socketpair()
        self._status: int | None = None
        self._is_read_aside = False  # By `handle_readable`, so what was readable may be no longer.
        self.watch(self._woken, partial(self._woken.recv, 4096))

    def watch(self, source: int | socket.socket, on_readable: Task) -> None:
        descriptor = source if isinstance(source, int) else source.fileno()
        self._poller.register(descriptor, select.POLLIN)
        self._descriptors[source], self._handlers[descriptor] = descriptor, on_readable
        self._unpolled.add(descriptor)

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
        with contextlib.suppress(KeyError, ValueError, OSError):
            del self._handlers[descriptor := self._descriptors.pop(source)]
            self._poller.unregister(descriptor)

    def soon(self, task: Callable[..., object], *arguments: object) -> None:
        """Run a task in the loop. Any thread, and a signal handler, may call this."""
        self._tasks.put(partial(task, *arguments))
        self._wake_up()

    def _wake_up(self) -> None:
        with contextlib.suppress(OSError):
            self._wake.send(b"!", socket.MSG_DONTWAIT)

    def after(self, delay_s: float, task: Task) -> None:
        self._timers.append((time.monotonic() + delay_s, task))

    def finish(self, status: int) -> None:
        if self._status is None:
            self._status = status
            self._wake_up()

    def handle_readable(self) -> None:
        """Run the handler of each source that has input now. Not to be called from a handler."""
        self._is_read_aside = True
        if self._status is None:
            self._handle(self._poll(0))

    def _poll(self, timeout_s: float) -> list[tuple[int, int]]:
        self._unpolled.clear()
        limits = (timeout_s, len(self._handlers)) if _HAS_EPOLL else (1000 * timeout_s,)
        ready: list[tuple[int, int]] = self._poller.poll(*limits)
        return ready

    def _handle(self, ready: list[tuple[int, int]]) -> None:
        handlers, unpolled = self._handlers, self._unpolled
        for descriptor, _ in ready if self._status is None else ():
            if descriptor in handlers and descriptor not in unpolled:
                handlers[descriptor]()

    def run(self, each_turn: Task) -> int:
        """Call `each_turn` at least every `poll_s` until `finish` is called. Returns the status it got."""
        while self._status is None:
            if self.pause_s:
                time.sleep(self.pause_s)
            ready = self._poll(self.poll_s)
            with self._lock:
                if self._is_read_aside:
                    ready, self._is_read_aside = self._poll(0), False
                self._handle(ready)
                if self._timers:
                    self._queue_due_timers(time.monotonic())
                while self._status is None and not self._tasks.empty():
                    self._tasks.get()()
                if self._status is None:
                    each_turn()
        return self._status

    def _queue_due_timers(self, now: float) -> None:
        for timer in [timer for timer in self._timers if timer[0] <= now]:
            self._timers.remove(timer)
            self._tasks.put(timer[1])

    def close(self) -> None:
        if _HAS_EPOLL:
            self._poller.close()
        self._woken.close()
        self._wake.close()
