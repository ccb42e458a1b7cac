"""Runs a save, by one rank or many.

The lowest rank, the *leader*, plans who writes what. Each rank writes a shard file under a new name. The
leader then writes the manifest, which is the commit, and deletes the shards of the checkpoint that it
replaced.
"""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Callable, Collection, Generator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from endospore.checkpoint.load_report import listed
from endospore.checkpoint.merge import Merged, WriterRole, merge, require_complete
from endospore.checkpoint.save_group import Exchange, SaveGroup
from endospore.checkpoint.save_plan import (
    DifferingShard,
    SavePlan,
    SavePlanner,
    ShardAssignment,
    add_rank_tensors,
)
from endospore.checkpoint.shard_writer import (
    PLAN_REQUEST,
    CompareReplicas,
    ListChecksums,
    LocalPlan,
    RequestHandler,
    SendPieces,
    ShardWriter,
    Stage,
    WriteShard,
    write_shard,
)
from endospore.errors import CheckpointError, StorageError, UsageError, WrongKeyError
from endospore.formats.catalog import Sink, sink_for
from endospore.formats.native import codec, variants
from endospore.formats.native.file import write_file
from endospore.formats.native.folder import (
    LayoutParts,
    Shard,
    hold_open,
    mark_unfinished,
    preserve_if_damaged,
    sweep,
)
from endospore.formats.native.manifest import (
    LAYOUTS_VERSION,
    Manifest,
    ShardFile,
    StepInfo,
    TensorPlacement,
    shard_name,
    write_manifest,
)
from endospore.formats.options import Options
from endospore.storage.location import Location, Lock
from endospore.tensors.assembly import Assembly, Part, Parts, SameShards
from endospore.tensors.tensor_source import Contents, TensorSource, whole_tensor
from endospore.tensors.tree import unique

_LOCK_WAIT_S = 60.0
_SAVE_TO_A_FOLDER = "Save to a folder, or give state that differs between ranks a key of its own."

_log = logging.getLogger("endospore")

#: Is sent each writer's reply, and yields the next request for each. The last requests are empty.
_Rounds = Generator[list[bytes], list[bytes], None]


@dataclass
class _LastSave:
    """The leader's cache from its group's last save, used where the ranks send the same again."""

    #: The decoded pieces of the ranks' trees, by digest.
    trees: dict[str, Any] = field(default_factory=dict)
    planner: SavePlanner | None = None


_last_saves: WeakKeyDictionary[SaveGroup, _LastSave] = WeakKeyDictionary()


def _nothing() -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class Destination:
    """Where a save goes, in which format, and what the leader does before and after it."""

    location: Location
    options: Options
    #: None for a checkpoint folder, which the ranks write side by side.
    sink: Sink | None = None
    stamp: StepInfo | None = None
    #: Whether to refuse a format that has no room for the weights that differ between ranks.
    #: Otherwise the lowest rank's are written, with a warning.
    lossless: bool = False
    #: For a folder that one process writes: what other ranks had, as `convert` carries it over.
    rank_variants: variants.RankVariants | None = None
    #: Run by the leader alone: before anything is written, and once the checkpoint is durable.
    before: Callable[[], None] = _nothing
    after: Callable[[], None] = _nothing

    @classmethod
    def at(cls, location: Location, options: Options) -> Destination:
        """A destination in the format that the options name, or that the location's name implies."""
        return cls(location=location, options=options, sink=sink_for(location, options))


def commit(
    contents: Contents,
    destination: Destination,
    exchange: Exchange,
    *,
    volatile: Set[str] = frozenset(),
    stage: Stage = lambda source: source,
    role: WriterRole | None = None,
) -> None:
    """Write a checkpoint, which is durable on return. Every rank calls this, and all return or all raise.

    `volatile` names the tensors, such as module buffers, that a format without room may take from the lowest
    rank alone. `stage` is given the tensors that this rank must write, and may return a copy. `role` says
    whose state `contents` is; by default, this rank's.
    """
    group = exchange.group
    with contextlib.closing(_Commit(destination, group, contents.metadata)) as save:
        if group.size == 1:
            save.alone(contents, stage)
        else:
            role = role or WriterRole((group.ranks.index(group.rank),), group.size)
            save.together(contents, exchange, volatile, role, stage)


