"""Running this rank's stages, and keeping the weights that stages share equal."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh

from endospore.errors import UsageError
from endospore.parallel import group_ops
from endospore.parallel.config import ParallelConfig
from endospore.parallel.decoders import PARTIAL, DecoderStage
from endospore.parallel.initial import owner
from endospore.parallel.inputs import Signature
from endospore.parallel.layers import run_forward
from endospore.parallel.stages import InputBinder, attach, order_like, split
from endospore.pytorch.state.training import local

_SCHEDULES: dict[str, Any] = {
    "1f1b": pipelining.Schedule1F1B,
    "gpipe": pipelining.ScheduleGPipe,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble_v": pipelining.ScheduleZBVZeroBubble,
}
_SHAPES_KEPT = 4


@dataclass(frozen=True)
class _Tie:
    """A weight that several stages have a copy of.

    FSDP wants each stage's parameters to be its own. So where two such stages are on one rank, the later has
    a shadow, which neither the optimizer nor a checkpoint sees.
    """

    name: str
    #: This rank's stages among them, and the ranks that have any, in the order of their stages.
    stages: list[int]
    ranks: list[int]
    group: dist.ProcessGroup | None


class Pipeline:
    """Splits a model and runs this rank's stages. `stages` holds them, by their index in the pipeline."""

    def __init__(
        self, model: nn.Module, config: ParallelConfig, mesh: DeviceMesh, device: torch.device
    ) -> None:
        self._config, self._device, self._group = config, device, mesh.get_group("pipeline")
        self._schedules: dict[object, Any] = {}
        lines = mesh.mesh.reshape(config.pipeline, -1).T.tolist()  # the ranks of each pipeline
        forth = list(range(config.pipeline))
        places = forth + (forth[::-1] if config.schedule == "zero_bubble_v" else forth)
        line = next(line for line in lines if group_ops.own_rank() in line)
        self._ranks = [line[place] for place in places[: config.stages]]
        stages = split(model, config.stages, config.cuts)
        self._binder = InputBinder(model, stages, config.cuts)
        self.stages = {
            at: stage for at, stage in enumerate(stages) if self._ranks[at] == group_ops.own_rank()
        }
        self._ties: list[_Tie] = []
        for name, users in _shared_parameters(stages).items():
            for earlier, later in itertools.combinations(users, 2):
                if places[earlier] == places[later]:
                    _make_shadow(stages[later], stages[earlier], name)
            holders = list(dict.fromkeys(self._ranks[at] for at in users))
            for group in group_ops.own_groups({line[places[at]] for at in users} for line in lines).values():
                self._ties.append(_Tie(name, [at for at in users if at in self.stages], holders, group))

    def module(self, model: nn.Module) -> nn.Module:
        """One module with all of this rank's stages. Call it once they are sharded and materialized."""
        stages = list(self.stages.values())
        if len(stages) == 1:
            return stages[0]
        module = _Stages(
            stages, {id(shadow): weight for _, weight, shadows in self._tied() for shadow in shadows}
        )
        order_like(module, model)
        return module

    def step(
        self,
        signature: Signature,
        inputs: Sequence[torch.Tensor],
        target: torch.Tensor,
        loss_fn: Callable[..., torch.Tensor],
    ) -> torch.Tensor:
        self._binder.bind(self.stages, signature)
        self._refresh_shadows()
        # Gradients from earlier calls are put aside: they are summed over ties already.
        parameters = [p for stage in self.stages.values() for p in stage.parameters()]
        earlier = [(p, p.grad) for p in parameters if p.grad is not None]
        for parameter in parameters:
            parameter.grad = None
        losses: list[torch.Tensor] = []
        last = self._config.stages - 1 in self.stages
        self._schedule(signature, [*inputs, target], loss_fn).step(
            *(tensor.contiguous() for tensor in inputs if 0 in self.stages),
            target=target if last else None,
            losses=losses,
            return_outputs=False,
        )
        with torch.no_grad():
            self._sum_tied_gradients()
            for parameter, gradient in earlier:
                parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
            loss = torch.stack(losses).float().sum() if last else torch.zeros((), device=self._device)
        dist.broadcast(loss, self._ranks[-1], self._group)
        return loss

    def predict(self, signature: Signature, inputs: tuple[torch.Tensor, ...]) -> Any:
        self._binder.bind(self.stages, signature)
        self._refresh_shadows()
        values: Any = inputs
        for at, rank in enumerate(self._ranks):
            values = self._from_rank(
                rank, run_forward(self.stages[at], values) if at in self.stages else None
            )
        return self._as_output(values)

    def _as_output(self, value: Any) -> Any:
        """What the last stage returned, as the whole model would have."""
        stage = next(iter(self.stages.values()))
        return stage.as_output(value) if isinstance(stage, DecoderStage) else value

    def sync_tied_weights(self) -> None:
        for tie, weight, _ in self._tied():
            if len(tie.ranks) > 1:
                group_ops.send_weights([local(weight).detach()], tie.ranks[0], tie.group)

    def copies(self) -> dict[int, int]:
        """How many ranks of the pipeline have each tied parameter, by its `id`."""
        return {id(weight): len(tie.ranks) for tie, weight, _ in self._tied()}

    def _tied(self) -> Iterator[tuple[_Tie, nn.Parameter, list[nn.Parameter]]]:
        for tie in self._ties:
            weight, *shadows = (self.stages[at].get_parameter(tie.name) for at in tie.stages)
            yield tie, weight, shadows

    def _refresh_shadows(self) -> None:
        for _, weight, shadows in self._tied():
            for shadow in shadows:
                local(shadow).detach().copy_(local(weight).detach())
                shadow.grad = None

    def _sum_tied_gradients(self) -> None:
        for tie, weight, shadows in self._tied():
            if weight.requires_grad:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                for shadow in shadows:
                    if shadow.grad is not None:
                        local(weight.grad).add_(local(shadow.grad))
                    shadow.grad = None
                if len(tie.ranks) > 1:
                    dist.all_reduce(local(weight.grad), group=tie.group)

    def _schedule(
        self, signature: Signature, batch: Sequence[torch.Tensor], loss_fn: Callable[..., torch.Tensor]
    ) -> Any:
        """The schedule for batches of this shape. torch's stages take one shape, so a few are cached."""
        key = (signature, *((t.shape, t.dtype) for t in batch), torch.is_autocast_enabled(self._device.type))
        if key in self._schedules:
            # Dropping the least recently used keeps a job's replacement in step with the survivors.
            self._schedules[key] = self._schedules.pop(key)
        else:
            config, parts = self._config, self._config.microbatches or self._config.stages
            stages = [
                pipelining.PipelineStage(stage, at, config.stages, self._device, group=self._group)
                for at, stage in self.stages.items()
            ]
            if len(self._schedules) == _SHAPES_KEPT:
                del self._schedules[next(iter(self._schedules))]
            self._schedules[key] = _SCHEDULES[config.schedule](
                stages if len(stages) > 1 else stages[0],
                parts,
                loss_fn=lambda output, target: loss_fn(self._as_output(output), target) / parts,
                scale_grads=False,
            )
        return self._schedules[key]

    def _from_rank(self, rank: int, value: Any) -> Any:
        """Broadcast a tensor or a tuple of tensors from `rank` to the pipeline, shapes and dtypes first."""
        mine = rank == group_ops.own_rank()
        tensors = [value] if isinstance(value, torch.Tensor) else value if mine else []
        if not isinstance(tensors, tuple | list) or not all(isinstance(t, torch.Tensor) for t in tensors):
            raise UsageError(f"a stage must return a tensor or a tuple of them, not a {type(value).__name__}")
        outline = [(str(t.dtype).removeprefix("torch."), tuple(t.shape)) for t in tensors]
        text = msgspec.json.encode([isinstance(value, torch.Tensor), outline])
        length = torch.tensor([len(text)], device=self._device)
        dist.broadcast(length, rank, self._group)
        header = torch.tensor(
            list(text.ljust(int(length))[: int(length)]), dtype=torch.uint8, device=self._device
        )
        dist.broadcast(header, rank, self._group)
        single, outline = msgspec.json.decode(bytes(header.tolist()))
        if not mine:
            tensors = [
                torch.empty(shape, dtype=getattr(torch, t), device=self._device) for t, shape in outline
            ]
        tensors = [tensor.contiguous() for tensor in tensors]
        for tensor in tensors:
            dist.broadcast(tensor, rank, self._group)
        return tensors[0] if single else tuple(tensors)


