import copy
import json
import random
import stat
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import endospore as es
from endospore import compat, deploy
from endospore.cli import main
from endospore.deploy import scrambled
from endospore.deploy.secret_file import read_secret
from tests.checkpoint.helpers import KEY, python

FIXTURES = Path(__file__).parents[1] / "fixtures"
TOKENS = torch.arange(12).view(2, 6)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)  # which reads `out_proj.weight` itself
        self.up, self.down, self.mix = nn.Linear(8, 16), nn.Linear(16, 8), nn.Conv1d(6, 6, 1)

    def forward(self, x):
        return self.mix(x + self.down(self.up(self.attention(x, x, x)[0]).relu()))


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.words, self.head = nn.Embedding(12, 8), nn.Linear(8, 12, bias=False)
        self.layers = nn.Sequential(*(Block() for _ in range(3)))
        self.head.weight = self.words.weight

    def forward(self, tokens):
        return self.head(self.layers(self.words(tokens)))


@pytest.fixture
def shipped(tmp_path):
    """Obfuscate a model, and load the result into another. Returns that, and the names scrambled."""

    def ship(model=None, name="model.safetensors", **options):
        model = model or Net()
        es.save(model, tmp_path / name)
        done = deploy.obfuscate(
            tmp_path / name, tmp_path / "out" / name, secret=tmp_path / "secret", **options
        )
        loaded = Net(1).to(model.words.weight.dtype)
        deploy.load_obfuscated(loaded, done.path, done.secret)
        return loaded, set(done.tensors)

    return ship


@pytest.mark.parametrize("name", ["model.safetensors", "model.ckpt", "model.pt", "folder"])
def test_weights_work_with_the_secret_and_only_with_it(name, shipped, tmp_path):
    original, (loaded, names) = Net(), shipped(name=name, layers="*")
    torch.testing.assert_close(loaded(TOKENS), original(TOKENS))
    assert stat.S_IMODE((tmp_path / "secret").stat().st_mode) == 0o600
    stored = es.load(tmp_path / "out" / name, arrays="torch")
    for key, value in original.state_dict().items():
        assert torch.equal(loaded.state_dict()[key], stored[key])
        assert torch.equal(value, stored[key]) == (key not in names or not value.any()), key
    assert torch.equal(loaded.layers[0].up.weight, stored["layers.0.up.weight"])
    without = Net()
    without.load_state_dict(stored)
    assert (without(TOKENS) - original(TOKENS)).abs().mean() > 100


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_scaling_alone_is_exact(dtype, shipped):
    loaded, _ = shipped(Net().to(dtype), layers="*", permute=False)
    assert torch.equal(loaded(TOKENS), Net().to(dtype)(TOKENS))


def test_half_precision_loses_no_bit_of_a_weight(shipped, tmp_path):
    model = Net().half()
    model.layers[0].up.weight.data[:, 0] = 6e-8
    loaded, _ = shipped(model)
    undo = loaded.layers[0].up._scrambles[0]["weight"]
    assert torch.equal(undo(loaded.layers[0].up.weight), model.layers[0].up.weight)
    es.save({"weight": torch.full((64, 2), 60000.0).half()}, tmp_path / "huge.safetensors")
    with pytest.raises(es.CheckpointError, match="overflows"):
        deploy.obfuscate(tmp_path / "huge.safetensors", tmp_path / "x.safetensors", secret=tmp_path / "other")
    assert not (tmp_path / "other").exists() and not (tmp_path / "x.safetensors").exists()


