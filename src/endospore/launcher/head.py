"""The launcher that leads a run. It hosts the store and the coordinator, and tells the nodes what to do."""

from __future__ import annotations

import contextlib
import itertools
import signal
import socket
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from endospore.errors import CheckpointError, EndosporeError
from endospore.events import Event, kinds
from endospore.events.wording import describe
from endospore.launcher import launcher_messages as m
from endospore.launcher import output
from endospore.launcher.head_lock import HeadLock, HeadRecord
from endospore.launcher.head_search import Claim
from endospore.launcher.last_breath import write_last_breath
from endospore.launcher.launch_config import LaunchConfig
from endospore.launcher.membership import Membership
from endospore.launcher.node import Node
from endospore.launcher.store import Store
from endospore.launcher.takeover import Takeover
from endospore.recovery.protocol.actions import EndRun, Evict, ProcessAction, Replace, RestartAll
from endospore.recovery.protocol.messages import NUMBERS_PER_HEAD, RESUME_ME
from endospore.recovery.protocol.policy import Supervision
from endospore.recovery.rpc.event_loop import EventLoop
from endospore.recovery.rpc.server import Server
from endospore.recovery.state.job_state import INHERITANCE_WAIT_S

Send = Callable[[m.Order], object]

_TERM_GRACE_S = 1.0  # Between SIGTERM and SIGKILL when a run fails.
_CONFIRM_S = 1.0
_DEATH_REPORT_S = 0.5  # For the report of a death to arrive after the errors that it caused.


