"""Runs collectives on the current generation's communicators, and mutes them once it has failed."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from endospore.pytorch.comm.clock import WorkClock
from endospore.pytorch.comm.communicator import IssuedCounts, await_quiet, is_connection_error
from endospore.pytorch.comm.device_queue import DeviceQueue, Queued
from endospore.pytorch.comm.pool import CLEANUP_TIMEOUT_S, CommunicatorPool
from endospore.pytorch.comm.spec import Collective, GroupSpec
from endospore.pytorch.comm.waiters import Waiters
from endospore.pytorch.comm.work import Work


class Task:
    """Work on another thread that goes on across steps. Its collectives are never muted: they raise.

    They have a communicator to themselves, since their order among the training's differs between ranks.
    """

    def __init__(self, manager: CommManager, spec: GroupSpec) -> None:
        self.spec, self.was_cut, self.ended = spec, False, threading.Event()
        self._manager = manager

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Enter this on the task's thread."""
        self._manager._on_thread.task = self
        try:
            yield
        finally:
            self._manager._on_thread.task = None
            self.end()

    def end(self) -> None:
        self._manager.remove(self.spec)
        self.ended.set()

    def run(self, collective: Collective) -> Work:
        work = self._manager.launch(replace(collective, spec=self.spec))
        work.wait()
        if not work.completed:
            self.was_cut = True
            raise ConnectionError(f"a fault interrupted the {collective.name} of a background save")
        return work


