"""torch.save files and DCP folders, with torch as the judge."""

import argparse
import collections
import pickle
import zipfile
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from omegaconf import OmegaConf

import endospore as es
from tests.checkpoint.helpers import (
    assert_same,
    composite_tensors,
    flip,
    load_weights_only,
    make_model,
    train,
    world,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled",
    "ignore:TypedStorage",
    "ignore::DeprecationWarning",
    "ignore:.*(beta|prototype|deprecated)",
)


class Writes:
    """Would make a file, if it were unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def training_state():
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer)
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 2}


def varied():
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    types = [torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.uint16, torch.bool, torch.int8]
    return {
        **training_state(),
        "types": [base[0, 0].to(dtype) for dtype in types],
        "views": (
            base.permute(3, 1, 0, 2),
            base[1, :, 1::2],
            base[0, 0, 0].expand(3, 5),
            base[:0],
            base[1, 1, 1, 1],
        ),
        "plain": [
            None,
            2**70,
            -1,
            1.5,
            "é",
            b"\xff",
            {3},
            1j,
            bytearray(b"a"),
            {(1, 2): collections.Counter("aab")},
        ],
        "symbols": [torch.float16, torch.device("cuda", 1)],
    }


@pytest.mark.parametrize("protocol", [2, 5])
def test_reads_what_torch_wrote(protocol, tmp_path):
    torch.save(varied(), tmp_path / "a.pt", pickle_protocol=protocol)
    assert_same(es.load(tmp_path / "a.pt"), varied())
    assert es.verify(tmp_path / "a.pt").checksummed


def test_reads_the_format_before_zip(tmp_path):
    torch.save(training_state(), tmp_path / "a.bin", _use_new_zipfile_serialization=False)
    assert_same(es.load(tmp_path / "a.bin"), training_state())
    assert not es.verify(tmp_path / "a.bin").checksummed


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_reads_what_we_wrote(mmap, tmp_path):
    torch.save(varied(), tmp_path / "theirs.pt")
    es.convert(tmp_path / "theirs.pt", tmp_path / "ours.pth")
    assert_same(torch.load(tmp_path / "ours.pth", weights_only=True, mmap=mmap), varied())
    with zipfile.ZipFile(tmp_path / "ours.pth") as archive:
        assert archive.testzip() is None


def test_ties_survive_both_ways(tmp_path):
    weight = torch.nn.Parameter(torch.randn(3, 3))
    torch.save({"a": weight, "b": weight.detach(), "c": weight.detach().T}, tmp_path / "a.pt")
    es.convert(tmp_path / "a.pt", tmp_path / "b.pt")
    loaded = torch.load(tmp_path / "b.pt")
    assert loaded["a"].data_ptr() == loaded["b"].data_ptr()
    assert torch.equal(loaded["c"], weight.T)


def test_a_large_transposed_tensor_is_read_in_pieces(tmp_path):
    tensor = torch.randn(1500, 1700).T
    torch.save({"t": tensor}, tmp_path / "a.pt")
    assert torch.equal(es.load(tmp_path / "a.pt")["t"], tensor)
    with es.open(tmp_path / "a.pt") as file:
        assert torch.equal(file["t"][5:900, 7], tensor[5:900, 7])


def test_a_lightning_checkpoint_is_told_from_mindspore_by_content(tmp_path):
    state = training_state()
    hyper = argparse.Namespace(
        lr=np.float64(0.1), root=Path("data"), sizes=np.arange(3), shape=torch.Size([2])
    )
    checkpoint = {
        "state_dict": state["model"],
        "optimizer_states": [state["optimizer"]],
        "hyper_parameters": hyper,
    }
    torch.save(checkpoint, tmp_path / "epoch=1.ckpt")
    expected = {"lr": np.float64(0.1), "root": "data", "sizes": np.arange(3), "shape": (2,)}
    assert_same(es.load(tmp_path / "epoch=1.ckpt"), checkpoint | {"hyper_parameters": expected})


@pytest.mark.parametrize("zipped", [True, False])
def test_foreign_objects_are_data_and_their_code_never_runs(zipped, cli, tmp_path):
    config = OmegaConf.create({"model": {"layers": [1, {"width": 2}]}, "name": "${model.layers}"})
    average = Holder(shadow=torch.ones(2), config=config.model)
    average.itself = average
    extras = {
        "hook": [Writes(tmp_path / "ran")],
        "config": config,
        "average": average,
        "at": date(2024, 1, 1),
    }
    state = {"weights": make_model(1).state_dict(), **extras}
    torch.save(state, path := tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)

    with pytest.warns(UserWarning, match=r"given as data: 'hook.0' \('_?io.open'\), 'config'"):
        loaded = es.load(path)
        es.convert(path, tmp_path / "b.safetensors")
    assert_same(loaded["weights"], state["weights"])
    assert_same(loaded["average"]["shadow"], average.shadow)
    assert type(loaded["at"]) is es.ForeignObject and loaded["at"].class_name == "datetime.date"
    assert_same(es.load(tmp_path / "b.safetensors"), loaded)
    assert es.verify(path).tensors == len(state["weights"]) + 1
    status, out = cli("inspect", path)
    assert (
        status == 0
        and "3.weight" in out
        and "<omegaconf.dictconfig.DictConfig>" in out
        and "_parent" not in out
    )

    live = {"weights": make_model(2), **dict.fromkeys(extras), "config": {"mine": 1}}
    with pytest.raises(es.MismatchError, match="only by running its code"):
        es.load_into(live, path)
    assert es.load_into(live, path, strict=False).missing == ("hook.0", "config", "average", "at")
    assert_same(live["weights"].state_dict(), state["weights"])
    assert live["config"] == {"mine": 1} and not (tmp_path / "ran").exists()


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = make_model(), torch.nn.Linear(3, 3, bias=False)
        self.again = self.head
        self.register_buffer("scale", torch.rand(3))
        self.offset = torch.ones(3)

    def forward(self, x):
        return self.again(self.head(self.body(x))) * self.scale + self.offset


needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda model, path: torch.save(model, path, _use_new_zipfile_serialization=False),
        pytest.param(lambda model, path: torch.jit.script(model).save(path), marks=needs_jit),
        pytest.param(
            lambda model, path: torch.jit.trace(model.eval(), torch.ones(2, 5)).save(path), marks=needs_jit
        ),
    ],
    ids=["pickled", "old format", "scripted", "traced"],
)
def test_a_whole_module_gives_its_state_dict(save, tmp_path):
    save(model := Network(), tmp_path / "a.pt")
    assert_same(dict(sorted(es.load(tmp_path / "a.pt").items())), dict(sorted(model.state_dict().items())))


def test_a_module_in_a_dict_leaves_out_transient_buffers(tmp_path):
    (model := Network()).register_buffer("cache", torch.ones(1), persistent=False)
    torch.save({"ema": model, "epoch": 3}, tmp_path / "a.pt")
    assert_same(es.load(tmp_path / "a.pt"), {"ema": model.state_dict(), "epoch": 3})


@needs_jit
def test_a_frozen_module_gives_its_constants(tmp_path):
    model = Network()
    torch.jit.freeze(torch.jit.script(model.head.eval())).save(tmp_path / "frozen.pt")
    assert_same(es.load(tmp_path / "frozen.pt"), (model.head.weight.detach(),))


def test_the_rest_of_what_weights_only_takes(tmp_path):
    numbers = torch.tensor([1 + 2j, 3j])
    packed = torch.quantize_per_tensor(torch.arange(8.0).reshape(2, 4), 1, 0, torch.quint4x2)
    constants = [torch.qint8, torch.sparse_csr, torch.per_channel_affine, torch.FloatTensor, {torch.int8: 1}]
    state = {**composite_tensors(), "packed": packed, "constants": constants}
    state |= {"lazy": [numbers.conj(), numbers.clone().conj().imag, torch.ones(2).bfloat16()._neg_view()]}
    torch.save(
        state | {"meta": torch.empty(2, device="meta"), "storage": torch.arange(3).storage()},
        tmp_path / "a.pt",
    )
    es.convert(tmp_path / "a.pt", tmp_path / "ours")
    es.convert(tmp_path / "ours", tmp_path / "b.pt")
    for loaded in (es.load(tmp_path / "a.pt"), load_weights_only(tmp_path / "b.pt")):
        assert loaded.pop("meta").is_meta and loaded.pop("storage").tolist() == [0, 1, 2]
        assert_same(loaded, state)


@pytest.mark.parametrize("protocol", [2, 5])
def test_numpy_values(protocol, tmp_path):
    cube = np.arange(24.0).reshape(2, 3, 4)
    arrays = [cube, cube.T, cube.transpose(1, 0, 2), np.array(3), np.zeros((0, 2)), np.float32(1)]
    torch.save(
        [*arrays, np.arange(3, dtype=">i4"), np.array(["cat", "é"])],
        tmp_path / "a.pt",
        pickle_protocol=protocol,
    )
    assert_same(es.load(tmp_path / "a.pt"), [*arrays, np.arange(3, dtype=np.int32), ["cat", "é"]])


@pytest.mark.parametrize("order", ["little", "big"])
def test_an_archive_that_was_compressed_or_written_on_a_big_endian_machine(order, tmp_path):
    state = {"a": torch.rand(3, 4).T, "b": torch.rand(2, dtype=torch.complex64), "none": torch.ones(0)}
    torch.save(state, tmp_path / "a.pt")
    with (
        zipfile.ZipFile(tmp_path / "a.pt") as old,
        zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            data = order.encode() if name.endswith("byteorder") else old.read(name)
            swap = order == "big" and "/data/" in name
            new.writestr(name, np.frombuffer(data, "f4").byteswap().tobytes() if swap else data)
    assert_same(es.load(tmp_path / "b.pt"), state)
    assert es.verify(tmp_path / "b.pt").checksummed


def test_limits_on_nesting_repetition_and_expansion(tmp_path):
    deep, wide, loop = [], [0], []
    loop.append(loop)
    for _ in range(100):
        deep = [deep]
    for _ in range(40):
        wide = [wide, wide]
    for value, cause in [
        (deep, "nested"),
        (loop, "nested"),
        (wide, "size limit"),
        (torch.ones(1).expand(2**40), "expanded"),
    ]:
        torch.save(value, tmp_path / "a.pt")
        with pytest.raises(es.CorruptCheckpointError, match=cause):
            es.load(tmp_path / "a.pt")


def test_damage_that_torch_would_load_is_named(tmp_path):
    state = training_state()["model"]
    torch.save(state, tmp_path / "a.pt")
    flip(tmp_path / "a.pt", (tmp_path / "a.pt").read_bytes().index(state["3.weight"].numpy().tobytes()))
    with pytest.raises(es.CorruptCheckpointError) as caught:
        es.verify(tmp_path / "a.pt")
    assert caught.value.tensors == ("3.weight",)


def test_reads_a_dcp_folder_that_two_ranks_wrote(tmp_path):
    whole = torch.arange(35.0).reshape(7, 5)

    def save(rank):
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        mesh = init_device_mesh("cpu", (2,))
        rows, columns = (distribute_tensor(whole, mesh, [Shard(dim)]) for dim in (0, 1))
        state = {"model": {"rows": rows, "columns": columns}, "groups": [{"betas": (0.9, 0.99)}], "step": 4}
        dcp.save(state, checkpoint_id=tmp_path / "dcp")

    world(2, save)
    loaded = es.load(tmp_path / "dcp")
    assert torch.equal(loaded["model"].pop("rows"), whole) and torch.equal(
        loaded["model"].pop("columns"), whole
    )
    assert loaded == {"model": {}, "groups": [{"betas": (0.9, 0.99)}], "step": 4}
    (tmp_path / "dcp/__1_0.distcp").unlink()
    with pytest.raises(es.CorruptCheckpointError, match=r"__1_0.distcp: this rank's file is missing"):
        es.load(tmp_path / "dcp")


def test_dcp_loads_what_we_wrote_and_we_load_it_too(tmp_path):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    def state(seed):
        model = make_model(seed)
        optimizer = torch.optim.AdamW(model.parameters(), lr=seed / 10)
        train(model, optimizer)
        return {"model": model, "optimizer": optimizer, "step": seed}

    def dicts(live):
        model, optimizer = get_state_dict(live["model"], live["optimizer"])
        return {"model": model, "optimizer": optimizer, "step": live["step"]}

    es.save(state(1), tmp_path / "dcp", format="dcp")
    theirs, ours = dicts(state(2)), state(2)
    dcp.load(theirs, checkpoint_id=tmp_path / "dcp")
    es.load_into(ours, tmp_path / "dcp")
    assert_same(theirs, dicts(state(1)))
    assert_same(dicts(ours), dicts(state(1)))


def test_a_dcp_index_runs_no_code_and_stays_in_its_folder(tmp_path):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path / "dcp")
    index = tmp_path / "dcp/.metadata"
    index.write_bytes(index.read_bytes().replace(b"__0_0.distcp", b"../00.distcp"))
    with pytest.raises(es.CorruptCheckpointError, match="leaves its folder"):
        es.load(tmp_path / "dcp")
    index.write_bytes(pickle.dumps(Writes(tmp_path / "ran")))
    with pytest.raises(es.CorruptCheckpointError, match="allow-list"):
        es.load(tmp_path / "dcp")
    assert not (tmp_path / "ran").exists()
