"""Writing the zip archives that `torch.load(weights_only=True)` reads, a few megabytes at a time."""

from __future__ import annotations

import math
import struct
import warnings
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from endospore.errors import CorruptCheckpointError
from endospore.formats.options import Options
from endospore.formats.torch.allowed import CONSTANT
from endospore.formats.torch.pickles import DICT, Global, Persistent, PickleCall, write_pickle
from endospore.formats.torch.views import QUANTIZED, STORAGES, UNTYPED_STORAGE
from endospore.storage.location import FileWriter, Location
from endospore.tensors import tree
from endospore.tensors.dtypes import DTYPES, DType
from endospore.tensors.stream import stream
from endospore.tensors.tensor_source import Contents, TensorRef, TensorSource

_ALIGNMENT = 64
_LOCAL_HEADER_BYTES, _ZIP64_EXTRA_BYTES = 30, 20
_STORAGE_OF = {dtype: name for name, dtype in STORAGES.items()}
_NOT_IN_TORCH = ("qint4x2", "hifloat8")


def stored_dtype(dtype: DType) -> DType:
    return DTYPES[dtype.carrier.name] if dtype.name in _NOT_IN_TORCH else dtype


class _ZipOutput:
    """What `zipfile` needs of a file that cannot seek."""

    def __init__(self, writer: FileWriter) -> None:
        self.nbytes = 0
        self._writer = writer

    def write(self, data: Any) -> int:
        self._writer.write([memoryview(data)])
        self.nbytes += len(data)
        return len(data)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


def write_file(contents: Contents, location: Location, options: Options) -> None:
    with location.create() as writer:
        writer.expect(sum(info.nbytes for info in contents.source.tensors.values()))
        write_archive(writer, contents.tree, contents.source)


def write_archive(writer: FileWriter, root: Any, source: TensorSource, *, keep_type: bool = False) -> int:
    """Append an archive of a tree and the tensors that it refers to. Returns its length.

    With `keep_type`, a `BytesIO` or a namespace at the root stays one, which DCP loads.
    """
    keys: dict[str, str] = {}
    described = _described(root, source, keys)
    if keep_type and type(root) is tree.Symbol and root.kind == "bytesio":
        described = PickleCall(Global("_io.BytesIO"), state=(described, root.details[1], None), bare=True)
    elif keep_type and type(root) is tree.ObjectNode and root.kind == "namespace":
        described = PickleCall(Global("argparse.Namespace"), state=described, bare=True)
    document = write_pickle(described)
    output = _ZipOutput(writer)
    with zipfile.ZipFile(output, "w") as archive:

        def add(name: str, nbytes: int, pieces: Iterable[bytes | memoryview]) -> None:
            entry, large = zipfile.ZipInfo(f"archive/{name}"), nbytes >= 1 << 30
            # Padding in the header aligns the content, for `torch.load(mmap=True)`.
            header = _LOCAL_HEADER_BYTES + len(entry.filename) + 4 + _ZIP64_EXTRA_BYTES * large
            padding = -(output.nbytes + header) % _ALIGNMENT
            entry.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=large) as file:
                for piece in pieces:
                    file.write(piece)

        add("data.pkl", len(document), [document])
        add("byteorder", 0, [b"little"])
        for name, key in keys.items():
            add(f"data/{key}", source.tensors[name].nbytes, stream(source, name))
        add("version", 0, [b"3\n"])
    return output.nbytes


