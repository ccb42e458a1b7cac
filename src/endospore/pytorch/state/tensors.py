"""torch tensors as NumPy arrays and back, without copying, for every dtype."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from endospore.checkpoint.materialize import NumpyValues
from endospore.errors import CheckpointError
from endospore.pytorch.state import composite
from endospore.tensors.dtypes import DTYPES, Array, DType
from endospore.tensors.tree import ObjectNode, Symbol, is_composite_tensor

_TO_TORCH: dict[DType, torch.dtype] = {
    dtype: found
    for name, dtype in DTYPES.items()
    if isinstance(found := getattr(torch, name, None), torch.dtype)
}
FROM_TORCH = {found: dtype for dtype, found in _TO_TORCH.items()}
#: For the dtypes that NumPy lacks, the torch dtype that carries their bits, and the way back.
_CARRIERS = {t: getattr(torch, d.carrier.name) for d, t in _TO_TORCH.items() if d.carrier.name != d.name}
_CARRIED = {FROM_TORCH[dtype]: dtype for dtype in _CARRIERS}
_DLPACK = torch.Tensor.__dlpack__
_LAZY = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)


def torch_dtype(dtype: DType) -> torch.dtype:
    """torch's dtype, or that of the carrier for a type that torch lacks."""
    return _TO_TORCH.get(dtype) or _TO_TORCH[DTYPES[dtype.carrier.name]]


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, outside autograd and in the carrier dtype."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor.view(_CARRIERS[tensor.dtype]) if tensor.dtype in _CARRIERS else tensor


def as_array(tensor: torch.Tensor) -> Array:
    """The memory of a CPU tensor, in its carrier dtype.

    This goes through DLPack because `Tensor.numpy` marks the storage as never to be resized, which
    would break FSDP and offloading later on. A job does not count the array among the script's aliases.
    """
    exporter: Any = SimpleNamespace(__dlpack__=MethodType(_DLPACK, as_bits(tensor)))
    with torch._C.DisableTorchFunction():  # A mode, as a default device is, would call the job's hook.
        return np.from_dlpack(exporter)


def as_tensor(array: Array, dtype: DType) -> torch.Tensor:
    """The memory of an array in a carrier dtype, as a tensor of the type that it carries."""
    tensor = torch.from_numpy(array)
    return tensor.view(_CARRIED[dtype]) if dtype in _CARRIED else tensor


def is_in_host_memory(tensor: torch.Tensor) -> bool:
    """Whether `as_array` shows its values. A lazy conjugate or negation is not in its memory."""
    return tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg()


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same view of the same memory; None for those with no memory."""
    address = tensor.data_ptr()
    if not address or not tensor.numel():
        return None
    if is_in_host_memory(tensor):
        return address, tensor.shape, tensor.stride(), tensor.dtype
    return (
        address,
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        tensor.is_conj(),
        tensor.is_neg(),
    )


def obstacle(tensor: torch.Tensor) -> str | None:
    """Why a tensor can be neither saved nor filled as one dense array, if there is a reason."""
    if isinstance(tensor, _LAZY):
        return "belongs to a lazy module that has not run yet. Call the module once first."
    if tensor.is_meta:
        return "is on the meta device, and has no memory. Materialise it first, as `to_empty` does."
    if tensor.layout is not torch.strided or tensor.is_nested:
        return f"has the layout {tensor.layout}, which cannot be stored. Use its dense parts."
    if tensor.dtype not in FROM_TORCH:
        return f"has the dtype {tensor.dtype}, which cannot be stored."
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, a kind of tensor that cannot be stored. Use its plain parts."
    return None


def version(tensor: torch.Tensor) -> int:
    """A count of the tensor's in-place changes. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


class TorchValues(NumpyValues):
    """Stored leaves as torch's objects. What was saved as a NumPy array stays one."""

    def tensor(self, array: Array, dtype: DType, kind: str) -> Any:
        return super().tensor(array, dtype, kind) if kind == "array" else as_tensor(array, dtype)

    def symbol(self, symbol: Symbol) -> Any:
        if symbol.kind == "dtype" and isinstance(found := vars(torch).get(symbol.name), torch.dtype):
            return found
        if symbol.kind == "constant" and (constant := _constants().get(symbol.name)) is not None:
            return constant
        if symbol.kind not in ("dtype", "device", "constant"):
            return super().symbol(symbol)
        if symbol.kind == "device":
            with contextlib.suppress(RuntimeError):
                return torch.device(symbol.name)
        raise CheckpointError(f"this release of torch has no {symbol.kind} {symbol.name!r:.80}")

    def record(self, record: ObjectNode) -> Any:
        return composite.put_together(record) if is_composite_tensor(record) else super().record(record)


def _constants() -> dict[str, Any]:
    """The layouts, quantization schemes and tensor types that `torch.load(weights_only=True)` knows."""
    found = {n: v for n, v in vars(torch).items() if isinstance(v, torch.layout | torch.qscheme)}
    types: list[Any] = [torch.Tensor, *torch._tensor_classes]
    return found | {f"{kind.__module__}.{kind.__name__}".removeprefix("torch."): kind for kind in types}
