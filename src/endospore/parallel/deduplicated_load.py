"""A load in which each slice is read from storage once, and broadcast to its other holders."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import Any, TypeAlias

import numpy as np
import torch

from endospore.api.loading import open_selected
from endospore.checkpoint.load_report import LoadReport
from endospore.checkpoint.selection import Rename, Select, Selection
from endospore.formats.options import Options
from endospore.parallel import group_ops
from endospore.pytorch.state.restore import TorchRestore
from endospore.storage.locate import locate
from endospore.storage.location import PathLike
from endospore.tensors.dtypes import Array
from endospore.tensors.region import Region
from endospore.tensors.tensor_source import plan_reads, require_cover

_PIECE_BYTES = 8 << 20

#: A stored tensor's name, and a region of it.
Piece: TypeAlias = tuple[str, Region]


def load_deduplicated(
    state: Any,
    path: PathLike,
    *,
    strict: bool = True,
    key: bytes | None = None,
    cipher: str | None = None,
    select: Select | None = None,
    rename: Rename | None = None,
    verify: bool = True,
    format: str | None = None,
    strategy: PathLike | None = None,
) -> LoadReport:
    """As `endospore.load_into`, but the ranks that hold the same slice divide the reading of it.

    Every rank must call this, and be able to open the checkpoint. All of them succeed, or all raise.

        load_deduplicated({"model": parallel.module, "optimizer": optimizer}, "run/step-400")
    """
    location, selection = locate(path), Selection(select, rename)
    options = Options(key=key, cipher=cipher, verify=verify, format=format, strategy=strategy)
    restore: _SharedRestore
    report = LoadReport()

    def plan() -> tuple[list[str], list[Piece]]:
        nonlocal restore
        contents = opened.enter_context(open_selected(location, options))
        restore = _SharedRestore(contents, selection, strict=strict)
        restore.path = str(location)
        restore.plan(state)
        return restore.unexpected, list(restore.wanted)

    def apply() -> None:
        nonlocal report
        report = restore.apply()

    with contextlib.ExitStack() as opened:
        plans = group_ops.exchange(plan, tuple[list[str], list[Piece]])
        unclaimed = set.intersection(*(set(unexpected) for unexpected, _ in plans))
        restore.unexpected = [name for name in restore.unexpected if name in unclaimed]
        group_ops.together(restore.check)
        restore.share([pieces for _, pieces in plans])
        group_ops.together(apply)
    return report


class _SharedRestore(TorchRestore):
    """A restore that only collects the regions that it needs. `share` then reads and broadcasts them."""

    wanted: defaultdict[Piece, list[Callable[[Array], object]]]

    def plan(self, state: Any) -> None:
        self.wanted = defaultdict(list)
        super().plan(state)

    def read_into(self, out: Array, stored: str, region: Region) -> None:
        self.bounce(stored, region, lambda place, part: out.__setitem__(place.index, part))

    def bounce(self, stored: str, region: Region, deliver: Callable[[Region, Array], object]) -> None:
        require_cover(self.source, stored, region)
        for piece in region.split(_PIECE_BYTES // self.source.tensors[stored].dtype.itemsize):
            self.wanted[stored, piece].append(partial(deliver, piece.relative_to(region)))

    def share(self, wanted_by_rank: list[list[Piece]]) -> None:
        """Read each piece on one of the ranks that want it, and broadcast it to the others."""
        holders: defaultdict[Piece, list[int]] = defaultdict(list)
        for rank, pieces in enumerate(wanted_by_rank):
            for piece in pieces:
                holders[piece].append(rank)
        dealt: list[dict[tuple[int, ...], list[Piece]]] = [{} for _ in wanted_by_rank]
        load = [0] * len(dealt)
        for piece, holding in holders.items():
            reader = min(holding, key=load.__getitem__)
            load[reader] += self._nbytes(piece)
            dealt[reader].setdefault(tuple(holding), []).append(piece)
        handles = group_ops.own_groups(holders.values())
        turns = [
            [
                (group, bucket)
                for group, pieces in own.items()
                for bucket in group_ops.buckets(pieces, self._nbytes)
            ]
            for own in dealt
        ]
        for turn in zip_longest(*turns, fillvalue=((), [])):
            mine = self._allocate(turn[group_ops.own_rank()][1])
            group_ops.together(partial(self._read, mine))
            for reader, (group, bucket) in enumerate(turn):
                if group in handles:
                    parts = mine if reader == group_ops.own_rank() else self._allocate(bucket)
                    if len(group) > 1:
                        flat = [torch.from_numpy(part.reshape(-1).view(np.uint8)) for part in parts.values()]
                        group_ops.send_weights(flat, reader, handles[group])
                    for piece, part in parts.items():
                        for deliver in self.wanted[piece]:
                            deliver(part)

    def _nbytes(self, piece: Piece) -> int:
        return piece[1].size * self.source.tensors[piece[0]].dtype.itemsize

    def _allocate(self, pieces: list[Piece]) -> dict[Piece, Array]:
        return {(n, r): np.empty(r.shape, self.source.tensors[n].dtype.carrier) for n, r in pieces}

    def _read(self, parts: dict[Piece, Array]) -> None:
        self.source.read([r for (n, at), out in parts.items() for r in plan_reads(self.source, n, out, at)])
