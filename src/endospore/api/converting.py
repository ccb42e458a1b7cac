"""`convert`: from any format and layout to any other, a few megabytes at a time."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from endospore.api.loading import open_selected, warn_of_foreign
from endospore.api.saving import write_contents
from endospore.checkpoint.load_report import listed
from endospore.checkpoint.presets import preset
from endospore.checkpoint.selection import Rename, Select, Selection
from endospore.errors import CheckpointError, CheckpointNotFoundError, EndosporeError, UsageError
from endospore.formats import catalog
from endospore.formats.huggingface.companions import CONFIGS, Companions, companions
from endospore.formats.huggingface.file_names import INDEX, SHARD, entry_file, weights_name
from endospore.formats.mindspore import dialect
from endospore.formats.native import codec, variants
from endospore.formats.native.file import write_file
from endospore.formats.options import Options
from endospore.storage.local import LocalLocation
from endospore.storage.locate import locate
from endospore.storage.location import Location, PathLike
from endospore.tensors import tree
from endospore.tensors.assembly import Part
from endospore.tensors.cast import Cast, float_dtype
from endospore.tensors.dtypes import DType
from endospore.tensors.meter import Progress, ProgressMeter
from endospore.tensors.tensor_source import Contents, TensorSource, whole_tensor
from endospore.tensors.threads import for_each


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote. A tensor counts once, however many ranks have a copy.

    Attributes:
        paths: The checkpoints that it made: one, unless the source was a folder of separate files.
        format: The name of their format, as `format=` takes it.
        tensors: How many they hold.
        nbytes: The size of those tensors.
    """

    paths: tuple[str, ...]
    format: str
    tensors: int
    nbytes: int


