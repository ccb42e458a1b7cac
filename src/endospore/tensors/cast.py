"""Another source's floating-point tensors, converted as they are read."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import replace

import numpy as np

from endospore.errors import CheckpointError, UsageError
from endospore.tensors.dtypes import DTYPES, DType
from endospore.tensors.tensor_source import Read, TensorSource

_ABBREVIATIONS = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def float_dtype(dtype: object) -> DType:
    """A floating-point type, from its name or from NumPy's or torch's object for it."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    found = DTYPES.get(_ABBREVIATIONS.get(name, name))
    if found is None or found.kind != "float":
        choices = ", ".join(name for name, known in DTYPES.items() if known.kind == "float")
        raise UsageError(f"cannot cast to {name!r}. The types are {choices}.")
    return found


class Cast(TensorSource):
    """A source with another's floating-point tensors cast to `dtype`. A value that overflows is an error.

    Scalars, such as step counts and learning rates, and the tensors named in `keep` stay as they are.
    """

    def __init__(self, source: TensorSource, dtype: DType, *, keep: Set[str] = frozenset()) -> None:
        self.origin = source.origin
        self.tensors = {
            name: replace(info, dtype=dtype)
            if info.dtype.kind == "float" and info.shape and name not in keep
            else info
            for name, info in source.tensors.items()
        }
        self._source = source

    def read(self, reads: Sequence[Read]) -> None:
        stored = []
        for read in reads:
            dtype = self._source.tensors[read.name].dtype
            same = dtype is self.tensors[read.name].dtype
            stored.append(
                read
                if same
                else Read(read.name, read.shard, read.start, np.empty(read.out.shape, dtype.carrier))
            )
        self._source.read(stored)
        for read, before in zip(reads, stored, strict=True):
            if before is not read:
                self._convert(before, read)

    def _convert(self, before: Read, after: Read) -> None:
        dtype = self.tensors[after.name].dtype
        values, out = (
            before.out.view(self._source.tensors[after.name].dtype.numpy),
            after.out.view(dtype.numpy),
        )
        with np.errstate(all="ignore"):
            # There is no direct way between two of ml_dtypes' types, and float32 holds them all.
            out[...] = values.astype(np.float32) if values.itemsize < 4 else values
            finite = np.isfinite(out)
            lost = values[:0] if finite.all() else values[~finite & np.isfinite(values)]
        if lost.size:
            message = f"{after.name!r} holds {float(lost[0]):g}, which {dtype} cannot. Choose a wider type."
            raise CheckpointError(message, path=self.origin)
