"""What kind of thing a script's variable holds, and the way to the values inside it."""

from __future__ import annotations

import array
import contextlib
import functools
import itertools
import random
import re
import sys
import zlib
from argparse import Namespace
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum, auto
from fractions import Fraction
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    SimpleNamespace,
)
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from endospore.pytorch.state.libraries import plain_optimizer
from endospore.variables.frames import UNBOUND, is_own_class, is_own_module

SCALARS = frozenset((type(None), bool, int, float, str, bytes))
DEPTH = 6
WIDTH = 64  # A longer sequence holds data, and is not looked into.
_KEYS = 1024
_GENERATORS = random.Random, torch.Generator, np.random.RandomState, np.random.Generator
_CONSTANTS = (
    complex,
    range,
    np.generic,
    torch.dtype,
    torch.device,
    torch.Size,
    date,
    timedelta,
    PurePath,
    Enum,
)
_HOLDERS = Namespace, SimpleNamespace, UserDict, UserList, torch.quasirandom.SobolEngine
_HANDLE_METHODS = "close", "flush", "write", "__enter__", "__del__"
_LOADER_NAME = re.compile("data|loader|sampler|stream", re.IGNORECASE)
_SERVICE_NAME = re.compile(
    "(Logger|Writer|Handler|Reporter|Bar|Progress|Table|Client|Api|Session|Profiler|Tokenizer(Base)?)$"
    "|^ProcessorMixin$"
)
_SERVICE_PACKAGES = frozenset(
    (
        "accelerate",
        "lightning",
        "lightning_fabric",
        "pytorch_lightning",
        "matplotlib",
        "plotly",
        "rich",
        "wandb",
    )
)
_OUTSIDE = frozenset(("threading", "queue", "concurrent", "asyncio", "multiprocessing", "ctypes"))
_NATIVE_STATE = array.array, bytearray, ChainMap, Decimal, Fraction, np.random.SeedSequence
_MOST_OBJECTS = 256  # A library's object that leads to more is a framework, and no helper.
_REMOTE = "multiprocessing", "subprocess", "socket", "ctypes"  # Their objects stand for state elsewhere.


_T = TypeVar("_T")


def by_class(function: Callable[[type], _T]) -> Callable[[type], _T]:
    return functools.lru_cache(4096)(function)


class Kind(Enum):
    CONSTANT = auto()
    ARRAY = auto()
    CONTAINER = auto()
    RECORD = auto()  # Its attributes are all that there is to it.
    STATEFUL = auto()  # It has `state_dict` and `load_state_dict`, or is a random generator.
    FUNCTION = auto()
    ITERATOR = auto()
    HANDLE = auto()  # Files, loggers, data sets and all else that is left alone.


