"""TensorBoard itself reads what we write."""

import io
import json
import struct
import threading
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import (
    STORE_EVERYTHING_SIZE_GUIDANCE,
    EventAccumulator,
)
from tensorboard.util.tensor_util import make_ndarray
from torch import nn

import endospore as es
from endospore import train
from endospore.cli import main
from endospore.formats.mindspore.protobuf import delimited, numbers
from endospore.formats.tfrecord import framed
from endospore.train import SummaryCollector, SummaryLandscape, SummaryRecord
from endospore.train.summary import events
from tests.train.helpers import assert_same, loader, network, trainer_of

FIXTURES = Path(__file__).parents[1] / "fixtures" / "mindspore"
(THEIRS,) = (FIXTURES / "summary").iterdir()


def board(folder):
    return EventAccumulator(str(folder), STORE_EVERYTHING_SIZE_GUIDANCE).Reload()


def curve(found, tag):
    return [(event.step, event.value) for event in found.Scalars(tag)]


def pixels(event):
    return np.asarray(PIL.Image.open(io.BytesIO(event.encoded_image_string)))


def test_every_kind_of_value_is_read_back(tmp_path, monkeypatch):
    model, weights, threads = network(), torch.tensor([1, 2, 2, float("nan"), float("inf")]).bfloat16(), set()
    encode = events.encoded
    monkeypatch.setattr(
        events, "encoded", lambda e: threads.add(threading.current_thread().name) or encode(e)
    )
    with SummaryRecord(tmp_path, network=model, export_options={"tensor_format": "npy"}) as record:
        threads.clear()
        record.add_value("scalar", "loss", loss := torch.tensor([0.5]))
        loss.zero_()
        record.add_value("histogram", "weights", weights)
        record.add_value("histogram", "flat", np.ones(3))
        record.add_value("image", "pictures", torch.eye(2).expand(3, 1, 2, 2))
        record.add_value("tensor", "../table", [[1, 2], [3, 4]])
        record.add_value("graph", "graph", model(torch.randn(2, 6)).sum())
        record.add_value("train_lineage", "lineage", {"rate": 0.1, "note": "<b>\n# text", "layers": [1, 2]})
        assert record.record(7)
        record.set_mode("eval")
        record.add_value("scalar", "loss", 2)
        record.add_value("histogram", "weights", weights)
        record.record(8, plugin_filter=lambda plugin: plugin == "scalar")
    assert not record.record(9) and threads == {"endospore-summary_0"}
    found = board(tmp_path)
    assert (curve(found, "loss"), curve(found, "eval/loss")) == ([(7, 0.5)], [(8, 2)])
    histogram = found.Histograms("weights")[0].histogram_value
    assert (histogram.num, histogram.sum, histogram.max, sum(histogram.bucket)) == (3, 5, 2, 3)
    assert found.Tags()["histograms"] == ["weights", "flat"]
    assert np.array_equal(pixels(found.Images("pictures")[0]), 255 * np.kron([[1, 1], [1, 0]], np.eye(2)))
    table = make_ndarray(found.Tensors("../table")[0].tensor_proto)
    assert table.tolist() == np.load(tmp_path / "tensor" / "..%2Ftable_7.npy").tolist() == [[1, 2], [3, 4]]
    inputs = {node.name: list(node.input) for node in found.Graph().node}
    assert inputs["0/Addmm"] == ["0/bias", "0/T"] and inputs["Sum"] == ["4/Addmm"]
    assert b"rate" in next(iter(found.PluginTagToContent("hparams").values()))
    text = make_ndarray(found.Tensors("lineage")[0].tensor_proto).item().decode()
    assert json.loads(text)["note"] == "<b>\n# text" and all(line[:4].isspace() for line in text.splitlines())


