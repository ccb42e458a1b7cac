"""A fit's checkpoint files: stable names for repeated saves, the last one on a stop, and rescued ones."""

from __future__ import annotations

import contextlib
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch

from endospore.api.saving import save
from endospore.integrations import trainer_export
from endospore.integrations.lightning import export, hyperparameters
from endospore.integrations.lightning.library import overrides, part, wrapped
from endospore.integrations.trainer_job import TrainerSession
from endospore.pytorch.comm.gather import all_gather_bytes
from endospore.pytorch.data.loaders import is_stateful
from endospore.pytorch.patching import patch
from endospore.pytorch.state import generators


def model_checkpoints(trainer: Any) -> list[Any]:
    return [c for c in trainer.callbacks if isinstance(c, part(trainer, "callbacks:ModelCheckpoint"))]


def is_local(path: object) -> bool:
    return bool(path) and "://" not in str(path)


def resume_rescued(trainer: Any, training: TrainerSession, chosen: Any, *, wants_last: bool) -> bool:
    """If the fit should go on from a rescued checkpoint, copy its job state to where the job resumes it.

    Lightning cannot load such a file, as the script's `on_load_checkpoint` would miss its entries.
    `chosen` is the path that Lightning has selected, if any. Call this on rank 0, before the first step.
    """
    if chosen and not is_local(chosen):
        return False
    files = [Path(chosen)] if chosen else []
    if wants_last:
        folders = filter(is_local, [*(c.dirpath for c in model_checkpoints(trainer)), training.output])
        files += [file for folder in folders for file in Path(folder).glob(f"{export.RESCUED}*")]
    newest = max(filter(Path.exists, files), key=lambda file: file.stat().st_mtime_ns, default=None)
    if newest is None or trainer_export.saved_world_size(export.job_state_of(newest)) is None:
        return False
    for step in export.job_state_of(newest).glob("step-*"):
        shutil.copytree(step, partial := training.folder / ".rescued", dirs_exist_ok=True)
        partial.rename(training.folder / step.name)
    return True


class KnownCheckpoints:
    """The checkpoint paths that existed at the current step, as protected state.

    While steps are redone, files from the undone steps count as absent. Otherwise `ModelCheckpoint` would add
    "-v1" to their names.
    """

    def __init__(self, trainer: Any, training: TrainerSession) -> None:
        def listing() -> str:
            folders = [(c._fs, c.dirpath) for c in model_checkpoints(trainer) if c._fs.exists(c.dirpath)]
            names = [
                (folder, Path(path).name) for fs, folder in folders for path in fs.ls(folder, detail=False)
            ]
            return json.dumps([f"{str(folder).rstrip('/')}/{name}" for folder, name in names])

        self._trainer, self._job, self._home = trainer, training.job, f"{training.output}/"
        self.paths = [self._name(path) for path in json.loads(self._job.from_rank_0(listing) or "[]")]

    def _name(self, path: str) -> str:
        """The path relative to the output folder, so that it is the same in each trial of a drill."""
        return str(path).removeprefix(self._home)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            patch(part(self._trainer, "callbacks:ModelCheckpoint"), "file_exists", self._exists),
            wrapped(self._trainer.strategy, "remove_checkpoint", self._remove),
        ):
            yield

    def _exists(self, stock: Callable[..., bool], keeper: Any, filepath: str, trainer: Any) -> bool:
        """Replaces `file_exists`. Lightning asks only just before it saves, so the name is recorded too."""
        is_known = self._name(filepath) in self.paths
        if not is_known:
            self.paths.append(self._name(filepath))
        return is_known if self._job.is_redoing else stock(keeper, filepath, trainer)

    def _remove(self, stock: Callable[..., None], filepath: str) -> None:
        stock(filepath)
        with contextlib.suppress(ValueError):
            self.paths.remove(self._name(filepath))


