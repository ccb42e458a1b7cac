"""Which ranks hold the same slice of each tensor, and making them equal."""

from __future__ import annotations

from collections import defaultdict
from typing import TypeAlias

import msgspec
import torch
from torch import nn

from endospore.parallel import group_ops
from endospore.pytorch.state import dtensor
from endospore.pytorch.state.modules import ModuleStates
from endospore.pytorch.state.tensors import FROM_TORCH
from endospore.pytorch.state.training import local
from endospore.tensors.region import Region, Shape

Groups: TypeAlias = tuple[tuple[int, ...], ...]


class Slice(msgspec.Struct, frozen=True, array_like=True):
    """What one rank holds of a tensor."""

    dtype: str
    shape: Shape
    regions: tuple[Region, ...]


def state_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """A module's parameters and persistent buffers, by their names in a checkpoint."""
    state, clean = ModuleStates(module).of(module)
    return {clean(key): value for key, value in state.items() if isinstance(value, torch.Tensor)}


def survey(tensors: dict[str, torch.Tensor]) -> list[dict[str, Slice]]:
    """All-gather which regions of each tensor each rank holds. A tensor that is no DTensor is held whole."""

    def describe(name: str, tensor: torch.Tensor) -> Slice:
        dtype, shape = FROM_TORCH[tensor.dtype], tuple(tensor.shape)
        sharded = dtensor.layout(tensor, dtype, name) if dtensor.is_dtensor(tensor) else None
        return Slice(dtype.name, shape, sharded.shards if sharded else (Region.whole(shape),))

    return group_ops.exchange(
        lambda: {name: describe(name, t) for name, t in tensors.items()}, dict[str, Slice]
    )


def groups_of(held: list[dict[str, Slice]]) -> dict[str, Groups]:
    holders: defaultdict[str, dict[Slice, list[int]]] = defaultdict(dict)
    for rank, slices in enumerate(held):
        for name, part in slices.items():
            if part.regions:
                holders[name].setdefault(part, []).append(rank)
    return {name: tuple(map(tuple, holders[name].values())) for name in sorted(holders)}


def redundancy(module: nn.Module) -> dict[str, Groups]:
    """For each parameter and buffer on any rank, the groups of ranks that hold the same slice of it.

    Every rank must call this. Tensors with one name are taken for one tensor, as they are in a checkpoint.

        redundancy(parallel.module)["blocks.0.up.weight"]  # ((0, 2), (1, 3)) under dp2 x tp2
    """
    return groups_of(survey(state_tensors(module)))


def broadcast_parameters(module: nn.Module) -> None:
    """Give every replica of each slice the bits of the lowest rank's. Every rank must call this."""
    tensors = state_tensors(module)
    names: defaultdict[tuple[int, ...], list[str]] = defaultdict(list)
    for name, groups in groups_of(survey(tensors)).items():
        for group in groups:
            names[group].append(name)
    for group, handle in group_ops.own_groups(group for group in names if len(group) > 1).items():
        group_ops.send_weights([local(tensors[name]).detach() for name in names[group]], group[0], handle)
