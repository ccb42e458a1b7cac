"""A tensor source over live torch tensors, on any device."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from endospore.checkpoint.state_capture import LiveSource
from endospore.pytorch import devices
from endospore.pytorch.state.dtensor import is_dtensor, local_tensor
from endospore.pytorch.state.readback import Later, Readback
from endospore.pytorch.state.tensors import as_array, as_bits, as_tensor, is_in_host_memory, version
from endospore.tensors.dtypes import Array
from endospore.tensors.memory import MemorySource
from endospore.tensors.tensor_source import Read

_frozen: list[weakref.ref[TorchSource]] = []


class TorchSource(LiveSource):
    """Tensors in host memory are read as arrays. Those on a CUDA device are copied on a side stream."""

    def __init__(self) -> None:
        super().__init__()
        self._live: dict[str, torch.Tensor] = {}
        self._elsewhere: dict[str, torch.Tensor] = {}
        self._versions: dict[str, int] = {}
        self._updated: list[Optimizer] = []  # The fused ones that have begun an update since `freeze`.
        self._ready: dict[torch.device, torch.cuda.Event] = {}

    def add(self, name: str, tensor: torch.Tensor, local: torch.Tensor) -> None:
        self._live[name] = tensor
        if is_in_host_memory(local):
            self.arrays[name] = as_array(local)
        else:
            self._elsewhere[name] = local.detach()

    def local(self, name: str) -> torch.Tensor:
        """The live tensor behind a name, detached: for a DTensor, this rank's part of it."""
        if name not in self._live:
            return as_tensor(self.arrays[name], self.tensors[name].dtype)
        tensor = self._live[name]
        return (local_tensor(tensor) if is_dtensor(tensor) else tensor).detach()

    @property
    def cuda_device(self) -> torch.device | None:
        """A CUDA device that some of the tensors are on, if there is one."""
        return next(iter(self._ready), None)

    def copy_to_host(self, readback: Readback) -> Later[MemorySource] | None:
        """Returns None if there is no device to wait for."""
        far = [name for name in self._live if readback.is_for(self.local(name))]
        if not far:
            return None
        copies = {name: readback.add(self.local(name)) for name in {*far, *self._elsewhere}}
        near = {name: array.copy() for name, array in self.arrays.items() if name not in copies}
        return lambda: MemorySource(self.tensors, near | {name: as_array(c()) for name, c in copies.items()})

    def mark_ready(self) -> None:
        """Have later reads wait for the work that is queued on the caller's streams now."""
        for device in {tensor.device for tensor in self._elsewhere.values()}:
            if device.type == "cuda":
                self._ready[device] = torch.cuda.current_stream(device).record_event()
            else:
                devices.synchronize(device)

    def freeze(self) -> None:
        """With no side stream, a tensor cannot be copied beside the training, so that is done here too."""
        super().freeze()
        copied = set(self.volatile)
        for name, tensor in self._elsewhere.items():
            if not tensor.is_cuda:
                self._elsewhere[name] = tensor.to("cpu", copy=True)
                copied.add(name)
            elif name in self.volatile:
                self._elsewhere[name] = tensor.clone()
        self.mark_ready()
        self._versions = {name: version(t) for name, t in self._live.items() if name not in copied}
        _watch_fused_updates()
        _frozen[:] = [*(reference for reference in _frozen if reference()), weakref.ref(self)]

    def changed(self) -> list[str]:
        written = {address for optimizer in list(self._updated) for address in _addresses(optimizer)}
        return [
            name
            for name, seen in self._versions.items()
            if version(self._live[name]) != seen or (written and self.local(name).data_ptr() in written)
        ]

    def allocator(self) -> Callable[[int], Array]:
        return devices.pinned_allocator(self.cuda_device) if self.cuda_device else super().allocator()

    def view(self, name: str, shard: int) -> Array | None:
        return None if name in self._elsewhere else super().view(name, shard)

    def read(self, reads: Sequence[Read]) -> None:
        by_device: defaultdict[torch.device, list[Read]] = defaultdict(list)
        for read in reads:
            if read.name in self._elsewhere:
                by_device[self._elsewhere[read.name].device].append(read)
        with contextlib.ExitStack() as copying:
            for device, group in by_device.items():
                if device in self._ready:
                    stream = devices.side_stream(device)
                    stream.wait_event(self._ready[device])
                    copying.callback(stream.synchronize)  # after an error too, before memory is freed
                    with torch.cuda.device(device), torch.cuda.stream(stream):
                        self._copy(group, non_blocking=True)
                else:
                    with devices.turn(device):
                        self._copy(group, non_blocking=False)
            super().read([read for read in reads if read.name not in self._elsewhere])

    def _copy(self, reads: list[Read], *, non_blocking: bool) -> None:
        for read in reads:
            place = self.tensors[read.name].local[1][read.shard]
            part = self._elsewhere[read.name][place.index][read.region.index].resolve_conj().resolve_neg()
            torch.from_numpy(read.out).copy_(as_bits(part), non_blocking=non_blocking)


@cache
def _watch_fused_updates() -> None:
    """Hook fused optimizers, whose kernels raise no tensor's version.

    Raising it for them would make autograd refuse more.
    """
    register_optimizer_step_pre_hook(_put_last_hook)


def _put_last_hook(optimizer: Optimizer, *_: object) -> None:
    """Put our hook last, since an update begins only after all hooks, and any may wait for a copy."""
    if not torch.compiler.is_compiling() and any(group.get("fused") for group in optimizer.param_groups):
        hooks: Any = optimizer._optimizer_step_pre_hooks
        hooks[-1] = _note_update
        hooks.move_to_end(-1)


def _note_update(optimizer: Optimizer, *_: object) -> None:
    for reference in () if torch.compiler.is_compiling() else _frozen:
        if (source := reference()) and optimizer not in source._updated:
            source._updated.append(optimizer)


def _addresses(optimizer: Optimizer) -> set[int]:
    """Return the addresses of the tensors that an optimizer's update writes."""
    trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    state = [t for p in trained for t in list(optimizer.state.get(p, {}).values()) if torch.is_tensor(t)]
    return {(local_tensor(t) if is_dtensor(t) else t).data_ptr() for t in trained + state} - {0}
