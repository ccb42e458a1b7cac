"""Goodput with a worker killed every 15 seconds, beside torchrun with DCP checkpoints and torchft.

python benchmarks/goodput.py [ddp] [fsdp] [--kills N] [--every SECONDS]

torchft takes part if `make .venv-torchft/installed` has been run.
"""

import argparse
import contextlib
import itertools
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

from recovery import fail, read_notes, started
from results import record

MODEL = {"width": 1024, "depth": 10, "batch": 32}  # 10.5M parameters
WORKERS, PLAIN_S = 2, 30
TORCHFT_PYTHON = Path(__file__).parents[1] / ".venv-torchft" / "bin" / "python"
# torchrun goes back to its checkpoint at every kill, so it saves about as often as serves it best: every 3 s.
SAVE_EVERY = {"ddp": {"endospore": 150, "torchrun": 30}, "fsdp": {"endospore": 150, "torchrun": 8}}
LIGHTHOUSE = """
import sys
from torchft.coordination import LighthouseServer
server = LighthouseServer("127.0.0.1:0", 1, join_timeout_ms=100, quorum_tick_ms=10, heartbeat_timeout_ms=500)
print(server.address().rpartition(":")[2], flush=True)
sys.stdin.read()
"""


def start(stack, runtime, folder, layout):
    options = {**MODEL, "steps": 1_000_000}
    if runtime != "torchft":
        flags, save_every = (
            ["--standby", *["--fsdp"] * (layout == "fsdp")],
            SAVE_EVERY[layout].get(runtime, 0),
        )
        runtime = "torchrun" if runtime == "plain" else runtime
        stack.enter_context(started(runtime, WORKERS, folder, *flags, **options, save_every=save_every))
        return
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    lighthouse = stack.enter_context(subprocess.Popen([TORCHFT_PYTHON, "-c", LIGHTHOUSE], **pipes))
    environment = {"TORCHFT_LIGHTHOUSE": f"http://127.0.0.1:{int(lighthouse.stdout.readline())}"}
    options |= {"python": TORCHFT_PYTHON, "environment": environment}
    for rank in range(WORKERS):
        stack.enter_context(started(runtime, 1, folder, "--replica", rank, WORKERS, **options))


def kill_by_the_clock(folder, kills, every_s):
    """Kill the last rank wherever it is. Returns when the first interval began and the last ended."""
    deadline = time.time() + 120
    while sum(note.get("share", 1) == 1 for note in read_notes(folder, "step")) < 20:
        time.sleep(0.5)
        if time.time() > deadline:
            fail(folder)
    began = time.time()
    for number in range(1, max(1, kills) + 1):
        victim = [note["pid"] for note in read_notes(folder, "start") if note["rank"] == WORKERS - 1][-1]
        if kills:
            os.kill(victim, signal.SIGKILL)
        time.sleep(began + number * every_s - time.time())
    return began, time.time()


def rate(folder, began, ended):
    """The steps gained a second. One that only some replicas took counts by their share."""
    steps = read_notes(folder, "step")
    first, last = ([note["step"] for note in steps if note["time"] < at][-1] for at in (began, ended))
    shares = {note["step"]: note.get("share", 1) for note in steps}
    return sum(shares.get(number, 1) for number in range(first + 1, last + 1)) / (ended - began)


def usual_step_s(folder):
    return median(b["time"] - a["time"] for a, b in itertools.pairwise(read_notes(folder, "step")))


def run(runtime, layout, kills, every_s):
    """Steps gained a second, and the median step. `plain` is torchrun with no checkpoint and no kill."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        start(stack, runtime, folder, layout)
        return rate(folder, *kill_by_the_clock(folder, kills, every_s)), usual_step_s(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("layouts", nargs="*", choices=[[], "ddp", "fsdp"], help="by default, both")
    parser.add_argument("--only", choices=["endospore", "torchrun", "torchft"], help="run one runtime")
    parser.add_argument("--kills", type=int, default=6)
    parser.add_argument("--every", type=float, default=15, metavar="SECONDS")
    args = parser.parse_args()
    for layout in args.layouts or ["ddp", "fsdp"]:
        runtimes = ["endospore", "torchrun"] + ["torchft"] * (TORCHFT_PYTHON.exists() and layout == "ddp")
        goodputs, plain = {}, [run("plain", layout, 0, PLAIN_S)[0]]
        for runtime in (runtime for runtime in runtimes if args.only in (None, runtime)):
            gained, step_s = run(runtime, layout, args.kills, args.every)
            plain.append(run("plain", layout, 0, PLAIN_S)[0])
            goodputs[runtime] = 100 * gained / fmean(plain[-2:])
            print(
                f"{layout}, {runtime}: goodput {goodputs[runtime]:.1f}%, {gained:.2f} steps a second, "
                f"{gained * step_s:.1%} by its own median step; "
                f"a plain run made {plain[-2]:.2f} before it and {plain[-1]:.2f} after",
                flush=True,
            )
        record(f"Goodput with a kill every {args.every:g} s: {layout}", "%", goodputs)


if __name__ == "__main__":
    main()
