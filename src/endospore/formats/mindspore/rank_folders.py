"""Reading a sharded set, `rank_<n>/<file>` beside a strategy, as one checkpoint."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from endospore.errors import CorruptCheckpointError, MismatchError, UsageError
from endospore.formats.mindspore.detect import RANK_FOLDER
from endospore.formats.mindspore.single_file import open_file
from endospore.formats.mindspore.strategy import Strategy, merge, read_strategy, strategies_in
from endospore.formats.options import Options
from endospore.formats.readers import closing_on_error
from endospore.storage.location import Location
from endospore.tensors.assembly import Part
from endospore.tensors.region import Region, pack_grid
from endospore.tensors.replicated import ReplicaHolder, ReplicatedSource
from endospore.tensors.tensor_source import Contents, TensorInfo, is_valid_shape, whole_tensor

FORMAT = "mindspore-ranks"
SUFFIXES = (".ckpt", ".safetensors")

ACCUMULATORS = "accu_grads"
#: What follows from a rank's own data or number: batch norm's statistics, and the states of generators.
_RANK_LOCAL = re.compile(
    r"moving_(mean|variance)|running_(mean|var)|num_batches_tracked|cur_rank|rank_id|default_generator|random_op"
)
_STEP = re.compile(r"-([0-9]+_[0-9]+)\.\w+$")


def is_rank_local(name: str) -> bool:
    """Whether replicas may differ in this tensor, as in a gradient accumulator. The lowest rank's is read."""
    return name.startswith(ACCUMULATORS) or bool(_RANK_LOCAL.fullmatch(name.rpartition(".")[2]))


def rank_files(folder: Location, *, ending: str = "") -> dict[int, Location]:
    """The newest checkpoint file in each `rank_<n>` folder, going by the numbers in the files' names.

    Raises `CorruptCheckpointError` if those are from different steps.
    """
    found: dict[int, Location] = {}
    endings = tuple(ending + suffix for suffix in SUFFIXES)
    for match in filter(None, map(RANK_FOLDER.fullmatch, folder.list())):
        if names := [n for n in (folder / match[0]).list() if n.endswith(endings) and not n.startswith(".")]:
            found[int(match[1])] = folder / match[0] / max(names, key=_numerically)
    steps = {step[1]: file for file in found.values() if (step := _STEP.search(file.name))}
    if len(steps) > 1:
        first, second, *_ = steps.values()
        message = f"the ranks' newest files are from different steps, as {first} and {second} are"
        raise CorruptCheckpointError(f"{message}. Move those of the unfinished step aside.", path=folder)
    return dict(sorted(found.items()))


