"""Layouts against NumPy's slicing, and sharded sets in good and bad repair."""

import json
import math
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import endospore as es
from endospore.formats import readers
from endospore.formats.mindspore.strategy import Strategy, read_strategy
from endospore.formats.mindspore.strategy import write_strategy as write_strategy_file
from endospore.formats.mindspore.tensor_layout import TensorLayout
from endospore.storage.locate import locate
from tests.formats.helpers import (
    KEY,
    SETS,
    SHARDED,
    assert_equal,
    assert_matches,
    copy_of,
    load,
    snapshot,
    strategy_of,
    weights,
    write_strategy,
)

WHOLE = np.arange(48 * 12, dtype=np.float32).reshape(48, 12)


@st.composite
def layouts(draw):
    grid = draw(st.sampled_from([(1,), (2,), (3,), (2, 2), (3, 2), (1, 4), (2, 2, 3), (2, 1, 2)]))
    axes = draw(st.permutations(range(len(grid))))
    owners = [draw(st.sampled_from([0, 1, None])) for _ in axes]
    tensor_map = tuple(tuple(a for a, owner in zip(axes, owners, strict=True) if owner == d) for d in (0, 1))
    replicas = math.prod(grid[~a] for a, owner in zip(axes, owners, strict=True) if owner is None)
    size = draw(st.sampled_from([0, -1, *(n for n in (2, 3) if replicas % n == 0)]))
    splits = (12, 36) if math.prod(grid[~a] for a in tensor_map[0]) == 2 and draw(st.booleans()) else ()
    return TensorLayout(grid, tensor_map, size, splits, field=draw(st.sampled_from([0, 0, 2, 4])))


