"""The report's pictures, as SVG. Data is reduced to what a pixel can show, so a page's size has a bound."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from endospore.events import kinds
from endospore.report.accounting import TimeAccount, TimeUse
from endospore.report.markup import Markup, duration, element, ranks

_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 32, 8, 24
_MOST_LANES = 32
_MOST_TALL_LINES = 20
_MARK_SPACING = 6

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class _Scale:
    """From values between `low` and `high` to pixels between `near` and `far`."""

    low: float
    high: float
    near: float
    far: float

    def __call__(self, values: Floats | float) -> Floats:
        span = self.high - self.low
        share = (np.asarray(values) - self.low) / span if span > 0 else np.full(np.shape(values), 0.5)
        return np.asarray(self.near + share * (self.far - self.near))

    def ticks(self, count: int, *, least: float = 0.0, unit: float = 1.0) -> list[float]:
        """At most about `count` round multiples of `unit`, no closer than `least`."""
        rough = max((self.high - self.low) / unit / count, least)
        if rough <= max(1e-12 * abs(self.high), 1e-300):
            return [self.low]
        power = 10.0 ** math.floor(math.log10(rough))
        gap = unit * next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        return [gap * index for index in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


def curve(
    name: str,
    steps: Floats,
    values: Floats,
    kept: NDArray[np.bool_],
    faults: Sequence[int] = (),
    *,
    width: int,
    height: int,
) -> Markup:
    """A metric by step: a line through each pixel's mean, a band over its range, and dots if undone."""
    is_log = bool(values.min() > 0 and values.max() > 30 * values.min())
    values = np.log10(values) if is_log else values
    x = _Scale(steps.min(), steps.max(), _LEFT, width - _RIGHT)
    y = _Scale(values.min(), values.max(), height - _BOTTOM - 4, _TOP)
    parts = []
    for tick in y.ticks(height // 40, least=float(is_log)):
        at, label = float(y(tick)), f"{10**tick if is_log else tick:.6g}"
        parts.append(element("line", x1=_LEFT, x2=width - _RIGHT, y1=at, y2=at, class_="grid"))
        parts.append(element("text", label, x=_LEFT - 8, y=at + 4, text_anchor="end"))
    for tick in x.ticks(max(4, width // 110), least=1):
        parts.append(element("text", f"{tick:,.0f}", x=float(x(tick)), y=height - 6, text_anchor="middle"))
    struck = sorted({round(float(x(step))) for step in faults if x.low <= step <= x.high})
    reach = _TOP if len(struck) <= _MOST_TALL_LINES else height - _BOTTOM - 5
    for at in struck:
        parts.append(element("line", x1=at, x2=at, y1=reach, y2=height - _BOTTOM, class_="struck"))
    if kept.any():
        columns, low, mean, high = _by_column(x(steps[kept]), y(values[kept]))
        band = _points(np.append(columns, columns[::-1]), np.append(low, high[::-1]))
        parts.append(element("polygon", points=band, class_="band"))
        parts.append(element("path", d=f"M{_points(columns, mean)}h0", class_="line"))
    if not kept.all():
        columns, _, mean, _ = _by_column(x(steps[~kept]), y(values[~kept]))
        dots = "".join(f"M{a:.1f},{b:.1f}h0" for a, b in zip(columns, mean, strict=True))
        parts.append(element("path", d=dots, class_="undone"))
    return _picture(f"{name} by step", width, height, parts)


def _by_column(xs: Floats, ys: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """Each column of pixels that has points, with their least, mean and greatest height."""
    order = np.argsort(xs, kind="stable")
    columns, firsts, counts = np.unique(xs[order].round(), return_index=True, return_counts=True)
    ys = ys[order]
    mean = np.add.reduceat(ys, firsts) / counts
    return columns, np.minimum.reduceat(ys, firsts), mean, np.maximum.reduceat(ys, firsts)


def _points(xs: Floats, ys: Floats) -> str:
    return " ".join(f"{x:.0f},{y:.1f}" for x, y in zip(xs, ys, strict=True))


def timeline(account: TimeAccount, *, width: int) -> Markup:
    """A lane for each rank, or for each block of a large job's ranks, under a row for saves and nodes."""
    size = max(1, account.world_size)
    block = -(-size // _MOST_LANES)
    lanes = -(-size // block)
    pitch, top = (26 if lanes <= 8 else 15), _TOP + 20
    bottom = top + lanes * pitch
    x = _Scale(0.0, account.now_s, _LEFT + 16 * (block > 1), width - _RIGHT)
    parts = [element("text", "run", x=x.near - 8, y=top - 6, text_anchor="end")]
    # Ranks take each step together, so the lanes share their background and differ in their marks.
    for use, left, right in _stretches(account, x):
        area = {"x": left, "y": top, "width": right - left, "height": bottom - top}
        parts.append(element("rect", class_=use.name.lower(), **area))
    for lane in range(lanes):
        first, last, level = lane * block, min(size, (lane + 1) * block) - 1, top + lane * pitch
        label = f"rank {first}" if block == 1 else f"{first}-{last}"
        parts.append(element("text", label, x=x.near - 8, y=level + pitch / 2 + 4, text_anchor="end"))
        parts.append(element("line", x1=x.near, x2=x.far, y1=level, y2=level, class_="gap"))
    unit, length_s = next((unit for unit in (("h", 3600), ("min", 60)) if x.high > 5 * unit[1]), ("s", 1))
    for tick in x.ticks(max(4, width // 110), unit=length_s):
        label = f"{tick / length_s:g} {unit}"
        parts.append(element("text", label, x=float(x(tick)), y=bottom + 18, text_anchor="middle"))

    crowds: defaultdict[tuple[str, int, int], list[tuple[float, str]]] = defaultdict(list)
    for at_s, event in account.marks:
        kind, struck, words = _describe(event)
        at = float(x(at_s))
        for lane in {min(lanes - 1, rank // block) for rank in struck} or {0}:
            crowds[kind, lane, int(at // _MARK_SPACING)].append((at, f"{duration(at_s)}: {words}"))
    for at_s, _, event in account.notices:
        if isinstance(event, kinds.NodeLostEvent | kinds.NewHeadEvent):
            at, is_lost = float(x(at_s)), isinstance(event, kinds.NodeLostEvent)
            words = f"the node at {event.host:.80} {'was lost' if is_lost else 'became the head'}"
            crowds["node", 0, int(at // _MARK_SPACING)].append((at, f"{duration(at_s)}: {words}"))
    for (kind, lane, _), crowd in crowds.items():
        at, words = crowd[0]
        middle = top + (lane + 0.5) * pitch
        shapes = {
            "save": f"M{at:.1f},{top - 3}l-4,-11h8z",
            "node": f"M{at - 4:.1f},{top - 13}h8v8h-4V{top}V{top - 5}h-4z",
            "start": f"M{at:.1f},{_TOP}V{bottom}",
            "fault": f"M{at - 6:.1f},{middle}a6,6 0 0 0 12,0a6,6 0 0 0 -12,0",
            "straggler": f"M{at:.1f},{middle - 6}l6,6l-6,6l-6,-6z",
        }
        more = f", and {len(crowd) - 1:,} more" * (len(crowd) > 1)
        parts.append(element("path", element("title", words + more), d=shapes[kind], class_=kind))
    return _picture("What each rank did, by running time", width, bottom + _BOTTOM, parts)


def _stretches(account: TimeAccount, x: _Scale) -> Iterator[tuple[TimeUse, float, float]]:
    """The left and right edge of each stretch of pixels whose time went mostly to one use."""
    if not account.uses:
        return
    ends_s, uses = np.append(0.0, account.ends_s), np.frombuffer(account.uses, np.uint8)
    edges_s, lengths_s = np.linspace(0.0, x.high, int(x.far - x.near) + 1), np.diff(ends_s)
    spent_s = [
        np.interp(edges_s, ends_s, np.append(0.0, np.cumsum(lengths_s * (uses == use)))) for use in TimeUse
    ]
    left = x.near
    for use, pixels in itertools.groupby(np.diff(spent_s).argmax(axis=0)):
        right = left + len(list(pixels))
        yield TimeUse(use), left, right
        left = right


def _describe(event: kinds.Event) -> tuple[str, list[int], str]:
    """The kind of an event's mark, the ranks that get one, and its tooltip."""
    match event:
        case kinds.FaultEvent():
            return "fault", event.ranks, f"{event.kind:.40} of {ranks(event.ranks)} at step {event.step:,}"
        case kinds.StragglerEvent():
            return "straggler", [event.rank], f"rank {event.rank} works {event.factor:.3g} times as long"
        case kinds.SavedEvent():
            return "save", [], f"step {event.step:,} saved, with a stall of {duration(event.stall_s)}"
        case kinds.LastBreathEvent():
            return "save", [], f"a last-breath checkpoint of step {event.step:,}"
        case kinds.ResizedEvent():
            return "start", [], f"the job went on with {event.world_size:,} ranks"
    return "start", [], "the job was started again"


def _picture(label: str, width: int, height: int, parts: list[Markup]) -> Markup:
    return element("svg", parts, viewBox=f"0 0 {width} {height}", role="img", aria_label=label)
