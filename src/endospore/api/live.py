"""Picks the torch or the NumPy-only way to capture, restore and build a state.

A process that has not imported torch has no torch objects, so saving and loading there never import it.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from endospore.checkpoint import state_capture as plain
from endospore.checkpoint.materialize import NumpyValues
from endospore.checkpoint.save_group import SaveGroup, installed_save_group
from endospore.checkpoint.selection import Selection
from endospore.checkpoint.state_restore import Restore
from endospore.errors import UsageError
from endospore.formats.options import Options
from endospore.tensors.dtypes import Array, DType
from endospore.tensors.lazy import cached_property
from endospore.tensors.tensor_source import Contents
from endospore.tensors.tree import ObjectNode, Symbol, is_composite_tensor

Arrays: TypeAlias = Literal["torch", "numpy"] | None


def capture(state: Any) -> Contents:
    """Describe a live state as a tree and a `LiveSource`, without copying its tensors."""
    if "torch" not in sys.modules:
        return plain.capture(state)
    from endospore.pytorch.state.capture import capture

    return capture(state)


def restorer(contents: Contents, selection: Selection, *, strict: bool) -> Restore:
    """The object that will load `contents` into a live state."""
    if "torch" not in sys.modules:
        return Restore(contents, selection, strict=strict)
    from endospore.pytorch.state.restore import TorchRestore

    return TorchRestore(contents, selection, strict=strict)


def current_save_group(*, local: bool = False) -> SaveGroup:
    """The ranks that take part in a collective save or load.

    That is this process alone with `local`, else the group that a `Job` has installed, else the ranks of the
    default process group, if there is one.
    """
    if local:
        return SaveGroup.alone()
    if group := installed_save_group():
        return group
    if "torch" not in sys.modules:
        return SaveGroup.alone()
    from endospore.pytorch.comm.default_save_group import default_save_group

    return default_save_group()


def as_this_rank(options: Options, group: SaveGroup | None = None) -> Options:
    """Return `options` set to read this rank's own values, wherever the saving ranks differed.

    The rank is counted in `group` if that has several ranks, and otherwise in the current save group.
    """
    group = group if group and group.size > 1 else current_save_group()
    return replace(options, reader=(group.ranks.index(group.rank), group.size))


def values(arrays: Arrays) -> NumpyValues:
    """The factory of loaded values for the `arrays=` argument of `load` and `open`."""
    if arrays not in (None, "torch", "numpy"):
        raise UsageError(f"arrays must be 'torch', 'numpy', or None for each as it was saved; got {arrays!r}")
    return NumpyValues() if arrays == "numpy" else _LazyTorchValues(always=arrays == "torch")


class _LazyTorchValues(NumpyValues):
    """Imports torch at the first value that needs it."""

    def __init__(self, *, always: bool) -> None:
        self._always = always

    def tensor(self, array: Array, dtype: DType, kind: str) -> Any:
        if kind == "array" and not self._always:
            return super().tensor(array, dtype, kind)
        return self._torch.tensor(array, dtype, "tensor")

    def symbol(self, symbol: Symbol) -> Any:
        is_torchs = symbol.kind in ("dtype", "device", "constant")
        return self._torch.symbol(symbol) if is_torchs else super().symbol(symbol)

    def record(self, record: ObjectNode) -> Any:
        return self._torch.record(record) if is_composite_tensor(record) else super().record(record)

    @cached_property
    def _torch(self) -> NumpyValues:
        from endospore.pytorch.state.tensors import TorchValues

        return TorchValues()
