"""The drill, on real workers."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from endospore.cli import main
from endospore.drill import FAULTS
from endospore.events import EventReader
from tests.warm.interpreter import warm_python

SCRIPT = str(Path(__file__).with_name("script.py"))


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield
    assert not list(folder.iterdir())


@pytest.fixture
def warm(monkeypatch):
    monkeypatch.setattr(sys, "executable", warm_python())


@pytest.fixture
def warm_workers(tmp_path, monkeypatch):
    """The launcher is the drill's own child, since the fault "crash" kills it by its pid."""
    (python := tmp_path / "python").write_text(
        f"#!{sys.executable}\nimport sys\nfrom endospore.cli import main\n"
        f"sys.executable = {warm_python()!r}\nsys.exit(main(sys.argv[3:]))\n"
    )
    python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))


@pytest.fixture
def real(tmp_path):
    """The folder of a run that matters."""
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "job-1", tmp_path / "work" / "run")
    (folder / ".endospore.lock").touch()
    before = contents(folder.parent)
    yield str(folder)
    assert contents(folder.parent) == before


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_script_that_protects_nothing_is_exact_under_every_fault_and_its_run_is_left_alone(
    tmp_path, real, warm_workers, capsys
):
    kept = tmp_path / "kept"
    flags = ["--nproc-per-node=2", "--together", "--steps=36", f"--keep={kept}", "--json"]
    status = main(["drill", *flags, SCRIPT, real, "overwrites"])
    result = json.loads(capsys.readouterr().out)
    (verdict,) = result["verdicts"]
    assert (status, verdict["outcome"], verdict["drifted"], verdict["causes"]) == (0, "exact", [], []), (
        verdict
    )
    assert (result["steps"], result["world_size"], result["unrepeatable"]) == (36, 2, None)
    assert tuple(strike["fault"] for strike in verdict["strikes"]) == FAULTS

    # The faults were real, as the launcher's own log shows.
    assert main(["report", str(kept / "together" / "run"), "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["faults"].keys() == {"death", "hang", "bad-step", "collective", "device"}
    assert (figures["state"], figures["step"], figures["starts"]) == ("finished", 36, 3)
    assert any(i["ranks"] == [0, 1] and i["source"] == "snapshot" for i in figures["incidents"])
    assert figures["steps_redone"] == verdict["steps_redone"] >= 1
    assert not any(event["event"] == "fault" for event in EventReader(kept / "clean" / "run").read())


def test_state_that_cannot_be_found_is_named_with_the_step_where_it_shows(tmp_path, warm, capsys):
    assert main(["drill", "--fault=kill", "--steps=6", SCRIPT, str(tmp_path / "run"), "forgetful"]) == 1
    out = capsys.readouterr().out
    assert "kill             DIFFERS   rank 0, step 4" in out and "first after step " in out
    assert "the job called it not exact: ticks: it is an iterator" in out
    assert "The script is repeatable" in out and "not brought back" not in out
    assert not (tmp_path / "run").exists()


def test_a_script_that_is_not_repeatable_is_told_which_seed_it_lacks(real, warm, capsys):
    assert main(["drill", "--fault=nan", "--steps=4", SCRIPT, real, "unseeded", "--steps=no"]) == 1
    out = capsys.readouterr().out
    assert "nan              survived" in out and "not brought back" not in out
    assert "Two clean trials first differ after step 2, on rank 0: " in out
    assert "It does not call random.seed." in out


def test_a_script_that_fails_with_no_fault_gets_no_verdict(real, capsys):
    assert main(["drill", "--timeout=0.01", SCRIPT, real]) == 1
    assert "with no fault at all, the script did not end within 0.01 s" in capsys.readouterr().err


def test_what_cannot_be_drilled_is_refused_before_anything_runs(tmp_path, capsys):
    (tmp_path / "notes.txt").touch()
    for arguments, words in [
        (["absent.py"], "no script"),
        (["--fault=flood", SCRIPT], "kill-all"),
        ([f"--keep={tmp_path}", SCRIPT], "new or empty folder"),
        (["--nproc-per-node=none", SCRIPT], "takes a number above 0"),
    ]:
        assert main(["drill", *arguments]) == 2
        assert words in capsys.readouterr().err


def test_a_trainers_summaries_stay_out_of_the_real_run(tmp_path, real, warm):
    (script := tmp_path / "fit.py").write_text(
        """
import sys, torch
from endospore.train import SummaryCollector, Trainer
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
trainer = Trainer(model, loss_fn=torch.nn.MSELoss(), optimizer=optimizer, device="cpu", folder=sys.argv[1])
trainer.fit([torch.randn(2, 8, 4).unbind()], epochs=9, callbacks=SummaryCollector(sys.argv[1] + "/summary"))
"""
    )
    assert (
        main(["drill", "--nproc-per-node=1", "--fault=kill-validation", "--steps=6", str(script), real]) == 0
    )


SELDOM_UPDATES = """
import torch, endospore as es
job = es.Job(None, recovery=es.RecoveryConfig(snapshot_every=1))
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in job.steps(range(8)):
    with step:
        if step.batch % 3 == 0:
            optimizer.zero_grad()
            model(torch.randn(2)).sum().backward()
            optimizer.step()
"""


def test_gradients_that_an_update_has_used_make_no_difference(tmp_path, warm, capsys):
    (script := tmp_path / "train.py").write_text(SELDOM_UPDATES)
    assert main(["drill", "--fault=kill", "--at=5", str(script)]) == 0
    assert "kill             exact     rank 0, step 5" in capsys.readouterr().out
