"""`make gpu-check` on the CPU, so that the command is known to work before it meets a GPU."""

import json
import os
import subprocess
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from checks.gpu.__main__ import PARTS
from checks.gpu.machine import ROOT
from tests.recovery.runs import is_alive
from tests.warm.interpreter import warm_python

PLANNED = Path(__file__).with_name("planned_failures.py")


def check(folder, *command, status):
    (packages := folder / "packages").mkdir(exist_ok=True)
    done = subprocess.run(
        [warm_python(), *command, "--jobs=1", f"--packages={packages}", "--results=results.json"],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""},
        timeout=600,
    )
    text = (folder / "results.json").read_text()
    assert done.returncode == status, text
    return json.loads(text)["parts"]


def test_a_part_compares_a_kill_with_torchruns_on_the_cpu(tmp_path):
    kill = check(tmp_path, "-m", "checks.gpu", "kill", status=0)["kill"]
    assert kill["figures"]["kill to next step, s"].keys() == {"endospore", "torchrun", "ratio"}


@pytest.mark.thorough
@pytest.mark.timeout(620)
def test_every_part_passes_on_the_cpu(tmp_path):
    parts = check(tmp_path, "-m", "checks.gpu", status=0)
    assert {name: part["status"] for name, part in parts.items()} == dict.fromkeys(PARTS, "passed")
    for part, figure in (("steps", "median step, s"), ("kill", "kill to next step, s")):
        assert parts[part]["figures"][figure].keys() == {"endospore", "torchrun", "ratio"}
    assert parts["steps"]["figures"]["stall of the second save, s"].keys() >= {"endospore", "torchrun"}


def test_a_failure_is_recorded_with_its_output_and_stops_no_other_part(tmp_path):
    parts = check(tmp_path, PLANNED, "hangs", "crashes", "dies", "last", status=1)
    assert [part["status"] for part in parts.values()] == ["failed", "failed", "failed", "passed"]
    assert parts["hangs"]["cause"] == "it did not end within 3 s"
    assert not is_alive(parts["hangs"]["figures"]["pid"]) and not is_alive((tmp_path / "orphan").read_text())
    assert "ZeroDivisionError" in parts["crashes"]["output"]["crashing/process-0.log"][-1]
    assert parts["last"]["figures"] == {"results": 3}


def test_wheels_come_first_and_a_part_that_lacks_a_package_is_not_run(tmp_path):
    (tmp_path / "packages").mkdir()
    with zipfile.ZipFile(tmp_path / "packages/transformers-4.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("transformers-4.0.dist-info/METADATA", "Name: transformers\nVersion: 4.0\n")
    parts = check(tmp_path, PLANNED, "lacks", "last", status=2)
    assert [part["status"] for part in parts.values()] == ["not run", "passed"]
    assert "transformers 5.27.x (found 4.0)" in parts["lacks"]["cause"]


@pytest.mark.thorough
def test_other_weights_and_a_fault_that_never_strikes_both_fail(tmp_path):
    parts = check(tmp_path, PLANNED, "differs", "misses", status=1)
    assert parts["differs"]["cause"].startswith("the loss of step 1 is")
    assert parts["misses"]["cause"] == "the faults that struck are []"


def test_the_list_of_wheels_has_every_dependency():
    lines = (ROOT / "checks/gpu/wheels.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if "==" in line)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for wanted in map(
        Requirement, project["dependencies"] + project["optional-dependencies"]["transformers"]
    ):
        name = canonicalize_name(wanted.name)
        assert name in ("numpy", "torch") or pins[name] in wanted.specifier
    assert pins["transformers"].startswith(PARTS["hf"].needs["transformers"])
