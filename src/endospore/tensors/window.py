"""Regions of another source's tensors, each as a whole tensor: what one rank's file is written from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import add

from endospore.tensors.dtypes import Array
from endospore.tensors.region import Region, pack_grid
from endospore.tensors.tensor_source import Read, TensorSource, plan_reads, whole_tensor


class Windows(TensorSource):
    """A source whose tensors are slices of another's.

    `windows` maps each new name to a tensor of `source` and a grid of its regions, which are joined without
    gaps.
    """

    def __init__(self, source: TensorSource, windows: Mapping[str, tuple[str, Sequence[Region]]]) -> None:
        self.origin = source.origin
        self._source, self._windows = source, windows
        self._places: dict[str, list[Region]] = {}
        tensors = self.tensors = {}
        for name, (inner, regions) in windows.items():
            info = source.tensors[inner]
            shape, self._places[name] = pack_grid(regions, len(info.shape))
            tensors[name] = whole_tensor(info.dtype, shape)

    def view(self, name: str, shard: int) -> Array | None:
        inner, regions = self._windows[name]
        held = self._source.view(inner, 0) if self._source.tensors[inner].is_whole else None
        return held[regions[0].index] if held is not None and len(regions) == 1 else None

    def read(self, reads: Sequence[Read]) -> None:
        planned: list[Read] = []
        for read in reads:
            (inner, regions), wanted = self._windows[read.name], read.region
            for region, place in zip(regions, self._places[read.name], strict=True):
                if piece := wanted.intersect(place):
                    start = tuple(map(add, region.start, piece.relative_to(place).start))
                    out = read.out[piece.relative_to(wanted).index]
                    planned += plan_reads(self._source, inner, out, Region.at(start, piece.shape))
        self._source.read(planned)
