"""The coordinator's server in this process, under simulated ranks in another, with steps of one second."""

import contextlib
import multiprocessing
import queue
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from results import record

from endospore.events import kinds
from endospore.host.limits import raise_open_files_limit
from endospore.recovery.protocol.policy import Supervision
from endospore.recovery.rpc.server import Server

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.recovery.crowd import TOKEN, Crowd

WARM_UP, STEPS = 3, 10
MOST_WITHOUT_RELAYS = 4096  # With more, a step of one second takes the server several.


def simulate(port, size, relayed, pipe):
    crowd = Crowd(port, size, relayed=relayed)
    for number in range(WARM_UP + STEPS):
        if number == WARM_UP:
            crowd.counts.clear()
        crowd.step(paced=True)
    pipe.send({name: count / STEPS for name, count in crowd.counts.items()})
    pipe.recv()


def measure(size, relayed):
    """The server thread's median CPU time from one step's end to the next, and a step's traffic."""
    ends = queue.SimpleQueue()

    def note(event):
        if isinstance(event, kinds.StepEvent):
            ends.put(time.thread_time())

    supervision, context = Supervision(max_restarts=0), multiprocessing.get_context("spawn")
    with contextlib.closing(
        Server(size, TOKEN, host="127.0.0.1", supervision=supervision, on_event=note)
    ) as server:
        for rank in range(size):
            server.admit(rank, 1)
        ours, theirs = context.Pipe()
        ranks = context.Process(target=simulate, args=(server.port, size, relayed, theirs), daemon=True)
        ranks.start()
        clock = [ends.get(timeout=300) for _ in range(WARM_UP + STEPS)][WARM_UP - 1 :]
        counts = ours.recv()
        ours.send(None)
        ranks.join(60)
    return 1000 * median(after - before for before, after in pairwise(clock)), counts


def coordinator(sizes):
    raise_open_files_limit()
    print("| Ranks | Connections | CPU a step | Messages in | Messages out | Bytes in | Bytes out |")
    print("| ---: | --- | ---: | ---: | ---: | ---: | ---: |")
    for size in sizes:
        figures = {}
        for name, relayed in (("One a node", True), ("One a rank", False)):
            if size > MOST_WITHOUT_RELAYS and not relayed:
                continue
            figures[name], counts = measure(size, relayed)
            traffic = (counts[f"{unit}_{way}"] for unit in ("messages", "bytes") for way in ("in", "out"))
            cells = " | ".join(f"{count:,.0f}" for count in traffic)
            print(f"| {size:,} | {name} | {figures[name]:.1f} ms | {cells} |", flush=True)
        record(f"The coordinator's CPU a step at {size:,} ranks", "ms", figures)
