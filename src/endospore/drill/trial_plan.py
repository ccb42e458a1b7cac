"""What a drill is to do, and what it tells the probes in the workers."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import msgspec

FaultName = Literal[
    "kill",
    "kill-update",
    "kill-between",
    "kill-validation",
    "hang",
    "nan",
    "collective",
    "device",
    "stop",
    "kill-all",
    "crash",
]
FAULTS: tuple[FaultName, ...] = get_args(FaultName)


@dataclass(frozen=True, kw_only=True)
class DrillConfig:
    """A script and how to try it.

    Attributes:
        workers: As `endospore run --nproc-per-node` takes it.
        steps: The script is ended after this step.
        at: The step that faults strike in; by default the middle one.
        rank: The rank that they strike; by default the last.
        together: One trial has all the faults, in turn, from step `at` on.
        ignored: Patterns for the names of states that are not compared.
        timeout_s: The deadline of one start of the script.
    """

    script: str
    arguments: tuple[str, ...] = ()
    is_module: bool = False
    workers: str = "1"
    faults: tuple[FaultName, ...] = FAULTS
    steps: int = 20
    at: int | None = None
    rank: int | None = None
    together: bool = False
    ignored: tuple[str, ...] = ()
    timeout_s: float = 1800.0


class Strike(msgspec.Struct, frozen=True):
    fault: FaultName
    step: int
    rank: int


class TrialPlan(msgspec.Struct, frozen=True):
    """One trial's orders to its probes."""

    script: str
    is_module: bool
    steps: int
    strikes: tuple[Strike, ...]


@dataclass(frozen=True)
class Site:
    """A trial's folder, through which the drill and its probes talk."""

    folder: Path

    @property
    def plan(self) -> Path:
        return self.folder / "plan.json"

    @property
    def output(self) -> Path:
        return self.folder / "output.txt"

    @property
    def launcher_pid(self) -> Path:
        return self.folder / "launcher.pid"

    @property
    def observations(self) -> Path:
        """Holds an event log for each rank, in a folder named by its number."""
        return self.folder / "observations"

    @property
    def validations(self) -> Path:
        """Holds an empty file for each step that a validation follows, named by its number."""
        return self.folder / "validations"

    def run(self, index: int) -> Path:
        """What stands in for a folder that the script gives to a `Job`."""
        return self.folder / (f"run-{index + 1}" if index else "run")

    def struck(self, strike: Strike) -> Path:
        """Exists once the fault has struck, so that it does so only once."""
        return self.folder / f"struck-{strike.fault}-{strike.step}"
