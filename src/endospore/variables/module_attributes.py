"""What modules keep outside their `state_dict`: plain attributes, and buffers that are not persistent."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from endospore.pytorch.state.modules import unwrapped
from endospore.variables.frames import Scope, is_own_class
from endospore.variables.values import SCALARS, WIDTH, Kind, by_class, is_generator, is_service, kind_of

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_SMALL_BYTES = 64 << 10


class ModuleScope(Scope):
    """A module's attributes or buffers, as variables.

    A forward pass may leave large tensors there that no later one needs, such as attention maps. Those read
    as None, so that they are not copied at every step.
    """

    def __init__(self, path: str, module: nn.Module, home: dict[str, Any], names: Iterable[str]) -> None:
        super().__init__(f"module:{path}", home)
        self.prefix, self.live = f"{path}.", set(names)
        self._class = type(module)
        self._values, assigned = home, _assigned(self._class)
        self._may_hold_tensors = [
            name
            for name in self.live
            if name in assigned or type(home.get(name)) not in (bool, int, float, str)
        ]

    def read(self) -> Mapping[str, Any]:
        values = self._values
        for name in self._may_hold_tensors:
            if (value := values.get(name)) is not None and self._is_left_over(name, value):
                values = values | {name: None}
        return values

    def _is_left_over(self, name: str, value: Any) -> bool:
        """Whether it is large, and an activation that is written first or what the class only writes."""
        tensors = list(_tensors_in(value))
        if sum(tensor.numel() * tensor.element_size() for tensor in tensors) <= _SMALL_BYTES:
            return False
        read, read_first = _read(self._class)
        if any(tensor.grad_fn for tensor in tensors):
            return name not in read_first
        return name in _assigned(self._class) and name not in read


class ModuleScopes:
    """Makes the scopes of the modules that a loop reaches. A module keeps the path that it first had.

    Attributes:
        buffers: Those in the latest scopes, which are not restored with their modules.
    """

    def __init__(self) -> None:
        self.buffers: list[torch.Tensor | None] = []
        self._paths: dict[int, str] = {}

    def find(
        self, objects: Iterable[tuple[str, Any]], followed: Container[int], is_ignored: Callable[[str], bool]
    ) -> list[Scope]:
        """For the modules among the named `objects` and their submodules, less the `followed`, by id."""
        paths: dict[int, str] = {}
        modules: dict[str, nn.Module] = {}
        for name, root in objects:
            for inner, module in nn.Module.named_modules(unwrapped(root)) if _is_module(root) else ():
                if id(module) not in paths:
                    path = self._paths.get(id(module)) or f"{name}.{inner}".rstrip(".")
                    while path in modules:
                        path += "'"
                    paths[id(module)], modules[path] = path, module
        self._paths, self.buffers, shared, scopes = paths, [], set[int](), list[Scope]()
        for path, module in modules.items():
            if id(module) not in followed and not is_ignored(path):
                if names := list(_attribute_names(module, shared)):
                    scopes.append(ModuleScope(path, module, vars(module), names))
                if buffers := vars(module).get("_non_persistent_buffers_set"):
                    scopes.append(ModuleScope(path, module, module._buffers, buffers))
                    self.buffers += map(module._buffers.get, buffers)
        return scopes


def _is_module(value: Any) -> bool:
    return issubclass(type(value), nn.Module) and "_modules" in vars(value)


def _attribute_names(module: nn.Module, shared: set[int]) -> Iterator[str]:
    """Those that can hold state. An object that many modules share, as a config, is followed in the first."""
    cls = type(module)
    if not _has_plain_attributes(cls):
        return
    assigned = _assigned(cls)
    yield from assigned
    for name, value in vars(module).items():
        is_private, kind = name.startswith("_"), kind_of(type(value))
        if name in _OF_EVERY_MODULE or name in assigned or (is_private and not _authors(cls)):
            continue
        if not module._parameters.keys().isdisjoint((f"{name}_orig", f"{name}_g")):
            continue  # A norm's or a pruning's hook computes it in each forward pass.
        if kind is Kind.CONSTANT:
            if type(value) is not int or name not in getattr(cls, "__constants__", ()):  # A layer's size.
                yield name
        elif is_private and kind is not Kind.ARRAY and not _is_users(cls):  # A library's bookkeeping.
            continue
        elif kind in (Kind.ARRAY, Kind.CONTAINER, Kind.RECORD) or is_generator(value):
            is_shape = type(value) is tuple and SCALARS.issuperset(map(type, value))
            if not (is_shape or id(value) in shared):
                shared.add(id(value))
                yield name


@by_class
def _has_plain_attributes(cls: type) -> bool:
    """Not so torch's wrappers, as DDP is, and trainers' classes, whose attributes belong to one process."""
    bases = [
        base.__module__ for base in cls.__mro__ if issubclass(base, nn.Module) and base not in _authors(cls)
    ]
    layers = "torch.nn.modules.", "torch.distributed.fsdp._fully_shard", "torch.nn.utils.parametrize"
    return all(name.startswith(layers) for name in bases) and (_is_users(cls) or not is_service(cls))


def _is_users(cls: type) -> bool:
    """FSDP2 makes a subclass of its own."""
    return any(map(is_own_class, _authors(cls)))


@by_class
def _authors(cls: type) -> list[type]:
    """The class and its bases, less torch's own."""
    return [base for base in cls.__mro__[:-1] if base.__module__.partition(".")[0] != "torch"]


@by_class
def _assigned(cls: type) -> frozenset[str]:
    """The attributes that the user's methods, or a library's `forward`, assign. They may not exist yet."""
    methods = [
        code
        for base in _authors(cls)
        for name, code in _methods(base)
        if name == "forward" or (name != "__init__" and is_own_class(base))
    ]
    return (
        frozenset(name for code in methods for name, is_read in _uses(code) if not is_read) - _OF_EVERY_MODULE
    )


@by_class
def _read(cls: type) -> tuple[set[str], set[str]]:
    """The attributes that a class reads once it is made, and those that a method reads before it assigns."""
    read, read_first = set[str](), set[str]()
    for code in (code for base in _authors(cls) for name, code in _methods(base) if name != "__init__"):
        uses = list(_uses(code))
        read.update(name for name, is_read in uses if is_read)
        read_first.update(name for name, is_read in dict(reversed(uses)).items() if is_read)
    return read, read_first


def _methods(cls: type) -> Iterator[tuple[str, CodeType]]:
    for name, member in vars(cls).items():
        function = member.fget if type(member) is property else member
        if type(function) is FunctionType and type(function := inspect.unwrap(function)) is FunctionType:
            yield name, function.__code__


def _uses(code: CodeType) -> Iterator[tuple[str, bool]]:
    """Each attribute that the code names, in order, and whether it is read there or assigned."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "STORE_ATTR"):
            yield instruction.argval, instruction.opname == "LOAD_ATTR"
        elif type(instruction.argval) is CodeType:
            yield from _uses(instruction.argval)
        elif instruction.opname == "LOAD_CONST" and type(instruction.argval) is str:  # As for `getattr`.
            yield instruction.argval, True


def _tensors_in(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    if type(value) is torch.Tensor:
        yield value
    elif issubclass(type(value), list | tuple | dict) and depth < 3 and len(value) <= WIDTH:
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(part, depth + 1)
