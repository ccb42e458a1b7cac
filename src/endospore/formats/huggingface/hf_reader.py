"""Opening the weights of a Hugging Face folder, with those of the subfolders that belong to it."""

from __future__ import annotations

from dataclasses import replace

from endospore.errors import CheckpointNotFoundError, CorruptCheckpointError
from endospore.formats.huggingface.file_names import INDEX, SHARD, entry_file, subfolders, weights_name
from endospore.formats.indexed import OpenFile, open_parts, read_index
from endospore.formats.readers import closing_on_error
from endospore.storage.location import Location
from endospore.tensors import tree
from endospore.tensors.assembly import Assembly, Part
from endospore.tensors.tensor_source import Contents, TensorInfo, TensorRef

FORMAT = "huggingface"


def entry_files(location: Location) -> dict[str, Location]:
    """The index or the weights of each part of a model, by its subfolder. `location` may be an index."""
    if location.kind() == "file":
        return {"": location}
    found = {}
    for path, folder in subfolders(location).items():
        names = folder.list()
        if (name := entry_file(names)) is not None:
            found[path] = folder / name
        elif choices := [name for name in names if weights_name(name)]:
            message = f"this folder holds several variants. Name one, such as {choices[0]!r}."
            raise CheckpointNotFoundError(message, path=folder)
        elif any(map(SHARD.fullmatch, names)):
            raise CorruptCheckpointError("this folder holds shards, but not their index", path=folder)
    return found


def weight_files(folder: Location) -> set[str]:
    """The relative paths of the files that opening a folder reads."""
    found = set()
    for path, file in entry_files(folder).items():
        names = {file.name, *(read_index(file)[0].values() if INDEX.fullmatch(file.name) else ())}
        found |= {f"{path}/{name}".lstrip("/") for name in names}
    return found


def open_huggingface(location: Location, open_file: OpenFile) -> Contents:
    """Open a model's weights as one flat dict. `open_file` opens each file.

    The tensors of a subfolder get its path as a prefix, with dots for slashes.
    """

    def open_one(file: Location) -> Contents:
        if INDEX.fullmatch(file.name):
            return open_parts(file.parent, read_index(file)[0], file.name, open_file, FORMAT)
        return replace(open_file(file), format=FORMAT)

    files = entry_files(location)
    if not files:
        raise CheckpointNotFoundError("this folder holds no weights", path=location)
    if list(files) == [""]:
        return open_one(files[""])
    root: dict[str, TensorRef] = {}
    tensors: dict[str, TensorInfo] = {}
    places: dict[str, list[Part]] = {}
    with closing_on_error() as opened:
        parts = {path: opened.enter_context(open_one(file)) for path, file in files.items()}
        for path, part in parts.items():
            if not isinstance(part.tree, dict) or not all(type(v) is TensorRef for v in part.tree.values()):
                raise CorruptCheckpointError("this part is not a flat dict of tensors", path=files[path])
            first: dict[str, str] = {}
            for key, ref in part.tree.items():
                if (name := tree.join(path.replace("/", "."), key)) in root:
                    raise CorruptCheckpointError(f"{name!r:.200} is there twice", path=location)
                root[name] = TensorRef(stored := first.setdefault(ref.name, name))
                tensors[stored], places[stored] = part.source.tensors[ref.name], [Part(part.source, ref.name)]
    source = Assembly(tensors, places, owns=[part.source for part in parts.values()], origin=str(location))
    return Contents(root, source, FORMAT, checksummed=all(part.checksummed for part in parts.values()))
