"""What loaders carry from one pass into the next: generators, counters, orders and persistent workers."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Iterator
from typing import Any

import msgspec
from torch.utils.data import DataLoader

from endospore.pytorch.data import loaders, prepared, workers
from endospore.pytorch.data.attributes import Attributes
from endospore.pytorch.state import generators


class Pool(msgspec.Struct):
    """The state of persistent workers. `epoch` is the one their dataset was set to, if that is known."""

    seed: int | None = None
    states: list[bytes] = []
    epoch: int | None = None


class Carried(msgspec.Struct, omit_defaults=True):
    generators: dict[str, Any] = {}
    attributes: dict[str, Any] = {}
    pool: Pool | None = None


class Tracker:
    """Reads and sets what one loader carries. It does not keep the loader alive.

    Attributes:
        epoch: The one that the loader was last set to.
    """

    def __init__(self, loader: object) -> None:
        self.epoch: int | None = None
        self._attributes = Attributes(_parts(loader))
        self._pool: Pool | None = None
        self._activity: object = None
        self.unread = Carried(_generator_states(loader))  # Its generators as they were when it was first met.

    def is_stale(self, loader: object) -> bool:
        return loaders.is_torch(loader) and workers.activity(loader) != self._activity

    def capture(self, loader: object) -> Carried:
        """This waits for persistent workers to load what they have been asked for."""
        if loaders.is_torch(loader) and self.is_stale(loader):
            activity, epoch = workers.activity(loader), self._pool.epoch if self._pool else self.epoch
            self._pool = Pool(*workers.read_states(loader), epoch) if activity else None
            self._activity = activity
        return Carried(_generator_states(loader), self._attributes.changes(_parts(loader)), self._pool)

    def restore(self, loader: object, carried: Carried) -> None:
        if loaders.is_torch(loader) and (self.is_stale(loader) or carried.pool != self._pool):
            self._restore_pool(loader, carried.pool if loader.persistent_workers else None)
        self._attributes.restore(_parts(loader), carried.attributes)
        for path, generator in loaders.own_generators(loader).items():
            generators.set_state(generator, carried.generators.get(path))

    def forget_workers(self) -> None:
        """Drop the workers' known state, which has moved on, so that the next `capture` asks them."""
        self._activity = self._activity and ()

    def _restore_pool(self, loader: DataLoader[Any], pool: Pool | None) -> None:
        workers.stop(loader)
        if pool:
            with generators.preserved(list(loaders.own_generators(loader).values())):
                if pool.epoch is not None:
                    loaders.set_epoch(loader, pool.epoch)
                workers.start(loader, pool.seed, pool.states)
                if pool.epoch is not None and self.epoch is not None:
                    loaders.set_epoch(loader, self.epoch)
        self._pool, self._activity = pool, workers.activity(loader)


_claimed: weakref.WeakValueDictionary[int, Tracker] = weakref.WeakValueDictionary()


def claim(loader: object) -> Tracker:
    """Have the job leave the loader alone, for an owner that stores its state itself."""
    _claimed[id(loader)] = tracker = Tracker(loader)
    return tracker


