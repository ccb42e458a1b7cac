"""Folders of `torch.distributed.checkpoint`: a pickled index, and files of archives laid end to end."""

from __future__ import annotations

import contextlib
import io
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from endospore.errors import CheckpointNotFoundError, CorruptCheckpointError, UnknownFormatError, UsageError
from endospore.formats.native.codec import decode_tree, encode_tree
from endospore.formats.options import Options
from endospore.formats.packed import PackedSource
from endospore.formats.readers import SplicedReader, closing_on_error, open_one_of
from endospore.formats.torch.allowed import TreeBuilder, symbol_dtype
from endospore.formats.torch.archive import read_archive
from endospore.formats.torch.archive_writer import stored_dtype, write_archive
from endospore.formats.torch.pickles import DICT, Global, PickleCall, read_pickle, write_pickle
from endospore.formats.untrusted import inside, parsing, read_document
from endospore.storage.location import FileReader, Location
from endospore.storage.staging import staged
from endospore.tensors import tree
from endospore.tensors.assembly import Assembly, Part
from endospore.tensors.region import Region
from endospore.tensors.tensor_source import (
    Contents,
    Read,
    TensorInfo,
    TensorRef,
    TensorSource,
    is_valid_shape,
    whole_tensor,
)

FORMAT = "dcp"
INDEX_NAME = ".metadata"

_DATA_NAME = "__0_0.distcp"
#: A further field in the index of a folder that we wrote. DCP ignores it.
_OUTLINE = "endospore_outline"
_PACKAGE = "torch.distributed.checkpoint"


def _fields(node: PickleCall, class_name: str) -> dict[str, Any]:
    if node.name.rpartition(".")[2] != class_name or not node.name.startswith(_PACKAGE):
        raise ValueError(
            f"it needs {node.name!r:.200} where a {class_name} belongs, which is not on the allow-list"
        )
    return {key: value for key, value in node.state.pairs if type(key) is str} if node.state else {}


class _Chunk(TensorSource):
    """One shard of a tensor, in an archive that is opened when it is first read."""

    def __init__(self, reader: FileReader, name: str, info: TensorInfo, verify: bool) -> None:
        self.tensors = {name: info}
        self._reader, self._name, self._verify = reader, name, verify
        self._source: TensorSource | None = None
        self._lock = threading.Lock()

    def read(self, reads: Sequence[Read]) -> None:
        with self._lock:
            if self._source is None:
                source = read_archive(self._reader, verify=self._verify, name=self._name).source
                if source.tensors != self.tensors:
                    message = f"a shard of {self._name!r} is not what the index says"
                    raise CorruptCheckpointError(message, path=source.origin, tensors=[self._name])
                self._source = source
        self._source.read(reads)


