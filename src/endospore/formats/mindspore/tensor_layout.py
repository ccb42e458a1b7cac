"""Which part of a tensor each rank holds, under one of MindSpore's layouts."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate

from endospore.tensors.lazy import cached_property
from endospore.tensors.region import Region, Shape

MAX_RANKS = 1 << 16
MAX_FIELDS = 1 << 12


@dataclass(frozen=True)
class TensorLayout:
    """One parameter's layout within a pipeline stage. Methods raise `ValueError` if a shape does not fit."""

    #: The ranks of a stage, as a grid. Under pipeline parallelism alone it is empty, and a stage is one rank.
    dev_matrix: tuple[int, ...]
    #: For each dimension, the axes of the grid that cut it, counted from the right; the first is the slowest.
    tensor_map: tuple[tuple[int, ...], ...]
    #: Into how many further parts the replicas cut dimension 0. -1 is one for each, and 0 is off.
    opt_weight_shard_size: int = 0
    #: The rows of each part of dimension 0, if they are uneven.
    param_split_shape: tuple[int, ...] = ()
    indices_offset: tuple[int, ...] = ()
    #: If not 0, the rows are this many equal groups, and each group is cut by itself.
    field: int = 0

    def __post_init__(self) -> None:
        grid, used = self.dev_matrix, [axis for axes in self.tensor_map for axis in axes]
        if len(grid) > 32 or min(grid, default=1) < 1 or self.ranks > MAX_RANKS:
            raise ValueError(f"the device matrix {list(grid)!s:.80} must give from 1 to {MAX_RANKS} ranks")
        if len(set(used)) < len(used) or not all(0 <= axis < len(grid) for axis in used):
            raise ValueError(f"the tensor map {used!s:.80} must name distinct axes of {list(grid)}")
        if self.opt_weight_shard_size < -1 or self._replicas % self.optimizer_parts:
            raise ValueError(
                f"{self._replicas} replicas cannot share {self.opt_weight_shard_size} optimizer shards"
            )
        if self.param_split_shape and (len(self.param_split_shape),) != self._cuts[:1]:
            raise ValueError("param_split_shape must have one length for each part of dimension 0")
        if min(self.param_split_shape, default=0) < 0 or not 0 <= self.field <= MAX_FIELDS:
            raise ValueError(f"lengths cannot be negative, and the limit for field is {MAX_FIELDS}")

    @cached_property
    def ranks(self) -> int:
        return math.prod(self.dev_matrix)

    @cached_property
    def _cuts(self) -> tuple[int, ...]:
        return tuple(math.prod(self.dev_matrix[~axis] for axis in axes) for axes in self.tensor_map)

    @cached_property
    def _replicas(self) -> int:
        return self.ranks // math.prod(self._cuts)

    @cached_property
    def _spare_axes(self) -> list[int]:
        used = {axis for axes in self.tensor_map for axis in axes}
        return [axis for axis in reversed(range(len(self.dev_matrix))) if axis not in used]

    @property
    def optimizer_parts(self) -> int:
        return self._replicas if self.opt_weight_shard_size == -1 else self.opt_weight_shard_size or 1

    @property
    def opt_weight_shard_step(self) -> int:
        """The mean distance between replicas, which strategy files repeat beside the size."""
        if not self.opt_weight_shard_size:
            return 0
        span = sum((self.dev_matrix[~axis] - 1) * self._stride(axis) for axis in self._spare_axes)
        return max(1, span // max(1, self._replicas - 1))

    @property
    def slices(self) -> int:
        """How many different slices the ranks hold between them."""
        return math.prod(self._cuts) * self.optimizer_parts

    def _stride(self, axis: int) -> int:
        return math.prod(self.dev_matrix[len(self.dev_matrix) - axis :])

    def _position(self, rank: int, axes: Iterable[int]) -> int:
        position = 0
        for axis in axes:
            length = self.dev_matrix[~axis]
            position = position * length + rank // self._stride(axis) % length
        return position

    def slice_of(self, rank: int) -> tuple[int, ...]:
        """The index of a rank's slice along each dimension, then that of its optimizer shard.

        Two ranks are replicas if their results are equal.
        """
        parts = [self._position(rank, axes) for axes in self.tensor_map]
        return (*parts, self._position(rank, self._spare_axes) % self.optimizer_parts)

    @cached_property
    def groups(self) -> tuple[tuple[int, ...], ...]:
        """The ranks of a stage, counted from 0, in groups that hold the same slice."""
        found: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for rank in range(self.ranks):
            found[self.slice_of(rank)].append(rank)
        return tuple(map(tuple, found.values()))

    def _check_dimensions(self, shape: Shape) -> None:
        if len(shape) != len(self.tensor_map) and (math.prod(self._cuts) > 1 or not shape):
            raise ValueError(
                f"the tensor map has {len(self.tensor_map)} dimensions, and the shape is {shape}"
            )

    def whole_shape(self, held: Shape) -> Shape:
        """The shape of the tensor of which a rank holds a slice of this shape."""
        if self.slices == 1:
            return held
        self._check_dimensions(held)
        shape = [length * cuts for length, cuts in zip(held, self._cuts + (1,) * len(held), strict=False)]
        shape[0] = sum(self.param_split_shape) if self.param_split_shape else shape[0] * self.optimizer_parts
        return tuple(shape)

    def regions(self, shape: Shape, rank: int) -> list[Region]:
        """The regions of a tensor that a rank holds: one, or with `field` several, stored end to end."""
        region = Region.whole(shape)
        if self.slices == 1:
            return [region]
        self._check_dimensions(shape)
        *parts, shard = self.slice_of(rank)
        cuts = self._cuts or (1,)
        for dim in range(1, min(len(cuts), len(shape))):
            length = _divide(shape[dim], cuts[dim], f"dimension {dim} of {shape}")
            region = region.narrow(dim, parts[dim] * length, (parts[dim] + 1) * length)
        part, fields = parts[0] if parts else 0, self.field or 1
        lengths = self.param_split_shape or (_divide(shape[0], cuts[0], f"dimension 0 of {shape}"),) * cuts[0]
        if sum(lengths) != shape[0]:
            raise ValueError(f"param_split_shape adds up to {sum(lengths)} rows, and the shape is {shape}")
        run = _divide(lengths[part], fields, f"a part of {lengths[part]} rows")
        before = _divide(sum(lengths[:part]), fields, "the rows of the parts")
        rows = _divide(lengths[part], self.optimizer_parts, f"a part of {lengths[part]} rows")
        # The part is `fields` runs of rows. The rank's optimizer shard is a stretch of them, laid end to end.
        found = []
        for index, at in enumerate(accumulate([run] * (fields - 1), initial=0)):
            low, high = max(at, shard * rows), min(at + run, (shard + 1) * rows)
            if low < high:
                start = index * (shape[0] // fields) + before + low - at
                found.append(region.narrow(0, start, start + high - low))
        return found or [region.narrow(0, 0, 0)]


def _divide(length: int, parts: int, what: str) -> int:
    if length % parts:
        raise ValueError(f"{what} cannot be cut into {parts} equal parts")
    return length // parts


def assign_to_ranks(groups: Mapping[str, Iterable[Iterable[int]]], copies: int = 1) -> dict[int, set[str]]:
    """Choose the names that each rank saves, so that each slice is saved by `copies` of its replicas.

    `groups` has, for each name, the groups of ranks that hold the same slice. A group's ranks take names in
    turn.
    """
    names_of: defaultdict[tuple[int, ...], list[str]] = defaultdict(list)
    for name in sorted(groups):
        for group in groups[name]:
            names_of[tuple(group)].append(name)
    saved: defaultdict[int, set[str]] = defaultdict(set)
    for ranks, names in names_of.items():
        for turn, name in enumerate(names):
            for copy in range(min(copies, len(ranks))):
                saved[ranks[(turn + copy) % len(ranks)]].add(name)
    return dict(saved)
