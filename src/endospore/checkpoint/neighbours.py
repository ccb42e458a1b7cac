"""Finds the other files in a checkpoint's folder, such as a trainer's optimizer, for `verify` to check."""

from __future__ import annotations

import json
import re
from collections.abc import Set
from dataclasses import dataclass, field

from endospore.formats import catalog
from endospore.formats.mindspore.detect import is_strategy
from endospore.formats.untrusted import MAX_DOCUMENT_BYTES, parsing, read_document
from endospore.storage.location import Location

#: Links can make folders contain themselves.
MAX_DEPTH = 4

_CHECKPOINT = re.compile(
    r".*\.(safetensors|pt|pth|ckpt|mindir)"
    r"|(\w*model|optimizer|scheduler|sampler|scaler|training_args|dl_state_dict)([._-].*)?\.bin"
    r"|(random_states|custom_checkpoint)_[0-9]+\.pkl"
)
_OTHERS_BINARY = re.compile(r"(openvino|ggml).*")
#: Endings that torch's files share with much else.
_PERHAPS_TORCH = (".bin", ".pkl", ".tar")
_DOCUMENT = re.compile(
    r"(.*config|trainer_state|tokenizer|vocab|modules|model_index|special_tokens_map|added_tokens)\.json"
)


@dataclass
class Neighbours:
    """The other files of a folder, sorted by how they can be checked. `others` cannot be."""

    #: Files and folders that hold a checkpoint, or should.
    checkpoints: list[Location] = field(default_factory=list)
    #: JSON files that a library needs in order to load or resume.
    documents: list[Location] = field(default_factory=list)
    others: list[Location] = field(default_factory=list)


def neighbours(folder: Location, own: Set[str], depth: int = 0) -> Neighbours:
    """Everything in a folder except hidden files and the relative paths in `own`."""
    found = Neighbours()

    def walk(location: Location, prefix: str, depth: int) -> None:
        for name in location.list():
            if name.startswith(".") or prefix + name in own:
                continue
            child = location / name
            if child.kind() != "folder":
                (
                    found.checkpoints
                    if _is_checkpoint(child)
                    else found.documents
                    if _is_document(child)
                    else found.others
                ).append(child)
            elif depth >= MAX_DEPTH:
                found.others.append(child)
            elif not any(path.startswith(f"{prefix}{name}/") for path in own) and _holds_checkpoint(child):
                found.checkpoints.append(child)
            else:
                walk(child, f"{prefix}{name}/", depth + 1)

    walk(folder, "", depth)
    return found


def check_document(file: Location) -> None:
    """Raise a `CheckpointError` unless the file is well-formed JSON."""
    with parsing("JSON", file):
        json.loads(read_document(file, "JSON"))


def _is_document(file: Location) -> bool:
    if not _DOCUMENT.fullmatch(file.name):
        return False
    if file.kind() is None:  # a broken link
        return True
    with file.open() as reader:
        return reader.size <= MAX_DOCUMENT_BYTES


def _is_checkpoint(file: Location) -> bool:
    is_named = bool(_CHECKPOINT.fullmatch(file.name.lower())) and not _OTHERS_BINARY.fullmatch(file.name)
    if not (is_named or file.name.endswith(_PERHAPS_TORCH)) or file.kind() is None:
        return is_named
    with file.open() as reader:
        head = bytes(reader.read(0, min(reader.size, 4096)))
    return not is_strategy(head) if is_named else head.startswith(b"PK\x03\x04") and b"/data.pkl" in head


def _holds_checkpoint(folder: Location) -> bool:
    look = catalog.probe(folder)
    return bool(catalog.recognise(look)) or catalog.is_unfinished(look)
