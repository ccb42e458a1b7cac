"""Rank-local state: the small parts of modules and optimizers, and putting small state back in place."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Mapping, MutableMapping, MutableSequence
from typing import Any

import msgspec
import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from endospore.checkpoint.stateful import accessors
from endospore.errors import UnsupportedValueError
from endospore.pytorch.state import training
from endospore.pytorch.state.aliases import ALIASES
from endospore.pytorch.state.dtensor import is_dtensor
from endospore.pytorch.state.readback import Readback
from endospore.pytorch.state.serialization import Packer, TooLargeError, unpack
from endospore.recovery.state.records import Entries
from endospore.variables.lists import ListPacker
from endospore.variables.values import SCALARS

STATE = "state."
SMALL_OBJECT_BYTES = 1 << 20
_LONG = 64  # A list or a dict with more items is a history.
_SMALL_BUFFER_BYTES = 64 << 10


class Slot:
    """Where one piece of rank-local state lives, as `home[key]`, and how to record and restore it."""

    def __init__(self, name: str, home: Any, key: Any, *, may_grow: bool = True) -> None:
        self.name, self._home, self._key = name, home, key
        self._packer, self._most_bytes = Packer(name), SMALL_OBJECT_BYTES if may_grow else None
        self._histories: dict[str, ListPacker] = {}

    @property
    def value(self) -> Any:
        return self._home[self._key]

    def as_bulk(self) -> Any:
        """Return the object for a load to fill. For a dict or list that is this slot, as keys may change."""
        return self if type(self.value) in (dict, list) else self.value

    def state_dict(self) -> Any:
        return self.value

    def load_state_dict(self, state: Any) -> None:
        put_in_place(self.value, state)

    def entries(self, *, thorough: bool, readback: Readback | None = None) -> Entries:
        """Return the state's entries, or raise `TooLargeError` if it has grown into bulk state.

        Only with `thorough` is the old part of a long list read again.
        """
        value, entries = self.value, Entries()
        if type(value) in (dict, list):
            value = self._without_histories(value, (), entries, thorough, readback)
        entries[STATE + self.name] = self._packer.pack(value, self._most_bytes, readback)
        return entries

    def apply(self, entries: Mapping[str, bytes]) -> None:
        if (data := entries.get(STATE + self.name)) is None:
            return
        self._histories = {}
        if type(self.value) in (dict, list) and any(key.startswith(self._prefix) for key in entries):
            put_in_place(self.value, self._with_histories(unpack(data), (), entries))
        else:
            put_back(self._home, self._key, data)

    @property
    def _prefix(self) -> str:
        return f"history.{self.name}("

    def _history_key(self, path: tuple[Any, ...], part: str) -> str:
        return f"{self._prefix}{path!r}.{part}"

    def _without_histories(
        self, value: Any, path: tuple[Any, ...], entries: Entries, thorough: bool, readback: Readback | None
    ) -> Any:
        """Move each history into `entries`, and leave an empty container in its place."""
        if type(value) not in (dict, list) or len(path) > 3:
            return value
        if len(value) <= _LONG:
            if type(value) is list:
                return value
            return {
                k: self._without_histories(v, (*path, k), entries, thorough, readback)
                for k, v in value.items()
            }
        lists = {"items": value} if type(value) is list else {"keys": [*value], "items": [*value.values()]}
        if not all(_is_plain(items[0]) and _is_plain(items[-1]) for items in lists.values()):
            return value
        found = Entries()
        try:
            for part, items in lists.items():
                key = self._history_key(path, part)
                packer = self._histories.get(key) or self._histories.setdefault(key, ListPacker())
                packer.encoder.readback, packer.encoder.thorough = readback, thorough
                found |= packer.pack(key, items, thorough=thorough)
        except (TooLargeError, UnsupportedValueError):
            return value
        entries |= found
        return type(value)()

    def _with_histories(self, value: Any, path: tuple[Any, ...], entries: Mapping[str, bytes]) -> Any:
        if (key := self._history_key(path, "items")) in entries:
            items = ListPacker.unpack(key, entries)
            if type(value) is list:
                return items
            return dict(zip(ListPacker.unpack(self._history_key(path, "keys"), entries), items, strict=True))
        if type(value) is dict:
            return {k: self._with_histories(v, (*path, k), entries) for k, v in value.items()}
        return value


def _is_plain(item: Any) -> bool:
    """Whether it is what a history holds: numbers and text, alone or in plain containers."""
    if type(item) in (dict, list, tuple):
        return len(item) <= _LONG and all(map(_is_plain, item.values() if type(item) is dict else item))
    return (
        type(item) in SCALARS or isinstance(item, np.number) or (type(item) is torch.Tensor and not item.ndim)
    )


class ModuleState:
    """The small part of a module: its small buffers and its extra state."""

    def __init__(self, module: nn.Module) -> None:
        self._places = list(training.buffer_places(module))
        plain = nn.Module.get_extra_state
        self._extra = [child for child in module.modules() if type(child).get_extra_state is not plain]
        for value in (value for child in module.modules() for value in vars(child).values()):
            if type(value) in (torch.Tensor, np.ndarray):  # It may be an alias from before the job.
                ALIASES.note(value)

    def large_buffers(self) -> list[torch.Tensor]:
        return [buffer for home, key in self._places if not _is_small_buffer(buffer := home[key])]

    def state_dict(self) -> list[Any]:
        """A large buffer is bulk state, and only its shape is here."""
        if not (self._places or self._extra):
            return []
        buffers = [home[key] for home, key in self._places]
        layout, joined = training.concatenate([b if _is_small_buffer(b) else None for b in buffers])
        shapes = {index: list(b.shape) for index, b in enumerate(buffers) if not _is_small_buffer(b)}
        return [layout, joined, [module.get_extra_state() for module in self._extra], shapes]

    def load_state_dict(self, state: list[Any]) -> None:
        if not state:
            return
        layout, joined, extras, *rest = state
        buffers, shapes = training.split(layout, joined), rest[0] if rest else {}
        # Version 1 has no shapes, and counts only the small buffers.
        places = self._places if rest else [(h, k) for h, k in self._places if _is_small_buffer(h[k])]
        for index, (home, key) in enumerate(places):
            if index not in shapes:
                home[key] = put_in_place(home[key], buffers.get(index))
            elif home[key] is not None and list(home[key].shape) != shapes[index]:
                home[key] = home[key].new_empty(shapes[index])
        for module, extra in zip(self._extra, extras, strict=True):
            module.set_extra_state(extra)


class ModuleFlags:
    """Each submodule's `training`, and each `requires_grad` that has changed since this was made."""

    def __init__(self, module: nn.Module) -> None:
        self.modules, self.parameters = list(module.modules()), list(module.parameters())
        self._at_first = self._requires_grad()

    def pack(self) -> bytes:
        now = self._requires_grad()
        pairs = () if now == self._at_first else enumerate(zip(now, self._at_first, strict=True))
        changed = [(index, bool(flag)) for index, (flag, first) in pairs if flag != first]
        return msgspec.msgpack.encode([bytes([module.training for module in self.modules]), changed])

    def apply(self, data: bytes) -> None:
        modes, changed = msgspec.msgpack.decode(data)
        for module, mode in zip(self.modules, modes, strict=False):
            module.training = bool(mode)
        flags = dict(enumerate(map(bool, self._at_first))) | dict(changed)
        for index, parameter in enumerate(self.parameters):
            if parameter.requires_grad != flags[index]:
                parameter.requires_grad_(flags[index])

    def _requires_grad(self) -> bytes:
        return bytes([parameter.requires_grad for parameter in self.parameters])


