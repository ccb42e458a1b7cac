"""Mixed precision by MindSpore's levels. Weights stay in float32, and are cast where they are used."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, Literal, TypeAlias, TypeVar

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from endospore.errors import UsageError
from endospore.pytorch.data.batches import map_tensors, tensors_in
from endospore.train.checks import require_choice

M = TypeVar("M", bound=nn.Module)
Level: TypeAlias = Literal["O0", "O1", "O2", "O3", "auto"]
Listed: TypeAlias = type[nn.Module] | Callable[..., Any]

_LOW = (torch.float16, torch.bfloat16)
_WHITE_MODULES = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.Linear, nn.RNNCell, nn.LSTMCell, nn.GRUCell, nn.PReLU),
)
_WHITE_FUNCTIONS = (
    *(torch.conv1d, torch.conv2d, torch.conv3d),
    *(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
    *(functional.linear, torch.matmul, torch.mm, torch.bmm, torch.outer),
    *(torch.relu, functional.relu, torch.prelu),
)
_BLACK_MODULES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.LayerNorm)

_thread = threading.local()


def get_white_list() -> list[Listed]:
    """The module types and functions that O1 runs in low precision. The list is a copy."""
    return [*_WHITE_MODULES, *_WHITE_FUNCTIONS]


def get_black_list() -> list[type[nn.Module]]:
    """The module types that O2 keeps in float32. The list is a copy."""
    return list(_BLACK_MODULES)


def auto_mixed_precision(network: M, amp_level: Level = "O0", dtype: torch.dtype = torch.float16) -> M:
    """Make a module compute in low precision, in place, and return it. Its state dict does not change.

    O0 changes nothing. O1 lowers the white list, O2 all but the black list, and O3 everything; their
    outputs return to float32. "auto" is `torch.autocast`, and its outputs may stay low.
    """
    require_choice("amp_level", amp_level, ("O0", "O1", "O2", "O3", "auto"))
    require_choice("dtype", dtype, _LOW)
    if amp_level == "O1":
        return custom_mixed_precision(network, white_list=get_white_list(), dtype=dtype)
    if amp_level in ("O2", "O3"):
        return custom_mixed_precision(network, black_list=_BLACK_MODULES * (amp_level == "O2"), dtype=dtype)
    if amp_level == "auto":
        _require_unconverted(network)
        _Forward.install(network, low=dtype, autocast=True)
    return network


def custom_mixed_precision(
    network: M,
    *,
    white_list: Iterable[Listed] | None = None,
    black_list: Iterable[type[nn.Module]] | None = None,
    dtype: torch.dtype = torch.float16,
) -> M:
    """As O1 with your own white list of module types and functions, or as O2 with your own black list."""
    require_choice("dtype", dtype, _LOW)
    if (white_list is None) == (black_list is None):
        raise UsageError("give exactly one of white_list and black_list.")
    listed: list[Any] = list(white_list or black_list or ())
    types = tuple(item for item in listed if isinstance(item, type) and issubclass(item, nn.Module))
    functions = [item for item in listed if item not in types]
    for item in functions:
        if black_list is not None or isinstance(item, type | nn.Module) or not callable(item):
            kinds = "module types" if white_list is None else "module types and torch's functions"
            raise UsageError(f"the list takes {kinds}, not {item!r:.80}.")
    _require_unconverted(network)
    if white_list is None:
        _lower_all_but(network, types, dtype, outputs=torch.float32)
    else:
        _lower_only(network, types, _with_methods(functions), dtype)
    return network


def low_precision_of(network: nn.Module) -> torch.dtype | None:
    """The low-precision dtype that the module or a submodule was converted to, or None if none was."""
    forwards = (vars(module).get("forward") for module in network.modules())
    return next((forward.low for forward in forwards if isinstance(forward, _Forward)), None)


def _require_unconverted(network: nn.Module) -> None:
    if low_precision_of(network) is not None:
        raise UsageError("this network has been converted to mixed precision already. Convert it once.")


def _lower_only(
    module: nn.Module, types: tuple[type, ...], functions: frozenset[Any], low: torch.dtype
) -> None:
    if isinstance(module, types) and not getattr(module, "inplace", False):
        _Forward.install(module, low=low, autocast=True, inputs=low, outputs=torch.float32)
        return
    # Every level watches for functions, since activation checkpointing runs a part without its parents.
    _Forward.install(module, low=low, functions=functions)
    for child in module.children():
        _lower_only(child, types, functions, low)


def _lower_all_but(
    module: nn.Module, types: tuple[type, ...], low: torch.dtype, outputs: torch.dtype
) -> None:
    if isinstance(module, types):
        _Forward.install(module, low=low, autocast=False, inputs=torch.float32, outputs=outputs)
        return
    _Forward.install(module, low=low, autocast=True, inputs=low, outputs=outputs)
    for child in module.children():
        _lower_all_but(child, types, low, outputs=low)


def _with_methods(functions: list[Any]) -> frozenset[Any]:
    """Listing `torch.matmul` also means `x.matmul(y)` and `x @ y`."""
    named = {getattr(function, "__name__", ""): function for function in functions}
    names = [name for name, function in named.items() if getattr(torch, name, None) is function]
    methods = [getattr(torch.Tensor, spelling, None) for n in names for spelling in (n, f"__{n}__")]
    return frozenset({*functions, *methods} - {None})


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return value
    return map_tensors(lambda t: t.to(dtype) if t.dtype in (torch.float32, *_LOW) else t, value)


class _Forward:
    """Replaces one module's `forward`, adding casts or autocast. A class, so that `deepcopy` rebinds it."""

    def __init__(
        self,
        forward: Callable[..., Any],
        *,
        low: torch.dtype,
        autocast: bool | None = None,
        inputs: torch.dtype | None = None,
        outputs: torch.dtype | None = None,
        functions: frozenset[Any] = frozenset(),
    ) -> None:
        self.__wrapped__ = forward  # So `inspect.signature` still shows the module's own arguments.
        self.low = low
        self._autocast, self._inputs, self._outputs, self._functions = autocast, inputs, outputs, functions

    @property
    def __code__(self) -> CodeType:
        """torch.export asks a `forward` for this."""
        code: CodeType = getattr(self.__wrapped__, "func", self.__wrapped__).__code__
        return code

    @classmethod
    def install(cls, module: nn.Module, **how: Any) -> None:
        own = vars(module).get("forward")
        if not isinstance(own, cls):  # A shared module is met twice.
            module.forward = cls(own or functools.partial(type(module).forward, module), **how)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_exporting():  # Autocast does not survive the way to ONNX.
            return self.__wrapped__(*args, **kwargs)
        if self._autocast is not None:
            with torch.autocast(_device_type((args, kwargs)), self.low, enabled=self._autocast):
                result = self.__wrapped__(*_cast(args, self._inputs), **_cast(kwargs, self._inputs))
            return _cast(result, self._outputs)
        if not self._functions or getattr(_thread, "watching", False):
            return self.__wrapped__(*args, **kwargs)
        _thread.watching = True
        try:
            with _LowFunctions(self._functions, self.low):
                return self.__wrapped__(*args, **kwargs)
        finally:
            _thread.watching = False


def _device_type(inputs: Any) -> str:
    """The device type to autocast on: that of the first input not on the CPU, or else "cpu"."""
    return next((tensor.device.type for tensor in tensors_in(inputs) if not tensor.is_cpu), "cpu")


class _LowFunctions(TorchFunctionMode):
    """Runs the listed torch functions in the low dtype, and casts their results back to float32."""

    def __init__(self, functions: frozenset[Any], low: torch.dtype) -> None:
        super().__init__()
        self._functions, self._low = functions, low

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A cast copy would take the write that was meant for the original.
        writes = kwargs.get("inplace") or kwargs.get("out") is not None
        if func not in self._functions or writes or torch.is_autocast_enabled(_device_type(args)):
            return func(*args, **kwargs)
        return _cast(func(*_cast(args, self._low), **_cast(kwargs, self._low)), torch.float32)
