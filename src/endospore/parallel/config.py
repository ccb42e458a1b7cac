"""`ParallelConfig`: the degrees of data, tensor and pipeline parallelism, and their options."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import torch

from endospore.errors import UsageError
from endospore.parallel.plan import Plan

Schedule: TypeAlias = Literal["1f1b", "gpipe", "interleaved", "zero_bubble_v"]


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    """How to spread a model. Ranks form a grid of pipeline x data x tensor, the last varying fastest."""

    #: How many groups of ranks get different data. None takes the ranks that are left.
    data: int | None = None
    #: Among how many of those groups the weights and the optimizer's state are cut.
    optimizer_shards: int | Literal["all"] = 1
    #: 1 keeps gradients whole over a step's microbatches, 2 cuts them after each, and 3 also frees
    #: each layer's gathered weights between its forward and its backward pass.
    optimizer_level: Literal[1, 2, 3] = 3

    #: Among how many ranks `plan` cuts layers.
    tensor: int = 1
    plan: Plan | None = None

    #: Over how many ranks the layers are spread, one after the other.
    pipeline: int = 1
    #: "interleaved" and "zero_bubble_v" put two stages on each rank.
    schedule: Schedule = "1f1b"
    #: The first layer of each stage but the first. None balances the stages' parameters.
    cuts: tuple[str, ...] | None = None
    #: Into how many equal parts `step` cuts a batch. None is one for each stage.
    microbatches: int | None = None

    #: Neighbouring layers share a collective until it carries this many megabytes.
    fusion_mb: float = 64
    #: The type in which gradients are averaged. None is the type that they have.
    reduce_dtype: torch.dtype | None = None
    #: Whether every rank starts from rank 0's weights.
    broadcast: bool = True

    def __post_init__(self) -> None:
        counts = {"data": None, "optimizer_shards": "all", "tensor": 1, "pipeline": 1, "microbatches": None}
        for name, special in counts.items():
            if (value := getattr(self, name)) != special and (type(value) is not int or value < 1):
                raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}")
        for name, choices in (("optimizer_level", (1, 2, 3)), ("schedule", get_args(Schedule))):
            if getattr(self, name) not in choices:
                raise UsageError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        if not isinstance(self.fusion_mb, int | float) or not 0 <= self.fusion_mb < 1e9:
            raise UsageError(f"fusion_mb must be a number of megabytes, not {self.fusion_mb!r}")
        if self.reduce_dtype is not None and not getattr(self.reduce_dtype, "is_floating_point", False):
            raise UsageError(f"reduce_dtype must be a floating-point torch dtype, not {self.reduce_dtype!r}")
        if self.plan is not None and not isinstance(self.plan, Plan):
            object.__setattr__(self, "plan", Plan(self.plan))
        if self.tensor > 1 and self.plan is None:
            raise UsageError("tensor parallelism needs a plan. Write a `Plan`, or call `find_plan`.")
        if self.cuts is not None:
            object.__setattr__(self, "cuts", (self.cuts,) if isinstance(self.cuts, str) else tuple(self.cuts))
            if len(self.cuts) != self.stages - 1:
                raise UsageError(f"{self.stages} stages need {self.stages - 1} cuts; got {self.cuts}")
        if self.pipeline == 1 and self.schedule != "1f1b":
            raise UsageError(f"the schedule {self.schedule!r} needs a pipeline of two ranks or more")
        parts = self.microbatches or self.stages
        if self.schedule != "gpipe" and (
            parts < self.pipeline or (self.schedule == "interleaved" and parts % self.pipeline)
        ):
            raise UsageError(
                f"{self.schedule!r} cannot fill a pipeline of {self.pipeline} with {parts} microbatches. "
                f"Use a multiple of {self.pipeline}."
            )

    @property
    def stages(self) -> int:
        return self.pipeline * (2 if self.schedule in ("interleaved", "zero_bubble_v") else 1)

    def grid(self, world_size: int) -> dict[str, int]:
        """The length of each axis of the ranks' grid. Data parallelism is `replica` x `shard`."""
        data = self.data or max(1, world_size // (self.pipeline * self.tensor))
        if self.pipeline * data * self.tensor != world_size:
            raise UsageError(
                f"pipeline={self.pipeline} x data={data} x tensor={self.tensor} needs "
                f"{self.pipeline * data * self.tensor} ranks, and there are {world_size}"
            )
        shards = data if self.optimizer_shards == "all" else self.optimizer_shards
        if data % shards:
            raise UsageError(f"{data} data-parallel groups cannot share {shards} optimizer shards")
        return {"pipeline": self.pipeline, "replica": data // shards, "shard": shards, "tensor": self.tensor}
