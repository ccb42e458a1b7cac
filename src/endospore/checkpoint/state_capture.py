"""Describes a live state as a tree and a source over its memory. `pytorch/state` adds torch's objects."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal

import numpy as np

from endospore.checkpoint import objects
from endospore.checkpoint.stateful import accessors
from endospore.errors import UnsupportedValueError
from endospore.tensors import dtypes, tree
from endospore.tensors.dtypes import Array
from endospore.tensors.memory import MemorySource, own_pages
from endospore.tensors.tensor_source import MAX_DIMENSIONS, Contents, TensorInfo, TensorRef, whole_tensor


class LiveSource(MemorySource):
    """A source that reads the caller's own tensors in place, so it sees later changes to them."""

    tensors: dict[str, TensorInfo]
    arrays: dict[str, Array]

    def __init__(self) -> None:
        super().__init__({}, {})
        #: Tensors that a forward pass may change and that differ between ranks, such as module buffers.
        self.volatile: set[str] = set()

    def freeze(self) -> None:
        """Copy the `volatile` tensors now. The others must not change until they have been read."""
        for name in self.volatile & self.arrays.keys():
            self.arrays[name] = self.arrays[name].copy()

    def changed(self) -> list[str]:
        """The tensors known to have been written to since `freeze`."""
        return []

    def allocator(self) -> Callable[[int], Array]:
        """The function that allocates a staging buffer for this source, such as pinned memory for CUDA."""
        return own_pages


class Capture:
    """One walk over a live state. Plain values are copied into the tree, and tensors go in `source`."""

    def __init__(self, source: LiveSource) -> None:
        self.source = source
        self._tied: dict[Hashable, TensorRef] = {}
        self._depth = 0

    def run(self, state: Any) -> Contents:
        return Contents(self.visit(state, "", volatile=False), self.source)

    def visit(self, value: Any, name: str, *, volatile: bool) -> Any:
        """The tree node for a value. With `volatile`, its tensors are added to `source.volatile`."""
        if type(value) in tree.SCALARS:
            return value
        if isinstance(value, np.ndarray):
            return self._array(value, name, volatile)
        self._depth += 1
        if self._depth > tree.MAX_DEPTH:
            raise unsupported(name, f"is nested more than {tree.MAX_DEPTH} deep. Does it contain itself?")
        node = self.branch(value, name, volatile)
        self._depth -= 1
        return node

    def branch(self, value: Any, name: str, volatile: bool) -> Any:
        """The node for a container or an object. Raises `UnsupportedValueError` if it cannot be stored."""
        kind = type(value)
        if kind not in tree.MAPPINGS and kind not in tree.SEQUENCES and (access := accessors(value)):
            return self.visit(access.get(), name, volatile=True)
        if isinstance(value, objects.ForeignObject):
            return tree.ObjectNode("foreign", self.branch(dict(value), name, volatile), value.class_name)
        if isinstance(value, Mapping):
            prefix, visit = f"{name}." if name else "", self.visit
            items = {
                (stored := key if type(key) is str else _key(key, name)): visit(
                    item, f"{prefix}{stored}", volatile=volatile
                )
                for key, item in value.items()
            }
            return tree.like(value, items) if kind in tree.MAPPINGS else items
        if isinstance(value, list | tuple | deque):
            values = list(value)
            if not tree.is_flat(values):
                values = [self.visit(v, tree.join(name, i), volatile=volatile) for i, v in enumerate(values)]
            if kind in tree.SEQUENCES:
                return tree.like(value, values)
            return tuple(values) if isinstance(value, tuple) else values
        if kind in (set, frozenset):
            return kind(_key(item, name) for item in value)
        if kind is bytearray:
            return value.copy()
        if isinstance(value, np.generic) and dtypes.from_numpy(value.dtype):
            return value
        if symbol := objects.symbol_of(value):
            return symbol
        if isinstance(value, str):  # such as `torch.__version__`
            return str.__str__(value)
        if (attributes := objects.attributes(value)) is not None:
            return objects.record_of(value, self.branch(attributes, name, volatile))
        raise unsupported(
            name,
            f"is a {kind.__module__}.{kind.__qualname__}, which cannot be stored. Use tensors, arrays and "
            "plain Python values or dataclasses, or give it `state_dict` and `load_state_dict` methods.",
        )

    def _array(self, array: Array, name: str, volatile: bool) -> TensorRef:
        # A `compat.Parameter` names the type whose bytes it holds, if NumPy lacks that.
        dtype = dtypes.DTYPES.get(getattr(array, "packed", "")) or dtypes.from_numpy(array.dtype)
        if dtype is None or type(array).__name__ == "MaskedArray":
            raise unsupported(name, f"is a {type(array).__name__} of {array.dtype}, which cannot be stored.")
        stored = np.asarray(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("=")))
        ref, is_new = self.register(name, whole_tensor(dtype, array.shape), array_identity(array), "array")
        if is_new:
            self.source.arrays[ref.name] = stored.view(dtype.carrier)
        if volatile:
            self.source.volatile.add(ref.name)
        return ref

    def register(
        self, name: str, info: TensorInfo, identity: Hashable, kind: Literal["tensor", "array", "dtensor"]
    ) -> tuple[TensorRef, bool]:
        """Add a tensor to the source's list, and return its reference and whether it is new.

        Tensors with the same `identity`, unless that is None, are tied: they share one reference.
        """
        if len(info.shape) > MAX_DIMENSIONS:
            raise unsupported(name, f"has more than {MAX_DIMENSIONS} dimensions.")
        if identity is not None and (ref := self._tied.get(identity)):
            return ref, False
        ref = self._tied[identity] = TensorRef(tree.unique(name, self.source.tensors), kind)
        self.source.tensors[ref.name] = info
        return ref, True


def array_identity(array: Array) -> Hashable:
    """A key that is equal for arrays that are the same view of the same memory. None for an empty array."""
    return (array.ctypes.data, array.shape, array.strides, array.dtype) if array.size else None


def _key(key: Any, name: str) -> Any:
    if type(key) in tree.SCALARS or (isinstance(key, np.generic) and dtypes.from_numpy(key.dtype)):
        return key
    if (symbol := objects.symbol_of(key)) and symbol.kind != "bytesio":
        return symbol
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, tuple | frozenset):
        return (tuple if isinstance(key, tuple) else frozenset)(_key(part, name) for part in key)
    raise unsupported(name, f"has a key or member of type {type(key).__name__}, which cannot be stored.")


def unsupported(name: str, problem: str) -> UnsupportedValueError:
    return UnsupportedValueError(f"{f'{name!r:.200}' if name else 'the state'} {problem}", name=name)


def capture(state: Any) -> Contents:
    """The tree of a state that holds no torch objects, and a `LiveSource` over its arrays."""
    return Capture(LiveSource()).run(state)
