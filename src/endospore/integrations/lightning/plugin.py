"""Checkpoint I/O for Lightning and Fabric: `Trainer(plugins=[CheckpointIO()])`."""

from __future__ import annotations

import contextlib
import inspect
import io
import warnings
import zipfile
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch

from endospore.api.loading import load
from endospore.api.saving import save_async
from endospore.checkpoint.pending import PendingSave
from endospore.checkpoint.save_group import TIMEOUT_S
from endospore.errors import UsageError
from endospore.integrations.lightning import hyperparameters
from endospore.pytorch.data.batches import map_tensors
from endospore.storage.locate import locate
from endospore.storage.location import PathLike
from endospore.train.checks import needs, require_choice

with needs("lightning", "the Lightning plugin"):
    from lightning.pytorch import LightningDataModule, LightningModule, plugins

M = TypeVar("M", LightningModule, LightningDataModule)


class CheckpointIO(plugins.CheckpointIO):
    """Saves in the background, atomically and with checksums, and loads without running code from the file.

    An old checkpoint is removed only once the newer one is durable. Lightning's own files still load.

    Args:
        format: With "torch", `torch.load` and `LightningModule.load_from_checkpoint` read the files too.
        asynchronous: Return from a save once the tensors are copied, unless the trainer's caller may use
            the file at once. The next call raises what went wrong.
        key: Encrypt.
    """

    def __init__(
        self,
        *,
        format: Literal["safetensors", "torch"] = "safetensors",
        asynchronous: bool = True,
        key: bytes | None = None,
    ) -> None:
        require_choice("format", format, ("safetensors", "torch"))
        if key is not None and format == "torch":
            raise UsageError("torch's format has no encryption, so it takes no key.")
        self._format, self._asynchronous, self._key = format, asynchronous, key
        self._saving: PendingSave | None = None
        self._removals: list[Future[None]] = []

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise UsageError("storage_options are not used. An object store is set up by its variables.")
        self.teardown()
        state = dict(checkpoint)
        for name in state.keys() & hyperparameters.KEYS:
            state[name] = hyperparameters.stored(state[name], paths_as_text=self._format == "torch")
            self._warn_of_objects(state[name])
        self._saving = save_async(state, path, format=self._format, key=self._key, local=True)
        self._saving.wait_staged()
        if not self._asynchronous or _is_needed_at_once():
            self.teardown()

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Tensors come in host memory, or on the device that `map_location` names. No code is ever run."""
        self.teardown()
        checkpoint = _load(path, self._key)
        if isinstance(map_location, str | torch.device):
            checkpoint = map_tensors(lambda tensor: tensor.to(map_location), checkpoint)
        elif map_location is not None:
            checkpoint = torch.load(_pickled(checkpoint), map_location, weights_only=False)
        return checkpoint

    def remove_checkpoint(self, path: PathLike) -> None:
        saving, location = self._saving, locate(path)
        if saving is None:
            location.delete()
            return

        def remove() -> None:
            saving.result(TIMEOUT_S)
            location.delete()

        thread = ThreadPoolExecutor(1, "endospore-remove")
        self._removals.append(thread.submit(remove))
        thread.shutdown(wait=False)

    def teardown(self) -> None:
        """Wait until the last save is durable, and what it replaces is gone."""
        work: list[PendingSave | Future[None] | None] = [self._saving, *self._removals]
        self._saving, self._removals = None, []
        for item in filter(None, work):
            item.result(TIMEOUT_S)

    def __getstate__(self) -> dict[str, Any]:
        """Strategies that spawn their workers pickle the trainer."""
        self.teardown()
        return vars(self)

    def _warn_of_objects(self, data: Any) -> None:
        if lost := _missing(hyperparameters.loaded(data)):
            warnings.warn(
                f"endospore: only a pickle could hold the hyperparameters {_listed(lost)}. They are left "
                "out, and `load_from_checkpoint` will ask for them. Resuming a fit does not need them.",
                stacklevel=1,
            )
        elif self._format == "torch" and hyperparameters.has_objects(data):
            warnings.warn(
                "endospore: some hyperparameters are objects, which Lightning's own `load_from_checkpoint` "
                "will get as dicts. Use the one in `endospore.integrations.lightning`.",
                stacklevel=1,
            )


with contextlib.suppress(ImportError):  # The classes of `pytorch_lightning` are copies of `lightning`'s.
    import lightning_fabric.plugins

    lightning_fabric.plugins.CheckpointIO.register(CheckpointIO)


def load_from_checkpoint(cls: type[M], path: PathLike, *, key: bytes | None = None, **options: Any) -> M:
    """`cls.load_from_checkpoint(path, **options)` for our files, which that method alone cannot read.

    Raises:
        UsageError: A hyperparameter could not be stored, and is not among `options`.
    """
    checkpoint = _load(path, key)
    saved = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
    lost = {name: kind for name, kind in _missing(saved).items() if name not in options}
    if lost and "hparams_file" not in options:
        raise UsageError(
            f"{path} lacks the hyperparameters {_listed(lost)}, or their classes are not imported. "
            f"Pass them, as in `load_from_checkpoint(..., {next(iter(lost))}=...)`."
        )
    if saved and Path(path).is_file() and zipfile.is_zipfile(path):
        _warn_of_pickled(path)
    if isinstance(kind := checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_TYPE), type):
        checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY] = hyperparameters.for_class(saved, kind)
    if "weights_only" in inspect.signature(cls.load_from_checkpoint).parameters:
        options["weights_only"] = False
    return cls.load_from_checkpoint(_pickled(checkpoint), **options)


def _load(path: PathLike, key: bytes | None) -> dict[str, Any]:
    checkpoint = load(path, key=key)
    return {k: hyperparameters.loaded(v) if k in hyperparameters.KEYS else v for k, v in checkpoint.items()}


def _pickled(checkpoint: Any) -> io.BytesIO:
    """Serialize loaded values for `torch.load`. The pickle is made here, so it holds no code from a file."""
    torch.save(checkpoint, data := io.BytesIO())
    data.seek(0)
    return data


def _missing(values: Any) -> dict[str, str]:
    """The class name of each hyperparameter that could not be restored, by the hyperparameter's name."""
    if isinstance(values, hyperparameters.Missing):
        return {"hparams_file": values.class_name}
    items = values.items() if isinstance(values, Mapping) else ()
    return {name: part.class_name for name, value in items for part in hyperparameters.missing(value)}


