"""Parameters as MindSpore's functions pass them around: arrays that know their names."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, Self, SupportsIndex

import numpy as np

from endospore.api import live
from endospore.checkpoint.materialize import NumpyValues, materialize
from endospore.errors import UnsupportedValueError, UsageError
from endospore.tensors.assembly import Assembly, Part
from endospore.tensors.dtypes import DTYPES, Array, DType
from endospore.tensors.tensor_source import Contents, TensorRef


class Parameter(np.ndarray[Any, np.dtype[Any]]):
    """A NumPy array with a `name`. If it holds the bytes of a type that NumPy lacks, `packed` names that.

    It is made with memory of its own. Copies, slices and reshapes keep both. The three flags are carried
    along for the script to read; no checkpoint holds them.
    """

    name: str | None = None
    packed: str | None = None
    requires_grad: bool = True
    layerwise_parallel: bool = False
    parallel_optimizer: bool = True

    def __new__(
        cls,
        default_input: Any,
        name: str | None = None,
        requires_grad: bool = True,
        layerwise_parallel: bool = False,
        parallel_optimizer: bool = True,
        *,
        packed: str | None = None,
    ) -> Self:
        array, given = _as_array(default_input)
        parameter = array.copy().view(cls)
        parameter.name, parameter.packed, parameter.requires_grad = name, packed or given, requires_grad
        parameter.layerwise_parallel, parameter.parallel_optimizer = layerwise_parallel, parallel_optimizer
        if packed and (packed not in DTYPES or DTYPES[packed].carrier.itemsize != array.itemsize):
            raise UsageError(f"an array of {array.dtype} cannot hold the bytes of {packed!r}")
        return parameter

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, Parameter):
            vars(self).update(vars(source), packed=source.packed if self.dtype == source.dtype else None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from a parameter is a plain array, unless it is computed in place."""
        if array is self:
            return self
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return type(self), (np.asarray(self),), vars(self)

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)

    @property
    def data(self) -> Self:  # type: ignore[override]
        """The parameter itself, as in MindSpore. NumPy's buffer is `memoryview(parameter)`."""
        return self

    def value(self) -> Self:
        """A copy, which a later `set_data` leaves as it is."""
        return self.copy()

    def init_data(self) -> Self:
        return self

    def asnumpy(self) -> Array:
        """The same memory as a plain array, which does not know of `packed`."""
        return np.asarray(self)

    def numpy(self) -> Array:
        return self.asnumpy()

    def float(self) -> Array:
        return self.astype(np.float32)

    def half(self) -> Array:
        return self.astype(np.float16)

    def numel(self) -> int:
        return self.size

    def clone(self, init: Literal["same", "zeros", "ones"] | builtins.float = "same") -> Self:
        twin = self.copy()
        if isinstance(init, str) and init not in ("same", "zeros", "ones"):
            raise UsageError(f"init must be 'same', 'zeros', 'ones' or a number, not {init!r}")
        if init != "same":
            twin.fill({"zeros": 0, "ones": 1}[init] if isinstance(init, str) else init)
        return twin

    def set_data(self, data: Any) -> Self:
        """Overwrite the values in place, cast to this parameter's type. The shapes must be equal."""
        array, packed = _as_array(data)
        if array.shape != self.shape and (array.ndim or self.size != 1):
            raise UsageError(
                f"{self.name!r} has the shape {self.shape}, and cannot take data of the shape {array.shape}. "
                "Put a new Parameter in its place."
            )
        if packed not in (None, self.packed) or (self.packed and array.dtype != self.dtype):
            raise UsageError(f"{packed or array.dtype} cannot be cast to {self.packed or self.dtype}")
        self[...] = array.astype(self.dtype, copy=False)
        return self


def Tensor(input_data: Any, dtype: Any = None) -> Parameter:
    """A `Parameter` with no name. `dtype` is NumPy's, or its name."""
    tensor = Parameter(input_data)
    return tensor if dtype is None else tensor.astype(dtype, copy=False)  # type: ignore[return-value]


def _as_array(value: Any) -> tuple[Array, str | None]:
    """An array, a number or a torch tensor as a plain array, and the type that it is the bytes of, if any."""
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        value = read_parameters(captured({"tensor": value}))["tensor"]
    return np.asarray(value), value.packed if isinstance(value, Parameter) else None


class _Parameters(NumpyValues):
    def tensor(self, array: Array, dtype: DType, kind: str) -> Any:
        parameter = super().tensor(array, dtype, kind).view(Parameter)
        parameter.packed = dtype.name if dtype.kind == "opaque" else None
        return parameter


def read_parameters(flat: Contents) -> dict[str, Any]:
    """Read a flat checkpoint into a dict of named `Parameter`s. Strings stay strings."""
    found: dict[str, Any] = materialize(flat, _Parameters())
    for name, value in found.items():
        if isinstance(value, Parameter):
            found[name] = value = value.view()  # Tied tensors are one array, and each has a name.
            value.name = name
    return found


def packed_types(values: Mapping[str, Any]) -> dict[str, DType]:
    return {k: DTYPES[v.packed] for k, v in values.items() if isinstance(v, Parameter) and v.packed}


def with_types(contents: Contents, types: Mapping[str, DType]) -> Contents:
    """Relabel the tensors of a captured flat dict that hold a packed type's bytes with that type."""
    source = contents.source
    stored = {contents.tree[name].name: dtype for name, dtype in types.items()}
    tensors = {
        name: replace(info, dtype=stored.get(name, info.dtype)) for name, info in source.tensors.items()
    }
    return replace(contents, source=Assembly(tensors, {name: [Part(source, name)] for name in tensors}))


def is_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def module_tensors(module: Any) -> dict[str, Any]:
    """A module's state, under the names that it would have without wrappers such as DDP."""
    from endospore.pytorch.state.modules import ModuleStates

    state, clean = ModuleStates(module).of(module)
    return {clean(key): value for key, value in state.items()}


def named(item: Any) -> tuple[str | None, Any]:
    """The name, if any, and the data of one item of a list of parameters."""
    if isinstance(item, Mapping) and item.keys() >= {"name", "data"}:
        return item["name"], item["data"]
    if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str):
        return item[0], item[1]
    return getattr(item, "name", None), item


def captured(values: Mapping[str, Any]) -> Contents:
    """Capture a flat dict of arrays or tensors. Raises `UnsupportedValueError` for any other value."""
    contents = live.capture(dict(values))
    if odd := [name for name, value in contents.tree.items() if type(value) is not TensorRef]:
        raise UnsupportedValueError(f"{odd[0]!r} is not an array or a tensor", name=odd[0])
    return with_types(contents, packed_types(values))