class _DcpIndex:
    """Parses a folder's `.metadata`, and opens the data files that it names."""

    def __init__(self, folder: Location, document: bytes, verify: bool, opened: contextlib.ExitStack) -> None:
        self._folder, self._verify, self._opened = folder, verify, opened
        self._plain = TreeBuilder(len(document)).tree
        self._readers: dict[str, FileReader] = {}
        self._infos: dict[str, TensorInfo] = {}
        self._parts: dict[str, list[Part]] = {}
        self._index = _fields(read_pickle(io.BytesIO(document)), "Metadata")
        self._stored: dict[tuple[str, Any], dict[str, Any]] = {}
        for key, value in self._index["storage_data"].pairs:
            item = _fields(key, "MetadataIndex")
            self._stored[self._plain(item["fqn"]), self._plain(item.get("offset"))] = _fields(
                value, "_StorageInfo"
            )
        self._file_count = len({self._plain(stored["relative_path"]) for stored in self._stored.values()})

    def contents(self) -> Contents:
        paths = self._plain(self._index.get("planner_data")) or {}
        values = {}
        for name, entry in self._index["state_dict_metadata"].pairs:
            if type(name) is not str or name in self._infos:
                raise ValueError("a name is repeated, or is not text")
            values[name] = (
                self._value(name)
                if entry.name.endswith(".BytesStorageMetadata")
                else self._tensor(name, entry)
            )
        if outline := self._index.get(_OUTLINE):
            root = _filled(decode_tree(outline, {}, path=self._folder / INDEX_NAME), values)
            if values:
                raise ValueError(f"{next(iter(values))!r:.200} has no place in the tree")
        else:
            root = nested([(paths.get(name, (name,)), value) for name, value in values.items()])
        files = [PackedSource(reader, {}, {}) for reader in self._readers.values()]  # only to be closed
        source = Assembly(self._infos, self._parts, owns=files, origin=str(self._folder))
        return Contents(root, source, FORMAT, checksummed=True)

    def _archive(self, name: str, offset: Any) -> FileReader:
        stored = self._stored[name, offset]
        if stored.get("transform_descriptors"):
            raise UnknownFormatError(f"{name!r} was written through an extension", path=self._folder)
        file, start, length = (self._plain(stored[key]) for key in ("relative_path", "offset", "length"))
        if file not in self._readers:
            location = inside(self._folder, file, named_by=self._folder / INDEX_NAME)
            try:
                self._readers[file] = self._opened.enter_context(open_one_of(location, self._file_count))
            except CheckpointNotFoundError:
                raise CorruptCheckpointError(
                    "this rank's file is missing", path=location, tensors=[name]
                ) from None
        if min(start, length) < 0 or start + length > self._readers[file].size:
            raise self._readers[file].cut_short(start + length)
        return SplicedReader(self._readers[file], [range(start, start + length)])

    def _value(self, name: str) -> Any:
        item = read_archive(self._archive(name, None), verify=self._verify, name=name)
        for inner, info in item.source.tensors.items():
            if inner in self._infos:
                raise ValueError(f"{inner!r} is there twice")
            self._infos[inner], self._parts[inner] = info, [Part(item.source, inner)]
        return item.tree

    def _tensor(self, name: str, entry: PickleCall) -> TensorRef:
        fields = _fields(entry, "TensorStorageMetadata")
        state, shape = fields["properties"].state, self._plain(fields["size"])
        dtype = symbol_dtype(
            state[0] if type(state) is tuple else _fields(fields["properties"], "TensorProperties")["dtype"]
        )
        if dtype is None or not all(type(length) is int for length in shape) or not is_valid_shape(shape):
            raise ValueError(f"{name!r} has an unknown type or an impossible shape")
        regions, stored_name = [], tree.unique(name, {})
        parts = self._parts[stored_name] = []
        for chunk in (_fields(chunk, "ChunkStorageMetadata") for chunk in fields["chunks"]):
            start, sizes = self._plain(chunk["offsets"]), self._plain(chunk["sizes"])
            if not all(type(n) is int for n in (*start, *sizes)) or not Region.at(start, sizes).fits(shape):
                raise ValueError(f"a shard of {name!r} lies outside it")
            if (info := whole_tensor(dtype, sizes)).nbytes:
                archive = self._archive(name, start)
                if info.nbytes > archive.size or len(sizes) != len(shape):
                    raise ValueError(f"a shard of {name!r} is larger than its place in the file")
                regions.append(Region.at(start, sizes))
                parts.append(Part(_Chunk(archive, stored_name, info, self._verify), stored_name))
        self._infos[stored_name] = TensorInfo(dtype, shape, tuple(regions))
        return TensorRef(stored_name, "dtensor" if len(regions) > 1 else "tensor")


def data_files(folder: Location) -> set[str]:
    return {name for name in folder.list() if name.endswith(".distcp")}


def open_dcp(folder: Location, options: Options) -> Contents:
    document = read_document(folder / INDEX_NAME, "index")
    with closing_on_error() as opened, parsing("index", folder / INDEX_NAME):
        try:
            return _DcpIndex(folder, document, options.verify, opened).contents()
        except (TypeError, LookupError, AttributeError, OverflowError) as error:
            raise ValueError(f"a record is missing or of the wrong kind ({error!s:.100})") from error


class _PathBranch(dict[Any, Any]):
    """A container that the index's paths imply, as opposed to a dict that was stored whole."""


def nested(placed: list[tuple[Sequence[Any], Any]]) -> Any:
    """Build the tree that has each value at its path.

    DCP drops an optimizer's empty `state` and turns its numbers into text. Both are put back.
    """
    root = _PathBranch()
    for path, value in placed:
        if not 0 < len(path) <= tree.MAX_DEPTH or not all(type(key) in (str, int) for key in path):
            raise ValueError("a path is empty, or nested past the limit")
        branch = root
        for key in path[:-1]:
            if type(branch := branch.setdefault(key, _PathBranch())) is not _PathBranch:
                raise ValueError(f"{tree.name_of(tuple(path))!r} lies inside another value")
        branch[path[-1]] = value
    return _finished(root)


def _finished(node: Any) -> Any:
    if type(node) is not _PathBranch:
        return node
    if node and node.keys() == set(range(len(node))):
        return [_finished(node[index]) for index in range(len(node))]
    branch = {key: _finished(child) for key, child in node.items()}
    whole = {"state": {}, **branch}
    return tree.with_numbered_state(whole) if tree.is_optimizer(whole) else branch