def _listed(classes: Mapping[str, str]) -> str:
    return ", ".join(f"{name!r:.80} ({kind!r:.80})" for name, kind in classes.items())


def _warn_of_pickled(path: PathLike) -> None:
    if classes := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        warnings.warn(
            f"{path}: no code from a file is run, so hyperparameters of these classes are given as plain "
            f"data, unless they are passed as arguments: {sorted(classes)!r:.400}",
            stacklevel=3,
        )


def _is_needed_at_once() -> bool:
    """Whether the code that called a trainer's `save_checkpoint` may go on to use the file.

    Lightning tells a plugin nothing of that, so the caller is read from the stack. Only a plain
    `ModelCheckpoint` is known not to, unless it links the file, uploads it or looks for its name.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_qualname != "Trainer.save_checkpoint":
        frame = frame.f_back
    if frame is None or frame.f_back is None:
        return False
    trainer, caller = frame.f_locals["self"], frame.f_back.f_locals.get("self")
    if not type(caller).__module__.endswith(".callbacks.model_checkpoint"):
        return True
    assert caller is not None
    name = caller.filename or "{epoch}-{step}"
    is_unique = "{step" in name or ("{epoch" in name and caller._should_save_on_train_epoch_end(trainer))
    hooks = {type(logger).after_save_checkpoint.__qualname__ for logger in trainer.loggers}
    return (
        caller.save_last == "link"
        or not (is_unique or caller.save_top_k in (0, 1))
        or not hooks <= {"Logger.after_save_checkpoint", "TensorBoardLogger.after_save_checkpoint"}
    )
