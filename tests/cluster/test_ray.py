"""`endospore ray` on real Ray, all of which stays in a network namespace with no way out."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import endospore as es
from tests.docs.pages import ROOT, blocks
from tests.recovery.network import Network
from tests.recovery.runs import EACH_STEP, ENVIRONMENT, Run, held, is_alive, wait_for

PAGE = ROOT / "docs" / "ray.md"
SPARES_S = 3  # For spares to warm up, as they have in a long run. Only the printed times depend on it.
pytestmark = pytest.mark.timeout(900)


class Machine(contextlib.ExitStack):
    """The namespace, and the Ray cluster in it once a node is added."""

    def __init__(self):
        super().__init__()
        network = self.enter_context(Network())
        self.home = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="r")))  # Short, for sockets.
        variables = {"HOME": self.home, "RAY_TMPDIR": self.home, "RAY_USAGE_STATS_ENABLED": 0}
        variables |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0}
        unset = [f"--unset={name}" for name in ("RAY_ADDRESS", "CUDA_VISIBLE_DEVICES", *ENVIRONMENT)]
        self.inside = [*network.on(network.add_host()), *unset, *(f"{k}={v}" for k, v in variables.items())]
        self.address = self._cluster = None

    def add_nodes(self, count, **options):
        if not self._cluster:
            self.inside.append("RAY_AUTH_MODE=token")
            command = [*self.inside, sys.executable, Path(__file__).with_name("ray_nodes.py")]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._cluster = self.enter_context(subprocess.Popen(command, **pipes))
            self.callback(self._cluster.communicate, timeout=60)
            self.address = self._answer()
        return [self._ask(f"add {json.dumps(options)}") for _ in range(count)]

    def remove_node_of(self, pid):
        self._ask(f"remove {pid}")

    def run(self, folder, *flags, arguments=(), launcher=("-m", "endospore", "ray"), **options):
        inside = [*self.inside, *([f"RAY_ADDRESS={self.address}"] if self.address else [])]
        return self.enter_context(
            Run(folder, [*launcher, *flags], *arguments, cold=True, inside=inside, **options)
        )

    def _ask(self, line):
        print(line, file=self._cluster.stdin, flush=True)
        return self._answer()

    def _answer(self):
        return next(line.split()[1] for line in self._cluster.stdout if line.startswith("answer "))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Machine() as made:
        yield made


@pytest.fixture(scope="module")
def two_nodes():
    """For tests that lose none. Ray only counts GPUs, so there need be none."""
    with Machine() as made:
        made.add_nodes(2, num_cpus=4, num_gpus=4)
        yield made


@pytest.fixture
def shared(two_nodes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return two_nodes


def pids(run):
    return {entry["rank"]: entry["pid"] for entry in run.trace("start")}


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])


def launcher_of(worker):
    return parent(parent(worker))


def script(folder, text):
    (path := folder / "script.py").write_text(f"import os, sys\n{text}")
    return path


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_a_worker_a_node_and_the_heads_node_are_lost_and_the_other_workers_go_on(
    machine,
    tmp_path,
    clean,
    layout,
    capsys,
):
    arguments, losses = (f"--layout={layout}",), {"a worker": 1, "a node": 2, "the head's node": 0}
    faults = [f"{rank}:backward:{3 * number}:hold" for number, rank in enumerate(losses.values(), 1)]
    expected, seconds = clean(3, *arguments), {}
    machine.add_nodes(5)
    run = machine.run(tmp_path, "--nnodes=3", arguments=(*arguments, EACH_STEP), faults=faults)
    for number, (loss, rank) in enumerate(losses.items()):
        wait_for((tmp_path / f"fault-{number}").exists, 240)
        time.sleep(SPARES_S)
        before, began = pids(run), time.monotonic()
        machine.remove_node_of(before[rank]) if number else os.kill(before[rank], signal.SIGKILL)
        wait_for(lambda: 3 * (number + 1) in run.commits(rank), 240)  # noqa: B023
        seconds[loss] = round(time.monotonic() - began, 1)
        assert {other for other, pid in before.items() if not is_alive(pid)} == {rank}
        assert {other for other, pid in pids(run).items() if pid != before[other]} == {rank}
    assert run.finish().digests() == expected
    assert [step for _, step in run.recoveries()] == [2, 5, 8] and len(run.events("new-head")) == 1
    assert run.output.count("Ray has restarted a lost actor") == 2
    with capsys.disabled():
        print(f"\n{layout}, seconds from each loss to the next step: {seconds}")


def test_a_head_lost_before_the_run_has_a_folder_has_all_launchers_start_again(machine, tmp_path, clean):
    machine.add_nodes(3)
    run = machine.run(tmp_path, "--nnodes=2", faults=["0:import:0:hold"])
    with held(tmp_path, 0):
        machine.remove_node_of(worker := pids(run)[0])
        wait_for(lambda: not is_alive(worker))
    assert run.finish().digests() == clean(2) and "no launcher can take over" in run.output


def test_a_killed_actor_takes_its_launcher_along_and_a_killed_launcher_is_started_again(
    shared,
    tmp_path,
    clean,
):
    run = shared.run(tmp_path, "--nnodes=2", faults=["0:backward:3:hold", "1:backward:7:hold"])
    for rank, victim in enumerate((lambda pid: parent(launcher_of(pid)), launcher_of)):
        wait_for((tmp_path / f"fault-{rank}").exists)
        os.kill(victim(worker := pids(run)[rank]), signal.SIGKILL)
        wait_for(lambda: not is_alive(worker))
    assert run.finish().digests() == clean(2) and run.recoveries() == [("live", 2), ("live", 6)]


def test_a_range_of_nodes_starts_with_those_there_are_and_grows(machine, tmp_path):
    machine.add_nodes(1)
    flags, arguments = ("--nnodes=1:2", "--rdzv-conf=last_call_timeout=0"), ("--steps=9999", "--pace=0.1")
    run = machine.run(tmp_path, *flags, arguments=(*arguments, "--samples=512"))
    wait_for(lambda: run.commits(0))
    machine.add_nodes(1)
    wait_for(lambda: run.commits(1))
    run.process.terminate()
    assert [event["world_size"] for event in run.finish(75).events("resized")] == [2]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_caller_or_its_death_saves_the_run(shared, tmp_path, number):
    run = shared.run(tmp_path, "--nnodes=2", arguments=("--steps=9999", "--pace=0.1", "--save-every=9999"))
    wait_for(lambda: run.commits(0))
    actors = [parent(launcher_of(pid)) for pid in pids(run).values()]
    run.process.send_signal(number)
    run.finish(-number if number == signal.SIGKILL else 75)
    wait_for(lambda: not any(map(is_alive, [*actors, *pids(run).values()])))
    assert es.Checkpoints(tmp_path / "run").steps() == [run.logged_steps()[-1]]


def test_a_second_ctrl_c_quits_at_once(shared, tmp_path):
    run = shared.run(tmp_path, "--nnodes=2", faults=["0:backward:3:hold"])
    wait_for((tmp_path / "fault-0").exists)
    run.process.send_signal(signal.SIGINT)
    wait_for(lambda: "Ctrl-C again" in run.output)
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    wait_for(lambda: not any(map(is_alive, pids(run).values())), 20)


def test_each_node_has_its_own_host_gpus_and_variables_and_the_token_is_not_shown(shared, tmp_path):
    text = """
