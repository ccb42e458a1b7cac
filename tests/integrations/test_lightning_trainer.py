"""An unedited Lightning script under the launcher, beside the same script under torchrun.

On each rank an epoch has 7 batches, in steps of 2, 2, 2 and 1.
"""

import functools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from endospore.events import EventReader
from tests.recovery.runs import Run, endospore_run, lose_the_head, torchrun

SCRIPT = Path(__file__).with_name("stock_lightning.py")
IMPORTS = "lightning.pytorch", "endospore.integrations.lightning.attachment"
ATTACHED = "endospore: attached to Lightning's Trainer"


def start(folder, launcher, *habits, faults=(), script=SCRIPT):
    arguments = (f"--set={habit}" if "=" in habit else f"--with={habit}" for habit in habits)
    return Run(folder, launcher, *arguments, faults=faults, script=script, imports=IMPORTS)


def ours(workers=2, *flags):
    return endospore_run(workers, *flags or ["--max-restarts=20"])


def outcomes(folder):
    found = [json.loads(path.read_text()) for path in sorted(folder.glob("outcome-*.json"))]
    assert found
    return found


def events(folder, name, version=0):
    reader = EventReader(folder / f"out/logs/version_{version}/_endospore")
    return [event for event in reader.read() if event["event"] == name]


def batches(folder, rank):
    """Each batch that a rank began, with its process."""
    return [tuple(map(int, line.split())) for line in (folder / f"batches-{rank}").read_text().splitlines()]


def assert_struck(run, faults):
    assert {path.name.removeprefix("struck-") for path in run.folder.glob("struck-*")} >= set(faults)
    assert run.output.count(ATTACHED) == 1
    assert "not exact" not in run.output


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    @functools.cache
    def run(workers, *habits):
        return outcomes(start(tmp_path_factory.mktemp("stock"), torchrun(workers), *habits).finish().folder)

    return run


def test_kills_anywhere_end_as_an_undisturbed_stock_run(tmp_path, stock):
    faults = [
        "1:forward:4:SIGKILL",
        "0:validation:7:SIGKILL",
        "0:forward:10:nan",
        "1:after:13:SIGKILL",
        "0:save:14:SIGKILL",
    ]
    run = start(tmp_path, ours(), "validate", "test", faults=faults).finish()
    assert outcomes(tmp_path) == stock(2, "validate", "test")
    assert_struck(run, faults)
    first = events(tmp_path, "recovered")[0]
    assert (first["source"], first["steps_lost"]) == ("live", 0)
    survivor = batches(tmp_path, 0)[:9]
    assert [number for number, _ in survivor] == [1, 2, 3, 4, 3, 4, 5, 6, 7]
    assert len({pid for _, pid in survivor}) == 1
    assert len({pid for _, pid in batches(tmp_path, 1)}) == 3


