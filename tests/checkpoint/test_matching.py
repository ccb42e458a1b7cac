"""`select`, `rename`, `strict`, and what is said about bad arguments."""

import argparse
import copy

import numpy as np
import pytest
import torch
from torch import nn

import endospore as es
from tests.checkpoint.helpers import KEY, assert_same, make_model, train


@pytest.fixture
def saved(tmp_path):
    model = make_model()
    state = {
        "model": model,
        "optimizer": torch.optim.Adam(model.parameters()),
        "meta": {"step": 4, "tag": "a"},
    }
    train(model, state["optimizer"])
    es.save(state, tmp_path / "saved")
    return state, tmp_path / "saved"


def test_a_mismatch_lists_every_bad_key_and_changes_nothing(tmp_path):
    es.save({"ok": torch.ones(2), "shape": torch.ones(2), "type": torch.ones(2), "gone": 1, "n": 1}, tmp_path)
    state = {"ok": torch.zeros(2), "shape": torch.zeros(3), "type": torch.zeros(2).half(), "new": 0, "n": 0}
    before = copy.deepcopy(state)
    with pytest.raises(es.MismatchError) as raised:
        es.load_into(state, tmp_path)
    error = raised.value
    assert (error.missing, error.unexpected, error.mismatched) == (("new",), ("gone",), ("shape", "type"))
    assert all(repr(name) in str(error) for name in ("new", "gone", "shape", "type"))
    with pytest.raises(es.MismatchError, match=r"shape \(2,\) in the checkpoint, \(3,\) here"):
        es.load_into(state, tmp_path, strict=False)
    assert_same(state, before)


def test_lenient_loading_reports_what_was_missing_unexpected_or_cast(tmp_path):
    values = torch.randn(3000, 1000)
    es.save({"w": values, "array": torch.ones(2, dtype=torch.bfloat16), "gone": torch.ones(1)}, tmp_path)
    state = {"w": torch.zeros(3000, 1000).bfloat16(), "array": np.zeros(2), "new": torch.zeros(1)}
    report = es.load_into(state, tmp_path, strict=False)
    assert report == es.LoadReport(missing=("new",), unexpected=("gone",), cast=("w", "array"))
    assert_same(state, {"w": values.bfloat16(), "array": np.ones(2), "new": torch.zeros(1)})
    with pytest.raises(es.MismatchError, match="float32 in the checkpoint, int64 here"):
        es.load_into({"gone": torch.zeros(1, dtype=torch.int64)}, tmp_path, strict=False)


def test_optimizer_state_follows_a_model_that_is_cast(saved):
    model = make_model(1).double()
    optimizer = torch.optim.Adam(model.parameters())
    report = es.load_into({"model": model, "optimizer": optimizer}, saved[1], strict=False)
    assert "optimizer.state.0.weight.exp_avg" in report.cast
    assert optimizer.state[model[0].weight]["exp_avg"].dtype is torch.float64


@pytest.mark.parametrize(
    ("stored", "live", "rename"),
    [("module.", "", {"module": ""}), ("", "net.", {"": "net"}), ("a.", "b.c.", {"a": "b.c"})],
)
def test_the_suggested_prefix_is_the_one_that_works(tmp_path, stored, live, rename):
    es.save({stored + name: value for name, value in make_model().state_dict().items()}, tmp_path)
    state = {live + name: value for name, value in make_model(1).state_dict().items()}
    with pytest.raises(es.MismatchError) as raised:
        es.load_into(state, tmp_path)
    assert f"rename={rename!r}" in str(raised.value)
    es.load_into(state, tmp_path, rename=rename)
    assert_same(list(state.values()), list(make_model().state_dict().values()))


def test_select_takes_names_patterns_or_a_function(saved):
    _, path = saved
    assert list(es.load(path, select="model")) == ["model"]
    assert list(es.load(path, select=["model.*.bias", "meta.step"])["model"]) == [
        "0.bias",
        "1.bias",
        "3.bias",
    ]
    assert es.load(path, select=lambda name: name.endswith("tag")) == {"meta": {"tag": "a"}}
    with pytest.raises(es.UsageError, match=r"matches nothing.*'model'"):
        es.load(path, select="mod")


