"""Runs the demo's script with and without a kill, and compares what came of it."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from endospore.api.loading import load
from endospore.errors import EndosporeError
from endospore.events import Event, EventReader, kinds

WORKERS = 2
_SILENCE_S = 300.0


@dataclass(frozen=True)
class Kill:
    time: float
    pid: int
    step: int


Listener = Callable[[str, Event | Kill], None]
"""Hears the events of the runs named "killed" and "clean", and of the kill."""


@dataclass(frozen=True)
class DemoResult:
    steps: int
    killed_at_step: int
    #: From sending the signal to the next committed step.
    recovery_s: float
    steps_lost: int
    first_loss: float
    last_loss: float
    sample: str
    weights_equal: bool


def compare_runs(text: str, steps: int, listener: Listener) -> DemoResult:
    kill_step = steps // 2 + 1
    with tempfile.TemporaryDirectory(prefix="endospore-demo-") as scratch:
        killed, clean = Path(scratch, "killed"), Path(scratch, "clean")
        events = _train(killed, text, steps, kill_step, listener)
        _train(clean, text, steps, 0, listener)
        first, second = (
            load(run / "run" / f"step-{steps}", select="model", arrays="numpy")["model"]
            for run in (killed, clean)
        )
        equal = first.keys() == second.keys() and all(
            first[name].tobytes() == second[name].tobytes() for name in first
        )
        sample = (killed / "sample.txt").read_text(encoding="utf-8")
    kill_time = next(event.time for event in events if isinstance(event, Kill))
    commits = [event for event in events if isinstance(event, kinds.StepEvent)]
    return DemoResult(
        steps=steps,
        killed_at_step=kill_step,
        recovery_s=next(event.time for event in commits if event.time > kill_time) - kill_time,
        steps_lost=len(commits) - steps,
        first_loss=commits[0].metrics["loss"],
        last_loss=commits[-1].metrics["loss"],
        sample=sample,
        weights_equal=equal,
    )


def _train(folder: Path, text: str, steps: int, kill_step: int, listener: Listener) -> list[Event | Kill]:
    folder.mkdir()
    (folder / "text.txt").write_text(text, encoding="utf-8")
    command = [
        sys.executable,
        "-m",
        "endospore",
        "run",
        "--standalone",
        f"--nproc-per-node={WORKERS}",
        "-m",
        "endospore.demo.train",
    ]
    reader, events, heard = EventReader(folder / "run"), list[Event | Kill](), time.monotonic()
    with (folder / "output.txt").open("w+") as output:
        launcher = subprocess.Popen(
            [*command, str(folder), str(steps), str(kill_step)], stdout=output, stderr=output, cwd=folder
        )
        try:
            running = True
            while running and time.monotonic() < heard + _SILENCE_S:
                running, news = launcher.poll() is None, list[Event | Kill](reader.events())
                if kill_step and (kill := _kill(folder / "victim", kill_step)):
                    news, kill_step = [*news, kill], 0
                for event in news:
                    listener(folder.name, event)
                    heard = time.monotonic()
                events += news
                time.sleep(0.05)
        finally:
            if launcher.poll() is None:
                from endospore.launcher import linux  # Only there does a launcher keep running.

                linux.kill_launcher(launcher)
        if launcher.returncode:
            output.seek(0)
            raise EndosporeError(f"the demo's training failed:\n{output.read()[-4000:]}")
    return events


def _kill(note: Path, step: int) -> Kill | None:
    text = note.read_text() if note.exists() else ""
    if not text.endswith("\n"):
        return None
    event = Kill(time.time(), int(text), step)
    os.kill(int(text), signal.SIGKILL)
    return event
