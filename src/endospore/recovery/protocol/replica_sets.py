"""Which ranks hold the same bulk state, as their fingerprints show."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from endospore.recovery.protocol.messages import Replicas
from endospore.recovery.protocol.tally import Tally

_CONTENT = (1 << 32) - 1  # A fingerprint's other bits only part ranks whose state cannot all be watched.


class ReplicaSets:
    """Groups ranks into replicas. They stay so until their fingerprints differ after the first step.

    Attributes:
        lowest: For each rank, the lowest of its replicas.
    """

    def __init__(self, size: int) -> None:
        self.lowest = [0] * size
        self._before = self.lowest
        self._hosts = [0] * size
        self._twinned: tuple[list[int], int] = [], 0  # For which `lowest`, and the answer.

    @property
    def all_have_a_twin(self) -> bool:
        return self._count_twinned() == len(self.lowest)

    def _count_twinned(self) -> int:
        """How many ranks have a replica."""
        if self._twinned[0] is not (lowest := self.lowest):
            self._twinned = lowest, sum(count for count in Counter(lowest).values() if count > 1)
        return self._twinned[1]

    def restore(self, votes: Tally, *, from_records: bool) -> None:
        """Take the votes that follow a restore. A checkpoint's records know of earlier differences."""
        own = votes.by_rank()
        self._hosts = [vote.host for vote in own.values()]
        if from_records:
            self.lowest = _partition([(low, own[rank].replica) for rank, low in enumerate(self.lowest)])
        self.split(votes)
        self._before = self.lowest

    def split(self, votes: Tally) -> str | None:
        """Part the ranks that differ. If any do, say which and in what."""
        if not self._count_twinned():
            return None
        before, values = self.lowest, votes.fingerprints
        if list(map(values.__getitem__, before)) == values:
            return None
        differences = [value ^ values[low] for value, low in zip(values, before, strict=True)]
        self.lowest = _partition(list(zip(before, values, strict=True)))
        if not any(bits & _CONTENT for bits in differences):
            self._before = self.lowest
            return None
        rank = next(r for r, bits in enumerate(differences) if bits)
        own, other = votes[rank], votes[low := before[rank]]
        self._before = before if own.point.step > 1 else self.lowest  # Or they were never meant to be equal.
        names = [name for name, checksum in own.parts.items() if other.parts.get(name) != checksum]
        return f"ranks {low} and {rank} differ in {', '.join(names) or 'weights or optimizer state'}"

    def start_over(self, votes: Tally) -> None:
        """Group the ranks anew by the audit after step 1, when an average with its own seed may agree."""
        self.assume(votes.fingerprints)

    def assume(self, keys: Sequence[Hashable]) -> None:
        """Take ranks with equal keys for replicas."""
        self.lowest = self._before = _partition(keys)

    def undo_split(self) -> None:
        """Take back the last split, which came of damage that is being repaired."""
        self.lowest = self._before

    def on_hosts(self) -> list[Replicas]:
        """Each set's part on each host, rank 0's first."""
        groups = defaultdict[tuple[int, int], list[int]](list)
        for rank, key in enumerate(zip(self.lowest, self._hosts, strict=True)):
            groups[key].append(rank)
        return [Replicas(key[0], tuple(ranks)) for key, ranks in groups.items()]


def _partition(keys: Sequence[Hashable]) -> list[int]:
    first: dict[Hashable, int] = {}
    return [first.setdefault(key, rank) for rank, key in enumerate(keys)]
