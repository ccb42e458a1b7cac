"""Attributes that no `state_dict` has: of modules, parameters, optimizers, classes and functions."""

from __future__ import annotations

import dis
import inspect
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from enum import Enum
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from endospore.pytorch.state.libraries import plain_optimizer
from endospore.pytorch.state.modules import unwrapped
from endospore.variables.frames import UNBOUND, Scope, Stack, is_own_class
from endospore.variables.values import SCALARS, WIDTH, Kind, by_class, is_generator, is_service, kind_of

SCOPE_PREFIX = "module:"

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_OF_EVERY_OPTIMIZER = frozenset(("defaults", "state", "param_groups"))
_VALUES = Kind.CONSTANT, Kind.ARRAY, Kind.CONTAINER, Kind.RECORD
_SMALL_BYTES = 64 << 10


class AttributeScope(Scope):
    """An object's attributes, or a module's `buffers`, as variables.

    A forward pass may leave large tensors there that no later one needs, such as attention maps. Those read
    as None, so that they are not copied at every step.
    """

    def __init__(
        self, path: str, owner: Any, names: Iterable[str], buffers: dict[str, Any] | None = None
    ) -> None:
        self._values: Mapping[str, Any] = buffers or vars(owner)
        super().__init__(SCOPE_PREFIX + path, owner if _is_class(owner) else buffers or vars(owner))
        self.prefix, self.live = path.rstrip("'") + ".", set(names)
        self._class = type(owner)
        assigned = _assigned(self._class)
        self._may_hold_tensors = [
            name
            for name in self.live
            if name in assigned or type(self._values.get(name)) not in (bool, int, float, str)
        ]

    def read(self) -> Mapping[str, Any]:
        values = self._values
        for name in self._may_hold_tensors:
            if (value := values.get(name)) is not None and self._is_left_over(name, value):
                values = {**values, name: None}
        return values

    def write(self, name: str, value: Any) -> None:
        if not _is_class(self.home):
            super().write(name, value)
        elif value is not UNBOUND:
            setattr(self.home, name, value)
        elif name in self._values:
            delattr(self.home, name)

    def _is_left_over(self, name: str, value: Any) -> bool:
        """Whether it is large, and an activation that is written first or what the class only writes."""
        tensors = list(_tensors_in(value))
        if sum(tensor.numel() * tensor.element_size() for tensor in tensors) <= _SMALL_BYTES:
            return False
        read, read_first = _read(self._class)
        if any(tensor.grad_fn for tensor in tensors):
            return name not in read_first
        return name in _assigned(self._class) and name not in read


