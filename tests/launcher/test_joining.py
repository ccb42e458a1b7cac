"""No stranger joins a run."""

import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from endospore.errors import UsageError
from endospore.launcher.launch_config import Program
from endospore.launcher.secret import shared_token
from tests.recovery.runs import endospore_run
from tests.warm.interpreter import warm_python

DYING_SCRIPT = """
import os
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and os.environ["RANK"] == "1":
    os.kill(os.getpid(), 9)
"""


@pytest.fixture
def token_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("ENDOSPORE_TOKEN", raising=False)
    return tmp_path / ".endospore" / "token"


def test_launchers_that_start_at_once_make_one_private_secret(token_file, monkeypatch):
    with ThreadPoolExecutor(8) as pool:
        (token,) = set(pool.map(shared_token, ["run"] * 8))
    assert list(token_file.parent.iterdir()) == [token_file]
    assert token_file.stat().st_mode & 0o777 == 0o600
    assert shared_token("other") != token
    secret = token_file.read_text().strip()
    token_file.write_text(f"{secret}\r\n", encoding="utf-8-sig")
    assert shared_token("run") == token
    token_file.unlink()
    monkeypatch.setenv("ENDOSPORE_TOKEN", secret)
    assert shared_token("run") == token
    assert not token_file.exists()


def test_a_secret_that_is_none_is_refused_with_the_fix(token_file, monkeypatch):
    shared_token("run")
    token_file.write_text("")
    with pytest.raises(UsageError, match="token needs 16 characters"):
        shared_token("run")
    token_file.chmod(0o644)
    with pytest.raises(UsageError, match="chmod 600"):
        shared_token("run")
    monkeypatch.setenv("HOME", str(token_file / "missing"))
    with pytest.raises(UsageError, match="Set ENDOSPORE_TOKEN"):
        shared_token("run")


def test_a_script_counts_by_its_content_and_not_by_its_folder(tmp_path):
    def identity(folder, content):
        (script := tmp_path / folder / "train.py").parent.mkdir()
        script.write_text(content)
        return Program("script", str(script), ("--lr", "1")).identity()

    assert identity("a", "pass") == identity("b", "pass") != identity("c", "print()")


def test_only_a_node_with_the_same_home_and_command_joins_and_a_death_names_no_step(tmp_path, token_file):
    (tmp_path / "plain.py").write_text(DYING_SCRIPT)
    (tmp_path / "elsewhere").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = ("--nnodes=2", f"--master-port={probe.getsockname()[1]}")
    started = []

    def start(node, argument, home=tmp_path):
        command = [warm_python(), *endospore_run(1, *flags, f"--node-rank={node}"), "plain.py", argument]
        environment = {**os.environ, "HOME": str(home)}
        started.append(
            subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True)
        )
        return started[-1]

    def end(process, status):
        said = process.communicate(timeout=180)[1]
        assert process.returncode == status, said
        return said

    try:
        head = start(0, "ours")
        assert "copy ~/.endospore/token" in end(start(1, "ours", tmp_path / "elsewhere"), 2)
        assert "runs 'plain.py theirs'" in end(start(1, "theirs"), 2)
        end(start(1, "ours"), 0)
        said = end(head, 0)
    finally:
        for process in started:
            process.kill()
    assert "without this run's secret" in said
    assert "turned away the launcher at 127.0.0.1" in said
    assert "rank 1 died (killed by SIGKILL)" in said
