"""Reading a checkpoint folder, and clearing from one what its manifest does not name."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from itertools import chain

import msgspec

from endospore.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    UnknownFormatError,
    WrongKeyError,
)
from endospore.formats import readers
from endospore.formats.native.codec import decode_tree
from endospore.formats.native.manifest import (
    MANIFEST_NAME,
    MAX_MANIFEST_BYTES,
    Manifest,
    ManifestSummary,
    ShardFile,
    TensorPlacement,
    read_manifest,
    read_summary,
    token_of,
)
from endospore.formats.native.variants import RankVariants, Variant, Variants, with_own_values, with_variants
from endospore.formats.options import Options
from endospore.formats.safetensors import read_safetensors
from endospore.storage.cipher import decrypted
from endospore.storage.location import LOCK_NAME, Location
from endospore.tensors.assembly import Assembly, Part, Parts
from endospore.tensors.dtypes import DType
from endospore.tensors.lazy import cached_property
from endospore.tensors.region import Region
from endospore.tensors.tensor_source import Contents, Read, TensorInfo, TensorSource, whole_tensor
from endospore.tensors.threads import for_each

FORMAT = "folder"

_ATTEMPTS = 5
#: An empty file, which says that shards without a manifest are no loss.
_UNFINISHED_NAME = ".endospore.unfinished"
#: Before a token: the shards that have it belonged to a damaged checkpoint, and are never deleted.
_PRESERVED_PREFIX = "endospore.damaged-"


class Shard(TensorSource):
    """A shard file of a folder, opened at first use and checked against what the manifest says of it.

    `among` is the number of shard files in the folder.

    Attributes:
        tensors: What it must hold.
        in_layouts: What else it must hold: for all the names of a layout, a suffix and one of its shards.
    """

    tensors: dict[str, TensorInfo]

    def __init__(self, folder: Location, file: ShardFile, options: Options, *, among: int) -> None:
        self.tensors = {}
        self.in_layouts: list[tuple[list[str], str, DType, Region]] = []
        self._folder, self._file, self._options, self._among = folder, file, options, among

    @cached_property
    def opened(self) -> TensorSource:
        location = self._folder / self._file.name
        try:
            reader = decrypted(readers.open_one_of(location, self._among), self._options.key)
            file = read_safetensors(reader, verify=self._options.verify)
        except CheckpointNotFoundError:
            problem = "this shard is missing"
        except WrongKeyError:  # the manifest took the key, so it is the shard that is wrong
            problem = "this shard is not encrypted as its manifest is"
        else:
            if file.seal == self._file.seal and self._is_all_in(dict(file.source.tensors)):
                return file.source
            file.source.close()
            problem = "this is not the shard that the manifest names"
        lists = {id(names): names for names, *_ in self.in_layouts}.values()
        raise CorruptCheckpointError(problem, path=location, tensors=list(chain(self.tensors, *lists)))

    def _is_all_in(self, held: dict[str, TensorInfo]) -> bool:
        """Whether `held` has all that this file must hold. Keys are popped, so that none serves twice."""
        return all(held.pop(key, None) == info for key, info in self.tensors.items()) and all(
            held.pop(name + suffix, None) == info
            for names, suffix, dtype, region in self.in_layouts
            for info in [whole_tensor(dtype, region.shape)]
            for name in names
        )

    def read(self, reads: Sequence[Read]) -> None:
        self.opened.read(reads)

    def close(self) -> None:
        if "opened" in vars(self):
            self.opened.close()


class LayoutParts(msgspec.Struct, frozen=True):
    """The `Parts` of a tensor, made on demand. `places` has each shard's source and key suffix."""

    name: str
    places: Sequence[tuple[int, str]]
    sources: Sequence[TensorSource] | Mapping[int, TensorSource]

    def __getitem__(self, shard: int) -> Part:
        index, suffix = self.places[shard]
        return Part(self.sources[index], self.name + suffix)


def hold_open(shards: Collection[Shard]) -> None:
    """Open the shard files now, so that a later save cannot take them away, unless they are too many."""
    if len(shards) <= readers.OPEN_FILES:
        for_each(lambda shard: shard.opened, shards)


def open_folder(folder: Location, options: Options) -> Contents:
    """Open a checkpoint folder. If a save replaces it meanwhile, the new checkpoint is opened."""
    manifest = read_manifest(folder, options.key)
    for _ in range(_ATTEMPTS):
        try:
            return _open_manifest(folder, manifest, options)
        except CorruptCheckpointError:
            # A save may have replaced the checkpoint between our reading the manifest and the shards.
            seen, manifest = manifest, read_manifest(folder, options.key)
            if manifest.crc32 == seen.crc32:
                raise
    return _open_manifest(folder, manifest, options)


def _open_manifest(folder: Location, manifest: Manifest, options: Options) -> Contents:
    shards = [Shard(folder, file, options, among=len(manifest.files)) for file in manifest.files]
    with readers.closing_on_error() as opened:
        for shard in shards:
            opened.callback(shard.close)
        whole = manifest.tensors is None and len(shards) == 1
        source = shards[0].opened if whole else _assemble(folder, manifest, shards)
        own = None
        if isinstance(variants := manifest.variants, Variants) and not whole:
            placed = [(variant, _variant_part(folder, variant, shards)) for variant in variants.entries]
            own = RankVariants(variants.world_size, placed, variants.values)
            source = with_variants(source, own, options.reader)
        hold_open(shards)
        tree = decode_tree(manifest.tree, source.tensors, path=folder / MANIFEST_NAME)
        if own:
            tree = with_own_values(tree, own, options.reader, path=folder / MANIFEST_NAME)
    partial = frozenset(manifest.partial)
    return Contents(
        tree, source, FORMAT, checksummed=True, metadata=manifest.metadata, partial=partial, variants=own
    )


