"""Saving, loading and converting single files."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from endospore.api import live
from endospore.api.converting import convert
from endospore.api.loading import open_selected
from endospore.api.saving import PreparedSave
from endospore.api.verifying import verify
from endospore.checkpoint.commit import Destination
from endospore.checkpoint.pending import PendingSave
from endospore.checkpoint.save_group import TIMEOUT_S
from endospore.checkpoint.selection import Selection
from endospore.compat.conventions import also_raised_as, cipher_options, format_named, value_errors, workers
from endospore.compat.networks import load_param_into_net
from endospore.compat.parameters import (
    is_module,
    module_tensors,
    named,
    packed_types,
    read_parameters,
    with_types,
)
from endospore.errors import (
    CheckpointNotFoundError,
    EndosporeError,
    StorageError,
    UnsupportedValueError,
    UsageError,
)
from endospore.formats import catalog
from endospore.formats.flatten import Flat, as_scalar
from endospore.formats.mindspore.detect import is_rank_folder
from endospore.formats.mindspore.dialect import DEDUPLICATED
from endospore.formats.mindspore.types import MAP_PARTS
from endospore.formats.options import Options
from endospore.storage.local import LocalLocation
from endospore.storage.locate import locate
from endospore.storage.location import Location, PathLike
from endospore.tensors.tensor_source import Contents
from endospore.tensors.tree import canonical

Choice: TypeAlias = Callable[[str], bool]
Prefixes: TypeAlias = "str | Sequence[str]"

_background: list[PendingSave] = []


def save_checkpoint(
    save_obj: Any,
    ckpt_file_name: PathLike,
    integrated_save: bool = True,
    async_save: bool | str = False,
    append_dict: Mapping[str, Any] | None = None,
    enc_key: bytes | None = None,
    enc_mode: str = "AES-GCM",
    choice_func: Choice | None = None,
    crc_check: bool = False,
    format: str = "ckpt",
    *,
    remove_redundancy: bool | None = None,
) -> PendingSave | None:
    """Write a module, a dict, or a list of named parameters, atomically and durably.

    With `integrated_save`, DTensors are gathered, so all their ranks must call this. With `async_save`,
    this returns once the tensors are copied, and gives the save's handle.

        save_checkpoint(model, "net.ckpt", append_dict={"epoch_num": 3})
    """
    if async_save not in (False, True, "thread", "process"):
        raise UsageError(f"async_save must be a bool, 'thread' or 'process', not {async_save!r}")
    location = locate(ckpt_file_name)
    if location.kind() == "folder":
        raise also_raised_as(
            StorageError("this is a folder, and a file's name is needed", path=location), IsADirectoryError
        )
    if not location.name.endswith(f".{format}"):
        location = location.parent / f"{location.name}.{format}"
    values = {name: value for name, value in _entries(save_obj) if choice_func is None or choice_func(name)}
    for name, value in (append_dict or {}).items():
        if name in values:
            raise UsageError(f"{name!r} is both a parameter and in append_dict")
        values[name] = value
    values = {name: _storable(name, value, integrated_save) for name, value in values.items()}
    options = replace(
        cipher_options(enc_key, enc_mode, verify=True), format=format_named(format), checksum=crc_check
    )
    destination, types = Destination.at(location, options), packed_types(values)
    metadata = {} if remove_redundancy is None else {DEDUPLICATED: str(remove_redundancy)}

    def sink(contents: Contents, location: Location, options: Options) -> None:
        assert destination.sink is not None
        destination.sink(replace(with_types(contents, types), metadata=metadata), location, options)
        if isinstance(location, LocalLocation):
            with contextlib.suppress(OSError):  # some file systems have no modes
                location.path.chmod(0o400)

    save = PreparedSave(
        values, replace(destination, sink=sink), live.current_save_group(local=True), Selection(), TIMEOUT_S
    )
    if not async_save:
        save.run()
        return None
    _background[:] = [save.start()]
    _background[0].wait_staged()
    return _background[0]


def _entries(save_obj: Any) -> Iterable[tuple[str, Any]]:
    if is_module(save_obj):
        return [(k, v) for k, v in module_tensors(save_obj).items() if not getattr(v, "is_meta", False)]
    if isinstance(save_obj, Mapping):
        return save_obj.items()
    entries: dict[str, Any] = {}
    for name, value in map(named, save_obj if isinstance(save_obj, Iterable) else [save_obj]):
        if name is None:
            raise UnsupportedValueError("a parameter has no name. Pass the module, or `named_parameters()`.")
        if entries.setdefault(name, value) is not value:
            raise UsageError(f"two parameters are named {name!r}")
    return entries.items()


def _storable(name: Any, value: Any, gather: bool) -> Any:
    if type(name) is not str:
        raise UnsupportedValueError(f"a name must be a str, not {name!r}")
    if hasattr(value, "full_tensor"):
        return value.full_tensor() if gather else value.to_local()
    if hasattr(value, "get_state"):  # a torch generator
        return value.get_state()
    if (scalar := as_scalar(value)) is not None:
        return scalar
    if (
        isinstance(value, str)
        or hasattr(value, "shape")
        or (isinstance(value, dict) and set(value) == set(MAP_PARTS))
    ):
        return value
    raise UnsupportedValueError(
        f"{name!r} is a {type(value).__name__}, which a checkpoint cannot hold", name=name
    )


def async_ckpt_thread_status() -> bool:
    """Whether a `save_checkpoint` is still writing in the background."""
    return any(not pending.done() for pending in _background)


def load_checkpoint(
    ckpt_file_name: PathLike,
    net: Any = None,
    strict_load: bool = False,
    filter_prefix: Prefixes | None = None,
    dec_key: bytes | None = None,
    dec_mode: str = "AES-GCM",
    specify_prefix: Prefixes | None = None,
    choice_func: Choice | None = None,
    crc_check: bool = False,
    remove_redundancy: bool = False,
    format: str = "ckpt",
) -> dict[str, Any]:
    """A file's parameters and strings by name. `net`, if given, is filled as by `load_param_into_net`.

    A CRC in the file is always checked. With `crc_check`, a file that has none gives a warning.

        weights = load_checkpoint("net.ckpt", choice_func=lambda name: name.startswith("encoder."))
    """
    location = locate(ckpt_file_name)
    format_named(format)
    if not location.name.endswith(f".{format}"):
        raise UsageError(f"{location} does not end in .{format}. Pass the format that it is in.")
    wanted = _filter(filter_prefix, specify_prefix, choice_func)
    options = cipher_options(dec_key, dec_mode, verify=True)
    found, flag = _read(location, options, wanted, expect_crc=crc_check)
    if net is not None and flag is not None and flag != remove_redundancy:
        warnings.warn(f"{location} says that remove_redundancy is {flag}, which counts", stacklevel=2)
        remove_redundancy = flag
    return _deliver(found, location, net, strict_load, remove_redundancy)


def _filter(refused: Prefixes | None, required: Prefixes | None, choice: Choice | None) -> Choice:
    if refused is None and required is None:
        return choice or (lambda name: True)
    out, kept = ((p,) if isinstance(p, str) else p if p is None else tuple(p) for p in (refused, required))
    if any(given is not None and not (given and all(given)) for given in (out, kept)):
        raise UsageError("a prefix cannot be empty")
    return lambda name: name.startswith(kept or "") and not name.startswith(out or ())


def _read(
    location: Location, options: Options, wanted: Choice, *, expect_crc: bool = False
) -> tuple[dict[str, Any], bool | None]:
    """Read a file's `wanted` parameters. Also returns its `remove_redundancy` flag, if it has one."""
    with value_errors(), open_selected(location, options) as contents:
        if expect_crc and not contents.checksummed:
            warnings.warn(f"{location} has no CRC to check", stacklevel=3)
        flat = Flat(contents, records=True).contents
        chosen = canonical(replace(flat, tree={k: v for k, v in flat.tree.items() if wanted(k)}))
        flag = contents.metadata.get(DEDUPLICATED)
        return read_parameters(chosen), None if flag is None else flag == "True"


