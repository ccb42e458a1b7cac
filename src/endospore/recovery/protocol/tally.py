"""One round of votes or of reports. Columns stay packed until the round is whole."""

from __future__ import annotations

from array import array
from collections import defaultdict

from endospore.recovery.protocol.messages import Vote
from endospore.recovery.protocol.node_messages import FLOAT, INT, AlikeReports, AlikeVotes

_Columns = dict[int, bytes]  # By their first ranks.


class _Round:
    """The metrics so far, and how many ranks are `missing`."""

    def __init__(self, size: int) -> None:
        self.missing = size
        self._metrics: dict[str, _Columns] = defaultdict(dict)

    def mean_metrics(self) -> dict[str, float]:
        """Average each metric over the ranks that reported it."""
        values = {name: array(FLOAT, _joined(columns)) for name, columns in self._metrics.items()}
        return {name: sum(own) / len(own) for name, own in values.items()}

    def rank_of_highest(self, name: str) -> int:
        columns = self._metrics[name].items()
        values = {r: v for first, column in columns for r, v in enumerate(array(FLOAT, column), first)}
        return max(values, key=values.__getitem__)


class Tally(_Round):
    """The votes so far. A `Vote` here may stand for many, so its metrics, fingerprint and costs are void.

    Attributes:
        common: Every vote that was cast, though not for each rank that cast it.
        snapshot_s: The highest of any rank, as is `audit_s`.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.common: list[Vote] = []
        self.snapshot_s = self.audit_s = 0.0
        self._votes: dict[int, Vote] = {}  # By each group's first rank.
        self._fingerprints: _Columns = {}

    def add(self, vote: Vote, group: AlikeVotes) -> None:
        first = group.first
        if not self.common or self.common[-1] is not vote:
            self.common.append(vote)
        if first not in self._votes:
            self.missing -= group.end - first
        self._votes[first], self._fingerprints[first] = vote, group.fingerprints
        for name, column in group.metrics.items():
            self._metrics[name][first] = column
        if group.snapshot_s > self.snapshot_s:
            self.snapshot_s = group.snapshot_s
        if group.audit_s > self.audit_s:
            self.audit_s = group.audit_s

    @property
    def fingerprints(self) -> list[int]:
        """By rank, once all have voted."""
        return array(INT, _joined(self._fingerprints)).tolist()

    def __getitem__(self, rank: int) -> Vote:
        return self._votes.get(rank) or self.by_rank()[rank]

    def by_rank(self) -> dict[int, Vote]:
        return {
            rank: self._votes[first]
            for first, column in sorted(self._fingerprints.items())
            for rank, _ in enumerate(array(INT, column), first)
        }


class Reports(_Round):
    """The reports of a step so far."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._work_s: _Columns = {}

    def add(self, group: AlikeReports) -> None:
        self.missing -= group.end - (first := group.first)
        self._work_s[first] = group.work_s
        for name, column in group.metrics.items():
            self._metrics[name][first] = column

    @property
    def work_s(self) -> list[float]:
        """By rank, once all have reported."""
        return array(FLOAT, _joined(self._work_s)).tolist()


def _joined(columns: _Columns) -> bytes:
    return b"".join(map(columns.__getitem__, sorted(columns)))
