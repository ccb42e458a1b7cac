"""Gradients that an update leaves in place come back if the script uses them, and cost nothing if not."""

import pytest
import torch
from torch import nn

import endospore as es
from endospore.recovery.job import driver_of
from tests.recovery.runs import Run, endospore_run

DATA = list(torch.linspace(-1, 1, 256).view(8, 8, 4))
EACH_STEP = es.RecoveryConfig(snapshot_every=1)

FORGETFUL = """
import os, signal, sys, torch, endospore as es
from torch.distributed.fsdp import fully_shard

job = es.Job(None)
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
if sys.argv[2] == "fsdp":
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in job.steps(range(8)):
    with step:
        model(torch.full((2, 4), 1.0 + job.rank)).square().mean().backward()
        if [str(step.number), job.rank, os.environ["TORCHELASTIC_RESTART_COUNT"]] == [sys.argv[3], 1, "0"]:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.step()
print("result", model(torch.ones(4)).tolist())
"""


def train(habit, folder=None, total=8, *, bad_at=None):
    """Returns the weights, and whether the last record has gradients as state."""
    torch.manual_seed(0)
    with es.Job(folder, recovery=EACH_STEP) as job:
        job.ignore("total", "bad_at", "attempts")
        maker, critic, attempts = nn.Linear(4, 4), nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)]), []
        first, second = torch.optim.Adam(maker.parameters(), 0.1), torch.optim.Adam(critic.parameters(), 0.1)
        for step in job.steps(DATA, total=total):
            attempts.append(step.number)
            with step:
                judge = critic[step.number % 3 == 1]
                if habit != "forgets":
                    first.zero_grad()
                judge(maker(step.batch)).mean().backward()  # This reaches the critic too.
                if step.number == bad_at and attempts.count(bad_at) == 1:
                    raise es.BadStepError
                first.step()
                if habit in ("drops", "zeroes"):
                    second.zero_grad(set_to_none=habit == "drops")
                judge(step.batch).square().mean().backward()
                second.step()
                if habit == "leaks":
                    second.zero_grad()
                    critic[0](step.batch).mean().backward()
        assert attempts.count(bad_at) == (2 if bad_at else 0)
        is_carried = "endospore_gradients" in driver_of(job)._boundaries.record.bulk
    return [p.tolist() for p in (*maker.parameters(), *critic.parameters())], is_carried


@pytest.mark.parametrize("habit", ["drops", "zeroes", "forgets", "leaks"])
def test_a_discarded_step_and_a_resume_end_as_a_clean_run(tmp_path, caplog, habit):
    clean = train(habit)
    assert clean[1] == (habit in ("forgets", "leaks"))
    assert train(habit, bad_at=6) == clean
    train(habit, tmp_path, 5)
    assert train(habit, tmp_path) == clean
    assert "not exact" not in caplog.text


def test_a_closure_that_drops_them_is_not_taken_for_adding_to_them():
    with es.Job(None) as job:
        model = nn.Linear(4, 1)
        optimizer = torch.optim.LBFGS(model.parameters())

        def closure():
            optimizer.zero_grad()
            (loss := model(DATA[0]).square().mean()).backward()
            return loss

        for step in job.steps(range(3)):
            with step:
                optimizer.step(closure)
        assert "endospore_gradients" not in driver_of(job)._boundaries.record.bulk


def test_going_back_to_before_the_habit_was_seen_is_not_called_exact(caplog):
    train("drops", bad_at=2)
    assert "not exact" not in caplog.text
    assert train("forgets", bad_at=2) != train("forgets")
    assert caplog.text.count("not exact: the script adds to gradients") == 1


@pytest.mark.parametrize("layout", ["ddp", pytest.param("fsdp", marks=pytest.mark.thorough)])
def test_a_replacement_gets_them(tmp_path, layout):
    (script := tmp_path / "script.py").write_text(FORGETFUL)
    clean, killed = (
        Run(tmp_path, endospore_run(2), layout, at, script=script).finish().output for at in "05"
    )
    assert "SIGKILL" in killed and "not exact" not in killed
    results = [sorted(line for line in text.splitlines() if "result" in line) for text in (clean, killed)]
    assert results[0] == results[1] and len(results[0]) == 2
