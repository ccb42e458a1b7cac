"""The diagnostics that a job runs on its steps, and the faults that their findings amount to."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from endospore.diagnostics.dryrun.switch import is_dry_run
from endospore.diagnostics.sdc import detector
from endospore.diagnostics.sdc.findings import Corruption
from endospore.pytorch.data import workers
from endospore.pytorch.state import optimizers, replicas, training
from endospore.pytorch.state.readback import Later, Readback
from endospore.recovery.protocol.messages import LocalFault
from endospore.recovery.runtime.checkpointer import Checkpointer
from endospore.recovery.runtime.session import WorkerSession
from endospore.recovery.state.registry import Registry

_FEW_WEIGHTS = 1 << 16

_log = logging.getLogger("endospore")

Check = Later[LocalFault | None]


class DiagnosticsHooks:
    """Runs the checks for corruption and non-finite values at each stage of a step."""

    def __init__(
        self, session: WorkerSession, registry: Registry, checkpointer: Checkpointer, save_every: int | None
    ) -> None:
        self._session, self._registry, self._checkpointer = session, registry, checkpointer
        self._config, self._save_every = session.config.sdc, save_every
        self.last_bad_step = ""  # Its cause in brackets, if this rank knows it.
        self._watching = contextlib.ExitStack()
        self._found: list[Corruption] = []
        self._suspect = 0  # The step that was last discarded.
        self._agreed = 0  # After how many updates the replicas were last seen to be equal.
        self._began_finite: bool | None = None  # A learnt mask may hold infinities from the start.
        self._diverged = False  # The weights have been found not to be finite at some time.
        self._is_check_cheap = True  # As the last check showed: they are few, and on the host.

    def begin(self, step: int) -> None:
        """Start checking matrix products, if this step is due or is being run again.

        A second attempt is always checked, so that its data is not blamed for a bad device.
        """
        config, self._found = self._config, []
        self._agreed = min(self._agreed, step - 1)  # The job may have been rolled back.
        if config and config.matmuls and (step % config.every == 0 or step == self._suspect):
            self._watching.enter_context(detector.watch_matmuls(self._names(), self._found.append))

    def at_gate(self, step: int) -> LocalFault | None:
        """Compare replicas if that is due, and return the step's corruption. Every rank calls this.

        They are also compared ahead of a save, which would make their damage last.
        """
        config, registry = self._config, self._registry
        periods = (config.every, self._save_every) if config and config.replicas else ()
        due = any(period and step % period == 0 for period in periods)
        if due and not (self._found or self._session.failed):
            differing = detector.compare_replicas(
                self._names(), self._optimizers(), registry.wrappers.replicas()
            )
            self._found += [finding for finding in differing if self._session.rank in finding.ranks]
            if not (differing or self._session.failed):
                self._agreed = step - 1
        return self.end()

    def end(self) -> LocalFault | None:
        """Stop checking, and return any corruption that was found since the last call."""
        self._watching.close()
        found, self._found = self._found, []
        if not found:
            return None
        if any(finding.kind == "replica" for finding in found):  # Recent snapshots may hold the damage too.
            self._registry.damaged = True
            self._checkpointer.wait_staged()
            self._checkpointer.snapshots.drop(lambda point: point.step > self._agreed)
        return LocalFault("corruption", f"{found[0].layer}: {found[0].detail}"[:500])

    def check_gradients(self, optimizer: Optimizer, readback: Readback) -> Check:
        is_finite = training.gradients_are_finite(optimizer, *self._share, readback)
        return lambda: None if is_finite() else LocalFault("bad-step", "a gradient is not finite")

    def after_update(self, readback: Readback) -> Check | None:
        """Return a check of the weights, if that is cheap or they have been non-finite before."""
        return self.check_weights(readback) if self._diverged or self._is_check_cheap else None

    def check_weights(self, readback: Readback, *, whole: bool = False) -> Check:
        """Return a check that weights which began finite still are. Unless `whole`, replicas share it."""
        if not self._began_finite or is_dry_run():
            return lambda: None
        owners, share = self._optimizers(), (0, 1) if whole else self._share
        is_finite = training.weights_are_finite(owners, *share, readback)
        count = sum(weight.numel() for owner in owners for weight in optimizers.parameters(owner))
        self._is_check_cheap = count <= _FEW_WEIGHTS and not readback.is_needed

        def check() -> LocalFault | None:
            self._diverged |= not is_finite()
            return (
                None if is_finite() else LocalFault("bad-step", "the update left weights that are not finite")
            )

        return check

    def weights_are_bad(self) -> bool:
        """Whether any weight has stopped being finite. This waits for the device."""
        return bool(Readback.now(partial(self.check_weights, whole=True)))

    def die_without_device(self, error: BaseException) -> None:
        """Kill this process if its device no longer responds, so that it is replaced.

        A broken CUDA context fails whichever call comes next, with an error of any type.
        """
        if not training.device_responds():
            _log.error("endospore: this process has lost its device: %s", error, exc_info=error)
            os.kill(os.getpid(), signal.SIGKILL)

    def explain(self, error: Exception) -> LocalFault | None:
        """The fault that an exception stands for, if a device, the network or a loader's process failed."""
        self.die_without_device(error)
        if isinstance(error, torch.AcceleratorError):  # Whatever else has failed, the state is suspect.
            self._registry.damaged = True
            return LocalFault("device", str(error)[:500])
        if workers.is_death(error):
            return LocalFault("device", str(error)[:500])
        is_network = isinstance(error, dist.DistError) or isinstance(error.__cause__, dist.DistNetworkError)
        if is_network and not self._session.failed:
            return LocalFault("collective", str(error)[:500])
        return None

    def before_halt(self) -> None:
        """After a device error or a corruption, test the hardware. If it fails, that becomes the fault."""
        worker, seconds = self._session.worker, self._session.config.doctor_s
        if self._began_finite is None:
            self._began_finite = Readback.now(partial(training.weights_are_finite, self._optimizers(), 0, 1))
        self._suspect, fault = worker.point.step + 1, worker.fault
        if fault and fault.kind == "bad-step":
            self.last_bad_step = f" ({fault.detail})"
            self._registry.damaged |= self.weights_are_bad()
        if not (fault and seconds and fault.kind in ("device", "corruption")):
            return
        from endospore.diagnostics.doctor.stress import stress_detect

        with self._session.slow():
            health = stress_detect("compute", "memory", "counters", seconds=seconds)
        if health.status == "faulty":
            # If there is a sound replica, that one writes the last breath.
            self._registry.damaged |= (
                len(worker.replicas.on_host) > 1 or worker.replicas.lowest != self._session.rank
            )
            worker.fault = LocalFault("hardware", f"{health}; after {fault.detail}"[:500])

    @property
    def _share(self) -> tuple[int, int]:
        """This rank's place among the replicas that divide the checking of tensors, and their number."""
        worker, rank = self._session.worker, self._session.rank
        sharers = worker.replicas.on_host if worker.point.step > 1 else (rank,)
        return sharers.index(rank), len(sharers)

    def _optimizers(self) -> list[Optimizer]:
        return [optimizer for _, optimizer in self._registry.optimizers()]

    def _names(self) -> dict[nn.Module, str]:
        models = (
            (name, value) for name, value in self._registry.bulk.items() if isinstance(value, nn.Module)
        )
        return {
            module: name for key, model in models for module, name in replicas.plain_names(model, key).items()
        }
