"""Reading small tensors from a device without waiting for it."""

from __future__ import annotations

import re
import secrets
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias, TypeVar

import torch
from torch._utils import _flatten_dense_tensors

T = TypeVar("T")

Later: TypeAlias = Callable[[], T]
"""Gives a value once the `Readback` that it was made with has arrived."""

_JOINED_BYTES = 64 << 10  # Smaller tensors leave the device together.
_MARK = secrets.token_bytes(16)  # Begins a placeholder. No record keeps one, so no data can contain it.
_PLACEHOLDER = re.compile(re.escape(_MARK) + b"(....)", re.DOTALL)


class Readback:
    """Copies tensors to pinned memory, as they are once the work that is queued before `start` is done.

    Attributes:
        is_needed: There is something to wait for. On the CPU there never is.
        is_stale: What has arrived shows that a value which was trusted meanwhile had changed.
    """

    def __init__(self) -> None:
        self.is_needed = self.is_stale = False
        self._groups: dict[object, list[torch.Tensor]] = {}
        self._copies: dict[object, torch.Tensor] = {}
        self._sizes: dict[object, int] = {}
        self._events: dict[torch.device, torch.cuda.Event] = {}
        self._callbacks: list[Callable[[], object]] = []
        self._makers: list[Later[bytes]] = []

    @staticmethod
    def is_for(tensor: torch.Tensor) -> bool:
        """Whether reading a tensor at once would wait for a device."""
        return not tensor.is_cpu

    @classmethod
    def now(cls, ask: Callable[[Readback], Later[T]]) -> T:
        """Run `ask` with a new readback, wait for the device, and return its answer."""
        answer = ask(readback := cls())
        readback.start()
        readback.wait()
        return answer()

    def add(self, tensor: torch.Tensor) -> Later[torch.Tensor]:
        """Ask for a copy of a tensor, which must stay as it is until `start`."""
        self.is_needed, shape, numel = True, tensor.shape, tensor.numel()
        key = (tensor.device, tensor.dtype) if tensor.nbytes <= _JOINED_BYTES else len(self._groups)
        self._groups.setdefault(key, []).append(tensor.detach().resolve_conj().resolve_neg())
        self._sizes[key] = stop = self._sizes.get(key, 0) + numel
        return lambda: self._copies[key][stop - numel : stop].view(shape)

    def follow(self, device: torch.device) -> None:
        """Arrive no sooner than the work on this device's current stream is done."""
        self.is_needed = True
        if device.type == "cuda" and device not in self._events:
            self._events[device] = torch.cuda.Event(blocking=True)

    def on_arrival(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)

    def placeholder(self, make: Later[bytes]) -> bytes:
        """Bytes that `fill` replaces. They must not end up inside anything that states their length."""
        self._makers.append(make)
        return _MARK + (len(self._makers) - 1).to_bytes(4)

    def start(self) -> None:
        for key, tensors in self._groups.items():
            flat = _flatten_dense_tensors(tensors)
            copy = torch.empty(len(flat), dtype=flat.dtype, device="cpu", pin_memory=flat.is_cuda)
            self._copies[key] = copy.copy_(flat, non_blocking=flat.is_cuda)
            self.follow(flat.device)
        self._groups = {}
        for device, event in self._events.items():
            event.record(torch.cuda.current_stream(device))

    @property
    def has_arrived(self) -> bool:
        return all(event.query() for event in self._events.values())

    def wait(self) -> None:
        for event in self._events.values():
            if not event.query():
                event.synchronize()
        callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()

    def fill(self, data: bytes) -> bytes:
        if not self._makers or _MARK not in data:
            return data
        return _PLACEHOLDER.sub(lambda match: self._makers[int.from_bytes(match[1])](), data)


class ReadbackQueue:
    """Calls functions in order, each when its readback has arrived: at once if it can, else on a thread."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._thread = ThreadPoolExecutor(1, "endospore-readback")
        self._pending: deque[Future[None]] = deque()

    def submit(self, readback: Readback, function: Callable[[], None]) -> None:
        def call() -> None:
            readback.wait()
            function()

        readback.start()
        if not self._pending and readback.has_arrived:
            call()
        else:
            self._pending.append(self._thread.submit(call))

    def so_far(self) -> Callable[[], object]:
        """For another thread: a function that waits for what has been submitted until now."""
        pending = list(self._pending)
        return lambda: [future.result(self._timeout_s) for future in pending]

    def join(self) -> None:
        """Wait for all functions. An error of theirs, or of the device, is raised here."""
        while self._pending:
            self._pending.popleft().result(self._timeout_s)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
