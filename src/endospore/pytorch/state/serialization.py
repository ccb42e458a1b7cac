"""Small states as bytes, by the checkpoint engine's capture and restore. Nothing is pickled."""

from __future__ import annotations

import ast
import marshal
import re
from typing import Any

from endospore.checkpoint.stateful import accessors
from endospore.errors import CorruptCheckpointError, UnsupportedValueError
from endospore.formats.native.codec import describe, read_description
from endospore.pytorch.state import training
from endospore.pytorch.state.capture import capture
from endospore.pytorch.state.readback import Readback
from endospore.pytorch.state.restore import restore
from endospore.pytorch.state.source import TorchSource
from endospore.tensors.memory import lay_out, snapshot, snapshot_bytes
from endospore.tensors.tensor_source import Contents, TensorInfo, TensorSource

# Settings that change at every step are written as a Python literal, which is ten times as fast.
_LITERAL, _LITERAL_BYTES = bytes(8), 4 << 10
_NO_LITERAL = re.compile(r"\w\(|inf|nan|Ellipsis|<|\.\.\.")


class TooLargeError(Exception):
    def __init__(self, most_bytes: int) -> None:
        super().__init__(f"it is larger than {most_bytes >> 20} MiB")


def pack(
    value: Any, name: str = "value", most_bytes: int | None = None, readback: Readback | None = None
) -> bytes:
    """Encode a state, with equal bytes for equal values. `name` is what an error calls it.

    With a `readback`, a value with tensors on a device gives a placeholder.

    Raises:
        TooLargeError: Its tensors have more than `most_bytes`, or with that limit are parts of larger ones.
    """
    contents = capture({name: value})
    infos = contents.source.tensors.values()
    if most_bytes and (sum(i.nbytes for i in infos) > most_bytes or not all(i.is_whole for i in infos)):
        raise TooLargeError(most_bytes)
    source, description = contents.source, describe(contents.tree, contents.source.tensors)
    if readback and isinstance(source, TorchSource) and (copy := source.copy_to_host(readback)):
        return readback.placeholder(lambda: _joined(description, copy()))
    return _joined(description, source)


def _joined(description: bytes, source: TensorSource) -> bytes:
    tensors = bytearray(snapshot_bytes(source.tensors))
    if tensors:
        snapshot(source, memoryview(tensors))
    return b"".join((len(description).to_bytes(8), description, tensors))


class Packer:
    """Packs one object over and over, and does no work while a state of plain values stays as it was."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._fingerprint: bytes | None = None
        self._packed = b""

    def pack(self, value: Any, most_bytes: int | None = None, readback: Readback | None = None) -> bytes:
        if readback and training.is_scaler_on_device(value):
            scaler = training.copy_scaler(value, readback)
            return readback.placeholder(lambda: Packer(self._name).pack(scaler()))
        state = access.get() if (access := accessors(value)) else value
        try:
            fingerprint = marshal.dumps(state, 2)  # Only compared, never loaded.
        except ValueError:
            fingerprint = None
        if fingerprint is None or fingerprint != self._fingerprint:
            text = ascii(state) if fingerprint and len(fingerprint) < _LITERAL_BYTES else ""
            is_literal = 0 < len(text) < _LITERAL_BYTES and not _NO_LITERAL.search(text)
            self._packed = (
                _LITERAL + text.encode() if is_literal else pack(state, self._name, most_bytes, readback)
            )
            self._fingerprint = fingerprint
        return self._packed


def pack_if_possible(value: Any, most_bytes: int) -> bytes | None:
    """Returns None for a value that cannot be stored, or has more than `most_bytes` of tensors."""
    try:
        return pack(value, most_bytes=most_bytes)
    except (UnsupportedValueError, TooLargeError):
        return None


def unpack(data: bytes, into: Any = None) -> Any:
    """Fill `into` in place if it can be, as `load_into` does, and return the value."""
    end = 8 + int.from_bytes(data[:8])
    tree, tensors = _read_literal(data[8:]) if data.startswith(_LITERAL) else read_description(data[8:end])
    holder = dict.fromkeys(tree, into)
    restore(holder, Contents(tree, lay_out(tensors, memoryview(data)[end:])))
    return next(iter(holder.values()))


def _read_literal(text: bytes) -> tuple[Any, dict[str, TensorInfo]]:
    try:
        return {"value": ast.literal_eval(text[:_LITERAL_BYTES].decode())}, {}
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise CorruptCheckpointError(f"a record's entry is malformed: {error!r:.200}") from error
