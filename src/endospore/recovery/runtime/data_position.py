"""A job's batches, each found by a position that can be stored and returned to."""

from __future__ import annotations

import copy
import itertools
import logging
from collections.abc import Callable, Generator, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec.structs import replace

from endospore.errors import RecoveryError, UsageError
from endospore.pytorch.data import draws, loaders
from endospore.pytorch.data.batches import prefetched, to_device
from endospore.pytorch.data.carried import Tracker
from endospore.pytorch.data.dealing import Seen
from endospore.pytorch.data.prepared import Batches, Progress
from endospore.pytorch.state import generators
from endospore.pytorch.state.tensors import version
from endospore.recovery.runtime.cursor import Cursor as Cursor
from endospore.recovery.runtime.cursor import for_another_world_size
from endospore.recovery.runtime.data_reader import Place, Reader

_MARKS_A_CHUNK, _MOST_CHUNKS = 64, 256  # Beyond 16,384 fetches of an epoch, draws are no longer marked.

_log = logging.getLogger("endospore")


@dataclass(frozen=True)
class Taken:
    """The batches of one step, or none when the data is over, and the position after them."""

    batches: list[Any]
    epoch: int
    after: bytes


@dataclass(frozen=True)
class Prefetch:
    """How many batches a thread loads ahead, and the device that it puts them on."""

    depth: int
    device: torch.device


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    """What a `BatchSource` needs to know of its job.

    Attributes:
        seek: As in `RecoveryConfig`.
        is_resume: Whether the position at hand is a checkpoint's, so that the script may have been edited.
        collectives: How many this rank has issued.
        gather: Returns every rank's bytes.
    """

    seek: str = "restart"
    is_resume: Callable[[], bool] = lambda: True
    collectives: Callable[[], int] = lambda: 0
    rank: int = 0
    gather: Callable[[bytes], list[bytes]] = lambda data: [data]


