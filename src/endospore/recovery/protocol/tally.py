"""The votes of one boundary, kept in the groups that they came in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain

from endospore.recovery.protocol.messages import Vote
from endospore.recovery.protocol.node_messages import AlikeReports, AlikeVotes


class Tally(Mapping[int, Vote]):
    """Each rank's vote, in the order of arrival. Looking one up is slow, so each step's work uses the rest.

    Attributes:
        common: What the votes of each group have in common.
    """

    def __init__(self) -> None:
        self.groups: list[AlikeVotes] = []
        self.common: list[Vote] = []
        self._group_of: dict[int, AlikeVotes] = {}

    def add(self, group: AlikeVotes) -> None:
        self.groups.append(group)
        self.common.append(group.common)
        self._group_of.update(dict.fromkeys(group.ranks, group))

    @cached_property
    def fingerprints(self) -> list[int]:
        """By rank, once all have voted."""
        found = [0] * len(self)
        ranks = chain.from_iterable([group.ranks for group in self.groups])
        for rank, value in zip(
            ranks, chain.from_iterable([g.fingerprints for g in self.groups]), strict=True
        ):
            found[rank] = value
        return found

    def __getitem__(self, rank: int) -> Vote:
        return self._group_of[rank].of_rank(rank)

    def __contains__(self, rank: object) -> bool:
        return rank in self._group_of

    def __iter__(self) -> Iterator[int]:
        return iter(self._group_of)

    def __len__(self) -> int:
        return len(self._group_of)


def mean_metrics(groups: Iterable[AlikeVotes | AlikeReports]) -> dict[str, float]:
    """Average each metric over the ranks that reported it."""
    values = defaultdict[str, list[float]](list)
    for group in sorted(groups, key=lambda group: group.ranks[0]):
        for name, column in group.metrics.items():
            values[name] += column
    return {name: sum(column) / len(column) for name, column in values.items()}
