"""Merging and resharding folders of ranks."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from endospore.api import live
from endospore.api.converting import refuse_overwriting, renamed
from endospore.api.loading import open_selected
from endospore.api.saving import write_contents
from endospore.compat.checkpoint_files import renaming
from endospore.compat.conventions import cipher_options, format_named, value_errors, workers
from endospore.compat.networks import load_param_into_net
from endospore.compat.parameters import read_parameters
from endospore.compat.strategies import as_strategy, needed_names
from endospore.errors import CheckpointNotFoundError, CorruptCheckpointError, UsageError
from endospore.formats.flatten import Flat
from endospore.formats.mindspore import sinks, unified
from endospore.formats.mindspore.dialect import DEDUPLICATED
from endospore.formats.mindspore.rank_folders import open_ranks, rank_files
from endospore.formats.mindspore.single_file import open_file
from endospore.formats.mindspore.split import Split
from endospore.formats.mindspore.strategy import Strategy
from endospore.formats.options import Options
from endospore.storage.locate import locate
from endospore.storage.location import Location, PathLike
from endospore.tensors.tensor_source import Contents
from endospore.tensors.threads import cpu_threads
from endospore.tensors.tree import canonical


def _optional(strategy: Any) -> Strategy | None:
    return None if strategy is None else as_strategy(strategy)


def _files(folder: Location, ending: str = "") -> dict[int, Location]:
    if files := rank_files(folder, ending=ending):
        return files
    raise CheckpointNotFoundError("there are no rank_N folders with checkpoints here", path=folder)


def _share(contents: Contents, strategy: Strategy | None, rank: int) -> Contents:
    """A rank's slices of a checkpoint under a strategy, as a flat dict. With no strategy, all of it."""
    flat = Flat(contents, records=True).contents
    return flat if strategy is None else Split(flat, strategy).share(rank)


def _write_set(
    contents: Contents, folder: Location, strategy: Strategy | None, options: Options, suffix: str
) -> None:
    """Write a `rank_<n>` folder for each rank of a strategy. With no strategy, write one with everything."""
    if strategy is not None:
        sinks.write_ranks(contents, folder, options, strategy, f".{suffix}")
        return
    rank = options.rank or 0
    file = folder / f"rank_{rank}" / f"{options.prefix}{rank}.{suffix}"
    write_contents(contents, file, Options(format=options.format))


@value_errors()
def transform_checkpoints(
    src_checkpoints_dir: PathLike,
    dst_checkpoints_dir: PathLike,
    ckpt_prefix: str,
    src_strategy_file: PathLike | None = None,
    dst_strategy_file: PathLike | None = None,
    process_num: int = 1,
    output_format: str = "ckpt",
    *,
    verify: bool = True,
) -> None:
    """Write `rank_<n>/<ckpt_prefix><n>` for every rank of the target strategy. No strategy means unsharded.

    Replicas must agree, except in what is each rank's own, such as batch norm's statistics. Without `verify`
    they are not compared, no CRC is checked, and the lowest rank's is taken.

        transform_checkpoints("tp2", "tp4", "net", "tp2.ckpt", "tp4.ckpt")
    """
    source, target = locate(src_checkpoints_dir), locate(dst_checkpoints_dir)
    options = Options(format=format_named(output_format), prefix=ckpt_prefix, workers=workers(process_num))
    files = _files(source)
    refuse_overwriting(list(files.values()), target)
    trained = _optional(src_strategy_file)
    with open_ranks(files, trained, Options(verify=verify), origin=str(source)) as contents:
        _write_set(contents, target, _optional(dst_strategy_file), options, output_format)


@value_errors()
def transform_checkpoint_by_rank(
    rank_id: int,
    checkpoint_files_map: Mapping[int, PathLike],
    save_checkpoint_file_name: PathLike,
    src_strategy_file: PathLike | None = None,
    dst_strategy_file: PathLike | None = None,
    *,
    verify: bool = True,
) -> None:
    """Write one target rank's file, from those of the source ranks that `rank_list_for_transform` names."""
    files = {rank: locate(path) for rank, path in checkpoint_files_map.items()}
    target, old, new = (
        locate(save_checkpoint_file_name),
        _optional(src_strategy_file),
        _optional(dst_strategy_file),
    )
    refuse_overwriting(list(files.values()), target)
    format = format_named("safetensors" if target.name.endswith(".safetensors") else "ckpt")
    with open_ranks(
        files, old, Options(verify=verify), origin="checkpoint_files_map", partial=True
    ) as contents:
        if old is not None:
            _require_left_out(needed_names(old, new, rank_id) - contents.tree.keys(), old, set(files))
        write_contents(_share(contents, new, rank_id), target, Options(format=format))


def _require_left_out(names: set[str], strategy: Strategy, ranks: set[int]) -> None:
    """Raise if a parameter that none of the files has might be in one that was not given."""
    for name in sorted(names):
        if not any(ranks.issuperset(group) for group in strategy.groups(name)):
            message = f"none of these files has {name!r}. Add those of the ranks {strategy.groups(name)[0]}."
            raise CorruptCheckpointError(message, path="checkpoint_files_map", tensors=[name])


