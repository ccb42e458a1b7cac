"""Writes the pages of docs/api, unless that would break what they promise now: `make api`."""

import re
import sys
from pathlib import Path

from tests.api import commands, stubs

ROOT = Path(__file__).parents[2]
PAGES = ROOT / "docs" / "api"
COMMANDS = "commands"
MODULES = {
    "core": ["endospore"],
    "train": ["endospore.train", "endospore.train.metrics"],
    "integrations": [
        f"endospore.integrations.{name}" for name in ("dcp", "lightning", "ray", "transformers")
    ],
    "parallel": ["endospore.parallel"],
    "diagnostics": ["endospore.diagnostics", "endospore.host"],
    "deploy": ["endospore.deploy", "endospore.opgen"],
    "compat": ["endospore.compat"],
}
NOTE = "`make api` writes this page from the source. See [the index](README.md) for what is promised."


def render():
    """The text of each page, by name."""
    source = stubs.Stubs(ROOT / "src", [module for modules in MODULES.values() for module in modules])
    pages = {COMMANDS: f"# Commands\n\n{NOTE}\n\n{commands.render()}"}
    for page, modules in MODULES.items():
        sections = [f"## `{m}`\n\n{source.summary(m)}\n\n```pyi\n{source.render(m)}```\n" for m in modules]
        pages[page] = "\n".join([f"# API reference: {page}\n\n{NOTE}\n", *sections])
    return pages


def published():
    return {path.stem: path.read_text("utf-8") for path in PAGES.glob("*.md") if path.stem != "README"}


def breakages(old, new):
    found = commands.breakages(old.get(COMMANDS, ""), new[COMMANDS])
    before, after = _stubs(old), _stubs(new)
    for module, stub in before.items():
        found += (f"{module}.{text}" for text in stubs.breakages(stub, after.get(module, "")))
    return found


def _stubs(pages):
    return dict(re.findall(r"## `(endospore[\w.]*)`.*?```pyi\n(.*?)```", "".join(pages.values()), re.DOTALL))


def main():
    pages = render()
    if found := breakages(published(), pages):
        return "\n".join(["Released programs would break:", *found])
    for name, text in pages.items():
        (PAGES / f"{name}.md").write_text(text, "utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
