"""Signs of change in what cannot be put back: iterators, and libraries' objects with state in native code."""

from __future__ import annotations

import gc
import itertools
import operator
import pickle
from types import GeneratorType
from typing import Any

from zlib_ng.zlib_ng import crc32

from endospore.variables.frames import generator_position
from endospore.variables.values import DEPTH, Kind, attributes, is_generator, is_service, kind_of

_MOST_BYTES = 256 << 10


class _Summer(pickle.Pickler):
    """Checksums what pickling would write. Nothing is kept, and nothing is ever loaded."""

    def __init__(self) -> None:
        self.checksum = self._nbytes = 0
        super().__init__(self, protocol=5)
        self.fast = True  # The bytes then do not depend on which objects are the same.

    def write(self, data: Any) -> None:
        self._nbytes += memoryview(data).nbytes
        if self._nbytes > _MOST_BYTES:
            raise OverflowError
        self.checksum = crc32(bytes(memoryview(data)), self.checksum)

    def reducer_override(self, value: Any) -> Any:
        cls, is_class = type(value), issubclass(type(value), type)
        is_apart = kind_of(cls) in (Kind.STATEFUL, Kind.FUNCTION) or cls.__module__.startswith("torch")
        is_left_out = (is_apart and not is_generator(value)) or is_service(cls)
        return (tuple, ()) if is_left_out and not is_class else NotImplemented


def checksum(value: Any) -> int | None:
    """Of the state that an object would be pickled with, or None if it refuses or that is large."""
    summer = _Summer()
    try:
        summer.dump(value)
    except Exception:
        return None
    return summer.checksum


def is_spent(iterator: Any) -> bool:
    """Whether it is known to have no more items."""
    if type(iterator) is zip:
        return any(map(is_spent, iterator.__reduce__()[1]))
    return type(iterator).__module__ == "builtins" and operator.length_hint(iterator, 1) == 0


def position(iterator: Any, depth: int = 0) -> object:
    """How far an iterator has come. Where that does not show, it is another value each time."""
    cls = type(iterator)
    if cls is GeneratorType:
        return generator_position(iterator)
    if cls in (itertools.count, itertools.repeat):
        return operator.length_hint(iterator) if cls is itertools.repeat else repr(iterator)
    if cls.__module__ == "builtins" and hasattr(cls, "__length_hint__"):
        return operator.length_hint(iterator)
    if cls is enumerate:
        inner = iterator.__reduce__()[1]
    elif cls in (zip, map, filter) or cls.__module__ == "itertools":
        inner = [p for one in gc.get_referents(iterator) for p in (one if type(one) is tuple else [one])]
        if not any(hasattr(type(part), "__next__") for part in inner):
            return object()
    elif not (inner := attributes(iterator).values()):
        return object()
    return [_mark(part, depth) for part in inner]


def _mark(part: Any, depth: int) -> object:
    kind = kind_of(type(part))
    if kind is Kind.ITERATOR:
        return position(part, depth + 1) if depth < DEPTH else None
    return len(part) if kind is Kind.CONTAINER else part if type(part) is int else None
