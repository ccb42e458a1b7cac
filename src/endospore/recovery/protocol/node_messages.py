"""What a node's relay and the coordinator say to each other."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from struct import pack
from typing import Final, TypeVar

from msgspec import Struct, msgpack
from msgspec.structs import replace

from endospore.recovery.protocol.messages import (
    Finished,
    FromCoordinator,
    FromWorker,
    Heartbeat,
    Message,
    Vote,
)

_M = TypeVar("_M", Vote, Finished)
FLOAT: Final = "d"
INT: Final = "q"
"""A column has a value for each of a run of ranks, as the bytes of an `array` of one of these types."""

decode_vote = lru_cache(maxsize=8)(msgpack.Decoder(Vote).decode)
"""Nodes mostly send the same bytes, and then get the same object."""


class AlikeVotes(Message, frozen=True, gc=False):
    """The votes of the ranks from `first` up to `end`, which are `common` but for the fields that follow it.

    Of their costs, only the highest are kept.
    """

    first: int
    end: int
    common: bytes  # For `decode_vote`, or empty if the vote itself is at hand.
    metrics: dict[str, bytes]
    fingerprints: bytes
    snapshot_s: float
    audit_s: float

    @classmethod
    def of(cls, rank: int, vote: Vote) -> AlikeVotes:
        metrics = {name: pack(FLOAT, value) for name, value in vote.metrics.items()}
        return cls(rank, rank + 1, b"", metrics, pack(INT, vote.fingerprint), vote.snapshot_s, vote.audit_s)

    @classmethod
    def merge(cls, votes: Mapping[int, Vote]) -> list[AlikeVotes]:
        def common(vote: Vote) -> bytes:
            return msgpack.encode(replace(vote, metrics={}, fingerprint=0, snapshot_s=0.0, audit_s=0.0))

        merged = []
        for first, end, own in _runs(votes, common):
            costs = max(vote.snapshot_s for vote in own), max(vote.audit_s for vote in own)
            fingerprints = array(INT, [vote.fingerprint for vote in own]).tobytes()
            merged.append(cls(first, end, common(own[0]), _columns(own), fingerprints, *costs))
        return merged

    def of_rank(self, rank: int) -> Vote:
        at = rank - self.first
        vote = replace(decode_vote(self.common), snapshot_s=self.snapshot_s, audit_s=self.audit_s)
        return replace(vote, metrics=_row(self.metrics, at), fingerprint=array(INT, self.fingerprints)[at])


class AlikeReports(Message, frozen=True, gc=False):
    """The `Finished` of the ranks from `first` up to `end`."""

    first: int
    end: int
    generation: int
    step: int
    metrics: dict[str, bytes]
    work_s: bytes

    @classmethod
    def of(cls, rank: int, report: Finished) -> AlikeReports:
        metrics = {name: pack(FLOAT, value) for name, value in report.metrics.items()}
        return cls(rank, rank + 1, report.generation, report.step, metrics, pack(FLOAT, report.work_s))

    @classmethod
    def merge(cls, reports: Mapping[int, Finished]) -> list[AlikeReports]:
        return [
            cls(first, end, own[0].generation, own[0].step, _columns(own), _column(r.work_s for r in own))
            for first, end, own in _runs(reports, lambda report: (report.generation, report.step))
        ]

    def of_rank(self, rank: int) -> Finished:
        at = rank - self.first
        return Finished(self.generation, self.step, _row(self.metrics, at), array(FLOAT, self.work_s)[at])


class Heard(Struct, frozen=True, array_like=True, gc=False):
    """A rank's latest heartbeat. The times say how long ago it came, and what the earlier ones showed."""

    rank: int
    beat: Heartbeat
    age_s: float
    same_work_s: float
    same_collectives_s: float


class Heartbeats(Message, frozen=True):
    heard: list[Heard]


class Relayed(Message, frozen=True):
    rank: int
    message: FromWorker


class Relaying(Message, frozen=True):
    """A relay's first message. Its workers need to hear something every `keepalive_s`."""

    keepalive_s: float


class Admitted(Message, frozen=True):
    """What comes for this rank from now on is meant for this incarnation."""

    rank: int
    incarnation: int


class Deliver(Message, frozen=True):
    """Pass this on to `ranks`, or with None to all. `alert` says whether heartbeats are wanted."""

    message: FromCoordinator | Heartbeat
    ranks: list[int] | None = None
    alert: bool = False


Gathered = AlikeVotes | AlikeReports | Heartbeats | Relayed
ToRelay = Admitted | Deliver


def _runs(messages: Mapping[int, _M], key: Callable[[_M], object]) -> Iterator[tuple[int, int, list[_M]]]:
    """Each run of consecutive ranks with equal keys and names of metrics: its bounds, and its messages."""

    def likeness(item: tuple[int, int]) -> object:
        place, rank = item
        return rank - place, key(messages[rank]), messages[rank].metrics.keys()

    for _, run in groupby(enumerate(sorted(messages)), likeness):
        ranks = [rank for _, rank in run]
        yield ranks[0], ranks[-1] + 1, [messages[rank] for rank in ranks]


def _column(values: Iterable[float]) -> bytes:
    return array(FLOAT, values).tobytes()


def _columns(messages: Sequence[Vote | Finished]) -> dict[str, bytes]:
    return {name: _column(message.metrics[name] for message in messages) for name in messages[0].metrics}


def _row(columns: dict[str, bytes], index: int) -> dict[str, float]:
    return {name: array(FLOAT, column)[index] for name, column in columns.items()}
