"""A place in a job's data, as it is stored."""

from __future__ import annotations

import logging
from typing import Any

import msgspec
from msgspec.structs import replace

_log = logging.getLogger("endospore")


class Cursor(msgspec.Struct, frozen=True, omit_defaults=True):
    """A place in the data. One of version 1 has none of the fields from `carried` on."""

    #: The epoch in which the loader was first read.
    first_epoch: int = 0
    epoch: int = 0
    taken: int = 0
    #: The generators as the epoch began, from which a shuffling loader takes its order. None until then.
    start: list[Any] | None = None
    #: The generators of the loader's worker processes after `reload` batches.
    workers: list[Any] = []
    #: The state of a loader that has one.
    own: bytes | None = None
    #: Samples that all ranks together take with each batch, and those that another world size took.
    per_batch: int | None = None
    dealt: int = 0
    #: The loader has been seen to run out.
    spent: bool = False
    #: The generators as they were when the next batch was loaded ahead of its step.
    ahead: list[Any] | None = None
    #: What the loader carried into the epoch, or once it is spent, out of it.
    carried: bytes | None = None
    #: The fingerprint of the last batch taken.
    check: int | None = None
    #: A shortcut passes over this many batches and loads the rest, so that there is a batch to check.
    reload: int = 0
    #: The loader's own state after `reload` batches, and as the epoch began.
    own_at_reload: bytes | None = None
    own_at_start: bytes | None = None
    #: For the fetches since `reload`: the first batch's index, and the generators that it drew from, before.
    recent: list[tuple[int, list[Any]]] = []
    #: For every fetch that drew from a generator after the script had: the index, and `draws.mark`s.
    marks: list[bytes] = []
    #: The loader has used a collective in this epoch.
    collective: bool = False
    #: The lengths of the dataset and the loader, and the batch size, where they are known.
    samples: int | None = None
    batches: int | None = None
    batch_size: int | None = None
    #: The batches of this epoch that came before `taken`, under other batch sizes: counts and sizes.
    earlier: list[tuple[int, int]] = []
    #: The generators before the first fetch, if the script has drawn from them since the pass began.
    first_fetch: list[Any] | None = None

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> Cursor:
        return msgspec.msgpack.decode(data, type=cls)

    def for_another_world_size(self) -> Cursor:
        """Turn rank 0's cursor into one for any rank of a job of another size."""
        shared = replace(self, carried=None, check=None, batches=None, recent=[], marks=[])
        if self.per_batch is None:
            if self.start is not None and not self.spent:
                warn_of_lost_place()
            return replace(shared, samples=None, workers=[])
        ranks = self.per_batch // (self.batch_size or self.per_batch)
        used = self.taken * self.per_batch + ranks * sum(count * size for count, size in self.earlier)
        return replace(shared.without_place(), dealt=self.dealt + used, earlier=[], batch_size=None)

    def without_place(self) -> Cursor:
        """Return this cursor with no batch taken, for a caller that counts those itself."""
        return replace(self, taken=0, reload=0, workers=[], ahead=None, check=None, recent=[])


def warn_of_lost_place() -> None:
    _log.warning(
        "endospore: the world size has changed, and this loader's place cannot be carried over. "
        "Samples of this epoch may be repeated or missed."
    )