def _shared_parameters(stages: Sequence[nn.Module]) -> dict[str, list[int]]:
    users: defaultdict[str, list[int]] = defaultdict(list)
    for at, stage in enumerate(stages):
        for name, _ in stage.named_parameters():
            users[name].append(at)
    return {name: found for name, found in users.items() if len(found) > 1}


def _make_shadow(stage: nn.Module, earlier: nn.Module, name: str) -> None:
    weight = stage.get_parameter(name)
    shadow = nn.Parameter(weight.detach().clone(), weight.requires_grad)
    for alias in [
        alias for alias, other in stage.named_parameters(remove_duplicate=False) if other is weight
    ]:
        layer, key = owner(stage, alias)
        if layer in earlier.modules():
            raise UsageError(
                f"two stages on one rank call the layer that holds {alias!r}. Give the later one a layer of "
                "its own, and tie the two layers' weights."
            )
        setattr(layer, key, shadow)


class _Stages(nn.Module):
    """Several stages as one module, under the whole model's names. A tied weight appears only once."""

    def __init__(self, stages: Sequence[nn.Module], originals: Mapping[int, nn.Parameter]) -> None:
        super().__init__()
        self._stages = tuple(stages)

        def take(module: nn.Module, prefix: str, saved: Collection[str]) -> None:
            for name, tensor in (
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            ):
                attach(
                    self, prefix + name, originals.get(id(tensor), tensor), persistent=prefix + name in saved
                )
            for name, child in module.named_children():
                partial = type(child) is nn.Module or PARTIAL in vars(child)
                if partial or not originals.keys().isdisjoint(map(id, child.parameters())):
                    take(child, f"{prefix}{name}.", saved)
                else:
                    attach(self, prefix + name, child)

        for stage in stages:
            take(stage, "", stage.state_dict().keys())

    def modules(self, *args: Any, **kwargs: Any) -> Iterator[nn.Module]:
        """Also yields the stages themselves: they are FSDP's roots, which a job resets after a fault."""
        inner = (module for stage in self._stages for module in stage.modules())
        return iter(dict.fromkeys([*super().modules(*args, **kwargs), *inner]))

    def train(self, mode: bool = True) -> Self:
        for stage in self._stages:
            stage.train(mode)
        return super().train(mode)
