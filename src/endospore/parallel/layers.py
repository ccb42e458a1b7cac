"""Tensor parallelism and data parallelism, applied to a module with torch's own tools."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from endospore.parallel.config import ParallelConfig
from endospore.parallel.group_ops import buckets
from endospore.parallel.initial import owner
from endospore.parallel.plan import Style


def cut_tensors(model: nn.Module, styles: Mapping[str, Style], mesh: DeviceMesh) -> None:
    before = dict(model.named_parameters(remove_duplicate=False))
    for name, style in styles.items():
        layer = model.get_submodule(name)
        if style.startswith("column"):
            how = ColwiseParallel(output_layouts=Replicate() if style == "column_gather" else None)
            parallelize_module(layer, mesh, how, src_data_rank=None)
        else:
            whole_input = style == "row_scatter" or isinstance(layer, nn.Embedding)
            rows = RowwiseParallel(input_layouts=Replicate() if whole_input else None)
            parallelize_module(layer, mesh, rows, src_data_rank=None)
    first: dict[int, nn.Parameter] = {}
    for name, old in before.items():  # Each layer got a parameter of its own, so tie them again.
        setattr(*owner(model, name), first.setdefault(id(old), model.get_parameter(name)))


def replicate(model: nn.Module, config: ParallelConfig) -> DistributedDataParallel:
    wrapper = DistributedDataParallel(model, bucket_cap_mb=config.fusion_mb, init_sync=config.broadcast)
    if config.reduce_dtype is not None:
        wrapper.register_comm_hook(config.reduce_dtype, _average)
    return wrapper


def _average(dtype, bucket):  # type: ignore[no-untyped-def]  # DDP refuses annotations that are strings
    gradients = bucket.buffer()
    converted = gradients.to(dtype).div_(dist.get_world_size())
    summed = dist.all_reduce(converted, async_op=True).get_future()
    return summed.then(lambda done: (done.wait(), gradients.copy_(converted))[1])


def shard_weights(module: nn.Module, config: ParallelConfig, mesh: DeviceMesh) -> None:
    """Apply FSDP to runs of repeated layers that fill a fused collective, and then to all that is left."""
    policy = MixedPrecisionPolicy(reduce_dtype=config.reduce_dtype, cast_forward_inputs=False)
    names = Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
    limit = config.fusion_mb * (1 << 20)

    def is_separable(layer: nn.Module) -> bool:
        inside = Counter(id(p) for _, p in layer.named_parameters(remove_duplicate=False))
        callable_ = type(layer).forward is not nn.Module.forward
        return bool(inside) and callable_ and all(names[key] == count for key, count in inside.items())

    for container in repeated(module).values():
        for run in buckets(filter(is_separable, container.children()), parameter_bytes, limit):
            if sum(map(parameter_bytes, run)) >= limit:
                fully_shard(
                    run, mesh=mesh, mp_policy=policy, reshard_after_forward=config.optimizer_level == 3
                )
    fully_shard(module, mesh=mesh, mp_policy=policy)


def repeated(module: nn.Module, name: str = "") -> dict[str, nn.Module]:
    """The outermost lists of layers, by name."""
    children = dict(module.named_children())
    if isinstance(module, nn.Sequential) or (children and all(map(str.isdigit, children))):
        return {name: module}
    prefix = f"{name}." if name else ""
    return {k: v for key, child in children.items() for k, v in repeated(child, prefix + key).items()}


def parameter_bytes(module: nn.Module) -> int:
    return sum(parameter.numel() * parameter.element_size() for parameter in module.parameters())


@contextlib.contextmanager
def accumulating(module: nn.Module, config: ParallelConfig) -> Iterator[None]:
    """Run a microbatch that is not the step's last, skipping gradient reduction where the layout allows."""
    if isinstance(module, DistributedDataParallel):
        with module.no_sync():
            yield
    elif isinstance(module, FSDPModule):
        module.set_requires_gradient_sync(config.optimizer_level > 1 and config.optimizer_shards != 1)
        try:
            yield
        finally:
            module.set_requires_gradient_sync(True)
    else:
        yield


def run_forward(module: nn.Module, inputs: tuple[torch.Tensor, ...], /, **named: object) -> object:
    """Run a forward pass without gradients, then reshard FSDP's parameters, as a backward pass would have."""
    with torch.no_grad():
        result = module(*inputs, **named)
    for child in module.modules():
        if isinstance(child, FSDPModule):
            child.reshard()
    return result
