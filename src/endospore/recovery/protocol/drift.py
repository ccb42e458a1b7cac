"""What it means when replicas part. One step after a restore, it points to state that did not come back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from endospore.recovery.protocol.tally import Tally

Verdict = tuple[Literal["warn", "doubt", "inexact", "redo", "give-up"], str]


@dataclass(frozen=True)
class _Drift:
    step: int
    fingerprints: list[int]
    difference: str


class DriftCheck:
    """Fresh workers all lack the same things, so they redo the step. If they part alike, that is meant."""

    def __init__(self) -> None:
        self._drift: _Drift | None = None

    @property
    def limit(self) -> int | None:
        """While a step is to be redone, the last one before it. Later state is suspect."""
        return self._drift.step - 1 if self._drift else None

    def judge(self, votes: Tally, difference: str | None, *, restored: int, can_redo: bool) -> Verdict | None:
        """Take each boundary's votes, with how replicas differ there, and the step that was last restored."""
        step, is_suspect = votes[0].point.step, restored > 0 and votes[0].point.step == restored + 1
        if (drift := self._drift) and step >= drift.step:
            self._drift, is_suspect = None, votes.fingerprints != drift.fingerprints
            if restored >= drift.step:  # That step was saved before the difference showed.
                return "doubt", f"after a recovery, {drift.difference}"
            if is_suspect and not difference:
                return "inexact", f"some state does not come back: after a recovery, {drift.difference}"
        if not difference:
            return None
        if not is_suspect:
            return ("warn", f"from step {step} on, {difference}") if step > 1 else None
        detail = f"{difference} after step {step}, though they were equal before it"
        if can_redo:
            self._drift = _Drift(step, votes.fingerprints, difference)
            return "redo", detail
        if all(vote.synced for vote in votes.common):
            return "give-up", f"{detail}. Protect what makes them differ, and start again"
        return "warn", detail
