"""`export_split`: one file for each rank of a model that is cut by tensor, by stage, or both."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from endospore.deploy.exporting import EXTERNAL_BYTES, format_for, trace, write
from endospore.deploy.pt2 import ExportMetadata
from endospore.errors import UsageError
from endospore.parallel.decoders import DecoderStage
from endospore.parallel.inputs import Signature
from endospore.parallel.plan import Plan, Style, cut_dimension, cut_layers
from endospore.parallel.plan_search import find_plan
from endospore.parallel.stages import split
from endospore.pytorch.placing import traced_sum
from endospore.storage.locate import locate
from endospore.storage.location import PathLike


def export_split(
    model: nn.Module,
    args: torch.Tensor | Sequence[Any],
    path: PathLike,
    *,
    tensor: int = 1,
    plan: Plan | None = None,
    pipeline: int = 1,
    cuts: Sequence[str] | None = None,
    rank: int | None = None,
    dynamic_shapes: bool = False,
    format: str | None = None,
    key: bytes | None = None,
    external_bytes: float = EXTERNAL_BYTES,
) -> list[str]:
    """Export each rank's part of a whole model, or one `rank`'s, in this process alone.

    `gpt.pt2` becomes `gpt.rank0.pt2` and so on, each with only its own weights. Rank r has stage
    r // `tensor`. Each stage takes what the one before it returns, and the ranks of one stage run together,
    in a process group. Without a `plan`, the planner cuts every layer that it can.

        export_split(model, (tokens,), "gpt.pt2", tensor=2)
    """
    location, count = locate(path), tensor * pipeline
    chosen = format_for(location, format, key, None)
    if not all(type(n) is int and n > 0 for n in (tensor, pipeline)) or rank not in (None, *range(count)):
        raise UsageError(f"there is no rank {rank} among tensor={tensor} x pipeline={pipeline}")
    if cuts is not None and len(cuts) != pipeline - 1:
        raise UsageError(f"{pipeline} stages need {pipeline - 1} cuts; got {cuts}")
    if type(dynamic_shapes) is not bool:
        raise UsageError("the stages have arguments of their own, so dynamic_shapes is True or False here")
    inputs: Any = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    model = _sharing_weights(model).eval()
    if plan is None and tensor > 1:
        plan = find_plan(model, *inputs, ranks=tensor, cut_all=True)
    styles = cut_layers(plan, model, tensor) if plan else {}
    stages: Sequence[nn.Module] = split(model, pipeline, cuts) if pipeline > 1 else [model]
    for stage in stages:
        if isinstance(stage, DecoderStage):
            stage.signature = Signature(len(inputs))
    stem, dot, suffix = location.name.rpartition(".")
    paths = []
    for at, stage in enumerate(stages):
        for part in range(tensor):
            if rank in (None, number := at * tensor + part):
                program = trace(_part(stage, styles, part, tensor), inputs, None, dynamic_shapes)
                name = f"{stem}.rank{number}.{suffix}" if dot else f"{suffix}.rank{number}"
                note = ExportMetadata(tensor_rank=part, tensor_size=tensor)
                paths += write(program, location.parent / name, chosen, key, external_bytes, None, note)
        if at + 1 < len(stages):
            with torch.no_grad():  # Only the shapes matter, and a rank's part gives a rank's shapes.
                inputs = _part(stage, styles, 0, tensor, alone=True)(*inputs)
    return paths


def _sharing_weights(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def _part(
    stage: nn.Module, styles: Mapping[str, Style], rank: int, ranks: int, *, alone: bool = False
) -> nn.Module:
    part, made = _sharing_weights(stage), dict[int, nn.Parameter]()
    for name, layer in list(part.named_modules()):
        if name in styles and ranks > 1:
            # A stage may have only the name of a tied weight, with no layer around it.
            if not isinstance(layer, nn.Linear | nn.Embedding):
                if hasattr(layer, "weight"):
                    delattr(layer, "weight")
                continue
            dim = cut_dimension(layer, styles[name]) or 0
            if id(layer.weight) not in made:
                made[id(layer.weight)] = _chunk(layer.weight, dim, rank, ranks)
            cut = _CutLayer(layer, made[id(layer.weight)], styles[name], rank, ranks, alone)
            if not name:
                return cut
            part.set_submodule(name, cut)
    return part


def _chunk(weight: torch.Tensor, dim: int, rank: int, ranks: int) -> nn.Parameter:
    return nn.Parameter(weight.detach().chunk(ranks, dim)[rank].clone(memory_format=torch.contiguous_format))


class _CutLayer(nn.Module):
    """One rank's shard of a tensor-parallel layer, on plain tensors. It uses only all-reduce."""

    def __init__(
        self,
        layer: nn.Linear | nn.Embedding,
        weight: nn.Parameter,
        style: Style,
        rank: int,
        ranks: int,
        alone: bool,
    ) -> None:
        super().__init__()
        self._style, self._rank, self._ranks, self._looks_up = (
            style,
            rank,
            ranks,
            isinstance(layer, nn.Embedding),
        )
        self._sum = torch.clone if alone else traced_sum
        bias = getattr(layer, "bias", None)
        self.weight = weight
        self.bias = bias if bias is None or style.startswith("row") else _chunk(bias, 0, rank, ranks)

    def forward(self, given: torch.Tensor) -> torch.Tensor:
        if self._style.startswith("column"):
            part = (
                functional.embedding(given, self.weight)
                if self._looks_up
                else functional.linear(given, self.weight, self.bias)
            )
            if self._style == "column":
                return part
            width = part.shape[-1]
            return self._sum(
                functional.pad(part, (self._rank * width, (self._ranks - 1 - self._rank) * width))
            )
        if self._looks_up:
            rows = given - self._rank * len(self.weight)
            elsewhere = (rows < 0) | (rows >= len(self.weight))
            found = functional.embedding(rows.masked_fill(elsewhere, 0), self.weight)
            return self._sum(found.masked_fill(elsewhere.unsqueeze(-1), 0))
        if self._style == "row_scatter":
            given = given.narrow(-1, self._rank * self.weight.shape[1], self.weight.shape[1])
        total = self._sum(functional.linear(given, self.weight))
        return total if self.bias is None else total + self.bias
