"""Any state survives a save and a load."""

import json
import random
from collections import Counter, OrderedDict, deque, namedtuple

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import endospore as es
from endospore.formats.native.codec import decode_tree, describe, encode_tree, read_description
from endospore.pytorch.state.capture import capture
from endospore.pytorch.state.restore import restore
from endospore.tensors.memory import lay_out, snapshot, snapshot_bytes
from endospore.tensors.tensor_source import Contents
from tests.checkpoint.helpers import Child, assert_same, make_model, python, train

DTYPES = sorted(
    {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype) and ".q" not in str(dtype)},
    key=str,
)


def random_tensor(dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    high = 2 if dtype is torch.bool else 256
    return torch.randint(high, (3, 4 * dtype.itemsize), dtype=torch.uint8, generator=generator).view(dtype)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_torch_dtype_survives(path):
    state = {str(dtype): random_tensor(dtype, 0) for dtype in DTYPES}
    state |= {f"{name}.T": tensor.t() for name, tensor in state.items()}
    es.save(state, path)
    assert_same(es.load(path), state)
    target = {str(dtype): random_tensor(dtype, 1) for dtype in DTYPES}
    target |= {f"{dtype}.T": random_tensor(dtype, 2).t() for dtype in DTYPES}
    es.load_into(target, path)
    assert_same(target, state)


def test_odd_tensors_survive(path, key):
    base = torch.arange(24.0).reshape(2, 3, 4)
    state = {
        "scalar": torch.tensor(3.5, dtype=torch.float64),
        "bf16 scalar": torch.tensor(1.5, dtype=torch.bfloat16),
        "complex scalar": torch.tensor(1 + 2j, dtype=torch.complex128),
        "empty": torch.empty(0, 3),
        "another empty": torch.empty(0, 3),
        "strided": base[:, ::2, 1:],
        "expanded": torch.ones(1, 3).expand(4, 3),
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "large and transposed": torch.randn(1500, 1100).t(),
        "needs grad": base.clone().requires_grad_() * 2,
    }
    es.save(state, path, key=key)
    assert_same(es.load(path, key=key), state)


def test_numpy_arrays_come_back_as_arrays(path):
    state = {
        "bf16": np.arange(6).astype(ml_dtypes.bfloat16),
        "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        "reversed": np.arange(5)[::-1],
        "zero dimensions": np.array(True),
        "scalar": np.float32(0.1),
    }
    es.save({**state, "big-endian": np.arange(3, dtype=">i4")}, path)
    assert_same(es.load(path), {**state, "big-endian": np.arange(3, dtype=np.int32)})
    assert es.load(path, arrays="torch")["bf16"].dtype is torch.bfloat16


def test_plain_values_keep_their_types(path):
    state = {
        "numbers": [0.1, -0.0, float("nan"), float("-inf"), 2**200, -(2**63), True, 1, 1.0, 2j],
        "text": ["", "é\n\0", "\udc80", b"\xff\0", bytearray(b"x")],
        "empty": [{}, [], (), set(), OrderedDict()],
        "keys": {1: "int", "1": "str", (1, "a"): None, None: 0, 2.5: frozenset({1})},
        "tags": {"tensor": "not one", "dict": {"tuple": []}},
        "others": [Counter({3: 2}), deque([1], maxlen=4), {1, "a"}, torch.bfloat16, torch.device("cuda", 1)],
        "random": [random.getstate(), np.random.get_state()],
    }
    es.save(state, path)
    assert_same(es.load(path), state)
    assert es.load(path)["others"][1].maxlen == 4


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
keys = st.integers() | st.text() | st.tuples(st.integers(), st.text())
trees = st.recursive(
    scalars, lambda t: st.lists(t) | st.lists(t).map(tuple) | st.dictionaries(keys, t), max_leaves=12
)


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(trees)
def test_any_tree_survives_its_encoding(tree):
    assert_same(decode_tree(encode_tree(tree), {}), tree)


def test_names_that_collide_keep_their_own_tensors(path):
    def make(scale):
        a, b, c, d, e, f = (torch.full((2,), scale * n) for n in range(1, 7))
        return {"a.b": a, "a": {"b": b}, 1: c, "1": d, "__metadata__": e, "\udc80": f}

    es.save(make(1.0), path)
    assert_same(es.load(path), make(1.0))
    es.load_into(target := make(0.0), path)
    assert_same(target, make(1.0))


def test_a_bare_tensor_or_value_is_a_state(path):
    for state in (torch.arange(3), [torch.arange(3), 4], "text", {}):
        es.save(state, path)
        assert_same(es.load(path), state)


def test_tied_weights_are_stored_once_and_stay_tied(path):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight
    es.save(model.state_dict(), path)
    assert es.verify(path).tensors == 1
    loaded = es.load(path)
    assert loaded["0.weight"] is loaded["1.weight"]
    untied = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    es.load_into(untied, path)
    assert_same(untied.state_dict(), model.state_dict())
    untied[1].weight.data += 1
    es.save(untied, path)
    with pytest.raises(es.MismatchError, match=r"'1.weight': tied to '0.weight' here, but they differ"):
        es.load_into(model, path)
    assert es.load_into(model, path, strict=False).unexpected == ("1.weight",)
    untied[0].weight.data += 1
    es.save(untied, path)
    es.load_into(model, path)
    assert torch.equal(model[0].weight, untied[1].weight)


@pytest.mark.parametrize(
    "value",
    [object(), len, np.array(["a"]), torch.empty(2, device="meta"), torch.eye(2).to_mkldnn(), {object(): 1}],
    ids=["object", "function", "strings", "meta", "mkldnn", "key"],
)
def test_an_unsupported_value_is_named_and_nothing_is_written(tmp_path, value):
    with pytest.raises(es.UnsupportedValueError, match=r"'extra\.things\.1'") as raised:
        es.save({"extra": {"things": [0, value]}}, tmp_path / "x")
    assert raised.value.name == "extra.things.1"
    assert not list(tmp_path.iterdir())


def test_a_tensor_that_could_not_be_read_back_is_refused(tmp_path):
    with pytest.raises(es.UnsupportedValueError, match="dimensions"):
        es.save(torch.ones([1] * 33), tmp_path)


def test_kinds_of_string_are_stored_as_strings(tmp_path):
    es.save({np.str_("torch"): torch.__version__}, tmp_path)
    assert_same(es.load(tmp_path), {"torch": "".join(torch.__version__)})


def test_a_state_that_contains_itself_is_refused(tmp_path):
    state = {}
    state["again"] = state
    with pytest.raises(es.UnsupportedValueError, match="contain itself"):
        es.save(state, tmp_path / "x")


OPTIMIZERS = {
    "SGD": {"lr": 0.01, "momentum": 0.9},
    "AdamW": {"amsgrad": True},
    "Adam": {"fused": True},
    **{name: {} for name in ("NAdam", "Adagrad", "Adafactor", "RMSprop", "ASGD", "Rprop")},
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_that_never_stepped_goes_on_exactly(tmp_path, name):
    def make(seed):
        model = make_model(seed)
        groups = [{"params": model[3].parameters(), "lr": 0.02}, {"params": model[:3].parameters()}]
        return {"model": model, "optimizer": getattr(torch.optim, name)(groups, **OPTIMIZERS[name])}

    first, second = make(0), make(1)
    train(**first)
    es.save(first, tmp_path / "x")
    steps = []
    second["optimizer"].register_step_pre_hook(lambda *_: steps.append(1))
    generator = torch.get_rng_state()
    es.load_into(second, tmp_path / "x")
    assert not steps and torch.equal(torch.get_rng_state(), generator)
    assert all(parameter.grad is None for parameter in second["model"].parameters())
    for state in (first, second):
        train(**state, seed=5)
    for part in first:
        assert_same(second[part].state_dict(), first[part].state_dict())


def test_lbfgs_history_survives(tmp_path):
    def run(model, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := model(torch.eye(5)).square().sum()).backward()
            return loss

        optimizer.step(closure)

    models = make_model(0), make_model(1)
    first, second = ({"model": m, "optimizer": torch.optim.LBFGS(m.parameters(), max_iter=3)} for m in models)
    run(**first)
    es.save(first, tmp_path / "x")
    es.load_into(second, tmp_path / "x")
    run(**first)
    run(**second)
    assert_same(models[1].state_dict(), models[0].state_dict())


def test_optimizer_state_goes_by_name_and_by_position_without_a_model(tmp_path):
    model, other = make_model(0), make_model(1)
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer)
    es.save({"optimizer": optimizer, "model": model}, tmp_path / "x")
    assert set(es.load(tmp_path / "x")["optimizer"]["state"]) == {
        name for name, _ in model.named_parameters()
    }
    backwards = torch.optim.Adam(list(other.parameters())[::-1])
    es.load_into({"model": other, "optimizer": backwards}, tmp_path / "x")
    assert_same(backwards.state[other[0].weight], optimizer.state[model[0].weight])

    es.save(optimizer, tmp_path / "alone")
    es.load_into(alone := torch.optim.Adam(other.parameters()), tmp_path / "alone")
    assert_same(alone.state_dict(), optimizer.state_dict())
    with pytest.raises(es.MismatchError, match="for a parameter of"):
        es.load_into(torch.optim.Adam(make_model(width=7).parameters()), tmp_path / "alone")


def test_going_back_to_before_the_first_step_empties_the_optimizer(tmp_path):
    state = {"model": (model := make_model()), "optimizer": torch.optim.Adam(model.parameters())}
    es.save(state, tmp_path / "x")
    train(**state)
    es.load_into(state, tmp_path / "x")
    assert not state["optimizer"].state


def test_a_custom_optimizer_keeps_its_own_dtypes_and_strings(tmp_path):
    class Master(torch.optim.Optimizer):
        pass

    first, second = (Master([nn.Parameter(torch.ones(3, dtype=torch.bfloat16))], {}) for _ in range(2))
    first.state[first.param_groups[0]["params"][0]] = {"master": torch.rand(3), "phase": "warm"}
    es.save(first, tmp_path / "x")
    es.load_into(second, tmp_path / "x")
    assert_same(second.state_dict(), first.state_dict())


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_schedulers_scalers_and_generators_go_on_exactly(tmp_path):
    def make(seed):
        schedulers = torch.optim.lr_scheduler
        optimizer = torch.optim.SGD(make_model().parameters(), lr=0.1, momentum=0.9)
        stages = [schedulers.LambdaLR(optimizer, lambda n: n + 1), schedulers.MultiStepLR(optimizer, [2, 4])]
        return {
            "optimizer": optimizer,
            "schedulers": [
                schedulers.SequentialLR(optimizer, stages, [1]),
                schedulers.OneCycleLR(optimizer, 1, 20),
            ],
            "plateau": schedulers.ReduceLROnPlateau(optimizer),
            "scaler": torch.amp.GradScaler("cpu", init_scale=2.0**seed),
            "torch": torch.Generator().manual_seed(seed),
            "numpy": (np.random.default_rng(seed), np.random.RandomState(seed)),
            "python": random.Random(seed),
        }

    def advance(state):
        for scheduler in state["schedulers"]:
            scheduler.step()
        draws = [generator.random() for generator in (*state["numpy"], state["python"])]
        rates = [scheduler.get_last_lr() for scheduler in state["schedulers"]]
        return [*draws, rates, torch.rand(1, generator=state["torch"]), state["scaler"].get_scale()]

    first, second = make(3), make(4)
    advance(first), advance(first)
    es.save(first, tmp_path / "x")
    es.load_into(second, tmp_path / "x")
    assert_same([advance(second) for _ in range(4)], [advance(first) for _ in range(4)])


def test_compiled_and_plain_models_load_each_other(tmp_path):
    plain, inner = make_model(0), make_model(1)
    inner[0] = torch.compile(inner[0], backend="eager")
    wrapped = torch.compile(nn.DataParallel(inner), backend="eager")
    es.save(plain, tmp_path / "plain")
    es.load_into(wrapped, tmp_path / "plain")
    es.save(wrapped, tmp_path / "wrapped")
    assert_same(es.load(tmp_path / "wrapped"), dict(plain.state_dict()))


def test_a_child_that_is_really_called_module_keeps_its_name(tmp_path):
    es.save(nn.ModuleDict({"module": nn.Linear(1, 1)}), tmp_path / "x")
    assert list(es.load(tmp_path / "x")) == ["module.weight", "module.bias"]


def test_extra_state_of_a_module_is_restored(tmp_path):
    class Remembering(nn.Linear):
        def get_extra_state(self):
            return self.memory

        def set_extra_state(self, state):
            self.memory = state

    first, second = Remembering(1, 1), Remembering(1, 1)
    first.memory, second.memory = {"seen": torch.arange(3), "tag": "x"}, {"seen": torch.arange(0)}
    es.save(first, tmp_path / "x")
    es.load_into(second, tmp_path / "x")
    assert_same(second.memory, first.memory)


def test_load_into_replaces_plain_values_in_the_containers_it_was_given(path):
    Pair = namedtuple("Pair", "tensor count")
    es.save({"step": 400, "log": {1: 0.5}, "pair": Pair(torch.ones(2), 7), "later": torch.ones(1)}, path)
    log, tensor = {9: 0.0}, torch.zeros(2)
    state = {"step": 0, "log": log, "pair": Pair(tensor, 0), "later": None}
    assert es.load_into(state, path) == es.LoadReport()
    assert_same(state, {"step": 400, "log": {1: 0.5}, "pair": Pair(torch.ones(2), 7), "later": torch.ones(1)})
    assert state["log"] is log and state["pair"].tensor is tensor


def test_saving_and_loading_leave_live_tensors_as_torch_expects_them(path):
    weight = torch.ones(4, requires_grad=True)
    loss = weight.square().sum()
    es.save({"w": weight}, path)
    es.load_into({"w": weight}, path)
    assert weight.untyped_storage().resizable()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_stock_safetensors_reads_our_files_and_we_read_its(tmp_path):
    model = make_model()
    state = {**model.state_dict(), "half": torch.ones(3, dtype=torch.bfloat16), "flag": torch.tensor([True])}
    es.save(state, tmp_path / "ours.safetensors")
    theirs = safetensors.torch.load_file(tmp_path / "ours.safetensors")
    assert_same({name: theirs[name] for name in state}, state)
    safetensors.torch.save_file(state, tmp_path / "misnamed.ckpt", {"author": "someone"})
    with es.open(tmp_path / "misnamed.ckpt") as checkpoint:
        assert (checkpoint.checksummed, checkpoint.metadata) == (False, {"author": "someone"})
        assert_same({name: checkpoint[name].read() for name in state}, state)

    es.save({"odd": torch.ones(2, dtype=torch.complex128), "model": model}, tmp_path / "folder")
    (shard,) = json.loads((tmp_path / "folder/endospore.json").read_text())["files"]
    assert safetensors.torch.load_file(tmp_path / "folder" / shard["name"])["odd"].shape == (2, 2)


def test_saving_over_the_checkpoint_that_is_open_is_safe(path):
    es.save({"x": torch.arange(5.0)}, path)
    loaded = es.load(path)
    with es.open(path) as checkpoint:
        es.save({"x": loaded["x"] + 1}, path)
        assert torch.equal(checkpoint["x"].read(), torch.arange(5.0))
    assert torch.equal(es.load(path)["x"], loaded["x"] + 1)
    with pytest.raises(es.UsageError, match="closed"):
        checkpoint["x"].read()


def test_arrays_need_no_torch(path):
    es.save({"w": torch.ones(2, dtype=torch.bfloat16), "dtype": torch.int8}, path)
    script = """
        import sys, endospore as es
        state = es.load(sys.argv[1], arrays="numpy")
        es.save_async(state, sys.argv[1]).result(), es.load_into(state, sys.argv[1]), es.verify(sys.argv[1])
        print(state["w"].dtype, state["dtype"], es.open(sys.argv[1])["w"].shape, "torch" in sys.modules)
    """
    result = python(script, path)
    assert result.stdout == "bfloat16 int8 (2,) False\n", result.stderr


def test_everything_works_in_a_forked_child(path):
    state = {"x": np.arange(3_000_000)}
    pending = es.save_async(state, path)
    pending.wait_staged()

    def child():
        es.save_async({"x": state["x"] + 1}, path.parent / "child").result()
        return int(es.load(path.parent / "child")["x"][-1])

    assert Child(child).result() == 3_000_000
    assert_same(es.load(path), state)


def test_a_state_moves_through_a_snapshot_or_directly_without_storage():
    def make(seed):
        model = make_model(seed)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "seed": seed}

    first = make(0)
    train(first["model"], first["optimizer"])
    contents = capture(first)
    assert contents.source.local("model.0.weight").data_ptr() == first["model"][0].weight.data_ptr()
    tree, tensors = read_description(describe(contents.tree, contents.source.tensors))
    snapshot(contents.source, buffer := memoryview(bytearray(snapshot_bytes(tensors))))
    for source in (lay_out(tensors, buffer), contents.source):
        restore(second := make(1), Contents(tree, source))
        assert second["seed"] == 0
        for part in ("model", "optimizer"):
            assert_same(second[part].state_dict(), first[part].state_dict())


def test_a_tensor_with_no_side_stream_is_copied_at_the_call(path):
    """A lazy negation is read as a tensor on MPS is: by torch, and not as memory."""
    values = torch.ones(3)
    pending = es.save_async({"x": values._neg_view()}, path)
    values += 1
    pending.result()
    assert torch.equal(es.load(path)["x"], -torch.ones(3))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_state_is_saved_as_of_the_call_and_loaded_onto_its_device(path):
    def make(seed):
        model = make_model(seed).cuda()
        return {
            "model": model,
            "optimizer": torch.optim.Adam(model.parameters()),
            "x": torch.zeros(4000, 3000).cuda().t(),
        }

    first, second = make(0), make(1)
    first["model"](torch.randn(4, 5).cuda()).sum().backward()
    first["optimizer"].step()
    for save in (es.save, lambda *args: es.save_async(*args).result()):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            first["x"] += 1  # still queued on this stream when the save begins
            save(first, path)
        es.load_into(second, path)
        assert torch.equal(second["x"], first["x"])
        assert_same(second["optimizer"].state_dict(), first["optimizer"].state_dict())
        assert second["optimizer"].state[second["model"][0].weight]["exp_avg"].is_cuda
