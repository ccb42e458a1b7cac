"""Counting the writes that go through a parameter's `data`, which its own version counter misses."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

_DATA: Any = torch.Tensor.data
_MOST_ALIASES = 4096  # Between two counts.


class _Alias(NamedTuple):
    """`counter` is an empty tensor that shares the version counter of what `data` returned."""

    parameter_id: int
    alias: weakref.ref[torch.Tensor]
    counter: torch.Tensor


_aliases: list[_Alias] = []
_through_freed: Counter[int] = Counter()
_lock = threading.RLock()


def writes_by_id() -> Counter[int]:
    """For each parameter's id, a number that grows with each write through its `data`. Thread-safe."""
    with _lock:
        alive, found = [], Counter[int]()
        for one in _aliases:
            is_alive = one.alias() is not None
            (found if is_alive else _through_freed)[one.parameter_id] += one.counter._version
            alive += [one] * is_alive
        _aliases[:] = alive
        return found + _through_freed if found else _through_freed.copy()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _get_data(parameter: torch.Tensor) -> torch.Tensor:
    alias: torch.Tensor = _DATA.__get__(parameter)
    if type(alias) is torch.Tensor and alias.layout is torch.strided and not alias.is_quantized:
        with contextlib.suppress(RuntimeError):  # An inference tensor has no counter.
            counter = alias.detach()
            counter.data = alias.new_empty(0)  # It keeps no memory alive.
            if counter._version == 0:
                with _lock:
                    _aliases.append(_Alias(id(parameter), weakref.ref(alias), counter))
                    if len(_aliases) % _MOST_ALIASES == 0:
                        writes_by_id()
    return alias


@contextlib.contextmanager
def counting_data_writes() -> Iterator[None]:
    """Count for every `nn.Parameter`, from now on. What `data` returns behaves as it always does."""
    nn.Parameter.data = property(_get_data, _DATA.__set__)  # type: ignore[assignment]
    try:
        yield
    finally:
        del nn.Parameter.data
        with _lock:
            _aliases.clear()
            _through_freed.clear()
