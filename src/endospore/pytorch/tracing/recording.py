"""Recording the initialization of meta tensors, so that it can be replayed on any slice of them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from endospore.errors import UsageError
from endospore.pytorch.patching import patch

_RANDOM = {"uniform_", "normal_", "bernoulli_", "exponential_", "log_normal_", "cauchy_", "random_"}
_OVERWRITING = {*_RANDOM, "fill_", "zero_", "copy_"}


@dataclass(frozen=True)
class InitOp:
    """An elementwise operation on the elements `first` to `stop` of a tensor, counted in C order."""

    operator: Any
    first: int
    stop: int
    #: Numbers, and flat tensors with one value for each of those elements.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def replay(self, block: torch.Tensor, offset: int, generator: torch.Generator) -> None:
        """Apply the operation to a flat block that holds the tensor's elements from `offset` on."""
        low, high = max(self.first, offset), min(self.stop, offset + len(block))
        if low < high:
            part = slice(low - self.first, high - self.first)
            args = [a[part] if isinstance(a, torch.Tensor) and a.ndim else a for a in self.args]
            draws = {"generator": generator} if self.operator.overloadpacket.__name__ in _RANDOM else {}
            self.operator(block[low - offset : high - offset], *args, **self.kwargs | draws)


@contextlib.contextmanager
def recording(tensors: Mapping[str, torch.Tensor]) -> Iterator[dict[str, list[InitOp]]]:
    """Record in-place operations on these meta tensors, and yield each tensor's list by its name.

    On exit, a tensor's list is emptied if the operations leave any of its elements without a value.
    """
    recorder = _Recorder(tensors)
    takes = "tensor", "mean", "std", "a", "b"
    truncated = patch(nn.init, "_no_grad_trunc_normal_", _truncated_normal, takes=takes, called_in=nn.init)
    with truncated, _NotMeta(), recorder, torch.no_grad():
        yield recorder.writes
    for name, writes in recorder.writes.items():
        decided = 0
        for write in sorted(writes, key=lambda write: write.first):
            if write.first <= decided and write.operator.overloadpacket.__name__ in _OVERWRITING:
                decided = max(decided, write.stop)
        if decided < tensors[name].numel():
            writes.clear()


class _Recorder(TorchDispatchMode):
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.writes: dict[str, list[InitOp]] = {name: [] for name in tensors}
        self._names = {tensor.untyped_storage(): name for name, tensor in tensors.items()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        in_place = func._schema.is_mutable and "out" not in kwargs
        target = args[0] if in_place else kwargs.get("out")
        if isinstance(target, torch.Tensor) and (name := self._names.get(target.untyped_storage())):
            kind, rest = func.overloadpacket.__name__, args[1:]
            elementwise = kind in _OVERWRITING or torch.Tag.pointwise in func.tags
            unknown = any(isinstance(a, torch.Tensor) and a.is_meta for a in rest)
            if unknown or not (in_place and elementwise and target.is_contiguous()):
                raise UsageError(
                    f"{name!r} is initialised by {kind}, which cannot be done one part at a time. Use "
                    "elementwise operations with numbers or real tensors, or build the layer on the CPU."
                )
            flat = [
                a.cpu().expand(target.shape).reshape(-1) if isinstance(a, torch.Tensor) and a.ndim else a
                for a in rest
            ]
            first = int(target.storage_offset())
            if kind in _OVERWRITING and target.nbytes == target.untyped_storage().nbytes():
                self.writes[name].clear()
            self.writes[name].append(InitOp(func, first, first + target.numel(), tuple(flat), kwargs))
            return target
        return func(*args, **kwargs)


class _NotMeta(TorchFunctionMode):
    """Makes `is_meta` read as False, since some functions of `nn.init` silently skip meta tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is torch.Tensor.is_meta:
            return False
        return func(*args, **kwargs or {})


def _truncated_normal(
    _: Any, tensor: torch.Tensor, mean: float, std: float, a: float, b: float, generator: Any = None
) -> torch.Tensor:
    """`trunc_normal_` by the inverse CDF. torch's rejection sampling needs real values."""
    low, high = (math.erf((bound - mean) / std / math.sqrt(2)) for bound in (a, b))
    return tensor.uniform_(low, high).erfinv_().mul_(std * math.sqrt(2)).add_(mean).clamp_(a, b)
