"""Strategy files, in protobuf and JSON, and the group-info files that accompany them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import msgspec

from endospore.errors import CheckpointNotFoundError, MismatchError, UnknownFormatError, UsageError
from endospore.formats.mindspore.detect import is_ckpt, is_group_info, is_strategy
from endospore.formats.mindspore.protobuf import ProtoMessage, ProtoReader, delimited, numbers
from endospore.formats.mindspore.tensor_layout import MAX_RANKS, TensorLayout
from endospore.formats.options import Options
from endospore.formats.readers import HEAD_BYTES, BytesReader, head_of
from endospore.formats.untrusted import parse_json, parsing, read_document
from endospore.storage.locate import locate
from endospore.storage.location import Location, PathLike
from endospore.tensors.lazy import cached_property
from endospore.tensors.memory import MemorySource
from endospore.tensors.tensor_source import Contents

_STAGED_NAME = re.compile(r"([0-9]{1,5})-(.+)", re.DOTALL)
_WHAT = "strategy file"


class _OperatorItem(msgspec.Struct):
    stage: int = 0
    parallel_strategy: list[list[int]] = []


class _LayoutItem(msgspec.Struct):
    dev_matrix: tuple[int, ...]
    tensor_map: tuple[int | tuple[int, ...], ...]
    field: int = 0
    #: 0 turns the optimizer's sharding off, whatever the size. Any other step follows from the rest.
    opt_weight_shard_step: int = 1
    opt_weight_shard_size: int = 0
    param_split_shape: tuple[int, ...] = ()
    indices_offset: tuple[int, ...] = ()


class _StrategyFile(msgspec.Struct, kw_only=True):
    current_stage: int = 0
    parallel_strategy_item: dict[str, _OperatorItem] = {}
    parallel_layout_item: dict[str, _LayoutItem]


@dataclass(frozen=True)
class Strategy:
    """For each pipeline stage, the layout of each of its parameters."""

    stages: dict[int, dict[str, TensorLayout]]
    #: How operators are cut. No checkpoint needs it, so it is only carried along.
    operators: dict[str, _OperatorItem] = field(default_factory=dict, compare=False)
    origin: str = field(default="the strategy", compare=False)

    def __post_init__(self) -> None:
        sizes = {layout.ranks for layouts in self.stages.values() for layout in layouts.values()}
        if not sizes:
            raise ValueError("it has no layouts")
        if len(sizes) > 1:
            raise ValueError(f"its device matrices differ in their number of ranks: {sorted(sizes)}")
        if min(self.stages) < 0 or self.world_size > MAX_RANKS:
            raise ValueError(f"its stages must count from 0, and the limit is {MAX_RANKS} ranks")

    @cached_property
    def stage_size(self) -> int:
        return next(layout.ranks for layouts in self.stages.values() for layout in layouts.values())

    @property
    def world_size(self) -> int:
        return self.stage_size * (max(self.stages) + 1)

    @cached_property
    def names(self) -> set[str]:
        return {name for layouts in self.stages.values() for name in layouts}

    def layouts_of(self, rank: int) -> dict[str, TensorLayout]:
        return self.stages.get(rank // self.stage_size, {})

    def groups(self, name: str) -> list[tuple[int, ...]]:
        """The ranks that hold a parameter, in groups that are in one stage and have the same slice."""
        return [
            tuple(stage * self.stage_size + rank for rank in group)
            for stage, layouts in sorted(self.stages.items())
            if name in layouts
            for group in layouts[name].groups
        ]

    def by_file_name(self) -> dict[str, TensorLayout]:
        """The layouts under the names that a file gives them: with several stages, `<stage>-<name>`."""
        if len(self.stages) == 1:
            return next(iter(self.stages.values()))
        return {f"{s}-{name}": layout for s in sorted(self.stages) for name, layout in self.stages[s].items()}

    def require_all_stages(self) -> None:
        if absent := [stage for stage in range(max(self.stages)) if stage not in self.stages]:
            message = f"pipeline stage {absent[0]} is missing. Name a folder that holds every stage's file."
            raise MismatchError(message, path=self.origin)

    @contextlib.contextmanager
    def fitting(self, name: str) -> Iterator[None]:
        """Report a layout's `ValueError` as a tensor that does not fit this strategy."""
        try:
            yield
        except ValueError as error:
            message = f"{name!r} does not fit its layout: {error}"
            raise MismatchError(message, path=self.origin, mismatched=[name]) from error


