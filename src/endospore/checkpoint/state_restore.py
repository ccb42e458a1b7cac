"""Loads a tree and its source into a live state. `pytorch/state` adds torch's objects."""

from __future__ import annotations

import operator
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Set
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from endospore.checkpoint import objects
from endospore.checkpoint.building import ValueBuilder, holds_only_dicts
from endospore.checkpoint.compare import are_equal
from endospore.checkpoint.load_report import LoadReport, likely_rename, mismatch_error
from endospore.checkpoint.materialize import materialize
from endospore.checkpoint.selection import Selection
from endospore.checkpoint.state_capture import array_identity
from endospore.checkpoint.stateful import Accessors, accessors
from endospore.errors import CheckpointError, UsageError
from endospore.tensors import dtypes, tree
from endospore.tensors.dtypes import Array, DType
from endospore.tensors.lazy import cached_property
from endospore.tensors.region import Region
from endospore.tensors.tensor_source import Contents, Read, TensorInfo, TensorRef, plan_reads, require_cover
from endospore.tensors.threads import for_each

ABSENT: Any = object()
_BOUNCE_BYTES = 8 << 20
_PARTLY_LOADED = "The state is now partly loaded; load another checkpoint before using it."


class Restore(ValueBuilder):
    """One load into a live state: call `plan`, `check` and `apply`, or `run` for all three.

    Only `apply` changes the state. `missing`, `unexpected`, `mismatched` and `cast` collect what `plan`
    finds.
    """

    def __init__(
        self, contents: Contents, selection: Selection | None = None, *, strict: bool = True
    ) -> None:
        self.contents = contents
        self.source = contents.source
        self.format = contents.format
        #: What messages call the checkpoint.
        self.path = contents.source.origin
        self.strict = strict
        self.selection = selection or Selection()
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self.cast: list[str] = []
        self.mismatched: dict[str, str] = {}
        #: How often a saved node of each name has been used. Two paths can have the same dotted name.
        self.used: defaultdict[str, int] = defaultdict(int)
        #: What to do, in order, once the tensors have been read.
        self.steps: list[tuple[str, Callable[[], object]]] = []
        self._tree = self.selection.apply(contents.tree)
        self._left_out = self.selection.left_out(contents.tree)
        self._passed_over: list[str] = []
        self._reads: list[Read] = []
        self._bounces: list[Callable[[], None]] = []
        #: For each live tensor, by its identity: its first name, and the stored tensor that fills it.
        self._filled: dict[Hashable, tuple[str, str]] = {}
        self._made: dict[TensorRef, Any] = {}

    # Planning

    def plan(self, state: Any) -> None:
        """Match a live state against the checkpoint, and queue the reads and assignments."""
        if self.visit(state, self._tree, "") is not state:
            raise UsageError(f"a state of type {type(state).__name__} cannot be changed. Put it in a dict.")
        if not self.used[""]:
            self.unexpected += self._unused(self._tree, "")

    def visit(self, live: Any, saved: Any, name: str) -> Any:
        """Plan to restore one node. Returns what should take its place: usually the node itself."""
        if isinstance(live, np.ndarray) and live.flags.writeable:
            return self._array(live, saved, name)
        if type(live) not in tree.SCALARS and (access := accessors(live)):
            self.stateful(access, saved, name)
            return live
        if isinstance(live, Mapping | list | tuple | deque) and (self.holds_state(live) or not name):
            return self._container(live, saved, name)
        if (held := objects.attributes(live)) is not None and self._goes_by_attribute(
            live, held, saved, name
        ):
            return self._attributes(live, held, saved, name)
        return self._plain(live, saved, name)

    def holds_state(self, live: Any, depth: int = 0) -> bool:
        """Whether a value contains a tensor or a stateful object. One that does not is replaced whole."""
        if type(live) in tree.SCALARS:
            return False
        if depth > tree.MAX_DEPTH:
            raise UsageError(f"the state is nested more than {tree.MAX_DEPTH} deep. Does it contain itself?")
        if self.is_tensor(live) or accessors(live):
            return True
        if (held := objects.attributes(live)) is not None:
            live = held
        values = live.values() if isinstance(live, Mapping) else live
        if not isinstance(live, Mapping | list | tuple | deque) or tree.is_flat(values):
            return False
        return any(self.holds_state(value, depth + 1) for value in values)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, np.ndarray)

    def child(self, saved: Any, key: Any, name: str) -> Any:
        """The saved node for the item `key` of a live container, or `ABSENT`.

        It is looked up in `saved`, and then by its dotted `name`, so that a flat file can fill a nested
        state.
        """
        if type(saved) in tree.MAPPINGS and key in saved:
            return saved[key]
        if type(saved) in tree.SEQUENCES and type(key) is int and 0 <= key < len(saved):
            return saved[key]
        return self._by_name.get(name, ABSENT)

    def saved_under(self, name: str) -> dict[str, Any]:
        """The saved tensors and values whose names lie under this one, by the rest of their names."""
        prefix = f"{name}." if name else ""
        return {
            full.removeprefix(prefix): node for full, node in self._units.items() if full.startswith(prefix)
        }

    @cached_property
    def _units(self) -> dict[str, Any]:
        return {tree.name_of(path): node for path, node in tree.units(self._tree, tree.is_composite_tensor)}

    @cached_property
    def _by_name(self) -> dict[str, Any]:
        return dict(tree.nodes(self._tree))

    def found(self, saved: Any, name: str) -> bool:
        """Return whether `saved` is present, and mark it as used or record `name` as missing."""
        if saved is not ABSENT:
            self.used[name] += 1
        else:
            (self.missing if self.is_wanted(name) else self._passed_over).append(name)
        return saved is not ABSENT

    def is_wanted(self, name: str) -> bool:
        """Whether `select` includes this name, so that its absence counts as missing."""
        return name not in self._left_out and self.selection.wants(name)

    def _changes(self, live: Any, saved: Any, name: str) -> dict[Any, Any]:
        """Plan to restore a container's items. Returns those that are to be replaced."""
        prefix, changes = f"{name}." if name else "", {}
        for key, value in live.items() if isinstance(live, Mapping) else enumerate(live):
            stored = key if type(key) in (str, int) else objects.symbol_of(key) or key
            child_name = f"{prefix}{stored}"
            new = self.visit(value, self.child(saved, stored, child_name), child_name)
            if new is not value:
                changes[key] = new
        return changes

    def _goes_by_attribute(self, live: Any, held: dict[str, Any], saved: Any, name: str) -> bool:
        """Whether a namespace or a dataclass is matched as a dict is, and not replaced whole."""
        if saved is ABSENT:
            return bool(held)
        return type(saved) in tree.MAPPINGS and (
            not name or self.holds_state(live) or self._is_partly_selected(name)
        )

    def _attributes(self, live: Any, held: dict[str, Any], saved: Any, name: str) -> Any:
        changes = self._changes(held, saved, name)
        if changes and name and objects.is_frozen(live):
            return objects.instance(type(live), held | changes)
        self.steps.append((name, partial(objects.assign, live, changes)))
        return live

    def _container(self, live: Any, saved: Any, name: str) -> Any:
        changes = self._changes(live, saved, name)
        if type(saved) in tree.SEQUENCES and tree.is_flat(saved) and len(saved) == len(live):
            self.used[name] += 1
        if changes and isinstance(live, tuple):
            items = [changes.get(index, value) for index, value in enumerate(live)]
            return type(live)._make(items) if hasattr(live, "_make") else tuple(items)
        if changes and not isinstance(live, MutableMapping | list | deque):
            return {**live, **changes}
        self.steps += [(name, partial(operator.setitem, live, key, new)) for key, new in changes.items()]
        return live

    def _plain(self, live: Any, saved: Any, name: str) -> Any:
        if isinstance(live, dict) and live and (saved is ABSENT or self._is_partly_selected(name)):
            return self._container(live, saved, name)  # its items may be there, if only under flat names
        if self._was_empty(live, saved) or not self.found(saved, name):
            return live
        value = self.build(saved, live, name)
        changeable = isinstance(live, dict | list) or (
            objects.attributes(live) is not None and not objects.is_frozen(live)
        )
        if changeable and type(live) is type(value) and value is not live:
            self.steps.append((name, partial(_refill, live, value)))  # others may hold this container
            return live
        return value

    def _was_empty(self, live: Any, saved: Any) -> bool:
        """Whether a value is absent only because DCP has no way to store an empty dict."""
        return saved is ABSENT and self.format == "dcp" and holds_only_dicts(live)

    def _is_partly_selected(self, name: str) -> bool:
        return any(other.startswith(f"{name}.") for other in self._left_out)

    def stateful(self, access: Accessors, saved: Any, name: str) -> None:
        """Plan to call an object's `load_state_dict` with all that was saved for it. Nothing is compared."""
        if saved is ABSENT and self.format == "dcp" and self._was_empty(access.get(), saved):
            return
        if not self.found(saved, name):
            return
        if access.set is None:
            raise UsageError(f"{name or 'the state'!r} has `state_dict` but no `load_state_dict`")
        value = self.build(saved, access.get() if self.needs_template(saved) else None, name)
        self.steps.append((name, partial(access.set, value)))

    def cannot_build(self, name: str, problem: str) -> None:
        if self.strict:
            self.mismatched[name] = problem
        else:
            self.missing.append(name)

    def read_now(self, saved: Any) -> Any:
        """Build the value of a saved node and read its tensors at once, without waiting for `apply`."""
        return materialize(tree.canonical(replace(self.contents, tree=saved)), self.values)

    def new_tensor(self, saved: TensorRef | tree.ObjectNode, template: Any, name: str) -> Any:
        """Allocate a dense tensor that `apply` will fill. Any other kind is read at once."""
        if isinstance(saved, tree.ObjectNode):
            return self.read_now(saved)
        if saved not in self._made:
            info = self.source.tensors[saved.name]
            require_cover(self.source, saved.name, info.region)
            array = np.empty(info.shape, info.dtype.carrier)
            self.read_into(array, saved.name, info.region)
            self._made[saved] = self.values.tensor(array, info.dtype, saved.kind)
        return self._made[saved]

    def _array(self, live: Array, saved: Any, name: str) -> Array:
        dtype = dtypes.from_numpy(live.dtype)
        info = self.match(saved, name, dtype, live.shape, array_identity(live))
        if info and dtype:
            if (
                dtype.carrier == info.dtype.carrier
                and dtype.numpy == info.dtype.numpy
                and live.dtype.isnative
            ):
                self.read_into(np.asarray(live).view(dtype.carrier), saved.name, info.region)
            else:
                seen_as = info.dtype.numpy
                self.bounce(saved.name, info.region, lambda at, part: _assign(live, at, part.view(seen_as)))
        return live

    def match(
        self,
        saved: Any,
        name: str,
        dtype: DType | None,
        shape: tuple[int, ...],
        identity: Hashable,
        *,
        widen: bool = False,
    ) -> TensorInfo | None:
        """Compare a live tensor with the saved node, and return the saved `TensorInfo` if it is to be read.

        Returns None, and records why, if it is missing or does not fit. Of live tensors with one `identity`,
        only the first is read. With `widen`, a cast that changes no value is allowed in a strict load.
        """
        if not self.found(saved, name):
            return None
        if type(saved) is not TensorRef:
            self.mismatched[name] = f"a {kind_of(saved)} in the checkpoint, a tensor here"
            return None
        info = self.source.tensors[saved.name]
        if info.shape != shape:
            self.mismatched[name] = f"shape {info.shape} in the checkpoint, {tuple(shape)} here"
            return None
        as_bytes = info.dtype.kind == "opaque" and dtype and dtype.name == info.dtype.carrier.name
        if (
            info.dtype is not dtype
            and not as_bytes
            and not (widen and self.strict and dtypes.is_wider(dtype, info.dtype))
        ):
            castable = dtype is not None and dtypes.can_cast(info.dtype, dtype)
            if self.strict or not castable:
                advice = " (strict=False casts it)" if castable else ""
                self.mismatched[name] = f"{info.dtype} in the checkpoint, {dtype} here{advice}"
                return None
            self.cast.append(name)
        if identity is None or identity not in self._filled:
            self._filled[identity] = name, saved.name
            return info
        first, stored = self._filled[identity]  # tied to one that is read already
        if stored != saved.name and not are_equal(self.source, stored, saved.name):
            if self.strict:
                self.mismatched[name] = f"tied to {first!r} here, but they differ in the checkpoint"
            else:
                self.unexpected.append(name)
        return None

    def read_into(self, out: Array, stored: str, region: Region) -> None:
        """Plan to read a region straight into host memory."""
        self._reads += plan_reads(self.source, stored, out, region)

    def bounce(self, stored: str, region: Region, deliver: Callable[[Region, Array], object]) -> None:
        """Plan to read a region through a small host buffer, as a cast or a device needs.

        `deliver` is called with each piece's place in the region and its values, from any thread.
        """
        dtype = self.source.tensors[stored].dtype
        require_cover(self.source, stored, region)

        def carry(piece: Region) -> None:
            part = np.empty(piece.shape, dtype.carrier)
            self.source.read(plan_reads(self.source, stored, part, piece))
            deliver(piece.relative_to(region), part)

        self._bounces += [partial(carry, piece) for piece in region.split(_BOUNCE_BYTES // dtype.itemsize)]

    def _unused(self, saved: Any, name: str) -> Iterator[str]:
        """Yield the names, at and under a saved node, that no live value has used."""
        branch, is_record = tree.children(saved), type(saved) is tree.ObjectNode
        if branch is None or (
            is_record and name and not any(self.used[n] for n, _ in tree.nodes(saved, name))
        ):
            if is_record or type(saved) not in tree.MAPPINGS:
                yield name
            return
        for key, child in branch:
            if claims := self.used.get(child_name := tree.join(name, key)):
                self.used[child_name] = claims - 1
            else:
                yield from self._unused(child, child_name)

    # Deciding and applying

    def ignore_unexpected(self, others: Set[str]) -> None:
        """Drop from `unexpected` the names at or under `others`, such as another pipeline stage's layers."""
        self.unexpected = [name for name in self.unexpected if others.isdisjoint(tree.prefixes(name))]

    def check(self) -> None:
        """Raise `MismatchError` unless the plan may be applied."""
        if self.mismatched or (self.strict and (self.missing or self.unexpected)):
            missing, unexpected = (self.missing, self.unexpected) if self.strict else ([], [])
            rename = likely_rename(missing or self._passed_over, unexpected)
            raise mismatch_error(missing, unexpected, self.mismatched, rename, path=self.path)

    def apply(self) -> LoadReport:
        """Read the tensors and assign the values. An error from here on leaves the state partly loaded."""
        try:
            self.source.read(self._reads)
            for_each(lambda carry: carry(), self._bounces)
        except CheckpointError as error:
            error.args = (f"{error}. {_PARTLY_LOADED}",)
            raise
        for name, step in self.steps:
            try:
                step()
            except Exception as error:
                message = f"{name or 'the state'!r} refused what was saved: {error!r}. {_PARTLY_LOADED}"
                raise CheckpointError(message, path=self.path) from error
        return LoadReport(tuple(self.missing), tuple(self.unexpected), tuple(self.cast))

    def run(self, state: Any) -> LoadReport:
        self.plan(state)
        self.check()
        return self.apply()


def kind_of(saved: Any) -> str:
    """What a message calls a saved node."""
    if tree.is_composite_tensor(saved):
        return f"{saved.kind} tensor"
    if type(saved) is tree.ObjectNode:
        return repr(saved.class_name)[:200]
    return {TensorRef: "dense tensor"}.get(type(saved)) or getattr(saved, "kind", type(saved).__name__)


def _assign(live: Array, region: Region, part: Array) -> None:
    live[region.index] = part.astype(live.dtype)


def _refill(live: Any, value: Any) -> None:
    if not isinstance(live, dict | list):
        getattr(live, "__dict__", {}).clear()
        objects.assign(live, objects.attributes(value) or {})
        return
    live.clear()
    (live.update if isinstance(live, dict) else live.extend)(value)
