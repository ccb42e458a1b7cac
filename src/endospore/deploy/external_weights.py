"""An exported graph and the file of weights beside it, written so that the two always belong together."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator

from endospore.errors import CheckpointError, CorruptCheckpointError, WrongKeyError
from endospore.storage.cipher import MAGIC, is_encrypted, open_file
from endospore.storage.location import Location


def _is_weights(graph: Location, name: str) -> bool:
    return bool(re.fullmatch(rf"{re.escape(graph.name)}\.[0-9a-f]{{12}}\.(data|safetensors)", name))


@contextlib.contextmanager
def replacing(graph: Location, suffix: str) -> Iterator[Location]:
    """Yield a new, unique path for a graph's weights. The block writes them first, and then the graph.

    On success older weight files of the graph are deleted, and on failure the new one is.
    """
    fresh = graph.parent / f"{graph.name}.{os.urandom(6).hex()}.{suffix}"
    try:
        yield fresh
    except Exception:
        with contextlib.suppress(CheckpointError):
            fresh.delete()
        raise
    for name in graph.parent.list():
        if name != fresh.name and _is_weights(graph, name):
            (graph.parent / name).delete()


def beside(graph: Location, name: str) -> Location:
    """The path of the weights that a graph names. Raises unless `name` is a plain file name."""
    if not name or name in (".", "..") or not name.isprintable() or set(name) & set("/\\:"):
        raise CorruptCheckpointError(
            f"its weights are said to be in {name!r:.100}, not beside it", path=graph
        )
    return graph.parent / name


def read_all(location: Location, key: bytes | None) -> bytearray:
    with location.open() as reader:
        if key is not None and not is_encrypted(reader.read(0, min(len(MAGIC), reader.size))):
            raise WrongKeyError("a key was given, but this file is not encrypted", path=location)
    with open_file(location, key) as reader:
        return reader.read(0, reader.size)
