"""MindSpore's functions: what they did, without the faults that they had."""

import copy
import json
import pickle
import shutil

import numpy as np
import pytest
import torch

import endospore as es
from endospore import compat as ms
from tests.checkpoint.helpers import assert_same, flip, make_model, world
from tests.formats.helpers import (
    CIPHERS,
    FILES,
    FIXTURES,
    KEY,
    SETS,
    SHARDED,
    assert_equal,
    assert_matches,
    copy_of,
    load,
    strategy_of,
    weights,
)


def rank_files(name):
    return [SHARDED / name / rank["file"] for rank in SETS[name]["ranks"].values()]


@pytest.mark.parametrize("format", ["ckpt", "safetensors"])
def test_a_module_and_its_extras_round_trip(format, tmp_path):
    extras = {"epoch_num": 3, "lr": 0.1, "done": False, "rng": torch.Generator().manual_seed(1)}
    ms.save_checkpoint(make_model(1), tmp_path / "net", append_dict=extras, crc_check=True, format=format)
    path, model = tmp_path / f"net.{format}", make_model(2)
    loaded = ms.load_checkpoint(path, model, crc_check=True, format=format)
    assert_same(model.state_dict(), make_model(1).state_dict())
    assert (loaded["epoch_num"].asnumpy(), loaded["lr"], loaded["0.bias"].name) == (3, 0.1, "0.bias")
    assert loaded["rng"].tobytes() == extras["rng"].get_state().numpy().tobytes()
    assert path.stat().st_mode & 0o777 == 0o400


@pytest.mark.parametrize("name", ["ckpt/dtypes.ckpt", "ckpt/append_dict.ckpt", "ckpt/map.ckpt"])
def test_what_is_loaded_saves_again_with_its_types(name, tmp_path):
    ms.save_checkpoint(ms.load_checkpoint(FIXTURES / name), tmp_path / "a.ckpt")
    assert_matches(ms.load_checkpoint(tmp_path / "a.ckpt"), FILES[name]["entries"])
    with es.open(FIXTURES / name) as before, es.open(tmp_path / "a.ckpt") as after:
        assert {k: v.dtype for k, v in before.items()} == {k: v.dtype for k, v in after.items()}


def test_a_copy_of_a_parameter_keeps_its_name_and_its_packed_type(tmp_path):
    first = ms.Parameter(np.arange(8, dtype=np.int8), "w", False, packed="qint4x2")
    twins = [copy.copy(first), copy.deepcopy(first), pickle.loads(pickle.dumps(first)), first.copy()]
    twins += [first.clone(), first.value(), first.data, first[:], first.reshape(2, 4).flatten()]
    for twin in [*twins, ms.Parameter(ms.Tensor(first), name="w", requires_grad=False)]:
        ms.save_checkpoint([twin], tmp_path / "a.ckpt")
        again = ms.load_checkpoint(tmp_path / "a.ckpt")["w"]
        assert (again.packed, again.tolist(), twin.requires_grad) == ("qint4x2", [*range(8)], False)
    es.save({"w": first}, tmp_path / "b.ckpt")
    assert ms.load_checkpoint(tmp_path / "b.ckpt")["w"].packed == "qint4x2"
    assert first.astype(np.float32).packed is None
    with pytest.raises(ValueError, match="cannot be cast to qint4x2"):
        first.set_data(np.zeros(8))


def test_set_data_casts_and_changes_no_other_parameter():
    given = np.ones((2, 2), np.float32)
    first = ms.Parameter(given, "w")
    before, second = first.value(), ms.Parameter(first, name="v")
    first.set_data(torch.full((2, 2), 3, dtype=torch.bfloat16, requires_grad=True))
    first *= 2
    assert (first.name, first.data.dtype, first.data.asnumpy().tolist()) == ("w", np.float32, [[6, 6]] * 2)
    assert before.tolist() == second.numpy().tolist() == given.tolist() == [[1, 1]] * 2
    with pytest.raises(ValueError, match="cannot take data of the shape"):
        first.set_data(np.zeros(2))


