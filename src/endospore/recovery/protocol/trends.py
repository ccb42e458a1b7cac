"""What the votes of many steps show: spikes, stragglers, and how often snapshots are affordable."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from statistics import median, median_low

from endospore.recovery.protocol.tally import Tally

WATCHED = ("loss", "grad_norm")
#: Shares of the step time. Where every rank has a replica, snapshots serve only for faults after the update.
_MOST_FOR_SNAPSHOTS, _USUAL_FOR_SNAPSHOTS, _WITH_REPLICAS, AUDIT_BUDGET = 0.025, 0.01, 0.005, 0.002
_SHORT_GAP_S = 0.5  # Redoing this much takes about as long as the recovery itself.
_SNAPSHOT_ADVANCE_S = 0.1
_WINDOW, _LEAST_SAMPLES = 64, 8
_SLOW_FACTOR, _SLOW_MARGIN_S, _SLOW_STEPS = 1.5, 0.05, 10


def snapshot_gap_s(cost_s: float, *, replicated: bool, between_rollbacks_s: float = math.inf) -> float:
    """The time from one snapshot to the next: what the budget allows, or Young's interval if shorter."""
    if replicated:
        gap_s = cost_s / _WITH_REPLICAS
    else:
        gap_s = max(cost_s / _MOST_FOR_SNAPSHOTS, min(cost_s / _USUAL_FOR_SNAPSHOTS, _SHORT_GAP_S))
    return min(gap_s, math.sqrt(2 * cost_s * between_rollbacks_s)) if cost_s else 0.0


class Trends:
    def __init__(self) -> None:
        self._history: dict[str, deque[float]] = {name: deque(maxlen=_WINDOW) for name in WATCHED}
        self._steps_s: deque[float] = deque(maxlen=_LEAST_SAMPLES)
        self._slow_streaks: Counter[int] = Counter()
        self._advance_s = _SNAPSHOT_ADVANCE_S

    def note_step(self, metrics: Mapping[str, float], duration_s: float) -> None:
        self._steps_s.append(duration_s)
        for name, history in self._history.items():
            if math.isfinite(metrics.get(name, math.nan)):
                history.append(metrics[name])

    def spike(self, votes: Tally, factor: float) -> tuple[int, str] | None:
        """If a watched metric spikes, return the rank with the largest value and the evidence."""
        for name, value in votes.mean_metrics().items():
            history = self._history.get(name, ())
            if len(history) >= _LEAST_SAMPLES and 0 < factor * (usual := median(history)) < value < math.inf:
                evidence = f"{name} spiked to {value:.4g} from a median of {usual:.4g}"
                return votes.rank_of_highest(name), evidence
        return None

    def new_stragglers(self, work_s: Sequence[float]) -> dict[int, float]:
        """Return the ranks that have just completed a streak of slow steps, with how many times slower."""
        if max(work_s) <= _SLOW_FACTOR * min(work_s) + _SLOW_MARGIN_S:  # No need to sort them.
            self._slow_streaks.clear()
            return {}
        usual_s = max(1e-6, median_low(work_s))
        limit_s = _SLOW_FACTOR * usual_s + _SLOW_MARGIN_S
        slow = {rank: own_s / usual_s for rank, own_s in enumerate(work_s) if own_s > limit_s}
        self._slow_streaks = Counter({rank: self._slow_streaks[rank] + 1 for rank in slow})
        return {rank: factor for rank, factor in slow.items() if self._slow_streaks[rank] == _SLOW_STEPS}

    def steps_in(self, seconds: float, step_s: float) -> int:
        """The fewest steps that take so long, and at least one. `step_s` serves until some are timed."""
        return max(1, math.ceil(seconds / max(1e-6, median(self._steps_s or [step_s]))))

    def advance(self, cost_s: float) -> bool:
        """Pay for a snapshot beyond the budget from a small, fixed allowance, if that covers it."""
        if cost_s > self._advance_s:
            return False
        self._advance_s -= cost_s
        return True
