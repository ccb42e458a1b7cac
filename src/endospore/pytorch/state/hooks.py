"""Modules that take other names or shapes than their own `state_dict` has, through torch's load hooks.

Lazy modules, `weight_norm`, observers of quantization and users' own migrations all do. To learn what a hook
accepts without changing anything, the load is tried on a copy of the module that has no memory.
"""

from __future__ import annotations

import copy
import inspect
import itertools
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Set
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from endospore.pytorch.state.dtensor import is_dtensor
from endospore.pytorch.state.modules import key_prefix


class TrialLoad(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    #: Whether the state is to be offered as that of the module's current version, or as having none.
    versioned: bool


def hooked(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that have a say in how they are loaded, each after the prefix of its keys."""
    if (
        module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
        or type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
        or (not prefix and type(module).load_state_dict is not nn.Module.load_state_dict)
    ):
        yield prefix, module
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from hooked(child, f"{prefix}{name}.")


def load(module: nn.Module, state: Mapping[str, Any], *, strict: bool = False) -> Any:
    """`load_state_dict`, of which an override need not take `strict`."""
    if type(module).load_state_dict is not nn.Module.load_state_dict:
        parameters = inspect.signature(module.load_state_dict).parameters
        if "strict" not in parameters and all(p.kind is not p.VAR_KEYWORD for p in parameters.values()):
            return module.load_state_dict(state)
    return module.load_state_dict(state, strict=strict)


def finish(module: nn.Module, state: dict[str, Any], absent: Set[str]) -> None:
    """Run `load_state_dict` on a state that holds the module's own tensors, which are filled already.

    A hook from outside torch may transpose or exchange what it is given. So it gets copies, and not the
    `absent` keys, which were never saved.
    """
    prefixes = tuple(key_prefix(path) for path, child in module.named_modules() if _has_users_hook(child))
    for key in [key for key in state if key.startswith(prefixes)] if prefixes else ():
        if key in absent:
            del state[key]
        elif isinstance(state[key], torch.Tensor) and not is_dtensor(state[key]):
            state[key] = state[key].detach().to("cpu", copy=True)
    load(module, state)


def _has_users_hook(module: nn.Module) -> bool:
    override = type(module)._load_from_state_dict
    if override is nn.Module._load_from_state_dict and not module._load_state_dict_pre_hooks:
        return False
    functions = [
        override,
        *(getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()),
    ]
    return not all(getattr(getattr(f, "func", f), "__module__", "").startswith("torch.") for f in functions)


def try_load(
    module: nn.Module, state: Mapping[str, Any], versions: Any, *, outermost: bool
) -> TrialLoad | None:
    """Load a state into a copy with no memory. Returns None if it refuses, or cannot be copied.

    `versions` is its state dict's `_metadata`. torch calls `load_state_dict` of the `outermost` only.
    """
    outcomes = []
    for versioned in (True, False):
        offered = OrderedDict(state)
        vars(offered).update({"_metadata": copy.deepcopy(versions)} if versioned else {})
        try:
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
                twin = _without_memory(module)
                keys = load(twin, offered) if outermost else nn.Module.load_state_dict(twin, offered, False)
                if not hasattr(keys, "missing_keys"):  # an override that does not say
                    load(_without_memory(module), offered, strict=True)
                    keys = [], []
        except Exception:  # a hook is the user's code, and may raise anything
            continue
        outcomes.append(TrialLoad(list(keys[0]), list(keys[1]), versioned))
        if not keys[0] and not keys[1]:
            break
    return min(outcomes, key=lambda outcome: len(outcome.missing) + len(outcome.unexpected), default=None)


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor like this one with no memory. Scalars, which hooks look at, and rare kinds are copied."""
    if nn.parameter.is_lazy(tensor):
        lazy: Any = type(tensor)
        return cast(torch.Tensor, lazy(tensor.requires_grad, "meta", tensor.dtype))
    plain = tensor.detach()
    keep = not tensor.ndim or tensor.is_quantized or tensor.layout is not torch.strided
    plain = plain.clone() if keep else plain.to("meta")
    return nn.Parameter(plain, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else plain


def _without_memory(module: nn.Module) -> nn.Module:
    loose = (value for child in module.modules() for value in vars(child).values())
    tensors = itertools.chain(module.parameters(), module.buffers(), loose)
    return copy.deepcopy(module, {id(t): on_meta(t) for t in tensors if isinstance(t, torch.Tensor)})