def _described(node: Any, source: TensorSource, keys: dict[str, str]) -> Any:
    """A tree as the calls that rebuild it. What `weights_only` refuses becomes the nearest it allows."""

    def inner(value: Any) -> Any:
        return _described(value, source, keys)

    if tree.is_composite_tensor(node):
        try:
            return _composite(node, source, inner)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise CorruptCheckpointError(f"a {node.kind} tensor is malformed", path=source.origin) from error
    if type(node) in tree.MAPPINGS:
        plain = PickleCall(DICT, pairs=[(inner(key), inner(value)) for key, value in node.items()])
        if type(node) is Counter:
            return PickleCall(Global("collections.Counter"), (plain,))
        return (
            PickleCall(Global("collections.OrderedDict"), pairs=plain.pairs)
            if type(node) is OrderedDict
            else plain
        )
    if type(node) in tree.SEQUENCES:
        return (tuple if type(node) is tuple else list)(map(inner, node))
    match node:
        case TensorRef():
            return _tensor(node.name, source, keys.setdefault(node.name, str(len(keys))))
        case tree.Symbol(kind="dtype"):
            return (
                Global(f"torch.{node.name}") if node.name in DTYPES or node.name in QUANTIZED else node.name
            )
        case tree.Symbol(kind="device"):
            return PickleCall(Global("torch.device"), (node.name,))
        case tree.Symbol(kind="constant"):
            return (
                Global(f"torch.{node.name}")
                if CONSTANT.fullmatch(f"torch.{node.name}")
                else _layout(node.name)
            )
        case tree.Symbol(kind="bytesio"):
            return inner(node.details[0])
        case tree.Symbol():
            return inner(node.details[1]) if node.kind == "enum" else node.name
        case np.generic():
            return inner(node.item())
        case set() | frozenset():
            return PickleCall(Global("builtins.set"), (list(map(inner, node)),))
        case bytes():
            return PickleCall(Global("_codecs.encode"), (node.decode("latin1"), "latin1"))
        case bytearray():
            return PickleCall(Global("builtins.bytearray"), (inner(bytes(node)),))
        case complex():
            return PickleCall(Global("builtins.complex"), (node.real, node.imag))
    return node


def _layout(name: str) -> PickleCall:
    return PickleCall(Global("torch.serialization._get_layout"), (f"torch.{name}",))


def _strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(1, length) for length in shape[dim + 1 :]) for dim in range(len(shape)))


def _composite(node: tree.ObjectNode, source: TensorSource, inner: Callable[[Any], Any]) -> PickleCall:
    def rebuild(what: str, *arguments: Any) -> PickleCall:
        return PickleCall(Global(f"torch._utils._rebuild_{what}"), arguments)

    parts = {key: inner(value) for key, value in node.items()}
    if node.kind == "nested":
        return rebuild("nested_tensor", *(parts[key] for key in ("values", "sizes", "strides", "offsets")))
    size = tuple(node["size"])
    if node.kind == "meta":
        return rebuild("meta_tensor_no_storage", parts["dtype"], size, _strides(size), False)
    if node.kind == "sparse":
        data: tuple[Any, ...] = (parts["indices"], parts["values"], PickleCall(Global("torch.Size"), (size,)))
        is_coo = node["layout"] == "sparse_coo"
        data = (*data, parts["coalesced"]) if is_coo else (parts["compressed_indices"], *data)
        return rebuild("sparse_tensor", _layout(node["layout"]), data)
    tag, _, *place = parts["values"].args[0].id
    storage = Persistent((tag, Global(QUANTIZED[node["dtype"]][0]), *place))
    scheme, numbers = "per_tensor_affine", [parts["scale"], parts["zero_point"]]
    if "axis" in node:
        has_floats = source.tensors[node["zero_point"].name].dtype.kind == "float"
        scheme, numbers = "per_channel_affine" + "_float_qparams" * has_floats, [*numbers, parts["axis"]]
    hooks = PickleCall(Global("collections.OrderedDict"))
    return rebuild(
        "qtensor", storage, 0, size, _strides(size), (Global(f"torch.{scheme}"), *numbers), False, hooks
    )


def _tensor(name: str, source: TensorSource, key: str) -> PickleCall:
    info = source.tensors[name]
    dtype, shape = stored_dtype(info.dtype), info.shape
    if dtype is not info.dtype:
        warnings.warn(f"torch has no {info.dtype}, so its tensors are written as {dtype} bytes", stacklevel=1)
    rest = (0, shape, _strides(shape), False, PickleCall(Global("collections.OrderedDict")))
    if dtype in _STORAGE_OF:
        storage = Persistent(("storage", Global(_STORAGE_OF[dtype]), key, "cpu", math.prod(shape)))
        return PickleCall(Global("torch._utils._rebuild_tensor_v2"), (storage, *rest))
    storage = Persistent(("storage", Global(UNTYPED_STORAGE), key, "cpu", info.nbytes))
    return PickleCall(Global("torch._utils._rebuild_tensor_v3"), (storage, *rest, Global(f"torch.{dtype}")))
