"""A source whose shards are held several times over, and whose copies must agree."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from operator import add
from typing import NamedTuple

import numpy as np

from endospore.errors import CorruptCheckpointError
from endospore.tensors.assembly import Part
from endospore.tensors.dtypes import Array
from endospore.tensors.region import Region
from endospore.tensors.stream import BATCH_BYTES
from endospore.tensors.tensor_source import Read, TensorInfo, TensorSource, plan_reads
from endospore.tensors.threads import for_each


class ReplicaHolder(NamedTuple):
    """One copy of a region of a tensor, and where it is stored."""

    region: Region
    #: Where that region is. Its offset counts from the corner of the part's tensor.
    part: Part
    #: What messages call it.
    label: str

    def plan(self, region: Region, out: Array) -> list[Read]:
        start = region.relative_to(self.region).start
        start = start if self.part.offset is None else tuple(map(add, start, self.part.offset))
        return plan_reads(self.part.source, self.part.name, out, Region.at(start, region.shape))


class ReplicatedSource(TensorSource):
    """Reads each region from its first holder.

    For the names in `compared`, the other holders are read too, and a difference raises
    `CorruptCheckpointError`.
    """

    def __init__(
        self,
        tensors: Mapping[str, TensorInfo],
        holders: Mapping[str, Sequence[ReplicaHolder]],
        compared: Set[str],
        *,
        owns: Iterable[TensorSource],
        origin: str,
    ) -> None:
        self.origin = origin
        self._holders, self._compared, self._owned = holders, compared, list(owns)
        self._serving: dict[str, list[ReplicaHolder]] = {}
        shards = self.tensors = {}
        for name, info in tensors.items():
            first: dict[Region, ReplicaHolder] = {}
            for holder in holders[name]:
                first.setdefault(holder.region, holder)
            self._serving[name] = list(first.values())
            shards[name] = TensorInfo(info.dtype, info.shape, tuple(first))

    def read(self, reads: Sequence[Read]) -> None:
        by_source: dict[TensorSource, list[Read]] = {}
        comparisons: list[tuple[ReplicaHolder, ReplicaHolder, Region, Array]] = []
        for read in reads:
            serving = self._serving[read.name][read.shard]
            region = Region.at(tuple(map(add, serving.region.start, read.start)), read.out.shape)
            by_source.setdefault(serving.part.source, []).extend(serving.plan(region, read.out))
            for other in self._holders[read.name] if read.name in self._compared else ():
                if other is not serving and (common := region.intersect(other.region)):
                    for piece in common.split(BATCH_BYTES // read.out.itemsize):
                        comparisons.append((serving, other, piece, read.out[piece.relative_to(region).index]))
        for source, planned in by_source.items():
            source.read(planned)
        for_each(lambda comparison: self._compare(*comparison), comparisons)

    def _compare(self, serving: ReplicaHolder, other: ReplicaHolder, region: Region, served: Array) -> None:
        copy = np.empty(region.shape, served.dtype)
        other.part.source.read(other.plan(region, copy))
        bits = f"u{min(served.itemsize, 8)}"  # so that a NaN equals itself
        if not np.array_equal(np.atleast_1d(copy).view(bits), np.ascontiguousarray(served).view(bits)):
            name = serving.part.name
            raise CorruptCheckpointError(
                f"{serving.label} and {other.label} should hold replicas of {name!r}, but they disagree. "
                "Are the strategy and all files from one step? Without `verify`, the first is used.",
                path=self.origin,
                tensors=[name],
            )

    def close(self) -> None:
        for source in self._owned:
            source.close()