@pytest.mark.parametrize(("name", "refused"), [("bn.moving_mean", 0), ("cur_rank", 0), ("bn.gamma", 1)])
def test_replicas_may_differ_in_what_is_each_ranks_own(name, refused, tmp_path):
    layouts = {"w": {"dev_matrix": [2], "tensor_map": [0]}, "b": {"dev_matrix": [], "tensor_map": [-1]}}
    (tmp_path / "s.json").write_text(json.dumps({"parallel_layout_item": layouts}))
    for rank in range(2):
        held = {"w": np.float32([rank]), "b": np.ones(1), name: np.array(rank + 5)}
        ms.save_checkpoint(held, tmp_path / f"rank_{rank}" / "a.ckpt")
    arguments = tmp_path, tmp_path / "out", "n", tmp_path / "s.json"
    if refused:
        with pytest.raises(ValueError, match="disagree"):
            ms.transform_checkpoints(*arguments)
    ms.transform_checkpoints(*arguments, verify=not refused)
    found = ms.load_checkpoint(tmp_path / "out/rank_0/n0.ckpt")
    assert (found["w"].tolist(), found[name]) == ([0, 1], 5)


@pytest.mark.parametrize("merged", ["all.json", "all.ckpt"])
def test_stages_with_no_device_matrix_merge_and_reshard(merged, tmp_path):
    (tmp_path / "stages").mkdir()
    for stage in range(2):
        document = {
            "parallel_strategy_item": {f"op{stage}": {"stage": stage}},
            "parallel_layout_item": {f"w{stage}": {"dev_matrix": [], "tensor_map": [-1] * stage}},
        }
        (tmp_path / f"stages/{stage}.json").write_text(json.dumps(document))
        ms.save_checkpoint({f"w{stage}": np.full(2, stage)}, tmp_path / f"in/rank_{stage}/a.ckpt")
    ms.merge_pipeline_strategys(tmp_path / "stages", tmp_path / merged)
    layouts = ms.build_searched_strategy(tmp_path / merged)
    assert {name: layout.dev_matrix for name, layout in layouts.items()} == {"0-w0": (), "1-w1": ()}
    assert ms.rank_list_for_transform(0, tmp_path / merged) == [0, 1]
    ms.transform_checkpoints(tmp_path / "in", tmp_path / "out", "n", tmp_path / merged)
    assert_equal(
        ms.load_checkpoint(tmp_path / "out/rank_0/n0.ckpt"), {f"w{n}": np.full(2, n) for n in (0, 1)}
    )


def trainee(kind, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = kind(model.parameters(), **options)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.linspace(-1, 2, 15).reshape(5, 3).cos()).exp().mean().backward()
            optimizer.step()

    return model, optimizer, train


@pytest.mark.parametrize(
    ("kind", "options", "slots"),
    [
        (torch.optim.Adam, {}, {"moment1": "exp_avg", "moment2": "exp_avg_sq"}),
        (torch.optim.SGD, {"momentum": 0.5}, {"moments": "momentum_buffer"}),
        (torch.optim.RMSprop, {"momentum": 0.5}, {"mean_square": "square_avg", "moment": "momentum_buffer"}),
    ],
)
def test_a_run_goes_on_from_mindspores_optimizer_state(kind, options, slots, tmp_path):
    model, optimizer, train = trainee(kind, lr=0.25, **options)
    train(3)
    names = {"1.weight": "1.gamma", "1.bias": "1.beta", "1.running_mean": "1.moving_mean"}
    names["1.running_var"] = "1.moving_variance"
    saved = {f"net.{names.get(k, k)}": v for k, v in model.state_dict().items() if v.ndim}
    for name, parameter in model.named_parameters():
        for slot, key in slots.items():
            value = optimizer.state[parameter][key] * (0.25 if slot == "moment" else 1)
            saved[f"{slot}.net.{names.get(name, name)}"] = value
    extras = {"global_step": np.int32([3]), "learning_rate": 0.25, "epoch_num": 1, **options}
    ms.save_checkpoint(saved, tmp_path / "a.ckpt", append_dict=extras)

    twin, other, train_twin = trainee(kind, lr=1.0)
    with pytest.raises(es.MismatchError, match="a torch Adagrad cannot go on from"):
        ms.resume_from_checkpoint(tmp_path / "a.ckpt", twin, torch.optim.Adagrad(twin.parameters()))
    found = ms.resume_from_checkpoint(tmp_path / "a.ckpt", twin, other, rename={"net": ""})
    assert found == {**extras, "global_step": 3}
    train(2), train_twin(2)
    assert_same(twin.state_dict(), model.state_dict())


