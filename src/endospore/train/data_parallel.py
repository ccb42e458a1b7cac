"""Data parallelism for the trainer: DDP and FSDP2 wrapping, each rank's share of the data, and reductions."""

from __future__ import annotations

import itertools
import logging
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils import data

from endospore.diagnostics.dryrun.switch import is_dry_run
from endospore.errors import UsageError
from endospore.pytorch.comm.gather import all_gather_bytes
from endospore.pytorch.comm.group import syncing_weights
from endospore.pytorch.data import loaders
from endospore.pytorch.data.batches import fingerprint
from endospore.pytorch.state.dtensor import is_dtensor
from endospore.pytorch.state.serialization import pack, unpack
from endospore.train import custom_samplers

_log = logging.getLogger("endospore")


@dataclass(frozen=True)
class DataParallelRanks:
    """This worker's rank, the world size and the device for collectives. Every rank calls each method.

    Attributes:
        split_model: The ranks compute one model together, as under tensor parallelism, on the same batches.
    """

    rank: int
    size: int
    device: torch.device
    split_model: bool = False

    def sum(self, values: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(totals)
        return totals.tolist()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, which must be one that a checkpoint could hold. Nothing is pickled."""
        if self.size == 1 or is_dry_run():  # Peers that only pretend would answer with nonsense.
            return [value] * self.size
        return [unpack(part) for part in all_gather_bytes(pack(value), self.device)]

    def training_share(self, loader: Iterable[Any]) -> Iterable[Any]:
        """A copy of a `DataLoader` that gives this rank's share, or the loader if it does so already."""
        sampler = _plain_sampler(loader)
        if self.size == 1 or isinstance(sampler, data.DistributedSampler):
            return loader
        samples = _samples_of(sampler)
        if samples is None and type(sampler) not in (data.WeightedRandomSampler, data.RandomSampler):
            return self._custom_share(loader)
        assert isinstance(loader, data.DataLoader)
        shuffle = type(sampler) is not data.SequentialSampler
        distributed: data.Sampler[int]
        if samples is None:
            distributed = _StridedSampler(sampler, self.size, self.rank)
        elif isinstance(samples, range):
            distributed = data.DistributedSampler(samples, self.size, self.rank, shuffle)  # type: ignore[arg-type]
        else:
            distributed = _DistributedSubsetSampler(samples, self.size, self.rank, shuffle)
        batches: Any = loader.batch_sampler
        return loaders.with_index_sampler(
            loader, data.BatchSampler(distributed, batches.batch_size, batches.drop_last)
        )

    def _custom_share(self, loader: Iterable[Any]) -> Iterable[Any]:
        if self._all_have_the_same(loader):
            return custom_samplers.share_of(loader, self.rank, self.size, self.gather)
        if batches := self._common_list(loader):
            return [batches[at % len(batches)] for at in _places(len(batches), self.rank, self.size)]
        if self.rank == 0 and not (isinstance(loader, list | tuple) or loaders.is_indexed(loader)):
            _log.warning(
                "endospore: this loader has no sampler to deal out, so it counts as one rank's share."
            )
        return loader

    def _common_list(self, loader: Iterable[Any]) -> Sequence[Any]:
        """The loader if it is a list of the same batches on every rank, or else an empty one."""
        batches = loader if isinstance(loader, list | tuple) and not self.split_model else ()
        checks = zlib.crc32(repr([*map(fingerprint, batches)]).encode())
        return batches if len(set(self.gather(checks))) == 1 and any(map(fingerprint, batches)) else ()

    def _all_have_the_same(self, loader: Iterable[Any]) -> bool:
        return not self.split_model and custom_samplers.gives_all_ranks_the_same(loader, self.gather)

    def evaluation_share(self, loader: Iterable[Any]) -> Iterator[tuple[int | None, Any]]:
        """Yield this rank's batches, each with its index among all ranks'. Each sample is evaluated once.

        A sharded model needs equally many forward passes on each rank, so a rank that runs out repeats a
        batch as padding, with the index None.
        """
        if self.size == 1:
            yield from enumerate(loader)
            return
        sampler = _plain_sampler(loader)
        own: Any = loader
        share, shares = self.rank, self.size
        if (samples := _samples_of(sampler)) is not None:
            # With tensor parallelism, several ranks take the same share.
            share, shares = getattr(sampler, "rank", share), getattr(sampler, "num_replicas", shares)
            batches = list(
                data.BatchSampler(samples, own.batch_sampler.batch_size, own.batch_sampler.drop_last)
            )
        elif self._all_have_the_same(loader):
            batches = self.gather(None if self.rank else list(loaders.index_sampler(own)))[0]
        elif listed := self._common_list(loader):
            for place in _places(len(listed), share, shares):
                yield place if place < len(listed) else None, listed[place % len(listed)]
            return
        else:
            yield from self._in_lockstep(loader)
            return
        places = _places(len(batches), share, shares)
        mine = loaders.with_index_sampler(own, [batches[place % len(batches)] for place in places])
        for place, batch in zip(places, mine, strict=True):
            yield place if place < len(batches) else None, batch

    def _in_lockstep(self, loader: Iterable[Any]) -> Iterator[tuple[int | None, Any]]:
        """Yield a loader that is already this rank's share, padded to the length of the longest rank's."""
        batches = iter(loader)
        last: list[Any] = []
        for turn in itertools.count():
            fresh = list(itertools.islice(batches, 1))
            last = fresh or last
            busy, empty = self.sum([len(fresh), not last])
            if not busy:
                return
            if empty:
                raise UsageError("a rank's loader gave no batch at all, while another's did.")
            yield turn * self.size + self.rank if fresh else None, last[0]


class _DistributedSubsetSampler(data.DistributedSampler[int]):
    def __iter__(self) -> Iterator[int]:
        return (self.dataset[index] for index in super().__iter__())


class _StridedSampler(data.Sampler[int]):
    """Every `size`th of a random sampler's draws, so that ranks with one seed get different samples."""

    def __init__(self, sampler: Any, size: int, rank: int) -> None:
        self._sampler, self._size, self._rank = sampler, size, rank

    def __len__(self) -> int:
        return -(-len(self._sampler) // self._size)

    def __iter__(self) -> Iterator[int]:
        padded = itertools.cycle(list(self._sampler))
        yield from itertools.islice(padded, self._rank, len(self) * self._size, self._size)


def _places(count: int, share: int, shares: int) -> range:
    """One share's places among `count` batches. Those beyond the last are padding."""
    return range(share, count + -count % shares, shares)


def _plain_sampler(loader: object) -> Any:
    """The sampler of an unmodified `DataLoader` with the default `BatchSampler`, or else None."""
    batches = getattr(loader, "batch_sampler", None)
    return batches.sampler if loaders.is_seekable(loader) and type(batches) is data.BatchSampler else None


def _samples_of(sampler: Any) -> Any:
    """The dataset indices that a sampler yields once each per epoch over all ranks, or None if unknown."""
    kind = type(sampler)
    if kind is data.DistributedSampler:
        return range(len(sampler.dataset))
    if kind is data.SubsetRandomSampler:
        return [int(index) for index in sampler.indices]
    if kind is data.RandomSampler and (sampler.replacement or len(sampler) != len(sampler.data_source)):
        return None
    return range(len(sampler)) if kind in (data.SequentialSampler, data.RandomSampler) else None


def is_sharded(model: nn.Module) -> bool:
    return any(map(is_dtensor, model.parameters()))


def is_split(model: nn.Module) -> bool:
    """Whether it is sharded, and not by FSDP2 or for DDP, whose ranks each take batches of their own."""
    from torch.distributed.fsdp import FSDPModule

    return is_sharded(model) and not any(
        isinstance(m, FSDPModule | DistributedDataParallel) for m in model.modules()
    )


def is_parallel(model: nn.Module) -> bool:
    return is_sharded(model) or any(isinstance(part, DistributedDataParallel) for part in model.modules())


def replicated(model: nn.Module, **options: Any) -> nn.Module:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        return model
    return DistributedDataParallel(model, **options)


def shard(model: nn.Module, optimizer: Optimizer | None, ranks: DataParallelRanks, **options: Any) -> None:
    """Apply FSDP2 to a model's repeated blocks and then to all of it, starting from rank 0's weights.

    Sharding makes new parameters, which take the old ones' places in the optimizer.
    """
    from torch.distributed.fsdp import fully_shard

    if optimizer and optimizer.state:
        raise UsageError("an optimizer that has stepped cannot be sharded. Give the trainer a fresh one.")
    old = dict(model.named_parameters(remove_duplicate=False))
    with torch.no_grad(), syncing_weights():
        for parameter in model.parameters():
            dist.broadcast(parameter.detach(), 0)
    options.setdefault("mesh", dist.init_device_mesh(ranks.device.type, (ranks.size,)))
    uses = Counter(old.values())
    for block in _blocks(model):
        # A weight that is tied to one elsewhere must be sharded along with that one.
        inside = Counter(p for _, p in block.named_parameters(remove_duplicate=False))
        if inside and all(uses[parameter] == count for parameter, count in inside.items()):
            fully_shard(block, **options)
    fully_shard(model, **options)
    new = {old[name]: parameter for name, parameter in model.named_parameters(remove_duplicate=False)}
    for group in optimizer.param_groups if optimizer else ():
        group["params"] = [new.get(parameter, parameter) for parameter in group["params"]]


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The children of the outermost `ModuleList`s and `Sequential`s: the units that FSDP2 shards."""
    listing = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if listing and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from _blocks(child)