class AttributeScopes:
    """Makes the scopes of the objects that a loop reaches. An object keeps the path that it first had.

    Attributes:
        buffers: Those in the latest scopes, which are not restored with their modules.
    """

    def __init__(self) -> None:
        self.buffers: list[torch.Tensor | None] = []
        self._paths: dict[int, str] = {}
        self._owners: dict[str, Any] = {}
        self._homes: list[Mapping[str, Any]] = []  # The attributes of each owner, and how many there were.
        self._sizes: list[int] = []
        self._known: dict[str, set[str]] = {}  # By path, as are the attributes that have been added.
        self._added = defaultdict[str, set[str]](set)
        self._assigned: set[str] = set()

    def find(
        self,
        objects: Iterable[tuple[str, Any]],
        stack: Stack,
        followed: Container[int],
        is_ignored: Callable[[str], bool],
    ) -> list[Scope]:
        """For the named `objects`, their parts and the stack's definitions, less the `followed`, by id."""
        paths: dict[int, str] = {}
        owners: dict[str, Any] = {}
        definitions = [
            (one.__qualname__.rpartition("<locals>.")[2], one) for one in stack.definitions.values()
        ]
        for name, owner in [*_owners_among(objects), *definitions]:
            if id(owner) not in paths:
                path = self._paths.get(id(owner)) or name
                while path in owners:
                    path += "'"
                paths[id(owner)], owners[path] = path, owner
        self._owners = {
            p: owner
            for p, owner in owners.items()
            if not (id(owner) in followed or is_ignored(p.rstrip("'")))
        }
        self._homes = list(map(vars, self._owners.values()))
        self._sizes, self._assigned = list(map(len, self._homes)), stack.assigned
        self._paths, self._known, self.buffers, shared, scopes = paths, {}, [], set[int](), list[Scope]()
        for path, owner in self._owners.items():
            names = {*_attribute_names(owner, stack.assigned, shared), *self._added.get(path, ())}
            self._known[path] = {*names, *vars(owner)}
            if names:
                scopes.append(AttributeScope(path, owner, names))
            if _is_module(owner) and (buffers := vars(owner).get("_non_persistent_buffers_set")):
                scopes.append(AttributeScope(path, owner, buffers, owner._buffers))
                self.buffers += map(owner._buffers.get, buffers)
        return scopes

    def added(self) -> list[Scope]:
        """For the attributes that the script has made since the last call, or since `find`."""
        before, self._sizes = self._sizes, list(map(len, self._homes))
        if before == self._sizes:
            return []
        each = zip(self._owners, self._homes, before, strict=True)
        grown = {path: home.keys() & self._assigned for path, home, size in each if len(home) != size}
        return self.named(f"{path}.{name}" for path, names in grown.items() for name in sorted(names))

    def named(self, dotted: Iterable[str]) -> list[Scope]:
        """For those of these paths that name an attribute which its object did not have at `find`."""
        scopes = list[Scope]()
        for path, _, name in (text.rpartition(".") for text in dotted):
            if path in self._owners and name.isidentifier() and name not in self._known[path]:
                self._known[path].add(name)
                self._added[path].add(name)
                scopes.append(AttributeScope(path, self._owners[path], [name]))
        return scopes


def _owners_among(objects: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for name, root in objects:
        if issubclass(type(root), Optimizer):
            yield from ((name, one) for one in (plain_optimizer(root), root))
        elif _is_module(root):
            for inner, module in nn.Module.named_modules(unwrapped(root)):
                yield (path := f"{name}.{inner}".rstrip(".")), module
                yield from ((f"{path}.{key}", p) for key, p in module._parameters.items() if p is not None)
            yield name, root


def _is_class(value: Any) -> bool:
    return issubclass(type(value), type)


def _is_module(value: Any) -> bool:
    return issubclass(type(value), nn.Module) and "_modules" in vars(value)


def _attribute_names(owner: Any, by_script: set[str], shared: set[int]) -> Iterator[str]:
    """Those that can hold state. `by_script` are the names that the user's code assigns."""
    cls = type(owner)
    if _is_module(owner) and _has_plain_attributes(cls):
        yield from _module_attribute_names(owner, by_script, shared)
        return
    is_definition = cls is FunctionType or (_is_class(owner) and not issubclass(owner, Enum))
    is_optimizer = issubclass(cls, Optimizer)
    counts = is_optimizer and _authors(cls) and not is_service(cls)  # Its steps, perhaps.
    built_in = _OF_EVERY_MODULE if _is_module(owner) else _OF_EVERY_OPTIMIZER if is_optimizer else ()
    for name, value in vars(owner).items():
        if name.startswith("__") or name in built_in:
            continue
        is_wanted = is_definition or name in by_script or (counts and type(value) in (int, float))
        if is_wanted and (kind_of(type(value)) in _VALUES or is_generator(value)):
            yield name


def _module_attribute_names(module: nn.Module, by_script: set[str], shared: set[int]) -> Iterator[str]:
    """An object that many modules share, as a config, is followed in the first."""
    assigned = _assigned(cls := type(module))
    yield from assigned
    for name, value in vars(module).items():
        is_private, kind = name.startswith("_") and name not in by_script, kind_of(type(value))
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