class CommManager:
    """Issues a process's collectives, and follows each to its end. Any thread may call `fail`.

    Attributes:
        route: Decides what becomes of each collective that the script issues. By default it is started.
        listeners: Called with each collective that is really started.
        clock: Times the work in a step.
        error: Why the generation failed, if this rank saw it for itself.
    """

    def __init__(self, open_store: Callable[[], dist.Store], world: GroupSpec) -> None:
        self.world = world
        self.route: Callable[[Collective], Work] = self.start
        self.generation = 0
        self.error: str | None = None
        self.issued = self.muted = 0
        self.clock = WorkClock(on_device=world.backend == "nccl")
        self.listeners: list[Callable[[Collective], object]] = []
        self._pool = CommunicatorPool(open_store, world)
        self._in_flight: dict[int, Work] = {}
        self._device_queue = DeviceQueue(self._look_for_errors)
        self._waiters = Waiters()
        self._without_future = set[str]()  # Kinds of operation. Asking them for one raises, which is slow.
        self._tasks: list[Task] = []
        self._tasks_begun: dict[str, int] = {}  # In this generation, by group.
        self._on_thread = threading.local()
        self._failed_generation = 0
        self._lock = threading.RLock()

    @property
    def failed(self) -> bool:
        return self._failed_generation >= self.generation

    @property
    def waiting(self) -> bool:
        """Whether an operation that somebody waits for is unfinished. This does not call CUDA."""
        with self._lock:
            watched = any(work.watched for work in self._in_flight.values())
            connecting = any(communicator.is_awaited for communicator in self._pool.all())
        return watched or connecting or self._device_queue.waiting

    @property
    def is_starting_nccl(self) -> bool:
        """Whether a collective waits for NCCL to make a communicator, which every member has come to."""
        return any(communicator.is_starting_nccl for communicator in self._pool.all())

    @property
    def in_flight(self) -> bool:
        """Whether an operation is unfinished, apart from those on the device that `drain` waits for."""
        return bool(self._in_flight)

    def add(self, spec: GroupSpec) -> None:
        """Register a group, to be connected in this generation and in every later one."""
        self._pool.add(spec)

    def remove(self, spec: GroupSpec) -> None:
        """Forget a group. Its communicator is freed once what was issued on it has finished."""
        with self._lock:
            works = [work for work in self._in_flight.values() if work.collective.spec.name == spec.name]

        def finish() -> None:
            for work in works:
                self.watch(work)
                work.await_release()

        self._pool.remove(spec, finish)

    def set_timeout(self, spec: GroupSpec, timeout: timedelta) -> GroupSpec:
        """Change a group's timeout, and return its new description."""
        self._pool.set_timeout(spec := replace(spec, timeout=timeout))
        return spec

    # Background tasks.

    @property
    def task(self) -> Task | None:
        """The background task that this thread is running, if any."""
        return getattr(self._on_thread, "task", None)

    @property
    def has_open_task(self) -> bool:
        """Whether a background task is running or was cut short. A rollback to here would lose it."""
        return any(task.was_cut or not task.ended.is_set() for task in self._tasks)

    def begin_task(self, spec: GroupSpec) -> Task:
        """Open a background task on a group. Every member calls this, in the same order."""
        count = self._tasks_begun[spec.name] = self._tasks_begun.get(spec.name, 0) + 1
        task = Task(self, replace(spec, name=f"{spec.name}/task-{count}", backend="gloo", options=None))
        self._tasks = [*(old for old in self._tasks if old.was_cut or not old.ended.is_set()), task]
        self.add(task.spec)
        return task

    def finish_tasks(self) -> bool:
        """Wait for the background tasks. Returns False if a fault has cut one short in this generation."""
        for task in self._tasks:
            task.ended.wait(self.world.timeout.total_seconds())
        return not self.has_open_task

    # Generations.

    def connect(self, generation: int, keep: Collection[str] = ()) -> None:
        """Start a generation. This does not wait for the peers; the first collective does.

        The `idle_groups` that are named in `keep` stay connected. All of their members must keep them.
        """
        self.settle()
        with self._lock:
            self.generation, self.error = generation, None
            self._tasks, self._tasks_begun = [], {}
            self._device_queue.end()
            self._device_queue = DeviceQueue(self._look_for_errors)
            if self.failed:  # The peers may have used an idle communicator since, or cut it.
                self._pool.discard(range(self.world.size))
            elif not self._pool.connect(generation, keep):
                self.fail(generation, "a group that was to stay connected has been cut")

    def fail(self, generation: int, error: str | None = None, *, lost: Collection[int] = ()) -> None:
        """End a generation: release whoever waits in it, and mute what is issued from now on.

        That cuts each group with an unfinished operation or a `lost` rank. A peer that waits in another
        is released when it fails the generation too.
        """
        with self._lock:
            if generation <= self._failed_generation:
                if lost:
                    self._pool.discard(lost)
                return
            self._failed_generation, self.error = generation, error
            communicators, queue = self._pool.pause(), self._device_queue
            works, self._in_flight = list(self._in_flight.values()), {}
            queue.end()
            specs = [*(work.collective.spec for work in works), *(task.spec for task in self._tasks)]

            def find_busy() -> set[str]:
                names = {communicator.spec.name for communicator in communicators}
                busy = {c.spec.name for c in communicators if c.spec.has_any(lost)} | {s.name for s in specs}
                on_device = None if names <= busy else queue.unfinished()
                return names if on_device is None else busy | on_device

            self._pool.retire(communicators, find_busy, lambda: _abandon(works))

    def idle_groups(self) -> list[IssuedCounts]:
        """The groups that a failed generation left connected, with this rank's operations finished."""
        return self._pool.idle()

    def await_handshakes(self) -> None:
        """Return once all that has begun to connect is connected, or never will be."""
        for communicator in self._pool.all():
            communicator.await_handshake()

    def settle(self) -> None:
        """Wait until the operations of a failed generation can touch no tensor."""
        self._pool.settle()

    def close(self) -> None:
        self.fail(self.generation, lost=range(self.world.size))
        self._pool.join()
        self._waiters.close()
        self._device_queue.close(CLEANUP_TIMEOUT_S)

    # Collectives.

    def start(self, collective: Collective) -> Work:
        """Issue a collective, or `mute` it if the generation has failed. Only a caller's mistake raises."""
        self.issued += 1
        self.clock.note_collective()
        for listener in self.listeners if self._pool.get(collective.spec.name) else ():
            listener(collective)
        return self.launch(collective)

    def launch(self, collective: Collective) -> Work:
        """Like `start`, for a collective that is no part of the training's order."""
        with self._lock:
            generation, queue = self.generation, self._device_queue
            communicator = self._pool.get(collective.spec.name)
        if communicator is None or collective.uses_nccl:  # An abort under way could wait for our kernel.
            self.settle()
        if communicator is None:
            return self.mute(collective)
        work = Work(self, collective)
        try:
            with self._lock:
                if self._failed_generation >= generation:
                    raise ConnectionError
                if not collective.uses_nccl:
                    self._in_flight[id(work)] = work
            if collective.uses_nccl:
                work.queued = queue.add(collective, lambda: communicator.issue(collective))
            else:
                work.inner = communicator.issue(collective)
        except (ConnectionError, RuntimeError, ValueError, TypeError) as error:
            if not (self.failed or is_connection_error(error)):
                self._in_flight.pop(id(work), None)
                raise  # The script's own mistake, such as a tensor of the wrong size.
            self.fail(generation, f"{collective.name}: {error}")
            self.settle()
            return self.mute(collective)
        if work.queued:
            self.clock.note_queued(work.queued.issued)
        elif not (collective.pairwise or collective.name in self._without_future):
            self._follow(work, generation)
        return work

    def mute(self, collective: Collective) -> Work:
        """Skip a collective: fill its outputs with harmless values, and return finished work."""
        self.muted += 1
        collective.blank()
        return self.finished(collective)

    def finished(self, collective: Collective) -> Work:
        """Return work for a collective whose outputs are already in place."""
        work = Work(self, collective)
        work.watched = True
        work.release()
        return work

    def drain(self) -> None:
        """Wait for the collectives queued on the device. After this, `failed` tells whether they worked."""
        if latest := self._device_queue.take_latest():
            self.wait_on_stream(latest, block=True)

    def wait_on_stream(self, operations: Sequence[Queued], *, block: bool) -> None:
        """Have the current stream wait for operations, aborted ones too, whose kernels still write."""
        generation = self.generation
        try:
            for operation in operations:
                self.clock.note_stall(operation.join())
            if block:
                torch.cuda.current_stream().synchronize()
        except dist.DistError as error:
            self.fail(generation, str(error))

    def watch(self, work: Work) -> None:
        """Have a thread wait for an operation that offers no future, as gloo's send and receive do not."""
        with self._lock:
            if not work.watched and id(work) in self._in_flight:
                work.watched = True
                work.waiter = self._waiters.run(partial(self._await, work, self.generation))

    def _look_for_errors(self) -> None:
        """Fail the generation if NCCL has an error. A broken link kills no process, so none else would."""
        with self._lock:
            for communicator in self._pool.all():
                if communicator.has_failed:
                    group = communicator.spec.name.partition("@")[0]
                    return self.fail(
                        self.generation, f"an NCCL operation of group {group} failed or timed out"
                    )
        return None

    def _follow(self, work: Work, generation: int) -> None:
        try:
            future = inner.get_future() if (inner := work.inner) else None
        except RuntimeError:
            self._without_future.add(work.collective.name)
            return
        work.watched = True
        if future is None:
            self._arrive(work)
        else:
            future.add_done_callback(lambda done: self._conclude(work, generation, done.value))

    def _await(self, work: Work, generation: int) -> None:
        self._conclude(work, generation, inner.wait if (inner := work.inner) else bool)

    def _conclude(self, work: Work, generation: int, outcome: Callable[[], Any]) -> None:
        try:
            outcome()
        except (RuntimeError, ValueError) as error:
            self.fail(generation, f"{work.collective.name}: {error}")
        else:
            self._arrive(work)

    def _arrive(self, work: Work) -> None:
        with self._lock:
            if self._in_flight.pop(id(work), None) is None:
                return  # The generation failed first, and the work is being abandoned.
        work.completed = True
        work.release()


def _abandon(works: Sequence[Work]) -> None:
    """Release those who wait for operations whose communicators have been cut."""
    try:
        if works:
            await_quiet(work.waiter for work in works if work.waiter)
        for work in works:
            work.collective.blank()
    finally:
        for work in works:
            work.release()
