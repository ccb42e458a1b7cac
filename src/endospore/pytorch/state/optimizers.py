"""Optimizer state by parameter name, and putting it into an optimizer that may never have stepped."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer

from endospore.pytorch.state.dtensor import empty_beside, is_dtensor
from endospore.pytorch.state.modules import ModuleStates
from endospore.pytorch.state.tensors import torch_dtype
from endospore.tensors import tree
from endospore.tensors.tensor_source import TensorInfo

_ADAM = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}
_STATE_KEYS = {
    **dict.fromkeys(("Adam", "AdamW", "RAdam", "SparseAdam"), _ADAM),
    "NAdam": {*_ADAM, "mu_product"},
    "Adamax": {"exp_avg", "exp_inf"},
    "SGD": {"momentum_buffer"},
    "RMSprop": {"square_avg", "momentum_buffer", "grad_avg"},
    "Adadelta": {"square_avg", "acc_delta"},
    "Adagrad": {"sum"},
    "Adafactor": {"row_var", "col_var", "variance"},
}


def parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    """List an optimizer's parameters, in the order that numbers them in its state dict."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameter_keys(optimizer: Optimizer, modules: ModuleStates) -> list[Any]:
    """What each parameter is stored under: its name, or its number if no module of the state has it."""
    names = [modules.name_of(parameter) for parameter in parameters(optimizer)]
    keys = [index if name is None else tree.parameter_key(name[0]) for index, name in enumerate(names)]
    if len(set(keys)) < len(keys):  # "model.head.weight" beside "head.weight"
        return [index if name is None else name[0] for index, name in enumerate(names)]
    return keys


def state_holder(optimizer: Optimizer) -> Optimizer:
    """The optimizer that really has this rank's state. ZeroRedundancyOptimizer keeps one inside."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    if module and isinstance(optimizer, module.ZeroRedundancyOptimizer):
        holder: Optimizer = optimizer.optim
        return holder
    return optimizer


def opened(value: Any) -> Any:
    """For an optimizer that only hands its calls on to a list of others, as torchtitan's does, that list."""
    inner = vars(value).get("optimizers") if isinstance(value, Optimizer) else None
    is_list = isinstance(inner, list) and inner and all(isinstance(one, Optimizer) for one in inner)
    return inner if is_list and not vars(value).get("state") else value


def state_dict(optimizer: Optimizer) -> dict[str, Any]:
    """The optimizer's state dict. For ZeRO it has all groups and this rank's state, with no collective."""
    holder = state_holder(optimizer)
    if holder is optimizer:
        return optimizer.state_dict()
    state = {i: holder.state[p] for i, p in enumerate(parameters(optimizer)) if p in holder.state}
    return {**Optimizer.state_dict(optimizer), "state": state}


def by_key(packed: dict[str, Any], keys: list[Any]) -> dict[str, Any]:
    """A state dict with parameter numbers replaced by `keys`."""
    key_of = dict(enumerate(keys))
    groups = [
        # `param_names` would carry wrappers' prefixes into the file
        {k: v for k, v in group.items() if k != "param_names"}
        | {"params": [keys[i] for i in group["params"]]}
        for group in packed["param_groups"]
    ]
    return {
        **packed,
        "state": {key_of.get(k, k): v for k, v in packed["state"].items()},
        "param_groups": groups,
    }


def recognised(saved: Any) -> Any:
    """A saved node as an optimizer's state dict, also from the forms that DCP stores, or else None."""
    if tree.is_optimizer(saved):
        return tree.with_numbered_state(saved)
    if type(saved) not in tree.MAPPINGS or not saved:
        return None
    if not all(type(key) is str and key.startswith(("state.", "param_groups.")) for key in saved):
        return None
    # `flatten_optimizer_state_dict` gives `param_groups.<parameter>.<setting>` and `state.<parameter>.<key>`.
    groups: dict[str, dict[str, Any]] = {}
    for key, value in saved.items():
        if key.startswith("param_groups."):
            parameter, _, setting = key.removeprefix("param_groups.").rpartition(".")
            groups.setdefault(parameter, {})[setting] = value
    state: dict[str, dict[str, Any]] = {}
    for key, value in saved.items():
        if key.startswith("state."):
            name = key.removeprefix("state.")
            if not (parameter := next((prefix for prefix in tree.prefixes(name) if prefix in groups), "")):
                return None
            *path, last = name.removeprefix(f"{parameter}.").split(".")
            entry = state.setdefault(parameter, {})
            for part in path:
                if type(entry := entry.setdefault(part, {})) is not dict:
                    return None
            entry[last] = value
    return {"state": state, "param_groups": [group | {"params": [key]} for key, group in groups.items()]}


