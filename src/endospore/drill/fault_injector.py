"""Carries out a trial's faults from inside a worker."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from endospore.api.checkpoint_series import Checkpoints
from endospore.drill.trial_plan import FaultName, Site, Strike
from endospore.pytorch.state import optimizers, training
from endospore.recovery.hostmem.slots import SLOTS, MemorySlots
from endospore.recovery.job import Job
from endospore.recovery.rpc.control import request
from endospore.recovery.rpc.environment import Environment
from endospore.recovery.step import Step

Place = Literal["before-update", "after-update", "after-commit", "validation"]

_PLACES: dict[FaultName, Place] = {
    "kill-update": "after-update",
    "kill-between": "after-commit",
    "kill-validation": "validation",
}
_FROM_A_CHECKPOINT = ("kill-all", "crash")
_STEPS_SINCE_CHECKPOINT = 2
_SAVE_TIMEOUT_S = 600.0


class FaultInjector:
    """Carries out this rank's `strikes`. `run` is the folder that the drill gave to `job`."""

    def __init__(self, site: Site, strikes: list[Strike], job: Job, run: Path) -> None:
        self._site, self._strikes, self._job, self._run = site, strikes, job, run
        self._asked_to_save = False

    def prepare(self, step: Step) -> None:
        """Have a checkpoint saved shortly before all workers die. A run from the top would prove nothing."""
        if any(s.fault in _FROM_A_CHECKPOINT for s in self._due(step.number + _STEPS_SINCE_CHECKPOINT)):
            self._job.request_save()
            self._asked_to_save = True

    def strike(self, place: Place, step: Step, optimizer: Optimizer | None = None) -> None:
        for strike in self._due(step.number):
            if _PLACES.get(strike.fault, "before-update") == place:
                if strike.fault in _FROM_A_CHECKPOINT and self._asked_to_save:
                    self._await_checkpoint()
                self._site.struck(strike).touch()
                self._carry_out(strike.fault, step, optimizers.parameters(optimizer) if optimizer else [])

    def strike_validation(self, number: int) -> None:
        for strike in self._due(number):
            if _PLACES.get(strike.fault) == "validation":
                self._site.struck(strike).touch()
                _kill(os.getpid())

    def _due(self, number: int) -> list[Strike]:
        return [s for s in self._strikes if s.step == number and not self._site.struck(s).exists()]

    def _carry_out(self, fault: FaultName, step: Step, parameters: list[torch.Tensor]) -> None:
        match fault:
            case "kill" | "kill-update" | "kill-between":
                _kill(os.getpid())
            case "kill-all":
                pids = (request(self._run, "status") or {}).get("pids", [])
                _kill(*(pid for pid in pids if pid and pid != os.getpid()), os.getpid())
            case "crash":
                _lose_host_memory()
                _kill(int(self._site.launcher_pid.read_text()), os.getpid())
            case "hang":
                threading.Event().wait()
            case "stop":
                os.kill(os.getpid(), signal.SIGTERM)
            case "nan":
                step.report(loss=math.nan)
                _spoil([parameter.grad for parameter in parameters if parameter.grad is not None])
            case "collective":
                raise dist.DistNetworkError("the drill's collective error")
            case "device":
                _spoil(parameters)
                raise torch.AcceleratorError("the drill's device error")

    def _await_checkpoint(self) -> None:
        deadline = time.monotonic() + _SAVE_TIMEOUT_S
        with Checkpoints(self._run) as series:
            while not series.steps() and time.monotonic() < deadline:
                time.sleep(0.01)


def _kill(*pids: int) -> None:
    for pid in pids:
        os.kill(pid, signal.SIGKILL)


def _lose_host_memory() -> None:
    """Empty the ranks' slots, from which the death of a launcher alone would get a checkpoint written."""
    launch = Environment.read().launch
    for descriptor in launch.slot_files if launch else ():
        for slot in range(SLOTS):
            MemorySlots(descriptor).clear(slot)


def _spoil(tensors: list[torch.Tensor]) -> None:
    """Overwrite the state through `data`, so that no version counter gives the damage away."""
    for tensor in tensors:
        if not tensor.is_sparse:
            training.local(tensor.detach()).data.fill_(math.nan)