def test_every_way_to_list_parameters_and_none_vanishes(tmp_path):
    state = weights()
    forms = [state, state.items(), [{"name": k, "data": v} for k, v in state.items()]]
    forms += [
        [ms.Parameter(v, name=k) for k, v in state.items()],
        {k: torch.tensor(v) for k, v in state.items()},
    ]
    for form in forms:
        ms.save_checkpoint(form, tmp_path / "a.ckpt")
        assert_equal(ms.load_checkpoint(tmp_path / "a.ckpt"), state)
    for bad, error in [
        ({**state, "odd": object()}, TypeError),
        ([np.ones(1)], TypeError),
        ([("a", 1), ("a", 2)], ValueError),
    ]:
        with pytest.raises(error):
            ms.save_checkpoint(bad, tmp_path / "a.ckpt")
    assert_equal(ms.load_checkpoint(tmp_path / "a.ckpt"), state)
    with pytest.raises(IsADirectoryError):
        ms.save_checkpoint(state, tmp_path)


@pytest.mark.parametrize("cipher", CIPHERS)
def test_a_cipher_combines_with_a_crc(cipher, tmp_path):
    ms.save_checkpoint(weights(), tmp_path / "a.ckpt", enc_key=KEY, enc_mode=cipher, crc_check=True)
    assert_equal(
        ms.load_checkpoint(tmp_path / "a.ckpt", dec_key=KEY, dec_mode=cipher, crc_check=True), weights()
    )
    assert_equal(ms.load_checkpoint_async(tmp_path / "a.ckpt", dec_key=KEY).result(60), weights())
    with pytest.raises(ValueError, match="no encryption"):
        ms.save_checkpoint(weights(), tmp_path / "a", enc_key=KEY, enc_mode=cipher, format="safetensors")


@pytest.mark.parametrize("mode", [True, "process"])
def test_a_background_save_has_its_copy_and_reports_its_errors(mode, tmp_path):
    state = weights()
    pending = ms.save_checkpoint(state, tmp_path / "a.ckpt", async_save=mode)
    state["counts"][:] = 0
    pending.result(60)
    assert not ms.async_ckpt_thread_status()
    assert_equal(ms.load_checkpoint(tmp_path / "a.ckpt"), weights())
    with pytest.raises(es.StorageError):
        ms.save_checkpoint(state, tmp_path / "a.ckpt/b.ckpt", async_save=mode).result(60)


@pytest.mark.parametrize("format", ["ckpt", "safetensors"])
def test_filters_work_in_both_formats(format, tmp_path):
    ms.save_checkpoint(
        {**weights(), "format": np.ones(1), "x": 1}, tmp_path / "a", choice_func="x".__ne__, format=format
    )

    def names(**options):
        return sorted(ms.load_checkpoint(tmp_path / f"a.{format}", format=format, **options))

    assert names(filter_prefix=["em", "co"], choice_func=lambda name: False) == ["format", "head.weight"]
    assert names(specify_prefix=("em", "co"), filter_prefix="co") == ["embed.weight"]
    assert names(choice_func=lambda name: "." not in name) == ["counts", "format"]
    with pytest.raises(ValueError, match="left after filtering"):
        names(specify_prefix="nothing")


