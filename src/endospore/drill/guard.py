"""Keeps the script's own writes out of the folders of real runs."""

from __future__ import annotations

import contextlib
import errno
import os
from pathlib import Path

from endospore.events.log import FILE_NAME, TRAINER_FOLDER
from endospore.pytorch.file_writes import watch_file_writes


def real_runs_read_only(site: Path) -> contextlib.AbstractContextManager[None]:
    """Refuse Python's and `torch.save`'s changes to a run's folder outside `site`."""
    site = site.resolve()

    def check(path: Path, destroys: bool) -> None:
        if not path.is_relative_to(site) and (run := next(filter(_is_run, path.parents), None)):
            advice = "Give the script another output folder"
            raise PermissionError(errno.EACCES, f"a drill leaves the run in {run} alone. {advice}", str(path))

    return watch_file_writes(check)


def _is_run(folder: Path) -> bool:
    """Whether a folder is a run's, or the output folder of a stock trainer's run."""
    names = FILE_NAME, ".endospore.lock"
    return any(
        all(os.access(at / name, os.F_OK) for name in names) for at in (folder, folder / TRAINER_FOLDER)
    )