def test_select_leaves_the_rest_of_a_live_state_alone(saved):
    model = make_model(1)
    first = model[0].weight.clone()
    state = {
        "model": model,
        "optimizer": torch.optim.Adam(model.parameters()),
        "meta": {"step": 0, "tag": "b"},
    }
    assert es.load_into(state, saved[1], select=["model.3", "meta.step"]) == es.LoadReport()
    assert torch.equal(model[3].weight, saved[0]["model"][3].weight) and torch.equal(model[0].weight, first)
    assert state["meta"] == {"step": 4, "tag": "b"} and not state["optimizer"].state


def test_a_bare_model_loads_from_a_training_state_and_is_checked_in_full(saved):
    model = make_model(1)
    with pytest.raises(es.MismatchError, match=r"rename=\{'model': ''\}"):
        es.load_into(model, saved[1], select="model")
    es.load_into(model, saved[1], select="model", rename={"model.": ""})
    assert_same(model.state_dict(), saved[0]["model"].state_dict())
    with pytest.raises(es.MismatchError, match=r"Missing.*'4\.weight'"):
        es.load_into(model.append(nn.Linear(1, 1)), saved[1], select="model", rename={"model": ""})


def test_optimizer_state_is_renamed_with_its_parameters(saved):
    model = nn.ModuleDict({"body": make_model(1)})
    optimizer = torch.optim.Adam(model.parameters())
    es.load_into({"net": model, "optimizer": optimizer, "meta": None}, saved[1], rename={"model": "net.body"})
    assert_same(optimizer.state_dict(), saved[0]["optimizer"].state_dict())


def test_select_and_rename_apply_to_a_save(saved, path):
    es.save(saved[0], path, select="model.0", rename=lambda name: name.removeprefix("model.0.").upper())
    layer = saved[0]["model"][0]
    assert_same(es.load(path), {"WEIGHT": layer.weight.data, "BIAS": layer.bias.data})
    assert es.verify(path).tensors == 2


def test_names_that_a_rename_makes_collide_are_refused(saved):
    with pytest.raises(es.UsageError, match=r"both 'model\.0\.weight' and 'model\.3\.weight'"):
        es.load(saved[1], rename={"model.3": "model.0"})


def test_an_object_that_refuses_its_state_is_named(tmp_path):
    es.save({"scaler": {"other": 1}}, tmp_path)
    with pytest.raises(es.CheckpointError, match=r"'scaler' refused.*partly loaded"):
        es.load_into({"scaler": torch.amp.GradScaler("cpu")}, tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": "secret"}, "16, 24 or 32 bytes"),
        ({"cipher": "AES-GCM"}, "needs a key"),
        ({"key": KEY, "cipher": "SM4-CBC"}, "AES-GCM"),
        ({"format": "zip"}, "unknown format"),
        ({"select": 3}, "select must be"),
        ({"rename": ["a"]}, "rename must be"),
        ({"timeout_s": 0}, "timeout_s"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(tmp_path, options, message):
    with pytest.raises(es.UsageError, match=message):
        es.save({"a": 1}, tmp_path / "x.safetensors", **options)
    assert not list(tmp_path.iterdir())


def test_wrong_paths_are_explained(tmp_path):
    (tmp_path / "file").write_text("precious")
    with pytest.raises(es.UsageError, match="is a file"):
        es.save({}, tmp_path / "file")
    assert (tmp_path / "file").read_text() == "precious"
    with pytest.raises(es.UsageError, match="expected a path"):
        es.save(tmp_path / "x", {"arguments": "swapped"})
    with pytest.raises(es.UsageError, match="Pass URLs as str"):
        es.load("s3:/bucket/key")
    with pytest.raises(es.CheckpointNotFoundError):
        es.load(tmp_path / "absent")
    es.save({}, tmp_path / "run/step-1")
    with pytest.raises(es.CheckpointNotFoundError, match="series"):
        es.load(tmp_path / "run")


def test_a_renamed_branch_keeps_the_types_of_its_containers(tmp_path):
    held = {"history": [{"loss": 1.0}], "rng": (3, (1, 2), None), "args": argparse.Namespace(lr=0.1)}
    es.save({"old": {"inner": held}, "pair": ([1], [2])}, tmp_path / "saved")
    loaded = es.load(tmp_path / "saved", rename={"old.inner": "new", "pair": "two"})
    assert loaded == {"new": held, "two": ([1], [2])}
