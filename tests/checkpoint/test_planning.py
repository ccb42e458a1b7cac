"""What a collective save costs as the ranks grow, in bytes and counts, and when its plan is kept."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

import endospore as es
from endospore.api.loading import open_selected
from endospore.checkpoint import commit as commits
from endospore.checkpoint.commit import Destination, commit, commit_for_ranks
from endospore.checkpoint.merge import WriterRole
from endospore.checkpoint.save_group import SaveGroup
from endospore.checkpoint.shard_writer import ShardWriter
from endospore.checkpoint.state_capture import capture
from endospore.formats.native import folder as folders
from endospore.formats.options import Options
from endospore.formats.seal import seal
from endospore.pytorch.state.dtensor import _layout
from endospore.storage.locate import locate
from endospore.tensors.dtypes import DTYPES
from endospore.tensors.memory import MemorySource
from endospore.tensors.region import Region
from endospore.tensors.tensor_source import Contents, TensorRef, plan_reads
from tests.checkpoint.helpers import assert_same, flip, shards
from tests.checkpoint.test_save_group import on_ranks

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-2" / "folder"


def held(arrays, cuts, **plain):
    """A rank's part of whole arrays. `cuts` gives for a name how it is cut, as `_layout` takes that."""
    tensors = {name: _layout(DTYPES[a.dtype.name], a.shape, cuts(name)) for name, a in arrays.items()}
    local = {name: np.empty(info.local[0], arrays[name].dtype) for name, info in tensors.items()}
    for name, info in tensors.items():
        for region, place in zip(info.shards, info.local[1], strict=True):
            local[name][place.index] = arrays[name][region.index]
    return Contents(
        {"model": {name: TensorRef(name, "array") for name in arrays}, **plain}, MemorySource(tensors, local)
    )


def deep_model(depth):
    weights = {f"{i}.weight": np.arange(i, i + 8192.0).reshape(-1, 1 << i % 2) for i in range(depth)}
    return weights | {f"{i}.step": np.array(7.0) for i in range(depth)}


def rows(rank, shards):
    return lambda name: () if name.endswith("step") else ((0, 1, shards, rank % shards),)


def save_all(folder, states):
    """Returns the most bytes that went to a rank, and that came from one other than the first."""
    given, sent = [0] * len(states), [0] * len(states)

    def counted(rank):
        writer = ShardWriter(
            states[rank], set(), WriterRole((rank,), len(states)), rank=rank, folder=locate(folder)
        )

        def handle(request):
            report = writer.handle(request)
            given[rank] += len(request)
            sent[rank] += len(report)
            return report

        return handle

    commit_for_ranks(
        {rank: counted(rank) for rank in range(len(states))}, Destination.at(locate(folder), Options())
    )
    return max(given), max(sent[1:])


