"""Writing a `.ckpt` that Lightning's own resume finds, from a job's checkpoint. This imports no Lightning."""

from __future__ import annotations

import itertools
import logging
import shutil
from collections import OrderedDict
from pathlib import Path
from typing import Any

import msgspec
import torch

from endospore.api.loading import load
from endospore.api.saving import save
from endospore.integrations.trainer_export import JobCheckpoint, sync_tree, with_numbered_params
from endospore.pytorch.state.serialization import unpack
from endospore.recovery.runtime.cursor import Cursor
from endospore.recovery.state.registry import GENERATORS

CONSTANT_FILE = "constant.safetensors"
"""In the template: the parts of a checkpoint that training does not change."""
WRITTEN_FILE = "written"
"""In the template: the path of a checkpoint that the workers wrote themselves as they stopped."""
RESCUED = "rescued-step="
"""Begins the name of a checkpoint that lacks what the script's `on_save_checkpoint` would have added."""
PLACES = "endospore_places"
"""A key of the checkpoint: each rank's place in the data and its generators, which Lightning lacks."""
MODEL, LOOPS, SCALER = "model", "lightning_loops", "scaler"

_log = logging.getLogger("endospore")


class LightningRecipe(msgspec.Struct):
    """What the exporter must know of a fit to write its checkpoint.

    Attributes:
        folder, last, extension: Where the trainer's last checkpoint belongs.
        keeper: The state key of the `ModelCheckpoint` that looks there.
        weights: The keys of the module's `state_dict`.
        callbacks, others: For each state key of a callback, or key of the checkpoint, the object that has it.
        hooks: Code of the script that takes part in both saving and loading.
    """

    folder: str
    last: str
    extension: str
    keeper: str | None
    weights: list[str]
    optimizers: list[str]
    schedulers: list[str]
    callbacks: dict[str, str]
    others: dict[str, str]
    hooks: list[str]
    has_loader_state: bool


def export(saved: JobCheckpoint) -> Path:
    if (written := saved.template / WRITTEN_FILE).exists():
        return Path(written.read_text())
    recipe, tree = msgspec.convert(saved.recipe, LightningRecipe), saved.contents.tree
    checkpoint, weights = load(saved.template / CONSTANT_FILE), saved.load(MODEL)
    loops = msgspec.msgpack.decode(saved.load(LOOPS)["encoded"])
    fit = checkpoint["loops"]["fit_loop"]
    fit |= loops["counters"]
    fit["epoch_loop.state_dict"]["_batches_that_stepped"] = loops["flags"]["epoch_loop."][
        "_batches_that_stepped"
    ]
    if recipe.has_loader_state and (cursor := saved.records[0].cursor) and (own := Cursor.decode(cursor).own):
        fit["state_dict"]["combined_loader"] = [unpack(own)]
    automatic = fit["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
    manual = fit["epoch_loop.manual_optimization.optim_step_progress"]

    def states(names: dict[str, str]) -> dict[str, Any]:
        found = {key: saved.load(name) for key, name in names.items() if name in tree}
        return {key: inner for key, state in found.items() if (inner := state.get("state", state))}

    # A job names a tensor without the wrappers around its module, and Lightning with them.
    keys = (
        recipe.weights
        if len(recipe.weights) == len(weights) and set(recipe.weights) != set(weights)
        else weights
    )
    checkpoint |= {
        "global_step": automatic["total"]["completed"] + manual["total"]["completed"],
        "state_dict": OrderedDict(zip(keys, weights.values(), strict=True)),
        "callbacks": states(recipe.callbacks),
        "optimizer_states": [with_numbered_params(saved.load(name)) for name in recipe.optimizers],
        "lr_schedulers": [saved.load(name) for name in recipe.schedulers],
        **states(recipe.others),
    }
    as_lightning_saves(checkpoint)
    add_places(checkpoint, [(record.cursor, record.entries[GENERATORS]) for record in saved.records])
    if recipe.hooks:
        path = Path(recipe.folder, f"{RESCUED}{checkpoint['global_step']}{recipe.extension}")
        shutil.rmtree(state := job_state_of(path), ignore_errors=True)
        shutil.copytree(saved.path, state / saved.path.name)
        sync_tree(state)  # Before the file, so that a rescued file always has all of its state.
        _log.warning(
            'endospore: the last checkpoint lacks what %s would add. ckpt_path="last" resumes from it '
            "under `endospore run`.",
            " and ".join(recipe.hooks),
        )
    else:
        path = name_as_last(checkpoint, recipe)
    if path.is_symlink():
        path.unlink()
    save(checkpoint, path, format="torch", local=True)
    return path


def add_places(checkpoint: dict[str, Any], places: list[tuple[bytes, bytes]]) -> None:
    """Add each rank's cursor and generators, as a tensor, which every way to load a checkpoint allows."""
    checkpoint[PLACES] = torch.frombuffer(bytearray(msgspec.msgpack.encode(places)), dtype=torch.uint8)


def places_in(checkpoint: dict[str, Any]) -> list[tuple[bytes, bytes]]:
    if (data := checkpoint.get(PLACES)) is None:
        return []
    return msgspec.msgpack.decode(data.cpu().numpy().tobytes(), type=list[tuple[bytes, bytes]])


def job_state_of(rescued: Path) -> Path:
    """The folder beside a rescued checkpoint that holds the job's own, with the followed attributes."""
    return rescued.with_name(f".{rescued.name}.state")


def as_lightning_saves(checkpoint: dict[str, Any]) -> None:
    """Adjust a checkpoint's progress counters, in place, to those that `ModelCheckpoint` would have saved.

    Lightning infers from the counters where to resume, and recognizes only the points at which its own hooks
    save.
    """
    fit = checkpoint["loops"]["fit_loop"]
    epochs, batches = fit["epoch_progress"], fit["epoch_loop.batch_progress"]

    def add(progress: dict[str, Any], name: str, amount: int) -> None:
        progress["total"][name] += amount
        progress["current"][name] += amount

    is_in_epoch = epochs["total"]["started"] > epochs["total"]["processed"]
    if epochs["total"]["ready"] == epochs["total"]["completed"] > 0:
        add(epochs, "completed", -1)
    elif is_in_epoch and batches["is_last_batch"]:
        add(epochs, "processed", 1)
    elif is_in_epoch and batches["current"]["completed"] == batches["current"]["processed"] > 0:
        add(batches, "completed", -1)
        fit["epoch_loop.state_dict"]["_batches_that_stepped"] -= 1
    checkpoint["epoch"] = epochs["current"]["completed"]


def name_as_last(checkpoint: dict[str, Any], recipe: LightningRecipe) -> Path:
    """Choose `last.ckpt`, or `last-vN.ckpt` if another run has that, and tell the callback's state."""
    keeper = checkpoint["callbacks"].get(recipe.keeper, {})
    names = (recipe.last + f"-v{n}" * (n > 0) + recipe.extension for n in itertools.count())
    paths = (Path(recipe.folder, name) for name in names)
    own = keeper.get("last_model_path")  # A sharded one is a folder, which no file can replace at once.
    path = next(path for path in paths if not path.exists() or (str(path) == own and not path.is_dir()))
    keeper["last_model_path"] = str(path)
    return path
