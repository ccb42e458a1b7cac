"""Ranks vote once between any two boundaries. When all have, they get their orders and go on."""

from __future__ import annotations

from msgspec.structs import replace

from endospore.recovery.protocol import faults
from endospore.recovery.protocol import messages as m
from endospore.recovery.protocol import node_messages as n
from endospore.recovery.protocol.run_state import RunState
from endospore.recovery.protocol.tally import Reports, Tally
from endospore.recovery.protocol.trends import AUDIT_BUDGET, snapshot_gap_s


def on_votes(run: RunState, vote: m.Vote, group: n.AlikeVotes) -> None:
    workers = run.workers
    run.schedule.save_requested |= vote.save
    if workers.recovery and workers.recovery.interrupted:
        return
    votes = workers.votes
    first = votes.common[0] if votes.common else vote
    if first is vote or (first.point == vote.point and first.purpose == vote.purpose):
        votes.add(vote, group)
        if not votes.missing:
            count(run)
    else:
        _on_parted_ways(run, group.first, _place(vote.purpose, vote.point))


def on_heartbeat(run: RunState, rank: int, beat: m.Heartbeat) -> None:
    """End the job if a heartbeat shows that a rank has more batches than those that have voted."""
    votes = run.workers.votes
    if not (votes.common and beat.toward and beat.generation == run.generation):
        return
    first = votes.common[0]
    if (
        first.purpose in ("leave", "call", "close")
        and beat.toward >= first.point
        and rank not in votes.by_rank()
    ):
        _on_parted_ways(run, rank, _place("gate", beat.toward))


def on_reports(run: RunState, group: n.AlikeReports) -> None:
    workers, reports = run.workers, run.workers.reports
    reports.add(group)
    if group.step > run.schedule.highest:
        run.schedule.highest = group.step
    if not reports.missing:
        workers.reports = Reports(run.size)
        duration_s, metrics = run.now - workers.step_began, reports.mean_metrics()
        run.watchdog.note_step(duration_s)
        run.watchdog.note_all_heard(run.now)
        workers.trends.note_step(metrics, duration_s)
        _commit(run, group.step, duration_s, metrics)
        for slow, factor in workers.trends.new_stragglers(reports.work_s).items():
            run.log("straggler", rank=slow, step=group.step, factor=factor)


def count(run: RunState) -> None:
    """Answer the votes if all are in, unless they show a fault or the ranks are to stay paused."""
    workers = run.workers
    if (votes := workers.votes).missing:
        return
    schedule, before = run.schedule, run.replicas.lowest
    purpose, offer = votes[0].purpose, votes[0].offers
    if purpose in ("gate", "leave", "hold") and not _examine(run, votes):
        return
    save_first = bool(offer and schedule.is_unsaved(offer) and all(v.offers for v in votes.common))
    if (orders := m.Orders() if save_first else _orders(run, votes)) is None:
        return
    workers.votes = Tally(run.size)
    run.watchdog.note_all_heard(run.now)
    if purpose != "gate":
        workers.step_began = run.now
    answer = m.Proceed(orders, schedule.kept, save_first)
    if purpose == "ready" or run.replicas.lowest is not before:
        for replicas in reversed(run.replicas.on_hosts()):
            run.send(replicas.on_host, replace(answer, replicas=replicas))
    else:
        run.send(range(run.size), answer)
    if orders.exit or (purpose == "close" and not save_first):
        run.log("end", step=schedule.committed, stopped=orders.exit)
        run.folders.pop(run.ordinal, None)
        run.closed = True
        run.await_workers()


def _examine(run: RunState, votes: Tally) -> bool:
    """Look at what the votes say of a boundary's state. Returns False if that amounts to a fault."""
    workers, point, factor = run.workers, votes[0].point, run.config.spike_factor
    if cause := next((vote.inexact for vote in votes.common if vote.inexact), ""):
        _overrule(run, cause)
    if any(vote.bad for vote in votes.common):
        faults.reject(run)
        return False
    if factor and (spike := workers.trends.spike(votes, factor)):
        faults.reject(run).spike = m.LocalFault("bad-step", spike[1]), [spike[0]]
        return False
    difference = run.replicas.split(votes)
    _note_snapshots(run, votes, point, parted=difference is not None)
    if point == m.Point(1) and votes[0].parts:
        run.replicas.start_over(votes)
    can_redo = bool(run.supervision and workers.plan and not workers.plan.fresh)
    match run.drift.judge(votes, difference, restored=workers.restored or 0, can_redo=can_redo):
        case "warn", message:
            run.log("warning", message=message)
        case "doubt" | "inexact" as verdict, cause:
            _overrule(run, cause, "may not be" if verdict == "doubt" else "is not")
        case "redo", detail:
            run.replicas.undo_split()
            faults.on_fault(run, m.LocalFault("corruption", detail), [0], response="restart")
        case "give-up", reason:
            faults.interrupt(run).give_up = reason
    return workers.recovery is None


