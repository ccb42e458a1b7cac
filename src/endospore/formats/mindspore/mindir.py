"""The weights in a MindIR graph, inline or in data files beside it. The graph itself is skipped."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from endospore.errors import CheckpointNotFoundError, CorruptCheckpointError, UnknownFormatError
from endospore.formats.mindspore.encryption import decrypted
from endospore.formats.mindspore.protobuf import ProtoMessage, ProtoReader
from endospore.formats.mindspore.types import FROM_MINDIR, MAP_PARTS
from endospore.formats.options import Options
from endospore.formats.packed import PackedSource
from endospore.formats.readers import closing_on_error
from endospore.formats.untrusted import inside, parsing
from endospore.storage.local import LocalLocation
from endospore.storage.location import FileReader, Location
from endospore.tensors.assembly import Assembly, Part
from endospore.tensors.tensor_source import Contents, TensorInfo, TensorRef, is_valid_shape, whole_tensor

FORMAT = "mindir"

_GRAPH, _PARAMETERS, _MAP_PARAMETERS = 7, 3, 10
_DIMS, _TYPE, _NAME, _RAW, _EXTERNAL, _COMPRESSION = 1, 2, 7, 9, 12, 16
_MAP_FIELDS = dict(zip(MAP_PARTS, (3, 4, 5), strict=True))
_LITTLE_ENDIAN = b"\x01" + bytes(63)


def read_mindir(reader: FileReader, location: Location, options: Options) -> Contents:
    """Open the weights of a graph as a flat dict. Closing the result closes the reader."""
    with closing_on_error() as opened, parsing("graph", location):
        graph = ProtoReader(reader).message(range(reader.size)).message(_GRAPH)
        weights = _Weights(reader, location, options, opened)
        tree: dict[str, Any] = {}
        for tensor in graph.messages(_PARAMETERS):
            name = _bare(tensor.text(_NAME))
            tree[name] = weights.add(name, tensor)
        for table in graph.messages(_MAP_PARAMETERS):
            name = _bare(table.text(1))
            tree[name] = {p: weights.add(f"{name}.{p}", table.message(f)) for p, f in _MAP_FIELDS.items()}
        return Contents(tree, weights.source(), FORMAT)


def _bare(name: str) -> str:
    """A parameter's name without that of its graph."""
    return name[name.find(":") + 1 :]


class _Weights:
    def __init__(
        self, graph: FileReader, location: Location, options: Options, opened: contextlib.ExitStack
    ) -> None:
        self._location, self._options, self._opened = location, options, opened
        self._tensors: dict[str, TensorInfo] = {}
        #: By relative path, with None for the graph file: its reader, and the offsets of its tensors.
        self._files: dict[str | None, tuple[FileReader, dict[str, int]]] = {None: (graph, {})}

    def add(self, name: str, tensor: ProtoMessage) -> TensorRef:
        dtype, shape = FROM_MINDIR.get(tensor.integer(_TYPE)), tensor.integers(_DIMS)
        if dtype is None or tensor.integer(_COMPRESSION):
            message = f"{name!r} is compressed, or has the unknown type {tensor.integer(_TYPE)}"
            raise UnknownFormatError(message, path=self._location)
        if name in self._tensors or not is_valid_shape(shape):
            raise ValueError(f"{name!r} is there twice, or has an impossible shape")
        if _EXTERNAL in tensor:
            external = tensor.message(_EXTERNAL)
            reader, offsets = self._data_file(external.text(1))
            start, nbytes = external.integer(2), external.integer(3)
        else:
            (reader, offsets), raw = self._files[None], tensor.stretch(_RAW)
            start, nbytes = raw.start, len(raw)
        info = self._tensors[name] = whole_tensor(dtype, shape)
        if nbytes != info.nbytes or start < 0:
            raise ValueError(f"{name!r} has {nbytes} bytes at {start}, where its shape needs {info.nbytes}")
        if start + nbytes > reader.size:
            raise reader.cut_short(start + nbytes)
        offsets[name] = start
        return TensorRef(name)

    def _data_file(self, relative: str) -> tuple[FileReader, dict[str, int]]:
        if relative not in self._files:
            folder = self._location.parent
            file = inside(folder, relative, named_by=self._location)
            if isinstance(file, LocalLocation) and not file.path.resolve().is_relative_to(
                Path(str(folder)).resolve()
            ):
                raise CorruptCheckpointError(f"the link {relative!r} leaves its folder", path=self._location)
            try:
                reader = self._opened.enter_context(file.open())
            except CheckpointNotFoundError:
                raise CorruptCheckpointError(
                    f"its weights file {relative!r} is missing", path=self._location
                ) from None
            reader = decrypted(reader, self._options, expect=lambda head: head[1:64] == _LITTLE_ENDIAN[1:])
            if reader.read(0, len(_LITTLE_ENDIAN)) != _LITTLE_ENDIAN:
                raise UnknownFormatError("this is not a little-endian MindIR weights file", path=file)
            self._files[relative] = reader, {}
        return self._files[relative]

    def source(self) -> Assembly:
        files = [
            PackedSource(reader, {name: self._tensors[name] for name in offsets}, offsets)
            for reader, offsets in self._files.values()
        ]
        parts = {name: [Part(file, name)] for file in files for name in file.tensors}
        return Assembly(self._tensors, parts, owns=files, origin=str(self._location))