class Head:
    """Leads a run as a series of attempts. Each starts all ranks, and ends by killing all workers.

    Args:
        endpoint: Where other launchers reach this one.
        claim: Given if it takes over from a lost head, in the middle of that one's attempt.
        give_way: Called once, if another launcher turns out to have taken over from this one.
    """

    def __init__(
        self,
        config: LaunchConfig,
        loop: EventLoop,
        stack: contextlib.ExitStack,
        node: Node,
        store_listener: socket.socket,
        endpoint: tuple[str, int],
        claim: Claim | None,
        give_way: Callable[[], object],
    ) -> None:
        self._config, self._loop, self._node, self._give_way = config, loop, node, give_way
        self._endpoint, self._lock = endpoint, claim.lock if claim else None  # It needs the run's folder.
        record = claim.record if claim else HeadRecord(0, node.name, endpoint, 0, [])
        stack.callback(self._step_down)
        host = store_listener.getsockname()[0]
        self._store = stack.enter_context(contextlib.closing(Store(store_listener)))
        self._server = Server(
            config.workers,
            config.token,
            host=host,
            supervision=Supervision(
                max_restarts=config.max_restarts, hang_timeout_s=config.hang_timeout_s, policy=config.policy
            ),
            on_action=partial(loop.soon, self._act),
            on_event=self._hear_event,
        )
        stack.callback(self._server.close)
        self._coordinator = self._server.coordinator
        self._membership = Membership(config.rendezvous, time.monotonic(), record.version, record.placed)
        self._placement = self._membership.placement
        self._nodes: dict[str, Send] = {}
        self._numbers = itertools.count(record.term * NUMBERS_PER_HEAD + 1)
        self._attempt = 0
        self._running = self._regrouping = self._spares_are_due = self._finished = False
        self._working: set[int] = set()
        self._wanted: set[int] = set()  # Ranks that wait for a node to be started on.
        self._statuses: dict[int, int] = {}
        self._clearing: set[str] = set()
        self._holding_output: set[str] = set()
        self._in_job = False
        self._ending: tuple[int, str] | None = None
        self._takeover = claim and Takeover(config, node, claim)
        self._is_passed_over = False

    @property
    def is_unused(self) -> bool:
        """Whether it has neither started a worker nor taken over any."""
        return not (self._attempt or self._lock or self._ending)

    # Nodes.

    def admit(self, join: m.Join, send: Send) -> bool:
        """Add a node, or tell it why it cannot join and return False."""
        if self._nodes and (objection := self._membership.objection(join) or self._other_program(join)):
            output.remark(f"turned away the launcher at {join.address[0]}, and told it: {objection}")
            send(m.Remark(objection))
            send(m.Finish(2))
            return False
        self._nodes[join.node] = send
        self._membership.add(join, time.monotonic())
        if self._config.rendezvous.has_peers:
            send(self._node.info)
        is_placed = self._membership.has_ranks(join.node)
        if self._takeover and is_placed:
            self._takeover.survivors[join.node] = dict(join.survivors or {})
            return True
        if self._config.rendezvous.has_peers:
            self._server.log("node-joined", host=join.address[0], nodes=self._membership.present)
        if join.survivors is not None:  # Its workers count as dead. If it has its ranks, its slots serve.
            self._clearing.add(join.node)
            send(m.Clear(patience_s=0, unplaced=not is_placed))
        if is_placed:
            self._announce_placement()
        return True

    def _other_program(self, join: m.Join) -> str | None:
        """Say how a node's program differs from ours, if it does.

        The script is read anew, so that one edited on a shared disk keeps no replacement out.
        """
        if join.program == (ours := self._config.program.identity()):
            return None
        return (
            f"this launcher runs {join.program}, but the one at the endpoint runs {ours}. All nodes need the "
            "same script and arguments, and another run needs another --rdzv-endpoint."
        )

    def lose(self, node: str, cause: str, silent_s: float) -> None:
        """Remove a node. Its ranks count as dead since it fell silent."""
        slot = next((slot for slot in self._placement.nodes if slot.node == node), None)
        del self._nodes[node]
        if self._takeover:
            self._takeover.survivors.pop(node, None)
        self._clearing.discard(node)
        self._note_holding(node, holding=False)
        self._membership.remove(node, time.monotonic())
        if slot is None or not self._confirm_lead():
            return
        self._announce_placement()
        if ranks := [rank for rank in slot.ranks if rank not in self._statuses]:
            self._server.log("node-lost", host=slot.address[0], ranks=ranks, detail=cause)
            self._working.difference_update(ranks)
            if self._running:
                self._report_death(ranks, "its node was lost", silent_s)

    def hear(self, node: str, report: m.Report) -> None:
        match report:
            case m.Cleared():
                self._clearing.discard(node)
            case m.HoldingOutput(holding):
                self._note_holding(node, holding=holding)
            case m.Stop():
                self.request_stop()
            case m.Ended(rank) if self._takeover:
                self._takeover.survivors.get(node, {}).pop(rank, None)
            case m.Failed() | m.Ended() if node in self._clearing:
                pass
            case m.Failed(reason) if self._running:
                self._script_failed(reason)
            case m.Ended(rank) if self._running:
                self._working.discard(rank)
                self._on_worker_end(report)

    def _note_holding(self, node: str, *, holding: bool) -> None:
        (self._holding_output.add if holding else self._holding_output.discard)(node)
        self._server.excuse_ranks(excused=bool(self._holding_output))

    def review(self) -> None:
        """Act on the state of the nodes. The main loop calls this in each turn."""
        if self._takeover and self._takeover.is_due():
            self._resume(self._takeover)
        if self._clearing or self._finished or self._takeover:
            return
        if self._ending:
            self._finish(*self._ending)
            return
        if self._membership.fill_vacancies():
            if not self._confirm_lead():
                return
            self._announce_placement()
        verdict, whole = self._membership.verdict(time.monotonic()), self._membership.is_whole
        stopping = self._coordinator.schedule.stopping
        if not whole and not self._confirm_lead(unless_within_s=_CONFIRM_S):
            return  # The missing nodes have gone on under another head.
        if self._running:
            self._start_wanted()
            if (verdict != "keep" or stopping) if not whole else (verdict == "form" and self._can_grow):
                self._regroup()
        elif stopping and not whole:
            self._end(RESUME_ME, "stopped, with a node missing")
        elif verdict == "give-up":
            rendezvous = self._config.rendezvous
            count = f"only {self._membership.present} of {rendezvous.least_nodes} nodes"
            if rendezvous.allocated_nodes and self._placement.nodes:
                self._end(RESUME_ME, f"{count} are left. Start the run again to resume.")
            else:
                self._end(1, f"{count} are here (see join_timeout in --rdzv-conf)")
        elif verdict == "form" or whole:
            self._begin_attempt(form=verdict == "form")

    @property
    def _can_grow(self) -> bool:
        """Whether the job is training and has a folder, without which a change of size would lose work."""
        return self._coordinator.state == "training" and self._coordinator.schedule.has_folder

    def _regroup(self) -> None:
        if not self._regrouping:
            self._regrouping = True
            self._server.regroup(sorted(set(range(self._placement.size)) - self._working))

    def _begin_attempt(self, *, form: bool) -> None:
        if form:
            if not self._confirm_lead():
                return
            if not self._save_snapshots():
                self._end(1, "the job cannot change its size without losing steps")
                return
            before = self._placement.size
            self._membership.form()
            if not self._confirm_lead():
                return
            self._announce_placement()
            self._server.resize(self._placement.size)
            if before:
                self._server.log("resized", world_size=self._placement.size, nodes=len(self._placement.nodes))
        self._store.clear()
        self._statuses.clear()
        self._attempt += 1
        self._running, self._regrouping, self._wanted = True, False, set(range(self._placement.size))
        self._start_wanted()

    def _announce_placement(self) -> None:
        self._placement = replace(self._membership.placement, serial=next(self._numbers))
        name = self._node.name
        host = next((s.address[0] for s in self._placement.nodes if s.node == name), self._node.address)
        self._tell_placed(m.Assignment(self._placement, name, host, self._store.port, self._server.port))

    def _tell_placed(self, order: m.Order) -> None:
        for slot in self._placement.nodes:
            if slot.node in self._nodes:
                self._nodes[slot.node](order)

    def _tell_all(self, order: m.Order) -> None:
        for send in self._nodes.values():
            send(order)

    # The lead.

    def _confirm_lead(self, *, unless_within_s: float = 0.0) -> bool:
        """Record who has ranks, before anybody is told. If that fails, give way and return False."""
        lock = None if self._is_passed_over else self._lock
        if lock and not lock.confirm(self._membership, unless_within_s=unless_within_s):
            self._is_passed_over = self._finished = True
            self._give_way()
        return not self._is_passed_over

    def _take_lock(self, folder: str) -> None:
        """Lock the run's folder as its head, and tell the nodes, which can then take over."""
        try:
            lock = HeadLock(folder, self._node.info.run)
            lock.begin(self._node.name, self._endpoint, self._membership)
        except CheckpointError as error:
            self._server.log("abort", step=0, reason=(reason := f"cannot lead a run in {folder}: {error}"))
            self._end(1, reason)
        else:
            self._lock = lock
            self._tell_all(replace(self._node.info, folder=folder))

    def _step_down(self) -> None:
        if self._lock:
            self._lock.release(run_has_ended=self._finished and not self._is_passed_over)
        self._is_passed_over = self._finished = True
        self._running = False
        self._nodes.clear()

    def _resume(self, takeover: Takeover) -> None:
        """Finish a takeover: go on with the workers that are back, and count the other ranks as dead."""
        survivors = takeover.rebuild(self._membership.placement, self._store, self._server)
        self._takeover, self._attempt, self._working = None, 1, survivors
        self._running = self._in_job = self._spares_are_due = True
        self._announce_placement()
        if dead := sorted(set(range(self._placement.size)) - survivors):
            self._server.died(dead, "the head was lost", alone=bool(survivors))
        if self._node.is_stopping:
            self.request_stop()

    # Workers.

    def _start_wanted(self) -> None:
        for rank in sorted(self._wanted if not self._regrouping else ()):
            if node := self._placement.home(rank).node:
                self._wanted.remove(rank)
                self._working.add(rank)
                self._server.admit(rank, incarnation := next(self._numbers))
                self._nodes[node](m.Start(rank, incarnation, self._coordinator.restarts))
                self._spares_are_due = True

    def _act(self, action: ProcessAction) -> None:
        match action:
            case Replace(rank) if self._running and rank not in self._working:
                self._wanted.add(rank)
            case Evict(rank) if rank in self._working and (node := self._placement.home(rank).node):
                self._nodes[node](m.KillWorker(rank))
            case Evict(rank) if self._running and rank in self._wanted:  # Its node has taken too long.
                self._regroup()
                self._server.died([rank], "it has no node")
            case RestartAll() if self._running:
                self._clear(patience_s=0)
            case EndRun(reason):
                self._end(1, reason)

    def _clear(self, *, patience_s: float) -> None:
        self._running = False
        self._working.clear()
        for slot in self._placement.nodes:
            if slot.node in self._nodes and slot.node not in self._clearing:
                self._clearing.add(slot.node)
                self._nodes[slot.node](m.Clear(patience_s))

    def _on_worker_end(self, ended: m.Ended) -> None:
        """Act on a worker's end. A script that returns, exits or raises is not run again."""
        rank, status, outcome = ended.rank, ended.status, ended.outcome
        if outcome and outcome.problem:
            self._script_failed(f"rank {rank} {outcome.problem}")
            return
        if outcome and status < 0 and not self._coordinator.job_is_open:
            status = outcome.status  # It was killed on its way out, with its work done.
        if status in (0, RESUME_ME):
            self._statuses[rank] = status
            self._server.left(rank)
            if len(self._statuses) == self._placement.size:
                self._end(max(self._statuses.values()), "")
        elif status > 0 and (outcome or self._config.program.kind == "executable"):
            self._script_failed(f"rank {rank} exited with status {status}")
        else:
            if -status in (signal.SIGTERM, signal.SIGUSR1):
                self.request_stop()
            if self._running:
                self._report_death([rank], output.describe_end(status))

    def _report_death(self, ranks: list[int], cause: str, silent_s: float = 0.0) -> None:
        """Tell the coordinator. Outside a job, ranks that have already met must all restart."""
        alone = self._coordinator.job_is_open or not (self._statuses or self._store.has_group())
        self._server.died(ranks, cause, alone=alone, silent_s=silent_s)

    # Events.

    def _hear_event(self, event: Event) -> None:
        """Hand an event to the main loop. Most steps are left out, as waking it takes a worker's core."""
        if not isinstance(event, kinds.StepEvent) or self._spares_are_due:
            self._loop.soon(self._notice, event)

    def _notice(self, event: Event) -> None:
        if self._is_passed_over:
            return
        coordinator, info = self._coordinator, self._node.info
        if (
            known := replace(info, restarts=coordinator.restarts, paused=coordinator.schedule.paused)
        ) != info:
            self._tell_all(known)
        if isinstance(event, kinds.StartEvent | kinds.EndEvent):
            self._in_job = isinstance(event, kinds.StartEvent)
        if text := describe(event, in_job=self._in_job):
            self._tell_all(m.Remark(text))
        if isinstance(event, kinds.StartEvent) and self._config.rendezvous.has_peers:
            if not self._lock and (folder := self._folder):
                self._take_lock(folder)
        elif isinstance(event, kinds.EndEvent):
            self._tell_placed(m.JobClosed())
        elif isinstance(event, kinds.StepEvent) and self._spares_are_due and not self._wanted:
            self._spares_are_due = False
            standby, saves = coordinator.workers.allows_standby, coordinator.schedule.has_folder
            self._tell_placed(m.Training(self._folder, standby, saves))
        elif isinstance(event, kinds.StopEvent):
            self._tell_all(m.Stopping())
            reason = f"the workers did not stop within {self._config.grace_s:g} s (see --grace-period)"
            self._loop.after(self._config.grace_s, partial(self._fail, reason, stopping=True))
        elif isinstance(event, kinds.RecoveredEvent):
            self._store.forget_generations(before=self._coordinator.generation)

    # Endings.

    def request_stop(self) -> None:
        if self._takeover:
            self._tell_all(m.Stopping())
        elif self._coordinator.state == "starting" and not self._coordinator.schedule.unsaved:
            self._tell_all(m.Stopping())
            self._end(RESUME_ME, "stopped, with no training under way", patience_s=self._config.grace_s)
        else:
            self._server.answer("stop")

    def _script_failed(self, reason: str) -> None:
        """Fail the run. Outside a job the error may come of a peer's death, so wait for a report of one."""
        attempt = self._attempt

        def unless_restarted() -> None:
            if self._running and self._attempt == attempt:
                self._fail(reason)

        if self._coordinator.job_is_open:
            self._fail(reason)
        else:
            self._loop.after(_DEATH_REPORT_S, unless_restarted)

    def _fail(self, reason: str, *, stopping: bool = False) -> None:
        """End the run after a last breath. One that was `stopping` exits as resumable."""
        if not (self._ending or self._finished):
            self._server.log("abort", step=self._coordinator.schedule.committed, reason=reason)
            self._end(RESUME_ME if stopping and self._folder else 1, reason)

    def _end(self, status: int, reason: str, *, patience_s: float = _TERM_GRACE_S) -> None:
        if not self._ending:
            self._ending = status, reason
            self._clear(patience_s=patience_s)

    def _finish(self, status: int, reason: str) -> None:
        if reason and not self._confirm_lead():
            return
        self._finished = True
        if reason:
            self._save_snapshots()
            self._loop.soon(self._tell_all, m.Remark(reason))  # After what the events have to say.
        self._server.flush_log()  # Any node may read it once it is told.
        self._loop.soon(self._tell_all, m.Finish(status))

    @property
    def _folder(self) -> str | None:
        return None if self._coordinator.ordinal else self._server.folder  # Later jobs use no slot files.

    def _save_snapshots(self) -> bool:
        """With every worker gone, save their snapshots if they are new. Returns False if that fails."""
        schedule, folder = self._coordinator.schedule, self._folder
        if folder is None or not schedule.unsaved:
            return True
        try:
            # A node that is cut off may hold the lock, to do the same.
            save = self._node.saver(self._placement)
            last = write_last_breath(save, folder, wait_s=INHERITANCE_WAIT_S, up_to=schedule.committed)
        except EndosporeError as error:
            self._server.log("warning", message=f"no last-breath checkpoint: {error}")
            return False
        if last.written:
            schedule.saved = last.step
            self._server.log("last-breath", step=last.step)
        return True