def _outline(node: Any, path: tree.Path = ()) -> Any:
    """A copy of a tree with DCP's name for each item in place of its value. It keeps the true keys."""
    if not _is_opened(node):
        return tree.name_of(path)
    if type(node) is list:
        return [_outline(child, (*path, index)) for index, child in enumerate(node)]
    return tree.like(node, {key: _outline(child, (*path, key)) for key, child in node.items()})


def _filled(outline: Any, values: dict[str, Any]) -> Any:
    """The reverse of `_outline`. It takes from `values` those that it uses."""
    if type(outline) is str:
        return values.pop(outline)
    if type(outline) is list:
        return [_filled(child, values) for child in outline]
    return tree.like(outline, {key: _filled(child, values) for key, child in outline.items()})


def _is_opened(node: Any) -> bool:
    """Whether DCP stores a container's items one by one. Any other value is one pickle."""
    return (type(node) in tree.MAPPINGS and type(node) is not tree.ObjectNode) or (
        type(node) is list and any(type(item) is TensorRef or _is_opened(item) for item in node)
    )


def items(node: Any, path: tree.Path) -> Iterator[tuple[tree.Path, Any]]:
    """Yield the path and the value of each item that DCP stores separately."""
    if not _is_opened(node):
        yield path, node
        return
    for key, child in enumerate(node) if type(node) is list else ((str(k), v) for k, v in node.items()):
        yield from items(child, (*path, key))


def _record(name: str, state: Any = None, **fields: Any) -> PickleCall:
    return PickleCall(
        Global(f"{_PACKAGE}.{name}"), state=state or PickleCall(DICT, pairs=[*fields.items()]), bare=True
    )


def _size(shape: Sequence[int]) -> PickleCall:
    return PickleCall(Global("torch.Size"), (tuple(shape),))


def _described(info: TensorInfo) -> PickleCall:
    strided = PickleCall(Global("torch.serialization._get_layout"), ("torch.strided",))
    contiguous = PickleCall(Global(f"{_PACKAGE}.metadata._MEM_FORMAT_ENCODING"), (0,))
    properties = (Global(f"torch.{stored_dtype(info.dtype)}"), strided, False, contiguous, False)
    chunk = _record(
        "metadata.ChunkStorageMetadata", offsets=_size(info.region.start), sizes=_size(info.shape)
    )
    return _record(
        "metadata.TensorStorageMetadata",
        properties=_record("metadata.TensorProperties", properties),
        size=_size(info.shape),
        chunks=[chunk],
    )


def write_dcp(contents: Contents, folder: Location, options: Options) -> None:
    """Write whole tensors, as one rank would. DCP reshards them as it loads."""
    if type(contents.tree) not in tree.MAPPINGS - {tree.ObjectNode}:
        raise UsageError("a DCP checkpoint is a dict. Put the state in one.")
    entries: dict[str, PickleCall] = {}
    paths, stored, end = [], [], 0
    with staged(folder, last=INDEX_NAME, stale=re.compile(r"__[0-9]+_[0-9]+\.distcp").fullmatch) as stage:
        with (stage / _DATA_NAME).create() as writer:
            writer.expect(sum(info.nbytes for info in contents.source.tensors.values()))
            for path, value in items(contents.tree, ()):
                if (name := tree.name_of(path)) in entries:
                    raise UsageError(
                        f"two values are named {name!r}, which DCP cannot tell apart. Rename one."
                    )
                info = contents.source.tensors[value.name] if type(value) is TensorRef else None
                entries[name] = _described(info) if info else _record("metadata.BytesStorageMetadata")
                corner = _size(info.region.start) if info else None
                length = write_archive(writer, value, contents.source, keep_type=True)
                place = _record(
                    "filesystem._StorageInfo", relative_path=_DATA_NAME, offset=end, length=length
                )
                stored.append((_record("metadata.MetadataIndex", fqn=name, offset=corner, index=None), place))
                paths.append((name, path))
                end += length
        index = _record(
            "metadata.Metadata",
            state_dict_metadata=PickleCall(DICT, pairs=[*entries.items()]),
            planner_data=PickleCall(DICT, pairs=paths),
            storage_data=PickleCall(DICT, pairs=stored),
            storage_meta=None,
            version="1.0.0",
            **{_OUTLINE: encode_tree(_outline(contents.tree)).decode()},
        )
        (stage / INDEX_NAME).write_bytes(write_pickle(index))