def test_a_hooked_model_is_still_a_model(shipped):
    original, (loaded, _) = Net(), shipped(layers="*")
    with torch.inference_mode():
        torch.testing.assert_close(loaded.eval()(TOKENS), original(TOKENS))
    loaded(TOKENS).sum().backward()
    assert all(parameter.grad is not None for parameter in loaded.parameters())
    torch.testing.assert_close(loaded.words(TOKENS), original.words(TOKENS))
    torch.testing.assert_close(
        torch.compile(loaded, backend="eager", fullgraph=True)(TOKENS), original(TOKENS)
    )
    with pytest.raises(IndexError):
        loaded(TOKENS + 100)
    assert not torch.equal(loaded.words.weight, original.words.weight)
    results = []
    threads = [
        threading.Thread(target=lambda: results.extend(loaded(TOKENS) for _ in range(10))) for _ in range(3)
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    torch.testing.assert_close(torch.stack(results), original(TOKENS).expand(30, -1, -1, -1))
    torch.testing.assert_close(copy.deepcopy(loaded).double()(TOKENS), original.double()(TOKENS))


def test_an_embeddings_padding_row_still_gets_no_gradient(tmp_path):
    original, loaded = (nn.Embedding(12, 8, padding_idx=3) for _ in range(2))
    es.save(original, tmp_path / "words")
    deploy.obfuscate(tmp_path / "words", tmp_path / "out", secret=tmp_path / "secret")
    deploy.load_obfuscated(loaded, tmp_path / "out", tmp_path / "secret")
    assert torch.equal(loaded(TOKENS), original(TOKENS))
    loaded(TOKENS).sum().backward()
    assert torch.equal(loaded.weight.grad.any(1), loaded.weight.any(1))
    with pytest.raises(IndexError):
        loaded(torch.tensor([-1]))


def layers_of(names):
    return sorted({name.rpartition(".")[0] for name in names})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"count": 1}, ["layers.0.attention.out_proj", "layers.0.down", "layers.0.mix", "layers.0.up"]),
        ({"layers": ["*.up", "head"], "count": 2}, ["head", "layers.0.up", "layers.1.up", "words"]),
        ({"layers": "layers.2.down.weight"}, ["layers.2.down"]),
        ({"target_modules": ["layers", "up|mix", "obfuscate_layers:1"]}, ["layers.0.mix", "layers.0.up"]),
        (
            {"target_modules": ["layers/attention", "out_proj", "obfuscate_layers:all"]},
            [f"layers.{at}.attention.out_proj" for at in range(3)],
        ),
        ({"target_modules": ["", "words"]}, ["head", "words"]),
    ],
    ids=str,
)
def test_choosing_layers(options, expected, shipped):
    loaded, names = shipped(**options)
    assert layers_of(names) == expected
    torch.testing.assert_close(loaded(TOKENS), Net()(TOKENS))


def config(*operations, target="layers/${layer}/up/weight"):
    shapes = {"one": [1], "columns": [8], "rows": [16, 1], "order": [16], "left": [16, 16], "right": [8, 8]}
    return {
        "obf_metadata_config": [
            {
                "name": name + "_${layer}",
                "shape": shape,
                "type": "random" if name in ("one", "columns", "rows") else "rearrange",
                "save_metadata": True,
                "layers": [0, 2],
            }
            for name, shape in shapes.items()
        ],
        "weight_obf_config": [{"target": target, "layers": [0, 2], "weight_obf_ops": list(operations)}],
        "network_obf_config": [{"module": "/layers/${layer}", "target": "up", "layers": [0, 2]}],
    }


OPERATIONS = [
    *({"name": "mul", "input_x": "weight", "input_y": n + "_${layer}"} for n in ("one", "columns", "rows")),
    {"name": "permuate", "input_x": "order_${layer}", "input_y": "weight"},
    {"name": "matmul", "input_x": "left_${layer}", "input_y": "weight", "transpose_a": True},
    {"name": "matmul", "input_x": "weight", "input_y": "right_${layer}"},
]