class BatchSource:
    """Gives a loader's batches by position. `seeking` is entered around the slow work of finding one.

    `set_epoch` takes the place of the methods of that name in the loader and its parts.

    Attributes:
        first: The position before the first batch.
        generators: The loader's own.
        parts: The loader, and the `DataLoader`s that it wraps.
    """

    def __init__(
        self,
        loader: Any,
        first: Cursor,
        *,
        accumulate: int,
        seeking: Callable[[], AbstractContextManager[None]] = nullcontext,
        prefetch: Prefetch | None = None,
        track: Callable[[object], Tracker] = Tracker,
        set_epoch: Callable[[int], None] | None = None,
    ) -> None:
        self._reader = reader = Reader(loader, track, accumulate, prefetch is not None, set_epoch)
        self.generators, self.parts, self.surroundings = reader.generators, reader.parts, Surroundings()
        self._prefetch, self._accumulate, self._seeking = prefetch, accumulate, seeking
        self._loaded: Generator[tuple[Any, Place]] | None = None
        self._cursor = replace(first, carried=reader.carried())
        self.first = self._position = self._cursor.encode()
        self._last: tuple[bytes, Taken, list[Any], list[tuple[torch.Tensor, int]]] | None = None
        self._looked: tuple[bytes, bytes, list[Any]] | None = None
        self._drawn: list[Any] = []  # The generators as the last fetch left them.
        self._progress: list[Progress] = []  # That of a prepared loader, at each batch of the last fetch.
        self._uses_collectives = False
        self._synchronized = False  # The last fetch began an epoch, and with that a collective.
        self._taken_over = b""  # The position that another world size left, which takes all ranks to find.
        if prefetch and reader.prepared:
            self._prefetch = None
            _log.warning("endospore: `prefetch` is off, since a prepared loader loads ahead by itself.")

    def begin(self) -> bytes:
        """Begin the first pass now, and not with the first `take`. Returns the position."""
        self._start_epoch()
        self._position = self._cursor.encode()
        return self._position

    def take(self, position: bytes, stop_epoch: int | None = None) -> Taken:
        """Take the step's batches at `position`, drawing from the generators as the loader does.

        There are none once the epoch before `stop_epoch` is over. The last ones are kept, so that a step is
        run again without a seek unless it changed their tensors.
        """
        if self._is_kept(position):
            assert self._last is not None
            _, taken, drawn, _ = self._last
            generators.restore(drawn, self.generators)
            return self._hand_out(taken, [])
        cursor = self._cursor if position == self._position else Cursor.decode(position)
        if stop_epoch is not None and cursor.epoch + cursor.spent >= stop_epoch:
            return self._hand_out(Taken([], cursor.epoch, position), [])
        self._go_to(position)
        self._position = b""  # Where the loader is after an error, nobody knows.
        self._synchronized = False
        batches = self._next_batches(stop_epoch)
        self._position = self._cursor.encode()
        taken, versions = Taken(batches, self._cursor.epoch, self._position), list[Any]()
        self._last = (position, taken, self._drawn, versions) if batches else None
        return self._hand_out(taken, versions)

    def seek(self, position: bytes) -> list[str]:
        """Get ready to `take` at `position`. Returns the reasons why the data may differ from before.

        Every rank calls this. If the loader uses collectives, all of them read it again, and else only
        those that have lost their place. An epoch that began with a collective begins again on all.
        """
        began_together = self._synchronized and self._last and self._last[0] == position
        if self._uses_collectives or began_together or position == self._taken_over:
            self._position, self._last, self._looked = b"", None, None
        return [] if self._is_kept(position) else self._go_to(position)

    def look_ahead(self, position: bytes) -> tuple[bool, bytes]:
        """Whether the epoch is over at `position`, and the position once that is known.

        Unless the loader's length tells, this loads the next batch.
        """
        if self._looked and self._looked[:2] == (position, self._position):
            generators.restore(self._looked[2], self.generators)
            return self._cursor.spent, self._position
        cursor = self._cursor if position == self._position else Cursor.decode(position)
        is_counted = self._reader.is_plain or isinstance(self._reader.loader, Sequence)
        is_counted &= not cursor.is_continued
        if cursor.spent or cursor.ahead or (is_counted and cursor.taken < (cursor.batches or 0)):
            return cursor.spent, position
        self._go_to(position)
        self._position = b""
        loaded, before = self._load(1)
        self._put_back(loaded)
        self._cursor = replace(self._cursor, ahead=before) if loaded else self._spent()
        self._position = self._cursor.encode()
        self._looked = position, self._position, self._drawn
        if self._reader.prepared:
            self._reader.prepared.show_again()
        return self._cursor.spent, self._position

    def batches_behind(self, position: bytes) -> tuple[int, int]:
        """At a position that another world size left: the batches that count as taken, and as not to come."""
        self._go_to(position)
        return self._cursor.taken, self._reader.batches_left_out(self._cursor)

    def can_go_to(self, position: bytes) -> bool:
        """Whether the loader can be read from here without an error, for a caller that has another way."""
        if position == self._position:
            return True
        cursor, now = Cursor.decode(position), self._reader.sizes()
        if isinstance(self._reader.loader, Iterator):
            return False
        if cursor.left_by:
            return not cursor.per_batch or cursor.samples == now["samples"]
        return all(
            getattr(cursor, name) in (None, now[name]) for name in ("samples", "batches", "batch_size")
        )

    def release(self) -> None:
        """End the pass, and leave persistent workers to the loader. Another `take` would have to seek."""
        self._read(None)
        self._position, self._last = b"", None
        if self._reader.prepared:
            self._reader.prepared.show(None)

    def close(self) -> None:
        """Like `release`, and let persistent workers go too."""
        self.release()
        self._reader.stop_workers()

    def _is_kept(self, position: bytes) -> bool:
        last = self._last
        return bool(last and last[0] == position and all(version(tensor) == seen for tensor, seen in last[3]))

    def _hand_out(self, taken: Taken, versions: list[tuple[torch.Tensor, int]]) -> Taken:
        batches = _handed_out(taken.batches, versions)
        if prepared := self._reader.prepared:
            prepared.show(self._progress[-1] if batches else None)
            batches = Batches(batches, self._progress, prepared.show)
        return Taken(batches, taken.epoch, taken.after)

    # Going forward.

    def _next_batches(self, stop_epoch: int | None) -> list[Any]:
        while True:
            if self._cursor.start is None:
                self._start_epoch()
            loaded = [] if self._cursor.spent else self._load(self._accumulate)[0]
            cursor = self._cursor
            if loaded:
                place, is_stateful = loaded[-1][1], self._reader.is_stateful
                reload = cursor.taken if is_stateful else place.reload
                self._cursor = replace(
                    cursor,
                    taken=cursor.taken + len(loaded),
                    check=place.check,
                    reload=reload,
                    workers=place.workers,
                    own=place.own,
                    own_at_reload=cursor.own,
                    recent=[fetch for fetch in cursor.recent if fetch[0] >= reload][-4:],
                    ahead=None,
                    seen=_with_indices(cursor, [place for _, place in loaded]),
                    at_last=bool(place.progress and place.progress[0]),
                )
                if len(loaded) < self._accumulate:
                    self._cursor = self._spent()
                self._progress = [place.progress for _, place in loaded if place.progress]
                return [batch for batch, _ in loaded]
            if not (cursor.taken or cursor.is_continued):
                why = "An iterator runs out after one epoch; pass a DataLoader or a list." * (
                    cursor.epoch > 0
                )
                raise UsageError(f"the loader gave no batch in epoch {cursor.epoch}. {why}".strip())
            if stop_epoch is not None and cursor.epoch + 1 >= stop_epoch:
                self._cursor = self._spent()
                return []
            self._cursor = Cursor(cursor.first_epoch, cursor.epoch + 1)

    def _start_epoch(self) -> None:
        reader = self._reader
        self._read(None)
        carried = reader.carried()
        reader.set_epoch(self._cursor.epoch)
        if reader.prepared:  # A seek starts from the generators that this leaves, and needs no collective.
            self._synchronized = True
            reader.prepared.synchronize()
        start, issued = generators.capture(self.generators), self.surroundings.collectives()
        try:
            batches = reader.begin(self._cursor)
        finally:
            collective = self._note_collectives(issued)
        own = reader.own() if loaders.is_torch(reader.loader) else None  # Earlier, it is the last pass's.
        self._cursor = replace(
            self._cursor,
            start=start,
            carried=carried,
            own_at_start=own,
            collective=collective,
            seen=self._cursor.seen or reader.nothing_seen(),
            **reader.sizes(),
        )
        self._read(batches)
        self._drawn = generators.capture(self.generators)

    def _load(self, count: int) -> tuple[list[tuple[Any, Place]], list[Any]]:
        """Load batches, and note in the cursor what that drew. Also returns the generators as they were."""
        before, issued = generators.capture(self.generators), self.surroundings.collectives()
        try:
            loaded = list(itertools.islice(self._loaded or (), count))
        finally:
            collective = self._note_collectives(issued)
        left, self._drawn = self._drawn, generators.capture(self.generators)
        cursor, reader = self._cursor, self._reader
        if collective:
            self._cursor = cursor = replace(cursor, collective=True)
        index = cursor.taken + (cursor.ahead is not None)
        if not index and before != left:
            self._cursor = replace(cursor, first_fetch=before)
        elif before != self._drawn and index:
            used = [old if old != new else None for old, new in zip(before, self._drawn, strict=True)]
            marks = cursor.marks
            if not reader.is_plain or reader.worker_count or cursor.collective:
                shared = [
                    None if state is None or state == last else draws.mark(state)
                    for state, last in itertools.zip_longest(used, left[: len(used)])
                ]
                if any(shared):
                    marks = _with_mark(marks, (index + sum(n for n, _ in cursor.earlier), shared))
            self._cursor = replace(cursor, recent=[*cursor.recent, (index, used)], marks=marks)
        return loaded, before

    def _note_collectives(self, before: int) -> bool:
        used = self.surroundings.collectives() != before
        self._uses_collectives |= used
        return used

    def _spent(self) -> Cursor:
        self._read(None)
        over = replace(self._cursor, spent=True, workers=[], recent=[], marks=[], seen=None, rest=None)
        return replace(over, carried=self._reader.carried())

    def _put_back(self, loaded: list[Any]) -> None:
        if loaded and self._loaded is not None:
            self._loaded = _starting_with(loaded[0], self._loaded)

    def _read(self, batches: Iterator[Any] | None) -> None:
        """Go on from another iterator, once the thread that reads the present one has ended."""
        if self._loaded is not None:
            self._loaded.close()
            self._reader.leave_pass()
        self._loaded = None
        if batches is not None:
            loaded = self._reader.with_places(batches, self._cursor.taken)
            steady = self._reader.is_plain or not self.generators
            self._loaded = (
                _ahead(loaded, self._prefetch, self.generators, steady) if self._prefetch else loaded
            )

    # Going back.

    def _go_to(self, position: bytes) -> list[str]:
        if position == self._position:
            return []
        cursor, at_first, self._position = Cursor.decode(position), self._position == self.first, b""
        if isinstance(self._reader.loader, Iterator) and not self._reader.is_stateful and not at_first:
            raise RecoveryError(
                "the job has to return to an earlier batch, which an iterator cannot. Pass a DataLoader, a "
                "list, or an object with `state_dict` and `load_state_dict`."
            )
        self._read(None)
        held, now = list(self.generators), generators.capture(self.generators)
        self._drawn = []
        with self._seeking():
            if cursor.is_stored and not cursor.left_by and self._reader.has_outgrown_state(cursor):
                cursor = Cursor.decode(for_another_world_size(self.surroundings.gather(position)))
            if cursor.left_by:
                self._taken_over, cursor = position, self._take_over(cursor)
            issued = self.surroundings.collectives()
            try:
                cause = self._seek(cursor)
            finally:
                self._note_collectives(issued)
        # Generators that `set_epoch` has made anew stand in for the old ones. Further ones are as replayed.
        generators.restore(now, self.generators if len(held) == len(self.generators) else ())
        self._position = position
        if cause and self.surroundings.is_resume():
            _log.warning("endospore: the resume is not exact, since %s.", cause)
        return [cause] if cause else []

    def _take_over(self, cursor: Cursor) -> Cursor:
        reader, around = self._reader, self.surroundings
        reader.restore_carried(Cursor.decode(self.first), own=False)  # A survivor has been here before.
        reader.set_epoch(cursor.epoch)
        return reader.take_over(cursor, around.rank, around.gather, trusts=around.seek == "fast")

    def _seek(self, cursor: Cursor) -> str | None:
        reader, around = self._reader, self.surroundings
        if cursor.start is not None and not cursor.spent and (cursor.is_stored or around.is_resume()):
            reader.set_epoch(cursor.epoch)
            cursor = reader.fit(cursor, may_restart=around.seek == "restart")
        self._cursor = cursor = replace(cursor, is_stored=False)
        if cursor.start is None or cursor.spent:
            if cursor.spent:
                reader.set_epoch(cursor.epoch)
            reader.restore_carried(cursor)
            return None
        batches, cause = reader.seek(cursor, thorough=around.seek != "fast")
        # A sampler draws its order in the first fetch, which has to be as it was.
        if not cursor.taken and cursor.is_continued:
            cursor = replace(cursor, ahead=generators.capture(self.generators))
        self._cursor = replace(cursor, **reader.sizes())
        self._read(batches)
        if cursor.ahead:
            generators.restore(cursor.ahead, self.generators)
            self._put_back(list(itertools.islice(self._loaded or (), 1)))
        return cause


