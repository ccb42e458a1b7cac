"""Patching Hugging Face's `Trainer.train` to run under a job, and choosing the checkpoint that it resumes."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers.trainer import Trainer
from transformers.trainer_callback import TrainerState

from endospore.integrations import trainer_job
from endospore.integrations.hf import process_group
from endospore.integrations.hf.loop import AttachedTrain
from endospore.integrations.hf.progress import STATE_FILE

_NAME = "transformers.Trainer"
_LOOP = "_inner_training_loop", "_run_epoch"

_log = logging.getLogger("endospore")
_training: dict[Trainer, AttachedTrain | None] = {}


def attach() -> None:
    """Have every `Trainer.train` run under a job."""

    @functools.wraps(stock := Trainer.train)
    def attached(
        self: Trainer, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        def start(checkpoint: Any) -> Any:
            return stock(self, checkpoint, trial, *args, **kwargs)

        if self in _training:  # Through our own subclass.
            return start(resume_from_checkpoint)
        return train(self, start, resume_from_checkpoint, is_search=trial is not None)

    Trainer.train = attached  # type: ignore[method-assign]


def train(
    trainer: Trainer,
    start: Callable[[Any], Any],
    resume: Any,
    *,
    is_search: bool,
    find_newest: Callable[[Path], Path | None] | None = None,
) -> Any:
    """Return `start(checkpoint)`, which is the stock `train`, under a job if it can be.

    `find_newest` gives the checkpoint that `resume=True` stands for, in an output folder.
    """
    named = Path(trainer.args.output_dir or ".")
    with contextlib.ExitStack() as stack:
        reason = (
            "it runs inside a search or another trainer"
            if is_search or _training
            else _why_unsupported(trainer)
        )
        _training[trainer] = None
        stack.callback(_training.pop, trainer)
        if reason:
            trainer_job.decline(_NAME, reason)
            found = find_newest(named) if find_newest and resume is True else resume
            return start(os.fspath(found) if isinstance(found, Path) else found)
        training = stack.enter_context(trainer_job.training(_NAME, named, trainer.args.device))
        job, home = training.job, named if training.job.is_drilled else training.output

        def choose() -> str | None:
            if training.must_resume or not resume:
                return str(training.must_resume or "")
            if resume is True and find_newest:
                return os.fspath(find_newest(home) or "")
            return _unless_unfinished(resume, home)

        # In a worker that follows a fault, the script may have found a checkpoint where there was none.
        chosen = job.from_rank_0(choose)
        if resume and not (chosen or find_newest or job.is_heir):
            raise ValueError(f"No valid checkpoint found in output directory ({home})")
        if training.output != named.absolute():
            trainer.args.output_dir = str(training.output)
        _training[trainer] = stack.enter_context(AttachedTrain(trainer, training).installed())
        # The checkpoint may be gone by now, and a replacement gets all of its state from the others.
        return start(None if job.is_alone else chosen)


def run_of(trainer: Trainer) -> AttachedTrain | None:
    return _training.get(trainer)


def checkpoints(home: Path) -> list[Path]:
    """The `checkpoint-N` folders in an output folder, newest first."""
    found = (path for path in home.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", path.name))
    return sorted(filter(Path.is_dir, found), key=lambda path: -int(path.name.partition("-")[2]))


def _why_unsupported(trainer: Trainer) -> str | None:
    if reason := process_group.why_unsupported(trainer.args):
        return reason
    if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
        return process_group.FSDP1
    if str(trainer.args.optim).lower().endswith(("lomo", "layerwise")):
        return "its optimizer updates during the backward pass"
    for name in _LOOP:
        method = getattr(type(trainer), name)
        if method is not getattr(Trainer, name) and name not in method.__code__.co_names:
            return f"{type(trainer).__name__} has a training loop of its own"
    return trainer_job.why_unsupported(trainer.args.world_size)


def _unless_unfinished(wanted: Any, home: Path) -> str | None:
    """The checkpoint that the script asks for. If that is the newest and is incomplete, the one before it."""
    found = checkpoints(home if wanted is True else Path(wanted).parent)
    if wanted is not True and found[:1] != [Path(wanted)]:
        return str(wanted)
    for checkpoint in found:
        try:
            TrainerState.load_from_json(str(checkpoint / STATE_FILE))
        except (OSError, ValueError):
            _log.warning("endospore: skipping %s, whose writing did not finish", checkpoint)
        else:
            return str(checkpoint)
    return None
