"""State trees to and from JSON, with nothing pickled. `docs/format.md` lists the tags."""

from __future__ import annotations

import hashlib
import math
import struct
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Container, Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np

from endospore.errors import CorruptCheckpointError, UnsupportedValueError
from endospore.tensors.dtypes import DTYPES
from endospore.tensors.region import Region, Shape
from endospore.tensors.tensor_source import TensorInfo, TensorRef, is_valid_shape, whole_tensor
from endospore.tensors.tree import (
    MAPPINGS,
    MAX_DEPTH,
    OBJECT_KINDS,
    SCALARS,
    SEQUENCES,
    ObjectNode,
    Symbol,
    like,
)

T = TypeVar("T")

_INT_LIMIT = 1 << 63
_PIECE_NODES = 64
_BRANCHES = MAPPINGS | SEQUENCES
_MAPPING_TAGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered", Counter: "counter"}


def encode_tree(tree: Any) -> bytes:
    return msgspec.json.encode(_encode(tree))


def decode_tree(data: Any, tensors: Mapping[str, TensorInfo], *, path: object = None) -> Any:
    """The tree that `encode_tree` wrote. It may refer only to `tensors`."""
    return _TreeDecoder(tensors).read(data, path)


def parse(data: Any, kind: type[T], *, what: str, path: object = None) -> T:
    """Decode untrusted JSON as `kind`, or raise `CorruptCheckpointError` saying that `what` is malformed."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        raise CorruptCheckpointError(f"the {what} is malformed: {str(error)!r:.200}", path=path) from error


class TensorRecord(msgspec.Struct, gc=False, omit_defaults=True):
    """A `TensorInfo` in JSON. No `shards` means one shard that is the whole tensor."""

    dtype: str
    shape: Shape
    shards: tuple[Region, ...] | None = None

    @classmethod
    def of(cls, info: TensorInfo) -> TensorRecord:
        return cls(info.dtype.name, info.shape, None if info.shards == (info.region,) else info.shards)

    def info(self, name: str, *, path: object = None) -> TensorInfo:
        fits = is_valid_shape(self.shape) and all(shard.fits(self.shape) for shard in self.shards or ())
        if self.dtype not in DTYPES or not fits:
            raise CorruptCheckpointError(f"{name!r} has an impossible type, shape or shard", path=path)
        if self.shards is None:
            return whole_tensor(DTYPES[self.dtype], self.shape)
        return TensorInfo(DTYPES[self.dtype], self.shape, self.shards)


class _Description(msgspec.Struct):
    tree: msgspec.Raw
    tensors: dict[str, TensorRecord]


def describe(tree: Any, tensors: Mapping[str, TensorInfo]) -> bytes:
    """Encode a state's tree, and its tensors' types, shapes and shards, without their elements."""
    records = {name: TensorRecord.of(info) for name, info in tensors.items()}
    return msgspec.json.encode(_Description(msgspec.Raw(encode_tree(tree)), records))


def read_description(data: bytes | memoryview) -> tuple[Any, dict[str, TensorInfo]]:
    """The tree and the tensors that `describe` was given."""
    description = parse(data, _Description, what="description of the state")
    tensors = {name: record.info(name) for name, record in description.tensors.items()}
    return decode_tree(description.tree, tensors), tensors


class _PieceRef(msgspec.Struct, gc=False):
    """Stands in a piece for a branch that is another piece. Ranks exchange these, and no file has one."""

    digest: str


def add_piece(node: Any, pieces: dict[str, bytes]) -> str:
    """Encode a tree into `pieces`, under its digest, which is returned."""
    data = encode_tree(node)
    pieces[digest := hashlib.sha256(data).hexdigest()[:32]] = data
    return digest


def cut_tree(tree: Any, pieces: dict[str, bytes]) -> str:
    """Encode a tree into `pieces`, with each large branch as its own piece. Returns the root's digest.

    The trees of different ranks then have most pieces in common, and each of those need be sent only once.
    """

    def cut(node: Any, *, is_root: bool = False) -> tuple[Any, int]:
        """A branch with links in place of its pieces, and the number of nodes that it then has."""
        is_mapping, size = type(node) in MAPPINGS, len(node)
        all_apart = is_root and size < _PIECE_NODES
        children = list(node.values() if is_mapping else node)
        if _BRANCHES.isdisjoint(map(type, children)):
            return node, size
        for index, child in enumerate(children):
            if type(child) in _BRANCHES:
                child, its = cut(child)
                apart = all_apart or its >= _PIECE_NODES
                children[index] = _PieceRef(add_piece(child, pieces)) if apart else child
                size += 0 if apart else its
        return like(node, dict(zip(node, children, strict=True)) if is_mapping else children), size

    return add_piece(cut(tree, is_root=True)[0] if type(tree) in _BRANCHES else tree, pieces)


def piece_reader(pieces: Mapping[str, bytes], found: dict[str, Any]) -> Callable[[str], Any]:
    """A function that decodes the piece with a given digest, and the pieces that it refers to.

    Results are cached in `found`, so a branch that several trees share is the same object in all of them.
    """

    def read(digest: str) -> Any:
        if digest not in found:
            found[digest] = decoder.read(pieces[digest], None)
        return found[digest]

    decoder = _TreeDecoder(None, read)
    return read


def _text(data: bytes | bytearray) -> str:
    return b64encode(data).decode()


def _is_text(value: object) -> bool:
    """Whether JSON can hold it as a string, which rules out lone surrogates."""
    return type(value) is str and (value.isascii() or value == value.encode(errors="replace").decode())


def _encode_items(items: Any) -> Any:
    if items and set(map(type, items)) == {int} and min(items) >= -_INT_LIMIT and max(items) < _INT_LIMIT:
        return list(items)
    if set(map(type, items)) == {str} and "".join(items).isascii():
        return list(items)
    return [_encode(item) for item in items]


def _encode(node: Any) -> Any:
    kind = type(node)
    if kind is TensorRef:
        return {node.kind: node.name}
    if node is None or kind is bool:
        return node
    if kind is int:
        return node if -_INT_LIMIT <= node < _INT_LIMIT else {"int": hex(node)}
    if kind is float:
        return node if math.isfinite(node) else {"float": struct.pack(">d", node).hex()}
    if kind is str:
        return node if _is_text(node) else {"str": _text(node.encode(errors="surrogatepass"))}
    if kind is list:
        return _encode_items(node)
    if kind in _MAPPING_TAGS:
        if all(map(_is_text, node)):
            return {_MAPPING_TAGS[kind]: {key: _encode(value) for key, value in node.items()}}
        return {_MAPPING_TAGS[kind]: [[_encode(key), _encode(value)] for key, value in node.items()]}
    if kind in (tuple, set, frozenset):
        return {kind.__name__: _encode_items(node)}
    if kind in (bytes, bytearray):
        return {kind.__name__: _text(node)}
    if kind is deque:
        return {"deque": [_encode_items(node), node.maxlen]}
    if kind is complex:
        return {"complex": [_encode(node.real), _encode(node.imag)]}
    if kind is Symbol:
        return {
            node.kind: [_encode(node.name), *map(_encode, node.details)]
            if node.details
            else _encode(node.name)
        }
    if kind is ObjectNode:
        return {node.kind: [_encode(node.class_name), _encode(dict(node))]}
    if kind is _PieceRef:
        return {"link": node.digest}
    if isinstance(node, np.generic) and node.dtype.name in DTYPES:
        return {"scalar": [node.dtype.name, _text(np.asarray(node).tobytes())]}
    raise UnsupportedValueError(f"a value of type {kind.__name__} cannot be stored")


_LEAVES: dict[str, Callable[[Any], Any]] = {
    "int": lambda body: int(body, 16),
    "float": lambda body: struct.unpack(">d", bytes.fromhex(body))[0],
    "str": lambda body: b64decode(body).decode(errors="surrogatepass"),
    "bytes": b64decode,
    "bytearray": lambda body: bytearray(b64decode(body)),
    "scalar": lambda body: np.frombuffer(b64decode(body[1]), DTYPES[body[0]].numpy)[0],
}
_COLLECTIONS: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": lambda parts: deque(*parts),
    "complex": lambda parts: complex(*parts),
}
#: For each kind of symbol, the types that each of its details may have.
_DETAILS: dict[str, tuple[Collection[type], ...]] = {
    **dict.fromkeys(("dtype", "device", "constant", "path"), ()),
    "enum": ({str}, SCALARS),
    "bytesio": ({bytes}, {int}),
}
_MAPPINGS = {tag: kind for kind, tag in _MAPPING_TAGS.items()}


class _TreeDecoder:
    def __init__(self, tensors: Container[str] | None, follow: Callable[[str], Any] | None = None) -> None:
        """With no `tensors`, any name will do. Links are allowed if there is a function to `follow` them."""
        self._tensors, self._follow = tensors, follow

    def read(self, data: Any, path: object) -> Any:
        try:
            return self.decode(msgspec.json.decode(data), 0)
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError, struct.error) as error:
            raise CorruptCheckpointError(f"the state tree is malformed: {error!r:.200}", path=path) from error

    def decode(self, node: Any, depth: int) -> Any:
        kind = type(node)
        if kind is not dict and kind is not list:
            return node
        if depth > 2 * MAX_DEPTH + 2:  # a deque or a record takes two levels of JSON
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        if kind is list:
            if {dict, list}.isdisjoint(map(type, node)):
                return node
            return [self.decode(item, depth + 1) for item in node]
        ((tag, body),) = node.items()
        if tag in ("tensor", "array", "dtensor"):
            if self._tensors is not None and body not in self._tensors:
                raise ValueError(f"it refers to {body!r}, which is not stored")
            return TensorRef(body, tag)
        if tag in _MAPPINGS:
            pairs = body.items() if type(body) is dict else body
            items = {self.decode(key, depth + 1): self.decode(value, depth + 1) for key, value in pairs}
            return items if tag == "dict" else _MAPPINGS[tag](items)
        if tag == "link" and self._follow:
            return self._follow(body)
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self.decode(list(body), depth))
        if tag in _DETAILS:
            name, *details = self.decode(body if type(body) is list else [body], depth)
            fits = all(type(item) in kinds for item, kinds in zip(details, _DETAILS[tag], strict=True))
            if type(name) is not str or not fits or (tag == "bytesio" and details[1] < 0):
                raise ValueError(f"a {tag} is made of the wrong parts")
            return Symbol(tag, name, tuple(details))
        if tag in OBJECT_KINDS:
            class_name, items = (self.decode(part, depth + 1) for part in body)
            if type(class_name) is not str or type(items) is not dict:
                raise ValueError(f"a {tag} is made of the wrong parts")
            return ObjectNode(tag, items, class_name)
        return _LEAVES[tag](body)
