"""The tensors that some ranks of a group held under a name where the lowest rank held another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np

from endospore.errors import CorruptCheckpointError
from endospore.formats.native.codec import TensorRecord, parse
from endospore.tensors.assembly import Assembly, Part, Parts, SameShards
from endospore.tensors.memory import MemorySource
from endospore.tensors.tensor_source import Read, TensorInfo, TensorSource
from endospore.tensors.tree import unique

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


class Variants(msgspec.Struct):
    world_size: int
    entries: list[Variant]


def with_variants(
    source: TensorSource,
    world_size: int,
    variants: Sequence[tuple[Variant, Part]],
    reader: tuple[int, int] | Literal["all"] | None,
) -> TensorSource:
    """A source as `reader` is to see it: see `Options.reader`. The result owns `source`."""
    if reader is None or (reader != "all" and reader[1] != world_size):
        return source
    tensors = dict(source.tensors)
    parts: dict[str, Parts] = {name: SameShards(source, name) for name in tensors}
    listed: dict[str, list[Part]] = {}
    for variant, part in variants:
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


def embed(world_size: int, variants: Sequence[tuple[Variant, Part]]) -> str:
    """The variants with their data, as the text under `METADATA_KEY`."""
    entries = []
    for variant, part in variants:
        info = variant.tensor.info(variant.name)
        array = np.empty(info.shape, info.dtype.carrier)
        part.source.read([Read(part.name, 0, info.region.start, array)])
        entries.append(msgspec.structs.replace(variant, stored=None, data=array.tobytes()))
    return msgspec.json.encode(Variants(world_size, entries)).decode()


def extract(text: str, *, path: object) -> tuple[int, list[tuple[Variant, Part]]]:
    """The inverse of `embed`."""
    variants, found = parse(text, Variants, what="header", path=path), []
    for variant in variants.entries:
        name, info = variant.name, variant.tensor.info(variant.name, path=path)
        if variant.data is None or len(variant.data) != info.nbytes:
            raise CorruptCheckpointError(f"a rank's own {name!r:.200} has the wrong size", path=path)
        array = np.frombuffer(bytearray(variant.data), info.dtype.carrier).reshape(info.shape)
        found.append((variant, Part(MemorySource({name: info}, {name: array}), name)))
    return variants.world_size, found