class OptimizerSettings:
    """The small part of an optimizer: the settings that schedulers change."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> list[dict[str, Any]]:
        groups = self._optimizer.param_groups
        return [{k: v for k, v in group.items() if k not in ("params", "param_names")} for group in groups]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for group, saved in zip(self._optimizer.param_groups, state, strict=False):
            for key in group.keys() - saved.keys() - {"params", "param_names", *self._optimizer.defaults}:
                del group[key]
            group.update({key: put_in_place(group.get(key), value) for key, value in saved.items()})


def is_small(tensor: torch.Tensor, limit_bytes: int) -> bool:
    return not is_dtensor(tensor) and tensor.layout is torch.strided and tensor.nbytes <= limit_bytes


def _is_small_buffer(buffer: torch.Tensor | None) -> bool:
    return buffer is None or is_small(buffer, _SMALL_BUFFER_BYTES)


def put_back(parent: Any, key: Any, data: bytes) -> None:
    """Restore `parent[key]` from its packed state."""
    live = parent[key]
    value = unpack(data, live) if accessors(live) else put_in_place(live, unpack(data))
    if value is not live and isinstance(parent, MutableMapping | MutableSequence):
        parent[key] = value


def put_in_place(live: Any, saved: Any) -> Any:
    """Copy `saved` into `live` and return that, or return `saved` if `live` cannot be changed.

    The script may hold any part of `live`, so all that can be is filled in place.
    """
    if access := accessors(live):
        assert access.set is not None
        access.set(saved)
    elif isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
        if (live.shape, live.dtype) != (saved.shape, saved.dtype):
            return saved.to(live.device)
        with torch.inference_mode(live.is_inference()):
            live.detach().copy_(saved)
    elif isinstance(live, np.ndarray) and (live.shape, live.dtype) == (
        np.shape(saved),
        getattr(saved, "dtype", None),
    ):
        live[...] = saved
    elif isinstance(live, MutableMapping) and isinstance(saved, Mapping):
        items = [(key, put_in_place(live.get(key), value)) for key, value in saved.items()]
        live.clear()
        for key, value in items:
            live[key] = value
    elif isinstance(live, list | deque | tuple) and isinstance(saved, list | deque | tuple):
        olds = itertools.chain(live, itertools.repeat(None))
        values = [put_in_place(old, value) for value, old in zip(saved, olds, strict=False)]
        if isinstance(live, tuple):
            return getattr(live, "_make", tuple)(values)
        live.clear()
        live.extend(values)
    elif isinstance(live, set) and isinstance(saved, set):
        live.clear()
        live.update(saved)
    else:
        return saved
    return live
