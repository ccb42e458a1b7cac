"""Hyperparameters as plain data, and as objects again.

An object becomes a dict with its kind under `TAG`. Making it again imports nothing and calls no constructor
that the file names. A file can refer only to data classes, modules, optimizers, schedulers and activations.
"""

from __future__ import annotations

import functools
import re
import sys
from argparse import Namespace
from collections import OrderedDict, UserDict
from collections.abc import Iterator, Mapping
from datetime import timedelta
from enum import Enum
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from endospore.checkpoint import objects
from endospore.tensors import tree

TAG = "endospore_object"
KEYS = ("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type")
"""Where a checkpoint has them."""

_AS_THEY_ARE = torch.Tensor, torch.dtype, torch.device
_FROM_ARGUMENTS: dict[Any, tuple[str, ...]] = {
    range: ("start", "stop", "step"),
    slice: ("start", "stop", "step"),
    timedelta: ("days", "seconds", "microseconds"),
}
_SEQUENCES = {kind.__name__: kind for kind in (set, frozenset, torch.Size)}
_CONFIGS = ("omegaconf.dictconfig.DictConfig", "omegaconf.listconfig.ListConfig")
_ATTRIBUTE_DICT = re.compile(r"(pytorch_)?lightning[\w.]*\.AttributeDict")
_MOST_DEPTH = tree.MAX_DEPTH // 2 - 4  # An object takes two levels.


class Missing(objects.ForeignObject):
    """Stands for a value that could not be stored, or whose class this process has not imported."""


def stored(value: Any, *, paths_as_text: bool = False, _inside: tuple[int, ...] = ()) -> Any:
    """Plain data for any value. One that cannot be made again is stored as the name of its class."""
    kind, name = type(value), objects.class_name(type(value))
    is_number = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"
    if kind in tree.SCALARS or is_number or (isinstance(value, _AS_THEY_ARE) and kind is not nn.Parameter):
        return value
    if isinstance(value, PurePath):
        return str(value) if paths_as_text else _tagged("path", name, str(value))
    if id(value) in _inside or len(_inside) > _MOST_DEPTH:
        return _tagged("missing", name)
    inner = functools.partial(stored, paths_as_text=paths_as_text, _inside=(*_inside, id(value)))

    def each(items: Mapping[Any, Any]) -> dict[Any, Any]:
        return {key: inner(item) for key, item in items.items()}

    if kind in (list, tuple):
        return kind(map(inner, value))
    if kind in (dict, OrderedDict) and TAG not in value and all(type(key) in tree.SCALARS for key in value):
        return kind(each(value))
    if kind in (dict, OrderedDict, UserDict) or _ATTRIBUTE_DICT.fullmatch(name):
        return _tagged("mapping", name, [inner(pair) for pair in value.items()])
    if kind in _SEQUENCES.values():
        return _tagged("sequence", kind.__name__, list(map(inner, value)))
    if kind in _FROM_ARGUMENTS:
        return _tagged("arguments", name, [inner(getattr(value, key)) for key in _FROM_ARGUMENTS[kind]])
    if kind is nn.Parameter:
        return _tagged("parameter", name, [value.detach(), value.requires_grad])
    if kind is functools.partial:
        return _tagged("partial", name, inner([value.func, value.args, value.keywords]))
    if name in _CONFIGS:
        config = sys.modules["omegaconf"]
        try:
            return _tagged("config", name, inner(config.OmegaConf.to_container(value, resolve=True)))
        except config.errors.OmegaConfBaseException:
            return _tagged("missing", name)
    if callable(value) and (reference := _reference_to(value)):
        return _tagged("reference", reference)
    if isinstance(value, str) and not isinstance(value, Enum):
        return str.__str__(value)
    if _class_named(name) is kind:
        if isinstance(value, Enum):
            return _tagged("enum", name, [value.name, inner(value.value)])
        if isinstance(value, tuple):
            return _tagged("tuple", name, list(map(inner, value)))
        attributes = vars(value) if isinstance(value, nn.Module) else objects.attributes(value)
        if attributes is not None:
            return _tagged("attributes", name, each(attributes))
    return _tagged("missing", getattr(value, "__qualname__", name) if callable(value) else name)


def loaded(data: Any) -> Any:
    """Undo `stored`. If any part of an object cannot be restored, the whole object becomes `Missing`."""
    if type(data) in (list, tuple):
        return type(data)(map(loaded, data))
    if type(data) not in (dict, OrderedDict):
        return data
    if TAG not in data:
        return type(data)({key: loaded(item) for key, item in data.items()})
    name, value = str(data.get("class")), loaded(data.get("value"))
    if data[TAG] != "mapping" and (parts := list(missing(value))):
        return parts[0]
    try:
        return _made(data[TAG], name, value)
    except (TypeError, ValueError, LookupError, AttributeError):
        return Missing(name)