@cache
def others_state(module: str, name: str) -> set[str]:
    """For one of torch's optimizer classes, the keys of state that others have and it would ignore."""
    if not module.startswith("torch.optim.") or name not in _STATE_KEYS:
        return set()
    return set().union(*_STATE_KEYS.values()) - _STATE_KEYS[name]


def ignored(optimizer: Optimizer, extra: Mapping[str, Any]) -> list[str]:
    """The entries beside `state` and `param_groups` that `load_state_dict` would drop."""
    if not extra or type(optimizer).load_state_dict is not Optimizer.load_state_dict:
        return []
    if optimizer._optimizer_load_state_dict_pre_hooks:
        return []
    own = state_dict(optimizer)
    return [key for key in extra if key not in own]


def follows_parameter(optimizer: Optimizer) -> bool:
    """Whether all state but scalars is known to have its parameter's dtype, and to broadcast to its shape."""
    holder = state_holder(optimizer)
    return type(holder).__module__.startswith("torch.optim.") and not isinstance(holder, torch.optim.LBFGS)


def empty_state(
    parameter: torch.Tensor, group: Mapping[str, Any], key: Any, info: TensorInfo, kind: str, *, follow: bool
) -> torch.Tensor:
    """Uninitialised memory for a state tensor, where the optimizer's first step would have put it."""
    dtype = torch_dtype(info.dtype)
    is_counter = key in ("step", "mu_product", "eta", "mu") and not info.shape
    if is_counter:
        on_device = group.get("fused") or group.get("capturable") or key in ("eta", "mu")
        return torch.empty((), dtype=dtype, device=parameter.device if on_device else "cpu")
    if follow and dtype.is_floating_point and parameter.is_floating_point():
        dtype = parameter.dtype
    if info.shape == parameter.shape:
        return torch.empty_like(parameter.detach(), dtype=dtype)
    if is_dtensor(parameter) and (kind == "dtensor" or (follow and info.shape)):
        sharded: torch.Tensor = empty_beside(parameter, info.shape, dtype)
        return sharded
    return torch.empty(info.shape, dtype=dtype, device=parameter.device)


def allocate_state(optimizer: Optimizer) -> None:
    """Have an optimizer make and touch its state, which a load then fills in place. The values are void.

    This is a step with gradients and a rate of zero. An optimizer that cannot make one is left without.
    """
    holder = state_holder(optimizer)
    groups = holder.param_groups
    held, settings = [(p, p.grad) for p in parameters(holder)], [dict(group) for group in groups]
    if holder.state or not type(holder).__module__.startswith("torch.optim."):  # Others may use collectives.
        return
    try:
        for parameter, _ in held:
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        for group in groups:
            group["lr"] = group["lr"] * 0
        holder.step()
    except Exception:
        holder.state.clear()
    finally:
        for parameter, gradient in held:
            parameter.grad = gradient
        for group, before in zip(groups, settings, strict=True):
            group.update(before)


def install(optimizer: Optimizer, packed: dict[str, Any]) -> None:
    """Load a state dict as `load_state_dict` does, but with no casting of state or mangling of strings."""
    exact = {key: dict(state) for key, state in packed["state"].items() if isinstance(state, dict)}
    holder = state_holder(optimizer)
    if holder is not optimizer:
        holder.state.clear()
    optimizer.load_state_dict(packed)
    if holder is not optimizer:
        optimizer.state.clear()
    if type(holder).load_state_dict is not Optimizer.load_state_dict:
        return
    if holder._optimizer_load_state_dict_pre_hooks or holder._optimizer_load_state_dict_post_hooks:
        return
    for index, parameter in enumerate(parameters(optimizer)):
        for key, value in exact.get(index, {}).items():
            if isinstance(value, torch.Tensor | str):
                holder.state[parameter][key] = value
