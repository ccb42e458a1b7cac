"""`endospore inspect`. Nearly all of its time is imports, so it makes only those that it needs."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from endospore.checkpoint.selection import Selection
from endospore.cli import terminal
from endospore.cli.arguments import (
    Exclude,
    Json,
    KeyEnv,
    KeyFile,
    Select,
    Strategy,
    Switch,
    chooser,
    read_key,
)
from endospore.cli.terminal import columns, counted, say, say_json, size
from endospore.formats import catalog
from endospore.formats.mindspore.detect import is_strategy
from endospore.formats.options import Options
from endospore.storage.locate import locate
from endospore.storage.location import Location
from endospore.tensors import tree
from endospore.tensors.tensor_source import Contents, TensorInfo, TensorRef

if TYPE_CHECKING:
    from endospore.checkpoint.compare import Statistics


def inspect(
    path: str,
    /,
    *,
    stats: Switch = False,
    select: Select = (),
    exclude: Exclude = (),
    strategy: Strategy = None,
    key_file: KeyFile = None,
    key_env: KeyEnv = None,
    json: Json = False,
) -> int:
    """Show what a checkpoint, a run or a strategy file holds, without reading its tensors.

    Parameters
    ----------
    path
        A file or a folder, in any format. For a run's folder, its steps are listed.
    stats
        Read the tensors too, and show their range and mean. The status is 1 if any has a NaN or an infinity.
    """
    location, selection = locate(path), Selection(chooser(select, exclude))
    options = Options(key=read_key(key_file, key_env), strategy=strategy)
    look = catalog.probe(location)
    if not (stats or strategy or catalog.recognise(look)):
        if options.key is None and is_strategy(look.head):
            _show_strategy(location, selection, json)
            return 0
        if not (select or exclude) and _show_series(location, options.key, json):
            return 0
    with catalog.open_contents(location, options) as opened:
        contents = selection.of(opened)
        measured = _measure(contents) if stats else {}
    suspect = [name for name, found in measured.items() if found.nans or found.infinities]
    if json:
        say_json(
            {"path": path, **_document(contents, measured), **({"non_finite": suspect} if stats else {})}
        )
    else:
        tensors = contents.source.tensors.values()
        checksums = "with checksums" if contents.checksummed else "no checksums"
        totals = f"{counted(len(tensors), 'tensor')}, {size(sum(info.nbytes for info in tensors))}"
        notes = [f"{key}: {value:.200}" for key, value in contents.metadata.items() if key != "format"]
        rows = _Rows(contents, measured).below(contents.tree, "", "")
        say(f"{path}: {contents.format}, {totals}, {checksums}", *notes, *columns(list(rows)))
        if stats:
            say(
                f"NaN or infinite values in: {', '.join(suspect)}"
                if suspect
                else "No NaN or infinite values."
            )
    return 1 if suspect else 0


def _measure(contents: Contents) -> dict[str, Statistics]:
    from endospore.checkpoint.compare import statistics
    from endospore.tensors.meter import metered

    with terminal.progress("Reading") as report:
        return statistics(metered(contents.source, report))


def _shown(value: Any) -> Any:
    return (
        value.name
        if type(value) is tree.Symbol
        else _label(value)
        if type(value) is tree.ObjectNode
        else value
    )


def _label(record: tree.ObjectNode) -> str:
    return f"{record.kind} tensor" if tree.is_composite_tensor(record) else f"<{record.class_name:.200}>"


def _is_opaque(node: Any) -> bool:
    """Whether a node is a pickled object with no tensors, which is shown by its class alone."""
    return type(node) is tree.ObjectNode and node.kind == "foreign" and not tree.tensor_refs(node)


def _document(contents: Contents, measured: Mapping[str, Statistics]) -> dict[str, Any]:
    tensors = {}
    for name, ref in tree.tensor_refs(contents.tree).items():
        info = contents.source.tensors[ref.name]
        entry = {"dtype": info.dtype.name, "shape": info.shape, "nbytes": info.nbytes}
        entry["shards"] = [{"start": shard.start, "stop": shard.stop} for shard in info.shards]
        entry |= {"tied_to": ref.name} if ref.name != name else {}
        tensors[name] = entry | ({"stats": asdict(measured[ref.name])} if ref.name in measured else {})
    leaves = [(tree.name_of(path), leaf) for path, leaf in tree.units(contents.tree, _is_opaque)]
    return {
        "format": contents.format,
        "checksummed": contents.checksummed,
        "metadata": dict(contents.metadata),
        "nbytes": sum(info.nbytes for info in contents.source.tensors.values()),
        "tensors": tensors,
        **({"foreign": foreign} if (foreign := tree.foreign_objects(contents.tree)) else {}),
        "values": {name: _shown(leaf) for name, leaf in leaves if type(leaf) is not TensorRef},
    }


class _Rows:
    def __init__(self, contents: Contents, measured: Mapping[str, Statistics]) -> None:
        self._tensors, self._measured = contents.source.tensors, measured
        self._seen: dict[str, str] = {}

    def below(self, node: Any, name: str, indent: str) -> Iterator[list[str]]:
        branch = list(tree.children(node) or [("", node)])
        for index, (key, child) in enumerate(branch, 1):
            twig, trunk = ("└─ ", "   ") if index == len(branch) else ("├─ ", "│  ")
            label, child_name = f"{indent}{twig}{key}", tree.join(name, key)
            if type(child) is TensorRef:
                yield [label, *self._tensor(child, child_name)]
            elif type(child) is tree.ObjectNode:
                yield [label, _label(child)]
                if child and not _is_opaque(child):
                    yield from self.below(child, child_name, indent + trunk)
            elif tree.children(child) is None:
                text = repr(_shown(child))
                yield [label, text if len(text) <= 80 else f"{text[:77]}..."]
            else:
                yield [label]
                yield from self.below(child, child_name, indent + trunk)

    def _tensor(self, ref: TensorRef, name: str) -> list[str]:
        info, first = self._tensors[ref.name], self._seen.setdefault(ref.name, name)
        layout = _layout(info) if first == name else f"tied to {first}"
        cells = [info.dtype.name, str(list(info.shape)), size(info.nbytes).rjust(8), layout]
        if found := self._measured.get(ref.name):
            words = (
                [f"min {found.min:.4g}  max {found.max:.4g}  mean {found.mean:.4g}"] if found.finite else []
            )
            words += [
                f"{n:,} {what}" for n, what in ((found.nans, "NaN"), (found.infinities, "infinite")) if n
            ]
            cells.append("  ".join(words))
        return cells


def _layout(info: TensorInfo) -> str:
    if len(info.shards) <= 1:
        return ""
    cuts = [len({shard.start[dim] for shard in info.shards}) for dim in range(len(info.shape))]
    return f"{len(info.shards)} shards, cut {'x'.join(map(str, cuts))}"


def _show_series(folder: Location, key: bytes | None, json: bool) -> bool:
    """Print the committed steps of a series, and return whether the folder has any."""
    from endospore.checkpoint.step_folders import scan_series

    steps = scan_series(folder, key).committed
    if steps and json:
        say_json({"path": str(folder), "format": "series", "steps": list(map(asdict, steps))})
    elif steps:
        rows = [
            [
                locate(saved.path).name,
                time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(saved.time)),
                *(f"{name} {value:.6g}" for name, value in saved.metrics.items()),
            ]
            for saved in steps
        ]
        say(f"{folder}: a series of {counted(len(steps), 'checkpoint')}, newest first", *columns(rows))
    return bool(steps)


def _show_strategy(location: Location, selection: Selection, json: bool) -> None:
    from endospore.formats.mindspore.strategy import read_strategy

    strategy = read_strategy(location)
    layouts = selection.apply(strategy.by_file_name())
    if json:
        summary = {
            "format": "mindspore-strategy",
            "ranks": strategy.world_size,
            "stages": sorted(strategy.stages),
        }
        say_json({"path": str(location), **summary, "layouts": {k: asdict(v) for k, v in layouts.items()}})
        return
    rows = []
    for name, layout in layouts.items():
        axes = ", ".join("+".join(map(str, entry)) or "-1" for entry in layout.tensor_map)
        extras = [f"{k} {v}" for k, v in list(asdict(layout).items())[2:] if v and k != "indices_offset"]
        slices = counted(layout.slices, "slice")
        rows.append([name, f"devices {list(layout.dev_matrix)}", f"map [{axes}]", slices, ", ".join(extras)])
    ranks, stages = counted(strategy.world_size, "rank"), counted(len(strategy.stages), "stage")
    say(f"{location}: a MindSpore strategy for {ranks} in {stages}", *columns(rows))
