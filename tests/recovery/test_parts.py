"""The small pieces: the wire, slots, records, snapshots, fingerprints, and the event log."""

import os
import socket

import pytest
import torch

import endospore as es
from endospore.checkpoint import save_group
from endospore.checkpoint.selection import Selection
from endospore.events import EventLog, EventReader
from endospore.pytorch.state.capture import capture
from endospore.pytorch.state.fingerprints import Fingerprinter
from endospore.pytorch.state.readback import Readback
from endospore.pytorch.state.restore import restore
from endospore.recovery.hostmem.slots import MemorySlots, new_memory
from endospore.recovery.hostmem.stores import RankStores
from endospore.recovery.protocol import messages as m
from endospore.recovery.protocol.messages import Point
from endospore.recovery.rpc.channel import Channel
from endospore.recovery.state import job_state, records
from endospore.recovery.state.records import FIRST_FREE_SLOT, Position, Record, RecordWriter
from endospore.recovery.state.snapshots import Snapshot, Snapshots, write_checkpoint


@pytest.fixture
def connect():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname(), 5) as near,
    ):

        def wires(token):
            server = Channel(listener.accept()[0], b"the job's token", m.FromWorker, serving=True)
            client = Channel(near, token, m.FromCoordinator, serving=False)
            client.receive()
            server.receive()
            return client, server

        yield wires


def test_a_message_needs_the_jobs_token(connect):
    client, server = connect(b"another job's token")
    client.send(m.SaveDone(Point(1), 0.0))
    with pytest.raises(ConnectionError, match="token"):
        server.receive()


def test_a_message_counts_once_and_its_size_is_limited(connect):
    client, server = connect(b"the job's token")
    client.send(m.SaveDone(Point(1), 0.0))
    copy = server.socket.recv(1000, socket.MSG_PEEK)
    assert server.receive() == [m.SaveDone(Point(1), 0.0)]
    client.socket.sendall(copy)
    with pytest.raises(ConnectionError, match="token"):
        server.receive()
    server._buffer.clear()
    client.socket.sendall(b"\xff" * 32)
    with pytest.raises(ConnectionError, match="limit"):
        server.receive()


def test_a_damaged_slot_reads_as_empty():
    descriptor = new_memory()
    slots = MemorySlots(descriptor)
    slots.put(0, b"a record")
    assert (slots.get(0), slots.get(1)) == (b"a record", None)
    os.pwrite(descriptor, b"?", os.fstat(descriptor).st_size - 1)
    assert slots.get(0) is None
    os.close(descriptor)


class Killed(Exception):
    pass


