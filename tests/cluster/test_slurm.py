"""`endospore run` on a real Slurm cluster, by hand and through the example's batch script."""

import contextlib
import functools
import json
import sys
import time

import pytest

import endospore as es
from endospore.recovery.rpc.control import request
from tests.cluster.slurm_cluster import SlurmCluster
from tests.docs.pages import ROOT
from tests.recovery.runs import EACH_STEP, SCRIPT, Run, endospore_run, held, wait_for

BATCH_SCRIPT = ROOT / "examples" / "slurm" / "train.sbatch"
FSDP = "--layout=fsdp"
DESCRIBE = """
import json, os, sys
names = "RANK WORLD_SIZE SLURMD_NODENAME CUDA_VISIBLE_DEVICES TORCHELASTIC_RUN_ID".split()
with open(sys.argv[1], "a") as file:
    print(json.dumps([*map(os.environ.get, names), len(os.sched_getaffinity(0))]), file=file)
"""


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    @functools.cache
    def digests(workers, *arguments):
        return Run(tmp_path_factory.mktemp("clean"), endospore_run(workers), *arguments).finish().digests()

    return digests


@pytest.fixture
def slurm(tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with SlurmCluster(tmp_path_factory.mktemp("slurm"), nodes=4) as cluster:
        yield cluster.start()
    for log in sorted(tmp_path.glob("slurm-*.out")):
        print(f"{log.name}:\n{log.read_text()}")


class Training(Run):
    """Reads what `train.py` did in a folder, where Slurm has started it."""

    def __init__(self, folder):
        self.folder = folder

    def command(self, *arguments, faults=()):
        return SCRIPT, self.folder, *arguments, *(f"--fault={fault}" for fault in faults)

    def starts(self):
        return [len(self.trace("start", rank)) for rank in range(self.events("start")[0]["world_size"])]

    @contextlib.contextmanager
    def losing(self, what, fault):
        """At a planned `hold`, the block does the damage. Prints the time from then to the next step."""
        with held(self.folder, fault):
            before = len(self.events("recovered"))
            yield
            lost_at = time.time()
        self.print_pause(what, lost_at, before)

    def print_pause(self, what, lost_at, recovery):
        (recovered, *_) = wait_for(lambda: self.events("recovered")[recovery:])
        (step, *_) = wait_for(lambda: [e for e in self.events("step") if e["step"] > recovered["step"]])
        print(f"From the loss of {what} to the next step: {step['time'] - lost_at:.2f} s")


def submit(slurm, command, *, nodes, standbys):
    flags = f"--nodes={nodes}", "--gpus-per-node=1", f"--export=ALL,STANDBYS={standbys}"
    submitted = slurm.run("sbatch", "--parsable", *flags, BATCH_SCRIPT, *command)
    assert submitted.returncode == 0, submitted.stderr
    return submitted.stdout.strip()


def await_requeue(slurm, job):
    wait_for(lambda: time.sleep(1) or slurm.job(job)["Restarts"] == "1")


def await_end(slurm, job):
    def fields():
        time.sleep(1)
        found = slurm.job(job)
        return found["JobState"] not in ("PENDING", "RUNNING", "COMPLETING") and found

    found = wait_for(fields, 200)
    return found["JobState"], found["ExitCode"], int(found["Restarts"])


def describe(slurm, folder, *command):
    """Rank, world size, node, GPUs, run id and number of CPUs of each worker that the command starts."""
    (folder / "describe.py").write_text(DESCRIBE)
    (found := folder / "found").write_text("")
    result = slurm.run(*command, "describe.py", found)
    assert result.returncode == 0, result.stderr
    return sorted(map(json.loads, found.read_text().splitlines()))


def test_ranks_and_gpus_come_from_slurm_unless_flags_give_them(slurm, tmp_path):
    def workers(srun, *flags):
        found = describe(slurm, tmp_path, "srun", *srun.split(), "endospore", "run", *flags)
        assert [row[:2] for row in found] == [[str(rank), str(len(found))] for rank in range(len(found))]
        return [(node, gpus) for _, _, node, gpus, *_ in found]

    assert workers("-N1") == [("n1", None)]
    assert workers("-N1 --gpus-per-node=2") == [("n1", "0,1")] * 2
    assert workers("--nodelist=n[1,3-4]") == [("n1", None), ("n3", None), ("n4", None)]
    by_task = workers("-N2 --ntasks-per-node=2 --gpus-per-task=1 --wait=1 --kill-on-bad-exit")
    assert by_task == [("n1", "0,1")] * 2 + [("n2", "0,1")] * 2
    assert workers("-N3 --gpus-per-node=2", "--nnodes=2", "--nproc-per-node=1") == [
        ("n1", "0,1"),
        ("n2", "0,1"),
    ]


def test_a_launcher_gets_the_cpus_of_all_tasks_on_its_node(slurm, tmp_path):
    bound = 'exec taskset -c "$SLURM_LOCALID" endospore run "$@"'
    found = describe(slurm, tmp_path, "srun", "-N1", "-n2", "bash", "-c", bound, "bash")
    assert [row[-2:] for row in found] == [["slurm-1.0", 2]] * 2


def test_a_command_that_srun_did_not_start_or_that_names_its_meeting_is_left_alone(slurm, tmp_path):
    def sizes(*command):
        return [(row[1], row[4].startswith("slurm")) for row in describe(slurm, tmp_path, *command)]

    (tmp_path / "batch").write_text('#!/bin/bash\nendospore run "$@"\n')
    allocation = "-N2", "--gpus-per-node=2"
    assert sizes("salloc", *allocation, "endospore", "run") == [("1", False)]
    assert sizes("sbatch", "--wait", *allocation, "batch") == [("1", False)]
    terminal = sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"
    shell = "srun", "--pty", *allocation, "bash", "-c", '[ "$SLURM_NODEID" = 1 ] || endospore run "$@"; :'
    assert sizes(*terminal, *shell, "bash") == [("1", False)]
    from_step = '[ "$SLURM_NODEID" = 1 ] || sbatch --wait -N1 --nodelist=n1 batch "$@"'
    assert sizes("srun", "-N2", "bash", "-c", from_step, "bash") == [("1", False)]
    assert sizes("srun", *allocation, "endospore", "run", "--standalone") == [("1", False)] * 2
    meeting = "--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=10.0.0.3:29400", "--rdzv-id=mine"
    assert sizes("srun", *allocation, "endospore", "run", *meeting) == [("2", False)] * 2


@pytest.mark.parametrize("layout", [(), (FSDP,)], ids=["ddp", "fsdp"])
def test_a_run_outlives_a_worker_a_node_and_the_heads_node(slurm, tmp_path, clean, layout):
    run = Training(tmp_path)
    faults = "1:backward:3:SIGKILL", "0:forward:7:hold", "1:forward:10:hold"
    job = submit(slurm, run.command(*layout, EACH_STEP, faults=faults), nodes=4, standbys=2)
    wait_for((tmp_path / "fault-0").exists)
    run.print_pause("a worker", (tmp_path / "fault-0").stat().st_mtime, 0)
    with run.losing("a node", 1):
        assert run.starts() == [1, 2]
        slurm.power_off("n2")
    slurm.mark_down("n2")
    with run.losing("the head's node", 2):  # It has the batch script and srun too.
        assert run.starts() == [1, 3] and not run.events("new-head")
        slurm.power_off("n1")
    slurm.mark_down("n1")
    assert await_end(slurm, job)[::2] == ("CANCELLED", 0)
    assert (tmp_path / f"slurm-{job}.status").read_text() == "0\n"
    assert run.digests() == clean(2, *layout)
    assert run.starts() == [2, 3] and len(run.events("new-head")) == 1 and not run.events("restored")


def test_a_job_whose_launcher_was_killed_and_replaced_counts_as_completed(slurm, tmp_path, clean):
    run = Training(tmp_path)
    job = submit(slurm, run.command(faults=["1:backward:3:hold"]), nodes=3, standbys=1)
    with run.losing("the head's launcher", 0):
        tasks = slurm.run_on("n1", "scontrol", "listpids", f"{job}.0").stdout.splitlines()[1:]
        (launcher,) = (pid for pid, _, _, local, _ in map(str.split, tasks) if local == "0")
        slurm.run_on("n1", "bash", "-c", f"kill -KILL {launcher}").check_returncode()
    assert await_end(slurm, job) == ("COMPLETED", "0:0", 0)
    assert "Killed" in (tmp_path / f"slurm-{job}.out").read_text()
    assert run.digests() == clean(2) and run.starts() == [2, 1]


def test_a_standby_carries_on_a_run_of_one_node_from_its_checkpoint(slurm, tmp_path, clean):
    run = Training(tmp_path)
    command = "endospore", "run", "--nnodes=1", *run.command(faults=["0:backward:8:hold"])
    srun = slurm.popen("srun", "-N2", "--no-kill", *command)
    with held(tmp_path, 0):
        wait_for(lambda: run.events("saved"))
        slurm.power_off("n1")
    slurm.mark_down("n1")
    assert srun.wait(120) == 0
    assert run.digests() == clean(1) and [event["step"] for event in run.events("restored")] == [5]


@pytest.mark.parametrize("lost", ["n2", "n1"], ids=["ordinary", "first"])
def test_with_no_standby_left_the_job_saves_requeues_and_resumes(slurm, tmp_path, clean, lost):
    run = Training(tmp_path)
    job = submit(slurm, run.command(FSDP, EACH_STEP, faults=["0:forward:4:hold"]), nodes=2, standbys=0)
    with held(tmp_path, 0):
        wait_for(lambda: 3 in run.commits(1))
        slurm.power_off(lost)
    await_requeue(slurm, job)  # Slurm has not yet noticed the loss.
    slurm.mark_down(lost)
    assert await_end(slurm, job) == ("COMPLETED", "0:0", 1)
    assert [event["step"] for name in ("last-breath", "restored") for event in run.events(name)] == [3, 3]
    assert run.digests() == clean(2, FSDP)


def test_the_time_limit_has_the_job_save_requeue_and_resume(slurm, tmp_path, clean):
    run = Training(tmp_path)
    job = submit(slurm, run.command(faults=["0:backward:3:hold"]), nodes=3, standbys=1)
    with held(tmp_path, 0):
        request(tmp_path / "run", "pause")
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=3").check_returncode()
    await_requeue(slurm, job)
    (stopped_at,) = es.Checkpoints(tmp_path / "run").steps()
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60").check_returncode()
    assert await_end(slurm, job) == ("COMPLETED", "0:0", 1)
    assert [event["step"] for event in run.events("restored")] == [stopped_at]
    assert run.digests() == clean(2) and run.commits(0) == [*range(1, 13)]


def test_a_job_that_fails_or_is_cancelled_is_not_requeued(slurm, tmp_path):
    failing, cancelled = Training(tmp_path / "failing"), Training(tmp_path / "cancelled")
    first = submit(slurm, failing.command(faults=["0:forward:2:bug"]), nodes=2, standbys=1)
    second = submit(slurm, cancelled.command("--steps=100000", "--pace=0.2"), nodes=2, standbys=0)
    wait_for(lambda: cancelled.commits(0))
    slurm.run("scancel", second).check_returncode()
    assert await_end(slurm, first) == ("FAILED", "1:0", 0)
    assert await_end(slurm, second)[::2] == ("CANCELLED", 0)
    assert es.Checkpoints(cancelled.folder / "run").steps()[0] == cancelled.commits(0)[-1]
