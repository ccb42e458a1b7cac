"""Plans a collective save: chooses one writer for each distinct shard.

Tensors that every rank holds with the same type, shape and placement form a *family*, which is planned as
one. The work grows with ranks times families, and a model has few families however deep it is.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import getitem
from typing import NamedTuple

import msgspec

from endospore.checkpoint.merge import ADVICE, Holders, Merged, WriterRole, require_complete
from endospore.checkpoint.shard_writer import CHECKSUM_BYTES, LocalPlan, TensorBucket, WriteItem
from endospore.errors import UsageError
from endospore.tensors import tree
from endospore.tensors.region import Region
from endospore.tensors.tensor_source import TensorInfo, TensorRef, whole_tensor

#: Small tensors that all ranks read go to one writer up to this size, so that a load opens few files.
_RUN_BYTES = 1 << 20

_read_buckets = msgspec.msgpack.Decoder(list[TensorBucket]).decode


@dataclass(frozen=True, eq=False)
class ShardAssignment:
    """Where a tensor's shards are stored: for each, its writer and the suffix of its key in that file."""

    info: TensorInfo
    places: list[tuple[int, str]]


@dataclass(frozen=True)
class DifferingShard:
    """The copy of shard `index` of a tensor that `ranks` hold, which differs from the lowest rank's."""

    name: str
    index: int
    ranks: list[int]
    info: TensorInfo
    volatile: bool
    writer: int
    write_item: WriteItem

    @property
    def key(self) -> str:
        return self.name + self.write_item.suffix


@dataclass(frozen=True)
class SavePlan:
    """Where each tensor is stored, and what each writer must write."""

    tensors: dict[str, ShardAssignment]
    #: By writer. The items of `own` are not among them.
    write_items: list[list[WriteItem]]
    own: list[DifferingShard]

    def all_write_items(self) -> list[list[WriteItem]]:
        """Everything that each writer must write, its differing shards included."""
        found = [list(write_items) for write_items in self.write_items]
        for shard in self.own:
            found[shard.writer].append(shard.write_item)
        return found


@dataclass(eq=False)
class _NameList:
    """The tensor names of a bucket, with the writers that have a bucket of just these names.

    `mask` has a bit for each such writer, and `buckets` has the bucket's number and `TensorInfo` there.
    """

    names: list[str]
    volatile: bool
    mask: int = 0
    buckets: dict[int, tuple[int, TensorInfo]] = field(default_factory=dict)


class _ShardCopy(NamedTuple):
    """One writer's copy of one shard, for every tensor of a family."""

    writer: int
    listing: _NameList
    #: Each tensor's place in the listing.
    picks: list[int]
    bucket: int
    info: TensorInfo
    shard: int

    @property
    def held(self) -> TensorInfo:
        return whole_tensor(self.info.dtype, self.info.shards[self.shard].shape)


@dataclass(eq=False)
class _Family:
    """Tensors with the same type, shape and placement on every writer. `names` are their stored names."""

    names: list[str]
    info: TensorInfo
    #: For each shard, its copies, the lowest rank's first.
    copies: list[list[_ShardCopy]]


#: By a tensor's position in its family, then by shard number: the copies, in groups of equal ones.
_Differences = dict[int, dict[int, list[list[_ShardCopy]]]]


