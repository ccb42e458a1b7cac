"""MindSpore's functions on strategy files: which ranks hold each slice, and which hold the same."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, cast

from endospore.api import live
from endospore.compat.conventions import value_errors
from endospore.compat.parameters import captured, is_module, module_tensors, named, read_parameters
from endospore.errors import UsageError
from endospore.formats.mindspore import strategy as files
from endospore.formats.mindspore.rank_folders import join_ranks
from endospore.formats.mindspore.strategy import Strategy, axes_of, by_stage, read_strategy
from endospore.formats.mindspore.tensor_layout import TensorLayout, assign_to_ranks
from endospore.storage.locate import locate
from endospore.storage.location import PathLike
from endospore.tensors.assembly import renamed
from endospore.tensors.region import Shape
from endospore.tensors.tensor_source import Contents

Groups = tuple[tuple[int, ...], ...]


class ParameterLayout(Protocol):
    """How a parameter lies on the ranks of one pipeline stage, in the words of a strategy file."""

    dev_matrix: tuple[int, ...]
    #: For each dimension, the axes of `dev_matrix` that cut it, counted from the right.
    tensor_map: tuple[tuple[int, ...], ...]
    opt_weight_shard_size: int
    opt_weight_shard_step: int
    param_split_shape: tuple[int, ...]
    indices_offset: tuple[int, ...]
    field: int


def as_strategy(given: Any) -> Strategy:
    """A `Strategy` from a path, or from a dict of `TensorLayout`s or of MindSpore's layout lists."""
    if not isinstance(given, Mapping):
        return read_strategy(given)
    try:
        return Strategy(by_stage({name: _layout(layout) for name, layout in given.items()}))
    except (ValueError, TypeError) as error:
        raise UsageError(f"this is not a dict of layouts: {error}") from error


def _layout(given: Any) -> TensorLayout:
    if isinstance(given, TensorLayout):
        return given
    dev_matrix, tensor_map, *rest = given
    _, field, _, optimizer_group = (*rest, 0, 0, 0, 0)[:4]
    if optimizer_group:
        raise ValueError("a group's name does not say how the optimizer is sharded. Use the strategy file.")
    return TensorLayout(tuple(dev_matrix), axes_of(tensor_map), field=field)


@value_errors()
def build_searched_strategy(strategy_filename: PathLike) -> dict[str, ParameterLayout]:
    """Each parameter's layout. In a merged pipeline's file, names begin with their stage and a hyphen."""
    return cast(dict[str, ParameterLayout], dict(read_strategy(strategy_filename).by_file_name()))


@value_errors()
def merge_pipeline_strategys(src_strategy_dirs: PathLike, dst_strategy_file: PathLike) -> None:
    """Join the strategy files of a folder, one or more for each stage, into one."""
    files.write_strategy(read_strategy(src_strategy_dirs), locate(dst_strategy_file))


@value_errors()
def restore_group_info_list(group_info_file_name: PathLike) -> list[int]:
    """The ranks whose checkpoints can stand in for that of the rank that wrote this file."""
    return list(files.read_group_info(locate(group_info_file_name))["restore_ranks"])


@value_errors()
def get_parameter_redundancy(layout_obj: Any, initial_rank: int | None = None) -> dict[str, Groups]:
    """For each parameter of a strategy file, a dict of layouts or a module, which ranks share a slice.

    `initial_rank` is the first rank of the first stage described. For a module with DTensors, every rank
    must call this, and the ranks are the process group's own.
    """
    if is_module(layout_obj) and any(hasattr(t, "device_mesh") for t in module_tensors(layout_obj).values()):
        from endospore.parallel import redundancy

        if initial_rank:
            raise UsageError("a sharded module knows its ranks, and takes no initial_rank")
        return redundancy(layout_obj)
    if is_module(layout_obj):
        everyone = tuple((initial_rank or 0) + rank for rank in range(live.current_save_group().size))
        return dict.fromkeys(sorted(module_tensors(layout_obj)), (everyone,))
    strategy = as_strategy(layout_obj)
    shift = 0 if initial_rank is None else initial_rank - min(strategy.stages) * strategy.stage_size
    return {
        name: tuple(tuple(rank + shift for rank in group) for group in strategy.groups(name))
        for name in sorted(strategy.names)
    }


def remove_param_redundancy(
    param_redundancy_dict: Mapping[str, Iterable[Iterable[int]]], keep_redundancy: int = 1
) -> dict[int, set[str]]:
    """The names that each rank saves, if each slice is to be saved `keep_redundancy` times."""
    if keep_redundancy < 1:
        raise UsageError("keep_redundancy must be at least 1")
    return assign_to_ranks(param_redundancy_dict, keep_redundancy)