def test_limits_and_mistakes(tmp_path):
    with SummaryRecord(
        tmp_path, max_file_size=300, raise_exception=True, export_options={"tensor_format": "npy"}
    ) as record:
        for plugin, value in (
            ("scalar", [1, 2]),
            ("scalar", "one"),
            ("image", np.ones((2, 5, 4))),
            ("sound", 1),
        ):
            with pytest.raises(es.UsageError):
                record.add_value(plugin, "x", value)
        with pytest.warns(UserWarning, match="no graph"):
            record.add_value("graph", "graph", torch.ones(1))
        (tmp_path / "tensor").touch()
        record.add_value("tensor", "x", 1)
        with pytest.raises(es.StorageError):
            record.record(0)
            record.flush()
        for step in range(20):
            record.add_value("scalar", "x", step)
            record.record(step)
        record.flush()
        assert not record.record(20)
    assert Path(record.full_file_name).stat().st_size <= 300 and 3 < len(curve(board(tmp_path), "x")) < 20


def test_the_collector_records_a_run_and_forgets_steps_that_are_run_again(tmp_path):
    def fit(folder, **options):
        collector = SummaryCollector(
            tmp_path / "summary", 4, {"histogram_regular": r"^4\."}, custom_lineage_data={"who": "me"}
        )
        trainer = trainer_of(folder=folder, metrics="accuracy", clip_norm=1)
        return trainer.fit(loader(), valid_loader=loader(8), callbacks=collector, **options)

    fit(tmp_path / "run", epochs=2)
    (tmp_path / "run" / "step-10" / "endospore.json").unlink()
    history, found = fit(tmp_path / "run", epochs=3), board(tmp_path / "summary")
    for tag in ("loss", "learning_rate", "grad_norm"):
        assert [step for step, _ in curve(found, tag)] == [1, 4, 8, 12]
    assert curve(found, "eval/accuracy") == list(zip((5, 10, 15), history["accuracy"], strict=True))
    (row,) = found.PluginTagToContent("hparams").values()
    assert b"who" in row and b"AdamW" in row
    assert found.Tags()["histograms"] == ["4.weight", "4.bias"] and found.Graph().node
    assert {"input_data", "dataset", "lineage/train", "lineage/eval", "lineage/custom"} < {
        *found.Tags()["tensors"]
    }


def test_switches_that_are_not_named_can_be_off(tmp_path):
    collector = SummaryCollector(tmp_path, 1, {"collect_input_data": True}, keep_default_action=False)
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 3))
    trainer_of(model).fit(
        [(torch.rand(2, 1, 2, 2), torch.tensor([0, 1]))] * 45, epochs=1, callbacks=collector
    )
    found = board(tmp_path)
    assert [name for name, tags in found.Tags().items() if tags] == ["images"]
    assert len(found.Images("input_data")) == 16


