"""One rank's side of a collective save: it describes its state to the leader, and answers its requests."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Sequence, Set
from functools import reduce
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np
from zlib_ng.zlib_ng import crc32

from endospore.checkpoint.merge import WriterRole
from endospore.formats.native import codec
from endospore.formats.native.manifest import ShardFile, shard_name
from endospore.formats.safetensors import write_safetensors
from endospore.storage.cipher import create_file
from endospore.storage.location import Location
from endospore.tensors.assembly import Assembly, Part
from endospore.tensors.region import Region, Shape
from endospore.tensors.stream import as_bytes, shard_batches
from endospore.tensors.tensor_source import Contents, Read, TensorInfo, TensorRef, TensorSource, whole_tensor
from endospore.tensors.threads import for_each
from endospore.tensors.tree import like

#: Given what this rank has to write, returns the source to write it from.
Stage: TypeAlias = Callable[[TensorSource], TensorSource]
#: Passes a request to a `ShardWriter`, in this process or another, and returns its reply.
RequestHandler: TypeAlias = Callable[[bytes], bytes]

PLAN_REQUEST = b""
CHECKSUM_BYTES = 4
_SMALL_BYTES = 64 << 10


class TensorBucket(msgspec.Struct, array_like=True, gc=False):
    """Those of a rank's tensors that have the same type, shape and placement.

    `names` is the digest of the piece that lists their names.
    """

    names: str
    #: Replicas need not agree on them, as with module buffers.
    volatile: bool
    tensor: codec.TensorRecord


class RankTensor(msgspec.Struct, array_like=True, gc=False):
    """An item of the dict at `WriterRole.by_rank`. It is a bucket by itself, numbered after the others."""

    rank: int
    ref: TensorRef
    bucket: int
    tensor: codec.TensorRecord


class LocalPlan(msgspec.Struct, array_like=True, gc=False):
    """What a rank has to save, as it tells the leader in the first round.

    Whatever grows with the number of tensors is sent only as the digest of a *piece*, an encoded branch or
    list of names. The leader asks one rank for each piece that it lacks. `tree` is the digest of the root
    piece.
    """

    role: WriterRole
    tree: str
    pieces: tuple[str, ...]
    #: A list of `TensorBucket`, still encoded, as the leader reads it only if it has changed.
    buckets: bytes
    #: What is left out of `tree` and `buckets`.
    by_rank: list[RankTensor]


class WriteItem(msgspec.Struct, array_like=True, gc=False, omit_defaults=True):
    """Names shard number `shard` of some or all of the tensors of a rank's bucket number `bucket`."""

    bucket: int
    shard: int
    #: The tensors' positions in the bucket, or None for all of them.
    picks: list[int] | None = None
    #: Their names in the checkpoint, or None if those are the rank's own. A key in the file is name + suffix.
    names: list[str] | None = None
    suffix: str = ""


class SendPieces(msgspec.Struct, tag="Send"):
    """Asks for the pieces with these digests. The reply is a list of them."""

    pieces: list[str]


class CompareReplicas(msgspec.Struct, tag="Compare"):
    """Asks for checksums. The reply has one digest for each item, of its type, shape and values."""

    write_items: list[WriteItem]


class ListChecksums(msgspec.Struct, tag=True):
    """Asks for the checksum of each tensor of the last `CompareReplicas`, joined for each item."""


class WriteShard(msgspec.Struct, tag="Write"):
    """Asks for these items to be written to a shard file. The reply is its `ShardFile`, or None."""

    token: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}\Z")]
    write_items: list[WriteItem]


_read_request = msgspec.msgpack.Decoder(SendPieces | CompareReplicas | ListChecksums | WriteShard).decode


