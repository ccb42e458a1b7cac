"""Resuming a script that was edited: its new settings take effect, and new copies of the model catch up.

Every record holds what the script's set-up gave each optimizer and its schedulers. A resume compares that
with this script's set-up. Where the two are equal, the saved state is left exactly as it is.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from endospore.checkpoint.stateful import accessors
from endospore.errors import MismatchError
from endospore.pytorch.state import training
from endospore.pytorch.state.serialization import pack, unpack
from endospore.recovery.state.rank_state import STATE, OptimizerSettings, put_back, put_in_place
from endospore.recovery.state.records import Entries
from endospore.variables.frames import script_digest
from endospore.variables.values import attributes, function_digest

_ENTRY = "setup"
#: What says how far a schedule has come, and not what it is like.
_PROGRESS = frozenset(
    ("last_epoch", "T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter", "mode_worse", "verbose")
) | {"_step_count", "_last_lr", "_is_initial", "_get_lr_called_within_step"}
_FROM_SCHEDULERS = frozenset(("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"))
_ADAMS = {"Adam", "AdamW"}
_WAY_ON = "Put it back, or use a new folder and take the weights with `load_into`."
_NOTHING: Any = object()


class _Schedule(msgspec.Struct, array_like=True):
    kind: str  # Its class, and those of the schedulers inside it.
    state: bytes
    functions: int


class _Setup(msgspec.Struct, array_like=True):
    """An optimizer and its schedulers before the loop has touched them."""

    kind: str
    groups: bytes
    schedules: dict[str, _Schedule]
    #: The script's digest, if the values may come from earlier training, which a resume passes over.
    script: int | None = None


class Setups:
    """The set-up of each optimizer, by name."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Optimizer, list[Any], _Setup]] = {}
        self._now: dict[str, tuple[Optimizer, dict[str, Any], _Setup]] = {}
        self._inherited: dict[str, _Setup] = {}
        self._is_first_loop = True
        self.entries: Entries = {}

    def enter_loop(self, optimizers: Mapping[str, Optimizer], small: Mapping[str, Any]) -> None:
        """Note the values of the optimizers that are new, or have a new scheduler among `small`."""
        self._now = {}
        for name, optimizer in optimizers.items():
            schedulers = _schedulers(optimizer, small)
            _, known, setup = self._seen.get(id(optimizer), (None, [], None))
            if setup is None or not set(map(id, known)).issuperset(map(id, schedulers.values())):
                is_loaded = bool(optimizer.state) and not isinstance(optimizer, torch.optim.Adagrad)
                setup = _Setup(
                    type(optimizer).__name__ if type(optimizer).__module__.startswith("torch.optim.") else "",
                    pack(OptimizerSettings(optimizer).state_dict(), name),
                    {key: _Schedule(_kind(s), pack(s, key), _functions(s)) for key, s in schedulers.items()},
                    script_digest() if is_loaded or not self._is_first_loop else None,
                )
                self._seen[id(optimizer)] = optimizer, list(schedulers.values()), setup
                self._inherited.pop(name, None)
            self._now[name] = optimizer, schedulers, setup
        self._is_first_loop = False
        self._encode()

    def inherit(self, entries: Mapping[str, bytes]) -> None:
        """Adopt the set-up that `entries` were recorded with, under which the live state goes on."""
        self._inherited = _read(entries)
        self._encode()

    def compare(self, entries: Mapping[str, bytes]) -> list[Change]:
        """What this script changes about a checkpoint's optimizers. Call before anything is loaded."""
        saved, changes = _read(entries), []
        for name, (optimizer, schedulers, setup) in self._now.items():
            if STATE + name in entries and saved.get(name) != setup:
                change = Change(name, optimizer, schedulers, setup, saved.get(name), entries)
                changes += [change] if change.notes else []
        self._inherited = {c.name: saved[c.name] for c in changes if c.is_doubtful}
        self._encode()
        return changes

    def _encode(self) -> None:
        setups = {name: self._inherited.get(name, setup) for name, (_, _, setup) in self._now.items()}
        self.entries = {_ENTRY: msgspec.msgpack.encode(setups)}


