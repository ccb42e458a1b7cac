"""Loaders that Accelerate has prepared. They wrap a `DataLoader`, and pass for one in `isinstance`."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsIndex

import torch
from torch.utils.data import IterableDataset

Progress = tuple[bool, int]
"""A loader's `end_of_dataloader` and `remainder`, which `accumulate` and `gather_for_metrics` go by."""


def is_prepared(loader: object) -> bool:
    return is_of(loader, "DataLoaderAdapter")


def is_of(value: object, name: str) -> bool:
    """Whether it is of this class of `accelerate.data_loader`, which is not imported for the question."""
    return issubclass(type(value), getattr(sys.modules.get("accelerate.data_loader"), name, ()))


class PreparedLoader:
    """Takes over the two things that a prepared loader does beside giving batches.

    It broadcasts rank 0's generators as a pass begins. That is done apart here, so that a rank can begin
    the same pass again alone. And it tells the accelerator whether the batch that it gave last ends the
    epoch, which has to be said again for each batch that was loaded ahead of its use.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._shown: Progress | None = None
        sampler = loader.get_sampler() if hasattr(loader, "get_sampler") else None
        if is_of(sampler, "SeedableRandomSampler") and sampler.generator is None:  # type: ignore[union-attr]
            # It would make one in its first pass, and the generators are stored by their order.
            sampler.generator = torch.Generator(torch.get_default_device())  # type: ignore[union-attr]

    @property
    def is_sharded(self) -> bool:
        """Whether each rank loads its own batches, as opposed to rank 0 dispatching them."""
        return is_of(self._loader, "DataLoaderShard")

    @property
    def reads_per_batch(self) -> int:
        """How many batches the rank that reads takes from the `DataLoader` for each one that it gives."""
        return 1 if self.is_sharded or self._loader.split_batches else int(self._loader.state.num_processes)

    @property
    def is_reading(self) -> bool:
        return self.is_sharded or self._loader.state.process_index == 0

    @property
    def samples_per_read(self) -> int | None:
        """Of a stream that all ranks share by position. None if each has its own, as with whole files."""
        stream, size = self._loader.dataset, self._loader.batch_size or 1
        if self.pads_from_stream:
            return int(stream.batch_size * (1 if stream.split_batches else stream.num_processes))
        is_whole = not self.is_sharded or sys.modules["accelerate.state"].PartialState().num_processes == 1
        return size if is_whole and isinstance(stream, IterableDataset) else None

    @property
    def pads_from_stream(self) -> bool:
        """Whether the last batch is filled up from a stream's first, which a pass must then have read."""
        return is_of(self._loader.dataset, "IterableDatasetShard")

    def synchronize(self) -> None:
        """Every rank calls this before an epoch's first `begin`."""
        if kinds := vars(self._loader).get("rng_types"):
            module = sys.modules["accelerate.data_loader"]
            module.synchronize_rng_states(kinds, self._loader.synchronized_generator)

    def begin(self, outer: Iterable[Any]) -> Iterator[Any]:
        """A pass over the loader, or over what wraps it, that does not synchronize."""
        with self._alone():
            batches = iter(outer)
        return self._first_alone(batches)

    def take_up_state(self) -> None:
        """Have a `StatefulDataLoader` make its iterator now, as it had before the pass. Doing so draws."""
        if self._loader.use_stateful_dataloader:
            self._loader.dl_state_dict = self._loader.base_dataloader.state_dict()

    def progress(self) -> Progress:
        return self._loader.end_of_dataloader, self._loader.remainder

    def show(self, progress: Progress | None) -> None:
        """Have the accelerator see the loader as it was at some batch, or with None as not being read."""
        loader, self._shown = self._loader, progress
        if progress is None or loader.gradient_state.active_dataloader is not loader:
            loader.end()
            if progress is None:
                return
            loader.gradient_state._add_dataloader(loader)
        loader.end_of_dataloader, loader.remainder = progress

    def show_again(self) -> None:
        self.show(self._shown)

    def _first_alone(self, batches: Iterator[Any]) -> Iterator[Any]:
        with self._alone():
            first = list(itertools.islice(batches, 1))
        if first:
            yield first.pop()  # So that the pass does not hold on to it.
            yield from batches

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        kinds, self._loader.rng_types = vars(self._loader).get("rng_types"), None
        try:
            yield
        finally:
            self._loader.rng_types = kinds


class Batches(list[Any]):
    """A step's batches. Taking one out shows the accelerator the loader's progress at that batch."""

    def __init__(
        self, batches: Iterable[Any], progress: list[Progress], show: Callable[[Progress], None]
    ) -> None:
        super().__init__(batches)
        self._progress, self._show = progress, show

    def __iter__(self) -> Iterator[Any]:
        for batch, progress in itertools.zip_longest(super().__iter__(), self._progress[: len(self)]):
            if progress:
                self._show(progress)
            yield batch

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if isinstance(index, slice):
            return Batches(super().__getitem__(index), self._progress[index], self._show)
        batch = super().__getitem__(index)
        if len(self) == len(self._progress):
            self._show(self._progress[index])
        return batch

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.copy(),)
