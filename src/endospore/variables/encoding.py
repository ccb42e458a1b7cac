"""A script's values as bytes, fast enough for every step. Decoding imports nothing and runs no code.

The bytes are MessagePack. A scalar stands for itself, and anything else is a list that begins with a tag.
"""

from __future__ import annotations

import itertools
import random
import time
import weakref
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from enum import Enum
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np
import torch
from zlib_ng.zlib_ng import crc32

from endospore.errors import UnsupportedValueError
from endospore.pytorch.state import generators
from endospore.pytorch.state.dtensor import is_dtensor, local_tensor
from endospore.pytorch.state.readback import Readback
from endospore.pytorch.state.serialization import TooLargeError, pack, unpack
from endospore.variables import hidden
from endospore.variables.frames import UNBOUND
from endospore.variables.values import (
    SCALARS,
    Kind,
    attributes,
    is_generator,
    is_native_state,
    is_step,
    kind_of,
    set_part,
)

MOST_BYTES = 64 << 20
FILLABLE = "items", "dict", "object", "tensor", "shard", "array", "generator"
"""The tags of values that can be decoded into a live object."""

_INLINE_BYTES, _CHEAP_BYTES = 1 << 10, 64 << 10
_MOST_NATIVES = 64
_CONTAINERS = list, tuple, set, frozenset, deque, dict, OrderedDict, Counter, defaultdict
_CLASSES = {cls.__name__: cls for cls in (*_CONTAINERS, Namespace, SimpleNamespace, int, float)}
_CLOCKS: dict[str, Callable[[], Any]] = {"wall": time.time, "steady": time.perf_counter, "date": date.today}
_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}
_STEP_FIELDS = "number", "epoch", "committed", "replayed", "ends_epoch"
dumps, loads = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode


def is_wall_clock(value: Any) -> bool:
    return type(value) is float and abs(value - time.time()) < 86_400 and not value.is_integer()


@dataclass(slots=True)
class _Checksum:
    array: weakref.ref[Any]
    version: int
    value: int | None
    is_unversioned: bool = False  # It can change with no new version: it is NumPy's, or was seen to.
    # Of a tensor on a device:
    data: bytes | None = None
    coming: tuple[Readback, msgspec.Raw] | None = None  # The readback that brings it, and its placeholder.
    checked_by: Readback | None = None

    def holds_for(self, version: int) -> bool:
        return self.value is not None and self.version == version and not self.is_unversioned

    def note(self, version: int, data: bytes | memoryview) -> None:
        value = crc32(data)
        self.is_unversioned |= self.version == version and self.value not in (None, value)
        self.version, self.value, self.data = version, value, self.data if value == self.value else None

    def fetch(self, tensor: torch.Tensor, readback: Readback) -> msgspec.Raw:
        """A placeholder for the tensor's bytes."""
        if self.coming is None or self.coming[0] is not readback:
            copy, version = readback.add(tensor), version_of(tensor)

            def arrive() -> None:
                self.note(version, data := bytes(_memory(copy())))
                self.data, self.coming = data, None

            readback.on_arrival(arrive)
            self.coming = readback, msgspec.Raw(readback.placeholder(lambda: dumps(_memory(copy()))))
        return self.coming[1]

    def check(self, tensor: torch.Tensor, readback: Readback) -> None:
        """Find out afterwards whether it was right to trust the version."""
        copy, self.checked_by = readback.add(tensor), readback

        def arrive() -> None:
            self.note(self.version, _memory(copy()))
            readback.is_stale |= self.is_unversioned
            self.checked_by = None

        readback.on_arrival(arrive)


