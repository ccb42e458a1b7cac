"""Helpers for reading files that cannot be trusted: size limits, safe paths and clear errors."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from endospore.errors import CorruptCheckpointError, EndosporeError, UnknownFormatError
from endospore.storage.location import Location

T = TypeVar("T")

MAX_DOCUMENT_BYTES = 100_000_000

_OTHER_FILE_TYPES = {
    rb"(\xef\xbb\xbf)?version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull`.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body)": (
        "an HTML page, most likely an error or a login page from a download. Download the file again."
    ),
    rb"\s*<\?xml": "an XML document, most likely an error from a download. Download the file again.",
    rb"\x1f\x8b\x08": "a gzip archive. Unpack it first.",
    rb"GGUF": "a GGUF file, which endospore does not read.",
    rb"\x89HDF": "an HDF5 file, which endospore does not read.",
    rb"(?s).{12,32}MindSpore\.Event": "a MindSpore summary, which holds no weights.",
}


def unknown_file(head: bytes, path: object) -> EndosporeError:
    """The error for a file in no known format, saying what it is instead where that can be told."""
    if not head:
        return CorruptCheckpointError("the file is empty", path=path)
    for pattern, what in _OTHER_FILE_TYPES.items():
        if re.match(pattern, head):
            return UnknownFormatError(f"this is {what}", path=path)
    if b'"weight_map"' in head:
        return UnknownFormatError("this is the index of a checkpoint. Name its folder.", path=path)
    return UnknownFormatError(f"not a checkpoint in a known format; it begins {head[:24]!r}", path=path)


@contextlib.contextmanager
def parsing(what: str, path: object) -> Iterator[None]:
    """Report a parser's `ValueError` as damage to `what`."""
    try:
        yield
    except EndosporeError:
        raise
    except RecursionError as error:
        raise CorruptCheckpointError(f"the {what} is nested too deeply", path=path) from error
    except ValueError as error:
        raise CorruptCheckpointError(f"the {what} is malformed: {error!s:.300}", path=path) from error


def read_document(location: Location, what: str) -> bytes:
    """Read all of an index, a config or the like. Raises if it is too large, or plainly something else."""
    with location.open() as reader:
        if reader.size > MAX_DOCUMENT_BYTES:
            message = f"it has {reader.size} bytes, and the limit for the {what} is {MAX_DOCUMENT_BYTES}"
            raise CorruptCheckpointError(message, path=location)
        document = bytes(reader.read(0, reader.size))
    if not document or any(re.match(pattern, document) for pattern in _OTHER_FILE_TYPES):
        raise unknown_file(document, location)
    return document


def parse_json(document: bytes, kind: type[T], what: str, path: object) -> T:
    """JSON that a person may have typed: UTF-8 or UTF-16, with or without a byte-order mark."""
    with parsing(what, path):
        return msgspec.convert(json.loads(document, object_pairs_hook=_without_repeats), kind)


def read_json(location: Location, kind: type[T], what: str) -> T:
    return parse_json(read_document(location, what), kind, what, location)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"{key!r:.100} is given twice, with different values")
        found[key] = value
    return found


def inside(folder: Location, relative: str, *, named_by: object) -> Location:
    """The file that a checkpoint names by a relative path, which may not lead out of its folder."""
    parts = [part for part in re.split(r"[/\\]", relative) if part != "."]
    if not parts or "" in parts or ".." in parts or ":" in relative or not relative.isprintable():
        raise CorruptCheckpointError(f"the path {relative!r:.200} leaves its folder", path=named_by)
    if len(relative) > 1024:
        raise CorruptCheckpointError(f"the path {relative!r:.200} is too long", path=named_by)
    for part in parts:
        folder = folder / part
    return folder