def _deliver(
    found: dict[str, Any], origin: Location, net: Any, strict: bool, deduplicated: bool
) -> dict[str, Any]:
    """Load the parameters into `net`, if there is one, and return them. Raises if there are none."""
    if not found:
        raise UsageError(f"{origin} holds no parameters, or none is left after filtering")
    if net is not None:
        load_param_into_net(net, found, strict, deduplicated)
    return found


def load_checkpoint_async(
    ckpt_file_name: PathLike,
    net: Any = None,
    strict_load: bool = False,
    filter_prefix: Prefixes | None = None,
    dec_key: bytes | None = None,
    dec_mode: str = "AES-GCM",
    specify_prefix: Prefixes | None = None,
    choice_func: Choice | None = None,
) -> Future[dict[str, Any]]:
    """`load_checkpoint` on a thread, with the format that the name implies. Take its `result()`."""
    location = locate(ckpt_file_name)
    format = "safetensors" if location.name.endswith(".safetensors") else "ckpt"
    arguments = (net, strict_load, filter_prefix, dec_key, dec_mode, specify_prefix, choice_func)
    pool = ThreadPoolExecutor(1, "endospore-load")
    future = pool.submit(load_checkpoint, location, *arguments, format=format)
    pool.shutdown(wait=False)
    return future


