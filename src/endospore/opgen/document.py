"""Reading YAML as nodes that know their file and line. No objects are constructed, so no tag can run code."""

from __future__ import annotations

import contextlib
import difflib
import keyword
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from endospore.errors import EndosporeError

MAX_FILE_BYTES = 8 << 20
MAX_DEPTH = 16

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,99}")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class SpecError(EndosporeError):
    """A specification is wrong. `path` and `line` say where.

    Attributes:
        faults: Every fault that was found, each with its own place. The first is the one at `path`.
    """

    path: str | None
    line: int
    faults: tuple[SpecError, ...]

    def __init__(self, message: str, *, path: object = None, line: int = 1) -> None:
        super().__init__(message if path is None else f"{path}:{line}: {message}")
        self.path, self.line = None if path is None else str(path), line
        self.faults = (self,)


class Faults:
    """Collects the faults of a folder, so that one pass reports them all."""

    def __init__(self) -> None:
        self._found: list[SpecError] = []

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """Record a `SpecError` that the block raises, and carry on after the block."""
        try:
            yield
        except SpecError as error:
            self._found.append(error)

    def raise_any(self) -> None:
        if self._found:
            found = sorted(
                {str(error): error for error in self._found}.values(),
                key=lambda error: (error.path or "", error.line),
            )
            whole = SpecError("\n".join(map(str, found)))
            whole.path, whole.line, whole.faults = found[0].path, found[0].line, tuple(found)
            raise whole


@dataclass(frozen=True, slots=True)
class YamlNode:
    """A scalar, a list or a mapping, with its file. `key` is the node that names it in its mapping."""

    yaml: Any
    path: Path
    key: YamlNode | None = None

    @property
    def place(self) -> str:
        return f"{self.path}:{self._line}"

    @property
    def _line(self) -> int:
        return int((self.key or self).yaml.start_mark.line) + 1

    def beside(self, text: str) -> YamlNode:
        """A scalar node with this text, whose errors point to this node's line."""
        return YamlNode(yaml.ScalarNode("str", text, self.yaml.start_mark), self.path, self.key)

    def error(self, message: str) -> SpecError:
        return SpecError(message, path=self.path, line=self._line)

    @property
    def is_list(self) -> bool:
        return isinstance(self.yaml, yaml.SequenceNode)

    @property
    def is_quoted(self) -> bool:
        return bool(getattr(self.yaml, "style", None))

    def entries(self) -> dict[str, YamlNode]:
        if self.yaml.tag.endswith(":null"):
            return {}
        if not isinstance(self.yaml, yaml.MappingNode):
            raise self.error(f"{self._what} must be a mapping of keys to values")
        found: dict[str, YamlNode] = {}
        for key, value in self.yaml.value:
            label = YamlNode(key, self.path)
            if label.text() in found:
                raise label.error(
                    f"{label.text()!r:.80} is given twice; first at {found[label.text()].place}"
                )
            found[label.text()] = YamlNode(value, self.path, label)
        return found

    def fields(self, allowed: Collection[str], required: Collection[str] = ()) -> dict[str, YamlNode]:
        found = self.entries()
        for key, value in found.items():
            if key not in allowed:
                raise value.error(f"unknown key {key!r:.80}. {suggestion(key, allowed)}")
        if absent := [key for key in required if key not in found]:
            raise self.error(f"{self._what} needs the key {absent[0]!r}")
        return found

    def items(self) -> list[YamlNode]:
        """The items of a list. Anything else is a list of one."""
        return [YamlNode(item, self.path) for item in self.yaml.value] if self.is_list else [self]

    def text(self) -> str:
        if not isinstance(self.yaml, yaml.ScalarNode):
            raise self.error(f"{self._what} must be a single value")
        return str(self.yaml.value)

    def words(self) -> list[str]:
        """A list, or one text with commas."""
        return [word.strip() for item in self.items() for word in item.text().split(",") if word.strip()]

    def flag(self) -> bool:
        if self.text().lower() not in _TRUTHS:
            raise self.error(f"{self._what} must be True or False, not {self.text()!r:.80}")
        return _TRUTHS[self.text().lower()]

    def name(self, text: str | None = None) -> str:
        """An identifier that is safe in C++, Python and a schema alike."""
        text = self.text() if text is None else text
        if not is_name(text):
            raise self.error(
                f"{text!r:.80} cannot be a name. Use ASCII letters, digits and underscores, begin with a "
                "letter, and avoid Python's keywords."
            )
        return text

    @property
    def _what(self) -> str:
        return repr(self.key.text())[:80] if self.key else "this"


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text)) and not keyword.iskeyword(text)


def is_special(text: str) -> bool:
    """Whether it names one of Python's operators, such as `__mul__`, which only a method can have."""
    return bool(re.fullmatch(r"__[a-z]{1,30}__", text))


def is_import_path(text: str) -> bool:
    return all(re.fullmatch(r"(?a)[A-Za-z_]\w*", p) and not keyword.iskeyword(p) for p in text.split("."))


def suggestion(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word[:100], choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The choices are: {', '.join(sorted(choices)):.400}."


def read(path: Path) -> list[YamlNode]:
    """The documents of a file."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise SpecError(f"a specification is a file of at most {MAX_FILE_BYTES} bytes", path=path)
        data = path.read_bytes()
    except OSError as error:
        raise SpecError(f"cannot read it: {error.strerror}", path=path) from error
    try:
        depth = 0
        for event in yaml.parse(data, _Loader):  # Composing recurses, and in C.
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise SpecError(
                    f"this is nested over {MAX_DEPTH} deep",
                    path=path,
                    line=getattr(event.start_mark, "line", 0) + 1,
                )
        return [YamlNode(document, path) for document in yaml.compose_all(data, _Loader)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = " ".join(filter(None, [error.problem, error.context]))
        raise SpecError(f"this is not valid YAML: {problem}", path=path, line=line) from error
    except yaml.YAMLError as error:
        line = data[: getattr(error, "position", 0)].count(b"\n") + 1
        raise SpecError("this is not plain text in UTF-8 or UTF-16", path=path, line=line) from error
