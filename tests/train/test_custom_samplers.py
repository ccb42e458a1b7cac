"""Ranks divide what a custom sampler gives, unless each has its share already."""

import json
from pathlib import Path

import pytest

from tests.recovery.runs import Run, endospore_run


@pytest.mark.thorough
def test_each_sample_is_used_once_an_epoch(tmp_path):
    Run(tmp_path, endospore_run(2), script=Path(__file__).with_name("custom_sampling.py")).finish()
    first, second = (json.loads((tmp_path / f"found-{rank}.json").read_text()) for rank in (0, 1))
    for name in first:
        assert sorted(first[name]["fit"] + second[name]["fit"]) == sorted([*range(12)] * 2), name
        assert sorted(first[name]["predict"]) == [*range(12)], name
    assert len(first) == 7 and first["sampler"]["fit"][:6] != first["sampler"]["fit"][6:]


@pytest.mark.thorough
def test_a_stopped_fit_ends_on_other_ranks_through_a_kill(tmp_path):
    script = Path(__file__).with_name("custom_sampling.py")
    Run(tmp_path, endospore_run(2), "2", "SIGTERM", script=script).finish(75)
    run = Run(tmp_path, endospore_run(1), "4", "SIGKILL", script=script).finish()
    rows = {line for path in tmp_path.glob("steps-*") for line in path.read_text().splitlines()}
    assert sorted(sample for line in rows for sample in json.loads(line)[1]) == sorted([*range(12)] * 2)
    assert (tmp_path / "struck-4").exists() and "not exact" not in run.output
