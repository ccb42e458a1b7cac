"""A job whose workers are killed ends bit for bit as a plain loop does.

With ENDOSPORE_ALL_LAYOUTS=1 in the environment, every layout meets every fault.
"""

import os

import pytest

import endospore as es
from tests.checkpoint.helpers import assert_same, world
from tests.parallel import train
from tests.recovery.runs import Run, endospore_run

LAST = f"run/step-{train.STEPS}"
FAULTS = ["1:2:forward", "2:3:backward", "3:4:call", "0:5:forward"]
CASES = {"tp2": FAULTS[:2], "pp2": FAULTS[1:]}
if os.environ.get("ENDOSPORE_ALL_LAYOUTS"):
    CASES = dict.fromkeys(train.LAYOUTS, FAULTS)


def plain_loop(rank, layout, path):
    parallel, optimizer, batches = train.set_up(layout)
    for number, (inputs, target) in enumerate(batches, 1):
        train.update(parallel, optimizer, inputs, target)
        optimizer.step()
        if number == 4:
            parallel.predict(batches[0][0])
    es.save(parallel.module, path)


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=[pytest.mark.thorough] * (name == "tp2")) for name in CASES]
)
def test_killed_workers_are_replaced_and_the_run_ends_as_a_plain_loop(layout, tmp_path):
    faults = CASES[layout]
    run = Run(tmp_path, endospore_run(4), layout, faults=faults, script=train.__file__).finish()
    assert all((tmp_path / fault).exists() for fault in faults)
    # With no replica, the steps since the newest snapshot are logged again.
    redone = sum(event["steps_lost"] for event in run.events("recovered"))
    assert (set(run.logged_steps()), len(run.logged_steps())) == (
        {*range(1, train.STEPS + 1)},
        train.STEPS + redone,
    )
    if layout == "dp4":  # A job lays out DDP's buckets in its own way, which changes the last bits.
        Run(tmp_path / "clean", endospore_run(4), layout, script=train.__file__).finish()
        expected = es.load(tmp_path / "clean" / LAST)["model"]
    else:
        world(4, plain_loop, layout, tmp_path / "plain")
        expected = es.load(tmp_path / "plain")
    assert_same(dict(sorted(es.load(tmp_path / LAST)["model"].items())), dict(sorted(expected.items())))
