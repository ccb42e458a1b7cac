"""A recovery keeps the groups that are idle and in step on every member, and makes the others again."""

import json
from pathlib import Path

import pytest

from endospore.events import EventReader
from endospore.recovery.protocol import messages as m
from endospore.recovery.protocol.planning import groups_to_keep
from tests.recovery.runs import Run, endospore_run

GRID = Path(__file__).with_name("grid.py")
# By step and rank: the generations in which its row, its column and the world were connected.
SINCE = {
    2: [[1, 1, 2], [1, 2, 2], [2, 1, 2], [2, 2, 2]],
    4: [[3, 1, 3], [3, 3, 3], [3, 1, 3], [3, 3, 3]],
    7: [[4, 4, 3], [4, 4, 3], [3, 4, 3], [3, 4, 3]],
}


def check_grid(folder):
    """Returns the trace of a run of `grid.py`, if that went as it should."""
    commits = [json.loads(line) for line in (folder / "trace.jsonl").read_text().splitlines()]
    faults = [event for event in EventReader(folder / "run").read() if event["event"] in ("fault", "restart")]
    assert [(f["kind"], f["ranks"]) for f in faults] == [("death", [3]), ("death", [3]), ("bad-step", [1])]
    since = {(commit["step"], commit["rank"]): commit["since"] for commit in commits}
    assert {step: [since[step, rank] for rank in range(4)] for step in SINCE} == SINCE
    weights = [0.0]
    for step in range(1, 8):
        weights.append(weights[-1] - (4 * weights[-1] + 10 * step) / 8)  # All of it is exact in float32.
    assert all(commit["weight"] == weights[commit["step"]] for commit in commits)
    return commits


def test_faults_leave_idle_groups_connected_and_release_ranks_that_wait_in_the_others(tmp_path):
    with Run(tmp_path, endospore_run(4), script=GRID).finish():
        check_grid(tmp_path)


@pytest.mark.parametrize(
    ("second", "is_kept"),
    [
        ([m.IdleGroup("pair", 1, 2, 5, -2)], True),
        ([m.IdleGroup("pair", 1, 2, 4, -2)], False),
        ([m.IdleGroup("pair", 1, 2, 5, -1)], False),
        ([m.IdleGroup("pair", 2, 2, 5, -2)], False),
        ([], False),
    ],
    ids=["in step", "a collective behind", "a send is unreceived", "another connection", "cut or replaced"],
)
def test_a_group_is_kept_only_if_all_members_agree(second, is_kept):
    first = m.IdleGroup("own", 1, 1, 9, 0), m.IdleGroup("pair", 1, 2, 5, 2)
    halts = {0: m.Halt(2, idle=first), 1: m.Halt(2, idle=tuple(second)), 2: m.Halt(2)}
    expected = {(0, 1): [0], (0,): [1], (): [2]} if is_kept else {(0,): [0], (): [1, 2]}
    assert groups_to_keep(halts) == expected
