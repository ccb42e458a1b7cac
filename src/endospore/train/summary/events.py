"""TensorBoard's events, made from arrays, and the files that hold them."""

from __future__ import annotations

import io
import json
import math
import os
import socket
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from endospore.errors import StorageError
from endospore.formats.tfrecord import framed
from endospore.tensors.dtypes import Array
from endospore.train.checks import needs

with needs("tensorboard", "a summary"):
    import PIL.Image
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.graph_pb2 import GraphDef
    from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb
    from tensorboard.plugins.text.summary_v2 import text_pb
    from tensorboard.util.tensor_util import make_tensor_proto

_BUCKETS = 64
_SHOWN_ELEMENTS = 1024


def summary(values: Iterable[Any], step: int, time_s: float) -> Any:
    return Event(wall_time=time_s, step=step, summary=Summary(value=values))


def restart(step: int) -> Any:
    """Makes TensorBoard forget what it has read of this step and later ones."""
    return Event(wall_time=time.time(), step=step, session_log=SessionLog(status=SessionLog.START))


def graph(nodes: Mapping[str, tuple[str, list[str]]]) -> Any:
    """`nodes` has each node's operator and inputs, by name."""
    found = GraphDef(node=[{"name": name, "op": op, "input": inputs} for name, (op, inputs) in nodes.items()])
    return Event(wall_time=time.time(), graph_def=found.SerializeToString())


def scalar(tag: str, value: float) -> list[Any]:
    return [Summary.Value(tag=tag, simple_value=value)]


def text(tag: str, content: str) -> list[Any]:
    """TensorBoard renders Markdown, in which an indented block is shown as it is."""
    return list(text_pb(tag, "".join(f"    {line}\n" for line in content.splitlines())).value)


def tensor(tag: str, array: Array) -> list[Any]:
    """The whole tensor, and an abbreviated printout of it as text, since TensorBoard displays no tensors."""
    shown = np.array2string(array, threshold=_SHOWN_ELEMENTS, max_line_width=160)
    whole = Summary.Value(tag=tag, tensor=make_tensor_proto(np.require(array, requirements="C")))
    return [whole, *text(f"{tag}/text", shown)]


def histogram(tag: str, array: Array) -> list[Any]:
    values = array[np.isfinite(array)].astype(np.float64)
    if not values.size:
        return []
    least, most = float(values.min()), float(values.max())
    limits = np.linspace(least, most, _BUCKETS + 1) if least < most else np.array([least, most])
    counts = np.histogram(values, limits)[0]
    return buckets(
        tag, limits[1:].tolist(), counts.tolist(), least, most, values.sum(), np.square(values).sum()
    )


def buckets(
    tag: str,
    limits: Sequence[float],
    counts: Sequence[int],
    least: float,
    most: float,
    total: float,
    squares: float = 0.0,
) -> list[Any]:
    found = HistogramProto(
        min=least,
        max=most,
        num=sum(counts),
        sum=total,
        sum_squares=squares,
        bucket_limit=limits,
        bucket=counts,
    )
    return [Summary.Value(tag=tag, histo=found)]


def image(tag: str, array: Array) -> list[Any]:
    """A batch of shape (N, C, H, W), as one picture. Floats outside 0 to 1 are stretched to fit."""
    if array.dtype != np.uint8:
        array = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
        least, most = array.min(), array.max()
        array = (array - least) / (most - least or 1) if least < 0 or most > 1 else array
        array = (255 * array).round().astype(np.uint8)
    count, channels, height, width = array.shape
    columns = math.ceil(math.sqrt(count))
    cells = np.pad(array, [(0, -count % columns), (0, 0), (0, 0), (0, 0)])
    pixels = cells.reshape(-1, columns, channels, height, width).transpose(0, 3, 1, 4, 2)
    pixels = pixels.reshape(-1, columns * width, channels)
    encoded = io.BytesIO()
    PIL.Image.fromarray(pixels[..., 0] if channels == 1 else pixels).save(encoded, "PNG")
    return picture(tag, len(pixels), columns * width, channels, encoded.getvalue())


def picture(tag: str, height: int, width: int, channels: int, encoded: bytes) -> list[Any]:
    found = Summary.Image(height=height, width=width, colorspace=channels, encoded_image_string=encoded)
    return [Summary.Value(tag=tag, image=found)]


def hyperparameters(facts: Mapping[str, Any]) -> list[Any]:
    """The run's row in TensorBoard's HParams table. TensorBoard uses only the first that it reads."""
    row = {k: v if isinstance(v, bool | int | float | str) else json.dumps(v) for k, v in facts.items()}
    return list(hparams_pb(row).value)


class EventFile:
    """A new file of events in a folder. TensorBoard reads a folder's files in the order of their names."""

    def __init__(self, folder: Path, prefix: str = "events", suffix: str = "", rank: int = 0) -> None:
        now = time.time()
        self.path = (
            folder / f"{prefix}.out.tfevents.{now:.6f}.{rank}.{socket.gethostname()}.{os.getpid()}{suffix}"
        )
        self.size = 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("xb", buffering=0)
        except OSError as error:
            raise StorageError(f"cannot write summaries here: {error.strerror}", path=folder) from error
        self.write(header(now))

    def write(self, data: bytes) -> None:
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise StorageError(f"cannot write a summary: {error.strerror}", path=self.path) from error
        self.size += len(data)

    def close(self) -> None:
        self._file.close()


def header(time_s: float) -> bytes:
    return encoded([Event(wall_time=time_s, file_version="brain.Event:2")])


def encoded(events: Iterable[Any]) -> bytes:
    return b"".join(framed(event.SerializeToString()) for event in events)
