"""Decides which checkpoints of a series to keep. It does no I/O."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from endospore.errors import UsageError


@dataclass(frozen=True)
class Saved:
    """A committed checkpoint of a series.

    Attributes:
        path: Its folder: an absolute path or a URL.
        time: When it was committed, in seconds since 1970.
        metrics: Those that it was saved with.
    """

    step: int
    path: str
    time: float
    metrics: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class Retention:
    """A checkpoint stays if any rule wants it. With neither `keep` nor `max_age_s`, all stay."""

    keep: int | None = None
    max_age_s: float | None = None
    metric: str | None = None
    mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        if self.keep is not None and (type(self.keep) is not int or self.keep < 1):
            raise UsageError(f"keep must be a whole number of at least 1, or None for all; got {self.keep!r}")
        if self.max_age_s is not None and not (
            isinstance(self.max_age_s, int | float) and self.max_age_s >= 0
        ):
            raise UsageError(f"max_age_s must be a number of seconds, got {self.max_age_s!r}")
        if self.mode not in ("min", "max"):
            raise UsageError(f"mode must be 'min' or 'max', got {self.mode!r}")

    def best(self, series: Sequence[Saved]) -> Saved | None:
        """The checkpoint with the best metric, and the newest of equals. NaN is never best."""
        metric, sign = self.metric or "", 1 if self.mode == "min" else -1
        scored = [saved for saved in series if not math.isnan(saved.metrics.get(metric, math.nan))]
        return min(scored, key=lambda saved: (sign * saved.metrics[metric], -saved.step), default=None)

    def expired(self, series: Sequence[Saved], now: float) -> list[Saved]:
        """The checkpoints that no rule keeps. The newest and the best are never among them."""
        if self.keep is None and self.max_age_s is None:
            return []
        best = self.best(series)
        older = sorted(series, key=lambda saved: -saved.step)[self.keep or 1 :]
        return [
            saved
            for saved in older
            if saved is not best and (self.max_age_s is None or now - saved.time > self.max_age_s)
        ]
