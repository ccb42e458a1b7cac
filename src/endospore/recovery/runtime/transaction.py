"""One attempt at a step: its beginning, the gate before its first update, and its end."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from endospore.errors import BadStepError, UsageError
from endospore.pytorch.comm.work import Work
from endospore.pytorch.state import training
from endospore.pytorch.state.readback import Later, Readback
from endospore.recovery.protocol import messages as m
from endospore.recovery.protocol.worker import IN_BLOCK, Event, State
from endospore.recovery.runtime.boundaries import Boundaries
from endospore.recovery.runtime.diagnostics_hooks import Check, DiagnosticsHooks
from endospore.recovery.runtime.session import WorkerSession, phase
from endospore.recovery.state.registry import Registry

_VITAL = "loss", "grad_norm"  # A step is bad unless these are finite.


class Discard(BaseException):
    """Leaves a step that cannot commit. It is no `Exception`, so the script's handlers let it by."""


class Transaction:
    """Call `begin`, then `gate` before each optimizer's update, then `end`. `with step:` does all three.

    Nothing is undone here. After a discard, the next loop head returns to a recorded boundary.

    Attributes:
        absorbed: The block's exception, if it had one, was a fault or its consequence and is dealt with.
        late: The collectives that were issued after the gate.
    """

    def __init__(
        self, session: WorkerSession, registry: Registry, boundaries: Boundaries, hooks: DiagnosticsHooks
    ) -> None:
        self.number = session.worker.point.step + 1
        self.began = self.ended = self.absorbed = False
        self.late: list[Work] = []
        self._session, self._registry, self._boundaries, self._hooks = session, registry, boundaries, hooks
        self._worker = session.worker
        self._reports: dict[str, list[Later[Any]]] = {}
        self._readback = Readback()  # For the gate, and then a new one for the block's end.
        self._checks: list[Check] = []  # Those after the gate.
        self._may_be_void = self._is_void = False
        self._scaler_may_overflow = False
        self._work_s: Callable[[], float] = float
        session.comm.clock.start()

    @property
    def is_open(self) -> bool:
        return self.began and not self.ended

    def begin(self) -> None:
        if self.began:
            raise UsageError(f"step {self.number} has been entered already. Use one `with step:` for each.")
        self.began = True
        self._worker.handle(Event.BEGIN)
        self._registry.wrappers.reset()
        if self._boundaries.is_audited:
            self._registry.old_gradients.watch(self._registry.updated)
        self._registry.updated.clear()
        self._hooks.begin(self.number)

    def report(self, metrics: dict[str, Any]) -> None:
        if not self.is_open:
            raise UsageError("`step.report` belongs inside `with step:`.")
        for name, value in metrics.items():
            if isinstance(value, torch.Tensor):
                value = training.local(value.detach())
            if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
                raise UsageError(f"{name!r} must be one number to be reported, not {value!r:.80}.")
            if isinstance(value, torch.Tensor) and Readback.is_for(value):
                number: Later[Any] = self._readback.add(value.clone())
                self._may_be_void |= name in _VITAL and self._worker.state is State.UPDATING
            else:
                number = partial(float, float(value.item() if hasattr(value, "item") else value))
            self._reports.setdefault(name, []).append(number)

    def gate(self, optimizer: Optimizer | None) -> None:
        """Return if the update may be made, else raise `Discard`. The first call waits for all ranks."""
        with phase("gate"):
            if self._worker.state is State.COMPUTING:
                self._vote(optimizer)
            elif self._worker.state is State.UPDATING and optimizer not in self._registry.updated:
                if optimizer and not self._session.failed:
                    self._check_after_gate(self._hooks.check_gradients(optimizer, self._readback))
                self._check_late_collectives()
        if self._worker.state is not State.UPDATING:
            raise Discard
        if optimizer:
            self._registry.old_gradients.before_update(optimizer)
            self._registry.updated.add(optimizer)

    def end(self, error: BaseException | None = None) -> bool:
        """Close the block, which raised `error` if there is one. Returns whether the step committed.

        This does not wait for a device. If that may yet show the step to be bad, `confirm` tells.
        """
        session, worker = self._session, self._worker
        try:
            if error is None and worker.state is State.COMPUTING:
                self._vote(None)
            if error is None and worker.state is State.UPDATING:
                self._close()
            self.absorbed = error is None or self._absorbs(error)
        except BaseException as raised:  # A device tells of an error at some later call, such as these.
            self.absorbed, error = error is None and self._absorbs(raised), raised
            if not self.absorbed:
                raise
        finally:
            self._registry.old_gradients.stop()
            self.ended, found = True, self._hooks.end()
            if worker.state in IN_BLOCK:
                if found or (error and not (self.absorbed and session.rejected)):
                    session.fail(found)
                worker.handle(Event.END)
        if worker.state is State.OUTSIDE:
            session.readbacks.submit(self._readback, self._conclude)
        return worker.state is State.OUTSIDE

    def confirm(self) -> bool:
        """Whether a step that has committed stands, after any wait for the device that it takes to know."""
        if self._may_be_void:
            self._session.readbacks.join()
        if self._is_void and self._worker.state is State.OUTSIDE:
            self._session.fail()
        return not self._is_void

    def _close(self) -> None:
        for work in self.late:
            if work.on_stream and not self._session.failed:
                work.wait()  # Only the stream waits.
                self._readback.follow(torch.device("cuda", torch.cuda.current_device()))
                self._may_be_void = True
        self._check_late_collectives()
        if self._readback.is_needed:
            self._checks.append(self._judge_metrics)
        elif not self._session.failed and (fault := self._judge_metrics()):
            self._session.fail(fault)
        if (check := self._hooks.after_update(self._readback)) is not None:
            self._check_after_gate(check)

    def _check_after_gate(self, check: Check) -> None:
        if self._readback.is_needed:
            self._checks.append(check)
            self._may_be_void = True
        elif fault := check():
            self._session.fail(fault)

    def _conclude(self) -> None:
        """Report the step once the device has run it, or void it if a late check or collective failed."""
        was_cut = self._session.failed and any(work.on_stream for work in self.late)
        fault = None if was_cut else next(filter(None, (check() for check in self._checks)), None)
        if was_cut or fault:
            self._is_void = True
            self._boundaries.void(fault)
        else:
            self._session.send(
                m.Finished(self._worker.generation, self.number, self._metrics(), self._work_s())
            )

    def _vote(self, optimizer: Optimizer | None) -> None:
        """Run the gate's checks and vote. The device is waited for once, with all reads queued first."""
        session, worker, readback = self._session, self._worker, self._readback
        self._work_s = session.comm.clock.stop()
        self._scaler_may_overflow = optimizer is None or getattr(optimizer, "found_inf", None) is not None
        checks: list[Check] = [self._judge_metrics]
        if optimizer and not session.failed:
            checks.append(self._hooks.check_gradients(optimizer, readback))
        unchanged, self._readback = self._boundaries.look_for_writes(readback), Readback()
        readback.start()
        session.comm.drain()
        readback.wait()
        session.readbacks.join()
        if found := self._hooks.at_gate(self.number):
            session.fail(found)
        if not session.failed:
            worker.fault = next(filter(None, (check() for check in checks)), None)
        details = {"metrics": self._metrics(), "bad": bool(worker.fault), "in_flight": session.comm.in_flight}
        if not (self._boundaries.vote("gate", unchanged=unchanged, **details) or session.rejected):
            session.fail()

    def _judge_metrics(self) -> m.LocalFault | None:
        metrics = self._metrics()
        for name in _VITAL[:1] if self._scaler_may_overflow else _VITAL:
            if not math.isfinite(metrics.get(name, 0.0)):
                return m.LocalFault("bad-step", f"{name} is {metrics[name]}")
        return None

    def _check_late_collectives(self) -> None:
        if self._session.failed and not all(work.completed and not work.on_stream for work in self.late):
            self._session.fail()

    def _absorbs(self, error: BaseException) -> bool:
        """Tell a fault, or the nonsense that muted collectives lead to, from a bug in the script."""
        if isinstance(error, Discard):
            return True
        if not isinstance(error, Exception) or self._worker.state is State.ENDED:
            return False
        fault = self._hooks.explain(error)
        if fault is None and isinstance(error, BadStepError) and not self._session.failed:
            fault = m.LocalFault("bad-step", str(error)[:500] or "the script raised BadStepError")
        if fault:
            self._session.fail(fault)
        return self._session.failed or self._session.rejected

    def _metrics(self) -> dict[str, float]:
        return {name: sum(float(n()) for n in found) / len(found) for name, found in self._reports.items()}