class LastCheckpoint:
    """Writes the recipe and template for a fit's last checkpoint. `names` are fields of `LightningRecipe`."""

    def __init__(self, trainer: Any, training: TrainerSession, **names: Any) -> None:
        keeper = min(model_checkpoints(trainer), key=lambda callback: not callback.save_last, default=None)
        loaders = trainer.fit_loop._combined_loader
        self._trainer, self._job = trainer, training.job
        self._recipe = export.LightningRecipe(
            folder=str(keeper.dirpath if keeper and is_local(keeper.dirpath) else training.output),
            last=keeper.CHECKPOINT_NAME_LAST if keeper else "last",
            extension=keeper.FILE_EXTENSION if keeper else ".ckpt",
            keeper=keeper and keeper.state_key,
            weights=list(trainer.lightning_module.state_dict()),
            hooks=list(_hooks(trainer)),
            has_loader_state=is_stateful(loaders.iterables),
            **names,
        )
        self._template = trainer_export.template_of(training.folder)
        if training.leads:
            trainer_export.prepare(training.folder, "lightning", msgspec.to_builtins(self._recipe))
            save(_constant_parts(trainer), self._template / export.CONSTANT_FILE, local=True)

    def on_stop(self) -> None:
        """If the script has checkpoint hooks, have all ranks save through Lightning, to run them."""
        trainer, recipe = self._trainer, self._recipe
        module, base = trainer.lightning_module, part(self._trainer, ":LightningModule")
        if not (recipe.hooks or overrides(module, base, "on_save_checkpoint")):
            return
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
        export.as_lightning_saves(checkpoint)
        own = msgspec.msgpack.encode((self._job.cursor, msgspec.msgpack.encode(generators.capture())))
        places = all_gather_bytes(own, torch.device("cpu")) if trainer.world_size > 1 else [own]
        export.add_places(checkpoint, [msgspec.msgpack.decode(place) for place in places])
        path = trainer.strategy.broadcast(export.name_as_last(checkpoint, recipe))
        if trainer.is_global_zero and path.is_symlink():
            path.unlink()
        trainer.strategy.save_checkpoint(checkpoint, str(path))
        trainer.strategy.checkpoint_io.teardown()
        if trainer.is_global_zero:
            (self._template / export.WRITTEN_FILE).write_text(str(path))
        trainer.strategy.barrier()


def _hooks(trainer: Any) -> Iterator[str]:
    """The names of the script's methods that add to a checkpoint and are needed to load it."""
    owners = [(trainer.lightning_module, part(trainer, ":LightningModule"))]
    for owner, base in owners + [(callback, part(trainer, ":Callback")) for callback in trainer.callbacks]:
        if overrides(owner, base, "on_save_checkpoint") and overrides(owner, base, "on_load_checkpoint"):
            yield f"{type(owner).__name__}.on_save_checkpoint"
    plugin = type(trainer.strategy.checkpoint_io)
    if not plugin.__module__.startswith(("lightning", "pytorch_lightning", "endospore")):
        yield f"{plugin.__name__}.save_checkpoint"


def _constant_parts(trainer: Any) -> dict[str, Any]:
    loops = trainer._checkpoint_connector._get_loops_state_dict()
    loops["fit_loop"]["state_dict"].pop("combined_loader", None)
    found = {"pytorch-lightning_version": part(trainer, ":__version__"), "loops": loops}
    for owner in (trainer.lightning_module, trainer.datamodule):
        if owner is not None and owner.hparams:
            if hasattr(owner, "_hparams_name"):
                found[owner.CHECKPOINT_HYPER_PARAMS_NAME] = owner._hparams_name
            values = hyperparameters.stored(owner.hparams, paths_as_text=True)
            if values.get(hyperparameters.TAG) == "config":  # Lightning takes a name for its own class.
                found[owner.CHECKPOINT_HYPER_PARAMS_TYPE], values = values["class"], values["value"]
            else:
                values = hyperparameters.stored(dict(owner.hparams), paths_as_text=True)
            found[owner.CHECKPOINT_HYPER_PARAMS_KEY] = values
    return found
