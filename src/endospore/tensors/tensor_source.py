"""`TensorSource`, through which all tensors are read, and `plan_reads`, which reads any region of one."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, Self

import msgspec

from endospore.errors import CorruptCheckpointError
from endospore.tensors.dtypes import Array, DType
from endospore.tensors.lazy import cached_property
from endospore.tensors.region import Region, Shape, cover, pack_grid

MAX_DIMENSIONS = 32
_FEW_SHARDS = 2
_KEPT_ANSWERS = 256
_Cover = tuple[list[tuple[int, Region]], list[Region]]


def is_valid_shape(shape: Shape) -> bool:
    """Whether a shape read from a file is one that an array could have, even an empty array."""
    return (
        len(shape) <= MAX_DIMENSIONS
        and all(length >= 0 for length in shape)
        and math.prod(length or 1 for length in shape) < 1 << 58
    )


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's type, its global shape, and the shards of it that a source holds.

    Shards may overlap, as replicas do, and need not cover the tensor.
    """

    dtype: DType
    shape: Shape
    shards: tuple[Region, ...]

    @cached_property
    def nbytes(self) -> int:
        """The size of the whole tensor."""
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def region(self) -> Region:
        return Region.whole(self.shape)

    @cached_property
    def is_whole(self) -> bool:
        """Whether the first shard is the whole tensor."""
        return bool(self.shards) and self.shards[0] == self.region

    @cached_property
    def local(self) -> tuple[Shape, list[Region]]:
        """For shards kept together in one array: its shape, and each shard's place in it."""
        return pack_grid(self.shards, len(self.shape))

    @cached_property
    def _covers(self) -> dict[Region, _Cover]:
        return {}

    def cover(self, wanted: Region) -> _Cover:
        """`region.cover(wanted, self.shards)`, cached, as many tensors share one `TensorInfo`."""
        if len(self.shards) <= _FEW_SHARDS:
            return cover(wanted, self.shards)
        answers = self._covers
        if (answer := answers.get(wanted)) is None:
            if len(answers) >= _KEPT_ANSWERS:
                answers.clear()
            answer = answers[wanted] = cover(wanted, self.shards)
        return answer


@lru_cache(maxsize=4096)
def whole_tensor(dtype: DType, shape: Shape) -> TensorInfo:
    """The `TensorInfo` of a tensor with one shard, which is all of it. Results are cached and shared."""
    shape = tuple(shape)
    return TensorInfo(dtype, shape, (Region.whole(shape),))


class Read(msgspec.Struct, frozen=True, gc=False):
    """Fill `out` from one shard of a tensor, beginning at `start`, counted from that shard's corner.

    `out` has the tensor's carrier dtype and any strides, and its shape says how much to read.
    """

    name: str
    shard: int
    start: Shape
    out: Array

    @property
    def region(self) -> Region:
        return Region.at(self.start, self.out.shape)


class TensorSource(ABC):
    """Named tensors that can be read by region: a file, a folder, a snapshot, a live model or a peer."""

    tensors: Mapping[str, TensorInfo]
    #: What error messages call this source; usually its path.
    origin: str | None = None

    @abstractmethod
    def read(self, reads: Sequence[Read]) -> None:
        """Carry out the reads, in any order. Several threads may call this at once."""

    def view(self, name: str, shard: int) -> Array | None:
        """The shard itself, in its carrier dtype, if it is in host memory already."""
        return None

    def close(self) -> None:  # noqa: B027 (most sources hold nothing open)
        """Let go of files and connections."""


def plan_reads(source: TensorSource, name: str, out: Array, region: Region | None = None) -> list[Read]:
    """The reads that fill `out` with a region of a tensor, or with all of it. Raises if any is not held."""
    info = source.tensors[name]
    region = region or info.region
    if info.is_whole:
        return [Read(name, 0, region.start, out)]
    return [
        Read(name, shard, piece.relative_to(info.shards[shard]).start, out[piece.relative_to(region).index])
        for shard, piece in require_cover(source, name, region)
    ]


def require_cover(source: TensorSource, name: str, region: Region) -> list[tuple[int, Region]]:
    """Split a region into (shard number, piece). Raises `CorruptCheckpointError` if there is a gap."""
    pieces, gaps = source.tensors[name].cover(region)
    if gaps:
        message = f"no shard holds the elements {gaps[0]} of {name!r}. Is a rank's part missing?"
        raise CorruptCheckpointError(message, path=source.origin, tensors=[name])
    return pieces


class TensorRef(msgspec.Struct, frozen=True, gc=False):
    """Stands for a tensor in a state tree. Tied tensors are several references to one name."""

    name: str
    #: What it was when saved: a torch tensor, a NumPy array or a DTensor.
    kind: Literal["tensor", "array", "dtensor"] = "tensor"


@dataclass(frozen=True)
class Contents:
    """An opened or captured state: a tree of plain values and `TensorRef`s, and the source of its tensors.

    Used in a `with`, it closes the source at the end.
    """

    tree: Any
    source: TensorSource
    format: str = "memory"
    #: Whether the format's checksums cover all of it.
    checksummed: bool = False
    #: Free text that came with the file, such as a safetensors `__metadata__`.
    metadata: Mapping[str, str] = field(default_factory=dict)
    #: Names in the tree that only some of the saving ranks had.
    partial: frozenset[str] = frozenset()
    #: A `formats.native.variants.RankVariants` if the saving ranks differed. It describes the checkpoint as
    #: it was opened, so `select` and `rename` do not update it, and no writer reads it.
    variants: Any = None

    @classmethod
    def flat(cls, source: TensorSource, **details: Any) -> Contents:
        """A dict with one entry for each tensor of the source."""
        return cls({name: TensorRef(name) for name in source.tensors}, source, **details)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.source.close()
