"""Rectangular regions of a tensor, and the operations on them that resharding needs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from operator import add, sub
from types import EllipsisType
from typing import TypeAlias

import msgspec

Shape: TypeAlias = tuple[int, ...]


class Region(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The elements from `start` up to, but not including, `stop` along every dimension."""

    start: Shape
    stop: Shape

    @classmethod
    def whole(cls, shape: Shape) -> Region:
        return cls((0,) * len(shape), shape)

    @classmethod
    def at(cls, start: Shape, shape: Shape) -> Region:
        return cls(start, tuple(map(add, start, shape)))

    @property
    def shape(self) -> Shape:
        return tuple(map(sub, self.stop, self.start))

    @property
    def size(self) -> int:
        return math.prod(map(sub, self.stop, self.start))

    @property
    def index(self) -> tuple[slice | EllipsisType, ...]:
        """The subscript that takes this region from an array as a view, even with no dimensions."""
        return (*map(slice, self.start, self.stop), ...)

    def __str__(self) -> str:
        return "[" + ", ".join(f"{a}:{b}" for a, b in zip(self.start, self.stop, strict=True)) + "]"

    def fits(self, shape: Shape) -> bool:
        """Whether this is a well-formed region of a tensor of that shape."""
        return len(self.start) == len(self.stop) == len(shape) and all(
            0 <= a <= b <= n for a, b, n in zip(self.start, self.stop, shape, strict=True)
        )

    def relative_to(self, outer: Region) -> Region:
        """The same elements, counted from the corner of `outer`."""
        return Region(tuple(map(sub, self.start, outer.start)), tuple(map(sub, self.stop, outer.start)))

    def intersect(self, other: Region) -> Region | None:
        """The elements in both, or None if there are none."""
        start, stop = tuple(map(max, self.start, other.start)), tuple(map(min, self.stop, other.stop))
        return Region(start, stop) if all(a < b for a, b in zip(start, stop, strict=True)) else None

    def subtract(self, other: Region) -> list[Region]:
        """Disjoint regions that hold the elements not in `other`."""
        common = self.intersect(other)
        if common is None:
            return [self]
        pieces, rest = [], self
        for dim, (start, stop) in enumerate(zip(common.start, common.stop, strict=True)):
            if rest.start[dim] < start:
                pieces.append(rest.narrow(dim, rest.start[dim], start))
            if stop < rest.stop[dim]:
                pieces.append(rest.narrow(dim, stop, rest.stop[dim]))
            rest = rest.narrow(dim, start, stop)
        return pieces

    def narrow(self, dim: int, start: int, stop: int) -> Region:
        """This region with other bounds along one dimension."""
        return Region(
            (*self.start[:dim], start, *self.start[dim + 1 :]),
            (*self.stop[:dim], stop, *self.stop[dim + 1 :]),
        )

    def span(self, shape: Shape) -> tuple[int, int]:
        """The C-order positions of the first element and just past the last, in a tensor of that shape."""
        first = last = 0
        for start, stop, length in zip(self.start, self.stop, shape, strict=True):
            first, last = first * length + start, last * length + stop - 1
        return first, last + 1

    def split(self, limit: int, within: Shape | None = None) -> Iterator[Region]:
        """Cut into regions of at most `limit` elements, in C order.

        With `within`, the limit is on each piece's span in a tensor of that shape, gaps included.
        """
        if self.size == 0:
            return
        first, stop = (0, self.size) if within is None else self.span(within)
        if stop - first <= limit:
            yield self
            return
        dim = next(dim for dim, length in enumerate(self.shape) if length > 1)
        step = max(1, limit // math.prod((within or self.shape)[dim + 1 :]))
        for start in range(self.start[dim], self.stop[dim], step):
            yield from self.narrow(dim, start, min(start + step, self.stop[dim])).split(limit, within)


def cover(wanted: Region, held: Sequence[Region]) -> tuple[list[tuple[int, Region]], list[Region]]:
    """Split `wanted` among the regions in `held`. Where those overlap, the earlier one is used.

    Returns disjoint pieces, each after the index of the region that holds it, and the gaps that none holds.
    """
    pieces: list[tuple[int, Region]] = []
    gaps = [wanted] if wanted.size else []
    for index, region in enumerate(held):
        if not gaps:
            break
        pieces += [(index, piece) for gap in gaps if (piece := gap.intersect(region))]
        gaps = [rest for gap in gaps for rest in gap.subtract(region)]
    return pieces, gaps


def regions_of_span(shape: Shape, first: int, stop: int) -> Iterator[Region]:
    """The few regions that hold the C-order positions from `first` to `stop`, in that order."""
    if not shape and first < stop:
        yield Region((), ())
        return
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while first < stop:
        corner = tuple(first // stride % length for stride, length in zip(strides, shape, strict=True))
        dim = next(d for d, stride in enumerate(strides) if first % stride == 0 and first + stride <= stop)
        count = min(shape[dim] - corner[dim], (stop - first) // strides[dim])
        yield Region.at(corner, (*(1,) * dim, count, *shape[dim + 1 :]))
        first += count * strides[dim]


def pack_grid(shards: Sequence[Region], ndim: int) -> tuple[Shape, list[Region]]:
    """Pack a grid of regions together with no gaps. Returns the packed shape and each region's place in it.

    This is how one rank keeps a strided shard in a single local tensor.
    """
    offsets: list[dict[tuple[int, int], int]] = [{} for _ in range(ndim)]
    shape = [0] * ndim
    for dim in range(ndim):
        for start, stop in sorted({(shard.start[dim], shard.stop[dim]) for shard in shards}):
            offsets[dim][start, stop] = shape[dim]
            shape[dim] += stop - start
    corners = [tuple(offsets[d][shard.start[d], shard.stop[d]] for d in range(ndim)) for shard in shards]
    return tuple(shape), [Region.at(c, shard.shape) for c, shard in zip(corners, shards, strict=True)]