def missing(value: Any) -> Iterator[Missing]:
    """The parts of a loaded value that did not come back."""
    if isinstance(value, Missing):
        yield value
    elif isinstance(value, list | tuple | dict | UserDict):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from missing(item)


def has_objects(data: Any) -> bool:
    """Whether stored data needs `loaded`."""
    if isinstance(data, dict):
        return TAG in data or any(map(has_objects, data.values()))
    return type(data) in (list, tuple) and any(map(has_objects, data))


def for_class(values: Any, kind: Any) -> Any:
    """Prepare the hyperparameters for Lightning to rebuild as a `kind`, escaping OmegaConf's `${...}`."""
    if not (isinstance(kind, type) and objects.class_name(kind) in _CONFIGS):
        return values
    config = sys.modules["omegaconf"].OmegaConf
    return _without_interpolation(
        config.to_container(values, resolve=True) if config.is_config(values) else values
    )


def _tagged(kind: str, name: str, value: Any = None) -> dict[str, Any]:
    return {TAG: kind, "class": name, "value": value}


def _made(kind: str, name: str, value: Any) -> Any:
    cls: Any = _class_named(name)
    match kind:
        case "path":
            return Path(value)
        case "mapping" if _ATTRIBUTE_DICT.fullmatch(name):
            return _imported(name)(value)
        case "mapping":
            return {objects.class_name(c): c for c in (dict, OrderedDict, UserDict)}[name](value)
        case "sequence":
            return _SEQUENCES[name](value)
        case "arguments":
            return {objects.class_name(c): c for c in _FROM_ARGUMENTS}[name](*value)
        case "parameter":
            return nn.Parameter(*value)
        case "partial":
            return functools.partial(value[0], *value[1], **value[2])
        case "config":
            return sys.modules["omegaconf"].OmegaConf.create(_without_interpolation(value))
        case "reference" if found := _activations().get(name) or _referable_class(name):
            return found
        case "enum" if issubclass(cls, Enum) and (member := objects.member(cls, *value)) is not None:
            return member
        case "tuple" if issubclass(cls, tuple):
            return tuple.__new__(cls, value)
        case "attributes" if cls and not issubclass(cls, Enum | tuple):
            made = objects.instance(cls, {})
            vars(made).update(value) if isinstance(made, nn.Module) else objects.assign(made, value)
            return made
    return Missing(name)


def _imported(name: str) -> Any:
    module = next((prefix for prefix in tree.prefixes(name) if prefix in sys.modules), "")
    found: Any = sys.modules.get(module)
    for part in name.removeprefix(f"{module}.").split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _class_named(name: str) -> type | None:
    """An imported class whose instances are nothing but their attributes or items."""
    found = _imported(name)
    if not isinstance(found, type) or hasattr(found, "__del__"):
        return None
    is_module = issubclass(found, nn.Module) and all(
        getattr(found, method) is getattr(nn.Module, method) for method in ("__new__", "__reduce__")
    )
    is_named_tuple = issubclass(found, tuple) and hasattr(found, "_fields")
    is_plain = is_module or is_named_tuple or found in (Namespace, SimpleNamespace)
    return found if is_plain else objects.imported_class(name)


def _referable_class(name: str) -> type | None:
    found = _imported(name)
    is_known = isinstance(found, type) and (name in _CONFIGS or issubclass(found, Optimizer | LRScheduler))
    return found if is_known else _class_named(name)


@functools.cache
def _activations() -> dict[str, Any]:
    """The functions of `torch.nn.functional`, with those of the same name in `torch`."""
    homes = ("torch.nn.functional", "torch._C._nn", "torch")
    names = [
        name
        for name, value in vars(nn.functional).items()
        if name.islower() and name[0] != "_" and getattr(value, "__module__", None) in homes
    ]
    found = {f"{m.__name__}.{name}": vars(m).get(name) for m in (nn.functional, torch) for name in names}
    return {name: function for name, function in found.items() if callable(function)}


def _reference_to(value: Any) -> str | None:
    if isinstance(value, type):
        return name if _referable_class(name := objects.class_name(value)) is value else None
    return next((name for name, function in _activations().items() if function is value), None)


def _without_interpolation(value: Any) -> Any:
    """Escape `${...}` in strings, since OmegaConf would pass it to a resolver, which runs code."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    if isinstance(value, dict):
        return {key: _without_interpolation(item) for key, item in value.items()}
    return list(map(_without_interpolation, value)) if isinstance(value, list | tuple) else value
