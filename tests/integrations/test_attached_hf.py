"""An unedited Hugging Face script under `endospore run`, beside the same script under torchrun."""

import functools
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from endospore.events import EventReader
from endospore.report import read_run_log
from tests.recovery.runs import Run, endospore_run, lose_the_head, torchrun, wait_for

SCRIPT = Path(__file__).with_name("stock_hf.py")
KILLS = ["1:forward:3:SIGKILL", "0:update:6:SIGKILL", "1:evaluation:8:SIGKILL", "0:save:12:SIGKILL"]
LAUNCHER = endospore_run(2)
IMPORTS = "transformers.trainer", "transformers.models.llama.modeling_llama"
thorough = pytest.mark.thorough


def start(folder, launcher, kind, *arguments, faults=(), status=0):
    run = Run(
        folder, launcher, f"--kind={kind}", *arguments, faults=faults, script=SCRIPT, imports=IMPORTS
    ).finish(status)
    assert all((folder / f"struck-{fault}").exists() for fault in faults), run.output
    return run


def outcome(folder):
    return json.loads((folder / "outcome.json").read_text())


def events(folder, name):
    return [event for event in EventReader(folder / "out/_endospore").read() if event["event"] == name]


def steps(folder, rank):
    """Each step that a rank began, with its process."""
    return [tuple(map(int, line.split())) for line in (folder / f"steps-{rank}").read_text().splitlines()]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    @functools.cache
    def run(kind, *arguments):
        return outcome(start(tmp_path_factory.mktemp("stock"), torchrun(2), kind, *arguments).folder)

    return run


@pytest.mark.parametrize(
    "kind", ["trainer", pytest.param("sft", marks=thorough), pytest.param("fsdp", marks=thorough)]
)
def test_kills_anywhere_end_as_an_undisturbed_stock_run(tmp_path, stock, kind):
    run = start(tmp_path, LAUNCHER, kind, faults=KILLS)
    assert outcome(tmp_path) == stock(kind)
    assert run.output.count("attached to transformers.Trainer") == 1
    recoveries = events(tmp_path, "recovered")
    assert [event["exact"] for event in recoveries] == [True] * 4 and not events(tmp_path, "restart")
    assert [len({pid for _, pid in steps(tmp_path, rank)}) for rank in (0, 1)] == [3, 3]
    if kind != "fsdp":
        assert (recoveries[0]["source"], recoveries[0]["step"], recoveries[0]["steps_lost"]) == ("live", 2, 0)
    assert read_run_log(tmp_path / "out").metrics["loss"].values
    status = [sys.executable, "-m", "endospore", "status", "--json", tmp_path / "out"]
    assert json.loads(subprocess.check_output(status, timeout=60))["state"] == "finished"


@thorough
def test_a_model_that_was_sharded_as_it_was_loaded(tmp_path, stock):
    start(tmp_path, LAUNCHER, "sharded", faults=KILLS[:2])
    assert outcome(tmp_path) == stock("sharded")


@thorough
def test_a_hang_a_bad_step_and_a_fault_at_an_epochs_end(tmp_path, stock):
    by_epoch = [f"--set={name}_strategy='epoch'" for name in ("eval", "save", "logging")]
    faults = ["0:backward:2:nan", "1:backward:2:nan", "1:evaluation:6:SIGKILL", "0:forward:9:hang"]
    start(tmp_path, [*LAUNCHER, "--hang-timeout=8"], "trainer", *by_epoch, faults=faults)
    assert outcome(tmp_path) == stock("trainer", *by_epoch)
    assert [event["kind"] for event in events(tmp_path, "fault")] == ["bad-step", "death", "hang"]


@thorough
@pytest.mark.parametrize(
    ("kind", "launcher"), [("trainer", LAUNCHER), ("fsdp", LAUNCHER), ("explicit", torchrun(2))]
)
def test_a_stop_and_a_last_breath_are_checkpoints_that_the_script_resumes(tmp_path, stock, kind, launcher):
    stopped = 75 if launcher is LAUNCHER else 1
    start(tmp_path, launcher, kind, faults=["0:forward:5:SIGTERM"], status=stopped)
    assert (tmp_path / "out/checkpoint-5/trainer_state.json").exists()
    if launcher is LAUNCHER:
        start(tmp_path, launcher, kind, faults=["1:forward:11:raise"], status=1)
    else:
        start(tmp_path, launcher, kind, faults=["0:forward:11:SIGKILL"], status=1)
    start(tmp_path, launcher, kind, faults=["1:forward:14:SIGKILL"] * (launcher is LAUNCHER))
    assert outcome(tmp_path)["weights"] == stock("fsdp" if kind == "fsdp" else "trainer")["weights"]
    if kind != "fsdp":
        assert [step for step, _ in steps(tmp_path, 1)][:13] == [*range(1, 12), 11, 12]


@thorough
def test_the_script_resumes_what_a_killed_launcher_left(tmp_path, stock):
    with Run(
        tmp_path, LAUNCHER, "--kind=trainer", faults=["0:forward:4:hang"], script=SCRIPT, imports=IMPORTS
    ) as run:
        wait_for((tmp_path / "struck-0:forward:4:hang").exists)
    start(tmp_path, LAUNCHER, "trainer", faults=["0:forward:4:hang"])  # The same command, at once.
    (saved,) = [event["step"] for event in events(tmp_path, "last-breath")]
    assert f"can resume from {tmp_path}/out/checkpoint-{saved}" in run.output
    assert [step for step, _ in steps(tmp_path, 0)] == [1, 2, 3, 4, *range(saved + 1, 19)]
    assert outcome(tmp_path)["weights"] == stock("trainer")["weights"]


