"""What each moment of a run was spent on.

The account's clock is *running time*: it kept still between one start of the job and the next, and
never goes back, whatever the host's clock did. Spans cover it without gaps.
"""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from enum import IntEnum
from statistics import median_low
from typing import Literal

from endospore.events import kinds
from endospore.report.run_log import RunLog

_NEIGHBOURS = 8

State = Literal["finished", "stopped", "failed", "unfinished"]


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
    """The faults that one recovery answered. `lost_s` includes the steps that it undid."""

    at_s: float
    faults: list[kinds.FaultEvent] = field(default_factory=list)
    source: str | None = None
    steps_lost: int = 0
    exact: bool = True
    cause: str = ""
    lost_s: float = 0.0


class TimeAccount:
    """Goes through a log once.

    Attributes:
        ends_s, uses: For each span, when it ends and what it went to.
        kept: For each logged step, whether it still counts.
        marks: The events to show on a timeline, with their running time.
        down_s: The time between starts, when no job ran.
    """

    def __init__(self, log: RunLog) -> None:
        self.log = log
        self.ends_s, self.uses = array("d"), bytearray()
        self.kept = bytearray(len(log.numbers))
        self.incidents: list[Incident] = []
        self.marks: list[tuple[float, kinds.Event]] = []
        self.state: State = "unfinished"
        self.reason = ""
        self.world_size = self.step = self.saved_step = self.starts = 0
        self.began = self.down_s = self.now_s = 0.0
        self._time: float | None = None
        self._spent_s = self._stall_s = 0.0
        self._kept_indices, self._first_spans = array("q"), array("q")  # Of the steps that stand.
        self._open: Incident | None = None  # Not recovered from yet.
        self._blamed: Incident | None = None  # No step has been run since.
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
        self._kept_indices.append(index)
        self._first_spans.append(first_span)
        self.kept[index], self.step = True, number

    def _on_event(self, event: kinds.Event) -> None:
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
                self._incident().faults.append(event)
                self.marks.append((self.now_s, event))
            case kinds.RecoveredEvent() if incident := self._open:
                self._settle()
                incident.source, self._warming = event.source, self._warming or TimeUse.RECOVERY
                if not event.exact:
                    incident.exact, incident.cause = False, event.cause
                if event.steps_lost:
                    self._undo(after=event.step)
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

    def _on_start(self, event: kinds.StartEvent) -> None:
        self._settle()
        if self._time is not None:
            self.down_s += max(0.0, event.time - self._time)
            self._time = event.time
            self.marks.append((self.now_s, event))
        self.starts += 1
        self._warming, self._paused, self._stall_s = TimeUse.START_UP, False, 0.0

    def _incident(self) -> Incident:
        if self._open is None:
            self._open = self._blamed = Incident(self.now_s)
            self.incidents.append(self._open)
        return self._open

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
            hung = incident.faults[0].kind == "hang"
            self._spend(TimeUse.HANGS if hung else idle or TimeUse.DISCARDED, incident.at_s)
            self._spend(TimeUse.RECOVERY, self.now_s)
            self._open = None
        else:
            self._work(idle or TimeUse.BETWEEN_STEPS, self.now_s)

    def _work(self, use: TimeUse, until_s: float) -> None:
        """A save's stall is logged apart from the steps that it held up, so it is taken out of the next."""
        if self._stall_s and until_s > self._spent_s:
            paid_s = min(self._stall_s, until_s - self._spent_s)
            self._stall_s -= paid_s
            self._spend(TimeUse.SAVES, self._spent_s + paid_s)
        self._spend(use, until_s)

    def _spend(self, use: TimeUse, until_s: float) -> None:
        if until_s > self._spent_s:
            if self._blamed and use in (TimeUse.DISCARDED, TimeUse.HANGS, TimeUse.RECOVERY):
                self._blamed.lost_s += until_s - self._spent_s
            self.ends_s.append(until_s)
            self.uses.append(use)
            self._spent_s = until_s

    def _undo(self, *, after: int) -> None:
        """The steps after step `after` no longer count, nor does the work that followed them."""
        numbers, indices, first = self.log.numbers, self._kept_indices, len(self.uses)
        blamed = self._blamed or Incident(self.now_s)
        while indices and numbers[indices[-1]] > after:
            self.kept[indices.pop()], first = False, self._first_spans.pop()
            blamed.steps_lost += 1
        for span in range(first, len(self.uses)):
            if self.uses[span] in USEFUL:
                self.uses[span] = TimeUse.REDONE
                blamed.lost_s += self.ends_s[span] - (self.ends_s[span - 1] if span else 0.0)
        self.step = min(self.step, after)
