"""Allocating and initializing a model that was built on the meta device, one rank's shards at a time."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from torch import nn

from endospore.errors import UsageError
from endospore.pytorch.state import dtensor, training
from endospore.pytorch.state.tensors import FROM_TORCH
from endospore.pytorch.tracing.recording import InitOp, recording
from endospore.tensors.region import regions_of_span
from endospore.tensors.tensor_source import whole_tensor

Init: TypeAlias = "Callable[[nn.Module], object] | bool"

# Each block has a seed of its own. Changing this number changes every model's first weights.
_BLOCK = 1 << 16


def named_tensors(module: nn.Module, *, every_name: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    return itertools.chain(
        module.named_parameters(remove_duplicate=not every_name),
        module.named_buffers(remove_duplicate=not every_name),
    )


def owner(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The submodule that holds the tensor with this dotted name, and the tensor's attribute name in it."""
    path, _, leaf = name.rpartition(".")
    return module.get_submodule(path), leaf


class Initializer:
    """Records the whole model's initialization on the meta device, and replays it on this rank's shards.

    A value depends only on the seed, its tensor's name and its place there, and so not on the layout.
    """

    def __init__(self, model: nn.Module, init: Init, seed: int) -> None:
        self._seed = seed
        deferred = {name: tensor for name, tensor in named_tensors(model) if tensor.is_meta}
        if callable(init) and not deferred:
            raise UsageError("init is for a model on the meta device, and this one has its values already")
        resets = list(_resets(model)) if init and deferred else []
        with recording(deferred) as writes:
            for reset in resets:
                reset()
            if callable(init):
                model.apply(init)  # type: ignore[arg-type]
        first_names = {id(tensor): name for name, tensor in deferred.items()}
        # What a checkpoint will fill needs no values now.
        loadable = set() if init else model.state_dict().keys()
        self._recipes: dict[str, tuple[str, list[InitOp]]] = {}
        undecided = []
        for name, tensor in named_tensors(model, every_name=True):
            if tensor.is_meta:
                first = first_names.get(id(tensor), name)
                self._recipes[name] = first, writes.get(first, [])
                if tensor.numel() and not writes.get(first) and name not in loadable:
                    undecided.append(name)
        if undecided:
            raise UsageError(
                f"nothing gives values to {', '.join(map(repr, undecided)):.300}, on the meta device. Give "
                "their modules `reset_parameters`, or pass `init=` a function of a module."
            )

    @torch.no_grad()
    def materialize(self, module: nn.Module, device: torch.device) -> None:
        """Allocate and fill the meta tensors of `module`: the model or a stage of it, sharded or not."""
        made: dict[int, torch.Tensor] = {}
        for name, tensor in list(named_tensors(module, every_name=True)):
            if tensor.is_meta and id(tensor) not in made:
                real = torch.zeros_like(tensor, device=device)
                self._fill(real, *self._recipes[name])
                if isinstance(tensor, nn.Parameter):
                    real = nn.Parameter(real, tensor.requires_grad)
                if dtensor.is_dtensor(tensor):
                    torch.utils.swap_tensors(tensor, real)  # FSDP holds on to the object
                else:
                    made[id(tensor)] = real
            if id(tensor) in made:
                setattr(*owner(module, name), made[id(tensor)])
        module.to(device)

    def _fill(self, tensor: torch.Tensor, name: str, writes: list[InitOp]) -> None:
        dtype, shape = FROM_TORCH[tensor.dtype], tuple(tensor.shape)
        held = (
            dtensor.layout(tensor, dtype, name) if dtensor.is_dtensor(tensor) else whole_tensor(dtype, shape)
        )
        local = training.local(tensor)
        for first in range(0, tensor.numel() if writes else 0, _BLOCK):
            stop, block = min(first + _BLOCK, tensor.numel()), None
            for region in regions_of_span(shape, first, stop):
                for shard, place in zip(held.shards, held.local[1], strict=True):
                    if (common := region.intersect(shard)) is None:
                        continue
                    if block is None:
                        block = self._block(name, writes, first, stop, tensor.dtype)
                    values = block[region.span(shape)[0] - first :][: region.size].view(region.shape)
                    part = local[place.index][common.relative_to(shard).index]
                    part.copy_(values[common.relative_to(region).index])

    def _block(
        self, name: str, writes: list[InitOp], first: int, stop: int, dtype: torch.dtype
    ) -> torch.Tensor:
        digest = hashlib.sha256(f"{self._seed} {name} {first}".encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
        block = torch.empty(stop - first, dtype=dtype, device="cpu")
        for write in writes:
            write.replay(block, first, generator)
        return block


def _resets(model: nn.Module) -> Iterator[Callable[[], object]]:
    """The modules' `reset_parameters` methods, children first, in the order that constructors call them."""
    children_first: list[nn.Module] = []
    model.apply(children_first.append)
    for module in children_first:
        reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
        on_meta = [parameter.is_meta for parameter in module.parameters()] or [
            b.is_meta for b in module.buffers()
        ]
        if reset and all(on_meta):
            yield reset
