"""The manifest of a checkpoint folder. Writing it is the commit."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Mapping
from typing import Annotated

import msgspec

from endospore.errors import CorruptCheckpointError, UsageError
from endospore.formats.native.codec import TensorRecord, parse
from endospore.formats.native.variants import Variants
from endospore.formats.seal import PLACEHOLDER, VERSION, check_seal, check_version, seal
from endospore.storage.cipher import create_file, open_file
from endospore.storage.location import Location
from endospore.tensors.tensor_source import TensorInfo

MANIFEST_NAME = "endospore.json"
MAX_MANIFEST_BYTES = 1 << 30
#: Of a manifest that has `layouts`. Others are still written as version 1, which more releases can read.
LAYOUTS_VERSION = 2

_SHARD_NAME = re.compile(r"shard-\d{5,}-([0-9a-f]{16})\.safetensors")
_STEP_NAME = re.compile(r"step-([0-9]{1,20})")
_OPENING = b'{"endospore.crc32":"'


def shard_name(rank: int, token: str) -> str:
    return f"shard-{rank:05d}-{token}.safetensors"


def is_shard(name: str) -> bool:
    """Whether a file's name is that of one of our shard files."""
    return _SHARD_NAME.fullmatch(name) is not None


def token_of(name: str) -> str | None:
    """The token of the save that wrote a file, if it is a shard."""
    return match[1] if (match := _SHARD_NAME.fullmatch(name)) else None


def step_names(names: Iterable[str]) -> list[tuple[int, str]]:
    """The (N, name) of each name that has the form `step-N`, the highest N first."""
    return sorted(((int(m[1]), name) for name in names if (m := _STEP_NAME.fullmatch(name))), reverse=True)


class ShardFile(msgspec.Struct, frozen=True):
    name: str
    #: The checksum of its header, which covers the checksums of its blocks.
    seal: str


class TensorPlacement(TensorRecord, kw_only=True):
    """A tensor's entry in a manifest: its type, shape and shards, and where each shard is stored."""

    #: For each shard, the index of its file and its key there. In a layout, the key is the tensor's name
    #: followed by this text.
    stored: list[tuple[int, str]]

    @classmethod
    def at(cls, info: TensorInfo, stored: list[tuple[int, str]]) -> TensorPlacement:
        return cls(*msgspec.structs.astuple(TensorRecord.of(info)), stored=stored)


class StepInfo(msgspec.Struct, frozen=True):
    """The step and the metrics of a checkpoint in a series."""

    step: int
    #: As text, since JSON has no NaN.
    metrics: dict[str, str] = {}


class ManifestSummary(msgspec.Struct, kw_only=True):
    """The part of a manifest that is quick to read."""

    crc32: str = msgspec.field(default=PLACEHOLDER, name="endospore.crc32")
    version: int = VERSION
    #: When it was committed, in seconds since 1970.
    time: Annotated[float, msgspec.Meta(ge=0, lt=1e10)]
    stamp: StepInfo | None = None
    files: list[ShardFile]


class Manifest(ManifestSummary, kw_only=True):
    metadata: dict[str, str] = {}
    partial: list[str] = []
    #: None when there is one file, which holds every tensor whole and under its own name.
    #: A number stands for one of `layouts`, which tensors that are sharded alike have in common.
    tensors: Mapping[str, TensorPlacement | int] | None = None
    layouts: list[TensorPlacement] | msgspec.UnsetType = msgspec.UNSET
    variants: Variants | msgspec.UnsetType = msgspec.UNSET
    tree: msgspec.Raw


class _Versioned(msgspec.Struct):
    version: int


def write_manifest(folder: Location, manifest: Manifest, key: bytes | None) -> None:
    document = seal(msgspec.json.encode(manifest) + b"\n", _OPENING)
    if len(document) > MAX_MANIFEST_BYTES:
        raise UsageError(
            f"the plain values take over {MAX_MANIFEST_BYTES} bytes. Store bulky ones as arrays."
        )
    with create_file(folder / MANIFEST_NAME, key) as writer:
        writer.write([memoryview(document)])


def read_summary(folder: Location, key: bytes | None) -> ManifestSummary:
    return parse(_document(folder, key), ManifestSummary, what="manifest", path=folder / MANIFEST_NAME)


def read_manifest(folder: Location, key: bytes | None) -> Manifest:
    path = folder / MANIFEST_NAME
    manifest = parse(_document(folder, key), Manifest, what="manifest", path=path)
    for file in manifest.files:
        if not is_shard(file.name):  # which also keeps it inside the folder
            raise CorruptCheckpointError(f"{file.name!r:.200} is not the name of a shard", path=path)
    return manifest


def _document(folder: Location, key: bytes | None) -> bytearray:
    path = folder / MANIFEST_NAME
    with open_file(path, key) as reader:
        if reader.size > MAX_MANIFEST_BYTES:
            raise CorruptCheckpointError(f"a manifest is at most {MAX_MANIFEST_BYTES} bytes", path=path)
        document = reader.read(0, reader.size)
    # It was written as one line. An editor or a copy in text mode may have changed what is around that.
    document = document.removeprefix(codecs.BOM_UTF8).rstrip(b" \t\r\n") + b"\n"
    check_seal(document, _OPENING, what="manifest", path=path)
    version = parse(document, _Versioned, what="manifest", path=path).version
    check_version(version, path=path, newest=LAYOUTS_VERSION)
    return document
