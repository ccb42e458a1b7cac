"""Noticing which of a script's variables change, recording those, and putting them back."""

from __future__ import annotations

import contextlib
import functools
import operator
import time
from collections.abc import Callable, Iterator, Mapping
from types import GeneratorType
from typing import Any

import numpy as np
import torch

from endospore.pytorch.state.serialization import TooLargeError
from endospore.variables import encoding, hidden
from endospore.variables.encoding import Decoder, Encoder, dumps, loads
from endospore.variables.frames import UNBOUND
from endospore.variables.lists import ListPacker, read_tree
from endospore.variables.values import (
    DEPTH,
    WIDTH,
    Kind,
    has_parts,
    hides_state,
    is_environment,
    is_generator,
    is_native_state,
    is_opaque,
    is_step,
    kind_of,
    parts,
    set_part,
)

_KEYS, _REBOUND = "#keys", "#rebound"

_BASELINE_BYTES = 1 << 20
_NOTHING: Any = object()
_DROPPED: Any = object()
_LIVE = dumps(["live"])
_MUTABLE = Kind.ARRAY, Kind.CONTAINER, Kind.RECORD, Kind.FUNCTION
Setter = Callable[[Any], None]


class Context:
    """What all watches share.

    Attributes:
        skip: The objects that others restore, by id.
        always: The paths whose first value another process would not have.
        place: Tells the present loop from the script's others.
        careful: Whether to read large values that show no sign of a change.
        since: The steady clock at the previous pass.
        owners: In this pass, the watch that records each mutable object, by id.
        later: What must wait until every object has its owner.
    """

    def __init__(self) -> None:
        self.ignored: set[str] = set()
        self.always: set[str] = set()
        self.lost: dict[str, str] = {}
        self.skip: dict[int, Any] = {}
        self.encoder, self.decoder = Encoder(self.skip), Decoder()
        self.place: object = None
        self.thorough = self.careful = False
        self.since = time.perf_counter()
        self.entries: dict[str, bytes] = {}
        self.owners: dict[int, str] = {}
        self.later: list[Callable[[], None]] = []
        self.restored: dict[str, Any] = {}

    def kind_of(self, value: Any) -> Kind:
        """A random generator that no one else restores is recorded whole, as an array is."""
        if id(value) in self.skip:
            return Kind.HANDLE
        kind = kind_of(type(value))
        return Kind.ARRAY if kind is Kind.STATEFUL and is_generator(value) else kind

    def is_native(self, value: Any) -> bool:
        return is_native_state(type(value)) and id(value) not in self.skip

    def finish_pass(self) -> None:
        for action in self.later:
            action()
        self.later, self.owners, self.restored = [], {}, {}


