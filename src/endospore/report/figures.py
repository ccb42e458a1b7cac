"""The report's figures, as `endospore report --json` prints them."""

from __future__ import annotations

from collections import Counter

import msgspec
import numpy as np

from endospore.events import kinds
from endospore.report.accounting import USEFUL, State, TimeAccount, TimeUse


class IncidentFigures(msgspec.Struct, frozen=True, kw_only=True):
    """One recovery and the faults that it answered. `source` is None if the run did not recover."""

    at_s: float
    step: int
    kinds: list[str]
    ranks: list[int]
    detail: str
    response: str
    source: str | None
    steps_lost: int
    lost_s: float
    exact: bool
    cause: str


class Figures(msgspec.Struct, frozen=True, kw_only=True):
    """`seconds` divides `running_s` among its uses, and `goodput` is the share of work that still counts."""

    format: int = 1
    state: State
    reason: str
    world_size: int
    step: int
    saved_step: int
    began: float
    starts: int
    running_s: float
    down_s: float
    goodput: float
    seconds: dict[str, float]
    median_step_s: float | None
    steps_redone: int
    saves: int
    faults: dict[str, int]
    incidents: list[IncidentFigures]
    last_metrics: dict[str, float]
    unreadable_lines: int


def summarize(account: TimeAccount) -> Figures:
    log, kept = account.log, np.frombuffer(account.kept, bool)
    lengths_s = np.diff(account.ends_s, prepend=0.0)
    seconds = np.bincount(np.frombuffer(account.uses, np.uint8), lengths_s, minlength=len(TimeUse))
    kept_values = {
        name: np.asarray(series.values)[kept[series.indices]] for name, series in log.metrics.items()
    }
    return Figures(
        state=account.state,
        reason=account.reason,
        world_size=account.world_size,
        step=account.step,
        saved_step=account.saved_step,
        began=account.began,
        starts=account.starts,
        running_s=account.now_s,
        down_s=account.down_s,
        goodput=min(1.0, float(seconds[list(USEFUL)].sum()) / account.now_s) if account.now_s else 0.0,
        seconds={use.name.lower(): float(seconds[use]) for use in TimeUse},
        median_step_s=float(np.median(log.durations_s)) if log.durations_s else None,
        steps_redone=int((~kept).sum()),
        saves=sum(isinstance(event, kinds.SavedEvent | kinds.LastBreathEvent) for _, event in account.marks),
        faults=dict(Counter(event.kind for _, event in account.marks if isinstance(event, kinds.FaultEvent))),
        incidents=[
            IncidentFigures(
                at_s=incident.at_s,
                step=incident.faults[0].step,
                kinds=list(dict.fromkeys(fault.kind for fault in incident.faults)),
                ranks=sorted({rank for fault in incident.faults for rank in fault.ranks}),
                detail=incident.faults[0].detail,
                response=incident.faults[-1].response,
                source=incident.source,
                steps_lost=incident.steps_lost,
                exact=incident.exact,
                cause=incident.cause,
                lost_s=incident.lost_s,
            )
            for incident in account.incidents
        ],
        last_metrics={name: float(values[-1]) for name, values in kept_values.items() if len(values)},
        unreadable_lines=log.unreadable,
    )
