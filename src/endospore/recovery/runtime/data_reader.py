"""Beginning a pass over a loader, at an epoch's start or at a cursor within it."""

from __future__ import annotations

import hashlib
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from torch.utils.data import IterableDataset

from endospore.errors import UsageError
from endospore.pytorch.data import dealing, draws, loaders, workers
from endospore.pytorch.data.batches import fingerprint
from endospore.pytorch.data.carried import Carried, Pool, Tracker
from endospore.pytorch.data.prepared import PreparedLoader, Progress
from endospore.pytorch.state import generators, libraries
from endospore.pytorch.state.serialization import pack, unpack
from endospore.recovery.runtime.cursor import Cursor

PROGRESS_S = 10.0
_MOST_NOTED = 1 << 21  # In a larger dataset, a count stands for the samples taken wherever it can.

_END = object()
_log = logging.getLogger("endospore")


class Place(msgspec.Struct):
    """The loader's state just after it gave a batch. By the time of the batch's use, it may be further."""

    check: int
    reload: int
    workers: list[Any]
    own: bytes | None
    progress: Progress | None
    indices: list[Any] | None


class Reader:
    """Reads the script's loader.

    Attributes:
        parts: The loader, and the loaders that it wraps.
        generators: The loader's own. The list is changed in place when `set_epoch` makes new ones.
        can_skip: There is one `DataLoader`, whose indices can be passed over, with a batch for each batch.
        is_plain: That is the loader itself.
        prepared: Accelerate's wrapper, if there is one around the only `DataLoader`.
    """

    def __init__(
        self,
        loader: Any,
        track: Callable[[object], Tracker],
        accumulate: int,
        eager: bool,
        set_epoch: Callable[[int], None] | None = None,
    ) -> None:
        self.loader, self._torch = loader, loaders.torch_loaders(loader)
        self._counting = loaders.counting_loaders(loader)
        self.parts = [loader, *(inner for inner in (*self._torch, *self._counting) if inner is not loader)]
        prepared = loaders.prepared_loaders(loader)
        self.prepared = PreparedLoader(prepared[0]) if len(prepared) == len(self._torch) == 1 else None
        self.generators = list(loaders.own_generators(loader).values())
        self.is_stateful = loaders.is_stateful(loader)
        self._trackers = [track(part) for part in self.parts]
        self._only = self._torch[0] if len(self._torch) == 1 else None
        self._inner = None if self.is_stateful else self._only
        self._is_indexed = loaders.is_indexed(self._only) and bool(
            self._only is loader or self.prepared or _are_equally_long(loader, self._only)
        )
        self._indices: list[Any] | None = None  # Of the batch that was loaded last.
        self.can_skip = loaders.is_seekable(self._inner) and (
            self._inner is loader or _are_equally_long(loader, self._inner)
        )
        self.is_plain = self.can_skip and self._inner is loader
        self.worker_count = self._inner.num_workers if self._inner is not None else 0
        # A sampler must not draw from a recorded generator on the prefetching thread.
        self._eager = eager and self.is_plain and loaders.length(loader) is not None
        # A sampler draws its order in the first fetch, and a wrapper may be a batch ahead of what it gives.
        self._margin = accumulate + (0 if self.is_plain and self.worker_count else 1 if self.is_plain else 2)
        self._pass, self._set_epoch = workers.Pass(), set_epoch

    # Between passes.

    def carried(self) -> bytes:
        found = [tracker.capture(part) for part, tracker in zip(self.parts, self._trackers, strict=True)]
        return msgspec.msgpack.encode((found, None if loaders.is_torch(self.loader) else self.own()))

    def restore_carried(self, cursor: Cursor, *, own: bool = True) -> bool:
        """Returns whether persistent workers were among it."""
        if cursor.carried is None:  # Workers that are already running draw no seed for a new epoch.
            began = cursor.epoch > cursor.first_epoch or cursor.spent
            found, state = [Carried(pool=Pool() if began else None) for _ in self.parts], cursor.own
        else:
            found, state = msgspec.msgpack.decode(cursor.carried, type=tuple[list[Carried], bytes | None])
        for part, tracker, carried in zip(self.parts, self._trackers, found, strict=False):
            tracker.restore(part, carried)
        for part in self._counting if cursor.carried is None else ():
            libraries.with_state(part).load_state_dict({"passes": cursor.epoch + cursor.spent})
        if own and state is not None and self.is_stateful and (cursor.carried or cursor.spent):
            self.loader.load_state_dict(unpack(state))
            if self.prepared:
                self.prepared.take_up_state()
        return any(carried.pool for carried in found)

    def own(self) -> bytes | None:
        return pack(self.loader.state_dict(), "loader") if self.is_stateful else None

    def set_epoch(self, epoch: int) -> None:
        self._set_epoch(epoch) if self._set_epoch else loaders.set_epoch(self.loader, epoch)
        self.generators[:] = loaders.own_generators(self.loader).values()
        if self._set_epoch:  # The dataset has not heard of it.
            return
        for part, tracker in zip(self.parts, self._trackers, strict=True):
            if part is self.loader or getattr(self.loader, "dataset", None) is part.dataset:
                tracker.epoch = epoch

    def sizes(self) -> dict[str, Any]:
        """The fields of a cursor that describe the loader."""
        inner, prepared = self._only, self.prepared
        size, count = prepared and prepared.samples_per_read, getattr(inner, "num_workers", 0)
        return {
            "stream": (max(1, count), prepared.reads_per_batch, size) if prepared and size else None,
            "samples": None if inner is None else loaders.length(inner.dataset),
            "batches": loaders.length(self.loader),
            "batch_size": loaders.batch_size(inner),
            "per_batch": self._samples_per_batch(),
        }

    def nothing_seen(self) -> dealing.Seen | None:
        """Where to note an epoch's samples, or None if they are not noted."""
        samples = self._is_indexed and self.sizes()["samples"]
        return (
            dealing.Seen() if samples and (samples <= _MOST_NOTED or not self._samples_per_batch()) else None
        )

    def _samples_per_batch(self) -> int | None:
        """On a single rank, Accelerate leaves the batch sampler as it is."""
        count = loaders.samples_per_batch(self._inner)
        if count is None and self.prepared and self.prepared.is_sharded and loaders.is_seekable(self._inner):
            return loaders.batch_size(self._inner)
        return count

    def _earlier_order(self, cursor: Cursor) -> Any:
        """The sampler that another world size began this epoch with, or None if it is the loader's own.

        Accelerate gives a sampler a generator on several ranks. On one, it shuffles by the global generator.
        """
        if not (cursor.dealt and cursor.start and self.prepared and self._samples_per_batch()):
            return None
        states = cursor.start[len(generators.capture()) :]
        if len(states) == len(self.generators):
            return None
        if len(states) + len(self.generators) > 1:
            return None
        generator = torch.Generator() if states else None
        if generator is not None:
            generators.set_state(generator, states[0])
        return loaders.sampler_with(self._inner, generator)

    def leave_pass(self) -> None:
        for tracker in self._trackers:
            tracker.forget_workers()
        for inner in self._torch:
            workers.plan(inner, None)

    def stop_workers(self) -> None:
        for inner in self._torch:
            workers.stop(inner)

    # Passes.

    def begin(self, cursor: Cursor, skip: int = 0) -> Iterator[Any]:
        """Begin a pass, less its first `skip` batches and what the cursor says that others took."""
        indices = loaders.Indices(skip=skip, eager=self._eager and bool(self.generators))
        indices.rest = msgspec.msgpack.decode(cursor.rest) if cursor.rest else None
        indices.streamed = cursor.streamed
        if self._inner is not None:
            indices.dealt, indices.earlier = cursor.dealt, cursor.earlier
            indices.order = self._earlier_order(cursor)
        self._pass = workers.Pass(
            indices=indices, states=cursor.workers if skip else [], rounds=deque(maxlen=self._margin + 8)
        )
        for inner in self._torch:
            workers.plan(inner, self._pass if inner is self._only else workers.Pass())
        batches = self.prepared.begin(self.loader) if self.prepared else iter(self.loader)
        return map(self._note_indices, batches) if self._is_indexed else batches

    def _note_indices(self, batch: Any) -> Any:
        assert self._only is not None
        prepared = self.prepared
        reads = prepared.reads_per_batch * prepared.is_reading if prepared else 1
        self._indices = workers.take_indices(self._only, reads)
        return batch

    def with_places(self, batches: Iterator[Any], taken: int) -> Generator[tuple[Any, Place]]:
        for count, batch in enumerate(batches, taken + 1):
            reload, states = max(0, count - self._margin) * self.can_skip, list[Any]()
            if self.worker_count and self.can_skip:
                rounds = reversed(self._pass.rounds)
                reload, states = next((found for found in rounds if found[0] <= reload), (0, []))
            progress = self.prepared.progress() if self.prepared else None
            yield batch, Place(fingerprint(batch), reload, states, self.own(), progress, self._indices)

    def has_outgrown_state(self, cursor: Cursor) -> bool:
        """Whether the loader's own state counts batches of another size, and the samples seen can serve."""
        now = self.sizes()
        is_resized = cursor.batch_size != now["batch_size"] and cursor.samples == now["samples"]
        return self.is_stateful and cursor.seen is not None and is_resized

    def take_over(
        self, cursor: Cursor, rank: int, gather: Callable[[bytes], list[bytes]], *, trusts: bool
    ) -> Cursor:
        """This rank's cursor, from the one that a job of another size left. Every rank calls this.

        With `trusts`, a loader's own state is taken to hold for any number of ranks.
        """
        now, fresh = self.sizes(), Cursor(cursor.first_epoch, cursor.epoch)
        cursor, is_as_long = replace(cursor, left_by=0), cursor.samples == now["samples"]
        if cursor.per_batch and None not in (cursor.samples, now["samples"]) and not is_as_long:
            return cursor  # The dataset has changed, which is for `fit` to meet.
        rest = self._deal(cursor, is_as_long, rank, gather) if cursor.seen else None
        if rest is not None:
            over = replace(fresh, taken=1, start=cursor.start, spent=True)
            return replace(fresh, seen=cursor.seen, rest=msgspec.msgpack.encode(rest)) if rest else over
        cursor = replace(cursor, seen=None)
        is_streamed = cursor.streamed and now["stream"] and now["stream"][0] == len(cursor.streamed)
        if is_streamed or (cursor.dealt and now["per_batch"] and self._knows_order(cursor)):
            return replace(cursor.without_place(), earlier=[], own=None, own_at_start=None, **now)
        is_stream = any(isinstance(inner.dataset, IterableDataset) for inner in self._torch)
        is_as_long &= now["batches"] is not None and cursor.batches == now["batches"]
        keeps_place = cursor.is_common or (is_as_long and not is_stream) or (trusts and self.is_stateful)
        if keeps_place and not (cursor.dealt or cursor.streamed):
            return replace(cursor, samples=None, batches=None)
        if rank == 0:
            _log.warning(
                "endospore: the world size has changed, and it cannot be known how this loader shares its "
                "data among ranks. So that no sample is missed, epoch %d begins again, with the weights and "
                "the step as they are. The samples of the %d batches that each rank had taken come twice.",
                cursor.epoch,
                cursor.taken + sum(count for count, _ in cursor.earlier),
            )
        return fresh

    def _deal(
        self, cursor: Cursor, is_as_long: bool, rank: int, gather: Callable[[bytes], list[bytes]]
    ) -> list[Any] | None:
        """This rank's part of what the ranks' samplers give beyond the samples seen, if all can tell that."""
        assert cursor.seen and cursor.samples and cursor.start
        states, share = generators.capture(self.generators), None
        # Ranks that draw alike go on doing so, and then draw the order that the epoch began with.
        is_alike = len(set(gather(hashlib.sha256(msgspec.msgpack.encode(states[1:])).digest()))) == 1
        if is_alike and len(states) == len(cursor.start):
            generators.restore(cursor.start, self.generators)
        elif self.prepared:
            self.prepared.synchronize()
        if self._only is not None and self._is_indexed and is_as_long:
            is_reading = not self.prepared or self.prepared.is_reading
            share = dealing.Share.of(loaders.index_sampler(self._only) if is_reading else (), cursor.samples)
        offered = gather(msgspec.msgpack.encode(share))
        if any(data == msgspec.msgpack.encode(None) for data in offered):
            return None
        size, drop_last = loaders.plain_batching(self._only)
        shares = [msgspec.msgpack.decode(data, type=dealing.Share) for data in offered]
        rest = dealing.deal(
            shares,
            rank,
            cursor.seen,
            cursor.samples,
            batch_size=size,
            drop_last=drop_last,
            by_batch=bool(self.prepared),
        )
        return [] if drop_last and self.prepared and len(rest) < self.prepared.reads_per_batch else rest

    def batches_left_out(self, cursor: Cursor) -> int:
        """How many fewer than its length a pass has, since another world size began its epoch."""
        whole = loaders.length(self.loader) or 0
        if cursor.dealt and self._inner is not None:
            return whole - sum(1 for _ in loaders.Indices(dealt=cursor.dealt).of(self._inner))
        return (
            max(0, whole - len(msgspec.msgpack.decode(cursor.rest))) if cursor.rest else whole * cursor.spent
        )

    def _knows_order(self, cursor: Cursor) -> bool:
        """Whether the generator of the epoch's order can be told from the dataset's. See `_earlier_order`."""
        count = len(cursor.start or ()) - len(generators.capture())
        return not self.prepared or count == len(self.generators) or count + len(self.generators) == 1

    def fit(self, cursor: Cursor, may_restart: bool) -> Cursor:
        """A cursor within an epoch, for the loader as it is now. Raises if there is no such place in it."""
        now = self.sizes()
        was = cursor.batch_size
        if was is None and cursor.taken and cursor.per_batch and now["per_batch"]:  # Version 1.
            was = cursor.per_batch * now["batch_size"] // now["per_batch"]
        is_resized = None not in (was, now["batch_size"]) and was != now["batch_size"]
        if None not in (cursor.samples, now["samples"]) and cursor.samples != now["samples"]:
            change = f"the dataset has {now['samples']} samples, and had {cursor.samples}"
        elif (
            None not in (cursor.batches, now["batches"])
            and cursor.batches != now["batches"]
            and not is_resized
        ):
            change = f"the loader has {now['batches']} batches, and had {cursor.batches}"
        elif is_resized and was and self._inner is not None:
            return replace(cursor.without_place(), earlier=[*cursor.earlier, (cursor.taken, was)], **now)
        elif is_resized and self.is_stateful:
            _log.warning(
                "endospore: the batch size has changed, so the loader's own state is trusted unchecked."
            )
            return replace(cursor, check=None, carried=None, **now)
        else:
            return cursor
        if cursor.taken == cursor.batches:
            return replace(cursor, spent=True, carried=None, own=None)
        if not may_restart:
            raise UsageError(
                f"{change} when the run stopped, {cursor.taken} batches into epoch {cursor.epoch}. Finish "
                "it with the data as it was, or give the Job `recovery=RecoveryConfig(seek='restart')`, "
                "which keeps the step and all other state and begins this epoch again on the new data."
            )
        _log.warning("endospore: %s, so epoch %d begins again.", change, cursor.epoch)
        return Cursor(cursor.epoch, cursor.epoch)

    def seek(self, cursor: Cursor, *, thorough: bool) -> tuple[Iterator[Any], str | None]:
        """The rest of the cursor's epoch, and why it may differ from before. This draws from generators.

        Ranks whose loaders use collectives all take the same way, whatever their batches turn out to be.
        """
        if cursor.check is None:
            return self._unchecked(cursor), None
        draws_far_ahead = self.is_plain and self.worker_count and cursor.marks and thorough
        has_shortcut = cursor.own_at_reload if self.is_stateful else self.can_skip and not draws_far_ahead
        if self.prepared and self.prepared.pads_from_stream:
            has_shortcut = False
        is_same, how = False, "reading the epoch again"
        if has_shortcut and cursor.reload and not cursor.collective:
            batches, is_same = self._replay(cursor, cursor.reload, cursor.own_at_reload)
            how = how if thorough else "seek='fast'"
        if not is_same and how != "seek='fast'":
            batches = iter(())  # Lets the workers of the first try go.
            batches, is_same = self._replay(cursor, 0, None)
        if is_same:
            return batches, None
        if self.is_stateful and cursor.own is not None and not cursor.collective:
            batches, _ = self._replay(cursor, cursor.taken, cursor.own)
        where = f"batch {cursor.taken} of epoch {cursor.epoch}"
        return batches, f"the data is not repeatable: {how} gave another {where}"

    def _unchecked(self, cursor: Cursor) -> Iterator[Any]:
        """For a cursor of version 1, or one that was made to fit another loader or world size."""
        if self.is_stateful and cursor.own is not None:
            return self._replay(cursor, cursor.taken, cursor.own)[0]
        count = self.worker_count
        skip = cursor.taken - cursor.taken % count if count else max(0, cursor.taken - 1)
        return self._replay(cursor, skip * self.is_plain, None)[0]

    def _replay(self, cursor: Cursor, skip: int, own: bytes | None) -> tuple[Iterator[Any], bool]:
        """Load the batches from `skip` up to the cursor. Returns the rest, and if the last one checks."""
        assert cursor.start is not None
        self.leave_pass()
        had_workers = self.restore_carried(cursor, own=own is None)
        self.set_epoch(cursor.epoch)
        generators.restore(cursor.start, self.generators)
        state = own or (None if had_workers else cursor.own_at_start)
        if state is not None and self.is_stateful:
            self.loader.load_state_dict(unpack(state))
        batches = self.begin(cursor, 0 if own else skip)
        if cursor.first_fetch:
            generators.restore(cursor.first_fetch, self.generators)
        reads_earlier = self._inner is not None and isinstance(self._inner.dataset, IterableDataset)
        earlier = sum(count for count, _ in cursor.earlier)
        recent = dict(cursor.recent)
        marks = {} if skip else {i: m for chunk in cursor.marks for i, m in msgspec.msgpack.decode(chunk)}
        batch, said_s = _END, time.monotonic()
        for index in range(-earlier if reads_earlier else skip, cursor.taken):
            if index in recent and (own or index > skip):
                generators.restore(recent[index], self.generators)
            elif index + earlier in marks and not self._draw_on(marks[index + earlier]):
                marks = {}
            if (batch := next(batches, _END)) is _END:
                break
            if time.monotonic() - said_s > PROGRESS_S:
                said_s = time.monotonic()
                done, whole = index + earlier + 1, cursor.taken + earlier
                _log.warning("endospore: reading epoch %d again: batch %d of %d", cursor.epoch, done, whole)
        if skip and not (own or self.is_plain) and cursor.batches and not cursor.is_continued:
            batches = _ending_after(batches, cursor.batches - cursor.taken)
        return batches, batch is not _END and fingerprint(batch) == cursor.check

    def _draw_on(self, marks: list[Any]) -> bool:
        """Make the draws that the script made between two fetches. Returns False if they cannot be found."""
        now = generators.capture(self.generators)
        found = [mark and draws.find(mark, state) for mark, state in zip(marks, now, strict=False)]
        generators.restore(found, self.generators)
        return all(state is not None for mark, state in zip(marks, found, strict=False) if mark)


def _are_equally_long(loader: object, other: object) -> bool:
    return (length := loaders.length(loader)) is not None and length == loaders.length(other)


def _ending_after(batches: Iterator[Any], count: int) -> Iterator[Any]:
    """A wrapper that counts its batches has not seen those that were passed over, and would ask for more."""
    yield from itertools.islice(batches, count)
    try:
        next(batches, None)
    except RuntimeError as error:
        if not isinstance(error.__cause__, StopIteration):
            raise