def _overrule(run: RunState, cause: str, verb: str = "is not") -> None:
    """Log what only the steps after a recovery could show."""
    run.log("warning", message=f"the run {verb} exact: {cause}", cause=cause, overrules=True)


def _note_snapshots(run: RunState, votes: Tally, point: m.Point, *, parted: bool) -> None:
    """Mark a snapshot as kept once every rank has sealed it, unless its replicas had differed."""
    schedule, taken = run.schedule, votes.common[0].snapshot
    schedule.sealing = any(vote.sealing for vote in votes.common)
    if parted:
        schedule.parted = point
    elif taken and taken != schedule.kept and all(vote.snapshot == taken for vote in votes.common):
        is_sound = taken == point or schedule.parted is None or taken > schedule.parted
        if is_sound:
            schedule.kept, run.workers.kept_at = taken, run.now


def _orders(run: RunState, votes: Tally) -> m.Orders | None:
    match votes[0].purpose:
        case "ready":
            return _on_ready(run, votes)
        case "hold":
            return run.schedule.after_hold()
        case "leave":
            return run.schedule.after_leave()
        case "gate":
            return _on_gate(run, votes)
    return m.Orders()


def _on_gate(run: RunState, votes: Tally) -> m.Orders:
    workers = run.workers
    workers.gate_votes, workers.gate_s = votes, run.now - workers.step_began
    snapshot_every = run.config.snapshot_every or _affordable_snapshot_interval(run, votes)
    is_redone = run.drift.limit == run.schedule.committed  # Audited as before, to be comparable.
    audit_every = 1 if is_redone else workers.trends.steps_in(votes.audit_s / AUDIT_BUDGET, workers.gate_s)
    return run.schedule.after_gate(snapshot_every, audit_every)


def _affordable_snapshot_interval(run: RunState, votes: Tally) -> int:
    workers, cost_s = run.workers, votes.snapshot_s
    between_s = run.history.between_rollbacks_s(run.now)
    gap_s = snapshot_gap_s(cost_s, replicated=run.replicas.all_have_a_twin, between_rollbacks_s=between_s)
    every = workers.trends.steps_in(gap_s, workers.gate_s)
    # Work between steps counts too, and a young run gets some snapshots in advance.
    is_overdue = run.now - workers.kept_at > 2 * gap_s
    return 1 if every == 1 or is_overdue or workers.trends.advance(cost_s) else every


def _on_ready(run: RunState, votes: Tally) -> m.Orders:
    """Log the restore that every rank has finished, and return the orders for its boundary."""
    workers, point, schedule = run.workers, votes[0].point, run.schedule
    plan = workers.plan
    assert plan is not None
    workers.restored = point.step
    workers.kept_at = run.now if point == schedule.kept else workers.kept_at
    run.history.note_restored()
    run.replicas.restore(votes, from_records=plan.source == "checkpoint")
    if plan.source == "checkpoint":
        schedule.note_saved(point)
        run.log("restored", step=point.step)
    elif point.step > schedule.committed:  # A rank died with its report of the step unsent.
        _commit(run, point.step, workers.gate_s, workers.gate_votes.mean_metrics())
    cause = next((vote.inexact for vote in votes.by_rank().values() if vote.inexact), "")
    lost = max(0, schedule.committed - point.step)
    if times := run.history.end_outage(plan.time, run.now, rolled_back=plan.source != "live"):
        outcome = {"steps_lost": lost, "exact": not cause, "cause": cause}
        run.log("recovered", source=plan.source, step=point.step, **outcome, **times)
    elif cause:
        run.log("warning", message=f"the resume is not exact: {cause}", cause=cause)
    return schedule.after_restore(point)


def _commit(run: RunState, step: int, duration_s: float, metrics: dict[str, float]) -> None:
    run.schedule.point, run.workers.step_began = m.Point(step), run.now
    run.history.attempts.pop(step, None)
    run.log("step", step=step, duration_s=duration_s, metrics=metrics)


def _on_parted_ways(run: RunState, rank: int, place: str) -> None:
    first, vote = next(iter(run.workers.votes.by_rank().items()))
    faults.interrupt(run).give_up = (
        f"rank {first} is at {_place(vote.purpose, vote.point)}, but rank {rank} is at {place}. "
        "Every rank must get the same number of batches and make the same calls"
    )


def _place(purpose: m.Purpose, point: m.Point) -> str:
    places = {
        "leave": f"the end of its data after step {point.step}",
        "call": f"the end of a job.call after step {point.step}",
        "close": "the end of the job",
    }
    return places.get(purpose, f"step {point.step + 1}")
