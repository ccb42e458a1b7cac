"""An event log, read line by line into a form that holds millions of steps."""

from __future__ import annotations

import codecs
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import msgspec

from endospore.errors import EndosporeError
from endospore.events import FILE_NAME, Event
from endospore.events.kinds import BY_NAME, FORMAT_VERSION, SaveEvent, StartEvent, StepEvent, StopEvent
from endospore.events.log import run_folder

MOST_METRICS = 12
_LINE_BYTES = 1 << 20
_NOT_REPORTED = (SaveEvent, StopEvent)  # Requests, whose effects are logged too.


class _EventName(msgspec.Struct):
    event: str


@dataclass
class Series:
    """One metric's values, and the index of each one's step in the `RunLog`."""

    indices: array[int] = field(default_factory=lambda: array("q"))
    values: array[float] = field(default_factory=lambda: array("d"))


@dataclass
class RunLog:
    """The logged steps as columns, in the order of the log. After a rollback their numbers come again.

    Attributes:
        other_events: The events that are no steps, each with how many steps were logged before it.
        unreadable: How many lines were cut short or damaged.
    """

    numbers: array[int] = field(default_factory=lambda: array("q"))
    times: array[float] = field(default_factory=lambda: array("d"))
    durations_s: array[float] = field(default_factory=lambda: array("d"))
    metrics: dict[str, Series] = field(default_factory=dict)
    other_events: list[tuple[int, Event]] = field(default_factory=list)
    unreadable: int = 0

    def add(self, event: Event) -> None:
        index = len(self.numbers)
        if not isinstance(event, StepEvent):
            if not isinstance(event, _NOT_REPORTED):
                self.other_events.append((index, event))
            return
        self.numbers.append(event.step)
        self.times.append(event.time)
        self.durations_s.append(event.duration_s)
        for name, value in event.metrics.items():
            if name not in self.metrics and (len(self.metrics) < MOST_METRICS or name == "loss"):
                self.metrics[name] = Series()
            if (series := self.metrics.get(name)) and type(value) in (int, float) and abs(value) < 1e150:
                series.indices.append(index)
                series.values.append(value)


def read_run_log(run: Path) -> RunLog:
    """Read a run's folder, or its log by name. Unknown kinds of event are passed over."""
    path, log = run_folder(run) / FILE_NAME if run.is_dir() else run, RunLog()
    if not path.is_file():
        raise EndosporeError(f"{run} is not the folder of a run: it has no event log.")
    decode = msgspec.json.Decoder[Event](Event).decode
    try:
        with path.open("rb") as file:
            for line in _lines(file):
                try:
                    log.add(decode(line))
                except (ValueError, RecursionError):
                    log.unreadable += not _is_of_another_kind(line)
    except OSError as error:
        raise EndosporeError(f"cannot read {path}: {error.strerror}") from error
    if not (log.numbers or log.other_events):
        raise EndosporeError(f"{path} holds no events. Name the folder of a run that has started.")
    if any(isinstance(event, StartEvent) and event.format > FORMAT_VERSION for _, event in log.other_events):
        raise EndosporeError(f"a newer release wrote {path}. Upgrade endospore to read it.")
    return log


def _lines(file: BinaryIO) -> Iterator[bytes]:
    if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
        file.seek(0)
    while line := file.readline(_LINE_BYTES):
        if not line.isspace():
            yield line


def _is_of_another_kind(line: bytes) -> bool:
    try:
        return msgspec.json.decode(line, type=_EventName).event not in BY_NAME
    except (ValueError, RecursionError):
        return False
