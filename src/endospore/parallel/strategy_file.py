"""A live model's layout, as a MindSpore strategy file."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence

import numpy as np
from torch import nn

from endospore.errors import UsageError
from endospore.formats.mindspore.strategy import Strategy, write_strategy
from endospore.formats.mindspore.tensor_layout import TensorLayout
from endospore.parallel import group_ops
from endospore.parallel.replica_groups import Slice, state_tensors, survey
from endospore.storage.locate import locate
from endospore.storage.location import PathLike


def save_strategy(module: nn.Module, path: PathLike, *, only_trainable: bool = False) -> None:
    """Write which slice of each tensor each rank holds: as JSON if `path` ends in `.json`, else as protobuf.

    Every rank must call this. Rank 0 writes one file for all pipeline stages, which is there on return.
    `endospore.convert(..., target_strategy=path)` then cuts any checkpoint into these ranks' files.
    """
    held = survey({n: t for n, t in state_tensors(module).items() if t.requires_grad or not only_trainable})
    stages = [list(stage) for _, stage in itertools.groupby(held, key=dict.keys)]
    if len({len(stage) for stage in stages}) > 1 or not any(held):
        raise UsageError(
            "a strategy file needs stages of equally many consecutive ranks, with tensors in them"
        )
    layouts = {
        at: {name: _layout(name, [slices[name] for slices in stage]) for name in stage[0]}
        for at, stage in enumerate(stages)
    }
    group_ops.together(
        lambda: None if group_ops.own_rank() else write_strategy(Strategy(layouts), locate(path))
    )


def _layout(name: str, slices: Sequence[Slice]) -> TensorLayout:
    """Find the layout from the slices themselves, and check that it gives them back."""
    shape = slices[0].shape
    if all(part.regions for part in slices):
        corners = np.array([part.regions[0].start for part in slices], int).reshape(len(slices), len(shape))
        for dim in range(len(shape)):
            corners[:, dim] = np.unique(corners[:, dim], return_inverse=True)[1]
        axes = _axes(corners)
        tensor_map = tuple(
            tuple(
                sorted((a for a, (_, move) in enumerate(axes) if move[dim]), key=lambda a: -axes[a][1][dim])
            )
            for dim in range(len(shape))
        )
        rows = dict(sorted((p.regions[0].start[0], p.regions[0].shape[0]) for p in slices if shape))
        with contextlib.suppress(ValueError):
            layout = TensorLayout(
                tuple(length for length, _ in reversed(axes)) or (1,),
                tensor_map,
                param_split_shape=tuple(rows.values()) if len(set(rows.values())) > 1 else (),
                indices_offset=tuple(rows) if len(set(rows.values())) > 1 else (),
                field=len(slices[0].regions) if len(slices[0].regions) > 1 else 0,
            )
            if all(tuple(layout.regions(shape, rank)) == p.regions for rank, p in enumerate(slices)):
                return layout
    raise UsageError(
        f"a strategy file cannot describe how {name!r}, of shape {shape}, is cut. It needs a part on every "
        "rank, equal parts along all dimensions but the first, and ranks in the order of a grid."
    )


def _axes(parts: np.ndarray[tuple[int, int], np.dtype[np.int_]]) -> list[tuple[int, list[int]]]:
    """The grid's axes, fastest first: each one's length, and how far a step along it moves in the tensor."""
    axes = []
    while len(parts) > 1:
        even = np.arange(len(parts))[:, None] * parts[1]
        lengths = [
            n for n in range(2, len(parts) + 1) if len(parts) % n == 0 and (parts[:n] == even[:n]).all()
        ]
        axes.append((max(lengths, default=len(parts)), parts[1].tolist()))
        parts = parts[:: axes[-1][0]]
    return axes
