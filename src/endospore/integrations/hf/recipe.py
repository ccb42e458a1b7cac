"""What a Hugging Face trainer leaves in its job's folder, so that a checkpoint can be made without it."""

from __future__ import annotations

import logging
from typing import Any

import msgspec
import torch

from endospore.integrations import trainer_export
from endospore.integrations.trainer_job import TrainerSession
from endospore.pytorch.state.modules import unwrapped

_log = logging.getLogger("endospore")


class HfRecipe(msgspec.Struct):
    """Where a checkpoint goes, and what it looks like.

    Attributes:
        adapter: For a PEFT model, each key of its adapter's file, and the model's own name for that tensor.
        fsdp: Accelerate's kind of state dict, if it has sharded the model.
        gpus: How many generators of devices the trainer's resume sets, or 0 for one that is in no list.
    """

    output: str
    layout: list[int]
    adapter: dict[str, str] | None
    fsdp: str | None
    gpus: int


def write(trainer: Any, training: TrainerSession, layout: list[int]) -> None:
    """Save the recipe, with the config and tokenizer files that an exported checkpoint will need."""
    model: Any = unwrapped(trainer.model)
    plugin = trainer.accelerator.state.fsdp_plugin if trainer.is_fsdp_enabled else None
    recipe = HfRecipe(
        output=str(training.output),
        layout=layout,
        adapter=_adapter_names(model),
        fsdp=plugin and plugin.state_dict_type.name,
        gpus=torch.cuda.device_count() * (trainer.args.parallel_mode.value == "distributed"),
    )
    template = trainer_export.prepare(training.folder, "transformers", msgspec.to_builtins(recipe))
    config = model.peft_config["default"] if recipe.adapter else getattr(model, "config", None)
    for part in (config, trainer.processing_class):
        try:
            getattr(part, "save_pretrained", lambda _: None)(str(template))
        except Exception as error:  # A resume does without it, and the trainer may never save.
            _log.warning("endospore: a last checkpoint will lack the %s: %s", type(part).__name__, error)


def _adapter_names(model: Any) -> dict[str, str] | None:
    """Map each key of a PEFT adapter's file to the model's name for that tensor.

    Returns None unless the model has just the default adapter, saved without changes to its tensors.
    """
    if list(getattr(model, "peft_config", ())) != ["default"]:
        return None
    import peft

    state = model.state_dict()
    names = {id(tensor): name for name, tensor in state.items()}
    adapter = peft.get_peft_model_state_dict(model, state, save_embedding_layers=False)
    if not all(id(tensor) in names for tensor in adapter.values()):
        return None
    return {key: names[id(tensor)] for key, tensor in adapter.items()}
