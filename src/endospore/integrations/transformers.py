"""Hugging Face's `Trainer` with our recovery and checkpoints, under any launcher.

A checkpoint is the usual folder, with `training.safetensors` in place of the pickles of the optimizer, the
scheduler and the generators. It is made under a hidden name, and renamed once all of it is durable.
"""

from __future__ import annotations

import itertools
import logging
import os
import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from endospore.api import live
from endospore.api.loading import load_into, open_selected
from endospore.api.saving import PreparedSave
from endospore.api.verifying import verify
from endospore.checkpoint.commit import Destination
from endospore.checkpoint.pending import PendingSave
from endospore.checkpoint.save_group import TIMEOUT_S
from endospore.checkpoint.selection import Selection
from endospore.errors import CheckpointError, CorruptCheckpointError
from endospore.formats.huggingface.hf_writer import write_huggingface
from endospore.formats.native.file import write_file
from endospore.formats.options import Options
from endospore.pytorch.state import generators
from endospore.recovery.rpc.environment import Environment
from endospore.storage.locate import locate
from endospore.storage.location import Location
from endospore.tensors.tensor_source import Contents
from endospore.tensors.tree import canonical
from endospore.train.checks import needs
from endospore.train.data_parallel import is_sharded

with needs("transformers", "the Hugging Face trainer"):
    import transformers.trainer
    from transformers.trainer_callback import ExportableState, TrainerCallback, TrainerState

    from endospore.integrations.hf import attachment, loop, process_group
    from endospore.integrations.hf.export import hidden, publish
    from endospore.integrations.hf.progress import (
        POSITION_FILE,
        STATE_FILE,
        TRAINING_FILE,
        VERSION,
        EpochProgress,
        ResumePosition,
        read_position,
        require_known,
    )

__all__ = ["Trainer"]

_log = logging.getLogger("endospore")

process_group.attach()


@dataclass
class _Saves:
    """The save in progress, and damaged checkpoints that a resume skipped, which the next save renames."""

    pending: PendingSave | None = None
    damaged: tuple[Path, ...] = ()


