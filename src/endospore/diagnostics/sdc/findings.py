"""The settings and the results of the search for silent corruption. Neither needs torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from endospore.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class SdcConfig:
    """How hard to look for silent data corruption.

    Attributes:
        every: The steps whose numbers are multiples of this are checked.
        matmuls: Check each matrix product of those steps against its operands.
        replicas: Compare parameters and optimizer state between the ranks that should hold the same.
            This is a collective.
    """

    every: int = 20
    matmuls: bool = True
    replicas: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.every, bool) or not isinstance(self.every, int) or self.every < 1:
            raise UsageError(f"every must be a whole number of at least 1, not {self.every!r}.")
        if not (self.matmuls or self.replicas):
            raise UsageError("with matmuls and replicas both off, nothing would be checked.")


@dataclass(frozen=True, kw_only=True)
class Corruption:
    """A value that cannot be right.

    Attributes:
        kind: "matmul": a product does not follow from its operands. "replica": a tensor differs from its
            replicas. "replay": the same work gave two results.
        ranks: Where it is. Replicas with no majority are all named.
        layer: The module, or the tensor, by its name in the model.
    """

    kind: Literal["matmul", "replica", "replay"]
    ranks: tuple[int, ...]
    layer: str
    detail: str

    def __str__(self) -> str:
        return f"rank {' or '.join(map(str, self.ranks))}, {self.layer}: {self.detail}"


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The result of `replay`: the "device" is at fault, with `evidence`, or else the "data" is."""

    cause: Literal["device", "data"]
    evidence: tuple[Corruption, ...] = ()
