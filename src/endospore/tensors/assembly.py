"""One source put together from the shards of others: a folder of files, a renaming, a rank's share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import add
from typing import Protocol

import msgspec

from endospore.tensors.dtypes import Array
from endospore.tensors.region import Region, Shape
from endospore.tensors.tensor_source import Read, TensorInfo, TensorSource


class Part(msgspec.Struct, frozen=True):
    """Where one shard of an assembly really is: in shard `shard` of tensor `name` of another source."""

    source: TensorSource
    name: str
    shard: int = 0
    #: Where it begins in that shard, if it is only a region of it.
    offset: Shape | None = None


class Parts(Protocol):
    """Gives the `Part` for each shard number of a tensor. A list will do."""

    def __getitem__(self, shard: int, /) -> Part: ...


class SameShards(msgspec.Struct, frozen=True):
    """The `Parts` of a tensor that is the tensor `name` of another source, shard for shard."""

    source: TensorSource
    name: str

    def __getitem__(self, shard: int) -> Part:
        return Part(self.source, self.name, shard)


class Assembly(TensorSource):
    """A source whose tensors have one `Part` for each of their shards. It closes the sources it `owns`."""

    def __init__(
        self,
        tensors: Mapping[str, TensorInfo],
        parts: Mapping[str, Parts],
        *,
        owns: Iterable[TensorSource] = (),
        origin: str | None = None,
    ) -> None:
        self.tensors = tensors
        self.origin = origin
        self._parts = parts
        self._owned = list(owns)

    def view(self, name: str, shard: int) -> Array | None:
        part = self._parts[name][shard]
        held = part.source.view(part.name, part.shard)
        if held is None or part.offset is None:
            return held
        return held[Region.at(part.offset, self.tensors[name].shards[shard].shape).index]

    def read(self, reads: Sequence[Read]) -> None:
        by_source: defaultdict[TensorSource, list[Read]] = defaultdict(list)
        for read in reads:
            part = self._parts[read.name][read.shard]
            start = read.start if part.offset is None else tuple(map(add, read.start, part.offset))
            by_source[part.source].append(Read(part.name, part.shard, start, read.out))
        for source, forwarded in by_source.items():
            source.read(forwarded)

    def close(self) -> None:
        for source in self._owned:
            source.close()


def renamed(source: TensorSource, names: Mapping[str, str]) -> Assembly:
    """Some tensors of a source under other names; `names` maps the new to the old. It owns the source."""
    tensors = {new: source.tensors[old] for new, old in names.items()}
    parts = {new: SameShards(source, old) for new, old in names.items()}
    return Assembly(tensors, parts, owns=[source], origin=source.origin)