@pytest.mark.parametrize("seed", range(12))
def test_any_sequence_of_mindspores_operations_is_undone(seed, shipped, tmp_path, monkeypatch):
    monkeypatch.setattr(scrambled, "WINDOW_BYTES", 5 * 32)
    monkeypatch.setattr(scrambled, "SLAB_BYTES", 3 * 32)
    operations = [OPERATIONS[seed]] if seed < 6 else random.Random(seed).choices(OPERATIONS, k=4)
    loaded, names = shipped(obf_config=config(*operations))
    assert names == {"layers.0.up.weight", "layers.2.up.weight"}
    torch.testing.assert_close(loaded(TOKENS), Net()(TOKENS))
    scramble, expected = (
        read_secret(tmp_path / "secret")["layers.2.up.weight"],
        Net().layers[2].up.weight.data.numpy(),
    )
    for axis, order in scramble.orders.items():
        expected = expected.take(order, axis)
    assert np.array_equal(loaded.layers[2].up.weight.data, expected * scramble.factors)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": ["*.up", "*.typo"]}, r"no layer matches '\*.typo'"),
        ({"layers": []}, "no layer matches"),
        ({"target_modules": ["layers", "up|typo"]}, "no layer matches 'layers/typo'"),
        ({"target_modules": ["layers", "up", "obfuscate_layers:0"]}, "target_modules is like"),
        ({"target_modules": ["layers"]}, "target_modules is like"),
        ({"count": 4}, "number 3"),
        ({"scale": 1}, "more than 1"),
        ({"layers": "*", "obf_config": {}}, "in one way"),
        ({"obf_config": {"weight_obf_config": []}}, "malformed"),
        ({"obf_config": config(OPERATIONS[0], target="layers/9/up/weight")}, "no such float tensor"),
        ({"obf_config": config(OPERATIONS[0], target="layers/0/down/weight")}, "nothing scrambles"),
        ({"obf_config": config(OPERATIONS[3], target="layers/0/down/weight")}, "does not fit"),
        ({"obf_config": config(OPERATIONS[1] | {"name": "matmul"})}, "inverts exactly"),
        ({"obf_config": config()}, "scrambles no weight"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_choice_that_cannot_be_honoured_writes_nothing(options, message, shipped, tmp_path):
    with pytest.raises(es.UsageError, match=message):
        shipped(**options)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


def test_secrets_are_fresh_kept_apart_and_checked(shipped, tmp_path):
    loaded, _ = shipped()
    source, again = tmp_path / "model.safetensors", tmp_path / "again"
    for target, secret in [
        (again, tmp_path / "secret"),
        (again, again / "secret"),
        (source, tmp_path / "new"),
    ]:
        with pytest.raises(es.UsageError):
            deploy.obfuscate(source, target, secret=secret)
    np.random.seed(0), torch.manual_seed(0), random.seed(0)
    deploy.obfuscate(source, again, secret=tmp_path / "new", target_key=KEY)
    with pytest.raises(es.WrongKeyError, match="not made for"):
        deploy.load_obfuscated(Net(), again, tmp_path / "secret", key=KEY)
    with pytest.raises(es.WrongKeyError, match="not made for"):
        deploy.attach_secret(Net(), tmp_path / "secret")
    with pytest.raises(es.MismatchError, match="does not fit"):
        deploy.attach_secret(nn.Linear(2, 2), tmp_path / "secret")
    with pytest.raises(es.UsageError, match="already"):
        deploy.attach_secret(loaded, tmp_path / "secret")
    with pytest.raises(es.UsageError, match="would hold this model's secret"):
        deploy.export(loaded, TOKENS, tmp_path / "x.pt2")
    text = (tmp_path / "secret").read_text()
    for damaged in (
        text[:-9],
        text.replace('"0":[', '"0":[0,', 1),
        text.replace('"version":1', '"version":2'),
    ):
        (tmp_path / "damaged").write_text(damaged)
        with pytest.raises(es.CheckpointError, match="damaged"):
            deploy.attach_secret(Net(), tmp_path / "damaged")


def test_a_training_checkpoint_with_an_average_beside_the_model(tmp_path):
    es.save({"model": Net(), "average": Net(2), "step": 3}, tmp_path / "step")
    deploy.obfuscate(tmp_path / "step", tmp_path / "out", secret=tmp_path / "secret")
    assert es.load(tmp_path / "out")["step"] == 3
    for name, seed in [("model", 0), ("average", 2)]:
        model = Net(5)
        deploy.load_obfuscated(model, tmp_path / "out", tmp_path / "secret", select=name, rename={name: ""})
        torch.testing.assert_close(model(TOKENS), Net(seed)(TOKENS))


def test_a_hugging_face_folder_stays_one(tmp_path, capsys):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 12, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 6}
    original = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    for parameter in original.parameters():
        nn.init.normal_(parameter, std=0.5)
    original.save_pretrained(tmp_path / "gpt")
    (tmp_path / "gpt" / "model.onnx_data").write_text("clear weights")
    with pytest.raises(es.UsageError, match="Keep it elsewhere"):
        deploy.obfuscate(tmp_path / "gpt", tmp_path / "out", secret=tmp_path / "gpt" / "secret.json")
    for number, flags in enumerate(
        [["--layers", "*"], ["--no-permute", "--target-modules", "transformer/h/mlp", "c_fc|c_proj"]]
    ):
        out, secret = tmp_path / f"out{number}", tmp_path / f"secret{number}"
        assert (
            main(["obfuscate", str(tmp_path / "gpt"), str(out), f"--secret={secret}", "--json", *flags]) == 0
        )
        assert json.loads(capsys.readouterr().out)["format"] == "huggingface"
        assert not (out / "model.onnx_data").exists()
        model = transformers.AutoModelForCausalLM.from_pretrained(out)
        deploy.attach_secret(model, secret)
        exact = {"rtol": 0, "atol": 0} if number else {}
        torch.testing.assert_close(model(TOKENS).logits, original(TOKENS).logits, **exact)


