"""Real workers, really killed. Each run must end bit for bit as a clean one does."""

import os
import random
import signal
import time

import pytest
import torch

import endospore as es
from endospore.cli import main
from endospore.recovery.rpc.control import request
from tests.recovery.runs import EACH_STEP, Run, endospore_run, torchrun, wait_for

ALL = list(range(1, 13))


def kills(*places):
    return [f"{place}:SIGKILL" for place in places]


@pytest.mark.parametrize("count", [10, pytest.param(50, marks=pytest.mark.thorough)])
def test_random_kills_cost_a_step_each_at_most_and_restart_no_survivor(tmp_path, clean, count):
    """Rank 3 is spared. A save is under way at most moments."""
    last, dice, killed = 2 * count, random.Random(2), set()
    arguments = f"--steps={last}", "--save-every=2"

    def kill(rank):
        def victim():
            return next((e["pid"] for e in run.trace("start", rank) if e["pid"] not in killed), None)

        killed.add(pid := wait_for(victim))
        os.kill(pid, signal.SIGKILL)

    # If training outruns the kills, any number of them may fall after its last step.
    flags = EACH_STEP, "--in-run", "--linger", "--max-retries=100"
    with Run(tmp_path, endospore_run(4), *arguments, *flags) as run:
        while len(killed) < count:
            done = run.logged_steps()
            wait_for(lambda done=done: len(run.logged_steps()) > len(done) or last in done)
            time.sleep(dice.uniform(0, 0.06))
            first, second = dice.sample(range(3), 2)
            kill(first)
            if (
                len(killed) < count
                and (kind := dice.choice(["one", "two at once", "in the recovery"])) != "one"
            ):
                time.sleep(0 if kind == "two at once" else dice.uniform(0, 0.25))
                kill(second if kind == "two at once" else dice.choice([first, second]))
        (tmp_path / "leave").touch()
        run.finish()
        assert run.digests() == clean(4, *arguments)
        assert run.most_steps_lost() <= 1
        assert {source for source, _ in run.recoveries()} <= {"live", "snapshot"}
        assert (len(run.trace("start")), len(run.trace("start", 3))) == (4 + count, 1)
        assert es.verify(tmp_path / "run" / f"step-{last}").checksummed


@pytest.mark.parametrize(
    ("flags", "restarts"), [((), [0, 0, 4, 7, 12, 12]), (("--in-run",), [0, 0, 12])], ids=["plain", "job.run"]
)
def test_a_kill_at_each_place_in_the_script(tmp_path, clean, flags, restarts):
    """All restart for a death in the set-up or at the end, and with no `job.run` for one in a call."""
    planned = {
        "0:built:0": ("setup", 0),
        "1:forward:1": ("live", 0),
        "0:backward:2": ("live", 1),
        "1:update:3": ("snapshot", 2),
        "0:call:4": ("snapshot", 3),
        "0:commit:5": ("snapshot", 4),
        "1:update:8": ("snapshot", 7),
        "0:evaluated:8": ("snapshot", 7),
        "0:commit:12": ("snapshot", 11),
        "1:after:0": ("snapshot", 12),
    }
    faults = kills("0:import:0", "1:setup:0", *planned)
    run = Run(tmp_path, endospore_run(2), EACH_STEP, *flags, faults=faults).finish()
    assert run.digests() == clean(2)
    assert run.recoveries() == list(planned.values())
    assert [event["step"] for event in run.events("restart")] == restarts
    assert len(run.trace("start")) <= 2 + len(faults) + 2 * len(restarts)
    assert es.Checkpoints(tmp_path / "run").steps() == [12, 10, 5]


def test_loader_workers_and_a_collective_after_the_update(tmp_path, clean):
    """With the default interval, a death after the update returns to whichever snapshot is newest."""
    arguments = "--loader-workers=2", "--late-collective"
    faults = kills("0:forward:2", "1:update:3", "0:commit:6", "1:backward:9")
    run = Run(tmp_path, endospore_run(2), *arguments, faults=faults).finish()
    assert run.digests() == clean(2, *arguments)
    assert [source == "live" for source, _ in run.recoveries()] == [True, False, False, True]
    assert run.recoveries()[::3] == [("live", 1), ("live", 8)]
    for rank in (0, 1):  # Rank 0 died after step 6 had committed, and before its side effect.
        assert [entry["step"] for entry in run.trace("once", rank)] == ALL
    assert len(run.trace("start")) == 2 + len(faults)


