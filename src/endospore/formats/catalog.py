"""The table of formats. A file is read by its content, and written by its name.

To add a format, add a `Format` to `FORMATS`. Name its functions with `_deferred`, so that they are imported
only when it is used.
"""

from __future__ import annotations

import pkgutil
import re
import warnings
from collections.abc import Callable, Set
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from endospore.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnknownFormatError,
    UsageError,
    WrongKeyError,
)
from endospore.formats.mindspore import detect
from endospore.formats.native import file, folder
from endospore.formats.native.manifest import MANIFEST_NAME, is_shard, step_names
from endospore.formats.options import Options
from endospore.formats.readers import head_of
from endospore.formats.safetensors import is_safetensors
from endospore.formats.untrusted import unknown_file
from endospore.storage.cipher import is_encrypted
from endospore.storage.location import REPLACING_NAME, Location
from endospore.tensors.tensor_source import Contents

#: Writes a whole state in some format, atomically and in bounded memory.
Sink: TypeAlias = Callable[[Contents, Location, Options], None]

#: The options that only some writers have, as messages call them.
_WRITING_OPTIONS = {
    "strategy": "strategy file",
    "rank": "rank",
    "prefix": "prefix",
    "deduplicate": "removal of redundancy",
    "checksum": "choice about checksums",
    "shard_bytes": "shard size",
    "companions": "config",
}
_SHARDING = ("strategy", "rank", "prefix", "deduplicate")
_DEFAULTS = Options()
#: Endings that promise a format which is not written here.
_MISLEADING = (".air", ".gguf", ".h5", ".npy", ".npz", ".onnx", ".pkl", ".safetensor", ".tar", ".zip")


@dataclass(frozen=True)
class PathProbe:
    """A first look at a path: the start of a file, or the names in a folder."""

    location: Location
    head: bytes = b""
    names: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Format:
    """How to recognise, open and write one format, and which options it takes."""

    name: str
    recognises: Callable[[PathProbe], bool]
    open: Callable[[Location, Options], Contents]
    #: None if it is read only, or is our folder, which `commit` writes itself.
    sink: Sink | None = None
    #: The endings of the names that it is written for.
    suffixes: tuple[str, ...] = ()
    #: The ciphers that it has; none if it takes no key.
    ciphers: tuple[str, ...] = ()
    #: Whether it is read with a strategy file.
    takes_strategy: bool = False
    #: Which of the `_WRITING_OPTIONS` its sink honours.
    honours: tuple[str, ...] = ()
    #: For a folder, the relative paths of the files that make up the checkpoint.
    files: Callable[[Location], Set[str]] = lambda folder: frozenset()

    def check_reading(self, location: Location, options: Options) -> None:
        if options.key is not None and not self.ciphers:
            raise WrongKeyError("a key was given, but this checkpoint is not encrypted", path=location)
        self._check_cipher(options)
        if options.strategy is not None and not self.takes_strategy:
            raise UsageError(f"{location} is in the {self.name} format, which takes no strategy file")

    def check_writing(self, options: Options) -> None:
        if self.sink is None and self is not FOLDER:
            raise UsageError(f"the {self.name} format can be read, but not written")
        if options.key is not None and not self.ciphers:
            raise UsageError(f"the {self.name} format has no encryption, so it takes no key")
        self._check_cipher(options)
        for name, words in _WRITING_OPTIONS.items():
            if getattr(options, name) == getattr(_DEFAULTS, name):
                continue
            if name not in self.honours:
                raise UsageError(f"the {self.name} format takes no {words}")
            if name in ("rank", "prefix") and options.strategy is None:
                raise UsageError(f"a {words} needs a strategy to write by")
        if options.deduplicate and options.strategy is None and self is _CKPT:
            raise UsageError("removing redundancy needs a strategy to write by")

    def _check_cipher(self, options: Options) -> None:
        if options.cipher is not None and options.cipher not in self.ciphers:
            raise UsageError(f"the {self.name} format has {', '.join(self.ciphers)}, not {options.cipher!r}")


def _deferred(path: str) -> Callable[..., Any]:
    """A function whose module is imported at the first call, so a format costs nothing until it is met."""
    return lambda *args: pkgutil.resolve_name(f"endospore.formats.{path}")(*args)


def _is_huggingface(probe: PathProbe) -> bool:
    from endospore.formats.huggingface import file_names

    if probe.head:
        return file_names.INDEX.fullmatch(probe.location.name) is not None
    return file_names.entry_file(probe.names) is not None or file_names.has_components(probe.names)


def _rank_files(folder: Location) -> set[str]:
    from endospore.formats.mindspore.rank_folders import rank_files

    strategies = {name for name in folder.list() if name.startswith("strategy")}
    return strategies | {f"{file.parent.name}/{file.name}" for file in rank_files(folder).values()}


