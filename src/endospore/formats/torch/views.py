"""Tensors as torch stores them: views, with any strides, of storages that lie in one file."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from endospore.errors import CorruptCheckpointError
from endospore.formats.packed import PackedSource
from endospore.storage.location import FileReader
from endospore.tensors.dtypes import DTYPES, Array, DType
from endospore.tensors.region import Region, Shape
from endospore.tensors.stream import BATCH_BYTES
from endospore.tensors.tensor_source import Read, TensorSource, whole_tensor
from endospore.tensors.threads import for_each

#: `expand` makes a tensor larger than its storage. This is by how much, over a whole file.
MAX_EXPANSION_BYTES = 256 << 20

#: The classes by which a pickle names a storage's type. Newer types have only the untyped storage.
STORAGES = {
    "torch.DoubleStorage": DTYPES["float64"],
    "torch.FloatStorage": DTYPES["float32"],
    "torch.HalfStorage": DTYPES["float16"],
    "torch.BFloat16Storage": DTYPES["bfloat16"],
    "torch.LongStorage": DTYPES["int64"],
    "torch.IntStorage": DTYPES["int32"],
    "torch.ShortStorage": DTYPES["int16"],
    "torch.CharStorage": DTYPES["int8"],
    "torch.ByteStorage": DTYPES["uint8"],
    "torch.BoolStorage": DTYPES["bool"],
    "torch.ComplexFloatStorage": DTYPES["complex64"],
    "torch.ComplexDoubleStorage": DTYPES["complex128"],
}
#: For each quantized type: the class of its storage, and the type of the integers in it.
QUANTIZED = {
    "qint8": ("torch.QInt8Storage", DTYPES["int8"]),
    "quint8": ("torch.QUInt8Storage", DTYPES["uint8"]),
    "qint32": ("torch.QInt32Storage", DTYPES["int32"]),
    "quint4x2": ("torch.QUInt4x2Storage", DTYPES["uint8"]),
    "quint2x4": ("torch.QUInt2x4Storage", DTYPES["uint8"]),
}
UNTYPED_STORAGE = "torch.storage.UntypedStorage"


class StorageBytes(NamedTuple):
    """The byte range of a storage in its file, and its CRC-32."""

    stretch: range
    #: 0 if torch did not compute one.
    crc: int = 0


class StridedView(NamedTuple):
    """A tensor as torch stores it. The offset and strides count elements."""

    storage: str
    dtype: DType
    offset: int
    shape: Shape
    strides: Shape
    #: What torch has put off doing to its elements.
    conjugate: bool = False
    negate: bool = False

    @property
    def span(self) -> int:
        """How many elements lie between its first and its last, both included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))


class StridedSource(TensorSource):
    """Tensors with any strides, in storages of one file, and the small arrays from inside its pickle."""

    def __init__(
        self,
        reader: FileReader,
        found: Mapping[str, StridedView | Array],
        storages: Mapping[str, StorageBytes],
        *,
        big_endian: bool,
    ) -> None:
        self.origin = reader.origin
        self._reader, self._found, self._big_endian = reader, found, big_endian
        self._offsets: dict[str, int] = {}
        tensors = self.tensors = {}
        expansion = 0
        for name, view in found.items():
            tensors[name] = whole_tensor(DTYPES[view.dtype.name], view.shape)
            if isinstance(view, StridedView):
                size, stretch = (
                    view.dtype.itemsize,
                    storages.get(view.storage, StorageBytes(range(0))).stretch,
                )
                if view.span and (view.offset + view.span) * size > len(stretch):
                    message = f"the storage of {name!r} is missing or too small"
                    raise CorruptCheckpointError(message, path=self.origin, tensors=[name])
                self._offsets[name] = stretch.start + view.offset * size
                expansion += max(0, tensors[name].nbytes - view.span * size)
        if expansion > MAX_EXPANSION_BYTES:
            raise ValueError(
                f"its expanded tensors exceed their storages by over {MAX_EXPANSION_BYTES} bytes"
            )
        packed = {name: tensors[name] for name, view in found.items() if _is_packed(view) and not big_endian}
        self._packed = PackedSource(reader, packed, self._offsets)

    def read(self, reads: Sequence[Read]) -> None:
        self._packed.read([read for read in reads if read.name in self._packed.tensors])
        for_each(self._read_other, [read for read in reads if read.name not in self._packed.tensors])

    def _read_other(self, read: Read) -> None:
        view = self._found[read.name]
        if isinstance(view, StridedView):
            self._read_strided(self._offsets[read.name], view, read.region, read.out)
        else:
            read.out[...] = view[read.region.index]

    def _read_strided(self, base: int, view: StridedView, region: Region, out: Array) -> None:
        """Read a region of a strided tensor, halving it until each part spans at most `BATCH_BYTES`."""
        if not region.size:
            return
        reaches = [(length - 1) * stride for length, stride in zip(region.shape, view.strides, strict=True)]
        span = sum(reaches) + 1
        if span * out.itemsize > BATCH_BYTES:
            dim = reaches.index(max(reaches))
            low, high = region.start[dim], region.stop[dim]
            for half in (
                region.narrow(dim, low, (low + high) // 2),
                region.narrow(dim, (low + high) // 2, high),
            ):
                self._read_strided(base, view, half, out[half.relative_to(region).index])
            return
        first = sum(start * stride for start, stride in zip(region.start, view.strides, strict=True))
        scratch = np.empty(span, out.dtype)
        self._reader.read_into(base + first * out.itemsize, [scratch])
        if self._big_endian:
            scratch.view(np.uint16 if view.dtype.name.endswith("complex32") else out.dtype).byteswap(
                inplace=True
            )
        if view.conjugate:
            np.conjugate(scratch, out=scratch)
        if view.negate:
            np.negative(scratch.view(view.dtype.numpy), out=scratch.view(view.dtype.numpy))
        out[...] = np.ndarray(out.shape, out.dtype, scratch, 0, [s * out.itemsize for s in view.strides])

    def close(self) -> None:
        self._reader.close()


def _is_packed(view: StridedView | Array) -> bool:
    return (
        isinstance(view, StridedView)
        and not (view.conjugate or view.negate)
        and all(
            length == 1 or stride == math.prod(view.shape[dim + 1 :])
            for dim, (length, stride) in enumerate(zip(view.shape, view.strides, strict=True))
        )
    )
