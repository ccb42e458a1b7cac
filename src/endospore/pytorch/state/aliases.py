"""Counting the writes to bulk state that go through an alias, which a tensor's own version counter misses.

An alias is what `data`, `to_local`, `numpy` or DLPack hands out. One that is a tensor has a version counter
of its own. An array has none, so its memory is read: when it is handed out, and at each count while it lives.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.utils.dlpack
from zlib_ng.zlib_ng import crc32

from endospore.pytorch.state import tensors

_DATA: Any = torch.Tensor.data
_DISPATCH = torch.Tensor.__torch_dispatch__
_MOST_TENSORS = 4096  # Until those that are gone are dropped.


class Region(NamedTuple):
    """Watched memory. `content` is None on a device."""

    start: int
    end: int
    content: memoryview | None


class _TensorAlias(NamedTuple):
    """`counter` shares the alias's version counter, and outlives it."""

    alias: weakref.ref[torch.Tensor]
    counter: torch.Tensor
    first_version: int


@dataclass
class _Stretch:
    """Watched memory that `arrays` lead to."""

    pieces: list[memoryview]
    arrays: list[weakref.ref[Any]]
    checksum: int = 0

    def has_changed(self) -> bool:
        """Since the last call."""
        before, self.checksum = self.checksum, functools.reduce(lambda v, p: crc32(p, v), self.pieces, 0)
        return self.checksum != before


