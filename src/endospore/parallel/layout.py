"""`Layout`: a grid of ranks with named axes, and which of them cut each dimension of a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Placement, Replicate, distribute_tensor

from endospore.errors import UsageError
from endospore.parallel import group_ops
from endospore.pytorch.placing import shard_of_groups

#: The name of an axis that lies within each rank. It must be the last.
INTERLEAVED = "interleaved_parallel"


@dataclass(frozen=True)
class Layout:
    """A grid of ranks. Calling it, with an entry for each dimension of a tensor, gives that tensor's layout.

    An entry is the name of an axis, a tuple of names with the slowest first, or None to leave the dimension
    whole. `rank_list` gives the ranks in the grid's C order. Without it, each run of consecutive ranks that
    fills the grid has a grid of its own, as the stages of a pipeline do.

        grid = Layout((2, 2), ("dp", "tp"))
        rows = grid(("dp", "tp"), None).distribute(weight)
    """

    device_matrix: tuple[int, ...]
    alias_name: tuple[str, ...]
    rank_list: Sequence[int] | None = None
    #: For each dimension, the axes that cut it. None until the layout is called.
    dimensions: tuple[tuple[str, ...], ...] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("device_matrix", "alias_name", "rank_list"):
            if isinstance(value := getattr(self, name), Sequence) and not isinstance(value, str):
                object.__setattr__(self, name, tuple(value))
            elif value is not None or name != "rank_list":
                raise UsageError(f"{name} must be a tuple, not {value!r}")
        grid, names = self.device_matrix, self.alias_name
        if len(grid) != len(names) or not all(type(length) is int and length > 0 for length in grid):
            raise UsageError(f"the grid {grid} must have one positive length for each of the axes {names}")
        if not all(isinstance(n, str) and n not in ("", "None") for n in names) or len(set(names)) < len(
            names
        ):
            raise UsageError(f"the axes need distinct names, neither empty nor 'None'; got {names}")
        if INTERLEAVED in names[:-1] or not self._axes:
            raise UsageError(f"a grid needs an axis of ranks, and {INTERLEAVED!r} can only come last")
        if (given := self.rank_list) is not None and not (
            len(given) == len(set(given)) == self.size and all(type(r) is int and r >= 0 for r in given)
        ):
            raise UsageError(f"rank_list must hold {self.size} distinct ranks, to fill the grid; got {given}")
        used = [axis for axes in self.dimensions or () for axis in axes]
        if not all(axis in names for axis in used) or len(set(used)) < len(used):
            raise UsageError(f"a tensor can use each of the axes {names} once; got {self.dimensions}")

    def __call__(self, *dimensions: str | Sequence[str | None] | None) -> Layout:
        entries = (entry if isinstance(entry, tuple | list) else (entry,) for entry in dimensions)
        return replace(
            self, dimensions=tuple(tuple(a for a in entry if a not in (None, "None")) for entry in entries)
        )

    @property
    def _axes(self) -> dict[str, int]:
        return {n: k for n, k in zip(self.alias_name, self.device_matrix, strict=True) if n != INTERLEAVED}

    @property
    def size(self) -> int:
        """The number of ranks in the grid."""
        return math.prod(self._axes.values())

    def to_dict(self) -> dict[str, Any]:
        """MindSpore's description, in which axes count from the right and -1 leaves a dimension whole."""
        last = len(self.alias_name) - 1
        numbered = [tuple(last - self.alias_name.index(a) for a in axes) or (-1,) for axes in self._cuts()]
        return {
            "device_matrix": self.device_matrix,
            "tensor_map": tuple(axes if len(axes) > 1 else axes[0] for axes in numbered),
            "interleaved_parallel": INTERLEAVED in self.alias_name,
            "alias_name": self.alias_name,
            "rank_list": list(self.rank_list or range(self.size)),
        }

    @property
    def placements(self) -> tuple[Placement, ...]:
        """One placement for each axis of `mesh`."""
        lengths = dict(zip(self.alias_name, self.device_matrix, strict=True))
        found: dict[str, Placement] = dict.fromkeys(self._axes, Replicate())
        for dim, axes in enumerate(self._cuts()):
            for at, axis in enumerate(axes):
                # A mesh cuts in the order of its axes. Slower axes that have yet to cut make groups.
                waiting = [a for a in axes[:at] if self.alias_name.index(a) > self.alias_name.index(axis)]
                if axis != INTERLEAVED:
                    found[axis] = shard_of_groups(dim, math.prod(lengths[a] for a in waiting))
        return tuple(found.values())

    def mesh(self, device_type: str | None = None) -> DeviceMesh:
        """The grid as a mesh. Every rank must make the first call for a grid; later ones are local."""
        kind = device_type or group_ops.default_device().type
        return group_ops.once((kind, *self._axes.items(), self.rank_list), lambda: self._make_mesh(kind))

    def distribute(self, tensor: torch.Tensor) -> DTensor:
        """Keep this rank's part of a tensor that every rank has whole, or move the parts of a DTensor."""
        self.check(tensor.shape)
        mesh = self.mesh(None if tensor.is_meta else tensor.device.type)
        if not isinstance(tensor, DTensor):
            if not (tensor.requires_grad and torch.is_grad_enabled()):
                return distribute_tensor(tensor.detach(), mesh, self.placements, src_data_rank=None)
            tensor = DTensor.from_local(tensor, mesh)
        if tensor.device_mesh != mesh:
            raise UsageError(f"the tensor lies on {tensor.device_mesh}, and the layout is on {mesh}")
        return tensor.redistribute(mesh, self.placements)

    def check(self, shape: Sequence[int]) -> None:
        """Raise unless a tensor of this shape can be laid out so."""
        if len(shape) != len(self._cuts()):
            raise UsageError(f"the layout {self.dimensions} does not fit a tensor of shape {tuple(shape)}")
        for length, axes in zip(shape, self._cuts(), strict=True):
            parts = math.prod(self.device_matrix[self.alias_name.index(axis)] for axis in axes)
            if len(axes) > 1 and length % parts:
                raise UsageError(f"the axes {axes} cannot cut a length of {length} into {parts} equal parts")

    def _cuts(self) -> tuple[tuple[str, ...], ...]:
        if self.dimensions is None:
            raise UsageError(
                "this is only a grid. Call it with an axis or None for each dimension of a tensor."
            )
        return self.dimensions

    def _make_mesh(self, kind: str) -> DeviceMesh:
        names, shape, world = tuple(self._axes), tuple(self._axes.values()), group_ops.world_size()
        if self.rank_list is not None:
            grid = np.reshape(self.rank_list, shape)
            # A process group sorts its ranks, so parts would be gathered in another order than they lie in.
            if grid.max() >= world or any((np.diff(grid, axis=axis) < 0).any() for axis in range(grid.ndim)):
                raise UsageError(
                    f"the ranks {grid.tolist()} must be below {world}, and rise along every axis"
                )
            return DeviceMesh(kind, torch.from_numpy(grid), mesh_dim_names=names)
        if world % self.size:
            raise UsageError(f"{world} ranks cannot fill grids of {shape}. Name the ranks in rank_list.")
        if world == self.size:
            return init_device_mesh(kind, shape, mesh_dim_names=names)
        return init_device_mesh(kind, (world // self.size, *shape), mesh_dim_names=("None", *names))[names]
