"""A fault interrupts every rank. Dead ones are replaced, all halt, and a plan returns them to one boundary.

Starting a job is the same thing with no fault. Where there is no plan, `giving_up` takes over.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from endospore.recovery.protocol import giving_up
from endospore.recovery.protocol import messages as m
from endospore.recovery.protocol.actions import Evict, Replace
from endospore.recovery.protocol.planning import RecoveryPlan, RecoveryRound, common_snapshots, groups_to_keep
from endospore.recovery.protocol.policy import Fault, Response, choose_response
from endospore.recovery.protocol.run_state import RunState, SentPlan
from endospore.recovery.protocol.tally import Reports, Tally


def interrupt(run: RunState, lost: Sequence[int] = ()) -> RecoveryRound:
    """End the generation, unless it has ended. Returns the recovery that is under way."""
    workers = run.workers
    run.watchdog.note_progress(run.now)
    recovery = workers.recovery = workers.recovery or RecoveryRound()
    if not recovery.interrupted:
        recovery.interrupted, workers.votes = True, Tally(run.size)
        run.send(workers.pids if workers.welcomed else (), m.Interrupt(run.generation, tuple(lost)))
    return recovery


def reject(run: RunState) -> RecoveryRound:
    """Discard the step at whose gate every rank is waiting. The generation goes on if it is at rest."""
    workers = run.workers
    if any(vote.in_flight for vote in workers.votes.common):
        return interrupt(run)
    run.watchdog.note_progress(run.now)
    workers.recovery, workers.votes = RecoveryRound(), Tally(run.size)
    run.send(range(run.size), m.Reject())
    return workers.recovery


def on_fault(run: RunState, found: m.LocalFault, ranks: list[int], response: Response | None = None) -> None:
    """Log a fault, and interrupt unless it is a rejected step. The policy chooses a missing `response`."""
    step, kind, detail = run.schedule.committed + 1, found.kind, found.detail
    attempts = run.history.attempts
    run.history.note_fault(run.now, 0.0)
    lost = ranks if kind in ("death", "hang") else []
    if kind not in ("death", "hang") and response is None:
        attempts[step] += 1
    fault = Fault(kind=kind, ranks=tuple(ranks), step=step, attempt=attempts[step], detail=detail)
    if response is None:
        policy = run.supervision.policy if run.supervision else None
        response, problem = choose_response(fault, run.config, policy)
        if problem:
            run.log("warning", message=f"the policy was passed over: {problem}")
    run.log("fault", kind=kind, ranks=ranks, step=step, detail=detail, response=response)
    recovery = (kind == "bad-step" and run.workers.recovery) or interrupt(run, lost)
    recovery.faults.append((fault, response))
    if fault.attempt > run.config.max_retries:
        recovery.give_up = f"step {step} failed {fault.attempt} times, lastly on rank {ranks[0]}: {detail}"
    elif response == "abort":
        recovery.give_up = f"the policy is to abort after a {kind} fault on rank {ranks[0]}: {detail}"


def on_death(run: RunState, ranks: Sequence[int], cause: str, *, alone: bool) -> None:
    workers = run.workers
    alone = alone and not (run.closed and workers.job is None)
    for rank in ranks:
        workers.pids.pop(rank, None)
        run.watchdog.forget(rank)
    if unforeseen := [rank for rank in ranks if rank not in workers.evicted]:
        on_fault(run, m.LocalFault("death", cause), unforeseen)
    workers.evicted.difference_update(ranks)
    recovery = interrupt(run)
    for rank in ranks:
        recovery.drop_halt(rank)
    point = None if workers.restored is None else run.schedule.point
    deaths = run.history.note_death(ranks, point) if workers.job else 0
    recovery.give_up = recovery.give_up or giving_up.objection_to_replacing(
        run, ranks[0], cause, deaths, point
    )
    # A replacement starts the script from the top. It can neither join a set-up in the middle, nor
    # reach a second Job by itself.
    in_setup = workers.welcomed and workers.plan is None
    if recovery.is_final or not alone or in_setup or (workers.job and workers.job.ordinal):
        write_off(run, recovery, ranks)
        return
    run.restarts += 1
    run.actions += map(Replace, ranks)
    recovery.replaced.update(ranks)
    if workers.welcomed:
        _decide(run, recovery)
    else:
        workers.recovery = None


def write_off(run: RunState, recovery: RecoveryRound, ranks: Iterable[int]) -> None:
    """Go on without waiting for these ranks, or replacing them."""
    recovery.lost.update(ranks)
    if writer := (recovery.writers or set()).intersection(recovery.lost):
        giving_up.on_salvaged(
            run, min(writer), m.Salvaged(problem=f"rank {min(writer)} died while writing it")
        )
    elif recovery is run.workers.recovery:
        _decide(run, recovery)


def look_for_hangs(run: RunState) -> None:
    workers, recovery = run.workers, run.workers.recovery
    if recovery and recovery.writers is not None:
        expected, arrived = set(recovery.writers), set[int]()
    else:
        expected = set(range(run.size)) - (recovery.lost if recovery else set())
        voters = workers.votes.by_rank().keys()
        arrived = {*(recovery.halts if recovery else ()), *voters}
        if run.watchdog.times_steps_only and any(vote.purpose == "close" for vote in workers.votes.common):
            arrived -= voters  # These have ended their script, and wait for nobody.
            expected -= voters
        patience_s = giving_up.LAST_BREATH_WAIT_S + 2 * workers.gate_s
        if recovery and recovery.give_up and run.watchdog.stalled_s(run.now) > patience_s:
            write_off(run, recovery, expected - arrived)
            return
    if workers.evicted or (run.supervision is None and run.size == 1):
        return
    for rank, evidence in run.watchdog.culprits(expected, arrived, run.now).items():
        run.history.note_fault(run.now, run.watchdog.hung_s(rank, run.now))
        run.workers.evicted.add(rank)
        run.watchdog.note_eviction()
        on_fault(run, m.LocalFault("hang", evidence), [rank])
        interrupt(run).drop_halt(rank)
        if run.supervision:
            run.actions.append(Evict(rank))
        else:
            on_death(run, [rank], evidence, alone=True)


def on_halt(run: RunState, rank: int, halt: m.Halt) -> None:
    workers = run.workers
    recovery = workers.recovery = interrupt(run) if halt.failed else workers.recovery or RecoveryRound()
    recovery.add_halt(rank, halt)
    run.schedule.highest = max(run.schedule.highest, halt.highest)
    reached = [halt.completed, *(point.step for point, _ in halt.records)]
    run.schedule.completed[rank] = max(run.schedule.completed[rank], *reached)
    if halt.needs == "exit":
        recovery.give_up = recovery.give_up or f"rank {rank} {halt.detail}"
    _decide(run, recovery)


def _decide(run: RunState, recovery: RecoveryRound) -> None:
    """Once every rank that matters has halted, go on or give up."""
    if recovery.writers is not None or run.over or run.ending:
        return
    if not recovery.needs_fresh_workers:
        if len(recovery.halts) < run.size:
            return
    elif run.workers.plan and not recovery.accounts_for(run.size):
        return  # Those that have trained may hold state to save.
    if recovery.needs == {"reconnect"} and not recovery.needs_fresh_workers:
        run.generation += 1
        recovery.interrupted = False
        for places, ranks in groups_to_keep(recovery.halts).items():
            run.send(ranks, m.RankPlan(run.generation, None, keep_groups=places))
        for rank in range(run.size):
            recovery.drop_halt(rank)
        return
    keepers = run.history.retry_with_variables(recovery, run.schedule.committed + 1)
    if (complaint := recovery.complaint()) and not keepers:
        on_fault(run, *complaint)
        if complaint[0].kind == "corruption":
            run.replicas.undo_split()
    if "skip" in recovery.responses:
        run.schedule.skips[run.schedule.point] += 1
    limit = run.drift.limit if run.workers.plan is None else None
    if plan := recovery.plan(run.replicas.lowest, run.schedule.committed, limit):
        _send_plan(run, recovery, plan, set(keepers))
    else:
        giving_up.abandon(run, interrupt(run) if complaint else recovery)


def _send_plan(run: RunState, recovery: RecoveryRound, plan: RecoveryPlan, keepers: set[int]) -> None:
    workers, fresh = run.workers, all(halt.fresh for halt in recovery.halts.values())
    run.generation += recovery.interrupted
    workers.recovery, workers.restored, workers.reports = None, None, Reports(run.size)
    workers.plan = SentPlan(plan.source, run.now, fresh)
    run.watchdog.note_progress(run.now)
    held = set() if plan.source == "checkpoint" else common_snapshots(recovery.halts)
    run.schedule.kept = max((at for at in held if at <= plan.point), default=None)
    newest = min(halt.checkpoint for halt in recovery.halts.values())
    if run.schedule.is_awaiting_save(newest):  # It was committed, and a death came before the report.
        run.schedule.saved = newest
        run.log("saved", step=newest)
    receivers = defaultdict[int, tuple[int, ...]](tuple)
    for receiver, donor in plan.donors.items():
        receivers[donor] += (receiver,)
    common = m.RankPlan(
        run.generation, plan.source, plan.point, replay=not fresh, highest=run.schedule.highest
    )
    special = plan.donors.keys() | receivers.keys() | keepers
    own: dict[int, m.RankPlan] = {}
    for places, ranks in groups_to_keep(recovery.halts).items():
        by_progress = defaultdict[int, list[int]](list)
        for rank in ranks:  # No step commits anywhere until every rank has completed the one before.
            by_progress[max(run.schedule.completed[rank], common.highest - 1)].append(rank)
        for completed, members in by_progress.items():
            alike = replace(common, keep_groups=places, completed=completed)
            run.send((rank for rank in members if rank not in special), alike)
            own |= dict.fromkeys(special.intersection(members), alike)
    for rank in sorted(special, reverse=True):
        transfer = replace(own[rank], donor=plan.donors.get(rank), receivers=receivers[rank])
        run.send([rank], replace(transfer, keep_variables=rank in keepers))