def commit_for_ranks(
    writers: Mapping[int, RequestHandler], destination: Destination, *, at_once: int = 1
) -> None:
    """Write a checkpoint folder through `ShardWriter`s, here or on other hosts, with no process group.

    `writers` has a handler for each writer, by rank. Up to `at_once` of them are called at the same time.
    """
    assert destination.sink is None
    with (
        contextlib.closing(_Commit(destination, SaveGroup.alone(), {})) as save,
        ThreadPoolExecutor(at_once) as pool,
    ):
        rounds, each = save.lead(list(writers)), pool.map if at_once > 1 else map
        requests = next(rounds)
        while True:
            requests = rounds.send(
                list(each(lambda handle, request: handle(request), writers.values(), requests))
            )
            if not requests[0]:
                return


class _Commit:
    """One save on one rank. On the leader, it holds the folder's lock from the first write until `close`."""

    def __init__(self, destination: Destination, group: SaveGroup, metadata: Mapping[str, str]) -> None:
        self._to = destination
        self._group = group
        self._metadata = metadata
        self._key = destination.options.key
        # Another format has one writer. Shards that the leader lacks reach it through a folder beside it.
        location = destination.location
        self._folder = location.parent / f".{location.name}.shards" if destination.sink else location
        self._token = os.urandom(8).hex()
        # The leader's alone:
        self._lock: Lock | None = None
        self._keep: set[str] | None = None

    def alone(self, contents: Contents, stage: Stage) -> None:
        """Save from a single process."""
        for name, info in contents.source.tensors.items():
            require_complete(name, info)
        source = stage(contents.source)
        self._to.before()
        if self._to.sink:
            self._to.sink(replace(contents, source=source), self._to.location, self._to.options)
        elif self._to.rank_variants:
            self._open_folder()
            self._publish(self._write_with_variants(contents, source, self._to.rank_variants))
        else:
            self._open_folder()
            file = write_shard(source, self._folder / shard_name(self._group.rank, self._token), self._key)
            self._publish(self._manifest(contents.tree, contents.partial, [file]))
        self._to.after()

    def _write_with_variants(
        self, contents: Contents, source: TensorSource, own: variants.RankVariants
    ) -> Manifest:
        """Write one shard file with the whole tensors and their variants, and return its manifest."""
        tensors, entries = dict(source.tensors), []
        parts: dict[str, Parts] = {name: SameShards(source, name) for name in tensors}
        for variant, part in own.tensors:
            key = unique(f"{variant.name} of rank {variant.ranks[0]}", tensors)
            tensors[key], parts[key] = part.source.tensors[part.name], SameShards(part.source, part.name)
            entries.append(msgspec.structs.replace(variant, stored=(0, key)))
        location = self._folder / shard_name(self._group.rank, self._token)
        file = write_shard(Assembly(tensors, parts), location, self._key)
        manifest = self._manifest(contents.tree, contents.partial, [file])
        manifest.tensors = {
            name: TensorPlacement.at(whole_tensor(info.dtype, info.shape), [(0, name)])
            for name, info in source.tensors.items()
        }
        manifest.variants = variants.Variants(own.world_size, entries, own.values)
        return manifest

    def together(
        self, contents: Contents, exchange: Exchange, volatile: Set[str], role: WriterRole, stage: Stage
    ) -> None:
        """Answer the leader's requests until it has none. The leader also runs `lead` between the rounds."""
        group = self._group
        folder = None if self._to.sink and group.is_leader else self._folder
        writer = ShardWriter(
            contents, volatile, role, rank=group.rank, folder=folder, key=self._key, stage=stage
        )
        rounds, request = self.lead(group.ranks, writer), PLAN_REQUEST
        if group.is_leader:
            next(rounds)
        while request := exchange.round(partial(writer.handle, request), rounds.send):
            pass

    # The rest runs on the leader.

    def lead(self, ranks: Sequence[int], own: ShardWriter | None = None) -> _Rounds:
        """Yield a request for each writer, and be sent their replies, until the checkpoint is committed.

        The last requests are empty. `own` is the writer in this process, which is the first of `ranks`.
        """
        local_plans: list[LocalPlan] = _decoded((yield [PLAN_REQUEST] * len(ranks)), LocalPlan)
        pieces = dict(own.pieces) if own else {}
        last = _last_saves.setdefault(self._group, _LastSave())
        offered = {digest for some in {local_plan.pieces for local_plan in local_plans} for digest in some}
        last.trees = {digest: tree for digest, tree in last.trees.items() if digest in offered}
        if missing := offered - pieces.keys() - last.trees.keys():
            wanted = _first_holders(local_plans, missing)
            sent = _decoded(
                (yield [msgspec.msgpack.encode(SendPieces(some)) for some in wanted]), list[bytes]
            )
            for digests, bodies in zip(wanted, sent, strict=True):
                pieces.update(zip(digests, bodies, strict=True))

        # From here on, writers are numbered in the order of the ranks that they stand for.
        places = sorted(range(len(ranks)), key=lambda place: min(local_plans[place].role.ranks))
        numbers = sorted(range(len(ranks)), key=places.__getitem__)
        local_plans = [local_plans[place] for place in places]
        merged, planner = _planned(local_plans, pieces, last)
        sums: list[list[bytes]] = []
        if any(planner.to_compare):
            reports = yield [msgspec.msgpack.encode(CompareReplicas(planner.to_compare[n])) for n in numbers]
            if not planner.all_agree(_decoded([reports[place] for place in places], list[bytes])):
                reports = yield [msgspec.msgpack.encode(ListChecksums())] * len(ranks)
                sums = _decoded([reports[place] for place in places], list[bytes])
        plan = add_rank_tensors(local_plans, merged, planner.plan(sums, balance=self._to.sink is None))
        if self._to.sink:
            plan = replace(plan, own=self._storable(plan))
        write_items = plan.all_write_items()
        self._to.before()
        if self._to.sink is None or any(write_items[n] for n in numbers[1:]):
            self._open_folder()

        reports = yield [msgspec.msgpack.encode(WriteShard(self._token, write_items[n])) for n in numbers]
        files = {
            n: file for n, file in zip(numbers, _decoded(reports, ShardFile | None), strict=True) if file
        }
        self._require_visible({ranks[places[n]]: file for n, file in files.items()})
        roles = [local_plan.role for local_plan in local_plans]
        world_size, values = roles[0].world_size, self._value_variants(merged, roles)
        if self._to.sink:
            assert own is not None
            self._write_whole(merged, plan, world_size, values, files, {numbers[0]: own.share})
        else:
            self._publish(self._sharded_manifest(merged, plan, world_size, values, files))
        self.close()
        self._to.after()
        yield [b""] * len(ranks)

    def _value_variants(self, merged: Merged, roles: Sequence[WriterRole]) -> list[variants.ValueVariant]:
        """The plain values to store for other ranks than the lowest. Only our own formats have room."""
        if not merged.differing or roles[0].by_rank:  # a job keeps them in each rank's record
            return []
        if self._to.sink not in (None, write_file):
            if self._to.lossless:
                _warn_of_loss(listed(list(dict.fromkeys(value.name for value in merged.differing))))
            return []
        return [
            variants.ValueVariant(
                path, sorted(r for w in writers for r in roles[w].ranks), msgspec.Raw(encoded)
            )
            for _, path, writers, encoded in merged.differing
        ]

    def _storable(self, plan: SavePlan) -> list[DifferingShard]:
        """Those of the shards that differ between ranks for which a single-file or foreign format has room.

        Our safetensors file has room for a few, and other formats for none. Dropping any but volatile ones
        raises `UsageError` if the destination is `lossless`.
        """
        room = variants.MAX_EMBEDDED_BYTES if self._to.sink is write_file else -1
        are_whole = all(len(plan.tensors[shard.name].places) == 1 for shard in plan.own)
        if are_whole and sum(shard.info.nbytes for shard in plan.own) <= room:
            return plan.own
        steady = sorted({shard.name for shard in plan.own if not shard.volatile})
        if steady and self._to.lossless:
            raise UsageError(
                f"the ranks have different values for {listed(steady)}, and {self._to.location} has no room "
                f"for them all. {_SAVE_TO_A_FOLDER}"
            )
        if lost := sorted({shard.name for shard in plan.own}) if self._to.lossless else steady:
            _warn_of_loss(listed(lost))
        return []

    def _open_folder(self) -> None:
        """Lock the folder, and make room by deleting what interrupted saves have left in it."""
        if self._folder.kind() == "file":
            raise UsageError(
                f"{self._folder} is a file, and a checkpoint of this name would be a folder. "
                "Choose another name, or one that ends in .safetensors."
            )
        names = self._folder.list()  # before there is a lock of ours among them
        self._lock = self._folder.lock(wait_s=_LOCK_WAIT_S)
        try:
            # The shards that were on their way to a single file never had a manifest.
            summary = None if self._to.sink else preserve_if_damaged(self._folder, self._key, names)
            self._keep = {file.name for file in summary.files} if summary else set()
        except WrongKeyError:  # it stays until ours is committed
            self._keep = set(self._folder.list())
        sweep(self._folder, keep=self._keep)

    def _sharded_manifest(
        self,
        merged: Merged,
        plan: SavePlan,
        world_size: int,
        values: list[variants.ValueVariant],
        files: Mapping[int, ShardFile],
    ) -> Manifest:
        manifest = self._manifest(merged.tree, merged.partial, list(files.values()))
        index = {writer: position for position, writer in enumerate(files)}
        layouts: dict[ShardAssignment, int] = {}
        manifest.tensors = {
            name: layouts.setdefault(spread, len(layouts))
            if len(spread.places) > 1
            else TensorPlacement.at(spread.info, [(index[w], name + suffix) for w, suffix in spread.places])
            for name, spread in plan.tensors.items()
        }
        if layouts:
            manifest.version = LAYOUTS_VERSION
            manifest.layouts = [
                TensorPlacement.at(s.info, [(index[w], end) for w, end in s.places]) for s in layouts
            ]
        own = [_variant(shard, (index[shard.writer], shard.key)) for shard in plan.own]
        if own or values:
            manifest.variants = variants.Variants(world_size, own, values)
        return manifest

    def _write_whole(
        self,
        merged: Merged,
        plan: SavePlan,
        world_size: int,
        values: list[variants.ValueVariant],
        files: Mapping[int, ShardFile],
        in_memory: Mapping[int, TensorSource],
    ) -> None:
        """Write a format that has one writer, from the leader's memory and the others' shard files."""
        assert self._to.sink is not None
        options, metadata = self._to.options, dict(self._metadata)
        shards = {n: Shard(self._folder, file, options, among=len(files)) for n, file in files.items()}
        hold_open(shards.values())
        sources = {**in_memory, **shards}
        tensors = {name: spread.info for name, spread in plan.tensors.items()}
        parts = {name: LayoutParts(name, spread.places, sources) for name, spread in plan.tensors.items()}
        source = Assembly(tensors, parts, owns=shards.values())
        with Contents(merged.tree, source, metadata=metadata, partial=frozenset(merged.partial)) as whole:
            own = [
                (
                    _variant(s),
                    Part(shards[s.writer].opened if s.writer in shards else in_memory[s.writer], s.key),
                )
                for s in plan.own
            ]
            if own or values:
                metadata[variants.METADATA_KEY] = variants.embed(
                    variants.RankVariants(world_size, own, values)
                )
            self._to.sink(whole, self._to.location, options)

    def _require_visible(self, files: Mapping[int, ShardFile]) -> None:
        """Raise `StorageError` unless the leader can see the shard file of every rank."""
        present = set(self._folder.list()) if files else set()
        # An NFS client's listing can be out of date, so a file that is not in it is looked up by name.
        unlisted = {
            rank: self._folder / file.name for rank, file in files.items() if file.name not in present
        }
        if unseen := [rank for rank, file in unlisted.items() if file.kind() is None]:
            message = f"the shards of ranks {unseen} are not here. All ranks must save to shared storage."
            raise StorageError(message, path=self._folder)

    def _manifest(self, tree: Any, partial: Collection[str], files: list[ShardFile]) -> Manifest:
        return Manifest(
            time=time.time(),
            stamp=self._to.stamp,
            files=files,
            metadata=dict(self._metadata),
            partial=sorted(set(partial)),
            tree=msgspec.Raw(codec.encode_tree(tree)),
        )

    def _publish(self, manifest: Manifest) -> None:
        """Commit by writing the manifest, and then `close`."""
        assert self._lock is not None
        # If writing the manifest fails it may yet have arrived, so for now neither set of shards may go.
        self._keep = None
        self._lock.check()
        try:
            write_manifest(self._folder, manifest, self._key)
        except BaseException:
            mark_unfinished(self._folder)
            raise
        self._keep = {file.name for file in manifest.files}
        self.close()

    def close(self) -> None:
        """Delete the old shards after a commit, or ours after a failure, and release the lock."""
        lock, self._lock = self._lock, None
        if lock is None:
            return
        with contextlib.suppress(CheckpointError):  # the next save tries again
            lock.check()
            if self._keep is not None:
                sweep(self._folder, keep=self._keep)
        lock.release()
        self._folder.tidy()


