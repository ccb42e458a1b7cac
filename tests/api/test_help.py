"""`endospore --help`."""

import re
import subprocess
import sys

from endospore.cli import make_app


def test_help_groups_every_command_by_task_on_one_line_and_imports_none(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    code = "import sys, endospore.cli as c; c.main(['--help']); assert 'endospore.cli.run' not in sys.modules"
    command = [sys.executable, "-X", "utf8", "-c", code]
    text = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=60).stdout
    panels = re.findall(r"╭─ (.*?) ─+╮\n(.*?)╰", text, re.DOTALL)
    tasks = {title: re.findall(r"^│ (\S*)", rows, re.MULTILINE) for title, rows in panels}
    assert tasks.pop("Options") == ["--help", "--version"]
    assert [(title, names[0]) for title, names in tasks.items()] == [
        ("Train", "run"),
        ("Watch and control a run", "status"),
        ("Work with checkpoints", "inspect"),
        ("Check a script or a machine", "drill"),
        ("Other tools", "convert-summary"),
    ]
    listed = [name for names in tasks.values() for name in names]  # A wrapped summary adds an empty name.
    assert sorted(listed) == sorted(name for name in make_app() if not name.startswith("-"))
