"""Writing a large file past the page cache, on Linux.

Filling the cache costs more than the write itself where fresh pages are slow to come by, as in many
virtual machines, and it evicts the training data for bytes that are seldom read again.
"""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from endospore.storage import syscalls
from endospore.storage.location import Buffer
from endospore.tensors.dtypes import Array
from endospore.tensors.memory import own_pages

#: A multiple of every page size and sector size, so that direct and cached writes never share a page.
_PAGE_BYTES = 64 << 10
_BUFFER_BYTES = (4 << 20) + 2 * _PAGE_BYTES


class DirectFile:
    """Writes to a file with `O_DIRECT`, taking writes of any size at any offset.

    Whole pages are written at once, from aligned buffers. A partial page is kept until other writes complete
    it, and `finish` writes what is left through the page cache.
    """

    def __init__(self, direct_fd: int, cached_fd: int) -> None:
        self._direct_fd = direct_fd
        self._cached_fd = cached_fd
        self._refused = False
        self._spare: list[Array] = []
        self._fragments: dict[int, list[tuple[int, Array]]] = {}
        self._guard = threading.Lock()

    @classmethod
    def beside(cls, path: Path, cached_fd: int) -> DirectFile | None:
        """Open `path`, which is open as `cached_fd` already, for direct I/O. None if the system refuses."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                return cls(os.open(path, os.O_WRONLY | os.O_DIRECT), cached_fd)
        return None

    def write_at(self, offset: int, buffers: Sequence[Buffer]) -> None:
        try:
            window = self._spare.pop()
        except IndexError:
            window = own_pages(_BUFFER_BYTES)
        start = end = offset % _PAGE_BYTES
        base = offset - start
        for buffer in buffers:
            data = np.frombuffer(buffer, np.uint8)
            while end + len(data) > len(window):
                window[end:], data = data[: len(window) - end], data[len(window) - end :]
                self._send(window, base, start, len(window))
                base, start, end = base + len(window), 0, 0
            window[end : end + len(data)] = data
            end += len(data)
        self._send(window, base, start, end)
        self._spare.append(window)

    def _send(self, window: Array, base: int, start: int, end: int) -> None:
        """Write `window[start:end]`, where the window begins at the page boundary `base` of the file."""
        if start == end:
            return
        low, high = 0, end + -end % _PAGE_BYTES
        with self._guard:
            if (start or end < _PAGE_BYTES) and not self._complete(
                window, base, start, min(end, _PAGE_BYTES)
            ):
                low += _PAGE_BYTES
            if high > end > _PAGE_BYTES and not self._complete(window, base, high - _PAGE_BYTES, end):
                high -= _PAGE_BYTES
            for page in [page for page in self._fragments if base + low <= page < base + high]:
                del self._fragments[page]
        if low < high:
            self._write_pages(base + low, window[low:high])

    def _complete(self, window: Array, base: int, start: int, end: int) -> bool:
        """Keep a fragment of a page. If that makes the page whole, put all of it in the window."""
        page = start - start % _PAGE_BYTES
        fragments = self._fragments.setdefault(base + page, [])
        fragments.append((start - page, window[start:end].copy()))
        covered = 0
        for at, data in sorted(fragments, key=lambda fragment: fragment[0]):
            covered = max(covered, at + len(data)) if at <= covered else covered
        if covered < _PAGE_BYTES:
            return False
        for at, data in fragments:
            window[page + at : page + at + len(data)] = data
        return True

    def _write_pages(self, offset: int, pages: Array) -> None:
        try:
            syscalls.write_at(self._cached_fd if self._refused else self._direct_fd, offset, [pages])
        except OSError as error:
            # Some file systems only refuse at the first write, and SMB's locks keep out a second descriptor.
            if error.errno not in (errno.EINVAL, errno.EACCES):
                raise
            self._refused = True
            syscalls.write_at(self._cached_fd, offset, [pages])

    def finish(self) -> None:
        for page, fragments in self._fragments.items():
            for at, data in fragments:
                syscalls.write_at(self._cached_fd, page + at, [data])

    def close(self) -> None:
        os.close(self._direct_fd)