def convert(
    source: PathLike,
    target: PathLike,
    *,
    key: bytes | None = None,
    strategy: PathLike | None = None,
    verify: bool = True,
    files: str | Callable[[str], object] | None = None,
    select: Select | None = None,
    rename: Rename | list[Rename] | None = None,
    dtype: object = None,
    format: str | None = None,
    target_key: bytes | None = None,
    cipher: str | None = None,
    checksum: bool = True,
    target_strategy: PathLike | None = None,
    rank: int | None = None,
    prefix: str | None = None,
    deduplicate: bool = False,
    shard_bytes: int | None = None,
    config: PathLike | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Write a checkpoint again. On return it is durable; on failure, no part of it is there.

    `key`, `strategy` and `verify` apply to the source, which is never changed. Then come `select`, `rename`
    (a list is applied in turn) and `dtype`, which casts floating-point tensors. The rest describes the
    target, and `docs/convert.md` says which format takes what.

    A folder of separate checkpoint files is converted file by file into the folder `target`. That needs
    a `format`; `files` is a pattern or a test for their names. Up to `workers` files are written at once.

        endospore.convert("ranks", "model", format="huggingface", rename="mindspore-to-torch")
    """
    if cipher is not None and target_key is None:
        raise UsageError("a cipher needs a target key to encrypt with. The source's own cipher is detected.")
    if progress is not None and not callable(progress):
        raise UsageError(f"progress must be a function of the bytes done and due, not {progress!r}")
    job = _Converter(
        reading=Options(key=key, strategy=strategy, verify=verify),
        writing=Options(
            format=format,
            key=target_key,
            cipher=cipher,
            checksum=checksum,
            strategy=target_strategy,
            rank=rank,
            prefix=prefix,
            deduplicate=deduplicate,
            shard_bytes=shard_bytes,
            workers=workers,
        ),
        select=select,
        renames=rename if isinstance(rename, list) else [] if rename is None else [rename],
        dtype=None if dtype is None else float_dtype(dtype),
        config=None if config is None else locate(config),
        meter=ProgressMeter(progress) if progress else None,
    )
    origin, destination = locate(source), locate(target)
    look = catalog.probe(origin)
    if files is not None or (not catalog.recognise(look) and catalog.checkpoint_files(look)):
        return _convert_folder(job, look, destination, files)
    refuse_overwriting([origin, *map(locate, filter(None, [strategy]))], destination)
    if target_strategy is not None and _real(locate(target_strategy)) == _real(destination):
        raise UsageError(f"{destination} is the strategy to write by. Choose another target.")
    return job.run(origin, destination)


def _real(location: Location) -> str:
    return (
        os.path.realpath(location.path).replace(os.sep, "/")
        if isinstance(location, LocalLocation)
        else str(location)
    )


def refuse_overwriting(inputs: Sequence[Location], target: Location) -> None:
    """Raise `UsageError` if `target` is one of `inputs`, contains one, or exists inside one."""
    out, kind = _real(target).rstrip("/"), target.kind()
    for location in inputs:
        given = _real(location).rstrip("/")
        lexical = str(target).startswith(f"{location}/")  # a folder of links, as in a download cache
        on_disk = kind and isinstance(target, LocalLocation) and Path(given).exists()
        if (
            given == out
            or (on_disk and Path(given).samefile(out))
            or given.startswith(f"{out}/")
            or _real(location.parent) == out
            or (kind and (lexical or out.startswith(f"{given}/")))
        ):
            raise UsageError(f"writing {target} could destroy the input {location}. Choose another target.")


@dataclass(frozen=True, kw_only=True)
class _Converter:
    """The settings of one `convert` call. `run` converts one checkpoint with them."""

    reading: Options
    writing: Options
    select: Select | None
    renames: list[Rename]
    dtype: DType | None
    config: Location | None
    meter: ProgressMeter | None

    def run(self, source: Location, target: Location) -> Conversion:
        model = self._companions(source, target)
        options = replace(self.writing, companions=model.files, weights_names=model.weights)
        chosen = catalog.for_writing(target, options)
        options = replace(options, every_name=not options.deduplicate and options.key is None)
        if chosen is catalog.FOLDER:
            catalog.require_no_other(chosen, target, options)
        with open_selected(source, self.reading) as opened:
            warn_of_foreign(contents := Selection(self.select).of(opened), source)
            for rename in self.renames:
                contents = renamed(contents, rename)
            tensors = (
                contents.source
                if self.dtype is None
                else Cast(contents.source, self.dtype, keep=_scales(contents))
            )
            tensors = self.meter.watch(tensors) if self.meter else tensors
            own = self._variants(opened, contents) if opened.variants else None
            if own and chosen is not catalog.FOLDER:
                contents, own = _embedded(contents, own, target, has_room=chosen.sink is write_file), None
            write_contents(replace(contents, source=tensors), target, options, own)
        if self.meter:
            self.meter.finish(tensors)
        if model.left_behind and self.config is None:
            names = ", ".join(map(repr, model.left_behind))
            warnings.warn(f"not copied to {target}, as they are no part of the model: {names}", stacklevel=3)
        nbytes = sum(info.nbytes for info in tensors.tensors.values())
        return Conversion((str(target),), chosen.name, len(tensors.tensors), nbytes)

    def _variants(self, opened: Contents, result: Contents) -> variants.RankVariants | None:
        """What differed between the source's ranks, selected, renamed and cast as `result` is."""

        def change(root: Any) -> Any:
            root = Selection(self.select).apply(root, allow_empty=True)
            for rename in self.renames:
                root = _renaming(root, opened.source, rename).apply(root)
            return root

        own = variants.converted(opened.variants, opened.source, opened.tree, change, result.tree)
        if self.dtype is not None:
            keep, tensors = _scales(result), []
            for variant, part in own.tensors:
                source = part.source if variant.name in keep else Cast(part.source, self.dtype)
                info = source.tensors[part.name]
                variant.tensor = codec.TensorRecord.of(whole_tensor(info.dtype, info.shape))
                tensors.append((variant, Part(source, part.name)))
            own = own._replace(tensors=tensors)
        return own if own.tensors or own.values else None

    def _companions(self, source: Location, target: Location) -> Companions:
        """The config, tokenizer and other files to copy beside the weights of a Hugging Face folder."""
        dtype = self.dtype.name if self.dtype else None
        if self.config is not None:
            folder = self.config.parent if self.config.name in CONFIGS else self.config
            if set(CONFIGS).isdisjoint(folder.list()):
                raise CheckpointNotFoundError("there is no config.json in this folder", path=folder)
            return companions(folder, dtype=dtype)
        if catalog.for_writing(target, self.writing) is not catalog.HUGGINGFACE:
            return Companions()
        if source.kind() == "file":
            is_models = bool(weights_name(source.name) or INDEX.fullmatch(source.name))
            return companions(source.parent, chosen=source.name, dtype=dtype) if is_models else Companions()
        is_models = bool(entry_file(names := source.list())) or not set(CONFIGS).isdisjoint(names)
        return companions(source, dtype=dtype) if is_models else Companions()


def _embedded(
    contents: Contents, own: variants.RankVariants, target: Location, *, has_room: bool
) -> Contents:
    """Put what other ranks had in a safetensors file's metadata, or warn that it stays behind."""
    nbytes = sum(part.source.tensors[part.name].nbytes for _, part in own.tensors)
    if has_room and nbytes <= variants.MAX_EMBEDDED_BYTES:
        return replace(contents, metadata={**contents.metadata, variants.METADATA_KEY: variants.embed(own)})
    names = listed(sorted({variant.name for variant, _ in own.tensors})) or "some plain values"
    warnings.warn(
        f"the ranks that saved it differed in {names}, and {target} has room only for the lowest rank's. "
        "To resume each rank exactly, convert to a folder.",
        stacklevel=4,
    )
    return contents


def _scales(contents: Contents) -> set[str]:
    """The names of the tensors inside quantized ones, such as their scales, which must not be cast."""
    records = (node for _, node in tree.nodes(contents.tree) if tree.is_composite_tensor(node))
    return {
        ref.name for node in records if node.kind == "quantized" for ref in tree.tensor_refs(node).values()
    }


def renamed(contents: Contents, rename: Rename) -> Contents:
    """Apply one renaming. Unlike `Selection`, this also takes a preset that needs the tensors' shapes."""
    return _renaming(contents.tree, contents.source, rename).of(contents)


def _renaming(root: Any, source: TensorSource, rename: Rename) -> Selection:
    if isinstance(rename, str):
        rename = preset(
            rename, {n: source.tensors[ref.name].shape for n, ref in tree.tensor_refs(root).items()}
        )
    return Selection(rename=rename)


def _convert_folder(
    job: _Converter, look: catalog.PathProbe, folder: Location, files: str | Callable[[str], object] | None
) -> Conversion:
    """Convert each checkpoint file of a folder, then raise one error that lists those that failed."""
    wanted = (lambda name: fnmatchcase(name, files)) if isinstance(files, str) else files or bool
    sources = [file for file in catalog.checkpoint_files(look) if wanted(file.name)]
    if not sources:
        raise CheckpointNotFoundError(
            "there are no checkpoint files here with such names", path=look.location
        )
    if job.writing.format is None:
        raise UsageError(
            f"{look.location} is a folder of separate files. Name the format to convert each to."
        )
    chosen = catalog.named(job.writing.format)
    if chosen is catalog.HUGGINGFACE and (
        shard := next((f for f in sources if SHARD.fullmatch(f.name)), None)
    ):
        raise UsageError(f"{shard} is only a part of a model. Name that model's index, which ends in .json.")
    suffix = ".safetensors" if chosen.name == dialect.FORMAT else "".join(chosen.suffixes[:1])
    suffix = "" if job.writing.strategy is not None else suffix
    pairs: dict[str, Location] = {}
    for file in sources:
        name = file.name.rpartition(".")[0] + suffix
        if pairs.setdefault(name, file) is not file:
            raise UsageError(f"{pairs[name].name!r} and {file.name!r} would both become {name!r}")
        catalog.for_writing(folder / name, job.writing)
        if (folder / name).kind():
            refuse_overwriting(sources, folder / name)
    done: dict[str, Conversion] = {}
    failures: dict[str, EndosporeError] = {}

    def run(name: str) -> None:
        try:
            done[name] = job.run(pairs[name], folder / name)
        except EndosporeError as error:
            failures[name] = error

    for_each(run, pairs, threads=job.writing.workers)
    if failed := [name for name in pairs if name in failures]:
        lines = "".join(f"\n  {pairs[name].name!r}: {failures[name]}" for name in failed)
        message = f"{len(failed)} of {len(pairs)} files could not be converted:{lines}"
        raise CheckpointError(message, path=look.location) from failures[failed[0]]
    return Conversion(
        tuple(str(folder / name) for name in pairs),
        chosen.name,
        sum(one.tensors for one in done.values()),
        sum(one.nbytes for one in done.values()),
    )
