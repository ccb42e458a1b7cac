"""Reading all of a checkpoint, in bounded memory, to find what is damaged."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from endospore.checkpoint.load_report import MOST_NAMED, listed
from endospore.errors import CorruptCheckpointError
from endospore.tensors.region import Region
from endospore.tensors.stream import shard_batches
from endospore.tensors.tensor_source import Contents, Read, require_cover
from endospore.tensors.threads import for_each


@dataclass(frozen=True)
class Verification:
    """What `verify` read, and found nothing wrong with.

    Attributes:
        tensors: How many there are, with tied ones counted once.
        checksummed: False for a file with no checksums, in which only damage to the structure can be found.
        unread: The paths of the files in its folder that were not checked, as they hold no checkpoint.
    """

    path: str
    format: str
    tensors: int
    nbytes: int
    checksummed: bool
    unread: tuple[str, ...] = ()


def verify_contents(contents: Contents, path: str) -> Verification:
    """Read every shard, replicas included. Raises one error that names all the damaged tensors."""
    source = contents.source
    failures: dict[str, CorruptCheckpointError] = {}

    def check(pieces: list[tuple[str, int, Region]]) -> None:
        carriers = [source.tensors[name].dtype.carrier for name, _, _ in pieces]
        reads = [
            Read(n, s, r.start, np.empty(r.shape, c)) for (n, s, r), c in zip(pieces, carriers, strict=True)
        ]
        try:
            source.read(reads)
        except CorruptCheckpointError as error:
            if len(pieces) == 1:
                failures.setdefault(pieces[0][0], error)
                return
            for piece in pieces:
                check([piece])

    for name, info in source.tensors.items():
        try:
            require_cover(source, name, info.region)
        except CorruptCheckpointError as error:
            failures[name] = error
    for_each(check, shard_batches(source.tensors))

    if damaged := [name for name in source.tensors if name in failures]:
        first = failures[damaged[0]]
        problems = dict.fromkeys(str(failures[name]) for name in damaged[:MOST_NAMED])
        details = "".join(f"\n  {text}" for text in problems)
        summary = CorruptCheckpointError(f"{path}: damage in {listed(damaged)}{details}", tensors=damaged)
        summary.path = first.path
        raise summary from first
    nbytes = sum(info.nbytes for info in source.tensors.values())
    return Verification(path, contents.format, len(source.tensors), nbytes, contents.checksummed)