def load_segmented_checkpoints(
    ckpt_file_dir: PathLike,
    net: Any = None,
    strict_load: bool = False,
    filter_prefix: Prefixes | None = None,
    dec_key: bytes | None = None,
    dec_mode: str = "AES-GCM",
    specify_prefix: Prefixes | None = None,
    choice_func: Choice | None = None,
) -> dict[str, Any]:
    """Every `.ckpt` of a folder, as one dict. A name in several files must have one value."""
    folder, options = locate(ckpt_file_dir), cipher_options(dec_key, dec_mode, verify=True)
    wanted = _filter(filter_prefix, specify_prefix, choice_func)
    found: dict[str, Any] = {}
    with value_errors():
        files = [
            file for file in catalog.checkpoint_files(catalog.probe(folder)) if file.name.endswith(".ckpt")
        ]
    for file in files:
        for name, value in _read(file, options, wanted)[0].items():
            if name in found and _bits(found[name]) != _bits(value):
                raise UsageError(
                    f"{file} has another {name!r} than an earlier file, so these are not segments"
                )
            found[name] = value
    return _deliver(found, folder, net, strict_load, False)


def _bits(value: Any) -> Any:
    if isinstance(value, dict):
        return list(map(_bits, value.values()))
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


def check_checkpoint(ckpt_file_name: PathLike) -> bool:
    """Whether a file can be read to its end, and matches any checksum that it has."""
    try:
        verify(ckpt_file_name)
    except EndosporeError:
        return False
    return True


def ckpt_to_safetensors(
    file_path: PathLike,
    save_path: PathLike | None = None,
    name_map: Mapping[str, str] | None = None,
    file_name_regex: str | None = None,
    processes_num: int = 1,
) -> None:
    """Convert a file, or those in a folder and its rank folders, into `save_path` or beside themselves."""
    _convert("ckpt", "safetensors", file_path, save_path, name_map, file_name_regex, processes_num)


def safetensors_to_ckpt(
    file_path: PathLike,
    save_path: PathLike | None = None,
    name_map: Mapping[str, str] | None = None,
    file_name_regex: str | None = None,
    processes_num: int = 1,
) -> None:
    """The reverse of `ckpt_to_safetensors`."""
    _convert("safetensors", "ckpt", file_path, save_path, name_map, file_name_regex, processes_num)


@value_errors()
def _convert(
    old: str,
    new: str,
    path: PathLike,
    save_path: PathLike | None,
    name_map: Mapping[str, str] | None,
    regex: str | None,
    processes: int,
) -> None:
    source = locate(path)
    look = catalog.probe(source)
    folder = source.parent if look.head else source
    target = folder if save_path is None else locate(save_path)

    def wanted(name: str) -> bool:
        chosen = not look.head or name == source.name
        return chosen and name.endswith(f".{old}") and re.search(regex or "", name) is not None

    pairs = [
        (folder, target),
        *((folder / name, target / name) for name in look.names if is_rank_folder(name)),
    ]
    pairs = [
        pair
        for pair in pairs
        if any(wanted(f.name) for f in catalog.checkpoint_files(catalog.probe(pair[0])))
    ]
    if not pairs:
        raise CheckpointNotFoundError(f"there is no .{old} file here with such a name", path=source)
    for inputs, outputs in pairs:
        rename = renaming(name_map)
        convert(
            inputs, outputs, files=wanted, format=format_named(new), rename=rename, workers=workers(processes)
        )


def renaming(name_map: Mapping[str, str] | None) -> Callable[[str], str] | None:
    """MindSpore's `name_map` as a function. Passed as a mapping, it would rename prefixes too."""
    return (lambda name: name_map.get(name, name)) if name_map else None
