"""Turning the checkpoint that a trainer's job writes on a stop or a last breath into the trainer's own.

This runs none of the script's code, since every worker may be dead. What only the script knows, it leaves
in the job's folder as training begins: a recipe, and a template of small files.
"""

from __future__ import annotations

import contextlib
import logging
import os
import pkgutil
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from endospore.api.checkpoint_series import Checkpoints
from endospore.api.loading import load, open_selected
from endospore.checkpoint.save_group import TIMEOUT_S
from endospore.errors import EndosporeError
from endospore.formats.options import Options
from endospore.recovery.state import job_state
from endospore.recovery.state.job_state import JOB_KEY
from endospore.recovery.state.records import Record
from endospore.storage.locate import locate
from endospore.tensors.tensor_source import Contents
from endospore.tensors.tree import canonical

#: By library: the function that writes a `JobCheckpoint` in its format, and returns the path.
_EXPORTERS = {
    "transformers": "endospore.integrations.hf.export:export",
    "lightning": "endospore.integrations.lightning.export:export",
}
_PLAN, _RECIPE, _TEMPLATE = "export", "recipe.json", "template"

_log = logging.getLogger("endospore")


@dataclass(frozen=True)
class JobCheckpoint:
    """A job's checkpoint.

    Attributes:
        contents: The protected objects by name, with their tensors unread.
        records: Each rank's.
        recipe, template: As given to `prepare`, and as filled after it.
    """

    path: Path
    contents: Contents
    records: list[Record]
    recipe: dict[str, Any]
    template: Path

    def load(self, name: str) -> Any:
        """One protected object's state, in memory."""
        return load(self.path, select=name, arrays=None)[name]

    def part(self, tree: Any) -> Contents:
        """Contents to write, made of branches of `contents.tree`."""
        return canonical(replace(self.contents, tree=tree))


def prepare(folder: Path, library: str, recipe: dict[str, Any]) -> Path:
    """Leave a recipe for the exporter. Returns the template, an empty folder."""
    shutil.rmtree((plan := folder / _PLAN) / _TEMPLATE, ignore_errors=True)
    (plan / _TEMPLATE).mkdir(parents=True)
    (plan / _RECIPE).write_bytes(msgspec.json.encode({"library": library, **recipe}))
    return plan / _TEMPLATE


def template_of(folder: Path) -> Path:
    return folder / _PLAN / _TEMPLATE


def discard(folder: Path) -> None:
    """Remove the job's checkpoints."""
    for path in folder.glob("step-*"):
        shutil.rmtree(path, ignore_errors=True)


def saved_world_size(folder: Path) -> int | None:
    """That of the job's checkpoint, if it has one."""
    if (path := _newest(folder)) is None:
        return None
    return int(load(path, select=f"{JOB_KEY}.world_size")[JOB_KEY]["world_size"])


def export(folder: Path) -> Path | None:
    """Export the job's checkpoint, if it has one, and then remove it. Several processes may try at once."""
    if not any(folder.glob("step-*")):
        return None
    with Checkpoints(folder / _PLAN) as exporters:
        exporters.lock(wait_s=TIMEOUT_S)
        if (path := _newest(folder)) is None:
            return None
        recipe = msgspec.json.decode((folder / _PLAN / _RECIPE).read_bytes())
        state = load(path, select=JOB_KEY, arrays="numpy")[JOB_KEY]
        size = state["world_size"]
        records = [job_state.read(state, rank, size, str(path)).record for rank in range(size)]
        contents = open_selected(locate(path), Options())
        with contextlib.closing(contents.source):
            saved = JobCheckpoint(path, contents, records, recipe, folder / _PLAN / _TEMPLATE)
            written: Path = pkgutil.resolve_name(_EXPORTERS[recipe["library"]])(saved)
        discard(folder)
    _log.warning("endospore: the trainer can resume from %s", written)
    return written


def export_or_warn(folder: Path) -> None:
    """For the end of a run, whose own outcome is the one to report."""
    try:
        export(folder)
    except (EndosporeError, OSError) as error:
        _log.warning(
            "endospore: the checkpoint in %s is kept for the next start to export: %s", folder, error
        )


def sync_tree(folder: Path) -> None:
    """Make a folder and all in it durable."""
    for path in (*folder.rglob("*"), folder):
        sync(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _newest(folder: Path) -> Path | None:
    with Checkpoints(folder, keep=None) as series:
        steps = series.steps()
    return folder / f"step-{max(steps)}" if steps else None