class MortalSlots(MemorySlots):
    """Dies halfway through a write, once `writes_left` have been made."""

    writes_left, written = -1, 0

    def fill(self, slot, header, chunks):
        self.writes_left, self.written = self.writes_left - 1, self.written + header[0]
        if self.writes_left == -1:
            super().fill(slot, (0, 0), [chunk[: len(chunk) // 2] for chunk in chunks])
            raise Killed
        super().fill(slot, header, chunks)


@pytest.fixture
def memory():
    """The slots of two ranks on one host."""
    descriptors = [new_memory(), new_memory()]
    yield [MortalSlots(descriptor) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)


def record(step, fingerprint=0, replica=0, **entries):
    return Record(Point(step), Position(), b"", entries, ("model",), fingerprint, replica)


def test_a_large_entry_that_stays_is_written_once_for_many_records(memory):
    slots, large = memory[0], bytes(100_000)
    writer, made = RecordWriter(slots), [record(step, large=large, small=b"%d" % step) for step in range(20)]
    for each in made:
        writer.write(each)
    assert records.read(slots) == {each.point: each for each in made[-3:]}
    assert slots.written < 2.1 * len(large)
    RecordWriter(slots).keep_only(Point(18))
    assert records.read(slots) == {Point(18): made[18]}


@pytest.mark.parametrize("writes", range(18))
def test_a_kill_in_any_write_of_a_record_or_its_base_leaves_the_last_two(memory, writes):
    slots, versions = memory[0], [bytes([n]) * 10_000 for n in range(6)]
    writer, whole, slots.writes_left = RecordWriter(slots), {}, writes
    with pytest.raises(Killed):
        for step in range(12):
            writer.write(made := record(step, large=versions[step // 2]))
            whole[made.point] = made
    found = records.read(slots)
    assert all(whole[point] == each for point, each in found.items())
    assert set(list(whole)[-2:]) <= found.keys()


def weights(step, own=0.0):
    return {"model": {"a": torch.full((50_000,), step + own), "b": torch.full((50_000,), -float(step))}}


def snapshots_of(memory, rank):
    return Snapshots(RankStores(memory[rank], memory[rank], memory, dict(enumerate(memory))), rank)


def take(memory, rank, step, *, shared=True, keep=None, unchanged=True):
    """Unless they are `shared`, the ranks' weights differ in "a"."""
    own = 0 if shared else rank
    made = record(step, fingerprint=step + 100 * own, replica=own, rank=b"%d" % rank)
    taken = Snapshot(made, capture(weights(step, own / 2)), set())
    sharers = (0, 1) if shared else (rank,)
    seal = snapshots_of(memory, rank).write(taken, sharers, keep=keep, unchanged=lambda: unchanged)
    return seal and seal()


def test_replicas_copy_half_a_snapshot_each_and_read_all_of_it(memory):
    take(memory, 0, 3)
    assert (snapshots_of(memory, 0).held(), snapshots_of(memory, 0).read(Point(3))) == ([], None)
    take(memory, 1, 3)
    for rank in range(2):
        assert 200_000 < memory[rank].header_of(FIRST_FREE_SLOT)[0] < 300_000
        taken, state = snapshots_of(memory, rank).read(Point(3)), weights(0)
        restore(state, taken.contents, Selection(["model"]))
        torch.testing.assert_close(state, weights(3), rtol=0, atol=0)
        assert (snapshots_of(memory, rank).held(), taken.record.entries) == (
            [Point(3)],
            {"rank": b"%d" % rank},
        )


@pytest.mark.parametrize("harm", ["missing", "damaged", "changed while it was copied"])
def test_with_one_bad_share_the_kept_snapshot_is_saved(memory, tmp_path, harm):
    for rank in range(2):
        take(memory, rank, 1)
        take(memory, rank, 2, keep=Point(1))
    take(memory, 0, 3, keep=Point(2))
    if harm == "damaged":
        take(memory, 1, 3, keep=Point(2))
        memory[1].view(FIRST_FREE_SLOT)[-100_000] ^= 1
    elif harm != "missing":
        assert take(memory, 1, 3, keep=Point(2), unchanged=False) is None
    assert snapshots_of(memory, 0).read(Point(3)) is None
    assert write_checkpoint(dict(enumerate(memory)), memory, str(tmp_path), after=2) is None
    assert write_checkpoint(dict(enumerate(memory)), memory, str(tmp_path), after=0) == 2
    torch.testing.assert_close(es.load(tmp_path / "step-2")["model"], weights(2)["model"], rtol=0, atol=0)


def test_a_launchers_last_breath_stores_the_tensors_that_differ_for_each_rank(memory, tmp_path, monkeypatch):
    for rank in range(2):
        take(memory, rank, 4, shared=False)
    assert write_checkpoint(dict(enumerate(memory)), memory, str(tmp_path), after=0, up_to=3) is None
    assert write_checkpoint(dict(enumerate(memory)), memory, str(tmp_path), after=0) == 4
    state = es.load(tmp_path / "step-4")
    torch.testing.assert_close(state["model"], weights(4)["model"], rtol=0, atol=0)
    for rank in range(2):
        saved = job_state.read(state[job_state.JOB_KEY], rank, 2, "")
        monkeypatch.setattr(
            save_group,
            "_installed",
            (os.getpid(), save_group.SaveGroup(torch.distributed.HashStore(), rank, [0, 1])),
        )
        assert es.load(tmp_path / "step-4")["model"]["a"].unique().tolist() == [4 + rank / 2]
        assert saved.record.entries == {"rank": b"%d" % rank}


def fingerprint(tensor, *, audit=False):
    taken = Fingerprinter(lambda: {"model": [tensor]}).take(readback := Readback(), audit=audit)
    readback.start()
    return taken


@pytest.fixture(params=["host", "device"])
def anywhere(request, monkeypatch):
    monkeypatch.setattr(Readback, "is_for", staticmethod(lambda _: request.param == "device"))


@pytest.mark.parametrize("channels", [2, 512], ids=["small", "sampled"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_fingerprint_sees_a_write_that_no_version_counter_does(channels, layout, anywhere):
    tensor = torch.rand(4, channels, 16, 16).to(memory_format=layout)
    before, version = fingerprint(tensor), tensor._version
    assert Readback.now(before.is_unchanged) and before.value == fingerprint(tensor.clone()).value
    tensor.data.mul_(0.99)
    assert tensor._version == version
    assert not before.looks_unchanged() and before.value != fingerprint(tensor).value


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_an_audit_finds_a_sparse_write_that_the_sample_misses(layout, anywhere):
    tensor = torch.rand(4, 512, 16, 16).to(memory_format=layout)
    audited = fingerprint(tensor, audit=True)
    assert Readback.now(audited.is_unchanged)
    tensor.data[1, 7, 3, 3] += 1
    assert audited.looks_unchanged() and not Readback.now(audited.is_unchanged)
    assert audited.value != fingerprint(tensor, audit=True).value


def test_the_log_goes_on_after_a_line_that_a_kill_cut_short(tmp_path):
    (tmp_path / "events.jsonl").write_text('{"time": 1, "event": "start"}\n{"time": 2, "ev')
    reader = EventReader(tmp_path)
    assert [event["time"] for event in reader.read()] == [1]
    log = EventLog(tmp_path)
    log.append({"time": 3, "event": "step"})
    log.close()
    assert [event["time"] for event in reader.read()] == [3]