def by_stage(layouts: dict[str, TensorLayout], stage: int = 0) -> dict[int, dict[str, TensorLayout]]:
    """Group layouts by pipeline stage. If every name is `<stage>-<name>` that decides, and else `stage`."""
    matches = [match for name in layouts if (match := _STAGED_NAME.fullmatch(name))]
    if len(matches) < len(layouts):
        return {stage: layouts}
    stages: dict[int, dict[str, TensorLayout]] = {}
    for match in matches:
        stages.setdefault(int(match[1]), {})[match[2]] = layouts[match[0]]
    return stages


def read_strategy(path: PathLike) -> Strategy:
    """One strategy file, or all of those in a folder as the stages of a pipeline."""
    location = locate(path)
    if location.kind() != "folder":
        return _read_file(location)
    if found := strategies_in(location):
        return merge(found, str(location))
    raise CheckpointNotFoundError("this folder holds no strategy file", path=location)


def strategies_in(folder: Location) -> list[Strategy]:
    found = []
    for name in folder.list():
        if name.endswith((".ckpt", ".json", ".pb")) and (folder / name).kind() == "file":
            with (folder / name).open() as reader:
                head = head_of(reader)
            if is_strategy(head):
                found.append(_read_file(folder / name))
    return found


def merge(strategies: Sequence[Strategy], origin: str) -> Strategy:
    """Join the stages of several files. Files that describe the same stage must agree."""
    stages: dict[int, Strategy] = {}
    for strategy in strategies:
        for stage, layouts in strategy.stages.items():
            if stages.setdefault(stage, strategy).stages[stage] != layouts:
                raise UsageError(
                    f"{stages[stage].origin} and {strategy.origin} are different strategies "
                    f"for stage {stage}. Name the one to use."
                )
    operators = {name: item for strategy in strategies for name, item in strategy.operators.items()}
    with parsing("set of strategy files", origin):
        return Strategy({stage: stages[stage].stages[stage] for stage in sorted(stages)}, operators, origin)


def _read_file(location: Location) -> Strategy:
    with location.open() as reader:
        if is_ckpt(head_of(reader)):
            raise UnknownFormatError("this is a checkpoint, not a strategy file", path=location)
    document = read_document(location, _WHAT)
    with parsing(_WHAT, location):
        if document.startswith(b"\x08"):
            file = _from_protobuf(_root(document, location))
        else:
            file = parse_json(document, _StrategyFile, _WHAT, location)
        layouts = {name: _named_layout(name, item) for name, item in file.parallel_layout_item.items()}
        if (size := max((layout.ranks for layout in layouts.values()), default=1)) > 1:
            # With no device matrix among others that have one, a parameter is whole on each of those ranks.
            layouts = {
                n: one if one.dev_matrix else replace(one, dev_matrix=(size,)) for n, one in layouts.items()
            }
        stage = next((operator.stage for operator in file.parallel_strategy_item.values()), 0)
        return Strategy(by_stage(layouts, stage), file.parallel_strategy_item, str(location))


def _root(document: bytes, location: Location) -> ProtoMessage:
    return ProtoReader(BytesReader(document, str(location))).message(range(len(document)))


def axes_of(tensor_map: Iterable[int | Sequence[int]]) -> tuple[tuple[int, ...], ...]:
    """A tensor map as MindSpore spells it, with -1 for no axis, as lists of axes."""
    entries = ((entry,) if isinstance(entry, int) else entry for entry in tensor_map)
    return tuple(tuple(axis for axis in entry if axis != -1) for entry in entries)


_shared = lru_cache(maxsize=1024)(TensorLayout)  # a model repeats its layouts, and each caches its groups


def _named_layout(name: str, item: _LayoutItem) -> TensorLayout:
    size = item.opt_weight_shard_size if item.opt_weight_shard_step else 0
    try:
        name.encode()
        axes = axes_of(item.tensor_map)
        return _shared(item.dev_matrix, axes, size, item.param_split_shape, item.indices_offset, item.field)
    except ValueError as error:
        raise ValueError(f"for {name!r:.100}, {error}") from error