def sliced(layout, rank):
    """A rank's slice, by the rules as they are written down and with NumPy's own splitting."""
    grid = layout.dev_matrix

    def part(rank, axes):
        coordinates = np.unravel_index(rank, grid)
        return np.ravel_multi_index([coordinates[~a] for a in axes], [grid[~a] for a in axes]) if axes else 0

    (row, column), fields = (part(rank, axes) for axes in layout.tensor_map), layout.field or 1
    rows, columns = (math.prod(grid[~a] for a in axes) for axes in layout.tensor_map)
    rows = [layout.param_split_shape[0] // fields] if layout.param_split_shape else rows
    piece = np.split(np.split(WHOLE, columns, 1)[column].reshape(fields, 48 // fields, -1), rows, 1)[row]
    replicas = [r for r in range(layout.ranks) if [part(r, a) for a in layout.tensor_map] == [row, column]]
    parts = {0: 1, -1: len(replicas)}.get(layout.opt_weight_shard_size, layout.opt_weight_shard_size)
    return np.split(piece.reshape(-1, piece.shape[-1]), parts)[replicas.index(rank) % parts]


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(layouts(), layouts(), st.sampled_from(["a.json", "a.ckpt"]), st.booleans())
def test_any_layout_reshards_to_any_other(tmp_path_factory, first, second, name, deduplicate):
    from endospore import compat

    folder = tmp_path_factory.mktemp("layouts")
    for layout, path in ((first, folder / name), (second, folder / "b.ckpt")):
        write_strategy_file(Strategy({0: {"w": layout}}), locate(path))
        assert read_strategy(path).stages == {0: {"w": layout}}
    es.save({"w": WHOLE}, folder / "a", strategy=folder / name)
    es.convert(folder / "a", folder / "b", target_strategy=folder / "b.ckpt", deduplicate=deduplicate)
    for rank in range(first.ranks):
        assert np.array_equal(load(folder / f"a/rank_{rank}/checkpoint{rank}.ckpt")["w"], sliced(first, rank))
    assert np.array_equal(load(folder / "b")["w"], WHOLE)

    rank, strategies = second.ranks - 1, (folder / name, folder / "b.ckpt")
    needed = compat.rank_list_for_transform(rank, *strategies)
    assert all(np.intersect1d(sliced(first, r), sliced(second, rank)).size for r in needed)
    files = {r: folder / f"a/rank_{r}/checkpoint{r}.ckpt" for r in needed}
    compat.transform_checkpoint_by_rank(rank, files, folder / "one.ckpt", *strategies)
    assert np.array_equal(load(folder / "one.ckpt")["w"], sliced(second, rank))


@pytest.mark.parametrize("options", [{}, {"format": "safetensors"}, {"target_key": KEY, "cipher": "SM4-CBC"}])
def test_ranks_written_one_by_one_make_the_set(options, tmp_path):
    for rank, held in SETS["dp4_tp2_opt2"]["ranks"].items():
        target = {"target_strategy": strategy_of("dp4_tp2_opt2"), "rank": int(rank), **options}
        es.convert(SHARDED / "dp2_tp2_dedup", tmp_path / "set", prefix="net", **target)
        (file,) = (tmp_path / "set" / f"rank_{rank}").iterdir()
        assert file.stem == f"net{rank}"
        shapes = {name: list(v.shape) for name, v in load(file, key=options.get("target_key")).items()}
        assert shapes == {name: entry["shape"] for name, entry in held["entries"].items()}
    assert_matches(load(tmp_path / "set", key=options.get("target_key")), SETS["dp2_tp2_dedup"]["full"])


def test_one_rank_goes_to_one_file(tmp_path):
    es.convert(SHARDED / "pp2_tp2", tmp_path / "3.ckpt", target_strategy=strategy_of("pp2_tp2"), rank=3)
    assert_matches(load(tmp_path / "3.ckpt"), SETS["pp2_tp2"]["ranks"]["3"]["entries"])
    with pytest.raises(es.UsageError, match="no rank 4"):
        es.convert(SHARDED / "pp2_tp2", tmp_path / "4.ckpt", target_strategy=strategy_of("pp2_tp2"), rank=4)


def test_a_set_fills_live_arrays_and_serves_slices():
    whole = load(SHARDED / "dp4_tp2_opt2")
    live = {name: np.zeros_like(value) for name, value in whole.items()}
    es.load_into(live, SHARDED / "dp4_tp2_opt2")
    assert_equal(live, whole)
    with es.open(SHARDED / "dp4_tp2_opt2", arrays="numpy") as checkpoint:
        assert np.array_equal(checkpoint["ffn.down.weight"][3:7, 5:8], whole["ffn.down.weight"][3:7, 5:8])


def test_more_ranks_than_files_are_kept_open(monkeypatch):
    monkeypatch.setattr(readers, "OPEN_FILES", 2)
    assert_matches(load(SHARDED / "dp4_tp2_opt2"), SETS["dp4_tp2_opt2"]["full"])


def test_a_unified_folder_that_we_write_is_checked(tmp_path):
    es.convert(SHARDED / "tp2", tmp_path / "u", format="mindspore-unified", shard_bytes=400)
    assert len(list((tmp_path / "u").glob("part*"))) > 2
    assert_matches(load(tmp_path / "u"), SETS["tp2"]["full"])
    assert es.verify(tmp_path / "u").checksummed


@pytest.mark.parametrize(("name", "rank"), [("tp2", 1), ("dp2_tp2_dedup_ckpt", 2), ("pp2_tp2", 0)])
def test_a_missing_rank_is_named(name, rank, tmp_path):
    shutil.rmtree(copy_of(name, tmp_path) / f"rank_{rank}")
    with pytest.raises(es.CorruptCheckpointError, match=f"rank_{rank} missing") as caught:
        load(tmp_path / name)
    assert caught.value.tensors


def test_a_missing_replica_loses_nothing_and_is_mentioned(tmp_path):
    shutil.rmtree(copy_of("dp2_tp2", tmp_path) / "rank_0")
    with pytest.warns(UserWarning, match="rank_0 missing"):
        assert_matches(load(tmp_path / "dp2_tp2"), SETS["dp2_tp2"]["full"])


@pytest.mark.parametrize(
    ("name", "pair"), [("dp2_tp2", "rank 1 and rank 3"), ("pp2_tp2", "rank 1 and rank 3")]
)
def test_disagreeing_replicas_are_named(name, pair, tmp_path):
    file = copy_of(name, tmp_path) / "rank_3/net3.ckpt"
    held = load(file)
    held["embed.weight"][-1, -1] += 1
    es.save(held, file)
    for attempt in (load, es.verify, lambda path: es.convert(path, tmp_path / "out.ckpt")):
        with pytest.raises(es.CorruptCheckpointError, match=f"{pair} should hold replicas of 'embed.weight'"):
            attempt(tmp_path / name)
    assert not (tmp_path / "out.ckpt").exists()
    assert_matches(load(tmp_path / name, verify=False), SETS[name]["full"])


def test_the_newest_file_of_each_rank_counts_and_steps_must_agree(tmp_path):
    folder = copy_of("dp2_tp2_dedup_ckpt", tmp_path)
    for rank in range(4):
        (folder / f"rank_{rank}/net_rank_{rank}-2_9.ckpt").write_bytes(b"older, and last only as text")
    assert_matches(load(folder), SETS["dp2_tp2_dedup_ckpt"]["full"])
    shutil.copy(folder / "rank_1/net_rank_1-2_57.ckpt", folder / "rank_1/net_rank_1-3_1.ckpt")
    with pytest.raises(es.CorruptCheckpointError, match="different steps"):
        load(folder)


def test_a_strategy_must_be_there_be_one_and_fit(tmp_path):
    folder = copy_of("dp2_tp2", tmp_path)
    with pytest.raises(es.MismatchError, match=r"there is a rank 3, but .* has 2 ranks"):
        load(folder, strategy=strategy_of("tp2"))
    with pytest.raises(es.UnknownFormatError, match="a checkpoint, not a strategy"):
        load(folder, strategy=folder / "rank_0/net0.ckpt")
    with pytest.raises(es.MismatchError, match="stage 0 is missing"):
        load(SHARDED / "pp2_tp2", strategy=SHARDED / "pp2_tp2/stages_json/strategy_2.json")
    shutil.copy(strategy_of("tp2"), folder / "other.ckpt")
    with pytest.raises(es.UsageError, match="different strategies"):
        load(folder)
    for file in folder.glob("*.ckpt"):
        file.unlink()
    with pytest.raises(es.UsageError, match="no strategy file"):
        load(folder)


@pytest.mark.parametrize(
    ("layouts", "cause"),
    [
        ({"counts": {"dev_matrix": [2], "tensor_map": [0]}}, "'counts' does not fit.* 2 equal parts"),
        ({"head.weight": {"dev_matrix": [2], "tensor_map": [0]}}, "has 1 dimensions"),
        ({"counts": {"dev_matrix": [2], "tensor_map": [1]}}, "distinct axes"),
        ({"counts": {"dev_matrix": [10**9], "tensor_map": [0]}}, "65536 ranks"),
        ({"counts": {"dev_matrix": "2", "tensor_map": [0]}}, "Expected `array`"),
        ({"other": {"dev_matrix": [2], "tensor_map": [0]}}, "names none of the tensors"),
        ({}, "no layouts"),
    ],
)
def test_a_strategy_that_does_not_fit_leaves_nothing(layouts, cause, tmp_path):
    strategy = write_strategy(tmp_path / "s.json", layouts)
    with pytest.raises(es.CheckpointError, match=cause):
        es.save(weights(), tmp_path / "set", strategy=strategy)
    assert list(snapshot(tmp_path)) == ["s.json"]


def test_a_hyphen_in_a_name_is_not_a_stage(tmp_path):
    layout = {"dev_matrix": [2], "tensor_map": [0, -1]}
    strategy = write_strategy(tmp_path / "s.json", {"1-a": layout, "b-c": layout})
    es.save({"1-a": WHOLE, "b-c": WHOLE + 1}, tmp_path / "set", strategy=strategy)
    assert_equal(load(tmp_path / "set/rank_1/checkpoint1.ckpt"), {"1-a": WHOLE[24:], "b-c": WHOLE[24:] + 1})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_typed_strategy_may_have_a_byte_order_mark_and_crlf(encoding, tmp_path):
    folder = copy_of("tp2", tmp_path)
    (folder / "strategy.ckpt").unlink()
    text = json.dumps(json.loads((folder / "strategy.json").read_text()), indent=1)
    (folder / "strategy.json").write_text(text, encoding=encoding, newline="\r\n")
    assert_matches(load(folder), SETS["tp2"]["full"])


def test_a_set_is_replaced_but_never_mixed_with_another(tmp_path):
    es.convert(SHARDED / "tp2", tmp_path / "set", target_strategy=strategy_of("dp2_tp2"))
    es.convert(SHARDED / "dp2_tp2", tmp_path / "set", target_strategy=strategy_of("dp2_tp2_opt"))
    assert_matches(load(tmp_path / "set"), SETS["dp2_tp2"]["full"])
    before = snapshot(tmp_path)
    with pytest.raises(es.UsageError, match=r"rank_2/checkpoint2.ckpt"):
        es.convert(SHARDED / "tp2", tmp_path / "set", target_strategy=strategy_of("tp2"))
    assert snapshot(tmp_path) == before
