"""Sending known bytes between pairs of ranks, to single out a link that is slow or that corrupts.

Ranks talk in the default group, so that no group is made, and compare notes through the store.
"""

from __future__ import annotations

import itertools
import math
import socket
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
import torch.distributed as dist

from endospore.checkpoint.save_group import SaveGroup
from endospore.diagnostics.doctor.health import Check

Pair = tuple[int, int]

_PAYLOAD_BYTES = {"cpu": 2 << 20, "cuda": 64 << 20}
_TRIPS = 5
_TRIPS_WHEN_IN_DOUBT = 25
_SLOW = 4.0  # How many times slower than the usual a link has to be.
_ALL_PAIRS_UP_TO = 16
_MOST_RETESTS = 32


class _LinkMeasurement(NamedTuple):
    """What one rank of a pair measured. Only the lower rank reports a `rate`, in bytes a second."""

    pair: Pair
    rate: float = 0.0
    damage: str = ""
    error: str = ""


def share(save_group: SaveGroup, mine: object, kind: Any, timeout_s: float) -> list[Any]:
    """All-gather a JSON value of type `kind` through the store, so that no link under test is used."""
    exchange = save_group.new_exchange("test the hardware", timeout_s=timeout_s)
    packed = exchange.round(lambda: msgspec.json.encode(mine), lambda all_: b"[" + b",".join(all_) + b"]")
    found: list[Any] = msgspec.json.decode(packed, type=list[kind])
    return found


def choose_pairs(hosts: Sequence[str]) -> list[Pair]:
    """The pairs of ranks to test, given each rank's host: all pairs, in a small job.

    In a large one, all pairs within a host, and each rank with the same local rank 1, 2, 4... hosts further
    on.
    """
    if len(hosts) <= _ALL_PAIRS_UP_TO:
        return list(itertools.combinations(range(len(hosts)), 2))
    by_host = defaultdict(list)
    for rank, host in enumerate(hosts):
        by_host[host].append(rank)
    host_ranks = list(by_host.values())
    pairs = {pair for ranks in host_ranks for pair in itertools.combinations(ranks, 2)}
    for power, (index, ranks) in itertools.product(
        range((len(host_ranks) - 1).bit_length()), enumerate(host_ranks)
    ):
        others = host_ranks[(index + 2**power) % len(host_ranks)]
        pairs.update((min(pair), max(pair)) for pair in zip(ranks, itertools.cycle(others)))
    return sorted(pairs)


def in_rounds(pairs: Sequence[Pair]) -> list[Pair]:
    """An order in which pairs with no rank in common follow each other, and so run at the same time."""
    busy: dict[int, set[int]] = defaultdict(set)
    rounds = {}
    for low, high in pairs:
        rounds[low, high] = turn = next(
            n for n in itertools.count() if n not in busy[low] and n not in busy[high]
        )
        busy[low].add(turn)
        busy[high].add(turn)
    return sorted(pairs, key=rounds.__getitem__)


def check_links(save_group: SaveGroup, device: torch.device, timeout_s: float) -> list[Check]:
    hosts: list[str] = share(save_group, socket.gethostname(), str, timeout_s)

    def measure(pairs: Sequence[Pair], trips: int) -> list[_LinkMeasurement]:
        mine = [
            _exchange(pair, save_group.rank, device, trips, timeout_s)
            for pair in pairs
            if save_group.rank in pair
        ]
        return [
            trial
            for theirs in share(save_group, mine, list[_LinkMeasurement], 2 * timeout_s)
            for trial in theirs
        ]

    trials = measure(in_rounds(choose_pairs(hosts)), _TRIPS)
    if not any(trial.error for trial in trials):
        for pair in list(_slow(trials, hosts))[:_MOST_RETESTS]:  # Alone, since links can crowd each other.
            trials += measure([pair], _TRIPS_WHEN_IN_DOUBT)
    return list(_judge(trials, hosts))