class Encoder:
    """Encodes values one at a time.

    Attributes:
        skip: The ids of objects that others restore. Decoding takes them from the live value.
        thorough: Whether a fingerprint reads large arrays even if their version is the same.
        readback: Brings the tensors that are on a device, for which an encoding then has placeholders.
        is_complete: Whether the last encoding has no placeholder.
        is_whole: Whether the last fingerprint is also the value's encoding.
        visits: How many objects the last value had, apart from runs of scalars.
    """

    def __init__(self, skip: Container[int] = (), *, strict: bool = False) -> None:
        self.skip, self.thorough, self.is_whole, self.visits = skip, False, True, 0
        self._strict, self._is_brief, self._bytes_left, self._most_visits = strict, False, 0, 0
        self.readback: Readback | None = None
        self.is_complete, self._is_lasting = True, False
        self._checksums: dict[int, _Checksum] = {}
        self._natives: dict[int, tuple[Any, int | None]] = {}  # By id: a small object, and its checksum.

    def encode(
        self,
        value: Any,
        *,
        brief: bool = False,
        lasting: bool = False,
        most_visits: int = 1 << 20,
        most_bytes: int = MOST_BYTES,
    ) -> bytes:
        """With `brief`, give a fingerprint, which has checksums in place of arrays that are not tiny.

        What is `lasting` has no placeholder, even if that means waiting for a device.
        """
        self._is_lasting, self.is_complete = lasting, True
        self._is_brief, self._most_visits, self._bytes_left = brief, most_visits, most_bytes
        self.is_whole, self.visits = True, 0
        data = dumps(self._tree(value))
        if len(data) > most_bytes + _CHEAP_BYTES:
            raise TooLargeError(MOST_BYTES)
        return data

    def _tree(self, value: Any) -> Any:
        cls = type(value)
        if cls in SCALARS:
            return ["int", hex(value)] if cls is int and value.bit_length() > 63 else value
        self.visits += 1
        if self.visits > self._most_visits:
            raise TooLargeError(MOST_BYTES)
        if value is UNBOUND:
            return ["unbound"]
        kind = Kind.HANDLE if id(value) in self.skip else kind_of(cls)
        if kind is Kind.ARRAY:
            return self._array(value)
        if kind is Kind.CONTAINER and isinstance(value, dict):
            factory = getattr(value.default_factory, "__name__", "") if isinstance(value, defaultdict) else ""
            return ["dict", cls.__name__, self._items(value), self._items(value.values()), factory]
        if kind is Kind.CONTAINER:
            items = self._items(value)
            ordered = sorted(items, key=dumps) if isinstance(value, set | frozenset) else items
            return ["items", cls.__name__, ordered, value.maxlen if isinstance(value, deque) else None]
        if kind is Kind.RECORD:
            found = attributes(value).items()
            trees = {name: ["clock", "wall"] if is_wall_clock(v) else self._tree(v) for name, v in found}
            return ["object", cls.__name__, trees]
        if kind is Kind.CONSTANT:
            return self._constant(value)
        if self._strict:
            return ["packed", pack(value)]
        if kind is Kind.STATEFUL and is_generator(value):
            return ["generator", _generator_recipe(value), generators.get_state(value)]
        if kind is Kind.STATEFUL:
            raise UnsupportedValueError(f"it holds a {cls.__name__} that was made inside the loop")
        if is_native_state(cls) and id(value) not in self.skip:
            return ["live", cls.__name__, self._native_checksum(value)]
        return ["live"]

    def _native_checksum(self, value: Any) -> int | None:
        if self.thorough or id(value) not in self._natives:
            self._natives = self._natives if len(self._natives) < _MOST_NATIVES else {}
            checksum = hidden.checksum(value)
            self._natives[id(value)] = None if checksum is None else value, checksum
        return self._natives[id(value)][1]

    def _items(self, values: Any) -> list[Any]:
        if len(values) > MOST_BYTES // 8:
            raise TooLargeError(MOST_BYTES)
        kinds = set(map(type, values))
        if kinds <= SCALARS and (int not in kinds or (len(kinds) == 1 and max(map(abs, values)) < 1 << 63)):
            return list(values)
        return [self._tree(value) for value in values]

    def _constant(self, value: Any) -> list[Any]:
        if is_step(type(value)):
            own = vars(value) | {"committed": vars(value).get("_committed")}
            return ["object", "SimpleNamespace", {name: own.get(name) for name in _STEP_FIELDS}]
        if isinstance(value, Enum):
            return ["enum", type(value).__name__, value.name]
        if isinstance(value, np.generic):
            return ["number", self._array(np.asarray(value))]
        if isinstance(value, date):
            return ["clock", "datetime" if isinstance(value, datetime) else "date"]
        if isinstance(value, timedelta):
            return ["timedelta", value.days, value.seconds, value.microseconds]
        if isinstance(value, PurePath):
            return ["path", str(value)]
        if isinstance(value, range):
            return ["range", value.start, value.stop, value.step]
        return ["size", *value] if isinstance(value, torch.Size) else ["packed", pack(value)]

    def _array(self, array: Any) -> list[Any]:
        is_tensor = isinstance(array, torch.Tensor)
        if is_tensor and is_dtensor(array):
            return ["shard", self._array(local_tensor(array))]
        if is_tensor and (
            type(array) not in (torch.Tensor, torch.nn.Parameter) or array.layout != torch.strided
        ):
            raise UnsupportedValueError(
                f"it holds a {type(array).__name__} that is not a plain, dense tensor"
            )
        if not is_tensor and array.dtype.kind in "OV":
            raise UnsupportedValueError(f"it holds an array of {array.dtype}")
        nbytes, on_cpu = array.nbytes, not (is_tensor and Readback.is_for(array))
        self._bytes_left -= nbytes
        if self._bytes_left < 0:
            raise TooLargeError(MOST_BYTES)
        if self.readback and not on_cpu:
            self.is_whole &= not self._is_brief
            data: Any = self._from_device(array, self.readback)
        elif self._is_brief and not (on_cpu and nbytes <= _INLINE_BYTES):
            self.is_whole = False
            data = self._checksum(array, self.thorough or (on_cpu and nbytes <= _CHEAP_BYTES))
        else:
            data = _memory(array)
        if not is_tensor:
            return ["array", array.dtype.str, array.shape, data]
        device = "cpu" if on_cpu else array.device.type
        return [
            "tensor",
            str(array.dtype),
            tuple(array.shape),
            data,
            device,
            array.is_leaf and array.requires_grad,
        ]

    def _known(self, array: Any) -> _Checksum:
        key, checksums = id(array), self._checksums
        if (known := checksums.get(key)) is None:
            reference = weakref.ref(array, lambda _: checksums.pop(key, None))
            is_unversioned = isinstance(array, np.ndarray) and array.flags.writeable
            known = checksums[key] = _Checksum(reference, 0, None, is_unversioned)
        return known

    def _checksum(self, array: Any, must_read: bool) -> int | None:
        known, version = self._known(array), version_of(array)
        if must_read or not known.holds_for(version):
            known.note(version, _memory(array))
        return known.value

    def _from_device(self, tensor: torch.Tensor, readback: Readback) -> Any:
        """A tensor's checksum or its bytes. What is known of it serves while its version stays."""
        known, version = self._known(tensor), version_of(tensor)
        if known.holds_for(version) and (self._is_brief or known.data is not None):
            if self.thorough and known.checked_by is not readback:
                known.check(tensor, readback)
            return known.value if self._is_brief else known.data
        if self._is_lasting:
            known.note(version, data := bytes(_memory(tensor)))
            known.data = data
            return known.value if self._is_brief else data
        self.is_complete = False
        return known.fetch(tensor, readback)


