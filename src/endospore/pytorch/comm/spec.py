"""Descriptions of a process group and of an operation on it, which hold in every generation."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class GroupSpec:
    """A process group's description, from which its `Communicator` is made."""

    name: str
    rank: int
    size: int
    backend: str  # "gloo", or "nccl" for NCCL on CUDA tensors beside gloo on the others.
    timeout: timedelta  # Of each operation.
    ranks: tuple[int, ...] = ()  # Their global ranks, unless they are the world.
    options: Any = None  # The script's `pg_options`.

    def global_rank(self, rank: int) -> int:
        return self.ranks[rank] if self.ranks else rank

    def has_any(self, global_ranks: Collection[int]) -> bool:
        return any(rank in global_ranks for rank in self.ranks) if self.ranks else bool(global_ranks)

    def identify(self, options: Any) -> None:
        """Name the group in a backend's options, for torch's logs and its flight recorder."""
        options.global_ranks_in_group = list(self.ranks)
        options.group_name = self.name.partition("@")[0] if self.ranks else "0"


@dataclass
class Collective:
    """One operation: how to issue it on a real group, and what it writes."""

    name: str
    spec: GroupSpec
    issue: Callable[[dist.ProcessGroup], dist.Work]
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    fill: Callable[[list[torch.Tensor]], None] | None = None  # Gives outputs harmless values, for a failure.
    pairwise: bool = False
    arguments: tuple[Any, ...] = ()
    parts: Sequence[Collective] = ()  # Of a batch.
    syncs_module: bool = field(default=False, init=False)  # DDP is copying parameters or buffers.
    from_script: bool = field(default=False, init=False)  # It came through a process group.
    cuda_device: torch.device | None = field(default=None, init=False)
    uses_nccl: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        for tensor in (*self.outputs[:1], *self.inputs[:1]):
            if tensor.is_cuda:
                self.cuda_device, self.uses_nccl = tensor.device, self.spec.backend == "nccl"

    @property
    def peer(self) -> int | None:
        """The other end of a single send or receive, as a rank of the group."""
        return self.arguments[1] if self.name in ("send", "recv") else None

    def blank(self, outputs: list[torch.Tensor] | None = None) -> None:
        """Put what a failure leaves into the outputs, or into these copies of them."""
        if self.fill and not self.syncs_module:
            with torch.inference_mode():
                self.fill(self.outputs if outputs is None else outputs)
