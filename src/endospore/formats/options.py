"""The options that reach a format's reader or writer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from endospore.errors import UsageError
from endospore.storage.cipher import check_key
from endospore.storage.location import Location, PathLike

if TYPE_CHECKING:
    from endospore.formats.huggingface.file_names import WeightsName


@dataclass(frozen=True, kw_only=True)
class Options:
    key: bytes | None = field(default=None, repr=False)
    cipher: str | None = None
    verify: bool = True
    #: A format's name, to overrule the choice by content or by suffix.
    format: str | None = None
    #: A MindSpore strategy file.
    strategy: PathLike | None = None
    #: The reader's rank and world size. Where that many ranks saved different tensors under one name, it gets
    #: its own, and any other reader the lowest rank's. "all" adds the others' as further tensors.
    reader: tuple[int, int] | Literal["all"] | None = None

    # For writing other programs' formats. `registry` says which takes what.
    checksum: bool = True
    #: The one rank of a sharded set to write, and what the names of its files begin with.
    rank: int | None = None
    prefix: str | None = None
    deduplicate: bool = False
    shard_bytes: int | None = None
    #: Files to put beside the weights, by their relative paths.
    companions: Mapping[str, Location | bytes] = field(default_factory=dict)
    #: What a Hugging Face model's weights are called, by the subfolder that they go in.
    weights_names: Mapping[str, WeightsName] = field(default_factory=dict)
    #: Whether a safetensors file has a copy of a tied tensor under each of its names, for other programs.
    #: In reading, whether such copies are tensors of their own, and not ties.
    every_name: bool = False
    #: How many files to write at once.
    workers: int | None = None

    def __post_init__(self) -> None:
        if self.key is not None:
            check_key(self.key)
        elif self.cipher is not None:
            raise UsageError(f"cipher={self.cipher!r} needs a key")
        for name, least in (("rank", 0), ("shard_bytes", 1), ("workers", 1)):
            if (value := getattr(self, name)) is not None and (type(value) is not int or value < least):
                raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")
        if self.prefix is not None and (not self.prefix.isprintable() or set(self.prefix) & set("/\\")):
            raise UsageError(f"prefix must be the start of a file's name, not {self.prefix!r}")