def _exchange(pair: Pair, rank: int, device: torch.device, trips: int, timeout_s: float) -> _LinkMeasurement:
    peer, timeout = sum(pair) - rank, timedelta(seconds=timeout_s)
    size = _PAYLOAD_BYTES.get(device.type, _PAYLOAD_BYTES["cuda"])
    mine, theirs = (
        torch.from_numpy(np.random.default_rng(ends).integers(1 << 63, size=size // 8)).to(device)
        for ends in ((rank, peer), (peer, rank))
    )
    arrived, best_s, damage = torch.empty_like(theirs), math.inf, ""
    moves = [(dist.isend, mine), (dist.irecv, arrived)]
    try:
        for _ in range(trips):
            arrived.zero_()
            began = time.perf_counter()
            for move, tensor in moves if rank < peer else reversed(moves):
                if work := move(tensor, peer):
                    work.wait(timeout)
            if arrived.is_cuda:
                torch.cuda.synchronize(device)
            best_s = min(best_s, time.perf_counter() - began)
            if not torch.equal(arrived, theirs):
                count = int((arrived.view(torch.uint8) != theirs.view(torch.uint8)).sum())
                damage = f"{count:,} of {size:,} bytes from rank {peer} arrived changed at rank {rank}"
            mine.bitwise_not_()  # So that each bit is sent both as 0 and as 1.
            theirs.bitwise_not_()
    except RuntimeError as error:
        return _LinkMeasurement(pair, damage=damage, error=f"rank {rank}: {error!s:.200}")
    return _LinkMeasurement(pair, 2 * size / best_s if rank < peer else 0.0, damage)


def _rates(trials: Sequence[_LinkMeasurement], hosts: Sequence[str]) -> dict[bool, dict[Pair, float]]:
    """Each pair's best rate, among the pairs within a host (True) and those across hosts (False)."""
    rates: dict[bool, dict[Pair, float]] = defaultdict(dict)
    for pair, rate, _, _ in trials:
        if rate:
            alike = rates[hosts[pair[0]] == hosts[pair[1]]]
            alike[pair] = max(rate, alike.get(pair, 0.0))
    return rates


def _usual(rates: dict[Pair, float]) -> float:
    """The typical rate: the upper quartile, since one slow rank in a small job slows half of the links."""
    return sorted(rates.values())[len(rates) * 3 // 4]


def _slow(trials: Sequence[_LinkMeasurement], hosts: Sequence[str]) -> dict[Pair, str]:
    return {
        pair: f"{rate / 1e9:.3g} GB/s, where such links have {usual / 1e9:.3g} GB/s"
        for alike in _rates(trials, hosts).values()
        for usual in [_usual(alike)]
        for pair, rate in alike.items()
        if rate * _SLOW < usual
    }


def _judge(trials: Sequence[_LinkMeasurement], hosts: Sequence[str]) -> Iterator[Check]:
    faults = _slow(trials, hosts) | {trial.pair: trial.damage for trial in trials if trial.damage}
    errors = {trial.pair: trial.error for trial in trials if trial.error}
    for pair, detail in sorted((errors | faults).items()):
        target = " and ".join(f"rank {rank} ({hosts[rank]})" for rank in pair)
        yield Check(
            name="links", target=target, status="faulty" if pair in faults else "could-not-run", detail=detail
        )
    for rank, count in Counter(rank for pair in faults for rank in pair).most_common(1):
        if count == len(faults) > 1:
            detail = f"it is in all {count} faulty pairs"
            yield Check(name="links", target=f"rank {rank} ({hosts[rank]})", status="faulty", detail=detail)
    for within, alike in _rates(trials, hosts).items():
        if good := [rate / 1e9 for pair, rate in alike.items() if pair not in faults and pair not in errors]:
            yield Check(
                name="links",
                target=f"{len(good):,} of {len(alike):,} pairs {'within' if within else 'across'} hosts",
                status="healthy",
                detail=f"{statistics.median(good):.3g} GB/s, and {min(good):.3g} GB/s at the least",
            )
