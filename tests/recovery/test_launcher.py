import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from endospore.cli import main
from tests.recovery.runs import Run, endospore_run, is_alive, wait_for

PLAIN_SCRIPT = """
import json, os, random, signal, sys
import numpy, torch, torch.distributed as dist

dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and dist.get_rank() == 1:
    os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
draws = [random.random(), numpy.random.rand(), torch.rand(1).item()]
seen = {"argv": sys.argv[2:], "total": total.item(), "draws": draws, "leads": os.getsid(0) == os.getpid()}
sys.stdout.write(json.dumps({**os.environ, **seen}))
"""

CRASHING_SCRIPT = """
import os, pathlib, resource, signal, sys, time

def native_code(name):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(getattr(signal, name))

folder, rank = pathlib.Path(sys.argv[1]), int(os.environ["RANK"])
for name in [["SIGSEGV"], ["SIGBUS", "SIGABRT"]][rank]:
    if not (folder / name).exists():
        (folder / name).touch()
        native_code(name)
(folder / f"done-{rank}").touch()
while not (folder / f"done-{1 - rank}").exists():
    time.sleep(0.01)
"""


def descendants(root):
    parents = {}
    for entry in Path("/proc").glob("[0-9]*"):
        if is_alive(entry.name) and (status := read(entry / "stat")):
            parents[int(entry.name)] = int(status.rpartition(") ")[2].split()[1])
    family = {root}
    while more := {pid for pid, parent in parents.items() if parent in family} - family:
        family |= more
    return family


def read(path):
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def listening_addresses(pids):
    inodes = set()
    for descriptor in (fd for pid in pids for fd in Path(f"/proc/{pid}/fd").glob("*")):
        inodes.add(os.path.realpath(descriptor).rpartition("socket:[")[2].rstrip("]"))
    rows = [line.split() for table in ("tcp", "tcp6") for line in read(f"/proc/net/{table}").splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in inodes}


def test_a_script_written_for_torchrun_runs_and_restarts_as_a_whole(tmp_path):
    (script := tmp_path / "plain.py").write_text(PLAIN_SCRIPT)
    flags = (
        "--nnodes",
        "1",
        "--max_restarts",
        "1",
        "--rdzv_id=name",
        "--standalone",
        f"--log-dir={tmp_path / 'logs'}",
    )
    run = Run(tmp_path, endospore_run(2, *flags), "--help", "--max-restarts", "-x", script=script).finish()
    lines = sorted(line for line in run.output.splitlines() if '"argv"' in line)
    assert [line[:9] for line in lines] == ["[rank 0] ", "[rank 1] "]
    first, second = (json.loads(line[9:]) for line in lines)
    assert second == json.loads((tmp_path / "logs" / "rank-1.stdout.log").read_text())
    expected = {
        **dict.fromkeys(
            ("RANK", "LOCAL_RANK", "ROLE_RANK", "GROUP_WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"), "1"
        ),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), "2"),
        "GROUP_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "TORCHELASTIC_RUN_ID": "name",
        "argv": ["--help", "--max-restarts", "-x"],
        "total": 2,
        "leads": True,  # A session of its own, as under torchrun.
    }
    assert {name: second[name] for name in expected} == expected
    assert not set(first["draws"]) & set(second["draws"])


def test_a_bug_ends_the_run_at_once_with_that_ranks_traceback(tmp_path):
    run = Run(tmp_path, endospore_run(2), faults=["1:forward:3:bug"]).finish(1)
    assert "[rank 1] ZeroDivisionError: planned bug" in run.output
    assert "[rank 0] Traceback" not in run.output
    assert run.output.splitlines()[-1] == "[endospore] rank 1 raised ZeroDivisionError: planned bug"
    assert len(run.trace("start")) == 2
    assert not any(is_alive(entry["pid"]) for entry in run.trace("start"))


def test_a_crash_is_named_and_its_traceback_shown_even_for_a_hidden_rank(tmp_path):
    (script := tmp_path / "crashing.py").write_text(CRASHING_SCRIPT)
    output = Run(tmp_path, endospore_run(2, "--local-ranks-filter=0"), script=script).finish().output
    crashes = [(0, "SIGSEGV", "Segmentation fault"), (1, "SIGBUS", "Bus error"), (1, "SIGABRT", "Aborted")]
    for rank, name, words in crashes:
        assert f"[endospore] rank {rank} crashed with {name}" in output
        assert output.count(f"[rank {rank}] Fatal Python error: {words}") == 1
    assert output.count("line 6 in native_code") == 3
    assert "killed by" not in output


