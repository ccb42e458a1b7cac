"""`parallelize`, and the model that it returns."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from endospore.errors import UsageError
from endospore.parallel import group_ops, layers
from endospore.parallel.config import ParallelConfig
from endospore.parallel.initial import Init, Initializer, named_tensors
from endospore.parallel.inputs import flatten
from endospore.parallel.pipeline import Pipeline
from endospore.parallel.plan import cut_layers
from endospore.pytorch.data.batches import tensors_in
from endospore.pytorch.state.training import local

LossFn = Callable[[Any, torch.Tensor], torch.Tensor]


def parallelize(
    model: nn.Module,
    config: ParallelConfig | None = None,
    *,
    loss_fn: LossFn | None = None,
    init: Init = True,
    seed: int = 0,
    device: torch.device | str | None = None,
) -> ParallelModel:
    """Spread a model over the default process group. Every rank calls this, with the same arguments.

    The model is taken apart, so use only the result's `module` from here on, and make the optimizer from it.
    `loss_fn(output, target)` gives the mean loss of a batch, and is needed by `step`.

    Tensors on the meta device are created at shard size. They get their values from each module's
    `reset_parameters`, and then from `init(module)` if that is a function, and depend on `seed` but not on
    the layout. `init=False` leaves them zero, for a checkpoint to fill.

        parallel = parallelize(model, ParallelConfig(tensor=2, plan=plan), loss_fn=cross_entropy)
        optimizer = torch.optim.AdamW(parallel.module.parameters())
    """
    config, size = config or ParallelConfig(), group_ops.world_size()
    grid, device = config.grid(size), group_ops.default_device() if device is None else torch.device(device)
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise UsageError("this model is sharded already. Build it again, and move its state by a checkpoint.")
    styles = {} if config.plan is None else cut_layers(config.plan, model, config.tensor)
    initializer = Initializer(model, init, seed)
    if size == 1 or grid["replica"] == size:
        initializer.materialize(model, device)
        module = model if size == 1 else layers.replicate(model, config)
        return ParallelModel(module, config, None, None, loss_fn)

    if scalars := [name for name, parameter in model.named_parameters() if not parameter.ndim]:
        raise UsageError(
            f"the parameter {scalars[0]!r} is a scalar, which FSDP refuses. Give it the shape (1,)."
        )
    if config.broadcast:
        group_ops.send_weights([tensor for _, tensor in named_tensors(model) if not tensor.is_meta], 0, None)
    axes = {axis: length for axis, length in grid.items() if length > 1 or axis == "shard"}
    mesh = group_ops.once(
        (device.type, *axes.items(), None),
        lambda: init_device_mesh(device.type, tuple(axes.values()), mesh_dim_names=tuple(axes)),
    )
    if config.tensor > 1:
        layers.cut_tensors(model, styles, mesh["tensor"])
    pipeline = Pipeline(model, config, mesh, device) if config.pipeline > 1 else None
    for part in pipeline.stages.values() if pipeline else [model]:
        layers.shard_weights(part, config, mesh[tuple(a for a in ("replica", "shard") if a in axes)])
        initializer.materialize(part, device)
    return ParallelModel(pipeline.module(model) if pipeline else model, config, mesh, pipeline, loss_fn)


class ParallelModel:
    """This rank's part of a model. Every rank calls each method, under every layout alike.

    Attributes:
        module: What to optimize, protect and save. Its tensors have their names in the whole model.
            Without a pipeline it can also be called as any module is.
        data_rank, data_size: Which share of the data is this rank's, and how many shares there are.
            Ranks with the same `data_rank` must get the same batches and the same random seed.
        mesh: The grid of ranks, or None under plain data parallelism.
    """

    module: nn.Module
    config: ParallelConfig
    data_rank: int
    data_size: int
    mesh: DeviceMesh | None

    def __init__(
        self,
        module: nn.Module,
        config: ParallelConfig,
        mesh: DeviceMesh | None,
        pipeline: Pipeline | None,
        loss_fn: LossFn | None,
    ) -> None:
        self.module, self.config, self.mesh = module, config, mesh
        self.data_size = group_ops.world_size() // (config.pipeline * config.tensor)
        self.data_rank = group_ops.own_rank() // config.tensor % self.data_size
        self._pipeline, self._loss_fn = pipeline, loss_fn

    def step(self, *inputs: torch.Tensor, target: torch.Tensor, **named: Any) -> torch.Tensor:
        """Run a batch forward and backward, and add its gradients, averaged over all data, to those held.

        Keywords go to the model, and tensors among them are cut into microbatches too. Returns the mean loss
        of this rank's batch, on every stage.
        """
        if self._loss_fn is None:
            raise UsageError("`step` needs a loss. Pass `loss_fn` to `parallelize`.")
        signature, flat = flatten(inputs, named)
        parts, batch = self.config.microbatches or self.config.stages, (*flat, target)
        if parts > 1 and (
            nested := [name for name, value in signature.constants if any(True for _ in tensors_in(value))]
        ):
            raise UsageError(f"the tensors inside {nested[0]!r} cannot be cut. Pass each by itself.")
        if parts > 1 and any(not t.ndim or not len(t) or len(t) % parts for t in batch):
            raise UsageError(
                f"a batch of the shapes {[tuple(t.shape) for t in batch]} cannot be cut into {parts} equal "
                "microbatches. Choose another batch size, and give the loader drop_last=True."
            )
        if self._pipeline:
            return self._pipeline.step(signature, flat, target, self._loss_fn)
        losses = []
        microbatches = zip(*(t.chunk(parts) for t in batch), strict=True) if parts > 1 else [batch]
        for number, (*some, wanted) in enumerate(microbatches, 1):
            with (
                layers.accumulating(self.module, self.config) if number < parts else contextlib.nullcontext()
            ):
                args, kwargs = signature.arguments(some)
                loss = self._loss_fn(self.module(*args, **kwargs), wanted) / parts
                loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).float().sum()

    def predict(self, *inputs: torch.Tensor, **named: Any) -> Any:
        """The model's output for a batch of any size, without gradients, on every stage."""
        if self._pipeline:
            return self._pipeline.predict(*flatten(inputs, named))
        return layers.run_forward(self.module, inputs, **named)

    @torch.no_grad()
    def clip_grad_norm(self, max_norm: float) -> torch.Tensor:
        """Scale the gradients so that the whole model's have an L2 norm of at most `max_norm`.

        Returns the norm that they had. A weight that several ranks or stages hold counts once.
        """
        if self.mesh is None:
            return nn.utils.clip_grad_norm_(self.module.parameters(), max_norm)
        copies = self._pipeline.copies() if self._pipeline else {}
        total, gradients = torch.zeros((), device=self.mesh.device_type), []
        for parameter in self.module.parameters():
            if isinstance(gradient := parameter.grad, DTensor):
                axes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
                shards = math.prod(length for length, placement in axes if not placement.is_replicate())
                holders = self.data_size * self.config.tensor // shards * copies.get(id(parameter), 1)
                gradients.append(local(gradient))
                total += torch.linalg.vector_norm(gradients[-1].float()).square() / holders
        dist.all_reduce(total)
        factor = (max_norm / (total.sqrt() + 1e-6)).clamp(max=1)
        for part in gradients:
            part.mul_(factor)
        return total.sqrt()

    def sync_tied_weights(self) -> None:
        """Copy each weight that stages share from the first of them to the others.

        They start equal and `step` keeps them so. This is for after they were set on one stage alone.
        """
        if self._pipeline:
            self._pipeline.sync_tied_weights()
