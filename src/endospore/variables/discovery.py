"""Finding the state that a script has and did not name: objects with a state, and its own variables."""

from __future__ import annotations

import contextlib
import functools
import random
import re
import time
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from zlib_ng.zlib_ng import crc32

from endospore.checkpoint.stateful import accessors
from endospore.pytorch.state import libraries
from endospore.pytorch.state.modules import unwrapped
from endospore.pytorch.state.readback import Readback
from endospore.pytorch.state.serialization import TooLargeError
from endospore.variables import counters
from endospore.variables.attribute_scopes import SCOPE_PREFIX, AttributeScopes
from endospore.variables.encoding import Decoder, Encoder, is_wall_clock, loads
from endospore.variables.frames import UNBOUND, Scope, Stack, adopt_package, is_own_class
from endospore.variables.values import Kind, attributes, is_opaque, kind_of, set_part, walk, with_parts
from endospore.variables.watch import Context, Watch

AT_ENTRY = "#entry"
"""Ends the key of a value that the script made on its way from one loop to the next."""

_SUMMED = b"\xc1"  # Begins no MessagePack.
_CAREFUL_PASSES = 3  # So that the first steps show which large values the loop changes.


class FoundState:
    """The state of the script whose frames are suspended up the stack, in `next()` of a loop.

    Attributes:
        followed: By name, a library's objects whose attributes count as variables of the script.
    """

    def __init__(self) -> None:
        self.followed: dict[str, Any] = {}
        self._attributes: dict[str, Any] = {}
        self._context = Context()
        self._watches: dict[str, Watch] = {}
        self._bound: list[tuple[Scope, list[tuple[str, Watch]]]] = []
        self._names: dict[str, tuple[str, int]] = {}  # The path and the id that each name was given to.
        self._unstored: dict[int, Scope] = {}  # By the id of an object's attributes.
        self._attribute_scopes = AttributeScopes()
        self._unpacked: list[str] = []
        self._is_counted = False  # They come from an `enumerate`, which is kept in step.
        self._at_entry: dict[str, bytes] = {}
        self._passes = 0

    def ignore(self, names: Iterable[str]) -> None:
        """Leave alone these variables, found objects, or dotted paths under variables."""
        self._context.ignored.update(names)
        for watch in self._watches.values():
            watch.release(forget=False)

    def record_always(self, paths: Iterable[str]) -> None:
        """Count these dotted paths as changed from the start. Call before the first loop."""
        self._context.always.update(paths)

    def follow(self, objects: Mapping[str, Any]) -> None:
        """Set `followed`, from the next loop on."""
        self.followed, self._attributes = dict(objects), {name: vars(o) for name, o in objects.items()}

    def enter_loop(
        self,
        known: Iterable[object],
        can_store: Callable[[str, Any], bool] = lambda *_: True,
        protected: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Bind to the script's frames until the next call, and return its objects with a state, by name.

        The `known` and `protected` objects and their parts are left out. So are those that fail `can_store`,
        whose attributes count as variables, as all modules' plain attributes do. No `state_dict` is called.
        """
        context, stack, since = self._context, Stack(), self._context.since
        self._bind_added(self._attribute_scopes.added())
        if self.followed:
            stack.scopes.insert(0, scope := Scope("trainer", self._attributes))
            scope.live.update(self._attributes)
        context.skip.clear()
        context.skip.update((id(value), value) for value in self.followed.values())
        named = list((protected or {}).items())
        known = [*known, *(value for _, value in named), *_global_generators()]
        context.skip.update((id(part), part) for part in with_parts(known))
        variables = [item for scope in stack.scopes for item in scope.live_values().items()]
        reached = list(walk(variables, set(context.skip)))  # Modules with no tensors too, as losses are.
        found = self._find(stack, variables, can_store)
        stack.scopes += self._attribute_scopes.find(
            [*walk(named, set()), *found.items(), *reached],
            stack,
            set(map(id, self.followed.values())),
            self._is_ignored,
        )
        for buffer in self._attribute_scopes.buffers:
            context.skip.pop(id(buffer), None)
        context.place, self._unpacked = hash(stack.place), stack.unpacked
        self._is_counted = bool(self._unpacked and counters.around_running_loop())
        classes = [
            v for scope in stack.scopes[::-1] for v in scope.read().values() if issubclass(type(v), type)
        ]
        context.decoder = Decoder(
            {c.__name__: c for c in classes if is_own_class(c) or kind_of(c) is Kind.RECORD}
        )
        homes = {watch.key: scope.home for scope, watches in self._bound for _, watch in watches}
        is_first = not self._passes and not self._watches
        older = {id(value): value for _, watches in self._bound for _, w in watches for value in w.origins()}
        self._bound = [
            (scope, [(n, self._watch(scope, n)) for n in scope.live_values()]) for scope in stack.scopes
        ]
        kept = {w.key for scope, watches in self._bound for _, w in watches if homes.get(w.key) is scope.home}
        for key, watch in self._watches.items():
            watch.release(forget=key not in kept)
        self._at_entry = {k: v for k, v in self._at_entry.items() if k.removesuffix(AT_ENTRY) in kept}
        self._passes = 0
        recorded = self.entries(thorough=False)
        if not is_first:
            self._note_new_values(kept | recorded.keys(), older, since)
        return found

    def _note_new_values(self, settled: set[str], older: Mapping[int, Any], since: float) -> None:
        """A resume passes over the loops before this one, so it would compute other values after them."""
        context = self._context
        encoder = Encoder({*context.skip, *older})
        for scope, watches in self._bound:
            values = scope.read()
            for name, watch in watches:
                value = values.get(name, UNBOUND)
                is_assigned = name in scope.stored or isinstance(scope.home, FrameType)
                if watch.key in settled or not is_assigned or name in context.ignored or not _is_data(value):
                    continue
                is_shared = type(value) in (int, bool, type(None))  # Their identity says nothing.
                is_clock = type(value) is float and (is_wall_clock(value) or since <= value <= context.since)
                if not is_clock and (is_shared or id(value) not in encoder.skip):
                    try:
                        self._at_entry[watch.key + AT_ENTRY] = _encoded_or_summed(encoder, value)
                    except Exception as error:
                        context.lost[name] = f"it was made after an earlier loop, and {error}"

    def _restore_new_values(self, entries: Mapping[str, bytes]) -> None:
        for scope, watches in self._bound:
            for index, (name, watch) in enumerate(watches):
                data = entries.get(key := watch.key + AT_ENTRY)
                if data is None or data == self._at_entry.get(key) or name in self._context.ignored:
                    continue
                try:
                    if data.startswith(_SUMMED):
                        raise ValueError("it is too large to keep, and has come out otherwise this time")
                    live = scope.read().get(name, UNBOUND)
                    scope.write(name, self._context.decoder.decode(loads(data), live, in_place=True))
                except Exception as error:
                    self._context.lost[name] = str(error)
                self._at_entry[key] = data
                del self._watches[watch.key]  # This value is the baseline from now on.
                watches[index] = name, self._watch(scope, name)

    def entries(self, *, thorough: bool, readback: Readback | None = None) -> dict[str, bytes]:
        """The variables that the script has changed. An unchanged entry is the same object as last time.

        Only a `thorough` call is sure to see a change deep inside a large value.
        """
        context, now = self._context, time.perf_counter()
        self._bind_added(self._attribute_scopes.added())
        context.thorough, context.entries = thorough, dict(self._at_entry)
        context.careful = context.encoder.thorough = thorough or self._passes <= _CAREFUL_PASSES
        context.encoder.readback = readback
        for scope, watches in self._bound:
            get = scope.read().get
            for name, watch in watches:
                if (value := get(name, UNBOUND)) is not watch.settled:
                    watch.look(value)
        context.finish_pass()
        context.encoder.readback = None
        context.since, self._passes = now, self._passes + 1
        return context.entries

    def apply(self, entries: Mapping[str, bytes]) -> None:
        """Put the variables back as a record has them, in place where the script changed them in place.

        One that has changed and is not in the record returns to its first value.
        """
        prefix = f"variable.{SCOPE_PREFIX}"
        paths = (key.removeprefix(prefix) for key in entries if key.startswith(prefix))
        self._bind_added(self._attribute_scopes.named(paths))
        self._restore_new_values(entries)
        self.entries(thorough=True)
        for scope, watches in self._bound:
            values = scope.read()
            for name, watch in watches:
                watch.restore(values.get(name, UNBOUND), entries, functools.partial(scope.write, name))
        self._context.finish_pass()
        self._passes = 0

    def summary(self) -> list[str]:
        """The names of the variables that are watched and could change."""
        context, names = self._context, []
        for scope, watches in self._bound:
            values = scope.read()
            for name, _ in () if scope.prefix else watches:
                value = values.get(name, UNBOUND)
                kind = Kind.HANDLE if id(value) in context.skip else kind_of(type(value))
                is_assigned = name in scope.stored and (kind is Kind.CONSTANT or value is UNBOUND)
                if is_assigned or kind in (Kind.ARRAY, Kind.CONTAINER, Kind.RECORD):
                    names.append(name)
        return [name for name in dict.fromkeys(names) if name not in context.ignored and _is_plain(name)]

    def miscounted(self) -> list[str]:
        """The variables that a wrapper around the loop gives, unless that is an `enumerate` kept in step."""
        return [] if self._is_counted else [name for name in self._unpacked if not self._is_ignored(name)]

    def lost(self) -> list[str]:
        """`name: why` for each variable that was seen to change and cannot be put back."""
        lost = {**dict.fromkeys(self.miscounted(), counters.MISCOUNTED), **self._context.lost}
        if not lost:
            return []
        live = {watch.path.partition(".")[0] for _, watches in self._bound for _, watch in watches}
        live.update(self._unpacked)
        return [
            f"{path}: {reason}"
            for path, reason in lost.items()
            if path.partition(".")[0] in live and not self._is_ignored(path)
        ]

    def _bind_added(self, scopes: list[Scope]) -> None:
        """Watch attributes that were not there when the loop began."""
        for scope in scopes:
            self._bound.append((scope, watches := [(name, self._watch(scope, name)) for name in scope.live]))
            for _, watch in watches:
                watch.begin_unbound()

    def _watch(self, scope: Scope, name: str) -> Watch:
        key = f"variable.{scope.name}.{name}"
        if key not in self._watches:
            self._watches[key] = Watch(self._context, key, scope.prefix + name)
        return self._watches[key]

    def _is_ignored(self, path: str) -> bool:
        return any(f"{path}.".startswith(f"{name}.") for name in self._context.ignored)

    def _find(
        self, stack: Stack, variables: list[tuple[str, Any]], can_store: Callable[[str, Any], bool]
    ) -> dict[str, Any]:
        """Adds a scope to the `stack` for each object whose attributes stand in for its state."""
        found: dict[str, Any] = {}
        skip, before, self._unstored = self._context.skip, self._unstored, {}
        while variables:
            reached, variables = stateful_objects(variables, skip), []
            for path, value in reached.items():
                name = self._name(path, value, found)
                skip.update((id(part), part) for part in with_parts([value]))
                if self._is_ignored(path.rstrip("'")) or name in self._context.ignored:
                    continue
                if can_store(name, value):
                    found[name] = value
                elif type(value).__dictoffset__ and not isinstance(
                    value, nn.Module | Optimizer | torch.Tensor
                ):
                    scope = before.get(id(vars(value))) or Scope("attributes", {name: vars(value)})
                    scope.live.update(scope.read())
                    self._unstored[id(vars(value))] = scope
                    variables.append((name, vars(value)))
        stack.scopes += self._unstored.values()
        return found

    def _name(self, path: str, value: Any, taken: Mapping[str, Any]) -> str:
        """An object keeps its first name, whatever other variables come to hold it."""
        for name, (_, identity) in self._names.items():
            if identity == id(value) and name not in taken:
                return name
        name = re.sub(r"\W", "_", path.rstrip("'"))
        while name in taken or self._names.get(name, (path,))[0] != path:
            name += "_"
        self._names[name] = path, id(value)
        return name


def note_loop_owner(caller: FrameType) -> None:
    """Take the code that starts a job's loop for the user's, with its package, wherever it is installed."""
    if adopt_package(caller.f_globals):
        kind_of.cache_clear()  # type: ignore[attr-defined]


def stateful_objects(variables: Iterable[tuple[str, Any]], known: Mapping[int, Any]) -> dict[str, Any]:
    """The objects with a state that the variables lead to, by dotted path. `known` are left out, by id.

    A path that two objects have, in different scopes, gets a `'` for the second.
    """
    reached = list(walk(variables, set(known)))
    seen = {*known, *(id(value) for _, value in reached)}
    for path, holder in reached:  # A scheduler leads to its optimizer, and a module may hold its own.
        if kind_of(type(holder)) is Kind.STATEFUL and not isinstance(holder, Optimizer):
            for name, part in attributes(holder).items():
                is_extra = isinstance(holder, nn.Module) and not issubclass(type(part), nn.Module)
                is_wanted = issubclass(type(part), Optimizer) or is_extra
                if is_wanted and kind_of(type(part)) is Kind.STATEFUL and id(part) not in seen:
                    seen.add(id(part))
                    reached.append((f"{path}.{name}", part))
    modules = [value for _, value in reached if issubclass(type(value), nn.Module)]
    plain = {id(module) for module in modules}
    named = plain | {id(unwrapped(module)) for module in modules}
    covered, averages = set(known), set[int]()
    optimizers = [v for v in (*known.values(), *(v for _, v in reached)) if issubclass(type(v), Optimizer)]
    inner_ones = [libraries.plain_optimizer(one) for one in optimizers]
    trained = {
        id(p) for one in inner_ones for group in vars(one).get("param_groups", ()) for p in group["params"]
    }
    # Larger modules come first, to cover those inside them. A wrapper gives way to the module that it wraps.
    for module in sorted(modules, key=lambda module: -len(list(module.modules()))):
        inner = unwrapped(module)
        tensors = {*map(id, module.parameters()), *map(id, module.buffers())}
        is_wrapper = inner is not module and (id(inner) in plain or id(inner) in covered)
        if id(module) in covered or is_wrapper or (tensors <= covered and not _has_extra_state(module)):
            covered.add(id(module))
        else:
            # Often rank 0 alone has an average, and the model must have one name on all ranks.
            apart = [model for model in _averaged_models(module, trained) if id(model) in named]
            averages.update(id(module) for _ in apart)
            spared = {id(module), *map(id, with_parts(apart))}
            covered.update(id(part) for part in with_parts([module]) if id(part) not in spared)
    for outer, one in zip(optimizers, inner_ones, strict=True):
        if one is not outer:  # Only one of the two is taken.
            covered.add(id(outer) if id(one) in known else id(one))
    found: dict[str, Any] = {}
    # Averages come last, since a shared tensor and its optimizer state are named after the first holder.
    for path, value in sorted(reached, key=lambda item: id(item[1]) in averages):
        is_parameter = issubclass(type(value), nn.Parameter) or id(value) in trained
        has_state = kind_of(type(value)) is Kind.STATEFUL or libraries.has_state(value)
        if id(value) not in covered and (is_parameter or has_state):
            while path in found:
                path += "'"
            found[path] = value
    return found


def _averaged_models(holder: nn.Module, trained: set[int]) -> list[nn.Module]:
    """The trained children of a module that holds nothing but a model and untrained copies of it."""
    children = list(holder.children())
    models = [child for child in children if not trained.isdisjoint(map(id, child.parameters()))]
    return models if len(models) == 1 < len(children) and len(set(map(type, children))) == 1 else []


class _AttributeState:
    def __init__(self, owner: object) -> None:
        self._owner = owner

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for name, value in attributes(self._owner).items():
            if kind_of(type(value)) is Kind.STATEFUL and (access := accessors(value)):
                state[name] = access.get()
            elif type(value) is dict and value and all(type(v) is torch.Tensor for v in value.values()):
                # As tensors, so that they count as bulk state once they are large.
                state[name] = {"tensors": value, "devices": [v.device.type for v in value.values()]}
            elif kind_of(type(value)) in (Kind.CONSTANT, Kind.ARRAY, Kind.CONTAINER):
                with contextlib.suppress(Exception):
                    state[name] = {"encoded": Encoder(strict=True).encode(value, most_bytes=1 << 62)}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, saved in state.items():
            live = attributes(self._owner).get(name, UNBOUND)
            if kind_of(type(live)) is Kind.STATEFUL and (access := accessors(live)) and access.set:
                access.set(saved)
            elif "tensors" in saved:
                pairs = zip(saved["tensors"].items(), saved["devices"], strict=True)
                set_part(self._owner, name, {key: tensor.to(device) for (key, tensor), device in pairs})
            else:
                set_part(self._owner, name, Decoder().decode(loads(saved["encoded"]), live, in_place=True))


def attribute_state(obj: object) -> _AttributeState:
    """`state_dict` and `load_state_dict` over an object's plain, tensor and generator attributes."""
    return _AttributeState(obj)


def _encoded_or_summed(encoder: Encoder, value: Any) -> bytes:
    """A value that is too large is mostly a data set. Its checksum shows if it was more than that."""
    try:
        return encoder.encode(value)
    except TooLargeError:
        return b"%b%d" % (_SUMMED, crc32(encoder.encode(value, brief=True, most_bytes=1 << 62)))


def _is_data(value: Any) -> bool:
    return kind_of(type(value)) in (Kind.CONSTANT, Kind.ARRAY, Kind.CONTAINER, Kind.RECORD) and not is_opaque(
        value
    )


def _has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def _global_generators() -> list[Any]:
    shared = vars(random)["_inst"], vars(np.random.mtrand)["_rand"]
    return [*shared, torch.default_generator, *torch.cuda.default_generators]


def _is_plain(name: str) -> bool:
    """Constants, and the names that tools make up, are watched like any other but not worth a mention."""
    return name.isidentifier() and not name.startswith("_") and not (name.isupper() and len(name) > 2)