@thorough
@pytest.mark.parametrize("kind", ["sft", "fsdp"])
def test_the_stock_trainer_resumes_what_a_stop_wrote(tmp_path, stock, kind):
    start(tmp_path, LAUNCHER, kind, faults=["0:forward:6:SIGTERM"], status=75)
    start(tmp_path, torchrun(2), kind)
    assert [step for step, _ in steps(tmp_path, 0)] == list(range(1, 19))
    assert outcome(tmp_path)["weights"] == stock(kind)["weights"]


@thorough
def test_a_stream_with_workers_in_mixed_precision_and_a_kill_after_the_training(tmp_path, stock):
    settings = {
        "max_steps": 14,
        "dataloader_num_workers": 1,
        "bf16": True,
        "eval_on_start": True,
        "disable_tqdm": False,
        "report_to": ["tensorboard"],
        "lr_scheduler_type": "reduce_lr_on_plateau",
    }
    options = [f"--set={name}={value!r}" for name, value in settings.items()]
    start(
        tmp_path,
        LAUNCHER,
        "stream",
        *options,
        faults=["0:forward:9:SIGKILL", "1:final-evaluation:14:SIGKILL"],
    )
    assert outcome(tmp_path) == stock("stream", *options)
    assert [step for step, _ in steps(tmp_path, 1)] == [*range(1, 10), *range(9, 15)]


@thorough
@pytest.mark.parametrize(("kind", "restarts"), [("twice", 0), ("twice-saving", 1)])
def test_a_kill_in_a_second_training(tmp_path, stock, kind, restarts):
    options = "--set=num_train_epochs=1", "--set=save_strategy='no'", "--set=load_best_model_at_end=False"
    start(tmp_path, LAUNCHER, kind, *options, faults=["0:second-forward:3:SIGKILL"])
    assert outcome(tmp_path) | {"files": []} == stock(kind, *options)  # A restart leaves a last breath.
    assert len(events(tmp_path, "restart")) == restarts


@thorough
def test_with_standby_a_spare_has_run_the_script_up_to_train(tmp_path, stock):
    launcher = [*LAUNCHER, "--standby"]
    with Run(tmp_path, launcher, faults=["0:forward:3:await-spare"], script=SCRIPT, cold=True) as run:
        spare = int(
            wait_for(
                lambda: (tmp_path / "set-up-0").exists() and (tmp_path / "set-up-0").read_text().split()[1:]
            )[0]
        )
        run.finish()
    assert outcome(tmp_path) == stock("trainer") and steps(tmp_path, 0)[-1] == (18, spare)


@thorough
def test_no_attach_leaves_the_trainer_alone(tmp_path):
    run = start(tmp_path, [*LAUNCHER, "--no-attach"], "trainer", faults=KILLS[:1])
    assert "attached" not in run.output and not (tmp_path / "out/_endospore").exists()
    assert [step for step, _ in steps(tmp_path, 0)][:4] == [1, 2, 3, 1]


@thorough
@pytest.mark.timeout(900)
def test_a_drill_finds_the_script_exact(tmp_path):
    command = [sys.executable, "-m", "endospore", "drill", "--nproc-per-node=2", "--together"]
    done = subprocess.run(
        [*command, *(f"--fault={name}" for name in ("kill", "nan", "stop")), SCRIPT, tmp_path],
        capture_output=True,
        timeout=800,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert not any((tmp_path / "out").iterdir())


@thorough
def test_the_head_of_two_nodes_is_lost(tmp_path, stock):
    def node(launcher):
        return Run(tmp_path, launcher, "--kind=trainer", faults=[fault], script=SCRIPT, imports=IMPORTS)

    fault = "0:forward:7:SIGSTOP"
    lose_the_head(node, tmp_path / f"struck-{fault}")
    assert outcome(tmp_path) == stock("trainer") and len(events(tmp_path, "new-head")) == 1
    assert [len({pid for _, pid in steps(tmp_path, rank)}) for rank in (0, 1)] == [2, 1]


@thorough
@pytest.mark.parametrize(("before", "after", "batch"), [(2, 1, 2), (1, 2, 2), (1, 1, 4)])
def test_another_world_size_ends_with_each_sample_once_an_epoch(tmp_path, before, after, batch):
    settings = "--set=num_train_epochs=2", "--set=load_best_model_at_end=False"
    start(tmp_path, endospore_run(before), "trainer", *settings, faults=["0:forward:3:SIGTERM"], status=75)
    settings += (f"--set=per_device_train_batch_size={batch}",)
    start(tmp_path, endospore_run(after), "trainer", *settings, faults=[f"{after - 1}:forward:4:SIGKILL"])
    lines = {*(tmp_path / "samples").read_text().splitlines()}  # A step that is redone counts once.
    assert [*Counter(line.partition(" ")[2] for line in lines).values()] == [2] * 44
    last = max(int(line.partition(" ")[0]) for line in lines) + 1
    state = json.loads((tmp_path / f"out/checkpoint-{last}/trainer_state.json").read_text())
    assert state["max_steps"] == last and state["epoch"] > 1.9
