"""`endospore verify`, `diff` and `convert`."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from endospore.api import converting
from endospore.api.loading import open_selected
from endospore.api.verifying import verify_location
from endospore.checkpoint import step_folders
from endospore.checkpoint.compare import Difference, differences
from endospore.checkpoint.neighbours import Neighbours, check_document, neighbours
from endospore.checkpoint.selection import Rename, Selection
from endospore.cli import arguments, terminal
from endospore.cli.arguments import (
    Exclude,
    Json,
    KeyEnv,
    KeyFile,
    Repeated,
    Select,
    Strategy,
    Switch,
    chooser,
    read_key,
)
from endospore.cli.terminal import columns, counted, say, say_json, size
from endospore.errors import CheckpointError, CorruptCheckpointError, WrongKeyError
from endospore.formats import catalog
from endospore.formats.huggingface.companions import CONFIGS
from endospore.formats.native.manifest import MANIFEST_NAME, step_names
from endospore.formats.options import Options
from endospore.storage.locate import locate
from endospore.storage.location import Location
from endospore.tensors.meter import metered
from endospore.tensors.tensor_source import Contents

Preset = Annotated[
    Literal["mindspore-to-torch", "torch-to-mindspore"] | None,
    Parameter(help="Rename the parameters of standard layers, such as gamma to weight."),
]
Tolerance = Annotated[float, Parameter(validator=validators.Number(gte=0))]


@dataclass(frozen=True)
class _VerifyResult:
    path: str
    #: `unchecked` has no checksum to go by. `unfinished` is a save that was never committed.
    status: Literal["intact", "unchecked", "damaged", "unreadable", "unfinished"]
    message: str
    damaged: tuple[str, ...] = ()
    #: The files of its folder that were not checked.
    unread: tuple[str, ...] = ()


def verify(
    path: str,
    /,
    *,
    select: Select = (),
    exclude: Exclude = (),
    strategy: Strategy = None,
    key_file: KeyFile = None,
    key_env: KeyEnv = None,
    json: Json = False,
) -> int:
    """Read everything, and name what is damaged. The status is 1 if anything is.

    Parameters
    ----------
    path
        A checkpoint in any format, a run's folder, or a folder of checkpoint files.
    """
    options = Options(key=read_key(key_file, key_env), strategy=strategy)
    selection = Selection(chooser(select, exclude)) if select or exclude else None
    location, unread = locate(path), []
    look = catalog.probe(location) if location.kind() == "folder" else catalog.PathProbe(location)
    is_collection, newest = not catalog.recognise(look), None
    if is_collection and step_names(look.names):
        verdicts = list(_verify_run(location, options, selection))
        newest = next((verdict.path for verdict in verdicts if verdict.status == "intact"), None)
        closing = [f"The newest intact checkpoint is {newest}." if newest else "No checkpoint is intact."]
        failed = newest is None
    else:
        files = catalog.checkpoint_files(look) if is_collection else []
        found = (
            neighbours(location, {file.name for file in files})
            if is_collection and not catalog.is_unfinished(look)
            else Neighbours()
        )
        verdicts = [_verify(file, options, selection) for file in [*files, *found.checkpoints] or [location]]
        verdicts += filter(None, map(_verify_document, found.documents))
        unread = list(map(str, found.others))
        closing, failed = [_not_checked(unread, location)] if unread else [], False
    failed = failed or any(verdict.status in ("damaged", "unreadable") for verdict in verdicts)
    if json:
        say_json(
            {
                "ok": not failed,
                "newest_intact": newest,
                "checkpoints": list(map(asdict, verdicts)),
                "unread": [*unread, *(name for verdict in verdicts for name in verdict.unread)],
            }
        )
    else:
        lines = [f"{v.path}: {v.status}: {v.message}" for v in verdicts]
        say(*(line for text in lines for line in text.split("\n")), *closing)
    return int(failed)


def _verify(location: Location, options: Options, selection: Selection | None) -> _VerifyResult:
    path = str(location)
    try:
        with terminal.progress("Verifying") as report:
            found = verify_location(location, options, selection, lambda source: metered(source, report))
    except CorruptCheckpointError as error:
        return _VerifyResult(path, "damaged", str(error).removeprefix(f"{path}: "), error.tensors)
    except CheckpointError as error:
        return _VerifyResult(path, "unreadable", str(error).removeprefix(f"{path}: "))
    totals = f"{found.format}, {counted(found.tensors, 'tensor')}, {size(found.nbytes)}"
    if not found.checksummed:
        totals += ". Its structure is sound, but it has no checksum for its values."
    if found.unread:
        totals += f"\n{_not_checked(found.unread, location)}"
    return _VerifyResult(path, "intact" if found.checksummed else "unchecked", totals, unread=found.unread)


def _verify_document(file: Location) -> _VerifyResult | None:
    try:
        check_document(file)
    except CheckpointError as error:
        return _VerifyResult(str(file), "damaged", str(error).removeprefix(f"{file}: "))
    return None


def _not_checked(paths: Sequence[str], folder: Location) -> str:
    return "Not checked: " + ", ".join(path.removeprefix(str(folder)).lstrip("/\\") for path in paths)


def _verify_run(folder: Location, options: Options, selection: Selection | None) -> Iterator[_VerifyResult]:
    """Verify each step of a series, newest first, except those that a rollback has set aside."""
    found = step_folders.scan_series(folder, options.key)
    steps = [(saved.step, locate(saved.path)) for saved in found.committed]
    steps += [(step, location) for step, location, _ in found.damaged]
    for _, location in sorted(steps, key=lambda pair: -pair[0]):
        verdict = _verify(location, options, selection)
        if verdict.status == "intact" or MANIFEST_NAME in location.list():
            yield verdict  # otherwise a running job has pruned it meanwhile
    for _, location in found.unfinished:
        yield _VerifyResult(
            str(location), "unfinished", "this save was never committed, and nothing will load it"
        )


def diff(
    left: str,
    right: str,
    /,
    *,
    rtol: Tolerance = 0,
    atol: Tolerance = 0,
    ignore_dtype: Switch = False,
    select: Select = (),
    exclude: Exclude = (),
    preset: Preset = None,
    left_strategy: Strategy = None,
    right_strategy: Strategy = None,
    key_file: KeyFile = None,
    key_env: KeyEnv = None,
    right_key_file: Path | None = None,
    json: Json = False,
) -> int:
    """Compare two checkpoints, whatever their formats and layouts. The status is 1 if they differ.

    Parameters
    ----------
    left
        A checkpoint. The preset applies to this one.
    right
        Another. The key is used for whichever is encrypted.
    rtol
        Floating-point values may differ by this fraction of the right one.
    atol
        And by this much besides.
    ignore_dtype
        Compare the values of tensors whose types differ, as a tolerance also does.
    right_key_file
        The key of the right checkpoint, if it has another.
    """
    key, selection = read_key(key_file, key_env), Selection(chooser(select, exclude))
    with (
        _open_either_way(left, left_strategy, key, selection) as one,
        _open_either_way(right, right_strategy, read_key(right_key_file, None) or key, selection) as other,
        terminal.progress("Comparing") as report,
    ):
        one = converting.renamed(one, preset) if preset else one
        one = replace(one, source=metered(one.source, report))
        found, total = differences(
            one, other, rtol=rtol, atol=atol, dtypes=not (ignore_dtype or rtol or atol)
        )
    if json:
        entries = [{k: v for k, v in asdict(difference).items() if v is not None} for difference in found]
        say_json({"equal": not found, "names": total, "differences": entries})
    elif found:
        say(
            *columns([[d.name, _described(d)] for d in found]),
            f"{len(found):,} of {counted(total, 'name')} differ.",
        )
    else:
        say(f"No differences in {counted(total, 'name')}{', within the tolerance' * bool(rtol or atol)}.")
    return int(bool(found))


def _open_either_way(path: str, strategy: str | None, key: bytes | None, selection: Selection) -> Contents:
    """Open a checkpoint, using the key only if it is encrypted."""
    if key is not None:
        with contextlib.suppress(WrongKeyError):
            return open_selected(locate(path), Options(strategy=strategy), selection)
    return open_selected(locate(path), Options(strategy=strategy, key=key), selection)


def _described(difference: Difference) -> str:
    if difference.kind == "values":
        return (
            f"{difference.count:,} of {difference.size:,} elements differ, by up to {difference.max_abs:.3g}"
        )
    if difference.left is None:
        return difference.kind.replace("-", " on the ")
    return f"{difference.kind} {difference.left} on the left, {difference.right} on the right"


def convert(
    source: str,
    target: str,
    /,
    *,
    format: str | None = None,
    files: str | None = None,
    select: Select = (),
    exclude: Exclude = (),
    rename: Repeated = (),
    rename_map: str | None = None,
    rename_pattern: Repeated = (),
    preset: Preset = None,
    dtype: str | None = None,
    strategy: Strategy = None,
    target_strategy: str | None = None,
    rank: int | None = None,
    prefix: str | None = None,
    deduplicate: Switch = False,
    shard_size: str | None = None,
    config: str | None = None,
    key_file: KeyFile = None,
    key_env: KeyEnv = None,
    target_key_file: Path | None = None,
    target_key_env: str | None = None,
    cipher: str | None = None,
    no_checksum: Switch = False,
    no_verify: Switch = False,
    workers: int | None = None,
    json: Json = False,
) -> None:
    """Write a checkpoint in another format or layout. The input is never changed, and no half output is left.

    Parameters
    ----------
    source
        A checkpoint in any format, or a folder of checkpoint files to convert one by one.
    target
        Ending in .safetensors, .ckpt, .pt, .pth or .bin, a file of that kind. Otherwise a folder.
    format
        safetensors, folder, huggingface, torch, dcp, mindspore, mindspore-safetensors or mindspore-unified.
    files
        In a folder of files, convert those whose names match this pattern.
    rename
        OLD=NEW, for a name or a prefix. May be repeated.
    rename_map
        A JSON file with an object of such old and new names.
    rename_pattern
        REGEX=REPLACEMENT, applied after those. May be repeated.
    dtype
        Cast floating-point tensors, for example to bfloat16.
    target_strategy
        Write a MindSpore sharded set by this strategy.
    rank
        Write only this rank of it.
    prefix
        What the names of its files begin with.
    deduplicate
        Give each slice to just one of its replicas. In safetensors, store a tied tensor under one name.
    shard_size
        The largest file of a Hugging Face or unified folder, such as 2GB.
    config
        A Hugging Face folder whose config and tokenizer go with the result.
    target_key_file
        Encrypt the result with the key in this file.
    target_key_env
        Or with the key in this environment variable.
    cipher
        AES-GCM, or for a .ckpt also AES-CBC or SM4-CBC.
    no_checksum
        Write MindSpore's formats without their CRC.
    no_verify
        Do not check the input's checksums, or compare its replicas.
    workers
        How many files to write at once.
    """
    names = arguments.NameMap(rename_map, rename)
    renames: list[Rename] = [names.note, names.table] if names.table else []
    renames += [*map(arguments.substitution, rename_pattern), *filter(None, [preset])]
    inputs = [str(path) for path in (rename_map, key_file, target_key_file) if path]
    if locate(target).kind() == "file":
        converting.refuse_overwriting(list(map(locate, inputs)), locate(target))
    with terminal.progress("Converting") as report:
        done = converting.convert(
            source,
            target,
            key=read_key(key_file, key_env),
            strategy=strategy,
            verify=not no_verify,
            files=files,
            select=chooser(select, exclude),
            rename=renames,
            dtype=dtype,
            format=format,
            target_key=read_key(target_key_file, target_key_env),
            cipher=cipher and cipher.upper(),
            checksum=not no_checksum,
            target_strategy=target_strategy,
            rank=rank,
            prefix=prefix,
            deduplicate=deduplicate,
            shard_bytes=None if shard_size is None else arguments.parse_size(shard_size),
            config=config,
            workers=workers,
            progress=report,
        )
    names.warn_of_unused()
    if done.format == "huggingface" and any(
        set(CONFIGS).isdisjoint(locate(path).list()) for path in done.paths
    ):
        message = "the result has no config.json, which from_pretrained needs. --config brings one along."
        warnings.warn(message, stacklevel=1)
    if json:
        say_json(asdict(done))
    else:
        where = done.paths[0] if len(done.paths) == 1 else f"{len(done.paths)} checkpoints in {target}"
        say(f"Wrote {where}: {done.format}, {counted(done.tensors, 'tensor')}, {size(done.nbytes)}")
