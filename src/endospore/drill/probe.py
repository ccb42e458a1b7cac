"""What a drill's workers run in place of the script: `python -m endospore.drill.probe SITE ARGS`.

The probe observes every job, and runs the script as it is. It gives each job a scratch
folder, fingerprints the state around every step, lets the faults strike, and ends the script early.
"""

from __future__ import annotations

import contextlib
import os
import re
import runpy
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from endospore.checkpoint.stateful import accessors
from endospore.drill import state_checksums
from endospore.drill.fault_injector import FaultInjector, Place
from endospore.drill.guard import real_runs_read_only
from endospore.drill.trial_plan import Site, TrialPlan
from endospore.drill.verdicts import Moment, Observation
from endospore.events import EventLog
from endospore.recovery import observer
from endospore.recovery.job import Job
from endospore.recovery.state.registry import Registry
from endospore.recovery.step import Step

#: What a stock trainer keeps that no two trials share: its timings, and paths into the scratch folder.
_OF_THE_TRIAL = re.compile(r"trainer_logs\..*(time|_per_second)|trainer_state\.best_model_checkpoint")


class Probe(observer.Observer):
    def __init__(self, site: Site, plan: TrialPlan, rank: int) -> None:
        self._site = site
        self._strikes = [strike for strike in plan.strikes if strike.rank == rank]
        (folder := site.observations / str(rank)).mkdir(parents=True, exist_ok=True)
        self._log = EventLog(folder)
        self._runs: dict[object, Path] = {}
        self._jobs = 0
        self._has_folder = False
        self.last_step = plan.steps
        self._loader: Any = None
        self._registry: Registry  # Both once a job is open.
        self._injector: FaultInjector
        self._step: Step | None = None  # While its block runs.

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        def hook(place: Place) -> Any:
            return torch.compiler.disable(lambda optimizer, *_: self._strike(place, optimizer))

        observer.current = self
        with (
            register_optimizer_step_pre_hook(hook("before-update")),  # Ahead of the job's own, its gate.
            register_optimizer_step_post_hook(hook("after-update")),
        ):
            yield

    def folder(self, named: str | None) -> str:
        self._jobs, self._has_folder = self._jobs + 1, named is not None
        return str(self._runs.setdefault(named or self._jobs, self._site.run(len(self._runs))))

    def opened(self, job: Job, registry: Registry) -> None:
        assert job.folder is not None
        self._registry, self._injector = (
            registry,
            FaultInjector(self._site, self._strikes, job, Path(job.folder)),
        )

    def entering(self, step: Step, loader: Any) -> None:
        self._loader, self._step = loader, step
        self._observe(step.number, batches=step.batches)
        self._injector.prepare(step)

    def leaving(self, step: Step) -> None:
        """Strike the faults that are still due at the end of a block, as in a step with no update."""
        self._strike("before-update")
        self._strike("after-update")

    def ended(self, step: Step) -> None:
        self._step = None
        if step.committed:
            self._observe(step.number, is_after=True)
            self._injector.strike("after-commit", step)

    def validating(self, step: int) -> None:
        (self._site.validations / str(step)).touch()
        self._injector.strike_validation(step)

    def loop_ended(self, step: int) -> None:
        if step == self.last_step:
            self._observe(step + 1)

    def _strike(self, place: Place, optimizer: Optimizer | None = None) -> None:
        if self._step:
            self._injector.strike(place, self._step, optimizer)

    def _observe(self, number: int, *, is_after: bool = False, batches: list[Any] | None = None) -> None:
        # The job puts a loader back in its place, which need not leave its insides as they were.
        parts = (getattr(self._loader, name, None) for name in ("sampler", "batch_sampler", "dataset"))
        known = [self._registry.objects, self._registry.protected, *filter(accessors, (self._loader, *parts))]
        variables, stateful = ({}, []) if is_after else state_checksums.of_variables(known)
        states = state_checksums.of_contents(self._registry.capture())
        observation = Observation(
            moment=Moment(self._jobs, number, is_after),
            states={
                **(state_checksums.of_batches(batches) if batches else {}),
                **state_checksums.of_generators(),
                **{name: value for name, value in states.items() if _is_compared(name)},
            },
            variables=variables,
            stateful=stateful,
            restored=[] if is_after else self._restored(),
            has_folder=self._has_folder,
        )
        self._log.append({"time": time.time(), "event": "observation", **msgspec.to_builtins(observation)})

    def _restored(self) -> list[str]:
        lost = {line.partition(":")[0].partition(".")[0] for line in self._registry.lost()}
        return [name for name in self._registry.found.summary() if name not in lost]


def _is_compared(name: str) -> bool:
    """Gradients show in the next update if they count. Those that an update has used do not come back."""
    return not (name.startswith("endospore_gradients.") or _OF_THE_TRIAL.fullmatch(name))


def main() -> None:
    site = Site(Path(sys.argv[1]))
    plan = msgspec.json.decode(site.plan.read_bytes(), type=TrialPlan)
    sys.argv = [plan.script, *sys.argv[2:]]
    with Probe(site, plan, int(os.environ["RANK"])).installed(), real_runs_read_only(site.folder):
        if plan.is_module:
            runpy.run_module(plan.script, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = str(Path(plan.script).resolve().parent)
            runpy.run_path(plan.script, run_name="__main__")


if __name__ == "__main__":
    main()
