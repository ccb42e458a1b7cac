"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from importlib.resources import files

import numpy as np

from endospore.events.wording import fault_words, source_words
from endospore.report import charts
from endospore.report.accounting import USEFUL, TimeAccount, TimeUse
from endospore.report.figures import Figures, IncidentFigures, NoticeFigures
from endospore.report.markup import Markup, duration, element, ranks

_MOST_INCIDENTS = 200
_MOST_NOTICES = 100
_HEAD = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_USES = {
    TimeUse.STEPS: "Steps",
    TimeUse.BETWEEN_STEPS: "Work between steps",
    TimeUse.START_UP: "Start-up",
    TimeUse.SAVES: "Waiting for saves",
    TimeUse.PAUSED: "Paused",
    TimeUse.DISCARDED: "Discarded steps",
    TimeUse.HANGS: "Waiting on a hang",
    TimeUse.RECOVERY: "Recovery",
    TimeUse.REDONE: "Steps redone",
}
_STATES = {
    "finished": "Finished at",
    "stopped": "Stopped on request at",
    "failed": "Failed after",
    "unfinished": "Still running, or killed, at",
}
_RESPONSES = {
    "skip": "Its batches were skipped.",
    "rollback": "The run was rolled back.",
    "restart": "Every worker was restarted.",
    "abort": "The run was ended.",
}
_VERDICTS = {
    True: ("exact", "Exact"),
    False: ("inexact", "Not exact"),
    None: ("unknown", "Exactness not logged"),
}


def render(name: str, account: TimeAccount, figures: Figures) -> str:
    style = Markup(files(__package__).joinpath("style.css").read_text(encoding="utf-8"))
    head = element(
        "head", Markup(_HEAD), element("title", f"{name}: endospore report"), element("style", style)
    )
    main, others = _curves(account, figures)
    body = element(
        "body",
        element("h1", name),
        element("p", _headline(figures), class_="quiet"),
        element("div", _tiles(figures), class_="tiles"),
        main,
        _section("Timeline", _fitted(partial(charts.timeline, account)), _legend(figures)),
        _section("Recoveries", *_incidents(figures.incidents)) if figures.incidents else (),
        _section("Nodes, restarts and warnings", *_notices(figures.notices)) if figures.notices else (),
        _section("Where the lost time went", _losses(figures)),
        element("div", others, class_="pairs"),
    )
    return f"<!DOCTYPE html>\n{element('html', head, body, lang='en')}\n"


def _section(title: str, *content: Markup) -> Markup:
    return element("section", element("h2", title), content)


def _fitted(draw: Callable[..., Markup]) -> Markup:
    """A chart drawn at two widths, so that its labels stay legible. The style sheet shows one."""
    wide, narrow = (
        element("div", draw(width=1000), class_="wide"),
        element("div", draw(width=380), class_="narrow"),
    )
    return element("div", wide, narrow)


def _headline(figures: Figures) -> str:
    began = datetime.fromtimestamp(figures.began, UTC)
    sentences = [
        f"{_STATES[figures.state]} step {figures.step:,}.",
        f"{figures.reason[:500].removesuffix('.')}." * bool(figures.reason),
        f"Step {figures.saved_step:,} is saved." if figures.saved_step else "Nothing is saved.",
        f"Began {began:%Y-%m-%d %H:%M} UTC with a world size of {figures.world_size:,}.",
        f"Unreadable lines in the log: {figures.unreadable_lines:,}." * bool(figures.unreadable_lines),
    ]
    return " ".join(filter(None, sentences))


def _tiles(figures: Figures) -> Iterator[Markup]:
    useful_s, down = figures.goodput * figures.running_s, figures.down_s > 0
    overall = f"{useful_s / (figures.running_s + figures.down_s):.1%} with the time down" if down else ""
    kinds = sorted(figures.faults, key=lambda kind: -figures.faults[kind])
    tiles = [
        ("Goodput", f"{figures.goodput:.1%}", overall or "of the running time"),
        (
            "Running time",
            duration(figures.running_s),
            f"and {duration(figures.down_s)} down between starts" if down else "in one start",
        ),
        (
            "Steps",
            f"{figures.step:,}",
            f"{duration(figures.median_step_s or 0)} each, {figures.steps_redone:,} redone",
        ),
        (
            "Faults",
            f"{sum(figures.faults.values()):,}",
            ", ".join(f"{figures.faults[kind]:,} {kind:.20}" for kind in kinds[:6]) or "none",
        ),
    ]
    if verdicts := [incident.exact for incident in figures.incidents if incident.source is not None]:
        exact, inexact, unknown = map(verdicts.count, (True, False, None))
        notes = [f"{inexact:,} not exact"] * bool(inexact) + [f"{unknown:,} not logged"] * bool(unknown)
        value = f"{exact:,} of {exact + inexact:,}" if exact + inexact else "?"
        tiles.append(("Exact recoveries", value, ", ".join(notes) or "state came back bit for bit"))
    for title, value, note in tiles:
        phrases = (element("span", phrase) for phrase in re.split("(?<=, )", note))
        yield element(
            "section", element("h2", title), element("b", value), element("p", phrases, class_="quiet")
        )


