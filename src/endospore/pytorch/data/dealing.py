"""Which samples of an epoch have been taken, and dealing out the others to another number of ranks."""

from __future__ import annotations

import itertools
import operator
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

_LISTED_BYTES = 4096
_MOST_SAMPLES = 1 << 22  # A sampler that gives more than this, and four times its dataset, counts as endless.


class Seen(msgspec.Struct, frozen=True, array_like=True):
    """The indices that a rank has taken in an epoch: a list, until a bit for each sample takes less room.

    Attributes:
        count: With repeats.
        inherited: The count of the jobs of other sizes before, whose indices every rank has.
    """

    count: int = 0
    inherited: int = 0
    listed: bytes = b""
    bits: bytes = b""

    def plus(self, batches: Iterable[Any], samples: int) -> Seen | None:
        """With these index batches too, or None if they do not number the dataset's `samples`."""
        indices = array("I")
        for batch in batches:
            if (more := _numbers(batch, samples)) is None:
                return None
            indices += more
        count, listed = self.count + len(indices), self.listed + indices.tobytes()
        if len(listed) <= max(_LISTED_BYTES, 0 if self.bits else samples // 8):
            return Seen(count, self.inherited, listed, self.bits)
        return Seen(count, self.inherited, b"", Seen(0, 0, listed, self.bits).packed(samples).tobytes())

    def packed(self, samples: int) -> np.ndarray:
        bits = np.frombuffer(self.bits.ljust(-(-samples // 8), b"\0"), np.uint8).copy()
        listed = np.frombuffer(self.listed, np.uint32)
        np.bitwise_or.at(bits, listed >> 3, (128 >> (listed & 7)).astype(np.uint8))
        return bits


def seen_by_all(ranks: Sequence[Seen], samples: int) -> Seen:
    """Ranks that took the same samples, as under tensor parallelism, count once."""
    count, bits = ranks[0].inherited, Seen().packed(samples)
    for seen in set(ranks):
        count, bits = count + seen.count, bits | seen.packed(samples)
    return Seen(0, count, b"", bits.tobytes())


class Share(msgspec.Struct, frozen=True):
    """One rank's index batches for a whole epoch.

    Attributes:
        is_batched: If not, the sampler gives each index by itself.
    """

    indices: bytes = b""
    lengths: bytes = b""
    is_batched: bool = True

    @classmethod
    def of(cls, sampler: Iterable[Any], samples: int) -> Share | None:
        """Run through a sampler. None if it is endless, or does not number the dataset's `samples`."""
        indices, lengths, batch = array("I"), array("I"), None
        for batch in sampler:
            if (more := _numbers(batch, samples)) is None or len(indices) > max(_MOST_SAMPLES, 4 * samples):
                return None
            indices += more
            lengths.append(len(more))
        return cls(indices.tobytes(), lengths.tobytes(), _is_batch(batch))


def deal(
    shares: Sequence[Share],
    rank: int,
    seen: Seen,
    samples: int,
    *,
    batch_size: int | None,
    drop_last: bool,
    by_batch: bool,
) -> list[Any]:
    """A rank's index batches for the rest of an epoch: its part of what all `shares` hold beyond `seen`.

    Ranks with equal shares get equal parts, and all get equally many batches. Samples are batched anew if
    there is a `batch_size`, and else stay in their batches. Ranks take turns by sample, or `by_batch`.
    """
    distinct = [share for share in dict.fromkeys(shares) if share.lengths]
    if not distinct:
        return []
    place, ways = distinct.index(shares[rank]) if shares[rank].lengths else 0, len(distinct)
    order, batch_of, widest = _in_turns(distinct, by_batch or not batch_size)
    left = _unseen(order, seen, samples, slack=ways * widest)
    if not batch_size:
        parts = np.split(order[left], np.flatnonzero(np.diff(batch_of[left])) + 1) if len(left) else []
        batches = _evened([part.tolist() for part in parts], ways)[place::ways]
        return batches if distinct[0].is_batched else [index for (index,) in batches]
    rest, turn = order[left], ways * batch_size
    rest = rest[: len(rest) // turn * turn] if drop_last else np.resize(rest, len(rest) + -len(rest) % ways)
    turns = (rest[start : start + turn] for start in range(0, len(rest), turn))
    return [(one.reshape(ways, -1)[place] if by_batch else one[place::ways]).tolist() for one in turns]


def _in_turns(shares: Sequence[Share], by_batch: bool) -> tuple[np.ndarray, np.ndarray, int]:
    """All indices in the order of their use, a number for the batch of each, and the largest batch's size."""
    lengths = [np.frombuffer(share.lengths, np.uint32) for share in shares]
    batches = [np.repeat(np.arange(len(own)), own) * len(shares) + at for at, own in enumerate(lengths)]
    turns = batches if by_batch else [np.arange(len(own)) for own in batches]
    order = np.argsort(np.concatenate(turns), kind="stable")
    indices = np.frombuffer(b"".join(share.indices for share in shares), np.uint32)
    return indices[order], np.concatenate(batches)[order], max(int(own.max()) for own in lengths)


def _unseen(order: np.ndarray, seen: Seen, samples: int, slack: int) -> np.ndarray:
    """The places in `order` that are due. Padding and `drop_last` change its length by under `slack`."""
    firsts = np.sort(np.unique(order, return_index=True)[1])
    if len(order) - len(firsts) >= slack:  # It repeats samples on purpose, so only their count matters.
        return np.arange(seen.inherited, len(order))
    left: np.ndarray = firsts[np.unpackbits(seen.packed(samples))[order[firsts]] == 0]
    is_part = len(firsts) + slack <= samples  # It may have drawn another part of the dataset this time.
    due = max(0, len(order) - seen.inherited)
    return left[:due] if is_part and len(left) >= due + slack else left


def _evened(batches: list[list[int]], ways: int) -> list[list[int]]:
    """Halve the largest batches until `ways` divides their number. Only single samples are repeated."""
    while len(batches) % ways:
        at = max(range(len(batches)), key=lambda index: len(batches[index]))
        batch, half = batches[at], len(batches[at]) // 2
        batches[at : at + 1] = [batch[:half] or batch, batch[half:]]
    return batches


def _is_batch(indices: Any) -> bool:
    return isinstance(indices, Iterable) and getattr(indices, "ndim", 1) > 0


def _numbers(batch: Any, samples: int) -> array[int] | None:
    if isinstance(batch, Iterator):  # It could be read only once.
        return None
    try:
        numbers = array("I", iter(batch) if _is_batch(batch) else [operator.index(batch)])
    except (TypeError, OverflowError):
        return None
    return numbers if max(numbers, default=0) < samples else None


class StreamRest(IterableDataset[Any]):
    """A stream whose first pass leaves out its first samples. `counts` has a number for each worker.

    Attributes are the stream's own, for a `worker_init_fn` that sets some.
    """

    def __init__(self, stream: Any, counts: list[int]) -> None:
        vars(self).update(_stream=stream, _counts=counts)

    def __iter__(self) -> Iterator[Any]:
        counts, info = vars(self).pop("_counts", None), get_worker_info()
        return itertools.islice(self._stream, counts[info.id if info else 0] if counts else 0, None)

    def __len__(self) -> int:
        return len(self._stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_stream"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._stream, name, value)
