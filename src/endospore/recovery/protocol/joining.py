"""Workers open a job and are welcomed: all together at first, and later each replacement by itself.

To a coordinator that takes over from a lost one, survivors come as replacements do.
"""

from __future__ import annotations

from dataclasses import dataclass

from endospore.recovery.protocol import faults, giving_up
from endospore.recovery.protocol import messages as m
from endospore.recovery.protocol.run_state import RunState, SentPlan
from endospore.recovery.protocol.schedule import Schedule


@dataclass(frozen=True, kw_only=True)
class Inheritance:
    """What the nodes know of a run whose head was found lost `headless_s` ago, after `silent_s`.

    Attributes:
        term: How many heads the run has had.
        step: The highest that any rank has recorded, and `saved` that of the newest checkpoint.
        bulk_keys: By rank. They are equal for replicas.
    """

    term: int
    folder: str
    step: int
    saved: int
    bulk_keys: list[str]
    restarts: int
    paused: bool
    headless_s: float
    silent_s: float


def take_over(run: RunState, known: Inheritance) -> None:
    """Begin in the middle of a recovery. The rest comes with the ranks' halts."""
    run.size, run.restarts, run.folders[0] = len(known.bulk_keys), known.restarts, known.folder
    run.generation = known.term * m.NUMBERS_PER_HEAD
    run.schedule = Schedule(
        has_folder=True, point=m.Point(known.step), highest=known.step, saved=known.saved, paused=known.paused
    )
    run.forget_replicas()
    run.replicas.assume(known.bulk_keys)
    run.workers.welcomed, run.workers.plan = True, SentPlan("live", run.now, fresh=False)
    run.history.note_fault(run.now - known.headless_s, known.silent_s)
    faults.interrupt(run)


def on_hello(run: RunState, rank: int, hello: m.Hello) -> None:
    workers = run.workers
    if workers.job is None:
        _open(run, hello)
    workers.pids[rank] = hello.pid
    run.watchdog.hear(rank, m.Heartbeat(run.generation, allowed_s=run.config.timeout_s), run.now)
    # A name made from the clock differs from worker to worker.
    if rank == 0:
        run.folders.setdefault(hello.ordinal, hello.folder)
    folder = run.folders.get(hello.ordinal)
    if workers.welcomed:
        run.send([rank], m.Welcome(run.generation, True, folder))
    elif len(workers.pids) == run.size:
        run.generation, workers.welcomed = run.generation + 1, True
        run.send(range(run.size), m.Welcome(run.generation, False, folder))
    _require_all_ranks(run)


def on_opened(run: RunState, folder: str | None) -> None:
    run.folders[run.ordinal], run.schedule.has_folder = folder, folder is not None
    run.log("start", world_size=run.size)


def on_exit(run: RunState, rank: int) -> None:
    run.exited.add(rank)
    _require_all_ranks(run)


def _open(run: RunState, hello: m.Hello) -> None:
    if hello.ordinal != run.ordinal:
        run.schedule, run.ordinal = Schedule(stopping=run.schedule.stopping), hello.ordinal
        run.forget_replicas()
    run.workers.job, run.schedule.save_every = hello, hello.save_every
    run.schedule.has_folder = (run.folders.get(hello.ordinal) or hello.folder) is not None
    given_s = run.supervision.hang_timeout_s if run.supervision else None
    run.watchdog.start(given_s or hello.config.hang_timeout_s, hello.config.timeout_s, run.now)
    run.watchdog.times_steps_only = hello.attached


def _require_all_ranks(run: RunState) -> None:
    if run.workers.job and run.exited and not run.over:
        giving_up.end_run(
            run, f"rank {min(run.exited)} ended with the job still open. Every rank must run it to its end."
        )
