"""What can be told about a loader, and where in an epoch its indices start."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from endospore.pytorch.data.dealing import StreamRest
from endospore.pytorch.data.prepared import is_of, is_prepared
from endospore.pytorch.state import generators, libraries


def is_torch(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Whether it is a `DataLoader`, and no wrapper that only passes for one."""
    return issubclass(type(loader), DataLoader)


def is_seekable(loader: object) -> bool:
    """Is this a stock loader over a map-style dataset, whose batches come in order?"""
    return (
        is_torch(loader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
        and loader.in_order
    )


def is_indexed(loader: object) -> bool:
    """Is this a loader over a map-style dataset, whose batches come in the order of its sampler?"""
    return is_torch(loader) and not isinstance(loader.dataset, IterableDataset) and loader.in_order


def length(loader: object) -> int | None:
    """The number of batches that the loader claims to have, if it does."""
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except (TypeError, ValueError, NotImplementedError):  # Having `__len__` is no promise of a length.
        return None


def torch_loaders(loader: object) -> list[DataLoader[Any]]:
    """The loader if it is a `DataLoader`, or else those that it wraps."""
    return _wrapped(loader, is_torch, 4)


def prepared_loaders(loader: object) -> list[Any]:
    """The loader if Accelerate has prepared it, or else such ones that it wraps."""
    return _wrapped(loader, is_prepared, 3)


def counting_loaders(loader: object) -> list[Any]:
    """Like `prepared_loaders`, with Fabric's. Each counts its passes, and tells its sampler that epoch."""
    return _wrapped(loader, lambda part: libraries.pass_counter(part) is not None, 3)


def _wrapped(loader: object, is_wanted: Callable[[object], bool], depth: int) -> list[Any]:
    if is_wanted(loader):
        return [loader]
    inside = getattr(loader, "__dict__", {}).values() if depth else ()
    inside = [part for value in inside for part in (value[:8] if type(value) in (list, tuple) else [value])]
    found = (
        inner
        for part in inside
        if hasattr(part, "__iter__")
        for inner in _wrapped(part, is_wanted, depth - 1)
    )
    return list({id(inner): inner for inner in found}.values())


def own_generators(loader: object) -> dict[str, generators.Generator]:
    parts = [getattr(loader, name, None) for name in ("generator", "sampler", "batch_sampler", "dataset")]
    return generators.find_by_path(*parts, loader)


def is_stateful(loader: object) -> bool:
    if is_prepared(loader):  # It has the methods in any case.
        return bool(vars(loader)["use_stateful_dataloader"])
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def set_epoch(loader: Any, epoch: int) -> None:
    if is_prepared(loader):  # It knows which of its parts to tell.
        loader.set_epoch(epoch)
        return
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = (getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None))
    for part in {id(p): p for p in (loader, getattr(loader, "dataset", None), *samplers)}.values():
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)  # type: ignore[union-attr]


def batch_size(loader: object) -> int | None:
    """That of a `DataLoader` whose batches are all of one size, but for the last."""
    batches = getattr(loader, "batch_sampler", None)
    return (
        batches.batch_size if isinstance(batches, BatchSampler) and hasattr(batches, "batch_size") else None
    )


def plain_batching(loader: Any) -> tuple[int | None, bool]:
    """The size of a loader's batches and its `drop_last`, if its samples may be batched in any way."""
    batches, ways = loader.batch_sampler, 1
    if is_of(batches, "BatchSamplerShard"):
        batches, ways = batches.batch_sampler, batches.num_processes if batches.split_batches else 1
    if isinstance(batches, BatchSampler) and type(batches).__module__.startswith(("torch.", "torchdata.")):
        return batches.batch_size // ways, batches.drop_last
    return None, False


def index_sampler(loader: DataLoader[Any]) -> Iterable[Any]:
    """What a loader takes the indices of each batch from."""
    batches: Iterable[Any] = loader._index_sampler
    return batches


def samples_per_batch(loader: object) -> int | None:
    """How many samples all ranks together take with each batch, if they are dealt from one order."""
    batches: Any = getattr(loader, "batch_sampler", None)
    if is_seekable(loader) and _is_dealt(batches):
        return int(batches.batch_size * batches.sampler.num_replicas)
    if is_seekable(loader) and (shares := _shares(batches)):
        return int(batches.batch_size * shares)
    return None


def sampler_with(loader: Any, generator: object) -> Any:
    """A copy of the sampler behind a loader's batches, sharded by Accelerate or not, with this generator."""
    batches = loader.batch_sampler
    sampler = copy.copy((batches.batch_sampler if _shares(batches) else batches).sampler)
    sampler.generator = generator
    return sampler


