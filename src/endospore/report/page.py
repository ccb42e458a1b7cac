"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from importlib.resources import files

import numpy as np

from endospore.events.wording import not_exact
from endospore.report import charts
from endospore.report.accounting import USEFUL, TimeAccount, TimeUse
from endospore.report.figures import Figures, IncidentFigures
from endospore.report.markup import Markup, duration, element, ranks

_MOST_INCIDENTS = 200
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
    TimeUse.REDONE: "Steps rolled back",
}
_STATES = {
    "finished": "Finished at",
    "stopped": "Stopped on request at",
    "failed": "Failed after",
    "unfinished": "Still running, or killed, at",
}
_SOURCES = {None: "did not recover", "live": "live state", "setup": "the start"}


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
        _section("Timeline", charts.timeline(account), _legend(figures)),
        _section("Where the lost time went", _losses(figures)),
        element("div", others, class_="pairs"),
        _section("Faults", *_incidents(figures.incidents)) if figures.incidents else (),
    )
    return f"<!DOCTYPE html>\n{element('html', head, body, lang='en')}\n"


def _section(title: str, *content: Markup) -> Markup:
    return element("section", element("h2", title), content)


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
            f"{duration(figures.median_step_s or 0)} each, {figures.steps_redone:,} rolled back",
        ),
        (
            "Faults",
            f"{sum(figures.faults.values()):,}",
            ", ".join(f"{figures.faults[kind]:,} {kind:.20}" for kind in kinds[:6]) or "none",
        ),
    ]
    for title, value, note in tiles:
        yield element(
            "section", element("h2", title), element("b", value), element("p", note, class_="quiet")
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
                main.append(_section("Loss", charts.curve(name, *data, height=200)))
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
    return _table((), rows, "losses")


def _incidents(incidents: list[IncidentFigures]) -> Iterator[Markup]:
    shown = sorted(incidents, key=lambda incident: -incident.lost_s)[:_MOST_INCIDENTS]
    if len(shown) < len(incidents):
        words = f"The {len(shown)} costliest of {len(incidents):,}. --json lists them all."
        yield element("p", words, class_="quiet")
    rows = (
        (
            duration(incident.at_s),
            f"{incident.step:,}",
            f"{', '.join(incident.kinds):.80} of {ranks(incident.ranks)}",
            incident.detail[:300],
            incident.response[:40],
            _SOURCES.get(incident.source, f"a {incident.source}")[:40]
            + ("" if incident.exact else f"; {not_exact(incident.cause):.300}"),
            f"{incident.steps_lost:,}",
            duration(incident.lost_s),
        )
        for incident in sorted(shown, key=lambda incident: incident.at_s)
    )
    titles = ("At", "Step", "Fault", "Detail", "Response", "Went on from", "Steps lost", "Time lost")
    yield _table(titles, rows, "incidents")


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]], kind: str) -> Markup:
    head = [element("tr", (element("th", title) for title in titles))] if titles else []
    body = (element("tr", (element("td", cell) for cell in row)) for row in rows)
    return element("table", head, body, class_=kind)
