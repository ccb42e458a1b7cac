"""Work that a job does only as often as it must. The work is counted, and never timed."""

import math
import re
from functools import partial

import pytest
import torch
from torch import nn

import endospore as es
from endospore.pytorch.state import training
from endospore.pytorch.state.readback import Readback
from endospore.recovery.runtime import diagnostics_hooks
from endospore.recovery.runtime.session import WorkerSession
from endospore.recovery.state.snapshots import Snapshots
from tests.recovery.runs import Run, endospore_run

TELLS_OF_SNAPSHOTS = """
import os, signal, torch, endospore as es
from endospore.recovery.state.snapshots import Snapshots

def write(self, taken, *args, original=Snapshots.write, **options):
    print(f"snapshot of {taken.record.point.step}")
    return original(self, taken, *args, **options)

Snapshots.write = write
job = es.Job(None, recovery=es.RecoveryConfig(snapshot_every=100))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters())
for step in job.steps(range(6)):
    with step:
        if (step.number, job.rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (4, 1, "0"):
            os.kill(os.getpid(), signal.SIGKILL)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
"""


def train(job, steps):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    for step in job.steps(range(steps)):
        with step:
            model(torch.ones(2)).sum().backward()
            optimizer.step()


@pytest.fixture
def prices(monkeypatch):
    """What each gate's vote says that a snapshot costs."""
    heard, vote = [], WorkerSession.vote

    def listen(session, purpose, **details):
        if purpose == "gate":
            heard.append(details["snapshot_s"])
        return vote(session, purpose, **details)

    monkeypatch.setattr(WorkerSession, "vote", listen)
    return heard


def test_a_snapshot_from_before_the_optimizer_had_state_does_not_set_the_price(prices):
    with es.Job(None, recovery=es.RecoveryConfig(snapshot_every=100)) as job:
        train(job, 2)
    assert prices[1] == 4 * prices[0] > 0  # Adam adds three tensors to each parameter.


def test_only_slow_snapshots_in_a_row_raise_the_price(prices, monkeypatch):
    costs, write = iter([100, 100, 900, 100, *[900] * 9]), Snapshots.write

    def write_at_a_price(*args, **options):
        seal = write(*args, **options)
        return lambda: seal() + next(costs)

    monkeypatch.setattr(Snapshots, "write", write_at_a_price)
    with es.Job(None, recovery=es.RecoveryConfig(snapshot_every=1)) as job:
        train(job, 7)
    assert [round(price, -2) for price in prices] == [100] * 6 + [900]


def test_a_replacement_takes_no_snapshot_that_the_others_do_not(tmp_path):
    (script := tmp_path / "script.py").write_text(TELLS_OF_SNAPSHOTS)
    output = Run(tmp_path, endospore_run(2), script=script).finish().output
    assert "SIGKILL" in output
    assert [re.findall(rf"rank {rank}] snapshot of (\d)", output) for rank in (0, 1)] == [["0", "6"]] * 2


def test_a_snapshot_and_a_save_of_one_boundary_share_a_check_of_the_weights(tmp_path, monkeypatch):
    def count(folder, save_every):
        checks = []
        monkeypatch.setattr(training, "weights_are_finite", lambda *_: checks.append(1) or (lambda: True))
        with es.Job(folder, save_every=save_every, recovery=es.RecoveryConfig(snapshot_every=1)) as job:
            train(job, 3)
        return len(checks)

    monkeypatch.setattr(diagnostics_hooks, "_FEW_WEIGHTS", 0)
    assert count(tmp_path, 1) == count(None, None) > 3


@pytest.mark.parametrize("spoiled", range(4))
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("on_device", [False, True])
def test_small_tensors_are_checked_together_and_none_is_passed_over(spoiled, value, on_device, monkeypatch):
    monkeypatch.setattr(Readback, "is_for", staticmethod(lambda _: on_device))
    tensors = [torch.ones(()), torch.ones(3, 2).t(), torch.ones(5000), torch.ones(2, dtype=torch.bfloat16)]
    optimizer = torch.optim.SGD(parameters := list(map(nn.Parameter, tensors)))
    check = partial(training.weights_are_finite, [optimizer], 0, 1)
    assert Readback.now(check)
    parameters[spoiled].data[(-1,) * tensors[spoiled].ndim] = value
    assert not Readback.now(check)
