"""Divides a run's time among steps, saves, recoveries and the rest.

The clock here is *running time*: it stands still between one start of the job and the next, and
never goes back, whatever the host's clock did. Spans cover it without gaps.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left
from dataclasses import dataclass, field
from enum import IntEnum
from statistics import median_low
from typing import Literal

from endospore.events import kinds
from endospore.report.run_log import RunLog

_NEIGHBOURS = 8

Outcome = Literal["finished", "stopped", "failed", "unfinished"]
Notice = (
    kinds.NodeJoinedEvent
    | kinds.NodeLostEvent
    | kinds.NewHeadEvent
    | kinds.ResizedEvent
    | kinds.RestartEvent
    | kinds.WarningEvent
)


class TimeUse(IntEnum):
    STEPS = 0
    BETWEEN_STEPS = 1
    START_UP = 2
    SAVES = 3
    PAUSED = 4
    DISCARDED = 5
    HANGS = 6
    RECOVERY = 7
    REDONE = 8


USEFUL = (TimeUse.STEPS, TimeUse.BETWEEN_STEPS)


@dataclass
class Incident:
    """One recovery and the faults that it answered. One that an audit asked for has no faults.

    Attributes:
        recovered: The event that ended it, or None if the log has none.
        exact: None if that was not recorded. A later warning can overrule `recovered`.
        lost_s: All the time that it cost, with the `redone_s` of the steps that it undid.
    """

    at_s: float
    step: int
    faults: list[kinds.FaultEvent] = field(default_factory=list)
    recovered: kinds.RecoveredEvent | None = None
    steps_lost: int = 0
    exact: bool | None = None
    cause: str = ""
    lost_s: float = 0.0
    redone_s: float = 0.0


class TimeAccount:
    """What each moment of a run went to, and what each recovery cost.

    Attributes:
        ends_s, uses: For each span, when it ends and what it went to.
        kept: For each logged step, whether it still counts.
        marks: The events to show on a timeline, with their running time.
        notices: What befell the nodes, and restarts and warnings, with their running time and last step.
        down_s: The time between starts, when no job ran.
    """

    def __init__(self, log: RunLog) -> None:
        self.log = log
        self.ends_s, self.uses = array("d"), bytearray()
        self.kept = bytearray(len(log.numbers))
        self.incidents: list[Incident] = []
        self.marks: list[tuple[float, kinds.Event]] = []
        self.notices: list[tuple[float, int, Notice]] = []
        self.state: Outcome = "unfinished"
        self.reason = ""
        self.world_size = self.step = self.saved_step = self.starts = 0
        self.began = self.down_s = self.now_s = 0.0
        self._time: float | None = None
        self._spent_s = self._stall_s = 0.0
        self._kept_indices, self._first_spans = array("q"), array("q")  # Of the steps that are kept.
        self._open: Incident | None = None  # Not recovered from yet.
        self._blamed: Incident | None = None  # No step has been run since.
        self._unexplained = Incident(0.0, 0)  # Steps undone since the last one ran, with no fault to blame.
        self._last_recovered: Incident | None = None  # In this start of the job.
        self._warming: TimeUse | None = TimeUse.START_UP  # What the next step's slowness is put down to.
        self._paused = False
        self._restarting = False  # The launcher itself is about to start the job again.
        done = 0
        for before, event in [*log.other_events, (len(log.numbers), None)]:
            for index in range(done, before):
                self._on_step(index)
            if event:
                self._on_event(event)
            done = before
        self._settle()
        self._trim_notices()

    def _on_step(self, index: int) -> None:
        log = self.log
        number, duration_s = log.numbers[index], log.durations_s[index]
        self._advance(log.times[index])
        if number <= self.step:
            self._undo(after=number - 1)
        if self._open and self._spent_s >= self._open.at_s:  # The log lacks the end of this recovery.
            self._settle()
        first_span = len(self.uses)
        if self._open:  # It had passed its gate when the fault came, and commits as part of the recovery.
            self._work(TimeUse.STEPS, self._open.at_s)
        else:
            self._work(self._warming or TimeUse.BETWEEN_STEPS, self.now_s - duration_s)
            if self._warming:  # Restoring, seeking and compiling count towards a step's logged duration.
                nearby = log.durations_s[max(0, index - _NEIGHBOURS) : index + _NEIGHBOURS + 1]
                self._spend(self._warming, self.now_s - median_low(nearby))
            self._work(TimeUse.STEPS, self.now_s)
            self._warming = self._blamed = None
            if self._unexplained.steps_lost:
                self._unexplained = Incident(0.0, 0)
        self._kept_indices.append(index)
        self._first_spans.append(first_span)
        self.kept[index], self.step = True, number

    def _on_event(self, event: kinds.Event) -> None:
        if isinstance(event, Notice):
            self._on_notice(event)
            if not isinstance(event, kinds.ResizedEvent | kinds.RestartEvent):
                return  # A launcher logs these while no job runs too, so they do not move the clock.
        if isinstance(event, kinds.StartEvent) and not self._restarting:
            self._on_start(event)
        self._advance(event.time)
        match event:
            case kinds.StartEvent():
                self.world_size = max(self.world_size, event.world_size)
                self.state, self.reason, self._restarting = "unfinished", "", False
            case kinds.RestartEvent():
                self._restarting = True
            case kinds.ResizedEvent():
                self._restarting, self._warming = True, self._warming or TimeUse.RECOVERY
                self.marks.append((self.now_s, event))
            case kinds.RestoredEvent():
                self._undo(after=event.step)
                self.step = self.saved_step = event.step
            case kinds.SavedEvent() | kinds.LastBreathEvent():
                self.saved_step = event.step
                self._stall_s += event.stall_s if isinstance(event, kinds.SavedEvent) else 0.0
                self.marks.append((self.now_s, event))
            case kinds.FaultEvent():
                (self._open or self._begin(Incident(self.now_s, event.step))).faults.append(event)
                self.marks.append((self.now_s, event))
            case kinds.RecoveredEvent():
                self._on_recovered(event)
            case kinds.StragglerEvent():
                self.marks.append((self.now_s, event))
            case kinds.PauseEvent():
                self._paused = True
            case kinds.ResumeEvent():
                if not self._open:
                    self._settle()
                self._paused = False
            case kinds.EndEvent():
                self.state = "stopped" if event.stopped else "finished"
            case kinds.AbortEvent():
                self.state, self.reason, self._restarting = "failed", event.reason, False

    def _on_recovered(self, event: kinds.RecoveredEvent) -> None:
        incident = self._open
        if incident is None:
            incident, self._unexplained = self._begin(self._unexplained), Incident(0.0, 0)
            incident.at_s, incident.step = self.now_s, event.step + 1
        if event.setup_s is not None and event.transfer_s is not None:
            # A lost head's fault is logged only once another has taken over, well into the recovery.
            noticed_s = self.now_s - event.setup_s - event.transfer_s
            incident.at_s = min(incident.at_s, max(self._spent_s, noticed_s))
        self._settle()
        incident.recovered, incident.exact, incident.cause = event, event.exact, event.cause
        self._last_recovered, self._warming = incident, self._warming or TimeUse.RECOVERY
        if event.steps_lost:
            self._undo(after=event.step)

    def _on_notice(self, event: Notice) -> None:
        at_s = self.now_s + (0.0 if self._time is None else max(0.0, event.time - self._time))
        if isinstance(event, kinds.NewHeadEvent):
            self._forget_gathering()
        self.notices.append((at_s, self.step, event))
        incident = self._last_recovered
        if isinstance(event, kinds.WarningEvent) and event.overrules and incident and not incident.cause:
            incident.exact, incident.cause = False, event.cause or ""

    def _forget_gathering(self) -> None:
        """Drop the joins since the job's last event, of nodes that gathered for a start or a new head."""
        first = bisect_left(self.notices, self.now_s, key=lambda notice: notice[0])
        self.notices[first:] = [
            one for one in self.notices[first:] if not isinstance(one[2], kinds.NodeJoinedEvent)
        ]

    def _trim_notices(self) -> None:
        """Bring notices from after the job's last event back to its time."""
        for index in reversed(range(len(self.notices))):
            at_s, step, event = self.notices[index]
            if at_s <= self.now_s:
                break
            self.notices[index] = self.now_s, step, event

    def _on_start(self, event: kinds.StartEvent) -> None:
        self._settle()
        self._forget_gathering()
        self._trim_notices()
        self._last_recovered = None
        if self._time is not None:
            self.down_s += max(0.0, event.time - self._time)
            self._time = event.time
            self.marks.append((self.now_s, event))
        self.starts += 1
        self._warming, self._paused, self._stall_s = TimeUse.START_UP, False, 0.0

    def _begin(self, incident: Incident) -> Incident:
        self._open = self._blamed = incident
        self.incidents.append(incident)
        return incident

    def _advance(self, time: float) -> None:
        if self._time is None:
            self.began = time
        else:
            self.now_s += max(0.0, time - self._time)
        self._time = time

    def _settle(self) -> None:
        """Account for the time up to now, in which no step has ended."""
        idle = TimeUse.PAUSED if self._paused else self._warming
        if incident := self._open:
            hung = bool(incident.faults) and incident.faults[0].kind == "hang"
            self._spend(TimeUse.HANGS if hung else idle or TimeUse.DISCARDED, incident.at_s)
            self._spend(TimeUse.RECOVERY, self.now_s)
            self._open = None
        else:
            self._work(idle or TimeUse.BETWEEN_STEPS, self.now_s)

    def _work(self, use: TimeUse, until_s: float) -> None:
        """As `_spend`, but first charge the time that saves have stalled, which a step's time includes."""
        if self._stall_s and until_s > self._spent_s:
            paid_s = min(self._stall_s, until_s - self._spent_s)
            self._stall_s -= paid_s
            self._spend(TimeUse.SAVES, self._spent_s + paid_s)
        self._spend(use, until_s)

    def _spend(self, use: TimeUse, until_s: float) -> None:
        """Give `use` the time from the end of the last span until `until_s`, if there is any."""
        if until_s > self._spent_s:
            if self._blamed and use in (TimeUse.DISCARDED, TimeUse.HANGS, TimeUse.RECOVERY):
                self._blamed.lost_s += until_s - self._spent_s
            self.ends_s.append(until_s)
            self.uses.append(use)
            self._spent_s = until_s

    def _undo(self, *, after: int) -> None:
        """The steps after step `after` no longer count, nor does the work that followed them."""
        numbers, indices, first = self.log.numbers, self._kept_indices, len(self.uses)
        blamed = self._blamed or self._unexplained
        while indices and numbers[indices[-1]] > after:
            self.kept[indices.pop()], first = False, self._first_spans.pop()
            blamed.steps_lost += 1
        for span in range(first, len(self.uses)):
            if self.uses[span] in USEFUL:
                self.uses[span] = TimeUse.REDONE
                length_s = self.ends_s[span] - (self.ends_s[span - 1] if span else 0.0)
                blamed.lost_s += length_s
                blamed.redone_s += length_s
        self.step = min(self.step, after)
