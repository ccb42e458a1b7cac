"""Comparing tensors that should be bitwise equal across ranks, by their fingerprints."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable

import msgspec
import torch
import torch.distributed as dist
from zlib_ng import zlib_ng

from endospore.diagnostics.sdc.findings import Corruption
from endospore.pytorch.comm.collectives import collective_device
from endospore.pytorch.comm.gather import all_gather_bytes

_MODULUS = (1 << 40) - 87  # A prime, small enough that the sum over any job's ranks fits 64 bits.
_INTEGERS = {1: torch.uint8, 2: torch.int16}

_Prints = list[tuple[tuple[int, ...], list[tuple[str, int]]]]
"""For each set of replicas that a rank is in, the names and fingerprints of the tensors that they share."""


def fingerprint(tensor: torch.Tensor) -> int:
    """A checksum of a tensor's bits, which changes whenever any single element does."""
    flat = tensor.detach().contiguous().view(-1)
    if not flat.numel():
        return 0
    if flat.is_cpu:
        return zlib_ng.crc32(flat.view(torch.uint8).numpy().data)
    return int(flat.view(_INTEGERS.get(flat.element_size(), torch.int32)).sum())


def compare_replicas(tensors: Iterable[tuple[str, torch.Tensor, tuple[int, ...]]]) -> list[Corruption]:
    """Every rank calls this and gets the same findings. If all is well, that takes one tiny all-reduce."""
    shared = defaultdict(list)
    for name, tensor, ranks in tensors:
        shared[ranks].append((name, fingerprint(tensor)))
    rank, balance = dist.get_rank(), 0
    for ranks, prints in shared.items():  # The first of each set subtracts what all the others should add.
        digest = int.from_bytes(hashlib.sha256(msgspec.msgpack.encode((ranks, prints))).digest()[:8])
        balance += digest * (1 - len(ranks) if rank == ranks[0] else 1)
    total = torch.tensor([balance % _MODULUS], device=collective_device())
    dist.all_reduce(total)
    if int(total) % _MODULUS == 0:
        return []
    parts = all_gather_bytes(msgspec.msgpack.encode(list(shared.items())), collective_device())
    try:
        everyone = [msgspec.msgpack.decode(part, type=_Prints) for part in parts]
    except msgspec.DecodeError:  # A job has muted its collectives for another fault.
        return []
    dist.all_reduce(total)  # No rank may act on the findings, and so cut the others off, until all have them.
    return _outvote(everyone)


def _outvote(everyone: list[_Prints]) -> list[Corruption]:
    """One finding for each set of ranks that differs from the majority, naming the first such tensor."""
    camps: dict[object, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    names = {}
    for rank, sets in enumerate(everyone):
        for ranks, name, value in ((ranks, *pair) for ranks, prints in sets for pair in prints):
            camps[ranks, name][value].append(rank)
            names[ranks, name] = name
    odd: dict[tuple[tuple[int, ...], bool], list[str]] = defaultdict(list)
    for key, name in names.items():
        largest, *others = sorted(camps[key].values(), key=len, reverse=True)
        if others:
            tie = len(largest) == len(others[0])
            odd[tuple(sorted(r for camp in (*others, largest * tie) for r in camp)), tie].append(name)
    return [
        Corruption(
            kind="replica",
            ranks=ranks,
            layer=first,
            detail=("the replicas differ, with no majority" if tie else "it differs from its replicas")
            + (f", in {len(more)} more tensors too" if more else ""),
        )
        for (ranks, tie), (first, *more) in odd.items()
    ]
