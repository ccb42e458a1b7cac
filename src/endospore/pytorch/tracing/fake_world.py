"""The environment of a dry run: a fake process group for the peers, and the CPU in place of any GPU."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.optim import optimizer as optimizer_module
from torch.overrides import TorchFunctionMode
from torch.utils import flop_counter
from torch.utils.data import DataLoader, dataloader

from endospore.errors import UsageError
from endospore.pytorch.comm.group import NEW_GROUP_TAKES
from endospore.pytorch.patching import patch
from endospore.pytorch.tracing.fake_tensors import UnbackedTensorMode, Values

_aten = torch.ops.aten
_COUNTED_AS = {
    getattr(_aten, f"_scaled_dot_product_flash_attention_for_cpu{way}"): getattr(
        _aten, f"_scaled_dot_product_flash_attention{way}"
    )
    for way in ("", "_backward")
}
_CUDA_ANSWERS = {
    **dict.fromkeys(("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats")),
    **dict.fromkeys(("current_device", "memory_allocated", "max_memory_allocated"), 0),
    "is_bf16_supported": True,
}


class FakeWorld(TorchFunctionMode):
    """Changes the calls that would need a GPU or another process.

    Attributes:
        gpu: Whether PyTorch is to choose as it does on a GPU. It turns true when the script names one.
    """

    def __init__(self, tensors: UnbackedTensorMode, on_read: Callable[[], object], *, gpu: bool) -> None:
        super().__init__()
        self.gpu, self._tensors, self._on_read = gpu, tensors, on_read

    @contextlib.contextmanager
    def installed(self, rank: int, world_size: int) -> Iterator[None]:
        patches: tuple[contextlib.AbstractContextManager[Any], ...] = (
            mock.patch.dict(os.environ, _launch_variables(rank, world_size)),
            *(mock.patch.object(torch.cuda, name, answer(value)) for name, value in _CUDA_ANSWERS.items()),
            patch(dist, "init_process_group", lambda *_, **__: _join(rank, world_size)),
            patch(c10d, "_new_process_group_helper", _new_group, takes=NEW_GROUP_TAKES, called_in=c10d),
            patch(dist, "broadcast_object_list", answer(None)),
            patch(dist, "recv_object_list", _refuse_objects),
            patch(DeviceMesh, "__init__", self._with_device("device_type")),
            patch(torch.autocast, "__init__", self._with_device("device_type")),
            patch(DistributedDataParallel, "__init__", _wrap_on_cpu),
            patch(DataLoader, "_get_iterator", _load_in_this_process, called_in=DataLoader),
            patch(
                optimizer_module,
                "_get_foreach_kernels_supported_devices",
                self._foreach_devices,
                called_in=optimizer_module,
            ),
        )
        with contextlib.ExitStack() as stack:
            for one in patches:
                stack.enter_context(one)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
            with self._tensors.installed(), self:
                yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if function is torch.device:
            return function(*args, **kwargs)
        if kwargs.get("device") is not None:
            kwargs["device"] = self._device(kwargs["device"])
        if function is Tensor.to and len(args) > 1:
            args = (args[0], self._device(args[1]), *args[2:])
        elif function in (Tensor.cuda, Tensor.pin_memory):
            self.gpu |= function is Tensor.cuda
            return args[0]
        elif function in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__, Tensor.__format__):
            return self._show(function, args, kwargs)
        elif function is torch.nn.functional.scaled_dot_product_attention and self.gpu:
            # With dropout the CPU would keep all of the attention weights, which a GPU never holds.
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            kwargs.pop("dropout_p", None)
        return function(*args, **kwargs)

    def _show(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Run `tolist`, `numpy` or printing, which bypass the dispatcher. All but printing count as reads."""
        if type(args[0]) not in (Tensor, torch.nn.Parameter) or self._tensors.values(args[0]) is Values.REAL:
            return function(*args, **kwargs)
        if function not in (Tensor.__repr__, Tensor.__format__):
            self._on_read()
        with torch._C._DisableTorchDispatch():
            as_array = function in (Tensor.numpy, Tensor.__array__)
            return function(args[0] if as_array else self._tensors.stand_in(args[0]), *args[1:], **kwargs)

    def _device(self, given: Any) -> Any:
        if type(given) is int or (isinstance(given, str | torch.device) and str(given).startswith("cuda")):
            self.gpu = True
            return "cpu"
        return given

    def _with_device(self, name: str) -> Callable[..., None]:
        def initialize(original: Any, instance: Any, *args: Any, **kwargs: Any) -> None:
            original(instance, self._device(args[0] if args else kwargs.pop(name)), *args[1:], **kwargs)

        return initialize

    def _foreach_devices(self, original: Any) -> list[str]:
        return [*original(), *["cpu"] * self.gpu]


def answer(value: Any) -> Callable[..., Any]:
    """A function that ignores its arguments and returns `value`."""
    return lambda *_, **__: value


def _launch_variables(rank: int, world_size: int) -> dict[str, str]:
    place = {"RANK": rank, "WORLD_SIZE": world_size, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"} | {name: str(n) for name, n in place.items()}


def _join(rank: int, world_size: int) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore  # Importing it registers the backend.

    c10d.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)


def _new_group(original: Any, size: int, rank: int, ranks: Any, _: str, *args: Any, **kwargs: Any) -> Any:
    return original(size, rank, ranks, dist.Backend("fake"), *args, **kwargs)


def _refuse_objects(*_: Any, **__: Any) -> None:
    raise UsageError(
        "a dry run has no peer to receive objects from. That rules out a pipeline, whose stages tell each "
        "other their shapes. Play one stage's layers by themselves."
    )


def _wrap_on_cpu(original: Any, wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    kwargs.pop("device_ids", None)
    kwargs.pop("output_device", None)
    original(wrapper, module, *[None] * min(2, len(args)), *args[2:], **kwargs)


def _load_in_this_process(_: Any, loader: DataLoader[Any]) -> Any:
    with mock.patch.dict(vars(loader), num_workers=0, timeout=0, pin_memory=False, persistent_workers=False):
        return dataloader._SingleProcessDataLoaderIter(loader)


def count_flops(operator: Any, args: Any, kwargs: Any, result: Any) -> int:
    """The FLOPs of one operator by `torch.utils.flop_counter`'s formulas, or 0 if it has none."""
    packet = _COUNTED_AS.get(operator.overloadpacket, operator.overloadpacket)
    formula = flop_counter.flop_registry.get(packet)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0