def test_ranks_with_unequal_data_are_told_so(tmp_path):
    (script := tmp_path / "uneven.py").write_text(
        "import endospore as es\njob = es.Job(None)\n"
        "for step in job.steps(range(2 + job.rank)):\n    with step: pass\n"
    )
    assert "same number of batches" in Run(tmp_path, endospore_run(2), script=script).finish(1).output


def test_it_listens_on_loopback_only_and_a_sigkill_of_it_leaves_nothing(tmp_path):
    arguments = "--steps=100000", "--layout=fsdp", "--loader-workers=1"
    with Run(tmp_path, endospore_run(2), *arguments, cold=True) as run:
        wait_for(lambda: len(run.logged_steps()) > 2)
        family = wait_for(lambda: found if len(found := descendants(run.process.pid)) >= 8 else None)
        scratch = next(
            Path(word)
            for pid in family
            for word in read(f"/proc/{pid}/cmdline").split("\0")
            if "/endospore-" in word
        )
        assert listening_addresses(family) == {"0100007F"}
        assert scratch.is_dir()
        run.process.kill()
        wait_for(lambda: not any(map(is_alive, family)), timeout_s=30)
        assert not scratch.exists()


def test_a_scheduler_that_signals_every_process_gets_a_clean_stop(tmp_path):
    arguments = "--steps=100000", "--loader-workers=1", "--save-every=100000"
    with Run(tmp_path, endospore_run(2), *arguments, cold=True) as run:
        wait_for(run.logged_steps)
        assert main(["pause", str(tmp_path / "run")]) == 0
        for pid in descendants(run.process.pid):
            os.kill(pid, signal.SIGTERM)
        run.finish(75)
    assert [event["step"] for event in run.events("saved")] == run.logged_steps()[-1:]
    assert not run.events("fault")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "no script 'missing.py'"),
        (["--nproc-per-node=0", __file__], "above 0"),
        (["--nnodes=3:2", __file__], "MIN:MAX"),
        (["--nnodes=2", "--node-rank=2", __file__], "--node-rank is 2"),
        (["--nnodes=2", "--rdzv-endpoint=localhost:0", __file__], "port 0"),
        (["--nnodes=2", "--rdzv-conf=protocol=https", __file__], "protocol=https"),
        (["--max-restarts=-1", __file__], "--max-restarts"),
        (["--master-addr=a b", __file__], "HOST:PORT"),
        (["--policy=json:loads", __file__], "respond"),
        (["--tee=9", __file__], "--tee"),
        (["--no-such-flag=1", __file__], "--no-such-flag"),
    ],
)
def test_wrong_usage_exits_2_and_names_the_cause(capsys, arguments, message):
    assert main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_the_demo_loses_nothing_on_a_file_as_windows_saves_it(tmp_path):
    (text := tmp_path / "text.txt").write_text("A café's [bold]menu[/bold].\r\n" * 100, encoding="utf-8-sig")
    command = [sys.executable, "-m", "endospore", "demo", "--steps=10", "--json", "--text", text]
    verdict = json.loads(subprocess.check_output(command, timeout=200))
    assert (verdict["weights_equal"], verdict["steps_lost"], verdict["killed_at_step"]) == (True, 0, 6)
    assert verdict["last_loss"] < verdict["first_loss"]
    assert set(verdict["sample"]) <= set("A café's [bold]menu[/bold].\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"short", "needs 1000"),
        (bytes(2000), "not text"),
        ("café".encode("utf-16") * 500, "not text in UTF-8"),
    ],
)
def test_the_demo_refuses_what_it_cannot_learn_from(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "text.txt").write_bytes(content)
    assert main(["demo", "--text", str(tmp_path / "text.txt")]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.thorough
def test_the_guides_example_learns(tmp_path):
    guide = (Path(__file__).parents[2] / "docs" / "training.md").read_text()
    (tmp_path / "train.py").write_text(guide.split("```python\n")[1].split("```")[0])
    command = [sys.executable, *endospore_run(2), "train.py"]
    output = subprocess.check_output(
        command, cwd=tmp_path, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, text=True, timeout=200
    )
    assert float(output.rpartition("best error:")[2]) < 0.01
