"""Sparse and quantized tensors, and everyday Python objects, in a saved state."""

import argparse
import dataclasses
import enum
import io
import sys
from collections import defaultdict, namedtuple
from pathlib import Path, PurePosixPath
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import endospore as es
from endospore.formats.native.codec import describe, read_description
from endospore.pytorch.state.capture import capture
from endospore.pytorch.state.restore import restore
from endospore.tensors.memory import lay_out, snapshot, snapshot_bytes
from endospore.tensors.tensor_source import Contents
from tests.checkpoint.helpers import (
    Config,
    Mode,
    assert_same,
    composite_tensors,
    load_weights_only,
    make_model,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

Point = namedtuple("Point", "x y")


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Shape(enum.Enum):
    WIDE = (1, 2)


@dataclasses.dataclass(frozen=True, slots=True)
class Best:
    loss: float
    mode: Mode = Mode.MIN


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def through_memory(state, into):
    """As recovery moves a state."""
    contents = capture(state)
    tree, tensors = read_description(describe(contents.tree, contents.source.tensors))
    snapshot(contents.source, buffer := memoryview(bytearray(snapshot_bytes(tensors))))
    restore(into, Contents(tree, lay_out(tensors, buffer)))
    return into


@pytest.mark.parametrize("name", ["folder", "a.safetensors", "a.ckpt", "a.pt", "dcp"])
def test_composite_tensors_survive_in_every_format_that_keeps_a_tree(name, tmp_path):
    es.save(composite_tensors(), tmp_path / name, format="dcp" if name == "dcp" else None)
    assert_same(es.load(tmp_path / name), composite_tensors())
    live = composite_tensors(seed=1)
    before = dict(live)
    es.load_into(live, tmp_path / name)
    assert_same(live, composite_tensors())
    assert all(live[key] is before[key] for key in live)
    if name == "a.pt":
        assert_same(load_weights_only(tmp_path / name), composite_tensors())


def test_composite_tensors_move_through_memory():
    for live in (composite_tensors(seed=1), dict.fromkeys(composite_tensors())):
        assert_same(through_memory(composite_tensors(), live), composite_tensors())


def test_a_composite_tensor_is_renamed_whole_and_keeps_its_scales_in_a_cast(tmp_path):
    es.save(composite_tensors(), tmp_path / "a")
    es.convert(tmp_path / "a", tmp_path / "b", dtype="float16", rename=str.upper)
    loaded = es.load(tmp_path / "b")
    assert_same(loaded["BY CHANNEL"], composite_tensors()["by channel"])
    assert_same(loaded["COO"], composite_tensors()["coo"].half())
    assert_same(
        es.load(tmp_path / "a", select="coo.values"),
        {"coo": {"values": composite_tensors()["coo"]._values()}},
    )
    assert es.load(tmp_path / "a", arrays="numpy")["coo"]["layout"] == "sparse_coo"


def test_a_composite_tensor_must_fit(tmp_path):
    es.save({"a": torch.eye(3).to_sparse(), "b": torch.eye(3), "c": torch.eye(2).to_sparse()}, tmp_path)
    with pytest.raises(es.MismatchError) as caught:
        es.load_into(
            {"a": torch.eye(3), "b": torch.eye(3).to_sparse(), "c": torch.eye(3).to_sparse()}, tmp_path
        )
    assert list(caught.value.mismatched) == ["a", "b", "c"]


def test_an_index_outside_a_sparse_tensor_is_refused(tmp_path):
    torch.save(torch.sparse_coo_tensor([[9]], [1.0], (2,), check_invariants=False), tmp_path / "a.pt")
    with pytest.raises(es.CorruptCheckpointError, match="sparse tensor is malformed"):
        es.load(tmp_path / "a.pt")


def test_training_with_a_sparse_buffer_and_sparse_momentum_goes_on_exactly(tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Embedding(5, 2, sparse=True)
        model.register_buffer("adjacency", torch.rand(3, 3).round().to_sparse())
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)}

    def step(model, optimizer):
        optimizer.zero_grad()
        (model.adjacency @ model(torch.tensor([0, 1, 1]))).square().sum().backward()
        optimizer.step()

    first, second = make(0), make(1)
    step(**first)
    es.save_async(first, tmp_path).result()
    es.load_into(second, tmp_path)
    step(**first), step(**second)
    assert_same(second["model"].state_dict(), first["model"].state_dict())


