"""The state of a job: what the script protects and what is found, sorted by how it comes back.

*Bulk* state is parameters, optimizer state and anything large. It comes from a replica, a snapshot or a
checkpoint. The rest is *rank-local*: it is taken to differ between ranks, and goes into every record.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import torch
from torch import nn
from torch.optim import Optimizer

from endospore.checkpoint.stateful import accessors
from endospore.errors import EndosporeError, MismatchError, UsageError
from endospore.pytorch.comm import rng_tracker
from endospore.pytorch.comm.ddp import Wrappers
from endospore.pytorch.comm.group import forget_batches
from endospore.pytorch.data.carried import LoaderStates
from endospore.pytorch.state import generators, libraries, optimizers, training
from endospore.pytorch.state.capture import capture
from endospore.pytorch.state.old_gradients import OldGradients
from endospore.pytorch.state.readback import Readback
from endospore.pytorch.state.serialization import TooLargeError
from endospore.recovery.state.changes import Setups, find_copies
from endospore.recovery.state.job_state import JOB_KEY
from endospore.recovery.state.rank_state import (
    SMALL_OBJECT_BYTES,
    STATE,
    ModuleFlags,
    ModuleState,
    OptimizerSettings,
    Slot,
    is_small,
)
from endospore.recovery.state.records import Entries, Record
from endospore.recovery.state.structure import Structure
from endospore.tensors.tensor_source import Contents
from endospore.variables.discovery import FoundState, attribute_state

GENERATORS, LOADERS = "generators", "loaders"
_GRADIENTS = "endospore_gradients"
_MOST_NAMED = 6

_log = logging.getLogger("endospore")


class Registry:
    """A job's state.

    Attributes:
        bulk: The objects with bulk state, by their dotted names in a checkpoint.
        updated: The optimizers that have made an update in the latest step.
        damaged: The live bulk state is not to be trusted, whatever its fingerprint says.
        known: Objects that are not to be found, as they only wrap protected ones.
    """

    def __init__(self, wrappers: Wrappers, job: object) -> None:
        self.wrappers, self.found, self._job = wrappers, FoundState(), job
        self.protected: dict[str, Any] = {}
        self.objects: dict[str, Any] = {}
        self.known: list[object] = []
        self.bulk: dict[str, Any] = {}
        self.setups = Setups()
        self.updated: set[Optimizer] = set()
        self.old_gradients = OldGradients()
        self.damaged = False
        self.loader_generators: Sequence[generators.Generator] = ()
        self.loaders = LoaderStates()
        self._local: dict[str, Slot] = {}
        self._large: dict[str, Slot] = {}
        self._lost_before: list[str] = []  # As the worker that wrote the record saw it.
        self._checked: set[Optimizer] = set()
        self._unsavable: dict[int, tuple[Any, str]] = {}  # By a found object's id: it, and why.
        self._modules: dict[str, tuple[ModuleState, ModuleFlags]] = {}
        self._known: dict[int, tuple[Any, Any]] = {}  # By an object's id: it, and what it was like at first.
        self._stepped_by_saving: list[Optimizer] = []
        self._structure = Structure()

    @property
    def opaque(self) -> bool:
        """Whether some bulk state is no module, optimizer or tensor, so that it cannot be watched."""
        return bool(self._large)

    def protect(self, objects: Mapping[str, Any]) -> None:
        for name, value in objects.items():
            if name in (JOB_KEY, _GRADIENTS) or "." in name:
                raise UsageError(f"{name!r} cannot name protected state. Choose another name, with no dot.")
            if self.protected.get(name, value) is not value:
                raise UsageError(f"another object is already protected as {name!r}.")
            access = accessors(value := libraries.with_state(value))
            if not (
                access.set
                if access
                else isinstance(value, set) or hasattr(value, "__setitem__") or _has_bulk_kind(value)
            ):
                raise UsageError(
                    f"{name!r} is a {type(value).__name__}, which cannot be restored in place. Give it "
                    f"`state_dict` and `load_state_dict` methods, or protect a dict that holds it."
                )
        self._capture({**self.protected, **objects})  # Says now what a save would refuse later.
        self.protected.update(objects)

    def enter_loop(self, known: Iterable[object]) -> None:
        """Find the state that the script's code can reach from here, and sort all of it."""
        training.reshard(self.objects.values())  # The attributes of parameters are on the sharded ones.
        found = self.found.enter_loop([self._job, *known, *self.known], self._can_store, self.protected)
        for index, state in enumerate(map(attribute_state, self.wrappers.hook_states())):
            found |= {name: state} if self._can_store(name := f"ddp_hook_{index}", state) else {}
        self.objects = dict(self.protected)
        for name, value in found.items():
            self.objects[f"{name}_found" if name in (*self.protected, JOB_KEY) else name] = value
        training.reshard(self.objects.values())
        self.objects = {
            name: optimizers.opened(libraries.with_state(value)) for name, value in self.objects.items()
        }
        self._sort_all()
        self.setups.enter_loop(dict(self.optimizers()), {n: slot.value for n, slot in self._local.items()})

    def describe_found(self) -> str:
        """Name the first few found objects and variables, and count the rest. The debug log has them all."""
        names = [*(name for name in self.objects if name not in self.protected), *self.found.summary()]
        _log.debug("found state: %s", ", ".join(names))
        rest = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        return ", ".join(names[:_MOST_NAMED]) + rest

    def lost(self) -> list[str]:
        """Return `name: why` for each piece of found state that cannot be put back."""
        return list(dict.fromkeys([*self._lost_here(), *self._lost_before]))

    def _lost_here(self) -> list[str]:
        return [*self.found.lost(), *(why for _, why in self._unsavable.values())]

    def _sort_all(self) -> None:
        self.bulk, self._local, self._large, self._modules = {}, {}, {}, {}
        with self._without_side_effects():
            for name in self.objects:
                self._sort(name, self.objects, name)
        held = {id(tensor) for tensors in self.tensors().values() for tensor in tensors}
        for name, optimizer in list(self.optimizers()):
            if loose := [
                parameter for parameter in optimizers.parameters(optimizer) if id(parameter) not in held
            ]:
                if any(map(nn.parameter.is_lazy, loose)):
                    raise UsageError(
                        f"{name} trains a lazy module that has not run yet, so no fault or resume could "
                        "bring it back. Call the module once before the loop."
                    )
                self.objects[key := f"{name.replace('.', '_')}_parameters"] = loose
                self._sort(key, self.objects, key)
                held.update(map(id, loose))

    def optimizers(self) -> Iterator[tuple[str, Optimizer]]:
        return ((name, value) for name, value in self.bulk.items() if isinstance(value, Optimizer))

    # Bulk state.

    def tensors(self) -> dict[str, list[torch.Tensor]]:
        """The bulk state's tensors as they are now, by object."""
        found = {
            name: flags.parameters + state.large_buffers() for name, (state, flags) in self._modules.items()
        }
        for name, value in self.bulk.items():
            if isinstance(value, torch.Tensor):
                found[name] = [value]
            elif isinstance(value, Optimizer):
                found[name] = training.state_tensors(value)
        if self._structure.gradients:
            found["gradients"] = [g for by_index in self._gradients().values() for g in by_index.values()]
        return found

    def bulk_state(self) -> dict[str, Any]:
        """What a load has to fill, gradients that are carried over the boundary included."""
        return self.bulk | ({_GRADIENTS: self._gradients()} if self._structure.gradients else {})

    def capture(self, *, bulk_only: bool = False, blank: Iterable[str] = ()) -> Contents:
        """All state by name, as a checkpoint has it, with None for the objects in `blank`."""
        state, objects = self.bulk_state(), self.objects | dict.fromkeys(blank)
        return self._capture(
            state if bulk_only else objects | {k: state[k] for k in state.keys() - self.bulk}
        )

    # Rank-local state.

    def entries(self, *, thorough: bool, readback: Readback | None = None) -> Entries:
        """The rank-local state as it is now. Unless `thorough`, the old part of a growing list is trusted.

        With a `readback`, what is on a device is left as placeholders for that to fill.
        """
        if not self.updated <= self._checked:  # An optimizer has its state only after its first update.
            self._checked |= self.updated
            self._check_storable()
        try:
            local = self._local_entries(thorough, readback)
        except Exception:
            self._check_storable()
            local = self._local_entries(thorough, readback)
        self._structure = structure = self._read_structure()
        return {
            GENERATORS: msgspec.msgpack.encode(generators.capture(self.loader_generators)),
            LOADERS: self.loaders.capture(),
            "structure": msgspec.msgpack.encode(structure),
            **{f"flags.{name}": flags.pack() for name, (_, flags) in self._modules.items()},
            **local,
            **self.setups.entries,
            **self.found.entries(thorough=thorough, readback=readback),
            "lost": msgspec.msgpack.encode(self._lost_here()),
        }

    def _local_entries(self, thorough: bool, readback: Readback | None) -> Entries:
        entries = Entries()
        with self._without_side_effects() if self._stepped_by_saving else contextlib.nullcontext():
            for slot in list(self._local.values()):
                try:
                    entries |= slot.entries(thorough=thorough, readback=readback)
                except TooLargeError:
                    self._place(slot, is_large=True)
        return entries

    def _check_storable(self) -> None:
        """Raise if protected state cannot be saved. Found state that cannot is dropped with a warning."""
        try:
            self._capture(self.objects)
        except Exception:
            self._capture(self.protected)
            for name in self.objects.keys() - self.protected.keys():
                try:
                    self._capture({name: self.objects[name]})
                except Exception as error:
                    self._give_up(name, self.objects.pop(name), error)
            self._sort_all()

    def _give_up(self, name: str, value: Any, error: Exception) -> None:
        self._unsavable[id(value)] = value, f"{name}: {error}"
        _log.warning("endospore: a fault or a resume will lose %s: %s", name, error)

    def prepare(self, entries: Mapping[str, bytes]) -> None:
        """Forget the step that was cut short, and make room for the bulk state that goes with `entries`."""
        structure = msgspec.msgpack.decode(entries.get("structure", b"\x80"), type=Structure)
        by_name = dict(self.optimizers())
        structure.gradients = {name: kept for name, kept in structure.gradients.items() if name in by_name}
        self._structure = structure
        for name, slot in (self._local | self._large).items():
            if name not in self.bulk or name in self._large:
                is_unknown = STATE + name not in entries and name in self._large
                self._place(slot, is_large=name in structure.large or is_unknown)
        self.updated = {optimizer for name, optimizer in by_name.items() if name not in structure.gradients}
        for name, optimizer in by_name.items():
            self._restore_groups(optimizer, structure.groups.get(name, []))
        gradients = structure.gradients_to_restore(by_name, self.old_gradients)
        self.wrappers.reset()
        forget_batches()
        training.forget_step([*self.bulk.values(), *(slot.value for slot in self._local.values())])
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for name in self._modules:
            with contextlib.suppress(Exception):  # Of another model, which loading says better.
                self._local[name].apply(entries)

    def apply(self, entries: Mapping[str, bytes]) -> None:
        """Put back the rank-local state that `entries` holds, after `prepare` and any bulk state."""
        if LOADERS in entries:  # First, as a generator that the script shares may be newer elsewhere.
            self.loaders.restore(entries[LOADERS])
        for name, slot in self._local.items():
            try:
                slot.apply(entries)
            except (EndosporeError, ValueError, LookupError, RuntimeError) as error:
                raise MismatchError(
                    f"{name!r} does not fit what was saved: {error}{self._way_on([name])}", mismatched=[name]
                ) from error
        for name, (_, flags) in self._modules.items():
            if (data := entries.get(f"flags.{name}")) is not None:
                flags.apply(data)
        for optimizer, unstepped in zip(self._stepped_by_saving, self._structure.unstepped, strict=False):
            if unstepped:
                optimizer.state.clear()
        self.wrappers.set_flags(self._structure.ddp)
        if "structure" in entries:  # Version 1 has no variables, and what loading did to them must stay.
            rng_tracker.set_made(self._structure.rng_tracker)
            self.found.apply(entries)
        if "modes" in entries:  # Version 1 has the flags of all protected modules together.
            modes, ddp = msgspec.msgpack.decode(entries["modes"])
            modules = (module for _, flags in self._modules.values() for module in flags.modules)
            for module, mode in zip(modules, modes, strict=False):
                module.training = bool(mode)
            self.wrappers.set_flags(ddp)
        self._lost_before = msgspec.msgpack.decode(entries.get("lost", b"\x90"), type=list[str])
        if GENERATORS in entries:
            generators.restore(msgspec.msgpack.decode(entries[GENERATORS]), self.loader_generators)

    # A script that has changed.

    def resume(self, saved: Record, load: Callable[[Entries], bool]) -> list[str] | None:
        """Have `load` read a checkpoint and `apply` entries, then let this script's edits take effect.

        Returns them in words, or None if `load` was interrupted. Call after `prepare`.
        """
        had = {key.removeprefix(STATE) for key in saved.entries if key.startswith(STATE)}
        had |= set(self._large if saved.bulk is None else saved.bulk)
        now = {name: slot.value for name, slot in self._local.items()} | self.bulk_state()
        added = {name: value for name, value in now.items() if name not in had}
        if saved.bulk is None:  # Version 1 has no found state, and has not named protected tensors.
            added = {
                n: v for n, v in added.items() if n in self.protected and not isinstance(v, torch.Tensor)
            }
        changes = self.setups.compare(saved.entries)
        with self._without_side_effects():
            copies = list(find_copies(added, [self.bulk[name] for name in self._modules if name in had]))
        unfit = {key for change in changes for key in change.unfit}
        try:
            if not load({key: data for key, data in saved.entries.items() if key not in unfit}):
                return None
        except MismatchError as error:
            if "job.ignore" not in str(error):
                error.args = (
                    f"{error}{self._way_on([*error.missing, *error.unexpected, *error.mismatched])}",
                )
            raise
        notes = []
        for change in changes:
            change.apply()
            notes += change.notes
        for copy in copies:
            copy.catch_up()
            notes.append(f"{copy.name} is new, and starts from the resumed weights")
        fresh = sorted(added.keys() - {copy.name for copy in copies})
        notes += [f"{name} is new, and starts afresh" for name in fresh]
        return notes + [f"{name} is no longer used" for name in sorted(had - now.keys())]

    def _way_on(self, names: Iterable[str]) -> str:
        found = {name.partition(".")[0] for name in names} & self.objects.keys() - self.protected.keys()
        call = f"job.ignore({', '.join(map(repr, sorted(found)))})"
        return f"\nThe job found that state by itself. `{call}` would have it start afresh." if found else ""

    # The structure of optimizers.

    def _read_structure(self) -> Structure:
        found = Structure(
            unstepped=[not o.state for o in self._stepped_by_saving],
            ddp=self.wrappers.flags(),
            large=list(self._large),
            rng_tracker=rng_tracker.is_made(),
        )
        for name, optimizer in self.optimizers():
            if added := optimizer.param_groups[self._known[id(optimizer)][1] :]:
                places = {
                    id(p): (key, i) for key, held in self._parameters().items() for i, p in enumerate(held)
                }
                found.groups[name] = [[places[id(p)] for p in g["params"] if id(p) in places] for g in added]
            found.note_gradients(name, optimizer, self.old_gradients, has_updated=optimizer in self.updated)
        return found

    def _restore_groups(self, optimizer: Optimizer, added: list[list[tuple[str, int]]]) -> None:
        held, at_first = self._parameters(), self._known[id(optimizer)][1]
        del optimizer.param_groups[at_first + len(added) :]
        present = set(optimizers.parameters(optimizer))
        for parameter in optimizer.state.keys() - present:
            if isinstance(parameter, torch.Tensor):
                del optimizer.state[parameter]
        for group in added[len(optimizer.param_groups) - at_first :]:
            if present.isdisjoint(parameters := [held[name][index] for name, index in group]):
                optimizer.add_param_group({"params": parameters})

    def _parameters(self) -> dict[str, list[Any]]:
        bare = {name: [value] for name, value in self.bulk.items() if isinstance(value, torch.Tensor)}
        return {name: flags.parameters for name, (_, flags) in self._modules.items()} | bare

    def _gradients(self) -> dict[str, dict[int, torch.Tensor]]:
        found = {}
        for name, indices in self._structure.gradients.items():
            parameters = optimizers.parameters(self.bulk[name])
            found[name] = {i: gradient for i in indices if (gradient := parameters[i].grad) is not None}
        return found

    # Sorting.

    def _sort(self, name: str, home: Any, key: Any) -> None:
        value = home[key]
        if isinstance(value, nn.Module):
            flags = self._known.get(id(value), (None, None))[1]
            if flags is None or list(map(id, flags.parameters)) != list(map(id, value.parameters())):
                self._known[id(value)] = value, (flags := ModuleFlags(value))
            self.bulk[name], self._modules[name] = value, (state := ModuleState(value), flags)
            self._local[name] = Slot(name, [state], 0, may_grow=False)
        elif isinstance(value, Optimizer):
            value = libraries.plain_optimizer(value)
            self._known.setdefault(id(value), (value, len(value.param_groups)))
            self.bulk[name], self._local[name] = (
                value,
                Slot(name, [OptimizerSettings(value)], 0, may_grow=False),
            )
        elif isinstance(value, torch.Tensor) and (
            value.requires_grad or not is_small(value, SMALL_OBJECT_BYTES)
        ):
            self.bulk[name] = value
        elif _has_bulk_kind(value):
            for inner in list(value) if isinstance(value, Mapping) else range(len(value)):
                self._sort(f"{name}.{inner}", value, inner)
        else:
            self._place(Slot(name, home, key), is_large=not _is_small_object(value))

    def _place(self, slot: Slot, *, is_large: bool) -> None:
        for table in (self.bulk, self._large, self._local):
            table.pop(slot.name, None)
        if is_large:
            self.bulk[slot.name], self._large[slot.name] = slot.as_bulk(), slot
        else:
            self._local[slot.name] = slot

    def _can_store(self, name: str, value: Any) -> bool:
        if id(value) in self._unsavable:
            return False
        if id(value) in self._known:
            return True
        try:
            self._capture({name: value})
        except Exception as error:  # Found state never stops a script.
            _log.debug("%s cannot be stored: %s", name, error)
            parameters = value.parameters() if isinstance(value, nn.Module) else ()
            if isinstance(value, Optimizer) or any(parameter.requires_grad for parameter in parameters):
                self._give_up(name, value, error)
            return False
        return True

    def _capture(self, state: Mapping[str, Any]) -> Contents:
        with self._without_side_effects():
            return capture({name: libraries.with_state(value) for name, value in state.items()})

    @contextlib.contextmanager
    def _without_side_effects(self) -> Iterator[None]:
        with training.undoing_first_steps() as stepped:
            yield
        self._stepped_by_saving += [o for o in stepped if o not in self._stepped_by_saving]


def _has_bulk_kind(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple) and not accessors(value):
        return any(map(_has_bulk_kind, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, nn.Module | Optimizer | nn.Parameter)


def _is_small_object(value: Any) -> bool:
    tensors = capture(value).source.tensors.values()
    return (
        all(info.is_whole for info in tensors) and sum(info.nbytes for info in tensors) <= SMALL_OBJECT_BYTES
    )
