"""Shapes that public GAN and diffusion scripts have: a trainer class in a package, an average, sampling."""

import shutil
from pathlib import Path

import pytest

from endospore.report.accounting import TimeAccount
from endospore.report.run_log import read_run_log
from tests.recovery.runs import Run, endospore_run

TRAINER = Path(__file__).with_name("sampling_trainer.py")
SCRIPT = """
import pathlib, sys
sys.path.insert(0, str(pathlib.Path(__file__).with_name("site-packages")))
import sampling_trainer
sampling_trainer.main()
"""


@pytest.fixture
def train(tmp_path):
    """Runs the trainer as pip would have installed it."""
    (tmp_path / "site-packages").mkdir()
    shutil.copy(TRAINER, tmp_path / "site-packages")
    (script := tmp_path / "train.py").write_text(SCRIPT)

    def train(name, ranks, *arguments, faults=()):
        run = Run(tmp_path / name, endospore_run(ranks), *arguments, faults=faults, script=script).finish()
        assert len(list(run.folder.glob("fault-*"))) == len(faults)
        return run

    return train


def test_an_installed_trainer_with_an_average_on_rank_0_survives_kills_and_more_ranks(train):
    """Every rank has the same data, so that the world size does not change the result."""
    clean = train("clean", 2).digests()
    train("resized", 1, "--steps=3")
    with train("resized", 2, faults=["0:sampling:4", "1:updated:7"]) as run:
        assert run.digests() == clean
        assert [entry["step"] for entry in run.trace("sample")] == [2, 4, 6, 8]
        assert "not exact" not in run.output and "changed since" not in run.output


def test_a_replay_that_skips_draws_is_called_not_exact(train):
    run = train("run", 1, "--guard-sampling", faults=["0:updated:4"])
    (warning,) = run.events("warning")
    assert warning["overrules"] and warning["cause"].startswith("the steps up to 3 drew other random numbers")
    assert run.output.count(f"not exact: {warning['cause']}") == 1
    (incident,) = TimeAccount(read_run_log(run.folder / "run")).incidents
    assert (incident.exact, incident.cause) == (False, warning["cause"])
