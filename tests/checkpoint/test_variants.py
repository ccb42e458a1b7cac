"""A save in a group loses no rank's tensors."""

import json
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.numpy import load_file

import endospore as es
from endospore.api import live
from endospore.checkpoint.commit import Destination, commit_for_ranks
from endospore.checkpoint.merge import WriterRole
from endospore.checkpoint.save_group import SaveGroup
from endospore.checkpoint.shard_writer import ShardWriter
from endospore.formats.options import Options
from endospore.storage.locate import locate
from endospore.tensors.dtypes import DTYPES
from endospore.tensors.memory import MemorySource
from endospore.tensors.region import Region
from endospore.tensors.tensor_source import Contents, TensorInfo
from tests.checkpoint.helpers import assert_same, flip, shards
from tests.checkpoint.test_save_group import on_ranks

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1-variants"


@pytest.fixture
def group(monkeypatch):
    """Runs a function of the rank in a group of threads, and gives what each returned or raised."""
    thread = threading.local()
    monkeypatch.setattr(live, "installed_save_group", lambda: getattr(thread, "group", None))

    def run(size, work):
        store = dist.HashStore()

        def as_rank(rank):
            thread.group = SaveGroup(store, rank, range(size))
            return work(rank)

        return on_ranks(range(size), as_rank)

    return run


def state_of(rank, size=9):
    late = np.zeros(size, np.float32)
    late[-1] = rank % 2
    return {"same": np.ones(3), "late": late, "ragged": np.arange(rank), "scalar": np.array(rank)}


def assert_all_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert_same(one, other)


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_each_rank_gets_its_own_and_any_other_reader_rank_zeros(group, tmp_path, name, key):
    path, states = tmp_path / name, [state_of(rank, 1_500_000) for rank in range(3)]
    assert group(3, lambda rank: es.save(states[rank], path, key=key)) == [None] * 3
    assert_all_same(group(3, lambda _: es.load(path, key=key)), states)
    assert_all_same([*group(2, lambda _: es.load(path, key=key)), es.load(path, key=key)], [states[0]] * 3)
    assert es.verify(path, key=key).tensors == 4 + 1 + 2 + 2


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_the_stored_samples_still_open(group, name):
    assert_all_same(group(3, lambda _: es.load(FIXTURES / name)), [state_of(rank) for rank in range(3)])


def test_buffers_come_back_and_other_programs_see_no_more_names(group, tmp_path):
    def model(mean):
        norm = torch.nn.BatchNorm1d(2)
        norm.running_mean.fill_(mean)
        return norm

    def round_trip(rank):
        es.save(model(rank + 1), tmp_path / "model.safetensors")
        es.load_into(loaded := model(0), tmp_path / "model.safetensors")
        with es.Checkpoints(tmp_path / "run") as series:
            series.save(model(rank + 1), 1)
            series.resume(resumed := model(0))
        return loaded.running_mean[0].item(), resumed.running_mean[0].item()

    assert group(2, round_trip) == [(1, 1), (2, 2)]
    assert load_file(tmp_path / "model.safetensors").keys() == model(0).state_dict().keys()


def test_equal_ranks_store_nothing_more_and_damage_to_a_ranks_own_is_found(group, tmp_path):
    group(2, lambda _: es.save(state_of(1), tmp_path / "equal"))
    assert "variants" not in json.loads((tmp_path / "equal/endospore.json").read_text())
    group(2, lambda rank: es.save({"x": np.full(3, rank)}, tmp_path / "own"))
    flip(sorted(shards(tmp_path / "own"))[1], -1)
    with pytest.raises(es.CorruptCheckpointError, match="x of rank 1"):
        es.verify(tmp_path / "own")


def test_a_format_with_no_room_is_refused_before_anything_is_written(group, tmp_path):
    errors = group(2, lambda rank: es.save({"x": torch.full([3], rank)}, tmp_path / "model.pt"))
    assert all(isinstance(error, es.UsageError) and "Save to a folder" in str(error) for error in errors)
    assert not list(tmp_path.iterdir())


def test_one_process_writes_for_ranks_whose_replicas_of_a_shard_differ(group, tmp_path):
    def half(start, value, *ranks):
        info = TensorInfo(DTYPES["int64"], (4,), (Region.at((start,), (2,)),))
        source = MemorySource({"x": info}, {"x": np.full(2, value)})
        role = WriterRole(ranks, 4, str(ranks))
        return ShardWriter(Contents.flat(source), set(), role, rank=ranks[0], folder=locate(tmp_path)).handle

    writers = {3: half(2, 7, 3), 0: half(0, 1, 0, 2), 1: half(2, 2, 1)}
    commit_for_ranks(writers, Destination(location=locate(tmp_path), options=Options()))
    found = group(4, lambda _: es.load(tmp_path, arrays="numpy")["x"].tolist())
    assert found == [[1, 1, 2, 2]] * 3 + [[1, 1, 7, 7]]
    es.convert(tmp_path, whole := tmp_path / "whole.safetensors")
    assert group(4, lambda _: es.load(whole, arrays="numpy")["x"].tolist()) == found


def values_of(rank):
    loader = {"position": 10 * (rank % 2), "order": [{"shard": rank}], "same": 1}
    return {"w": np.ones(2), "loader": loader, "slots": [np.ones(1), rank], "best": 0.5 if rank else "none"}


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_each_rank_gets_its_own_plain_values_and_generators(group, tmp_path, name):
    def round_trip(rank):
        es.save({**values_of(rank), "rng": random.Random(rank)}, tmp_path / name)
        es.load_into(state := {**values_of(7), "rng": random.Random()}, tmp_path / name)
        return {**state, "rng": state["rng"].random()}

    expected = [{**values_of(rank), "rng": random.Random(rank).random()} for rank in range(3)]
    assert_all_same(group(3, round_trip), expected)
    others = [*group(2, lambda _: es.load(tmp_path / name)), es.load(tmp_path / name)]
    assert_all_same([state["loader"] for state in others], [values_of(0)["loader"]] * 3)


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_convert_keeps_what_each_rank_had(group, tmp_path, name, key):
    group(3, lambda rank: es.save({"a": state_of(rank), "b": values_of(rank)}, tmp_path / "saved"))
    select, rename = ["a.late", "a.ragged", "b.loader"], {"a": "", "b.loader": "data"}
    es.convert(
        tmp_path / "saved", tmp_path / name, select=select, rename=rename, dtype="fp16", target_key=key
    )
    expected = [
        {
            "late": state["late"].astype(np.float16),
            "ragged": state["ragged"],
            "data": values_of(rank)["loader"],
        }
        for rank, state in enumerate(map(state_of, range(3)))
    ]
    assert_all_same(group(3, lambda _: es.load(tmp_path / name, key=key)), expected)
    assert_same(es.load(tmp_path / name, key=key), expected[0])
    assert es.verify(tmp_path / name, key=key).tensors == 2 + 1 + 2


def test_convert_to_another_programs_format_names_what_stays_behind(tmp_path):
    with pytest.warns(UserWarning, match="differed in 'late', 'ragged', 'scalar'"):
        es.convert(FIXTURES / "folder", tmp_path / "model.pt")


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_stored_plain_values_of_each_rank_keep_opening(group, name):
    path = FIXTURES.with_name("format-1-values") / name
    assert_all_same(group(3, lambda _: es.load(path)), [values_of(rank) for rank in range(3)])