def _open_huggingface(location: Location, options: Options) -> Contents:
    from endospore.formats.huggingface.hf_reader import open_huggingface

    def open_part(part: Location) -> Contents:
        if _is_huggingface(probe(part)):  # which could lead in a circle
            raise CorruptCheckpointError("an index lists this as a part, and it is an index", path=part)
        return open_contents(part, replace(options, format=None))

    return open_huggingface(location, open_part)


_open_mindspore = _deferred("mindspore.single_file:open_checkpoint")

FOLDER = Format(
    name=folder.FORMAT,
    recognises=lambda probe: MANIFEST_NAME in probe.names,
    open=folder.open_folder,
    files=lambda folder: {name for name in folder.list() if is_shard(name) or name.startswith("endospore.")},
    ciphers=("AES-GCM",),
)
_CKPT = Format(
    name="mindspore",
    recognises=lambda probe: detect.is_ckpt(probe.head) or bool(detect.cipher_of(probe.head)),
    open=_open_mindspore,
    sink=_deferred("mindspore.sinks:write_ckpt"),
    suffixes=(".ckpt",),
    ciphers=detect.CIPHERS,
    honours=(*_SHARDING, "checksum"),
)
_DIALECT = Format(
    name="mindspore-safetensors",
    recognises=lambda probe: is_safetensors(probe.head) and detect.is_dialect(probe.head),
    open=_open_mindspore,
    sink=_deferred("mindspore.sinks:write_dialect"),
    honours=(*_SHARDING, "checksum"),
)
_SAFETENSORS = Format(
    name=file.FORMAT,
    recognises=lambda probe: is_safetensors(probe.head) or is_encrypted(probe.head),
    open=file.open_file_checkpoint,
    sink=file.write_file,
    suffixes=(".safetensors",),
    honours=("deduplicate",),
    ciphers=("AES-GCM",),
)
HUGGINGFACE = Format(
    name="huggingface",
    recognises=_is_huggingface,
    files=_deferred("huggingface.hf_reader:weight_files"),
    open=_open_huggingface,
    sink=_deferred("huggingface.hf_writer:write_huggingface"),
    honours=("shard_bytes", "companions", "deduplicate"),
)
_RANKS = Format(
    name="mindspore-ranks",
    recognises=lambda probe: any(map(detect.is_rank_folder, probe.names)),
    open=_deferred("mindspore.rank_folders:open_set"),
    files=_rank_files,
    ciphers=detect.CIPHERS,
    takes_strategy=True,
)

#: In the order in which they are tried.
FORMATS = [
    FOLDER,
    _DIALECT,
    _SAFETENSORS,
    _CKPT,
    Format(
        name="mindir",
        recognises=lambda probe: detect.is_mindir(probe.head) or bool(detect.cipher_of(probe.head)),
        open=_open_mindspore,
        suffixes=(".mindir",),
        ciphers=detect.CIPHERS,
    ),
    Format(
        name="mindspore-group-info",
        recognises=lambda probe: detect.is_group_info(probe.head),
        open=_deferred("mindspore.strategy:open_group_info"),
    ),
    Format(
        name="torch",
        recognises=lambda probe: bool(re.match(rb"PK\x03\x04|\x80[\x02-\x05]", probe.head)),
        open=_deferred("torch.archive:open_archive"),
        sink=_deferred("torch.archive_writer:write_file"),
        suffixes=(".pt", ".pth", ".bin"),
    ),
    Format(
        name="dcp",
        recognises=lambda probe: ".metadata" in probe.names,
        open=_deferred("torch.dcp_folder:open_dcp"),
        files=_deferred("torch.dcp_folder:data_files"),
        sink=_deferred("torch.dcp_folder:write_dcp"),
    ),
    Format(
        name="mindspore-unified",
        recognises=lambda probe: detect.UNIFIED_INDEX in probe.names,
        open=_deferred("mindspore.unified:open_unified"),
        files=_deferred("mindspore.unified:own_files"),
        sink=_deferred("mindspore.sinks:write_unified"),
        honours=("shard_bytes", "checksum"),
    ),
    HUGGINGFACE,
    _RANKS,
]


def open_contents(location: Location, options: Options) -> Contents:
    """Open a checkpoint of any format. The caller closes it."""
    look = probe(location)
    if REPLACING_NAME in look.names:
        message = (
            "a write was interrupted while it was replacing these files, so they may be mixed. Repeat it."
        )
        raise CorruptCheckpointError(message, path=location)
    found = recognise(look, options.format)
    if found is None:
        raise _unrecognised(look, options)
    found.check_reading(location, options)
    return found.open(location, options)


def recognise(look: PathProbe, name: str | None = None) -> Format | None:
    """The format that a path is in, or None. With `name`, only that format is tried."""
    candidates = FORMATS if name is None else [named(name)]
    return next((candidate for candidate in candidates if candidate.recognises(look)), None)


