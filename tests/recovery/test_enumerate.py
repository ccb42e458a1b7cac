"""`enumerate` around a job's loop counts as if there had been no fault."""

import json
from pathlib import Path

import pytest

import endospore as es
from endospore.variables import counters
from tests.recovery.runs import Run, endospore_run

SCRIPT = Path(__file__).with_name("enumerating.py")
EXPECTED = [[n + 1, 10 + n // 4, n % 4] for n in range(8)] + [[8 + i, i] for i in range(1, 7)]


def start(folder, *arguments, faults=()):
    return Run(folder, endospore_run(2), *arguments, faults=faults, script=SCRIPT)


@pytest.mark.parametrize("stops", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_the_count_comes_back(tmp_path, stops):
    if stops:
        start(tmp_path, faults=["6:SIGTERM"]).finish(75)
    run = start(tmp_path, faults=["7:SIGKILL", "13:SIGKILL"]).finish()
    assert len(list(tmp_path.glob("struck-*"))) == 2 + stops
    assert [json.loads((tmp_path / f"counts-{rank}.json").read_text()) for rank in (0, 1)] == [EXPECTED] * 2
    assert "not exact" not in run.output and "wrapper" not in run.output


@pytest.mark.thorough
def test_another_wrapper_is_told_the_fix_before_any_fault(tmp_path):
    assert start(tmp_path, "--zip").finish().output.count("i: it comes from a `zip`") == 1


def test_the_heap_is_searched_for_the_count_once_a_loop_and_not_at_each_step(monkeypatch):
    searches, search = [], counters.around_running_loop
    monkeypatch.setattr(counters, "around_running_loop", lambda: searches.append(1) or search())
    with es.Job(None) as job:
        for index, step in enumerate(job.steps(range(5))):
            with step:
                assert step.batch == index
    assert len(searches) == 1
