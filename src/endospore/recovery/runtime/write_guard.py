"""Keeps code that is only being passed over from replacing files."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from endospore.errors import RecoveryError
from endospore.pytorch.file_writes import watch_file_writes

EPOCHS_FIX = "Write `for epoch in job.epochs(n):` in place of `for epoch in range(n):`"
_CLOCK_TICK_S = 0.02  # File systems keep a coarser clock.


class WriteGuard:
    """The script's code after a finished loop runs again in a resume, and must leave that loop's files alone.

    `start_over` is for a script that cannot be edited. Without it, such a write raises `RecoveryError`.
    """

    def __init__(self, start_over: Callable[[str], NoReturn] | None) -> None:
        self._start_over, self._watching = start_over, contextlib.ExitStack()

    def watch(self) -> None:
        self.close()
        self._watching.enter_context(watch_file_writes(partial(self._check, time.time() - _CLOCK_TICK_S)))

    def close(self) -> None:
        self._watching.close()

    def _check(self, since: float, path: Path, replaces: bool) -> None:
        if not (replaces and _is_data(path) and path.stat().st_mtime < since):
            return
        if self._start_over:
            self.close()
            self._start_over(f"the code after a finished training would overwrite {path.name}")
        raise RecoveryError(
            "to resume in a later loop, the script runs the code after a finished one again, with other "
            f"weights than it had then. That would overwrite {str(path)!r}, so the job stops, with its state "
            f"kept. {EPOCHS_FIX}, which passes over finished epochs or phases, and start it again."
        )


def _is_data(path: Path) -> bool:
    return path.is_file() and path.parts[1] not in ("dev", "proc") and "__pycache__" not in path.parts
