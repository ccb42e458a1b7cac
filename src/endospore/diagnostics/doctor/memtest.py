"""Testing memory: each pattern is written over the whole buffer before any of it is read back."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator

import torch

from endospore.diagnostics.doctor.health import Faulty

_ALTERNATING = 0x5555555555555555
_SCRAMBLER = 0x2545F4914F6CDD1D
_CPU_CHUNK_WORDS = 1 << 18
_GPU_CHUNK_WORDS = 1 << 24
_ALWAYS = 5  # How many patterns are tried however little time there is.


def check_memory(words: torch.Tensor, seconds: float) -> str:
    """Test the memory of a one-dimensional tensor of int64."""
    chunks = words.split(_CPU_CHUNK_WORDS if words.is_cpu else _GPU_CHUNK_WORDS)
    places = torch.arange(len(chunks[0]), device=words.device)
    expected, began = torch.empty_like(places), time.monotonic()
    for count, (stride, base) in enumerate(_patterns(), 1):
        ramp = places * stride
        for reading in (False, True):
            for number, chunk in enumerate(chunks):
                start = _signed(base + number * len(places) * stride)
                target = expected[: len(chunk)] if reading else chunk
                torch.add(ramp[: len(chunk)], start, out=target)
                if reading and not torch.equal(chunk, target):
                    raise Faulty(_describe(chunk, target, number * len(places)))
        if count >= _ALWAYS and time.monotonic() - began >= seconds:
            break
    return f"{count:,} patterns over {words.nbytes / 1e6:,.0f} MB"


def _patterns() -> Iterator[tuple[int, int]]:
    """Word i is to hold `base + i * stride`. One that depends on its address shows a broken address line."""
    yield from ((_SCRAMBLER, 0), (0, 0), (0, -1), (0, _ALTERNATING), (0, ~_ALTERNATING))
    for turn in itertools.count(1):
        walking = 1 << turn % 64
        yield from ((0, walking), (0, ~walking), (_signed(_SCRAMBLER * (2 * turn + 1)), turn))


def _signed(number: int) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


def _describe(found: torch.Tensor, expected: torch.Tensor, offset: int) -> str:
    wrong = (found != expected).nonzero()[:, 0]
    if not len(wrong):
        return f"two readings of the words after byte {8 * offset:,} differ"
    read, written = (int(words[wrong[0]]) % (1 << 64) for words in (found, expected))
    place = 8 * (offset + int(wrong[0]))
    return f"the word at byte {place:,} reads {read:#018x}, but {written:#018x} was written"
