"""Converts paths, enums, `BytesIO`, namespaces and dataclasses to nodes of a state tree, and back."""

from __future__ import annotations

import argparse
import dataclasses
import io
import sys
from collections.abc import Mapping
from enum import Enum
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

from endospore.tensors import tree
from endospore.tensors.tree import ObjectNode, Symbol

_NAMESPACES = (argparse.Namespace, SimpleNamespace)


class ForeignObject(dict[Any, Any]):
    """What `load` gives for a pickled object: its attributes and items as data. None of its code has run.

    Attributes:
        class_name: The dotted name of its class, as the file gives it.
    """

    class_name: str

    def __init__(self, class_name: str = "", items: Mapping[Any, Any] | None = None) -> None:
        super().__init__(items or {})
        self.class_name = class_name

    def __repr__(self) -> str:
        return f"ForeignObject({self.class_name!r}, {super().__repr__()})"


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def symbol_of(value: Any) -> Symbol | None:
    """The leaf for a path, an enum's member or a `BytesIO`. None for any other value."""
    if isinstance(value, PurePath):
        return Symbol("path", str(value))
    if isinstance(value, Enum):
        plain = value.value if type(value.value) in tree.SCALARS else value.name
        return Symbol("enum", value.name or "", (class_name(type(value)), plain))
    if isinstance(value, io.BytesIO) and not value.closed:
        return Symbol("bytesio", "BytesIO", (value.getvalue(), value.tell()))
    return None


def attributes(value: Any) -> dict[str, Any] | None:
    """A new dict of all that a namespace or a dataclass holds. None for any other value."""
    if isinstance(value, _NAMESPACES):
        return dict(vars(value))
    if not hasattr(type(value), "__dataclass_fields__") or isinstance(value, Mapping):
        return None
    fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
    return fields | getattr(value, "__dict__", {})


def record_of(value: Any, items: dict[str, Any]) -> ObjectNode:
    """The node for a namespace or a dataclass, given the nodes of its attributes."""
    return ObjectNode(
        "namespace" if isinstance(value, _NAMESPACES) else "dataclass", items, class_name(type(value))
    )


def is_frozen(value: Any) -> bool:
    return bool(getattr(getattr(value, "__dataclass_params__", None), "frozen", False))


def instance(kind: type, items: Mapping[str, Any]) -> Any:
    """A namespace or a dataclass with these attributes. Its `__init__` and `__post_init__` do not run."""
    made = SimpleNamespace.__new__(kind) if issubclass(kind, SimpleNamespace) else object.__new__(kind)
    assign(made, items)
    return made


def assign(value: Any, items: Mapping[str, Any]) -> None:
    for key, item in items.items():
        object.__setattr__(value, key, item)


def plain_value(symbol: Symbol) -> Any:
    """What `load` gives for a symbol: a path, a `BytesIO`, an enum's value, or a torch constant's name."""
    if symbol.kind == "path":
        return Path(symbol.name)
    if symbol.kind == "bytesio":
        buffer = io.BytesIO(symbol.details[0])
        buffer.seek(symbol.details[1])
        return buffer
    return symbol.details[1] if symbol.kind == "enum" else symbol.name


def namespace(record: ObjectNode) -> Any:
    made = SimpleNamespace() if record.class_name == "types.SimpleNamespace" else argparse.Namespace()
    vars(made).update(record)
    return made


def member(kind: type[Enum], name: object, value: object) -> Enum | None:
    """An enum's member by name, or else by value, which also finds combined flags. None if it has none."""
    if isinstance(name, str) and name in kind.__members__:
        return kind[name]
    try:
        return kind(value)
    except (ValueError, TypeError):
        return None


def imported_class(name: str) -> type | None:
    """The enum or dataclass of a dotted name, if this process has it. Nothing is imported or called."""
    module = next((prefix for prefix in tree.prefixes(name) if prefix in sys.modules), "")
    found: Any = sys.modules.get(module)
    for part in name.removeprefix(f"{module}.").split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type):
        return None
    is_data = dataclasses.is_dataclass(found) and found.__new__ is object.__new__
    return found if issubclass(found, Enum) or (is_data and not hasattr(found, "__del__")) else None
