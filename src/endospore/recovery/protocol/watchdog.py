"""Finds the rank that hangs, as opposed to the ranks that wait for it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

from endospore.diagnostics.order.check import explain_hang
from endospore.recovery.protocol.messages import Heartbeat
from endospore.recovery.protocol.node_messages import Heard

BEAT_INTERVAL_S = 0.25
LEAST_TIMEOUT_S = 30.0
_STEPS_TO_LEARN, _STEPS_KEPT = 3, 1000
_LEAST_STALL_S = 1.0
_FRESH_BEAT_S = 8 * BEAT_INTERVAL_S


@dataclass(slots=True)
class Pulse:
    beat: Heartbeat
    heard: float
    since: float  # When the rank last went from one kind of work to another.
    moved: float  # When it last issued a collective.
    trace: bytes = b""  # Its latest collectives, if it has issued none since it sent them.

    @classmethod
    def after(cls, last: Pulse | None, beat: Heartbeat, now: float) -> Pulse:
        """What a rank's heartbeats show, once `beat` is added to them."""
        since = last.since if last and last.beat.allowed_s == beat.allowed_s else now
        if last and (last.beat.generation, last.beat.collectives) == (beat.generation, beat.collectives):
            return cls(beat, now, since, last.moved, beat.trace or last.trace)
        return cls(beat, now, since, now, beat.trace)