class Watched(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.scalar, self.histogram = train.ScalarSummary(), train.HistogramSummary()

    def forward(self, x):
        self.scalar("first", x[0, 0])
        self.histogram("inputs", x)
        return super().forward(x)


@pytest.mark.parametrize("compiled", [False, {"backend": "eager"}])
def test_a_forward_pass_records_in_the_steps_that_are_due_and_in_validation(tmp_path, compiled):
    batches = [(torch.full((2, 6), float(step)), torch.tensor([0, 1])) for step in range(1, 6)]
    collector = SummaryCollector(tmp_path, 2, keep_default_action=False, num_process=1)
    trainer = trainer_of(Watched(), compile=compiled)
    trainer.fit(batches, epochs=1, valid_loader=batches[:3], callbacks=collector)
    found = board(tmp_path)
    assert curve(found, "first") == [(1, 1), (2, 2), (4, 4)] and curve(found, "eval/first") == [(5, 3)]
    assert [event.histogram_value.max for event in found.Histograms("inputs")] == [1, 2, 4]


def test_a_forward_pass_records_in_a_plain_loop_and_an_export_leaves_that_out(tmp_path):
    model = Watched()
    model(torch.zeros(2, 6))
    with SummaryRecord(tmp_path) as record:
        model(torch.ones(2, 6))
        torch.export.export(model, (torch.zeros(2, 6),))
        record.record(7, model)
    assert curve(board(tmp_path), "first") == [(7, 1)]


def test_the_landscape_is_the_loss_around_the_path(tmp_path):
    settings = {"landscape_size": 3, "num_samples": 8, "create_landscape": {"result": False}}
    landscape = {"collect_landscape": {"unit": "epoch", "intervals": [[1, 2, 3]], **settings}}
    trainer = trainer_of()
    trainer.fit(loader(), epochs=3, callbacks=SummaryCollector(tmp_path, 10, landscape, False))
    model, drawer = network(), SummaryLandscape(tmp_path)
    (small,) = drawer.gen_collected(model, loader(), nn.CrossEntropyLoss())
    assert small.loss.shape == (3, 3) and small.points == [1, 2, 3]
    path, result = drawer.gen_landscapes(
        model, loader(shuffle=False), nn.CrossEntropyLoss(), landscape_size=5, num_samples=16
    )
    assert_same(model, network())
    assert result.loss[2, 2] == pytest.approx(trainer.evaluate(list(loader(shuffle=False))[:2])["loss"])
    first, last = (es.load(tmp_path / "landscape" / f"weights-{n}.safetensors") for n in (1, 3))
    moved = torch.cat([(first[name] - last[name]).flatten() for name, _ in model.named_parameters()])
    assert np.linalg.norm(path.path[0]) == pytest.approx(moved.norm().item(), 1e-4) and not path.path[2].any()
    assert np.array_equal(
        pixels(board(tmp_path).Images("landscape/train-1-3")[-1]),
        np.asarray(PIL.Image.open(path.picture))[..., :3],
    )
    drawer.clean_ckpt()
    assert sorted(file.name for file in (tmp_path / "landscape").iterdir()) == ["result.png", "train-1-3.png"]


def test_mindspores_summaries_convert(tmp_path, capsys):
    for _ in range(2):
        assert main(["convert-summary", str(FIXTURES), str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[0])["histograms"] == 3
    expected = json.loads((FIXTURES / "expected.json").read_text())["files"][f"summary/{THEIRS.name}"][
        "scalars"
    ]
    found = board(tmp_path / "summary")
    for tag in ("loss", "train/lr"):
        assert curve(found, tag) == [(item["step"], item["value"]) for item in expected if item["tag"] == tag]
    (tag,) = found.Tags()["histograms"]
    histogram = found.Histograms(tag)[0].histogram_value
    assert histogram.min < histogram.max == pytest.approx(histogram.bucket_limit[-1]) and histogram.num > 0


def test_their_images_and_tensors_convert_and_graphs_are_counted(tmp_path):
    image = delimited(4, numbers(1, [1]) + numbers(2, [1]) + numbers(3, [3]) + delimited(4, b"PNG"))
    tensor = delimited(8, numbers(1, [2]) + numbers(2, [11]) + delimited(3, struct.pack("<2f", 1, 2)))
    values = b"".join(
        delimited(1, delimited(1, tag) + value) for tag, value in ((b"i", image), (b"t", tensor))
    )
    more = framed(numbers(2, [9]) + delimited(5, values)) + framed(delimited(4, b"a graph"))
    (tmp_path / "theirs").write_bytes(THEIRS.read_bytes() + more)
    assert train.convert_summary(tmp_path / "theirs", tmp_path / "ours")["left_out"] == 1
    found = board(tmp_path / "ours")
    assert found.Images("i")[0].encoded_image_string == b"PNG"
    assert make_ndarray(found.Tensors("t")[0].tensor_proto).tolist() == [1, 2]


def test_a_cut_file_converts_as_far_as_it_goes_and_a_damaged_one_not_at_all(tmp_path):
    data, source = THEIRS.read_bytes(), tmp_path / "theirs"
    for at in range(0, len(data), 13):
        source.write_bytes(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
        with pytest.raises(es.CheckpointError):
            train.convert_summary(source, tmp_path / "ours")
    assert not list(tmp_path.glob("ours/*"))
    source.write_bytes(data[:-5])
    assert train.convert_summary(source, tmp_path / "ours")["scalars"] == 4
