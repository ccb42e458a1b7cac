"""What a step leaves in modules, optimizers and loss scalers, and which ranks hold the same tensor."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import msgspec
import torch
from torch import nn
from torch._utils import _flatten_dense_tensors
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from endospore.errors import UsageError
from endospore.pytorch.state import optimizers
from endospore.pytorch.state.dtensor import is_dtensor, local_tensor
from endospore.pytorch.state.readback import Later, Readback

_SMALL_NUMEL = 1024


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor."""
    return local_tensor(tensor) if is_dtensor(tensor) else tensor


def buffer_places(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """The dict and key that each saved buffer lives under: a forward pass may put a new tensor there."""
    for child in module.modules():
        for key in sorted(child._buffers.keys() - child._non_persistent_buffers_set):
            yield child._buffers, key


def concatenate(tensors: Sequence[torch.Tensor | None]) -> tuple[bytes, list[torch.Tensor]]:
    """Join many small tensors into one for each dtype and device, so that each leaves its device at once."""
    groups: dict[object, list[tuple[int, torch.Tensor]]] = {}
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            groups.setdefault((tensor.dtype, tensor.device), []).append((index, tensor))
    layout = [[(index, *tensor.shape) for index, tensor in group] for group in groups.values()]
    joined = []
    for group in groups.values():
        with torch.no_grad():  # Entered only when there is work, since a job calls this at every step.
            joined.append(_flatten_dense_tensors([tensor for _, tensor in group]))
    return msgspec.msgpack.encode(layout), joined


def split(layout: bytes, joined: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Undo `concatenate`. The tensors come by their index."""
    found = {}
    for group, whole in zip(msgspec.msgpack.decode(layout), joined, strict=True):
        parts = whole.split([math.prod(shape) for _, *shape in group])
        found.update({index: part.view(shape) for (index, *shape), part in zip(group, parts, strict=True)})
    return found


def mesh_replicas(tensor: torch.Tensor) -> set[int] | None:
    """The ranks whose part of a DTensor equals this rank's, or None for any other tensor."""
    if not is_dtensor(tensor) or (place := tensor.device_mesh.get_coordinate()) is None:
        return None
    index = tuple(
        slice(None) if p.is_replicate() else at for p, at in zip(tensor.placements, place, strict=True)
    )
    return set(tensor.device_mesh.mesh[index].flatten().tolist())


def gradients_are_finite(optimizer: Optimizer, part: int, parts: int, readback: Readback) -> Later[bool]:
    """Check one of `parts` shares of the gradients.

    A fused optimizer is handed a loss scaler's overflows, and skips them itself.
    """
    if getattr(optimizer, "found_inf", None) is not None:
        return lambda: True
    return _are_finite([parameter.grad for parameter in _share([optimizer], part, parts)], readback)


def weights_are_finite(owners: Iterable[Optimizer], part: int, parts: int, readback: Readback) -> Later[bool]:
    """Check one of `parts` shares of the parameters that these optimizers train."""
    with torch.no_grad():
        return _are_finite([p for p in _share(owners, part, parts) if p.requires_grad], readback)


def _share(owners: Iterable[Optimizer], part: int, parts: int) -> list[torch.Tensor]:
    parameters = [parameter for optimizer in owners for parameter in optimizers.parameters(optimizer)]
    return sorted(parameters, key=torch.Tensor.numel)[part::parts] if parts > 1 else parameters


def _are_finite(tensors: Iterable[torch.Tensor | None], readback: Readback) -> Later[bool]:
    total, norms = 0.0, []
    elsewhere: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for tensor in _with_small_ones_joined(tensors):
        tensor = tensor._values() if tensor.is_sparse else local(tensor)
        if not tensor.is_floating_point() or tensor.layout is not torch.strided:
            continue
        if not readback.is_for(tensor):
            total += (tensor.sum() if tensor.itemsize >= 4 else tensor.sum(dtype=torch.float32)).item()
        elif tensor.numel():
            elsewhere.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    for (_, dtype), alike in elsewhere.items():  # One fused kernel serves a hundred tensors of one kind.
        with torch.no_grad():
            alike = [tensor.float() for tensor in alike] if dtype.itemsize < 2 else alike
            found = torch._foreach_norm(alike, 1, dtype=torch.float32 if dtype.itemsize < 4 else dtype)
            norms.append(readback.add(torch.stack(found)))
    return lambda: math.isfinite(total + sum(sum(norm().tolist()) for norm in norms))


def is_scaler_on_device(value: object) -> bool:
    """Whether it is a loss scaler whose `state_dict` would wait for a device."""
    scale = vars(value).get("_scale") if isinstance(value, torch.amp.GradScaler) else None
    return scale is not None and Readback.is_for(scale)


def copy_scaler(scaler: Any, readback: Readback) -> Later[object]:
    """A copy on the host. `copy.copy` would go through `__getstate__`, which waits too."""
    copy = object.__new__(type(scaler))
    vars(copy).update(vars(scaler))
    tensors = {name: readback.add(vars(scaler)[name]) for name in ("_scale", "_growth_tracker")}
    readback.on_arrival(lambda: vars(copy).update({name: tensor() for name, tensor in tensors.items()}))
    return lambda: copy


def _with_small_ones_joined(tensors: Iterable[torch.Tensor | None]) -> Iterator[torch.Tensor]:
    """Yield the tensors, with the small ones as one, which costs less than a call for each."""
    small = []
    for tensor in tensors:
        if tensor is None:
            continue
        is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
        if is_plain and tensor.dtype is torch.float32 and tensor.is_cpu and tensor.numel() <= _SMALL_NUMEL:
            small.append(tensor)
        else:
            yield tensor
    if small:
        yield _flatten_dense_tensors(small)


def forget_step(objects: Iterable[Any]) -> None:
    """Drop the gradients and the bookkeeping of a step that was cut short."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for value in objects:
        if isinstance(value, nn.Module):
            for child in value.modules() if fsdp else ():
                if isinstance(child, fsdp.FSDPModule):  # type: ignore[union-attr]
                    _reset_fsdp(child)
            value.zero_grad(set_to_none=True)
        elif isinstance(value, Optimizer):
            drop_gradients(value)
        elif isinstance(value, torch.amp.GradScaler) and value.is_enabled():
            value._per_optimizer_states.clear()


def state_tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    """The tensors of this rank's optimizer state, in the order of their parameters."""
    state, found = optimizers.state_holder(optimizer).state, list[Any]()
    for group in optimizer.param_groups if state else ():
        for entry in filter(None, map(state.get, group["params"])):
            found += entry.values() if isinstance(entry, dict) else [entry]
    return [value for value in found if isinstance(value, torch.Tensor)]


@contextlib.contextmanager
def undoing_first_steps() -> Iterator[list[Optimizer]]:
    """Empty again, and list, the optimizers that make their first step meanwhile.

    torch's `get_optimizer_state_dict` makes one with a rate of 0, which would shift Adam's bias correction.
    """
    stepped: list[Optimizer] = []
    try:
        with register_optimizer_step_pre_hook(lambda o, *_: None if o.state else stepped.append(o)):
            yield stepped
    finally:
        for optimizer in stepped:
            optimizer.state.clear()


def refusing_captured_updates() -> contextlib.AbstractContextManager[object]:
    """Refuse an optimizer's step in a CUDA graph, whose replays would not wait at the gate."""

    def refuse(optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or not torch.cuda.is_initialized():
            return
        if torch.cuda.is_current_stream_capturing():
            raise UsageError(
                f"{type(optimizer).__name__}.step() is being captured in a CUDA graph. Its replay would "
                "update the weights before the ranks have agreed that the step is good. Capture the forward "
                "and backward passes alone, and call step() outside the graph."
            )

    return register_optimizer_step_pre_hook(refuse)


def drop_gradients(optimizer: Optimizer) -> None:
    """Set an optimizer's gradients to None, so that its step changes nothing."""
    for parameter in optimizers.parameters(optimizer):
        parameter.grad = None


def reshard(values: Iterable[object]) -> None:
    """Give FSDP's modules their own parameters back, which a forward with no backward leaves gathered."""
    for module in (module for value in values if isinstance(value, nn.Module) for module in value.modules()):
        if hasattr(module, "_get_fsdp_state"):
            cast(Any, module).reshard()


def _reset_fsdp(module: Any) -> None:
    if module._get_fsdp_state()._is_root and hasattr(module, "reset_iter_state"):
        module.reset_iter_state()
    module.reshard()


def device_responds() -> bool:
    """Whether the CUDA context still works. After some errors only a new process helps."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
