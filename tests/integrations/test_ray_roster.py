"""The parts of `endospore ray` that need no Ray. tests/cluster has the rest."""

import sys

import pytest

from endospore.cli import main
from endospore.errors import UsageError
from endospore.integrations.ray.actor_messages import Report
from endospore.integrations.ray.resources import plan
from endospore.integrations.ray.roster import SILENCE_S, Roster


def tell(roster, index, actor=None, now=0, **fields):
    """Have an actor report that it runs what it was told to. Returns the run's status."""
    report = Report(actor=actor or f"actor {index}", host="host", order=roster.order(index), **fields)
    roster.hear(index, report, now)
    return roster.review(now)


def started(nodes=3, max_restarts=9, **fields):
    roster = Roster(nodes, nodes, max_restarts, lambda text: None)
    for index in range(nodes):
        assert roster.order(0) is None
        tell(roster, index)
    tell(roster, 0, endpoint="first:1", **fields)
    for index in range(1, nodes):
        tell(roster, index, **fields)
    assert [roster.order(index).head for index in range(nodes)] == [None, *["first:1"] * (nodes - 1)]
    return roster


def test_a_restarted_actor_waits_for_the_takeover_and_one_sent_to_the_dead_head_is_sent_on():
    roster = started(has_folder=True)
    survivor = roster.order(1)
    tell(roster, 2, "new 2")
    tell(roster, 0, "new 0")
    assert roster.order(0) is None and roster.order(2).head == "first:1"
    tell(roster, 1, endpoint="second:1", has_folder=True)
    assert roster.order(1) == survivor and roster.order(0).head == roster.order(2).head == "second:1"


def test_with_nobody_to_take_over_all_start_again_while_restarts_are_left():
    roster = started(max_restarts=1)
    roster.miss(0, now=0)
    assert roster.review(SILENCE_S - 1) is None and roster.order(1)
    roster.review(SILENCE_S)
    assert roster.order(1) is None
    tell(roster, 0, "new")
    assert (roster.order(0).attempt, roster.order(0).head) == (2, None)
    tell(roster, 0, "new", status=-9)
    assert roster.review(0) == 1


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ({1: 0, 2: 75, 0: 0}, 0),
        ({0: 0, 1: 1, 2: -15}, 0),
        ({1: 75, 0: 1, 2: 1}, 1),
        ({1: 2, 0: 75, 2: 75}, 2),
    ],
)
def test_the_status_is_the_heads_unless_another_launcher_failed_first(statuses, expected):
    roster = started()
    ends = [tell(roster, i, status=s, endpoint=None if i else "first:1") for i, s in statuses.items()]
    assert ends == [None, None, expected]


@pytest.mark.parametrize(
    ("nproc", "given", "workers", "cpus", "gpus"),
    [
        (2, {}, 2, 2, 2),
        (2, {"GPU": 0, "CPU": 8}, 2, 8, 0),
        ("gpu", {}, 4, 4, 4),
        ("auto", {"GPU": 2}, 2, 2, 2),
        ("cpu", {}, 16, 16, 0),
    ],
)
def test_what_an_actor_reserves(nproc, given, workers, cpus, gpus):
    nodes = [{"CPU": 2}, {"CPU": 32, "GPU": 8}, {"CPU": 16, "GPU": 4}, {"CPU": 4, "GPU": 1}]
    needs = plan((2, 3), nproc, given, nodes)
    assert (needs.workers, needs.per_node) == (workers, {"CPU": cpus, "GPU": gpus})


def test_a_worker_for_each_gpu_needs_a_gpu():
    with pytest.raises(UsageError, match="give --gpus-per-node"):
        plan((1, 1), "gpu", {}, [{"CPU": 2}])


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--nnodes=2", "pip install 'endospore[ray]'"),
        ("--nnodes=2:1", "MIN:MAX"),
        ("--resource=fast", "NAME=AMOUNT"),
        ("--resource=GPU=0.5", "cannot reserve 0.5"),
        ("--env=NOT_SET_ANYWHERE", "not set here"),
        ("--working-dir=nowhere", "not a folder"),
        ("--rdzv-conf=is_host=1", "cannot take is_host"),
    ],
)
def test_wrong_usage_is_named_before_ray_is_touched(flag, said, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert main(["ray", flag, "train.py"]) == 2 and said in capsys.readouterr().err
