"""HTML elements that escape their text, and durations and ranks in words."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape


class Markup(str):
    """Finished HTML. Any other string is escaped when it goes into an element."""


def element(name: str, /, *children: str | Iterable[str], **attributes: str | float) -> Markup:
    """An element with escaped children and attributes. `aria_label` is `aria-label`; `class_` is `class`."""
    texts = {key: escape(v) if isinstance(v, str) else f"{v:.6g}" for key, v in attributes.items()}
    opening = "".join(f' {key.rstrip("_").replace("_", "-")}="{text}"' for key, text in texts.items())
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    inside = "".join(part if isinstance(part, Markup) else escape(part) for part in parts)
    return Markup(f"<{name}{opening}>{inside}</{name}>")


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{1000 * seconds:.3g} ms" if seconds >= 1e-6 else "0 s"
    for unit, length_s, most in (("s", 1, 120), ("min", 60, 120), ("h", 3600, 72)):
        if seconds < most * length_s:
            return f"{seconds / length_s:.3g} {unit}"
    return f"{seconds / 86400:,.1f} days"


def ranks(numbers: list[int]) -> str:
    more = f" and {len(numbers) - 8:,} more" * (len(numbers) > 8)
    return f"rank{'s' * (len(numbers) != 1)} {', '.join(map(str, numbers[:8]))}{more}"
