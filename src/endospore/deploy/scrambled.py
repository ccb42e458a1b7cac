"""Another source's tensors, scrambled as they are read, in bounded memory."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from endospore.deploy.secret_file import Scramble
from endospore.errors import CheckpointError
from endospore.tensors.dtypes import Array
from endospore.tensors.tensor_source import Read, TensorSource, plan_reads, whole_tensor

# Reading rows one by one would check the same blocks many times over. So each window of scrambled rows is
# picked out of one pass over the tensor, and a tensor larger than a window takes several passes.
WINDOW_BYTES = 64 << 20
SLAB_BYTES = 8 << 20


class Scrambled(TensorSource):
    """A `TensorSource` that applies `scrambles` to another's tensors, a window of rows at a time."""

    def __init__(self, source: TensorSource, scrambles: Mapping[str, Scramble]) -> None:
        self.origin = source.origin
        self.tensors = {
            name: whole_tensor(info.dtype, info.shape) if name in scrambles else info
            for name, info in source.tensors.items()
        }
        self._source, self._scrambles = source, scrambles
        self._lock, self._window = threading.Lock(), lru_cache(maxsize=2)(self._make_window)

    def read(self, reads: Sequence[Read]) -> None:
        self._source.read([read for read in reads if read.name not in self._scrambles])
        for read in reads:
            if read.name in self._scrambles and read.out.size:
                region, rows = read.region, self._rows(read.name, WINDOW_BYTES)
                for first in range(region.start[0] // rows * rows, region.stop[0], rows):
                    with self._lock:
                        window = self._window(read.name, first)
                    low, high = max(first, region.start[0]), min(first + rows, region.stop[0])
                    part = window[region.narrow(0, low - first, high - first).index]
                    read.out[low - region.start[0] : high - region.start[0]] = part

    def sample(self, name: str, count: int) -> tuple[float, ...]:
        """The first values of a scrambled tensor, as many as its first row has at most."""
        values = self._scrambled(name, 0, 1 if len(self.tensors[name].shape) > 1 else count)
        wide = values.view(self.tensors[name].dtype.numpy).reshape(-1)[:count].astype(np.float64)
        return tuple(wide.tolist()) if np.isfinite(wide).all() else ()

    def _rows(self, name: str, nbytes: int) -> int:
        info = self.tensors[name]
        return max(1, nbytes // (math.prod(info.shape[1:]) * info.dtype.itemsize))

    def _make_window(self, name: str, first: int) -> Array:
        return self._scrambled(name, first, first + self._rows(name, WINDOW_BYTES))

    def _scrambled(self, name: str, first: int, stop: int) -> Array:
        info, scramble = self.tensors[name], self._scrambles[name]
        wanted = scramble.orders.get(0, np.arange(info.shape[0]))[first:stop]
        factors = np.broadcast_to(scramble.factors, (info.shape[0], *scramble.factors.shape[1:]))[first:stop]
        window, rows = (
            np.empty((len(wanted), *info.shape[1:]), info.dtype.carrier),
            self._rows(name, SLAB_BYTES),
        )
        for slab in np.unique(wanted // rows):
            places = np.flatnonzero(wanted // rows == slab)
            region = info.region.narrow(0, int(wanted[places].min()), int(wanted[places].max()) + 1)
            held = np.empty(region.shape, info.dtype.carrier)
            self._source.read(plan_reads(self._source, name, held, region))
            values = held[wanted[places] - region.start[0]].view(info.dtype.numpy)
            for axis, order in scramble.orders.items():
                values = values.take(order, axis) if axis else values
            with np.errstate(all="ignore"):
                scaled = values * factors[places].astype(values.dtype)
                if not np.isfinite(scaled).all() and (np.isfinite(values) != np.isfinite(scaled)).any():
                    message = f"scaling {name!r} overflows {info.dtype}. Choose a smaller scale."
                    raise CheckpointError(message, path=self.origin)
            window[places] = scaled.view(info.dtype.carrier)
        return window
