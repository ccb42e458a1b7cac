"""The one place where a job's decisions are made.

Each input goes to one of four modules, whose functions read and change the `RunState`: `joining`, `voting`,
`faults` and `giving_up`. Each calls only those after it. A step costs three messages a node, and a recovery
at most five a rank.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from endospore.recovery.protocol import faults, giving_up, joining, voting
from endospore.recovery.protocol import messages as m
from endospore.recovery.protocol import node_messages as n
from endospore.recovery.protocol.actions import Action
from endospore.recovery.protocol.run_state import RunState


class Coordinator(RunState):
    """Each method takes one input and the time, and returns the actions that follow from it."""

    @property
    def state(self) -> str:
        workers = self.workers
        if workers.plan is None:
            return "ended" if workers.job is None and self.closed else "starting"
        if workers.recovery or workers.restored is None:
            return "recovering"
        if self.schedule.stopping:
            return "stopping"
        if self.schedule.paused:  # Any other full count of votes is answered at once.
            return "pausing" if workers.votes.missing else "paused"
        return "training"

    @property
    def job_is_open(self) -> bool:
        return self.workers.job is not None

    @property
    def alert_from(self) -> float:
        """From when it looks for hangs, and so needs heartbeats. While steps go by, that stays ahead."""
        is_training = self.workers.restored is not None and not self.workers.recovery
        return self.watchdog.stall_time if is_training else -math.inf

    @property
    def awaited(self) -> int:
        """How many ranks have yet to vote or report, in a round that others have begun."""
        missing = min(self.workers.votes.missing, self.workers.reports.missing)
        return missing if missing < self.size else 0

    def is_alert(self, now: float) -> bool:
        return now >= self.alert_from

    def receive_alike(self, group: n.AlikeVotes | n.AlikeReports, now: float) -> list[Action]:
        """Like `receive` for each of the ranks."""
        self.now = now
        if self.over or self.workers.evicted:
            ranks = range(group.first, group.end)
            return [action for rank in ranks for action in self.receive(rank, group.of_rank(rank), now)]
        if isinstance(group, n.AlikeVotes):
            if (vote := n.decode_vote(group.common)).stop:
                self._obey("stop")
            if vote.generation == self.generation:
                voting.on_votes(self, vote, group)
        elif group.generation == self.generation:
            voting.on_reports(self, group)
        return self._flush()

    def receive_heard(self, heard: n.Heard, now: float) -> list[Action]:
        """Like `receive`, for a heartbeat that its node has kept for a while."""
        self.now = now
        if not self.over and heard.rank in self.workers.pids and heard.rank not in self.workers.evicted:
            if heard.beat.stop:
                self._obey("stop")
            self.watchdog.hear_relayed(heard, now)
            voting.on_heartbeat(self, heard.rank, heard.beat)
        return self._flush()

    def receive(self, rank: int, message: m.FromWorker, now: float) -> list[Action]:
        self.now = now
        if self.over or rank in self.workers.evicted:  # A hung worker can come to life while it is killed.
            return []
        if isinstance(message, (m.Vote, m.Heartbeat)) and message.stop:
            self._obey("stop")
        match message:  # The most frequent come first.
            case m.Vote() if message.generation == self.generation:
                voting.on_votes(self, message, n.AlikeVotes.of(rank, message))
            case m.Finished() if message.generation == self.generation:
                voting.on_reports(self, n.AlikeReports.of(rank, message))
            case m.Heartbeat() if rank in self.workers.pids:
                self.watchdog.hear(rank, message, now)
                voting.on_heartbeat(self, rank, message)
            case m.Hello():
                joining.on_hello(self, rank, message)
            case m.Opened(folder) if not self.workers.plan:
                joining.on_opened(self, folder)
            case m.Standby():
                self.workers.allows_standby = not self.ordinal  # No replacement reaches a later job.
            case m.Halt() if message.generation == self.generation:
                faults.on_halt(self, rank, message)
            case m.SaveDone():
                self.schedule.note_saved(message.point)
                self.log("saved", step=message.point.step, stall_s=message.stall_s)
            case m.Salvaged():
                giving_up.on_salvaged(self, rank, message)
        return self._flush()

    def died(self, ranks: Sequence[int], cause: str, now: float, *, alone: bool = True) -> list[Action]:
        """A worker or a node's workers are gone. Unless `alone`, the others' process group goes with them."""
        self.now = now
        if not self.over:
            faults.on_death(self, ranks, cause, alone=alone)
        return self._flush()

    def regroup(self, without: Sequence[int], now: float) -> list[Action]:
        """Save what the ranks hold and have them all restarted. Those `without` are dead for good."""
        self.now = now
        if not self.over:
            recovery = faults.interrupt(self)
            recovery.regrouping = True
            faults.write_off(self, recovery, without)
        return self._flush()

    def take_over(self, known: joining.Inheritance, now: float) -> None:
        """Go on with the workers of a lost coordinator."""
        self.now = now
        joining.take_over(self, known)

    def resize(self, size: int) -> None:
        """Change the number of ranks, while there are no workers."""
        self.size = size
        self.forget_replicas()
        self.await_workers()

    def left(self, rank: int, now: float) -> list[Action]:
        """Take note that a worker has ended with status 0."""
        self.now = now
        joining.on_exit(self, rank)
        return self._flush()

    def command(self, command: m.Command, now: float) -> list[Action]:
        self.now = now
        self._obey(command)
        return self._flush()

    def overslept(self, now: float) -> None:
        """Count no silence up to now against any rank, since the coordinator itself was not running."""
        self.watchdog.excuse_all(now)

    def tick(self, now: float) -> list[Action]:
        self.now = now
        if self.ending and now > self.ending[0] and not self.over:
            giving_up.end_run(self, self.ending[1])
        elif self.workers.job and not (self.over or self.ending) and self.is_alert(now):
            faults.look_for_hangs(self)
        return self._flush()

    def _obey(self, command: m.Command) -> None:
        if command == "stop" and self.schedule.stopping:
            return
        self.log(command, step=self.schedule.committed)
        match command:
            case "pause" | "resume":
                self.schedule.paused = command == "pause"
            case "save":
                self.schedule.save_requested = True
            case "stop":
                self.schedule.stopping = True
        if not self.workers.recovery:
            voting.count(self)

    def _flush(self) -> list[Action]:
        actions, self.actions = self.actions, []
        return actions
