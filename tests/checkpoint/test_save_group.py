"""Agreement between ranks, with a thread for each rank over a real store."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch.distributed as dist

import endospore as es
from endospore.api.saving import PreparedSave
from endospore.checkpoint.commit import Destination
from endospore.checkpoint.merge import WriterRole
from endospore.checkpoint.save_group import SaveGroup, install_save_group
from endospore.checkpoint.selection import Selection
from endospore.checkpoint.shard_writer import PLAN_REQUEST, ShardWriter
from endospore.checkpoint.state_capture import capture
from endospore.formats.options import Options
from endospore.storage.locate import locate
from tests.checkpoint.helpers import assert_same, files_under, numbered, shards, wait_for


@pytest.fixture
def store():
    return dist.HashStore()


def on_ranks(ranks, work):
    """What each rank returned or raised."""
    with ThreadPoolExecutor(len(ranks)) as threads:
        return [future.exception() or future.result() for future in [threads.submit(work, r) for r in ranks]]


def save_on(store, ranks, folder, state_of, step=1, **group_options):
    def save(rank):
        destination = Destination(location=locate(folder / f"step-{step}"), options=Options())
        PreparedSave(
            state_of(rank), destination, SaveGroup(store, rank, ranks, **group_options), Selection(), 60
        ).run()

    return on_ranks(ranks, save)


def test_large_messages_pass_and_no_key_is_left(store):
    def run(rank):
        data = np.random.default_rng(rank).bytes(5 << 20)
        return SaveGroup(store, rank, [0, 1]).new_exchange("test").round(lambda: data, b"".join)

    expected = b"".join(np.random.default_rng(rank).bytes(5 << 20) for rank in (0, 1))
    assert on_ranks([0, 1], run) == [expected] * 2
    assert store.num_keys() == 0


@pytest.mark.parametrize("absent", [0, 2])
def test_everyone_present_names_the_missing_rank(store, absent, caplog, monkeypatch):
    monkeypatch.setattr("endospore.checkpoint.save_group._WARN_AFTER_S", 0.2)

    def run(rank):
        SaveGroup(store, rank, range(4)).new_exchange("save x", timeout_s=0.6).round(bytes, b"".join)

    errors = on_ranks([rank for rank in range(4) if rank != absent], run)
    assert [(type(error), error.ranks) for error in errors] == [(es.RankTimeoutError, (absent,))] * 3
    assert f"waiting for rank {absent} to save x" in caplog.text and "local=True" in caplog.text


def test_every_rank_raises_the_same_class_of_error(store):
    def run(rank):
        def work():
            if rank:
                raise (es.CorruptCheckpointError if rank == 1 else es.StorageError)("broken", path="file")
            return b""

        SaveGroup(store, rank, range(3)).new_exchange("test").round(work, b"".join)

    errors = on_ranks(range(3), run)
    assert [(type(error), error.path) for error in errors] == [(es.CorruptCheckpointError, "file")] * 3
    assert "on rank 1" in str(errors[0])


def test_survivors_write_an_ordinary_checkpoint_of_their_merged_trees(store, tmp_path):
    def state_of(rank):
        stages = [np.ones(1) if rank == 1 else None, np.zeros(1) if rank == 3 else None]
        return {**numbered(7), "who": rank, "ranks": {rank: np.full(2, rank)}, "stages": stages}

    assert save_on(store, [1, 3], tmp_path, state_of) == [None, None]
    own = {"ranks": {1: np.full(2, 1), 3: np.full(2, 3)}, "stages": [np.ones(1), np.zeros(1)]}
    assert_same(es.load(tmp_path / "step-1"), {**numbered(7), "who": 1, **own})


@pytest.mark.parametrize(
    ("value_of", "message"),
    [
        (lambda rank: np.ones(1) if rank else 5, "different kind of value"),
        (lambda rank: object() if rank else 5, "cannot be stored"),
    ],
)
def test_trees_that_cannot_be_merged_fail_on_every_rank(store, tmp_path, value_of, message):
    errors = save_on(store, [0, 1], tmp_path, lambda rank: {"x": value_of(rank)})
    assert all(isinstance(error, es.UsageError) and message in str(error) for error in errors)
    assert not files_under(tmp_path) and store.num_keys() == 0


def test_a_save_abandoned_midway_keeps_the_old_checkpoint_and_a_new_group_goes_on(store, tmp_path):
    class PeerDied(Exception):
        pass

    died = threading.Event()

    def check():
        if died.is_set():
            raise PeerDied

    checkpoints = es.Checkpoints(tmp_path)
    checkpoints.save(numbered(1), 1)
    try:
        install_save_group(SaveGroup(store, 0, [0, 1], prefix="first", check=check))
        pending = checkpoints.save_async(numbered(2), 1)
    finally:
        install_save_group(None)
    exchange = SaveGroup(store, 1, [0, 1], prefix="first").new_exchange(f"save {tmp_path / 'step-1'}")
    writer = ShardWriter(capture(numbered(2)), set(), WriterRole((1,), 2), rank=1, folder=None)
    compare = exchange.round(lambda: writer.handle(PLAN_REQUEST), b"".join)
    exchange.round(lambda: writer.handle(compare), b"".join)  # It never answers the request to write.
    wait_for(lambda: len(shards(tmp_path / "step-1")) == 2)
    died.set()
    with pytest.raises(PeerDied):
        pending.result()
    checkpoints.close()
    assert_same(es.load(tmp_path / "step-1"), numbered(1))
    assert len(files_under(tmp_path)) == 2
    assert save_on(store, [0, 1], tmp_path, lambda _: numbered(3), prefix="second") == [None, None]
    assert_same(es.load(tmp_path / "step-1"), numbered(3))


def test_more_shards_than_are_kept_open_load_all_the_same(store, tmp_path, monkeypatch):
    monkeypatch.setattr("endospore.formats.readers.OPEN_FILES", 1)
    save_on(store, [0, 1, 2], tmp_path, lambda rank: {rank: np.full(3, rank)})
    shards(tmp_path / "step-1")[0].unlink()
    assert_same(es.load(tmp_path / "step-1", select="2"), {2: np.full(3, 2)})
    with pytest.raises(es.CorruptCheckpointError, match="shard is missing"):
        es.verify(tmp_path / "step-1")