def for_writing(location: Location, options: Options) -> Format:
    """The format that `options` names, or else that the location's name and the options imply."""
    name = location.name.lower()
    by_name = next((candidate for candidate in FORMATS if name.endswith(candidate.suffixes)), FOLDER)
    chosen = by_name if options.format is None else named(options.format)
    implied_folder = options.format is None and chosen is FOLDER
    if options.strategy is not None and (implied_folder or chosen is _RANKS):
        chosen = _CKPT
    elif options.strategy is not None and chosen is _SAFETENSORS:
        chosen = _DIALECT
    elif chosen is _RANKS:
        raise UsageError("a sharded set needs a strategy to write by")
    elif implied_folder and (options.shard_bytes or options.companions):
        chosen = HUGGINGFACE
    chosen.check_writing(options)
    return chosen


def sink_for(location: Location, options: Options) -> Sink | None:
    """The function that writes `location`, or None for our folder, which `commit` writes itself.

    Raises `UsageError` if the options do not suit the format, or a checkpoint of another format is in the
    way.
    """
    chosen = for_writing(location, options)
    if chosen is not FOLDER:  # which a training loop may well put beside an exported model
        require_no_other(chosen, location, options)
    elif options.format is None and location.name.lower().endswith(_MISLEADING):
        message = f"{location} will be a folder in endospore's own format, whatever its name suggests"
        warnings.warn(message, stacklevel=4)
    return chosen.sink


def require_no_other(chosen: Format, location: Location, options: Options) -> None:
    """Raise `UsageError` if `location` is a folder that holds a checkpoint of another format."""
    present = recognise(probe(location)) if location.kind() == "folder" else None
    if present and present is not (chosen if options.strategy is None else _RANKS):
        raise UsageError(
            f"{location} holds a checkpoint in the {present.name} format, which could be read in place "
            "of the new one. Choose another folder."
        )


def named(name: str) -> Format:
    for candidate in FORMATS:
        if candidate.name == name:
            return candidate
    raise UsageError(f"unknown format {name!r}. The formats are {', '.join(f.name for f in FORMATS)}.")


def probe(location: Location) -> PathProbe:
    kind = location.kind()
    if kind is None:
        raise CheckpointNotFoundError("no such file or folder", path=location)
    if kind == "folder":
        return PathProbe(location, names=location.list())
    with location.open() as reader:
        if reader.size == 0:
            raise unknown_file(b"", location)
        return PathProbe(location, head=head_of(reader))


def checkpoint_files(look: PathProbe) -> list[Location]:
    """The files in a folder that are named like checkpoints, other than strategy files."""
    suffixes = tuple(suffix for candidate in FORMATS for suffix in candidate.suffixes)
    found = []
    for name in look.names:
        if name.lower().endswith(suffixes) and not is_shard(name) and (look.location / name).kind() == "file":
            with (look.location / name).open() as reader:
                head = head_of(reader)
            if not detect.is_strategy(head):
                found.append(look.location / name)
    return found


def is_unfinished(look: PathProbe) -> bool:
    """Whether a folder has the data files of a save, but not the file that commits them."""
    return not recognise(look) and any(is_shard(name) or name.endswith(".distcp") for name in look.names)


def _unrecognised(look: PathProbe, options: Options) -> Exception:
    path = look.location
    if steps := step_names(look.names):
        message = (
            f"this is a series of checkpoints. Name one of its steps, such as {steps[0][1]!r}, "
            "or use `endospore.Checkpoints`."
        )
        return CheckpointNotFoundError(message, path=path)
    if any(map(is_shard, look.names)) and MANIFEST_NAME not in look.names:
        return CheckpointNotFoundError(f"the save never finished: there is no {MANIFEST_NAME}", path=path)
    if options.format is not None and (actual := recognise(look)):
        return UnknownFormatError(
            f"this is not in the {options.format} format, but in {actual.name}", path=path
        )
    if look.head:
        return (
            detect.not_a_checkpoint(path) if detect.is_strategy(look.head) else unknown_file(look.head, path)
        )
    if any(name.endswith(".distcp") for name in look.names):
        return CheckpointNotFoundError("the save never finished: there is no .metadata", path=path)
    if variants := list(filter(_deferred("huggingface.file_names:weights_name"), look.names)):
        message = f"this folder holds several variants. Name one, such as {variants[0]!r}."
        return CheckpointNotFoundError(message, path=path)
    if files := checkpoint_files(look):
        message = f"this folder holds separate files, with no index. Name one, such as {files[0].name!r}."
        return CheckpointNotFoundError(message, path=path)
    return CheckpointNotFoundError("this folder holds no checkpoint", path=path)