@pytest.mark.parametrize(
    "arguments", [(), pytest.param(("--layout=fsdp",), marks=pytest.mark.thorough)], ids=["ddp", "fsdp"]
)
def test_faults_that_cost_no_worker_and_hangs(tmp_path, clean, arguments):
    faults = ["1:forward:2:nan", "0:forward:3:bad", "1:backward:5:device", "0:forward:6:network"]
    faults += ["1:forward:7:hang", "0:call:8:device", "0:backward:10:SIGSTOP", "1:call:12:network"]
    launcher = endospore_run(2, "--hang-timeout=4")
    run = Run(tmp_path, launcher, *arguments, EACH_STEP, "--in-run", faults=faults).finish()
    assert run.digests() == clean(2, *arguments)
    found = run.events("fault")
    kinds = " ".join(event["kind"] for event in found)
    assert kinds == "bad-step bad-step device collective hang device hang collective"
    assert [event["ranks"] for event in found if event["kind"] == "hang"] == [[1], [0]]
    assert [step for _, step in run.recoveries()] == [1, 2, 4, 5, 6, 7, 9, 11]
    for fault, recovered in zip(found, run.events("recovered"), strict=True):
        assert recovered["duration_s"] > recovered["noticing_s"]
        assert recovered["noticing_s"] > 3 if fault["kind"] == "hang" else recovered["noticing_s"] == 0
    assert len(run.trace("start")) == 4
    assert any(line.startswith("[rank 1]") and "in strikes" in line for line in run.output.splitlines())


@pytest.mark.parametrize("layout", ["ddp", pytest.param("fsdp", marks=pytest.mark.thorough)])
def test_a_bad_step_keeps_the_connections(tmp_path, clean, layout):
    arguments = [f"--layout={layout}"] * (layout != "ddp")
    run = Run(tmp_path, endospore_run(2), *arguments, faults=["1:forward:2:nan", "0:forward:7:nan"]).finish()
    assert run.digests() == clean(2, *arguments)
    assert run.recoveries() == [("live", 1), ("live", 6)]
    assert len({entry["generation"] for entry in run.trace("commit")}) == 1


@pytest.mark.parametrize("layout", ["ddp", pytest.param("fsdp", marks=pytest.mark.thorough)])
def test_records_that_are_completed_beside_the_step_serve_a_replacement(tmp_path, clean, layout):
    arguments = [f"--layout={layout}"] * (layout != "ddp")
    faults = [*kills("1:backward:2", "0:commit:6"), "1:forward:10:nan"]
    run = Run(tmp_path, endospore_run(2), *arguments, "--as-device", EACH_STEP, faults=faults).finish()
    assert run.digests() == clean(2, *arguments)
    assert [event["kind"] for event in run.events("fault")] == ["death", "death", "bad-step"]


def test_a_lost_device_gets_a_replacement_wherever_its_error_surfaces(tmp_path, clean):
    faults = ["1:forward:2:lost", "0:update:3:lost", "1:commit:6:lost", "0:call:8:lost"]
    run = Run(tmp_path, endospore_run(2), EACH_STEP, "--in-run", faults=faults).finish()
    assert run.digests() == clean(2)
    assert [(e["kind"], e["ranks"]) for e in run.events("fault")] == [("death", [r]) for r in (1, 0, 1, 0)]
    assert run.output.count("has lost its device: CUDA error: CUBLAS") == 4


def test_a_device_error_counts_although_another_fault_came_first(tmp_path, clean):
    faults = ["0:commit:2:SIGKILL", "1:backward:3:device", "1:forward:6:SIGKILL", "0:backward:6:device"]
    assert Run(tmp_path, endospore_run(2), faults=faults).finish().digests() == clean(2)


def test_a_fault_in_a_bare_collective_restarts_all_from_the_newest_snapshot(tmp_path, clean):
    arguments, faults = ("--bare-collective", "--no-folder", EACH_STEP), kills("1:commit:3", "0:commit:8")
    run = Run(tmp_path, endospore_run(2), *arguments, faults=faults).finish()
    assert run.digests() == clean(2)
    assert run.output.count("restarting every worker") == 2
    assert run.commits(0) == sorted([*ALL, 3, 8])
    assert not (tmp_path / "run").exists()


def test_a_call_in_the_set_up_that_cannot_be_replayed_costs_a_restart_and_says_so(tmp_path, clean):
    run = Run(tmp_path, endospore_run(2), "--unstorable-call", faults=kills("1:backward:8")).finish()
    assert run.digests() == clean(2)
    assert ["job.call" in event["detail"] for event in run.events("restart")] == [True]
    assert run.logged_steps() == ALL