def test_a_stop_leaves_what_the_stock_trainer_resumes(tmp_path):
    start(tmp_path, ours(1), faults=["0:forward:10:SIGTERM"]).finish(75)
    checkpoint = torch.load(tmp_path / "out/saves/last.ckpt")
    assert (checkpoint["global_step"], checkpoint["epoch"], checkpoint["hyper_parameters"]) == (
        6,
        1,
        {"lr": 0.05},
    )
    assert not list(tmp_path.rglob("step-*"))
    start(tmp_path, torchrun(1)).finish()
    assert [number for number, _ in batches(tmp_path, 0)] == list(range(1, 22))
    assert outcomes(tmp_path)[0]["steps"] == [12, 3] and outcomes(tmp_path)[0]["attributes"][-1] == 21


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("workers", "habits", "faults"),
    [
        (1, [], ["0:forward:4", "0:validation:7", "0:save:14", "0:after:18"]),
        (1, ["extras"], ["0:forward:1", "0:save:3", "0:forward:9", "0:validation:14", "0:after:20"]),
        (2, ["extras", "workers"], ["0:save:6", "1:forward:8", "1:validation:14"]),
        (2, ["impatient", "max_epochs=9"], ["0:epoch:14", "0:save:21"]),
        (2, ["twice"], ["0:forward:4", "1:forward:24"]),
        (2, ["persistent"], ["0:forward:1", "1:forward:4", "0:validation:7", "1:forward:11", "0:epoch:14"]),
        (1, ["generator"], ["0:forward:1", "0:forward:5", "0:validation:14", "0:forward:15"]),
        (2, ["old-name"], ["0:forward:9"]),
        (2, ["fsdp"], ["1:forward:4", "0:validation:7", "0:after:11"]),
        (2, ["fsdp", "sharded"], ["1:forward:9", "0:epoch:14"]),
        (2, ["manual"], ["1:forward:1", "0:after:9", "1:epoch:14"]),
        (2, ["workers", "limit_train_batches=5"], ["0:forward:4", "1:forward:8", "0:validation:10"]),
        (2, ["stream", "max_steps=10"], ["0:forward:2", "1:forward:7", "0:after:11"]),
        (2, ["two", "val_check_interval=3"], ["0:validation:3", "1:forward:4", "1:forward:11", "0:save:13"]),
        (2, ["reload", "max_epochs=4"], ["0:forward:10", "1:validation:21", "0:forward:25"]),
        (2, ["check_val_every_n_epoch=2", "num_sanity_val_steps=0"], ["0:forward:3", "1:forward:17"]),
        (2, ["test", "precision='bf16-mixed'", "gradient_clip_val=0.1"], ["1:forward:9", "0:test:21"]),
    ],
    ids=str,
)
def test_other_habits_recover_too(tmp_path, stock, workers, habits, faults):
    faults = [f"{fault}:SIGKILL" for fault in faults]
    run = start(tmp_path, ours(workers), *habits, faults=faults).finish()
    assert outcomes(tmp_path) == stock(workers, *habits)
    assert_struck(run, faults)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "habits", [["workers"], ["max_steps=20", "max_epochs=4"], ["val_check_interval=4"]], ids=str
)
def test_a_fit_that_resumed_by_itself_recovers_once_its_checkpoint_is_replaced(tmp_path, habits):
    faults = ["0:forward:9:SIGKILL", "1:forward:17:SIGKILL", "0:forward:19:SIGKILL"]
    for name, launcher in (("stock", torchrun(2)), ("ours", ours())):
        start(tmp_path / name, torchrun(2), *habits, "max_epochs=1").finish()
        run = start(tmp_path / name, launcher, *habits, faults=faults * (name == "ours")).finish()
    assert outcomes(tmp_path / "ours") == outcomes(tmp_path / "stock")
    assert_struck(run, faults)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("launcher", "habits", "fault", "name", "step"),
    [
        (ours(2, "--max-restarts=0"), [], "1:forward:10:SIGKILL", "last.ckpt", 5),
        (ours(2, "--max-restarts=0"), ["fsdp"], "1:forward:8:SIGKILL", "last.ckpt", 4),
        (ours(2, "--max-restarts=0"), ["hooked"], "1:forward:10:SIGKILL", "rescued-step=5.ckpt", 5),
        (ours(), ["hooked"], "1:forward:10:SIGTERM", "last.ckpt", 6),
        (ours(), ["fsdp", "sharded"], "1:forward:10:SIGTERM", "last-v1.ckpt", 6),
        (ours(), ["manual"], "1:forward:14:SIGTERM", "last.ckpt", 28),
        (torchrun(2), ["explicit"], "1:forward:10:raise", "last.ckpt", 5),
    ],
    ids=["kill", "fsdp", "hooks", "hooks-stop", "sharded", "epoch-end", "torchrun"],
)
def test_an_ending_leaves_a_stock_checkpoint(tmp_path, launcher, habits, fault, name, step):
    start(tmp_path, launcher, *habits, faults=[fault]).finish(75 if fault.endswith("TERM") else 1)
    assert torch.load(tmp_path / "out/saves" / name)["global_step"] == step
    start(tmp_path, torchrun(2), *set(habits) - {"explicit"}).finish()
    assert outcomes(tmp_path)[0]["steps"] == [42 if "manual" in habits else 12, 3]