def _numerically(name: str) -> list[str]:
    return [part.zfill(20) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def find_strategy(folder: Location) -> Strategy | None:
    """The strategy beside the rank folders, or in a `strategy` folder among them."""
    found = strategies_in(folder) or strategies_in(folder / "strategy")
    return merge(found, found[0].origin) if found else None


def open_set(folder: Location, options: Options) -> Contents:
    files = rank_files(folder)
    if not files:
        raise CorruptCheckpointError("its rank folders hold no .ckpt or .safetensors files", path=folder)
    strategy = find_strategy(folder) if options.strategy is None else read_strategy(options.strategy)
    if strategy is None and list(files) != [0]:
        raise UsageError(
            f"{folder} has no strategy file to say how its ranks fit together. Name one with `strategy`, "
            "or if the ranks are plain replicas, open one of their files."
        )
    return open_ranks(files, strategy, options, origin=str(folder))


def open_ranks(
    files: Mapping[int, Location],
    strategy: Strategy | None,
    options: Options,
    *,
    origin: str,
    partial: bool = False,
) -> Contents:
    with closing_on_error() as opened:
        ranks = {
            rank: opened.enter_context(open_file(file, options, among=len(files))[0])
            for rank, file in sorted(files.items())
        }
        return join_ranks(ranks, strategy, verify=options.verify, origin=origin, partial=partial)


def join_ranks(
    ranks: Mapping[int, Contents],
    strategy: Strategy | None,
    *,
    verify: bool,
    origin: str,
    partial: bool = False,
) -> Contents:
    """Join the ranks' flat dicts into one of whole tensors. Closing the result closes them all.

    With no strategy the ranks are replicas. Each slice comes from any rank that has it, so it does not matter
    whether redundancy was removed. With `partial`, an absent rank is an error only when its slices are read.
    """
    if not ranks or min(ranks) < 0:
        raise UsageError("expected the files of some ranks, which count from 0")
    if strategy is not None:
        strategy.require_all_stages()
        if max(ranks) >= strategy.world_size:
            message = f"there is a rank {max(ranks)}, but {strategy.origin} has {strategy.world_size} ranks"
            raise MismatchError(message, path=origin)
    tensors: dict[str, TensorInfo] = {}
    holders: defaultdict[str, list[ReplicaHolder]] = defaultdict(list)
    for rank, contents in ranks.items():
        for name, held in contents.source.tensors.items():
            whole, regions = _place(name, held, rank, strategy)
            if (first := tensors.setdefault(name, whole)) != whole:
                found = f"rank {rank} makes it {whole.dtype} {whole.shape}, not {first.dtype} {first.shape}"
                raise CorruptCheckpointError(
                    f"the ranks disagree about {name!r}: {found}", path=origin, tensors=[name]
                )
            for region, place in zip(regions, pack_grid(regions, len(whole.shape))[1], strict=True):
                holders[name].append(
                    ReplicaHolder(region, Part(contents.source, name, 0, place.start), f"rank {rank}")
                )
    if strategy is not None and not partial:
        _require_slices(strategy, ranks, origin)
    compared = {name for name in tensors if verify and not is_rank_local(name)}
    source = ReplicatedSource(
        tensors, holders, compared, owns=[c.source for c in ranks.values()], origin=origin
    )
    checksummed = all(contents.checksummed for contents in ranks.values())
    return Contents(_tree(ranks, verify, origin), source, FORMAT, checksummed=checksummed)


def _place(
    name: str, held: TensorInfo, rank: int, strategy: Strategy | None
) -> tuple[TensorInfo, list[Region]]:
    """The whole of a tensor that a rank has a slice of, and the regions that make up the slice."""
    if strategy is None or name not in strategy.names:
        return whole_tensor(held.dtype, held.shape), [held.region]
    with strategy.fitting(name):
        if (layout := strategy.layouts_of(rank).get(name)) is None:
            raise ValueError(f"rank {rank} has it, but it belongs to another pipeline stage")
        shape = layout.whole_shape(held.shape)
        if not is_valid_shape(shape):
            raise ValueError("its whole shape would be impossible")
        regions = layout.regions(shape, rank % strategy.stage_size)
        if (expected := pack_grid(regions, len(shape))[0]) != held.shape:
            raise ValueError(f"rank {rank} should have a slice of shape {expected}, and has {held.shape}")
    return whole_tensor(held.dtype, shape), regions


def _listed(ranks: Iterable[int]) -> str:
    names = [f"rank_{rank}" for rank in ranks]
    return ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)


def _require_slices(strategy: Strategy, ranks: Mapping[int, Contents], origin: str) -> None:
    """Raise unless some stage has every slice of each parameter. A missing replica is only a warning."""
    absent = [rank for rank in range(strategy.world_size) if rank not in ranks]
    found: defaultdict[tuple[int, str], set[tuple[int, ...]]] = defaultdict(set)
    for rank, contents in ranks.items():
        stage, within = divmod(rank, strategy.stage_size)
        for name, layout in strategy.stages[stage].items():
            if name in contents.source.tensors:
                found[stage, name].add(layout.slice_of(within))
    whole = {
        name for (stage, name), held in found.items() if len(held) == strategy.stages[stage][name].slices
    }
    # A parameter that no file has was left out on purpose, unless a file is missing that could have it.
    suspects = {name for _, name in found}
    for stage in {rank // strategy.stage_size for rank in absent}:
        suspects |= strategy.stages[stage].keys()
    if lost := sorted(suspects - whole):
        cause = f"{_listed(absent)} missing" if absent else "every rank present, yet"
        names = ", ".join(map(repr, lost[:5])) + f" and {len(lost) - 5} more" * (len(lost) > 5)
        raise CorruptCheckpointError(f"with {cause}, no rank has parts of {names}", path=origin, tensors=lost)
    if absent:
        warnings.warn(f"{origin}: {_listed(absent)} missing, but replicas hold every slice", stacklevel=2)


def _tree(ranks: Mapping[int, Contents], verify: bool, origin: str) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for rank, contents in ranks.items():
        for name, value in contents.tree.items():
            first = tree.setdefault(name, value)
            compared = verify and isinstance(value, str) and not is_rank_local(name)
            if type(first) is not type(value) or (compared and first != value):
                message = (
                    f"the ranks disagree about {name!r}: rank {rank} has {value!r:.60}, not {first!r:.60}"
                )
                raise CorruptCheckpointError(message, path=origin)
    return tree
