"""Intercepting each matrix product with its operands, and finding the module that it belongs to."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from endospore.pytorch.intercept import intercept

_aten = torch.ops.aten
# Compiled code calls the forms with `out`.
OPERATORS = [
    getattr(packet, form)
    for packet in (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm)
    for form in ("default", "out")
]
_MODULE_CALL = nn.Module._call_impl.__code__


class Product(NamedTuple):
    """`result` should be `alpha * left @ right + beta * bias`. `again` has the kernel repeat it."""

    name: str
    left: torch.Tensor
    right: torch.Tensor
    bias: torch.Tensor | None
    alpha: float
    beta: float
    result: torch.Tensor
    again: Callable[[], torch.Tensor]


class _Reentry(threading.local):
    inspecting = False


@contextlib.contextmanager
def watch(inspect: Callable[[Product], object]) -> Iterator[None]:
    """Call `inspect` after each product of dense floating-point matrices, forward or backward."""
    state = _Reentry()

    def interceptor(operator: Any, run: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = run(*args, **kwargs)
        if state.inspecting or not _is_checkable(args, result, kwargs.get("out")):
            return result

        def again() -> Any:
            return run(*args, **kwargs | ({"out": torch.empty_like(result)} if "out" in kwargs else {}))

        beta = kwargs.get("beta", 1)
        bias = args[0] if len(args) == 3 and beta else None
        state.inspecting = True
        try:
            with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
                inspect(
                    Product(
                        operator._opname,
                        args[-2],
                        args[-1],
                        bias,
                        kwargs.get("alpha", 1),
                        beta,
                        result,
                        again,
                    )
                )
        finally:
            state.inspecting = False
        return result

    with intercept(OPERATORS, interceptor):
        yield


def _is_checkable(operands: tuple[torch.Tensor, ...], result: torch.Tensor, out: torch.Tensor | None) -> bool:
    if not result.is_floating_point() or result.is_meta or not (result.numel() and operands[-1].numel()):
        return False
    if result.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    if any(operand.layout is not torch.strided or operand.is_nested for operand in operands):
        return False
    return out is None or out.data_ptr() != operands[0].data_ptr()  # Or the bias has been overwritten.


def uses_short_floats(device: torch.device) -> float:
    """The rounding error allowed for float32 products if TF32 or bfloat16 kernels are enabled, and else 0."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return {"tf32": 2.0**-9, "bf16": 2.0**-6}.get(backend.matmul.fp32_precision, 0.0)


class ModuleLocator:
    """Remembers the module behind each product of a forward pass, for its products in the backward pass."""

    def __init__(self) -> None:
        self._modules: dict[int, nn.Module | None] = {}

    def here(self) -> tuple[nn.Module | None, bool]:
        """The module of the product being computed, and whether this is its backward pass."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code is not _MODULE_CALL:
            frame = frame.f_back
        node = torch._C._current_autograd_node()
        if node is not None and (frame is None or not torch.is_grad_enabled()):
            return self._modules.get(node._sequence_nr()), True
        module = frame.f_locals["self"] if frame else None
        self._modules[torch._C._autograd._get_sequence_nr() - 1] = module
        return module, False