def test_bad_files_are_value_errors_and_ours(tmp_path):
    path = shutil.copy(FIXTURES / "ckpt/sliced.ckpt", tmp_path / "a.ckpt")
    assert ms.check_checkpoint(path)
    flip(path, 500)
    assert not ms.check_checkpoint(path)
    with pytest.raises(ValueError, match="CRC-32") as caught:
        ms.load_checkpoint(path, crc_check=True)
    assert isinstance(caught.value, es.CorruptCheckpointError) and "big" in caught.value.tensors
    with pytest.raises(ValueError, match="CRC-32"):
        ms.load_checkpoint(path)
    with pytest.raises(ValueError, match="CRC-32"):
        ms.load_segmented_checkpoints(tmp_path)
    for name, cause in [("absent.ckpt", "no such file"), ("a.safetensors", "does not end in .ckpt")]:
        with pytest.raises(ValueError, match=cause):
            ms.load_checkpoint(tmp_path / name)
    with pytest.warns(UserWarning, match="no CRC"):
        ms.load_checkpoint(FIXTURES / "ckpt/crc_off.ckpt", crc_check=True)


@pytest.mark.filterwarnings("ignore:.* parameters were not loaded")
def test_loading_into_a_net_casts_and_finds_a_prefix_at_dots_only():
    net = {name: np.zeros(2, np.float32) for name in ("fc.weight", "fc.bias", "bias", "accu_grads.fc")}
    given = {
        "myfc.weight": np.full(2, 9.0),
        "net.fc.weight": np.ones((2, 1, 1)),
        "net.fc.bias": np.ones(2),
        "tag": "x",
    }
    assert ms.load_param_into_net(net, given, strict_load=True) == (
        ["fc.weight", "fc.bias", "bias"],
        list(given),
    )
    assert ms.load_param_into_net(net, given) == (["bias"], ["myfc.weight", "tag"])
    assert [value[0] for value in net.values()] == [1, 1, 0, 0]
    assert ms.load_param_into_net(net, {"a.bias": np.ones(2), "b.bias": np.ones(2)})[1] == [
        "a.bias",
        "b.bias",
    ]


@pytest.mark.parametrize(
    ("bad", "strict"), [(np.ones(4, "f4"), False), (np.ones(3, "i4"), False), (np.ones(3), True)]
)
def test_a_mismatch_changes_nothing(bad, strict):
    model = make_model(1)
    with pytest.raises(RuntimeError, match=r"'3.bias'"):
        ms.load_param_into_net(model, {**make_model(2).state_dict(), "3.bias": bad}, strict)
    assert_same(model.state_dict(), make_model(1).state_dict())


def test_replicas_share_a_deduplicated_checkpoint_bit_for_bit(tmp_path):
    def work(rank):
        saved = make_model(1)
        saved[0].bias.data.fill_(-0.0)
        mine = ms.remove_param_redundancy(ms.get_parameter_redundancy(saved))[rank]
        path = tmp_path / f"{rank}.safetensors"
        ms.save_checkpoint(
            saved, path, choice_func=mine.__contains__, format="safetensors", remove_redundancy=True
        )
        with pytest.warns(UserWarning, match="remove_redundancy is True"):
            loaded = ms.load_checkpoint(path, model := make_model(2), format="safetensors")
        assert_same(model.state_dict(), saved.state_dict())
        return len(loaded)

    assert world(2, work) == [5, 4]
    with pytest.raises(TypeError, match="other ranks"):
        ms.load_param_into_net(make_model(), {}, remove_redundancy=True)


def test_integrated_save_gathers_shards(tmp_path):
    def work(rank):
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        state = {"w": distribute_tensor(torch.arange(4.0), init_device_mesh("cpu", (2,)), [Shard(0)])}
        for gather in (True, False):
            ms.save_checkpoint(state, tmp_path / f"{rank}.ckpt", integrated_save=gather)
            yield ms.load_checkpoint(tmp_path / f"{rank}.ckpt")["w"].tolist()

    assert world(2, lambda rank: list(work(rank))) == [[[0, 1, 2, 3], [0, 1]], [[0, 1, 2, 3], [2, 3]]]