class ShardWriter:
    """Answers the leader's requests for one rank: `PLAN_REQUEST` with a `LocalPlan`, and then the others.

    Attributes:
        pieces: The encoded pieces that its `LocalPlan` names, by digest.
        share: What it was told to write, each shard as a whole tensor under its key.
    """

    share: TensorSource

    def __init__(
        self,
        contents: Contents,
        volatile: Set[str],
        role: WriterRole,
        *,
        rank: int,
        folder: Location | None,
        key: bytes | None = None,
        stage: Stage = lambda source: source,
    ) -> None:
        """With no `folder` it writes no file, and the caller uses `share`."""
        self._tree, self._source, self._volatile, self._role = contents.tree, contents.source, volatile, role
        self._rank, self._folder, self._key, self._stage = rank, folder, key, stage
        self._buckets: list[list[str]] = []
        self._sums: list[bytes] = []
        self.pieces: dict[str, bytes] = {}

    def handle(self, request: bytes) -> bytes:
        """Carry out an encoded request, and return the encoded reply."""
        return msgspec.msgpack.encode(
            self._local_plan() if request == PLAN_REQUEST else self._do(_read_request(request))
        )

    def _do(self, request: SendPieces | CompareReplicas | ListChecksums | WriteShard) -> object:
        match request:
            case SendPieces(digests):
                return [self.pieces[digest] for digest in digests]
            case CompareReplicas(write_items):
                shards = [
                    [(name, write_item.shard) for name in self._picked(write_item)]
                    for write_item in write_items
                ]
                sums = _checksums(self._source, [shard for some in shards for shard in some])
                self._sums = [b"".join(map(sums.__getitem__, some)) for some in shards]
                infos = [self._source.tensors[some[0][0]] for some in shards]
                return list(map(digest_of, infos, self._sums))
            case ListChecksums():
                return self._sums
            case WriteShard(token, write_items):
                self.share = self._stage(self._share(write_items))
                if self._folder is None or not self.share.tensors:
                    return None
                return write_shard(self.share, self._folder / shard_name(self._rank, token), self._key)

    def _local_plan(self) -> LocalPlan:
        tensors, path = dict(self._source.tensors), self._role.by_rank
        tree, refs = _take_out(self._tree, path) if path else (self._tree, {})
        records = {rank: codec.TensorRecord.of(tensors.pop(ref.name)) for rank, ref in refs.items()}
        alike: dict[tuple[TensorInfo, bool], list[str]] = {}
        for name, info in tensors.items():
            alike.setdefault((info, name in self._volatile), []).append(name)
        self._buckets = [*alike.values(), *([ref.name] for ref in refs.values())]
        buckets = [
            TensorBucket(codec.add_piece(names, self.pieces), volatile, codec.TensorRecord.of(info))
            for (info, volatile), names in alike.items()
        ]
        by_rank = [RankTensor(r, refs[r], n, records[r]) for n, r in enumerate(refs, len(buckets))]
        root = codec.cut_tree(tree, self.pieces)
        return LocalPlan(self._role, root, tuple(self.pieces), msgspec.msgpack.encode(buckets), by_rank)

    def _picked(self, write_item: WriteItem) -> list[str]:
        names = self._buckets[write_item.bucket]
        return names if write_item.picks is None else [names[pick] for pick in write_item.picks]

    def _share(self, write_items: Sequence[WriteItem]) -> TensorSource:
        source = self._source
        tensors: dict[str, TensorInfo] = {}
        parts: dict[str, list[Part]] = {}
        for write_item in write_items:
            picked = self._picked(write_item)
            held = source.tensors[picked[0]]
            info = whole_tensor(held.dtype, held.shards[write_item.shard].shape)
            for own, stored in zip(picked, write_item.names or picked, strict=True):
                key = stored + write_item.suffix
                tensors[key], parts[key] = info, [Part(source, own, write_item.shard)]
        return Assembly(tensors, parts)


def _take_out(tree: Any, path: Sequence[str]) -> tuple[Any, dict[int, TensorRef]]:
    """A copy of a tree in which the dict at `path` is empty, and that dict."""
    if not path:
        return {}, tree
    rest, taken = _take_out(tree[path[0]], path[1:])
    return like(tree, {**tree, path[0]: rest}), taken


def write_shard(source: TensorSource, file: Location, key: bytes | None) -> ShardFile:
    """Write all of a source as a shard file, durably, and return its entry for the manifest."""
    with create_file(file, key) as writer:
        return ShardFile(file.name, write_safetensors(writer, source, {"format": "pt"}))


def digest_of(info: TensorInfo, checksums: bytes) -> bytes:
    """A digest that is equal for replicas with the same type, shape and checksums."""
    return hashlib.sha256(f"{info.dtype.name} {list(info.shape)}".encode() + checksums).digest()[:16]


def _checksums(source: TensorSource, shards: Collection[tuple[str, int]]) -> dict[tuple[str, int], bytes]:
    """A checksum of all the bytes of each (tensor name, shard number), computed in bounded memory."""
    small: dict[tuple[str, int], int] = {}
    tensors: dict[str, TensorInfo] = {}
    for name, shard in shards:
        if (held := source.view(name, shard)) is not None and held.nbytes <= _SMALL_BYTES:
            small[name, shard] = crc32(held.tobytes())
        else:
            tensors[name] = source.tensors[name]
    pieces: dict[tuple[str, int], list[tuple[Shape, int]]] = {
        (name, shard): [] for name, info in tensors.items() for shard in range(len(info.shards))
    }

    def add(batch: list[tuple[str, int, Region]]) -> None:
        arrays, reads = [], []
        for name, shard, region in batch:
            if (held := source.view(name, shard)) is None:
                held = np.empty(region.shape, tensors[name].dtype.carrier)
                reads.append(Read(name, shard, region.start, held))
            arrays.append(held if held.shape == region.shape else held[region.index])
        source.read(reads)
        for (name, shard, region), array in zip(batch, arrays, strict=True):
            pieces[name, shard].append((region.start, crc32(as_bytes(np.ascontiguousarray(array)))))

    def joined(shard: tuple[str, int]) -> int:
        """Combine the checksums of a shard's pieces. One piece gives its own, as for a shard in `small`."""
        sums = [checksum for _, checksum in sorted(pieces[shard])]
        return reduce(lambda total, checksum: crc32(checksum.to_bytes(CHECKSUM_BYTES), total), sums or [0])

    for_each(add, shard_batches(tensors))
    return {
        shard: (small[shard] if shard in small else joined(shard)).to_bytes(CHECKSUM_BYTES)
        for shard in shards
    }