def _decoded(reports: Sequence[bytes], kind: Any) -> list[Any]:
    """Decode each writer's reply as `kind`. Equal replies, as replicas send, are decoded once."""
    decode = msgspec.msgpack.Decoder(kind).decode
    try:
        found = {report: decode(report) for report in set(reports)}
    except msgspec.DecodeError as error:
        raise CheckpointError(f"a rank's report is malformed: {error}. Do all run one release?") from error
    return [found[report] for report in reports]


def _first_holders(local_plans: Sequence[LocalPlan], digests: Set[str]) -> list[list[str]]:
    """For each writer, the pieces to ask it for: those of `digests` that no earlier writer has."""
    left, found = set(digests), []
    for local_plan in local_plans:
        found.append(its := list(left.intersection(local_plan.pieces)) if left else [])
        left.difference_update(its)
    return found


def _planned(
    local_plans: list[LocalPlan], pieces: Mapping[str, bytes], last: _LastSave
) -> tuple[Merged, SavePlanner]:
    """Merge the writers' trees, and return that with a planner: the last save's if it still fits."""
    piece, roles = codec.piece_reader(pieces, last.trees), [local_plan.role for local_plan in local_plans]
    merged = merge(
        [piece(local_plan.tree) for local_plan in local_plans], [min(role.ranks) for role in roles]
    )
    basis = roles, [local_plan.buckets for local_plan in local_plans], merged.holders
    if last.planner is None or not last.planner.fits(*basis):
        last.planner = SavePlanner(*basis, piece)
    return merged, last.planner


def _variant(shard: DifferingShard, stored: tuple[int, str] | None = None) -> variants.Variant:
    return variants.Variant(shard.name, shard.index, shard.ranks, codec.TensorRecord.of(shard.info), stored)


@lru_cache(maxsize=64)  # said once, and not at every save
def _warn_of_loss(names: str) -> None:
    _log.warning(
        "endospore: the ranks have different values for %s, and only the lowest rank's are saved. %s",
        names,
        _SAVE_TO_A_FOLDER,
    )