class LoaderStates:
    """The state of the loaders that no loop over steps is reading: a validation's, or any between epochs.

    Another process knows a loader by its type and sizes, among those that exist when it restores. One that
    is made later starts afresh, as it did in the first process. Loaders that are alike take their states in
    the order in which they are first read.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], Tracker]] = {}
        self._in_use: set[int] = set()
        self._unclaimed: list[tuple[list[Any], Carried]] = []
        self._candidates: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._captured: bytes | None = None

    def track(self, loader: object) -> Tracker:
        self._captured = None
        if (known := self._known.get(key := id(loader))) and known[0]() is loader:
            return known[1]
        tracker = Tracker(loader)
        with contextlib.suppress(TypeError):  # A list carries nothing.
            self._known[key] = weakref.ref(loader), tracker
        if self._candidates.pop(key, None) is not None:
            workers.before_next_pass(loader, None)
            tracker.restore(loader, self._take_entry(loader))
        return tracker

    @contextlib.contextmanager
    def in_use(self, parts: list[object]) -> Iterator[None]:
        """Leave these loaders out of `capture`, since a cursor has their state."""
        self._in_use, self._captured = set(map(id, parts)), None
        try:
            yield
        finally:
            self._in_use, self._captured = set(), None

    def capture(self) -> bytes:
        """Inside a loop, this does no work unless another loader has begun or ended a pass."""
        idle = self._idle()
        if self._captured is None or not self._in_use or any(t.is_stale(loader) for loader, t in idle):
            found = [(_signature(loader), _surviving(loader, tracker)) for loader, tracker in idle]
            self._captured = msgspec.msgpack.encode([e for e in found if e[1] != Carried()] + self._unclaimed)
        return self._captured

    def restore(self, data: bytes) -> None:
        if data == self._captured and not any(tracker.is_stale(loader) for loader, tracker in self._idle()):
            return  # No pass has begun since, and one that is under way is best left alone.
        stored = msgspec.msgpack.decode(data, type=list[tuple[list[Any], Carried]])
        self._unclaimed, self._candidates = stored, weakref.WeakValueDictionary()
        entries = [(loader, tracker, self._take_entry(loader)) for loader, tracker in self._idle()]
        # One with no entry had not been read by then. It comes first, as it may share another's generator.
        for loader, tracker, entry in sorted(entries, key=lambda found: found[2] != Carried()):
            tracker.restore(loader, tracker.unread if entry == Carried() else entry)
        names = {signature[0] for signature, _ in stored}
        found = [loader for loader in gc.get_objects() if type(loader).__name__ in names] if names else []
        found = [loader for loader in found if self._is_candidate(loader)]
        signatures = [_signature(loader) for loader in found]
        self._unclaimed = [entry for entry in stored if entry[0] in signatures]
        for loader, signature in zip(found, signatures, strict=True):
            self._candidates[id(loader)] = loader
            if signatures.count(signature) == 1 or not workers.before_next_pass(loader, self.track):
                self.track(loader)
        self._captured = None

    def _is_candidate(self, loader: object) -> bool:
        known = self._known.get(id(loader))
        try:
            is_wanted = any(signature == _signature(loader) for signature, _ in self._unclaimed)
        except Exception:  # It may be any object of that name, even a half-made one.
            return False
        return is_wanted and not (known and known[0]() is loader)

    def _take_entry(self, loader: object) -> Carried:
        signature = _signature(loader)
        for index, (stored, _) in enumerate(self._unclaimed):
            if stored == signature:
                return self._unclaimed.pop(index)[1]
        return Carried()

    def _idle(self) -> list[tuple[object, Tracker]]:
        idle = []
        for key, (reference, tracker) in list(self._known.items()):
            if (loader := reference()) is None:
                del self._known[key]
            elif key not in self._in_use and key not in _claimed:
                idle.append((loader, tracker))
        return idle


def _generator_states(loader: object) -> dict[str, Any]:
    return {path: generators.get_state(found) for path, found in loaders.own_generators(loader).items()}


def _surviving(loader: Any, tracker: Tracker) -> Carried:
    """A worker's death is left for the loader's next pass to raise, where it is a fault."""
    try:
        return tracker.capture(loader)
    except RuntimeError as error:
        if not workers.is_death(error):
            raise
    tracker._activity = workers.activity(loader)
    return tracker.capture(loader)


def _signature(loader: object) -> list[Any]:
    """The last item tells apart two loaders that are alike but for the split that they read."""
    dataset = getattr(loader, "dataset", None)
    names = [type(part).__name__ for part in (loader, dataset, getattr(loader, "sampler", None))]
    split = [getattr(dataset, name, None) for name in ("split", "train")]
    indices = getattr(dataset, "indices", None)
    first = [str(indices[0])] if isinstance(indices, list | range) and indices else []
    return [*names, loaders.length(dataset), [v for v in split if type(v) in (str, bool)] + first]


def _parts(loader: object) -> dict[str, object]:
    if not loaders.is_torch(loader):
        return {"loader": loader}
    batches: Any = loader.batch_sampler
    parts = {"sampler": loader.sampler, "batches": batches, "dataset": loader.dataset}
    if prepared.is_of(batches, "BatchSamplerShard"):
        parts["all_batches"] = batches = batches.batch_sampler
    if prepared.is_of(loader.dataset, "IterableDatasetShard"):
        parts["whole_dataset"] = vars(loader.dataset)["dataset"]
    sampler = getattr(batches, "sampler", None)
    return parts | {"collate": loader.collate_fn} | ({} if sampler is loader.sampler else {"inner": sampler})
