"""Which nodes take part in a run. This is pure: the head tells it who came and went, and the time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from endospore.launcher.launch_config import EVERYWHERE, LOOPBACK, Rendezvous
from endospore.launcher.launcher_messages import Join
from endospore.recovery.hostmem.placement import NodeSlot, Placement

Verdict = Literal["keep", "form", "give-up"]


class Membership:
    """The nodes that are present, and those of them that have ranks. The rest stand by.

    The first node to join is the head. A node that replaces a lost one takes that one's ranks, and
    the other nodes keep theirs.
    """

    def __init__(
        self, rendezvous: Rendezvous, now: float, version: int = 0, placed: Sequence[Join] = ()
    ) -> None:
        """A new head begins with the `version` and the nodes that the last one had `placed`, all absent."""
        self._rendezvous = rendezvous
        self._placement_version, self._placed = version, list(placed)
        self._present: dict[str, Join] = {}
        self._changed = now

    @property
    def placed(self) -> list[Join]:
        """The nodes that have ranks, lost ones included. The head learns its address from the last."""
        return [
            replace(join, address=(self._placed[-1].head_address or LOOPBACK, join.address[1]))
            if join.address[0] == EVERYWHERE
            else join
            for join in self._placed
        ]

    @property
    def placement(self) -> Placement:
        nodes, first_rank = [], 0
        for join in self.placed:
            nodes.append(
                NodeSlot(join.node if self._is_here(join) else None, join.address, first_rank, join.workers)
            )
            first_rank += join.workers
        return Placement(self._placement_version, tuple(nodes))

    @property
    def present(self) -> int:
        return len(self._present)

    @property
    def is_whole(self) -> bool:
        """Ranks are assigned, and each node that has some is present."""
        return bool(self._placed) and all(map(self._is_here, self._placed))

    def objection(self, join: Join) -> str | None:
        """Why a node cannot take part, if it cannot. It may share a running node's --node-rank."""
        head, *_ = self._present.values()
        if join.terms != head.terms:
            return f"this launcher has {join.terms}, but the one at the endpoint has {head.terms}"
        rivals = self._standing_by() if self._placement_version else self._present.values()
        if (
            join.node_rank is not None
            and not self.has_ranks(join.node)
            and any(rival.node_rank == join.node_rank for rival in rivals)
        ):
            return f"another launcher has --node-rank {join.node_rank}"
        return None

    def has_ranks(self, node: str) -> bool:
        """A lost node keeps them until another has been given them."""
        return any(join.node == node for join in self._placed)

    def add(self, join: Join, now: float) -> None:
        self._present[join.node], self._changed = join, now

    def remove(self, node: str, now: float) -> None:
        if self._present.pop(node, None):
            self._changed = now

    def fill_vacancies(self) -> bool:
        """Give lost nodes' ranks to nodes that stand by. Returns whether any was given."""
        before = list(self._placed)
        for index, lost in enumerate(before):
            if not self._is_here(lost):
                fitting = (join for join in self._standing_by() if self._can_replace(join, lost))
                self._placed[index] = next(fitting, lost)
        return self._placed != before

    def verdict(self, now: float) -> Verdict:
        """Whether to assign the ranks anew, to give up with too few nodes, or neither for now."""
        limits, waited_s = self._rendezvous, now - self._changed
        usable = min(self.present, limits.most_nodes)
        if self.is_whole and usable == len(self._placed):
            return "keep"
        if usable < limits.least_nodes:
            return "give-up" if waited_s >= limits.patience_s(have_met=bool(self._placed)) else "keep"
        # A standby that came late would find a short run over, and wait for it in vain.
        expected = limits.most_nodes if self._placed else limits.allocated_nodes or limits.most_nodes
        return "form" if self.present >= expected or waited_s >= limits.last_call_s else "keep"

    def form(self) -> None:
        """Assign the ranks anew among the nodes that are present, in a new version of the placement."""
        head, *_ = self._present.values()
        others = [
            j for j in (*filter(self._is_here, self._placed), *self._standing_by()) if j.node != head.node
        ]
        chosen = others[: self._rendezvous.most_nodes - 1]
        self._placed = [head, *sorted(chosen, key=lambda join: join.node_rank or 0)]
        self._placement_version += 1

    def _is_here(self, join: Join) -> bool:
        return join.node in self._present

    def _standing_by(self) -> list[Join]:
        placed = {join.node for join in self._placed}
        found = [join for node, join in self._present.items() if node not in placed]
        return sorted(found, key=lambda j: j.node_rank or 0) if self._rendezvous.allocated_nodes else found

    def _can_replace(self, join: Join, lost: Join) -> bool:
        is_tied = join.node_rank is not None and not self._rendezvous.allocated_nodes
        return join.workers == lost.workers and (not is_tied or lost.node_rank in (None, join.node_rank))
