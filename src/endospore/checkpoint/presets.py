"""MindSpore's and PyTorch's names for the parameters of standard layers, and for optimizers' state."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from endospore.errors import UsageError
from endospore.tensors.region import Shape

TO_TORCH, TO_MINDSPORE = "mindspore-to-torch", "torch-to-mindspore"

_TORCH_NAMES = {
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
    "embedding_table": "weight",
}
_EMBEDDING = re.compile(r"(?i).*emb.*|wte|wpe|shared")


def preset(name: str, shapes: Mapping[str, Shape] | None = None) -> Callable[[str], str]:
    """The renaming function for a preset's name. `torch-to-mindspore` needs `shapes` to recognise layers."""
    if name == TO_TORCH:
        return _to_torch
    if name != TO_MINDSPORE:
        raise UsageError(
            f"rename must be a function, a mapping from old names to new, {TO_TORCH!r} or {TO_MINDSPORE!r}"
        )
    if shapes is None:
        raise UsageError(f"only `convert` takes rename={name!r}. Save the state first, and then convert it.")
    return lambda name: _to_mindspore(name, shapes)


def _to_torch(name: str) -> str:
    layer, dot, last = name.rpartition(".")
    return layer + dot + _TORCH_NAMES.get(last, last)


def _to_mindspore(name: str, shapes: Mapping[str, Shape]) -> str:
    layer, dot, last = name.rpartition(".")
    prefix, names = layer + dot, {"running_mean": "moving_mean", "running_var": "moving_variance"}
    weight, bias = shapes.get(f"{prefix}weight", ()), shapes.get(f"{prefix}bias")
    if len(weight) == 1 or (weight and weight == bias):  # a normalisation
        names |= {"weight": "gamma", "bias": "beta"}
    elif len(weight) == 2 and bias is None and _EMBEDDING.fullmatch(layer.rpartition(".")[2]):
        names["weight"] = "embedding_table"
    return prefix + names.get(last, last)


#: A count of steps after which Adam's correction of bias is 1, and to which float32 can still add 1.
_PAST_CORRECTION = 2.0**23
#: State that a torch optimizer has only under a setting.
_ONLY_WITH = {"max_exp_avg_sq": "amsgrad", "grad_avg": "centered", "momentum_buffer": "momentum"}


@dataclass(frozen=True)
class OptimizerPreset:
    """How the state of one of MindSpore's optimizers becomes that of the torch optimizers in `kinds`.

    Attributes:
        marks: The names by which a checkpoint is known to be that optimizer's.
        slots: From the prefix of a saved tensor's name to torch's key.
        counter: The saved count of steps, if torch needs one.
        corrects_bias: If not, torch is told of so many steps that its own correction has faded.
        times_rate: A slot that MindSpore keeps multiplied by the learning rate.
    """

    kinds: str
    marks: str
    slots: dict[str, str]
    counter: str | None = "global_step"
    corrects_bias: bool = True
    times_rate: str | None = None

    def slots_for(self, group: Mapping[str, Any]) -> dict[str, str]:
        """Those of `slots` that a torch optimizer has with this parameter group's settings."""
        return {s: key for s, key in self.slots.items() if key not in _ONLY_WITH or group[_ONLY_WITH[key]]}

    def step(self, numbers: Mapping[str, Any]) -> float | None:
        """The `step` to give the torch optimizer, from the checkpoint's scalars. None if it has none."""
        if self.counter is None:
            return None
        return float(numbers[self.counter]) if self.corrects_bias else _PAST_CORRECTION


def _adam(first: str, second: str, largest: str) -> dict[str, str]:
    return {first: "exp_avg", second: "exp_avg_sq", largest: "max_exp_avg_sq"}


_RMSPROP = {"mean_square": "square_avg", "mean_grad": "grad_avg", "moment": "momentum_buffer"}
#: The first whose marks a checkpoint has is its optimizer.
_OPTIMIZERS = [
    OptimizerPreset("Adam AdamW", "moment1 beta2_power", _adam("moment1", "moment2", "vhat")),
    OptimizerPreset("Adamax", "moment1 beta1_power", {"moment1": "exp_avg", "moment2": "exp_inf"}),
    OptimizerPreset("Adam AdamW", "moment1", _adam("moment1", "moment2", "vhat")),
    OptimizerPreset("Adam AdamW", "adam_m", _adam("adam_m", "adam_v", "vhat"), corrects_bias=False),
    OptimizerPreset(
        "Adam AdamW", "exp_avg_sq", _adam("exp_avg", "exp_avg_sq", "max_exp_avg_sq"), "state_step"
    ),
    OptimizerPreset("SGD", "moments momentum", {"moments": "momentum_buffer"}, None),
    OptimizerPreset("SGD", "accum stat", {"accum": "momentum_buffer"}, None),
    OptimizerPreset("SGD", "momentum_buf", {"momentum_buf": "momentum_buffer"}, None),
    OptimizerPreset("Adadelta", "accum_update", {"accum": "square_avg", "accum_update": "acc_delta"}),
    OptimizerPreset("Adagrad", "accum", {"accum": "sum"}),
    OptimizerPreset("RMSprop", "mean_square", _RMSPROP, times_rate="moment"),
]
#: The prefixes of optimizer state, with those of optimizers that torch lacks, which errors then name.
OPTIMIZER_SLOTS = {"stat", "lamb_m", "lamb_v", "linear", *(slot for one in _OPTIMIZERS for slot in one.slots)}


def optimizer_preset(kinds: Sequence[str], names: Set[str]) -> OptimizerPreset | None:
    """The preset for a checkpoint with these `names` of state, or None unless it suits one of `kinds`."""
    found = next((one for one in _OPTIMIZERS if names >= {*one.marks.split()}), None)
    suits = found and not {*kinds}.isdisjoint(found.kinds.split()) and found.counter in {None, *names}
    return found if suits else None
