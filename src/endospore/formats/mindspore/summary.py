"""Reading MindSpore's summary files. Their framing is TensorBoard's, and their messages are not."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from endospore.errors import UnknownFormatError
from endospore.formats.mindspore.protobuf import ProtoMessage, ProtoReader
from endospore.formats.tfrecord import MAX_RECORD_BYTES, begins_with_record, records
from endospore.formats.untrusted import parsing
from endospore.storage.location import Location
from endospore.tensors.dtypes import Array
from endospore.tensors.tensor_source import is_valid_shape

_VERSION = b"MindSpore.Event:"


@dataclass(frozen=True)
class Image:
    height: int
    width: int
    channels: int
    encoded: bytes


@dataclass(frozen=True)
class Histogram:
    """Of the finite values. `limits` has each bucket's right edge."""

    limits: list[float]
    counts: list[int]
    least: float
    most: float
    sum: float


Value: TypeAlias = "float | Image | Histogram | Array"


@dataclass(frozen=True)
class SummaryEvent:
    """The values logged at one step. `left_out` counts those that are not read, such as a graph."""

    time: float
    step: int
    values: list[tuple[str, Value]]
    left_out: int


def is_summary(head: bytes) -> bool:
    return begins_with_record(head) and _VERSION in head[:64]


def read_summary(location: Location) -> Iterator[SummaryEvent]:
    with location.open() as reader, parsing("summary", location):
        if not is_summary(bytes(reader.read(0, min(64, reader.size)))):
            raise UnknownFormatError("this is not one of MindSpore's summary files", path=location)
        for place in records(reader):
            proto = ProtoReader(reader)  # The limit on fields is one for each record.
            event = proto.message(place)
            items = event.message(5).messages(1) if 5 in event else []
            values = [(item.text(1), value) for item in items if (value := _value(proto, item)) is not None]
            left_out = len(items) - len(values) + (3 not in event and 5 not in event)
            yield SummaryEvent(_real(proto, event, 1), event.integer(2), values, left_out)


def _real(proto: ProtoReader, message: ProtoMessage, number: int) -> float:
    data = proto.data(message.stretch(number), 8) if number in message else bytes(8)
    if len(data) not in (4, 8):
        raise ValueError(f"field {number} is not a floating-point number")
    return float(struct.unpack("<d" if len(data) == 8 else "<f", data)[0])


def _value(proto: ProtoReader, item: ProtoMessage) -> Value | None:
    if 3 in item:
        return _real(proto, item, 3)
    if 4 in item:
        image = item.message(4)
        sizes = [image.integer(number) for number in (1, 2, 3)]
        if not all(0 <= size < 1 << 31 for size in sizes):
            raise ValueError(f"an image has the size {sizes}")
        return Image(sizes[0], sizes[1], sizes[2], proto.data(image.stretch(4), MAX_RECORD_BYTES))
    if 8 in item:
        return _tensor(proto, item.message(8))
    if 9 in item:
        histogram = item.message(9)
        buckets = histogram.messages(1)
        limits = [_real(proto, bucket, 1) + _real(proto, bucket, 2) for bucket in buckets]
        counts = [bucket.integer(3) for bucket in buckets]
        return Histogram(limits, counts, *(_real(proto, histogram, number) for number in (6, 5, 7)))
    return None


def _tensor(proto: ProtoReader, tensor: ProtoMessage) -> Array:
    data = proto.data(tensor.stretch(3), MAX_RECORD_BYTES) if 3 in tensor else b""
    shape, values = tensor.integers(1), np.frombuffer(data, "<f4")
    if not is_valid_shape(shape) or math.prod(shape) != len(values):
        raise ValueError(f"a tensor of shape {shape} has {len(values)} values")
    return values.reshape(shape)
