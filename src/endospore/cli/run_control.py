"""`status`, `pause`, `resume`, `save` and `stop`."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter, validators

from endospore.cli.terminal import say
from endospore.errors import EndosporeError
from endospore.events import EventReader, kinds
from endospore.events.log import run_folder
from endospore.events.wording import inexactness
from endospore.recovery.protocol.messages import Command
from endospore.recovery.rpc.control import Status, request

Json = Annotated[bool, Parameter(negative=(), help="Print JSON.")]
Timeout = Annotated[
    float, Parameter(validator=validators.Number(gte=0), help="Seconds to wait for the effect.")
]
Run = Annotated[Path, Parameter(help="The run's folder, on the host of its launcher or its rank 0.")]

_POLL_S = 0.05
_MOST_CAUSES = 10


def status(run: Run, /, *, json: Json = False) -> None:
    """Show how a run is doing, or how it ended."""
    run = run_folder(run)
    _show(run, request(run, "status"), json)


def pause(run: Run, /, *, timeout: Timeout = 600, json: Json = False) -> None:
    """Pause every rank after its current step."""
    _steer(run, "pause", lambda _, now: now["state"] == "paused", timeout, json)


def resume(run: Run, /, *, timeout: Timeout = 600, json: Json = False) -> None:
    """Let a paused run go on."""
    _steer(run, "resume", lambda _, now: now["state"] != "paused", timeout, json)


def save(run: Run, /, *, timeout: Timeout = 600, json: Json = False) -> None:
    """Have a run save a checkpoint at its next step boundary."""
    _steer(
        run,
        "save",
        lambda then, now: now["saved_step"] >= max(then["step"], now["state"] != "paused"),
        timeout,
        json,
    )


def stop(run: Run, /, *, timeout: Timeout = 600, json: Json = False) -> None:
    """Have every rank save the same step and exit with status 75."""
    _steer(run, "stop", lambda _, now: now["state"] == "ended", timeout, json)


def _steer(
    run: Path, command: Command, done: Callable[[Status, Status], bool], timeout_s: float, json: bool
) -> None:
    run = run_folder(run)
    then = now = request(run, command)
    if then is None:
        raise EndosporeError(f"no job is running in {run} on this host.")
    deadline = time.monotonic() + timeout_s
    while now and not done(then, now):
        if time.monotonic() > deadline:
            raise EndosporeError(
                f"the run has the request, but is still {now['state']} after {timeout_s:g} s."
            )
        time.sleep(_POLL_S)
        now = request(run, "status")
    _show(run, now if now and now["state"] != "ended" else None, json)


def _from_log(run: Path) -> Status | None:
    found: Status = {"state": "not running", "step": 0, "saved_step": 0}
    event, causes = None, deque[str](maxlen=_MOST_CAUSES)
    for event in EventReader(run).events() if run.is_dir() else ():
        if isinstance(event, kinds.StepEvent):  # As nearly all are.
            found["step"] = event.step
            continue
        if cause := inexactness(event):
            causes.append(cause)
        if isinstance(event, kinds.RestoredEvent | kinds.RecoveredEvent):
            found["step"] = event.step
        if isinstance(event, kinds.SavedEvent | kinds.RestoredEvent | kinds.LastBreathEvent):
            found["saved_step"] = event.step
        match event:
            case kinds.StartEvent():
                found["state"] = "not running"
            case kinds.AbortEvent():
                found["state"] = "failed"
            case kinds.EndEvent():
                found["state"] = "stopped" if event.stopped else "finished"
    return None if event is None else found | {"not_exact": list(causes)}


def _show(run: Path, live: Status | None, json: bool) -> None:
    """Print the `live` status, completed from the log, which also knows the job's earlier starts."""
    logged = _from_log(run)
    if live is None and logged is None:
        raise EndosporeError(f"{run} is not the folder of a run: it has no event log.")
    found: Status = {**(logged or {"not_exact": []}), **(live or {})}
    if json:
        print(msgspec.json.encode(found).decode())
        return
    saved = f"step {found['saved_step']!r} is saved" if found["saved_step"] else "nothing is saved"
    workers = f"; {found['world_size']} workers, {found['restarts']} restarts" if "pids" in found else ""
    say(f"{found['state']} at step {found['step']!r}; {saved}{workers}", *found["not_exact"])
