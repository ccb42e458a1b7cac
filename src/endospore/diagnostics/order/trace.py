"""`Trace`: one rank's collectives, in a form common to our logs, MindSpore's and the flight recorder's."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

PAIRWISE = ("send", "recv")

# By a part of the name that PyTorch or MindSpore has for it, less its underscores. The first match counts.
_KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "batchisend": None,
    "receive": "recv",
    **{name: name for name in ("broadcast", "reduce", "gather", "scatter", "barrier", *PAIRWISE)},
}
# Which side of an operation has the same shapes on every rank. In the others, ranks may differ.
_SAME_INPUTS = ("all_reduce", "broadcast", "reduce", "reduce_scatter", "gather", "send")
_SAME_OUTPUTS = ("all_gather", "scatter", "recv")


class Operation(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """A collective, a send or a receive. What is None was not recorded, and agrees with anything.

    Attributes:
        members: The group's ranks, as in "0-3,8".
        peer: The root, or the other end.
        blocking: Whether the rank goes on only once its peers have come.
    """

    kind: str
    group: str
    members: str
    shape: str | None = None
    dtype: str | None = None
    reduction: str | None = None
    peer: int | None = None
    tag: int = 0
    blocking: bool = True
    source: str = ""

    @property
    def terms(self) -> tuple[object, ...]:
        """What the ranks must agree on."""
        if self.kind in PAIRWISE:
            return "transfer", self.shape, self.dtype, None, None
        return self.kind, self.shape, self.dtype, self.reduction, self.peer

    def channel(self, rank: int) -> Pairing:
        if self.kind not in PAIRWISE:
            return Pairing(self.group, self.members)
        sender, receiver = (rank, self.peer) if self.kind == "send" else (self.peer, rank)
        return Pairing(self.group, "", sender, receiver, self.tag)

    def __str__(self) -> str:
        way = {"send": "to rank", "recv": "from rank"}.get(self.kind, "with root")
        data = f"{self.dtype or ''}{self.shape or ''}"
        return (
            f"{self.kind}{f' ({self.reduction})' if self.reduction else ''}{f' of {data}' if data else ''}"
            f"{'' if self.peer is None else f' {way} {self.peer}'}"
        )


class Pairing(NamedTuple):
    """Where operations are matched by their order: a group, or one direction between two ranks."""

    group: str
    members: str
    sender: int | None = None
    receiver: int | None = None
    tag: int = 0


@dataclass(kw_only=True)
class Trace:
    """One rank's operations, in the order of issue.

    Attributes:
        before: How many operations of each channel came before the first one here.
        forgetful: Channels that `before` leaves out may have had operations too.
        path, lines: The file, and each operation's line in it, for operations with no source.
    """

    operations: Sequence[Operation]
    before: dict[Pairing, int] = field(default_factory=dict)
    forgetful: bool = False
    path: str = ""
    lines: Sequence[int] = ()

    def source(self, index: int) -> str:
        return self.operations[index].source or (f"{self.path}:{self.lines[index]}" if self.lines else "")


@functools.lru_cache(maxsize=1024)
def kind_of(name: str) -> str | None:
    plain = name.replace("_", "").lower()
    return next((kind for part, kind in _KINDS.items() if part in plain), None)


def shared_side(kind: str) -> int | None:
    """0 if the inputs of this kind are alike on all ranks, 1 for the outputs, and None for neither."""
    return 0 if kind in _SAME_INPUTS else 1 if kind in _SAME_OUTPUTS else None


def format_shapes(shapes: Iterable[Iterable[int]]) -> str:
    found = [str(list(shape)) for shape in shapes]
    return f"{found[0]} x {len(found)}" if len(found) > 1 and len(set(found)) == 1 else "".join(found)
