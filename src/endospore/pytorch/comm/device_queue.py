"""NCCL's operations from when they are queued until the device has run them.

The host runs ahead of the device, so only events on its streams tell where a rank really is.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from endospore.pytorch.comm.spec import Collective

_POLL_S = 0.1
_LAST_LOOK_S = 0.25
_INDEX_TYPES = torch.int32, torch.int64, torch.bool
_RELAXED_CAPTURE = 2  # cudaStreamCaptureModeRelaxed

Interval = tuple[torch.cuda.Event, torch.cuda.Event]


def mark(stream: torch.cuda.Stream | None = None) -> torch.cuda.Event:
    """An event that fires when a stream, by default the current one, has come this far."""
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event


_Lane = tuple[str, int | None]  # A group and maybe a peer, whose operations share one of NCCL's streams.


class _Turn(NamedTuple):
    """An operation's place in its lane. `issued` fires when the device has computed its inputs."""

    lane: _Lane
    number: int
    issued: torch.cuda.Event


class _Wait(NamedTuple):
    """A stream's wait for an operation."""

    turn: _Turn
    began: torch.cuda.Event
    ended: torch.cuda.Event


class DeviceQueue:
    """One generation's operations on the device. From the first on, a thread watches them and calls `poll`.

    Attributes:
        waiting: A stream waits for an operation that lacks only the peers. It has its inputs, and so have
            those ahead of it in its lane.
    """

    def __init__(self, poll: Callable[[], None]) -> None:
        self.waiting = False
        self._poll = poll
        # Only each lane's latest operation: holding them all would keep all their tensors alive.
        self._latest: dict[_Lane, Queued] = {}
        self._numbers = itertools.count()
        self._turns: deque[_Turn] = deque()
        self._waits: deque[_Wait] = deque()
        self._unfinished: set[str] | None = None
        self._standing: torch.Tensor | None = None
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._watcher: threading.Thread | None = None

    def add(self, collective: Collective, issue: Callable[[], dist.Work]) -> Queued:
        turn = _Turn((collective.spec.name, collective.peer), next(self._numbers), mark())
        self._turns.append(turn)  # First, so that `unfinished` knows of one that is still being issued.
        with self._lock:
            if self._watcher is None:
                self._watcher = threading.Thread(
                    target=self._watch, args=(collective.cuda_device,), name="endospore-device", daemon=True
                )
                self._watcher.start()
        queued = self._latest[turn.lane] = Queued(self, turn, collective, issue)
        return queued

    def take_latest(self) -> list[Queued]:
        """Operations that end after all that were added since the last call."""
        latest, self._latest = self._latest, {}
        return list(latest.values())

    def end(self) -> None:
        """Note that the generation has failed. Call before any abort. This does not call CUDA."""
        with self._lock:
            self._ended.set()
            self._latest, self.waiting = {}, False
            if self._standing is not None:
                ctypes.memset(self._standing.data_ptr(), 0, 1)

    def unfinished(self) -> set[str] | None:
        """After `end`, the groups with an operation not seen to end, or None if CUDA does not answer."""
        with self._lock:
            watcher = self._watcher
        if watcher is None:
            return set()
        watcher.join(_LAST_LOOK_S)
        return self._unfinished

    def close(self, timeout_s: float) -> None:
        if self._watcher:
            self._watcher.join(timeout_s)

    def _still_stands(self, device: torch.device) -> torch.Tensor:
        """Whether `end` has not been called by the time that the current stream comes here."""
        if self._standing is None:
            standing = torch.ones((), dtype=torch.bool, device="cpu", pin_memory=True)
            with self._lock:
                ctypes.memset(standing.data_ptr(), not self._ended.is_set(), 1)
                self._standing = standing if self._standing is None else self._standing
        return self._standing.to(device, non_blocking=True)

    def _watch(self, device: torch.device) -> None:
        # Or a query from here would spoil a graph that another thread is capturing.
        _runtime("ThreadExchangeStreamCaptureMode")(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))
        _runtime("SetDevice")(device.index)
        waits: list[_Wait] = []
        turns: list[_Turn] = []
        open_lanes: dict[_Lane, int] = {}  # With the number of the latest operation.
        is_last = False
        while not is_last:
            if not (is_last := self._ended.wait(_POLL_S)):
                self._poll()
            waits += [self._waits.popleft() for _ in range(len(self._waits))]
            added = [self._turns.popleft() for _ in range(len(self._turns))]
            open_lanes |= {turn.lane: turn.number for turn in added}
            turns = [turn for turn in (*turns, *added) if not _has_fired(turn.issued)]
            earlier, waits = waits, []
            for wait in earlier:
                if not _has_fired(wait.ended):
                    waits.append(wait)
                elif open_lanes.get(wait.turn.lane) == wait.turn.number:
                    del open_lanes[wait.turn.lane]
            first_unready = {turn.lane: turn.number for turn in reversed(turns)}
            ready = [w for w in waits if w.turn.number < first_unready.get(w.turn.lane, math.inf)]
            self.waiting = any(_has_fired(wait.began) for wait in ready) and not self._ended.is_set()
        self._unfinished = {group for group, _ in open_lanes}


