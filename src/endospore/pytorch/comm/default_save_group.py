"""The default process group's ranks as a `SaveGroup`. Only its store is used, never its collectives."""

from __future__ import annotations

import os
import weakref

import torch.distributed as dist

from endospore.checkpoint.save_group import SaveGroup

_save_groups: weakref.WeakKeyDictionary[object, SaveGroup] = weakref.WeakKeyDictionary()


def default_save_group() -> SaveGroup:
    if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
        return SaveGroup.alone()
    group = dist.group.WORLD
    if group not in _save_groups:
        # torchrun keeps one store over restarts, with whatever a killed attempt has left in it.
        prefix = f"endospore/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        store = dist.distributed_c10d._get_default_store()
        _save_groups[group] = SaveGroup(store, dist.get_rank(), range(dist.get_world_size()), prefix=prefix)
    return _save_groups[group]


def _leave() -> None:
    """A forked child sees its parent's process group, but is not one of its ranks."""
    if dist.is_available() and dist.is_initialized():
        _save_groups[dist.group.WORLD] = SaveGroup.alone()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave)
