"""Statistics of a checkpoint's tensors, and the differences between two checkpoints, in bounded memory."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from endospore.formats.flatten import Flat
from endospore.formats.native.codec import encode_tree
from endospore.tensors import tree
from endospore.tensors.dtypes import Array
from endospore.tensors.region import Region
from endospore.tensors.tensor_source import Contents, TensorSource, plan_reads, require_cover
from endospore.tensors.threads import for_each

T = TypeVar("T")

_PIECE_ELEMENTS = 1 << 19


def _values(source: TensorSource, name: str, region: Region) -> Array:
    dtype = source.tensors[name].dtype
    out = np.empty(region.shape, dtype.carrier)
    source.read(plan_reads(source, name, out, region))
    return out.reshape(-1).view(dtype.numpy)


def _widened(values: Array) -> Array:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _piecewise(
    source: TensorSource, names: Iterable[str], work: Callable[[str, Region], T]
) -> dict[str, list[T]]:
    """Call `work` on small regions of each named tensor, on several threads. Returns its results by name."""
    pieces = []
    for name in names:
        require_cover(source, name, source.tensors[name].region)
        pieces += [(name, region) for region in source.tensors[name].region.split(_PIECE_ELEMENTS)]
    done: dict[int, T] = {}

    def take(index: int) -> None:
        with np.errstate(all="ignore"):
            done[index] = work(*pieces[index])

    for_each(take, range(len(pieces)))
    results: defaultdict[str, list[T]] = defaultdict(list)
    for index, (name, _) in enumerate(pieces):
        results[name].append(done[index])
    return results


@dataclass(frozen=True)
class Statistics:
    """Counts of a tensor's elements, and the range and mean of the finite ones (of `abs` if complex)."""

    nans: int
    infinities: int
    finite: int
    min: float | None = None
    max: float | None = None
    mean: float | None = None


def statistics(source: TensorSource) -> dict[str, Statistics]:
    """Read each tensor and measure it. Empty tensors and packed types, such as int4, are left out."""

    def measure(name: str, region: Region) -> Statistics:
        values = _widened(_values(source, name, region))
        values = np.abs(values) if values.dtype.kind == "c" else values
        finite = values if (mask := np.isfinite(values)).all() else values[mask]
        nans = 0 if finite is values else int(np.isnan(values).sum())
        summary = map(float, (finite.min(), finite.max(), finite.mean())) if finite.size else ()
        return Statistics(nans, values.size - finite.size - nans, finite.size, *summary)

    def combine(parts: list[Statistics]) -> Statistics:
        finite = sum(part.finite for part in parts)
        return Statistics(
            sum(part.nans for part in parts),
            sum(part.infinities for part in parts),
            finite,
            min((part.min for part in parts if part.min is not None), default=None),
            max((part.max for part in parts if part.max is not None), default=None),
            sum(part.mean * (part.finite / finite) for part in parts if part.mean) if finite else None,
        )

    names = [
        n
        for n, info in source.tensors.items()
        if info.dtype.kind != "opaque" and not info.dtype.name.endswith("complex32")
    ]
    return {name: combine(parts) for name, parts in _piecewise(source, names, measure).items()}


@dataclass(frozen=True)
class Difference:
    """One name at which two states differ. `values` is for tensors, and `value` for a plain value."""

    name: str
    kind: Literal["only-left", "only-right", "shape", "dtype", "values", "value"]
    left: str | None = None
    right: str | None = None
    #: For `values`: how many elements are outside the tolerance, of how many, and the largest gap.
    count: int | None = None
    size: int | None = None
    max_abs: float | None = None


def differences(
    left: Contents, right: Contents, *, rtol: float = 0, atol: float = 0, dtypes: bool = True
) -> tuple[list[Difference], int]:
    """What differs between two states, by dotted name, and how many names they have between them.

    A number equals a tensor with no dimensions, and a NaN another. The tolerances apply to floating-point
    elements, which may be `atol + rtol * abs(right)` apart. Without `dtypes`, only the values count.
    """
    (a, plain_a), (b, plain_b) = _entries(left), _entries(right)
    names = list(dict.fromkeys([*a.tensors, *plain_a, *b.tensors, *plain_b]))
    found: dict[str, Difference] = {}
    comparable = []
    for name in names:
        one, other = a.tensors.get(name), b.tensors.get(name)
        if one and other:
            opaque = "opaque" in (one.dtype.kind, other.dtype.kind)
            if one.shape != other.shape:
                found[name] = Difference(name, "shape", str(one.shape), str(other.shape))
            elif one.dtype is not other.dtype and (dtypes or opaque):
                found[name] = Difference(name, "dtype", one.dtype.name, other.dtype.name)
            else:
                comparable.append(name)
        elif not (other or name in plain_b):
            found[name] = Difference(name, "only-left")
        elif not (one or name in plain_a):
            found[name] = Difference(name, "only-right")
        elif one or other or not _same(plain_a[name], plain_b[name]):
            shown = (f"{plain[name]!r:.80}" if name in plain else "a tensor" for plain in (plain_a, plain_b))
            found[name] = Difference(name, "value", next(shown), next(shown))

    def gap(name: str, region: Region) -> tuple[int, float]:
        x, y = _values(a, name, region), _values(b, name, region)
        if x.dtype == y.dtype and np.array_equal(x.view(np.uint8), y.view(np.uint8)):
            return 0, 0.0
        wide_x, wide_y = _widened(x), _widened(y)
        if {x.dtype.kind, y.dtype.kind} <= set("biu"):
            apart = x != y
        else:
            apart = ~np.isclose(wide_x, wide_y, rtol=rtol, atol=atol, equal_nan=True)
        gaps = np.abs(wide_x[apart] - wide_y[apart])
        return gaps.size, math.inf if np.isnan(gaps).any() else float(gaps.max(initial=0))

    for name, gaps in _piecewise(a, comparable, gap).items():
        if count := sum(count for count, _ in gaps):
            size, largest = a.tensors[name].region.size, max(largest for _, largest in gaps)
            found[name] = Difference(name, "values", count=count, size=size, max_abs=largest)
    return [found[name] for name in names if name in found], len(names)


def are_equal(source: TensorSource, one: str, other: str) -> bool:
    """Whether two tensors of one shape have the same values."""

    def same(name: str, region: Region) -> bool:
        x, y = _values(source, one, region), _values(source, other, region)
        if x.dtype == y.dtype:
            return np.array_equal(x.view(np.uint8), y.view(np.uint8))
        return np.array_equal(_widened(x), _widened(y), equal_nan=True)

    return all(_piecewise(source, [one], same)[one])


def _entries(contents: Contents) -> tuple[TensorSource, dict[str, Any]]:
    """A state's tensors and numbers as a flat source, and its other values by name."""
    flat = Flat(contents)
    others = set(flat.left_out)
    return flat.contents.source, {name: node for name, node in tree.nodes(contents.tree) if name in others}


def _same(one: Any, other: Any) -> bool:
    """Whether two plain values are equal, counting a list as equal to a tuple and a NaN to a NaN."""
    one, other = (list(value) if type(value) in tree.SEQUENCES else value for value in (one, other))
    return bool(type(one) is type(other) and one == other) or encode_tree(one) == encode_tree(other)
