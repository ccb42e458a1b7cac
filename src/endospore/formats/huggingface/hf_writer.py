"""Writing a Hugging Face folder."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from endospore.errors import UsageError
from endospore.formats.flatten import Flat
from endospore.formats.huggingface import adapters
from endospore.formats.huggingface.file_names import MODULES, PIPELINE, WeightsName, entry_file, weights_name
from endospore.formats.huggingface.hf_reader import FORMAT
from endospore.formats.indexed import cut_parts, index_of
from endospore.formats.native.file import write_file
from endospore.formats.options import Options
from endospore.formats.untrusted import inside, read_json
from endospore.storage.location import Location
from endospore.storage.staging import staged
from endospore.tensors.stream import BATCH_BYTES
from endospore.tensors.tensor_source import Contents, TensorRef
from endospore.tensors.threads import for_each
from endospore.tensors.tree import canonical, prefixes

SHARD_BYTES = 5 * 10**9


def write_huggingface(contents: Contents, folder: Location, options: Options) -> None:
    """Write a state as `save_pretrained` would, with `options.companions` beside the weights."""
    names = dict(options.weights_names or {"": WeightsName()})
    files: dict[str, Contents] = {}
    indexes: dict[str, bytes] = {}
    for path, weights in _by_folder(Flat(contents, keep_ties=True).complete(FORMAT), names).items():
        prefix = f"{path}/" if path else ""
        if adapters.is_live(weights.tree):
            config = options.companions.get(prefix + adapters.CONFIG, _at(folder, prefix + adapters.CONFIG))
            weights, names[path] = adapters.adapter_of(weights, _read(config)), WeightsName("adapter_model")
        name = names[path]
        _require_found(name, _at(folder, path))
        is_adapter = name.stem == "adapter_model"
        limit = options.shard_bytes or (sys.maxsize if is_adapter else SHARD_BYTES)
        if len(cut := cut_parts(weights, limit, every_name=options.every_name)) == 1:
            files[prefix + name.file] = cut[0]
            continue
        if is_adapter:
            raise UsageError("PEFT cannot load an adapter in several files. Leave out the shard size.")
        parts = {name.shard(number, len(cut)): part for number, part in enumerate(cut, 1)}
        files |= {prefix + file: part for file, part in parts.items()}
        indexes[prefix + name.index_file] = index_of(parts, options.every_name)

    def stale(relative: str) -> bool:
        path, _, file = relative.rpartition("/")
        return path in names and names[path].owns(file)

    def write(relative: str) -> None:
        write_file(files[relative], _at(stage, relative), Options(every_name=options.every_name))

    # The file by which the folder is recognised comes last.
    small = {**options.companions, **indexes}
    roots = [names[""].index_file, names[""].file] if "" in names else [PIPELINE, MODULES]
    last = next((name for name in roots if name in small or name in files), "")
    with staged(folder, last=last, stale=stale) as stage:
        for relative in small.keys() - {last}:
            _copy(small[relative], _at(stage, relative))
        for_each(write, [relative for relative in files if relative != last], threads=options.workers)
        if last in files:
            write(last)
        elif last:
            _copy(small[last], stage / last)


def _at(folder: Location, relative: str) -> Location:
    return inside(folder, relative, named_by=folder) if relative else folder


def _read(config: Location | bytes) -> dict[str, Any] | None:
    is_file = not isinstance(config, bytes) and config.kind() == "file"
    return read_json(config, dict[str, Any], "adapter's config") if is_file else None  # type: ignore[arg-type]


def _by_folder(flat: Contents, names: Mapping[str, WeightsName]) -> dict[str, Contents]:
    """The tensors of each subfolder, which are those whose names begin with its path."""
    if list(names) == [""]:
        return {"": flat}
    paths = {path.replace("/", "."): path for path in names}
    trees: dict[str, dict[str, TensorRef]] = {path: {} for path in names}
    for name, ref in flat.tree.items():
        if (prefix := next((p for p in prefixes(name) if p in paths and p != name), None)) is None:
            raise UsageError(f"{name!r} belongs to none of the model's parts, which are {', '.join(names)}.")
        trees[paths[prefix]][name.removeprefix(f"{prefix}." if prefix else "")] = ref
    if empty := [path or "the top folder" for path, held in trees.items() if not held]:
        raise UsageError(
            f"the model's config calls for weights in {', '.join(empty)}, and no names lead there. "
            "To convert one part alone, name its folder."
        )
    return {path: canonical(replace(flat, tree=held)) for path, held in trees.items()}


def _require_found(name: WeightsName, folder: Location) -> None:
    """Refuse a folder whose present weights, of another kind, would be read in place of the new ones."""
    found = entry_file([*(other for other in folder.list() if not name.owns(other)), name.file])
    if found and (other := weights_name(found)) and other.stem != name.stem:
        raise UsageError(
            f"{folder} holds {found}, which could be read in place of {name.file}. Choose another folder."
        )


def _copy(source: Location | bytes, target: Location) -> None:
    if isinstance(source, bytes):
        target.write_bytes(source)
        return
    with source.open() as reader, target.create() as writer:
        writer.reserve(reader.size)
        for at in range(0, reader.size, BATCH_BYTES):
            writer.write([memoryview(reader.read(at, min(BATCH_BYTES, reader.size - at)))])