class SavePlanner:
    """Makes the `SavePlan` for a group's tensors, and can be reused for each later save that it `fits`.

    First have the writers checksum `to_compare`, then call `plan`. Writers are numbered in the order of their
    ranks.

    Attributes:
        to_compare: By writer, the shards that have copies, and may differ from them.
    """

    def __init__(
        self,
        roles: Sequence[WriterRole],
        buckets: Sequence[bytes],
        holders: Mapping[str, Holders],
        piece: Callable[[str], list[str]],
    ) -> None:
        self._roles, self._basis = roles, _basis(roles, buckets, holders)
        self._names = list(holders)
        self._marker = "@"  # before a shard's number in a key, and in no name
        while any(self._marker in name for name in holders):
            self._marker += "@"
        self._families = self._find_families(_listings(buckets, piece), holders)
        self._plans: dict[bool, SavePlan] = {}
        self.to_compare: list[list[WriteItem]] = [[] for _ in roles]
        #: A family, one of its shards, and for each copy its writer and its place in that one's checksums.
        self._to_check: list[tuple[_Family, int, list[tuple[int, int]]]] = []
        for family in self._families:
            for index, copies in enumerate(family.copies):
                if len(copies) > 1 and self._may_differ(copies):
                    places = [(copy.writer, len(self.to_compare[copy.writer])) for copy in copies]
                    self._to_check.append((family, index, places))
                    for copy, write_item in zip(copies, self._write_items(copies, family), strict=True):
                        self.to_compare[copy.writer].append(
                            WriteItem(write_item.bucket, write_item.shard, write_item.picks)
                        )
                elif any(copy.listing.volatile for copy in copies):
                    del copies[1:]

    def fits(
        self, roles: Sequence[WriterRole], buckets: Sequence[bytes], holders: Mapping[str, Holders]
    ) -> bool:
        """Whether every writer still has the same ranks, names, types, shapes and placements."""
        return self._basis == _basis(roles, buckets, holders)

    def all_agree(self, digests: Sequence[Sequence[bytes]]) -> bool:
        """Whether the copies of every shard are equal, by the writers' digests of `to_compare`."""
        return all(len({digests[writer][at] for writer, at in places}) == 1 for *_, places in self._to_check)

    def plan(self, sums: Sequence[Sequence[bytes]], *, balance: bool) -> SavePlan:
        """Assign each shard to a writer.

        `sums` has each writer's checksums of `to_compare`, or is empty if `all_agree`. With `balance`,
        replicas share the writing evenly. Without it, the lowest rank that has a shard writes it.
        """
        differences: defaultdict[_Family, _Differences] = defaultdict(dict)
        for family, index, places in self._to_check if sums else ():
            found = [sums[writer][place] for writer, place in places]
            for member, groups in _unequal(family.copies[index], found, len(family.names)).items():
                differences[family].setdefault(member, {})[index] = groups
        if differences:
            return self._assign_writers(differences, balance)
        if balance not in self._plans:
            self._plans[balance] = self._assign_writers({}, balance)
        return self._plans[balance]

    def _find_families(self, listings: list[_NameList], holders: Mapping[str, Holders]) -> list[_Family]:
        places: defaultdict[str, list[tuple[_NameList, int]]] = defaultdict(list)
        for listing in listings:
            for pick, local in enumerate(listing.names):
                places[local].append((listing, pick))
        members: dict[tuple[tuple[int, _NameList], ...], tuple[list[str], list[list[int]]]] = {}
        for name, its in holders.items():
            found = [
                (m, at, pick) for mask, local in its for at, pick in places[local] if (m := mask & at.mask)
            ]
            names, picks = members.setdefault(tuple(f[:2] for f in found), ([], [[] for _ in found]))
            names.append(name)
            for some, (_, _, pick) in zip(picks, found, strict=True):
                some.append(pick)
        families = []
        for key, (names, picks) in members.items():
            held = [
                _ShardCopy(writer, listing, some, bucket, info, 0)
                for (mask, listing), some in zip(key, picks, strict=True)
                for writer, (bucket, info) in listing.buckets.items()
                if mask == listing.mask or mask >> writer & 1
            ]
            held.sort(key=lambda copy: copy.writer)
            families.append(_Family(names, *self._combined(names[0], held)))
        return families

    def _combined(self, name: str, held: list[_ShardCopy]) -> tuple[TensorInfo, list[list[_ShardCopy]]]:
        """Join the writers' shards into one `TensorInfo`, and list the copies of each shard.

        A tensor that is whole on every writer may differ in shape. A sharded one must agree, and be complete.
        """
        first = held[0].info
        if all(len(copy.info.shards) == 1 and copy.info.is_whole for copy in held):
            return first, [held]
        copies: defaultdict[Region, list[_ShardCopy]] = defaultdict(list)
        for copy in held:
            info = copy.info
            if info.dtype is not first.dtype or info.shape != first.shape:
                one, other = (min(self._roles[c.writer].ranks) for c in (held[0], copy))
                raise UsageError(
                    f"{name!r} is {first.dtype} {first.shape} on rank {one} but "
                    f"{info.dtype} {info.shape} on rank {other}. {ADVICE}"
                )
            for index, region in enumerate(info.shards):
                copies[region].append(copy._replace(shard=index) if index else copy)
        combined = TensorInfo(first.dtype, first.shape, tuple(copies))
        require_complete(name, combined)
        return combined, list(copies.values())

    def _may_differ(self, copies: list[_ShardCopy]) -> bool:
        """Whether these copies of a shard must be compared; see `WriterRole.replica_key`."""
        keys = {self._roles[copy.writer].replica_key for copy in copies}
        return None in keys or (len(keys) > 1 and not any(copy.listing.volatile for copy in copies))

    def _write_items(
        self, copies: list[_ShardCopy], family: _Family, members: Sequence[int] = ()
    ) -> list[WriteItem]:
        """For each copy, the item that writes it for the family's tensors at `members`, or for all."""
        stored = [family.names[member] for member in members] or family.names
        shared: dict[int, tuple[list[int] | None, list[str] | None]] = {}
        write_items = []
        for copy in copies:
            if id(copy.picks) not in shared:
                picks, names = [copy.picks[member] for member in members] or copy.picks, copy.listing.names
                local = [names[pick] for pick in picks]
                shared[id(copy.picks)] = (
                    None if local == names else picks,
                    None if local == stored else stored,
                )
            suffix = f"{self._marker}{copy.shard}" if copy.shard else ""
            write_items.append(WriteItem(copy.bucket, copy.shard, *shared[id(copy.picks)], suffix))
        return write_items

    def _assign_writers(self, differences: Mapping[_Family, _Differences], balance: bool) -> SavePlan:
        """Assign shards with one holder first, then the rest by size, each to the least loaded writer."""
        load = [0] * len(self._roles)
        write_items: list[list[WriteItem]] = [[] for _ in load]
        spreads: dict[str, ShardAssignment] = {}
        own = []

        def assign(family: _Family, members: Sequence[int], copies: list[_ShardCopy]) -> None:
            places = []
            for copy, write_item in zip(copies, self._write_items(copies, family, members), strict=True):
                load[copy.writer] += copy.held.nbytes * len(members)
                write_items[copy.writer].append(write_item)
                places.append((copy.writer, write_item.suffix))
            spreads.update(
                dict.fromkeys([family.names[m] for m in members], ShardAssignment(family.info, places))
            )

        def choose(copies: list[_ShardCopy]) -> _ShardCopy:
            return min(copies, key=lambda copy: load[copy.writer]) if balance else copies[0]

        for family, unequal in differences.items():
            for member, by_shard in sorted(unequal.items()):
                groups = [by_shard.get(index, [copies]) for index, copies in enumerate(family.copies)]
                assign(family, [member], [choose(common) for common, *_ in groups])
                for index, group in ((i, group) for i in sorted(by_shard) for group in by_shard[i][1:]):
                    copy, name = choose(group), family.names[member]
                    load[copy.writer] += copy.held.nbytes
                    ranks = sorted({rank for holder in group for rank in self._roles[holder.writer].ranks})
                    (write_item,) = self._write_items([copy], family, [member])
                    own.append(
                        DifferingShard(
                            name, index, ranks, copy.held, copy.listing.volatile, copy.writer, write_item
                        )
                    )

        total = sum(family.info.nbytes * len(family.names) for family in self._families)
        run_bytes = min(_RUN_BYTES, total // len(load) // 16)
        choices = {f: max(map(len, f.copies), default=1) if balance else 1 for f in self._families}
        for family in sorted(self._families, key=lambda f: (choices[f] > 1, -f.info.nbytes)):
            members = [m for m in range(len(family.names)) if m not in differences.get(family, ())]
            for replica, some in _assign_to_replicas(
                family, members, choices[family], load, run_bytes
            ).items():
                assign(family, some, _replica(family, replica))
        return SavePlan({name: spreads[name] for name in self._names}, write_items, own)


def add_rank_tensors(local_plans: Sequence[LocalPlan], merged: Merged, plan: SavePlan) -> SavePlan:
    """Add the tensors at `WriterRole.by_rank` to `merged`, and return the plan with a writer for each."""
    path, tensors, write_items = local_plans[0].role.by_rank, dict(plan.tensors), list(plan.write_items)
    refs, parent = reduce(getitem, path, merged.tree), tree.name_of(path)
    for writer, local_plan in enumerate(local_plans):
        for own in local_plan.by_rank:
            if own.rank not in refs:
                merged.partial.append(place := tree.join(parent, own.rank))
                name = tree.unique(place, tensors)
                refs[own.rank] = TensorRef(name, own.ref.kind)
                tensors[name] = ShardAssignment(own.tensor.info(name), [(writer, "")])
                write_item = WriteItem(own.bucket, 0, names=None if name == own.ref.name else [name])
                write_items[writer] = [*write_items[writer], write_item]
    return SavePlan(tensors, write_items, plan.own)


def _basis(roles: Sequence[WriterRole], buckets: Sequence[bytes], holders: Mapping[str, Holders]) -> object:
    """All that a plan depends on. Replica keys change with the values, so only who shares one counts."""
    numbers: dict[str | None, int] = {None: 0}
    replicas = [(role.ranks, numbers.setdefault(role.replica_key, len(numbers))) for role in roles]
    return replicas, list(buckets), list(holders.items())


def _listings(buckets: Sequence[bytes], piece: Callable[[str], list[str]]) -> list[_NameList]:
    found: dict[tuple[str, bool], _NameList] = {}
    read: dict[bytes, list[tuple[_NameList, TensorInfo]]] = {}  # replicas send the same bytes
    for writer, data in enumerate(buckets):
        if data not in read:
            read[data] = []
            for bucket in _read_buckets(data):
                if (key := (bucket.names, bucket.volatile)) not in found:
                    found[key] = _NameList(piece(bucket.names), bucket.volatile)
                read[data].append((found[key], bucket.tensor.info(found[key].names[0])))
        bit = 1 << writer
        for number, (listing, info) in enumerate(read[data]):
            listing.mask |= bit
            listing.buckets[writer] = number, info
    return list(found.values())


def _unequal(copies: list[_ShardCopy], sums: list[bytes], members: int) -> dict[int, list[list[_ShardCopy]]]:
    """Find the tensors of a family whose copies of a shard have different checksums.

    Returns for each, by its position in the family, the copies in groups of equal ones, the lowest rank's
    first.
    """
    alike: defaultdict[tuple[object, bytes], list[_ShardCopy]] = defaultdict(list)
    for copy, joined in zip(copies, sums, strict=True):
        alike[(copy.info.dtype.name, copy.info.shape), joined].append(copy)
    found = {}
    for member in range(members if len(alike) > 1 else 0):
        at = slice(member * CHECKSUM_BYTES, (member + 1) * CHECKSUM_BYTES)
        groups: defaultdict[object, list[list[_ShardCopy]]] = defaultdict(list)
        for (kind, joined), some in alike.items():
            groups[kind, joined[at]].append(some)
        if len(groups) > 1:
            found[member] = [
                sorted((copy for some in group for copy in some), key=lambda copy: copy.writer)
                for group in groups.values()
            ]
    return found


def _replica(family: _Family, number: int) -> list[_ShardCopy]:
    """One copy of each of a family's shards: those of the replica with this number."""
    return [copies[number % len(copies)] for copies in family.copies]


def _assign_to_replicas(
    family: _Family, members: list[int], replicas: int, load: Sequence[int], run_bytes: int
) -> dict[int, list[int]]:
    """Share a family's tensors among its replicas. Returns the positions that each replica writes."""
    if replicas == 1:
        return {0: members} if members else {}
    shard_bytes = max(1, family.copies[0][0].held.nbytes)
    run = max(1, run_bytes // shard_bytes)
    busy = [(max(load[copy.writer] for copy in _replica(family, n)), n) for n in range(replicas)]
    heapq.heapify(busy)
    dealt: dict[int, list[int]] = {}
    for first in range(0, len(members), run):
        some, (nbytes, number) = members[first : first + run], busy[0]
        heapq.heapreplace(busy, (nbytes + len(some) * shard_bytes, number))
        dealt.setdefault(number, []).extend(some)
    return dealt
