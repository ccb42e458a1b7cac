"""A state tree as one flat dict, for the formats that know only names and tensors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from endospore.errors import UnsupportedValueError
from endospore.formats.mindspore.types import MAP_PARTS
from endospore.tensors import tree
from endospore.tensors.assembly import Assembly, Part, Parts, SameShards
from endospore.tensors.dtypes import Array, from_numpy
from endospore.tensors.memory import MemorySource
from endospore.tensors.tensor_source import Contents, TensorInfo, TensorRef, whole_tensor


def as_scalar(value: Any) -> Array | None:
    """A number as an array with no dimensions, if one holds it exactly."""
    if type(value) in (bool, int, float) or isinstance(value, np.generic):
        array = np.asarray(value)
        return array if from_numpy(array.dtype) else None
    return None


class Flat:
    """Flattens a state. `contents` has each tensor under its dotted name, and each number as a scalar tensor.

    With `records`, strings and MindSpore's map parameters are kept too, as a `.ckpt` can hold them. Tied
    tensors are repeated under each of their names, unless `keep_ties` is set.
    """

    def __init__(self, contents: Contents, *, records: bool = False, keep_ties: bool = False) -> None:
        self._records, self._keep_ties, self._source = records, keep_ties, contents.source
        self._entries: dict[str, Any] = {}
        self._tensors: dict[str, TensorInfo] = {}
        self._parts: dict[str, Parts] = {}
        self._first_names: dict[str, str] = {}
        #: The names of the values that have no flat form, such as None and lists of numbers.
        self.left_out: list[str] = []
        #: The original tree, referring to the tensors by their flat names.
        self.tree = self._visit(contents.tree, "")
        source = Assembly(self._tensors, self._parts, origin=contents.source.origin)
        self.contents = replace(contents, tree=self._entries, source=source)

    def complete(self, format: str) -> Contents:
        """Return `contents`, or raise `UnsupportedValueError`, naming `format`, if anything was left out."""
        if not self.left_out:
            return self.contents
        names = ", ".join(repr(name or "the state") for name in self.left_out[:8])
        raise UnsupportedValueError(
            f"the {format} format has no place for {names}{' and others' * (len(self.left_out) > 8)}. "
            "Select the weights alone, or write .safetensors, which keeps everything.",
            name=self.left_out[0],
        )

    def _visit(self, node: Any, name: str) -> Any:
        if type(node) is TensorRef:
            key = self._name(name)
            self._entries[key] = self._add(key, node)
            return TensorRef(self._entries[key].name, node.kind)
        if self._records and self._is_map(node, name):
            self._entries[name] = {part: self._add(f"{name}.{part}", node[part]) for part in MAP_PARTS}
            return tree.like(node, {part: TensorRef(f"{name}.{part}", node[part].kind) for part in node})
        if branch := tree.children(node):
            items = {key: self._visit(child, tree.join(name, key)) for key, child in branch}
            return tree.like(node, items if type(node) in tree.MAPPINGS else list(items.values()))
        if self._records and type(node) is str:
            self._entries[self._name(name)] = node
        elif (array := as_scalar(node)) is not None and (dtype := from_numpy(array.dtype)):
            key, info = self._name(name), whole_tensor(dtype, ())
            self._entries[key], self._tensors[key] = TensorRef(key), info
            self._parts[key] = [Part(MemorySource({key: info}, {key: array.view(dtype.carrier)}), key)]
        elif type(node) not in tree.MAPPINGS:
            self.left_out.append(name)
        return node

    def _name(self, name: str) -> str:
        return tree.unique(tree.unique(name, self._tensors), self._entries)

    def _is_map(self, node: Any, name: str) -> bool:
        if type(node) not in tree.MAPPINGS or node.keys() != set(MAP_PARTS):
            return False
        names = [name, *(f"{name}.{part}" for part in MAP_PARTS)]
        return all(self._name(name) == name for name in names) and all(
            type(ref) is TensorRef and self._source.tensors[ref.name].shape for ref in node.values()
        )

    def _add(self, name: str, ref: TensorRef) -> TensorRef:
        name = self._first_names.setdefault(ref.name, name) if self._keep_ties else name
        self._tensors[name] = self._source.tensors[ref.name]
        self._parts[name] = SameShards(self._source, ref.name)
        return TensorRef(name)
