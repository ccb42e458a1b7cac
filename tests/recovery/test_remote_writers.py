"""A last breath on many nodes, whose slot servers are all in this process, on loopback."""

import contextlib
import math
import os
import time
from functools import partial

import numpy as np
import pytest

import endospore as es
from endospore.checkpoint import shard_writer
from endospore.launcher.remote_writers import save_on_nodes, serve_writer
from endospore.recovery.hostmem.mirror import copy_differences
from endospore.recovery.hostmem.placement import NodeSlot, Placement
from endospore.recovery.hostmem.slot_server import SlotClient, SlotServer
from endospore.recovery.hostmem.slots import MemorySlots, new_memory
from endospore.recovery.hostmem.stores import RankStores
from endospore.recovery.protocol.messages import Point
from endospore.recovery.rpc.channel import Channel
from endospore.recovery.state import job_state
from endospore.recovery.state.records import FIRST_FREE_SLOT, Position, Record
from endospore.recovery.state.snapshots import Snapshot, Snapshots
from tests.checkpoint.helpers import assert_same, shards
from tests.checkpoint.test_planning import held, rows

TOKEN, NODES, SIZE = b"secret", 3, 6
MODEL = {"a": np.arange(600_000.0), "b": np.arange(7.0)}


class Nodes:
    """Three nodes of two ranks, with snapshots of step 5 and their buddies' copies."""

    def __init__(self, stack, *, sharded, silence_s=30):
        files = [new_memory() for _ in range(SIZE)]
        self.slots, self.silence_s = list(map(MemorySlots, files)), silence_s
        serve = partial(serve_writer, silence_s=silence_s)
        servers = [
            SlotServer(f"n{n}", "127.0.0.1", TOKEN, files[2 * n : 2 * n + 2], timeout_s=30, on_handover=serve)
            for n in range(NODES)
        ]
        self.places = [NodeSlot(f"n{n}", ("127.0.0.1", s.port), 2 * n, 2) for n, s in enumerate(servers)]
        placement = Placement(1, tuple(self.places))
        for server in servers:
            stack.callback(server.close)
            server.follow(placement)
        for rank, slots in enumerate(self.slots):
            stack.callback(os.close, files[rank])
            record = Record(Point(5), Position(), b"%d" % rank, {}, ("model",), 0, rank * sharded)
            taken = Snapshot(record, held(MODEL, rows(rank, SIZE if sharded else 1)), set())
            sharers = (rank,) if sharded else tuple(placement.home(rank).ranks)
            snapshots = Snapshots(RankStores(slots, slots, self.slots, dict(enumerate(self.slots))), rank)
            snapshots.write(taken, sharers, keep=None, unchanged=lambda: True)()
            copy = SlotClient(placement.buddy(rank).address, TOKEN, rank, node=f"n{rank // 2}", timeout_s=30)
            with contextlib.closing(copy):
                copy_differences(slots, copy)

    def save(self, folder, lost=()):
        nodes = [
            NodeSlot(None, p.address, p.first_rank, 2) if n in lost else p for n, p in enumerate(self.places)
        ]
        placement = Placement(1, tuple(nodes))
        return save_on_nodes(placement, TOKEN, str(folder), after=0, up_to=math.inf, timeout_s=self.silence_s)


@pytest.fixture
def nodes():
    with contextlib.ExitStack() as stack:
        yield partial(Nodes, stack)


@pytest.mark.parametrize("sharded", [True, False], ids=["shards", "replicas"])
@pytest.mark.parametrize("lost", [(), (0,)], ids=["resize", "lost head"])
def test_each_node_writes_its_own_shards_and_no_tensor_is_sent(nodes, tmp_path, monkeypatch, sharded, lost):
    job, received, receive = nodes(sharded=sharded), [], Channel._recv
    monkeypatch.setattr(Channel, "_recv", lambda *args: received.append(data := receive(*args)) or data)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    assert job.save(tmp_path, lost) == 5
    assert sum(map(len, received)) < MODEL["a"].nbytes / 100
    assert len(shards(tmp_path / "step-5")) == (SIZE if sharded else 1)
    state = es.load(tmp_path / "step-5")
    assert_same(state["model"], MODEL)
    for rank in range(SIZE):
        assert job_state.read(state[job_state.JOB_KEY], rank, SIZE, "").record.cursor == b"%d" % rank


def test_a_buddy_writes_what_its_node_has_damaged_and_nothing_is_saved_without_either(nodes, tmp_path):
    job = nodes(sharded=True)
    job.slots[2].view(FIRST_FREE_SLOT)[-1000] ^= 1
    assert job.save(tmp_path, lost=[2]) is None and job.save(tmp_path, lost=[0, 1]) is None
    assert not list(tmp_path.iterdir())
    assert job.save(tmp_path) == 5
    assert_same(es.load(tmp_path / "step-5")["model"], MODEL)


@pytest.mark.parametrize("harm", ["overwritten", "No space left"])
def test_a_node_that_fails_to_write_is_named_and_nothing_is_committed(nodes, tmp_path, monkeypatch, harm):
    job, write = nodes(sharded=True), shard_writer.write_shard

    def failing(source, file, key):
        if file.name.startswith("shard-00003"):
            if harm != "overwritten":
                raise es.StorageError(harm)
            job.slots[3].clear(FIRST_FREE_SLOT)
        return write(source, file, key)

    monkeypatch.setattr(shard_writer, "write_shard", failing)
    with pytest.raises(es.RecoveryError, match=f"127.0.0.1 could not save rank 3: .*{harm}"):
        job.save(tmp_path)
    assert not es.Checkpoints(tmp_path).steps() and not list(tmp_path.rglob("shard-*"))


@pytest.mark.thorough
def test_a_write_may_take_longer_than_a_node_may_be_silent(nodes, tmp_path, monkeypatch):
    write = shard_writer.write_shard
    monkeypatch.setattr(shard_writer, "write_shard", lambda *args: time.sleep(4) or write(*args))
    assert nodes(sharded=True, silence_s=3).save(tmp_path) == 5
