"""The part `planning` of scale.py: a real save by rank 0, over a real TCPStore, with the others simulated.

The state has the 723 parameters of Llama 3 70B with their rows but fewer columns, Adam's two moments of
each, and its step counters.
"""

import socket
import tempfile
import time
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import msgspec
import numpy as np
import torch.distributed as dist
from results import record

from endospore.api.loading import open_selected
from endospore.checkpoint import shard_writer
from endospore.checkpoint.commit import Destination, commit
from endospore.checkpoint.merge import WriterRole
from endospore.checkpoint.save_group import SaveGroup, _RoundMessage
from endospore.formats.native import codec
from endospore.formats.native.manifest import MANIFEST_NAME, ShardFile, shard_name
from endospore.formats.options import Options
from endospore.pytorch.state import dtensor
from endospore.storage.locate import locate
from endospore.tensors.dtypes import DTYPES
from endospore.tensors.memory import MemorySource
from endospore.tensors.tensor_source import Contents, TensorRef, plan_reads, whole_tensor

FLOAT, BYTE = DTYPES["float32"], DTYPES["uint8"]
BLOCK = {
    **{f"self_attn.{name}_proj": (8192, 2) for name in "qo"},
    **{f"self_attn.{name}_proj": (1024, 2) for name in "kv"},
    **{f"mlp.{name}_proj": (28672, 2) for name in ("gate", "up")},
    "mlp.down_proj": (8192, 7),
    **{f"{name}_layernorm": (8192,) for name in ("input", "post_attention")},
}
SHAPES = {
    "embed_tokens.weight": (128256, 2),
    **{f"layers.{layer}.{name}.weight": shape for layer in range(80) for name, shape in BLOCK.items()},
    "norm.weight": (8192,),
    "lm_head.weight": (128256, 2),
}
#: The number of replicas of each shard, and whether each rank also has a record of its own, as in a job.
LAYOUTS = {"FSDP2": (1, False), "FSDP2 in a job": (1, True), "8 replicas of FSDP2": (8, False)}
encode = msgspec.msgpack.encode


def held(shape, rank, shards):
    return dtensor._layout(FLOAT, shape, ((0, 1, shards, rank % shards),))


def state_of(rank, shards, step):
    tensors = {}

    def add(name, shape=None):
        tensors[name] = held(shape, rank, shards) if shape else whole_tensor(FLOAT, ())
        return TensorRef(name, "dtensor" if shape else "tensor")

    model = {key: add(f"model.{key}", shape) for key, shape in SHAPES.items()}
    state = {
        key: {
            name: add(f"optimizer.state.{key}.{name}", None if name == "step" else shape)
            for name in ("step", "exp_avg", "exp_avg_sq")
        }
        for key, shape in SHAPES.items()
    }
    groups = [{"lr": 1 / step, "betas": (0.9, 0.95), "params": list(SHAPES)}]
    return {"model": model, "optimizer": {"state": state, "param_groups": groups}, "step": step}, tensors


def own_record(rank, step):
    """Its length differs between ranks, and from save to save."""
    return TensorRef(f"job.ranks.{rank}", "array"), whole_tensor(BYTE, (6000 + (rank + step) % 50,))


def contents_of(tree, tensors):
    arrays = {name: np.zeros(info.local[0], info.dtype.carrier) for name, info in tensors.items()}
    return Contents(tree, MemorySource(tensors, arrays))


