"""A worker's connections, and the I/O around its state machine: voting, halting and heartbeats."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from msgspec.structs import replace

from endospore.checkpoint.save_group import SaveGroup, install_save_group
from endospore.diagnostics.order.recorder import Tail
from endospore.errors import RecoveryError
from endospore.pytorch.activity import slow_work_under_way
from endospore.pytorch.comm.group import world_spec
from endospore.pytorch.comm.manager import CommManager
from endospore.pytorch.state.readback import ReadbackQueue
from endospore.recovery.config import RecoveryConfig
from endospore.recovery.protocol import messages as m
from endospore.recovery.protocol.worker import IN_BLOCK, Event, State, Worker
from endospore.recovery.rpc.client import CoordinatorClient
from endospore.recovery.rpc.environment import Environment, await_activation

LastBreathWriter = Callable[[m.Salvage | None], int]
"""Writes a last-breath checkpoint as ordered, or alone if the coordinator is gone. Returns its step."""

_STEP_STATES = IN_BLOCK | {State.AT_BOUNDARY, State.PREPARED}
_MOST_KEPT_GROUPS = 4096  # A message's size is limited.


def phase(name: str) -> contextlib.AbstractContextManager[Any]:
    """A range in the trace of `torch.profiler`, while that is recording."""
    if torch.autograd.profiler._is_profiler_enabled:
        return torch.profiler.record_function(f"endospore.{name}")
    return contextlib.nullcontext()


class WorkerSession:
    """This process as one of the job's ranks.

    Attributes:
        worker: The state machine.
        job_store: The same as `store`, if another head can take over.
        readbacks: What is left to do once the device has caught up. A vote and a fault wait for it.
        rejected: The step was discarded at its gate with no connection cut, and no plan has come yet.
        check_save: Called while a collective save or resume waits for its peers. It may raise. It is told
            whether that is the job's own, and not the script's.
    """

    worker: Worker

    def __init__(self, environment: Environment, ordinal: int, config: RecoveryConfig, backend: str) -> None:
        self.rank, self.size, self.config = environment.rank, environment.size, config
        self.supervised = environment.launch is not None
        self.stop_requested = self.save_requested = self.rejected = False
        self.check_save: Callable[[bool], None] = lambda is_ours: None
        self._ordinal, self._launch = ordinal, environment.launch
        self._on_activation: list[Callable[[], object]] | None = None  # A list while this spare stands by.
        self._allowed_s: float | None = None
        self._saving = False
        self.worker = Worker(self.rank, m.Welcome(0, replay=False))
        self.comm = CommManager(
            lambda: self.present_store.clone(),  # type: ignore[attr-defined]
            world_spec(self.rank, self.size, backend, config.timeout_s),
        )
        self.readbacks = ReadbackQueue(config.timeout_s)
        self._tail = Tail(self.comm)
        self._client = CoordinatorClient(
            environment,
            ordinal,
            timeout_s=config.timeout_s,
            beat=self._heartbeat,
            on_interrupt=self._interrupted,
        )
        self.store, self.send = self._client.store, self._client.send
        self.job_store = self._client.job_store

    @property
    def failed(self) -> bool:
        """Whether the present generation is over, so that collectives do nothing."""
        return self.comm.failed

    @property
    def present_store(self) -> dist.Store:
        """The present head's store, for keys that end with their generation."""
        return self.job_store.current if self.job_store else self.store

    def join(self, folder: str | None, save_every: int | None, *, attached: bool) -> str | None:
        """Return the run's folder. Unless this worker is a replacement, that waits for every rank.

        A spare that stands by goes on as a replacement does, unknown to the coordinator until `activate`.
        """
        hello = self._hello = m.Hello(
            self.rank, self._ordinal, os.getpid(), folder, save_every, self.config, 0, attached
        )
        if self._launch and self._launch.standby:
            welcome, self._on_activation = (
                m.Welcome(0, True, self._launch.folder),
                [partial(self._rejoin, hello)],
            )
        else:
            welcome = self._greet(hello)
        self.worker = Worker(self.rank, welcome)
        self._enter(welcome)
        return welcome.folder

    @property
    def stands_by(self) -> bool:
        return self._on_activation is not None

    def when_active(self, function: Callable[[], object]) -> None:
        """Call `function` now, or in a spare that stands by, once it has its rank."""
        if self._on_activation is None:
            function()
        else:
            self._on_activation.append(function)

    def activate(self) -> None:
        """In a spare that stands by, wait for the fault that gives it its rank."""
        if (functions := self._on_activation) is not None:
            await_activation()
            self._launch, self._on_activation = Environment.read().launch, None
            for function in functions:
                function()

    def _greet(self, hello: m.Hello) -> m.Welcome:
        hello = replace(hello, incarnation=self._launch.incarnation if self._launch else 0)
        if not isinstance(welcome := self._client.open(hello), m.Welcome):
            self._dismissed(welcome)
        return welcome

    def _rejoin(self, hello: m.Hello) -> None:
        welcome = self._greet(hello)
        self.worker.generation = welcome.generation
        self._enter(welcome)

    def _enter(self, welcome: m.Welcome) -> None:
        if welcome.replay:
            self.comm.fail(welcome.generation)
        self._connect()

    def close(self) -> None:
        install_save_group(None)
        self._client.close()
        self.comm.close()
        self.readbacks.close()

    @contextlib.contextmanager
    def slow(self, allowed_s: float | None = None) -> Iterator[None]:
        """Run work that the hang timeout does not apply to."""
        before, self._allowed_s = self._allowed_s, allowed_s or self.config.timeout_s
        try:
            yield
        finally:
            self._allowed_s = before

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Run a save or load of the job's own."""
        before, self._saving = self._saving, True
        try:
            with self.slow():
                yield
        finally:
            self._saving = before

    def fail(self, fault: m.LocalFault | None = None) -> None:
        """Give up the work since the last boundary, and mute collectives. Its halt interrupts the peers."""
        self.worker.fail(fault)
        self.comm.fail(self.comm.generation)
        self.readbacks.join()

    def vote(self, purpose: m.Purpose, **details: Any) -> m.Proceed | None:
        """Wait for every rank to vote alike. Returns None if the generation fails or the step is rejected."""
        self.readbacks.join()
        if self.failed:
            return None
        save, self.save_requested = self.save_requested, False
        with phase(f"vote.{purpose}"):
            self.send(self.worker.vote(purpose, save=save, stop=self.stop_requested, **details))
            answer = self._next(m.Proceed, m.Reject, m.Interrupt)
        if isinstance(answer, m.Reject):
            self.rejected = True
            self.worker.fail()
        if isinstance(answer, m.Dismiss) and not self._client.lost:
            self._dismissed(answer)
        if not isinstance(answer, m.Proceed):
            return None
        self.worker.proceed(purpose, answer)
        return answer

    def halt(self, last_breath: LastBreathWriter, **holdings: Any) -> m.RankPlan:
        """Wait for a plan, and start to connect to its generation.

        Raises `RecoveryError` if the job cannot go on. A launcher that restarts all workers kills this one.
        """
        self.activate()
        if self.comm.error and not self.worker.fault:
            self.worker.fault = m.LocalFault("collective", self.comm.error[:500])
        with phase("halt"):
            idle = tuple(m.IdleGroup(*group) for group in self.comm.idle_groups()[:_MOST_KEPT_GROUPS])
            self.send(halt := self.worker.halt(failed=self.failed, idle=idle, **holdings))
            while not isinstance(answer := self._next(m.RankPlan, m.Salvage), m.RankPlan):
                if isinstance(answer, m.Salvage):
                    self.send(_salvaged(last_breath, answer))
                    continue
                if self._client.lost and self._join_new_head():
                    self.send(replace(halt, generation=self.worker.generation, failed=True, idle=()))
                    continue
                if self._client.lost:
                    _salvaged(last_breath, None)
                self._dismissed(answer)
        self.worker.follow(answer)
        self.rejected = False
        if answer.generation != self.comm.generation:
            self.comm.fail(self.comm.generation)
            self._connect([idle[place].name for place in answer.keep_groups])
        return answer

    def _join_new_head(self) -> bool:
        """Wait for a new head and greet its coordinator. Returns False if none can take over."""
        while self.worker.plans and (launch := self._client.await_new_head()):
            self._launch = launch
            welcome = self._client.open(replace(self._hello, incarnation=launch.incarnation))
            if isinstance(welcome, m.Welcome):
                self.worker.generation = welcome.generation
                self.comm.fail(welcome.generation)
                return True
        return False

    def _next(self, *kinds: type[m.Message]) -> m.FromCoordinator:
        """The next message of one of these kinds, or a `Dismiss`. An earlier generation's are passed over."""
        while True:
            message = self._client.next()
            is_stale = isinstance(message, m.Interrupt) and message.generation != self.worker.generation
            if isinstance(message, (*kinds, m.Dismiss)) and not is_stale:
                return message

    def _connect(self, keep: Collection[str] = ()) -> None:
        self.comm.connect(generation := self.worker.generation, keep)
        prefix = f"saves/{generation}"
        install_save_group(
            SaveGroup(
                self.present_store,
                self.rank,
                range(self.size),
                prefix=prefix,
                check=lambda: self.check_save(self._saving),
            )
        )

    def _dismissed(self, message: m.FromCoordinator) -> NoReturn:
        self.worker.handle(Event.EXIT)
        reason = message.reason if isinstance(message, m.Dismiss) else f"unexpected {message}"
        raise RecoveryError(reason) from None

    def _interrupted(self, interrupt: m.Interrupt | None) -> None:
        if interrupt:
            self.comm.fail(interrupt.generation, lost=interrupt.lost)
        else:
            term = self.worker.generation // m.NUMBERS_PER_HEAD
            self.comm.fail((term + 1) * m.NUMBERS_PER_HEAD - 1, lost=range(self.size))

    def _heartbeat(self) -> m.Heartbeat:
        comm, worker = self.comm, self.worker
        generation, issued = comm.generation, comm.issued
        is_timed = worker.state in _STEP_STATES and not (slow_work_under_way() or comm.is_starting_nccl)
        allowed_s = self._allowed_s or (None if is_timed else self.config.timeout_s)
        trace = self._tail.at_beat((generation, issued))
        return m.Heartbeat(
            generation, worker.toward, allowed_s, comm.waiting, issued, self.stop_requested, trace
        )


def _salvaged(last_breath: LastBreathWriter, order: m.Salvage | None) -> m.Salvaged:
    try:
        return m.Salvaged(last_breath(order))
    except Exception as error:
        return m.Salvaged(problem=str(error)[:500] or repr(error))
