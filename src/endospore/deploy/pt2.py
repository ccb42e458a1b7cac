"""torch.export archives. With the weights inside and no key, `torch.export.load` reads one as it is."""

from __future__ import annotations

import io
import zipfile
from typing import Any

import msgspec
import torch
from torch import nn
from torch.export import ExportedProgram

from endospore.api.loading import load
from endospore.api.saving import save
from endospore.deploy import external_weights
from endospore.errors import CorruptCheckpointError, UnknownFormatError
from endospore.storage.cipher import create_file
from endospore.storage.location import Location

_NOTE, _VERSION = "endospore.json", 1


class ExportMetadata(msgspec.Struct, frozen=True):
    """The contents of `endospore.json`, the extra file that we add to an archive."""

    version: int = _VERSION
    #: The name of the file beside it that has the weights.
    weights: str | None = None
    #: For one rank's part of a model: its place in its tensor-parallel group, and the group's size.
    tensor_rank: int = 0
    tensor_size: int = 1


def _tables(program: ExportedProgram) -> dict[str, dict[str, Any]]:
    return {"state": program.state_dict, "constants": program.constants}


def write_archive(
    program: ExportedProgram,
    location: Location,
    key: bytes | None,
    external_bytes: float,
    note: ExportMetadata,
) -> list[Location]:
    tables = _tables(program)
    weights = {
        kind: {n: t for n, t in table.items() if isinstance(t, torch.Tensor)}
        for kind, table in tables.items()
    }
    distinct = {id(tensor): tensor for table in weights.values() for tensor in table.values()}
    external = sum(tensor.nbytes for tensor in distinct.values()) > external_bytes
    with external_weights.replacing(location, "safetensors") as beside:
        if external:
            save(weights, beside, key=key, local=True)
            note = msgspec.structs.replace(note, weights=beside.name)
        buffer = io.BytesIO()
        try:
            # Empty stand-ins, so that a program that is run without its weights fails.
            for kind, table in weights.items() if external else ():
                tables[kind].update({name: _like(old, old.new_empty(0)) for name, old in table.items()})
            torch.export.save(program, buffer, extra_files={_NOTE: msgspec.json.encode(note).decode()})
        finally:
            for kind, table in weights.items():
                tables[kind].update(table)
        with create_file(location, key) as writer:
            writer.write([buffer.getbuffer()])
    return [location, beside][: 1 + external]


def _like(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    new = new.to(old.device)
    return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new


def is_archive(data: bytearray) -> bool:
    return data.startswith(b"PK\x03\x04")


def read_archive(
    data: bytearray, location: Location, key: bytes | None
) -> tuple[ExportedProgram, ExportMetadata]:
    buffer, extra = io.BytesIO(data), {_NOTE: ""}
    try:
        with zipfile.ZipFile(buffer) as archive:
            if not any(name.endswith("/archive_format") for name in archive.namelist()):
                raise UnknownFormatError(
                    "this is no export, and may be a checkpoint: use `endospore.load`", path=location
                )
            if damaged := archive.testzip():  # torch itself does not check
                raise zipfile.BadZipFile(f"{damaged} fails its CRC")
        buffer.seek(0)
        program = torch.export.load(buffer, extra_files=extra)
        note = msgspec.json.decode(extra[_NOTE] or "{}", type=ExportMetadata)
    except UnknownFormatError:
        raise
    except Exception as error:
        message = (
            f"it is damaged, or needs another torch, or an operator or class not imported: {error!s:.500}"
        )
        raise CorruptCheckpointError(message, path=location) from error
    if note.version != _VERSION:
        raise UnknownFormatError(f"export version {note.version} needs a newer endospore", path=location)
    if note.weights is not None:
        stored = load(external_weights.beside(location, note.weights), key=key, arrays="torch")
        made: dict[int, torch.Tensor] = {}
        for kind, table in _tables(program).items():
            for name, tensor in stored[kind].items():
                made.setdefault(id(tensor), _like(table[name], tensor))
                table[name] = made[id(tensor)]
    return program, note
