"""The script's code outside steps: its collectives and calls, and the way out of it after a fault."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

from endospore.errors import RecoveryError
from endospore.pytorch.comm.spec import Collective
from endospore.pytorch.comm.work import Work
from endospore.pytorch.state.serialization import unpack
from endospore.recovery import observer
from endospore.recovery.protocol import messages as m
from endospore.recovery.protocol.worker import IN_BLOCK, Event, State
from endospore.recovery.runtime.boundaries import Boundaries
from endospore.recovery.runtime.diagnostics_hooks import DiagnosticsHooks
from endospore.recovery.runtime.restorer import Restorer
from endospore.recovery.runtime.session import WorkerSession
from endospore.recovery.runtime.setup_log import SetupLog
from endospore.recovery.runtime.transaction import Transaction
from endospore.recovery.state.records import Position

T = TypeVar("T")


class Unwind(BaseException):
    """Leaves the function that `job.run` called, so that it can be called again."""


class Router:
    """Decides, by the worker's state, whether a collective or a call runs, is replayed or is given up.

    Attributes:
        run_from: Where the function of `job.run` began, while that runs.
        transaction: The latest step, until the next boundary is restored or its loop ends.
    """

    def __init__(
        self, session: WorkerSession, boundaries: Boundaries, restorer: Restorer, hooks: DiagnosticsHooks
    ) -> None:
        self.log = SetupLog(session.store, session.rank, lambda: session.supervised or bool(self.run_from))
        self.run_from: Position | None = None
        self.transaction: Transaction | None = None
        self._session, self._worker, self._hooks = session, session.worker, hooks
        self._boundaries, self._restorer = boundaries, restorer
        self._in_call = False
        self._thread = threading.current_thread()
        session.comm.route, session.check_save = self._route, self._check_save

    def call(self, function: Callable[[], T], timeout_s: float | None) -> T:
        worker = self._worker
        if worker.state in IN_BLOCK or worker.state is State.DISCARDED or self._in_call:
            return function()
        entry = self.log.next_entry()
        if worker.is_alone:
            replayed: T = unpack(
                self.log.read(entry) or self.escape("the result of a job.call was not logged")
            )
            return replayed
        with self.unlogged(), self._session.slow(timeout_s):
            result = self.call_on_all(function, "a job.call")
        self.log.write(entry, result)
        return result

    @contextlib.contextmanager
    def unlogged(self) -> Iterator[None]:
        """Run code that a replacement leaves out, so that its collectives take no place in the log."""
        before, self._in_call = self._in_call, True
        try:
            yield
        finally:
            self._in_call = before

    def call_on_all(self, function: Callable[[], T], what: str) -> T:
        """Return `function()` once it has returned on every rank. After a fault, `escape`."""
        session, worker = self._session, self._worker
        try:
            result = function()
            if self._in_call:
                observer.current.validating(worker.point.step)
            session.comm.drain()
        except Exception as error:
            if worker.state is State.ENDED or not ((fault := self._hooks.explain(error)) or self.is_fallout):
                raise
            self.escape(f"a fault struck {what}", fault)
        if not worker.is_alone and (worker.state is State.DISCARDED or not session.vote("call")):
            self.escape(f"a fault struck {what}")
        return result

    def _route(self, collective: Collective) -> Work:
        """Start a script's collective, or replay it from the log.

        Outside work that a fault discards, it gives true values or does not return.
        """
        session, worker = self._session, self._worker
        if worker.is_repeatable:
            work = session.comm.start(collective)
            if worker.state is State.UPDATING and self.transaction:
                self.transaction.late.append(work)
            return work
        entry = (None, 0) if self._in_call or collective.syncs_module else self.log.next_entry()
        if worker.is_alone:
            if not collective.syncs_module:  # The bulk state comes later in any case.
                unpack(self.log.read(entry) or self.escape("a collective was not logged"), collective.outputs)
            return session.comm.finished(collective)
        if worker.state is State.DISCARDED and session.failed and not self._can_unwind:
            self._restorer.halt("reconnect", "a collective followed a step that was discarded")

        def on_wait(work: Work) -> None:
            if not work.completed:
                self.escape("a fault met a collective outside of a step")
            self.log.write(entry, collective.outputs)

        work = session.comm.start(collective)
        work.on_wait = on_wait
        return work

    def _check_save(self, is_ours: bool) -> None:
        """End the wait of a collective save or resume whose peers may never come."""
        is_scripts = not is_ours and threading.current_thread() is self._thread
        is_void = self._session.failed or (self._session.rejected and is_scripts)
        if is_void or (self._worker.is_alone and not is_ours):
            if is_scripts and not self._worker.is_repeatable:
                self.escape("a fault met a save or a load outside of a step")
            raise RecoveryError("a fault interrupted the job")

    @property
    def _can_unwind(self) -> bool:
        record = self._boundaries.record
        trained = record and self.run_from and record.position.order >= self.run_from.order
        return bool(trained) and not self._worker.is_alone and threading.current_thread() is self._thread

    @property
    def is_fallout(self) -> bool:
        """Whether an error raised now may come of a fault. If it is a bug, it recurs after the recovery."""
        transaction = self.transaction
        raised_in_step = transaction and transaction.ended and not transaction.absorbed
        return (self._session.failed or self._session.rejected) and not raised_in_step

    def escape(self, why: str, fault: m.LocalFault | None = None) -> NoReturn:
        """Leave code that a fault has made void: unwind to `job.run`, or have all workers restarted."""
        can_unwind = self._can_unwind
        self._session.fail(fault)
        if not can_unwind:
            self.restart(why)
        self._worker.handle(Event.UNWIND)
        raise Unwind

    def go_back(self, target: Position) -> NoReturn:
        why = "the newest whole state is from an earlier loop"
        if self.run_from and target.order >= self.run_from.order:
            self.escape(why)
        self._session.fail()
        self.restart(why)

    def restart(self, why: str) -> NoReturn:
        self._hooks.before_halt()
        self._restorer.halt("restart", why)
        raise RecoveryError("the coordinator made a plan for a rank that cannot follow one.")