@value_errors()
def unified_safetensors(
    src_dir: PathLike,
    src_strategy_file: PathLike | None,
    dst_dir: PathLike,
    merge_with_redundancy: bool = True,
    file_suffix: str | None = None,
    max_process_num: int = 64,
    choice_func: Callable[[str], bool | str] | None = None,
    split_dst_file: Sequence[int] = (),
    *,
    verify: bool = True,
) -> None:
    """Merge a folder of ranks into whole tensors, in indexed parts.

    `choice_func` says whether to keep a tensor, or gives its new name. `split_dst_file=(i, n)`, with i from
    1 to n, writes one share of the parts; the folder is complete once every share has been written.
    """
    share, shares = split_dst_file or (1, 1)
    if not 1 <= share <= shares:
        raise UsageError(f"split_dst_file must be (i, n) with i from 1 to n, not {split_dst_file!r}")
    source, target, strategy = locate(src_dir), locate(dst_dir), _optional(src_strategy_file)
    files = _files(source, file_suffix or "")
    refuse_overwriting(list(files.values()), target)
    with open_file(next(iter(files.values())), Options())[0] as first:
        if first.metadata.get(DEDUPLICATED) == str(merge_with_redundancy):
            warnings.warn(
                f"the files in {source} contradict merge_with_redundancy, and they count", stacklevel=3
            )
    with open_ranks(files, strategy, Options(verify=verify), origin=str(source)) as contents:
        choices = {name: choice_func(name) if choice_func else True for name in contents.tree}
        if not all(isinstance(choice, bool | str) for choice in choices.values()):
            raise UsageError("choice_func must return a bool or a new name")
        names = {name: name if choice is True else str(choice) for name, choice in choices.items() if choice}
        kept = canonical(replace(contents, tree={name: contents.tree[name] for name in names}))
        flat = Flat(renamed(kept, renaming(names) or {})).complete(unified.FORMAT)
        unsharded = {new for old, new in names.items() if strategy and old not in strategy.names}
        options = Options(workers=_threads(max_process_num))
        unified.write_unified(flat, target, options, apart=unsharded, share=(share - 1, shares))


def _threads(at_most: int) -> int:
    return min(at_most, cpu_threads())


def load_distributed_checkpoint(
    network: Any,
    checkpoint_filenames: Sequence[PathLike] | None = None,
    predict_strategy: Any = None,
    train_strategy_filename: PathLike | None = None,
    strict_load: bool = False,
    dec_key: bytes | None = None,
    dec_mode: str = "AES-GCM",
    format: str = "ckpt",
    unified_safetensors_dir: PathLike | None = None,
    dst_safetensors_dir: PathLike | None = None,
    rank_id: int | None = None,
    output_format: str = "safetensors",
    name_map: Mapping[str, str] | None = None,
    max_process_num: int = 64,
    return_param_dict: bool = False,
    *,
    verify: bool = True,
) -> bool | dict[str, Any]:
    """Load this rank's slices under `predict_strategy`, or whole tensors without one.

    They come from `checkpoint_filenames`, in rank order, or for the safetensors format from a unified folder.
    With no network, they go to `dst_safetensors_dir`: those of `rank_id`, or of every rank.
    """
    format_named(format)
    if (checkpoint_filenames is None, unified_safetensors_dir is None) != (
        format != "ckpt",
        format == "ckpt",
    ):
        raise UsageError(
            "pass checkpoint_filenames for ckpt, or else unified_safetensors_dir for safetensors"
        )
    if (network is None and not return_param_dict) != (dst_safetensors_dir is not None):
        raise UsageError("pass a network to load into, or return_param_dict, or else dst_safetensors_dir")
    options = cipher_options(dec_key, dec_mode, verify=verify)
    with value_errors():
        strategy = _optional(predict_strategy)
        if unified_safetensors_dir is not None:
            inputs = [locate(unified_safetensors_dir)]
            opened = open_selected(inputs[0], replace(options, strategy=train_strategy_filename))
        else:
            inputs = list(map(locate, checkpoint_filenames or ()))
            trained = _optional(train_strategy_filename)
            opened = open_ranks(dict(enumerate(inputs)), trained, options, origin="checkpoint_filenames")
        with opened:
            contents = renamed(opened, renaming(name_map) or {})
            if dst_safetensors_dir is not None:
                refuse_overwriting(inputs, target := locate(dst_safetensors_dir))
                options = Options(format=format_named(output_format), prefix="net", rank=rank_id)
                options = replace(options, workers=_threads(max_process_num))
                _write_set(contents, target, strategy, options, output_format)
                return True
            rank = live.current_save_group().rank if rank_id is None else rank_id
            parameters = read_parameters(_share(contents, strategy, rank))
    if network is not None:
        load_param_into_net(network, parameters, strict_load)
    return parameters if return_param_dict else True