@pytest.mark.thorough
@pytest.mark.parametrize("workers", [1, 2])
def test_a_stop_in_an_epochs_last_step_waits_for_the_epochs_end(tmp_path, stock, workers):
    faults = [f"{workers - 1}:forward:7:SIGTERM", "0:epoch:7:SIGTERM"]  # The second shows that the hook ran.
    assert_struck(start(tmp_path, ours(workers), faults=faults).finish(75), faults)
    assert torch.load(tmp_path / "out/saves/last.ckpt")["global_step"] == 4
    start(tmp_path, ours(workers)).finish()
    for resumed, undisturbed in zip(outcomes(tmp_path), stock(workers), strict=True):
        for name in ("weights", "steps", "rates", "best"):
            assert resumed[name] == undisturbed[name]


@pytest.mark.thorough
@pytest.mark.parametrize("batch", [4, 10, 14])
def test_a_stop_and_a_resume_end_with_an_undisturbed_runs_weights(tmp_path, stock, batch):
    faults = [f"0:forward:{batch}:SIGTERM"]
    assert_struck(start(tmp_path, ours(1), faults=faults).finish(75), faults)
    start(tmp_path, ours(1)).finish()
    assert outcomes(tmp_path)[0]["weights"] == stock(1)[0]["weights"]


@pytest.mark.thorough
def test_last_resumes_a_rescued_checkpoint_with_no_step_lost(tmp_path, stock):
    faults = ["1:forward:10:SIGKILL"]
    longer = "max_epochs=4", "max_steps=13"  # The second start's own limits must hold.
    start(tmp_path, ours(2, "--max-restarts=0"), "hooked", *longer, faults=faults).finish(1)
    assert torch.load(tmp_path / "out/saves/rescued-step=5.ckpt")["global_step"] == 5
    start(tmp_path, ours(2), "hooked").finish()
    assert events(tmp_path, "step", version=1)[0]["step"] == 6
    for resumed, undisturbed in zip(outcomes(tmp_path), stock(2), strict=True):
        for name in ("weights", "steps", "rates", "attributes", "best"):
            assert resumed[name] == undisturbed[name]


@pytest.mark.thorough
@pytest.mark.parametrize("sizes", [(2, 1), (1, 2), (2, 2)], ids=str)
@pytest.mark.parametrize("ending", ["rescued", "last breath", "stop", "hooked stop"])
def test_the_epoch_ends_with_each_sample_once(tmp_path, ending, sizes):
    habits = "numbered", "max_epochs=2", *["hooked"] * (ending in ("rescued", "hooked stop"))
    is_stop, last = ending.endswith("stop"), sizes[0] - 1
    fault = f"{last}:forward:4:SIGTERM" if is_stop else f"{last}:forward:5:{'SIGKILL' if last else 'raise'}"
    start(tmp_path, ours(sizes[0], "--max-restarts=0"), *habits, faults=[fault]).finish(75 if is_stop else 1)
    name = "rescued-step=2.ckpt" if ending == "rescued" else "last.ckpt"
    assert torch.load(tmp_path / "out/saves" / name)["global_step"] == 2
    before = [row for row in map(json.loads, (tmp_path / "samples").read_text().splitlines()) if row[0] < 2]
    (tmp_path / "samples").unlink()
    run = start(tmp_path, ours(sizes[1]), *habits, faults=[f"{sizes[1] - 1}:forward:6:SIGKILL"]).finish()
    rows = [
        *before,
        *map(json.loads, {*(tmp_path / "samples").read_text().splitlines()}),
    ]  # Redone ones once.
    for epoch in range(2):
        assert sorted(sample for _, at, batch in rows if at == epoch for sample in batch) == [*range(24)]
    assert_struck(run, [f"{sizes[1] - 1}:forward:6:SIGKILL"])
    assert len(outcomes(tmp_path)[0]["best"]) == 2


