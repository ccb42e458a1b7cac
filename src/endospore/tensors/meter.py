"""Reporting progress by counting what is read from tensor sources."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TypeAlias

from endospore.tensors.tensor_source import Read, TensorSource

#: Called with the bytes done and the bytes known to be due, from any thread but one at a time.
Progress: TypeAlias = Callable[[int, int], object]


class ProgressMeter:
    """Counts the bytes read from sources, and calls `report` with the bytes done and the bytes due."""

    def __init__(self, report: Progress) -> None:
        self._report, self._lock = report, threading.Lock()
        self._done = self._due = 0
        self._left: dict[TensorSource, dict[str, int]] = {}

    def watch(self, source: TensorSource) -> TensorSource:
        """Wrap a source so that its reads are counted. Its size, and any repeated read, become due."""
        watched = _MeteredSource(source, self._count)
        with self._lock:
            self._left[watched] = {name: info.nbytes for name, info in source.tensors.items()}
            self._due += sum(self._left[watched].values())
        return watched

    def finish(self, watched: TensorSource) -> None:
        """Take what was never read of a watched source, such as other ranks' slices, off the bytes due."""
        with self._lock:
            self._due -= sum(self._left.pop(watched).values())
            self._report(self._done, self._due)

    def _count(self, watched: TensorSource, reads: Sequence[Read]) -> None:
        with self._lock:
            left = self._left[watched]
            for read in reads:
                expected = min(left[read.name], read.out.nbytes)
                left[read.name] -= expected
                self._done += read.out.nbytes
                self._due += read.out.nbytes - expected
            self._report(self._done, self._due)


class _MeteredSource(TensorSource):
    def __init__(self, source: TensorSource, count: Callable[[TensorSource, Sequence[Read]], None]) -> None:
        self.tensors, self.origin = source.tensors, source.origin
        self._source, self._count = source, count

    def read(self, reads: Sequence[Read]) -> None:
        self._source.read(reads)
        self._count(self, reads)


def metered(source: TensorSource, report: Progress | None) -> TensorSource:
    return source if report is None else ProgressMeter(report).watch(source)