def test_converters_change_only_the_last_extension_and_refuse_collisions(tmp_path):
    ms.save_checkpoint(weights(), tmp_path / "x.ckpt.v2.ckpt")
    ms.save_checkpoint(weights(1), tmp_path / "rank_1/y.ckpt")
    ms.ckpt_to_safetensors(tmp_path / "x.ckpt.v2.ckpt", name_map={"counts": "n", "head": "unused"})
    assert sorted(load(tmp_path / "x.ckpt.v2.safetensors")) == ["embed.weight", "head.weight", "n"]
    ms.ckpt_to_safetensors(tmp_path, tmp_path / "out", file_name_regex="^y", processes_num=2)
    ms.safetensors_to_ckpt(tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["rank_1"]
    assert_equal(load(tmp_path / "out/rank_1/y.ckpt"), weights(1))
    with pytest.raises(ValueError, match="both"):
        ms.ckpt_to_safetensors(tmp_path / "rank_1", name_map={"counts": "head.weight"})


def test_segments_merge_unless_they_disagree(tmp_path):
    for name, value in weights().items():
        ms.save_checkpoint({name: value, "counts": weights()["counts"]}, tmp_path / name)
    assert_equal(ms.load_segmented_checkpoints(tmp_path), weights())
    ms.save_checkpoint({"counts": np.ones(1)}, tmp_path / "z")
    with pytest.raises(ValueError, match="another 'counts'"):
        ms.load_segmented_checkpoints(tmp_path)


def test_redundancy_maps_agree_with_the_deduplicated_fixture():
    groups = ms.get_parameter_redundancy(strategy_of("dp2_tp2_dedup"))
    saved = {
        int(r): set(held["entries"]) - {"epoch_num", "step_num"}
        for r, held in SETS["dp2_tp2_dedup"]["ranks"].items()
    }
    assert ms.remove_param_redundancy(groups) == saved
    assert ms.remove_param_redundancy(groups, 2)[0] == saved[0] | {"embed.weight", "ffn.up.bias"}
    shifted = ms.get_parameter_redundancy(ms.build_searched_strategy(strategy_of("dp4_tp2_opt2")), 8)
    assert sorted(shifted["embed.weight"]) == [(8, 12), (9, 13), (10, 14), (11, 15)]
    assert ms.get_parameter_redundancy(strategy_of("dp2_tp2_opt"))["embed.weight"] == ((0,), (1,), (2,), (3,))
    assert ms.get_parameter_redundancy({"w": [[2, 2], [1, -1]]}) == {"w": ((0, 1), (2, 3))}
    assert ms.restore_group_info_list(FIXTURES / "group_info.pb") == [0, 2]


def test_a_replica_stands_in_and_rank_10_is_not_rank_1(tmp_path):
    folder = copy_of("dp2_tp2_dedup_ckpt", tmp_path / "rank_10")
    path, strategy = folder / "rank_1/net_rank_1-2_57.ckpt", strategy_of("dp2_tp2")
    assert ms.get_ckpt_path_with_strategy(path, strategy) == str(path)
    path.unlink()
    assert ms.get_ckpt_path_with_strategy(path, strategy) == str(folder / "rank_3/net_rank_3-2_57.ckpt")
    shutil.rmtree(folder / "rank_3")
    assert ms.get_ckpt_path_with_strategy(path, strategy) is None


@pytest.mark.parametrize("kind", ["ckpt", "json"])
def test_pipeline_strategies_merge_as_mindspore_merged_them(kind, tmp_path):
    ms.merge_pipeline_strategys(SHARDED / f"pp2_tp2/stages_{kind}", tmp_path / f"merged.{kind}")
    merged = ms.build_searched_strategy(tmp_path / f"merged.{kind}")
    assert merged == ms.build_searched_strategy(SHARDED / f"pp2_tp2/strategy.{kind}")
    assert merged["1-layers.1.weight"].dev_matrix == (2,)


@pytest.mark.parametrize("name", ["uneven_and_field", "multi_axis", "dp4_tp2_opt2"])
def test_sliced_parameters_merge(name):
    ranks, layouts = (
        list(map(ms.load_checkpoint, rank_files(name))),
        ms.build_searched_strategy(strategy_of(name)),
    )
    merged = {key: ms.merge_sliced_parameter([rank[key] for rank in ranks], layouts) for key in layouts}
    assert_matches(merged, {key: SETS[name]["full"][key] for key in layouts})
    assert ms.merge_sliced_parameter([np.arange(2), np.arange(3)]).tolist() == [0, 1, 0, 1, 2]


@pytest.mark.parametrize("format", ["ckpt", "safetensors"])
def test_transforms_take_deduplicated_input_and_pipelines(format, tmp_path):
    source = "dp2_tp2_dedup_ckpt"
    ms.transform_checkpoints(
        SHARDED / source, tmp_path / "a", "n", strategy_of(source), strategy_of("tp2"), 2, format
    )
    ms.convert_checkpoints(tmp_path / "a", tmp_path / "b", "whole", strategy_of("tp2"))
    assert (tmp_path / f"a/rank_1/n1.{format}").is_file()
    assert_matches(load(tmp_path / "b/rank_0/whole0.ckpt"), SETS[source]["full"])
    pipeline, files = strategy_of("pp2_tp2"), dict(enumerate(rank_files("pp2_tp2")))
    assert ms.rank_list_for_convert(3, pipeline, pipeline) == [3]
    ms.convert_checkpoint_by_rank(3, {3: files[3]}, tmp_path / f"3.{format}", pipeline, pipeline)
    assert_matches(load(tmp_path / f"3.{format}"), SETS["pp2_tp2"]["ranks"]["3"]["entries"])
    with pytest.raises(ValueError, match=r"none of these files has 'layers.1.weight'"):
        ms.transform_checkpoint_by_rank(0, {0: files[0], 1: files[1]}, tmp_path / "half.ckpt", pipeline)


def test_unified_safetensors_in_shares_with_a_choice(tmp_path):
    name = "dp2_tp2_dedup"
    for share in (1, 2):
        choice = {"norm.beta": False, "norm.gamma": "scale"}
        ms.unified_safetensors(
            *(SHARDED / name, strategy_of(name), tmp_path / "u", False, "5_80"),
            choice_func=lambda name, choice=choice: choice.get(name, True),
            split_dst_file=(share, 2),
        )
    expected = {choice.get(k, k): v for k, v in SETS[name]["full"].items() if k != "norm.beta"}
    assert_matches(load(tmp_path / "u"), expected)
    assert sorted(load(tmp_path / "u/hyper_param.safetensors")) == ["epoch_num", "step_num"]
    with pytest.warns(UserWarning, match="contradict"):
        ms.unified_safetensors(SHARDED / name, strategy_of(name), tmp_path / "v")


def test_load_distributed_checkpoint_reshards_into_a_net_or_files(tmp_path):
    name = "dp2_tp2_opt"
    third, strategy = SETS[name]["ranks"]["2"], strategy_of(name)
    net = {key: np.zeros_like(value) for key, value in load(SHARDED / name / third["file"]).items()}
    assert ms.load_distributed_checkpoint(net, rank_files(name), strategy, strategy, rank_id=2) is True
    assert_matches(net, third["entries"])
    unified = {"format": "safetensors", "unified_safetensors_dir": SHARDED / name / "unified"}
    ms.load_distributed_checkpoint(
        None, predict_strategy=strategy, dst_safetensors_dir=tmp_path / "out", **unified
    )
    assert_matches(load(tmp_path / "out/rank_2/net2.safetensors"), third["entries"])
    whole = ms.load_distributed_checkpoint(
        None, name_map={"norm.beta": "b"}, return_param_dict=True, **unified
    )
    assert_matches(whole, {"b" if k == "norm.beta" else k: v for k, v in SETS[name]["full"].items()})
