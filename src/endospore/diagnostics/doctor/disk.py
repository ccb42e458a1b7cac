"""Testing that a file system reads back what was written, and how fast."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

from endospore.diagnostics.doctor.health import Faulty

_MOST_BYTES = 32 << 20
_DAMAGE = (errno.EIO, errno.EBADMSG)


def check_folder(folder: Path) -> str:
    """Write, sync and read back an unnamed temporary file. Returns the speeds, or raises `Faulty`."""
    free = shutil.disk_usage(folder).free
    data = np.random.default_rng(0).bytes(min(_MOST_BYTES, max(1 << 20, free // 4)))
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            began = time.perf_counter()
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            written = time.perf_counter()
            if hasattr(os, "posix_fadvise"):  # Or it would be read from the page cache.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            file.seek(0)
            back, read = file.read(), time.perf_counter()
    except OSError as error:
        if error.errno in _DAMAGE:
            raise Faulty(error.strerror) from error
        raise
    if len(back) != len(data):
        raise Faulty(f"{len(data):,} bytes were written, and {len(back):,} came back")
    if back != data:
        wrong = np.flatnonzero(np.frombuffer(back, np.uint8) != np.frombuffer(data, np.uint8))
        raise Faulty(f"a file came back changed, first at byte {wrong[0]:,}")
    speeds = (len(data) / 1e6 / duration for duration in (written - began, read - written))
    return "writes {:,.0f} MB/s, reads {:,.0f} MB/s, {:,.2f} GB free".format(*speeds, free / 1e9)
