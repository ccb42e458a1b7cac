"""What goes with a model's weights into a new folder: its config, its tokenizer, and its weights' names."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any

from endospore.formats.huggingface.file_names import (
    SHARD,
    WeightsName,
    entry_file,
    has_components,
    subfolders,
    weights_name,
)
from endospore.formats.untrusted import read_json
from endospore.storage.location import Location

#: Any one of these makes a folder a model's.
CONFIGS = ("config.json", "adapter_config.json", "model_index.json", "modules.json")

#: Weights in any format, and the files that say where they are.
_ANY_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|distcp|mindir|h5|msgpack|onnx|ot|tflite|gguf|index(\.[\w-]+)?\.json)"
    r"|(endospore\..*|param_name_map\.json|strategy.*)"
)
_STATE = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_TYPE_VARIANTS = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}


@dataclass
class Companions:
    """What to write beside a model's weights. Keys are paths relative to the model's folder."""

    files: dict[str, Location | bytes] = field(default_factory=dict)
    #: What the weights are called in each folder that has some.
    weights: dict[str, WeightsName] = field(default_factory=dict)
    #: Subfolders and checkpoint files that are no part of the model.
    left_behind: list[str] = field(default_factory=list)


def companions(folder: Location, *, chosen: str | None = None, dtype: str | None = None) -> Companions:
    """List the files of a model's folder that a converted copy needs, such as its config and tokenizer.

    `chosen` is the file that the weights come from, if one was named. With `dtype`, the configs are changed
    to name that type.
    """
    found, folders = Companions(), subfolders(folder)
    for path, location in folders.items():
        prefix, names = f"{path}/" if path else "", location.list()
        for name in (name for name in names if not name.startswith(".") and prefix + name not in folders):
            if (location / name).kind() != "file":
                found.left_behind.append(f"{prefix}{name}/")
            elif not _ANY_WEIGHTS.fullmatch(name):
                found.files[prefix + name] = location / name
            elif name.endswith(_STATE) and not (
                weights_name(name) or SHARD.fullmatch(name) or name.startswith("shard-")
            ):
                found.left_behind.append(prefix + name)
        if dtype is not None and "config.json" in names:
            config = read_json(location / "config.json", dict[str, Any], "config")
            found.files[f"{prefix}config.json"] = (
                json.dumps(_retyped(config, dtype), indent=2).encode() + b"\n"
            )
        file = chosen if chosen and not path else entry_file(names)
        if file or not (path or has_components(names)):
            name_there = weights_name(file or "") or _usual_name(location, names)
            if dtype and _TYPE_VARIANTS.get(name_there.variant or "", dtype) != dtype:
                name_there = name_there._replace(variant=None)
            found.weights[path] = name_there
    return found


def _usual_name(folder: Location, names: list[str]) -> WeightsName:
    """The name that the library which wrote a config looks for."""
    if "config.json" not in names:
        return WeightsName("adapter_model" if "adapter_config.json" in names else "model")
    is_diffusers = "_diffusers_version" in read_json(folder / "config.json", dict[str, Any], "config")
    return WeightsName("diffusion_pytorch_model" if is_diffusers else "model")


def _retyped(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """A config with its dtype changed, also in the nested configs of a model with several towers."""
    towers = {k: _retyped(v, dtype) for k, v in config.items() if type(v) is dict and "model_type" in v}
    return config | towers | {key: dtype for key in ("dtype", "torch_dtype") if key in config}