def _assemble(folder: Location, manifest: Manifest, shards: Sequence[Shard]) -> Assembly:
    """Join the shard files into one source. For tensors with a layout, the cost is for each layout."""
    path, layouts = folder / MANIFEST_NAME, manifest.layouts or []
    tensors: dict[str, TensorInfo] = {}
    parts: dict[str, Parts] = {}
    sharing: dict[int, tuple[TensorInfo, list[str]]] = {}

    def no_place(name: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"a shard of {name!r} has no place of its own", path=path)

    def checked(name: str, placement: TensorPlacement) -> TensorInfo:
        info = placement.info(name, path=path)
        if len(placement.stored) != len(info.shards):
            raise CorruptCheckpointError(f"the shards of {name!r} do not all have a file", path=path)
        return info

    for name, entry in (manifest.tensors or {}).items():
        if isinstance(entry, TensorPlacement):
            info = tensors[name] = checked(name, entry)
            its: list[Part] = []
            parts[name] = its
            for region, (index, key) in zip(info.shards, entry.stored, strict=True):
                if not 0 <= index < len(shards) or key in shards[index].tensors:
                    raise no_place(name)
                shards[index].tensors[key] = whole_tensor(info.dtype, region.shape)
                its.append(Part(shards[index], key))
            continue
        if entry not in sharing:
            if not 0 <= entry < len(layouts):
                raise no_place(name)
            info, names = sharing[entry] = checked(name, layouts[entry]), []
            stored = layouts[entry].stored
            if not all(0 <= index < len(shards) for index, _ in stored) or len(set(stored)) < len(stored):
                raise no_place(name)
            for region, (index, suffix) in zip(info.shards, stored, strict=True):
                shards[index].in_layouts.append((names, suffix, info.dtype, region))
        tensors[name], names = sharing[entry]
        names.append(name)
        parts[name] = LayoutParts(name, layouts[entry].stored, shards)
    return Assembly(tensors, parts, owns=shards, origin=str(folder))


def _variant_part(folder: Location, variant: Variant, shards: Sequence[Shard]) -> Part:
    path, (index, key) = folder / MANIFEST_NAME, variant.stored or (-1, "")
    if not 0 <= index < len(shards) or key in shards[index].tensors:
        raise CorruptCheckpointError(f"a rank's own {variant.name!r:.200} has no place of its own", path=path)
    shards[index].tensors[key] = variant.tensor.info(variant.name, path=path)
    return Part(shards[index], key)


def deletable_shards(names: Collection[str]) -> list[str]:
    """Those of a folder's names that are our shards, and are not preserved."""
    preserved = {name.removeprefix(_PRESERVED_PREFIX) for name in names if name.startswith(_PRESERVED_PREFIX)}
    return [name for name in names if (token := token_of(name)) and token not in preserved]


def has_lost_its_manifest(names: Collection[str]) -> bool:
    """Whether a folder with these names holds a finished checkpoint whose manifest has been deleted.

    A save that never finished looks different: if it was killed it left its lock, and if it failed it deleted
    its leader's shard or called `mark_unfinished`.
    """
    if MANIFEST_NAME in names or LOCK_NAME in names or _UNFINISHED_NAME in names:
        return False
    return any(name.startswith("shard-00000-") for name in deletable_shards(names))


def mark_unfinished(folder: Location) -> None:
    """Leave a file that lets later saves delete this folder's shards if it has no manifest. Never raises."""
    with contextlib.suppress(StorageError):
        (folder / _UNFINISHED_NAME).write_bytes(b"")


def preserve(folder: Location) -> None:
    """Keep a damaged checkpoint's shards, and a copy of its manifest, from every later save and pruning."""
    manifest = b""
    with contextlib.suppress(CheckpointNotFoundError), (folder / MANIFEST_NAME).open() as reader:
        manifest = bytes(reader.read(0, min(reader.size, MAX_MANIFEST_BYTES)))
    for token in {token_of(name) for name in deletable_shards(folder.list())}:
        (folder / f"{_PRESERVED_PREFIX}{token}").write_bytes(manifest)


def sweep(folder: Location, *, keep: Collection[str] = ()) -> None:
    """Delete our shards other than `keep`. The caller holds the folder's lock, or its series' lock."""
    names = folder.list()
    for name in deletable_shards(names):
        if name not in keep:
            (folder / name).delete()
    if _UNFINISHED_NAME in names:
        (folder / _UNFINISHED_NAME).delete()


def remove_folder(folder: Location) -> None:
    """Delete a checkpoint, manifest first so that half of one is never seen. Others' files stay."""
    mark_unfinished(folder)
    (folder / MANIFEST_NAME).delete()
    sweep(folder)
    (folder / LOCK_NAME).delete()  # a killed save's
    folder.tidy()


def preserve_if_damaged(
    folder: Location, key: bytes | None, names: Collection[str]
) -> ManifestSummary | None:
    """Return the folder's manifest summary. If that is damaged or lost, `preserve` it and return None.

    `names` is what the folder held before the caller locked it.
    """
    try:
        return read_summary(folder, key)
    except CheckpointNotFoundError:
        if has_lost_its_manifest(names):
            preserve(folder)
    except (CorruptCheckpointError, UnknownFormatError):
        preserve(folder)
    return None
