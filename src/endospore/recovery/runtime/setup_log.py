"""The results of the collectives on the way to a loop, for a worker that has to go that way alone.

The log has a section for each such stretch of the script: the set-up, the start of a function given to
`job.run`, and the start of an epoch. A result that all ranks share is stored once, under its hash.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections import deque
from collections.abc import Callable
from typing import Any

from torch.distributed import DistNetworkError, Store

from endospore.pytorch.state.serialization import pack_if_possible
from endospore.recovery.hostmem.slots import StoreSlots

MOST_BYTES = 64 << 20
"""Of one section, for one rank. Past that, a death restarts every worker."""

Mark = tuple[str | None, int]


class SetupLog:
    """Keeps results in the job's store, while `is_needed` says that some worker could read them."""

    def __init__(self, store: Store, rank: int, is_needed: Callable[[], bool]) -> None:
        self._store, self._rank, self._is_needed = store, rank, is_needed
        self._section: str | None = "setup"
        self._count = self._bytes = 0
        self._epochs: deque[tuple[str, list[tuple[StoreSlots, int]]]] = deque()

    @property
    def mark(self) -> Mark:
        """The present place, for `go_to`. With no section, nothing is logged."""
        return self._section, self._count

    def go_to(self, section: str | None, count: int = 0) -> None:
        self._section, self._count, self._bytes = section, count, 0

    def begin_epoch(self, section: str) -> None:
        """Start an epoch's section, and drop all but the last three, to which no rank can return."""
        self.go_to(section)
        if all(name != section for name, _ in self._epochs):
            self._epochs.append((section, []))
        if len(self._epochs) > 3:
            for slots, slot in self._epochs.popleft()[1]:
                slots.clear(slot)

    def next_entry(self) -> Mark:
        self._count += 1
        return self.mark

    def write(self, entry: Mark, value: Any) -> None:
        section, index = entry
        if not (
            section and self._is_needed() and (data := pack_if_possible(value, MOST_BYTES - self._bytes))
        ):
            return
        self._bytes += len(data)
        digest = hashlib.sha256(data).digest()
        places = [(self._values(section, digest), 0), (self._index(section), index)]
        with contextlib.suppress(DistNetworkError):  # The head is lost, which the next boundary shows.
            if self._store.add(f"setup/{section}/{digest.hex()}/writers", 1) == 1:
                places[0][0].put(0, data)
            places[1][0].put(index, digest)
        if self._epochs and self._epochs[-1][0] == section:
            self._epochs[-1][1].extend(places)

    def read(self, entry: Mark) -> bytes | None:
        """The packed value, or None if it was not logged."""
        section, index = entry
        if section is None or not (digest := self._index(section).get(index)):
            return None
        return self._values(section, digest).get(0)

    def _index(self, section: str) -> StoreSlots:
        return StoreSlots(self._store, f"setup/{section}/rank-{self._rank}")

    def _values(self, section: str, digest: bytes) -> StoreSlots:
        return StoreSlots(self._store, f"setup/{section}/{digest.hex()}")