@pytest.fixture(autouse=True)
def _no_syncing(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.mark.parametrize("replicas", [1, 2])
def test_messages_do_not_grow_with_the_ranks_nor_the_manifest_with_tensors_times_ranks(tmp_path, replicas):
    model, costs, sizes = deep_model(70), {}, {}
    for size in (4, 32):
        states = [held(model, rows(r, size // replicas), ranks={r: r}) for r in range(size)]
        costs[size] = save_all(folder := tmp_path / str(size), states)
        sizes[size] = (folder / "endospore.json").stat().st_size
        assert_same(es.load(folder), {"model": model, "ranks": {r: r for r in range(size)}})
        written = [file.stat().st_size for file in shards(folder)]
        assert len(written) == size and max(written) < 1.15 * min(written)
    assert all(large <= small + 16 for small, large in zip(costs[4], costs[32], strict=True))
    assert sizes[32] - sizes[4] < 200 * (32 - 4)


def test_replicas_send_a_checksum_for_each_tensor_only_if_some_differ(tmp_path):
    model = {f"{i}.step": np.array(float(i)) for i in range(300)}
    states = [held(model, rows(rank, 1)) for rank in range(2)]
    assert save_all(tmp_path, states)[1] < len(model)
    states[1].source.arrays["7.step"][...] = -1
    assert save_all(tmp_path, states)[1] > 4 * len(model)


def test_a_rank_loads_its_part_from_two_files_and_makes_nothing_for_the_other_shards(tmp_path, monkeypatch):
    model, opened, compared = deep_model(70), [], []
    save_all(tmp_path, states := [held(model, rows(rank, 16)) for rank in range(16)])
    monkeypatch.setattr("endospore.formats.readers.OPEN_FILES", 4)
    read, intersect = folders.read_safetensors, Region.intersect
    monkeypatch.setattr(folders, "read_safetensors", lambda *a, **k: opened.append(a) or read(*a, **k))
    monkeypatch.setattr(Region, "intersect", lambda *a: compared.append(a) or intersect(*a))
    with open_selected(locate(tmp_path), Options()) as contents:
        source = contents.source
        assert len({id(info) for info in source.tensors.values()}) == 3
        for name, info in states[9].source.tensors.items():
            out = np.empty(info.shards[0].shape)
            source.read(plan_reads(source, f"model.{name}", out, info.shards[0]))
            assert np.array_equal(out, states[9].source.arrays[name])
    assert len(opened) == 2 and len(compared) <= 2 * 2 * 16


@pytest.mark.parametrize("seed", range(6))
def test_every_rank_gets_back_what_it_held_in_any_placement(tmp_path, seed):
    """Two replicas of three shards, some of them strided or empty, with a few that differ by rank."""
    random = np.random.default_rng(seed)
    names = ["w", "w@1", "w@@1", "w#2", *map(str, range(12))]
    arrays = {name: random.random((random.choice([2, 7, 12]), 3)) for name in names}
    kinds = {name: random.choice([0, 1, 2]) for name in names}
    states = [
        held(arrays, lambda name, r=rank: ((0, int(kinds[name]), 3, r % 3),) if kinds[name] else ())
        for rank in range(6)
    ]
    for _ in range(5):
        states[random.integers(6)].source.arrays[str(random.choice(names))].flat[-1:] = random.random()
    save_all(tmp_path, states)
    es.verify(tmp_path)
    for rank, state in enumerate(states):
        with open_selected(locate(tmp_path), Options(reader=(rank, 6))) as saved:
            for name, info in state.source.tensors.items():
                for index, region in enumerate(info.shards):
                    out = np.empty(region.shape)
                    saved.source.read(plan_reads(saved.source, saved.tree["model"][name].name, out, region))
                    assert np.array_equal(out, state.source.view(name, index))


def test_a_plan_is_kept_until_any_ranks_structure_or_the_group_changes(tmp_path, monkeypatch):
    made, planner = [], commits.SavePlanner
    monkeypatch.setattr(commits, "SavePlanner", lambda *args: made.append(args) or planner(*args))
    groups = [SaveGroup(store, rank, range(3)) for store in [dist.HashStore()] for rank in range(3)]
    model = deep_model(4)

    def replans(step, *, own=None, cuts=rows, volatile=(), tie=False):
        """Save, with the last rank's arrays changed by `own`. Each rank must find what it saved."""
        arrays = [{n: a + step for n, a in model.items()} | (own or {} if r == 2 else {}) for r in range(3)]
        states = [held(arrays[rank], cuts(rank, 3), step=step) for rank in range(3)]
        if tie:
            states[2].tree["model"]["1.step"] = states[2].tree["model"]["0.step"]
        made.clear()

        def save(rank):
            destination, exchange = (
                Destination.at(locate(tmp_path), Options()),
                groups[rank].new_exchange("save"),
            )
            commit(states[rank], destination, exchange, volatile=set(volatile if rank == 2 else ()))

        assert on_ranks(range(3), save) == [None] * 3
        for rank in (0, 2):
            with open_selected(locate(tmp_path), Options(reader=(rank, 3))) as saved:
                assert saved.tree["step"] == step
                for name, array in arrays[rank].items():
                    out = np.empty_like(array)
                    saved.source.read(plan_reads(saved.source, saved.tree["model"][name].name, out))
                    assert np.array_equal(out, array)
        return bool(made)

    assert replans(1) and not replans(2)
    assert not replans(3, own={"0.step": np.array(-1.0)}) and not replans(4)
    for change in (
        {"own": {"0.step": np.zeros(2)}},
        {"own": {"0.step": np.array(1, np.int8)}},
        {"own": {"new step": np.zeros(2)}},
        {"cuts": lambda rank, shards: rows(2 - rank, shards)},
        {"volatile": ["0.step"]},
        {"tie": True},
    ):
        assert replans(5, **change) and not replans(6, **change) and replans(7)
    groups = [SaveGroup(store, rank, range(3)) for store in [dist.HashStore()] for rank in range(3)]
    assert replans(8)


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_a_plan_is_kept_while_the_ranks_own_tensors_change_their_lengths(tmp_path, monkeypatch, name):
    """The last two writers both hold rank 3's, and a key with dots spells the name of rank 1's."""
    made, planner = [], commits.SavePlanner
    monkeypatch.setattr(commits, "SavePlanner", lambda *args: made.append(args) or planner(*args))
    groups = [SaveGroup(store, rank, range(3)) for store in [dist.HashStore()] for rank in range(3)]

    def state(step, ranks):
        return {"job": {"ranks": {r: np.arange(step + r) for r in ranks}}, "job.ranks.1": np.ones(2)}

    def save(step, rank):
        role = WriterRole(ranks := [(0,), (1, 3), (2, 3)][rank], 4, by_rank=("job", "ranks"))
        destination = Destination.at(locate(tmp_path / name), Options())
        commit(capture(state(step, ranks)), destination, groups[rank].new_exchange("save"), role=role)

    for step in (1, 5):
        assert on_ranks(range(3), partial(save, step)) == [None] * 3
        saved = es.load(tmp_path / name)
        saved["job"]["ranks"] = dict(sorted(saved["job"]["ranks"].items()))
        assert_same(saved, state(step, range(4)))
    assert len(made) == 1


def fixture_arrays():
    """Two ranks saved them: `strided` in four shards, the weights by rows, and `step` whole."""
    weights = {f"{i}.weight": np.arange(i, i + 15.0).reshape(5, 3) for i in range(2)}
    return weights | {"strided": np.arange(8, dtype=np.int16), "step": np.array(400)}


def test_version_2_still_loads_and_only_sharded_tensors_need_it(tmp_path):
    assert_same(es.load(FIXTURE), {"model": fixture_arrays()})
    assert es.verify(FIXTURE).tensors == 4
    for name, version in (("0.weight", 2), ("step", 1)):
        save_all(tmp_path, [held({name: fixture_arrays()[name]}, rows(rank, 2)) for rank in range(2)])
        assert json.loads((tmp_path / "endospore.json").read_text())["version"] == version


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m["tensors"].update({"model.strided": 9}), "no place"),
        (lambda m: m["tensors"].update({"model.strided": -1}), "no place"),
        (lambda m: m["layouts"][0].update(stored=[[0, ""], [0, ""]]), "no place"),
        (lambda m: m["layouts"][0].update(stored=[[0, ""], [2, ""]]), "no place"),
        (lambda m: m["layouts"][0].update(stored=[[0, ""]]), "do not all have a file"),
        (lambda m: m["layouts"][0].update(dtype="int64"), "not the shard"),
        (lambda m: m["tensors"].update(other=0), "not the shard"),
        (lambda m: m["tensors"].update(twin=m["tensors"]["model.step"]), "no place"),
    ],
)
def test_a_layout_is_not_believed_just_because_its_checksum_fits(tmp_path, edit, message):
    file = shutil.copytree(FIXTURE, tmp_path / "copy") / "endospore.json"
    edit(manifest := json.loads(file.read_text()))
    file.write_bytes(
        seal(json.dumps(manifest, separators=(",", ":")).encode() + b"\n", b'{"endospore.crc32":"')
    )
    with pytest.raises(es.CorruptCheckpointError, match=message):
        es.load(file.parent)


def test_a_damaged_shard_names_the_tensors_of_its_layouts(tmp_path):
    flip(sorted(shards(shutil.copytree(FIXTURE, tmp_path / "copy")))[1], 60)
    with pytest.raises(es.CorruptCheckpointError, match="shard-00001"):
        es.load(tmp_path / "copy")
    sorted(shards(tmp_path / "copy"))[1].unlink()
    with pytest.raises(es.CorruptCheckpointError, match="missing") as caught:
        es.load(tmp_path / "copy")
    assert {"model.0.weight", "model.1.weight", "model.strided"} <= set(caught.value.tensors)
