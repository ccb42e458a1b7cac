"""Reads a whole checkpoint into new Python objects, as `endospore.load` returns them."""

from __future__ import annotations

from typing import Any

from endospore.checkpoint import objects
from endospore.tensors import tree
from endospore.tensors.dtypes import Array, DType
from endospore.tensors.memory import allocate
from endospore.tensors.tensor_source import Contents, Read, TensorRef, plan_reads, require_cover


class NumpyValues:
    """Makes the values that a load returns, with NumPy arrays for tensors. `TorchValues` makes torch's."""

    def tensor(self, array: Array, dtype: DType, kind: str) -> Any:
        """The value for an array in `dtype`'s carrier type. `kind` is that of its `TensorRef`."""
        return array if dtype.numpy is dtype.carrier else array.view(dtype.numpy)

    def symbol(self, symbol: tree.Symbol) -> Any:
        return objects.plain_value(symbol)

    def record(self, record: tree.ObjectNode) -> Any:
        """The value for an `ObjectNode` whose items have been converted already."""
        if record.kind == "foreign":
            return objects.ForeignObject(record.class_name, record)
        return objects.namespace(record) if record.kind == "namespace" else dict(record)


def materialize(contents: Contents, values: NumpyValues) -> Any:
    """Read every tensor of the source, and return the tree with them in their places."""
    source = contents.source
    tensors = source.tensors
    for name, info in tensors.items():
        if not info.is_whole:
            require_cover(source, name, info.region)  # before its size is believed
    arrays = allocate(tensors)
    reads: list[Read] = []
    for name, array in arrays.items():
        reads += plan_reads(source, name, array)
    source.read(reads)

    made: dict[str, Any] = {}

    def value(leaf: Any) -> Any:
        if type(leaf) is not TensorRef:
            return values.symbol(leaf)
        name = leaf.name
        if name not in made:
            made[name] = values.tensor(arrays[name], tensors[name].dtype, leaf.kind)
        return made[name]

    return tree.transform(contents.tree, value, values.record)
