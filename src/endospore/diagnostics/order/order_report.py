"""What a check of the order finds, and how it is put into words."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from endospore.host.cpulists import format_cpus


@dataclass(frozen=True, kw_only=True)
class Call:
    """An operation as some ranks issued it. `number` counts from 1 in its group, or between its two ranks."""

    ranks: tuple[int, ...]
    operation: str
    group: str
    members: str
    number: int
    source: str

    def __str__(self) -> str:
        where = f", at {self.source}" if self.source else ""
        return f"{self.operation}, number {self.number} in group {self.group} (ranks {self.members}){where}"


@dataclass(frozen=True, kw_only=True)
class OrderFinding:
    """One way in which the ranks disagree.

    Attributes:
        kind: "missing": `ranks` lack an operation. "mismatch": they issue another one than the rest.
            "cycle": each waits for the next, which is a deadlock. "absent": they left no record.
        calls: The operations concerned. In a cycle, the one that each rank waits in.
    """

    kind: Literal["missing", "mismatch", "cycle", "absent"]
    ranks: tuple[int, ...]
    calls: tuple[Call, ...]
    message: str


@dataclass(frozen=True, kw_only=True)
class OrderReport:
    """The outcome of a check. Only the first disagreement in each group is reported."""

    ranks: tuple[int, ...]
    operations: int
    findings: tuple[OrderFinding, ...]

    @property
    def ok(self) -> bool:
        return not self.findings

    def __str__(self) -> str:
        return "\n".join(finding.message for finding in self.findings) or (
            f"the order is consistent: {self.operations:,} operations on {name_ranks(self.ranks)}"
        )


def name_ranks(ranks: Collection[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {format_cpus(ranks)}"


def missing(ranks: Collection[int], call: Call) -> OrderFinding:
    message = f"missing on {name_ranks(ranks)}: the counterpart of {call}, issued by {name_ranks(call.ranks)}"
    return OrderFinding(kind="missing", ranks=tuple(ranks), calls=(call,), message=message)


def mismatch(calls: list[Call]) -> OrderFinding:
    """The variant with the most ranks is taken to be right. In a tie, all are named."""
    calls = sorted(calls, key=lambda call: -len(call.ranks))
    odd = calls if len(calls[0].ranks) == len(calls[1].ranks) else calls[1:]
    lines = (f"\n  {name_ranks(call.ranks)}: {call}" for call in calls[:8])
    return OrderFinding(
        kind="mismatch",
        ranks=tuple(sorted(rank for call in odd for rank in call.ranks)),
        calls=tuple(calls),
        message=f"mismatch in group {calls[0].group}:{''.join(lines)}",
    )


def cycle(calls: list[Call]) -> OrderFinding:
    ranks = [call.ranks[0] for call in calls]
    lines = (
        f"\n  rank {rank} waits for rank {following} in {call}"
        for rank, following, call in zip(ranks, [*ranks[1:], ranks[0]], calls, strict=True)
    )
    message = f"deadlock, in a cycle of {len(ranks)} ranks:{''.join(lines)}"
    return OrderFinding(kind="cycle", ranks=tuple(ranks), calls=tuple(calls), message=message)


def absent(ranks: Collection[int]) -> OrderFinding:
    message = f"missing: any record of {name_ranks(ranks)}, which the others communicate with"
    return OrderFinding(kind="absent", ranks=tuple(sorted(ranks)), calls=(), message=message)
