"""MindSpore's unified folders: whole tensors in several files, with an index."""

from __future__ import annotations

import re
from collections.abc import Set
from dataclasses import replace

from endospore.errors import UsageError
from endospore.formats.indexed import cut_parts, index_of, open_parts, read_index
from endospore.formats.mindspore.detect import UNIFIED_INDEX
from endospore.formats.mindspore.dialect import DEDUPLICATED, read_dialect, write_dialect
from endospore.formats.mindspore.rank_folders import ACCUMULATORS
from endospore.formats.options import Options
from endospore.formats.readers import closing_on_error, head_of
from endospore.formats.safetensors import is_safetensors
from endospore.formats.untrusted import unknown_file
from endospore.storage.location import Location
from endospore.storage.staging import staged
from endospore.tensors.assembly import renamed
from endospore.tensors.tensor_source import Contents
from endospore.tensors.threads import for_each

FORMAT = "mindspore-unified"
SHARD_BYTES = 3 << 30
_EXTRAS = "hyper_param.safetensors"


def own_files(folder: Location) -> set[str]:
    return {UNIFIED_INDEX, _EXTRAS, *read_index(folder / UNIFIED_INDEX)[0].values()}


def open_unified(folder: Location, options: Options) -> Contents:
    weight_map, ours = read_index(folder / UNIFIED_INDEX)

    def open_file(location: Location) -> Contents:
        with closing_on_error() as opened:
            reader = opened.enter_context(location.open())
            if not is_safetensors(head := head_of(reader)):
                raise unknown_file(head, location)
            # MindSpore copies some shard's checksum into the parts, where it means nothing.
            return read_dialect(reader, verify=options.verify, trust_crc=ours)

    extras = [_EXTRAS] if (folder / _EXTRAS).kind() == "file" else []
    return open_parts(folder, weight_map, UNIFIED_INDEX, open_file, FORMAT, extras)


def write_unified(
    contents: Contents,
    folder: Location,
    options: Options,
    *,
    apart: Set[str] = frozenset(),
    share: tuple[int, int] = (0, 1),
) -> None:
    """Write as `unified_safetensors` would, with scalars and the tensors named `apart` outside the index.

    `share=(i, n)` writes only every n-th file, from the i-th.
    """
    names = contents.source.tensors
    extra = {n: n for n, info in names.items() if not info.shape or n in apart or n.startswith(ACCUMULATORS)}
    if len(extra) == len(names):  # an index cannot be empty
        extra = {}
    if not names:
        raise UsageError("there are no tensors to write")
    weights = Contents.flat(renamed(contents.source, {name: name for name in names if name not in extra}))
    cut = cut_parts(weights, options.shard_bytes or SHARD_BYTES)
    parts = {f"part{n}.safetensors": replace(p, metadata={DEDUPLICATED: "False"}) for n, p in enumerate(cut)}
    files = parts | {_EXTRAS: Contents.flat(renamed(contents.source, extra))}
    mine = list(files)[share[0] :: share[1]]

    def stale(name: str) -> bool:
        return name not in files and re.fullmatch(r"part[0-9]+\.safetensors", name) is not None

    with staged(folder, last=UNIFIED_INDEX, stale=stale) as stage:
        for_each(
            lambda name: write_dialect(files[name], stage / name, options), mine, threads=options.workers
        )
        (stage / UNIFIED_INDEX).write_bytes(index_of(parts, writer="endospore"))
