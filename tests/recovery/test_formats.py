"""Checkpoints of every version resume exactly. The records of version 1 may be from within a step."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

import endospore as es
from endospore.api.loading import open_selected
from endospore.checkpoint.materialize import NumpyValues, materialize
from endospore.formats.options import Options
from endospore.storage.locate import locate
from tests.recovery.runs import Run, endospore_run

FIXTURES = Path(__file__).parents[1] / "fixtures"
SCRIPT = Path(__file__).with_name("resume_fixtures.py")
# The step and the phase of each. The trainer's were killed in validation: one rank, and both.
SAVED = {
    "job-1-phase-4": (6, 4),
    "job-1-phase-5": (6, 5),
    "job-1-phase-6": (6, 6),
    "trainer-1-phase-5": (8, 5),
    "trainer-1-in-call": (8, 6),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One launch resumes them all, and runs each script from the start, as "job", "trainer" and "epochs"."""
    folder = tmp_path_factory.mktemp("formats")
    for name in (*SAVED, "job-2"):
        shutil.copytree(FIXTURES / name, folder / name)
    return Run(folder, endospore_run(2), *SAVED, "job-2", "job", "trainer", "epochs", script=SCRIPT).finish()


@pytest.mark.parametrize("name", SAVED)
def test_the_records_are_from_within_a_step(name):
    step, phase = SAVED[name]
    state = es.load(FIXTURES / name / f"step-{step}")["endospore"]
    points = [msgspec.msgpack.decode(record.tobytes())["point"] for record in state["ranks"].values()]
    assert (state["version"], points) == (1, [[step, phase, 0]] * 2)


@pytest.mark.parametrize("name", SAVED)
def test_the_remaining_steps_run_once_and_end_as_an_undisturbed_run_does(run, name):
    kind, step = name.partition("-")[0], SAVED[name][0]
    for rank in range(2):
        (resumed,), (clean,) = run.trace(name, rank), run.trace(kind, rank)
        assert clean["ticks"] == len(clean["steps"]) == {"job": 10, "trainer": 12}[kind]
        assert resumed["steps"] == clean["steps"][step:]
        assert (resumed["ticks"], resumed["rate"]) == (clean["ticks"], clean["rate"])
        # The first steps were computed on another processor, whose last bits may differ.
        assert resumed["weights"] == pytest.approx(clean["weights"], rel=1e-5)
        for key, values in clean.get("history", {}).items():
            assert resumed["history"][key] == pytest.approx(values, rel=1e-4)


def test_version_2_resumes_within_an_epoch_with_each_ranks_own_tensors_and_variables(run):
    state = es.load(FIXTURES / "job-2" / "step-6")
    assert state["endospore"]["version"] == 2
    for rank in range(2):
        (resumed,), (clean,) = run.trace("job-2", rank), run.trace("epochs", rank)
        assert (run.folder / "job-2" / f"ran-{rank}").read_text().split() == [str(n) for n in range(7, 13)]
        assert resumed["weights"] == pytest.approx(clean["weights"], rel=1e-5)
        assert all(resumed[key] == clean[key] for key in ("steps", "ticks", "rate", "own"))
    assert len({entry["own"][0] for entry in run.trace("job-2")}) == 2


def test_a_save_stores_only_the_tensors_that_differ_for_each_rank(run):
    folder = run.folder / "epochs" / "step-12"
    (variant,) = json.loads((folder / "endospore.json").read_text())["variants"]["entries"]
    assert (variant["name"], variant["ranks"]) == ("seen.weight", [1])
    for rank in range(2):
        with open_selected(locate(folder), Options(reader=(rank, 2))) as contents:
            seen = materialize(contents, NumpyValues())["seen"]["weight"]
        assert seen.item() == run.trace("epochs", rank)[0]["own"][0]