def _curves(account: TimeAccount, figures: Figures) -> tuple[list[Markup], list[Markup]]:
    """The loss at full width, and the other metrics and the step time at half."""
    log, kept = account.log, np.frombuffer(account.kept, bool)
    steps, faults = np.asarray(log.numbers, float), [incident.step for incident in figures.incidents]
    main, others = [], []
    for name, series in log.metrics.items():
        if series.values:
            data = steps[series.indices], np.asarray(series.values), kept[series.indices], faults
            if name == "loss":
                key = "Red lines are faults. " * bool(faults) + "Yellow dots are steps that were redone." * (
                    not kept.all()
                )
                chart = _fitted(partial(charts.curve, name, *data, height=200))
                main.append(_section("Loss", chart, element("p", key, class_="legend")))
            else:
                others.append(_section(name[:80], charts.curve(name[:80], *data, width=480, height=160)))
    if log.numbers:
        data = steps, np.asarray(log.durations_s), kept, faults
        others.append(_section("Step time in seconds", charts.curve("Time", *data, width=480, height=160)))
    hint = element("p", "No step reported one. Call step.report(loss=loss) to see it here.", class_="quiet")
    return main or [_section("Loss", hint)], others


def _seconds(figures: Figures) -> dict[TimeUse, float]:
    """The uses that are worth a mention."""
    return {use: seconds for use in TimeUse if (seconds := figures.seconds[use.name.lower()]) >= 0.001}


def _legend(figures: Figures) -> Markup:
    keys = {use.name.lower(): _USES[use] for use in _seconds(figures)}
    keys |= {"fault": "Fault"} if figures.faults else {}
    keys |= {"save": "Save"} if figures.saves else {}
    if any(notice.event in ("node-lost", "new-head") for notice in figures.notices):
        keys["node"] = "Node lost"
    keys |= {"start": "Started again"} if figures.starts > 1 else {}
    entries = (element("span", element("i", class_=key), words) for key, words in keys.items())
    return element("p", entries, class_="legend")


def _losses(figures: Figures) -> Markup:
    lost = {use: seconds for use, seconds in _seconds(figures).items() if use not in USEFUL}
    if not lost:
        return element("p", "None was lost.", class_="quiet")
    rows = (
        (
            _USES[use],
            duration(seconds),
            f"{seconds / figures.running_s:.1%}",
            element("i", class_=use.name.lower(), style=f"width:{seconds / max(lost.values()):.1%}"),
        )
        for use, seconds in sorted(lost.items(), key=lambda item: -item[1])
    )
    return _table(rows, "losses")


def _incidents(incidents: list[IncidentFigures]) -> Iterator[Markup]:
    shown = sorted(incidents, key=lambda one: (one.exact is not False, -one.lost_s))[:_MOST_INCIDENTS]
    if len(shown) < len(incidents):
        words = (
            f"{len(shown)} of {len(incidents):,}: those not exact, and the costliest. --json lists them all."
        )
        yield element("p", words, class_="quiet")
    for incident in sorted(shown, key=lambda incident: incident.at_s):
        yield element("article", element("div", _story(incident)), element("dl", _parts(incident)))
    key = (
        "Noticing: until the fault was found. Set-up: until every rank was there and had its plan. "
        "Transfer: until every rank had its state. Redone: finished steps that were rolled back. "
        "Other: the step in flight, and a slower first step."
    )
    yield element("p", key, class_="key quiet")


def _story(incident: IncidentFigures) -> Iterator[Markup]:
    """What happened, whether the recovery was exact, and where the run went on from."""
    if len(incident.kinds) == 1:
        what = "hung" if incident.kinds == ["hang"] else fault_words(incident.kinds[0][:80])
        title = f"{ranks(incident.ranks)} {what}"
    else:
        title = (
            f"{', '.join(incident.kinds):.80} of {ranks(incident.ranks)}"
            if incident.kinds
            else "state was restored"
        )
    style, verdict = (
        _VERDICTS[incident.exact] if incident.source is not None else ("unknown", "No recovery logged")
    )
    yield element(
        "h3", f"Step {incident.step:,}: {title} ", element("span", verdict, class_=f"verdict {style}")
    )
    detail = incident.detail if len(incident.detail) <= 300 else f"{incident.detail[:300]}…"
    sentences = [
        f"At {duration(incident.at_s)}{': ' * bool(detail)}{detail.removesuffix('.')}.",
        _RESPONSES.get(incident.response),
        incident.source and f"Went on from {source_words(incident.source[:80])}.",
    ]
    yield element("p", " ".join(filter(None, sentences)), class_="quiet")
    if incident.exact is False:
        yield element("p", f"Cause: {incident.cause[:500] or 'unknown'}", class_="cause")


def _parts(incident: IncidentFigures) -> Iterator[Markup]:
    steps = f"{incident.steps_lost:,} step{'s' * (incident.steps_lost != 1)}"
    parts = (
        ("Noticing", incident.noticing_s, ""),
        ("Set-up", incident.setup_s, ""),
        ("Transfer", incident.transfer_s, ""),
        ("Redone", incident.redone_s, steps if incident.steps_lost else ""),
        ("Other", incident.other_s, ""),
        ("Time lost", incident.lost_s, ""),
    )
    for title, seconds, note in parts:
        value = "\N{EN DASH}" if seconds is None else duration(round(seconds, 3))
        note = element("small", note) if note else ""
        yield element("div", element("dt", title), element("dd", value, note))


def _notices(notices: list[NoticeFigures]) -> Iterator[Markup]:
    if len(notices) > _MOST_NOTICES:
        words = f"The last {_MOST_NOTICES} of {len(notices):,}. --json lists them all."
        yield element("p", words, class_="quiet")
    rows = (
        (duration(notice.at_s), f"after step {notice.after_step:,}", notice.text[:500])
        for notice in notices[-_MOST_NOTICES:]
    )
    yield _table(rows, "notices")


def _table(rows: Iterable[Sequence[str]], kind: str) -> Markup:
    return element(
        "table", (element("tr", (element("td", cell) for cell in row)) for row in rows), class_=kind
    )
