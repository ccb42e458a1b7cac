"""Folders of whole tensors in several files, with an index, as Hugging Face and MindSpore have them."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from endospore.errors import CorruptCheckpointError
from endospore.formats.readers import closing_on_error
from endospore.formats.untrusted import inside, read_json
from endospore.storage.location import Location
from endospore.tensors.assembly import Assembly, Part, renamed
from endospore.tensors.tensor_source import Contents, TensorInfo, TensorRef

OpenFile: TypeAlias = Callable[[Location], Contents]


def read_index(location: Location) -> tuple[dict[str, str], bool]:
    """Read an index. Returns the file name of each tensor, and whether endospore wrote the index."""
    index = read_json(location, dict[str, Any], "index")
    weight_map, metadata = index.get("weight_map", index), index.get("metadata")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise CorruptCheckpointError("the index needs a `weight_map` from names to files", path=location)
    if not weight_map:
        raise CorruptCheckpointError("the index lists no tensors", path=location)
    return weight_map, isinstance(metadata, dict) and metadata.get("writer") == "endospore"


def open_parts(
    folder: Location,
    weight_map: Mapping[str, str],
    index_name: str,
    open_file: OpenFile,
    format: str,
    extras: Iterable[str] = (),
) -> Contents:
    """Open the files of `weight_map`, and `extras`, as one flat dict.

    A tensor comes from the file that the index names for it. Tensors that the index does not list are
    included too.
    """
    index = folder / index_name
    files = {
        name: inside(folder, name, named_by=index) for name in dict.fromkeys([*weight_map.values(), *extras])
    }
    for file_name, file in files.items():
        if file.kind() != "file":
            lost = [name for name in weight_map if weight_map[name] == file_name]
            raise CorruptCheckpointError(
                f"it lists {file_name!r}, which is missing", path=index, tensors=lost
            )
    with closing_on_error() as opened:
        parts = {name: opened.enter_context(open_file(file)) for name, file in files.items()}
        for file_name, part in parts.items():
            if not isinstance(part.tree, dict) or not all(type(v) is TensorRef for v in part.tree.values()):
                raise CorruptCheckpointError("this part is not a flat dict of tensors", path=files[file_name])
        homes = dict(weight_map)
        for file_name, part in parts.items():
            for name in part.tree:
                homes.setdefault(str(name), file_name)
        tree: dict[str, TensorRef] = {}
        tensors: dict[str, TensorInfo] = {}
        places: dict[str, list[Part]] = {}
        tied: dict[tuple[str, str], str] = {}
        for name, file_name in homes.items():
            part = parts[file_name]
            if name not in part.tree:
                message = f"it puts {name!r} in {file_name!r}, which does not have it"
                raise CorruptCheckpointError(message, path=index, tensors=[name])
            stored = part.tree[name].name
            first = tied.setdefault((file_name, stored), name)
            tree[name], tensors[first] = TensorRef(first), part.source.tensors[stored]
            places[first] = [Part(part.source, stored)]
        source = Assembly(tensors, places, owns=[part.source for part in parts.values()], origin=str(folder))
        return Contents(tree, source, format, checksummed=all(part.checksummed for part in parts.values()))


def cut_parts(contents: Contents, shard_bytes: int, *, every_name: bool = False) -> list[Contents]:
    """Cut a flat dict into parts of at most `shard_bytes`. A larger tensor gets a part to itself.

    Tied names stay in one part. With `every_name`, a tied tensor's size counts once for each name.
    """
    groups: list[dict[str, str]] = [{}]
    home: dict[str, int] = {}
    size, uses = 0, Counter(ref.name for ref in contents.tree.values())
    for name, info in contents.source.tensors.items():
        nbytes = info.nbytes * (uses[name] if every_name else 1)
        if groups[-1] and size + nbytes > shard_bytes:
            groups.append({})
            size = 0
        groups[-1][name], home[name], size = name, len(groups) - 1, size + nbytes
    trees: list[dict[str, TensorRef]] = [{} for _ in groups]
    for name, ref in contents.tree.items():
        trees[home[ref.name]][name] = TensorRef(ref.name)
    return [
        Contents(tree, renamed(contents.source, names)) for tree, names in zip(trees, groups, strict=True)
    ]


def index_of(parts: Mapping[str, Contents], every_name: bool = False, **metadata: str) -> bytes:
    """The JSON index, with its `weight_map`, for parts that are given by file name."""
    tensors = [
        (name, file, part.source.tensors[ref.name])
        for file, part in parts.items()
        for name, ref in part.tree.items()
        if every_name or name == ref.name
    ]
    document = {
        "metadata": {"total_size": sum(info.nbytes for _, _, info in tensors), **metadata},
        "weight_map": {name: file for name, file, _ in tensors},
    }
    return json.dumps(document, indent=2).encode() + b"\n"