class Change:
    """How one optimizer's set-up differs from the saved one.

    Attributes:
        notes: Each difference in words.
        unfit: The entries of schedulers that are now of another class, which must not be loaded.
        is_doubtful: The script is the same, and has computed other values for want of its earlier training.
    """

    def __init__(
        self,
        name: str,
        optimizer: Optimizer,
        schedulers: dict[str, Any],
        new: _Setup,
        old: _Setup | None,
        entries: Mapping[str, bytes],
    ) -> None:
        self.name, self._optimizer, self._new, self._entries = name, optimizer, new, entries
        self._schedulers = {key: s for key, s in schedulers.items() if key in new.schedules}
        self._is_derived = old is None
        self._old = old = old or self._derive()
        self._before, self._after = unpack(old.groups), unpack(new.groups)
        self._changed = [_changed_settings(*pair) for pair in zip(self._before, self._after, strict=False)]
        self.notes = list(dict.fromkeys(self._describe()))
        self.unfit = {
            STATE + key for key, now in new.schedules.items() if old.schedules.get(key, now).kind != now.kind
        } & entries.keys()
        self.is_doubtful = new.script is not None and new.script == old.script
        if self.is_doubtful:
            why = "is not taken up, since the script and its flags are the same"
            self.notes, self.unfit = [f"{note} {why}" for note in self.notes], set()
        else:
            self._refuse_what_lacks_state()

    def apply(self) -> None:
        """Put the edited settings into the live optimizer. Call once the saved state is loaded."""
        if self.is_doubtful:
            return
        groups = self._optimizer.param_groups
        is_regrouped = len(self._before) != len(self._after)
        scheduled = _FROM_SCHEDULERS | {"lr"}
        is_rescheduled = is_regrouped or any(scheduled & keys for keys in self._changed)
        is_rescheduled |= any(self._describe_schedules())
        rates = [float(group.get("lr", 0)) for group in unpack(self._entries[STATE + self.name])]
        for index, (group, after) in enumerate(zip(groups, self._after, strict=False)):
            for key in after.keys() if is_regrouped else self._changed[index] - {"lr"}:
                first = _NOTHING if is_regrouped else self._before[index].get(key)
                _assign(group, key, _carried_over(first, group.get(key), after.get(key, _NOTHING)))
            if group.get("fused") or group.get("capturable"):
                for parameter in group["params"]:
                    if "step" in (state := self._optimizer.state.get(parameter, {})):
                        state["step"] = state["step"].to(parameter.device)
        if is_rescheduled:
            self._reschedule(rates)

    def _derive(self) -> _Setup:
        """Work out the set-up of a version 1 checkpoint, which stores none.

        What no loop changes is known from the state, and the rest is assumed.
        """
        saved, groups = unpack(self._entries[STATE + self.name]), unpack(self._new.groups)
        for group, then in zip(groups, saved, strict=False):
            group.update({key: then[key] for key in _FROM_SCHEDULERS & group.keys() & then.keys()})
        schedules = {
            key: _Schedule(now.kind, self._entries.get(STATE + key, now.state), now.functions)
            if isinstance(self._schedulers.get(key), LRScheduler)
            else now
            for key, now in self._new.schedules.items()
        }
        return _Setup(self._new.kind, pack(groups), schedules)

    def _describe(self) -> Iterator[str]:
        if self._old.kind != self._new.kind and self._old.kind and self._new.kind:
            yield f"{self.name}: {self._old.kind} -> {self._new.kind}"
        if len(self._before) != len(self._after):
            yield f"{self.name}.param_groups: {len(self._before)} -> {len(self._after)} groups"
        for before, after, keys in zip(self._before, self._after, self._changed, strict=False):
            for key in sorted(keys & before.keys() & after.keys()):
                yield _note(f"{self.name}.{key.removeprefix('initial_')}", before[key], after[key])
        yield from self._describe_schedules()

    def _describe_schedules(self) -> Iterator[str]:
        old, new = self._old.schedules, self._new.schedules
        for key in sorted(old.keys() | new.keys()):
            kinds = [found[key].kind if key in found else "none" for found in (old, new)]
            if kinds[0] != kinds[1]:
                yield f"{key}: {kinds[0]} -> {kinds[1]}"
                continue
            if old[key].functions != new[key].functions:
                yield f"{key}'s function"
            before, after = (dict(_settings(unpack(found[key].state), key)) for found in (old, new))
            for path, value in after.items():
                if not _are_equal(before.get(path, value), value):
                    yield _note(path, before[path], value)

    def _refuse_what_lacks_state(self) -> None:
        kinds = {self._old.kind, self._new.kind}
        if len(kinds) > 1 and all(kinds) and kinds != _ADAMS:
            raise MismatchError(
                f"{self.name} was saved as {self._old.kind}, and is now {self._new.kind}. {_WAY_ON}"
            )
        for before, after in zip(self._before, self._after, strict=False):
            for key in ("amsgrad", "centered", *["momentum"] * ("RMSprop" in kinds)):
                if after.get(key) and not before.get(key, True):
                    raise MismatchError(
                        f"{self.name}.{key} is now on, and needs state that was never kept. {_WAY_ON}"
                    )

    def _reschedule(self, rates: list[float]) -> None:
        """Give each group the new schedule's rate, less any cut that came on top of the old one."""
        steps = {
            key: _progress(
                unpack(self._entries[STATE + key]) if STATE + key in self.unfit else scheduler.state_dict()
            )
            for key, scheduler in self._schedulers.items()
            if _can_replay(scheduler)
        }
        for key in self._schedulers.keys() - steps.keys():
            self._merge(key)
        cuts = [1.0] * len(self._after)
        if self._can_tell_cuts(steps):
            planned = self._replay(self._old, steps)
            found = [rate / plan if plan else 1.0 for rate, plan in zip(rates, planned, strict=False)]
            cuts = found if len(found) == len(cuts) else found[:1] * len(cuts)
        try:
            planned = self._replay(self._new, steps)
        except Exception as error:
            raise MismatchError(
                f"with {', '.join(self.notes)}, the schedule cannot be brought to its step "
                f"{max(steps.values(), default=0)}: {error}. {_WAY_ON}"
            ) from error
        floors = [s.min_lrs for s in self._schedulers.values() if isinstance(s, ReduceLROnPlateau)]
        for index, (group, plan, cut) in enumerate(
            zip(self._optimizer.param_groups, planned, cuts, strict=False)
        ):
            if not math.isclose(cut, 1.0) and "lr" in group:
                _assign(group, "lr", max([plan * cut, *(min(plan, floor[index]) for floor in floors)]))

    def _can_tell_cuts(self, steps: Mapping[str, int]) -> bool:
        """Whether the old schedule can be run again, to see how far the script has moved the rate off it."""
        old, new = (
            {key: (s.kind, s.functions) for key, s in setup.schedules.items()}
            for setup in (self._old, self._new)
        )
        is_same = old.items() <= new.items() and not self._is_derived
        return is_same and (len(self._before) == len(self._after) or not steps)

    def _replay(self, setup: _Setup, steps: Mapping[str, int]) -> list[float]:
        """Step the schedulers from a set-up to where they are now, and return the rates."""
        optimizer, first = self._optimizer, unpack(setup.groups)
        groups, steps = optimizer.param_groups, {key: n for key, n in steps.items() if key in setup.schedules}
        for group, values in zip(groups, first, strict=False):
            cycled = ("momentum", "betas") if "max_momentum" in values else ()
            for key in (*_FROM_SCHEDULERS, "lr", *cycled):
                _assign(group, key, values.get(key, _NOTHING))
        with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
            stack.callback(setattr, optimizer, "param_groups", groups)
            optimizer.param_groups = groups[: len(first)]  # Those that the loop added keep their rates.
            for key, count in steps.items():
                put_back(self._schedulers, key, state := setup.schedules[key].state)
                for _ in range(count - _progress(unpack(state))):
                    self._schedulers[key].step()
        return [float(group.get("lr", 0)) for group in (groups if steps else first)[: len(first)]]

    def _merge(self, key: str) -> None:
        """Give its new settings to a scheduler that keeps its state: one on a metric, or not torch's."""
        if key not in self._old.schedules or STATE + key in self.unfit:
            return
        scheduler = self._schedulers[key]
        before, after = (unpack(setup.schedules[key].state) for setup in (self._old, self._new))
        changed = {
            name: value
            for name, value in after.items()
            if (name not in _PROGRESS or before.get("mode") != after.get("mode"))
            and not _are_equal(before.get(name), value)
        }
        scheduler.load_state_dict({**scheduler.state_dict(), **changed})


