"""The last few operations of each rank, and what they say about a hang."""

from __future__ import annotations

from collections.abc import Mapping

import msgspec

from endospore.diagnostics.order.check import check_traces
from endospore.diagnostics.order.trace import Operation, Pairing, Trace

_Packed = tuple[list[Operation], list[tuple[Pairing, int]]]
_MOST_FINDINGS = 3


def pack(trace: Trace) -> bytes:
    return msgspec.msgpack.encode((trace.operations, list(trace.before.items())))


def unpack(data: bytes) -> Trace:
    operations, before = msgspec.msgpack.decode(data, type=_Packed)
    return Trace(operations=operations, before=dict(before))


def explain_hang(tails: Mapping[int, bytes]) -> str:
    """One line on what the ranks' packed traces disagree about, or nothing if they do not."""
    try:
        findings = check_traces(
            {rank: unpack(tail) for rank, tail in tails.items()}, all_ranks=False
        ).findings
    except ValueError:
        return ""
    lines = (finding.message.replace(":\n  ", ": ").replace("\n  ", "; ") for finding in findings)
    return "; ".join(list(lines)[:_MOST_FINDINGS])
