"""Tensors and plain values that differed between the ranks of a save.

A checkpoint's tree and tensors are the lowest rank's. A *variant* is what some other ranks had in one place.
A reader in a group of the same size gets its own rank's variants, and any other reader gets none.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from endospore.errors import CorruptCheckpointError
from endospore.formats.native.codec import TensorRecord, decode_tree, encode_tree, parse
from endospore.tensors.assembly import Assembly, Part, Parts, SameShards, renamed
from endospore.tensors.memory import MemorySource
from endospore.tensors.tensor_source import TensorInfo, TensorSource, plan_reads, whole_tensor
from endospore.tensors.tree import MAPPINGS, SEQUENCES, is_flat, like, tensor_refs, unique

METADATA_KEY = "endospore.variants"
#: What a single file has room for. They go in its header, where other programs pass over them.
MAX_EMBEDDED_BYTES = 48 << 20


class Variant(msgspec.Struct, omit_defaults=True):
    """What `ranks` had in place of a shard of the tensor `name`: in a file of a folder, or as `data`."""

    name: str
    shard: int
    ranks: list[int]
    tensor: TensorRecord
    stored: tuple[int, str] | None = None
    data: bytes | None = None


class ValueVariant(msgspec.Struct):
    """The plain value, as an encoded tree, that `ranks` had in place of the lowest rank's."""

    #: From the root down, the position of each node among its parent's items.
    path: list[int]
    ranks: list[int]
    value: msgspec.Raw


class Variants(msgspec.Struct, omit_defaults=True):
    """All the variants of a checkpoint, as its manifest or its header stores them."""

    world_size: int
    entries: list[Variant]
    values: list[ValueVariant] = []


class RankVariants(NamedTuple):
    """All the variants of a checkpoint, each tensor with the `Part` to read it from."""

    world_size: int
    tensors: Sequence[tuple[Variant, Part]]
    values: list[ValueVariant]


def with_own_values(
    root: Any, variants: RankVariants, reader: tuple[int, int] | Literal["all"] | None, *, path: object = None
) -> Any:
    """The tree with the plain values that `reader`'s rank saved: see `Options.reader`."""
    if isinstance(reader, tuple) and reader[1] == variants.world_size:
        for variant in variants.values:
            if reader[0] in variant.ranks:
                root = _replaced(root, variant.path, decode_tree(variant.value, {}, path=path), path)
    return root


def _replaced(node: Any, positions: Sequence[int], value: Any, path: object) -> Any:
    if not positions:
        return value
    if type(node) not in MAPPINGS | SEQUENCES or not 0 <= positions[0] < len(node):
        raise CorruptCheckpointError("a rank's own value has no place in the tree", path=path)
    items: Any = dict(node) if type(node) in MAPPINGS else list(node)
    key = list(node)[positions[0]] if type(node) in MAPPINGS else positions[0]
    items[key] = _replaced(items[key], positions[1:], value, path)
    return like(node, items)


def with_variants(
    source: TensorSource, variants: RankVariants, reader: tuple[int, int] | Literal["all"] | None
) -> TensorSource:
    """A source as `reader` is to see it: see `Options.reader`. The result owns `source`."""
    if reader is None or (reader != "all" and reader[1] != variants.world_size):
        return source
    tensors = dict(source.tensors)
    parts: dict[str, Parts] = {name: SameShards(source, name) for name in tensors}
    listed: dict[str, list[Part]] = {}
    for variant, part in variants.tensors:
        name, info = variant.name, part.source.tensors[part.name]
        common = source.tensors.get(name)
        if common is None or not _can_stand_in(info, common, variant.shard):
            raise CorruptCheckpointError(f"a rank's own {name!r:.200} has no place", path=source.origin)
        if reader == "all":
            name = unique(f"{name} of rank {min(variant.ranks, default=0)}", tensors)
        elif reader[0] not in variant.ranks:
            continue
        if reader == "all" or len(common.shards) == 1:
            tensors[name], parts[name] = info, [part]
        else:
            if name not in listed:
                parts[name] = listed[name] = [Part(source, name, i) for i in range(len(common.shards))]
            listed[name][variant.shard] = part
    return Assembly(tensors, parts, owns=[source], origin=source.origin)