def _lists(message: ProtoMessage, number: int) -> list[tuple[int, ...]]:
    return [dims.integers(1) for dims in message.messages(number)]


def _from_protobuf(root: ProtoMessage) -> _StrategyFile:
    file = _StrategyFile(current_stage=root.integer(1), parallel_layout_item={})
    for item in root.messages(2):
        body = item.message(2)
        file.parallel_strategy_item[item.text(1)] = _OperatorItem(
            body.integer(1), list(map(list, _lists(body, 2)))
        )
    for item in root.messages(3):
        body = item.message(2)
        grid, splits, offsets = ((*_lists(body, number), ())[0] for number in (1, 3, 4))
        maps = _lists(body, 2)
        # One list has an axis for each dimension. Several are a list for each, and an empty one is filler.
        tensor_map = maps[0] if len(maps) == 1 else tuple(filter(None, maps))
        layout = _LayoutItem(
            grid, tensor_map, body.integer(5), body.integer(6), body.integer(7), splits, offsets
        )
        file.parallel_layout_item[item.text(1)] = layout
    return file


def write_strategy(strategy: Strategy, location: Location) -> None:
    """Write JSON if the name ends in `.json`, and otherwise protobuf."""
    layouts, stage = strategy.by_file_name(), min(strategy.stages)
    operators = strategy.operators or {name: _OperatorItem(stage) for name in list(layouts)[:1]}
    file = _StrategyFile(
        current_stage=int(len(strategy.stages) > 1),
        parallel_strategy_item=operators,
        parallel_layout_item={name: _spelled(layout) for name, layout in layouts.items()},
    )
    if location.name.endswith(".json"):
        location.write_bytes(msgspec.json.format(msgspec.json.encode(file)) + b"\n")
    else:
        location.write_bytes(_to_protobuf(file))


def _spelled(layout: TensorLayout) -> _LayoutItem:
    axes = tuple(entry or (-1,) for entry in layout.tensor_map)
    return _LayoutItem(
        layout.dev_matrix,
        axes if any(len(entry) > 1 for entry in axes) else tuple(entry[0] for entry in axes),
        layout.field,
        layout.opt_weight_shard_step,
        layout.opt_weight_shard_size,
        layout.param_split_shape,
        layout.indices_offset,
    )


def _to_protobuf(file: _StrategyFile) -> bytes:
    def lists(number: int, *values: Any) -> bytes:
        return b"".join(delimited(number, numbers(1, value)) for value in values)

    def item(number: int, name: str, body: bytes) -> bytes:
        return delimited(number, delimited(1, name.encode(errors="backslashreplace")) + delimited(2, body))

    parts = [numbers(1, [file.current_stage])]
    for name, operator in file.parallel_strategy_item.items():
        parts.append(item(2, name, numbers(1, [operator.stage]) + lists(2, *operator.parallel_strategy)))
    for name, layout in file.parallel_layout_item.items():
        flat = all(isinstance(entry, int) for entry in layout.tensor_map)
        maps = [layout.tensor_map] if flat else [*layout.tensor_map, *[()] * (len(layout.tensor_map) == 1)]
        body = lists(1, layout.dev_matrix) + lists(2, *maps)
        body += (
            lists(3, layout.param_split_shape) + lists(4, layout.indices_offset) + numbers(5, [layout.field])
        )
        body += numbers(6, [layout.opt_weight_shard_step]) + numbers(7, [layout.opt_weight_shard_size])
        parts.append(item(3, name, body))
    return b"".join(parts)


def read_group_info(location: Location) -> dict[str, Any]:
    """The communication groups by name, and the ranks whose checkpoints can stand in for the writer's."""
    document = read_document(location, "group-info file")
    if not is_group_info(document[:HEAD_BYTES]) and not document.startswith(b"\x12"):
        raise UnknownFormatError("this is not a group-info file", path=location)
    with parsing("group-info file", location):
        root = _root(document, location)
        groups = {group.text(1): list(group.message(2).integers(1)) for group in root.messages(1)}
        return {"groups": groups, "restore_ranks": list(root.message(2).integers(1))}


def open_group_info(location: Location, options: Options) -> Contents:
    return Contents(read_group_info(location), MemorySource({}, {}), "mindspore-group-info")