class Trainer(transformers.Trainer):
    """Survives faults as an attached trainer does, and resumes from the newest checkpoint that verifies.

    Import it before making `TrainingArguments`. `train(resume_from_checkpoint=True)` starts afresh if there
    is no checkpoint yet, so one script serves every restart. To mix it into a subclass:
    `class Mine(Trainer, transformers.Seq2SeqTrainer)`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._saves = _Saves()
        super().__init__(*args, **kwargs)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        stock = super().train

        def start(checkpoint: Any) -> Any:
            self.add_callback(waiter := _Waiter(self))
            try:
                return stock(checkpoint, trial, *args, **kwargs)
            finally:
                self.remove_callback(waiter)
                self.wait_for_checkpoint()

        return attachment.train(
            self, start, resume_from_checkpoint, is_search=trial is not None, find_newest=self._newest_intact
        )

    def wait_for_checkpoint(self) -> None:
        """Wait until the latest checkpoint is durable, or raise what stopped it. `train` does this too."""
        pending, self._saves.pending = self._saves.pending, None
        if pending:
            pending.result(TIMEOUT_S)

    # Saving.

    @property
    def _saves_as_stock(self) -> bool:
        """Sharded models, and nodes that share no storage, are saved in the library's own ways."""
        shards = self.is_deepspeed_enabled or self.is_fsdp_enabled or (self.model and is_sharded(self.model))
        return bool(shards or self.args.save_on_each_node)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._saves_as_stock:
            super()._save_checkpoint(model, trial)
            return
        self.wait_for_checkpoint()
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        folder = Path(self._get_output_dir(trial=trial)) / f"checkpoint-{self.state.global_step}"
        best = folder.with_name(f"checkpoint-{self.state.best_global_step}")
        if best == folder or best.is_dir():
            self.state.best_model_checkpoint = str(best)
        if self.args.should_save:
            for damaged in filter(Path.exists, self._saves.damaged):
                damaged.rename(damaged.with_name(f"damaged-{damaged.name}-{os.urandom(4).hex()}"))
            self._saves.damaged = ()
            self._write_small_files(hidden(folder))
        state = {"version": VERSION, **self._weights(), **self._training_state()}
        sink = partial(_publish, self.args.save_total_limit, self.state.best_model_checkpoint)
        destination = Destination(location=locate(folder), options=Options(), sink=sink)
        self._saves.pending = PreparedSave(
            state, destination, live.current_save_group(), Selection(), TIMEOUT_S
        ).start()
        listeners = (type(callback).on_save for callback in self.callback_handler.callbacks)
        is_expected = self.args.push_to_hub or any(hook is not TrainerCallback.on_save for hook in listeners)
        # Where a worker is replaced, the run goes on from a later step and would not make this save again.
        if is_expected or Environment.read().launch:
            self.wait_for_checkpoint()
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(folder))

    def _write_small_files(self, folder: Path) -> None:
        for stale in folder.parent.glob(".checkpoint-*.partial"):
            shutil.rmtree(stale)
        self._save(str(folder), state_dict=None if "trained" in self._weights() else {})
        states: Any = self.state.stateful_callbacks
        for callback in (*self.callback_handler.callbacks, self.control):
            if isinstance(callback, ExportableState):
                states[type(callback).__name__] = callback.state()
        self.state.save_to_json(str(folder / STATE_FILE))

    def _weights(self) -> dict[str, Any]:
        """Adapters and quantized models have files of their own, which their libraries write at once."""
        model: Any = self.model
        is_quantized = bool(getattr(model, "hf_quantizer", None))
        if not (is_quantized or hasattr(model, "peft_config")):
            return {"model": model}
        stored = model.state_dict().keys()
        buffers = {
            name: buffer
            for name, buffer in model.named_buffers()
            if name in stored and not (is_quantized and buffer.ndim and not buffer.is_floating_point())
        }
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        return {"trained": trained, "buffers": buffers}

    def _training_state(self) -> dict[str, Any]:
        if self.args.save_only_model:
            return {}
        drawn, run = msgspec.msgpack.encode(generators.capture()), attachment.run_of(self)
        position = run.position_now() if run else ResumePosition([0], EpochProgress(0), b"", drawn)
        return {**self._updaters(), "positions": {self.args.process_index: msgspec.msgpack.encode(position)}}

    def _updaters(self) -> dict[str, Any]:
        optimizer = loop.unwrapped_optimizer(self)
        parts = {"optimizer": optimizer, "scheduler": self.lr_scheduler, "scaler": self.accelerator.scaler}
        return {name: part for name, part in parts.items() if part is not None}

    # Resuming. A checkpoint of the stock trainer's is left to it.

    def _newest_intact(self, home: Path) -> Path | None:
        problems: dict[Path, str] = {}
        for folder in attachment.checkpoints(home):
            try:
                _verify(folder)
            except (CheckpointError, OSError, ValueError) as error:
                _log.warning("endospore: skipping %s: %s", folder.name, error)
                problems[folder] = f"\n  {folder.name}: {error}"
            else:
                self._saves.damaged = tuple(problems)
                return folder
        if problems:
            raise CorruptCheckpointError(
                f"no intact checkpoint to resume from{''.join(problems.values())}", path=home
            )
        return None

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not (file := Path(resume_from_checkpoint, TRAINING_FILE)).exists():
            super()._load_from_checkpoint(resume_from_checkpoint, model)
            return
        require_known(file)
        if "trained" in (weights := self._weights()):
            saved = _names_in(file)  # Version 1 has no buffers.
            weights = {name: part for name, part in weights.items() if part and name in saved}
            load_into(weights, file, select=list(weights))
        else:
            load_into(self.model, file.parent)

    def _load_best_model(self) -> None:
        if self._saves_as_stock:
            super()._load_best_model()
        else:
            self._load_from_checkpoint(str(self.state.best_model_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not (file := Path(checkpoint, TRAINING_FILE)).exists():
            super()._load_optimizer_and_scheduler(checkpoint)
        elif "optimizer" in _names_in(file):
            load_into(updaters := self._updaters(), file, select=list(updaters))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint and (position := read_position(Path(checkpoint), self.args.process_index)):
            generators.restore(msgspec.msgpack.decode(position.generators))
        else:
            super()._load_rng_state(checkpoint)


class _Waiter(TrainerCallback):
    """Waits for a background save: until it is copied before an update, and durable before training ends."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if pending := self._trainer._saves.pending:
            pending.wait_staged(TIMEOUT_S)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        # This is the last word before the trainer looks for its best checkpoint.
        if logs and "train_runtime" in logs:
            self._trainer.wait_for_checkpoint()


def _publish(limit: int | None, best: str | None, contents: Contents, to: Location, options: Options) -> None:
    """On the saving thread of rank 0: write the tensors, give the folder its name, and only then prune."""
    folder, state = Path(str(to)), dict(contents.tree)
    if (weights := state.pop("model", None)) is not None:
        write_huggingface(canonical(replace(contents, tree=weights)), locate(hidden(folder)), options)
    write_file(canonical(replace(contents, tree=state)), locate(hidden(folder) / TRAINING_FILE), options)
    publish(folder)
    # Later steps are from a run that has been turned back from, and do not count towards the limit.
    older = list(itertools.dropwhile(lambda other: other != folder, attachment.checkpoints(folder.parent)))[
        1:
    ]
    others = [other for other in older if best is None or other.name != Path(best).name]
    for expired in others[max(0, limit - 1 - len(older) + len(others)) :] if limit and limit > 0 else ():
        shutil.rmtree(expired.rename(hidden(expired)))


def _names_in(file: Path) -> set[str]:
    with open_selected(locate(file), Options()) as contents:
        return set(contents.tree)


def _verify(folder: Path) -> None:
    """Raises if a checkpoint, ours or the stock trainer's, is damaged as far as its format can tell."""
    TrainerState.load_from_json(str(folder / STATE_FILE))
    if any(folder.glob("*.safetensors")):
        is_ours = verify(folder).checksummed
        if is_ours and not any((folder / name).exists() for name in (TRAINING_FILE, POSITION_FILE)):
            raise CorruptCheckpointError(f"{TRAINING_FILE} is missing.", path=folder)
        return
    for part in (
        *folder.glob("*.pt"),
        *folder.glob("*.bin"),
        *(m.parent for m in folder.glob("*/.metadata")),
    ):
        if part.name != transformers.trainer.TRAINING_ARGS_NAME:
            verify(part)