def _with_indices(cursor: Cursor, places: list[Place]) -> Seen | None:
    if cursor.seen is None or any(place.indices is None for place in places):
        return None
    return cursor.seen.plus((batch for place in places for batch in place.indices or ()), cursor.samples or 0)


def _with_mark(chunks: list[bytes], mark: Any) -> list[bytes]:
    """Append a mark to the encoded ones, so that a step does not pay for each of those before it."""
    last = msgspec.msgpack.decode(chunks[-1], type=list[msgspec.Raw]) if chunks else []
    if 0 < len(last) < _MARKS_A_CHUNK:
        return [*chunks[:-1], msgspec.msgpack.encode([*last, mark])]
    return [*chunks, msgspec.msgpack.encode([mark])] if len(chunks) < _MOST_CHUNKS else chunks


def _starting_with(first: Any, rest: Generator[Any]) -> Generator[Any]:
    with closing(rest):
        yield first
        yield from rest


def _ahead(
    loaded: Iterator[Any], prefetch: Prefetch, own: list[generators.Generator], steady: bool
) -> Generator[Any]:
    """Move the loading to a thread, unless it would race with the training for random numbers.

    Any shuffling loader draws for its first batch. The second shows whether it draws for each.
    """
    for item in itertools.islice(loaded, 1):
        yield to_device(item, prefetch.device)
    before = generators.capture(own)
    second = [to_device(item, prefetch.device) for item in itertools.islice(loaded, 1)]
    if steady and before == generators.capture(own):
        rest = prefetched(loaded, prefetch.device, prefetch.depth)
    else:
        if second:
            _warn_of_draws()
        rest = (to_device(item, prefetch.device) for item in loaded)
    with closing(rest):
        yield from second
        yield from rest


@cache
def _warn_of_draws() -> None:
    _log.warning(
        "endospore: the loader draws random numbers in this process, so loading ahead would make the run "
        "unrepeatable, and is off. Give the DataLoader `num_workers` to have it."
    )


def _handed_out(value: Any, versions: list[tuple[torch.Tensor, int]]) -> Any:
    """Return a copy of a batch that a step may take apart. Its tensors are noted in `versions`."""
    if isinstance(value, torch.Tensor):
        versions.append((value, version(value)))
    elif isinstance(value, np.ndarray):
        return value.copy()
    elif type(value) in (list, tuple):
        return type(value)(_handed_out(item, versions) for item in value)
    elif isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_handed_out(item, versions) for item in value)
    elif isinstance(value, MutableMapping):
        items = {key: _handed_out(item, versions) for key, item in value.items()}
        value = copy.copy(value)
        value.update(items)
    return value