names = "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "GIVEN"
print("seen", *(os.environ[name] for name in names), os.getcwd(), sys.argv[2:])
open("token", "w").write(os.environ["ENDOSPORE_TOKEN"])
launcher = open(f"/proc/{os.getppid()}/stat").read().rpartition(") ")[2].split()[1]
assert os.environ["ENDOSPORE_TOKEN"] not in open(f"/proc/{launcher}/cmdline").read()
"""
    flags = "--nnodes=2", "--nproc-per-node=2", "--env", "GIVEN=a=b", "--no-spares"
    run = shared.run(tmp_path, *flags, arguments=["--help"], script=script(tmp_path, text)).finish()
    seen = re.findall(rf"\[rank (\d)\] seen \d,\d 1 a=b {tmp_path} \['--help'\]", run.output)
    assert sorted(seen) == list("0123") and len(set(re.findall(r"joined from (\S+)", run.output))) == 2
    token = (tmp_path / "token").read_bytes()
    logs = [path for path in shared.home.rglob("*") if path.is_file() and "logs" in path.parts]
    assert logs and len(token) == 64 and token.decode() not in run.output
    assert not [path for path in logs if token in path.read_bytes()]


@pytest.mark.parametrize(
    ("flags", "text", "status", "said"),
    [
        ((), "1 / int(os.environ['RANK'])", 1, "rank 0 raised ZeroDivisionError"),
        (("--tee=9",), "", 2, "--tee takes 0 to 3"),
        (
            ("--nnodes=3", "--placement-timeout=15"),
            "",
            1,
            "Of the cluster's 3 nodes, 2 have that much in all. Gave",
        ),
    ],
)
def test_a_failure_reaches_the_caller_and_is_told_once(shared, tmp_path, flags, text, status, said):
    flags = flags if "--nnodes=3" in flags else ("--nnodes=2", *flags)
    assert shared.run(tmp_path, *flags, script=script(tmp_path, text)).finish(status).output.count(said) == 1


def test_a_working_directory_is_copied_to_the_nodes_but_cannot_hold_the_run(shared, tmp_path):
    (code := tmp_path / "code").mkdir()
    (code / "helper.py").write_text("")
    copied = script(code, "import helper; print('in', helper.__file__, os.getcwd())")
    output = shared.run(tmp_path, "--nnodes=2", "--working-dir=code", script=copied).finish().output
    assert len(re.findall(rf"in ({shared.home}/\S+)/(?:\./)?helper.py \1\n", output)) == 2, output
    text = (
        "import endospore as es, time, torch\njob = es.Job('run')\njob.protect(net=torch.nn.Linear(1, 1))\n"
    )
    script(code, text + "for step in job.steps(range(9999)):\n    with step: time.sleep(0.1)")
    for nodes in (1, 2):
        run = shared.run(tmp_path, f"--nnodes={nodes}", "--working-dir=code", script=copied)
        assert "is in Ray's copy of the working directory" in run.finish(2).output


def test_with_no_address_a_local_ray_runs_and_a_signal_to_the_whole_group_saves(machine, tmp_path):
    run = machine.run(tmp_path, "--nnodes=2", arguments=("--steps=9999", "--pace=0.1", "--save-every=9999"))
    wait_for(lambda: run.commits(0))
    raylet = parent(parent(launcher_of(pids(run)[0])))
    listening = subprocess.check_output([*machine.inside, "ss", "-Hltn"], text=True, timeout=30)
    assert "127.0.0.1" in listening and "10.0.0." not in listening
    os.killpg(run.process.pid, signal.SIGTERM)
    run.finish(75)
    assert es.Checkpoints(tmp_path / "run").steps() == [run.logged_steps()[-1]] and not is_alive(raylet)
    assert not list(machine.home.rglob("dashboard.log"))


def test_a_local_ray_dies_with_its_caller(machine, tmp_path):
    run = machine.run(tmp_path, faults=["0:import:0:hold"])
    wait_for((tmp_path / "fault-0").exists)
    actor = parent(launcher_of(worker := pids(run)[0]))
    started = worker, actor, parent(actor)
    run.process.kill()
    wait_for(lambda: not any(map(is_alive, started)), 20)


def test_an_actor_that_cannot_start_ends_the_run_with_the_cause(shared, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "msgspec.py").write_text("raise ImportError('not on this node')")
    run = shared.run(tmp_path, "--working-dir=code").finish(1)
    assert "an actor has failed for good" in run.output and "not on this node" in run.output


def test_an_address_where_no_ray_is_gets_an_error(machine, tmp_path):
    machine.inside.append("RAY_AUTH_TOKEN=dummy")  # Or Ray would not even try.
    run = machine.run(tmp_path, "--address=127.0.0.1:1").finish(1, timeout_s=100)
    assert "cannot use Ray at '127.0.0.1:1'" in run.output and "Traceback" not in run.output


def test_the_examples_of_the_manual_run(shared, tmp_path):
    """Each with a script that says where it ran. The cluster stands in for the one that they name."""
    (tmp_path / "train.py").write_text("import os; print('ran', os.environ['WORLD_SIZE'])")
    commands = [
        line for _, text in blocks(PAGE, "sh") for line in text.splitlines() if line.startswith("endospore")
    ]
    programs = [["-m", *shlex.split(line, comments=True)] for line in commands]
    programs += [["-c", text] for _, text in blocks(PAGE, "py")]
    assert len(programs) >= 3
    for program in programs:
        words = [word.replace("head:6379", shared.address) for word in program]
        done = subprocess.run(
            [*shared.inside, sys.executable, *words], capture_output=True, text=True, timeout=240
        )
        sizes = re.findall(r"\] ran (\d+)", done.stdout)
        assert done.returncode == 0 and sizes and sizes == [str(len(sizes))] * len(sizes), done.stderr
