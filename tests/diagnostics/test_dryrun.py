import json
import re
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

import endospore as es
from endospore.cli import main
from endospore.demo.gpt import GPT
from endospore.diagnostics import check_order, dry_run, is_dry_run, mock
from endospore.parallel import ParallelConfig, parallelize
from endospore.train import FlopsUtilizationCollector, ModelCheckpoint, SummaryCollector, Trainer
from tests.diagnostics.memory import measured_peak

DOCS = Path(__file__).parents[2] / "docs"


def train(model, batch, steps=3):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        model(batch()).float().square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def gpt():
    train(GPT(64, width=64), lambda: torch.randint(64, (16, 32)))


def convolutions():
    layers = (
        nn.Conv2d(3, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 8, 1),
    )
    train(nn.Sequential(*layers), lambda: torch.randn(8, 3, 48, 48))


@pytest.mark.parametrize("script", [gpt, convolutions])
def test_the_peak_is_within_a_tenth_of_what_the_allocator_measures(script):
    report = dry_run(script)
    assert report.peak_bytes == pytest.approx(measured_peak(script), rel=0.1)
    assert sum(report.memory.values()) == report.peak_bytes and report.reads == ()
    assert report.memory["activations"] > report.peak_bytes / 4


def test_memory_flops_and_traffic_of_ddp_are_those_of_the_arithmetic():
    def script():
        dist.init_process_group("nccl")
        torch.cuda.set_device(0)
        model = nn.Sequential(nn.Linear(2048, 2048, bias=False), nn.Linear(2048, 2048, bias=False)).cuda()
        train(DistributedDataParallel(model, device_ids=[0]), lambda: torch.randn(8, 2048, device="cuda"))

    report, weights = dry_run(script, world_size=8), 2 * 2048 * 2048 * 4
    held = {
        kind: round(nbytes / weights, 2) for kind, nbytes in report.memory.items() if nbytes > weights / 50
    }
    assert held == {"parameters": 1, "gradients": 1, "optimizer": 2, "communication": 1, "temporaries": 1}
    with FlopCounterMode(display=False) as counter, torch.device("meta"):
        nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, 2048))(torch.randn(8, 2048)).sum().backward()
    assert report.flops == counter.get_total_flops() and report.gpu and report.steps == 3
    assert [(one.kind, one.group_size, one.sent_bytes) for one in report.traffic] == [
        ("all_reduce", 8, 2 * weights * 7 // 8)
    ]
    assert not dist.is_initialized() and not is_dry_run()


def test_a_model_far_larger_than_the_host_is_sharded_over_64_ranks():
    width = 1 << 17

    def script():
        dist.init_process_group()
        model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(3)))
        mesh = dist.init_device_mesh("cuda", (dist.get_world_size(),))
        for part in (*model, model):
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16))
        train(model, lambda: torch.randn(4, width))

    report, weights = dry_run(script, world_size=64, steps=2), 3 * width * width * 4
    assert report.setup_peak_bytes >= weights and report.peak_bytes < weights
    assert report.memory["optimizer"] == pytest.approx(2 * weights / 64)
    sent = {one.kind: one.sent_bytes for one in report.traffic}
    assert (sent["all_gather"], sent["reduce_scatter"]) == (weights * 63 // 64, weights * 63 // 128)


def test_each_place_that_reads_a_value_warns_once_and_printing_does_not(capsys):
    def script():
        model = nn.Linear(4096, 2)
        assert torch.randperm(10_000).sort().values.tolist() == list(range(10_000))
        for _ in range(3):
            out = model(torch.randn(4096, 4096))
            loss = out.mean()
            print(out, f"{loss:.3f}")
            assert torch.isfinite(loss) and not out.isnan().any() and 1 / loss.item()
            assert out.detach().numpy().shape == (4096, 2)
            assert len(out[out > 0]) == out.numel()
            assert mock(7, lambda: 1 / 0) == 7

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = dry_run(script)
    first = script.__code__.co_firstlineno
    assert report.reads == tuple(f"{__file__}:{first + offset}" for offset in (7, 8, 9))
    assert [f"{one.filename}:{one.lineno}" for one in caught] == list(report.reads)
    assert report.steps == 0 and "tensor" in capsys.readouterr().out


def test_a_trainer_is_played_without_warnings_and_without_its_folder(tmp_path):
    def script():
        model = nn.Linear(4096, 4096, bias=False)
        optimizer = torch.optim.AdamW(model.parameters())
        trainer = Trainer(model, loss_fn=nn.MSELoss(), optimizer=optimizer, parallel="fsdp", folder=tmp_path)
        callbacks = [
            ModelCheckpoint(directory=tmp_path / "weights"),
            SummaryCollector(tmp_path / "summary"),
            FlopsUtilizationCollector(1),
        ]
        trainer.fit([torch.ones(2, 8, 4096).unbind()] * 40, epochs=1, callbacks=callbacks, progress=False)

    report = dry_run(script, world_size=8)
    assert report.peak_bytes < 4 * 4096 * 4096 * 4
    assert report.memory["optimizer"] == pytest.approx(2 * 4096 * 4096 * 4 / 8)
    assert report.reads == () and list(tmp_path.iterdir()) == []


def test_a_job_that_saves_at_each_step_and_ends_early_is_played_without_saving(tmp_path):
    def script():
        with es.Job(tmp_path, save_every=1) as job:
            model = fully_shard(nn.Linear(64, 64), mesh=dist.init_device_mesh("cpu", (8,)))
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for step in job.steps([torch.ones(2, 64)] * 2):
                with step:
                    job.request_save()
                    model(step.batch).sum().backward()
                    optimizer.step()
            ended.append(job.folder)

    ended = []
    dry_run(script, world_size=8)
    assert len(ended) == 1 and ended[0] not in (None, str(tmp_path)) and list(tmp_path.iterdir()) == []


def test_a_pipeline_is_refused_by_name():
    def script():
        dist.init_process_group()
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        parallel = parallelize(model, ParallelConfig(pipeline=2), loss_fn=nn.MSELoss())
        parallel.step(torch.ones(4, 8), target=torch.ones(4, 8))

    # A newer torch gets its own refusal in first.
    with pytest.raises((es.UsageError, RuntimeError), match=r"rules out a pipeline|fake process group"):
        dry_run(script, world_size=2)


def test_mock_is_transparent_outside_a_dry_run():
    assert (mock(0, 5), mock(0, lambda: 6), mock(0, max, 3, 7)) == (5, 6, 7)
    with pytest.raises(es.UsageError):
        mock(0, 5, 6)


def test_checkpoints_are_left_alone(tmp_path):
    es.save({"step": 1}, tmp_path / "kept")

    def script():
        model = nn.Linear(4096, 4096)
        es.load_into({"model": model}, tmp_path / "kept")
        es.save({"model": model}, tmp_path / "kept")
        es.save_async({"model": model}, tmp_path / "other").result()
        es.Checkpoints(tmp_path / "series").save({"model": model}, 1)
        torch.save(model.state_dict(), tmp_path / "model.pt")

    dry_run(script)
    assert [path.name for path in tmp_path.iterdir()] == ["kept"] and es.load(tmp_path / "kept") == {
        "step": 1
    }


def test_each_ranks_dry_run_finds_a_deadlock_before_the_job_is_started(tmp_path):
    def script():
        dist.init_process_group("gloo")
        dist.send(torch.ones(2), 1 - dist.get_rank())
        dist.recv(torch.ones(2), 1 - dist.get_rank())

    for rank in range(2):
        dry_run(script, world_size=2, rank=rank, record=tmp_path)
    assert [finding.kind for finding in check_order(tmp_path).findings] == ["cycle"]


def test_the_command_plays_the_training_guides_job(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    example = re.search(r"```python\n(.*?)```", (DOCS / "training.md").read_text(), re.DOTALL)[1]
    Path("train.py").write_text(f"import sys\nprint(sys.argv)\n{example}")
    assert main(["dryrun", "--world-size", "4", "--json", "train.py", "--steps", "x"]) == 0
    shown = capsys.readouterr()
    report = json.loads(shown.out)
    assert (report["steps"], report["memory"]["parameters"]) == (3, 36) and "'--steps', 'x'" in shown.err
    assert main(["dryrun", "--memory", "1kB", "train.py"]) == 1
    assert "does not fit" in capsys.readouterr().out and [path.name for path in Path().iterdir()] == [
        "train.py"
    ]

    Path("train.py").write_text("import torch\ntorch.ones(5000, 3) @ torch.ones(4, 5000)")
    assert main(["dryrun", "train.py"]) == 1 and '"train.py", line 2' in capsys.readouterr().err
    assert main(["dryrun", "absent.py"]) == main(["dryrun", "--rank=1", "train.py"]) == 2
