"""The handle that a script gets for a collective, in place of the backend's."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from endospore.pytorch.comm.device_queue import Queued
from endospore.pytorch.comm.spec import Collective

if TYPE_CHECKING:
    from endospore.pytorch.comm.manager import CommManager

_making_futures = threading.RLock()


class Work(dist.Work):
    """An operation that ends when the real one does, or when its generation fails. It never raises."""

    def __init__(self, manager: CommManager, collective: Collective) -> None:
        super().__init__()
        self.collective = collective
        self.inner: dist.Work | None = None
        self.queued: Queued | None = None  # NCCL queues the operation on the device: waiting does not block.
        self.on_wait: Callable[[Work], None] | None = None
        self.completed = False  # The real operation succeeded.
        self.waiter: threading.Thread | None = None
        self.watched = False
        self._manager = manager
        self._is_released = False
        self._unreleased = threading.Lock()  # An `Event` takes several times as long to make and to wait for.
        self._unreleased.acquire()
        self._future: torch.futures.Future[list[torch.Tensor]] | None = None
        if collective.cuda_device:
            self._made_future()  # It notes the streams that write the result, so it must be there by then.

    @property
    def on_stream(self) -> bool:
        return self.queued is not None

    def release(self) -> None:
        if self.collective.name != "recv_anysource":  # Which is asked for its source afterwards.
            self.inner = None  # It holds gloo's sockets and thread, and a traceback may hold us for long.
        with _making_futures:
            future, self._is_released = self._future, True
        if future is not None:
            future.set_result(self.collective.outputs)
        self._unreleased.release()

    def await_release(self, timeout: timedelta | None = None) -> bool:
        """Return whether the operation was released within `timeout`, or its group's."""
        seconds = min((timeout or self.collective.spec.timeout).total_seconds(), threading.TIMEOUT_MAX)
        if is_released := self._unreleased.acquire(timeout=seconds):
            self._unreleased.release()
        return is_released

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def wait(self, timeout: timedelta | None = None) -> bool:
        began = time.perf_counter()
        if self.queued:
            self._manager.wait_on_stream([self.queued], block=self.on_wait is not None)
            self.completed = not self._manager.failed
        else:
            self._manager.watch(self)
            if not self.await_release(timeout):
                self._manager.fail(self._manager.generation, f"{self.collective.name} timed out")
                self.await_release()
            if self._future is not None and self._is_released and self.collective.cuda_device:
                self._future.wait()  # gloo copies the result back on its own stream, which ours must follow.
        if not self._manager.task:
            self._manager.clock.note_host_wait(time.perf_counter() - began)
        on_wait, self.on_wait = self.on_wait, None
        if on_wait:
            on_wait(self)
        return True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        if self.queued and not (self.on_wait or self.queued.is_masked):
            return self.queued.future()
        if self.on_wait or not self.watched:
            self.wait()
        if self.queued and not self._is_released:
            self.release()
        return self._made_future()

    def is_completed(self) -> bool:
        if self.queued:
            return self.queued.is_completed()
        self._manager.watch(self)
        return self._is_released

    def synchronize(self) -> None:
        if self.on_stream:
            self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_success(self) -> bool:
        return True

    def exception(self) -> None:
        """Return None: a failure is the job's to deal with, and never the script's."""

    def source_rank(self) -> int:
        return self._source_rank()

    def result(self) -> list[torch.Tensor]:
        return self.collective.outputs

    def _source_rank(self) -> int:
        return self.inner._source_rank() if self.inner and self.completed else 0

    def _made_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        """Most operations are only waited for, so their future is made when it is first asked for."""
        outputs = self.collective.outputs
        with _making_futures:
            if self._future is None:
                self._future = torch.futures.Future(devices=list({t.device for t in outputs if t.is_cuda}))
                if self._is_released:
                    self._future.set_result(outputs)
            return self._future
