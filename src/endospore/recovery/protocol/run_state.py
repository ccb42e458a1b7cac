"""What the coordinator knows of a run, and the actions that it has decided on and not yet handed out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from endospore.recovery.config import RecoveryConfig
from endospore.recovery.protocol import messages as m
from endospore.recovery.protocol.actions import Action, Log, Send
from endospore.recovery.protocol.drift import DriftCheck
from endospore.recovery.protocol.history import FaultHistory
from endospore.recovery.protocol.planning import RecoveryRound
from endospore.recovery.protocol.policy import Supervision
from endospore.recovery.protocol.replica_sets import ReplicaSets
from endospore.recovery.protocol.schedule import Schedule
from endospore.recovery.protocol.tally import Reports, Tally
from endospore.recovery.protocol.trends import Trends
from endospore.recovery.protocol.watchdog import Watchdog


@dataclass(frozen=True)
class SentPlan:
    source: m.Source
    time: float
    fresh: bool  # All who follow it are fresh workers.


@dataclass
class WorkerSet:
    """The workers that opened one job together, and their replacements. A restart of all begins another."""

    votes: Tally
    gate_votes: Tally  # The last step's.
    reports: Reports
    step_began: float
    kept_at: float  # When the newest snapshot became whole, or was returned to.
    job: m.Hello | None = None  # The first one's.
    pids: dict[int, int] = field(default_factory=dict)
    welcomed: bool = False  # Every rank has opened the job, so whoever comes now is a replacement.
    evicted: set[int] = field(default_factory=set)  # Being killed for a hang.
    recovery: RecoveryRound | None = None
    plan: SentPlan | None = None  # The last one.
    restored: int | None = None  # The step that the ranks last returned to, once all have.
    gate_s: float = 0.0  # How long the last step took to reach its gate.
    trends: Trends = field(default_factory=Trends)
    allows_standby: bool = False


class RunState:
    """A run is one launch of a script, which may open several jobs in turn.

    Attributes:
        supervision: None without a launcher.
        now: The time of the input at hand.
        ordinal: How many jobs the script opened before the present one.
        folders: By ordinal, of the jobs that have not ended.
        exited: The ranks whose workers have ended with status 0.
        closed: A job has ended since the workers were last started.
        ending: When to end a failed run at the latest, and why, while the script's own error is awaited.
        over: The run has failed, and nothing more is decided.
    """

    def __init__(self, size: int, supervision: Supervision | None, now: float) -> None:
        self.size, self.supervision, self.now = size, supervision, now
        self.generation = self.restarts = self.ordinal = 0
        self.schedule, self.history, self.watchdog = Schedule(), FaultHistory(now), Watchdog(now)
        self.folders: dict[int, str | None] = {}
        self.exited: set[int] = set()
        self.ending: tuple[float, str] | None = None
        self.closed = self.over = False
        self.actions: list[Action] = []
        self.forget_replicas()
        self.await_workers()

    @property
    def config(self) -> RecoveryConfig:
        return self.workers.job.config if self.workers.job else RecoveryConfig()

    def forget_replicas(self) -> None:
        self.replicas, self.drift = ReplicaSets(self.size), DriftCheck()

    def await_workers(self) -> None:
        self.workers = WorkerSet(Tally(self.size), Tally(0), Reports(self.size), self.now, self.now)

    def send(self, ranks: Iterable[int], message: m.FromCoordinator) -> None:
        self.actions.append(Send(ranks if isinstance(ranks, range) else list(ranks), message))

    def log(self, event: str, **fields: Any) -> None:
        self.actions.append(Log(event, fields))