def test_a_quantized_model_is_filled(tmp_path):
    first, second = (torch.ao.quantization.quantize_dynamic(make_model(seed).eval()) for seed in (0, 1))
    torch.save(first.state_dict(), tmp_path / "a.pt")
    es.convert(tmp_path / "a.pt", tmp_path / "a.safetensors")
    es.load_into(second, tmp_path / "a.safetensors")
    assert torch.equal(second(torch.eye(5)), first(torch.eye(5)))


def objects():
    return {
        "args": argparse.Namespace(lr=0.1, out=Path("runs/a"), sizes=[1, 2]),
        "simple": SimpleNamespace(mode=Mode.MAX),
        "config": Config(3, Path("data"), Mode.MAX),
        "history": [Best(0.5), Best(0.25, Mode.MAX)],
        "members": [Access.READ | Access.WRITE, Shape.WIDE, {Mode.MAX}],
        "by key": {Mode.MAX: 1, (Path("a"), 2): 2},
    }


def test_objects_come_back_with_their_classes_even_into_none(path):
    es.save(objects(), path)
    es.load_into(state := dict.fromkeys(objects()), path)
    assert_same(state, objects())
    assert_same(through_memory(objects(), dict.fromkeys(objects())), objects())
    assert_same(through_memory({"h": Holder(objects())}, {"h": Holder({})})["h"].state, objects())


def test_load_makes_no_object_of_a_class_that_a_file_names(path):
    es.save(objects() | {"blob": io.BytesIO(b"abc")}, path)
    loaded = es.load(path)
    assert (loaded["args"], loaded["simple"]) == (objects()["args"], SimpleNamespace(mode="max"))
    assert loaded["config"] == {"depth": 3, "root": Path("data"), "mode": "max"}
    assert loaded["blob"].read() == b"abc"


@pytest.mark.parametrize("format", ["folder", "torch", "dcp", "torch.save"])
def test_live_objects_are_filled_in_place_and_keep_their_types(format, tmp_path):
    def make(n, mode):
        return {
            "args": argparse.Namespace(lr=n, out=Path(f"runs/{n}")),
            "config": Config(n, PurePosixPath(f"data/{n}"), mode),
            "mode": mode,
            "point": Point(n, n) if "." not in format else None,
            "holder": Holder({"paths": [Path(str(n))]} if "." not in format else {}),
        }

    first, second = make(1, Mode.MAX), make(2, Mode.MIN)
    if format == "torch.save":
        torch.save(first | {"holder": {}}, tmp_path / "a")
    else:
        es.save(first, tmp_path / "a", format=format)
    args, config = second["args"], second["config"]
    es.load_into(second, tmp_path / "a")
    assert second["args"] is args and second["config"] is config
    assert_same(second.pop("holder").state, first.pop("holder").state)
    assert_same(second, first)


def test_a_dataclass_can_be_the_whole_state(tmp_path):
    @dataclasses.dataclass
    class Training:
        model: nn.Module
        optimizer: torch.optim.Optimizer
        step: int
        counts: defaultdict

    def make(seed):
        model = make_model(seed)
        return Training(model, torch.optim.Adam(model.parameters()), seed, defaultdict(int, {seed: 1}))

    first, second = make(1), make(2)
    train(first.model, first.optimizer)
    es.save(first, tmp_path)
    es.load_into(second, tmp_path)
    assert "0.weight" in es.load(tmp_path)["optimizer"]["state"]
    assert_same(second.optimizer.state_dict(), first.optimizer.state_dict())
    assert_same((second.step, second.counts), (1, first.counts))


def test_a_class_that_has_changed_or_is_not_imported_is_a_mismatch(tmp_path):
    es.save({"config": dataclasses.make_dataclass("Config", ["depth"])(7)}, tmp_path / "older")
    with pytest.raises(es.MismatchError, match=r"'config.root': a field of Config that was not saved"):
        es.load_into(state := {"config": Config(1, Path(), Mode.MIN)}, tmp_path / "older")
    report = es.load_into(state, tmp_path / "older", strict=False)
    assert (state["config"], report.missing) == (Config(7, Path(), Mode.MIN), ("config.root", "config.mode"))

    es.save({"mode": enum.Enum("Mode", "A", module="this").A}, tmp_path / "stranger")
    with pytest.raises(
        es.MismatchError, match=r"'this.Mode' in the checkpoint, and no such class is imported"
    ):
        es.load_into({"mode": None}, tmp_path / "stranger")
    assert "this" not in sys.modules