class Watch:
    """One variable, or one path under it.

    A record or a small container that stays the same object is followed part by part, so that only the
    parts that change are recorded. Any other value is recorded whole once it differs from its baseline.

    Attributes:
        settled: The value, while it is unchanged and can only change by being replaced.
    """

    def __init__(self, context: Context, key: str, path: str, depth: int = 0) -> None:
        self.key, self.path, self.settled = key, path, _NOTHING
        self._context, self._depth = context, depth
        self._environment: str | None = None  # The path of the outermost environment that this is part of.
        self._origin = _NOTHING  # The object that the script's own set-up put here.
        self._is_rebound = self._is_changed = False
        self._children: dict[Any, Watch] | None = None
        self._keys: list[Any] = []
        self._keys_changed = self._is_whole = False
        self._baseline: object = None  # A fingerprint.
        self._initial: Callable[[Any], Any] | None = None  # Fills an object with the baseline.
        self._is_data = False  # Its first value was too large or odd for more than an outline.
        self._is_opaque = False
        self._native: int | None = None  # The first value's checksum, if that has state in native code.
        self._outline: object = None  # If a fingerprint is costly, a cheap sign of change.
        self._fingerprint: object = None
        self._entry = b""
        self._list: ListPacker | None = None
        self._clock: tuple[float, str | None] | None = None
        self._number: type[Any] | None = None  # The type, while it is a changed number and no clock reading.
        self._flat: list[Any] | None = None  # A copy of the baseline, if that is a short list of scalars.
        self._stateful: dict[object, int] = {}

    def release(self, *, forget: bool) -> None:
        """Prepare for another loop. With `forget`, the script makes the value anew before it is used."""
        self.settled, self._number = _NOTHING, None
        if forget:
            self._origin, self._is_rebound, self._stateful, self._list = _NOTHING, False, {}, None
        for child in (self._children or {}).values():
            child.release(forget=forget)

    def begin_unbound(self) -> None:
        """Take it that the set-up put nothing here, unless this has been looked at before."""
        if self._baseline is None:
            self._adopt(UNBOUND, Kind.HANDLE, False)

    def origins(self) -> Iterator[Any]:
        """The objects that the script first had here."""
        yield self._origin
        for child in (self._children or {}).values():
            yield from child.origins()

    def look(self, value: Any) -> None:
        """Add this path's entries, if it has any, to the context."""
        context = self._context
        if type(value) is self._number and abs(value) < 1e9:
            self._emit(self.key, dumps(value))
            return
        self._number = None
        if self._is_opaque or self.path in context.ignored:
            self.settled = value
            return
        try:
            kind = context.kind_of(value)
            if kind in (Kind.RECORD, Kind.HANDLE) and value is not self._origin:
                self._check_environment(value)
            is_owned = kind in _MUTABLE and id(value) in context.owners
            if self._origin is _NOTHING:
                if kind is Kind.RECORD and is_opaque(value):
                    self._is_opaque = True
                    return
                self._adopt(value, kind, is_owned)
                if self.path in context.always:
                    self._is_changed = self._is_whole = True
                self._keys_changed |= any(c.path in context.always for c in (self._children or {}).values())
            elif self._is_data and value is not self._origin:
                self._origin = _DROPPED
            self._check_stateful(value)
            if kind not in _MUTABLE:
                self._look_at_whole(value, kind)
            elif value is not self._origin or is_owned:
                self._is_rebound |= value is not self._origin
                context.later.append(functools.partial(self._look_later, value, kind))
            else:
                context.owners[id(value)] = self.key
                if self._children is None or self._is_whole or not self._look_at_parts(value):
                    self._look_at_whole(value, kind)
        except Exception as error:
            self._lose(error)

    def restore(self, value: Any, entries: Mapping[str, bytes], assign: Setter) -> None:
        """Make the path, which holds `value` now, as `entries` have it."""
        context, self.settled, self._number = self._context, _NOTHING, None
        if self._is_opaque or self.path in context.ignored:
            return
        try:
            if self.key in entries:
                tree, self._is_changed, self._list = read_tree(self.key, entries), True, None
                self._is_whole, self._is_rebound = True, self.key + _REBOUND in entries
                if (tag := tree[0] if type(tree) is list else None) == "alias":
                    context.later.append(functools.partial(self._restore_alias, tree[1], assign))
                    return
                in_place = tag in encoding.FILLABLE and not self._is_rebound and self._may_fill(self._origin)
                new = context.decoder.decode(tree, self._origin if in_place else value, in_place=in_place)
                self._clock = (new, tree[1] if tag == "clock" else None) if type(new) is float else None
                self._origin = new if in_place else self._origin
                while context.decoder.unmatched:
                    context.lost[f"{self.path}.{context.decoder.unmatched.pop()}"] = "it cannot be put back"
            elif self._is_changed or self._is_rebound:
                new = self._origin if self._children is not None else self._reverted()
                self._is_changed = self._is_rebound = self._is_whole = False
                self._list = None
                if self._baseline_alias:
                    context.later.append(functools.partial(self._restore_alias, self._baseline_alias, assign))
            else:
                new = value
            if new is not value:
                assign(new)
            context.restored[self.key] = new
            if context.owners.setdefault(id(new), self.key) == self.key and not self._is_changed:
                self._restore_parts(new, entries)
        except Exception as error:
            self._lose(error)

    def _adopt(self, value: Any, kind: Kind, is_owned: bool) -> None:
        context, self._origin = self._context, value
        self._native = hidden.checksum(value) if context.is_native(value) else None
        if not self._is_changed and (self._is_data or kind is Kind.ITERATOR):
            self._baseline, self._is_data = None, False  # It only stood for an object that is gone.
        if self._baseline is not None:
            if getattr(self._baseline, "__qualname__", None) == type(value).__qualname__:
                self._baseline = type(value)  # A function that is called again defines its classes anew.
            elif self._children is not None:
                self._is_whole = True
        elif is_owned:
            self._baseline = dumps(["alias", context.owners[id(value)]])
        elif kind in _MUTABLE and self._depth < DEPTH and has_parts(value):
            self._baseline, self._keys = type(value), list(parts(value))
            self._children = {key: self._child(key) for key in self._keys}
        else:
            self._take_baseline(value, kind)

    def _take_baseline(self, value: Any, kind: Kind) -> None:
        context, encoder = self._context, self._context.encoder
        if kind not in (Kind.ARRAY, Kind.CONTAINER, Kind.RECORD):
            self._baseline = self._plain_fingerprint(value, kind)
            self._initial = (lambda _: value) if kind is Kind.CONSTANT or value is UNBOUND else None
            return
        try:
            self._baseline = data = encoder.encode(value, brief=True, lasting=True, most_visits=20_000)
            if kind is Kind.CONTAINER and (encoder.visits > WIDTH or len(data) > 16 << 10):
                self._outline = _outline(value)
            elif type(value) is list and encoder.visits == 1:
                self._flat = list(value)
            data = (
                data if encoder.is_whole else encoder.encode(value, lasting=True, most_bytes=_BASELINE_BYTES)
            )
            self._initial = lambda live: context.decoder.decode(loads(data), live, in_place=True)
        except Exception:
            if self._baseline is None:
                self._is_data, self._baseline = True, _outline(value)

    @property
    def _baseline_alias(self) -> str | None:
        tree = loads(self._baseline) if type(self._baseline) is bytes else None
        return tree[1] if type(tree) is list and tree[0] == "alias" else None

    def _reverted(self) -> Any:
        if self._origin is _DROPPED:
            raise ValueError("it was replaced, and was too large to keep")
        if self._initial:
            return self._initial(self._origin)
        if not self._baseline_alias and kind_of(type(self._origin)) in _MUTABLE:
            now = (
                _outline(self._origin)
                if self._is_data
                else self._context.encoder.encode(self._origin, brief=True)
            )
            if now != self._baseline and id(self._origin) not in self._context.skip:
                raise ValueError("it was changed in place, and was too large to keep a copy of")
        return self._origin

    def _child(self, key: Any) -> Watch:
        suffix = f".{key}" if type(key) is str and key.isidentifier() else f"[{key!r}]"
        child = Watch(self._context, self.key + suffix, f"{self.path}.{key}", self._depth + 1)
        child._environment = self._environment
        return child

    def _add_child(self, key: Any) -> None:
        assert self._children is not None
        child = self._children[key] = self._child(key)
        child.begin_unbound()

    def _look_at_parts(self, value: Any) -> bool:
        """Returns False if the value has outgrown that."""
        assert self._children is not None
        found = parts(value)
        if self._keys_changed or list(found) != self._keys:
            new = [key for key in found if key not in self._children]
            is_long = len(self._children) + len(new) > len(self._keys) + WIDTH
            if is_long or isinstance(value, list | tuple) or not {str, int}.issuperset(map(type, new)):
                self._is_whole = True
                return False
            for key in new:
                self._add_child(key)
            self._keys_changed = True
            self._emit(self.key + _KEYS, dumps(list(found)))
        get = found.get
        for key, child in self._children.items():
            if (part := get(key, UNBOUND)) is not child.settled:
                child.look(part)
        return True

    def _restore_parts(self, value: Any, entries: Mapping[str, bytes]) -> None:
        if self._children is None or type(value) is not self._baseline:
            return
        is_recorded = self.key + _KEYS in entries
        order = loads(entries[self.key + _KEYS]) if is_recorded else self._keys
        if isinstance(value, list):
            value[:] = [*value, *[None] * len(order)][: len(order)]
        elif isinstance(value, dict):
            for key in value.keys() - self._children.keys():
                del value[key]
        self._keys_changed = is_recorded
        for key in order:
            if key not in self._children:
                self._add_child(key)
        found = dict(parts(value))
        for key, child in self._children.items():
            part = found.get(key, UNBOUND)
            if child._origin is _NOTHING:  # Only the whole has ever been looked at.
                child._adopt(part, self._context.kind_of(part), False)
            child._is_changed |= part is not child._origin  # It changed while the whole was recorded.
            child.restore(part, entries, functools.partial(set_part, value, key))
        if isinstance(value, dict) and list(value) != order:
            for key in filter(value.__contains__, order):
                value[key] = value.pop(key)

    def _look_later(self, value: Any, kind: Kind) -> None:
        try:
            if (owner := self._context.owners.setdefault(id(value), self.key)) == self.key:
                self._look_at_whole(value, kind)
            elif (alias := dumps(["alias", owner])) != self._baseline or self._is_changed:
                self._is_changed = True
                self._emit(self.key, alias)
        except Exception as error:
            self._lose(error)

    def _restore_alias(self, owner: str, assign: Setter) -> None:
        with contextlib.suppress(Exception):
            assign(self._context.restored[owner])

    def _look_at_whole(self, value: Any, kind: Kind) -> None:
        context, encoder = self._context, self._context.encoder
        if kind not in (Kind.ARRAY, Kind.CONTAINER, Kind.RECORD):
            return self._look_at_plain(value, kind)
        if not self._is_changed:
            if self._flat is not None and type(value) is list and _are_same(value, self._flat):
                return None
            if self._is_data:
                if _outline(value) == self._baseline:
                    return None
            elif (
                self._outline and not context.careful and _outline(value) == self._outline
            ) or encoder.encode(value, brief=True) == self._baseline:
                return None
        self._is_changed, self.settled = True, _NOTHING
        if context.lost.get(self.path) == str(TooLargeError(encoding.MOST_BYTES)) and not context.thorough:
            return None
        if type(value) is list and len(value) > 16:
            self._list = self._list or ListPacker(encoder)
            context.entries |= self._list.pack(self.key, value, thorough=context.thorough)
        else:
            fingerprint = encoder.encode(value, brief=True)
            if fingerprint != self._fingerprint:
                self._entry = fingerprint if encoder.is_whole else encoder.encode(value)
            self._fingerprint = fingerprint if encoder.is_complete else None
            context.entries[self.key] = self._entry
        if self._is_rebound:
            context.entries[self.key + _REBOUND] = b"\x01"
        context.lost.pop(self.path, None)
        return None

    def _look_at_plain(self, value: Any, kind: Kind) -> None:
        fingerprint = self._plain_fingerprint(value, kind)
        self._is_rebound |= self._children is not None
        if kind is Kind.ITERATOR:
            is_the_loop = isinstance(value, GeneratorType) and value.gi_running
            is_left_over = value is not self._origin and hidden.is_spent(value)
            is_moved = value is not self._origin or fingerprint != self._baseline
            if is_moved and not (is_the_loop or is_left_over):
                self.settled = value
                raise ValueError("it is an iterator that the loop takes items from")
        elif self._context.is_native(value):
            self._look_at_native(value)
        elif fingerprint == _LIVE or (fingerprint == self._baseline and not self._is_changed):
            self.settled = _NOTHING if is_step(type(value)) else value
        else:
            self._is_changed, self.settled = True, _NOTHING
            clock = self._clock_of(value) if type(value) is float else None
            self._emit(self.key, dumps(["clock", clock]) if clock else fingerprint)
            if type(value) is int or (type(value) is float and self._clock and not self._clock[1]):
                self._number = type(value)

    def _look_at_native(self, value: Any) -> None:
        is_first = value is self._origin
        if is_first and self._native is None:
            self.settled = value
        elif (self._context.careful or not is_first) and (
            self._native is None or hidden.checksum(value) != self._native
        ):
            self.settled = value
            raise ValueError(f"the loop changes this {type(value).__name__}, whose state cannot be put back")

    def _plain_fingerprint(self, value: Any, kind: Kind) -> Any:
        if kind is Kind.CONSTANT or value is UNBOUND:
            return self._context.encoder.encode(value)
        return [hidden.position(value)] if kind is Kind.ITERATOR else _LIVE

    def _clock_of(self, value: float) -> str | None:
        """The steady clock's readings look like any number, so each value so far must have been one."""
        if self._clock and self._clock[0] == value:
            return self._clock[1]
        name = "wall" if encoding.is_wall_clock(value) else None
        if value.is_integer():
            return None
        if not name and (self._clock is None or self._clock[1]):
            earliest = self._clock[0] if self._clock else self._context.since
            name = "steady" if earliest <= value <= time.perf_counter() else None
        self._clock = value, name
        return name

    def _check_environment(self, value: Any) -> None:
        """Follow an environment through any number of wrappers, and note a part that cannot be read."""
        cls, context = type(value), self._context
        if id(value) in context.skip:
            return
        if is_environment(cls) and kind_of(cls) is Kind.RECORD:
            self._depth, self._environment = 0, self._environment or self.path
        if self._environment and hides_state(value):
            why = f"the environment has state that cannot be read, in the {cls.__name__} at {self.path}"
            context.lost.setdefault(self._environment, why)

    def _check_stateful(self, value: Any) -> None:
        held = id(value) if kind_of(type(value)) is Kind.STATEFUL and not is_generator(value) else 0
        if self._stateful.setdefault(self._context.place, held) != held and held:
            self._context.lost[self.path] = f"the loop binds it to another {type(value).__name__}"

    def _may_fill(self, value: Any) -> bool:
        context = self._context
        return value is not _NOTHING and id(value) not in context.owners and id(value) not in context.skip

    def _emit(self, key: str, data: bytes) -> None:
        if data != self._entry:
            self._entry, self._fingerprint = data, None
        self._context.entries[key] = self._entry

    def _lose(self, error: Exception) -> None:
        self._context.lost[self.path] = str(error) or type(error).__name__


def _are_same(items: list[Any], others: list[Any]) -> bool:
    return len(items) == len(others) and all(map(operator.is_, items, others))


def _outline(value: Any) -> object:
    """For a large value, something cheap that most changes show in."""
    if isinstance(value, list | tuple):
        return len(value), [
            _outline(v) if isinstance(v, torch.Tensor) else id(v) for v in value[:: len(value) // 8 + 1]
        ]
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OV" and value.flags.writeable:
        return id(value), encoding.sample_of(value).tobytes()
    return len(value) if kind_of(type(value)) is Kind.CONTAINER else (id(value), encoding.version_of(value))
