"""The state tree: plain Python containers and values, with a `TensorRef` where each tensor was.

Every node has a name, made of the keys on the way to it, joined by dots. The root's name is empty.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import msgspec

from endospore.tensors.assembly import renamed
from endospore.tensors.tensor_source import Contents, TensorRef

Path: TypeAlias = tuple[Any, ...]

MAX_DEPTH = 64
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
SEQUENCES = frozenset({list, tuple, deque})
#: The kinds of `ObjectNode` that stand for one tensor.
COMPOSITE_TENSORS = ("sparse", "quantized", "nested", "meta")
OBJECT_KINDS = (*COMPOSITE_TENSORS, "namespace", "dataclass", "foreign")


class Symbol(msgspec.Struct, frozen=True, gc=False):
    """A leaf that names a value, such as a torch dtype or an enum's member, so that reading needs no import.

    A `constant` is one of torch's layouts, quantization schemes or tensor types.
    """

    kind: Literal["dtype", "device", "constant", "path", "enum", "bytesio"]
    name: str
    #: For an `enum`, the name of its class and its value. For a `bytesio`, its bytes and its position.
    details: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return repr(self.name)


class ObjectNode(dict[Any, Any]):
    """An object as a dict of its parts. `kind` is one of `OBJECT_KINDS`; `foreign` is from a pickle."""

    __slots__ = ("class_name", "kind")

    def __init__(self, kind: str, items: Mapping[Any, Any], class_name: str = "") -> None:
        super().__init__(items)
        self.kind, self.class_name = kind, class_name


MAPPINGS = frozenset({dict, OrderedDict, Counter, ObjectNode})


def is_composite_tensor(node: Any) -> bool:
    return type(node) is ObjectNode and node.kind in COMPOSITE_TENSORS


def join(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def prefixes(name: str) -> Iterator[str]:
    """The name and those of its ancestors, longest first, down to the root's."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def is_flat(values: Iterable[Any]) -> bool:
    """Whether all the values are scalars."""
    return SCALARS.issuperset(map(type, values))


def children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and values of a branch, or None for a leaf. Empty dicts and lists of scalars are leaves."""
    if type(node) in MAPPINGS:
        return node.items() if node else None
    if type(node) in SEQUENCES and not is_flat(node):
        return enumerate(node)
    return None


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    branch = children(node)
    if branch is None:
        yield path, node
        return
    for key, child in branch:
        yield from leaves(child, (*path, key))


def nodes(node: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Every branch and leaf with its name, parents first."""
    yield name, node
    for key, child in children(node) or ():
        yield from nodes(child, join(name, key))


def tensor_refs(tree: Any) -> dict[str, TensorRef]:
    """The tensors of a tree by name. Two paths can spell one name; the later then gets a `#` and a number."""
    found: dict[str, TensorRef] = {}
    for name, node in nodes(tree):
        if type(node) is TensorRef:
            found[unique(name, found)] = node
    return found


def unique(name: str, taken: Mapping[str, object]) -> str:
    """`name`, with `#2`, `#3`... added if it is in `taken`, and made storable in every format."""
    if not name.isascii():
        name = name.encode(errors="backslashreplace").decode()
    candidate, count = name or "value", 1
    while candidate in taken or candidate == "__metadata__":
        count += 1
        candidate = f"{name}#{count}"
    return candidate


def like(node: Any, items: Any) -> Any:
    """A container of the same type as `node`, from a dict or a list of items."""
    if type(node) is ObjectNode:
        return ObjectNode(node.kind, items, node.class_name)
    if type(node) is type(items):
        return items
    return deque(items, node.maxlen) if type(node) is deque else type(node)(items)


def transform(
    node: Any, change: Callable[[Any], Any], finish: Callable[[ObjectNode], Any] | None = None
) -> Any:
    """Copy a tree, applying `change` to each `TensorRef` and `Symbol` and `finish` to each `ObjectNode`."""
    kind = type(node)
    if kind is TensorRef or kind is Symbol:
        return change(node)
    if kind in MAPPINGS:
        items = {
            key if type(key) is str else transform(key, change): transform(child, change, finish)
            for key, child in node.items()
        }
        return finish(like(node, items)) if finish and kind is ObjectNode else like(node, items)
    if kind in SEQUENCES or kind is set or kind is frozenset:
        return like(
            node, list(node) if is_flat(node) else [transform(child, change, finish) for child in node]
        )
    return node.copy() if kind is bytearray else node


def units(node: Any, is_unit: Callable[[Any], bool], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield (path, node) as `leaves` does, but without entering a branch for which `is_unit` is true."""
    branch = None if is_unit(node) else children(node)
    if branch is None:
        yield path, node
    for key, child in branch or ():
        yield from units(child, is_unit, (*path, key))


def foreign_objects(root: Any) -> dict[str, str]:
    """The class name of each outermost pickled object that was loaded as data, by its dotted name."""

    def is_foreign(node: Any) -> bool:
        return type(node) is ObjectNode and node.kind == "foreign"

    return {name_of(path): node.class_name for path, node in units(root, is_foreign) if is_foreign(node)}


def canonical(contents: Contents) -> Contents:
    """Drop the tensors that the tree does not use, and name each of the rest after its first place."""
    new_names: dict[str, str] = {}
    for name, ref in tensor_refs(contents.tree).items():
        new_names.setdefault(ref.name, name)

    def relabel(leaf: Any) -> Any:
        return TensorRef(new_names[leaf.name], leaf.kind) if type(leaf) is TensorRef else leaf

    source = renamed(contents.source, {new: old for old, new in new_names.items()})
    return replace(contents, tree=transform(contents.tree, relabel), source=source)


def is_optimizer(node: Any) -> bool:
    """Whether a node has the shape of an optimizer's state dict."""
    return (
        type(node) in MAPPINGS
        and type(node.get("state")) in MAPPINGS
        and type(groups := node.get("param_groups")) is list
        and all(type(group) in MAPPINGS and type(group.get("params")) is list for group in groups)
        and all(type(key) in (int, str) for group in groups for key in group["params"])
    )


def with_numbered_state(optimizer: Any) -> Any:
    """An optimizer's state dict with the keys of `state`, which DCP turns into text, as numbers again."""
    numbers = {str(k): k for group in optimizer["param_groups"] for k in group["params"] if type(k) is int}
    if numbers.keys().isdisjoint(state := optimizer["state"]):
        return optimizer
    renumbered = {
        key if numbers.get(key, key) in state else numbers[key]: item for key, item in state.items()
    }
    return like(optimizer, {**optimizer, "state": like(state, renumbered)})


def parameter_key(name: str) -> str:
    """What an optimizer's state calls a parameter: its name in the tree, less the customary `model.`."""
    return name.removeprefix("model.")
