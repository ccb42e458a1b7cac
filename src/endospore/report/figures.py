"""The report's figures, as `endospore report --json` prints them."""

from __future__ import annotations

from collections import Counter

import msgspec
import numpy as np

from endospore.events import kinds
from endospore.events.wording import describe
from endospore.report.accounting import USEFUL, Incident, Notice, Outcome, TimeAccount, TimeUse
from endospore.report.markup import ranks


class IncidentFigures(msgspec.Struct, frozen=True, kw_only=True):
    """One recovery and the faults that it answered. `source` is None if the run did not recover.

    `exact`, and the parts of `lost_s` from `noticing_s` to `other_s`, are None if the log lacks them.
    """

    at_s: float
    step: int
    kinds: list[str]
    ranks: list[int]
    detail: str
    response: str
    source: str | None
    steps_lost: int
    lost_s: float
    exact: bool | None
    cause: str
    noticing_s: float | None
    setup_s: float | None
    transfer_s: float | None
    other_s: float | None
    redone_s: float


class NoticeFigures(msgspec.Struct, frozen=True, kw_only=True):
    """A change among the nodes, a restart or a warning. `event` is its name in the log."""

    at_s: float
    after_step: int
    event: str
    text: str


class Figures(msgspec.Struct, frozen=True, kw_only=True):
    """`seconds` divides `running_s` among its uses, and `goodput` is the share of work that still counts."""

    format: int = 1
    state: Outcome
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
    notices: list[NoticeFigures]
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
        incidents=list(map(_incident_figures, account.incidents)),
        notices=[
            NoticeFigures(
                at_s=at_s, after_step=step, event=str(event.__struct_config__.tag), text=_words(event)
            )
            for at_s, step, event in account.notices
        ],
        last_metrics={name: float(values[-1]) for name, values in kept_values.items() if len(values)},
        unreadable_lines=log.unreadable,
    )


def _incident_figures(incident: Incident) -> IncidentFigures:
    faults, end = incident.faults, incident.recovered
    parts_s = (end.noticing_s, end.setup_s, end.transfer_s) if end else (None, None, None)
    known_s = incident.redone_s + sum(filter(None, parts_s))
    return IncidentFigures(
        at_s=incident.at_s,
        step=incident.step,
        kinds=list(dict.fromkeys(fault.kind for fault in faults)),
        ranks=sorted({rank for fault in faults for rank in fault.ranks}),
        detail=faults[0].detail if faults else "",
        response=faults[-1].response if faults else "recover",
        source=end.source if end else None,
        steps_lost=incident.steps_lost,
        lost_s=incident.lost_s,
        exact=incident.exact,
        cause=incident.cause,
        noticing_s=parts_s[0],
        setup_s=parts_s[1],
        transfer_s=parts_s[2],
        other_s=None if None in parts_s else max(0.0, incident.lost_s - known_s),
        redone_s=incident.redone_s,
    )


def _words(event: Notice) -> str:
    match event:
        case kinds.NodeJoinedEvent():
            return f"a node joined from {event.host}"
        case kinds.NodeLostEvent():
            why = f" ({event.detail})" if event.detail else ""
            return f"the node at {event.host} was lost, with {ranks(event.ranks)}{why}"
        case kinds.NewHeadEvent():
            return f"the head, which leads the run, was lost; the launcher at {event.host} took over"
    return describe(event) or ""
