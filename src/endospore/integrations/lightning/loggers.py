"""Making replacement workers log to the same version folder, and keeping CSV logs free of repeated rows."""

from __future__ import annotations

import csv
import functools
import importlib
import io
import itertools
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from endospore.integrations.lightning import launch_values
from endospore.integrations.lightning.library import PACKAGES, part

_PLACE = "_root_dir", "_save_dir", "_name", "_version"

_asked: Counter[str] = Counter()


@functools.cache
def attach(package: str) -> None:
    """Patch the package's logger classes, not instances: a script may log before it has a trainer."""
    loggers = importlib.import_module(f"{package}.loggers")
    for kind in (loggers.CSVLogger, loggers.TensorBoardLogger):
        kind._get_next_version = functools.partialmethod(_next_version, kind._get_next_version)
    writer = importlib.import_module(f"{PACKAGES[package]}.loggers.csv_logs")._ExperimentWriter
    writer._check_log_dir_exists = functools.partialmethod(_begin_file, writer._check_log_dir_exists)


def _numbered(name: str) -> str:
    _asked[name] += 1
    return f"{name}/{_asked[name]}"


def _next_version(logger: Any, stock: Callable[[Any], int]) -> int:
    name = _numbered(f"version/{logger._root_dir}/{logger.name}")
    return launch_values.first_choice(name, lambda: stock(logger))


def _begin_file(writer: Any, stock: Callable[[Any], None]) -> None:
    """Let only a rank's first worker delete an existing CSV file. A replacement appends to it."""
    launch_values.first_choice(_numbered(f"csv/{writer.log_dir}"), lambda: stock(writer))
    writer.metrics_keys = list(_read(writer).fieldnames or ())


def writing_folders(trainer: Any) -> list[Any]:
    """The loggers that write to a version's folder."""
    kinds = part(trainer, "loggers:CSVLogger"), part(trainer, "loggers:TensorBoardLogger")
    return [logger for logger in trainer.loggers if isinstance(logger, kinds)]


def keep_places(trainer: Any) -> None:
    """Give a replacement's loggers the first worker's folders, even if the script names them by the time."""
    for index, logger in enumerate(writing_folders(trainer)):
        _ = logger.version
        own = {name: vars(logger)[name] for name in _PLACE if name in vars(logger)}
        if (first := launch_values.first_choice(f"logger/{index}", own.copy)) != own:
            vars(logger).update(first, _experiment=None)


def redirect(trainer: Any, folder: Path) -> None:
    """For a drill: send CSV and TensorBoard logs to `folder`, and drop all other loggers."""
    trainer.loggers = writing_folders(trainer)
    for logger in trainer.loggers:
        vars(logger).update(_root_dir=str(folder), _save_dir=str(folder), _version=0, _experiment=None)


class CsvRows:
    """The number of rows in a CSV logger's file, as protected state. After a load, `settle` truncates it."""

    def __init__(self, logger: Any) -> None:
        self._writer = writer = logger.experiment
        self._written = sum(1 for _ in _read(writer))
        self._loaded: dict[str, Any] | None = None

    def save(self, stock: Callable[[], None]) -> None:
        """Call the writer's own `save`, and count the rows that it writes."""
        count = len(self._writer.metrics)
        stock()
        self._written += count

    def state_dict(self) -> dict[str, Any]:
        writer = self._writer
        return self._loaded or {"rows": self._written, "keys": writer.metrics_keys, "unsaved": writer.metrics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def settle(self) -> None:
        """If a state was loaded, remove the rows that were written after it."""
        writer, state, self._loaded = self._writer, self._loaded, None
        if state is None:
            return
        rows = list(itertools.islice(_read(writer), state["rows"]))
        path, keys = writer.metrics_file_path, list(state["keys"])
        if rows:
            with writer._fs.open(partial := f"{path}.partial", "w", newline="") as file:
                table = csv.DictWriter(file, keys, extrasaction="ignore")
                table.writeheader()
                table.writerows(rows)
            writer._fs.mv(partial, path)
        elif writer._fs.isfile(path):
            writer._fs.rm_file(path)
        self._written, writer.metrics_keys, writer.metrics = len(rows), keys, list(state["unsaved"])


def _read(writer: Any) -> csv.DictReader[str]:
    if not writer._fs.isfile(writer.metrics_file_path):
        return csv.DictReader([])
    with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
        return csv.DictReader(io.StringIO(file.read(), newline=""))
