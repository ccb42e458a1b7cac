"""Writing a sharded set: each rank's slices of a checkpoint, under any strategy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from endospore.errors import MismatchError, UsageError
from endospore.formats.mindspore.detect import is_rank_folder
from endospore.formats.mindspore.rank_folders import SUFFIXES
from endospore.formats.mindspore.strategy import Strategy, strategies_in, write_strategy
from endospore.formats.mindspore.tensor_layout import assign_to_ranks
from endospore.formats.options import Options
from endospore.storage.location import Location
from endospore.storage.staging import staged
from endospore.tensors.lazy import cached_property
from endospore.tensors.tensor_source import Contents, TensorRef
from endospore.tensors.threads import for_each
from endospore.tensors.window import Windows

#: Writes a flat dict as one file.
WriteFile: TypeAlias = Callable[[Contents, Location, Options], None]

STRATEGY_NAME = "strategy.ckpt"


class Split:
    """Cuts a flat dict into each rank's slices. A tensor that the strategy lacks goes whole to all."""

    def __init__(self, contents: Contents, strategy: Strategy, *, deduplicate: bool = False) -> None:
        strategy.require_all_stages()
        self.strategy = strategy
        self._contents, self._deduplicate = contents, deduplicate
        if strategy.names.isdisjoint(contents.source.tensors):
            ours, theirs = (
                ", ".join(map(repr, sorted(n)[:3])) for n in (contents.source.tensors, strategy.names)
            )
            message = f"it names none of the tensors. It has {theirs}, and the checkpoint has {ours}."
            raise MismatchError(message, path=strategy.origin)

    @cached_property
    def _assigned(self) -> dict[int, set[str]]:
        return assign_to_ranks(
            {name: self.strategy.groups(name) for name in self.strategy.names & self._contents.tree.keys()}
        )

    def share(self, rank: int) -> Contents:
        """The flat dict that one rank's file holds."""
        strategy, contents = self.strategy, self._contents
        if not 0 <= rank < strategy.world_size:
            raise UsageError(f"there is no rank {rank}: {strategy.origin} has {strategy.world_size} ranks")
        layouts = strategy.layouts_of(rank)
        mine = self._assigned.get(rank, set()) if self._deduplicate else layouts.keys()
        windows = {}
        for name, info in contents.source.tensors.items():
            if name not in strategy.names:
                windows[name] = name, [info.region]
            elif name in mine:
                with strategy.fitting(name):
                    windows[name] = name, layouts[name].regions(info.shape, rank % strategy.stage_size)
        tree = {k: v for k, v in contents.tree.items() if type(v) is not TensorRef or k in windows}
        return replace(contents, tree=tree, source=Windows(contents.source, windows), metadata={})


def write_set(split: Split, folder: Location, options: Options, write: WriteFile, suffix: str) -> None:
    """Write `rank_<n>/<prefix><n><suffix>` for all ranks or for `options.rank`, and the strategy."""

    def path(rank: int) -> tuple[str, str]:
        return f"rank_{rank}", f"{'checkpoint' if options.prefix is None else options.prefix}{rank}{suffix}"

    def write_rank(rank: int, root: Location) -> None:
        write(split.share(rank), root / path(rank)[0] / path(rank)[1], options)

    present = strategies_in(folder)
    if options.rank is not None:  # other processes may be writing the other ranks
        if any(strategy != split.strategy for strategy in present):
            raise UsageError(f"{folder} holds a set with another strategy. Choose an empty folder.")
        write_rank(options.rank, folder)
        if not present:
            write_strategy(split.strategy, folder / STRATEGY_NAME)
        return
    ranks = range(split.strategy.world_size)
    _require_no_other_set(folder, {"/".join(path(rank)) for rank in ranks})
    with staged(folder, last=STRATEGY_NAME) as stage:
        for_each(lambda rank: write_rank(rank, stage), ranks, threads=options.workers)
        if present != [split.strategy]:
            write_strategy(split.strategy, stage / STRATEGY_NAME)


def _require_no_other_set(folder: Location, ours: set[str]) -> None:
    for child in filter(is_rank_folder, folder.list()):
        for name in (folder / child).list():
            if name.endswith(SUFFIXES) and f"{child}/{name}" not in ours:
                raise UsageError(
                    f"{folder} holds {child}/{name}, which would be taken for part of the new set. "
                    "Choose an empty folder."
                )
