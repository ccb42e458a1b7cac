"""From the names in a live PEFT model's state to those of the adapter that PEFT saves."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from endospore.errors import UsageError
from endospore.tensors.tensor_source import Contents
from endospore.tensors.tree import canonical

CONFIG = "adapter_config.json"

_PREFIX = "base_model.model."
#: The methods whose saved tensors are the live ones.
_METHODS = "LORA", "IA3", "LOHA", "LOKR"
_EMBEDDINGS = "embed_tokens", "lm_head"  # PEFT stores these beside their adapters, as they may be resized.
#: A layer has dicts of tensors by adapter, as in `q_proj.lora_A.default.weight`.
_OF_ADAPTER = re.compile(
    r"(.+)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector|ia3_l|(?:hada|lokr)_\w+|trainable_tokens_delta"
    r"|modules_to_save)\.(?!(?:weight|bias)$)([^.]+)(.*)"
)


def is_live(names: Iterable[str]) -> bool:
    """Whether these are the names of a live PEFT model's state, which `from_pretrained` cannot load."""
    names = list(names)
    is_wrapped = any(".base_layer." in name or "prompt_encoder.default." in name for name in names)
    return bool(_adapters(names)) or (is_wrapped and any(".default." in f"{name}." for name in names))


def adapter_of(flat: Contents, config: dict[str, Any] | None) -> Contents:
    """The part of a live model's state that `PeftModel.save_pretrained` would write, under its names."""
    if config is None:
        raise UsageError(
            "these are the weights of a PEFT model, and `from_pretrained` would find none of them. To export "
            "the adapter, write its config with `model.peft_config['default'].save_pretrained(folder)`, and "
            "convert with that folder as the config. For a whole model, save `model.merge_and_unload()`."
        )
    if (method := config.get("peft_type")) not in _METHODS:
        raise UsageError(
            f"only PEFT can write an adapter of type {method!r:.40}. Fill the model with `load_into`, and "
            "call its `save_pretrained`."
        )
    adapters = _adapters(flat.tree)
    if len(adapters) != 1:
        raise UsageError(
            f"the model has the adapters {', '.join(sorted(adapters)) or 'of another type'}, and a folder "
            "holds one. Exclude the others, as with `--exclude '*.NAME.*'`."
        )
    (saved,) = adapters.values()
    for name in flat.tree:
        layer, is_wrapped, _ = name.rpartition(".base_layer.")
        is_bias = name.endswith("bias") and not {"original_module", "modules_to_save"} & {*name.split(".")}
        is_trained = is_bias and (
            config.get("bias") == "all" or (config.get("bias") == "lora_only" and is_wrapped)
        )
        if is_trained or layer.rpartition(".")[2] in _EMBEDDINGS:
            saved.setdefault(name, name)
    tree = {_PREFIX + new.rpartition(_PREFIX)[2]: flat.tree[old] for old, new in saved.items()}
    return canonical(replace(flat, tree=tree))


def _adapters(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """For each adapter, a map from its tensors' live names to their names in PEFT's file."""
    found: dict[str, dict[str, str]] = {}
    for name in names:
        if match := _OF_ADAPTER.fullmatch(name):
            layer, holder, adapter, rest = match.groups()
            kept = {"modules_to_save": rest, "lora_magnitude_vector": f".{holder}"}.get(
                holder, f".{holder}{rest}"
            )
            found.setdefault(adapter, {})[name] = layer + kept
    return found
