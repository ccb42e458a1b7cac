"""Dealing out a sampler that the trainer does not know, unless it gives each rank a share already."""

from __future__ import annotations

import hashlib
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from endospore.pytorch.data import loaders
from endospore.pytorch.data.batches import fingerprint
from endospore.pytorch.data.carried import Tracker
from endospore.pytorch.state import generators

Gather = Callable[[Any], list[Any]]

_TRIED = 64  # Items of a sampler that may have no end.
_MOST_LISTED = 1 << 26


def gives_all_ranks_the_same(loader: Any, gather: Gather) -> bool:
    """Whether the ranks' loaders give the same samples of the same data, in whatever order.

    Every rank calls this. It runs through the sampler, loads one batch, and undoes what that has changed.
    """
    if not all(gather(loaders.is_indexed(loader))):
        return False
    tracker, own = Tracker(loader), list(loaders.own_generators(loader).values())
    carried = tracker.capture(loader)
    try:
        with generators.preserved():
            sampler, size, _ = _order_of(loader)
            items = list(sampler if _is_finite(sampler) else itertools.islice(sampler, _TRIED))
            digests, are_whole = zip(*gather(_summary(items, loader)), strict=True)
            if not (len(set(digests)) == 1 or all(are_whole)) or not items:
                return False
            # A rank may have a dataset of its own. With rank 0's generators, only that changes a batch.
            first, states = gather([items[:size] if size else items[0], generators.capture(own)[1:]])[0]
            generators.restore([None, *states], own)
            return len(set(gather(fingerprint(next(iter(loaders.with_index_sampler(loader, [first]))))))) == 1
    finally:
        tracker.restore(loader, carried)


def share_of(loader: Any, rank: int, ranks: int, gather: Gather) -> data.DataLoader[Any]:
    """A copy of the loader with every `ranks`th of its samples, or of a batch sampler's batches."""
    (sampler, size, drop_last), others = _order_of(loader), generators.find(loader.dataset)
    own = [found for found in generators.find(sampler) if found not in others]
    for generator, state in zip(own, gather([*map(generators.get_state, own)])[0], strict=False):
        generators.set_state(generator, state)
    share = _CommonOrderShare(sampler, rank, ranks)
    return loaders.with_index_sampler(loader, data.BatchSampler(share, size, drop_last) if size else share)


class _CommonOrderShare(data.Sampler[Any]):
    """A rank's turns in an order that all ranks draw alike. The last turn is filled from the first."""

    def __init__(self, sampler: Any, rank: int, ranks: int) -> None:
        self.sampler, self._rank, self._ranks, self._epoch = sampler, rank, ranks, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        for part in (self.sampler, getattr(self.sampler, "sampler", None)):
            if callable(tell := getattr(part, "set_epoch", None)):
                tell(epoch)

    def __len__(self) -> int:
        return -(-len(self.sampler) // self._ranks)

    def __iter__(self) -> Iterator[Any]:
        items, first = iter(self._drawn() if _is_finite(self.sampler) else self.sampler), list[Any]()
        while turn := list(itertools.islice(items, self._ranks)):
            first = first or turn
            yield (turn + first * self._ranks)[self._rank] if self._rank >= len(turn) else turn[self._rank]

    def _drawn(self) -> list[Any]:
        """The ranks' global generators may differ, so the epoch seeds them for this."""
        with generators.preserved():
            for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                seed(self._epoch)
            return list(self.sampler)


def _order_of(loader: Any) -> tuple[Any, int | None, bool]:
    """The sampler, with the size and `drop_last` of its batches. Or else what gives whole batches."""
    size, drop_last = loaders.plain_batching(loader)
    return loader.batch_sampler.sampler if size else loaders.index_sampler(loader), size, drop_last


def _is_finite(sampler: Any) -> bool:
    return (length := loaders.length(sampler)) is not None and length <= _MOST_LISTED


def _summary(items: list[Any], loader: Any) -> tuple[str, bool]:
    """A digest of the indices that ignores their order, and whether they are too many for a share."""
    parts = (item.tolist() if hasattr(item, "tolist") else item for item in items)
    indices = [index for part in parts for index in (part if isinstance(part, list | range) else [part])]
    names, samples = sorted(map(str, indices)), loaders.length(loader.dataset)
    is_whole = samples is not None and len(set(names)) > 0.75 * samples
    return hashlib.sha256(" ".join(names).encode()).hexdigest(), is_whole
