"""`open`: a checkpoint whose tensors are read only when they are indexed."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from endospore.api import live
from endospore.api.live import Arrays
from endospore.api.loading import open_selected
from endospore.checkpoint.materialize import NumpyValues
from endospore.checkpoint.selection import Rename, Select, Selection
from endospore.errors import UsageError
from endospore.formats.options import Options
from endospore.storage.locate import locate
from endospore.storage.location import PathLike
from endospore.tensors import tree
from endospore.tensors.region import Region, Shape
from endospore.tensors.tensor_source import Contents, TensorRef, plan_reads, require_cover


def open(
    path: PathLike,
    *,
    arrays: Arrays = None,
    key: bytes | None = None,
    cipher: str | None = None,
    select: Select | None = None,
    rename: Rename | None = None,
    verify: bool = True,
    format: str | None = None,
    strategy: PathLike | None = None,
) -> Checkpoint:
    """Open a checkpoint without reading its tensors, and without importing torch until one is read.

    The options are those of `load`. Close the result, or use it in a `with`.

        with endospore.open("run/step-400") as checkpoint:
            rows = checkpoint["model.embed.weight"][:10]
    """
    options = live.as_this_rank(
        Options(key=key, cipher=cipher, verify=verify, format=format, strategy=strategy)
    )
    location, values = locate(path), live.values(arrays)
    return Checkpoint(str(location), open_selected(location, options, Selection(select, rename)), values)


class Checkpoint(Mapping[str, "StoredTensor"]):
    """What `open` returns: a mapping from dotted names to the tensors in a checkpoint.

    Attributes:
        path: An absolute path or a URL.
        format: The name of its format, as `format=` takes it.
        checksummed: Whether checksums cover all of its values.
        metadata: Free text that came with it, such as a safetensors file's `__metadata__`.
    """

    path: str
    format: str
    checksummed: bool
    metadata: Mapping[str, str]

    def __init__(self, path: str, contents: Contents, values: NumpyValues) -> None:
        self.path = path
        self.format = contents.format
        self.checksummed = contents.checksummed
        self.metadata = contents.metadata
        self._contents = contents
        self._values = values
        self._refs = tree.tensor_refs(contents.tree)
        self._closed = False

    @property
    def tree(self) -> Any:
        """The saved state, with a `StoredTensor` for each tensor, and torch's dtypes and devices by name."""
        values = NumpyValues()
        return tree.transform(
            self._contents.tree,
            lambda leaf: StoredTensor(self, leaf) if type(leaf) is TensorRef else values.symbol(leaf),
            values.record,
        )

    def __getitem__(self, name: str) -> StoredTensor:
        return StoredTensor(self, self._refs[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._refs)

    def __len__(self) -> int:
        return len(self._refs)

    def close(self) -> None:
        """Let go of its files. Tensors that have been read stay valid."""
        self._closed = True
        self._contents.source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}, {self.format}, {len(self)} tensors>"


class StoredTensor:
    """A tensor in an open checkpoint. Index it with integers, slices and `...` to read just that part.

    Attributes:
        name: The name that its elements are stored under, which tied tensors share.
        dtype: torch's name for its type, such as `"bfloat16"`.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int

    def __init__(self, checkpoint: Checkpoint, ref: TensorRef) -> None:
        info = checkpoint._contents.source.tensors[ref.name]
        self.name = ref.name
        self.dtype = info.dtype.name
        self.shape = info.shape
        self.nbytes = info.nbytes
        self._shards = info.shards
        self._checkpoint = checkpoint
        self._kind = ref.kind

    @property
    def shards(self) -> tuple[tuple[slice, ...], ...]:
        """The parts that it is stored in, each as the index that reads it."""
        return tuple(tuple(map(slice, shard.start, shard.stop)) for shard in self._shards)

    def read(self) -> Any:
        """The whole tensor."""
        return self[...]

    def __getitem__(self, index: Any) -> Any:
        checkpoint = self._checkpoint
        if checkpoint._closed:
            raise UsageError(f"{checkpoint.path} has been closed. Read tensors inside the `with` block.")
        source = checkpoint._contents.source
        dtype = source.tensors[self.name].dtype
        region, within = _bounds(index, self.shape)
        require_cover(source, self.name, region)
        array = np.empty(region.shape, dtype.carrier)
        source.read(plan_reads(source, self.name, array, region))
        return checkpoint._values.tensor(np.require(array[within], requirements="C"), dtype, self._kind)

    def __repr__(self) -> str:
        return f"<StoredTensor {self.name!r}, {self.dtype} {self.shape}>"


def _bounds(index: Any, shape: Shape) -> tuple[Region, tuple[Any, ...]]:
    """The smallest region that holds what an index selects, and the index to apply to that region."""
    items = list(index) if isinstance(index, tuple) else [index]
    at = next((at for at, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [slice(None)] * (len(shape) - len(items) + (at < len(items)))
    if len(items) > len(shape):
        raise IndexError(f"too many indices for a tensor of shape {shape}")
    start, stop = [], []
    within: list[Any] = []
    for item, length in zip(items, shape, strict=True):
        if isinstance(item, slice):
            taken = range(length)[item]
            within.append(slice(None, None, taken.step if len(taken) > 1 else None))
        elif hasattr(item, "__index__") and not isinstance(item, bool):
            if not -length <= operator.index(item) < length:
                raise IndexError(f"index {item} is out of range for a dimension of {length}")
            taken = range(length)[item:][:1]
            within.append(0)
        else:
            raise UsageError(f"a stored tensor takes integers, slices and ..., not {type(item).__name__}")
        start.append(min(taken[0], taken[-1]) if taken else 0)
        stop.append(max(taken[0], taken[-1]) + 1 if taken else 0)
    return Region(tuple(start), tuple(stop)), (*within, ...)
