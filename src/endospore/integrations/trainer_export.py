"""Converting a job's checkpoint, written on a stop or a fatal fault, to the trainer's own format.

The conversion runs none of the script's code, since every worker may be dead. What it needs from the script
is left in the job's folder as training begins: a recipe (JSON settings) and a template (a folder of small
files).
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
    """A job's checkpoint, opened for an exporter.

    Attributes:
        contents: The protected objects by name, with their tensors unread.
        records: Each rank's record, with its data position and generators.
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
        """`contents` with another tree, made of its own branches, so that tensors stream to the new file."""
        return canonical(replace(self.contents, tree=tree))


def prepare(folder: Path, library: str, recipe: dict[str, Any]) -> Path:
    """Write the recipe for `library`'s exporter. Returns the empty template folder, to be filled."""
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
    """The world size of the job's newest checkpoint in `folder`, or None if there is none."""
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
    """`export`, but a failure is only logged, so that it does not hide how the run itself ended."""
    try:
        export(folder)
    except (EndosporeError, OSError) as error:
        _log.warning(
            "endospore: the checkpoint in %s is kept for the next start to export: %s", folder, error
        )


def with_numbered_params(optimizer: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's state with parameters keyed by index, as torch saves it, in place of by name."""
    groups = optimizer.get("param_groups", [])
    number = {key: index for index, key in enumerate(key for group in groups for key in group["params"])}
    return optimizer | {
        "state": {number.get(key, key): value for key, value in optimizer.get("state", {}).items()},
        "param_groups": [group | {"params": [number[key] for key in group["params"]]} for group in groups],
    }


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
    if not folder.is_dir():
        return None
    with Checkpoints(folder, keep=None) as series:
        steps = series.steps()
    return folder / f"step-{max(steps)}" if steps else None