@pytest.mark.parametrize(
    ("layout", "workers"),
    [
        ("fsdp", 2),
        pytest.param("hsdp", 4, marks=pytest.mark.thorough),
        pytest.param("tp", 2, marks=pytest.mark.thorough),
        pytest.param("zero", 2, marks=pytest.mark.thorough),
        pytest.param("pipeline", 2, marks=pytest.mark.thorough),
        pytest.param("looped", 2, marks=pytest.mark.thorough),
        ("plain", 1),
        pytest.param("compiled", 2, marks=pytest.mark.thorough),
    ],
)
def test_other_layouts_redo_at_most_one_step_a_kill(tmp_path, clean, layout, workers):
    last = workers - 1
    faults = kills("0:built:0", f"{last}:forward:2", "0:update:3", f"{last}:call:4", "0:commit:6")
    faults += [f"{last}:forward:9:nan", "0:backward:10:device"]
    run = Run(tmp_path, endospore_run(workers), f"--layout={layout}", EACH_STEP, faults=faults).finish()
    assert run.digests() == clean(workers, f"--layout={layout}")
    assert run.most_steps_lost() <= 1
    before_update = "live" if layout in ("hsdp", "compiled") else "snapshot"
    sources, steps = zip(*run.recoveries(), strict=True)
    assert sources == ("setup", before_update, "snapshot", "snapshot", "snapshot", "live", before_update)
    assert steps[2:] == (2, 3, 5, 8, 9)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_kills_under_nccl(tmp_path, layout):
    launcher = endospore_run(min(2, torch.cuda.device_count()))
    faults = kills("0:forward:2", "0:update:6", "0:call:8")
    undisturbed = Run(tmp_path / "clean", launcher, f"--layout={layout}", gpu=True).finish()
    run = Run(tmp_path / "killed", launcher, f"--layout={layout}", faults=faults, gpu=True).finish()
    assert run.digests() == undisturbed.digests() != {}


@pytest.mark.thorough
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_a_spent_budget_and_a_stop_both_save_the_last_step(tmp_path, clean, layout):
    arguments = () if layout == "ddp" else (f"--layout={layout}",)
    faults = ["1:backward:4:SIGKILL", "1:forward:7:SIGTERM"]

    def start():
        return Run(tmp_path, endospore_run(2, "--max-restarts=0"), *arguments, EACH_STEP, faults=faults)

    assert "--max-restarts" in start().finish(1).output
    assert es.Checkpoints(tmp_path / "run").steps() == [3]
    assert not start().finish(75).digests()
    assert es.Checkpoints(tmp_path / "run").steps()[0] == 7
    run = start().finish()
    assert run.digests() == clean(2, *arguments)
    assert run.commits(0) == ALL


@pytest.mark.parametrize(
    ("arguments", "planned"),
    [
        ((), {"1:backward:2": 1, "0:backward:4": 3, "0:update:7": 5, "1:call:12": 11}),
        pytest.param(("--layout=fsdp",), {"1:backward:4": 2, "0:backward:8": 6}, marks=pytest.mark.thorough),
    ],
    ids=["ddp", "fsdp"],
)
def test_torchrun_resumes_from_a_last_breath_whichever_rank_dies(tmp_path, clean, arguments, planned):
    """A live replica saves the last step. Else a survivor reads the dead rank's share of a snapshot."""
    launcher, flags = (
        torchrun(2, f"--max-restarts={len(planned)}"),
        ("--snapshot-every=2", "--save-every=100"),
    )
    run = Run(tmp_path, launcher, *arguments, *flags, faults=kills(*planned)).finish()
    assert run.digests() == clean(2, *arguments)
    assert [event["step"] for event in run.events("restored")] == list(planned.values())


def test_plain_python_resumes_exactly_past_a_damaged_checkpoint(tmp_path, clean):
    arguments, faults = ("--layout=plain",), kills("0:backward:12")
    Run(tmp_path, [], *arguments, "--save-every=2", faults=faults).finish(-signal.SIGKILL)
    newest, older = es.Checkpoints(tmp_path / "run").steps()[:2]
    shard = next((tmp_path / "run" / f"step-{newest}").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"\xff")
    run = Run(tmp_path, [], *arguments, faults=faults).finish()
    assert run.digests() == clean(1, *arguments)
    assert [event["step"] for event in run.events("restored")] == [older]
    assert f"skipping step {newest}" in run.output


def test_a_run_is_steered_through_its_socket_and_refuses_a_second_job(tmp_path):
    folder = tmp_path / "run"
    with Run(tmp_path, endospore_run(2), "--steps=100000", "--save-every=100000") as run:
        wait_for(run.logged_steps)
        assert (folder / "control.sock").stat().st_mode & 0o777 == 0o600
        assert main(["pause", str(folder)]) == main(["save", str(folder)]) == 0
        held = request(folder, "status")
        assert (held["state"], held["saved_step"]) == ("paused", held["step"])
        with pytest.raises(es.LockedError):
            es.Job(folder)
        os.kill(held["pids"][0], signal.SIGKILL)
        wait_for(lambda: run.events("recovered"))
        assert run.logged_steps()[-1] == held["step"]
        assert main(["resume", str(folder)]) == 0
        wait_for(lambda: run.logged_steps()[-1] > held["step"])
        assert main(["stop", str(folder)]) == 0
        run.finish(75)
    assert es.Checkpoints(folder).steps()[0] == run.logged_steps()[-1]
    assert main(["status", str(folder)]) == 0
    assert main(["pause", str(folder)]) == main(["status", str(tmp_path)]) == 1