def _can_stand_in(info: TensorInfo, common: TensorInfo, shard: int) -> bool:
    """A whole tensor may have any shape and type, and one shard among several only its own."""
    if not (info.shards == (info.region,) and 0 <= shard < len(common.shards)):
        return False
    return len(common.shards) == 1 or (info.dtype, info.shape) == (common.dtype, common.shards[shard].shape)


def converted(
    variants: RankVariants, source: TensorSource, root: Any, change: Callable[[Any], Any], result: Any
) -> RankVariants:
    """The variants of the checkpoint that `convert` makes, in which every tensor is whole.

    `change` selects from and renames the tree `root`, and leaves its references to `source` as they are.
    `result` is the changed tree as it will be written.
    """
    common, world_size = change(root), variants.world_size
    written = tensor_refs(result)
    new_names = {ref.name: written[place].name for place, ref in tensor_refs(common).items()}
    by_name: defaultdict[str, list[tuple[Variant, Part]]] = defaultdict(list)
    for variant, part in variants.tensors:
        if variant.name in new_names:
            by_name[variant.name].append((variant, part))
    tensors = []
    for old, entries in by_name.items():
        for numbers, ranks in _ranks_alike([variant.ranks for variant, _ in entries]).items():
            own = RankVariants(world_size, [entries[number] for number in numbers], [])
            seen = with_variants(renamed(source, {old: old}), own, (ranks[0], world_size))
            record = TensorRecord.of(whole_tensor(seen.tensors[old].dtype, seen.tensors[old].shape))
            tensors.append((Variant(new_names[old], 0, ranks, record), Part(seen, old)))
    values = []
    for numbers, ranks in _ranks_alike([variant.ranks for variant in variants.values]).items():
        own = RankVariants(world_size, [], [variants.values[number] for number in numbers])
        theirs = change(with_own_values(root, own, (ranks[0], world_size), path=source.origin))
        values += [
            ValueVariant(at, ranks, msgspec.Raw(data)) for at, data in _differences(common, theirs, [])
        ]
    return RankVariants(world_size, tensors, values)


def _ranks_alike(ranks_of: Sequence[Sequence[int]]) -> dict[tuple[int, ...], list[int]]:
    """Group ranks by the numbers of the variants that they have."""
    numbers: defaultdict[int, list[int]] = defaultdict(list)
    for number, ranks in enumerate(ranks_of):
        for rank in ranks:
            numbers[rank].append(number)
    groups: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for rank in sorted(numbers):
        groups[tuple(numbers[rank])].append(rank)
    return groups


def _differences(common: Any, own: Any, path: list[int]) -> Iterator[tuple[list[int], bytes]]:
    """The plain values of `own` that differ from those of `common`, each as its path and its encoding."""
    if common is own:
        return
    if type(common) in MAPPINGS and type(own) in MAPPINGS and (list(common) == list(own) or tensor_refs(own)):
        for at, key in enumerate(common):
            yield from _differences(common[key], own.get(key, common[key]), [*path, at])
    elif (
        type(common) is type(own) and type(own) in SEQUENCES and len(common) == len(own) and not is_flat(own)
    ):
        for at, pair in enumerate(zip(common, own, strict=True)):
            yield from _differences(*pair, [*path, at])
    elif not tensor_refs(own) and (data := encode_tree(own)) != encode_tree(common):
        yield path, data


def embed(variants: RankVariants) -> str:
    """The variants with their data, as the text under `METADATA_KEY`."""
    entries = []
    for variant, part in variants.tensors:
        info = variant.tensor.info(variant.name)
        array = np.empty(info.shape, info.dtype.carrier)
        part.source.read(plan_reads(part.source, part.name, array))
        entries.append(msgspec.structs.replace(variant, stored=None, data=array.tobytes()))
    return msgspec.json.encode(Variants(variants.world_size, entries, variants.values)).decode()


def extract(text: str, *, path: object) -> RankVariants:
    """The inverse of `embed`."""
    variants, found = parse(text, Variants, what="header", path=path), []
    for variant in variants.entries:
        name, info = variant.name, variant.tensor.info(variant.name, path=path)
        if variant.data is None or len(variant.data) != info.nbytes:
            raise CorruptCheckpointError(f"a rank's own {name!r:.200} has the wrong size", path=path)
        array = np.frombuffer(bytearray(variant.data), info.dtype.carrier).reshape(info.shape)
        found.append((variant, Part(MemorySource({name: info}, {name: array}), name)))
    return RankVariants(variants.world_size, found, variants.values)
