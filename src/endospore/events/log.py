"""`events.jsonl`: one JSON object a line, each with a `time` and an `event` name."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from endospore.events.kinds import Event

FILE_NAME = "events.jsonl"
TRAINER_FOLDER = "_endospore"
"""The run's folder inside the output folder of a stock trainer."""
_MAX_LINE_BYTES = 16 << 20
_FLUSH_TIMEOUT_S = 60.0

_log = logging.getLogger("endospore")


def run_folder(named: Path) -> Path:
    """The folder with the event log, given that folder or a stock trainer's output folder.

    Under a Lightning trainer's root, it is the version last written to. With no log, `named` is returned.
    """
    if (named / FILE_NAME).exists():
        return named
    if (named / TRAINER_FOLDER).is_dir():
        return named / TRAINER_FOLDER
    logs = [log for above in ("*", "*/*") for log in named.glob(f"{above}/{TRAINER_FOLDER}/{FILE_NAME}")]
    return max(logs, key=lambda log: log.stat().st_mtime).parent if logs else named


class EventLog:
    """Appends to a run's log. A line reaches the operating system before `append` returns."""

    def __init__(self, folder: Path) -> None:
        self._file = (folder / FILE_NAME).open("a+b", buffering=0)
        if self._file.seek(0, os.SEEK_END):
            self._file.seek(-1, os.SEEK_END)
            if self._file.read(1) != b"\n":  # The last writer was killed in mid-line.
                self._file.write(b"\n")

    def append(self, event: Event | dict[str, Any]) -> None:
        """Write one line. An event of a kind that `kinds` lacks is a dict with `time` and `event`."""
        self._file.write(msgspec.json.encode(event) + b"\n")

    def close(self) -> None:
        self._file.close()


class EventReader:
    """Follows a log that may still be growing, or not exist yet."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._offset = 0

    def events(self) -> Iterator[Event]:
        """Yield the events written since the last call, passing over unknown kinds and invalid lines."""
        decode = msgspec.json.Decoder(Event).decode
        for line in self._lines():
            try:
                event = decode(line)
            except (ValueError, RecursionError):
                continue
            yield event

    def read(self) -> list[dict[str, Any]]:
        """Return the objects written since the last call, passing over lines that a crash cut short."""
        return [event for line in self._lines() if (event := _parse(line))]

    def _lines(self) -> Iterator[bytes]:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            # A line past the limit, such as a crash's run of zeros, comes in pieces that do not parse.
            while (line := file.readline(_MAX_LINE_BYTES)).endswith(b"\n") or len(line) == _MAX_LINE_BYTES:
                self._offset += len(line)
                yield line


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        event = msgspec.json.decode(line, type=dict[str, Any])
    except (ValueError, RecursionError):
        return None
    return (
        event if isinstance(event.get("event"), str) and isinstance(event.get("time"), int | float) else None
    )


class EventWriter:
    """Appends to a run's log from a thread, so that slow storage delays no caller.

    Calls take effect in their order. Only `flush` and `close` wait, and any thread may call them.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Event | Path | threading.Event | None] = queue.SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._write, name="endospore-event-log", daemon=True)
        self._thread.start()

    def use_folder(self, folder: Path | None) -> None:
        """Append later events to this folder's log, or with None drop them."""
        self._queue.put(folder)

    def append(self, event: Event) -> None:
        self._queue.put(event)

    def flush(self) -> None:
        self._queue.put(written := threading.Event())
        if not (self._closed or written.wait(_FLUSH_TIMEOUT_S)):
            _warn_of_delay()

    def close(self) -> None:
        self._queue.put(_END)
        self._thread.join(_FLUSH_TIMEOUT_S)
        self._closed = True
        if self._thread.is_alive():
            _warn_of_delay()

    def _write(self) -> None:
        log = None
        while True:
            item = self._queue.get()
            if item is None or item is _END or isinstance(item, Path):
                with contextlib.suppress(OSError):
                    if log:
                        log.close()
                log = _open(item) if isinstance(item, Path) else None
                if item is _END:
                    return
            elif isinstance(item, threading.Event):
                item.set()
            elif log:
                with contextlib.suppress(OSError):  # A full disk is for the next save to report.
                    log.append(item)


_END = threading.Event()


def _open(folder: Path) -> EventLog | None:
    try:
        return EventLog(folder)
    except OSError as error:
        _log.warning("endospore: the run in %s has no event log: %s", folder, error)
        return None


def _warn_of_delay() -> None:
    _log.warning("endospore: the event log is incomplete: its storage took over %g s", _FLUSH_TIMEOUT_S)