class Others:
    """Every rank but the first, in one save. They act whenever that one waits, and off its clock.

    Making each one's whole state would take minutes, so they have the first's plan with their own shards.
    """

    def __init__(self, store, size, layout, step, folder):
        self.store, self.size, self.step, self.folder = store, size, step, folder
        self.shards, self.in_job = size // layout[0], layout[1]
        first = shard_writer.ShardWriter(
            self.first_rank(leads=False), set(), self.role(0), rank=0, folder=None
        )
        self.local_plan = msgspec.msgpack.decode(
            first.handle(shard_writer.PLAN_REQUEST), type=shard_writer.LocalPlan
        )
        self.buckets = msgspec.msgpack.decode(self.local_plan.buckets, type=list[shard_writer.TensorBucket])
        self.counts = [len(msgspec.json.decode(first.pieces[b.names])) for b in self.buckets]
        self.pieces, self.to_rank, self.from_rank = first.pieces, [0] * size, [0] * size
        self.cpu_s, self.exchange, self.round = 0.0, None, 0

    def role(self, rank):
        if self.in_job:
            return WriterRole((rank,), self.size, f"{rank}-{self.step}", ("job", "ranks"))
        return WriterRole((rank,), self.size)

    def first_rank(self, *, leads=True):
        tree, tensors = state_of(0, self.shards, self.step)
        if self.in_job:
            ref, info = own_record(0, self.step)
            tree["job"], tensors[ref.name] = {"step": self.step, "ranks": {0: ref}}, info
            if leads:  # It alone stores small objects by name too, so it has to ask for the others' tree.
                tree["scheduler"] = {"last_epoch": self.step}
        return contents_of(tree, tensors)

    def report(self, rank, request):
        match request:
            case None:
                return self.offer_of(rank)
            case shard_writer.SendPieces(digests):
                return [self.pieces[digest] for digest in digests]
            case shard_writer.CompareReplicas(write_items):
                return [self.digest(write_item, rank) for write_item in write_items]
            case shard_writer.WriteShard(token, write_items) if write_items:
                (self.folder / (name := shard_name(rank, token))).touch()
                return ShardFile(name, "00000000")
        return None

    def digest(self, write_item, rank):
        """Replicas agree. Those of the first rank's shards have to give what it does."""
        count = len(write_item.picks) if write_item.picks else self.counts[write_item.bucket]
        shape = self.buckets[write_item.bucket].tensor.shape
        info = held(shape, 0, self.shards) if shape else whole_tensor(FLOAT, ())
        if shape and rank % self.shards:
            return shard_writer.digest_of(info, str(rank % self.shards).encode())
        return shard_writer.digest_of(info, checksum_of_zeros(info.shards[0].shape) * count)

    def offer_of(self, rank):
        buckets = [
            shard_writer.TensorBucket(
                b.names, False, codec.TensorRecord.of(held(b.tensor.shape, rank, self.shards))
            )
            if b.tensor.shape
            else b
            for b in self.buckets
        ]
        ref, info = own_record(rank, self.step)
        by_rank = (
            [shard_writer.RankTensor(rank, ref, len(buckets), codec.TensorRecord.of(info))]
            if self.in_job
            else []
        )
        return shard_writer.LocalPlan(
            self.role(rank), self.local_plan.tree, self.local_plan.pieces, encode(buckets), by_rank
        )

    def act(self):
        """Collect the answers of a round if they are there, and report for the next."""
        began, ranks = time.process_time(), list(range(1, self.size))
        exchange = self.exchange
        if not self.round or exchange._has("to", ranks[-1]):
            given = [answer.payload for answer in exchange._get("to", ranks)] if self.round else []
            for way, sizes in (("to", self.to_rank), ("from", self.from_rank)) if self.round else ():
                for rank in ranks:
                    sizes[rank] += len(self.store.get(key := exchange._key(way, rank)))
                    self.store.delete_key(key)
            if self.round:
                self.store.add(exchange._collected, len(ranks))
            exchange._round = self.round = self.round + 1
            if not given or given[0]:
                read = [shard_writer._read_request(request) for request in given] or [None] * len(ranks)
                reports = [
                    encode(self.report(rank, request)) for rank, request in zip(ranks, read, strict=True)
                ]
                exchange._put("from", ranks, [_RoundMessage(report) for report in reports])
            self.store.num_keys()  # The store has now done all of it.
        self.cpu_s += time.process_time() - began


@cache
def checksum_of_zeros(shape):
    return shard_writer._checksums(contents_of(None, {"x": whole_tensor(FLOAT, shape)}).source, [("x", 0)])[
        "x", 0
    ]


def save(group, others, folder):
    """Returns the CPU time of rank 0 and the store until it has its share, and after it has written that."""
    marks, write_shard = [], shard_writer.write_shard

    def mark(result=None):
        marks.append(time.process_time() - others.cpu_s)
        return result

    group.check, contents = others.act, others.first_rank()
    exchange = group.new_exchange(f"save {folder}")
    others.exchange = SaveGroup(others.store, 1, group.ranks).new_exchange(f"save {folder}")
    mark()
    with mock.patch.object(shard_writer, "write_shard", lambda *args: mark(write_shard(*args))):
        commit(contents, Destination.at(locate(folder), Options()), exchange, stage=mark, role=others.role(0))
    mark()
    return marks[1] - marks[0], marks[3] - marks[2]


def load(folder, shards):
    """The CPU time in which rank 0 opens the checkpoint and plans the reads of its shards."""
    wanted = {name: info for name, info in state_of(0, shards, 1)[1].items() if info.shape}
    began = time.process_time()
    with open_selected(locate(folder), Options()) as contents:
        for name, info in wanted.items():
            (region,) = info.shards
            plan_reads(contents.source, name, np.empty(region.shape, np.float32), region)
    return time.process_time() - began


def measure(size, layout, rounds=5):
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    server = dist.TCPStore(
        *address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    client = dist.TCPStore(*address)
    group, times = SaveGroup(server, 0, range(size)), []
    with tempfile.TemporaryDirectory() as parent:
        for step in range(1, 2 + rounds):
            folder = Path(parent, f"step-{step}")
            others = Others(client, size, layout, step, folder)
            times.append(save(group, others, folder))
        return SimpleNamespace(
            first_s=times[0][0],
            later_s=float(np.median([plan_s for plan_s, _ in times[1:]])),
            commit_s=float(np.median([commit_s for _, commit_s in times])),
            to_rank=max(others.to_rank),
            from_rank=max(others.from_rank),
            manifest=(folder / MANIFEST_NAME).stat().st_size,
            load_s=load(folder, others.shards),
        )


def planning(sizes):
    print(
        f"A save of {3 * len(SHAPES)} sharded tensors and {len(SHAPES)} replicated ones. Seconds and bytes:"
    )
    columns = ("ranks", "first plan", "later plans", "commit", "to a rank", "from a rank", "manifest", "load")
    print(f"{'':20}" + "".join(f"{column:>13}" for column in columns))
    for name, layout in LAYOUTS.items():
        found = {}
        for size in sizes:
            m = found[size] = measure(size, layout, rounds=5 if size <= 1024 else 1)
            print(
                f"{name:20}{size:13,}{m.first_s:13.3f}{m.later_s:13.3f}{m.commit_s:13.3f}"
                f"{m.to_rank:13,}{m.from_rank:13,}{m.manifest:13,}{m.load_s:13.3f}",
                flush=True,
            )
        record(
            f"First plan of a save, {name}",
            "s",
            {f"endospore, {n} ranks": m.first_s for n, m in found.items()},
        )
