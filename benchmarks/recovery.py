"""Recovery time and fault-free step time, beside torchrun with DCP checkpoints.

python benchmarks/recovery.py [small] [large] [setup] [fsdp] [random] [overhead]
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, median, quantiles

from results import record

WORKER = Path(__file__).with_name("recovery_worker.py")
LM_RESILIENCY = Path(__file__).parents[1] / ".venv-lm-resiliency"
LAUNCHERS = {
    "endospore": ["-m", "endospore", "run"],
    "torchrun": [
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ],
}
SMALL = {"width": 512, "depth": 4, "batch": 32}  # 1.05M parameters
LARGE = {"width": 2048, "depth": 20, "batch": 8}  # 84M parameters: 1.0 GB with AdamW's state
BUSY = {"width": 512, "depth": 8, "batch": 704}  # a step of 100 ms or a little more
BUSY_SHARDED = {"width": 512, "depth": 4, "batch": 704}
WARM_UP = 32  # Steps, in which a job spends its fixed allowance for early snapshots.


@contextlib.contextmanager
def started(runtime, workers, folder, *flags, python=sys.executable, environment=(), **options):
    """Start a launcher, and end it on leaving. The other peers are started by torchrun."""
    flags = [*flags, *(f"--{name.replace('_', '-')}={value}" for name, value in options.items())]
    launcher = LAUNCHERS.get(runtime, LAUNCHERS["torchrun"])
    launcher = [python, *launcher, f"--nproc-per-node={workers}", "--max-restarts=100"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **dict(environment)}
    if runtime == "lm-resiliency":
        environment["PYTHONPATH"] = str(LM_RESILIENCY)
    command = [*launcher, WORKER, runtime, folder, *map(str, flags)]
    with (
        Path(folder, "output.txt").open("a") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()


def read_notes(folder, what):
    path = Path(folder, "times.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [note for note in map(json.loads, lines) if note["what"] == what]


def fail(folder):
    sys.exit(Path(folder, "output.txt").read_text()[-5000:])


def run(runtime, workers, *flags, **options):
    """Train once, and return the steps and the kills that the workers noted."""
    with (
        tempfile.TemporaryDirectory() as folder,
        started(runtime, workers, folder, *flags, **options) as process,
    ):
        if process.wait(900):
            fail(folder)
        return read_notes(folder, "step"), read_notes(folder, "kill")


def recovery(title, workers, model, kills, every, *flags, after=2):
    """Each kill strikes the step that is `after` steps past a checkpoint."""
    kill_at = [every * number + after for number in range(1, kills + 1)]
    medians = {}
    for runtime in (
        *LAUNCHERS,
        *["lm-resiliency"] * (LM_RESILIENCY.exists() and model is SMALL and not flags),
    ):
        steps, struck = run(
            runtime, workers, *flags, "--kill-at", *kill_at, **model, steps=kill_at[-1] + 1, save_every=every
        )
        delays = [
            next(s["time"] for s in steps if s["time"] > kill["time"] and not is_straggling(s, kill, steps))
            - kill["time"]
            for kill in struck
        ]
        medians[runtime] = median(delays)
        print(
            f"{title}, {runtime}: kill to next step {median(delays):.3f} s "
            f"({min(delays):.3f} to {max(delays):.3f}), "
            f"{(len(steps) - kill_at[-1] - 1) / kills:.1f} steps redone a kill"
        )
    print(f"{title}: {medians['torchrun'] / medians['endospore']:.1f} times faster\n", flush=True)
    record(f"Kill to next step: {title}", "s", medians)


def steps_lost(title, *flags):
    """The time that a kill adds to the run, in ordinary steps. Kills are far enough apart for a new spare."""
    kill_at = [14, 27, 40, 53]  # At different distances from a snapshot, whatever their interval.
    steps, _ = run("endospore", 2, *flags, "--kill-at", *kill_at, **LARGE, setup_s=4, steps=kill_at[-1] + 1)
    step_s = median(b["time"] - a["time"] for a, b in itertools.pairwise(steps))
    first = {step["step"]: step["time"] for step in reversed(steps)}
    lost = [(first[number + 1] - first[number - 1]) / step_s - 2 for number in kill_at]
    each = ", ".join(f"{steps:.1f}" for steps in lost)
    print(f"{title}: a kill costs {fmean(lost):.1f} steps ({each}) of {step_s:.2f} s", flush=True)
    return fmean(lost)


def slow_setup():
    cases = {
        f"endospore, {layout}{', standby' * standby}": [*flags, *["--standby"] * standby]
        for layout, flags in (("DDP", []), ("FSDP2", ["--fsdp"]))
        for standby in (True, False)
    }
    lost = {title: steps_lost(title, *flags) for title, flags in cases.items()}
    record("A kill with 1 GB of state and 4 s of set-up", "steps", lost)


def is_straggling(step, kill, steps):
    """Rank 0 can note the step before the fatal one a moment after the kill. That is no recovery."""
    return step["step"] < kill["step"] and step is next(s for s in steps if s["step"] == step["step"])


def random_kills(title, kills, *flags):
    """Kill a random rank at a random moment, and count the steps that rank 0 finishes twice."""
    dice = random.Random(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        started("endospore", 2, folder, *flags, **SMALL, steps=10**6) as process,
    ):
        for kill in range(kills + 1):
            done, deadline = len(read_notes(folder, "step")), time.monotonic() + 60
            while len(read_notes(folder, "step")) < done + 2:
                if process.poll() is not None or time.monotonic() > deadline:
                    fail(folder)
                time.sleep(0.1)
            time.sleep(dice.uniform(0.5, 1.5))
            if kill < kills:
                pids = {note["rank"]: note["pid"] for note in read_notes(folder, "start")}
                os.kill(pids[dice.randrange(2)], signal.SIGKILL)
        steps = read_notes(folder, "step")
    redone = [max(0, a["step"] + 1 - b["step"]) for a, b in itertools.pairwise(steps)]
    step_s = median(b["time"] - a["time"] for a, b in itertools.pairwise(steps))
    print(
        f"{title}: {kills} kills at random moments redid {sum(redone) / kills:.1f} steps each "
        f"({kills - sum(map(bool, redone))} none, at most {max(redone)}); a step: {1000 * step_s:.0f} ms\n",
        flush=True,
    )


def step_times(turns, *flags):
    """Both runs are alive at once and take turns of four steps. A turn's first step includes its wait."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        options = {**(BUSY_SHARDED if flags else BUSY), "steps": WARM_UP + 4 * turns + 1, "turns": folder}
        runs = pool.map(lambda runtime: run(runtime, 2, *flags, **options), LAUNCHERS)
        return [
            [b["time"] - a["time"] for a, b in itertools.pairwise(steps[WARM_UP:-5]) if b["step"] % 4 != 1]
            for steps, _ in runs
        ]


