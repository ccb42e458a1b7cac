"""Which elements of a DTensor this rank holds."""

from __future__ import annotations

import itertools
import sys
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from endospore.checkpoint.state_capture import unsupported
from endospore.tensors.dtypes import DType
from endospore.tensors.region import Region, Shape
from endospore.tensors.tensor_source import TensorInfo

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Runs = list[range]


def is_dtensor(tensor: object) -> TypeGuard[DTensor]:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and not needed if nobody has
    return module is not None and isinstance(tensor, getattr(module, "DTensor", ()))


def local_tensor(tensor: DTensor) -> torch.Tensor:
    return arrived(tensor._local_tensor)


def arrived(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or if it stands for the result of a collective that is still in flight, that result."""
    wait = None if type(tensor) is torch.Tensor else getattr(tensor, "trigger_wait", None)
    return tensor if wait is None else wait()


def layout(tensor: DTensor, dtype: DType, name: str) -> TensorInfo:
    """The global shape, and the regions of it that the local tensor holds side by side."""
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return TensorInfo(dtype, tuple(tensor.shape), ())
    cuts = []
    for placement, parts, part in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if hasattr(placement, "dim"):
            cuts.append(
                (placement.dim % tensor.ndim, int(getattr(placement, "split_factor", 1)), parts, part)
            )
        elif not placement.is_replicate():
            raise unsupported(name, f"is a DTensor placed as {placement}. Redistribute it first.")
    info = _layout(dtype, tuple(tensor.shape), tuple(cuts))
    local = local_tensor(tensor)
    if (local.numel() or info.shards) and info.local[0] != local.shape:
        raise unsupported(
            name, f"has a local shape of {tuple(local.shape)}, where its placements imply {info.local[0]}."
        )
    return info


@lru_cache(maxsize=4096)
def _layout(dtype: DType, shape: Shape, cuts: tuple[tuple[int, int, int, int], ...]) -> TensorInfo:
    """Mesh dimensions cut in order. A strided shard first cuts into `groups`, and takes its part of each."""
    runs = [[range(length)] for length in shape]
    for dim, groups, parts, part in cuts:
        taken = [run for g in range(groups) for run in _chunk(_chunk(runs[dim], groups, g), parts, part)]
        runs[dim] = _joined(taken)
    boxes = itertools.product(*([run for run in along if run] for along in runs))
    shards = tuple(Region(tuple(r.start for r in box), tuple(r.stop for r in box)) for box in boxes)
    return TensorInfo(dtype, shape, shards)


def _chunk(runs: Runs, parts: int, part: int) -> Runs:
    """One part of the indices, cut as `torch.chunk` does: equal parts, with the last short or empty."""
    size = -(-sum(map(len, runs)) // parts)
    start, taken = part * size, []
    for run in runs:
        taken.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in taken if run]


def _joined(runs: Runs) -> Runs:
    joined: Runs = []
    for run in runs:
        if joined and joined[-1].stop == run.start:
            run = range(joined.pop().start, run.stop)
        joined.append(run)
    return joined


def empty_beside(parameter: DTensor, shape: Shape, dtype: torch.dtype) -> Any:
    """An uninitialised DTensor, sharded as a parameter is along the dimensions that they share."""
    from torch.distributed.tensor import Replicate, empty

    def is_shared(placement: Any) -> bool:
        dim = getattr(placement, "dim", None)
        return dim is not None and len(shape) == parameter.ndim and shape[dim] == parameter.shape[dim]

    placements = [placement if is_shared(placement) else Replicate() for placement in parameter.placements]
    return empty(shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placements)