class Queued:
    """An operation on one of NCCL's streams.

    An aborted kernel stores whatever its buffers hold, and the kernels that use its outputs are queued
    already. Garbage indices would crash them, and garbage in a module's own tensors would outlast the step.
    So the device itself replaces such outputs, if the generation has failed by then.

    Attributes:
        issued: Fires when the device has computed the inputs.
    """

    def __init__(
        self, queue: DeviceQueue, turn: _Turn, collective: Collective, issue: Callable[[], dist.Work]
    ) -> None:
        self._queue, self._turn, self.issued = queue, turn, turn.issued
        self._masked = [
            t.data for t in collective.outputs if collective.syncs_module or t.dtype in _INDEX_TYPES
        ]
        self._fallbacks = [tensor.clone() for tensor in self._masked]
        if self._fallbacks:
            collective.blank(self._fallbacks)
        self.is_masked = bool(self._masked)
        self._ended: torch.cuda.Event | None = None
        self._unmasked: torch.cuda.Event | None = None
        self._inner = issue()

    def join(self) -> Interval | None:
        """Make the current stream wait for the outputs. The first call returns when it does so."""
        began = None if self._ended else mark()
        self._inner.wait()
        stall = (began, self._note(began)) if began else None
        if self._masked:
            self._mask()
        elif self._unmasked:
            self._unmasked.wait()
        return stall

    def future(self) -> torch.futures.Future[list[torch.Tensor]]:
        """NCCL's is complete at once, and runs each callback on a stream that waits for the operation."""
        future: torch.futures.Future[list[torch.Tensor]] = self._inner.get_future()

        def note(_: object) -> None:
            self._note(self.issued)

        if not self._ended:
            future.add_done_callback(note)
        return future

    def is_completed(self) -> bool:
        """torch's own answer would have a later `join` abort this communicator alone after an error."""
        self.future()
        return bool(self._ended and self._ended.query())

    def _note(self, began: torch.cuda.Event) -> torch.cuda.Event:
        self._ended = mark()
        self._queue._waits.append(_Wait(self._turn, began, self._ended))
        return self._ended

    def _mask(self) -> None:
        outputs, fallbacks, self._masked, self._fallbacks = self._masked, self._fallbacks, [], []
        stands, stream = self._queue._still_stands(outputs[0].device), torch.cuda.current_stream()
        with torch.inference_mode():
            for output, fallback in zip(outputs, fallbacks, strict=True):
                torch.where(stands, output, fallback, out=output)
                fallback.record_stream(stream)
        self._unmasked = mark()


@cache
def _runtime(name: str) -> Any:
    """A function of the CUDA runtime that torch has loaded. Unlike torch's, it gives up the GIL."""
    return getattr(ctypes.CDLL(None), ("hip" if torch.version.hip else "cuda") + name)


def _has_fired(event: torch.cuda.Event) -> bool:
    """A query can wait for another thread's call, which can wait for a dead peer."""
    return bool(_runtime("EventQuery")(ctypes.c_void_p(event.cuda_event)) == 0)
