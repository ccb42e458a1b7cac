"""What faults have cost so far: attempts at a step, the time of the present outage, and rollbacks."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from endospore.recovery.protocol.messages import Point
from endospore.recovery.protocol.planning import RecoveryRound


class FaultHistory:
    """Counts faults over a whole run, across restarts of the workers.

    Attributes:
        attempts: For each step, how often it has failed with no worker lost.
    """

    def __init__(self, now: float) -> None:
        self.attempts: Counter[int] = Counter()
        self._began, self._rollbacks = now, 0
        self._outage: tuple[float, float] | None = None  # When its first fault struck, and was noticed.
        self._kept_variables = 0
        self._deaths: Counter[tuple[int, Point | None]] = Counter()

    def note_death(self, ranks: Sequence[int], point: Point | None) -> int:
        """How often one of these ranks has died after `point`, or with None since the last restore."""
        self._deaths.update((rank, point) for rank in ranks)
        return max(self._deaths[rank, point] for rank in ranks)

    def note_restored(self) -> None:
        self._deaths = Counter({key: count for key, count in self._deaths.items() if key[1] is not None})

    def note_fault(self, now: float, unnoticed_s: float) -> None:
        self._outage = self._outage or (now - unnoticed_s, now)

    def end_outage(self, planned: float, now: float, *, rolled_back: bool) -> dict[str, float] | None:
        """Returns the outage's duration and its parts, if there was one."""
        if self._outage is None:
            return None
        (struck, noticed), self._outage = self._outage, None
        self._rollbacks += rolled_back
        return {
            "duration_s": now - struck,
            "noticing_s": noticed - struck,
            "setup_s": planned - noticed,
            "transfer_s": now - planned,
        }

    def between_rollbacks_s(self, now: float) -> float:
        return (now - self._began) / self._rollbacks if self._rollbacks else math.inf

    def retry_with_variables(self, recovery: RecoveryRound, step: int) -> list[int]:
        """Return the ranks that are to run a bad step again with their variables as it left them.

        A script may set a flag as it calls a step bad, so as to pass the next time.

        The first retry puts every variable back. If the step fails again, these ranks get one more try with
        their variables as it left them, before the data is blamed.
        """
        complaint, is_due = recovery.complaint(), self.attempts[step] == 1 and self._kept_variables != step
        if not (complaint and is_due) or recovery.needs_fresh_workers:
            return []
        self._kept_variables = step
        is_scripts = complaint[0].kind not in ("corruption", "hardware")
        return [rank for rank in complaint[1] if is_scripts and recovery.halts[rank].changed_variables]
