"""SIGKILL to a launcher, whose fork server then saves the newest snapshot."""

import contextlib
import os
import shutil
import signal
import time
from pathlib import Path

import pytest

import endospore as es
from endospore.recovery.runtime.run_folder import LAST_BREATH_LOCK, last_breath_lock
from endospore.storage.locate import locate
from endospore.storage.location import LOCK_NAME
from tests.recovery.runs import EACH_STEP, Run, endospore_run, free_port, is_alive, wait_for

NEVER_SAVE = "--save-every=100"


def fork_server_at_hold(run):
    """Wait for the script's planned `hold` in step 4, and return the process that forked its workers."""
    wait_for((run.folder / "fault-0").exists)
    if (run.folder / "run").exists():
        wait_for(lambda: 3 in run.logged_steps())
    worker = run.trace("start", 0)[-1]["pid"]
    return int(Path(f"/proc/{worker}/stat").read_text().rpartition(") ")[2].split()[1])


def start(folder, *arguments, flags=(), workers=2):
    launcher = endospore_run(workers, *flags)
    return Run(folder, launcher, EACH_STEP, NEVER_SAVE, *arguments, faults=["0:backward:4:hold"])


@contextlib.contextmanager
def stopped_as_it_writes(run):
    """Kill the launcher, and stop its fork server once that has shown that it is going to write."""
    server, lock = fork_server_at_hold(run), run.folder / "run" / LAST_BREATH_LOCK
    (run.folder / "run" / LOCK_NAME).unlink()
    with es.Checkpoints(run.folder / "run") as series:
        series.lock()  # So that it cannot be done before it is stopped.
        run.process.kill()
        wait_for(lambda: lock.exists() and lock.read_text())
        wait_for(lambda: not any(is_alive(entry["pid"]) for entry in run.trace("start")))
        os.kill(server, signal.SIGSTOP)
        wait_for(lambda: Path(f"/proc/{server}/stat").read_text().rpartition(") ")[2][0] == "T")
    try:
        yield
    finally:
        os.kill(server, signal.SIGCONT)
    wait_for(lambda: not is_alive(server))


@pytest.mark.parametrize("layout", [(), pytest.param(("--layout=fsdp",), marks=pytest.mark.thorough)])
def test_a_run_that_starts_at_once_waits_for_the_last_breath_and_loses_no_step(tmp_path, clean, layout):
    with start(tmp_path, *layout) as killed, contextlib.ExitStack() as stack:
        with stopped_as_it_writes(killed):
            again = stack.enter_context(Run(tmp_path, endospore_run(2), *layout))
            wait_for(lambda: "waiting for the last-breath checkpoint" in again.output)
            assert es.Checkpoints(tmp_path / "run").steps() == []
        assert again.finish().digests() == clean(2, *layout)
    assert "the launcher has died. Step 3 is saved" in killed.output
    assert [event["step"] for name in ("last-breath", "restored") for event in again.events(name)] == [3, 3]
    assert again.commits(0) == again.commits(1) == [*range(1, 13)]
    assert not (tmp_path / "run" / LAST_BREATH_LOCK).exists()


@pytest.mark.thorough
def test_the_same_command_waits_before_its_script_can_look_for_checkpoints(tmp_path, clean):
    with start(tmp_path) as killed, contextlib.ExitStack() as stack:
        with stopped_as_it_writes(killed):
            again = stack.enter_context(start(tmp_path))
            wait_for(lambda: "this command's last run" in again.output)
            assert len(again.trace("start")) == 2
        assert again.finish().digests() == clean(2)
    assert again.commits(0) == [*range(1, 13)] and "of the run before" not in again.output


