"""Batches as trees of tensors, and loading them ahead of their use."""

from __future__ import annotations

import copy
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, MutableMapping
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from zlib_ng.zlib_ng import crc32

T = TypeVar("T")

#: No further batch is loaded ahead while those that wait hold this much.
MOST_WAITING_BYTES = 2 << 30
_FAREWELL_S = 60.0
# What a fingerprint reads: arrays of a batch, values of an array, items of a container, and levels.
_ARRAYS, _VALUES, _ITEMS, _LEVELS = 8, 256, 16, 4

_log = logging.getLogger("endospore")


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """A copy of nested tuples, lists and mappings, with `function` applied to each tensor."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, item) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make([map_tensors(function, item) for item in value])
    if isinstance(value, MutableMapping):
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = map_tensors(function, item)
        return mapped
    return value


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def fingerprint(batch: Any) -> int:
    """A checksum of a sample of the batch, the same in any process. Its cost does not grow with the batch."""
    value, arrays, pending = 0, 0, deque([(batch, 0)])
    for _ in range(_ITEMS * _ARRAYS):
        if not pending or arrays == _ARRAYS:
            break
        item, level = pending.popleft()
        if isinstance(item, torch.Tensor | np.ndarray):
            value, arrays = crc32(_sampled(item), value), arrays + 1
        elif isinstance(item, str | bytes):
            value = crc32(repr(item[:_VALUES]).encode(), value)
        elif isinstance(item, int | float | np.number):
            value = crc32(repr(item).encode(), value)
        elif level < _LEVELS:
            inside = item if isinstance(item, list | tuple | Mapping) else getattr(item, "__dict__", ())
            items = inside.values() if isinstance(inside, Mapping) else inside
            pending.extend((part, level + 1) for part in itertools.islice(items, _ITEMS))
    return value


def _sampled(array: Any) -> bytes:
    if isinstance(array, torch.Tensor):
        if type(array) is not torch.Tensor or array.layout is not torch.strided:
            return b""
        if array.is_nested or array.is_meta or array.is_quantized:
            return b""
        if not array.is_cpu or (array.is_floating_point() and array.element_size() < 4):
            array = array.reshape(-1)[:: array.numel() // _VALUES | 1].cpu()
            array = array.float() if array.is_floating_point() else array
        array = array.numpy(force=True)
    if array.dtype.hasobject:
        return b""
    data: bytes = (array if array.size <= _VALUES else array.flat[:: array.size // _VALUES | 1]).tobytes()
    return data


def to_device(value: T, device: torch.device) -> T:
    overlap = device.type == "cuda"  # A copy to the host must have ended before anybody reads it.
    moved: T = map_tensors(lambda tensor: tensor.to(device, non_blocking=overlap), value)
    return moved


def prefetched(source: Iterator[T], device: torch.device, depth: int) -> Generator[Any]:
    """The items of `source` on a device, with up to `depth` of them loaded ahead by a thread.

    An error of the source is raised in its place in the order. Closing the iterator ends the thread.
    """
    return _Prefetcher(source, device, depth).start()


class _Prefetcher(Generic[T]):
    def __init__(self, source: Iterator[T], device: torch.device, depth: int) -> None:
        self._source, self._device, self._depth = source, device, depth
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._waiting: deque[tuple[T, int]] = deque()
        self._waiting_bytes = 0
        self._changed = threading.Condition()
        self._end: BaseException | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._load, name="endospore-prefetch", daemon=True)

    def start(self) -> Generator[Any]:
        items = self._items()
        next(items)
        return items

    def _items(self) -> Generator[Any]:
        self._thread.start()
        try:
            yield None  # From here on, closing the generator runs the `finally`.
            while found := self._next():
                yield self._adopted(found[0])
        finally:
            self._close()

    def _next(self) -> tuple[T] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._end is not None)
            if self._waiting:
                item, nbytes = self._waiting.popleft()
                self._waiting_bytes -= nbytes
                self._changed.notify_all()
                return (item,)
        if self._end is None or isinstance(self._end, StopIteration):
            return None
        raise self._end

    def _adopted(self, item: T) -> T:
        """Hand a batch to the caller's stream, so that the side stream does not reuse its memory early."""
        if self._stream is not None:
            for tensor in tensors_in(item):
                tensor.record_stream(torch.cuda.current_stream(self._device))
        return item

    def _load(self) -> None:
        try:
            while self._await_room():
                item = self._uploaded(next(self._source))
                nbytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(item))
                with self._changed:
                    self._waiting.append((item, nbytes))
                    self._waiting_bytes += nbytes
                    self._changed.notify_all()
        except BaseException as error:  # Handed to the caller.
            with self._changed:
                self._end = error
                self._changed.notify_all()

    def _await_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(
                lambda: (
                    self._closed
                    or (len(self._waiting) < self._depth and self._waiting_bytes < MOST_WAITING_BYTES)
                )
            )
            return not self._closed

    def _uploaded(self, item: T) -> T:
        if self._stream is None:
            return to_device(item, self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            item = to_device(map_tensors(_pinned, item), self._device)
        self._stream.synchronize()
        return item

    def _close(self) -> None:
        with self._changed:
            self._closed = True
            self._waiting.clear()
            self._changed.notify_all()
        if self._thread is not threading.current_thread():  # The collector may run on any thread.
            self._thread.join(_FAREWELL_S)
            if self._thread.is_alive():
                _log.warning("endospore: the loader has not returned a batch for %g s.", _FAREWELL_S)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory() if tensor.is_cpu and tensor.layout is torch.strided else tensor
