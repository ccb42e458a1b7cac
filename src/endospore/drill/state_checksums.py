"""Checksums of a worker's state, by name: what it protects, its batches, and the script's own variables."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
import torch
from zlib_ng.zlib_ng import crc32

from endospore.drill.verdicts import GENERATORS
from endospore.errors import UnsupportedValueError
from endospore.pytorch.state import generators
from endospore.pytorch.state.capture import capture
from endospore.pytorch.state.libraries import with_state
from endospore.tensors import tree
from endospore.tensors.tensor_source import Contents, Read, TensorRef, TensorSource
from endospore.variables import values
from endospore.variables.discovery import stateful_objects
from endospore.variables.frames import Stack

_PLAIN_ITEMS, _PLAIN_BYTES = 10_000, 4 << 20  # A larger variable is taken for the data set.
_SEQUENCES = list, tuple, deque


def of_state(state: Mapping[str, Any]) -> dict[str, int]:
    return of_contents(capture(state))


def of_contents(contents: Contents) -> dict[str, int]:
    """A checksum for each tensor and plain value, under the name that it has in a checkpoint."""
    return {
        tree.name_of(path): _of_tensor(contents.source, leaf.name)
        if type(leaf) is TensorRef
        else _of_plain(leaf)
        for path, leaf in tree.leaves(contents.tree)
    }


def of_generators() -> dict[str, int]:
    states = zip(GENERATORS, generators.capture(), strict=True)
    return {name: crc32(msgspec.msgpack.encode(state)) for name, state in states}


def of_batches(batches: list[Any]) -> dict[str, int]:
    return {"batch": _of_any(batches)}


def of_variables(known: Iterable[Any]) -> tuple[dict[str, int], list[str]]:
    """Checksum the live variables of the script's frames on the stack, but for the `known` objects.

    Also returns the names of those that have a state of their own, as a model or a generator has.
    """
    skip = {id(part): part for part in values.with_parts(known)}
    variables = [item for scope in Stack().scopes[::-1] for item in scope.live_values().items()]
    stateful = stateful_objects(variables, skip)
    found, passed = dict(stateful), {*skip, *map(id, values.with_parts(stateful.values()))}
    for path, value in values.walk(variables, passed):
        if _is_small_and_plain(value):
            found.setdefault(path, value)
            passed.add(id(value))
    return {name: _of_any(with_state(value)) for name, value in found.items()}, list(stateful)


def _of_tensor(source: TensorSource, name: str) -> int:
    info = source.tensors[name]
    checksum = _of_plain((info.dtype.name, info.shape))
    for shard, region in enumerate(info.shards):
        array = source.view(name, shard)
        if array is None:
            array = np.empty(region.shape, info.dtype.carrier)
            source.read([Read(name, shard, info.region.start, array)])
        checksum = crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, checksum)
    return checksum


def _of_plain(value: Any) -> int:
    if isinstance(value, set | frozenset):
        value = sorted(map(repr, value))
    return crc32(repr(list(value) if isinstance(value, _SEQUENCES) else value).encode())


def _of_any(value: Any, depth: int = 0) -> int:
    """One checksum for whatever a script may hold. Parts that cannot be read do not count."""
    try:
        return _of_plain(sorted(of_state({"": value}).items()))
    except UnsupportedValueError:
        is_open = isinstance(value, dict | list | tuple) or values.has_parts(value)
        parts = values.parts(value).values() if is_open and depth < values.DEPTH else ()
        return _of_plain([_of_any(part, depth + 1) for part in parts])
    except Exception:  # Somebody's `state_dict` raised, and the script itself may never call it.
        return 0


def _is_small_and_plain(value: Any) -> bool:
    waiting, items, nbytes = [value], 0, 0
    while waiting:
        value = waiting.pop()
        if isinstance(value, (dict, set, *_SEQUENCES)):
            if (items := items + len(value)) > _PLAIN_ITEMS:
                return False
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, torch.Tensor):
            nbytes += value.numel() * value.element_size()
        elif isinstance(value, np.ndarray | np.generic):
            nbytes += value.nbytes
        elif isinstance(value, str | bytes):
            nbytes += len(value)
        elif type(value) not in tree.SCALARS:
            return False
    return nbytes <= _PLAIN_BYTES
