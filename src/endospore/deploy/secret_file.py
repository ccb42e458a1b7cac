"""How each tensor was scrambled, and the file that says so."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from endospore.errors import StorageError, UnknownFormatError, UsageError
from endospore.formats.untrusted import parsing, read_json
from endospore.storage import syscalls
from endospore.storage.local import LocalLocation
from endospore.tensors.dtypes import Array
from endospore.tensors.region import Shape
from endospore.tensors.tensor_source import is_valid_shape

_FORMAT, _VERSION = "endospore-secret", 1


@dataclass(frozen=True, eq=False)
class Scramble:
    """How one tensor is scrambled: permuted by `orders` along their axes, then multiplied by `factors`."""

    shape: Shape
    #: Of as many dimensions as the tensor, each of its length or of length 1.
    factors: Array
    orders: Mapping[int, Array] = field(default_factory=dict)
    #: The first few values that were stored, by which the right secret is known.
    sample: tuple[float, ...] = ()

    @staticmethod
    def none(shape: Shape) -> Scramble:
        return Scramble(shape, np.ones((1,) * len(shape)))

    def scaled(self, factors: Array) -> Scramble:
        """This scramble, then a multiplication. Raises `ValueError` if `factors` do not broadcast."""
        if np.broadcast_shapes(self.shape, factors.shape) != self.shape:
            raise ValueError(f"factors of shape {factors.shape} do not fit a tensor of shape {self.shape}")
        return replace(self, factors=self.factors * factors)

    def permuted(self, axis: int, order: Array) -> Scramble:
        """This scramble, then a permutation of the slices along `axis`."""
        if not 0 <= axis < len(self.shape) or not np.array_equal(np.sort(order), np.arange(self.shape[axis])):
            raise ValueError(
                f"an order of {len(order)} does not fit axis {axis} of a tensor of shape {self.shape}"
            )
        factors = self.factors.take(order, axis) if self.factors.shape[axis] > 1 else self.factors
        composed = self.orders[axis][order] if axis in self.orders else order
        return replace(self, factors=factors, orders={**self.orders, axis: composed})

    @property
    def axes(self) -> set[int]:
        """The axes along which the tensor is permuted, or scaled by differing factors."""
        return {*self.orders, *(axis for axis, length in enumerate(self.factors.shape) if length > 1)}


def random_order(length: int) -> Array:
    return np.argsort(_random_words(length))


def random_factors(shape: Shape, scale: float, *, narrow: bool) -> Array:
    """Random signed powers of two, other than 1, so that scaling is exactly reversible.

    With `narrow`, for float16, they range only from 1 to 8: smaller ones would lose bits, and larger ones
    overflow.
    """
    reach = int(math.log2(scale))
    exponents = range(min(reach, 3) + 1) if narrow else range(-reach, reach + 1)
    choices = np.array([sign * 2.0**e for e in exponents for sign in (-1, 1) if (sign, e) != (1, 0)])
    return choices[_random_words(math.prod(shape)) % np.uint64(len(choices))].reshape(shape)


def _random_words(count: int) -> Array:
    return np.frombuffer(os.urandom(8 * count), np.uint64)


class _StoredScramble(msgspec.Struct):
    shape: Shape
    factors_shape: Shape
    factors: list[float]
    orders: dict[str, list[int]]
    sample: tuple[float, ...]


def encode(scrambles: Mapping[str, Scramble]) -> dict[str, Any]:
    tensors = {
        name: _StoredScramble(
            one.shape,
            one.factors.shape,
            one.factors.reshape(-1).tolist(),
            {str(axis): order.tolist() for axis, order in one.orders.items()},
            one.sample,
        )
        for name, one in scrambles.items()
    }
    return {"format": _FORMAT, "version": _VERSION, "tensors": msgspec.to_builtins(tensors)}


def decode(document: Mapping[str, Any], origin: object) -> dict[str, Scramble]:
    if not isinstance(document, Mapping) or (document.get("format"), document.get("version")) != (
        _FORMAT,
        _VERSION,
    ):
        raise UnknownFormatError(f"this is not an {_FORMAT} of version {_VERSION}", path=origin)
    scrambles = {}
    with parsing("secret", origin):
        for name, entry in msgspec.convert(document.get("tensors"), dict[str, _StoredScramble]).items():
            factors = np.array(entry.factors).reshape(entry.factors_shape)
            if not is_valid_shape(entry.shape) or not (np.isfinite(factors) & (factors != 0)).all():
                raise ValueError(f"{name!r} has an impossible shape or factor")
            scramble = Scramble.none(entry.shape)
            for axis, order in entry.orders.items():
                if (len(order),) != entry.shape[int(axis) :][:1]:
                    raise ValueError(f"{name!r} has an order of the wrong length")
                scramble = scramble.permuted(int(axis), np.array(order))
            scrambles[name] = replace(scramble.scaled(factors), sample=entry.sample)
        if not scrambles:
            raise ValueError("it names no tensor")
    return scrambles


def write_secret(scrambles: Mapping[str, Scramble], path: Path) -> None:
    """Make a new file that only its owner can read, durably."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | syscalls.BINARY, 0o600)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(msgspec.json.encode(encode(scrambles)))
                file.flush()
                syscalls.sync_file(descriptor)
            syscalls.sync_folder(path.parent)
        except BaseException:
            path.unlink()
            raise
    except OSError as error:
        if isinstance(error, FileExistsError) and os.path.lexists(path):
            raise UsageError(
                f"{path} exists, and may be the only key to other weights. Choose a new name."
            ) from None
        raise StorageError(f"cannot write the secret: {error.strerror}", path=path) from error


def read_secret(path: str | os.PathLike[str]) -> dict[str, Scramble]:
    location = LocalLocation(Path(path))
    return decode(read_json(location, dict[str, Any], "secret"), location)
