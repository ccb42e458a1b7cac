"""An epoch that is resumed at another world size ends with each sample once."""

import json
from collections import Counter
from pathlib import Path

import pytest

from tests.recovery.runs import Run, endospore_run

SCRIPT, EVERY = Path(__file__).with_name("resized.py"), list(range(96))
PLAIN = "distributed", "strided", "buckets", "unbatched"
PREPARED = (
    "accelerate",
    "accelerate-buckets",
    "accelerate-dispatched",
    "accelerate-stream",
    "accelerate-stream-dispatched",
)
WORKERS = (
    "strided-workers",
    "accelerate-workers",
    "accelerate-stream-workers",
    "accelerate-stream-dispatched-workers",
)
STATEFUL = (
    "distributed-stateful",
    "strided-stateful-workers",
    "accelerate-stateful",
    "accelerate-stateful-workers",
    "accelerate-stream-stateful",
)


def run(folder, kinds, sizes, faults=()):
    """Each size but the last makes 6 steps. Returns each kind's two epochs, sorted, and the last run."""
    for turn, size in enumerate(sizes, 1):
        is_last = turn == len(sizes)
        arguments = [*kinds] if is_last else [*kinds, f"--steps={6 * turn}"]
        options = {
            "faults": faults * is_last,
            "script": SCRIPT,
            "imports": ["accelerate"] * ("accelerate" in str(kinds)),
        }
        last = Run(folder, endospore_run(size), *arguments, **options).finish()
    return {kind: [*map(sorted, json.loads((folder / f"{kind}.json").read_text()))] for kind in kinds}, last


def test_one_rank_to_two(tmp_path):
    found, last = run(tmp_path, ["distributed", "stream"], (1, 2))
    assert found["distributed"] == [EVERY, EVERY]
    assert found["stream"] == [sorted(EVERY + EVERY[:12]), EVERY]
    assert last.output.count("epoch 0 begins again") == 1 and "of the 6 batches" in last.output


@pytest.mark.thorough
@pytest.mark.parametrize("sizes", [(2, 3), (1, 2, 1), (3, 1, 2)], ids=str)
@pytest.mark.parametrize("kinds", [PLAIN, PREPARED, WORKERS, STATEFUL], ids=lambda kinds: kinds[0])
def test_each_sample_comes_once(tmp_path, kinds, sizes):
    if kinds is STATEFUL:
        pytest.importorskip("torchdata")
    found, last = run(tmp_path, kinds, sizes)
    assert [kind for kind in kinds if found[kind] != [EVERY, EVERY]] == []
    assert "begins again" not in last.output and "not exact" not in last.output


@pytest.mark.thorough
@pytest.mark.parametrize(
    "kind", ["strided", "accelerate", "accelerate-dispatched", "accelerate-stream", *STATEFUL[::2]]
)
def test_workers_are_replaced_in_the_rest_of_the_epoch(tmp_path, kind):
    if kind in STATEFUL:
        pytest.importorskip("torchdata")
    found, last = run(tmp_path, [kind], (3, 2), faults=("1:7", "0:8", "1:15", "1:22"))
    assert found[kind] == [EVERY, EVERY]
    assert len(list(tmp_path.glob("struck-*"))) == 4 and "not exact" not in last.output


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["stream", "subset"])
def test_data_that_shares_itself_out_begins_its_epoch_again(tmp_path, kind):
    found, last = run(tmp_path, [kind, "range"], (2, 3))
    assert Counter(found["range"][0]) == {n: 2 if n < 6 else 3 for n in range(12)}  # It shares nothing out.
    assert found[kind] == [sorted(EVERY + EVERY[:24]), EVERY]
    assert last.output.count("epoch 0 begins again") == 1


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["strided", "accelerate-stateful"])
def test_another_batch_size_and_a_kill_in_its_first_step(tmp_path, kind):
    if kind in STATEFUL:
        pytest.importorskip("torchdata")
    Run(tmp_path, endospore_run(2), kind, "--steps=6", script=SCRIPT).finish()
    last = Run(tmp_path, endospore_run(2), kind, "--batch-size=4", faults=["1:7"], script=SCRIPT).finish()
    assert [*map(sorted, json.loads((tmp_path / f"{kind}.json").read_text()))] == [EVERY, EVERY]
    assert (tmp_path / "struck-1:7").exists() and "not exact" not in last.output