class Watchdog:
    """Names a rank as hung only on evidence: others wait for it, or the long deadline has passed.

    What it has learnt of the steps' lengths outlasts a restart of the workers.

    Attributes:
        times_steps_only: Outside a step, a deadline that has passed is no evidence by itself.
    """

    def __init__(self, now: float) -> None:
        self.times_steps_only = False
        self._least_s = LEAST_TIMEOUT_S
        self._steps_s: deque[float] = deque(maxlen=_STEPS_KEPT)
        self._slowest_s = 0.0  # Of those.
        self.start(None, math.inf, now)

    def start(self, hang_timeout_s: float | None, timeout_s: float, now: float) -> None:
        """Watch new workers."""
        self._fixed_s, self._longest_s = hang_timeout_s, timeout_s
        self._pulses: dict[int, Pulse] = {}
        self._progress = self._unblocked = now  # The latter is when no rank was last known to be held up.
        self._all_heard, self._least_allowed_s = now, math.inf
        self._arrivals = 0, -math.inf  # How many ranks had arrived at the last look, and since when.

    @property
    def timeout_s(self) -> float:
        """How long a step may take."""
        if self._fixed_s is not None:
            return self._fixed_s
        if len(self._steps_s) < _STEPS_TO_LEARN:
            return self._longest_s
        return min(self._longest_s, max(self._least_s, 10 * self._slowest_s))

    def note_step(self, duration_s: float) -> None:
        is_slowest_leaving = len(self._steps_s) == _STEPS_KEPT and self._steps_s[0] == self._slowest_s
        self._steps_s.append(duration_s)
        self._slowest_s = max(self._steps_s) if is_slowest_leaving else max(self._slowest_s, duration_s)

    def note_eviction(self) -> None:
        """Double the timeout, in case what looked like a hang is a step that is always slow."""
        self._least_s = 2 * self.timeout_s

    def note_progress(self, now: float) -> None:
        self._progress = now

    def stalled_s(self, now: float) -> float:
        return now - self._progress

    def hung_s(self, rank: int, now: float) -> float:
        """How long a culprit has held the job up: since the last progress, or since it began this work."""
        pulse = self._pulses.get(rank)
        return now - max(self._progress, pulse.since if pulse else self._progress)

    def note_all_heard(self, now: float) -> None:
        """Every rank has voted or reported. That is progress, and shows life as heartbeats do."""
        self._progress = self._all_heard = now

    @property
    def stall_time(self) -> float:
        """When progress is late enough to look for a hang. That is well before any deadline."""
        usual_s = max(_LEAST_STALL_S, 2 * self._steps_s[-1]) if self._steps_s else 0.0
        return self._progress + min(usual_s, self.timeout_s / 4, self._least_allowed_s / 4)

    def hear(self, rank: int, beat: Heartbeat, now: float) -> None:
        self._note(rank, Pulse.after(self._pulses.get(rank), beat, now))

    def hear_relayed(self, heard: Heard, now: float) -> None:
        """Take a heartbeat that its node has held. One held for less than an interval counts as new."""
        late_s = max(0.0, heard.age_s - BEAT_INTERVAL_S)
        pulse = Pulse.after(self._pulses.get(heard.rank), heard.beat, now - late_s)
        pulse.since, pulse.moved = now - heard.same_work_s, now - heard.same_collectives_s
        self._note(heard.rank, pulse)

    def _note(self, rank: int, pulse: Pulse) -> None:
        self._pulses[rank], self._unblocked = pulse, max(self._unblocked, pulse.moved)
        self._least_allowed_s = min(self._least_allowed_s, pulse.beat.allowed_s or math.inf)

    def excuse_all(self, now: float) -> None:
        self._progress = self._all_heard = now

    def forget(self, rank: int) -> None:
        self._pulses.pop(rank, None)

    def culprits(self, expected: Collection[int], arrived: Collection[int], now: float) -> dict[int, str]:
        """Name the overdue ranks among `expected`, with the evidence. Those `arrived` did their part."""
        if not (found := self._suspects(expected, arrived, now)):
            return {}
        generation = max((pulse.beat.generation for pulse in self._pulses.values()), default=0)
        traces = {r: p.trace for r, p in self._pulses.items() if p.trace and p.beat.generation == generation}
        cause = explain_hang(traces)
        return {rank: f"{evidence}; {cause}" if cause else evidence for rank, evidence in found.items()}

    def _suspects(self, expected: Collection[int], arrived: Collection[int], now: float) -> dict[int, str]:
        timeout_s = self.timeout_s
        pulses = {rank: self._pulses[rank] for rank in expected if rank in self._pulses}
        silent = {
            rank: f"no heartbeat for {silent_s:.1f} s"
            for rank, pulse in pulses.items()
            if (silent_s := now - max(pulse.heard, self._all_heard)) > _FRESH_BEAT_S
            and silent_s > self._silence_allowed_s(pulse, timeout_s)
        }
        stalled_s = now - self._progress
        # A lone rank has nobody to wait for it, so there a timeout that was given is taken at its word.
        needs_no_witness = stalled_s > self._longest_s or (
            len(self._pulses) == 1 and self._fixed_s is not None
        )
        if self.times_steps_only and all(p.beat.allowed_s for p in pulses.values()) and not silent:
            needs_no_witness = False
        is_awaited = arrived or any(p.beat.waiting for rank, p in pulses.items() if rank not in silent)
        if silent and (is_awaited or needs_no_witness):
            return silent
        if absent := [rank for rank in expected if rank not in pulses]:
            late = stalled_s > self._longest_s and len(absent) < len(expected)
            return dict.fromkeys(absent, f"did not open its Job in {stalled_s:.0f} s") if late else {}
        behind = {rank: pulse for rank, pulse in pulses.items() if rank not in arrived}
        working = {rank: pulse for rank, pulse in behind.items() if not pulse.beat.waiting}
        if not (is_awaited or needs_no_witness):
            self._unblocked = now
            return {}
        if len(arrived) != self._arrivals[0]:
            self._arrivals = len(arrived), now
        if any(pulses[rank].beat.allowed_s for rank in arrived if rank in pulses) and (
            now - self._arrivals[1] < 3 * BEAT_INTERVAL_S
        ):
            return {}  # The others may have waited for its excused work, and their heartbeats lag.
        if working:
            return self._overdue(working, timeout_s, now, needs_no_witness)
        # All are in collectives, so this is a deadlock, unless one is frozen and will soon show as silent.
        if not behind or any(now - pulse.heard > 2 * BEAT_INTERVAL_S for pulse in behind.values()):
            return {}
        if len(self._overdue(behind, timeout_s, now, needs_no_witness)) < len(behind):
            return {}
        last = min(behind, key=lambda rank: behind[rank].beat.collectives)
        return {last: f"all ranks have waited for {stalled_s:.1f} s, and it is furthest behind"}

    def _silence_allowed_s(self, pulse: Pulse, timeout_s: float) -> float:
        """How long a rank may send no heartbeat. Work outside a step may hold the GIL for long."""
        if pulse.beat.allowed_s is None or self._fixed_s is not None:
            return timeout_s
        return max(timeout_s, pulse.beat.allowed_s / 10)

    def _overdue(
        self, pulses: dict[int, Pulse], timeout_s: float, now: float, in_any_case: bool
    ) -> dict[int, str]:
        # The clock starts anew when any rank leaves excused work, since the others were waiting for it.
        excused_until = max(pulse.since for pulse in self._pulses.values())
        stalled_s = now - max(self._progress, excused_until, 0 if in_any_case else self._unblocked)
        return {
            rank: f"no progress for {stalled_s:.1f} s"
            for rank, pulse in pulses.items()
            if stalled_s > (pulse.beat.allowed_s or timeout_s)
            and (pulse.heard >= self._all_heard or stalled_s > timeout_s)  # Or it tells of earlier work.
        }