def version_of(value: Any) -> int:
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0


def sample_of(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """A copy of its first elements, and of some from all over it."""
    return np.concatenate([array.flat[:256], array.flat[:: array.size // 251 + 1]])


def _generator_recipe(generator: Any) -> list[str]:
    """Its class, and its device or its algorithm."""
    if isinstance(generator, torch.Generator):
        return ["torch", str(generator.device)]
    if isinstance(generator, random.Random):
        return ["python", ""]
    is_legacy = isinstance(generator, np.random.RandomState)
    bits = generator._bit_generator if is_legacy else generator.bit_generator
    if type(bits).__name__ not in _BIT_GENERATORS:
        raise UnsupportedValueError(f"it holds a {type(bits).__name__}, which is not one of NumPy's")
    return ["legacy" if is_legacy else "numpy", type(bits).__name__]


def _new_generator(family: str, detail: str) -> Any:
    if family == "torch":
        return torch.Generator(detail)
    if family == "python":
        return random.Random(0)
    return (np.random.RandomState if family == "legacy" else np.random.Generator)(_BIT_GENERATORS[detail](0))


def _memory(array: Any) -> memoryview:
    if isinstance(array, torch.Tensor):
        try:
            array = array.numpy(force=True)
        except TypeError:  # NumPy lacks the type.
            array = array.detach().contiguous().view(-1).view(torch.uint8).numpy(force=True)
    return memoryview(array.tobytes() if array.size < 256 else array.ravel().view(np.uint8))


class Decoder:
    """`classes` are the script's own, by name. Any other class must be that of the live value.

    Attributes:
        unmatched: The classes of the objects with native state for which a different live one had to do.
    """

    def __init__(self, classes: Mapping[str, type] | None = None) -> None:
        self._classes = {**(classes or {}), **_CLASSES}
        self.unmatched: list[str] = []

    def decode(self, tree: Any, live: Any = UNBOUND, *, in_place: bool = False) -> Any:
        """With `in_place`, fill and return `live` if it can hold the value. What is inside is made anew."""
        if type(tree) is not list:
            return tree
        match tree:
            case ["items", name, trees, maxlen]:
                cls = self._class(name, live)
                olds = itertools.chain(live if type(live) is cls else (), itertools.repeat(UNBOUND))
                items = list(map(self.decode, trees, olds))
                if issubclass(cls, tuple | frozenset):
                    return (tuple if issubclass(cls, tuple) else frozenset).__new__(cls, items)
                if not (in_place and type(live) is cls):
                    live = deque(maxlen=maxlen) if cls is deque else _blank(cls)
                live.clear()
                (live.update if isinstance(live, set) else live.extend)(items)
                return live
            case ["dict", name, keys, trees, factory]:
                cls = self._class(name, live)
                old = dict(live) if type(live) is cls else {}
                pairs = zip(map(self.decode, keys), trees, strict=True)
                found = {key: self.decode(part, old.get(key, UNBOUND)) for key, part in pairs}
                target = live if in_place and type(live) is cls else _blank(cls)
                if factory:
                    target.default_factory = getattr(live, "default_factory", None) or _CLASSES[factory]
                target.clear()
                for key, part in found.items():
                    target[key] = part
                return target
            case ["object", name, trees]:
                cls = self._class(name, live)
                old = dict(attributes(live)) if type(live) is cls else {}
                found = {key: self.decode(part, old.get(key, UNBOUND)) for key, part in trees.items()}
                target = live if in_place and type(live) is cls else _blank(cls)
                for key, part in found.items():
                    set_part(target, key, part)
                return target
            case ["tensor", dtype_name, shape, data, device, requires_grad]:
                tensor = torch.empty(
                    shape, dtype=vars(torch)[dtype_name.removeprefix("torch.")], device="cpu"
                )
                if data:
                    tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
                if isinstance(live, torch.Tensor) and live.device.type == device:
                    device = live.device
                    if in_place and (live.shape, live.dtype) == (tensor.shape, tensor.dtype):
                        with torch.inference_mode(live.is_inference()):
                            live.detach().copy_(tensor)
                        return live
                return tensor.to(device).requires_grad_(requires_grad)
            case ["shard", local]:
                shard = self.decode(local)
                if not (isinstance(live, torch.Tensor) and is_dtensor(live)):
                    raise UnsupportedValueError("it is a DTensor, and the set-up makes none in its place")
                filled: Any = live if in_place else torch.empty_like(live.detach())
                with torch.no_grad():
                    local_tensor(filled).copy_(shard.view_as(local_tensor(filled)))
                return filled
            case ["array", dtype_name, shape, data]:
                array = np.frombuffer(data, dtype_name).reshape(shape)
                is_like = isinstance(live, np.ndarray) and (live.shape, live.dtype) == (
                    array.shape,
                    array.dtype,
                )
                if not (in_place and is_like and live.flags.writeable):
                    return array.copy()
                live[...] = array
                return live
            case ["generator", recipe, state]:
                if not (in_place and is_generator(live) and _generator_recipe(live) == recipe):
                    live = _new_generator(*recipe)
                generators.set_state(live, state)
                return live
            case ["clock", "datetime"]:
                return live if isinstance(live, datetime) else datetime.now()
            case ["clock", name]:
                return live if isinstance(live, float | date) and live else _CLOCKS[name]()
            case ["enum", name, member]:
                return vars(self._class(name, live))["_member_map_"][member]
            case ["number", array]:
                return self.decode(array)[()]
            case ["live", *native]:
                if native and native != [type(live).__name__, hidden.checksum(live)]:
                    self.unmatched.append(native[0])
                return None if live is UNBOUND else live
            case [tag, *arguments]:
                return _MAKERS[tag](*arguments)

    def _class(self, name: str, live: Any) -> Any:
        if type(live).__name__ != name and name not in self._classes:
            raise UnsupportedValueError(f"its class {name} is not among the script's globals")
        return type(live) if type(live).__name__ == name else self._classes[name]


_MAKERS: dict[str, Callable[..., Any]] = {
    "unbound": lambda: UNBOUND,
    "int": lambda digits: int(digits, 16),
    "timedelta": timedelta,
    "path": Path,
    "range": range,
    "size": lambda *sizes: torch.Size(sizes),
    "packed": unpack,
}


def _blank(cls: Any) -> Any:
    """An instance, made without running the class's code."""
    bases = OrderedDict, defaultdict, dict, list, set, deque, SimpleNamespace, object
    base: Any = next(base for base in bases if issubclass(cls, base))
    if kind_of(cls) not in (Kind.RECORD, Kind.CONTAINER):
        raise UnsupportedValueError(f"a {cls.__name__} cannot be made from its attributes")
    return base.__new__(cls)
