"""Loops whose state depends on the count of an `enumerate`.

enumerating.py FOLDER [--zip] [--fault=STEP:SIGNAL]...
"""

import json
import os
import signal
import sys
from pathlib import Path

from tqdm import tqdm

import endospore as es

folder, counts = Path(sys.argv[1]), []


def work(step, *numbers):
    with step:
        counts.append([step.number, *numbers])
        for fault in (text.removeprefix("--fault=") for text in sys.argv):
            if fault.startswith(f"{step.number}:") and job.rank and not (folder / f"struck-{fault}").exists():
                (folder / f"struck-{fault}").touch()
                os.kill(os.getpid(), signal.Signals[fault.partition(":")[2]])


job = es.Job(folder / "run")
if "--zip" in sys.argv:
    for i, step in zip(range(9), job.steps(range(4)), strict=False):
        work(step, i)
else:
    for turn, _ in enumerate(job.epochs(2), 10):
        for i, step in enumerate(job.steps(range(4))):
            work(step, turn, i)
    for i, step in enumerate(tqdm(job.steps(range(4), total=14), mininterval=99), start=1):
        work(step, i)
(folder / f"counts-{job.rank}.json").write_text(json.dumps(counts))