class Aliases:
    """The aliases of this process, and the writes through those that lead to watched memory. Thread-safe.

    Attributes:
        before_export: Called on the main thread, before code outside torch is given watched memory.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.before_export: Callable[[], object] = lambda: None
        self._lock, self._writes = threading.RLock(), 0
        self._all: dict[int, weakref.ref[Any]] = {}  # By id. Their memory may come to be watched.
        self._prune_at = _MOST_TENSORS
        self._tensors: list[_TensorAlias] = []
        self._stretches: dict[tuple[int, int], _Stretch] = {}
        self._watched: tuple[list[Region], list[int], list[int]] = [], [], []

    @property
    def are_arrays_held(self) -> bool:
        """Whether an array led to watched memory at the last count."""
        return bool(self._stretches)

    def watch(self, regions: Iterable[Region]) -> None:
        """Watch this memory in place of what was watched so far."""
        ordered = sorted((region for region in regions if region.start < region.end), key=lambda r: r.start)
        with self._lock:
            self._writes, self._tensors, self._stretches = self._count_tensors() + 1, [], {}
            reaches = list(itertools.accumulate((region.end for region in ordered), max))
            self._watched = ordered, [region.start for region in ordered], reaches
            for reference in list(self._all.values()):
                if (alias := reference()) is not None:
                    self._follow(alias)

    def note(self, alias: torch.Tensor | np.ndarray[Any, Any]) -> None:
        """Count the writes through this tensor or array, whenever its memory is watched."""
        if (known := self._all.get(id(alias))) is not None and known() is alias:
            return
        with self._lock:
            self._all[id(alias)] = weakref.ref(alias)
            if len(self._all) > self._prune_at:
                self._all = {key: one for key, one in self._all.items() if one() is not None}
                self._prune_at = 2 * len(self._all) + _MOST_TENSORS
        self._follow(alias)

    def note_export(self, tensor: torch.Tensor) -> None:
        """Take it for a write that code outside torch is given memory that we cannot read as cheaply."""
        if self._is_watched(tensor):
            self._announce()
            with self._lock:
                self._writes += 1

    def writes(self) -> int:
        """A number that grows with the writes. The watched memory must not have been freed."""
        with self._lock:
            for key, stretch in list(self._stretches.items()):
                stretch.arrays = [array for array in stretch.arrays if array() is not None]
                self._writes += stretch.has_changed()
                if not stretch.arrays:
                    del self._stretches[key]
            return self._count_tensors()

    def _count_tensors(self) -> int:
        alive, through_alive = [], 0
        for one in self._tensors:
            if one.alias() is None:
                self._writes += one.counter._version - one.first_version
            else:
                through_alive += one.counter._version - one.first_version
                alive.append(one)
        self._tensors = alive
        return self._writes + through_alive

    def _follow(self, alias: Any) -> None:
        if not self._watched[0]:
            return
        if isinstance(alias, np.ndarray):
            self._follow_array(alias)
        elif self._is_watched(alias) and not alias.is_inference():
            counter = alias.detach()
            if type(alias) is not torch.Tensor:  # A write to a DTensor's shard leaves its version as it is.
                for part in _inner(alias):
                    self.note(part)
            elif not alias.is_quantized:
                _DATA.__set__(counter, alias.new_empty(0))  # It keeps no memory alive.
            with self._lock:
                self._tensors.append(_TensorAlias(weakref.ref(alias), counter, counter._version))
                if len(self._tensors) % _MOST_TENSORS == 0:
                    self._count_tensors()

    def _follow_array(self, array: np.ndarray[Any, Any]) -> None:
        start = array.__array_interface__["data"][0]
        end = start + array.nbytes
        if not array.flags.forc:
            spans = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
            end = start + array.itemsize + sum(span for span in spans if span > 0)
            start += sum(span for span in spans if span < 0)
        if not (regions := self._overlapping(start, end)):
            return
        self._announce()
        with self._lock:
            if (stretch := self._stretches.get((start, end))) is None:
                pieces = [r.content[max(start - r.start, 0) : end - r.start] for r in regions if r.content]
                stretch = self._stretches[start, end] = _Stretch(pieces, [])
                stretch.has_changed()
            stretch.arrays.append(weakref.ref(array))

    def _announce(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self.before_export()

    def _is_watched(self, tensor: torch.Tensor) -> bool:
        if type(tensor).__torch_dispatch__ is not _DISPATCH:
            return any(map(self._is_watched, _inner(tensor)))
        try:
            start = tensor.data_ptr()
            return bool(self._overlapping(start, start + tensor.nbytes))
        except (RuntimeError, ValueError):  # It is sparse, lazy or batched, and has no memory of its own.
            return False

    def _overlapping(self, start: int, end: int) -> list[Region]:
        regions, starts, reaches = self._watched
        found = regions[bisect.bisect_right(reaches, start) : bisect.bisect_left(starts, end)]
        return found and [region for region in found if region.end > start]


ALIASES = Aliases()
os.register_at_fork(after_in_child=ALIASES.reset)


def _inner(tensor: Any) -> list[torch.Tensor]:
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [part for name in names if isinstance(part := getattr(tensor, name), torch.Tensor)]


def _noting(get: Callable[..., Any]) -> Any:
    def noted(*args: Any, **kwargs: Any) -> Any:
        alias = get(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling() and isinstance(alias, (torch.Tensor, np.ndarray)):
            ALIASES.note(alias)
        return alias

    return functools.wraps(get, updated=())(noted)


def _exporting(export: Callable[..., Any]) -> Any:
    def exported(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = export(tensor, *args, **kwargs)
        if not tensors.is_in_host_memory(tensor) or tensors.obstacle(tensor):
            ALIASES.note_export(tensor)
            return result
        # The receiver keeps this array alive, and so shows for how long it can write.
        ALIASES.note(array := tensors.as_array(tensor))
        return export(tensors.as_tensor(array, tensors.FROM_TORCH[tensor.dtype]), *args, **kwargs)

    return torch.compiler.disable(functools.wraps(export, updated=())(exported))


@contextlib.contextmanager
def noting_aliases(before_export: Callable[[], object]) -> Iterator[None]:
    """Tell `ALIASES` of each one that a tensor hands out, from now on. They behave as they always do."""
    from torch.distributed.tensor import DTensor  # Which is slow.

    cuda_interface = vars(torch.Tensor)["__cuda_array_interface__"].fget
    hooks: list[tuple[Any, str, Any]] = [
        (torch.Tensor, "data", property(torch.compiler.disable(_noting(_DATA.__get__)), _DATA.__set__)),
        (torch.Tensor, "numpy", torch.compiler.disable(_noting(torch.Tensor.numpy))),
        (DTensor, "to_local", _noting(DTensor.to_local)),
        (torch.Tensor, "__dlpack__", _exporting(torch.Tensor.__dlpack__)),
        (torch.Tensor, "__cuda_array_interface__", property(_exporting(cuda_interface))),
        *((home, "to_dlpack", _exporting(home.to_dlpack)) for home in (torch, torch.utils.dlpack)),
    ]
    with contextlib.ExitStack() as stack:
        stack.callback(ALIASES.reset)
        ALIASES.before_export = before_export
        for owner, name, hook in hooks:
            if name in vars(owner):
                stack.callback(setattr, owner, name, vars(owner)[name])
            else:
                stack.callback(delattr, owner, name)
            setattr(owner, name, hook)
        yield
