"""`load_param_into_net`."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from endospore.api import live
from endospore.checkpoint.load_report import mismatch_error
from endospore.checkpoint.selection import Selection
from endospore.compat.conventions import also_raised_as
from endospore.compat.parameters import is_module, module_tensors
from endospore.errors import UnsupportedValueError, UsageError
from endospore.formats.flatten import as_scalar
from endospore.formats.mindspore.rank_folders import ACCUMULATORS
from endospore.tensors import tree
from endospore.tensors.tensor_source import TensorInfo


def load_param_into_net(
    net: Any, parameter_dict: Mapping[str, Any], strict_load: bool = False, remove_redundancy: bool = False
) -> tuple[list[str], list[str]]:
    """Fill a torch module, or a dict of arrays, in place. Returns the names left over on each side.

    Unless `strict_load` is set, floats are cast to floats and integers to integers, and names are also
    tried under a prefix. Any other difference raises before anything has changed.

    With `remove_redundancy`, every rank must call this, and gets from the others what only they loaded.

        missing, unused = load_param_into_net(model, load_checkpoint("net.ckpt"))
    """
    if not (is_module(net) or isinstance(net, Mapping)) or not isinstance(parameter_dict, Mapping):
        raise UnsupportedValueError("expected a torch module or a dict of arrays, and a dict of parameters")
    if remove_redundancy and live.current_save_group().size == 1:
        raise also_raised_as(
            UsageError("a deduplicated file needs the other ranks. Or merge their folder."), TypeError
        )
    state = live.capture(net)
    places = tree.tensor_refs(state.tree)
    offered = {name: array for name, value in parameter_dict.items() if (array := _array(value)) is not None}
    keys = {name: name for name in places if name in offered}
    if not strict_load:
        keys |= _under_prefix([n for n in places if n not in keys], [k for k in offered if k not in keys])
    wanted = {name: state.source.tensors[places[name].name] for name in keys}
    given = live.capture({name: _without_trailing_ones(offered[keys[name]], wanted[name]) for name in keys})
    problems = {
        name: problem
        for name, ref in given.tree.items()
        if (problem := _problem(given.source.tensors[ref.name], wanted[name], strict_load))
    }
    if problems:
        raise also_raised_as(mismatch_error([], [], problems, None, path=None), RuntimeError)
    live.restorer(given, Selection(), strict=False).run(net)
    loaded = set(keys)
    if remove_redundancy:
        loaded = _share_with_replicas(module_tensors(net) if is_module(net) else net, loaded)
    filled = {places[name].name for name in loaded}  # which includes whatever is tied to them
    missing = [
        name for name, ref in places.items() if ref.name not in filled and not name.startswith(ACCUMULATORS)
    ]
    if missing:
        warnings.warn(f"{len(missing)} parameters were not loaded: {missing!r:.500}", stacklevel=2)
    used = set(keys.values())
    return missing, [name for name in parameter_dict if name not in used]


def _array(value: Any) -> Any:
    return value if hasattr(value, "shape") and not isinstance(value, np.generic) else as_scalar(value)


def _under_prefix(missing: Sequence[str], spare: Sequence[str]) -> dict[str, str]:
    """Map missing names to spare ones that are the same with a prefix.

    The prefix is the one that matches most names. If two tie, nothing is mapped.
    """
    names = set(missing)
    splits = (
        (key[: at + 1], key[at + 1 :]) for key in spare for at, letter in enumerate(key) if letter == "."
    )
    votes = Counter(prefix for prefix, rest in splits if rest in names).most_common(2)
    if not votes or (len(votes) == 2 and votes[0][1] == votes[1][1]):
        return {}
    keys = set(spare)
    return {name: votes[0][0] + name for name in missing if votes[0][0] + name in keys}


def _without_trailing_ones(array: Any, wanted: TensorInfo) -> Any:
    shape, ndim = tuple(array.shape), len(wanted.shape)
    return array.reshape(wanted.shape) if shape[:ndim] == wanted.shape and set(shape[ndim:]) == {1} else array


def _problem(given: TensorInfo, wanted: TensorInfo, strict: bool) -> str | None:
    if given.shape != wanted.shape:
        return f"shape {given.shape} in the checkpoint, {wanted.shape} here"
    if given.dtype is not wanted.dtype and (strict or given.dtype.kind != wanted.dtype.kind):
        return f"{given.dtype} in the checkpoint, {wanted.dtype} here"
    return None


def _share_with_replicas(tensors: Mapping[str, Any], loaded: set[str]) -> set[str]:
    """Have the one rank that loaded a tensor send it to all. Returns the names that this rank now has."""

    import torch
    import torch.distributed as dist

    group = live.current_save_group()
    reply = group.new_exchange("deduplicated load").round(
        lambda: msgspec.json.encode(sorted(loaded)), lambda reports: b"[%b]" % b",".join(reports)
    )
    holders: dict[str, list[int]] = {}
    for rank, names in zip(group.ranks, msgspec.json.decode(reply), strict=True):
        for name in names:
            holders.setdefault(name, []).append(rank)
    partial = {name: ranks for name, ranks in sorted(holders.items()) if len(ranks) < group.size}
    for name, ranks in partial.items():
        if len(ranks) > 1 or name not in tensors:
            raise UsageError(
                f"ranks {ranks} loaded {name!r}, so the ranks are not plain replicas. "
                "Use `load_distributed_checkpoint`, which reads each rank's slices from all the files."
            )
    for name, (holder,) in partial.items():
        with torch.no_grad():
            target = torch.as_tensor(tensors[name])
            packed = target.detach().contiguous()
            dist.broadcast(packed.reshape(-1).view(torch.uint8), holder)
            target.copy_(packed)
    return set(holders)
