"""However a run ends, the newest whole state is saved; and nothing healthy is killed."""

import contextlib
import math

import pytest
import torch
from torch import nn

import endospore as es
from endospore.events import EventReader
from endospore.recovery.rpc.environment import Environment
from endospore.recovery.runtime import run_folder
from tests.recovery.runs import Run, endospore_run
from tests.soak.endings import WAYS, check_ending

QUICK = ("memory", "uneven", "all-crash", "long-call")


@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=[] if way in QUICK else pytest.mark.thorough) for way in WAYS]
)
def test_a_run_leaves_no_whole_step_unsaved(tmp_path, way):
    check_ending(tmp_path, way, 7, 1)


def test_a_break_is_saved_although_the_weights_change_after_it(tmp_path):
    with es.Job(tmp_path) as job:
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in job.steps(range(9)):
            with step:
                model(torch.ones(1)).backward()
                optimizer.step()
            if step.number == 4:
                break
        expected = model.bias.item()
        nn.init.zeros_(model.bias)
    assert es.load(tmp_path / "step-4")["model"]["bias"].item() == expected


@pytest.mark.parametrize(("breaks", "saved"), [(True, 5), (False, 4)])
def test_an_error_after_a_break_saves_the_last_step_and_one_in_the_loop_does_not(tmp_path, breaks, saved):
    with (
        pytest.raises(ZeroDivisionError),
        es.Job(tmp_path, recovery=es.RecoveryConfig(snapshot_every=2)) as job,
    ):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in job.steps(range(9)):
            with step:
                model(torch.ones(1)).backward()
                optimizer.step()
            if step.number == 5 and (breaks or 1 / 0):
                break
        raise ZeroDivisionError
    assert es.Checkpoints(tmp_path).steps() == [saved]


@pytest.mark.parametrize("width", [1, 2000])  # Large weights are checked only before they are copied.
def test_weights_that_diverge_fail_the_run_and_leave_the_last_good_step(tmp_path, width):
    with pytest.raises(es.RecoveryError, match="not finite"), es.Job(tmp_path, save_every=1) as job:
        model = nn.Linear(width, width)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in job.steps(range(6)):
            with step:
                optimizer.param_groups[0]["lr"] = math.inf if step.number == 4 else 0.1
                optimizer.zero_grad()
                model(torch.ones(width)).mean().backward()
                optimizer.step()
    assert es.Checkpoints(tmp_path).steps()[0] == 3
    assert es.load(tmp_path / "step-3")["model"]["weight"].isfinite().all()


def test_large_weights_that_are_found_bad_beside_the_next_step_are_not_saved(tmp_path):
    passes, spoils = [], iter([True])
    with es.Job(tmp_path, save_every=2, recovery=es.RecoveryConfig(snapshot_every=100)) as job:
        job.ignore("passes", "spoils")
        weight = nn.Parameter(torch.zeros(10 << 20))
        optimizer = torch.optim.SGD([weight], 1.0)
        for step in job.steps(range(3)):
            with step:
                passes.append((step.number, es.Checkpoints(tmp_path).steps()))
                optimizer.param_groups[0]["lr"] = (
                    math.inf if step.number == 2 and next(spoils, False) else 1.0
                )
                weight.grad = torch.ones_like(weight)
                optimizer.step()
    assert [number for number, _ in passes][-3:] == [1, 2, 3] and passes[-2] == (2, [])
    assert es.load(tmp_path / "step-2")["weight"].unique().tolist() == [-2]
    (fault,) = [event for event in EventReader(tmp_path).read() if event["event"] == "fault"]
    assert "not finite" in fault["detail"]


def test_every_optimizer_of_a_step_is_checked(tmp_path):
    def train(spoils):
        with es.Job(None) as job:
            job.ignore("spoils")
            torch.manual_seed(0)
            models = nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1)])
            optimizers = [torch.optim.Adam(model.parameters()) for model in models]
            for step in job.steps(range(5)):
                with step:
                    for model, optimizer in zip(models, optimizers, strict=True):
                        optimizer.zero_grad()
                        model(torch.ones(1)).square().backward()
                        if step.number == 3 and model is models[1] and spoils:
                            model.bias.grad.fill_(spoils.pop())
                        optimizer.step()
        return [parameter.item() for parameter in models.parameters()]

    assert train(spoils := [math.nan]) == train([])
    assert not spoils


SLOW = """
import os, signal, sys, time, uuid
from pathlib import Path
import torch, torch.distributed as dist
import endospore as es
from endospore.events import EventReader

job = es.Job(f"{sys.argv[1]}/run-{uuid.uuid4()}")
for step in job.steps(range(4)):
    with step:
        if step.number == 2:
            time.sleep(2.5)
        if step.number == 3 and job.rank == 0:
            read, write = os.pipe()
            sys.stdin = os.fdopen(read)
            __import__("threading").Timer(2.5, os.write, (write, b"continue\\n")).start()
            breakpoint()
        if step.number == 4 and job.rank == 0 and not (struck := Path(sys.argv[1], "struck")).exists():
            struck.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(torch.ones(1))
"""


def test_slow_steps_and_debuggers_are_no_hangs_and_a_replacement_uses_the_runs_folder(tmp_path):
    (script := tmp_path / "slow.py").write_text(SLOW)
    run = Run(tmp_path, endospore_run(2, "--hang-timeout=1.5"), script=script).finish()
    assert "hangs" not in run.output and run.output.count("died at step 4") == 1
    (folder,) = tmp_path.glob("run-*")
    assert es.Checkpoints(folder).steps() == [4]


def test_a_node_that_does_not_see_rank_0s_folder_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "_VISIBLE_WITHIN_S", 0.1)
    store = torch.distributed.HashStore()
    for name in ("shared", "own"):
        (tmp_path / name).mkdir()
    with contextlib.ExitStack() as stack:
        for rank in range(2):
            run_folder.prove_shared(stack, str(tmp_path / "shared"), Environment(rank, 3, 0, None), store)
        with pytest.raises(es.UsageError, match="rank 2, is not the folder that rank 0 has"):
            run_folder.prove_shared(stack, str(tmp_path / "own"), Environment(2, 3, 0, None), store)
    assert not list(tmp_path.glob("*/*"))
