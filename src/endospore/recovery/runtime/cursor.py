"""A place in a job's data, as it is stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from endospore.pytorch.data.dealing import Seen, seen_by_all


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
    #: The samples of a map-style dataset that this rank has taken in this epoch, if they are known.
    seen: Seen | None = None
    #: This rank's index batches since another world size left the epoch, encoded.
    rest: bytes | None = None
    #: For a stream that ranks share by position: its workers, their batches in one of ours, and their size.
    stream: tuple[int, int, int] | None = None
    #: The samples that other world sizes took from each of those workers.
    streamed: list[int] = []
    #: The loader has said that the batch just taken is its last.
    at_last: bool = False
    #: The size of the job that left this cursor, until one of another size has taken it over.
    left_by: int = 0
    #: All ranks of that job had the same last batch.
    is_common: bool = False
    #: It is a checkpoint's, so the loader may have been edited. A replacement in the first step must know.
    is_stored: bool = False

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> Cursor:
        return msgspec.msgpack.decode(data, type=cls)

    @property
    def is_continued(self) -> bool:
        """Whether the epoch began under another world size or batch size, which `taken` leaves out."""
        return bool(self.dealt or self.earlier or self.streamed or self.rest)

    def without_place(self) -> Cursor:
        """Return this cursor with no batch taken, for a caller that counts those itself."""
        return replace(self, taken=0, reload=0, workers=[], ahead=None, check=None, recent=[])


def from_checkpoint(position: bytes) -> bytes:
    cursor = Cursor.decode(position) if position else Cursor()
    return position if cursor.start is None or cursor.spent else replace(cursor, is_stored=True).encode()


def for_another_world_size(ranks: Sequence[bytes]) -> bytes:
    """Join all ranks' cursors into one for any rank of a job of another size. See `Reader.take_over`."""
    if not ranks[0] or (first := Cursor.decode(ranks[0])).left_by:
        return ranks[0]
    shared = replace(first, carried=None, check=None, recent=[], marks=[], workers=[], rest=None, seen=None)
    if first.spent or first.at_last or (first.taken == first.batches and not first.is_continued):
        return replace(shared, spent=True, own=first.own if first.spent else None).encode()
    if not (first.taken or first.is_continued):
        return Cursor(first.first_epoch, first.epoch).encode()
    cursors = [Cursor.decode(data) for data in ranks]
    seen = [cursor.seen for cursor in cursors if cursor.seen and cursor.samples == first.samples]
    dealt, streamed = 0, list[int]()
    if first.per_batch and not first.rest:
        shares = first.per_batch // (first.batch_size or first.per_batch)
        dealt = (
            first.dealt + first.taken * first.per_batch + shares * sum(n * size for n, size in first.earlier)
        )
    if first.stream and not (first.marks or first.earlier):  # With marks, the order needs the model's draws.
        workers, reads, size = first.stream
        before = first.streamed or [0] * workers
        streamed = [
            had + size * len(range(at, first.taken * reads, workers)) for at, had in enumerate(before)
        ]
    return replace(
        shared,
        left_by=len(ranks),
        is_stored=True,
        seen=seen_by_all(seen, first.samples) if first.samples and len(seen) == len(ranks) else None,
        dealt=dealt,
        streamed=streamed,
        is_common=len(ranks) > 1 and first.check is not None and all(c.check == first.check for c in cursors),
    ).encode()