@by_class
def kind_of(cls: type) -> Kind:
    """Asks the class and never the object, whose `__getattr__` may do anything."""
    if cls in SCALARS or issubclass(cls, _CONSTANTS) or is_step(cls):
        return Kind.CONSTANT
    if issubclass(cls, torch.Tensor | np.ndarray):
        return Kind.ARRAY
    package = str(cls.__module__).partition(".")[0]
    if _is_data_source(cls) or issubclass(cls, random.SystemRandom | type) or package == "pandas":
        return Kind.HANDLE
    if hasattr(cls, "__next__"):
        return Kind.HANDLE if hasattr(cls, "write") or package == "endospore" else Kind.ITERATOR
    if issubclass(cls, _GENERATORS) or (hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")):
        return Kind.HANDLE if _is_loader(cls) else Kind.STATEFUL
    if issubclass(cls, dict | list | tuple | deque | set | frozenset):
        return Kind.CONTAINER
    if cls in (FunctionType, MethodType, functools.partial):
        return Kind.FUNCTION
    if package == "endospore" or cls is object:
        return Kind.HANDLE
    if issubclass(cls, _HOLDERS) or is_dataclass(cls):
        return Kind.RECORD
    if is_environment(cls) or _has_methods(cls, "sample", "contains", "seed"):  # Or one of its spaces.
        return Kind.RECORD
    if not (packages := _packages(cls)):
        return Kind.RECORD
    if packages & {"torch", "numpy", *sys.stdlib_module_names}:
        return Kind.HANDLE
    is_readable = cls.__dictoffset__ and not (hasattr(cls, "__iter__") and _has_native_base(cls))
    is_readable = is_readable and not any(base.__module__ == "collections.abc" for base in cls.__mro__)
    return Kind.RECORD if is_readable and not (_is_resource(cls) or _is_loader(cls)) else Kind.HANDLE


def _is_data_source(cls: type) -> bool:
    return issubclass(cls, DataLoader | Dataset | Sampler) or str(cls.__module__).startswith("datasets.")


def _is_loader(cls: type) -> bool:
    is_iterable = hasattr(cls, "__iter__") and not issubclass(cls, nn.Module | Optimizer)
    return is_iterable and bool(_LOADER_NAME.search(cls.__name__))


def _has_native_base(cls: type) -> bool:
    return type(cls.__new__) is BuiltinFunctionType and cls.__new__ is not object.__new__


@by_class
def _is_resource(cls: type) -> bool:
    """Whether it stands for something outside, as a file, a connection or a thread does."""
    has_methods = any(hasattr(base, name) for base in _foreign_bases(cls) for name in _HANDLE_METHODS)
    return has_methods or not _packages(cls).isdisjoint(_OUTSIDE)


@by_class
def is_service(cls: type) -> bool:
    """Whether it is a library's logger, client or the like, whose changes are no part of the training."""
    is_named = any(_SERVICE_NAME.search(base.__name__) for base in _foreign_bases(cls))
    return is_named or _is_resource(cls) or not _packages(cls).isdisjoint(_SERVICE_PACKAGES)


@by_class
def is_native_state(cls: type) -> bool:
    """Whether it is a value or a library's helper whose state no attributes show, as a data frame is."""
    if kind_of(cls) is not Kind.HANDLE or is_service(cls) or _is_data_source(cls) or issubclass(cls, type):
        return False
    packages = _packages(cls)
    if issubclass(cls, _NATIVE_STATE) or "pandas" in packages:
        return True
    is_inert = packages <= sys.stdlib_module_names or not packages.isdisjoint(("torch", "numpy", "endospore"))
    return not (is_inert or _is_loader(cls))


def _foreign_bases(cls: type) -> list[type]:
    bases = (base for base in cls.__mro__[:-1] if not is_own_class(base))
    return [base for base in bases if base.__module__ not in ("abc", "typing", "collections.abc")]


def _packages(cls: type) -> set[str]:
    """The libraries that a class or its bases come from."""
    return {str(base.__module__).partition(".")[0] for base in _foreign_bases(cls)}


def _has_methods(cls: type, *names: str) -> bool:
    return all(callable(getattr(cls, name, None)) for name in names)


@by_class
def is_environment(cls: type) -> bool:
    """Whether it has the methods of a reinforcement learning environment, or of a wrapper of some."""
    return _has_methods(cls, "step", "reset", "close")


def is_generator(value: Any) -> bool:
    return issubclass(type(value), _GENERATORS) and kind_of(type(value)) is Kind.STATEFUL


def hides_state(value: Any) -> bool:
    """Whether a part of an environment may have state that no attribute shows, as a native simulator does."""
    cls = type(value)
    kind, packages = kind_of(cls), _packages(cls)
    if kind is Kind.RECORD:
        return (_has_native_base(cls) and not issubclass(cls, _HOLDERS)) or is_opaque(value)
    if kind is not Kind.HANDLE or value is UNBOUND or issubclass(cls, type):
        return False
    is_inert = packages <= {"torch", "numpy", "endospore", *sys.stdlib_module_names}
    return not (is_inert and packages.isdisjoint(_REMOTE))


def is_step(cls: type) -> bool:
    return cls.__name__ == "Step" and cls.__module__.startswith("endospore.")


def attributes(value: Any) -> Mapping[str, Any]:
    found = vars(value) if type(value).__dictoffset__ else {}
    for name, slot in _slots(type(value)):
        with contextlib.suppress(AttributeError):
            found = {**found, name: slot.__get__(value)}
    return found


def parts(value: Any) -> Mapping[Any, Any]:
    """The values inside a record, a container or a function, by attribute, key, index or variable."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, MethodType):
        return {"self": value.__self__}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if not isinstance(value, FunctionType):
        return attributes(value)
    found = {"wrapped": value.__wrapped__} if hasattr(value, "__wrapped__") else {}
    if is_own_module(value.__globals__):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty.
                found[name] = cell.cell_contents
    return found


def has_parts(value: Any) -> bool:
    """Whether to follow `parts(value)` one by one, in place of taking the value as a whole."""
    kind = kind_of(type(value))
    if kind is not Kind.CONTAINER:
        return kind in (Kind.RECORD, Kind.FUNCTION) and not is_opaque(value)
    if isinstance(value, dict):
        return len(value) <= _KEYS and {str, int}.issuperset(map(type, value))
    if not isinstance(value, list | tuple):
        return False
    if len(value) > WIDTH:
        first: Any = type(next(iter(value)) if type(value) in (list, tuple) else None)
        return is_environment(first)
    return not SCALARS.issuperset(map(type, value))


def is_opaque(value: Any) -> bool:
    """Whether it is a library's object that is left alone, as a client is and no meter or buffer.

    Such an object holds more than values. It is a service, holds a resource, or leads to many objects.
    """
    if not _holds_more_than_values(value):
        return False
    held = map(type, attributes(value).values())
    # A lock only shows that a helper is thread-safe.
    is_connected = any(
        kind_of(c) is Kind.HANDLE and c.__module__ != "_thread" and _is_resource(c) for c in held
    )
    return is_connected or is_service(type(value)) or _leads_to_many(value)


def _holds_more_than_values(value: Any, depth: int = 0) -> bool:
    cls = type(value)
    if kind_of(cls) is not Kind.RECORD or is_own_class(cls) or is_dataclass(cls) or issubclass(cls, _HOLDERS):
        return False
    return not is_environment(cls) and not all(_is_value(part, depth) for part in attributes(value).values())


def _is_value(part: Any, depth: int) -> bool:
    kind = kind_of(type(part))
    if kind is Kind.RECORD:
        return depth < 2 and not _holds_more_than_values(part, depth + 1)
    is_plain = kind in (Kind.CONSTANT, Kind.ARRAY, Kind.CONTAINER)
    return is_plain or is_generator(part) or issubclass(type(part), np.dtype)


def _leads_to_many(value: Any) -> bool:
    waiting, seen = [value], {id(value)}
    while waiting and len(seen) <= _MOST_OBJECTS:
        for part in itertools.islice(parts(waiting.pop()).values(), _KEYS):
            kind = kind_of(type(part))
            if id(part) not in seen and (kind is Kind.RECORD or (kind is Kind.CONTAINER and has_parts(part))):
                seen.add(id(part))
                waiting.append(part)
    return bool(waiting)


def set_part(owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, dict) and value is UNBOUND:
        owner.pop(key, None)
    elif isinstance(owner, dict | list):
        owner[key] = value
    elif isinstance(owner, FunctionType):
        cell = (owner.__closure__ or ())[owner.__code__.co_freevars.index(key)]
        if value is not UNBOUND:
            cell.cell_contents = value
    elif slot := dict(_slots(type(owner))).get(key):
        slot.__delete__(owner) if value is UNBOUND else slot.__set__(owner, value)
    else:
        set_part(vars(owner), key, value)


def with_parts(values: Iterable[Any], depth: int = 0) -> Iterator[Any]:
    """The objects, and whatever is saved or put back along with them."""
    for value in values:
        cls = type(value)
        if cls in SCALARS:
            continue
        yield value
        if issubclass(cls, nn.Module):
            yield from (*value.modules(), *value.parameters(), *value.buffers())
        elif issubclass(cls, Optimizer):
            groups = vars(inner := plain_optimizer(value)).get("param_groups", [])
            yield from (inner, groups, *groups, vars(inner).get("state", groups))
        elif issubclass(cls, DataLoader):
            names = "dataset", "sampler", "batch_sampler", "collate_fn", "generator"
            yield from with_parts([vars(value).get(name) for name in names], DEPTH)
        elif issubclass(cls, dict | list | tuple) and depth < DEPTH and len(value) <= _KEYS:
            yield from with_parts(parts(value).values(), depth + 1)


def walk(variables: Iterable[tuple[str, Any]], skip: set[int]) -> Iterator[tuple[str, Any]]:
    """Each value that the variables lead to, once, under its shortest dotted path.

    `skip` has the ids of the objects to leave out. It is read as the walk goes. The generators inside a
    library's environment are left out too: `reset` makes them anew, so they are recorded as variables.
    """
    waiting, seen = deque((name, value, 0, False) for name, value in variables), {}
    while waiting:
        path, value, depth, is_inside = waiting.popleft()
        if is_inside and is_generator(value):
            continue
        if is_environment(cls := type(value)):
            depth, is_inside = 0, is_inside or bool(_packages(cls))
        if type(value) not in SCALARS and (id(value) in seen or id(value) in skip or value is UNBOUND):
            continue
        seen[id(value)] = value
        yield path, value
        with contextlib.suppress(Exception):
            if depth < DEPTH and id(value) not in skip and has_parts(value):
                waiting += [
                    (f"{path}.{key}", part, depth + 1, is_inside) for key, part in parts(value).items()
                ]


def function_digest(functions: Any) -> int:
    """Changes with the code of functions, and with the plain values that they use. None is called."""

    def describe(value: Any, names: tuple[Any, ...], depth: int) -> Any:
        kind = kind_of(type(value))
        if type(value) in SCALARS or depth > 2 * DEPTH:
            return value if type(value) in SCALARS else None
        if isinstance(value, CodeType):
            return [value.co_code, value.co_names, describe(value.co_consts, names, depth + 1)]
        if isinstance(value, FunctionType):
            code, own = value.__code__, value.__globals__ if is_own_module(value.__globals__) else {}
            used = [own.get(name) for name in code.co_names]
            with contextlib.suppress(ValueError):  # A cell is empty.
                used += [cell.cell_contents for cell in value.__closure__ or ()]
            used += [value.__defaults__, *(value.__kwdefaults__ or {}).values(), code]
            return describe(used, (*code.co_names, *code.co_consts), depth)
        if isinstance(value, functools.partial):
            return describe([value.func, *value.args, *value.keywords.values()], names, depth)
        if isinstance(value, list | tuple):
            return [describe(item, names, depth + 1) for item in value[:_KEYS]]
        if isinstance(value, dict) or kind is Kind.RECORD:  # Of `args`, only what the function names.
            return [describe(part, names, depth + 2) for key, part in parts(value).items() if key in names]
        return None

    return zlib.crc32(repr(describe(functions, (), 0)).encode())


@by_class
def _slots(cls: type) -> list[tuple[str, Any]]:
    members = [item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items()]
    return [(name, member) for name, member in members if type(member) is MemberDescriptorType]
