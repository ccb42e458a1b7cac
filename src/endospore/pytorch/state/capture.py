"""From live modules, optimizers and tensors to a tree and a source over their memory."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from endospore.checkpoint.state_capture import Capture, unsupported
from endospore.pytorch.state import composite, dtensor, optimizers, subclasses
from endospore.pytorch.state.libraries import plain_module, plain_optimizer
from endospore.pytorch.state.modules import ModuleStates
from endospore.pytorch.state.source import TorchSource
from endospore.pytorch.state.tensors import FROM_TORCH, identity, obstacle
from endospore.tensors import tree
from endospore.tensors.tensor_source import Contents, TensorRef, whole_tensor


class _TorchCapture(Capture):
    source: TorchSource

    def __init__(self, state: Any) -> None:
        super().__init__(TorchSource())
        self._modules = ModuleStates(state)

    def visit(self, value: Any, name: str, *, volatile: bool) -> Any:
        if isinstance(value, torch.Tensor):
            if type(value) is not torch.Tensor and subclasses.is_wrapper(value := dtensor.arrived(value)):
                return self.visit(subclasses.take_apart(value), name, volatile=volatile)
            return self._tensor(value, name, volatile)
        return super().visit(value, name, volatile=volatile)

    def branch(self, value: Any, name: str, volatile: bool) -> Any:
        if isinstance(value, nn.Module):
            return self._module(plain_module(value), name)
        if isinstance(value, Optimizer):
            return self._optimizer(plain_optimizer(value), name)
        if isinstance(value, torch.dtype):
            return tree.Symbol("dtype", str(value).removeprefix("torch."))
        if isinstance(value, torch.device):
            return tree.Symbol("device", str(value))
        if isinstance(value, torch.layout | torch.qscheme):
            return tree.Symbol("constant", str(value).removeprefix("torch."))
        return super().branch(value, name, volatile)

    def _module(self, module: nn.Module, name: str) -> dict[str, Any]:
        state, clean = self._modules.of(module)
        # An embedding with `max_norm` rewrites its weight in the forward pass, as buffers are rewritten.
        rewritten = {id(getattr(m, "weight", None)) for m in module.modules() if vars(m).get("max_norm")}
        node = {}
        for key, value in state.items():
            steady = isinstance(value, nn.Parameter) and id(value) not in rewritten
            node[clean(key)] = self.visit(value, tree.join(name, clean(key)), volatile=not steady)
        return node

    def _optimizer(self, optimizer: Optimizer, name: str) -> Any:
        packed = optimizers.state_dict(optimizer)
        if not tree.is_optimizer(packed):  # a subclass with a layout of its own
            return self.visit(packed, name, volatile=False)
        packed = optimizers.by_key(packed, optimizers.parameter_keys(optimizer, self._modules))
        return {k: self.visit(v, tree.join(name, k), volatile=k != "state") for k, v in packed.items()}

    def _tensor(self, tensor: torch.Tensor, name: str, volatile: bool) -> TensorRef | tree.ObjectNode:
        tensor = dtensor.arrived(tensor)
        sharded = tensor if type(tensor) is not torch.Tensor and dtensor.is_dtensor(tensor) else None
        local = tensor if sharded is None else dtensor.local_tensor(sharded)
        if problem := obstacle(local):
            if not composite.kind_of(tensor):
                raise unsupported(name, problem)
            parts = composite.take_apart(tensor)
            return tree.ObjectNode(parts.kind, self.visit(dict(parts), name, volatile=volatile))
        dtype = FROM_TORCH[local.dtype]
        if sharded is None:
            ref, is_new = self.register(name, whole_tensor(dtype, local.shape), identity(local), "tensor")
        else:
            info = dtensor.layout(sharded, dtype, name)
            ref, is_new = self.register(name, info, (info, identity(local) or id(sharded)), "dtensor")
        if is_new:
            self.source.add(ref.name, tensor, local)
        if volatile:
            self.source.volatile.add(ref.name)
        return ref


def capture(state: Any) -> Contents:
    """The tree of a live state, and a `TorchSource` over its tensors.

    Plain values are copied and tensors are not. No collective is involved: a DTensor gives its local
    part, and a ZeroRedundancyOptimizer the state that this rank owns.
    """
    walk = _TorchCapture(state)
    contents = walk.run(state)
    walk.source.mark_ready()
    return contents