@pytest.mark.thorough
def test_an_exported_checkpoint_is_what_the_trainer_would_write(tmp_path):
    saved = []
    for habit in ("plain", "hooked"):  # With hooks, the workers write it through Lightning.
        start(tmp_path / habit, ours(1), habit, faults=["0:forward:10:SIGTERM"]).finish(75)
        checkpoint = torch.load(tmp_path / habit / "out/saves/last.ckpt")
        checkpoint["state_dict"] = dict(checkpoint["state_dict"])
        saved.append({k: repr(v).replace(f"/{habit}/", "") for k, v in checkpoint.items() if k != "mine"})
    assert saved[0] == saved[1]


@pytest.mark.thorough
def test_a_hang_is_cut_short_and_a_bad_batch_is_skipped(tmp_path):
    faults = ["1:forward:3:hang", "0:forward:10:poison", "0:forward:21:poison"]
    run = start(tmp_path, ours(2, "--max-restarts=2", "--hang-timeout=10"), faults=faults).finish()
    assert_struck(run, faults[:1])
    first = outcomes(tmp_path)[0]
    assert first["steps"] == [11, 3] and sum(bool(row["val_loss"]) for row in first["rows"]) == 3
    assert all(torch.tensor(weight).isfinite().all() for weight in first["weights"].values())


@pytest.mark.thorough
def test_our_trainer_is_the_same_under_either_launcher(tmp_path, stock):
    start(tmp_path / "torchrun", torchrun(2), "explicit", faults=["0:forward:4:nan"]).finish()
    run = start(tmp_path / "ours", ours(), "explicit", faults=["0:forward:4:SIGKILL"]).finish()
    assert outcomes(tmp_path / "torchrun") == outcomes(tmp_path / "ours") == stock(2)
    assert_struck(run, ["0:forward:4:SIGKILL"])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("workers", "habit", "reason"),
    [(1, "strategy='ddp_fork'", "starts workers of its own"), (2, "static", "static_graph=True")],
)
def test_what_cannot_be_attached_to_runs_and_is_told_why(tmp_path, workers, habit, reason):
    output = (
        start(tmp_path, ours(workers), habit, "max_epochs=1", "accumulate_grad_batches=1").finish().output
    )
    assert output.count("endospore: not attached") == 1 and reason in output
    assert not list(tmp_path.rglob("_endospore"))


@pytest.mark.thorough
def test_status_report_and_drill(tmp_path):
    start(tmp_path, ours(), "max_epochs=1").finish()
    for command in (["status"], ["report", "--out", tmp_path / "report.html"]):
        subprocess.run([sys.executable, "-m", "endospore", *command, tmp_path / "out"], check=True)
    flags = "--steps=8", "--at=3", "--together", "--fault=kill", "--fault=kill-validation", "--fault=stop"
    before = sorted((tmp_path / "out/saves").iterdir())
    start(tmp_path, ["-m", "endospore", "drill", "--nproc-per-node=2", *flags]).finish()
    assert sorted((tmp_path / "out/saves").iterdir()) == before


@pytest.mark.thorough
def test_the_head_of_two_nodes_is_lost(tmp_path, stock):
    def node(launcher):
        return start(tmp_path, launcher, "validate", "test", "num_nodes=2", "devices=1", faults=[fault])

    fault = "0:forward:10:SIGSTOP"
    lose_the_head(node, tmp_path / f"struck-{fault}")
    assert outcomes(tmp_path) == stock(2, "validate", "test") and len(events(tmp_path, "new-head")) == 1
    assert [len({pid for _, pid in batches(tmp_path, rank)}) for rank in (0, 1)] == [2, 1]
