"""Writing a `checkpoint-N` that the stock Hugging Face trainer resumes, from a job's checkpoint."""

from __future__ import annotations

import json
import random
import shutil
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from endospore.api.saving import save, write_contents
from endospore.formats.huggingface.file_names import WeightsName
from endospore.formats.huggingface.hf_writer import write_huggingface
from endospore.formats.options import Options
from endospore.integrations.hf.progress import POSITION_FILE, VERSION, EpochProgress, ResumePosition
from endospore.integrations.hf.recipe import HfRecipe
from endospore.integrations.trainer_export import JobCheckpoint, sync, sync_tree, with_numbered_params
from endospore.pytorch.state import generators
from endospore.recovery.state.registry import GENERATORS
from endospore.storage.locate import locate


def export(saved: JobCheckpoint) -> Path:
    recipe = msgspec.convert(saved.recipe, HfRecipe)
    state, loop = saved.load("trainer_state"), saved.load("trainer_loop")
    progress = msgspec.convert(loop["progress"], EpochProgress)
    folder = Path(recipe.output) / f"checkpoint-{state['global_step']}"
    if progress.saved_step == state["global_step"] and (folder / "trainer_state.json").exists():
        _write_positions(saved, recipe, progress, folder)
        return folder
    shutil.rmtree(partial := hidden(folder), ignore_errors=True)
    shutil.copytree(saved.template, partial)
    (_write_sharded if recipe.fsdp else _write_whole)(saved, recipe, partial)
    for name in ("scheduler", "scaler"):
        if name in saved.contents.tree:
            torch.save(saved.load(name), partial / f"{name}.pt")
    for rank, record in enumerate(saved.records):
        name = f"rng_state_{rank}.pth" if len(saved.records) > 1 else "rng_state.pth"
        torch.save(_generator_states(record.entries[GENERATORS], recipe.gpus), partial / name)
    _write_positions(saved, recipe, progress, partial)
    state["log_history"] = saved.load("trainer_logs")
    state["stateful_callbacks"] |= loop["callbacks"]
    (partial / "trainer_state.json").write_text(
        json.dumps(state, indent=2, sort_keys=True, default=float) + "\n"
    )
    publish(folder)
    return folder


def hidden(folder: Path) -> Path:
    """The temporary name under which a checkpoint folder is written, until `publish`."""
    return folder.with_name(f".{folder.name}.partial")


def publish(folder: Path) -> None:
    """Sync the folder written at `hidden(folder)` and rename it to `folder`, replacing any older one."""
    replaced = hidden(folder.with_name(f"{folder.name}-old"))
    sync_tree(hidden(folder))
    if folder.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        folder.rename(replaced)
    hidden(folder).rename(folder)
    sync(folder.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def _weights(model: dict[str, Any], recipe: HfRecipe) -> dict[str, Any]:
    return {key: model[name] for key, name in recipe.adapter.items()} if recipe.adapter else model


def _write_whole(saved: JobCheckpoint, recipe: HfRecipe, folder: Path) -> None:
    tree, options = saved.contents.tree, Options()
    if recipe.adapter:
        options = replace(options, weights_names={"": WeightsName("adapter_model")})
    write_huggingface(saved.part(_weights(tree["model"], recipe)), locate(folder), options)
    write_contents(
        saved.part(with_numbered_params(tree["optimizer"])),
        locate(folder / "optimizer.pt"),
        Options(format="torch"),
    )


def _write_sharded(saved: JobCheckpoint, recipe: HfRecipe, folder: Path) -> None:
    """Write the model and the optimizer in the files that Accelerate uses for FSDP."""
    import torch.distributed.checkpoint as dcp

    for name, stem in (("model", "pytorch_model_fsdp"), ("optimizer", "optimizer")):
        state = _weights(saved.load(name), recipe) if name == "model" else saved.load(name)
        if recipe.fsdp == "FULL_STATE_DICT":
            torch.save(state, folder / f"{stem}.bin")
            continue
        with warnings.catch_warnings(action="ignore"):  # Of there being no process group.
            dcp.save({name: state}, checkpoint_id=folder / f"{stem}_0", no_dist=True)  # type: ignore[attr-defined]


def _generator_states(entry: bytes, gpus: int) -> dict[str, Any]:
    cuda, *others = msgspec.msgpack.decode(entry)
    with generators.preserved():
        generators.restore([None, *others])
        states = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if cuda is not None:
        device = torch.frombuffer(bytearray(cuda), dtype=torch.uint8)
        states["cuda"] = [device] * gpus or device
    return states


def _write_positions(saved: JobCheckpoint, recipe: HfRecipe, progress: EpochProgress, folder: Path) -> None:
    positions = {
        rank: msgspec.msgpack.encode(
            ResumePosition(
                recipe.layout, progress, record.cursor if progress.done else b"", record.entries[GENERATORS]
            )
        )
        for rank, record in enumerate(saved.records)
    }
    save({"version": VERSION, "positions": positions}, folder / POSITION_FILE, local=True)