def test_the_command_takes_a_config_file_and_needs_no_torch(tmp_path):
    es.save(Net(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config(*OPERATIONS), indent=1), "utf-16")
    script = """
        import sys
        from endospore.cli import main
        assert not main("obfuscate model.safetensors out.ckpt --secret=s --obf-config=config.json".split())
        assert "torch" not in sys.modules
    """
    done = python(script, cwd=tmp_path)
    assert "Scrambled 2 tensors" in done.stdout, done.stderr
    assert done.returncode == 0


def test_a_secret_of_the_first_version_still_works():
    layer = nn.Linear(2, 3)
    deploy.load_obfuscated(
        layer, FIXTURES / "deploy-1" / "scrambled.safetensors", FIXTURES / "deploy-1" / "secret.json"
    )
    assert layer(torch.tensor([1.0, 10.0])).tolist() == [11, 34, 57]


def test_mindspores_own_functions(tmp_path):
    targets, out = ["layers/attention", "out_proj", "obfuscate_layers:2"], tmp_path / "out"
    out.mkdir()
    for seed, name in enumerate(["in/net.v1.ckpt", "in/later/net.ckpt"]):
        es.save(Net(seed), tmp_path / name)
    metadata = compat.obfuscate_ckpt(Net(), tmp_path / "in", targets, saved_path=out)
    first, second = Net(7), Net(7)
    compat.load_checkpoint(out / "net.v1_obf.ckpt", first)
    compat.load_checkpoint(out / "later" / "net_obf.ckpt", second)
    assert not torch.allclose(first(TOKENS), Net(0)(TOKENS), atol=0.1)
    assert compat.load_obf_params_into_net(first, targets) is first
    with pytest.raises(ValueError, match="needs its secret"):
        first(TOKENS)
    for _ in range(2):
        torch.testing.assert_close(first(TOKENS, obf_metadata=metadata), Net(0)(TOKENS))
    compat.load_obf_params_into_net(second, obf_ratios=json.loads(json.dumps(metadata)))
    torch.testing.assert_close(second(TOKENS), Net(1)(TOKENS))
    es.save({"other": torch.ones(1)}, tmp_path / "in" / "other.ckpt")
    with pytest.raises(ValueError, match=r"other\.ckpt lacks the layers"):
        compat.obfuscate_ckpt(Net(), tmp_path / "in", targets, saved_path=out)


@pytest.mark.parametrize("described", ["target_modules", "obf_config"])
def test_weights_that_mindspore_obfuscated_run_with_its_metadata(described):
    def make():
        torch.manual_seed(0)
        return nn.Linear(3, 4)

    shipped, batch, order = nn.Sequential(make()), torch.rand(2, 3), torch.tensor([2, 0, 3, 1])
    metadata = {"obf_metadata": np.float16([1 / 37])}
    with torch.no_grad():
        for parameter in shipped.parameters():
            parameter.copy_(37 * (parameter[order] if described == "obf_config" else parameter))
    how = ["", "0"]
    if described == "obf_config":
        metadata["order_0"] = np.eye(4, dtype=np.int32)[order].tolist()
        steps = [("mul", "obf_metadata"), ("matmul", "order_${layer}")]
        steps = [{"name": name, "input_x": "weight", "input_y": key} for name, key in steps]
        how = {"network_obf_config": [{"module": "/", "target": "0", "layers": [0], "insert_ops": steps}]}
    compat.load_obf_params_into_net(shipped, **{described: how})
    with pytest.raises(es.WrongKeyError, match="has no 'obf_metadata'"):
        shipped(batch, obf_metadata={"other": [1.0]})
    for given in (metadata, dict(metadata), None):
        torch.testing.assert_close(shipped(batch, obf_metadata=given), make()(batch))
