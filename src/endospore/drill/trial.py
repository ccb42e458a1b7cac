"""One trial: the script under `endospore run`, started again if a fault ends the launcher."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass

import msgspec

from endospore.drill.trial_plan import DrillConfig, FaultName, Site, Strike, TrialPlan
from endospore.drill.verdicts import Observation, Trace
from endospore.errors import UsageError
from endospore.events import EventReader, kinds
from endospore.launcher import linux
from endospore.recovery.protocol.messages import RESUME_ME

_ENDINGS: dict[FaultName, int] = {"stop": RESUME_ME, "crash": -signal.SIGKILL}
_TAIL_BYTES, _TAIL_LINES = 8000, 20


@dataclass(frozen=True)
class Trial:
    """What came of running the script once.

    Attributes:
        problem: Why the script did not get to its end, with the last of its output.
        validations: The steps that a `job.call` or the end of an epoch followed.
        causes: Why the job itself called a recovery or a resume not exact.
    """

    trace: Trace
    steps: list[kinds.StepEvent]
    problem: str
    validations: list[int]
    causes: list[str]


def run_trial(
    config: DrillConfig, site: Site, strikes: tuple[Strike, ...] = (), *, hang_timeout_s: float | None = None
) -> Trial:
    site.observations.mkdir(parents=True)
    site.validations.mkdir()
    site.plan.write_bytes(
        msgspec.json.encode(TrialPlan(config.script, config.is_module, config.steps, strikes))
    )
    command = [
        *(sys.executable, "-m", "endospore", "run", "--standalone", f"--nproc-per-node={config.workers}"),
        *([f"--hang-timeout={hang_timeout_s}"] if hang_timeout_s else []),
        *("-m", f"{__package__}.probe", str(site.folder), *config.arguments),
    ]
    problem = _see_through(command, site, strikes, config.timeout_s)
    if missed := [strike for strike in strikes if not site.struck(strike).exists()]:
        problem = problem or f"the script ended before step {missed[0].step}."
    runs = itertools.takewhile(os.path.exists, map(site.run, itertools.count()))
    events = [event for run in runs for event in EventReader(run).events()]
    return Trial(
        _read_trace(site),
        [event for event in events if isinstance(event, kinds.StepEvent)],
        problem and f"{problem} Its output ended with:\n{_tail(site)}",
        sorted(int(path.name) for path in site.validations.iterdir()),
        list(dict.fromkeys(filter(None, map(_cause, events)))),
    )


def _cause(event: object) -> str:
    return (isinstance(event, kinds.RecoveredEvent | kinds.WarningEvent) and event.cause) or ""


def discard_checkpoints(site: Site) -> None:
    for checkpoint in site.folder.glob("run*/step-*"):
        shutil.rmtree(checkpoint, ignore_errors=True)


def _see_through(command: list[str], site: Site, strikes: tuple[Strike, ...], timeout_s: float) -> str:
    endings = [strike for strike in strikes if strike.fault in _ENDINGS]
    while True:
        try:
            status = _launch(command, site, timeout_s)
        except subprocess.TimeoutExpired:
            return f"the script did not end within {timeout_s:g} s (see --timeout)."
        if status == 0:
            return ""
        if status == 2:
            raise UsageError(_tail(site).removeprefix("endospore: "))
        cause = next((s for s in endings if _ENDINGS[s.fault] == status and site.struck(s).exists()), None)
        if cause is None:
            return f"the script ended with status {status}."
        endings.remove(cause)


def _launch(command: list[str], site: Site, timeout_s: float) -> int:
    # The launcher's flags are the drill's to set. Those meant for the real run name its ports and logs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PET_")}
    with site.output.open("ab") as output:
        launcher = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, process_group=0
        )
    try:
        site.launcher_pid.write_text(str(launcher.pid))
        return launcher.wait(timeout_s)
    finally:
        linux.kill_launcher(launcher)


def _read_trace(site: Site) -> Trace:
    trace = {}
    for folder in site.observations.iterdir():
        if seen := [msgspec.convert(event, Observation) for event in EventReader(folder).read()]:
            trace[int(folder.name)] = {observation.moment: observation for observation in seen}
    return trace


def _tail(site: Site) -> str:
    with site.output.open("rb") as file:
        with contextlib.suppress(OSError):  # It may be shorter.
            file.seek(-_TAIL_BYTES, os.SEEK_END)
        return "\n".join(file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:])