def _read(entries: Mapping[str, bytes]) -> dict[str, _Setup]:
    return msgspec.msgpack.decode(entries.get(_ENTRY, b"\x80"), type=dict[str, _Setup])


def _schedulers(optimizer: Optimizer, small: Mapping[str, Any]) -> dict[str, Any]:
    """Return the outermost schedulers, a warm-up before the schedule that takes over from it."""
    found: dict[str, Any] = {}
    for name, value in small.items():
        held = attributes(value) if accessors(value) else {}
        # Accelerate and torchtitan wrap torch's schedulers.
        several = held["schedulers"] if isinstance(held.get("schedulers"), list) else []
        for one in (held.get("scheduler"), *several, value):
            if accessors(one) and attributes(one).get("optimizer") is optimizer:
                found.setdefault(name, one)
    inner = {id(part) for value in found.values() for part in _nested(value) if part is not value}
    outer = [(n, v) for n, v in found.items() if id(v) not in inner and isinstance(v.state_dict(), dict)]
    return dict(sorted(outer, key=lambda item: not hasattr(item[1], "total_iters")))


def _nested(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in attributes(scheduler).get("_schedulers", ()):
        yield from _nested(inner)


def _kind(scheduler: Any) -> str:
    return "+".join(type(part).__name__ for part in _nested(scheduler))


def _functions(scheduler: Any) -> int:
    parts = map(attributes, _nested(scheduler))
    return function_digest([[part.get("lr_lambdas"), part.get("_scale_fn_custom")] for part in parts])


def _can_replay(scheduler: Any) -> bool:
    if not isinstance(scheduler, LRScheduler):
        return False
    parameters = inspect.signature(scheduler.step).parameters.values()
    return all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


def _progress(state: Any) -> int:
    """How often a scheduler has stepped."""
    if "last_epoch" not in state and state.get("_schedulers"):
        return _progress(state["_schedulers"][0])
    return int(state.get("last_epoch", 0))


def _settings(state: Any, path: str) -> Iterator[tuple[str, Any]]:
    """A scheduler's settings by dotted name. Its base rates are the optimizer's `initial_lr`."""
    is_table = isinstance(state, dict) and all(type(key) is str for key in state)
    if is_table or (isinstance(state, list) and state and isinstance(state[0], dict)):
        for key, value in state.items() if is_table else enumerate(state):
            if key not in _PROGRESS and key != "base_lrs":
                yield from _settings(value, f"{path}.{str(key).lstrip('_')}")
    else:
        yield path, state


def _changed_settings(before: dict[str, Any], after: dict[str, Any]) -> set[str]:
    """Return the settings that differ, less an `lr` that a scheduler has set."""
    keys = after.keys() & before.keys() | _FROM_SCHEDULERS & (after.keys() | before.keys())
    keys -= {"lr"} if "initial_lr" in before and "initial_lr" in after else set()
    return {key for key in keys if not _are_equal(before.get(key), after.get(key))}


def _carried_over(first: Any, reached: Any, new: Any) -> Any:
    """Return a setting's new value. One that the loop has moved keeps its proportion to the first."""
    if {type(first), type(reached), type(new)} == {float} and first and reached != first:
        return new * reached / first
    return new


def _assign(group: dict[str, Any], key: str, value: Any) -> None:
    if value is _NOTHING:
        group.pop(key, None)
    elif isinstance(group.get(key), torch.Tensor) and isinstance(value, float):
        group[key].fill_(value)
    else:
        group[key] = put_in_place(group.get(key), value)


def _are_equal(one: Any, other: Any) -> bool:
    return pack(one) == pack(other) or (isinstance(one, int | float) and one == other)


def _note(name: str, before: Any, after: Any) -> str:
    shown = [repr(v.tolist() if isinstance(v, torch.Tensor) else v)[:60] for v in (before, after)]
    return f"{name}: {shown[0]} -> {shown[1]}"


@dataclass(frozen=True)
class Copy:
    """State that a checkpoint lacks, and that the script has set up as a copy of a model."""

    name: str
    holder: Any
    places: list[int]  # Of the copies among the holder's tensors.
    originals: Callable[[], Sequence[torch.Tensor]]

    def catch_up(self) -> None:
        """Copy the resumed model's weights into the new state. Call once the model is loaded."""
        access = accessors(self.holder)
        state = access.get() if access else self.holder
        tensors = list(_tensors(state))
        for place, original in zip(self.places, self.originals(), strict=True):
            tensors[place].detach().copy_(training.local(original.detach()))
        if access and access.set and not isinstance(self.holder, nn.Module):
            access.set(state)


def find_copies(added: Mapping[str, Any], models: Sequence[nn.Module]) -> Iterator[Copy]:
    """Find added state that has all of a model's weights, in their order. Call before loading."""
    for name, holder in added.items():
        tensors = list(_tensors(access.get() if (access := accessors(holder)) else holder))
        for originals in (view for model in models for view in _views(model)):
            rest = iter(enumerate(tensors))
            places = [next((at for at, t in rest if _is_copy(t, one)), -1) for one in originals()]
            if places and -1 not in places:
                yield Copy(name, holder, places, originals)
                break


def _views(model: nn.Module) -> Iterator[Callable[[], Sequence[torch.Tensor]]]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    yield lambda: list(_tensors(model.state_dict()))
    yield lambda: list(model.parameters())
    yield lambda: trained


def _tensors(state: Any) -> Iterator[torch.Tensor]:
    if isinstance(state, torch.Tensor):
        yield training.local(state)
    elif isinstance(state, Mapping | list | tuple):
        for value in state.values() if isinstance(state, Mapping) else state:
            yield from _tensors(value)


def _is_copy(tensor: torch.Tensor, original: torch.Tensor) -> bool:
    original = training.local(original)
    with contextlib.suppress(RuntimeError, ValueError):  # Lazy and sparse tensors cannot be compared.
        return tensor.shape == original.shape and torch.equal(tensor, original.to(tensor))
    return False
