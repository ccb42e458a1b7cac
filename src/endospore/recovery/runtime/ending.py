"""What a worker does when its script has ended, well or with an error."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from endospore.errors import RecoveryError
from endospore.recovery.protocol.worker import Event, State
from endospore.recovery.runtime.boundaries import Boundaries
from endospore.recovery.runtime.diagnostics_hooks import DiagnosticsHooks
from endospore.recovery.runtime.driver import Driver
from endospore.recovery.runtime.restorer import Restorer
from endospore.recovery.runtime.session import WorkerSession


@dataclass(frozen=True)
class Ending:
    session: WorkerSession
    boundaries: Boundaries
    restorer: Restorer
    hooks: DiagnosticsHooks
    driver: Driver

    def finish(self) -> None:
        """Wait for every rank to end too, and save what a `break` left unsaved."""
        try:
            self._finish()
        except Exception as error:
            self.hooks.die_without_device(error)
            raise

    def _finish(self) -> None:
        worker = self.session.worker
        self.driver.end_loops()
        if worker.state is State.ENDED:
            return
        if self.driver.catching_up:
            self.driver.raise_loop_not_found()
        if worker.state in (State.AT_BOUNDARY, State.PREPARED):  # The script still holds the iterator.
            worker.handle(Event.LEAVE)
        self.session.comm.finish_tasks()
        if worker.state is State.DISCARDED or not self.boundaries.vote_to_close():
            self.driver.router.escape("a fault struck the code after the last loop")
        self.boundaries.forget()

    def fail(self, error: BaseException) -> None:
        """Have the newest whole state saved, or if the error follows from a fault, every worker restarted."""
        session, worker, router = self.session, self.session.worker, self.driver.router
        if worker.state is not State.ENDED and not isinstance(error, KeyboardInterrupt):
            self.hooks.die_without_device(error)  # The script may have made another error of it, or an exit.
        self.driver.end_loops()
        if worker.state in (State.ENDED, State.HALTED):
            return
        fault = self.hooks.explain(error) if isinstance(error, Exception) else None
        is_fault = isinstance(error, Exception) and session.supervised and (fault or router.is_fallout)
        session.fail(fault)
        if worker.state is State.ABORTING:
            worker.handle(Event.END)
        if is_fault:
            router.restart(f"{type(error).__name__} followed a fault")
        with contextlib.suppress(RecoveryError):
            self.restorer.halt("exit", f"raised {type(error).__name__}: {error}")
