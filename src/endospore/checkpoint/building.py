"""Builds a new Python value from a saved node, with the types of the live value that it replaces.

Formats lose things that a program depends on: DCP turns keys into text, and `torch.save` files that
`weights_only` can read have no paths or enums. The live value, the *template*, says what they were.
"""

from __future__ import annotations

import dataclasses
import io
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

from endospore.checkpoint import objects
from endospore.checkpoint.materialize import NumpyValues
from endospore.tensors import tree
from endospore.tensors.tensor_source import TensorRef
from endospore.tensors.tree import ObjectNode, Symbol

#: The formats in which objects become the nearest plain values.
_LOSSY = ("dcp", "torch")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_LIKE_A_NUMBER = re.compile(r"[-(0-9]|True$|False$|None$")


class ValueBuilder(ABC):
    """The half of `Restore` that makes new values. The subclass makes tensors and records failures."""

    values = NumpyValues()
    #: The format that the nodes come from.
    format: str

    @abstractmethod
    def new_tensor(self, saved: TensorRef | ObjectNode, template: Any, name: str) -> Any:
        """Make the tensor for a `TensorRef`, or for the node of a sparse, quantized or nested tensor."""

    @abstractmethod
    def cannot_build(self, name: str, problem: str) -> None:
        """Record that the saved value at `name` cannot be made. The live value is then kept."""

    def needs_template(self, saved: Any) -> bool:
        """Whether `build` needs a template for this node. Calling `state_dict()` can have side effects."""
        kind = type(saved)
        if (
            kind in (TensorRef, ObjectNode)
            or (kind is Symbol and saved.kind == "enum")
            or self.format in _LOSSY
        ):
            return True
        if kind in tree.MAPPINGS:
            renumbered = self.format != "memory" and any(
                type(key) is str and _LIKE_A_NUMBER.match(key) for key in saved
            )
            return renumbered or any(map(self.needs_template, saved.values()))
        return kind in tree.SEQUENCES and not tree.is_flat(saved) and any(map(self.needs_template, saved))

    def build(self, saved: Any, template: Any, name: str) -> Any:
        """The value for a saved node. `template` is the live value or None, and `name` its dotted name."""
        kind = type(saved)
        if kind in tree.SCALARS:
            return self._scalar(saved, template, name) if self.format in _LOSSY else saved
        if kind is TensorRef or tree.is_composite_tensor(saved):
            return self.new_tensor(saved, template, name)
        if kind is Symbol:
            return self._symbol(saved, template, name)
        if kind in tree.MAPPINGS:
            return self._mapping(saved, template, name)
        if kind in tree.SEQUENCES:
            return self._sequence(saved, template, name)
        if kind in (set, frozenset):
            example = next(iter(template), None) if type(template) is kind else None
            return kind(self.build(item, example, name) for item in saved)
        return saved.copy() if kind is bytearray else saved

    def _scalar(self, saved: Any, template: Any, name: str) -> Any:
        if isinstance(template, PurePath) and type(saved) is str:
            return type(template)(saved)
        if isinstance(template, io.BytesIO) and type(saved) is bytes:
            return io.BytesIO(saved)
        if isinstance(template, Enum) and saved is not None:
            is_by_name = type(template.value) not in tree.SCALARS
            return self._member(type(template), saved if is_by_name else None, saved, template, name)
        return saved

    def _symbol(self, saved: Symbol, template: Any, name: str) -> Any:
        if saved.kind == "path" and isinstance(template, PurePath):
            return type(template)(saved.name)
        if saved.kind != "enum":
            return self.values.symbol(saved)
        kind = _class_for(saved.details[0], template)
        if kind is None or not issubclass(kind, Enum):
            return self._unknown_class(saved.details[0], template, name)
        return self._member(kind, saved.name, saved.details[1], template, name)

    def _member(self, kind: type[Enum], member: object, value: object, template: Any, name: str) -> Any:
        if (found := objects.member(kind, member, value)) is None:
            self.cannot_build(name, f"{member or value!r:.80} in the checkpoint is not a {kind.__name__}")
        return template if found is None else found

    def _unknown_class(self, class_name: str, template: Any, name: str) -> Any:
        self.cannot_build(
            name, f"a {class_name!r:.200} in the checkpoint, and no such class is imported here"
        )
        return template

    def _sequence(self, saved: Any, template: Any, name: str) -> Any:
        known = template if isinstance(template, list | tuple) else ()
        if tree.is_flat(saved) and (tree.is_flat(known) or self.format not in _LOSSY):
            items = list(saved)
        else:
            items = [
                self.build(item, known[i] if i < len(known) else None, tree.join(name, i))
                for i, item in enumerate(saved)
            ]
        if type(saved) is tuple and len(getattr(template, "_fields", ())) == len(saved) > 0:
            return type(template)._make(items)
        return tree.like(saved, items)

    def _mapping(self, saved: Any, template: Any, name: str) -> Any:
        attributes = objects.attributes(template)
        if (
            type(saved) is ObjectNode
            and saved.kind == "foreign"
            and not _is_called(template, saved.class_name, attributes)
        ):
            return self._foreign(saved, template, name)
        known = template if isinstance(template, Mapping) else attributes or {}
        keys = self._keys(saved, known, name)
        items = {
            key: self.build(child, known.get(key), tree.join(name, old))
            for key, (old, child) in zip(keys, saved.items(), strict=True)
        }
        if self.format == "dcp":  # which has no way to store an empty dict
            items |= {k: v for k, v in known.items() if k not in items and holds_only_dicts(v)}
        if type(saved) is ObjectNode:
            return self._object(saved, items, template, name)
        if attributes is not None and self.format in _LOSSY:
            return self._instance(type(template), items, template, name)
        if type(saved) is dict and type(template) is Counter:
            return Counter(items)
        if type(saved) is dict and type(template) is defaultdict:
            return defaultdict(template.default_factory, items)
        return tree.like(saved, items)

    def _keys(self, saved: Any, known: Mapping[Any, Any], name: str) -> list[Any]:
        """The saved keys, with those that the format turned into text given the template's type again."""
        example = next(iter(known), None)
        if not all(type(key) is str for key in saved):
            return [key if type(key) is str else self.build(key, example, name) for key in saved]
        if self.format == "memory" or all(type(key) is str for key in known):
            return list(saved)
        by_text = {str(key): key for key in known} | {key: key for key in known if type(key) is str}
        numbered = all(type(key) is int for key in known)
        return [by_text.get(k, int(k) if numbered and _INTEGER.fullmatch(k) else k) for k in saved]

    def _object(self, saved: ObjectNode, items: dict[Any, Any], template: Any, name: str) -> Any:
        kind = _class_for(saved.class_name, template)
        if saved.kind == "namespace" and kind is None:
            return objects.namespace(tree.like(saved, items))
        if kind is None or issubclass(kind, Enum):
            return self._unknown_class(saved.class_name, template, name)
        return self._instance(kind, items, template, name)

    def _instance(self, kind: type, items: dict[Any, Any], template: Any, name: str) -> Any:
        fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
        current = (objects.attributes(template) or {}) if type(template) is kind else {}
        for field in fields:
            if field not in items and (field in current or type(template) is not kind):
                self.cannot_build(tree.join(name, field), f"a field of {kind.__name__} that was not saved")
                items |= {field: current[field]} if field in current else {}
        try:
            return objects.instance(kind, items)
        except (AttributeError, TypeError) as error:
            self.cannot_build(name, f"what was saved does not fit a {kind.__name__}: {error!s:.200}")
            return template

    def _foreign(self, saved: ObjectNode, template: Any, name: str) -> Any:
        """Build a pickled object. Only a member of the template's enum can be made without running code."""
        if isinstance(template, Enum) and type(template).__name__ in saved.class_name.split(".")[-2:]:
            arguments = saved.get("args")
            value = arguments[0] if type(arguments) is tuple and arguments else None
            return self._member(type(template), saved.class_name.rpartition(".")[2], value, template, name)
        self.cannot_build(
            name,
            f"a {saved.class_name!r:.200} in the checkpoint, which could be made only by running its code "
            "(strict=False keeps the value that is here)",
        )
        return template


def holds_only_dicts(value: Any) -> bool:
    """Whether a value is an empty dict, or dicts of empty dicts. DCP stores nothing for those."""
    return isinstance(value, Mapping) and all(map(holds_only_dicts, value.values()))


def _is_called(template: Any, class_name: str, attributes: object) -> bool:
    return attributes is not None and type(template).__name__ == class_name.rpartition(".")[2]


def _class_for(class_name: str, template: Any) -> type | None:
    """The template's class if it has that name, in whatever module. Otherwise the class of that name."""
    is_ours = isinstance(template, Enum) or objects.attributes(template) is not None
    if is_ours and type(template).__name__ == class_name.rpartition(".")[2]:
        return type(template)
    return objects.imported_class(class_name) or (
        type(template) if is_ours and "Namespace" not in class_name else None
    )
