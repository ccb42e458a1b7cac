"""From MindSpore's summary files to TensorBoard's."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

from endospore.errors import CheckpointNotFoundError
from endospore.formats.mindspore import summary
from endospore.storage.locate import locate
from endospore.train.summary import events


def convert_summary(source: str | Path, target: str | Path) -> dict[str, int]:
    """Write a summary file, or all those under a folder, into the folder `target` for TensorBoard.

    Returns how many files, scalars, images, histograms and tensors there were. Graphs and landscapes are
    counted as "left_out". Nothing is written of a damaged file.
    """
    source, target = Path(source), Path(target)
    files = [source] if not source.is_dir() else sorted(filter(_is_summary, source.rglob("*")))
    if not files:
        raise CheckpointNotFoundError("there is no summary file of MindSpore's in this folder", path=source)
    counts = Counter(dict.fromkeys(("files", "scalars", "images", "histograms", "tensors", "left_out"), 0))
    for file in files:
        folder = target / (file.parent.relative_to(source) if source.is_dir() else "")
        # The name follows from the source's, so converting twice does not double the curves.
        name = file.name.replace(".out.events.summary.", ".out.tfevents.")
        with locate(folder / (name if "tfevents" in name else f"{name}.tfevents")).create() as writer:
            for index, event in enumerate(summary.read_summary(locate(file))):
                if index == 0:
                    writer.write([memoryview(events.header(event.time))])
                values = [made for tag, value in event.values for made in _converted(tag, value, counts)]
                counts["left_out"] += event.left_out
                if values:
                    writer.write(
                        [memoryview(events.encoded([events.summary(values, event.step, event.time)]))]
                    )
        counts["files"] += 1
    return dict(counts)


def _is_summary(path: Path) -> bool:
    if not path.is_file() or path.name.endswith("_lineage"):
        return False
    with locate(path).open() as reader:
        return summary.is_summary(bytes(reader.read(0, min(64, reader.size))))


def _converted(tag: str, value: summary.Value, counts: Counter[str]) -> list[Any]:
    if isinstance(value, float):
        kind, made = "scalars", events.scalar(tag, value)
    elif isinstance(value, summary.Image):
        kind, made = "images", events.picture(tag, value.height, value.width, value.channels, value.encoded)
    elif isinstance(value, summary.Histogram):
        kind = "histograms"
        made = events.buckets(tag, value.limits, value.counts, value.least, value.most, value.sum)
    else:
        kind, made = "tensors", events.tensor(tag, value)
    counts[kind] += 1
    return made