def _shares(batches: Any) -> int | None:
    """If Accelerate deals out a `BatchSampler`'s batches, how many of those all ranks take at a time."""
    if is_of(batches, "BatchSamplerShard") and type(batches.batch_sampler) is BatchSampler:
        return 1 if batches.split_batches else int(batches.num_processes)
    return None


def _is_dealt(batches: Any) -> bool:
    return (type(batches), type(getattr(batches, "sampler", None))) == (BatchSampler, DistributedSampler)


def with_index_sampler(loader: DataLoader[Any], sampler: Any) -> DataLoader[Any]:
    """A copy of a loader that takes its indices from elsewhere."""
    loader = copy.copy(loader)
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(loader).update({name: sampler, "_iterator": None})  # Its setter refuses.
    return loader


@dataclass(kw_only=True)
class Indices:
    """Which of an epoch's index batches a pass over a `DataLoader` is given.

    Attributes:
        dealt: Samples over all ranks that a job of another world size has taken.
        earlier: Runs of batches that were taken under other batch sizes, each a count and a size. They are
            passed over, or for an iterable dataset asked for again, so that the reader can drop them.
        skip: Batches to pass over after those, or None for all.
        eager: The sampler makes all of the epoch's draws when its first batch is asked for.
        order: A sampler to take the place of the loader's own, where `dealt` counts in another order.
        rest: Index batches to take the place of the loader's own.
        streamed: The samples of a stream that each worker passes over, before any is dealt to a rank.
    """

    dealt: int = 0
    earlier: list[tuple[int, int]] = field(default_factory=list)
    skip: int | None = 0
    eager: bool = False
    order: Any = None
    rest: list[Any] | None = None
    streamed: list[int] = field(default_factory=list)

    def dataset(self, dataset: Any) -> Any:
        """What the pass reads in place of the loader's dataset."""
        if not self.streamed:
            return dataset
        if not is_of(dataset, "IterableDatasetShard"):
            return StreamRest(dataset, self.streamed)
        shard = copy.copy(dataset)
        shard.dataset = StreamRest(dataset.dataset, self.streamed)
        return shard

    def of(self, loader: DataLoader[Any], begun: Iterator[Any] | None = None) -> Iterator[Any]:
        """`begun` is an iterator over the loader's own indices, if it has made one already."""
        if self.skip is None:
            return iter(())
        batches: Any = loader._index_sampler
        if isinstance(loader.dataset, IterableDataset):
            again = ([None] * size for count, size in self.earlier for _ in range(count))
            return itertools.chain(again, batches if begun is None else begun)
        sampler, batches = batches, batches if self.rest is None else self.rest
        if self.dealt and _is_dealt(sampler):
            batches = _deal_rest(sampler, self.dealt)
        used = sum(count * size for count, size in self.earlier) + (self.dealt if batches is sampler else 0)
        if used and (shares := _shares(batches)):
            batches, whole = copy.copy(batches), batches.batch_sampler
            rest = _after(self._order(whole), self.dealt + shares * (used - self.dealt))
            batches.batch_sampler = BatchSampler(rest, whole.batch_size, whole.drop_last)
        elif used and type(batches) is BatchSampler:
            batches = BatchSampler(_after(self._order(batches), used), batches.batch_size, batches.drop_last)
        elif used:
            batches = _after_samples(batches, used)
        batches = begun if begun is not None and batches is sampler else batches
        return itertools.islice(_all_at_once(batches) if self.eager else batches, self.skip, None)

    def _order(self, batches: BatchSampler) -> Any:
        return batches.sampler if self.order is None else self.order


def _deal_rest(batches: Any, dealt: int) -> BatchSampler:
    """Deal out the samples that a job of another world size had not reached."""
    sampler, whole = batches.sampler, copy.copy(batches.sampler)
    whole.num_replicas, whole.rank = 1, 0
    whole.num_samples = whole.total_size = len(sampler.dataset)
    rest = list(whole)[dealt:]
    extra = len(rest) % sampler.num_replicas
    if extra:  # Ranks need equal shares, so trim or pad as the sampler does.
        padding = list(itertools.islice(itertools.cycle(rest), sampler.num_replicas - extra))
        rest = rest[:-extra] if sampler.drop_last else rest + padding
    return BatchSampler(rest[sampler.rank :: sampler.num_replicas], batches.batch_size, batches.drop_last)


def _after(sampler: Iterable[int], count: int) -> Iterator[int]:
    yield from itertools.islice(
        sampler, count, None
    )  # As lazy as a `BatchSampler`, so draws keep their order.


def _after_samples(batches: Iterable[list[int]], count: int) -> Iterator[list[int]]:
    for batch in batches:
        if rest := batch[count:]:
            yield rest
        count = max(0, count - len(batch))


def _all_at_once(batches: Any) -> Iterator[list[int]]:
    yield from list(batches)