@value_errors()
def get_ckpt_path_with_strategy(
    cur_ckpt_path: str | os.PathLike[str], cur_strategy_path: PathLike
) -> str | None:
    """This rank's file if it exists, or else that of a rank with the same slices, or else None."""
    path = os.fspath(cur_ckpt_path)
    if locate(path).kind() == "file":
        return path
    if not (numbers := re.findall(r"rank_([0-9]+)", path)):
        raise UsageError(f"{path!r} has no rank_N in it to say whose file it is")
    rank, strategy = int(numbers[-1]), read_strategy(cur_strategy_path)
    first, within = rank - rank % strategy.stage_size, rank % strategy.stage_size
    layouts = set((strategy.layouts_of(rank) or strategy.by_file_name()).values())
    for other in range(strategy.stage_size):
        if all(layout.slice_of(other) == layout.slice_of(within) for layout in layouts):
            candidate = re.sub(rf"rank_{rank}(?![0-9])", f"rank_{first + other}", path)
            if locate(candidate).kind() == "file":
                return candidate
    return None


@value_errors()
def merge_sliced_parameter(
    sliced_parameters: Sequence[Any], strategy: Mapping[str, Any] | None = None
) -> Any:
    """One parameter from its slices, given in rank order. Without a strategy, they are joined along axis 0.

    merge_sliced_parameter([weights["embed.weight"] for weights in ranks], build_searched_strategy(path))
    """
    items = list(map(named, sliced_parameters))
    if len(names := {name for name, _ in items}) != 1:
        raise UsageError(f"expected the slices of one parameter, and got the names {names or 'of none'}")
    name = names.pop() or (next(iter(strategy)) if strategy and len(strategy) == 1 else "parameter")
    slices = captured({str(rank): data for rank, (_, data) in enumerate(items)})
    ranks = {
        int(r): Contents.flat(renamed(slices.source, {name: ref.name})) for r, ref in slices.tree.items()
    }
    shapes = [contents.source.tensors[name].shape for contents in ranks.values()]
    if strategy:
        stages = as_strategy(strategy).stages.values()
        if (layout := next((layouts[name] for layouts in stages if name in layouts), None)) is None:
            raise UsageError(
                f"the strategy has no layout for {name!r}. Give each slice its parameter's name."
            )
    elif all(shapes):
        axes = ((0,), *[()] * (len(shapes[0]) - 1))
        layout = TensorLayout((len(shapes),), axes, param_split_shape=tuple(shape[0] for shape in shapes))
    else:
        raise UsageError("scalars have no axis to be joined along")
    if layout.ranks != len(ranks):
        raise UsageError(
            f"the layout of {name!r} is for {layout.ranks} ranks, and there are {len(ranks)} slices"
        )
    return read_parameters(join_ranks(ranks, Strategy({0: {name: layout}}), verify=True, origin=name))[name]


@value_errors()
def rank_list_for_transform(
    rank_id: int, src_strategy_file: PathLike | None = None, dst_strategy_file: PathLike | None = None
) -> list[int]:
    """The source ranks whose files are enough to build one target rank's, if they kept their redundancy."""
    source, target = (
        None if path is None else read_strategy(path) for path in (src_strategy_file, dst_strategy_file)
    )
    if not 0 <= rank_id < (target.world_size if target else math.inf):
        raise UsageError(f"the target strategy has no rank {rank_id}")
    if source is None:
        return [0]
    own, needed = rank_id % source.world_size, set[int]()
    for name in sorted(needed_names(source, target, rank_id)):
        stages = [stage for stage, layouts in source.stages.items() if name in layouts]
        stage = own // source.stage_size if own // source.stage_size in stages else stages[0]
        held, wanted = source.stages[stage][name], target.layouts_of(rank_id).get(name) if target else None
        shape = _stand_in_shape(held, wanted or held)
        with source.fitting(name):
            regions = wanted.regions(shape, rank_id % wanted.ranks) if wanted else None
            for group in held.groups:
                if regions is None or any(
                    a.intersect(b) for a in held.regions(shape, group[0]) for b in regions
                ):
                    ranks = [stage * source.stage_size + rank for rank in group]
                    if needed.isdisjoint(ranks):
                        needed.add(own if own in ranks else ranks[0])
    return sorted(needed or {own})


def needed_names(source: Strategy, target: Strategy | None, rank: int) -> set[str]:
    """The parameters that a target rank needs: the source's, less those of other target stages."""
    return source.names - (target.names - target.layouts_of(rank).keys() if target else set())


def _stand_in_shape(*layouts: TensorLayout) -> Shape:
    """A shape that all these layouts divide evenly, for finding which of their slices overlap.

    Strategies record no shapes, and the overlaps are the same for every shape that fits.
    """
    length = math.prod(layout.slices * (layout.field or 1) for layout in layouts)
    rows = max(sum(layout.param_split_shape) for layout in layouts) or length
    return (rows, *[length] * (max(len(layout.tensor_map) for layout in layouts) - 1))
