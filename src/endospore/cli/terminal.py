"""Printing for people and for programs. Text from a file never reaches the terminal as control codes."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from endospore.events.wording import printable


def open_closed_streams() -> None:
    """Give closed standard streams the null device, or the next files to be opened would take their place."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", closefd=False)


def say(*lines: str, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    text, encoding = "\n".join(map(printable, lines)), stream.encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.translate(str.maketrans("├└│─", "|`|-"))
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def say_json(document: Any) -> None:
    """Print one line of JSON. It has no NaN or infinity, so those are written as strings."""
    plain = json.loads(json.dumps(document, default=repr), parse_constant=str)
    print(json.dumps(plain))


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.95:
            return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Rows with their cells lined up. The last cell of a row may be as long as it likes."""
    cells = [list(map(printable, row)) for row in rows]
    widths: dict[int, int] = {}
    for row in cells:
        for index, cell in enumerate(row[:-1]):
            widths[index] = max(widths.get(index, 0), min(len(cell), 80))
    return ["  ".join(cell.ljust(widths.get(i, 0)) for i, cell in enumerate(row)).rstrip() for row in cells]


@contextlib.contextmanager
def progress(action: str) -> Iterator[Callable[[int, int], None] | None]:
    """A function to call with the bytes done and due, or None unless there is a terminal to show them on."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    parts = (action, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*parts, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(action, total=None)
        yield lambda done, due: bar.update(task, completed=done, total=due)