def overhead(layout, pairs, turns, *flags):
    """A process can be a few percent faster than its twin for all of its life, so one pair says little."""
    found = [step_times(turns, *flags) for _ in range(pairs)]
    print("medians of each pair of runs:", *(f"{median(a) / median(b) - 1:+.1%}" for a, b in found))
    ours, plain = ([*itertools.chain(*times)] for times in zip(*found, strict=True))
    measures = {
        "mean": fmean,
        "median": median,
        "first decile": lambda t: quantiles(t, n=10)[0],
    }
    for name, measure in measures.items():
        a, b = measure(ours), measure(plain)
        print(f"{layout}, {name}: {1000 * a:.1f} ms against a plain {1000 * b:.1f} ms, {a / b - 1:+.1%}")
    record(f"Mean step: {layout}", "ms", {"endospore": 1000 * fmean(ours), "plain loop": 1000 * fmean(plain)})


CASES = {
    "small": lambda: [recovery(f"1M parameters, {n} ranks", n, SMALL, 5, 20) for n in (2, 4)],
    "large": lambda: [
        recovery(f"1 GB of state, 2 ranks, {when}", 2, LARGE, 3, 12, "--standby", after=after)
        for when, after in (("while a save is written", 2), ("between saves", 6))
    ],
    "setup": slow_setup,
    "fsdp": lambda: recovery("FSDP2, 1M parameters, 2 ranks", 2, SMALL, 5, 20, "--fsdp"),
    "random": lambda: [random_kills("DDP", 20), random_kills("FSDP2", 20, "--fsdp")],
    "overhead": lambda: [overhead("DDP", 4, 28), overhead("FSDP2", 4, 28, "--fsdp")],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", choices=[[], *CASES], help="by default, all")
    for case in parser.parse_args().cases or CASES:
        CASES[case]()