@pytest.mark.thorough
def test_a_rank_that_looks_for_checkpoints_while_rank_0_waits_does_not_have_the_run_start_over(tmp_path):
    (script := tmp_path / "no_collective.py").write_text(
        "import sys, time, torch, endospore as es\n"
        "job = es.Job(sys.argv[1] + '/run')\n"
        "job.protect(model=torch.nn.Linear(1, 1))\n"
        "print('at the loop')\n"
        "for step in job.steps(range(3)):\n    with step: print('step', step.number)\n"
    )
    Run(tmp_path, endospore_run(2), script=script).finish()
    (saved := tmp_path / "run" / "step-3").rename(tmp_path / "aside")
    with contextlib.ExitStack() as stack:
        with last_breath_lock(locate(tmp_path / "run"), wait_s=0):
            again = stack.enter_context(Run(tmp_path, endospore_run(2), script=script))
            wait_for(lambda: "[rank 1] at the loop" in again.output)
            time.sleep(2)  # Nothing shows that it has looked.
            (tmp_path / "aside").rename(saved)
        assert "] step 1" not in again.finish().output
    assert [event["step"] for event in again.events("restored")] == [3]


@pytest.mark.thorough
@pytest.mark.parametrize("delay", range(2))
def test_a_kill_at_any_moment_costs_one_step_at_most(tmp_path, clean, delay):
    arguments = "--layout=fsdp", "--steps=60"
    with Run(tmp_path, endospore_run(2), *arguments, EACH_STEP, cold=not delay) as killed:
        wait_for(lambda: len(killed.logged_steps()) > 2 + delay)
    finished = min(killed.commits(rank)[-1] for rank in range(2))
    again = Run(tmp_path, endospore_run(2), *arguments).finish()
    assert again.digests() == clean(2, *arguments)
    assert finished - 1 <= again.events("restored")[0]["step"] < 60


@pytest.mark.thorough
def test_a_wait_for_storage_keeps_the_fork_server_no_longer_than_the_grace_period(tmp_path):
    with start(tmp_path, flags=["--grace-period=1"], workers=1) as run:
        server = fork_server_at_hold(run)
        with last_breath_lock(locate(tmp_path / "run"), wait_s=0):  # It would wait for 2 s, and then say so.
            run.process.kill()
            wait_for(lambda: not is_alive(server))
    assert "the launcher has died" not in run.output and not is_alive(run.trace("start")[0]["pid"])


@pytest.mark.thorough
@pytest.mark.parametrize("case", ["deleted", "taken", "no folder", "Ctrl-C twice"])
def test_nothing_is_written_where_it_is_not_wanted(tmp_path, case):
    with start(tmp_path, *["--no-folder"] * (case == "no folder"), workers=1) as run:
        server, folder = fork_server_at_hold(run), tmp_path / "run"
        with es.Checkpoints(folder) as other:
            if case == "deleted":
                shutil.rmtree(folder)
            elif case == "taken":
                (folder / LOCK_NAME).unlink()
                other.lock()
            if case == "Ctrl-C twice":
                run.process.send_signal(signal.SIGINT)
                wait_for(lambda: "Ctrl-C again" in run.output)
                run.process.send_signal(signal.SIGINT)
                run.finish(130)
            run.process.kill()
            wait_for(lambda: not is_alive(server))
    assert not list(folder.glob("step-*")) and "Traceback" not in run.output
    assert folder.exists() == (case in ("taken", "Ctrl-C twice"))
    assert ("another writer is using this folder" in run.output) == (case == "taken")


@pytest.mark.thorough
@pytest.mark.parametrize("nodes", [1, 2])
def test_of_many_launchers_only_one_that_has_every_rank_writes(tmp_path, nodes):
    flags = f"--nnodes={nodes}:2", f"--master-port={free_port()}", "--rdzv-conf=last_call_timeout=0"
    with contextlib.ExitStack() as stack:
        runs = [
            stack.enter_context(start(tmp_path, flags=[*flags, f"--node-rank={rank}"], workers=1))
            for rank in range(nodes)
        ]
        server = fork_server_at_hold(runs[0])
        runs[0].process.kill()
        wait_for(lambda: not is_alive(server))
        assert ("the launcher has died" in runs[0].output) == (nodes == 1)
        assert es.Checkpoints(tmp_path / "run").steps() == [3] * (nodes == 1)
