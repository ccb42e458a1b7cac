"""The writers that `catalog` calls for MindSpore's formats. Each flattens a state tree and writes it."""

from __future__ import annotations

from endospore.errors import UsageError
from endospore.formats.flatten import Flat
from endospore.formats.mindspore import ckpt_writer, dialect, rank_folders, unified
from endospore.formats.mindspore.split import Split, write_set
from endospore.formats.mindspore.strategy import Strategy, read_strategy
from endospore.formats.native.codec import encode_tree
from endospore.formats.options import Options
from endospore.storage.location import Location
from endospore.tensors.tensor_source import Contents


def write_ckpt(contents: Contents, location: Location, options: Options) -> None:
    if options.strategy is not None:
        write_ranks(contents, location, options, read_strategy(options.strategy), ".ckpt")
        return
    flat = Flat(contents, records=True)
    entries = flat.contents.tree
    implied = type(flat.tree) is dict and flat.tree == entries and str not in map(type, entries.values())
    ckpt_writer.write_ckpt(flat.contents, location, options, tree=b"" if implied else encode_tree(flat.tree))


def write_dialect(contents: Contents, location: Location, options: Options) -> None:
    if options.strategy is not None:
        write_ranks(contents, location, options, read_strategy(options.strategy), ".safetensors")
    else:
        dialect.write_dialect(Flat(contents).complete(dialect.FORMAT), location, options)


def write_ranks(
    contents: Contents, location: Location, options: Options, strategy: Strategy, suffix: str
) -> None:
    """Write a `rank_<n>` folder for each rank, or just `options.rank` if `location` names a file."""
    flat = Flat(contents, records=suffix == ".ckpt").complete(rank_folders.FORMAT)
    split = Split(flat, strategy, deduplicate=options.deduplicate)
    write = ckpt_writer.write_ckpt if suffix == ".ckpt" else dialect.write_dialect
    if not location.name.endswith(rank_folders.SUFFIXES):
        write_set(split, location, options, write, suffix)
    elif options.rank is None or options.prefix is not None:
        raise UsageError(
            f"{location} names one file, which takes a rank and no prefix. For a set, name a folder."
        )
    else:
        write(split.share(options.rank), location, options)


def write_unified(contents: Contents, location: Location, options: Options) -> None:
    unified.write_unified(Flat(contents).complete(unified.FORMAT), location, options)
