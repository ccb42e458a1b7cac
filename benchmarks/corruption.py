"""How much silent corruption is found, and what looking costs.

    python benchmarks/corruption.py [bits] [wide] [rates] [overhead] [alarms] [--flips N] [--steps N]

A flip changes one bit of one random element of one random product of a GPT's training step.
"""

import argparse
import contextlib
import functools
import logging
import math
import random
import statistics
import sys
import time
from pathlib import Path

import torch
from results import record
from torch.nn import functional

from endospore.demo.gpt import CONTEXT, GPT
from endospore.diagnostics import SdcConfig, sdc_detect
from endospore.diagnostics.sdc import replica_check
from endospore.pytorch.tracing import matmuls

sys.path.append(str(Path(__file__).parents[1]))
from tests.diagnostics.faults import damaging, flip

VOCABULARY = 96
PRODUCTS = 27  # In a step of two blocks.
RATES = (1, 2, 5, 20, 100)
TYPES = {"float32": 32, "bfloat16": 16}


class Training:
    """A GPT that learns arithmetic progressions, so that its weights and gradients are not noise."""

    def __init__(self, dtype, *, width, batch, depth=2):
        torch.manual_seed(0)
        self.model, self.dtype, self.batch = GPT(VOCABULARY, width=width, depth=depth), dtype, batch
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3, fused=True)

    def passes(self):
        start, stride = torch.randint(VOCABULARY, (2, self.batch, 1))
        tokens = (start + stride % 7 * torch.arange(CONTEXT + 1)) % VOCABULARY
        self.optimizer.zero_grad()
        with torch.autocast("cpu", enabled=self.dtype == "bfloat16"):
            functional.cross_entropy(self.model(tokens[:, :-1]).mT, tokens[:, 1:]).backward()

    def step(self, check=None):
        with check or contextlib.nullcontext():
            self.passes()
        self.optimizer.step()

    def detector(self, every=1):
        return sdc_detect(self.model, config=SdcConfig(every=every))


def flipped(work, detector, draw, bit, products=PRODUCTS):
    """Returns whether the flip was found, whether it was over 1% of the product's RMS, and whether finite."""
    which, change = draw.randrange(products), []

    def damage(result, count):
        if count == which:
            scale = result.float().square().mean().sqrt().item()
            before, after = flip(result, draw.randrange(result.numel()), bit)
            change.extend((not abs(after - before) <= scale / 100, math.isfinite(after)))

    with damaging(matmuls.OPERATORS, damage), detector.step() as found:
        work()
    return bool(found), *change


def warmed(dtype, **sizes):
    training = Training(dtype, **sizes)
    for _ in range(20):
        training.step()
    return training


def bits(options):
    draw = random.Random(0)
    for dtype, width in TYPES.items():
        training, everything = warmed(dtype, width=64, batch=2), []
        detector = training.detector()
        print(f"\n| {dtype} bit | Found | Over 1% of scale | Found of those |\n| --- | --- | --- | --- |")
        for bit in range(width):
            trials = [flipped(training.passes, detector, draw, bit) for _ in range(options.flips)]
            large = [found for found, matters, _ in trials if matters]
            share = f"{statistics.mean(large):.0%}" if large else ""
            found = statistics.mean(trial[0] for trial in trials)
            print(f"| {bit} | {found:.0%} | {len(large) / len(trials):.0%} | {share} |")
            everything += trials
        summarize(dtype, everything)


def wide(options):
    """Rounding hides more in a long sum. These flips are of the bits around the 1% mark."""
    draw, layer = random.Random(2), torch.nn.Linear(4096, 4096)
    detector = sdc_detect(layer, config=SdcConfig(every=1))
    work = functools.partial(layer, torch.randn(8, 4096))
    trials = [flipped(work, detector, draw, draw.randrange(17, 20), 1) for _ in range(options.flips // 2)]
    summarize("one float32 layer of 4096 by 4096", trials)


def summarize(title, trials):
    large = [(found, finite) for found, matters, finite in trials if matters]
    found, finite = map(sum, zip(*large, strict=True))
    print(f"{title}: {found} of {len(large)} flips over 1% were found; {len(large) - finite} were not finite")


def rates(options):
    """One flip of the sign or the exponent in every step, as from a device that has gone bad."""
    draw, training = random.Random(1), warmed("float32", width=64, batch=2)
    print("\n| every | Flips found |\n| --- | --- |")
    for every in RATES:
        detector = training.detector(every)
        found = [flipped(training.passes, detector, draw, draw.randrange(23, 32))[0] for _ in range(500)]
        print(f"| {every} | {statistics.mean(found):.1%} |")


def overhead(options):
    """Checked and plain steps take turns. A checked one also fingerprints the state, as replicas do."""
    print(f"\n| Model | Step | {' | '.join(f'every={every}' for every in RATES)} |\n{'| --- ' * 7}|")
    for width, turns in ((96, 40), (256, 20), (768, 8)):
        training = Training("float32", width=width, batch=16)
        always, never = training.detector(), training.detector(10**9)
        times = {None: [], never: [], always: []}
        for _ in range(turns):
            for detector, taken in times.items():
                began = time.perf_counter()
                training.step(detector and detector.step())
                for parameter, state in training.optimizer.state.items() if detector is always else ():
                    list(map(replica_check.fingerprint, (parameter, state["exp_avg"], state["exp_avg_sq"])))
                taken.append(time.perf_counter() - began)
        plain, unchecked, checked = (statistics.median(taken[1:]) for taken in times.values())
        costs = (f"{(checked - plain) / every / plain:.1%}" for every in RATES)
        print(f"| width {width} | {plain * 1e3:.0f} ms | {' | '.join(costs)} |", end="")
        print(f" (a step that is not checked: {unchecked / plain - 1:+.1%})")
        figures = {"plain PyTorch": plain, "endospore, checking for corruption": checked}
        record(f"A step of a GPT of width {width}", "s", figures)


def alarms(options):
    for dtype in TYPES:
        training = Training(dtype, width=32, batch=2, depth=1)
        detector = training.detector()
        for _ in range(options.steps):
            training.step(detector.step())
        print(f"{dtype}: {len(detector.findings)} false alarms in {options.steps:,} checked steps")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (bits, wide, rates, overhead, alarms)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--flips", type=int, default=100, help="for each bit")
    parser.add_argument("--steps", type=int, default=10_000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("endospore").disabled = True
    for name in options.parts:
        parts[name](options)
