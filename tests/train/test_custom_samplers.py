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
    assert len(first) == 5 and first["sampler"]["fit"][:6] != first["sampler"]["fit"][6:]
