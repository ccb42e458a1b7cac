"""A checkpoint in one safetensors file, with the state tree in its metadata."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import msgspec

from endospore.formats.native import variants
from endospore.formats.native.codec import decode_tree, encode_tree, parse
from endospore.formats.options import Options
from endospore.formats.safetensors import read_safetensors, write_safetensors
from endospore.storage.cipher import create_file, open_file
from endospore.storage.location import Location
from endospore.tensors.assembly import renamed
from endospore.tensors.tensor_source import Contents, TensorRef, TensorSource
from endospore.tensors.tree import tensor_refs

FORMAT = "safetensors"
_TREE, _PARTIAL, _COPIES = "endospore.tree", "endospore.partial", "endospore.copies"


def write_file(contents: Contents, location: Location, options: Options) -> None:
    metadata = {"format": "pt", **contents.metadata}  # transformers refuses metadata that has no format
    if options.every_name and (copies := _copies(contents)):
        metadata[_COPIES] = msgspec.json.encode(list(copies)).decode()
        names = {name: name for name in contents.source.tensors} | copies
        contents = replace(contents, source=renamed(contents.source, names))
    if not _is_implied(contents):
        metadata[_TREE] = encode_tree(contents.tree).decode()
    if contents.partial:
        metadata[_PARTIAL] = msgspec.json.encode(sorted(contents.partial)).decode()
    with create_file(location, options.key) as writer:
        write_safetensors(writer, contents.source, metadata)


def _copies(contents: Contents) -> dict[str, str]:
    """Map each further name that the tree has for a tied tensor to the name that it is stored under."""
    refs = tensor_refs(contents.tree)
    return {name: ref.name for name, ref in refs.items() if name not in contents.source.tensors}


def _is_implied(contents: Contents) -> bool:
    """Whether the tree need not be stored, as it is just the file's tensors in the order of the file."""
    tree, tensors = contents.tree, contents.source.tensors
    if type(tree) is not dict or list(tree) != list(tensors):
        return False
    widths = [info.dtype.itemsize for info in tensors.values()]
    return widths == sorted(widths, reverse=True) and list(tree.values()) == list(map(TensorRef, tensors))


def open_file_checkpoint(location: Location, options: Options) -> Contents:
    file = read_safetensors(open_file(location, options.key), verify=options.verify)
    metadata = file.metadata
    details: dict[str, Any] = {"format": FORMAT, "metadata": metadata, "checksummed": file.seal is not None}
    if file.seal is None:
        return Contents.flat(file.source, **details)
    partial = parse(metadata.pop(_PARTIAL, "[]"), frozenset[str], what="header", path=location)
    source: TensorSource = file.source
    own = None
    if text := metadata.pop(variants.METADATA_KEY, None):
        own = details["variants"] = variants.extract(text, path=location)
        source = variants.with_variants(source, own, options.reader)
    if _TREE not in metadata:
        return Contents(Contents.flat(file.source).tree, source, partial=partial, **details)
    tree = decode_tree(metadata.pop(_TREE), file.source.tensors, path=location)
    if own:
        tree = variants.with_own_values(tree, own, options.reader, path=location)
    if (
        copies := parse(metadata.pop(_COPIES, "[]"), set[str], what="header", path=location)
    ) and not options.every_name:
        used = {ref.name for ref in tensor_refs(tree).values()}
        source = renamed(
            source, {name: name for name in source.tensors if name in used or name not in copies}
        )
    elif copies and type(tree) is dict:  # so that a folder's index leads to each copy
        tree |= {name: TensorRef(name) for name in copies if name in tree and name in source.tensors}
    return Contents(tree, source, partial=partial, **details)
