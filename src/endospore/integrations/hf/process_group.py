"""Deciding whether an `init_process_group` call is for a supported Hugging Face trainer."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

import transformers
from transformers.training_args import TrainingArguments

from endospore.integrations import trainer_job
from endospore.variables.frames import Stack

TESTED = ("5.27",)
FSDP1 = "FSDP1 cannot be brought back (FSDP2 can)"

_being_set_up: list[TrainingArguments] = []


@functools.cache
def attach() -> None:
    """Make `init_process_group` open a job when it is called for a `Trainer`.

    That is when `TrainingArguments` calls it, or a script that has a `Trainer` class among its variables.
    """
    devices: Any = vars(TrainingArguments).get("_setup_devices")
    if not isinstance(devices, functools.cached_property):
        return  # Of a version that `why_unsupported` refuses.
    set_up = devices.func

    def noting(arguments: TrainingArguments) -> Any:
        _being_set_up.append(arguments)
        try:
            return set_up(arguments)
        finally:
            _being_set_up.pop()

    devices.func = noting
    trainer_job.claim_group(_is_for_trainer)


def why_unsupported(arguments: TrainingArguments | None) -> str | None:
    """Why a trainer with these arguments cannot run under a job, or None if it can."""
    if not transformers.__version__.startswith(tuple(f"{version}." for version in TESTED)):
        return f"transformers {transformers.__version__} is untested (tested: {', '.join(TESTED)})"
    for name, words in (("DEEPSPEED", "DeepSpeed"), ("MEGATRON_LM", "Megatron")):
        if os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true":
            return f"{words} keeps its own state"
    if arguments and arguments.deepspeed:
        return "DeepSpeed keeps its own state"
    if arguments and arguments.ddp_static_graph:
        return "the first step of a static graph uses other collectives than the rest"
    if (
        arguments
        and isinstance(arguments.fsdp_config, dict)
        and str(arguments.fsdp_config.get("version")) == "1"
    ):
        return FSDP1
    if arguments and arguments.auto_find_batch_size:
        return "auto_find_batch_size begins the training again on each rank by itself"
    return None


def _is_for_trainer() -> bool:
    if _being_set_up:
        return why_unsupported(_being_set_up[-1]) is None
    base = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if base is None or why_unsupported(None) or "deepspeed" in sys.modules:
        return False
    values = (value for scope in Stack().scopes for value in scope.read().values())
    return any(issubclass(type(value), type) and issubclass(value, base) for value in values)
