"""The result of a dry run."""

from __future__ import annotations

from dataclasses import dataclass

MEMORY_KINDS = (
    "parameters",
    "gradients",
    "optimizer",
    "buffers",
    "communication",
    "activations",
    "temporaries",
    "other",
)


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """One kind of collective in groups of one size. `sent_bytes` is what this rank sends in a ring."""

    kind: str
    group_size: int
    calls: int
    sent_bytes: int


@dataclass(frozen=True, kw_only=True)
class DryRunReport:
    """What one rank needs.

    Attributes:
        steps: How many optimizer steps were played. With none, the figures are those of the whole script.
        gpu: Whether PyTorch was made to choose as it does on a GPU.
        peak_bytes: The most memory that tensors held at once, from the first call of a module on.
        memory: The bytes of each kind at that moment.
        setup_peak_bytes: The most that they held before then, as while a model is built and sharded.
        flops, traffic: Of the last step.
        reads: The places, as `file:line`, that looked at values which a dry run does not have.
    """

    rank: int
    world_size: int
    steps: int
    gpu: bool
    peak_bytes: int
    memory: dict[str, int]
    setup_peak_bytes: int
    flops: int
    traffic: tuple[Traffic, ...]
    reads: tuple[str, ...]
